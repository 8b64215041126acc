"""The gap between the posterior's moment generating function and a normal one's."""

import math

import torch
from torch import Tensor

from torchbvm.diagnostics.surface import Surface
from torchbvm.numerics.batching import in_chunks
from torchbvm.numerics.isolation import fixed_points
from torchbvm.numerics.weighted import Estimate, WeightedPoints, kish_size

# Points that happen to lack a tail look more numerous under the tilt than they are, by a factor of up to four.
_SMALLEST_TILTED_SIZE = 200


def mgf_gap(points: WeightedPoints, surface: Surface, deviation: float = 3.0) -> Estimate | None:
    """T6: the largest |log E exp(l'z) - ‖l‖²/2| over ‖l‖² ≤ p + deviation, for standardised z.

    None if the points cannot resolve it, as random ones seldom can: the tilt moves the mass to where they are few.
    """
    z, log_weights = points.standardised(), points.weights[0].log()
    dimension = z.shape[-1]
    radius = math.sqrt(dimension + deviation)
    axes = torch.ones_like(z[0]).diag()
    axes = torch.cat([axes, -axes])

    def tilted(tilts: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The gap (T,), its gradient (T, p), and the effective number of points (T,)."""
        exponents = log_weights + tilts @ z.T
        gaps = exponents.logsumexp(-1) - 0.5 * tilts.square().sum(-1)
        return gaps, exponents.softmax(-1) @ z - tilts, kish_size(exponents)

    def too_few(tilts: Tensor) -> bool:
        return points.random and not in_chunks(tilted, tilts, entries=len(z))[2].min() >= _SMALLEST_TILTED_SIZE

    if too_few(radius * axes) or not z.isfinite().all():
        return None
    spread = torch.special.ndtri(fixed_points(16 * (dimension - 1) + 1, dimension, z.device))
    directions = torch.cat([axes, torch.nn.functional.normalize(spread)])
    tilts = (radius * z.new_tensor([1.0, 0.7, 0.4])[:, None, None] * directions).flatten(0, 1)
    order = in_chunks(tilted, tilts, entries=len(z))[0].argsort()
    tilts, signs = tilts[torch.cat([order[:2], order[-2:]])], z.new_tensor([-1.0, -1.0, 1.0, 1.0])

    # Projected ascent on both signs of the gap.
    (gaps, gradients, _), steps = tilted(tilts), torch.full_like(signs, 0.3)
    for _ in range(40):
        trial = tilts + (steps * signs)[:, None] * torch.nn.functional.normalize(gradients)
        trial = trial * (radius / trial.norm(dim=-1, keepdim=True)).clamp_max(1)
        if (trial - tilts).abs().max() < 1e-6:
            break
        new_gaps, new_gradients, _ = tilted(trial)
        better = signs * (new_gaps - gaps) > 0
        tilts, gradients = trial.where(better[:, None], tilts), new_gradients.where(better[:, None], gradients)
        gaps, steps = new_gaps.where(better, gaps), steps * torch.where(better, 1.5, 0.3)
    best = tilts[gaps.abs().argmax()]

    def gap(rows: Tensor) -> Tensor:
        return (points.weights[rows].log() + points.standardised(rows) @ best).logsumexp(-1) - 0.5 * best.dot(best)

    value, error = points.estimate(points.per_weighting(gap))
    checked = torch.cat([radius * directions, tilts])
    if not error <= 0.05 + 0.1 * value.abs() or too_few(checked) or _lifts_unseen_region(points, surface, checked):
        return None
    return Estimate(value.abs(), error)


def _lifts_unseen_region(points: WeightedPoints, surface: Surface, tilts: Tensor) -> bool:
    """Whether, along any of the tilts (T, p), the tilted density is still high beyond the last of the points."""
    z = points.standardised()
    distances = torch.logspace(0.5, 4, 8, dtype=z.dtype, device=z.device)[:, None, None]
    theta = points.means[0] + distances * torch.nn.functional.normalize(tilts) @ points.factors[0].T
    inward = 1e-9 * (points.means[0] - theta.clamp(surface.lower, surface.upper))  # against rounding at the edge
    probes = points.standardised(points=theta.clamp(surface.lower, surface.upper) + inward)

    def seen(tilts: Tensor) -> tuple[Tensor, Tensor]:
        exponents = tilts @ z.T
        return exponents.amax(-1), (exponents + points.weights[0].log()).logsumexp(-1)

    farthest, log_totals = in_chunks(seen, tilts, entries=len(z))
    lifts = (probes * tilts).sum(-1)
    beyond = lifts > farthest + 0.5
    return bool((surface.at_standardised(probes[beyond], points) + (lifts - log_totals)[beyond] > -5).any())
