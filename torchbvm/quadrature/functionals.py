"""A Gaussian process given linear functionals of it: values, derivatives and integrals."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchbvm.errors import ArgumentError
from torchbvm.model.covariance import PrivateKernel
from torchbvm.numerics.batching import in_chunks
from torchbvm.numerics.conditioning import Conditioning
from torchbvm.numerics.isolation import autograd_available
from torchbvm.quadrature.embedding import embedded
from torchbvm.quadrature.factors import Radial
from torchbvm.quadrature.forms import form_of, has_closed_form
from torchbvm.quadrature.measures import Measure, require_measure
from torchbvm.quadrature.points import as_points, as_values, require_few

type Orders = tuple[int, ...]  # of a derivative, in each column

_HIGHEST_ORDER = 4


class Operator:
    """A sum of partial derivatives at each of n points. Operators at the same points add, and numbers scale them."""

    def __init__(self, points: Tensor, terms: dict[Orders, float]) -> None:
        self.points, self.terms = points, terms

    def __mul__(self, factor: float) -> "Operator":
        if not isinstance(factor, Real):
            return NotImplemented
        return Operator(self.points, {orders: factor * weight for orders, weight in self.terms.items()})

    __rmul__ = __mul__

    def __neg__(self) -> "Operator":
        return self * -1

    def __add__(self, other: "Operator") -> "Operator":
        if not (isinstance(other, Operator) and other.points.equal(self.points)):
            raise ArgumentError("Only derivatives and values at the same points can be added.")
        keys = self.terms | other.terms
        return Operator(
            self.points, {orders: self.terms.get(orders, 0) + other.terms.get(orders, 0) for orders in keys}
        )

    def __sub__(self, other: "Operator") -> "Operator":
        return self + -other


class Value(Operator):
    """The function at points (n, d)."""

    def __init__(self, x: Any) -> None:
        points = as_points(x, "x")
        super().__init__(points, {(0,) * points.shape[1]: 1.0})


class Derivative(Operator):
    """Its derivative at points (n, d), of these ``orders`` in each column."""

    def __init__(self, x: Any, orders: int | Sequence[int] = 1) -> None:
        points, each = as_points(x, "x"), tuple(orders) if isinstance(orders, Sequence) else (orders,)
        valid = all(isinstance(order, int) and order >= 0 for order in each) and sum(each) <= _HIGHEST_ORDER
        if not valid or len(each) != points.shape[1]:
            raise ArgumentError(
                f"orders takes {points.shape[1]} whole numbers, one for each column, that sum to at most "
                f"{_HIGHEST_ORDER}; not {orders!r}."
            )
        super().__init__(points, {each: 1.0})


class Laplacian(Operator):
    """The sum of its second derivatives at points (n, d)."""

    def __init__(self, x: Any) -> None:
        points = as_points(x, "x")
        columns = range(points.shape[1])
        super().__init__(points, {tuple(2 * (i == j) for j in columns): 1.0 for i in columns})


class Average:
    """Its integral against a measure."""

    def __init__(self, measure: Measure) -> None:
        self.measure, self.points = require_measure(measure), measure.mean[None]


type Functional = Operator | Average


class Marginals(NamedTuple):
    mean: Tensor  # (m,)
    variance: Tensor  # (m,)


@dataclass(frozen=True, repr=False)
class Conditioned:
    _kernel: PrivateKernel
    _observed: tuple[Functional, ...]
    _values: Tensor
    _given: Conditioning

    @property
    def jitter(self) -> float:
        """The share of each observation's variance that had to be added to it."""
        return self._given.jitter

    @autograd_available()
    def predict(self, functional: Functional) -> Marginals:
        """Of a `Value`, a `Derivative`, a `Laplacian`, a sum of those, or an `Average`."""
        _require_functional(functional, self._observed[0].points.shape[1])
        if isinstance(functional, Average):
            return self._marginals(functional)

        def some(points: Tensor) -> Marginals:
            return self._marginals(Operator(points, functional.terms))

        return in_chunks(some, functional.points.to(self._values), entries=4000, threads=False)

    def _marginals(self, functional: Functional) -> Marginals:
        cross = torch.cat([_covariance(self._kernel, each, functional) for each in self._observed])
        variances = _covariance(self._kernel, functional, functional).diagonal()
        return Marginals(self._values @ self._given.weights(cross), self._given.remaining(variances, cross))


