"""What is known about D densities before any sampling."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from torchbvm.numerics.stacks import pick, to_front


class Patches(NamedTuple):
    """Gaussians that each describe a density in one place."""

    centres: Tensor  # (D, K, p)
    factors: Tensor  # (D, K, p, p), Cholesky factors of the covariances
    log_masses: Tensor  # (D, K), up to a constant; -inf for padding
    distances: Tensor  # (D, K), from a peak, in its standard deviations

    @staticmethod
    def laplace(centres: Tensor, log_densities: Tensor, curvatures: Tensor, prior_scale: Tensor) -> "Patches":
        # No wider than the prior allows, where the curvature is next to nothing.
        floor = 0.1 / prior_scale[:, None].square() + 1e-10 * curvatures.diagonal(0, -2, -1)
        factors = torch.linalg.cholesky(torch.cholesky_inverse(torch.linalg.cholesky(curvatures + floor.diag_embed())))
        log_masses = log_densities + factors.diagonal(0, -2, -1).log().sum(-1)
        return Patches(centres, factors, log_masses, torch.zeros_like(log_masses))

    @property
    def present(self) -> Tensor:
        """(D, K) booleans: not padding."""
        return self.log_masses > -math.inf

    def only(self, wanted: Tensor) -> "Patches":
        """Those marked in (D, K), with as little padding as can be."""
        masked = self._replace(log_masses=self.log_masses.where(wanted, -math.inf))
        return pick(masked, to_front(masked.present))

    def standardised(self, indices: Tensor) -> "Patches":
        """With these coordinates (k,) replaced by independent standard normal ones."""
        others = self.factors.index_fill(-2, indices, 0.0)
        unit = self.centres.new_zeros(self.centres.shape[-1]).index_fill(0, indices, 1.0).diag()
        factors = torch.linalg.cholesky(others @ others.mT + unit)
        return self._replace(centres=self.centres.index_fill(-1, indices, 0.0), factors=factors)


@dataclass(frozen=True)
class Landmarks:
    peaks: Patches  # the heaviest first
    outskirts: Patches  # along ridges and on plateaus
    prior_centre: Tensor  # (D, p)
    prior_scale: Tensor  # (D, p)

    def standardised(self, indices: Tensor) -> "Landmarks":
        """With these coordinates (k,) replaced by independent standard normal ones."""
        centre, scale = self.prior_centre.index_fill(1, indices, 0.0), self.prior_scale.index_fill(1, indices, 1.0)
        return Landmarks(self.peaks.standardised(indices), self.outskirts.standardised(indices), centre, scale)
