"""Find the local maxima of a likelihood, from several starts and for D data sets at once."""

import copy

import torch
from torch import Tensor

from torchbvm.errors import ModelError
from torchbvm.inference.density import PosteriorDensity
from torchbvm.inference.memory import remembered
from torchbvm.model.problem import Problem
from torchbvm.numerics.likelihood import Likelihood
from torchbvm.numerics.maximiser import Maxima, Objective, Redundant, Region, Slope, maximise
from torchbvm.numerics.stacks import joined, pick, to_front

ROUGHLY = 1e-3  # in log likelihood
_SAME_PEAK = 3.0  # squared standard errors
_WORTH_KNOWING = 8.0  # how far below the best a new optimum may lie and still prompt more starts
_SURPRISING = 3.0  # standard deviations of a prior
_ROUNDS = 4
_KEPT = 16


class Search:
    """A likelihood of natural values, seen in log-where-positive units inside the problem's search box."""

    def __init__(self, problem: Problem, likelihood: Likelihood, near: Tensor | None = None) -> None:
        """``near`` (p,) is a start, and decides ties. By default it is the model's own values."""
        self.problem, self.space = problem, problem.scales.search_space
        self.likelihood = likelihood.composed(self.space.to_natural)
        lower, upper = self.space.from_natural(problem.priors.search_box)
        self.region = Region(lower, upper, problem.scales.step.minimum(0.5 * (upper - lower)))
        self.current = self.inside(problem.live.parameters.current if near is None else near)

    def select(self, rows: Tensor) -> "Search":
        """Of these data sets only."""
        return self._of(self.likelihood.select(rows))

    def objective(self, x: Tensor, data: Tensor) -> Slope:
        return self.likelihood.slope(x, 1e-6 * self.region.scale, data)

    def maximise(
        self, starts: Tensor, tolerance: float, redundant: Redundant | None = None, wanted: Tensor | None = None
    ) -> Maxima:
        """Climbs from the starts (D, K, p) that are ``wanted`` (D, K)."""
        return maximise(self.objective, starts, self.region, tolerance, redundant=redundant, wanted=wanted)

    def optima(self) -> Maxima:
        """Distinct rough maxima, the best first."""
        if (sampled := self.likelihood.sampled()) is None:
            return self._from_many_starts()
        rough = self._of(sampled)._from_many_starts()
        rough.converged[:, 0] = True  # the others that are not were abandoned on their way to a better one
        starts, wanted = pick((rough.x, rough.converged), to_front(rough.converged))
        if starts.shape[1] > 1:
            heights = self.likelihood.value(starts)
            margin = _WORTH_KNOWING + 3 * starts.shape[-1] * self.likelihood.sampling_error
            wanted &= heights >= heights.amax(1, keepdim=True) - margin
        return climb(self.objective, starts, self.region, wanted=wanted)

    def _from_many_starts(self) -> Maxima:
        """Rounds of them go on while they find something new."""
        # Small data sets have more optima, and their extra starts are nearly free.
        per_round = 12 if self.likelihood.entries <= 80**2 else 6 if self.likelihood.entries <= 140**2 else 2
        chosen, spread = self.starts(8 * per_round * _ROUNDS)
        rows, found = self.likelihood.data_sets, None
        best, before = rows.new_zeros(len(rows), per_round), torch.ones_like(rows)
        searching = before.bool()
        for candidates in spread.unflatten(0, (_ROUNDS, per_round, -1)):
            values = self.likelihood.select(rows).table(candidates.flatten(0, 1))
            best[rows] = values.unflatten(1, (per_round, -1)).argmax(-1)
            starts = candidates[torch.arange(per_round, device=best.device), best]
            if found is None:
                starts = joined(chosen.expand(len(rows), -1, -1), starts)
            found = climb(self.objective, starts, self.region, found, searching[:, None])
            now = _contenders(found)
            searching, before = searching & ((now == 0) | (now > before)), now
            if not len(rows := searching.nonzero()[:, 0]):
                break
        assert found is not None
        if not before.all():
            raise ModelError(
                "The covariance matrix is not positive definite at any starting point. Check that the kernel is valid "
                "for these inputs; if the noise is fixed or tiny, raise it, or remove repeated inputs."
            )
        return found

    def starts(self, count: int) -> tuple[Tensor, Tensor]:
        """Four points (4, p) that are always worth a climb, and others (count, p) spread over the plausible ranges."""
        scales = self.problem.scales
        spread = self.inside(scales.starts(count))
        # The user's values, typical ones, and the two usual rivals: wiggly without noise, and nothing but noise.
        return torch.stack([self.current, self.inside(scales.typical), spread.amin(0), spread.amax(0)]), spread

    def _of(self, likelihood: Likelihood) -> "Search":
        other = copy.copy(self)
        other.likelihood = likelihood
        return other

    def inside(self, natural: Tensor) -> Tensor:
        return self.space.from_natural(natural.clamp(*self.problem.priors.search_box))


@remembered
def likelihood_optima(problem: Problem) -> Maxima:
    """Those of the problem's own data, which both the estimate and the posterior start from."""
    search = Search(problem, problem.natural_likelihood)
    found = search.optima()
    if problem.priors.flat.all():
        return found
    # A maximum that the prior all but rules out may have like terms in swapped roles, and a twin that it favours.
    density = PosteriorDensity(problem)
    best = density.space.from_natural(search.space.to_natural(found.x[:, :1]))
    centre, scale = density.prior_moments(best)
    surprising = (((best - centre).abs() > _SURPRISING * scale) & ~problem.priors.flat).any(2)
    if not surprising.any():
        return found
    start = search.inside(density.space.to_natural(centre.where(~problem.priors.flat, best)))
    return climb(search.objective, start, search.region, found, surprising)


def climb(
    objective: Objective, starts: Tensor, region: Region, known: Maxima | None = None, wanted: Tensor | None = None
) -> Maxima:
    """The distinct maxima among those reached from ``starts`` (D, K, p) and those already ``known``, the best first."""

    def with_known(*fields: Tensor) -> list[Tensor]:
        return list(map(joined, fields, known) if known else fields)

    def redundant(x: Tensor, slope: Slope) -> Tensor:
        return shadowed(*with_known(x, slope.value, slope.curvature))[:, : x.shape[1]]

    found = Maxima(*with_known(*maximise(objective, starts, region, ROUGHLY, redundant=redundant, wanted=wanted)))
    found = found.only(~shadowed(*found[:3]))
    count = min(_KEPT, max(1, int(found.value.isfinite().sum(1).max())))
    return pick(found, found.value.argsort(dim=1, descending=True, stable=True)[:, :count])


def shadowed(x: Tensor, value: Tensor, curvature: Tensor) -> Tensor:
    """(D, K): whether a better point lies on the same peak."""
    rank = value.argsort(dim=1, descending=True, stable=True).argsort(1)
    offsets = x[:, None] - x[:, :, None]
    close = ((offsets @ curvature) * offsets).sum(-1) < _SAME_PEAK  # by the curvature at the first of each pair
    return (close & close.mT & (rank[:, None] < rank[..., None])).any(2)


def _contenders(found: Maxima) -> Tensor:
    """(D,): how many different heights there are near the best. The points of a flat ridge count once."""
    near = found.value > found.value[:, :1] - _WORTH_KNOWING
    return near[:, 0] + (near[:, 1:] & (found.value.diff() < -0.02)).sum(1)
