"""Look for mass that no peak and no ridge leads to.

Where the data are few or weak, whole regions of the prior fit them nearly as well as the estimate does, as when a
kernel with a tiny lengthscale stands in for the noise. Such a plateau need not have a peak, nor join one in a line.
"""

import math
from dataclasses import replace

import torch
from torch import Tensor

from torchbvm.inference.density import PosteriorDensity
from torchbvm.numerics.maximiser import Region, Slope, maximise
from torchbvm.numerics.sobol import fixed_points
from torchbvm.numerics.stacks import joined, pick
from torchbvm.samplers.landmarks import Landmarks, Patches
from torchbvm.samplers.proposal import Proposal

_SWEPT_ENTRIES = 3_000_000  # of covariance matrices: small data sets have more plateaus, and cheaper values
_UNCOVERED = math.log(5)  # an importance weight
_WORTH_A_CLIMB = 30.0  # how far a corner's log density may lie below the peak's
_WORTH_A_PATCH = math.log(1e-3)  # a share of the variance
_CLIMBS = 8


def with_plateaus(density: PosteriorDensity, known: Landmarks, followed: Tensor, typical: Tensor) -> Landmarks:
    """``known`` and a patch for each plateau found by moving the ``followed`` parameters (q,) about the prior."""
    peak, centre, scale = known.peaks.centres[:, :1], known.prior_centre[:, None], known.prior_scale[:, None]
    count = min(4096 if len(followed) > 1 else 256, max(16, _SWEPT_ENTRIES // density.entries))
    sweep = centre + scale * torch.special.ndtri(fixed_points(count, len(typical), peak.device))
    # With one parameter at a typical value and the rest small, one variance has to explain everything.
    corners = torch.where(torch.ones_like(typical).diag().bool()[followed], typical, centre - 1.5 * scale)
    points, first = peak.repeat(1, 1 + len(followed) + count, 1), slice(1 + len(followed))
    points[:, 1:, followed] = joined(corners, sweep)[..., followed]
    values = density.log_density(points)
    excess = _log_weights(known, points, values) - _UNCOVERED
    excess[:, first] = values[:, first] - values[:, :1] + _WORTH_A_CLIMB
    excess, columns = excess[:, 1:].topk(_CLIMBS)
    if not (excess > 0).any():
        return known

    def along_the_likelihood(u: Tensor, data: Tensor) -> Slope:
        """The prior's curvature keeps a point on its plateau. Its gradient would pull it off."""
        own = density.likelihood_slope(u, data)
        return own._replace(curvature=own.curvature + density.prior_slope(u).curvature)

    region = Region(centre - 30 * scale, centre + 30 * scale, density.step)
    best = maximise(along_the_likelihood, pick(points, columns + 1), region, 0.3, max_steps=4, wanted=excess > 0)
    values, total = best.value + density.log_prior(best.x), known.peaks.log_masses.logsumexp(1, keepdim=True)
    spreads = known.peaks.factors[:, :1].norm(dim=-1)
    found = Patches.laplace(best.x, values, best.curvature, known.prior_scale)
    found = found._replace(distances=((best.x - peak) / spreads).abs().amax(-1).clamp(1, 20))
    matters = found.log_masses + 2 * found.distances.log() > total + _WORTH_A_PATCH
    outskirts = joined(known.outskirts, found.only(matters & (_log_weights(known, best.x, values) > _UNCOVERED)))
    return replace(known, outskirts=outskirts.only(outskirts.present))


def _log_weights(known: Landmarks, points: Tensor, log_densities: Tensor) -> Tensor:
    """(D, N): the importance weights that the points (D, N, p) would get, by the patches' estimate of the total."""
    log_total = joined(known.peaks, known.outskirts).log_masses.logsumexp(1, keepdim=True)
    log_total = log_total + 0.5 * points.shape[-1] * math.log(2 * math.pi)
    return log_densities - log_total - Proposal.laplace(known).log_density(points)
