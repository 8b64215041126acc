"""Kernels without a lengthscale, whose spaces are tensor products of Sobolev spaces."""

import math
from typing import Any

import scipy
import torch
from gpytorch.constraints import Positive
from gpytorch.kernels import Kernel
from torch import Tensor

from torchbvm.errors import require_count
from torchbvm.kernels.parts import column_pairs, polynomial, product


class _WithVariance(Kernel):
    """It starts at exactly 1, in any dtype."""

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self.register_parameter("raw_variance", torch.nn.Parameter(torch.zeros(*self.batch_shape, 1, 1)))
        self.register_constraint("raw_variance", Positive(transform=torch.exp, inv_transform=torch.log))

    @property
    def variance(self) -> Tensor:
        return self.raw_variance_constraint.transform(self.raw_variance)

    @variance.setter
    def variance(self, value: Tensor | float) -> None:
        value = torch.as_tensor(value, dtype=self.raw_variance.dtype, device=self.raw_variance.device)
        self.initialize(raw_variance=self.raw_variance_constraint.inverse_transform(value))


class BrownianKernel(_WithVariance):
    """``variance`` times the product over the columns of min(x, x'). For negative inputs the motion runs backwards."""

    def forward(self, x1: Tensor, x2: Tensor, diag: bool = False, **options: Any) -> Tensor:
        pairs = column_pairs(x1, x2, diag, options)
        value = self.variance * product(a.abs().minimum(b.abs()) * (a * b >= 0) for a, b in pairs)
        return value.squeeze(-1) if diag else value


class SobolevKernel(_WithVariance):
    """That of the functions on the unit cube with ``order`` square-integrable derivatives in each input.

    It is the product over the columns of 1 + ``variance`` k, where k integrates to zero. Inputs outside [0, 1] count
    as the nearer end.
    """

    def __init__(self, order: int = 1, **options: Any) -> None:
        super().__init__(**options)
        require_count("order", order, 1, 10)
        self.order = order

    def forward(self, x1: Tensor, x2: Tensor, diag: bool = False, **options: Any) -> Tensor:
        pairs = column_pairs(x1.clamp(0, 1), x2.clamp(0, 1), diag, options)
        value = product(1 + self.variance * self._centred(first, second) for first, second in pairs)
        return value.squeeze(-1) if diag else value

    def _centred(self, first: Tensor, second: Tensor) -> Tensor:
        value = -((-1) ** self.order) * _bernoulli(2 * self.order, (first - second).abs())
        for degree in range(1, self.order + 1):
            value = value + _bernoulli(degree, first) * _bernoulli(degree, second)
        return value


def _bernoulli(degree: int, x: Tensor) -> Tensor:
    """The polynomial, over the factorial of its degree."""
    numbers = scipy.special.bernoulli(degree).tolist()
    return polynomial(
        [numbers[degree - k] / (math.factorial(k) * math.factorial(degree - k)) for k in range(degree + 1)], x
    )
