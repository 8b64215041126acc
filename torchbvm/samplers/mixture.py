"""A mixture of multivariate Student-t distributions for each of D data sets."""

import math
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from torchbvm.numerics import stacks
from torchbvm.numerics.batching import in_chunks
from torchbvm.numerics.quantiles import chi_square_exceeded
from torchbvm.numerics.weighted import mean_and_covariance


@dataclass(frozen=True)
class Mixture:
    centres: Tensor  # (D, K, p)
    factors: Tensor  # (D, K, p, p), Cholesky factors of the scale matrices
    shares: Tensor  # (D, K), summing to one; 0 for padding
    freedom: float

    @staticmethod
    def fitted(points: Tensor, weights: Tensor, freedom: float) -> "Mixture":
        """A component with the moments of the points (D, N, p) under each row of ``weights`` (D, K, N).

        A row that rests on too few points to give a covariance is dropped, unless it is the best.
        """
        dimension, shares = points.shape[-1], weights.sum(-1)
        sizes = (shares.square() / weights.square().sum(-1)).nan_to_num(0.0, 0.0)
        kept = (sizes > dimension + 2) | (sizes == sizes.amax(1, keepdim=True))
        weights, shares, sizes = stacks.pick((weights, shares * kept, sizes), stacks.to_front(kept))
        weights = (weights / shares[..., None]).where(shares[..., None] > 0, 0.0)
        centres, covariances = mean_and_covariance(points[:, None], weights)
        diagonals = (covariances.diagonal(0, -2, -1) + 1e-12).diag_embed()
        # Few points exaggerate correlations, which makes a proposal too thin.
        covariances = covariances.lerp(diagonals, 0.3 * dimension / (dimension + sizes[..., None, None]))
        # Padding sits on the first component, where its distances stay finite.
        centres = centres.where(shares[..., None] > 0, centres[:, :1])
        return Mixture(centres, torch.linalg.cholesky(covariances), shares / shares.sum(1, keepdim=True), freedom)

    def budded(self, points: Tensor, wanted: Tensor) -> "Mixture":
        """With a new component for each point (D, G, p) that is ``wanted``: the nearest one, moved towards it."""
        parents = self.log_terms(points).argmax(1)
        distances = self._whitened(points).norm(dim=-1).gather(1, parents[:, None]).mT
        buds = stacks.pick(self, parents)
        # Not all the way, or in many dimensions it would capture that one point alone.
        centres = buds.centres.lerp(points, (2 / distances).clamp_max(1))
        return self.joined(replace(buds, centres=centres), 0.3 * wanted.double())

    def joined(self, other: "Mixture", weight: Tensor) -> "Mixture":
        """With the other's components too, their shares multiplied by ``weight``."""
        both = stacks.joined(self, replace(other, shares=weight * other.shares))
        return replace(both, shares=both.shares / both.shares.sum(1, keepdim=True))

    def transform(self, choice: Tensor, radial: Tensor, normal: Tensor) -> Tensor:
        """Draws (D, N, p), from two uniform variates (D, N) and standard normal ones (D, N, p)."""
        ends = self.shares.cumsum(1)
        component = torch.searchsorted(ends, choice.clamp(1e-300, 1) * ends[:, -1:])
        scaled = normal * (self.freedom / chi_square_exceeded(self.freedom, radial)).sqrt()[..., None]
        return in_chunks(self._placed, component, scaled, entries=self.factors[:, 0].numel(), axis=1)

    def log_terms(self, points: Tensor) -> Tensor:
        """(D, N, p) to (D, K, N): each component's density times its share."""
        distances = self._whitened(points).norm(dim=-1).square()
        return log_student(distances, points.shape[-1], self.freedom) + self._log_heights

    def log_density(self, points: Tensor) -> Tensor:
        """(D, N, p) to (D, N)."""
        return self.log_terms(points).logsumexp(1)

    def log_marginals(self, points: Tensor) -> Tensor:
        """(D, N, p) to (D, N, p): column j is the density of all coordinates but j."""
        whitened = self._whitened(points)
        precisions = self._inverse_factors.square().sum(-2, keepdim=True)
        distances = whitened.square().sum(-1, keepdim=True) - (whitened @ self._inverse_factors).square() / precisions
        heights = self._log_heights[..., None] - 0.5 * precisions.log()
        return (log_student(distances.clamp_min(0), points.shape[-1] - 1, self.freedom) + heights).logsumexp(1)

    def _placed(self, component: Tensor, scaled: Tensor) -> Tensor:
        centres, factors = stacks.pick((self.centres, self.factors), component)
        return centres + (factors * scaled[:, :, None]).sum(-1)

    def _whitened(self, points: Tensor) -> Tensor:
        """(D, N, p) to (D, K, N, p), by one product for all the components."""
        inverses = self._inverse_factors.flatten(1, 2).mT
        whitened = self._whitened_centres.baddbmm(points - self.centres[:, :1], inverses, beta=-1)
        return whitened.unflatten(2, self.centres.shape[1:]).transpose(1, 2)

    @cached_property
    def _whitened_centres(self) -> Tensor:
        return (self._inverse_factors @ (self.centres - self.centres[:, :1])[..., None]).flatten(1)[:, None]

    @cached_property
    def _inverse_factors(self) -> Tensor:
        identity = torch.ones_like(self.centres[0, 0]).diag()
        return torch.linalg.solve_triangular(self.factors, identity, upper=False).contiguous()

    @cached_property
    def _log_heights(self) -> Tensor:
        return (self.shares.log() - self.factors.diagonal(0, -2, -1).log().sum(-1))[..., None]


def log_student(squared_distances: Tensor, dimension: int, freedom: float) -> Tensor:
    """The log density of a standard Student-t."""
    power = 0.5 * (freedom + dimension)
    constant = math.lgamma(power) - math.lgamma(0.5 * freedom) - 0.5 * dimension * math.log(freedom * math.pi)
    return constant - power * (1 + squared_distances / freedom).log()
