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
from torchbvm.samplers.landmarks import Patches

_WORTH_FOLLOWING = math.log(0.02)  # the share of the variance on an arm that stayed level to the prior's end
_WORTH_A_PATCH = math.log(1e-3)  # likewise, on the patch itself
_RUNGS, _GROWTH = 8, 1.7


def ridges(density: PosteriorDensity, peaks: Patches, centre: Tensor, scale: Tensor, followed: Tensor) -> Patches:
    """Patches along the arms of the ``followed`` parameters (q,). The prior has this ``centre`` and ``scale`` (p,)."""
    numbers = torch.arange(len(peaks.centres), device=centre.device)
    peak, axis, sign = torch.cartesian_prod(numbers, followed, numbers.new_tensor([-1, 1])).T
    held = torch.nn.functional.one_hot(axis, len(centre)).bool()
    u, covariances = peaks.centres[peak], (peaks.factors @ peaks.factors.mT)[peak]
    start, spread = u[held], covariances.diagonal(0, -2, -1)[held].sqrt()

    # Distances are in the held parameter's standard deviations at the peak, and a tangent is the move for one.
    tangent, total = covariances[held] * (sign / spread)[:, None], peaks.log_masses.logsumexp(0)
    room = (2.5 * scale[axis] + sign * (centre[axis] - start)) / spread
    cutoff = total + _WORTH_FOLLOWING - 3 * room.clamp_min(1).log()
    gaussian_end = (2 * (peaks.log_masses[peak] - cutoff).clamp_min(2)).sqrt()
    reached, distance = torch.zeros_like(room), (0.75 * gaussian_end).minimum(0.5 * room)
    found, live = [peaks.select(slice(0))], (room > 2).nonzero()[:, 0]
    for _ in range(_RUNGS):
        if not len(live):
            break
        stride, fixed = (distance - reached)[live], held[live]
        guess = (u[live] + stride[:, None] * tangent[live]).clamp(centre - 6 * scale, centre + 6 * scale)
        guess = guess.where(~fixed, (start + sign * distance * spread)[live, None])
        region = Region(guess.where(fixed, -math.inf), guess.where(fixed, math.inf), density.step)
        best = maximise(density.slope, guess, region, tolerance=0.5, max_steps=4)
        tangent[live], u[live], reached[live] = (best.x - u[live]) / stride[:, None], best.x, distance[live]
        across = Patches.laplace(best.x, best.value, _decoupled(best.curvature, fixed, spread[live]), scale)
        patches = _stretched(across, fixed, tangent[live], stride)._replace(distances=distance[live])
        found.append(patches.select(patches.log_masses + 2 * patches.distances.log() > total + _WORTH_A_PATCH))
        live = live[(across.log_masses > cutoff[live]) & (distance < 0.8 * room)[live]]
        distance = (_GROWTH * distance).minimum(distance + 0.25 * room).minimum(room)
    return Patches.joined(*found)


def _decoupled(curvature: Tensor, held: Tensor, spread: Tensor) -> Tensor:
    """(B, p, p): each ``held`` parameter (B, p) made independent of the others, with this ``spread`` (B,)."""
    return torch.where(held[..., None] | held[:, None], (held / spread[:, None].square()).diag_embed(), curvature)


def _stretched(across: Patches, held: Tensor, tangent: Tensor, stride: Tensor) -> Patches:
    """Slices across an arm, drawn out along its ``tangent`` (B, p) to cover a ``stride`` (B,)."""
    along = 0.5 * stride[:, None] * tangent
    covariance = (across.factors @ across.factors.mT).masked_fill(held[..., None], 0.0)
    factors = torch.linalg.cholesky(covariance + along[..., None] * along[:, None])
    return across._replace(factors=factors, log_masses=across.log_masses + (stride / math.sqrt(2 * math.pi)).log())
