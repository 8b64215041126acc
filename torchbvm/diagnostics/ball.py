"""The posterior's shape within two standard deviations of its mean, against the normal with the same moments."""

import math

import scipy.special
import torch
from torch import Tensor

from torchbvm.diagnostics.resolution import as_probability
from torchbvm.diagnostics.surface import Surface
from torchbvm.numerics.isolation import SobolStreams, new_generator
from torchbvm.numerics.weighted import Estimate, WeightedPoints

RADIUS = 2.0
_STREAMS, _EVALUATED, _TESTED = 8, 8, 128  # normal points: streams, and in each those evaluated and those only placed
_POLAR_ORDERS = {1: (128, 96), 2: (24, 16), 3: (12, 9)}


def normal_tail(dimension: int) -> float:
    """What the tail probability is for a normal posterior."""
    return float(scipy.special.chdtrc(dimension, RADIUS**2))


def tail_and_hellinger(points: WeightedPoints, surface: Surface, seed: int = 0) -> tuple[Estimate, Estimate]:
    """P(‖z‖ > 2), and half the integral of (√posterior - √normal)² over ‖z‖ ≤ 2, for standardised z."""
    sampled = _from_points(points, surface, new_generator(seed))
    if points.random:
        return sampled
    # A grid's nodes ignore the ball's edge. A rule that fits it is far better, unless the posterior is spiky.
    fine, coarse = (_polar_rule(points, surface, order) for order in _POLAR_ORDERS[points.points.shape[-1]])
    errors = (fine - coarse).abs() + points.largest_error * fine.abs()
    tail, hellinger = (
        min(pair, key=lambda estimate: float(estimate.error))
        for pair in zip(sampled, map(Estimate, fine, errors), strict=True)
    )
    return tail, hellinger


def _from_points(points: WeightedPoints, surface: Surface, generator: torch.Generator) -> tuple[Estimate, Estimate]:
    """(√p - √q)² is (p + q) times a bounded function, which is averaged under each of the two."""
    dimension = points.points.shape[-1]

    def under_posterior(rows: Tensor) -> Tensor:
        squares = points.standardised(rows).square().sum(-1)
        log_scale = points.factors[rows].diagonal(0, -2, -1).log().sum(-1) - points.log_totals[rows]
        inside = points.weights[rows] * (squares <= RADIUS**2)
        mismatch = _mismatch(points.log_density + log_scale[:, None] - _log_normal(squares, dimension))
        return torch.stack([1 - inside.sum(-1), (inside * mismatch).sum(-1)], -1)

    (tail, first), (tail_error, first_error) = points.estimate(points.per_weighting(under_posterior))
    mass = 1 - normal_tail(dimension)
    z = _normal_in_ball(dimension, mass, generator).to(points.points.device)
    outside = ~surface.contains(points.means[0] + z @ points.factors[0].T)
    z = z[:_EVALUATED]
    mismatch = _mismatch(surface.at_standardised(z, points) - _log_normal(z.square().sum(-1), dimension))
    second = mass * (mismatch.masked_fill(outside[:_EVALUATED], 0.0).mean(0) + outside.double().mean(0))
    # Noise in the moments moves both halves alike, and shows as distance even from an exactly normal posterior.
    noise = points.error_from(points.standardised(points=points.means[1:]).norm(dim=-1)).square()
    error = first_error.hypot(0.5 * second.std() / math.sqrt(_STREAMS)) + mass * noise * (dimension + 3) / 16
    return as_probability(Estimate(tail, tail_error), points), Estimate(0.5 * (first + second.mean()), error)


def _polar_rule(points: WeightedPoints, surface: Surface, order: int) -> Tensor:
    """(2,): both statistics, by Gauss-Legendre along rays that stop at the ball or at the edge of the box."""
    dimension, device = points.points.shape[-1], points.points.device
    directions, areas = (part.to(device) for part in _sphere(dimension, order))
    nodes, weights = (part.to(device) for part in _gauss_legendre(order))
    moves = directions @ points.factors[0].T
    room = (torch.where(moves > 0, surface.upper, surface.lower) - points.means[0]) / moves
    lengths = room.abs().amin(-1, keepdim=True).clamp_max(RADIUS)
    radii = lengths * (nodes + 1) / 2
    volumes = areas[:, None] * lengths * weights / 2 * radii ** (dimension - 1)
    log_posterior = surface.at_standardised(radii[..., None] * directions[:, None], points)
    mass = (volumes * log_posterior.exp()).sum()
    overlap = (volumes * (0.5 * (log_posterior + _log_normal(radii.square(), dimension))).exp()).sum()
    return torch.stack([1 - mass, 0.5 * (mass + 1 - normal_tail(dimension)) - overlap]).clamp(0, 1)


def _sphere(dimension: int, order: int) -> tuple[Tensor, Tensor]:
    """Unit vectors (m, dimension) and their weights (m,), on the CPU."""
    if dimension == 1:
        ends = torch.tensor([[-1.0], [1.0]], dtype=torch.float64, device="cpu")
        return ends, ends.abs()[:, 0]
    angles = torch.arange(2 * order, dtype=torch.float64, device="cpu").add(0.5) * math.pi / order
    circle, arcs = torch.stack([angles.cos(), angles.sin()], -1), torch.full_like(angles, math.pi / order)
    if dimension == 2:
        return circle, arcs
    heights, weights = _gauss_legendre(order)
    rings = (1 - heights.square()).sqrt()[:, None, None] * circle
    vectors = torch.cat([rings, heights[:, None, None].expand(-1, len(circle), 1)], -1)
    return vectors.flatten(0, 1), weights.outer(arcs).flatten()


def _gauss_legendre(order: int) -> tuple[Tensor, Tensor]:
    nodes, weights = scipy.special.roots_legendre(order)
    return torch.from_numpy(nodes), torch.from_numpy(weights)


def _normal_in_ball(dimension: int, mass: float, generator: torch.Generator) -> Tensor:
    """(points, streams, dimension) standard normal points, given that they lie in the ball, which has this mass."""
    uniform = SobolStreams(dimension + 1, _STREAMS, generator).draw(_TESTED)
    squares = 2 * torch.from_numpy(scipy.special.gammaincinv(dimension / 2, mass * uniform[..., :1].numpy()))
    return squares.sqrt() * torch.nn.functional.normalize(torch.special.ndtri(uniform[..., 1:]), dim=-1)


def _mismatch(log_ratio: Tensor) -> Tensor:
    """(√p - √q)² / (p + q)."""
    return 1 - 1 / (0.5 * log_ratio).cosh()


def _log_normal(squares: Tensor, dimension: int) -> Tensor:
    return -0.5 * (squares + dimension * math.log(2 * math.pi))
