"""One data set's symptoms in plain words, each with a remedy."""

from collections.abc import Iterator
from itertools import compress

import torch
from torch import Tensor

from torchbvm.diagnostics.assessment import Assessment
from torchbvm.diagnostics.findings import (
    MARGINAL_MASS,
    MARGINAL_SHIFT,
    TRUSTWORTHY_MASS,
    TRUSTWORTHY_SHIFT,
    VERDICTS,
    Finding,
)
from torchbvm.diagnostics.model_check import worst_fault
from torchbvm.diagnostics.symptoms import Symptom
from torchbvm.inference.information import Information
from torchbvm.inference.posterior import Posterior
from torchbvm.text import listed, rounded

_TRY_LOGARITHMS = 'Try Problem(model, coordinates="log").'
_GIVE_PRIOR = "give a prior that you believe, with Problem(model, prior=...)"
_WEIGHS_THEM = "Quote the posterior, which weighs them all, or rule one out with a prior."

# Symptoms that share a finding's code.
_CODES = {
    "unbounded_below": "unbounded",
    "unbounded_above": "unbounded",
    "rival_maximum": "several_modes",
    "separate_peaks": "several_modes",
}
# The parameters' names replace {}. Messages that quote figures are in `_words`.
_WORDS = {
    "search_not_converged": (
        "The search stopped before it reached a maximum of the likelihood.",
        "Check that the kernel is smooth in its parameters, and that the noise is not vanishingly small.",
    ),
    "no_finite_maximum": (
        "The likelihood has no finite maximum: it is highest at the far end of the range searched for {}.",
        f"Read that estimate as infinite. Drop the input or term that it switches off, or {_GIVE_PRIOR}.",
    ),
    "boundary": (
        "The maximum is on the boundary for {}, where a standard error has no meaning.",
        "Quote the posterior interval. Loosen the constraint or prior if it is arbitrary; if it is meant, or the "
        "value is in effect zero, hold the parameter with Problem(model, fixed=[...]).",
    ),
    "no_curvature": (
        "The likelihood is not curved downwards at its maximum, so there is no standard error for {}.",
        "Quote the posterior interval, or simplify the model.",
    ),
    "separate_peaks": ("The posterior of {} has separate peaks.", _WEIGHS_THEM),
    "impossible_values": ("The Wald interval reaches below zero for {}, which cannot be negative.", _TRY_LOGARITHMS),
    "truth_on_boundary": (
        "The parameters closest to the given truth lie on the boundary for {}, where the theorem does not apply.",
        "Widen that range, or hold the parameter with Problem(model, fixed=[...]).",
    ),
    "box_edge": (
        "The posterior of {} runs into an edge of its range, so that edge shapes the answer.",
        f"Check that the edge is meant. If it is not, {_GIVE_PRIOR}.",
    ),
    "prior_driven": (
        "The prior has a large part in the posterior of {}, and the standard error ignores the prior.",
        "Quote the posterior interval if you believe the prior. If not, widen it with Problem(model, prior=...).",
    ),
    "mass_unresolved": (
        "The posterior is too noisy to tell how much the Wald interval holds for {}.",
        "Ask for more draws, as with method=torchbvm.Importance(ess=4000).",
    ),
}


def findings(seen: Assessment, result: Posterior) -> Iterator[Finding]:
    """``seen`` is of one data set, without their axis."""
    for name, symptom in seen.symptoms.items():
        if not symptom.severity:
            continue
        verdict, names = VERDICTS[int(symptom.severity)], tuple(compress(result.names, symptom.parameters.tolist()))
        if name == "flat_direction":
            yield from (_flat(tuple(direction), verdict) for direction in seen.information.flat_directions)
            continue
        message, remedy = _WORDS.get(name) or _words(name, symptom, seen, result)
        concerned = () if name in ("not_converged", "search_not_converged", "model_check") else names
        yield Finding(_CODES.get(name, name), verdict, concerned, message.replace("{}", listed(names)), remedy)
    yield from _not_fitted(seen, result)


