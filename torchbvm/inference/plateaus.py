"""Look for mass that no peak and no ridge leads to.

Where the data are few or weak, whole regions of the prior fit them nearly as well as the estimate does, as when a
kernel with a tiny lengthscale stands in for the noise. Such a plateau need not have a peak, nor join one in a line.
"""

import math
from dataclasses import replace

import torch
from torch import Tensor

from torchbvm.inference.density import PosteriorDensity
from torchbvm.numerics.isolation import fixed_points
from torchbvm.numerics.maximiser import Region, Slope, maximise
from torchbvm.samplers.landmarks import Landmarks, Patches
from torchbvm.samplers.proposal import Proposal

_SWEPT_ENTRIES = 3_000_000  # of covariance matrices: small data sets have more plateaus, and cheaper values
_UNCOVERED = math.log(5)  # an importance weight
_WORTH_A_CLIMB = 30.0  # how far a corner's log density may lie below the peak's
_WORTH_A_PATCH = math.log(1e-3)  # a share of the variance
_CLIMBS = 8


def with_plateaus(density: PosteriorDensity, known: Landmarks, followed: Tensor, typical: Tensor) -> Landmarks:
    """``known`` and a patch for each plateau found by moving the ``followed`` parameters (q,) about the prior."""
    peak, centre, scale = known.peaks.centres[0], known.prior_centre, known.prior_scale
    count = min(4096, max(16, _SWEPT_ENTRIES // density.entries))
    sweep = centre + scale * torch.special.ndtri(fixed_points(count, len(peak), peak.device))
    # With one parameter at a typical value and the rest small, one variance has to explain everything.
    corners = torch.where(torch.ones_like(peak).diag().bool()[followed], typical, centre - 1.5 * scale)
    points = peak.repeat(1 + len(corners) + count, 1)
    points[1:, followed] = torch.cat([corners, sweep])[:, followed]
    values = density.log_density(points)
    excess = _log_weights(known, points, values) - _UNCOVERED
    excess[: 1 + len(corners)] = (values - values[0] + _WORTH_A_CLIMB)[: 1 + len(corners)]
    excess, rows = excess[1:].topk(_CLIMBS)
    if not (excess > 0).any():
        return known

    def along_the_likelihood(u: Tensor, _: Tensor) -> Slope:
        """The prior's curvature keeps a point on its plateau. Its gradient would pull it off."""
        own = density.likelihood_slope(u)
        return own._replace(curvature=own.curvature + density.prior_slope(u).curvature)

    region = Region(centre - 30 * scale, centre + 30 * scale, density.step)
    best = maximise(along_the_likelihood, points[1:][rows[excess > 0]], region, tolerance=0.3, max_steps=4)
    values = best.value + density.log_prior(best.x)
    spreads = known.peaks.factors[0].norm(dim=-1)
    found = Patches.laplace(best.x, values, best.curvature, scale)
    found = found._replace(distances=((best.x - peak) / spreads).abs().amax(-1).clamp(1, 20))
    matters = found.log_masses + 2 * found.distances.log() > known.peaks.log_masses.logsumexp(0) + _WORTH_A_PATCH
    found = found.select(matters & (_log_weights(known, best.x, values) > _UNCOVERED))
    return replace(known, outskirts=Patches.joined(known.outskirts, found))


def _log_weights(known: Landmarks, points: Tensor, log_densities: Tensor) -> Tensor:
    """(N,): the importance weights that the points (N, p) would get, by the patches' estimate of the total."""
    log_total = torch.cat([known.peaks.log_masses, known.outskirts.log_masses]).logsumexp(0)
    log_total = log_total + 0.5 * points.shape[-1] * math.log(2 * math.pi)
    return log_densities - log_total - Proposal.laplace(known).log_density(points)
