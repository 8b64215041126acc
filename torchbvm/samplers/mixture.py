"""A mixture of multivariate Student-t distributions."""

import math
from dataclasses import dataclass
from functools import cached_property

import scipy.special
import torch
from torch import Tensor

from torchbvm.numerics.batching import in_chunks


@dataclass(frozen=True)
class Mixture:
    centres: Tensor  # (K, p)
    factors: Tensor  # (K, p, p), Cholesky factors of the scale matrices
    shares: Tensor  # (K,), summing to one
    freedom: float

    @staticmethod
    def fitted(points: Tensor, weights: Tensor, freedom: float) -> "Mixture":
        """A component with the moments of the points (N, p) under each row of ``weights`` (K, N).

        A row that rests on too few points to give a covariance is dropped, unless it is the best.
        """
        dimension = points.shape[-1]
        sizes = (weights.sum(-1).square() / weights.square().sum(-1)).nan_to_num(0.0)
        kept = (sizes > dimension + 2) | (sizes == sizes.max())
        weights, sizes = weights[kept], sizes[kept, None, None]
        shares = weights.sum(-1)
        centres = weights @ points / shares[:, None]
        centred = points - centres[:, None]
        covariances = (centred * (weights / shares[:, None])[..., None]).mT @ centred
        diagonals = (covariances.diagonal(0, -2, -1) + 1e-12).diag_embed()
        # Few points exaggerate correlations, which makes a proposal too thin.
        covariances = covariances.lerp(diagonals, 0.3 * dimension / (dimension + sizes))
        return Mixture(centres, torch.linalg.cholesky(covariances), shares / shares.sum(), freedom)

    def budded(self, points: Tensor) -> "Mixture":
        """With a new component for each point (G, p): a copy of the nearest one, moved towards it."""
        if not len(points):
            return self
        parents = self.log_terms(points).argmax(0)
        distances = self._whitened(points).norm(dim=-1).gather(0, parents[None]).T
        # Not all the way, or in many dimensions it would capture that one point alone.
        centres = self.centres[parents].lerp(points, (2 / distances).clamp_max(1))
        return self.joined(Mixture(centres, self.factors[parents], self.shares[parents], self.freedom), 0.3)

    def joined(self, other: "Mixture", weight: float) -> "Mixture":
        """With the other's components too, their shares multiplied by ``weight``."""
        centres, factors = torch.cat([self.centres, other.centres]), torch.cat([self.factors, other.factors])
        shares = torch.cat([self.shares, weight * other.shares])
        return Mixture(centres, factors, shares / shares.sum(), self.freedom)

    def transform(self, choice: Tensor, radial: Tensor, normal: Tensor) -> Tensor:
        """Draws (N, p), from two uniform variates (N,) and standard normal ones (N, p)."""
        component = torch.searchsorted(self.shares.cumsum(0), choice.contiguous()).clamp_max(len(self.shares) - 1)
        chi_square = torch.from_numpy(scipy.special.chdtri(self.freedom, radial.cpu().numpy())).to(normal)
        scaled = normal * (self.freedom / chi_square).sqrt()[:, None]
        return in_chunks(self._placed, component, scaled, entries=self.factors[0].numel()) if len(scaled) else scaled

    def log_terms(self, points: Tensor) -> Tensor:
        """(N, p) to (K, N): each component's density times its share."""
        distances = self._whitened(points).norm(dim=-1).square()
        return log_student(distances, points.shape[-1], self.freedom) + self._log_heights

    def log_density(self, points: Tensor) -> Tensor:
        """(N, p) to (N,)."""
        return self.log_terms(points).logsumexp(0)

    def log_marginals(self, points: Tensor) -> Tensor:
        """(N, p) to (N, p): column j is the density of all coordinates but j."""
        whitened = self._whitened(points)
        precisions = self._inverse_factors.square().sum(-2)[:, None]
        distances = whitened.square().sum(-1, keepdim=True) - (whitened @ self._inverse_factors).square() / precisions
        heights = self._log_heights[..., None] - 0.5 * precisions.log()
        return (log_student(distances.clamp_min(0), points.shape[-1] - 1, self.freedom) + heights).logsumexp(0)

    def _placed(self, component: Tensor, scaled: Tensor) -> Tensor:
        return self.centres[component] + (self.factors[component] * scaled[:, None]).sum(-1)

    def _whitened(self, points: Tensor) -> Tensor:
        """(N, p) to (K, N, p), by one product for all the components."""
        whitened = self._whitened_centres.addmm(
            points - self.centres[0], self._inverse_factors.flatten(0, 1).T, beta=-1
        )
        return whitened.unflatten(1, self.centres.shape).transpose(0, 1)

    @cached_property
    def _whitened_centres(self) -> Tensor:
        return (self._inverse_factors @ (self.centres - self.centres[0])[..., None]).flatten()

    @cached_property
    def _inverse_factors(self) -> Tensor:
        identity = torch.ones_like(self.centres[0]).diag()
        return torch.linalg.solve_triangular(self.factors, identity, upper=False).contiguous()

    @cached_property
    def _log_heights(self) -> Tensor:
        return (self.shares.log() - self.factors.diagonal(0, -2, -1).log().sum(-1))[:, None]


def log_student(squared_distances: Tensor, dimension: int, freedom: float) -> Tensor:
    """The log density of a standard Student-t."""
    power = 0.5 * (freedom + dimension)
    constant = math.lgamma(power) - math.lgamma(0.5 * freedom) - 0.5 * dimension * math.log(freedom * math.pi)
    return constant - power * (1 + squared_distances / freedom).log()
