"""Measure the theorem's assumptions on designs of growing size."""

import math
from collections.abc import Iterable, Iterator
from numbers import Real
from typing import Any

import torch
from torch import Tensor

from torchbvm.diagnostics.tilting import DEVIATION
from torchbvm.errors import ArgumentError, require_count
from torchbvm.inference.mle import mle
from torchbvm.inference.search import likelihood_optima
from torchbvm.model.checks import check_memory, check_size
from torchbvm.model.designs import Design, Rule, checked_sizes
from torchbvm.model.layout import present
from torchbvm.model.problem import Problem, as_problem
from torchbvm.model.truth import Law, Truth, require_model_as_truth
from torchbvm.model.variants import with_data
from torchbvm.numerics.isolation import autograd_available
from torchbvm.numerics.progress import progress_bar
from torchbvm.numerics.stacks import mapped
from torchbvm.theory.conditions import Assumptions
from torchbvm.theory.constants import constants
from torchbvm.theory.matrices import derivative_norms, eigenvalue_bounds
from torchbvm.theory.setting import Observed, Setting, examined_box, spread_over

_POINTS = 16  # of Θ
_RIVALS, _RIVAL = 4, 8.0  # other maxima for the real data to climb from, and how much lower they may be


@autograd_available()
def assumptions(
    problem: Any,
    truth: Any = None,
    sizes: Iterable[int] | None = None,
    design: Rule | None = None,
    radius: float | None = None,
    g: float | None = None,
    seed: int = 0,
    progress: bool = True,
) -> Assumptions:
    """The conditions and constants of the theorem for a model or a `Problem`, and how they change as n grows.

    Args:
        truth: where the data come from; by default the model at its MLE.
        sizes: by default a quarter, a half and all of the model's own.
        design: as for `simulate`. By default the model's own observations, thinned at random.
        radius: the r of Θ0(r), by default √(p + 3).
        g: how far out the exponential moments are bounded; by default half way to where they may be infinite.
    """
    require_count("seed", seed, 0)
    for name, value in {"radius": radius, "g": g}.items():
        if not (value is None or (isinstance(value, Real) and 0 < value < math.inf)):
            raise ArgumentError(f"{name} must be a positive number, not {value!r}.")
    problem = as_problem(problem)
    problem.require_exact()
    radius = radius or math.sqrt(len(problem.names) + DEVIATION)
    layout = Design.of(problem, design)
    own = present(problem).shape[1] if design is None else layout.rows
    sizes = tuple(sorted({max(2, own // 4), max(2, own // 2), own} if sizes is None else checked_sizes(sizes)))
    if design is None and sizes[-1] > own:
        raise ArgumentError(f'The model has only {own} observations. For more, give design="uniform" or "expanding".')
    if design is None:
        check_memory(len(present(problem)), sizes[-1], 3 * len(problem.names), 0, problem.device)
    else:
        require_model_as_truth(truth)
        check_size(problem.live.model, 3 * len(problem.names), problem.device, sizes[-1])

    settings, box, rows = _settings(problem, truth, layout, sizes[::-1], seed), None, []
    with progress_bar("Assumptions", "sizes", progress, len(sizes)) as bar:
        for setting in settings:
            if box is None:  # the theorem has one Θ for all n
                box = examined_box(setting, radius)
            rows.append(_measured(setting, box, radius, g))
            bar.update()
    assert box is not None
    return Assumptions(
        problem,
        truth is not None,
        layout.rule,
        sizes,
        box,
        radius,
        **mapped(lambda *values: torch.stack(values), *rows[::-1]),
    )


def _settings(problem: Problem, truth: Any, layout: Design, sizes: Iterable[int], seed: int) -> Iterator[Setting]:
    fitted, optima = mle(problem).natural, likelihood_optima(problem)
    rivals = optima.x[0, optima.value[0] > optima.value[0, 0] - _RIVAL][:_RIVALS]
    starts = torch.cat([fitted[None], problem.scales.search_space.to_natural(rivals)])

    @torch.no_grad()
    def observed(each: Problem) -> tuple[Observed, Observed]:
        full = each.full_likelihood
        if truth is None:
            mean, covariance = full.moments(fitted[None])
            law = Law(mean[..., None].expand_as(full.columns), covariance)
        else:
            law = Truth(truth, each.live).law()
        seen = Observed(each.natural_likelihood, each.restricted(law), present(each))
        return seen, Observed(full, law, each.live.observations.present)

    own = None if layout.rule else observed(problem)
    for size in sizes:
        if own is None:
            seen, whole = observed(with_data(problem, layout.inputs(size, [seed, size])))
        else:
            seen, whole = (each.thinned(size / present(problem).shape[1], seed) for each in own)
        yield Setting.of(problem, seen, whole, starts, search_widely=truth is not None)


def _measured(setting: Setting, box: Tensor, radius: float, g: float | None) -> dict[str, Tensor]:
    points, found = spread_over(setting.problem, box, _POINTS), setting.information
    both = torch.stack([found.expected, found.score_covariance]).nan_to_num(0.0, 0.0, 0.0)
    least = torch.linalg.eigvalsh(both)[:, 0].clamp_min(0) / setting.observations
    flat = found.determined.in_flat_direction
    return {
        "theta": found.theta,
        "at_boundary": found.at_boundary,
        "in_flat_direction": flat,
        "converged": setting.found.summits.converged,
        "least_information": least * ~flat.any(),
        **eigenvalue_bounds(setting, points),
        **derivative_norms(setting, points),
        **constants(setting, box, points, radius, g),
    }
