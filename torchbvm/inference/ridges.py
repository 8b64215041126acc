"""Follow the posterior outwards from its peaks, along each parameter, for as long as there is mass that matters.

A Gaussian process's posterior has long thin arms: the outputscale can grow with the lengthscale, and a short
lengthscale can stand in for the noise. Draws around a peak may never land on one, and then nothing shows that it is
missing. Holding one parameter ever further out, and maximising over the rest, finds them.
"""

import math

import torch
from torch import Tensor

from torchbvm.inference.density import PosteriorDensity
from torchbvm.numerics.maximiser import Region, maximise
from torchbvm.numerics.stacks import joined
from torchbvm.samplers.landmarks import Patches

_WORTH_FOLLOWING = math.log(0.02)  # the share of the variance on an arm that stayed level to the prior's end
_WORTH_A_PATCH = math.log(1e-3)  # likewise, on the patch itself
_RUNGS, _GROWTH = 8, 1.7


def ridges(density: PosteriorDensity, peaks: Patches, centre: Tensor, scale: Tensor, followed: Tensor) -> Patches:
    """Patches along the arms of the ``followed`` parameters (q,). ``centre`` and ``scale`` (D, p) are the prior's."""
    numbers = torch.arange(peaks.centres.shape[1], device=centre.device)
    peak, axis, sign = torch.cartesian_prod(numbers, followed, numbers.new_tensor([-1, 1])).T  # of each arm
    held = torch.nn.functional.one_hot(axis, centre.shape[1]).bool()
    u, covariances = peaks.centres[:, peak], (peaks.factors @ peaks.factors.mT)[:, peak]
    start, spread = u[:, held], covariances.diagonal(0, -2, -1)[:, held].sqrt()

    # Distances (D, arms) are in the held parameter's standard deviations at the peak. A tangent is the move for one.
    tangent, total = covariances[:, held] * (sign / spread)[..., None], peaks.log_masses.logsumexp(1, keepdim=True)
    room = (2.5 * scale[:, axis] + sign * (centre[:, axis] - start)) / spread
    cutoff = total + _WORTH_FOLLOWING - 3 * room.clamp_min(1).log()
    gaussian_end = (2 * (peaks.log_masses[:, peak] - cutoff).clamp_min(2)).sqrt()
    reached, distance = torch.zeros_like(room), (0.75 * gaussian_end).minimum(0.5 * room)
    found, live = [peaks.only(numbers < 0)], (room > 2) & peaks.present[:, peak]
    limits = (centre - 6 * scale)[:, None], (centre + 6 * scale)[:, None]
    for _ in range(_RUNGS):
        if not live.any():
            break
        stride = (distance - reached).where(live, 1.0)[..., None]
        guess = (u + stride * tangent).clamp(*limits).where(~held, (start + sign * distance * spread)[..., None])
        region = Region(guess.where(held, -math.inf), guess.where(held, math.inf), density.step)
        best = maximise(density.slope, guess, region, tolerance=0.5, max_steps=4, wanted=live)
        tangent, u, reached = ((best.x - u) / stride).where(live[..., None], tangent), best.x, distance
        across = Patches.laplace(best.x, best.value, _decoupled(best.curvature, held, spread), scale)
        patches = _stretched(across, held, tangent, stride)._replace(distances=distance.where(live, 1.0))
        found.append(patches.only(patches.log_masses + 2 * patches.distances.log() > total + _WORTH_A_PATCH))
        live = (across.log_masses > cutoff) & (distance < 0.8 * room)
        distance = (_GROWTH * distance).minimum(distance + 0.25 * room).minimum(room)
    return joined(*found)


def _decoupled(curvature: Tensor, held: Tensor, spread: Tensor) -> Tensor:
    """(D, A, p, p): each arm's ``held`` parameter (A, p) made independent of the others, with this ``spread``."""
    return torch.where(held[..., None] | held[:, None], (held / spread[..., None].square()).diag_embed(), curvature)


def _stretched(across: Patches, held: Tensor, tangent: Tensor, stride: Tensor) -> Patches:
    """Slices across an arm, drawn out along its ``tangent`` (D, A, p) to cover a ``stride`` (D, A, 1)."""
    along = 0.5 * stride * tangent
    covariance = (across.factors @ across.factors.mT).masked_fill(held[..., None], 0.0)
    stretched = torch.linalg.cholesky_ex(covariance + along[..., None] * along[..., None, :])
    log_masses = across.log_masses + (stride[..., 0] / math.sqrt(2 * math.pi)).log()
    factors = stretched.L.where(stretched.info[..., None, None] == 0, across.factors)
    return across._replace(factors=factors, log_masses=log_masses)
