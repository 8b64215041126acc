"""The whole analysis in one call."""

import math
from typing import Any

from torchbvm.diagnostics.assessment import Assessment, assess
from torchbvm.diagnostics.findings import VERDICTS
from torchbvm.diagnostics.model_check import ModelCheck
from torchbvm.diagnostics.report import Report, Row
from torchbvm.diagnostics.tilting import DEVIATION
from torchbvm.diagnostics.widening import widening
from torchbvm.diagnostics.wording import findings, too_few_neighbors
from torchbvm.errors import ArgumentError, require_count
from torchbvm.inference.doubling import shift_from
from torchbvm.inference.information import beside_estimate
from torchbvm.inference.mle import MLE
from torchbvm.inference.posterior import Posterior, given_or_computed, problem_of
from torchbvm.model.caveats import caveats
from torchbvm.numerics.isolation import autograd_available
from torchbvm.numerics.stacks import select
from torchbvm.samplers.contract import Method


@autograd_available()
def diagnose(
    problem: Any,
    method: Method | None = None,
    truth: Any = None,
    seed: int = 0,
    progress: bool = True,
    deviation: float = DEVIATION,
) -> Report:
    """Error bars for the hyperparameters of a model, a `Problem` or a `Posterior`, and whether to trust them.

    Args:
        method: how to compute the posterior; see `posterior`.
        truth: where the data come from, if that is known. The theorem's statistics then use D0² at θ*.
        deviation: the theorem's x, which sets the radius √(p + x) of `mgf_gap`.
    """
    require_count("seed", seed, 0)
    problem, given = problem_of(problem), problem
    if not (isinstance(deviation, int | float) and -len(problem.names) < deviation < math.inf):
        raise ArgumentError(f"deviation must be a number that keeps p + deviation positive, not {deviation!r}.")
    central = None if truth is None else beside_estimate(problem, problem.expected_likelihood(truth))
    result = given_or_computed(problem, given, method, seed, progress)
    seen = select(assess(problem, result.points[None], result.converged, central, seed, deviation), 0)
    estimate = MLE.of(problem, seen.estimates)
    statistics = {name: statistic for name, statistic in seen.statistics.items() if statistic.value.isfinite()}
    shift = shift_from(seen.information) if problem.approximation else None
    doubts = [] if shift is None else list(too_few_neighbors(shift, seen.information))
    return Report(
        VERDICTS[max([int(seen.severity), *(VERDICTS.index(doubt.verdict) for doubt in doubts)])],
        _rows(estimate, seen, result),
        (*doubts, *findings(seen, result)),
        tuple(caveats(problem)),
        estimate,
        select(central, 0) or seen.information,
        result,
        seen.wald,
        ModelCheck.of(problem, seen.misfit),
        {name: statistic.error for name, statistic in statistics.items()},
        widening=widening(result, estimate.theta) if result.converged else None,
        neighbor_shift=shift,
        **{name: statistic.value for name, statistic in statistics.items()},
    )


def _rows(estimate: MLE, seen: Assessment, result: Posterior) -> tuple[Row, ...]:
    problem, coordinates, wald, errors = result.problem, result.problem.coordinates, seen.wald, seen.wald.standard_error
    natural_errors = errors / coordinates.log_slope(estimate.natural).exp()
    wald_ends = coordinates.interval_to_natural(*wald.ends).T.tolist()
    posterior_ends = coordinates.interval_to_natural(*seen.credible).T.tolist()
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
