"""A likelihood of one parameter as a Chebyshev series. Some 100 factorisations then stand in for thousands."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from torchbvm.numerics.bijections import LogWherePositive
from torchbvm.numerics.gaussian import Expansion
from torchbvm.numerics.likelihood import Likelihood
from torchbvm.numerics.maximiser import Slope

_DEGREES = (24, 48, 96, 192, 384)  # each keeps the nodes of the one before
_TOLERANCE = 1e-6  # in log likelihood
_OVERHANG = 1e-4  # of the half width: enough for a difference quotient at an edge


@dataclass(frozen=True)
class Tabulated(Likelihood):
    """Values and slopes come from ``series``, which is NaN outside its range. Everything else is exact."""

    series: Callable[[Tensor], Tensor]

    def composed(self, transform: Callable[[Tensor], Tensor]) -> "Tabulated":
        return replace(self, moments=lambda x: self.moments(transform(x)), series=lambda x: self.series(transform(x)))

    def value(self, x: Tensor, data: Tensor | None = None) -> Tensor:
        values = self.series(x.detach())
        outside = values.isnan()
        return values.masked_scatter(outside, super().value(x[outside]))

    def expansion(self, x: Tensor, directions: Tensor) -> Expansion:
        if directions.shape[-1]:
            return super().expansion(x, directions)
        return Expansion(self.value(x), x.new_empty(len(x), 0), x.new_empty(len(x), 0, 0))

    def slope(self, x: Tensor, steps: Tensor, data: Tensor | None = None) -> Slope:
        step = 100 * steps  # a second difference needs a longer one
        below, here, above = self.value(torch.cat([x - step, x, x + step])).view(3, -1, 1)
        curvature = ((2 * here - above - below) / step.square()).clamp_min(0)
        return Slope(here[:, 0], (above - below) / (2 * step), curvature[..., None])


def tabulated(likelihood: Likelihood, space: LogWherePositive, box: Tensor) -> Likelihood:
    """For one data set, over a ``box`` (2, 1) of natural values. If no series fits, the likelihood as it is."""
    lower, upper = space.from_natural(box)
    values = box.new_empty(0)
    for degree in _DEGREES:
        orders = torch.arange(degree + 1, dtype=box.dtype, device=box.device)
        angles = math.pi * orders / degree
        new = (orders % 2 == 1) | (not len(values))
        nodes = space.to_natural(lower.lerp(upper, (1 + angles[new, None].cos()) / 2))
        values = orders.masked_scatter(~new, values).masked_scatter(new, likelihood.value(nodes))
        if not values.isfinite().all():
            break
        halved = torch.where(orders % degree == 0, 0.5, 1.0).to(values)
        coefficients = halved * (orders.outer(angles).cos() @ (halved * values)) * 2 / degree
        if coefficients[-8:].abs().sum() < _TOLERANCE:
            series = _series(coefficients, space, lower, upper)
            return Tabulated(likelihood.moments, likelihood.columns, likelihood.replicates, series)
    return likelihood


def _series(coefficients: Tensor, space: LogWherePositive, lower: Tensor, upper: Tensor) -> Callable[[Tensor], Tensor]:
    orders = torch.arange(len(coefficients), dtype=lower.dtype, device=lower.device)

    def series(natural: Tensor) -> Tensor:
        position = (2 * space.from_natural(natural) - lower - upper) / (upper - lower)
        inside = position.abs() <= 1 + _OVERHANG
        polynomials = torch.special.chebyshev_polynomial_t(position.where(inside, 0.0), orders)
        return (polynomials @ coefficients).where(inside[:, 0], math.nan)

    return series
