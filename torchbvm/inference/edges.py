"""Posteriors that run into an edge of their range, and answers that do not hang on where a default one lies.

A flat prior on a logarithm gives a plateau as much mass as its box is wide. If that is a variance of zero, intervals
for it and for the function sink towards it, and cover far too seldom.
"""

from dataclasses import replace

import torch
from torch import Tensor

from torchbvm.model.problem import Problem
from torchbvm.numerics.weighted import WeightedPoints, standardised_columns

_EDGE_SHARE = 0.02  # of the posterior's variance
_LESSER_SIDE = 0.2  # of what both sides hold
_TILTS = (0.5, -0.5)  # powers of the parameter: flat in a variance's root at the lower edge, and the reverse above


def crowded_edges(problem: Problem, points: WeightedPoints) -> Tensor:
    """(D, 2, p) booleans. Moving an edge matters if the strip beside it holds a share of the variance."""
    # In logarithms, whatever the coordinates: a positive parameter's zero is not an edge that could be moved.
    x, edges = _logarithms(problem, points), problem.scales.search_space.from_natural(problem.priors.support)
    strip = (0.05 * edges.diff(dim=0)).minimum(0.25 * standardised_columns(x, points.weights[0])[1])
    squares = standardised_columns(points.points, points.weights[0])[0].square().clamp_min(1)
    sides = torch.stack([points.averages(squares.where((x - edge).abs() < strip, 0.0)) for edge in edges], -2)
    share, error = points.estimate(sides.sum(-2, keepdim=True))
    return (share - error > _EDGE_SHARE) & (sides[0] > _LESSER_SIDE * share)


def credible_interval(problem: Problem, points: WeightedPoints, level: float, values: Tensor | None = None) -> Tensor:
    """(D, 2, m), for ``values`` (D, N, m) at the points; by default for theta.

    It has equal tails. Where a default prior crowds an edge, it also covers that under a prior which fades there.
    """
    levels, x = points.points.new_tensor([1 - level, 1 + level]) / 2, _logarithms(problem, points)
    plain = points if values is None else replace(points, points=values)
    lower, upper = plain.quantile(levels).unbind(1)
    crowded = _arbitrary_edges(problem, points)
    for side, index in crowded.any(0).nonzero().tolist():
        log_tilt = _TILTS[side] * x[..., index] * crowded[:, side, index, None]
        ends = replace(plain, log_weights=points.log_weights[:1] + log_tilt).quantile(levels)
        lower, upper = lower.minimum(ends[:, 0]), upper.maximum(ends[:, 1])
    return torch.stack([lower, upper], 1)


def for_prediction(problem: Problem, points: WeightedPoints) -> WeightedPoints:
    """One posterior, under a default prior that fades towards any crowded edge at which a term of the kernel vanishes.

    That takes a variance of zero, or lengthscales that are all infinite. An irrelevant input keeps its plateau.
    """
    scales, (at_lower, at_upper) = problem.scales, _arbitrary_edges(problem, points[None])[0]
    beyond = _logarithms(problem, points[None])[0] - scales.search_space.from_natural(scales.typical)
    log_tilt = _TILTS[0] * beyond[:, at_lower & scales.signal_variances].clamp_max(0).sum(1)
    for span in scales.lengthscales:
        if at_upper[span].all():
            log_tilt = log_tilt + _TILTS[1] * beyond[:, span].amin(1).clamp_min(0)
    return replace(points, log_weights=points.log_weights + log_tilt)


def _arbitrary_edges(problem: Problem, points: WeightedPoints) -> Tensor:
    return crowded_edges(problem, points) & problem.priors.default & problem.live.parameters.positive


def _logarithms(problem: Problem, points: WeightedPoints) -> Tensor:
    """(D, N, p), of the positive parameters. A point without weight may lie anywhere, so it is moved to the mean."""
    theta = points.points.where(points.weights[0, ..., None] > 0, points.means[0, :, None])
    return problem.scales.search_space.from_natural(problem.to_natural(theta))
