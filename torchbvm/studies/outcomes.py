"""What the reports of a study's data sets would say, from the code of `diagnose` run on a whole batch."""

import math
from collections.abc import Sequence
from itertools import batched

import numpy as np
import torch
from torch import Tensor

from torchbvm.diagnostics.assessment import STATISTICS, Assessment, assess
from torchbvm.diagnostics.findings import VERDICTS
from torchbvm.diagnostics.wald import HALF_WIDTH
from torchbvm.errors import ModelError
from torchbvm.inference.cascade import posteriors
from torchbvm.inference.information import Information, at_estimates, under_truth
from torchbvm.inference.sandwich import adjusted
from torchbvm.model.recorder import Unrecordable
from torchbvm.model.variants import of_data_sets, with_likelihood
from torchbvm.numerics.batching import how_many_fit
from torchbvm.numerics.isolation import new_generator, next_seed
from torchbvm.numerics.stacks import mapped, select
from torchbvm.numerics.tabulated import tabulated
from torchbvm.numerics.weighted import WeightedPoints
from torchbvm.samplers.contract import Method
from torchbvm.studies.experiment import SAMPLER, Batch, Experiment

PER_PARAMETER = ("theta", "standard_error", "posterior_mean", "target", "wald_mass")
COVERAGES = ("wald_coverage", "credible_coverage", "sandwich_coverage", "adjusted_coverage")

type Outcomes = dict[str, Tensor]  # each (D,) or (D, p)


def outcomes(experiment: Experiment, method: Method | None, size: int, indices: Sequence[int]) -> Outcomes:
    # Held for the whole batch, and not copied: the squared differences, and a truth's covariance.
    held = size**2 * (experiment.design.own[0].shape[-1] + 4 * (experiment.truth is not None)) // 16
    most = how_many_fit(held + 4096 * len(experiment.problem.names), experiment.problem.device)
    return _joined([_or_halves(experiment, method, size, part) for part in batched(indices, most)])


def _or_halves(experiment: Experiment, method: Method | None, size: int, indices: Sequence[int]) -> Outcomes:
    """A data set that raises an error is cornered by halving, so that it costs its neighbours only time."""
    seed = int(np.random.default_rng(experiment.entropy(SAMPLER, size, indices[0])).integers(2**31))
    try:
        return _analysed(experiment.batch(size, indices), method, new_generator(seed), experiment.problem.theta)
    except (ModelError, Unrecordable, torch.linalg.LinAlgError):
        if len(indices) == 1:
            return _failed(experiment.problem.theta[None])
    halves = indices[: len(indices) // 2], indices[len(indices) // 2 :]
    return _joined([_or_halves(experiment, method, size, half) for half in halves])


def _analysed(batch: Batch, method: Method | None, generator: torch.Generator, own_theta: Tensor) -> Outcomes:
    problem, averaged = batch
    if len(problem.names) == 1:
        space, box = problem.scales.search_space, problem.priors.search_box
        problem = with_likelihood(problem, tabulated(problem.natural_likelihood, space, box))
        averaged = averaged and tabulated(averaged, space, box)
    at_estimates(problem)  # for all at once; the groups below inherit it
    central = under_truth(problem, averaged) if averaged else None
    targets = central.theta if central else own_theta.expand(problem.data_sets, -1)
    found = _failed(targets)
    for *_, trial in posteriors(problem, method, generator, progress=False):
        rows, points = trial.run.data, trial.run.points
        truth = select(central, rows)
        seen = assess(of_data_sets(problem, rows), points, trial.converged, truth, next_seed(generator))
        values = _read(seen, targets[rows])
        if truth:
            values |= _robust(seen, points, trial.converged, truth)
        if trial.converged:
            credible = _covers(seen.credible, targets[rows])
            values |= {"posterior_mean": points.means[0], "wald_mass": seen.wald.mass, "credible_coverage": credible}
        for name, value in values.items():
            found[name][rows] = value
    return found


def _read(seen: Assessment, targets: Tensor) -> Outcomes:
    return {
        **{name: statistic.value for name, statistic in seen.statistics.items()},
        "theta": seen.estimates.theta,
        "standard_error": seen.wald.standard_error,
        "target": targets,
        "wald_coverage": _covers(seen.wald.ends, targets),
        "credible_coverage": torch.zeros_like(targets),
        "at_boundary": seen.estimates.summits.at_boundary,
        "failed": torch.zeros_like(seen.severity, dtype=torch.bool),
        "model_check": seen.misfit.p_value,
        "verdict": seen.severity,
    }


def _robust(seen: Assessment, points: WeightedPoints, converged: bool, truth: Information) -> Outcomes:
    """The coverage of the Wald interval and of the posterior's, once the sandwich has widened them."""
    reach = HALF_WIDTH * truth.robust_standard_error
    ends = torch.stack([seen.estimates.theta - reach, seen.estimates.theta + reach], 1)
    credible = (
        adjusted(points, truth)
        .quantile(reach.new_tensor([0.025, 0.975]))
        .where(reach.isfinite().all(1)[:, None, None], math.nan)
    )
    return {
        "sandwich_coverage": _covers(ends, truth.theta),
        "adjusted_coverage": _covers(credible, truth.theta) * converged,
    }


def _covers(ends: Tensor, targets: Tensor) -> Tensor:
    """An interval (D, 2, p) that does not exist covers nothing."""
    return ((ends[:, 0] <= targets) & (targets <= ends[:, 1]) & ends.isfinite().all(1)).double()


def _failed(like: Tensor) -> Outcomes:
    """``like`` is (D, p)."""
    return {
        **{name: like.new_full(like.shape, math.nan) for name in (*PER_PARAMETER, *COVERAGES)},
        **{name: like.new_full(like.shape[:1], math.nan) for name in (*STATISTICS, "model_check")},
        "at_boundary": like.new_zeros(like.shape, dtype=torch.bool),
        "failed": like.new_ones(len(like), dtype=torch.bool),
        "verdict": like.new_full(like.shape[:1], VERDICTS.index("undetermined"), dtype=torch.long),
    }


def _joined(parts: Sequence[Outcomes]) -> Outcomes:
    return mapped(lambda *values: torch.cat(values), *parts)
