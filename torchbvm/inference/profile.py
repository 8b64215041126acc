"""Profile-likelihood intervals: the values of a parameter that a likelihood-ratio test does not reject."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import scipy
import torch
from torch import Tensor

from torchbvm.errors import ArgumentError, require_level
from torchbvm.inference.arms import Arms
from torchbvm.inference.information import information
from torchbvm.inference.mle import MLE, mle
from torchbvm.numerics.isolation import autograd_available
from torchbvm.text import interval, rounded, table

_SECOND_OPINIONS = 6


class Curves(NamedTuple):
    """For k parameters, in the problem's coordinates."""

    theta: Tensor  # (k, m), in order, through the estimate and the interval's ends
    height: Tensor  # (k, m): the profile log likelihood, less the maximum
    standard_error: Tensor  # (k,): in units of it, the quadratic approximation is -z² / 2


@dataclass(frozen=True, repr=False)
class Profile:
    """Each tensor starts (2, p): the lower ends, then the upper ones, in natural units."""

    mle: MLE = field(repr=False)
    level: float
    interval: Tensor  # NaN where an end was not found
    open: Tensor  # booleans: the likelihood never falls far enough, so the end is that of the parameter's range
    end_points: Tensor  # (2, p, p): the best values of all the parameters at each end

    @property
    def names(self) -> tuple[str, ...]:
        return self.mle.names

    @property
    def cutoff(self) -> float:
        """How far the log likelihood falls at an end."""
        return _cutoff(self.level)

    @autograd_available()
    def curves(self, indices: Sequence[int] | None = None) -> Curves:
        """Of these parameters, or of all. They take further climbs, so the model is needed."""
        count = len(self.names)
        indices = range(count) if indices is None else indices
        if not (isinstance(indices, Sequence) and indices and all(type(i) is int and 0 <= i < count for i in indices)):
            raise ArgumentError(f"Give a list of parameters' indices, from 0 to {count - 1}, not {indices!r}.")
        arms, rows = Arms(self.mle, self.cutoff), list(indices)
        wanted = torch.zeros_like(self.open)
        wanted[:, rows] = True
        x, heights = arms.sweep(arms.search.space.from_natural(self.end_points).flatten(0, 1), wanted.flatten())
        theta = self.mle.problem.from_natural(arms.search.space.to_natural(x)).T[rows]
        theta, order = theta.sort()
        return Curves(theta, heights.T[rows].gather(1, order), information(self.mle.problem).standard_error[rows])

    def __repr__(self) -> str:
        sides = [
            " and ".join(side for side, flag in zip(("below", "above"), flags, strict=True) if flag)
            for flags in self.open.T.tolist()
        ]
        estimates = (rounded(value, 0.0, 3) for value in self.mle.natural.tolist())
        heading = ["parameter", "estimate", f"profile {100 * self.level:g}%", "not bounded by the data"]
        return table(
            [heading, *zip(self.names, estimates, map(interval, self.interval.T.tolist()), sides, strict=True)]
        )


@autograd_available()
def profile(problem: Any, level: float = 0.95) -> Profile:
    """For each parameter of a model or a `Problem`, the others being maximised out. Priors only bound the range."""
    require_level(level)
    return profile_around(mle(problem), level)


def profile_around(estimate: MLE, level: float) -> Profile:
    problem = estimate.problem
    arms = Arms(estimate, _cutoff(level))
    for _ in range(_SECOND_OPINIONS):
        arms.settle()
        if not arms.reconsider():
            break
    points, at_edge = arms.search.space.to_natural(arms.end_points), arms.at_edge.view(2, -1)
    ends = problem.priors.limits.where(at_edge, points.diagonal(0, 1, 2)).where(arms.settled.view(2, -1), math.nan)
    return Profile(estimate, level, ends, at_edge, points)


def _cutoff(level: float) -> float:
    return float(scipy.special.chdtri(1, 1 - level)) / 2
