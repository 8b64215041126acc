"""One prior distribution, evaluated for a batch and never raising outside its support."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.distributions import Distribution, constraints

from torchbvm.errors import ArgumentError


class Density:
    """A private float64 distribution over a tensor of the given shape."""

    def __init__(self, distribution: Distribution, shape: torch.Size, subject: str) -> None:
        self.distribution = distribution
        own = distribution.batch_shape + distribution.event_shape
        # At least one axis, or a prior that sums its last axis would sum our batch.
        self._shape = torch.Size((1,) * (max(1, len(own)) - len(shape))) + shape
        if any(theirs not in (1, ours) for theirs, ours in zip(reversed(own), reversed(self._shape), strict=False)):
            raise ArgumentError(
                f"The prior on {subject} has shape {tuple(own)}, which does not broadcast to the value's shape "
                f"{tuple(shape)}. Give the distribution scalar parameters, or one for each element."
            )
        support: Any = distribution.support
        while isinstance(support, constraints.independent):
            support = support.base_constraint
        if getattr(support, "is_discrete", False):
            raise ArgumentError(f"The prior on {subject} is discrete. Use a continuous distribution.")
        self.lower = getattr(support, "lower_bound", -math.inf)
        self.upper = getattr(support, "upper_bound", math.inf)
        self.elementwise = not distribution.event_shape

    def log_prob(self, values: Tensor) -> Tensor:
        """(B, *shape) to (B, terms): a term for each element if the density is `elementwise`."""
        return self.distribution.log_prob(values.reshape(len(values), *self._shape)).reshape(len(values), -1)

    def contains(self, values: Tensor) -> Tensor:
        """(B, *shape) to (B,)."""
        return ((values >= self.lower) & (values <= self.upper)).reshape(len(values), -1).all(1)

    def mass_between(self, lower: Tensor, upper: Tensor) -> Tensor | None:
        """For each element, flattened; None if the distribution cannot say."""
        lower, upper = lower.reshape(self._shape), upper.reshape(self._shape)
        cut_below, cut_above = lower > self.lower, upper < self.upper
        if not (cut_below | cut_above).any():
            return torch.ones_like(lower).flatten()
        try:
            below, above = self.distribution.cdf(lower), self.distribution.cdf(upper)
        except NotImplementedError:
            return None
        return (above.where(cut_above, 1.0) - below.where(cut_below, 0.0)).flatten()

    def __str__(self) -> str:
        distribution = self.distribution
        try:
            values = [getattr(distribution, name) for name in distribution.arg_constraints]
        except (AttributeError, NotImplementedError):
            values = []
        numbers = [f"{float(v.flatten()[0]):.3g}" if v.unique().numel() == 1 else ".." for v in values if torch.is_tensor(v)]
        return f"{type(distribution).__name__.removesuffix('Prior')}({', '.join(numbers)})"
