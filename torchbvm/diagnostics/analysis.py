"""The whole analysis in one call."""

import math
from typing import Any

import torch
from torch import Tensor

from torchbvm.diagnostics import gaps
from torchbvm.diagnostics.ball import tail_and_hellinger
from torchbvm.diagnostics.findings import VERDICTS, Examination
from torchbvm.diagnostics.report import STATISTICS, Report, Row
from torchbvm.diagnostics.surface import Surface
from torchbvm.diagnostics.tilting import mgf_gap
from torchbvm.errors import ArgumentError
from torchbvm.inference.information import Information, information
from torchbvm.inference.mle import MLE, mle
from torchbvm.inference.posterior import Posterior, posterior
from torchbvm.model.caveats import caveats
from torchbvm.model.problem import as_problem
from torchbvm.numerics.isolation import autograd_available, new_generator
from torchbvm.numerics.weighted import Estimate
from torchbvm.samplers.contract import Method

_Z = 1.959963984540054  # the normal 97.5% point


@autograd_available()
def diagnose(
    problem: Any,
    method: Method | None = None,
    truth: Any = None,
    seed: int = 0,
    progress: bool = True,
    deviation: float = 3.0,
) -> Report:
    """Error bars for the hyperparameters of a model, a `Problem` or a `Posterior`, and whether to trust them.

    Args:
        method: how to compute the posterior; see `posterior`.
        truth: where the data come from, if that is known. The theorem's statistics then use D0² at θ*.
        deviation: the theorem's x, which sets the radius √(p + x) of `mgf_gap`.
    """
    generator = new_generator(seed)
    result = problem if isinstance(problem, Posterior) else None
    if result and method is not None:
        raise ArgumentError("This posterior is already computed. Leave out method=, or pass the model instead.")
    problem = result.problem if result else as_problem(problem)
    if not (isinstance(deviation, int | float) and -len(problem.names) < deviation < math.inf):
        raise ArgumentError(f"deviation must be a number that keeps p + deviation positive, not {deviation!r}.")
    curvature = information(problem, truth=truth)
    result = result or posterior(problem, method, seed, progress)
    estimate, at_estimate = mle(problem), information(problem)

    errors = at_estimate.standard_error
    wald = torch.stack([estimate.theta - _Z * errors, estimate.theta + _Z * errors])
    mass = result.points.probability_between(*wald)
    mass = Estimate(*(part.where(errors.isfinite(), math.nan) for part in mass))
    findings = Examination(estimate, at_estimate, result, mass).findings()
    statistics = _statistics(result, estimate, curvature, deviation, generator) if result.converged else {}
    return Report(
        max(["trustworthy", *(finding.verdict for finding in findings)], key=VERDICTS.index),
        _rows(estimate, errors, wald, result, mass),
        tuple(findings),
        tuple(caveats(problem)),
        estimate,
        curvature,
        result,
        truth is not None,
        {name: statistic.error for name, statistic in statistics.items()},
        **{name: statistic.value for name, statistic in statistics.items()},
    )


def _statistics(
    result: Posterior, estimate: MLE, curvature: Information, deviation: float, generator: torch.Generator
) -> dict[str, Estimate]:
    points, surface, expected = result.points, Surface.of(result.problem), curvature.expected
    values = [
        gaps.mean_gap(points, estimate.theta, expected),
        gaps.covariance_gap(points, expected),
        mgf_gap(points, surface, deviation),
        *tail_and_hellinger(points, surface, generator),
        None if curvature.flat_directions else gaps.total_variation(points, estimate.theta, expected),
    ]
    pairs = zip(STATISTICS, values, strict=True)
    return {name: value for name, value in pairs if value is not None and (value.value + value.error).isfinite()}


def _rows(estimate: MLE, errors: Tensor, wald: Tensor, result: Posterior, mass: Estimate) -> tuple[Row, ...]:
    problem, coordinates = result.problem, result.problem.coordinates
    natural_errors = errors / coordinates.log_slope(estimate.natural).exp()
    wald_ends = coordinates.interval_to_natural(*wald).T.tolist()
    posterior_ends = coordinates.interval_to_natural(*result.quantile([0.025, 0.975])).T.tolist()
    rows = []
    for i, (name, prior) in enumerate(zip(problem.names, problem.priors.descriptions(), strict=True)):
        has_error = bool(errors[i].isfinite())
        has_mass = has_error and result.converged
        rows.append(
            Row(
                name=name,
                estimate=float(estimate.natural[i]),
                standard_error=float(natural_errors[i]) if has_error else None,
                wald_interval=tuple(wald_ends[i]) if has_error else None,
                posterior_interval=tuple(posterior_ends[i]) if result.converged else None,
                wald_mass=float(mass.value[i]) if has_mass else None,
                wald_mass_error=float(mass.error[i]) if has_mass else None,
                prior=prior,
            )
        )
    return tuple(rows)
