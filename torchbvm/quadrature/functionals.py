"""Linear functionals of a function: values, derivatives and integrals."""

from collections.abc import Sequence
from numbers import Real
from typing import Any

from torch import Tensor

from torchbvm.errors import ArgumentError
from torchbvm.quadrature.measures import Measure, require_measure
from torchbvm.quadrature.points import as_points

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
