"""What is known about an integral: a mixture of normal or Student-t distributions."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import scipy
import torch
from torch import Tensor

from torchbvm.errors import ArgumentError, require_level
from torchbvm.numerics.bisection import last_true
from torchbvm.quadrature.points import as_tensor
from torchbvm.quadrature.rules import Rule
from torchbvm.text import interval, numbered, rounded


class Components(NamedTuple):
    """K distributions, each from one kernel."""

    shares: Tensor  # (K,), summing to one
    centres: Tensor  # (K,)
    squared_scales: Tensor  # (K,), without the numerical error
    floors: Tensor  # (K,), of the squared scales
    errors: Tensor  # (K,), of the centres
    freedoms: Tensor  # (K,); infinite for a normal distribution
    weights: Tensor  # (K, n)

    @staticmethod
    def of(
        rule: Rule, amplitude: Tensor | float, share: Tensor | float, freedom: Tensor | float = math.inf
    ) -> "Components":
        """``amplitude`` multiplies the kernel."""
        ones = torch.ones_like(rule.estimate).reshape(-1)
        return Components(
            shares=share * ones,
            centres=rule.estimate * ones,
            squared_scales=amplitude * rule.variance * ones,
            floors=amplitude * rule.floor * ones,
            errors=rule.numerical_error * ones,
            freedoms=freedom * ones,
            weights=torch.atleast_2d(rule.weights),
        )

    @staticmethod
    def joined(parts: "list[Components]") -> "Components":
        return Components(*map(torch.cat, zip(*parts, strict=True)))


@dataclass(frozen=True, repr=False)
class Integral:
    """The distribution of an integral, given the ``values`` (n,) at the ``nodes`` (n, d)."""

    nodes: Tensor
    values: Tensor
    components: Components
    jitter: float = 0.0  # the share of each value's variance that was added to it
    smoothness: dict[float, float] = field(default_factory=dict)  # by default: the probability of each Matérn nu
    converged: bool | None = None  # whether a tolerance was met, if there was one
    notes: tuple[str, ...] = ()

    @property
    def mean(self) -> Tensor:
        return self.components.shares @ self.components.centres

    @property
    def variance(self) -> Tensor:
        """With the numerical error counted. Infinite if the values cannot bound it."""
        shares, centres = self.components[:2]
        return shares @ (self._inflation * self._scales.square() + (centres - self.mean).square())

    @property
    def weights(self) -> Tensor:
        """(n,): the mean is ``weights @ values``, plus the part of a model's own mean function that they leave out."""
        return self.components.shares @ self.components.weights

    @property
    def rounding_floor(self) -> Tensor:
        """The variance that rounding hides. The variance is never below it, and near it means nothing more."""
        return self.components.shares @ (self._inflation * self.components.floors).nan_to_num(0.0, 0.0)

    @property
    def numerical_error(self) -> Tensor:
        """Of the mean, from kernel means that have no closed form."""
        return self.components.shares @ self.components.errors

    def cdf(self, value: Any) -> Tensor:
        """The probability that the integral is below each of the values (...)."""
        return self._below(as_tensor(value, "value", self.nodes.device)[..., None] - self.components.centres)

    def interval(self, level: float = 0.95) -> Tensor:
        """(2,), with equal tails."""
        require_level(level)
        reach = -self._student(scipy.special.stdtrit, self.components.shares.new_tensor((1 - level) / 2)) * self._scales
        # Each end lies between those of the components.
        ends = self.components.centres + torch.stack([-reach, reach])
        lowest, highest = ends.aminmax(dim=1)
        if not ends.isfinite().all():
            return torch.stack([lowest[0], highest[1]])
        levels = ends.new_tensor([1 - level, 1 + level]) / 2
        return last_true(
            lambda value: self._below(value[:, None] - self.components.centres) <= levels, lowest, highest, steps=50
        )

    def mass_outside(self, centre: Any, radius: float) -> Tensor:
        """The probability of being over ``radius`` from ``centre``. About the true value, it shows the contraction."""
        if not (isinstance(radius, int | float | Tensor) and radius >= 0):
            raise ArgumentError(f"radius must be a number of at least 0, not {radius!r}.")
        offsets = as_tensor(centre, "centre", self.nodes.device)[..., None] - self.components.centres
        return self._below(offsets - radius) + self._below(-offsets - radius)  # lower tails keep their digits

    def _below(self, offsets: Tensor) -> Tensor:
        """(..., K) from each component's centre, to a probability (...)."""
        return self._student(scipy.special.stdtr, (offsets / self._scales).nan_to_num(0.0)) @ self.components.shares

    def _student(self, function: Callable[[np.ndarray, np.ndarray], np.ndarray], values: Tensor) -> Tensor:
        return torch.from_numpy(function(self.components.freedoms.cpu().numpy(), values.cpu().numpy())).to(values)

    @functools.cached_property
    def _scales(self) -> Tensor:
        return (self.components.squared_scales + self.components.errors.square()).sqrt()

    @property
    def _inflation(self) -> Tensor:
        """(K,): a variance over its squared scale."""
        return (1 - 2 / self.components.freedoms).clamp_min(0).reciprocal()

    def __repr__(self) -> str:
        lower, upper = self.interval().tolist()
        mean, deviation = rounded(float(self.mean), (upper - lower) / 4, 3), rounded(float(self.variance.sqrt()), 0.0)
        line = f"Integral: {mean} ± {deviation}, with the 95% interval {interval((lower, upper))}"
        line += f", from {len(self.nodes):,} values"
        floor = ["The variance is at the floor that rounding sets."] if self.variance < 2 * self.rounding_floor else []
        return f"{line}\n{numbered([*self.notes, *floor])}".rstrip()
