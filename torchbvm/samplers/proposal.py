"""The distribution that importance sampling draws from: a fitted core, and guards against what the fit has missed."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from torchbvm.numerics.batching import in_chunks
from torchbvm.numerics.quantiles import student_quantile
from torchbvm.numerics.stacks import pick, to_front
from torchbvm.numerics.weighted import kish_size, resample
from torchbvm.samplers.landmarks import Landmarks
from torchbvm.samplers.mixture import Mixture, log_student
from torchbvm.samplers.warp import Warp

_GUARD_FREEDOM = 5.0
_LEAST_CORE = 0.3
_MAX_COMPONENTS = 12
_BROAD_SCALE = 1.2
_FITTED_POINTS = 6000


@dataclass(frozen=True)
class Proposal:
    """Three parts: the core, the core with one coordinate redrawn from the prior, and the guard.

    The second finds plateaus, such as that of a lengthscale whose input may be irrelevant. The guard keeps heavy tails
    around every landmark, however light it seems, and over the whole prior. Only its shares are ever refitted.
    There is one proposal for each of D data sets, and points are (D, N, p).
    """

    warp: Warp
    core: Mixture  # of the warped points
    guard: Mixture
    shares: Tensor  # (D, 3)
    landmarks: Landmarks
    specific: int  # how many of the core's components follow a part of the target; any other is broad

    @staticmethod
    def laplace(landmarks: Landmarks) -> "Proposal":
        peaks, outskirts, centre = landmarks.peaks, landmarks.outskirts, landmarks.prior_centre
        tempered = (0.5 * peaks.log_masses).softmax(1)  # because the masses are rough
        core, count = Mixture(peaks.centres, peaks.factors, tempered, 8.0 + centre.shape[1]), tempered.shape[1]
        shares = _least_shares(landmarks)
        masses = (outskirts.log_masses - peaks.log_masses.logsumexp(1, keepdim=True)).exp()
        shares[:, 2 + count : -1] += masses * (1 + 0.3 * outskirts.distances)  # far mass moves the mean most
        shares[:, 0] = (_LEAST_CORE * shares[:, 2:].sum(1)).clamp_min(1)
        guard = Mixture(
            torch.cat([peaks.centres, outskirts.centres, centre[:, None]], 1),
            torch.cat([1.2 * peaks.factors, 1.2 * outskirts.factors, landmarks.prior_scale.diag_embed()[:, None]], 1),
            shares[:, 2:],
            _GUARD_FREEDOM,
        )
        return Proposal(Warp.identity(centre), core, guard, shares[:, :3], landmarks, count)._with_shares(shares)

    @property
    def variates(self) -> int:
        """How many uniform numbers a draw takes."""
        return self.landmarks.prior_centre.shape[1] + 3

    def transform(self, uniform: Tensor) -> Tensor:
        """(D, N, variates) to draws."""
        choice, radial, normal = uniform[..., 0], uniform[..., 1], torch.special.ndtri(uniform[..., 2:-1])
        # What is left of a variate after a choice is uniform again, and serves for the next.
        ends, dimension = self.shares.cumsum(1), normal.shape[-1]
        part = torch.searchsorted(ends[:, :2].contiguous(), choice.contiguous())
        within = 1 - (ends.gather(1, part) - choice) / self.shares.gather(1, part)
        position = (within * dimension).where(part == 1, -1.0)
        points = self.warp.inverse(self.core.transform(position.frac().where(part == 1, within), radial, normal))
        redrawn = position.long().clamp_max(dimension - 1)[..., None] == torch.arange(dimension, device=part.device)
        student = student_quantile(_GUARD_FREEDOM, uniform[..., -1:])
        from_prior = self.landmarks.prior_centre[:, None] + self.landmarks.prior_scale[:, None] * student
        guarded = self.guard.transform(within, radial, normal)
        return guarded.where(part[..., None] == 2, from_prior.where(redrawn, points))

    def log_density(self, points: Tensor) -> Tensor:
        """(D, N)"""
        return log_sum([(self, 1)], points)

    def log_core(self, points: Tensor) -> Tensor:
        """(D, N)"""
        warped, log_slopes = self.warp.forward(points)
        return self.core.log_density(warped) + log_slopes.sum(-1)

    def refitted(self, points: Tensor, weights: Tensor, gaps: Tensor) -> "Proposal":
        """The core, by weighted EM. Each of the ``gaps`` (D, G, p), which it covers badly, may seed a component."""
        size, dimension = kish_size(weights.log()), points.shape[-1]
        if points.shape[1] > _FITTED_POINTS:
            drawn = resample(weights, _FITTED_POINTS)
            weights = torch.zeros_like(weights).scatter_add_(1, drawn, torch.ones_like(weights) / _FITTED_POINTS)
            points, weights = pick((points, weights), to_front(weights > 0))
        warp = Warp.fitted(points, weights, size)
        warped, weights, freedom = warp.forward(points)[0], weights[:, None], self.core.freedom
        memberships = self.core.log_terms(self.warp.forward(points)[0])[:, : self.specific].softmax(1)
        core = Mixture.fitted(warped, weights * memberships, freedom)
        # With fewer than three points for each number in a component, the fit has holes where the weights are huge.
        affordable = (size / (30 + 1.5 * dimension * (dimension + 3))).long().clamp_max(_MAX_COMPONENTS)
        seeding = torch.arange(gaps.shape[1], device=gaps.device) < (affordable - (core.shares > 0).sum(1))[:, None]
        if seeding.any():
            core = core.budded(warp.forward(gaps)[0], seeding)
        for _ in range(6 if core.shares.shape[1] > 1 else 0):
            core = Mixture.fitted(warped, weights * core.log_terms(warped).softmax(1), freedom)
        return replace(self, warp=warp, core=core, specific=core.shares.shape[1])

    def broadened(self, points: Tensor, weights: Tensor, share: Tensor) -> "Proposal":
        """With one more component over all these weighted points, which covers the holes between the others."""
        broad = Mixture.fitted(self.warp.forward(points)[0], weights[:, None], self.core.freedom)
        broad = replace(broad, factors=_BROAD_SCALE * broad.factors)
        return replace(self, core=self.core.joined(broad, share[:, None]))

    def rebalanced(self, points: Tensor, log_numerators: Tensor) -> "Proposal":
        """With shares that lower a variance, estimated as the sum of exp(``log_numerators``) / density."""
        terms = in_chunks(self._log_terms, points, entries=self.guard.centres.numel(), axis=1)
        needs, least = (log_numerators - terms.logsumexp(-1)).softmax(1), _least_shares(self.landmarks)
        shares = torch.cat([self.shares[:, :2], self.shares[:, 2:] * self.guard.shares], 1)
        parts = terms.softmax(-1) / shares.where(shares > 0, 1.0)[:, None]
        for _ in range(3):  # a fixed-point iteration, stopped early because the estimate is noisy
            shares = shares * (needs[:, None] / (parts @ shares[..., None]).mT.square() @ parts)[:, 0].sqrt()
            shares = (shares / shares.sum(1, keepdim=True)).maximum(least)
        return self._with_shares(shares)

    def _with_shares(self, shares: Tensor) -> "Proposal":
        """Those of the first two parts, then of each of the guard's components."""
        guarded = shares[:, 2:].sum(1, keepdim=True)
        guard = replace(self.guard, shares=shares[:, 2:] / guarded)
        return replace(self, guard=guard, shares=torch.cat([shares[:, :2], guarded], 1) / shares.sum(1, keepdim=True))

    def _log_terms(self, points: Tensor) -> Tensor:
        """(D, N, 2 + the guard's components): each density times its share."""
        guarded = self.guard.log_terms(points).mT + self.shares[:, None, 2:].log()
        return torch.cat([self._log_fitted(points), guarded], -1)

    def _log_fitted(self, points: Tensor) -> Tensor:
        """(D, N, 2): the first two of those."""
        centre, scale = self.landmarks.prior_centre[:, None], self.landmarks.prior_scale[:, None]
        warped, log_slopes = self.warp.forward(points)
        log_prior = log_student(((points - centre) / scale).square(), 1, _GUARD_FREEDOM) - scale.log()
        redrawn = (self.core.log_marginals(warped) + log_prior - log_slopes).logsumexp(-1) - math.log(points.shape[-1])
        fitted = torch.stack([self.core.log_density(warped), redrawn], -1)
        return fitted + log_slopes.sum(-1, keepdim=True) + self.shares[:, None, :2].log()


def log_sum(proposals: Sequence[tuple[Proposal, int]], points: Tensor) -> Tensor:
    """(D, N): the densities of refits of one proposal, each times its count. Their guards merge into one."""
    shares = torch.stack([count * each.shares[:, 2:] * each.guard.shares for each, count in proposals]).sum(0)
    guard = replace(proposals[0][0].guard, shares=shares)
    terms = [in_chunks(guard.log_density, points, entries=guard.centres.numel(), axis=1)[..., None]]
    for each, count in proposals:
        terms.append(
            in_chunks(each._log_fitted, points, entries=4 * each.core.centres.numel(), axis=1) + math.log(count)
        )
    return torch.cat(terms, -1).logsumexp(-1)


def _least_shares(landmarks: Landmarks) -> Tensor:
    """Of the core, the redrawn core, each peak, each other patch, and the prior."""
    whole = torch.ones_like(landmarks.prior_centre[:, :1])
    peaks, outskirts = (
        whole * patches.present / patches.present.sum(1, keepdim=True).clamp_min(1)
        for patches in (landmarks.peaks, landmarks.outskirts)
    )
    return torch.cat([_LEAST_CORE * whole, 0.04 * whole, 0.015 * peaks, 0.025 * outskirts, 0.01 * whole], 1)