def _words(name: str, symptom: Symptom, seen: Assessment, result: Posterior) -> tuple[str, str]:
    problem, chosen = result.problem, symptom.parameters

    def valued(form: str, descending: bool = False) -> str:
        """The parameters in the order of their figures, each formatted before its name."""
        (values,) = symptom.figures
        order = [index for index in values.argsort(descending=descending).tolist() if chosen[index]]
        return listed([f"{form.format(float(values[index]))} for {problem.names[index]}" for index in order])

    edge = "box_edge" in seen.symptoms and seen.symptoms["box_edge"].severity
    instead = f"Quote the posterior interval instead{', once that edge is settled' if edge else ''}."
    match name:
        case "not_converged":
            return f"The posterior could not be computed reliably: {result.reason}.", (
                "Raise the noise, or its lower bound, so that the covariance stays positive definite."
                if "singular" in result.reason
                else "Hold, or give priors to, the parameters that the data say little about; or allow more work, as "
                "with method=torchbvm.NUTS(draws=2000)."
            )
        case "unbounded_below" | "unbounded_above":
            side = name.removeprefix("unbounded_")
            return (
                f"The data do not bound {{}} from {side}: that end of the range fits nearly as well as the estimate.",
                f"torchbvm.profile gives the other end without any prior. Collect more data, or {_GIVE_PRIOR}."
                if problem.priors.default[chosen].any()
                else "That end of the posterior interval comes from the prior. Collect more data to do without it.",
            )
        case "rival_maximum":
            behind, theta = symptom.figures
            values = compress(zip(problem.names, problem.to_natural(theta).tolist(), strict=True), chosen.tolist())
            where = listed([f"{parameter} = {value:.3g}" for parameter, value in values])
            return f"The likelihood has another maximum, only {behind:.2f} lower in its log, at {where}.", _WEIGHS_THEM
        case "model_check":
            p_value, p_values = symptom.figures
            return (
                f"The data do not look like draws from the fitted model (p = {p_value:.3f}): {worst_fault(p_values)}. "
                "Every interval here assumes the model.",
                "A limit that holds the estimate on a boundary, such as the least noise, can cause that. Loosen it, "
                "or look at report.check.residuals and change the model."
                if seen.symptoms["boundary"].severity
                else "Look at report.check.residuals, and change the model. Or fit a richer one and pass it as truth=, "
                "which shows what a wrong kernel does to the intervals.",
            )
        case "misspecified":
            return (
                "Under the given truth, estimates scatter more than the model expects: over repeated data sets a 95% "
                f"interval, Wald or posterior, covers about {valued('{:.0%}')}.",
                "Quote report.information.robust_standard_error, or the intervals of torchbvm.sandwich_posterior.",
            )
        case "wald_misses":
            limit = MARGINAL_MASS if VERDICTS[int(symptom.severity)] == "unreliable" else TRUSTWORTHY_MASS
            in_doubt = seen.wald.mass[chosen].min() > limit - 0.005
            doubt = f" The numerical error allows less than {limit:.0%}." if in_doubt else ""
            advice = "" if problem.coordinates.name == "log" else f" {_TRY_LOGARITHMS}"
            message = f"The Wald 95% interval holds too little of the posterior: {valued('{:.0%}')}.{doubt}"
            return message, instead + advice
        case "wald_too_wide":
            return (
                "The standard error overstates the uncertainty: the Wald interval is wider than the posterior's by a "
                f"factor of {valued('{:,.1f}', descending=True)}.",
                instead,
            )
    raise KeyError(name)


def _flat(names: tuple[str, ...], verdict: str) -> Finding:
    how = f"{listed(names, 6)} move together" if len(names) > 1 else f"{names[0]} moves"
    remedy = f"Hold {'one of them' if len(names) > 1 else 'it'} with Problem(model, fixed=[{names[0]!r}])."
    return Finding(
        "flat_direction", verdict, names, f"A flat direction: the likelihood does not change when {how}.", remedy
    )


def _not_fitted(seen: Assessment, result: Posterior) -> Iterator[Finding]:
    problem, points = result.problem, result.points
    current = problem.live.parameters.current[None]
    value = problem.natural_likelihood.value(current)[0]
    behind = float(seen.estimates.summits.log_likelihood - value)
    # GPyTorch's training maximises the likelihood times the priors' density in natural units.
    log_slopes = problem.coordinates.log_slope(torch.cat([current, problem.to_natural(points.points)]))
    log_slopes = log_slopes.where(~problem.priors.flat, 0.0).sum(-1)
    penalised = value + problem.log_prior(problem.theta) + log_slopes[0]
    if behind > 0.5 and not penalised > (points.log_density + log_slopes[1:]).max() - 0.5:
        reason = f"its log likelihood is {rounded(behind, 0.0, 3)} below the maximum"
        if value.isinf():
            reason = "its covariance is not positive definite"
        message = f"The model as given is not at its optimum: {reason}."
        remedy = "The report describes the maximum. report.mle.to_model() gives a copy fitted to it."
        yield Finding("not_at_optimum", "trustworthy", (), message, remedy)


def too_few_neighbors(shift: Tensor, information: Information) -> Iterator[Finding]:
    """From how far doubling them moves each estimate (p,), in standard errors."""
    moves = shift.abs().nan_to_num(torch.inf).where(information.standard_error.isfinite(), 0.0)
    if names := tuple(compress(information.names, (moves > TRUSTWORTHY_SHIFT).tolist())):
        message = (
            f"The approximation matters: twice the neighbours move {listed(names)} by up to "
            f"{float(moves.max()):.2g} standard errors. A model that does not suit the data can cause this too."
        )
        verdict = "unreliable" if moves.max() > MARGINAL_SHIFT else "marginal"
        yield Finding("too_few_neighbors", verdict, names, message, "Raise neighbors= until the estimates settle.")
