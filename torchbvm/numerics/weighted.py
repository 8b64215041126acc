"""A distribution as weighted points, with the numerical error of anything computed from them."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from torchbvm.numerics.batching import Tensors, in_chunks
from torchbvm.numerics.interpolation import interpolate
from torchbvm.numerics.stacks import Rows


class Estimate(NamedTuple):
    value: Tensor
    error: Tensor

    def only(self, known: Tensor) -> "Estimate":
        """NaN elsewhere."""
        return Estimate(self.value.where(known, math.nan), self.error.where(known, math.nan))


@dataclass(frozen=True)
class WeightedPoints:
    """N points of an unnormalised density, under 1 + R weightings. The axes "..." run over densities, if several.

    Each row of weights sums to an estimate of the density's integral. Row 0 gives the answer. The others are
    perturbations of it (a jackknife's, or a quadrature rule of lower order) whose scatter gives the error.
    """

    points: Tensor  # (..., N, p), finite even where the density is zero
    log_density: Tensor  # (..., N)
    log_weights: Tensor  # (1 + R, ..., N)
    random: bool  # whether the points are random, and the other rows a jackknife
    unseen: Tensor | None = None  # (...): the variance allowed for mass that no point has found, over the scatter's

    @staticmethod
    def jackknifed(points: Tensor, log_density: Tensor, log_weights: Tensor, rows: Tensor) -> "WeightedPoints":
        """From random points whose ``log_weights`` (D, N) average to the integral, and their `jackknife_rows`."""
        found = log_density.isfinite()
        best = points.take_along_dim(log_density.where(found, -math.inf).argmax(-1)[:, None, None], 1)
        log_density, log_weights = (part.where(found, -math.inf) for part in (log_density, log_weights))
        return WeightedPoints(points.where(found[..., None], best), log_density, log_weights + rows, random=True)

    def __getitem__(self, rows: Rows) -> "WeightedPoints":
        """These densities. An integer removes their axis, and None adds one."""
        unseen = None if self.unseen is None else self.unseen[rows]
        return WeightedPoints(self.points[rows], self.log_density[rows], self.log_weights[:, rows], self.random, unseen)

    def without_empty_points(self) -> "WeightedPoints":
        """Those that are empty for every density are dropped."""
        kept = torch.atleast_2d(self.log_density.isfinite()).any(0).nonzero()[:, 0]
        points, log_density = self.points[..., kept, :], self.log_density[..., kept]
        return replace(self, points=points, log_density=log_density, log_weights=self.log_weights[..., kept])

    @cached_property
    def log_totals(self) -> Tensor:
        """(1 + R, ...)"""
        return self.log_weights.logsumexp(-1)

    @cached_property
    def weights(self) -> Tensor:
        """(1 + R, ..., N), each row summing to one."""
        return self.log_weights.softmax(-1)

    @cached_property
    def means(self) -> Tensor:
        """(1 + R, ..., p)"""
        return self.averages(self.points)

    @cached_property
    def covariances(self) -> Tensor:
        """(1 + R, ..., p, p)"""
        return self.per_weighting(lambda rows: mean_and_covariance(self.points, self.weights[rows])[1])

    @cached_property
    def effective_sizes(self) -> Tensor:
        """(..., p): how many independent draws would give each mean as precisely."""
        variances = weighted_mean((self.points - self.means[0].unsqueeze(-2)).square(), self.weights[0])
        return variances / self.estimate(self.means).error.square()

    @cached_property
    def largest_error(self) -> Tensor:
        """(...): over the log total, and over the means and covariances in units of the standard deviations."""
        spread = self.covariances[0].diagonal(0, -2, -1).sqrt()
        errors = [
            self.estimate(self.log_totals).error,
            (self.estimate(self.means).error / spread).amax(-1),
            (self.estimate(self.covariances).error / (spread[..., None] * spread[..., None, :])).amax((-2, -1)) / 2,
        ]
        return torch.stack(errors).nan_to_num(math.inf, math.inf).amax(0)

    @cached_property
    def factors(self) -> Tensor:
        """(1 + R, ..., p, p): Cholesky factors of the covariances, NaN where there is none."""
        factors, failed = torch.linalg.cholesky_ex(self.covariances)
        return factors.masked_fill(failed.bool()[..., None, None], math.nan)

    def averages(self, values: Tensor) -> Tensor:
        """(..., N, q) to (1 + R, ..., q)."""
        return (self.weights.movedim(0, -2) @ values).movedim(-2, 0)

    def standardised(self, rows: Tensor | int = 0, points: Tensor | None = None) -> Tensor:
        """The points (..., N, p), or others, with zero mean and identity covariance under these weightings."""
        centred = (self.points if points is None else points) - self.means[rows].unsqueeze(-2)
        return torch.linalg.solve_triangular(self.factors[rows].mT, centred, upper=True, left=False)

    def unstandardised(self, z: Tensor) -> Tensor:
        """(..., M, p): the inverse of `standardised`."""
        return self.means[0].unsqueeze(-2) + z @ self.factors[0].mT

    def estimate(self, rows: Tensor) -> Estimate:
        """A quantity computed under each weighting, along the first axis, as a value with its error."""
        return Estimate(rows[0], self.error_from(rows[1:] - rows[0]))

    def error_from(self, deviations: Tensor) -> Tensor:
        """Removes the first axis, of length R."""
        variance = (len(deviations) - 1 if self.random else 1) * deviations.square().mean(0)
        if self.unseen is not None:
            variance = variance * (1 + self.unseen[(..., *[None] * (variance.dim() - self.unseen.dim()))])
        return variance.sqrt()

    def per_weighting[Result: Tensors](self, statistic: Callable[[Tensor], Result]) -> Result:
        """``statistic(rows)`` over all 1 + R row indices, in pieces small enough to copy the points for each."""
        rows = torch.arange(len(self.log_weights), device=self.points.device)
        return in_chunks(statistic, rows, entries=self.points.numel())

    def quantile(self, levels: Tensor, row: int = 0) -> Tensor:
        """(..., q) to (..., q, p)."""
        values, below = self._distribution_functions(row)
        return interpolate(levels.unsqueeze(-2).expand(*values.shape[:-1], -1), below, values).mT

    def probability_between(self, lower: Tensor, upper: Tensor) -> Estimate:
        """Each coordinate's mass in its own interval; all (..., p)."""
        if self.random:
            inside = (self.points >= lower.unsqueeze(-2)) & (self.points <= upper.unsqueeze(-2))
            return self.estimate(self.averages(inside.double()))
        ends = torch.stack([lower, upper], -1)
        rows = [interpolate(ends, *self._distribution_functions(row)) for row in range(len(self.weights))]
        return self.estimate(torch.stack(rows).diff()[..., 0])

    def _distribution_functions(self, row: int) -> tuple[Tensor, Tensor]:
        """Sorted values (..., p, N) and the mass below each, a point's own weight lying half on either side."""
        weights = self.weights[row].unsqueeze(-2)
        # Points without weight are moved onto the last that has some.
        values, order = self.points.mT.where(weights > 0, math.inf).sort()
        values = values.minimum(values.nan_to_num(posinf=-math.inf).amax(-1, keepdim=True))
        ordered = weights.expand_as(order).gather(-1, order)
        return values, ordered.cumsum(-1) - 0.5 * ordered


def jackknife_rows(groups: Tensor, count: int) -> Tensor:
    """(1 + count, 1, N): the log weights of a plain average, then of each that leaves one of the groups (N,) out."""
    kept = (groups != torch.arange(-1, count, device=groups.device)[:, None, None]).double()
    return (kept / kept.sum(-1, keepdim=True)).log()


def kish_size(log_weights: Tensor) -> Tensor:
    """(..., N) to (...): how many equally weighted points the weighted ones are worth."""
    return log_weights.softmax(-1).square().sum(-1).reciprocal().nan_to_num(0.0)


def weighted_mean(values: Tensor, weights: Tensor) -> Tensor:
    """Of values (..., N, q) with normalised weights (..., N): (..., q)."""
    return (weights.unsqueeze(-2) @ values).squeeze(-2)


def mean_and_covariance(points: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
    """Of points (..., N, p) with normalised weights (..., N)."""
    mean = weighted_mean(points, weights)
    centred = points - mean.unsqueeze(-2)
    return mean, (centred * weights.unsqueeze(-1)).mT @ centred


def mean_and_factor(points: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
    """The same, with a Cholesky factor of the covariance."""
    mean, covariance = mean_and_covariance(points, weights)
    return mean, torch.linalg.cholesky(covariance + (1e-12 * covariance.diagonal(0, -2, -1) + 1e-300).diag_embed())


def resample(weights: Tensor, count: int, offset: float = 0.5) -> Tensor:
    """(..., count) ascending indices, each as frequent as its weight (..., N) allows. ``offset`` lies in (0, 1)."""
    levels = (torch.arange(count, dtype=weights.dtype, device=weights.device) + offset) / count
    cumulative = weights.cumsum(-1)
    return torch.searchsorted(cumulative, levels * cumulative[..., -1:])


def standardised_columns(values: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
    """Values (D, N, p) with zero mean and unit variance, and their standard deviations (D, 1, p)."""
    centred = values - weighted_mean(values, weights)[:, None]
    spread = weighted_mean(centred.square(), weights).sqrt()[:, None]
    return centred / spread, spread
