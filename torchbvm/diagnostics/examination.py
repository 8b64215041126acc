"""What stands between the user and "estimate ± standard error", in plain words, each with a remedy."""

from collections.abc import Iterator

import torch
from torch import Tensor

from torchbvm.diagnostics.findings import (
    MARGINAL_MASS,
    MARGINAL_WIDTH,
    TRUSTWORTHY_MASS,
    TRUSTWORTHY_WIDTH,
    Finding,
    verdict_of,
)
from torchbvm.diagnostics.peaks import has_separate_peaks
from torchbvm.diagnostics.wald import HALF_WIDTH, Wald
from torchbvm.inference.information import Information
from torchbvm.inference.mle import MLE
from torchbvm.inference.posterior import Posterior
from torchbvm.text import listed, rounded

_USUAL_ERROR = 0.01  # in a mass, from a thousand effective draws
_UNRESOLVED_MASS = 0.03  # an error in the mass beyond which the thresholds cannot be told apart
_NOT_REJECTED = HALF_WIDTH**2 / 2  # by a likelihood-ratio test at 5%
_RIVAL = 3.0  # a likelihood ratio of 20
_EDGE_SHARE = 0.02  # of the posterior's variance
_PRIOR_SHIFT, _PRIOR_SHARE = 0.5, 0.3  # in standard deviations, and of the posterior's precision
_CLIPPED_RESPONSE = 0.79  # how strongly a normal variance responds once clipped to its 95% interval

_TRY_LOGARITHMS = 'Try Problem(model, coordinates="log").'
_GIVE_PRIOR = "give a prior that you believe, with Problem(model, prior=...)"


