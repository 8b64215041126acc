"""Move each parameter away from the estimate, to both sides, while the others are maximised out."""

import math

import torch
from torch import Tensor

from torchbvm.inference.information import information
from torchbvm.inference.mle import MLE
from torchbvm.inference.search import Search, likelihood_optima
from torchbvm.numerics.interpolation import interpolate
from torchbvm.numerics.maximiser import Region, maximise

_TOLERANCE = 2e-3  # in log likelihood, at an end: a thousandth of a standard error
_CHEAP_ENTRIES = 200**2  # of the covariance
_STEPS, _OTHER_ENDS = 40, 8
_WITHIN, _BEYOND = 12, 4  # points of a curve on each side: up to the interval's end, and past it
_STRIDE, _STRAIGHT = 4, 0.15  # a root this close to its chord at every fourth point is interpolated between them


class Arms:
    """One search for each side of each parameter (A = 2p), by the root of twice the fall in log likelihood.

    That root is nearly linear in the parameter. Each arm keeps the farthest point known to be inside the interval, and
    the distance of the nearest known to be outside.
    """

    def __init__(self, estimate: MLE, allowed_fall: float) -> None:
        problem = estimate.problem
        search = Search(problem, problem.natural_likelihood)
        region = search.region
        self.search, self._top, self._goal = search, estimate.log_likelihood, math.sqrt(2 * allowed_fall)
        self._cheap = search.likelihood.entries <= _CHEAP_ENTRIES
        self._peak = region.clamp(search.space.from_natural(estimate.natural))
        self._held = torch.ones_like(self._peak).diag().bool().repeat(2, 1)
        self._sign = self._peak.new_tensor([-1.0, 1.0]).repeat_interleave(len(self._peak))
        self._room = (torch.stack([region.lower, region.upper]) - self._peak).abs().flatten()
        errors = information(problem).standard_error * problem.scales.step / problem.moves(estimate.natural)
        self._first = (self._goal * errors).minimum(2 * region.scale).repeat(2)
        self._inside, self._inside_root = self._peak.repeat(len(self._held), 1), torch.zeros_like(self._sign)
        self._outside, self._outside_root = (torch.full_like(self._sign, math.inf) for _ in range(2))
        self._streak = torch.zeros_like(self._sign)
        # Another maximum within the limit belongs to the interval, whatever valley lies between.
        optima = likelihood_optima(problem)
        # As for the estimate itself, small data sets have more optima, and their extra starts are cheap.
        extra = search.starts(16)[0][: None if self._cheap else 0]
        self._others = torch.cat([optima.x[0, 1:4], extra])
        for x, value in zip(optima.x[0], optima.value[0], strict=True):
            points, roots = x.expand_as(self._inside), self._root(value).expand_as(self._sign)
            self._move_in((roots < self._goal) & (self._distance(points) > self._distance(self._inside)), points, roots)

    @property
    def end_points(self) -> Tensor:
        """(2, p, p)"""
        return self._inside.unflatten(0, (2, -1))

    @property
    def at_edge(self) -> Tensor:
        return self._distance(self._inside) >= self._room * (1 - 1e-12)

    @property
    def settled(self) -> Tensor:
        # The likelihood can jump across the limit, where the covariance turns singular.
        pinched = self._outside - self._distance(self._inside) < 1e-6 * self._first
        return self.at_edge | pinched | (self._goal**2 - self._inside_root.square() < 2 * _TOLERANCE)

    def settle(self) -> None:
        for _ in range(_STEPS):
            if self.settled.all():
                return
            self._advance()

    def _advance(self) -> None:
        near, root, wanted = self._distance(self._inside), self._inside_root, ~self.settled
        aim = math.sqrt(self._goal**2 - _TOLERANCE)
        onward = (
            (near * aim / root).nan_to_num(0.0).minimum(2.5 * near + self._first).where(root > 0, near + self._first)
        )
        onward = onward.maximum((1.5 * near).where(self._streak >= 3, 0.0))  # the profile may level off
        share = ((aim - root) / (self._outside_root - root)).where(
            self._outside_root.isfinite() & (self._streak.abs() < 3), 0.5
        )
        distance = (near + share * (self._outside - near)).where(self._outside.isfinite(), onward).minimum(self._room)
        # The others go on as they have come so far, unless that does worse than staying.
        x, roots = self._at(distance, torch.stack([self._inside, self._along(self._inside, distance)], 1), wanted)
        within = wanted & (roots < self._goal)
        self._move_in(within, x, roots)
        self._outside = distance.where(wanted & ~within, self._outside)
        self._outside_root = roots.where(wanted & ~within, self._outside_root)
        side = 2 * within.double() - 1
        self._streak = side + self._streak * (self._streak * side > 0)

    def reconsider(self) -> bool:
        """Whether other starts fit better at some end, whose search then goes on."""
        # Another parameter's end may lie on a plateau that reaches further in this one too.
        telling = self.at_edge | self._cheap
        ends = self._inside[telling][self.at_edge[telling].long().argsort(descending=True, stable=True)[:_OTHER_ENDS]]
        if not len(others := torch.cat([self._others, ends])):
            return False
        starts = others.where(~self._held[:, None], self._inside[:, None])
        x, roots = self._maximised(starts, ~self.at_edge)
        better = roots.square() < self._inside_root.square() - 4 * _TOLERANCE
        self._move_in(better, x, roots)
        self._outside = self._outside.masked_fill(better, math.inf)
        return bool(better.any())

    def sweep(self, ends: Tensor, wanted: Tensor) -> tuple[Tensor, Tensor]:
        """Each parameter's values (m, p) from the peak to beyond these ends (A, p), and its profile's height there."""
        reach = self._distance(ends)
        steps = torch.arange(_WITHIN + _BEYOND + 1, dtype=reach.dtype, device=reach.device)[:, None] / _WITHIN
        # Closer together near the peak, since an open end can be hundreds of standard errors away.
        unit = self._first.minimum(reach).clamp_min(1e-300)
        within = unit * (steps * (reach / unit).asinh()).sinh()
        distances = within.where(steps <= 1, steps * reach).minimum(self._room)
        guessed = torch.zeros_like(distances)
        if not self._cheap:
            few = distances[::_STRIDE]
            roots = self._outwards(few, ends, wanted)[1]
            guessed = interpolate(distances.T, few.T, roots.T).T
            wanted = wanted & ~((roots - roots[-1] * (few / few[-1]).nan_to_num()).abs() < _STRAIGHT).all(0)
        best, roots = self._outwards(distances, ends, wanted)
        # On the way back, another ridge that was joined late is followed for as long as it is the higher.
        for step in range(len(best) - 2, 0, -1):
            x, root = self._at(distances[step], best[step + 1][:, None], wanted)
            best[step], roots[step] = x.where((root < roots[step])[:, None], best[step]), root.minimum(roots[step])
        values, heights = self._peak.repeat(2) + self._sign * distances, -0.5 * roots.where(wanted, guessed).square()
        return values.view(-1, len(self._peak))[1:], heights.view(-1, len(self._peak))[1:]

    def _outwards(self, distances: Tensor, ends: Tensor, wanted: Tensor) -> tuple[Tensor, Tensor]:
        """The best points (m, A, p) at these distances (m, A), which start from 0, and the roots there (m, A)."""
        best, roots = [self._peak.expand_as(ends)], [torch.zeros_like(self._sign)]
        rivals = self._others.expand(len(ends), -1, -1)[:, :3]
        for distance in distances[1:]:
            starts = torch.stack([best[-1], ends, self._along(ends, distance)], 1)
            x, root = self._at(distance, torch.cat([starts, rivals], 1), wanted)
            best, roots = [*best, x], [*roots, root]
        return torch.stack(best), torch.stack(roots)

    def _along(self, points: Tensor, distance: Tensor) -> Tensor:
        """Where the lines from the peak through these points (A, p) reach these distances (A,)."""
        stretch = (distance / self._distance(points)).nan_to_num(1.0, 1.0)
        return self.search.region.clamp(self._peak + (points - self._peak) * stretch[:, None])

    def _at(self, distance: Tensor, starts: Tensor, wanted: Tensor) -> tuple[Tensor, Tensor]:
        """`_maximised` at these distances (A,), from the most promising of each arm's starts (A, K, p)."""
        starts = starts.where(~self._held[:, None], (self._peak + (self._sign * distance)[:, None])[:, None])
        better = torch.zeros_like(wanted, dtype=torch.long)
        if starts.shape[1] > 1:
            better[wanted] = self.search.likelihood.value(starts[wanted][None])[0].argmax(1)
        return self._maximised(starts.take_along_dim(better[:, None, None], 1), wanted)

    def _maximised(self, starts: Tensor, wanted: Tensor) -> tuple[Tensor, Tensor]:
        """The best point (A, p) from each arm's starts (A, K, p), with its parameter held, and the root there (A,)."""
        region, held = self.search.region, self._held[:, None]
        lower, upper = (starts.where(held, end).flatten(0, 1) for end in (region.lower, region.upper))
        chosen = wanted.repeat_interleave(starts.shape[1])
        found = maximise(
            self.search.objective,
            starts.flatten(0, 1)[None],
            Region(lower, upper, region.scale),
            _TOLERANCE / 10,
            wanted=chosen,
        )
        values, best = found.value.view(starts.shape[:2]).max(1)
        return found.x.view_as(starts).take_along_dim(best[:, None, None], 1)[:, 0], self._root(values)

    def _move_in(self, chosen: Tensor, x: Tensor, roots: Tensor) -> None:
        self._inside, self._inside_root = x.where(chosen[:, None], self._inside), roots.where(chosen, self._inside_root)

    def _root(self, value: Tensor) -> Tensor:
        return (2 * (self._top - value)).clamp_min(0).sqrt()

    def _distance(self, x: Tensor) -> Tensor:
        return (x - self._peak)[self._held] * self._sign
