"""A GPyTorch kernel as a sum of products of factors on separate columns, where it is one."""

import itertools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from gpytorch import kernels as stock
from torch import Tensor

from torchbvm import kernels
from torchbvm.quadrature.factors import Brownian, Compact, Factor, Linear, Radial, Sobolev
from torchbvm.quadrature.measures import Measure, Smooth


class Term(NamedTuple):
    scale: Tensor | float
    factors: tuple[Factor, ...]


type Form = list[Term]


class _Unknown(Exception):
    pass


def form_of(kernel: Any, dimension: int) -> Form | None:
    try:
        return _form(kernel, tuple(range(dimension)))
    except _Unknown:
        return None


def product_matern_form(lengthscale: Tensor, nu: float) -> Form:
    """``lengthscale`` is (..., d)."""
    return [Term(1.0, _matern_factors(tuple(range(lengthscale.shape[-1])), lengthscale, nu))]


def has_closed_form(form: Form | None, measure: Measure) -> bool:
    """The measure must make the factors independent."""
    if form is None or not isinstance(measure, Smooth):
        return False
    spread = measure.covariance.diagonal().sqrt()
    linked = measure.covariance.abs() > 1e-12 * spread.outer(spread)
    return all(
        all(factor.serves(measure.marginal(factor.columns)) for factor in factors)
        and not any(linked[list(a.columns)][:, list(b.columns)].any() for a, b in itertools.combinations(factors, 2))
        for _, factors in form
    )


def closed_form(form: Form, measure: Smooth, x: Tensor) -> tuple[Tensor, Tensor]:
    """The kernel mean (..., n) at points (n, d), and the double integral (...)."""
    means, total = torch.zeros_like(x[:, 0]), x.new_zeros(())
    for scale, factors in form:
        pairs = [(factor, measure.marginal(factor.columns)) for factor in factors]
        means = means + math.prod((factor.mean(part, x[:, factor.columns]) for factor, part in pairs), start=scale)
        total = total + math.prod((factor.total(part) for factor, part in pairs), start=scale)
    return means, total


def _form(kernel: Any, columns: tuple[int, ...]) -> Form:
    """By exact type, since a subclass may compute anything."""
    if kernel.active_dims is not None:
        columns = tuple(columns[index] for index in kernel.active_dims.tolist())
    if len(set(columns)) < len(columns):
        raise _Unknown
    return list(_terms(kernel, columns))


def _terms(kernel: Any, columns: tuple[int, ...]) -> Iterator[Term]:
    def each(values: Tensor) -> Tensor:
        return values.flatten().expand(len(columns))

    match type(kernel):
        case stock.ScaleKernel:  # it takes over its kernel's active_dims, and calls its forward
            yield from (
                Term(kernel.outputscale * scale, factors) for scale, factors in _terms(kernel.base_kernel, columns)
            )
        case stock.AdditiveKernel:
            yield from (term for part in kernel.kernels for term in _form(part, columns))
        case stock.ProductKernel:
            yield from map(_product, itertools.product(*(_form(part, columns) for part in kernel.kernels)))
        case stock.ConstantKernel:
            yield Term(kernel.constant.reshape(()), ())
        case stock.LinearKernel:
            yield Term(1.0, (Linear(columns, each(kernel.variance)),))
        case stock.RBFKernel:
            yield Term(1.0, (Radial(columns, each(kernel.lengthscale)),))
        case stock.MaternKernel:
            yield Term(1.0, (Radial(columns, each(kernel.lengthscale), kernel.nu, matern=True),))
        case stock.RQKernel:
            yield Term(1.0, (Radial(columns, each(kernel.lengthscale), float(kernel.alpha)),))
        case kernels.InverseMultiquadricKernel:
            yield Term(1.0, (Radial(columns, each(kernel.lengthscale) / math.sqrt(2 * kernel.beta), kernel.beta),))
        case kernels.ProductMaternKernel:
            yield Term(1.0, _matern_factors(columns, each(kernel.lengthscale), float(kernel.nu)))
        case kernels.AskeyKernel:
            yield Term(1.0, (Compact(columns, each(kernel.lengthscale), (1, -2, 1)),))
        case kernels.WendlandKernel:
            yield Term(1.0, (Compact(columns, each(kernel.lengthscale), (1, 0, -10, 20, -15, 4)),))
        case kernels.BrownianKernel:
            yield Term(kernel.variance.reshape(()), tuple(Brownian((column,)) for column in columns))
        case kernels.SobolevKernel:
            yield Term(1.0, (Sobolev(columns),))
        case _:
            raise _Unknown


def _product(terms: tuple[Term, ...]) -> Term:
    factors = tuple(factor for term in terms for factor in term.factors)
    columns = [column for factor in factors for column in factor.columns]
    if len(set(columns)) < len(columns):
        raise _Unknown
    return Term(math.prod(term.scale for term in terms), factors)


def _matern_factors(columns: tuple[int, ...], lengthscale: Tensor, nu: float) -> tuple[Factor, ...]:
    pairs = zip(columns, lengthscale.split(1, -1), strict=True)
    return tuple(Radial((column,), own, nu, matern=nu < math.inf) for column, own in pairs)
