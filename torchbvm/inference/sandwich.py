"""A posterior whose spread is that of the estimate under a truth which the model may not express."""

import math
from dataclasses import replace
from itertools import compress
from typing import Any

import torch
from torch import Tensor

from torchbvm.errors import ArgumentError
from torchbvm.inference.information import Information, information
from torchbvm.inference.posterior import Posterior, given_or_computed, problem_of
from torchbvm.numerics.isolation import autograd_available
from torchbvm.numerics.weighted import WeightedPoints
from torchbvm.samplers.contract import Method
from torchbvm.text import listed


@autograd_available()
def sandwich_posterior(
    problem: Any, truth: Any, method: Method | None = None, seed: int = 0, progress: bool = True
) -> Posterior:
    """The posterior of a model, a `Problem` or a `Posterior`, stretched from D0⁻² to the sandwich D0⁻² V0² D0⁻².

    Args:
        truth: another ExactGP, such as a richer fitted one, or a ``MultivariateNormal`` over the targets.
    """
    problem, given = problem_of(problem), problem
    central = regular_sandwich(problem, truth)
    plain = given_or_computed(problem, given, method, seed, progress)
    points = adjusted(plain.points, central).without_empty_points()
    nothing = torch.full_like(plain.log_evidence, math.nan)
    return replace(plain.on(plain.problem, points), log_evidence=nothing, log_evidence_error=nothing, adjusted=True)


def regular_sandwich(problem: Any, truth: Any) -> Information:
    """The information at θ*, or an error that says why it has no sandwich."""
    central = information(problem, truth=truth)
    undetermined = central.robust_standard_error.isinf()
    for flags, cause, remedy in [
        (central.at_boundary, "lie on the boundary", "Widen that range, or hold"),
        (undetermined, "are not determined", "Hold"),
    ]:
        if names := list(compress(central.names, flags.tolist())):
            raise ArgumentError(
                f"The parameters closest to this truth {cause} for {listed(names)}, so there is no sandwich. "
                f"{remedy} such a parameter with Problem(model, fixed=[...])."
            )
    return central


def adjusted(points: WeightedPoints, central: Information) -> WeightedPoints:
    """The points, stretched about their mean. Those that then leave a constraint or a prior's range lose their weight.

    Where θ* has no sandwich they all do.
    """
    stretch, problem = _stretch(central), central.problem
    mean = points.means[0].unsqueeze(-2)
    moved = mean + (points.points - mean) @ stretch.mT
    natural, (lower, upper) = problem.to_natural(moved), problem.priors.limits
    allowed = ((natural >= lower) & (natural <= upper)).all(-1)
    return replace(
        points,
        points=moved.where(allowed[..., None], mean),
        log_density=(points.log_density - stretch.slogdet().logabsdet[..., None]).where(allowed, -math.inf),
        log_weights=points.log_weights.where(allowed, -math.inf),
    )


def _stretch(central: Information) -> Tensor:
    """(..., p, p): D0⁻¹ (D0⁻¹ V0² D0⁻¹)^½ D0. No other choice of roots is independent of the parameters' units."""
    factor, failed = torch.linalg.cholesky_ex(central.expected)
    half = torch.linalg.solve_triangular(factor, central.score_covariance, upper=False)
    relative = torch.linalg.solve_triangular(factor, half.mT, upper=False)
    values, vectors = torch.linalg.eigh(relative.nan_to_num(0.0, 0.0, 0.0))
    root = (vectors * values.clamp_min(0).sqrt().unsqueeze(-2)) @ vectors.mT
    stretch = torch.linalg.solve_triangular(factor.mT, root @ factor.mT, upper=True)
    return stretch.where(((failed == 0) & central.sandwich.isfinite().all((-2, -1)))[..., None, None], math.nan)
