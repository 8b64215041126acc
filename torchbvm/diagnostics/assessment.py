"""Posteriors beside their estimates, for D data sets at once: all that a report says, as tensors."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from torchbvm.diagnostics import gaps
from torchbvm.diagnostics.ball import tail_and_hellinger
from torchbvm.diagnostics.model_check import Misfit, checked
from torchbvm.diagnostics.surface import Surface
from torchbvm.diagnostics.symptoms import Examination, Symptom
from torchbvm.diagnostics.tilting import DEVIATION, mgf_gap
from torchbvm.diagnostics.wald import Wald
from torchbvm.inference.edges import credible_interval
from torchbvm.inference.information import Information, at_estimates, at_maxima
from torchbvm.inference.mle import Estimates, at_least_as_good, estimates
from torchbvm.model.problem import Problem
from torchbvm.numerics.weighted import Estimate, WeightedPoints

STATISTICS = ("mean_gap", "covariance_gap", "mgf_gap", "tail_probability", "hellinger", "total_variation")


class Assessment(NamedTuple):
    estimates: Estimates
    information: Information  # at the estimates
    wald: Wald
    credible: Tensor  # (D, 2, p): the 95% intervals to quote from the posteriors
    misfit: Misfit
    symptoms: dict[str, Symptom]
    severity: Tensor  # (D,): the verdict's place in `VERDICTS`
    statistics: dict[str, Estimate]  # each (D,), and NaN where it is not resolved


def assess(
    problem: Problem,
    points: WeightedPoints,
    converged: bool,
    under_truth: Information | None,
    seed: int,
    deviation: float = DEVIATION,
) -> Assessment:
    """``converged`` says whether the ``points`` of all the posteriors passed their checks."""
    # The posterior's points are a second, wider search for the maximum, already paid for.
    log_likelihoods = (points.log_density - problem.log_prior(points.points)).nan_to_num(-math.inf, -math.inf)
    found = at_least_as_good(problem, points.points, log_likelihoods)
    information = at_estimates(problem) if found is estimates(problem) else at_maxima(problem, found)
    wald, misfit = Wald.of(information, points), checked(problem, found.summits.natural, seed)
    symptoms = Examination(problem, found, information, points, wald).symptoms(converged, misfit, under_truth)
    severity = torch.stack([symptom.severity for symptom in symptoms.values()]).amax(0)
    surface, curvature = Surface.of(problem), under_truth or information
    statistics = _statistics(points, surface, found, curvature, deviation, seed) if converged else {}
    credible = credible_interval(problem, points, 0.95)
    return Assessment(found, information, wald, credible, misfit, symptoms, severity, statistics)


def _statistics(
    points: WeightedPoints, surface: Surface, found: Estimates, curvature: Information, deviation: float, seed: int
) -> dict[str, Estimate]:
    def against_estimate(gap: Estimate) -> Estimate:
        """On a fine grid the estimate's own error is the larger one."""
        return Estimate(gap.value, gap.error + 2 * found.error * (1 + gap.value))

    distance = gaps.total_variation(points, found.theta, curvature.expected)
    values = [
        against_estimate(gaps.mean_gap(points, found.theta, curvature.expected)),
        against_estimate(gaps.covariance_gap(points, curvature.expected)),
        mgf_gap(points, surface, deviation),
        *tail_and_hellinger(points, surface, seed),
        against_estimate(distance.only(~curvature.determined.in_flat_direction.any(1))),
    ]
    return {
        name: each.only((each.value + each.error).isfinite()) for name, each in zip(STATISTICS, values, strict=True)
    }
