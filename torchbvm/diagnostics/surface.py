"""The posterior's density away from the points that a sampler left."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from torchbvm.model.problem import Problem
from torchbvm.numerics.weighted import WeightedPoints


@dataclass(frozen=True)
class Surface:
    """``log_density`` maps theta (B, p) inside the box to (B,), scaled as the points' own log density is.

    For the points of several data sets, it is also given the data set (B,) of each.
    """

    log_density: Callable[..., Tensor]
    lower: Tensor  # (p,)
    upper: Tensor

    @staticmethod
    def of(problem: Problem) -> "Surface":
        problem = problem.memory.get("stand_in", problem)

        def log_density(theta: Tensor, data: Tensor | None = None) -> Tensor:
            return problem.natural_likelihood.value(problem.to_natural(theta), data) + problem.log_prior(theta)

        return Surface(log_density, *problem.from_natural(problem.priors.support).sort(0).values)

    def contains(self, theta: Tensor) -> Tensor:
        return ((theta >= self.lower) & (theta <= self.upper)).all(-1)

    def at_standardised(self, z: Tensor, points: WeightedPoints, wanted: Tensor | bool = True) -> Tensor:
        """The normalised log density of standardised z (..., M, p). It is -inf outside the box, or if not wanted."""
        theta = points.unstandardised(z)
        *data, _ = rows = (self.contains(theta) & wanted).nonzero(as_tuple=True)
        values = torch.full_like(theta[..., 0], -torch.inf)
        if len(rows[0]):
            values[rows] = self.log_density(theta[rows], *data)
        return values + (points.factors[0].diagonal(0, -2, -1).log().sum(-1) - points.log_totals[0])[..., None]
