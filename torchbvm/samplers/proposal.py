"""The distribution that importance sampling draws from: a fitted core, and guards against what the fit has missed."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import scipy.special
import torch
from torch import Tensor

from torchbvm.numerics.batching import in_chunks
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
    """

    warp: Warp
    core: Mixture  # of the warped points
    guard: Mixture
    shares: Tensor  # (3,)
    landmarks: Landmarks
    specific: int  # how many of the core's components follow a part of the target; any other is broad

    @staticmethod
    def laplace(landmarks: Landmarks) -> "Proposal":
        peaks, outskirts, centre = landmarks.peaks, landmarks.outskirts, landmarks.prior_centre
        tempered = (0.5 * peaks.log_masses).softmax(0)  # because the masses are rough
        core = Mixture(peaks.centres, peaks.factors, tempered, 8.0 + len(centre))
        shares = _least_shares(landmarks)
        masses = (outskirts.log_masses - peaks.log_masses.logsumexp(0)).exp()
        shares[2 + len(tempered) : -1] += masses * (1 + 0.3 * outskirts.distances)  # far mass moves the mean most
        shares[0] = (_LEAST_CORE * shares[2:].sum()).clamp_min(1)
        guard = Mixture(
            torch.cat([peaks.centres, outskirts.centres, centre[None]]),
            torch.cat([1.2 * peaks.factors, 1.2 * outskirts.factors, landmarks.prior_scale.diag()[None]]),
            shares[2:],
            _GUARD_FREEDOM,
        )
        return Proposal(Warp.identity(centre), core, guard, shares[:3], landmarks, len(tempered))._with_shares(shares)

    @property
    def variates(self) -> int:
        """How many uniform numbers a draw takes."""
        return len(self.landmarks.prior_centre) + 3

    def transform(self, uniform: Tensor) -> Tensor:
        """(N, variates) to draws (N, p)."""
        landmarks = self.landmarks
        choice, radial, normal = uniform[:, 0], uniform[:, 1], torch.special.ndtri(uniform[:, 2:-1])
        # What is left of a variate after a choice is uniform again, and serves for the next.
        ends = self.shares.cumsum(0)
        part = torch.searchsorted(ends[:2], choice.contiguous())
        within = 1 - (ends[part] - choice) / self.shares[part]
        rows, guarded = (part == 1).nonzero()[:, 0], part == 2
        position = within[rows] * normal.shape[-1]
        coordinate, within[rows] = position.long().clamp_max(normal.shape[-1] - 1), position.frac()
        points = self.warp.inverse(self.core.transform(within, radial, normal)).contiguous()
        student = torch.from_numpy(scipy.special.stdtrit(_GUARD_FREEDOM, uniform[rows, -1].cpu().numpy())).to(points)
        points[rows, coordinate] = landmarks.prior_centre[coordinate] + landmarks.prior_scale[coordinate] * student
        points[guarded] = self.guard.transform(within[guarded], radial[guarded], normal[guarded])
        return points

    def log_density(self, points: Tensor) -> Tensor:
        """(N, p) to (N,)."""
        return log_sum([(self, 1)], points)

    def log_core(self, points: Tensor) -> Tensor:
        """(N, p) to (N,)."""
        warped, log_slopes = self.warp.forward(points)
        return self.core.log_density(warped) + log_slopes.sum(-1)

    def refitted(self, points: Tensor, weights: Tensor, gaps: Tensor) -> "Proposal":
        """The core, by weighted EM. Each of the ``gaps`` (G, p), which it covers badly, may seed a component."""
        size, dimension = float(kish_size(weights.log())), points.shape[-1]
        if len(points) > _FITTED_POINTS:
            kept, counts = resample(weights, _FITTED_POINTS).unique_consecutive(return_counts=True)
            points, weights = points[kept], counts.to(weights) / _FITTED_POINTS
        warp = Warp.fitted(points, weights, size)
        warped, freedom = warp.forward(points)[0], self.core.freedom
        memberships = self.core.log_terms(self.warp.forward(points)[0])[: self.specific].softmax(0)
        core = Mixture.fitted(warped, weights * memberships, freedom)
        # With fewer than three points for each number in a component, the fit has holes where the weights are huge.
        affordable = min(_MAX_COMPONENTS, int(size / (30 + 1.5 * dimension * (dimension + 3))))
        core = core.budded(warp.forward(gaps)[0][: max(0, affordable - len(core.shares))])
        for _ in range(6 if len(core.shares) > 1 else 0):
            core = Mixture.fitted(warped, weights * core.log_terms(warped).softmax(0), freedom)
        return replace(self, warp=warp, core=core, specific=len(core.shares))

    def broadened(self, points: Tensor, weights: Tensor, share: float) -> "Proposal":
        """With one more component over all these weighted points, which covers the holes between the others."""
        broad = Mixture.fitted(self.warp.forward(points)[0], weights[None], self.core.freedom)
        return replace(self, core=self.core.joined(replace(broad, factors=_BROAD_SCALE * broad.factors), share))

    def rebalanced(self, points: Tensor, log_numerators: Tensor) -> "Proposal":
        """With shares that lower a variance, estimated as the sum of exp(``log_numerators``) / density."""
        terms = in_chunks(self._log_terms, points, entries=self.guard.centres.numel())
        parts, needs = terms.softmax(-1), (log_numerators - terms.logsumexp(-1)).softmax(0)
        start, least = torch.cat([self.shares[:2], self.shares[2] * self.guard.shares]), _least_shares(self.landmarks)
        parts, shares = parts / start, start
        for _ in range(3):  # a fixed-point iteration, stopped early because the estimate is noisy
            shares = shares * (needs / (parts @ shares).square() @ parts).sqrt()
            shares = (shares / shares.sum()).maximum(least)
        return self._with_shares(shares)

    def _with_shares(self, shares: Tensor) -> "Proposal":
        """Those of the first two parts, then of each of the guard's components."""
        guarded = shares[2:].sum(0, keepdim=True)
        guard = replace(self.guard, shares=shares[2:] / guarded)
        return replace(self, guard=guard, shares=torch.cat([shares[:2], guarded]) / shares.sum())

    def _log_terms(self, points: Tensor) -> Tensor:
        """(N, 2 + the guard's components): each density times its share."""
        return torch.cat([self._log_fitted(points), self.guard.log_terms(points).T + self.shares[2].log()], -1)

    def _log_fitted(self, points: Tensor) -> Tensor:
        """(N, 2): the first two of those."""
        landmarks = self.landmarks
        warped, log_slopes = self.warp.forward(points)
        standardised = (points - landmarks.prior_centre) / landmarks.prior_scale
        log_prior = log_student(standardised.square(), 1, _GUARD_FREEDOM) - landmarks.prior_scale.log()
        redrawn = (self.core.log_marginals(warped) + log_prior - log_slopes).logsumexp(-1) - math.log(points.shape[-1])
        fitted = torch.stack([self.core.log_density(warped), redrawn], -1)
        return fitted + log_slopes.sum(-1, keepdim=True) + self.shares[:2].log()


def log_sum(proposals: Sequence[tuple[Proposal, int]], points: Tensor) -> Tensor:
    """(N,): the densities of refits of one proposal, each times its count. Their guards merge into one."""
    shares = torch.stack([count * proposal.shares[2] * proposal.guard.shares for proposal, count in proposals]).sum(0)
    guard = replace(proposals[0][0].guard, shares=shares)
    terms = [in_chunks(guard.log_density, points, entries=guard.centres.numel())[:, None]]
    for proposal, count in proposals:
        terms.append(
            in_chunks(proposal._log_fitted, points, entries=4 * proposal.core.centres.numel()) + math.log(count)
        )
    return torch.cat(terms, -1).logsumexp(-1)


def _least_shares(landmarks: Landmarks) -> Tensor:
    """Of the core, the redrawn core, each peak, each other patch, and the prior."""
    peaks, outskirts = len(landmarks.peaks.centres), len(landmarks.outskirts.centres)
    guards = [0.015 / peaks] * peaks + [0.025 / max(1, outskirts)] * outskirts + [0.01]
    return landmarks.prior_centre.new_tensor([_LEAST_CORE, 0.04, *guards])
