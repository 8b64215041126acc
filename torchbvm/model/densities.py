"""One prior distribution, evaluated for a batch and never raising outside its support."""

import math
from typing import Any

import torch
from gpytorch.priors import LKJCovariancePrior
from linear_operator.utils.errors import NanError, NotPSDError
from torch import Tensor
from torch.distributions import Distribution, constraints

from torchbvm.errors import ArgumentError


class Density:
    """A private float64 distribution over a tensor of the given shape."""

    def __init__(self, distribution: Distribution, shape: torch.Size, subject: str) -> None:
        self.distribution = distribution
        # LKJCovariancePrior has no shapes of its own.
        shaped = distribution.correlation_prior if isinstance(distribution, LKJCovariancePrior) else distribution
        own = shaped.batch_shape + shaped.event_shape
        self._one_by_one = own == shaped.event_shape == (1,)  # a scalar SmoothedBoxPrior, which sums its last axis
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
        self.elementwise = self._one_by_one or not shaped.event_shape

    def log_prob(self, values: Tensor) -> Tensor:
        """(B, *shape) to (B, terms): a term for each element if the density is `elementwise`."""
        shaped = values.reshape(len(values), *self._shape, *[1] * self._one_by_one)
        try:
            return _log_prob(self.distribution, shaped).reshape(len(values), -1)
        except (
            ValueError,
            NanError,
            NotPSDError,
            torch.linalg.LinAlgError,
        ):  # priors on matrices raise, whatever validate_args says
            if len(values) == 1:
                return values.new_full((1, len(values.flatten()) if self.elementwise else 1), -math.inf)
            rows = [self.log_prob(value) for value in values.split(1)]
            return torch.cat(rows if self.elementwise else [row.sum(1, keepdim=True) for row in rows])

    def contains(self, values: Tensor) -> Tensor:
        """(B, *shape) to (B, elements)."""
        shaped = values.reshape(len(values), *self._shape)
        return ((shaped >= self.lower) & (shaped <= self.upper)).reshape(len(values), -1)

    def mass_between(self, lower: Tensor, upper: Tensor) -> Tensor | None:
        """For each element, flattened; None if the distribution cannot say."""
        lower, upper = lower.reshape(self._shape), upper.reshape(self._shape)
        cut_below, cut_above = lower > self.lower, upper < self.upper
        if not (cut_below | cut_above).any():
            return torch.ones_like(lower).flatten()
        try:
            below, above = (self.distribution.cdf(end) for end in (lower, upper))
        except NotImplementedError:
            return None
        mass = above.where(cut_above, 1.0) - below.where(cut_below, 0.0)
        return mass.where((lower < self.upper) & (upper > self.lower), 0.0).flatten()

    def __str__(self) -> str:
        distribution = self.distribution
        try:
            # Reading the matrices of a MultivariateNormalPrior recurses without end.
            values = [getattr(distribution, name) for name in distribution.arg_constraints if self.elementwise]
        except (AttributeError, NotImplementedError):
            values = []
        numbers = [
            f"{float(v.flatten()[0]):.3g}" if v.unique().numel() == 1 else ".." for v in values if torch.is_tensor(v)
        ]
        return f"{type(distribution).__name__.removesuffix('Prior')}" + f"({', '.join(numbers)})" * bool(numbers)


def _log_prob(distribution: Any, values: Tensor) -> Tensor:
    if not isinstance(distribution, LKJCovariancePrior):
        return distribution.log_prob(values)
    # Its own log_prob counts the correlations once for each task, and mixes up a batch with the tasks.
    deviations = values.diagonal(0, -2, -1).sqrt()
    correlations = values / (deviations.unsqueeze(-1) * deviations.unsqueeze(-2))
    terms = distribution.correlation_prior.log_prob(correlations), distribution.sd_prior.log_prob(deviations)
    return torch.add(*(term.reshape(len(values), -1).sum(1) for term in terms))
