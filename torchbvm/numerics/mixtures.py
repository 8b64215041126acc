"""Equally weighted mixtures of normal distributions, many at once."""

import math
from collections.abc import Callable
from typing import NamedTuple

import scipy
import torch
from torch import Tensor

from torchbvm.numerics.bisection import last_true

_NODES = 32  # of Gauss and Hermite's rule: enough for the variance of exp(z) while z's deviation is below 3


class NormalMixture(NamedTuple):
    means: Tensor  # (K, ...)
    deviations: Tensor

    def log_density(self, values: Tensor) -> Tensor:
        """(..., *shape), for mixtures of that shape."""
        deviations = self.deviations.movedim(0, -1)
        terms = -0.5 * self._scores(values).square() - deviations.log()
        return terms.logsumexp(-1) - math.log(len(self.means) * math.sqrt(2 * math.pi))

    def quantile(self, levels: Tensor) -> Tensor:
        """One level for each mixture. It is differentiable in the means and deviations."""
        sign = torch.where(levels > 0.5, -1.0, 1.0)  # the smaller tail keeps its digits

        def excess(values: Tensor) -> Tensor:
            tail = torch.special.ndtr(sign[..., None] * self._scores(values)).mean(-1)
            return sign * (tail - levels.minimum(1 - levels))

        with torch.no_grad():
            lowest, highest = (self.means + torch.special.ndtri(levels) * self.deviations).aminmax(dim=0)
            root = last_true(lambda values: excess(values) <= 0, lowest, highest, steps=50)
            slope = self.log_density(root).exp().clamp_min(1e-300)
        # A Newton step of no length gives the root its derivative.
        shift = excess(root)
        return root - (shift - shift.detach()) / slope

    def moments(self, function: Callable[[Tensor], Tensor], linear: bool) -> tuple[Tensor, Tensor, Tensor]:
        """Of an elementwise function: its mean, the components' average variance, and the variance of their means."""
        centres = function(self.means)
        first, second = torch.zeros_like(centres), torch.zeros_like(centres)
        nodes, weights = scipy.special.roots_hermitenorm(2 if linear else _NODES)
        for node, weight in zip(nodes.tolist(), (weights / weights.sum()).tolist(), strict=True):
            change = function(self.means + node * self.deviations) - centres
            first, second = first + weight * change, second + weight * change.square()
        between, mean = torch.var_mean(centres + first, 0, correction=0)
        return mean, (second - first.square()).mean(0), between

    def _scores(self, values: Tensor) -> Tensor:
        return (values.unsqueeze(-1) - self.means.movedim(0, -1)) / self.deviations.movedim(0, -1)
