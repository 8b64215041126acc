"""Straighten a funnel: a location whose spread depends on other coordinates, as a mean's does on the outputscale."""

from dataclasses import dataclass

import torch
from torch import Tensor

_LARGEST_LOG_SPREAD = 4.0


@dataclass(frozen=True)
class Funnel:
    """Divides each location by a spread that is log-linear in the coordinates that are not locations."""

    centre: Tensor  # (p,)
    rates: Tensor  # (p, p): only the rows of other coordinates and the columns of locations are not zero

    @staticmethod
    def identity(like: Tensor) -> "Funnel":
        """For points shaped like ``like`` (p,)."""
        return Funnel(torch.zeros_like(like), torch.zeros_like(like).diag())

    @staticmethod
    def fitted(points: Tensor, weights: Tensor, size: float, locations: Tensor) -> "Funnel":
        """To points (N, p) with normalised ``weights`` (N,) that are worth ``size`` equal ones."""
        centre = weights @ points
        others, offsets = (points - centre) * ~locations, (points - centre).abs()
        gram = (others.T * weights) @ others
        gram = gram + (gram.diagonal() * len(centre) / size + locations + 1e-300).diag()
        funnel = Funnel(centre, torch.zeros_like(gram))
        for _ in range(3):  # scoring steps of a regression with a logarithmic link
            relative = offsets * funnel._log_spreads(points).neg().exp()
            scores = (others.T * weights) @ (relative / (weights @ relative) - 1).clamp_max(5)
            funnel = Funnel(centre, funnel.rates + torch.linalg.solve(gram, scores * locations))
        # Shrunk by the share of the fit that noise would explain.
        explained = size * (funnel.rates * (gram @ funnel.rates)).sum(0)
        return Funnel(centre, funnel.rates * (1 - len(centre) / explained).clamp_min(0))

    def forward(self, points: Tensor) -> tuple[Tensor, Tensor]:
        """The straightened points (N, p), and the log Jacobian determinant (N,)."""
        log_spreads = self._log_spreads(points)
        return self.centre + (points - self.centre) * log_spreads.neg().exp(), -log_spreads.sum(-1)

    def inverse(self, straightened: Tensor) -> Tensor:
        return self.centre + (straightened - self.centre) * self._log_spreads(straightened).exp()

    def _log_spreads(self, points: Tensor) -> Tensor:
        return ((points - self.centre) @ self.rates).clamp(-_LARGEST_LOG_SPREAD, _LARGEST_LOG_SPREAD)
