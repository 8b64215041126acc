"""A Gaussian process given linear functionals of it."""

import itertools
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchbvm.errors import ArgumentError
from torchbvm.model.covariance import PrivateKernel
from torchbvm.numerics.batching import in_chunks
from torchbvm.numerics.conditioning import Conditioning
from torchbvm.numerics.isolation import autograd_available
from torchbvm.quadrature.embedding import PAIRED, embedded, from_points, standard_error
from torchbvm.quadrature.factors import Radial
from torchbvm.quadrature.forms import form_of, has_closed_form
from torchbvm.quadrature.functionals import Average, Functional, Operator, Orders, Value
from torchbvm.quadrature.measures import Measure
from torchbvm.quadrature.points import as_points, as_values, require_few

_FEW = 32  # points of each stream for an observed average: there may be many, and each pair costs the square


class Marginals(NamedTuple):
    mean: Tensor  # (m,)
    variance: Tensor  # (m,)


class _Sampled(NamedTuple):
    """Stands in for an `Average` whose covariances have no closed form: the average over some points of its measure.

    They must all use the same points, or a conditional variance, which is a small difference, would be mere noise.
    """

    streams: Tensor  # (N, R, d). Only a predicted mean can afford more than the first `PAIRED`


type _Computable = Functional | _Sampled


@dataclass(frozen=True, repr=False)
class Conditioned:
    _kernel: PrivateKernel
    _observed: tuple[_Computable, ...]
    _values: Tensor
    _given: Conditioning
    _columns: int

    @property
    def jitter(self) -> float:
        """The share of each observation's variance that had to be added to it."""
        return self._given.jitter

    @autograd_available()
    def predict(self, functional: Functional) -> Marginals:
        """Of a `Value`, a `Derivative`, a `Laplacian`, a sum of those, or an `Average`."""
        _require_functional(functional, self._columns)
        if isinstance(functional, Operator):

            def some(points: Tensor) -> Marginals:
                return self._marginals(Operator(points, functional.terms))

            return in_chunks(some, functional.points.to(self._values), entries=4000, threads=False)
        average = _computable(self._kernel, functional, self._observed, self._values.device, PAIRED)
        marginals = self._marginals(average)
        if not isinstance(average, _Sampled):
            return marginals
        points, coefficients = average.streams, self._given.weights(self._values[:, None])[:, 0]
        means = in_chunks(
            lambda some: coefficients @ self._cross(Value(some)), points.flatten(0, 1), entries=400, threads=False
        )
        streams = means.view(points.shape[:2]).mean(0)
        return Marginals(streams.mean()[None], marginals.variance + standard_error(streams).square())

    def _marginals(self, functional: _Computable) -> Marginals:
        cross, variances = self._cross(functional), _covariance(self._kernel, functional, functional).diagonal()
        return Marginals(self._values @ self._given.weights(cross), self._given.remaining(variances, cross))

    def _cross(self, functional: _Computable) -> Tensor:
        return torch.cat([_covariance(self._kernel, each, functional) for each in self._observed])


@autograd_available()
def condition(kernel: Any, observations: Sequence[tuple[Functional, Any]]) -> Conditioned:
    """A zero-mean process with a GPyTorch kernel, given pairs of a functional and its exact values."""
    pairs = isinstance(observations, Sequence) and all(
        isinstance(each, tuple | list) and len(each) == 2 for each in observations
    )
    if not (pairs and observations):
        raise ArgumentError("Give a list of pairs, such as [(quadrature.Value(x), y)].")
    like = _require_functional(observations[0][0], None).points
    require_few(sum(len(_require_functional(each, like.shape[1]).points) for each, _ in observations), like.device)
    private = PrivateKernel(kernel, like)
    values = torch.cat([as_values(own, "The values", len(each.points), like.device) for each, own in observations])
    observed: list[_Computable] = []
    for functional, _ in observations:
        observed.append(_computable(private, functional, observed, like.device, _FEW))
    given = Conditioning.of(_gram(private, observed))
    given.require_met(values)
    return Conditioned(private, tuple(observed), values, given, like.shape[1])


