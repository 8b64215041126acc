"""What stands between the user and "estimate ± standard error", detected for D data sets at once."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from torchbvm.diagnostics.findings import (
    MARGINAL_MASS,
    MARGINAL_WIDTH,
    TRUSTWORTHY_MASS,
    TRUSTWORTHY_WIDTH,
)
from torchbvm.diagnostics.model_check import LEVEL, Misfit
from torchbvm.diagnostics.peaks import has_separate_peaks
from torchbvm.diagnostics.wald import HALF_WIDTH, Wald
from torchbvm.inference.edges import crowded_edges
from torchbvm.inference.information import Information
from torchbvm.inference.mle import Estimates
from torchbvm.model.problem import Problem
from torchbvm.numerics.stacks import pick
from torchbvm.numerics.weighted import WeightedPoints, standardised_columns

_MARGINAL, _UNRELIABLE, _UNDETERMINED = 1, 2, 3  # places in `VERDICTS`

_USUAL_ERROR = 0.01  # in a mass, from a thousand effective draws
_UNRESOLVED_MASS = 0.03  # an error in the mass beyond which the thresholds cannot be told apart
_NOT_REJECTED = HALF_WIDTH**2 / 2  # by a likelihood-ratio test at 5%
_RIVAL = 3.0  # a likelihood ratio of 20
_PRIOR_SHIFT, _PRIOR_SHARE = 0.5, 0.3  # in standard deviations, and of the posterior's precision
_CLIPPED_RESPONSE = 0.79  # how strongly a normal variance responds once clipped to its 95% interval


class Symptom(NamedTuple):
    parameters: Tensor  # (D, p) booleans: those that show it
    severity: Tensor  # (D,): the place in `VERDICTS` of the best verdict that it leaves possible
    figures: tuple[Tensor, ...]  # for its message to quote


type Found = Iterator[tuple[str, Symptom]]


def _symptom(parameters: Tensor, severity: Tensor | int, *figures: Tensor) -> Symptom:
    return Symptom(parameters, parameters.any(1) * severity, figures)


class Examination:
    """Each method yields the symptoms of one kind, by name."""

    def __init__(
        self, problem: Problem, found: Estimates, information: Information, points: WeightedPoints, wald: Wald
    ) -> None:
        self._problem, self._priors, self._points, self._wald = problem, problem.priors, points, wald
        self._found, self._summits, self._information = found, found.summits, information

    def symptoms(self, converged: bool, misfit: Misfit, under_truth: Information | None) -> dict[str, Symptom]:
        found = [*self._computation(converged), *self._boundary(), *self._flat(), *self._unbounded()]
        found += [*self._modes(converged), *self._impossible()]
        if converged:
            found.append(("box_edge", _symptom(crowded_edges(self._problem, self._points).any(1), _MARGINAL)))
            found += [*self._misses(), *self._too_wide(), *self._prior()]
            # No number of draws would change "unreliable".
            open_question = torch.stack([symptom.severity for _, symptom in found]).amax(0) != _UNRELIABLE
            found.append(("mass_unresolved", _symptom(self._unresolved() & open_question[:, None], _UNDETERMINED)))
        failed = (misfit.p_value <= LEVEL)[:, None].expand_as(self._summits.at_boundary)
        found.append(("model_check", _symptom(failed, _MARGINAL, misfit.p_value, misfit.p_values)))
        return dict([*found, *(_misspecified(under_truth) if under_truth else ())])

    def _computation(self, converged: bool) -> Found:
        everything = torch.ones_like(self._summits.at_boundary)
        yield "not_converged", _symptom(everything & (not converged), _UNDETERMINED)
        yield "search_not_converged", _symptom(everything & ~self._summits.converged[:, None], _UNDETERMINED)

    def _boundary(self) -> Found:
        yield "no_finite_maximum", _symptom(self._summits.diverging, _UNRELIABLE)
        yield "boundary", _symptom(self._summits.at_boundary & ~self._summits.diverging, _UNRELIABLE)

    def _flat(self) -> Found:
        flat = self._information.determined.in_flat_direction
        yield "flat_direction", _symptom(flat, _UNRELIABLE)
        unexplained = self._information.standard_error.isinf() & ~flat & ~self._summits.at_boundary
        yield "no_curvature", _symptom(unexplained, _UNRELIABLE)

    def _unbounded(self) -> Found:
        own_edges = self._priors.invented | (self._priors.search_box == self._priors.constraints)
        has_error = self._information.standard_error.isfinite()[:, None]
        below, above = ((self._summits.edge_drops < _NOT_REJECTED) & own_edges & has_error).unbind(1)
        yield "unbounded_below", _symptom(below, _MARGINAL)
        yield "unbounded_above", _symptom(above, _MARGINAL)

    def _modes(self, converged: bool) -> Found:
        found, has_rival = self._found, torch.zeros_like(self._summits.converged)
        if found.other_heights.shape[1]:
            behind = self._summits.log_likelihood[:, None] - found.other_heights
            apart = (found.other_thetas - found.theta[:, None]).abs()
            apart = apart > HALF_WIDTH * self._information.standard_error[:, None]
            # The prior may rule one out.
            disfavour = self._problem.log_prior(found.theta[:, None]) - self._problem.log_prior(found.other_thetas)
            apart &= ((behind < _RIVAL) & ~(behind + disfavour >= _RIVAL))[..., None]
            first = apart.any(2).long().argmax(1, keepdim=True)
            apart, behind, theta = (part[:, 0] for part in pick((apart, behind, found.other_thetas), first))
            has_rival = apart.any(1)
            yield "rival_maximum", _symptom(apart, _MARGINAL, behind, theta)
        if converged:
            yield "separate_peaks", _symptom(has_separate_peaks(self._points) & ~has_rival[:, None], _MARGINAL)

    def _impossible(self) -> Found:
        lower, logarithmic = self._wald.ends[:, 0], self._problem.coordinates.logarithmic
        positive = self._problem.live.parameters.positive & ~logarithmic
        yield "impossible_values", _symptom(positive & (lower < 0) & lower.isfinite(), _MARGINAL)

    def _misses(self) -> Found:
        mass, error = self._wald.mass, self._wald.mass_error
        # Much noise must not earn a better verdict. A little already counts against the least of many masses.
        low = mass - (error - _USUAL_ERROR).clamp_min(0)
        short = (low < TRUSTWORTHY_MASS) & ~self._unresolved()
        plainly = short & (mass < TRUSTWORTHY_MASS)
        severity = _MARGINAL + (short & (low < MARGINAL_MASS)).any(1)
        yield "wald_misses", _symptom(plainly.where(plainly.any(1, keepdim=True), short), severity, mass)

    def _unresolved(self) -> Tensor:
        """(D, p) booleans."""
        mass, error = self._wald.mass, self._wald.mass_error
        return (error > _UNRESOLVED_MASS) & (mass + 2 * error > MARGINAL_MASS)

    def _too_wide(self) -> Found:
        """An enormous interval holds all of the posterior, so the mass alone would call it sound."""
        width = self._wald.relative_width
        yield "wald_too_wide", _symptom(width > TRUSTWORTHY_WIDTH, _MARGINAL + (width > MARGINAL_WIDTH).any(1), width)

    def _prior(self) -> Found:
        """How each mean and variance responds when the prior is raised to a power: by their covariance with its log."""
        if self._priors.flat.all() and self._priors.normalised:
            return
        points, ends = self._points, self._wald.posterior_ends
        log_prior = self._problem.log_prior(points.points).nan_to_num(0, 0, 0)[..., None]
        log_prior = log_prior - points.averages(log_prior)[0, :, None]
        # Clipped to the interval that is reported. Tails beyond it would dominate the variance, and are noisy.
        z = standardised_columns(points.points.clamp(ends[:, :1], ends[:, 1:]), points.weights[0])[0]
        (shift, shift_error), (share, share_error) = (
            points.estimate(points.averages(log_prior * values) - points.averages(log_prior) * points.averages(values))
            for values in (z, -z.square() / _CLIPPED_RESPONSE)
        )
        driven = (shift.abs() - shift_error > _PRIOR_SHIFT) | (share - share_error > _PRIOR_SHARE)
        yield "prior_driven", _symptom(driven, _MARGINAL)


def predicted_coverage(truth: Information) -> Tensor:
    """(..., p): how often a 95% interval of the model's own width holds θ*, by the sandwich. NaN without one."""
    ratio = (truth.expected_covariance / truth.sandwich).diagonal(0, -2, -1).sqrt()
    return 2 * torch.special.ndtr(HALF_WIDTH * ratio) - 1


def _misspecified(truth: Information) -> Found:
    """Under a wrong model the posterior and the Wald interval can agree, and both miss θ* too often."""
    yield "truth_on_boundary", _symptom(truth.at_boundary, _MARGINAL)
    coverage = predicted_coverage(truth)
    yield "misspecified", _symptom(coverage < TRUSTWORTHY_MASS, _MARGINAL + (coverage < MARGINAL_MASS).any(1), coverage)
