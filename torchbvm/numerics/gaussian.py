"""The Gaussian log density and its derivatives by formula, without jitter.

Shapes: B items, each of b independent blocks of n observations, with k columns of data per block.
"""

import math
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor


class Moments(NamedTuple):
    mean: Tensor  # (B, b, n)
    covariance: Tensor  # (B, b, n, n)


class Expansion(NamedTuple):
    """The log density when the mean moves by t along k directions: value + t' gradient - t' curvature t / 2."""

    value: Tensor  # (B,)
    gradient: Tensor  # (B, k)
    curvature: Tensor  # (B, k, k)


class Gaussian:
    """N(mean, covariance) factorised once and confronted with data.

    The first ``replicates`` of the ``columns`` (B, b, n, k) are observations. Any others are a square root of
    the data's covariance, which turns the log density into its expectation over the data.
    With ``overwrite`` the factor takes the covariance's place, which halves the traffic through the cache.
    """

    def __init__(self, moments: Moments, columns: Tensor, replicates: int, overwrite: bool = False) -> None:
        self.replicates = replicates
        self._spread_columns = columns.shape[-1] - replicates
        matrix = moments.covariance.mT  # LAPACK is column-major
        in_place = (matrix, matrix.new_empty(matrix.shape[:2], dtype=torch.int32)) if overwrite else None
        self.factor, self._failure = torch.linalg.cholesky_ex(matrix, out=in_place)
        self._whitened = self._whiten(columns - self.per_column(moments.mean))

    def per_column(self, mean: Tensor) -> Tensor:
        """(..., n) to (..., n, k): a mean belongs to the observed columns only."""
        observed = mean.unsqueeze(-1).expand(*mean.shape, self.replicates)
        return torch.nn.functional.pad(observed, (0, self._spread_columns)) if self._spread_columns else observed

    @cached_property
    def log_density(self) -> Tensor:
        """(B,), and -inf for an item whose covariance is not positive definite."""
        return self.grouped_log_density(1)[:, 0]

    def grouped_log_density(self, groups: int) -> Tensor:
        """(B, groups): the same for each of several data sets, whose columns stand side by side."""
        blocks, size = self.factor.shape[1:3]
        normaliser = self.factor.diagonal(0, -2, -1).log().sum((1, 2)) + 0.5 * blocks * size * math.log(2 * math.pi)
        squares = self._whitened.unflatten(-1, (groups, -1)).square().sum((1, 2, 4))
        value = -0.5 * squares - self.replicates // groups * normaliser[:, None]
        return value.masked_fill(self._failure.any(1, keepdim=True) | ~value.isfinite(), -math.inf)

    @cached_property
    def weights(self) -> Tensor:
        """C⁻¹(y - m), (B, b, n, k)."""
        return torch.linalg.solve_triangular(self.factor.mT, self._whitened, upper=True)

    @cached_property
    def precision(self) -> Tensor:
        """C⁻¹, (B, b, n, n). Meaningless where the log density is -inf."""
        if self.factor.is_cuda:  # three times the arithmetic of cholesky_inverse, in a third of the time
            inverse = self._whiten(torch.ones_like(self.factor[0, 0, 0]).diag())
            return inverse.mT @ inverse
        # A zero pivot would make the whole batch raise.
        self.factor.diagonal(0, -2, -1).masked_fill_(self._failure.bool().unsqueeze(-1), 1.0)
        return torch.cholesky_inverse(self.factor).mT  # symmetric; this way round it is row-major

    def sensitivities(self) -> Moments:
        """The derivatives of the log density in the mean and in the covariance."""
        precision, weights = self.precision.flatten(0, 1), self.weights.flatten(0, 1)
        in_covariance = torch.baddbmm(precision, weights, weights.mT, beta=-0.5 * self.replicates, alpha=0.5)
        return Moments(self.weights[..., : self.replicates].sum(-1), in_covariance.view(self.factor.shape))

    def expansion(self, directions: Tensor) -> Expansion:
        """Along ``directions`` (B, b, n, k)."""
        whitened = self._whiten(directions).flatten(1, 2)
        residual = self._whitened[..., : self.replicates].sum(-1, keepdim=True).flatten(1, 2)
        return Expansion(self.log_density, (whitened * residual).sum(1), self.replicates * whitened.mT @ whitened)

    def expansion_sensitivities(self, directions: Tensor, linear: Tensor, quadratic: Tensor) -> Moments:
        """The `sensitivities` of value + linear' gradient + sum(quadratic * curvature), up to an antisymmetric part.

        ``linear`` is (B, k), and ``quadratic`` (B, k, k). It uses up the `precision`, to save a pass over it.
        """
        solved = self.precision @ directions
        total = self.weights[..., : self.replicates].sum(-1, keepdim=True)
        linear, quadratic = linear[:, None, None], self.replicates * quadratic[:, None]
        left = torch.cat([self.weights, solved], -1).flatten(0, 1)
        right = torch.cat([0.5 * self.weights, -total * linear - solved @ quadratic], -1).flatten(0, 1)
        in_covariance = vars(self).pop("precision")
        in_covariance.view(-1, *self.factor.shape[2:]).baddbmm_(left, right.mT, beta=-0.5 * self.replicates)
        return Moments(total[..., 0] - self.replicates * (solved * linear).sum(-1), in_covariance)

    def inner_products(self, vectors: Tensor) -> Tensor:
        """v_i' C⁻¹ v_j summed over blocks and columns: (B, p, b, n, k) to (B, p, p)."""
        count, p, blocks, size, _ = vectors.shape
        whitened = self._whiten(vectors.permute(0, 2, 3, 4, 1).reshape(count, blocks, size, -1))
        flat = whitened.reshape(count, -1, p)
        return flat.mT @ flat

    def _whiten(self, columns: Tensor) -> Tensor:
        return torch.linalg.solve_triangular(self.factor, columns, upper=False)


def times_slope(matrices: Tensor, slope: Tensor) -> Tensor:
    """``matrices @ slope``, for a covariance's derivative (..., n, n). Those in a noise or a mean need no product."""
    diagonal = slope.diagonal(0, -2, -1)
    return matrices * diagonal.unsqueeze(-2) if slope.count_nonzero() == diagonal.count_nonzero() else matrices @ slope


def trace_products(matrices: Tensor) -> Tensor:
    """tr(M_i M_j) summed over blocks: (B, p, b, n, n) to (B, p, p)."""
    flat = matrices.flatten(2)
    # One transpose at a time, so that memory stays at p n².
    return torch.stack([(flat @ matrix.mT.flatten(1).unsqueeze(-1)).squeeze(-1) for matrix in matrices.unbind(1)], -1)
