"""Find the local maxima of a likelihood, from several starts at once."""

import math

import torch
from torch import Tensor

from torchbvm.errors import ModelError
from torchbvm.inference.memory import remembered
from torchbvm.model.problem import Problem
from torchbvm.numerics.likelihood import Likelihood
from torchbvm.numerics.maximiser import Maxima, Objective, Redundant, Region, Slope, maximise

ROUGHLY = 1e-3  # in log likelihood
_SAME_PEAK = 3.0  # squared standard errors
_WORTH_KNOWING = 8.0  # how far below the best a new optimum may lie and still prompt more starts
_ROUNDS = 4
_KEPT = 16


class Search:
    """A likelihood of natural values, seen in log-where-positive units inside the problem's search box."""

    def __init__(self, problem: Problem, likelihood: Likelihood) -> None:
        self.problem, self.space = problem, problem.scales.search_space
        self.likelihood = likelihood.composed(self.space.to_natural)
        lower, upper = self.space.from_natural(problem.priors.search_box)
        self.region = Region(lower, upper, problem.scales.step.minimum(0.5 * (upper - lower)))
        self.current = self._inside(problem.live.parameters.current)

    def objective(self, x: Tensor, data: Tensor) -> Slope:
        """``data`` (B,) matters only if the likelihood has several data sets."""
        return self.likelihood.slope(x, 1e-6 * self.region.scale, data if len(self.likelihood.columns) > 1 else None)

    def maximise(self, starts: Tensor, data: Tensor, tolerance: float, redundant: Redundant | None = None) -> Maxima:
        """Climbs from each start (B, p), on its own data set (B,)."""

        def objective(x: Tensor, rows: Tensor) -> Slope:
            return self.objective(x, data[rows])

        return maximise(objective, starts, self.region, tolerance, redundant=redundant)

    def optima(self) -> Maxima:
        """Distinct rough maxima, the best first. Rounds of starts go on while they find something new."""
        # Small data sets have more optima, and their extra starts are nearly free.
        per_round = 12 if self.likelihood.entries <= 80**2 else 6 if self.likelihood.entries <= 140**2 else 2
        chosen, spread = self.starts(8 * per_round * _ROUNDS)
        found = None
        for candidates in spread.unflatten(0, (_ROUNDS, per_round, -1)):
            best = self.likelihood.value(candidates.flatten(0, 1)).view(per_round, -1).argmax(1)
            starts = candidates[torch.arange(per_round, device=best.device), best]
            before = 1 if found is None else _contenders(found)
            found = climb(self.objective, starts if found else torch.cat([chosen, starts]), self.region, found)
            if 0 < _contenders(found) <= before:
                break
        assert found is not None
        if not len(found.x):
            raise ModelError(
                "The covariance matrix is not positive definite at any starting point. Check that the kernel is valid "
                "for these inputs; if the noise is fixed or tiny, raise it, or remove repeated inputs."
            )
        return found

    def starts(self, count: int) -> tuple[Tensor, Tensor]:
        """Four points (4, p) that are always worth a climb, and others (count, p) spread over the plausible ranges."""
        scales = self.problem.scales
        spread = self._inside(scales.starts(count))
        # The user's values, typical ones, and the two usual rivals: wiggly without noise, and nothing but noise.
        return torch.stack([self.current, self._inside(scales.typical), spread.amin(0), spread.amax(0)]), spread

    def _inside(self, natural: Tensor) -> Tensor:
        return self.space.from_natural(natural.clamp(*self.problem.priors.search_box))


@remembered
def likelihood_optima(problem: Problem) -> Maxima:
    """Those of the problem's own data, which both the estimate and the posterior start from."""
    return Search(problem, problem.natural_likelihood).optima()


def climb(objective: Objective, starts: Tensor, region: Region, known: Maxima | None = None) -> Maxima:
    """The distinct maxima among those reached from ``starts`` (B, p) and those already ``known``, the best first."""

    def with_known(*fields: Tensor) -> list[Tensor]:
        return [torch.cat(pair) for pair in zip(fields, known, strict=False)] if known else list(fields)

    def redundant(x: Tensor, slope: Slope) -> Tensor:
        return _shadowed(*with_known(x, slope.value, slope.curvature))[: len(x)]

    found = Maxima(*with_known(*maximise(objective, starts, region, ROUGHLY, redundant=redundant)))
    found = found.select(found.value.isfinite() & ~_shadowed(*found[:3]))
    return found.select(found.value.argsort(descending=True)[:_KEPT])


def on_same_peak(offsets: Tensor, here: Tensor, there: Tensor) -> Tensor:
    """(...): whether points these ``offsets`` (..., p) apart are close, by the curvature (..., p, p) at both."""
    # Not einsum, which spends longer on planning three operands than on multiplying them.
    one, other = (((curvature @ offsets[..., None])[..., 0] * offsets).sum(-1) for curvature in (here, there))
    return one.maximum(other) < _SAME_PEAK


def _shadowed(x: Tensor, value: Tensor, curvature: Tensor) -> Tensor:
    """(B,): whether a better point lies on the same peak."""
    rank = value.argsort(descending=True, stable=True).argsort()
    return (on_same_peak(x - x[:, None], curvature, curvature[:, None]) & (rank < rank[:, None])).any(1)


def _contenders(found: Maxima) -> int:
    """How many different heights there are near the best. The points of a flat ridge count once."""
    heights = found.value[found.value > (found.value[0] if len(found.x) else math.inf) - _WORTH_KNOWING]
    return min(len(heights), 1) + int((heights.diff() < -0.02).sum())
