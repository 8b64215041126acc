"""A distribution as weighted points, with the numerical error of anything computed from them."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from torchbvm.numerics.batching import in_chunks
from torchbvm.numerics.interpolation import interpolate


class Estimate(NamedTuple):
    value: Tensor
    error: Tensor


@dataclass(frozen=True)
class WeightedPoints:
    """N points of an unnormalised density, under 1 + R weightings.

    Each row of weights sums to an estimate of the density's integral. Row 0 gives the answer. The others are
    perturbations of it (a jackknife's, or a quadrature rule of lower order) whose scatter gives the error.
    """

    points: Tensor  # (N, p)
    log_density: Tensor  # (N,)
    log_weights: Tensor  # (1 + R, N)
    random: bool  # whether the points are random, and the other rows a jackknife
    unseen: float = 0.0  # the variance allowed for mass that no point has found, as a multiple of the scatter's

    @staticmethod
    def jackknifed(points: Tensor, log_density: Tensor, log_weights: Tensor, groups: Tensor) -> "WeightedPoints":
        """From random points whose ``log_weights`` (N,) average to the integral, in independent ``groups`` (N,)."""
        rows = log_weights + WeightedPoints.jackknife_rows(groups, int(groups.max()) + 1)
        return WeightedPoints(points, log_density, rows, random=True)

    @staticmethod
    def jackknife_rows(groups: Tensor, count: int) -> Tensor:
        """(1 + count, N): the log weights of a plain average, then of each that leaves one of the groups (N,) out."""
        kept = (groups != torch.arange(-1, count, device=groups.device)[:, None]).double()
        return (kept / kept.sum(-1, keepdim=True)).log()

    def without_empty_points(self) -> "WeightedPoints":
        kept = self.log_density.isfinite()
        return replace(
            self, points=self.points[kept], log_density=self.log_density[kept], log_weights=self.log_weights[:, kept]
        )

    @cached_property
    def log_totals(self) -> Tensor:
        """(1 + R,)"""
        return self.log_weights.logsumexp(-1)

    @cached_property
    def weights(self) -> Tensor:
        """(1 + R, N), each row summing to one."""
        return (self.log_weights - self.log_totals[:, None]).exp()

    @cached_property
    def means(self) -> Tensor:
        """(1 + R, p)"""
        return self.weights @ self.points

    @cached_property
    def covariances(self) -> Tensor:
        """(1 + R, p, p)"""

        def covariance(weights: Tensor, means: Tensor) -> Tensor:
            centred = self.points - means[:, None]
            return (centred * weights[..., None]).mT @ centred

        return in_chunks(covariance, self.weights, self.means, entries=self.points.numel())

    @cached_property
    def effective_sizes(self) -> Tensor:
        """(p,): how many independent draws would give each mean as precisely."""
        variances = self.weights[0] @ (self.points - self.means[0]).square()
        return variances / self.estimate(self.means).error.square()

    @cached_property
    def largest_error(self) -> float:
        """Over the log total, and over the means and covariances in units of the standard deviations."""
        spread = self.covariances[0].diagonal().sqrt()
        errors = [
            self.estimate(self.log_totals).error,
            (self.estimate(self.means).error / spread).max(),
            (self.estimate(self.covariances).error / spread.outer(spread)).max() / 2,
        ]
        return float(torch.stack(errors).nan_to_num(math.inf, math.inf).max())

    @cached_property
    def factors(self) -> Tensor:
        """(1 + R, p, p): Cholesky factors of the covariances, NaN where there is none."""
        factors, failed = torch.linalg.cholesky_ex(self.covariances)
        return factors.masked_fill(failed.bool()[:, None, None], math.nan)

    def standardised(self, rows: Tensor | int = 0, points: Tensor | None = None) -> Tensor:
        """(..., N, p): the points, or others, with zero mean and identity covariance under these weightings."""
        centred = (self.points if points is None else points) - self.means[rows].unsqueeze(-2)
        return torch.linalg.solve_triangular(self.factors[rows].mT, centred, upper=True, left=False)

    def estimate(self, rows: Tensor) -> Estimate:
        """A quantity computed under each weighting, (1 + R, ...), as a value with its error."""
        return Estimate(rows[0], self.error_from(rows[1:] - rows[0]))

    def error_from(self, deviations: Tensor) -> Tensor:
        """(R, ...) to (...)."""
        inflation = len(deviations) - 1 if self.random else 1
        return (inflation * (1 + self.unseen) * deviations.square().mean(0)).sqrt()

    def per_weighting(self, statistic: Callable[[Tensor], Tensor]) -> Tensor:
        """``statistic(rows)`` over all 1 + R row indices, in pieces small enough to hold (rows, N, p) arrays."""
        rows = torch.arange(len(self.log_weights), device=self.points.device)
        return in_chunks(statistic, rows, entries=self.points.numel())

    def quantile(self, levels: Tensor) -> Tensor:
        """(q,) to (q, p)."""
        values, below = self._distribution_functions(self.weights[0])
        return interpolate(levels.expand(len(values), -1), below, values).T

    def probability_between(self, lower: Tensor, upper: Tensor) -> Estimate:
        """Each coordinate's mass in its own interval; all (p,)."""
        if self.random:
            return self.estimate(self.weights @ ((self.points >= lower) & (self.points <= upper)).double())
        ends = torch.stack([lower, upper], -1)
        rows = [interpolate(ends, *self._distribution_functions(weights)).diff()[:, 0] for weights in self.weights]
        return self.estimate(torch.stack(rows))

    def _distribution_functions(self, weights: Tensor) -> tuple[Tensor, Tensor]:
        """Sorted values (p, N) and the mass below each, a point's own weight lying half on either side."""
        values, order = self.points[weights > 0].T.sort()
        ordered = weights[weights > 0][order]
        return values, ordered.cumsum(-1) - 0.5 * ordered


def kish_size(log_weights: Tensor) -> Tensor:
    """(..., N) to (...): how many equally weighted points the weighted ones are worth."""
    return log_weights.softmax(-1).square().sum(-1).reciprocal().nan_to_num(0.0)


def mean_and_factor(points: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
    """Of points (N, p) with normalised weights (N,): the mean (p,), and a Cholesky factor of the covariance (p, p)."""
    mean = weights @ points
    covariance = ((points - mean).T * weights) @ (points - mean)
    return mean, torch.linalg.cholesky(covariance + (1e-12 * covariance.diagonal() + 1e-300).diag())


def resample(weights: Tensor, count: int, offset: Tensor | float = 0.5) -> Tensor:
    """(count,) ascending indices, each as frequent as its weight allows. ``offset`` lies in (0, 1)."""
    levels = (torch.arange(count, dtype=weights.dtype, device=weights.device) + offset) / count
    cumulative = weights.cumsum(0)
    return torch.searchsorted(cumulative, levels * cumulative[-1])
