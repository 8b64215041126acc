"""The gap between the posterior's moment generating function and a normal one's."""

import math
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import normalize

from torchbvm.diagnostics.surface import Surface
from torchbvm.numerics.batching import in_chunks
from torchbvm.numerics.sobol import fixed_points
from torchbvm.numerics.weighted import Estimate, WeightedPoints, kish_size

DEVIATION = 3.0  # the theorem's x

# Points that happen to lack a tail look more numerous under the tilt than they are, by a factor of up to four.
_SMALLEST_TILTED_SIZE = 200


def mgf_gap(points: WeightedPoints, surface: Surface, deviation: float = DEVIATION) -> Estimate:
    """T6: the largest |log E exp(l'z) - ‖l‖²/2| over ‖l‖² ≤ p + deviation, for standardised z.

    NaN if the points cannot resolve it, as random ones seldom can: the tilt moves the mass to where they are few.
    """
    tilt = _Tilt(points)
    *batch, _, dimension = points.points.shape
    radius, axes = math.sqrt(dimension + deviation), points.points.new_ones(dimension).diag()
    axes = torch.cat([axes, -axes]).expand(*batch, -1, -1)
    resolved = tilt.has_enough_points(radius * axes) & tilt.z.isfinite().all((-2, -1))
    if not resolved.any():
        return Estimate(points.log_totals[0], points.log_totals[0]).only(resolved)
    spread = normalize(torch.special.ndtri(fixed_points(16 * (dimension - 1) + 1, dimension, axes.device)))
    directions = torch.cat([axes, spread.expand(*batch, -1, -1)], -2)
    tilts = torch.cat([fraction * radius * directions for fraction in (1.0, 0.7, 0.4)], -2)
    extremes = tilt.each(tilt.gap, tilts).argsort()[..., [0, 1, -2, -1], None]
    tilts, gaps = _ascended(tilt, tilts.take_along_dim(extremes, -2), radius)
    best = tilts.take_along_dim(gaps.abs().argmax(-1)[..., None, None], -2)

    def gap(rows: Tensor) -> Tensor:
        exponents = points.weights[rows].log() + (points.standardised(rows) * best).sum(-1)
        return exponents.logsumexp(-1) - 0.5 * best.square().sum((-2, -1))

    value, error = points.estimate(points.per_weighting(gap))
    checked = torch.cat([radius * directions, tilts], -2)
    resolved &= (error <= 0.05 + 0.1 * value.abs()) & tilt.has_enough_points(checked)
    return Estimate(value.abs(), error).only(resolved & ~_lifts_unseen_region(tilt, surface, checked, resolved))


class _Tilt:
    """The standardised points under tilts (..., T, p)."""

    def __init__(self, points: WeightedPoints) -> None:
        self.points, self.z = points, points.standardised()
        self._log_weights = points.weights[0].log().unsqueeze(-2)

    def exponents(self, tilts: Tensor) -> Tensor:
        """(..., T, N)"""
        return self._log_weights + tilts @ self.z.mT

    def gap(self, tilts: Tensor) -> Tensor:
        return self.exponents(tilts).logsumexp(-1) - 0.5 * tilts.square().sum(-1)

    def farthest(self, tilts: Tensor) -> Tensor:
        """(..., T): the largest l'z."""
        return (tilts @ self.z.mT).where(self.points.log_density.isfinite().unsqueeze(-2), -math.inf).amax(-1)

    def has_enough_points(self, tilts: Tensor) -> Tensor:
        """(...) booleans."""
        sizes = self.each(lambda tilts: kish_size(self.exponents(tilts)), tilts)
        return (sizes.amin(-1) >= _SMALLEST_TILTED_SIZE) | (not self.points.random)

    def each(self, function: Callable[[Tensor], Tensor], tilts: Tensor) -> Tensor:
        """(..., T), a few tilts at a time."""
        return in_chunks(function, tilts, entries=self._log_weights.numel(), axis=tilts.dim() - 2)


def _ascended(tilt: _Tilt, tilts: Tensor, radius: float) -> tuple[Tensor, Tensor]:
    """Projected ascent from tilts (..., 4, p): down the gap from the first two, and up it from the others."""

    def gap_and_gradient(tilts: Tensor) -> tuple[Tensor, Tensor]:
        exponents = tilt.exponents(tilts)
        return exponents.logsumexp(-1) - 0.5 * tilts.square().sum(-1), exponents.softmax(-1) @ tilt.z - tilts

    gaps, gradients = gap_and_gradient(tilts)
    signs, steps = gaps.new_tensor([-1.0, -1.0, 1.0, 1.0]), torch.full_like(gaps, 0.3)
    for _ in range(40):
        trial = tilts + (steps * signs)[..., None] * normalize(gradients, dim=-1)
        trial = trial * (radius / trial.norm(dim=-1, keepdim=True)).clamp_max(1)
        if not ((trial - tilts).abs() >= 1e-6).any():
            break
        new_gaps, new_gradients = gap_and_gradient(trial)
        better = signs * (new_gaps - gaps) > 0
        tilts, gradients = trial.where(better[..., None], tilts), new_gradients.where(better[..., None], gradients)
        gaps, steps = new_gaps.where(better, gaps), steps * torch.where(better, 1.5, 0.3)
    return tilts, gaps


def _lifts_unseen_region(tilt: _Tilt, surface: Surface, tilts: Tensor, wanted: Tensor) -> Tensor:
    """(...): whether, along any of the tilts (..., T, p), the tilted density is still high beyond the last point."""
    points, distances = tilt.points, torch.logspace(0.5, 4, 8, dtype=tilts.dtype, device=tilts.device)
    rays = distances[:, None, None] * normalize(tilts, dim=-1).unsqueeze(-3)
    theta = points.unstandardised(rays.flatten(-3, -2)).clamp(surface.lower, surface.upper)
    probes = points.standardised(points=theta.lerp(points.means[0].unsqueeze(-2), 1e-9))  # against rounding at the edge
    lifts = (probes.reshape(rays.shape) * tilts.unsqueeze(-3)).sum(-1)
    beyond = (lifts > tilt.each(tilt.farthest, tilts).unsqueeze(-2) + 0.5) & wanted[..., None, None]
    log_totals = tilt.each(tilt.gap, tilts) + 0.5 * tilts.square().sum(-1)
    heights = surface.at_standardised(probes, points, beyond.flatten(-2)).view_as(lifts)
    return (heights + lifts - log_totals.unsqueeze(-2) > -5).any((-2, -1))