def _require_functional(functional: object, columns: int | None) -> Functional:
    if not isinstance(functional, Operator | Average):
        raise ArgumentError(f"Give a Value, Derivative, Laplacian or Average, not a {type(functional).__name__}.")
    as_points(functional.points, "The functional's points", columns)
    return functional


def _computable(
    kernel: PrivateKernel, functional: Functional, others: Iterable[_Computable], device: torch.device, count: int
) -> _Computable:
    """There is no closed form between two measures, so all but the first take ``count`` points of each stream."""
    if isinstance(functional, Operator):
        return functional
    measure = functional.measure.to(device)
    if not has_closed_form(form_of(kernel.module, measure.dimension), measure):
        return _Sampled(measure.streams())
    alone = all(repr(other.measure) == repr(measure) for other in others if isinstance(other, Average))
    return Average(measure) if alone else _Sampled(measure.streams()[:count])


def _gram(kernel: PrivateKernel, observed: Sequence[_Computable]) -> Tensor:
    def own(functional: _Computable) -> Tensor:
        if not isinstance(functional, _Sampled):
            return _covariance(kernel, functional, functional)
        # What was observed is the true average, so the error of the points acts as noise.
        found = from_points(kernel, functional.streams[:PAIRED], functional.streams[0, :1])
        return (found.total + found.paired_variance).reshape(1, 1)

    lower = [
        [*(_covariance(kernel, row, column) for column in observed[:i]), own(row)] for i, row in enumerate(observed)
    ]
    return torch.cat([torch.cat([*row, *(later[i].T for later in lower[i + 1 :])], 1) for i, row in enumerate(lower)])


def _covariance(kernel: PrivateKernel, first: _Computable, second: _Computable) -> Tensor:
    match first, second:
        case _Sampled(streams), _:
            return _covariance(kernel, Value(streams[:PAIRED].flatten(0, 1)), second).mean(0, keepdim=True)
        case Operator() as first, Operator() as second:
            pairs = itertools.product(first.terms.items(), second.terms.items())
            terms = [
                a * b * _derivative(kernel, first.points, second.points, left, right) for (left, a), (right, b) in pairs
            ]
            return torch.stack(terms).sum(0)
        case Average(measure=measure), Operator(points=points, terms=weights):
            terms = [weight * _averaged(kernel, measure, points, orders) for orders, weight in weights.items()]
            return torch.stack(terms).sum(0)[None]
        case Average(measure=measure, points=points), Average():
            return embedded(kernel, measure, points).total.reshape(1, 1)
    return _covariance(kernel, second, first).T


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
    """(n,): a derivative of a kernel mean in closed form, which is smooth enough for autograd."""
    if not any(orders):
        return embedded(kernel, measure, x).means
    if not _smooth_terms(kernel, orders):
        return torch.zeros_like(x[:, 0])
    x = x.clone().requires_grad_()
    value = embedded(kernel, measure, x).means
    for column in (column for column, order in enumerate(orders) for _ in range(order)):
        value = torch.autograd.grad(value.sum(), x, create_graph=True)[0][:, column]
    return value.detach()


def _smooth_terms(kernel: PrivateKernel, orders: Orders) -> list[Any]:
    """Those that depend on every column with a derivative. Their factors are all `Radial`."""
    form, needed = form_of(kernel.module, len(orders)), {i for i, order in enumerate(orders) if order}
    terms = [term for term in form or () if needed <= {column for factor in term.factors for column in factor.columns}]
    if form is None or not all(isinstance(factor, Radial) for term in terms for factor in term.factors):
        raise ArgumentError(
            "Derivatives need a kernel that is built from RBF, Matérn, rational quadratic or inverse multiquadric "
            "ones, by scaling, by adding, or by multiplying over separate columns."
        )
    return terms
