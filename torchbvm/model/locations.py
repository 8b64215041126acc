"""The parameters that do nothing but move the mean along fixed directions. The likelihood is Gaussian in them."""

from typing import NamedTuple

import torch
from torch import Tensor

from torchbvm.model.problem import Problem
from torchbvm.numerics.isolation import fixed_points

_PROBES = 4


class Locations(NamedTuple):
    indices: Tensor  # (k,)
    design: Tensor  # (b, n, k): the change in the mean for a unit of each


@torch.no_grad()
def locations(problem: Problem) -> Locations:
    """Those that looked linear at typical values, if they are jointly so at far-flung ones too. Otherwise none."""
    indices, design = problem.scales.coefficients
    moments = problem.natural_likelihood.moments
    design = design.unflatten(0, problem.natural_likelihood.columns.shape[1:3])
    if not len(indices):
        return Locations(indices, design)
    lower, upper = problem.priors.search_box[:, indices]
    fractions = fixed_points(_PROBES, len(problem.names), problem.device)[:, indices]
    fractions[0], fractions[1] = 0.0, 1.0
    for point, fraction in zip(problem.scales.starts(_PROBES), fractions, strict=True):
        moved = point.index_copy(0, indices, lower.lerp(upper, fraction))
        before, after = moments(point[None]), moments(moved[None])
        expected = before.mean + design @ (moved - point)[indices]
        linear = (after.mean - expected).abs().max() <= 1e-10 * expected.abs().max()
        if not (linear and after.covariance.equal(before.covariance)):
            return Locations(indices[:0], design[..., :0])
    return Locations(indices, design)
