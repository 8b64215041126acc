"""The distribution that importance sampling draws from: a fitted core, and guards against what the fit has missed."""

import math
from dataclasses import dataclass
from functools import cached_property

import scipy.special
import torch
from torch import Tensor

from torchbvm.numerics.batching import in_chunks
from torchbvm.numerics.weighted import kish_size, resample
from torchbvm.samplers.funnel import Funnel
from torchbvm.samplers.mixture import Mixture, log_student
from torchbvm.samplers.warp import Warp

_CORE, _ONE_COORDINATE, _GUARD = 0.9, 0.05, 0.05
_GUARD_FREEDOM = 4.0
_MAX_COMPONENTS = 12
_FITTED_POINTS = 6000


@dataclass(frozen=True)
class Landmarks:
    """What is known about a density before any sampling."""

    modes: Tensor  # (K, p), the heaviest first
    factors: Tensor  # (K, p, p), Cholesky factors of the Laplace covariances
    log_masses: Tensor  # (K,), Laplace's estimates up to a constant
    prior_centre: Tensor  # (p,)
    prior_scale: Tensor  # (p,)
    locations: Tensor  # (p,) booleans: coordinates whose spread may depend on the others

    @cached_property
    def guard(self) -> Mixture:
        """Heavy tails around every mode, however light it seems, and over the whole prior."""
        count = len(self.modes)
        return Mixture(
            torch.cat([self.modes, self.prior_centre[None]]),
            torch.cat([1.5 * self.factors, self.prior_scale.diag()[None]]),
            self.modes.new_tensor([0.6 / count] * count + [0.4]),
            _GUARD_FREEDOM,
        )


@dataclass(frozen=True)
class Proposal:
    """Three parts: the core, the core with one coordinate redrawn from the prior, and the landmarks' guard.

    The second finds plateaus, such as that of a lengthscale whose input may be irrelevant.
    """

    funnel: Funnel
    warp: Warp  # of the straightened points
    core: Mixture  # of the warped points
    landmarks: Landmarks

    @staticmethod
    def laplace(landmarks: Landmarks) -> "Proposal":
        shares = (0.5 * landmarks.log_masses).softmax(0)  # tempered, because the masses are rough
        core = Mixture(landmarks.modes, landmarks.factors, shares, 8.0 + len(landmarks.prior_centre))
        return Proposal(Funnel.identity(landmarks.prior_centre), Warp.identity(landmarks.prior_centre), core, landmarks)

    @property
    def variates(self) -> int:
        """How many uniform numbers a draw takes."""
        return len(self.landmarks.prior_centre) + 3

    def transform(self, uniform: Tensor) -> Tensor:
        """(N, variates) to draws (N, p)."""
        landmarks = self.landmarks
        choice, radial, normal = uniform[:, 0], uniform[:, 1], torch.special.ndtri(uniform[:, 2:-1])
        redrawn, guarded = (choice >= _CORE) & (choice < 1 - _GUARD), choice >= 1 - _GUARD
        # What is left of a variate after a choice is uniform again, and serves for the next.
        position = (choice[redrawn] - _CORE) / _ONE_COORDINATE * normal.shape[-1]
        rows, coordinate = redrawn.nonzero()[:, 0], position.long().clamp_max(normal.shape[-1] - 1)
        within = (choice / _CORE).masked_scatter(redrawn, position.frac())
        points = self.warp.inverse(self.core.transform(within, radial, normal)).contiguous()
        student = torch.from_numpy(scipy.special.stdtrit(_GUARD_FREEDOM, uniform[rows, -1].cpu().numpy())).to(points)
        points[rows, coordinate] = landmarks.prior_centre[coordinate] + landmarks.prior_scale[coordinate] * student
        points = self.funnel.inverse(points)
        points[guarded] = landmarks.guard.transform((1 - choice[guarded]) / _GUARD, radial[guarded], normal[guarded])
        return points

    def log_density(self, points: Tensor) -> Tensor:
        """(N, p) to (N,)."""
        components = max(len(self.core.shares), len(self.landmarks.guard.shares))
        return in_chunks(self._log_density, points, entries=2 * components * points.shape[-1])

    def log_core(self, points: Tensor) -> Tensor:
        """(N, p) to (N,)."""
        return self._log_components(points).logsumexp(0)

    def _log_components(self, points: Tensor) -> Tensor:
        straight, log_jacobian = self.funnel.forward(points)
        warped, log_slopes = self.warp.forward(straight)
        return self.core.log_terms(warped) + log_slopes.sum(-1) + log_jacobian

    def refitted(self, points: Tensor, weights: Tensor, gaps: Tensor) -> "Proposal":
        """By weighted EM. Each of the ``gaps`` (G, p), which this proposal covers badly, may seed a component."""
        size, dimension = float(kish_size(weights.log())), points.shape[-1]
        if len(points) > _FITTED_POINTS:
            kept, counts = resample(weights, _FITTED_POINTS).unique_consecutive(return_counts=True)
            points, weights = points[kept], counts.to(weights) / _FITTED_POINTS
        funnel = Funnel.fitted(points, weights, size, self.landmarks.locations)
        straight = funnel.forward(points)[0]
        warp = Warp.fitted(straight, weights, size)
        warped, freedom = warp.forward(straight)[0], self.core.freedom
        core = Mixture.fitted(warped, weights * self._log_components(points).softmax(0), freedom)
        affordable = min(_MAX_COMPONENTS, int(size / (30 + dimension * (dimension + 3) / 2)))
        core = core.budded(warp.forward(funnel.forward(gaps)[0])[0][: max(0, affordable - len(core.shares))])
        for _ in range(6 if len(core.shares) > 1 else 0):
            core = Mixture.fitted(warped, weights * core.log_terms(warped).softmax(0), freedom)
        return Proposal(funnel, warp, core, self.landmarks)

    def _log_density(self, points: Tensor) -> Tensor:
        landmarks = self.landmarks
        straight, log_jacobian = self.funnel.forward(points)
        warped, log_slopes = self.warp.forward(straight)
        standardised = (straight - landmarks.prior_centre) / landmarks.prior_scale
        log_prior = log_student(standardised.square(), 1, _GUARD_FREEDOM) - landmarks.prior_scale.log()
        redrawn = (self.core.log_marginals(warped) + log_prior - log_slopes).logsumexp(-1)
        redrawn = redrawn + math.log(_ONE_COORDINATE / points.shape[-1])
        fitted = redrawn.logaddexp(self.core.log_density(warped) + math.log(_CORE)) + log_slopes.sum(-1)
        return (fitted + log_jacobian).logaddexp(landmarks.guard.log_density(points) + math.log(_GUARD))
