"""The product Matérn kernel, of any smoothness."""

import functools
import math
from collections.abc import Sequence
from numbers import Real
from typing import Any

import numpy as np
import torch
from gpytorch.constraints import Interval
from gpytorch.kernels import Kernel
from torch import Tensor

from torchbvm.errors import ArgumentError
from torchbvm.kernels.parts import column_pairs, polynomial, product
from torchbvm.numerics.gamma_rule import gamma_log_weights, gamma_nodes

ROUGHEST, SMOOTHEST = 0.25, 25.0
_FIRST_KNOT, _SPACING, _KNOTS = -45.0, 0.025, 2000  # in the logarithm of the distance
_TERMS, _LOG_CENTRE, _LOG_REACH = 48, math.log(ROUGHEST * SMOOTHEST) / 2, 0.51 * math.log(SMOOTHEST / ROUGHEST)


class ProductMaternKernel(Kernel):
    """The product over the columns of one-dimensional Matérn correlations. GPyTorch's own Matérn kernel is radial.

    Args:
        nu: the smoothness, from 0.25 to 25. Half-integers are fastest.
        learn_nu: makes it a parameter. Data seldom say much about it.
    """

    has_lengthscale = True

    def __init__(self, nu: float = 2.5, learn_nu: bool = False, **options: Any) -> None:
        super().__init__(**options)
        if not (isinstance(nu, Real) and ROUGHEST <= nu <= SMOOTHEST):
            raise ArgumentError(
                f"nu must be a number from {ROUGHEST} to {SMOOTHEST:g}, not {nu!r}. Beyond, use RBFKernel."
            )
        self._fixed_nu: float | None = None if learn_nu else float(nu)
        if learn_nu:
            constraint = Interval(ROUGHEST, SMOOTHEST)
            raw = constraint.inverse_transform(torch.full((*self.batch_shape, 1, 1), float(nu))).clamp(-15, 15)
            self.register_parameter("raw_nu", torch.nn.Parameter(raw))
            self.register_constraint("raw_nu", constraint)

    @property
    def nu(self) -> Tensor | float:
        """(..., 1, 1) if it is learned."""
        return self._fixed_nu or self.raw_nu_constraint.transform(self.raw_nu)

    def forward(self, x1: Tensor, x2: Tensor, diag: bool = False, **options: Any) -> Tensor:
        distances = [(first - second).abs() for first, second in column_pairs(x1, x2, diag, options)]
        value = product_matern(distances, self.lengthscale, self.nu)
        return value.squeeze(-1) if diag else value


def product_matern(distances: Sequence[Tensor], lengthscale: Tensor, nu: Tensor | float) -> Tensor:
    """For d ``distances`` (..., n, m), and a ``lengthscale`` (..., 1, d) or (..., 1, 1). An infinite nu gives RBF."""
    lengthscales = lengthscale.expand(*lengthscale.shape[:-1], len(distances)).split(1, -1)
    if not isinstance(nu, Tensor) and nu == math.inf:
        terms = (
            distance.square() * (-0.5 / each.square()) for distance, each in zip(distances, lengthscales, strict=True)
        )
        return functools.reduce(torch.add, terms).exp()
    scaled = [distance * ((2 * nu) ** 0.5 / each) for distance, each in zip(distances, lengthscales, strict=True)]
    if isinstance(nu, Tensor) or nu % 1 != 0.5:
        pieces = _pieces(torch.as_tensor(nu, dtype=torch.float64, device=lengthscale.device))
        return product(_interpolated(pieces, u.double()).to(u) for u in scaled)
    # In float32 the decay of many columns would underflow, and a polynomial of high degree overflow.
    doubles = [u.double() for u in scaled]
    polynomials = (polynomial(half_integer_coefficients(nu), u.clamp_max(1e3) if nu > 3 else u) for u in doubles)
    decay = functools.reduce(torch.add, doubles).neg().exp()
    return product([decay, *(polynomials if nu > 1 else ())]).to(scaled[0].dtype)


def half_integer_coefficients(nu: float) -> list[float]:
    """The correlation is exp(-u) times this polynomial in u = √(2 nu) distance / lengthscale."""
    degree = int(nu)
    return [2**k * math.comb(degree, k) / math.perm(2 * degree, k) for k in range(degree + 1)]


def _pieces(nu: Tensor) -> Tensor:
    """(..., 6, knots) for nu (..., 1, 1), or a scalar, from a Chebyshev series in its logarithm."""
    series = torch.from_numpy(_series()).to(nu.device)
    angles = ((nu.log() - _LOG_CENTRE) / _LOG_REACH).acos() * torch.arange(_TERMS, device=nu.device)
    return (angles.cos() @ series).view(*nu.shape[:-2], 6, _KNOTS)


@functools.cache
def _series() -> np.ndarray:
    """(terms, 6 knots). Not a tensor, which would keep the autograd mode of its first caller."""
    places = np.polynomial.chebyshev.chebpts1(_TERMS)
    nu = torch.from_numpy(np.exp(_LOG_CENTRE + _LOG_REACH * places))
    return np.polynomial.chebyshev.chebfit(places, _quintics(nu[:, None, None]).flatten(1).numpy(), _TERMS - 1)


def _quintics(nu: Tensor) -> Tensor:
    """(..., 6, knots): in log u, and matching the correlation and two derivatives at each knot.

    Torch has no Bessel function of any order. The correlation is the average of exp(-u² / 4G), for G ~ Gamma(nu).
    """
    nodes = gamma_nodes(float(nu.min()), float(nu.max()), nu.device)
    knots = _FIRST_KNOT + _SPACING * torch.arange(_KNOTS + 1, dtype=torch.float64, device=nu.device)
    exponents = (0.25 * (2 * knots - nodes[:, None]).exp()).clamp_max(600)
    weights, terms = gamma_log_weights(nodes, nu).exp(), (-exponents).exp()
    factors = 1, -2 * _SPACING * exponents, 4 * _SPACING**2 * exponents * (exponents - 1)
    value, slope, bend = (weights @ (terms * factor) for factor in factors)
    start = value[..., :-1], slope[..., :-1], bend[..., :-1] / 2
    a, b, c = value[..., 1:] - sum(start), slope[..., 1:] - start[1] - 2 * start[2], bend.diff()
    return torch.cat([*start, 10 * a - 4 * b + c / 2, 7 * b - 15 * a - c, 6 * a - 3 * b + c / 2], -2)


def _interpolated(pieces: Tensor, u: Tensor) -> Tensor:
    position = ((u.clamp_min(math.exp(_FIRST_KNOT)).log() - _FIRST_KNOT) / _SPACING).clamp(0, _KNOTS)
    index = position.detach().nan_to_num(0.0).long().clamp_max(_KNOTS - 1)
    fraction, value, flat = position - index, torch.zeros_like(position), index.flatten(-2)
    for row in reversed(pieces.unbind(-2)):
        value = row.expand(*flat.shape[:-1], -1).gather(-1, flat).view_as(index).addcmul(value, fraction)
    return value.where(u > 0, 1.0)
