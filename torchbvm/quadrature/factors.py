"""Kernels on some of the columns, with their integrals and derivatives in closed form."""

import abc
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from torchbvm.errors import ArgumentError
from torchbvm.kernels.matern import half_integer_coefficients
from torchbvm.numerics.batching import in_chunks
from torchbvm.numerics.gamma_rule import gamma_log_weights, gamma_nodes
from torchbvm.quadrature.measures import Smooth, Uniform

type Moment = Callable[[Tensor, int], Tensor]  # the integral from 0 to u of a correlation times a power of u

_MARGIN = 0.2  # of smoothness beyond a derivative's order, below which the mixture's sharpest terms overflow
_FAR = 37.0  # lengthscales, at which an RBF kernel is about to underflow


@dataclass(frozen=True)
class Factor(abc.ABC):
    """Methods take the measure and the points (n, k) of its own k ``columns``."""

    columns: tuple[int, ...]

    def serves(self, measure: Smooth) -> bool:
        return True

    @abc.abstractmethod
    def mean(self, measure: Smooth, x: Tensor) -> Tensor:
        """(..., n)"""

    @abc.abstractmethod
    def total(self, measure: Smooth) -> Tensor:
        """(...)"""


@dataclass(frozen=True)
class Radial(Factor):
    """An RBF kernel, or a mixture of them over a gamma variable G of this ``shape``.

    The squared distance is multiplied by shape / G for a Matérn kernel, and by G / shape for a rational quadratic.
    """

    lengthscale: Tensor  # (..., k)
    shape: float = math.inf
    matern: bool = False

    def mean(self, measure: Smooth, x: Tensor) -> Tensor:
        if isinstance(measure, Uniform) and self._is_elementary and not x.requires_grad:
            return _mean_on_interval(self._moment, math.sqrt(2 * self.shape) / self.lengthscale, measure, x)
        sharpness, weights = self._mixture(0, x.device)

        def some(x: Tensor) -> Tensor:
            return (weights @ measure.rbf_mean(x, self.lengthscale, sharpness)).movedim(-1, 0)

        return in_chunks(some, x, entries=len(weights) * self.lengthscale.numel(), threads=False).movedim(0, -1)

    def total(self, measure: Smooth) -> Tensor:
        if isinstance(measure, Uniform) and self._is_elementary:
            return _total_on_interval(self._moment, math.sqrt(2 * self.shape) / self.lengthscale, measure)
        sharpness, weights = self._mixture(0, self.lengthscale.device)
        return measure.rbf_total(self.lengthscale, sharpness) @ weights

    def derivative(self, first: Tensor, second: Tensor, left: Sequence[int], right: Sequence[int]) -> Tensor:
        """(n, m), with these orders in each column of each argument. Autograd would be wrong at zero distance."""
        self.require_differentiable(max(sum(left), sum(right)))
        sharpness, weights = self._mixture((sum(left) + sum(right)) / 2, first.device)
        roots, orders = sharpness.sqrt()[:, None, None], list(map(sum, zip(left, right, strict=True)))
        sign = (-1) ** sum(left) / self.lengthscale.pow(first.new_tensor(orders)).prod()

        def some(first: Tensor) -> Tensor:
            offsets = (first[:, None] - second) / self.lengthscale
            value = (roots * offsets.norm(dim=-1)).clamp_max_(_FAR).square_().mul_(-0.5).exp_()
            for offset, order in zip(offsets.unbind(-1), orders, strict=True):
                if order:
                    value *= torch.special.hermite_polynomial_he((roots * offset).clamp_(-_FAR, _FAR), order)
            return sign * torch.tensordot(weights, value, 1)

        return in_chunks(some, first, entries=len(weights) * len(second))

    def require_differentiable(self, order: int) -> None:
        if order and self.matern and self.shape < order + _MARGIN:
            raise ArgumentError(
                f"A Matérn kernel with nu = {self.shape:g} is too rough for derivatives of order {order}. Use "
                f"nu = {order + 0.5:g} or more, or an RBF kernel."
            )

    @property
    def _is_elementary(self) -> bool:
        return self.matern and len(self.columns) == 1 and self.shape % 1 == 0.5

    def _moment(self, u: Tensor, power: int) -> Tensor:
        terms = enumerate(half_integer_coefficients(self.shape), power)
        return torch.stack(
            [c * math.factorial(k) * torch.special.gammainc(u.new_tensor(k + 1.0), u) for k, c in terms]
        ).sum(0)

    def _mixture(self, power: float, device: torch.device) -> tuple[Tensor, Tensor]:
        """The sharpnesses (J,) and their weights, times this power of the sharpness, which alone could overflow."""
        if self.shape == math.inf:
            return (torch.ones(1, dtype=torch.float64, device=device),) * 2
        least, greatest = (self.shape - power, self.shape) if self.matern else (self.shape, self.shape + power)
        nodes = gamma_nodes(least, greatest, device)
        log_sharpness = (nodes - math.log(self.shape)) * (-1 if self.matern else 1)
        weights = (gamma_log_weights(nodes, self.shape) + power * log_sharpness).exp()
        return log_sharpness.clamp(-250, 250).exp(), weights


