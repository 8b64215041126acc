"""The directions in which the data determine the parameters, and inverses that keep to them."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

_FLAT = 1e-8  # an eigenvalue of the information, scaled to a unit diagonal
_INVOLVED = 1e-4  # a parameter's squared share of the flat directions


class Determined(NamedTuple):
    """Among the free parameters, the directions across the flat ones. The axes "..." run over data sets."""

    free: Tensor  # (..., p) booleans: neither held nor inert
    inert: Tensor  # (..., p) booleans: without any effect
    units: Tensor  # (..., p), which give the Fisher information a unit diagonal
    flat: Tensor  # (..., p, p): in those units, a column for each flat direction, and zeros

    @staticmethod
    def of(fisher: Tensor, held: Tensor, inert: Tensor) -> "Determined":
        free = ~held & ~inert
        units = fisher.diagonal(0, -2, -1).rsqrt().where(free, 0.0)
        values, vectors = torch.linalg.eigh(_scaled(fisher, free, units))
        return Determined(free, inert, units, vectors * (values < _FLAT).unsqueeze(-2))

    @property
    def in_flat_direction(self) -> Tensor:
        """(..., p) booleans."""
        return self.inert | (self.flat.square().sum(-1) > _INVOLVED)

    def inverse(self, matrix: Tensor) -> Tensor:
        """NaN on the diagonal for the parameters in a direction along which the matrix describes no maximum."""
        along = self.flat @ self.flat.mT
        across = torch.ones_like(self.units).diag_embed() - along
        projected = across @ _scaled(matrix, self.free, self.units) @ across + along
        values, vectors = torch.linalg.eigh(projected.nan_to_num(0.0, 0.0, 0.0))
        curved = (values > 0).unsqueeze(-2)
        inverse = across @ (vectors / values.unsqueeze(-2)).where(curved, 0.0) @ vectors.mT @ across
        inverse.diagonal(0, -2, -1).masked_fill_((vectors * ~curved).square().sum(-1) > _INVOLVED, math.nan)
        return inverse * (self.units.unsqueeze(-1) * self.units.unsqueeze(-2))

    def rest_infinite(self, covariance: Tensor) -> Tensor:
        unknown = ~self.free | self.in_flat_direction | covariance.diagonal(0, -2, -1).isnan()
        infinite = torch.where(unknown, math.inf, 0.0).double().diag_embed()
        return torch.where(unknown.unsqueeze(-1) | unknown.unsqueeze(-2), infinite, covariance)

    def flat_directions(self) -> Tensor:
        """(k, p) for one data set, recombined to involve few parameters each, and with a largest move of 1."""
        rows = self.flat.T[self.flat.any(0)]
        for index in range(len(rows)):
            pivot = rows[index].abs().argmax()
            row = rows[index] / rows[index, pivot]
            rows = rows - rows[:, pivot, None] * row
            rows[index] = row
        rows = (rows * self.units).where(rows.square() > _INVOLVED, 0.0)
        rows = rows / rows.gather(1, rows.abs().argmax(1, keepdim=True))
        return torch.cat([self.inert.double().diag()[self.inert], rows])


def _scaled(matrix: Tensor, free: Tensor, units: Tensor) -> Tensor:
    """In those units, with an identity for what is not free."""
    return matrix * (units.unsqueeze(-1) * units.unsqueeze(-2)) + (~free).double().diag_embed()
