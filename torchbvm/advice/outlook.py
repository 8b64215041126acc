"""How the standard errors would change with more observations."""

from typing import NamedTuple

import torch
from torch import Tensor

from torchbvm.diagnostics import Report
from torchbvm.inference.information import information
from torchbvm.model.checks import check_size
from torchbvm.model.designs import Design
from torchbvm.model.variants import with_data

_CHEAP = 1000  # inputs


class Outlook(NamedTuple):
    """Each tensor is (p,): the standard errors then, as multiples of today's. NaN where either does not exist."""

    size: int  # the number of inputs then
    same_region: Tensor
    wider_region: Tensor  # with today's density of points


def outlook(report: Report, seed: int) -> Outlook:
    """By the expected information at the estimate. Raises an `Error` if the model cannot take new inputs."""
    problem, theta = report.problem, report.mle.theta
    same, wider = (Design.of(problem, rule) for rule in ("sobol", "expanding"))
    size = same.rows * (4 if 4 * same.rows <= _CHEAP else 2)
    check_size(problem.live.model, len(problem.names), problem.device, size)
    denser = torch.cat([same.own[0], same.inputs(size - same.rows, [seed])[0].to(same.own[0])])
    targets = problem.live.model.train_targets  # repeated only for their gaps
    targets = torch.cat([targets] * (size // same.rows), -1 - problem.live.observations.multitask)
    now, *later = (
        information(each, theta).expected_covariance.diagonal().sqrt()
        for each in (
            problem,
            with_data(problem, (denser,), targets),
            with_data(problem, wider.inputs(size, [seed]), targets),
        )
    )
    return Outlook(
        size,
        *((errors / now).where((errors + now).isfinite() & ~report.mle.at_boundary, torch.nan) for errors in later),
    )