class Examination:
    """Each method yields the findings of one kind."""

    def __init__(
        self, estimate: MLE, information: Information, posterior: Posterior, wald: Wald, under_truth: Information | None
    ) -> None:
        self._mle, self._information, self._posterior, self._wald = estimate, information, posterior, wald
        self._under_truth = under_truth
        self._problem, self._priors, self._points = estimate.problem, estimate.problem.priors, posterior.points

    def findings(self) -> list[Finding]:
        found = [*self._computation(), *self._boundary(), *self._flat(), *self._unbounded(), *self._modes()]
        found += [*self._impossible(), *self._misspecified()]
        if self._posterior.converged:
            edge = list(self._box_edge())
            instead = f"Quote the posterior interval instead{', once that edge is settled' if edge else ''}."
            found += [*edge, *self._misses(instead), *self._too_wide(instead), *self._prior()]
            if verdict_of(found) != "unreliable":  # which no number of draws would change
                found += self._noisy_mass()
        return [*found, *self._not_fitted()]

    def _each(self, code: str, verdict: str, chosen: Tensor, message: str, remedy: str) -> Iterator[Finding]:
        """One finding for all the ``chosen`` parameters (p,), if any. Their names replace {} in the message."""
        names = tuple(name for name, flag in zip(self._problem.names, chosen.tolist(), strict=True) if flag)
        if names:
            yield Finding(code, verdict, names, message.replace("{}", listed(names)), remedy)

    def _valued(self, chosen: Tensor, values: Tensor, form: str, descending: bool = False) -> str:
        """The ``chosen`` parameters (p,) in the order of their values (p,), each formatted before its name."""
        order = [index for index in values.argsort(descending=descending).tolist() if chosen[index]]
        return listed([f"{form.format(float(values[index]))} for {self._problem.names[index]}" for index in order])

    def _computation(self) -> Iterator[Finding]:
        if not self._posterior.converged:
            remedy = (
                "Hold, or give priors to, the parameters that the data say little about; or allow more work, as with "
                "method=torchbvm.NUTS(draws=2000)."
            )
            if "singular" in self._posterior.reason:
                remedy = "Raise the noise, or its lower bound, so that the covariance stays positive definite."
            message = f"The posterior could not be computed reliably: {self._posterior.reason}."
            yield Finding("not_converged", "undetermined", (), message, remedy)
        if not self._mle.converged:
            message = "The search stopped before it reached a maximum of the likelihood."
            remedy = "Check that the kernel is smooth in its parameters, and that the noise is not vanishingly small."
            yield Finding("search_not_converged", "undetermined", (), message, remedy)

    def _boundary(self) -> Iterator[Finding]:
        yield from self._each(
            "no_finite_maximum",
            "unreliable",
            self._mle.diverging,
            "The likelihood has no finite maximum: it is highest at the far end of the range searched for {}.",
            f"Read that estimate as infinite. Drop the input or term that it switches off, or {_GIVE_PRIOR}.",
        )
        yield from self._each(
            "boundary",
            "unreliable",
            self._mle.at_boundary & ~self._mle.diverging,
            "The maximum is on the boundary for {}, where a standard error has no meaning.",
            "Quote the posterior interval. Loosen the constraint or prior if it is arbitrary; if it is meant, or the "
            "value is in effect zero, hold the parameter with Problem(model, fixed=[...]).",
        )

    def _flat(self) -> Iterator[Finding]:
        explained = self._mle.at_boundary.clone()
        for direction in self._information.flat_directions:
            names = tuple(direction)
            explained[[self._problem.names.index(name) for name in names]] = True
            how = f"{listed(names, 6)} move together" if len(names) > 1 else f"{names[0]} moves"
            message = f"A flat direction: the likelihood does not change when {how}."
            remedy = f"Hold {'one of them' if len(names) > 1 else 'it'} with Problem(model, fixed=[{names[0]!r}])."
            yield Finding("flat_direction", "unreliable", names, message, remedy)
        yield from self._each(
            "no_curvature",
            "unreliable",
            self._information.standard_error.isinf() & ~explained,
            "The likelihood is not curved downwards at its maximum, so there is no standard error for {}.",
            "Quote the posterior interval, or simplify the model.",
        )

    def _unbounded(self) -> Iterator[Finding]:
        priors = self._priors
        own_edges = priors.invented | (priors.search_box == priors.constraints)
        open_ended = (self._mle.edge_drops < _NOT_REJECTED) & own_edges & self._information.standard_error.isfinite()
        for side, chosen in zip(("below", "above"), open_ended, strict=True):
            yield from self._each(
                "unbounded",
                "marginal",
                chosen,
                f"The data do not bound {{}} from {side}: that end of the range fits nearly as well as the estimate.",
                f"Trust only the other end of the interval. Collect more data, or {_GIVE_PRIOR}."
                if priors.default[chosen].any()
                else "That end of the posterior interval comes from the prior. Collect more data to do without it.",
            )

    def _modes(self) -> Iterator[Finding]:
        mle, problem = self._mle, self._problem
        remedy = "Quote the posterior, which weighs them all, or rule one out with a prior."
        for optimum in mle.other_optima:
            behind = float(mle.log_likelihood - optimum.log_likelihood)
            apart = (optimum.theta - mle.theta).abs() > HALF_WIDTH * self._information.standard_error
            if behind >= _RIVAL or not apart.any():
                continue
            if behind + problem.log_prior(mle.theta) - problem.log_prior(optimum.theta) >= _RIVAL:
                continue  # the prior rules it out
            values = zip(problem.names, problem.to_natural(optimum.theta).tolist(), apart, strict=True)
            where = listed([f"{name} = {value:.3g}" for name, value, differs in values if differs])
            message = f"The likelihood has another maximum, only {behind:.2f} lower in its log, at {where}."
            yield from self._each("several_modes", "marginal", apart, message, remedy)
            return
        if self._posterior.converged:
            message = "The posterior of {} has separate peaks."
            yield from self._each("several_modes", "marginal", has_separate_peaks(self._points), message, remedy)

    def _impossible(self) -> Iterator[Finding]:
        if self._problem.coordinates.name != "log":
            yield from self._each(
                "impossible_values",
                "marginal",
                self._problem.live.parameters.positive & (self._wald.ends[0] < 0) & self._wald.ends[0].isfinite(),
                "The Wald interval reaches below zero for {}, which cannot be negative.",
                _TRY_LOGARITHMS,
            )

    def _misspecified(self) -> Iterator[Finding]:
        """Under a wrong model the posterior and the Wald interval can agree, and both miss θ* too often."""
        if (truth := self._under_truth) is None:
            return
        yield from self._each(
            "truth_on_boundary",
            "marginal",
            truth.at_boundary,
            "The parameters closest to the given truth lie on the boundary for {}, where the theorem does not apply.",
            "Widen that range, or hold the parameter with Problem(model, fixed=[...]).",
        )
        ratio = (truth.expected_covariance.diagonal() / truth.sandwich.diagonal()).sqrt()
        coverage = 2 * torch.special.ndtr(HALF_WIDTH * ratio) - 1
        short = coverage < TRUSTWORTHY_MASS
        yield from self._each(
            "misspecified",
            "unreliable" if (coverage < MARGINAL_MASS).any() else "marginal",
            short,
            "Under the given truth, estimates scatter more than the model expects: over repeated data sets a 95% "
            f"interval, Wald or posterior, covers about {self._valued(short, coverage, '{:.0%}')}.",
            "Take the standard errors from report.information.sandwich, or change the model.",
        )

    def _misses(self, remedy: str) -> Iterator[Finding]:
        mass, error = self._wald.mass, self._wald.mass_error
        # Much noise must not earn a better verdict. A little already counts against the least of many masses.
        low = mass - (error - _USUAL_ERROR).clamp_min(0)
        short = (low < TRUSTWORTHY_MASS) & ~self._unresolved()
        if not short.any():
            return
        unreliable = bool(low[short].min() < MARGINAL_MASS)
        if (plainly := short & (mass < TRUSTWORTHY_MASS)).any():
            short = plainly
        limit = MARGINAL_MASS if unreliable else TRUSTWORTHY_MASS
        doubt = f" The numerical error allows less than {limit:.0%}." if mass[short].min() > limit - 0.005 else ""
        advice = "" if self._problem.coordinates.name == "log" else f" {_TRY_LOGARITHMS}"
        yield from self._each(
            "wald_misses",
            "unreliable" if unreliable else "marginal",
            short,
            f"The Wald 95% interval holds too little of the posterior: {self._valued(short, mass, '{:.0%}')}.{doubt}",
            remedy + advice,
        )

    def _unresolved(self) -> Tensor:
        """(p,) booleans."""
        mass, error = self._wald.mass, self._wald.mass_error
        return (error > _UNRESOLVED_MASS) & (mass + 2 * error > MARGINAL_MASS)

    def _noisy_mass(self) -> Iterator[Finding]:
        yield from self._each(
            "mass_unresolved",
            "undetermined",
            self._unresolved(),
            "The posterior is too noisy to tell how much the Wald interval holds for {}.",
            "Ask for more draws, as with method=torchbvm.Importance(ess=4000).",
        )

    def _too_wide(self, remedy: str) -> Iterator[Finding]:
        """An enormous interval holds all of the posterior, so the mass alone would call it sound."""
        width = self._wald.relative_width
        wide = width > TRUSTWORTHY_WIDTH
        yield from self._each(
            "wald_too_wide",
            "unreliable" if (width > MARGINAL_WIDTH).any() else "marginal",
            wide,
            "The standard error overstates the uncertainty: the Wald interval is wider than the posterior's by a "
            f"factor of {self._valued(wide, width, '{:,.1f}', descending=True)}.",
            remedy,
        )

    def _box_edge(self) -> Iterator[Finding]:
        """Moving an edge matters if the strip beside it holds a share of the variance."""
        # In logarithms, whatever the coordinates: a positive parameter's zero is not an edge that could be moved.
        space, weights = self._problem.scales.search_space, self._points.weights
        points, ends = map(space.from_natural, (self._problem.to_natural(self._points.points), self._priors.support))
        spread = (weights[0] @ (points - weights[0] @ points).square()).sqrt()
        near = (points[:, None] - ends).abs() < (0.05 * (ends[1] - ends[0])).minimum(0.25 * spread)
        squares = (self._points.points - self._posterior.mean).square() / self._posterior.covariance.diagonal()
        share, error = self._points.estimate(weights @ (near.any(1) * squares.clamp_min(1)))
        yield from self._each(
            "box_edge",
            "marginal",
            share - error > _EDGE_SHARE,
            "The posterior of {} runs into an edge of its range, so that edge shapes the answer.",
            f"Check that the edge is meant. If it is not, {_GIVE_PRIOR}.",
        )

    def _prior(self) -> Iterator[Finding]:
        """How each mean and variance responds when the prior is raised to a power: by their covariance with its log."""
        if self._priors.flat.all() and self._priors.normalised:
            return
        weights, log_prior = self._points.weights, self._problem.log_prior(self._points.points).nan_to_num(0, 0, 0)
        centred = weights * (log_prior - (weights @ log_prior)[:, None])
        # Clipped to the interval that is reported. Tails beyond it would dominate the variance, and are noisy.
        clipped = self._points.points.clamp(*self._wald.posterior_ends)
        z = clipped - weights[0] @ clipped
        z = z / (weights[0] @ z.square()).sqrt()
        shift, shift_error = self._points.estimate(centred @ z)
        share, share_error = self._points.estimate(-centred @ z.square() / _CLIPPED_RESPONSE)
        yield from self._each(
            "prior_driven",
            "marginal",
            (shift.abs() - shift_error > _PRIOR_SHIFT) | (share - share_error > _PRIOR_SHARE),
            "The prior has a large part in the posterior of {}, and the standard error ignores the prior.",
            "Quote the posterior interval if you believe the prior. If not, widen it with Problem(model, prior=...).",
        )

    def _not_fitted(self) -> Iterator[Finding]:
        problem, points = self._problem, self._points
        current = problem.live.parameters.current[None]
        value = problem.natural_likelihood.value(current)[0]
        behind = float(self._mle.log_likelihood - value)
        # GPyTorch's training maximises the likelihood times the priors' density in natural units.
        log_slopes = problem.coordinates.log_slope(torch.cat([current, problem.to_natural(points.points)]))
        log_slopes = log_slopes.where(~self._priors.flat, 0.0).sum(-1)
        penalised = value + problem.log_prior(problem.theta) + log_slopes[0]
        if behind > 0.5 and not penalised > (points.log_density + log_slopes[1:]).max() - 0.5:
            reason = f"its log likelihood is {rounded(behind, 0.0, 3)} below the maximum"
            if value.isinf():
                reason = "its covariance is not positive definite"
            message = f"The model as given is not at its optimum: {reason}."
            remedy = "The report describes the maximum. report.mle.to_model() gives a copy fitted to it."
            yield Finding("not_at_optimum", "trustworthy", (), message, remedy)