@autograd_available()
def condition(kernel: Any, observations: Sequence[tuple[Functional, Any]]) -> Conditioned:
    """A zero-mean process with a GPyTorch kernel, given pairs of a functional and its exact values."""
    pairs = isinstance(observations, Sequence) and all(
        isinstance(each, tuple | list) and len(each) == 2 for each in observations
    )
    if not (pairs and observations):
        raise ArgumentError("Give a list of pairs, such as [(quadrature.Value(x), y)].")
    observed = tuple(functional for functional, _ in observations)
    for functional in observed:
        _require_functional(functional, None)
        _require_functional(functional, observed[0].points.shape[1])
    require_few(sum(len(each.points) for each in observed))
    private, device = PrivateKernel(kernel, observed[0].points), observed[0].points.device
    values = torch.cat([as_values(own, "The values", len(each.points), device) for each, own in observations])
    blocks = [[_covariance(private, row, column) for column in observed[: i + 1]] for i, row in enumerate(observed)]
    gram = torch.cat([torch.cat([*own, *(later[i].T for later in blocks[i + 1 :])], 1) for i, own in enumerate(blocks)])
    given = Conditioning.of(gram)
    given.require_met(values)
    return Conditioned(private, observed, values, given)


def _require_functional(functional: object, columns: int | None) -> None:
    if not isinstance(functional, Operator | Average):
        raise ArgumentError(f"Give a Value, Derivative, Laplacian or Average, not a {type(functional).__name__}.")
    as_points(functional.points, "The functional's points", columns)


def _covariance(kernel: PrivateKernel, first: Functional, second: Functional) -> Tensor:
    if isinstance(first, Operator) and isinstance(second, Operator):
        pairs = itertools.product(first.terms.items(), second.terms.items())
        terms = [
            a * b * _derivative(kernel, first.points, second.points, left, right) for (left, a), (right, b) in pairs
        ]
        return torch.stack(terms).sum(0)
    if isinstance(first, Operator):
        return _covariance(kernel, second, first).T
    if isinstance(second, Operator):
        terms = [
            weight * _averaged(kernel, first.measure, second.points, orders) for orders, weight in second.terms.items()
        ]
        return torch.stack(terms).sum(0)[None]
    if repr(first.measure) == repr(second.measure) and first.points.equal(second.points):
        return embedded(kernel, first.measure, first.points).total.reshape(1, 1)
    return embedded(kernel, first.measure, second.measure.streams().flatten(0, 1)).means.mean().reshape(1, 1)


def _derivative(kernel: PrivateKernel, first: Tensor, second: Tensor, left: Orders, right: Orders) -> Tensor:
    if not any(left + right):
        return kernel(first, second)
    total = first.new_zeros(len(first), len(second))
    for scale, factors in _smooth_terms(kernel, tuple(map(max, left, right))):
        parts = (
            each.derivative(
                first[:, each.columns],
                second[:, each.columns],
                *([orders[i] for i in each.columns] for orders in (left, right)),
            )
            for each in factors
        )
        total = total + math.prod(parts, start=scale)
    return total


def _averaged(kernel: PrivateKernel, measure: Measure, x: Tensor, orders: Orders) -> Tensor:
    """(n,): a derivative of the kernel mean, which is smooth enough for autograd."""
    if not any(orders):
        return embedded(kernel, measure, x).means
    if not _smooth_terms(kernel, orders):
        return torch.zeros_like(x[:, 0])
    if not has_closed_form(form_of(kernel.module, len(orders)), measure):
        points = measure.streams().flatten(0, 1)
        return _derivative(kernel, points, x, (0,) * len(orders), orders).mean(0)
    x = x.clone().requires_grad_()
    value = embedded(kernel, measure, x).means
    for column in (column for column, order in enumerate(orders) for _ in range(order)):
        value = torch.autograd.grad(value.sum(), x, create_graph=True)[0][:, column]
    return value.detach()


def _smooth_terms(kernel: PrivateKernel, orders: Orders) -> list[tuple[Tensor | float, list[Radial]]]:
    """Those that depend on every column with a derivative."""
    form, needed, found = form_of(kernel.module, len(orders)), {i for i, order in enumerate(orders) if order}, []
    for scale, factors in form or ():
        if needed <= {column for factor in factors for column in factor.columns}:
            found.append((scale, [factor for factor in factors if isinstance(factor, Radial)]))
            form = form if len(found[-1][1]) == len(factors) else None
    if form is None:
        raise ArgumentError(
            "Derivatives need a kernel that is built from RBF, Matérn, rational quadratic or inverse multiquadric "
            "ones, by scaling, by adding, or by multiplying over separate columns."
        )
    return found
