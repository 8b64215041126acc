"""The whole analysis in one call."""

import math
from typing import Any

from torchbvm.diagnostics import gaps
from torchbvm.diagnostics.ball import tail_and_hellinger
from torchbvm.diagnostics.examination import Examination
from torchbvm.diagnostics.findings import verdict_of
from torchbvm.diagnostics.report import STATISTICS, Report, Row
from torchbvm.diagnostics.surface import Surface
from torchbvm.diagnostics.tilting import mgf_gap
from torchbvm.diagnostics.wald import Wald
from torchbvm.errors import ArgumentError, require_count
from torchbvm.inference.information import Information, at_maximum, information
from torchbvm.inference.mle import MLE, at_least_as_good, mle
from torchbvm.inference.posterior import Posterior, posterior
from torchbvm.model.caveats import caveats
from torchbvm.model.problem import as_problem
from torchbvm.numerics.isolation import autograd_available
from torchbvm.numerics.weighted import Estimate
from torchbvm.samplers.contract import Method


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
    require_count("seed", seed, 0)
    result = problem if isinstance(problem, Posterior) else None
    if result and method is not None:
        raise ArgumentError("This posterior is already computed. Leave out method=, or pass the model instead.")
    problem = result.problem if result else as_problem(problem)
    if not (isinstance(deviation, int | float) and -len(problem.names) < deviation < math.inf):
        raise ArgumentError(f"deviation must be a number that keeps p + deviation positive, not {deviation!r}.")
    under_truth = None if truth is None else information(problem, truth=truth)
    result = result or posterior(problem, method, seed, progress)

    # The posterior's points are a second, wider search for the maximum, already paid for.
    points = result.points
    log_likelihoods = (points.log_density - problem.log_prior(points.points)).nan_to_num(-math.inf, -math.inf)
    estimate = at_least_as_good(mle(problem), points.points, log_likelihoods)
    at_estimate = information(problem) if estimate is mle(problem) else at_maximum(estimate)
    curvature = under_truth or at_estimate

    wald = Wald.of(at_estimate, result)
    findings = Examination(estimate, at_estimate, result, wald, under_truth).findings()
    statistics = _statistics(result, estimate, curvature, deviation, seed) if result.converged else {}
    return Report(
        verdict_of(findings),
        _rows(estimate, at_estimate, wald, result),
        tuple(findings),
        tuple(caveats(problem)),
        estimate,
        curvature,
        result,
        wald,
        truth is not None,
        {name: statistic.error for name, statistic in statistics.items()},
        **{name: statistic.value for name, statistic in statistics.items()},
    )


def _statistics(
    result: Posterior, estimate: MLE, curvature: Information, deviation: float, seed: int
) -> dict[str, Estimate]:
    points, surface, expected = result.points, Surface.of(result.problem), curvature.expected

    def against_estimate(gap: Estimate | None) -> Estimate | None:
        """On a fine grid the estimate's own error is the larger one."""
        return gap and Estimate(gap.value, gap.error + 2 * estimate.error * (1 + gap.value))

    values = [
        against_estimate(gaps.mean_gap(points, estimate.theta, expected)),
        against_estimate(gaps.covariance_gap(points, expected)),
        mgf_gap(points, surface, deviation),
        *tail_and_hellinger(points, surface, seed),
        None if curvature.flat_directions else against_estimate(gaps.total_variation(points, estimate.theta, expected)),
    ]
    pairs = zip(STATISTICS, values, strict=True)
    return {name: value for name, value in pairs if value is not None and (value.value + value.error).isfinite()}


def _rows(estimate: MLE, curvature: Information, wald: Wald, result: Posterior) -> tuple[Row, ...]:
    problem, coordinates, errors = result.problem, result.problem.coordinates, curvature.standard_error
    natural_errors = errors / coordinates.log_slope(estimate.natural).exp()
    wald_ends = coordinates.interval_to_natural(*wald.ends).T.tolist()
    posterior_ends = coordinates.interval_to_natural(*wald.posterior_ends).T.tolist()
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
                wald_mass=float(wald.mass[i]) if has_mass else None,
                wald_mass_error=float(wald.mass_error[i]) if has_mass else None,
                prior=prior,
            )
        )
    return tuple(rows)
