"""Genz's six families of test functions on the unit cube, with random constants and exact integrals."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import scipy
from torch import Tensor

from torchbvm.errors import ArgumentError, require_count
from torchbvm.quadrature.points import MAX_COLUMNS

# What the rates sum to, whatever the dimension.
_DIFFICULTIES = {
    "oscillatory": 9.0,
    "product peak": 7.25,
    "corner peak": 1.85,
    "gaussian": 7.03,
    "continuous": 20.4,
    "discontinuous": 4.3,
}
GENZ = tuple(_DIFFICULTIES)


class Integrand(NamedTuple):
    function: Callable[[Tensor], Tensor]
    integral: float


def genz(family: str, dimension: int, seed: int = 0) -> Integrand:
    """One member of a family in `GENZ`."""
    if family not in GENZ:
        raise ArgumentError(f"Unknown family {family!r}. Choose from {', '.join(GENZ)}.")
    require_count("dimension", dimension, 1, MAX_COLUMNS)
    require_count("seed", seed, 0)
    rng = np.random.default_rng([seed, GENZ.index(family), dimension])
    rates, centre = rng.uniform(0.1, 1, dimension), rng.uniform(0.1, 0.9, dimension)
    rates *= _DIFFICULTIES[family] / rates.sum()
    return Integrand(
        lambda x: _value(family, x, x.new_tensor(rates), x.new_tensor(centre)), float(_integral(family, rates, centre))
    )


def _value(family: str, x: Tensor, a: Tensor, u: Tensor) -> Tensor:
    match family:
        case "oscillatory":
            return (2 * math.pi * u[0] + x @ a).cos()
        case "product peak":
            return (1 + (a * (x - u)).square()).reciprocal().prod(-1)
        case "corner peak":
            return (1 + x @ a).pow(-len(a) - 1)
        case "gaussian":
            return (-(a * (x - u)).square().sum(-1)).exp()
        case "continuous":
            return (-(x - u).abs() @ a).exp()
    return (x @ a).exp() * (x <= u)[:, :2].all(-1)


def _integral(family: str, a: np.ndarray, u: np.ndarray) -> float:
    match family:
        case "oscillatory":
            return np.cos(2 * np.pi * u[0] + a.sum() / 2) * np.prod(2 * np.sin(a / 2) / a)
        case "product peak":
            return np.prod((np.arctan(a * u) + np.arctan(a * (1 - u))) / a)
        case "corner peak":  # as a gamma mixture of exponentials, since the sum over the corners cancels
            t, weights = scipy.special.roots_genlaguerre(80, len(a))
            return weights @ np.prod(scipy.special.exprel(-np.outer(t, a)), 1) / weights.sum()
        case "gaussian":
            return np.prod(np.sqrt(np.pi) / 2 * (scipy.special.erf(a * u) + scipy.special.erf(a * (1 - u))) / a)
        case "continuous":
            return np.prod((2 - np.exp(-a * u) - np.exp(-a * (1 - u))) / a)
    return np.prod(np.expm1(a * np.where(np.arange(len(a)) < 2, u, 1.0)) / a)
