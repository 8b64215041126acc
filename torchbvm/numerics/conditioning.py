"""Conditioning a Gaussian on n observations. What is predicted differs only in its covariance with them."""

from typing import NamedTuple

import torch
from torch import Tensor

from torchbvm.errors import ArgumentError

EPSILON = torch.finfo(torch.float64).eps
_MOST_JITTER, _MOST_MISSED = 1e-6, 1e-3


class Conditioning(NamedTuple):
    factor: Tensor  # (..., n, n), of the observations' covariance with its jitter
    jitter: float  # as a share of each variance

    @staticmethod
    def of(covariance: Tensor, variances: Tensor | None = None) -> "Conditioning":
        """With the least jitter that lifts every pivot above the rounding error: none, if it can.

        That error is a share of the ``variances`` (..., n) from which it was computed; by default, of its own.
        """
        variances = covariance.diagonal(0, -2, -1) if variances is None else variances
        jitter, rounding = 0.0, EPSILON * covariance.shape[-1]
        while jitter <= _MOST_JITTER:
            factor, failed = torch.linalg.cholesky_ex(covariance + (jitter * variances).diag_embed())
            if not failed.any() and (factor.diagonal(0, -2, -1).square() > rounding * variances).all():
                return Conditioning(factor, jitter)
            jitter = 10 * max(jitter, rounding)
        raise ArgumentError(
            "The covariance of the observations is not positive definite. Check that the kernel is valid in this "
            "dimension, and that it gives each observation some variance."
        )

    def require_met(self, values: Tensor) -> None:
        """Jitter acts as noise, which must not be what explains exact values (n,)."""
        missed = self.jitter * self.factor.square().sum(-1) * self.weights(values[:, None])[:, 0]
        if len(values) and missed.abs().max() > _MOST_MISSED * values.abs().max():
            raise ArgumentError(
                "No function of this kernel meets the observations: they contradict each other, or the kernel is far "
                "too smooth for them. Remove repeated ones, or shorten its lengthscale."
            )

    def whitened(self, columns: Tensor) -> Tensor:
        """(..., n, m)"""
        return torch.linalg.solve_triangular(self.factor, columns, upper=False)

    def weights(self, cross: Tensor) -> Tensor:
        """(..., n, m): what each prediction takes from each observation."""
        return torch.linalg.solve_triangular(self.factor.mT, self.whitened(cross), upper=True)

    def remaining(self, variances: Tensor, cross: Tensor) -> Tensor:
        """(..., m): what is left of these prior variances."""
        return (variances - self.whitened(cross).square().sum(-2)).clamp_min(0)
