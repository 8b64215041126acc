"""A likelihood of one parameter as a Chebyshev series. Some 100 factorisations then stand in for thousands."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Self

import torch
from torch import Tensor

from torchbvm.numerics.batching import in_chunks
from torchbvm.numerics.bijections import LogWherePositive
from torchbvm.numerics.gaussian import Expansion
from torchbvm.numerics.likelihood import Likelihood
from torchbvm.numerics.maximiser import Slope
from torchbvm.numerics.stacks import over_points

_DEGREES = (24, 48, 96, 192, 384)  # each keeps the nodes of the one before
_TOLERANCE = 1e-6  # in log likelihood
_OVERHANG = 1e-4  # of the box's width: enough for a difference quotient at an edge


@dataclass(frozen=True)
class Tabulated(Likelihood):
    """Values and slopes come from the series where there is one. Everything else is exact."""

    coefficients: Tensor = field(kw_only=True)  # (data sets, terms), NaN where no series fits
    position: Callable[[Tensor], Tensor] = field(kw_only=True)  # maps the series' range to [-1, 1]

    def composed(self, transform: Callable[[Tensor], Tensor]) -> Self:
        return replace(super().composed(transform), position=lambda x: self.position(transform(x)))

    def select(self, rows: Tensor) -> Self:
        return replace(super().select(rows), coefficients=self.coefficients[rows])

    def value(self, x: Tensor, data: Tensor | None = None) -> Tensor:
        return over_points(self._flat_value, x.detach(), self.data_sets.expand(len(x)) if data is None else data)

    def table(self, x: Tensor) -> Tensor:
        return self.value(x.expand(len(self.columns), -1, -1))

    def expansion(self, x: Tensor, directions: Tensor, data: Tensor) -> Expansion:
        if directions.shape[-1]:
            return super().expansion(x, directions, data)
        return Expansion(self.value(x, data), x.new_empty(len(x), 0), x.new_empty(len(x), 0, 0))

    def slope(self, x: Tensor, steps: Tensor, data: Tensor | None = None) -> Slope:
        step = 100 * steps  # a second difference needs a longer one
        below, here, above = self.value(torch.stack([x - step, x, x + step], 1), data).split(1, -1)
        curvature = ((2 * here - above - below) / step.square()).clamp_min(0)
        return Slope(here[:, 0], (above - below) / (2 * step), curvature[..., None])

    def _flat_value(self, x: Tensor, data: Tensor) -> Tensor:
        orders = torch.arange(self.coefficients.shape[1], dtype=x.dtype, device=x.device)

        def series(angles: Tensor, data: Tensor) -> Tensor:
            return (angles * orders).cos_().mul_(self.coefficients[data]).sum(-1)

        values = in_chunks(series, self.position(x).acos(), data, entries=len(orders))
        outside = values.isnan().nonzero()[:, 0]
        return values.index_copy(0, outside, super().value(x[outside], data[outside]))


def tabulated(likelihood: Likelihood, space: LogWherePositive, box: Tensor) -> Tabulated:
    """Over a ``box`` (2, 1) of natural values."""
    lower, upper = space.from_natural(box)
    centre, reach = (lower + upper) / 2, (0.5 + _OVERHANG) * (upper - lower)
    rows = likelihood.data_sets  # those that no series has fitted yet
    values, found = box.new_empty(len(rows), 0), box.new_full((len(rows), 1), math.nan)
    for degree in _DEGREES:
        orders = torch.arange(degree + 1, dtype=box.dtype, device=box.device)
        angles = math.pi * orders / degree
        new = (orders % 2 == 1) | (not values.shape[1])
        known, values = values, box.new_empty(len(rows), len(orders))
        nodes = space.to_natural(centre + reach * angles[new, None].cos())
        values[:, ~new], values[:, new] = known, likelihood.select(rows).table(nodes)
        halved = torch.where(orders % degree == 0, 0.5, 1.0).to(values)
        coefficients = (values * halved) @ angles.outer(orders).cos() * halved * 2 / degree
        error = coefficients[:, -8:].abs().sum(-1)
        if (fits := error < _TOLERANCE).any():
            found = torch.nn.functional.pad(found, (0, len(orders) - found.shape[1]))
            found[rows[fits]] = coefficients[fits]
        rows, values = (part[~fits & error.isfinite()] for part in (rows, values))
        if not len(rows):
            break
    return Tabulated(
        **vars(likelihood), coefficients=found, position=lambda x: (space.from_natural(x) - centre) / reach
    )
