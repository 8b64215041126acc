"""Where the observations of a problem's likelihood lie among the user's data. Under REML they are contrasts."""

import torch
from torch import Tensor

from torchbvm.model.problem import Problem
from torchbvm.numerics.stacks import own_or_shared


def present(problem: Problem) -> Tensor:
    """(b, n): 1 for each observation, and 0 for a gap."""
    everywhere = problem.live.observations.present
    return problem.contrasts.kept(everywhere) if problem.contrasts else everywhere


def positions(problem: Problem, data: Tensor) -> Tensor:
    """(B, b, n, d): the input of each observation in these data sets, or (1, ...) in all."""
    inputs = problem.live.observations.positions(own_or_shared(problem.designs, data))
    return problem.contrasts.kept(inputs[0])[None] if problem.contrasts else inputs


def as_targets(problem: Problem, values: Tensor) -> Tensor:
    """One value for each observation (b, n, k), shaped like the targets.

    Under the Vecchia likelihood they are those of the `exact_part`. The other targets get NaN.
    """
    live = problem.live
    targets = live.observations.as_targets(problem.contrasts.in_place(values) if problem.contrasts else values)
    if not problem.approximation:
        return targets
    return torch.full_like(live.data.targets, torch.nan).index_copy(0, live.rows, targets)
