"""The posterior's density away from the points that a sampler left."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from torchbvm.model.problem import Problem
from torchbvm.numerics.weighted import WeightedPoints


@dataclass(frozen=True)
class Surface:
    """``log_density`` maps theta (B, p) inside the box to (B,), scaled as the points' own log density is."""

    log_density: Callable[[Tensor], Tensor]
    lower: Tensor  # (p,)
    upper: Tensor

    @staticmethod
    def of(problem: Problem) -> "Surface":
        def log_density(theta: Tensor) -> Tensor:
            return problem.natural_likelihood.value(problem.to_natural(theta)) + problem.log_prior(theta)

        return Surface(log_density, *problem.from_natural(problem.priors.support).sort(0).values)

    def contains(self, theta: Tensor) -> Tensor:
        return ((theta >= self.lower) & (theta <= self.upper)).all(-1)

    def at_standardised(self, z: Tensor, points: WeightedPoints) -> Tensor:
        """The normalised log density of z (..., p), where theta = mean + factor z. It is -inf outside the box."""
        theta = points.means[0] + z @ points.factors[0].T
        inside = self.contains(theta)
        values = torch.full_like(theta[..., 0], -torch.inf)
        if inside.any():
            values[inside] = self.log_density(theta[inside])
        return values + points.factors[0].diagonal().log().sum() - points.log_totals[0]
