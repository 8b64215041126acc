"""Kernels of the distance r between inputs that have been divided by the lengthscales."""

import math
from numbers import Real
from typing import Any

from gpytorch.kernels import Kernel
from torch import Tensor

from torchbvm.errors import ArgumentError


class InverseMultiquadricKernel(Kernel):
    """(1 + r²)^-beta. The lengthscale is the c of (c² + distance²)^-beta, which this is up to a constant."""

    has_lengthscale = True

    def __init__(self, beta: float = 0.5, **options: Any) -> None:
        super().__init__(**options)
        if not (isinstance(beta, Real) and 0 < beta < math.inf):
            raise ArgumentError(f"beta must be a positive number, not {beta!r}.")
        self.beta = float(beta)

    def forward(self, x1: Tensor, x2: Tensor, diag: bool = False, **options: Any) -> Tensor:
        squares = self.covar_dist(x1 / self.lengthscale, x2 / self.lengthscale, diag, square_dist=True, **options)
        return (1 + squares).pow(-self.beta)


class AskeyKernel(Kernel):
    """(1 - r)₊^j: continuous, and zero beyond a lengthscale. j is 2, or more if the dimension needs it."""

    has_lengthscale = True

    def forward(self, x1: Tensor, x2: Tensor, diag: bool = False, **options: Any) -> Tensor:
        distance = self.covar_dist(x1 / self.lengthscale, x2 / self.lengthscale, diag, **options)
        return (1 - distance).clamp_min(0).pow(max(2, math.ceil((x1.shape[-1] + 1) / 2)))


class WendlandKernel(Kernel):
    """(1 - r)₊^j (j r + 1): twice differentiable, and zero beyond a lengthscale. j is 4, or more if need be."""

    has_lengthscale = True

    def forward(self, x1: Tensor, x2: Tensor, diag: bool = False, **options: Any) -> Tensor:
        distance = self.covar_dist(x1 / self.lengthscale, x2 / self.lengthscale, diag, **options)
        power = max(4, x1.shape[-1] // 2 + 3)
        return (1 - distance).clamp_min(0).pow(power) * (power * distance + 1)
