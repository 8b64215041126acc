"""Kernels of the distance r between inputs that have been divided by the lengthscales."""

import functools
import math
from numbers import Real
from typing import Any

import torch
from gpytorch.kernels import Kernel
from torch import Tensor

from torchbvm.errors import ArgumentError
from torchbvm.kernels.parts import column_pairs


class _Radial(Kernel):
    has_lengthscale = True

    def _squares(self, x1: Tensor, x2: Tensor, diag: bool, options: dict[str, Any]) -> Tensor:
        """r², by direct differences. GPyTorch's own cancel, which a kink at zero would show."""
        precisions = self.lengthscale.pow(-2).expand(*self.lengthscale.shape[:-1], x1.shape[-1]).split(1, -1)
        pairs = zip(column_pairs(x1, x2, diag, options), precisions, strict=True)
        squares = functools.reduce(torch.add, ((first - second).square() * each for (first, second), each in pairs))
        return (squares.squeeze(-1) if diag else squares).clamp_min(1e-36)  # so that its root has a derivative


class InverseMultiquadricKernel(_Radial):
    """(1 + r²)^-beta. The lengthscale is the c of (c² + distance²)^-beta, which this is up to a constant."""

    def __init__(self, beta: float = 0.5, **options: Any) -> None:
        super().__init__(**options)
        if not (isinstance(beta, Real) and 0 < beta < math.inf):
            raise ArgumentError(f"beta must be a positive number, not {beta!r}.")
        self.beta: float = float(beta)

    def forward(self, x1: Tensor, x2: Tensor, diag: bool = False, **options: Any) -> Tensor:
        return (1 + self._squares(x1, x2, diag, options)).pow(-self.beta)


class AskeyKernel(_Radial):
    """(1 - r)₊^j: continuous, and zero beyond a lengthscale. j is 2, or more if the dimension needs it."""

    def forward(self, x1: Tensor, x2: Tensor, diag: bool = False, **options: Any) -> Tensor:
        return (1 - self._squares(x1, x2, diag, options).sqrt()).clamp_min(0).pow(_least_power(x1))


class WendlandKernel(_Radial):
    """(1 - r)₊^j (j r + 1): twice differentiable, and zero beyond a lengthscale. j is 4, or more if need be."""

    def forward(self, x1: Tensor, x2: Tensor, diag: bool = False, **options: Any) -> Tensor:
        distance, power = self._squares(x1, x2, diag, options).sqrt(), _least_power(x1) + 2
        return (1 - distance).clamp_min(0).pow(power) * (power * distance + 1)


def _least_power(x: Tensor) -> int:
    """That keeps (1 - r)₊ positive definite."""
    return max(2, x.shape[-1] // 2 + 1)
