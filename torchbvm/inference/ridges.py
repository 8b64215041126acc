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
from torchbvm.samplers.knobs import K

_NEGLIGIBLE = math.log(0.02)  # a share of the variance
_RUNGS = 8


def ridges(density: PosteriorDensity, peaks: Patches, centre: Tensor, scale: Tensor, followed: Tensor) -> Patches:
    """Patches along the arms, for the ``followed`` parameters (p,). The prior has this ``centre`` and ``scale``."""
    dimension = len(centre)
    peak, axis, sign = torch.cartesian_prod(
        torch.arange(len(peaks.centres), device=centre.device), followed.nonzero()[:, 0], followed.new_tensor([-1, 1], dtype=torch.long)
    ).T
    held = torch.nn.functional.one_hot(axis, dimension).bool()
    u, covariances = peaks.centres[peak], (peaks.factors @ peaks.factors.mT)[peak]
    start, spread = u[held], covariances.diagonal(0, -2, -1)[held].sqrt()
    tangent = covariances[held] * (sign / spread)[:, None]  # the move that goes with one standard deviation
    # In standard deviations: how far the prior reaches, and how far out a Gaussian peak would cease to matter.
    room = (2.5 * scale[axis] + sign * (centre[axis] - start)) / spread
    cutoff = peaks.log_masses.logsumexp(0) + _NEGLIGIBLE - 3 * room.clamp_min(1).log()
    distance = (K["r0"] * (2 * (peaks.log_masses[peak] - cutoff).clamp_min(2)).sqrt()).minimum(0.5 * room)
    reached, live = torch.zeros_like(distance), (room > 2).nonzero()[:, 0]
    found = [peaks.select(slice(0))]
    for _ in range(_RUNGS):
        if not len(live):
            break
        stride, fixed = (distance - reached)[live], held[live]
        guess = (u[live] + stride[:, None] * tangent[live]).clamp(centre - 6 * scale, centre + 6 * scale)
        guess = guess.where(~fixed, (start + sign * distance * spread)[live, None])
        region = Region(guess.where(fixed, -math.inf), guess.where(fixed, math.inf), density.step)
        best = maximise(density.slope, guess, region, K["tol"], max_steps=K["steps"])
        tangent[live], u[live], reached[live] = (best.x - u[live]) / stride[:, None], best.x, distance[live]
        across = Patches.laplace(best.x, best.value, _decoupled(best.curvature, fixed, spread[live]), scale)
        along = tangent[live] * (K["along"] * stride)[:, None]
        covariance = (across.factors @ across.factors.mT).masked_fill(fixed[..., None], 0.0)
        factors = torch.linalg.cholesky(covariance + along[..., None] * along[:, None])
        log_masses = across.log_masses + (stride / math.sqrt(2 * math.pi)).log()
        matters = log_masses + 2 * distance[live].log() > peaks.log_masses.logsumexp(0) + K["keep"]
        found.append(Patches(best.x, factors, log_masses, distance[live]).select(matters))
        live = live[(across.log_masses > cutoff[live]) & (distance < 0.8 * room)[live]]
        distance = (K["grow"] * distance).minimum(distance + K["maxstride"] * room).minimum(room)
    return Patches(*map(torch.cat, zip(*found, strict=True)))


def _decoupled(curvature: Tensor, held: Tensor, spread: Tensor) -> Tensor:
    """(B, p, p): each ``held`` parameter (B, p) made independent of the others, with this ``spread`` (B,)."""
    return torch.where(held[..., None] | held[:, None], (held / spread[:, None].square()).diag_embed(), curvature)
