"""The posterior's shape within two standard deviations of its mean, against the normal with the same moments."""

import math

import scipy
import torch
from torch import Tensor

from torchbvm.diagnostics.resolution import as_probability
from torchbvm.diagnostics.surface import Surface
from torchbvm.numerics.isolation import new_generator
from torchbvm.numerics.quantiles import chi_square_exceeded
from torchbvm.numerics.sobol import random_shifts, sobol_points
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
        Estimate(value.where(error < own.error, own.value), error.where(error < own.error, own.error))
        for own, value, error in zip(sampled, fine, errors, strict=True)
    )
    return tail, hellinger


def _from_points(points: WeightedPoints, surface: Surface, generator: torch.Generator) -> tuple[Estimate, Estimate]:
    """(√p - √q)² is (p + q) times a bounded function, which is averaged under each of the two."""
    dimension = points.points.shape[-1]

    def under_posterior(rows: Tensor) -> tuple[Tensor, Tensor]:
        squares = points.standardised(rows).square().sum(-1)
        log_scale = points.factors[rows].diagonal(0, -2, -1).log().sum(-1) - points.log_totals[rows]
        inside = points.weights[rows] * (squares <= RADIUS**2)
        mismatch = _mismatch(points.log_density + log_scale[..., None] - _log_normal(squares, dimension))
        return 1 - inside.sum(-1), (inside * mismatch).sum(-1)

    tail, (first, first_error) = map(points.estimate, points.per_weighting(under_posterior))
    mass, z = 1 - normal_tail(dimension), _normal_in_ball(points.means[0], generator)
    outside = ~surface.contains(points.unstandardised(z)).unflatten(-1, (-1, _STREAMS))
    z = z[..., : _EVALUATED * _STREAMS, :]
    mismatch = _mismatch(surface.at_standardised(z, points) - _log_normal(z.square().sum(-1), dimension))
    mismatch = mismatch.unflatten(-1, (-1, _STREAMS)).masked_fill(outside[..., :_EVALUATED, :], 0.0)
    second = mass * (mismatch.mean(-2) + outside.double().mean(-2))
    # Noise in the moments moves both halves alike, and shows as distance even from an exactly normal posterior.
    noise = points.error_from(points.standardised(points=points.means[1:].movedim(0, -2)).norm(dim=-1).movedim(-1, 0))
    error = first_error.hypot(0.5 * second.std(-1) / math.sqrt(_STREAMS)) + mass * noise.square() * (dimension + 3) / 16
    return as_probability(tail, points), Estimate(0.5 * (first + second.mean(-1)), error)


def _polar_rule(points: WeightedPoints, surface: Surface, order: int) -> Tensor:
    """(2, ...): both statistics, by Gauss-Legendre along rays that stop at the ball or at the edge of the box."""
    dimension, device = points.points.shape[-1], points.points.device
    directions, areas = (part.to(device) for part in _sphere(dimension, order))
    nodes, weights = (part.to(device) for part in _gauss_legendre(order))
    moves = directions @ points.factors[0].mT
    room = (torch.where(moves > 0, surface.upper, surface.lower) - points.means[0].unsqueeze(-2)) / moves
    lengths = room.abs().amin(-1, keepdim=True).clamp_max(RADIUS)
    radii = lengths * (nodes + 1) / 2
    volumes = (areas[:, None] * lengths * weights / 2 * radii ** (dimension - 1)).flatten(-2)
    log_posterior = surface.at_standardised((radii[..., None] * directions[:, None]).flatten(-3, -2), points)
    mass = (volumes * log_posterior.exp()).sum(-1)
    overlap = (volumes * (0.5 * (log_posterior + _log_normal(radii.flatten(-2).square(), dimension))).exp()).sum(-1)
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


def _normal_in_ball(like: Tensor, generator: torch.Generator) -> Tensor:
    """(..., points, p) standard normal points, given that they lie in the ball, for ``like`` (..., p).

    The streams take turns.
    """
    *batch, dimension = like.shape
    uniform = sobol_points(random_shifts(generator, (*batch, _STREAMS, dimension + 1), like.device), _TESTED)
    squares = chi_square_exceeded(dimension, 1 - (1 - normal_tail(dimension)) * uniform[..., :1])
    directions = torch.nn.functional.normalize(torch.special.ndtri(uniform[..., 1:]), dim=-1)
    return (squares.sqrt() * directions).flatten(-3, -2)


def _mismatch(log_ratio: Tensor) -> Tensor:
    """(√p - √q)² / (p + q)."""
    return 1 - 1 / (0.5 * log_ratio).cosh()


def _log_normal(squares: Tensor, dimension: int) -> Tensor:
    return -0.5 * (squares + dimension * math.log(2 * math.pi))
