"""The power of each positive parameter whose posterior is closest to normal."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from torchbvm.diagnostics import Report, diagnose
from torchbvm.inference.posterior import Posterior
from torchbvm.model.coordinates import Powers
from torchbvm.model.problem import Problem
from torchbvm.model.variants import in_coordinates

_SIXTHS, _LEVELS = 12, 99  # powers go from -2 to 2
_NOISE = 0.02  # in a distance: no gain this small is worth a stranger power


@dataclass(frozen=True)
class Transform:
    """A distance is the root mean square gap between a marginal's percentiles and the nearest normal's, in its
    standard deviations.
    """

    coordinates: Powers  # for ``Problem(model, coordinates=...)``
    powers: Tensor  # (p,); 0 stands for the logarithm
    distance_before: Tensor  # (p,)
    distance_after: Tensor  # (p,)
    report: Report  # of the same posterior in these coordinates


def best_transform(report: Report, seed: int) -> Transform:
    result, problem = report.posterior, report.problem
    levels = torch.arange(1, 1 + _LEVELS, device=problem.device).double() / (1 + _LEVELS)
    natural, own = problem.to_natural(result.quantile(levels)).sort(0).values, problem.coordinates.powers
    grid = torch.arange(-_SIXTHS, 1 + _SIXTHS, device=problem.device).double() / 6
    powers = torch.cat([own[None], grid[:, None].where(problem.live.parameters.positive, own)])
    distances = _from_normal(natural, powers[:, None], torch.special.ndtri(levels))
    noise = _NOISE if result.points.random else _NOISE / 20
    strangeness = (powers - own).abs().where(distances <= distances.amin(0) + noise, torch.inf)
    choice = strangeness.argmin(0, keepdim=True)
    chosen, after = powers.gather(0, choice)[0], distances.gather(0, choice)[0]
    pairs = zip(problem.names, chosen.tolist(), problem.live.parameters.positive.tolist(), strict=True)
    coordinates = Powers({name: power for name, power, positive in pairs if positive}, problem.coordinates.base)
    if not chosen.equal(own):
        report = diagnose(_described_by(result, in_coordinates(problem, coordinates)), seed=seed, progress=False)
    return Transform(coordinates, chosen, distances[0], after, report)


def _from_normal(percentiles: Tensor, powers: Tensor, scores: Tensor) -> Tensor:
    """(m, p), for natural percentiles (q, p) raised to each row of powers (m, 1, p), and their normal scores (q,)."""
    scaled = percentiles / percentiles.abs().amax(0)
    values = torch.where(powers == 0, scaled.log(), scaled.pow(powers))
    correlation = torch.cosine_similarity(values - values.mean(1, keepdim=True), scores[:, None], 1, eps=1e-150)
    return (1 - correlation.square()).clamp_min(0).sqrt().nan_to_num(1.0)


def _described_by(result: Posterior, problem: Problem) -> Posterior:
    points, natural = result.points, result.problem.to_natural(result.points.points)
    log_slope = (problem.coordinates.log_slope(natural) - result.problem.coordinates.log_slope(natural)).sum(-1)
    return result.on(
        problem, replace(points, points=problem.from_natural(natural), log_density=points.log_density - log_slope)
    )
