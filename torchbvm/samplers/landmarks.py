"""What is known about a density before any sampling."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor


class Patches(NamedTuple):
    """Gaussians that each describe the density in one place."""

    centres: Tensor  # (K, p)
    factors: Tensor  # (K, p, p), Cholesky factors of the covariances
    log_masses: Tensor  # (K,), up to a constant
    distances: Tensor  # (K,), from a peak, in its standard deviations

    @staticmethod
    def laplace(centres: Tensor, log_densities: Tensor, curvatures: Tensor, prior_scale: Tensor) -> "Patches":
        # No wider than the prior allows, where the curvature is next to nothing.
        floor = 0.1 / prior_scale.square() + 1e-10 * curvatures.diagonal(0, -2, -1)
        factors = torch.linalg.cholesky(torch.cholesky_inverse(torch.linalg.cholesky(curvatures + floor.diag_embed())))
        log_masses = log_densities + factors.diagonal(0, -2, -1).log().sum(-1)
        return Patches(centres, factors, log_masses, torch.zeros_like(log_masses))

    @staticmethod
    def joined(*parts: "Patches") -> "Patches":
        return Patches(*map(torch.cat, zip(*parts, strict=True)))

    def select(self, rows: Tensor | slice) -> "Patches":
        return Patches(*(field[rows] for field in self))

    def standardised(self, indices: Tensor) -> "Patches":
        """With these coordinates (k,) replaced by independent standard normal ones."""
        others = self.factors.index_fill(1, indices, 0.0)
        unit = self.centres.new_zeros(self.centres.shape[-1]).index_fill(0, indices, 1.0).diag()
        factors = torch.linalg.cholesky(others @ others.mT + unit)
        return self._replace(centres=self.centres.index_fill(1, indices, 0.0), factors=factors)


@dataclass(frozen=True)
class Landmarks:
    peaks: Patches  # the heaviest first
    outskirts: Patches  # along ridges and on plateaus
    prior_centre: Tensor  # (p,)
    prior_scale: Tensor  # (p,)

    def standardised(self, indices: Tensor) -> "Landmarks":
        """With these coordinates (k,) replaced by independent standard normal ones."""
        centre, scale = self.prior_centre.index_fill(0, indices, 0.0), self.prior_scale.index_fill(0, indices, 1.0)
        return Landmarks(self.peaks.standardised(indices), self.outskirts.standardised(indices), centre, scale)