@dataclass(frozen=True)
class Compact(Factor):
    """A polynomial in distance / lengthscale up to 1, and zero beyond, on one column."""

    lengthscale: Tensor  # (1,)
    coefficients: tuple[int, ...]  # from the constant term up

    def serves(self, measure: Smooth) -> bool:
        return isinstance(measure, Uniform) and measure.dimension == 1

    def mean(self, measure: Smooth, x: Tensor) -> Tensor:
        return _mean_on_interval(self._moment, 1 / self.lengthscale, measure, x)

    def total(self, measure: Smooth) -> Tensor:
        return _total_on_interval(self._moment, 1 / self.lengthscale, measure)

    def _moment(self, u: Tensor, power: int) -> Tensor:
        return torch.stack([c * u.clamp_max(1) ** k / k for k, c in enumerate(self.coefficients, power + 1)]).sum(0)


@dataclass(frozen=True)
class Brownian(Factor):
    """(abs(x) + abs(x') - abs(x - x')) / 2, on one column."""

    def mean(self, measure: Smooth, x: Tensor) -> Tensor:
        return (measure.mean_distance(0 * x[:1, 0]) + x[:, 0].abs() - measure.mean_distance(x[:, 0])) / 2

    def total(self, measure: Smooth) -> Tensor:
        return measure.mean_distance(0 * measure.mean)[0] - measure.mean_difference() / 2


@dataclass(frozen=True)
class Sobolev(Factor):
    def serves(self, measure: Smooth) -> bool:
        return isinstance(measure, Uniform) and bool(((measure.lower == 0) & (measure.upper == 1)).all())

    def mean(self, measure: Smooth, x: Tensor) -> Tensor:
        return torch.ones_like(x[:, 0])

    def total(self, measure: Smooth) -> Tensor:
        return torch.ones_like(measure.mean[0])


@dataclass(frozen=True)
class Linear(Factor):
    variances: Tensor  # (k,)

    def mean(self, measure: Smooth, x: Tensor) -> Tensor:
        return x @ (self.variances * measure.mean)

    def total(self, measure: Smooth) -> Tensor:
        return self.variances @ measure.mean.square()


def _mean_on_interval(moment: Moment, rate: Tensor, measure: Smooth, x: Tensor) -> Tensor:
    """Of a correlation in u = ``rate`` (..., 1) times the distance."""
    assert isinstance(measure, Uniform)
    ends = rate * (measure.upper - x[:, 0]), rate * (x[:, 0] - measure.lower)
    return torch.add(*(u.sign() * moment(u.abs(), 0) for u in ends)) / (rate * measure.width)


def _total_on_interval(moment: Moment, rate: Tensor, measure: Smooth) -> Tensor:
    assert isinstance(measure, Uniform)
    u = (rate * measure.width)[..., 0]
    return 2 * (u * moment(u, 0) - moment(u, 1)) / u.square()
