"""A distribution as weighted points, with the numerical error of anything computed from them."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from torchbvm.numerics.batching import in_chunks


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

    @staticmethod
    def jackknifed(points: Tensor, log_density: Tensor, log_weights: Tensor, groups: Tensor) -> "WeightedPoints":
        """From random points whose ``log_weights`` (N,) average to the integral, in independent ``groups`` (N,)."""
        kept = groups != torch.arange(-1, int(groups.max()) + 1, device=groups.device)[:, None]
        rows = log_weights.masked_fill(~kept, -math.inf) - kept.sum(-1, keepdim=True).double().log()
        return WeightedPoints(points, log_density, rows, random=True)

    def without_empty_points(self) -> "WeightedPoints":
        kept = self.log_density.isfinite()
        return WeightedPoints(self.points[kept], self.log_density[kept], self.log_weights[:, kept], self.random)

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

    def estimate(self, rows: Tensor) -> Estimate:
        """A quantity computed under each weighting, (1 + R, ...), as a value with its error."""
        return Estimate(rows[0], self.error_from(rows[1:] - rows[0]))

    def error_from(self, deviations: Tensor) -> Tensor:
        """(R, ...) to (...)."""
        inflation = len(deviations) - 1 if self.random else 1
        return (inflation * deviations.square().mean(0)).sqrt()

    def per_weighting(self, statistic: Callable[[Tensor], Tensor]) -> Tensor:
        """``statistic(rows)`` over all 1 + R row indices, in pieces small enough to hold (rows, N, p) arrays."""
        rows = torch.arange(len(self.log_weights), device=self.points.device)
        return in_chunks(statistic, rows, entries=self.points.numel())

    def quantile(self, levels: Tensor) -> Tensor:
        """(q,) to (q, p)."""
        values, below = self._distribution_functions(self.weights[0])
        return _interpolate(levels.expand(len(values), -1), below, values).T

    def probability_between(self, lower: Tensor, upper: Tensor) -> Estimate:
        """Each coordinate's mass in its own interval; all (p,)."""
        if self.random:
            return self.estimate(self.weights @ ((self.points >= lower) & (self.points <= upper)).double())
        ends = torch.stack([lower, upper], -1)
        rows = [_interpolate(ends, *self._distribution_functions(weights)).diff()[:, 0] for weights in self.weights]
        return self.estimate(torch.stack(rows))

    def _distribution_functions(self, weights: Tensor) -> tuple[Tensor, Tensor]:
        """Sorted values (p, N) and the mass below each, a point's own weight lying half on either side."""
        values, order = self.points[weights > 0].T.sort()
        ordered = weights[weights > 0][order]
        return values, ordered.cumsum(-1) - 0.5 * ordered


def _interpolate(x: Tensor, knots: Tensor, values: Tensor) -> Tensor:
    """Piecewise linear along the last axis, and constant beyond the ends."""
    right = torch.searchsorted(knots.contiguous(), x.contiguous()).clamp_max(knots.shape[-1] - 1)
    left = (right - 1).clamp_min(0)
    start, end = knots.gather(-1, left), knots.gather(-1, right)
    fraction = ((x - start) / (end - start)).nan_to_num(0.0).clamp(0, 1)
    return values.gather(-1, left).lerp(values.gather(-1, right), fraction)
