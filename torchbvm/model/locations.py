"""The parameters that do nothing but move the mean along fixed directions. The likelihood is Gaussian in them."""

from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor

from torchbvm.numerics.sobol import fixed_points

if TYPE_CHECKING:
    from torchbvm.model.problem import Problem

_PROBES = 4


class Locations(NamedTuple):
    indices: Tensor  # (k,)
    design: Tensor  # (designs, b, n, k): the change in the mean for a unit of each


@torch.no_grad()
def locations(problem: "Problem") -> Locations:
    """Those that looked linear at typical values, if they are jointly so at far-flung ones too. Otherwise none."""
    indices, likelihood = problem.scales.coefficients, problem.natural_likelihood
    none = Locations(indices[:0], likelihood.columns[:1, ..., :0])
    if not len(indices) or problem.approximation:
        return none
    lower, upper = problem.priors.search_box[:, indices]
    fractions = fixed_points(_PROBES, len(problem.names), problem.device)[:, indices]
    fractions[0], fractions[1] = 0.0, 1.0
    design = _design(problem, indices)
    for point, fraction in zip(problem.scales.starts(_PROBES), fractions, strict=True):
        moved = point.index_copy(0, indices, lower.lerp(upper, fraction))
        before, after = likelihood.moments(point[None]), likelihood.moments(moved[None])
        expected = before.mean + design[0] @ (moved - point)[indices]
        linear = (after.mean - expected).abs().max() <= 1e-10 * expected.abs().max()
        if not (linear and after.covariance.equal(before.covariance)):
            return none
    return Locations(indices, design)


def _design(problem: "Problem", indices: Tensor) -> Tensor:
    likelihood, typical = problem.natural_likelihood, problem.scales.typical
    moves = (typical.abs() + problem.scales.step).diag()[indices]
    data = likelihood.data_sets[: 1 if likelihood.one_design else None]
    means = likelihood.means(torch.cat([typical[None], typical + moves]).expand(len(data), -1, -1), data)
    return (means[:, 1:] - means[:, :1]).movedim(1, -1) / moves.sum(1)
