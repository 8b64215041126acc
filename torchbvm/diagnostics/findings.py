"""What stands between the user and "estimate ± standard error", in plain words, each with a remedy."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from torchbvm.inference.information import Information
from torchbvm.inference.mle import MLE
from torchbvm.inference.modes import landmarks
from torchbvm.inference.posterior import Posterior
from torchbvm.numerics.weighted import Estimate
from torchbvm.text import listed

VERDICTS = ("trustworthy", "marginal", "unreliable", "undetermined")  # each overrides those before it
TRUSTWORTHY_MASS, MARGINAL_MASS = 0.90, 0.80
_UNRESOLVED_MASS = 0.03  # an error in the mass beyond which the thresholds cannot be told apart
_NOT_REJECTED = 1.92  # half the 95% point of chi-square with one degree of freedom
_RIVAL = 3.0  # a likelihood ratio of 20

_GIVE_PRIOR = "Give it a prior that you believe, with Problem(model, prior=...)"


@dataclass(frozen=True)
class Finding:
    code: str
    verdict: str  # the best verdict that it leaves possible
    parameters: tuple[str, ...]
    message: str
    remedy: str


class Examination:
    """Each method yields the findings of one kind."""

    def __init__(self, estimate: MLE, information: Information, posterior: Posterior, wald_mass: Estimate) -> None:
        self._mle, self._information, self._posterior, self._wald_mass = estimate, information, posterior, wald_mass
        self._problem, self._priors, self._points = estimate.problem, estimate.problem.priors, posterior.points
        self._z = (posterior.points.points - posterior.mean) / posterior.covariance.diagonal().sqrt()

    def findings(self) -> list[Finding]:
        found = [*self._computation(), *self._boundary(), *self._flat(), *self._unbounded(), *self._modes()]
        if self._posterior.converged:
            found += [*self._wald(), *self._box_edge(), *self._prior()]
        return [*found, *self._not_fitted()]

    def _each(self, code: str, verdict: str, chosen: Tensor, message: str, remedy: str) -> Iterator[Finding]:
        """One finding for all the ``chosen`` parameters (p,), if there are any. Their names replace {} in the message."""
        names = tuple(name for name, flag in zip(self._problem.names, chosen.tolist(), strict=True) if flag)
        if names:
            yield Finding(code, verdict, names, message.replace("{}", listed(names)), remedy)

    def _computation(self) -> Iterator[Finding]:
        if not self._posterior.converged:
            remedy = "Fix or give priors to the parameters that the data say little about, or run NUTS(draws=2000)."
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
            "Read the estimate as infinite. For a lengthscale, drop that input or term; otherwise give it a prior.",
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
        open_ended = ((self._mle.edge_drops < _NOT_REJECTED) & own_edges).any(0)
        yield from self._each(
            "unbounded",
            "marginal",
            open_ended & self._information.standard_error.isfinite(),
            "The data do not bound {}: the end of the range fits nearly as well as the estimate.",
            f"Treat the estimate as a one-sided limit. {_GIVE_PRIOR}, or collect more data.",
        )

    def _modes(self) -> Iterator[Finding]:
        mle, remedy = self._mle, "Quote the posterior, which weighs them all, or rule one out with a prior."
        for optimum in mle.other_optima:
            behind = float(mle.log_likelihood - optimum.log_likelihood)
            apart = (optimum.theta - mle.theta).abs() > 2 * self._information.standard_error
            if behind < _RIVAL and apart.any():
                values = zip(self._problem.names, self._problem.to_natural(optimum.theta).tolist(), apart, strict=True)
                where = listed([f"{name} = {value:.3g}" for name, value, differs in values if differs])
                message = f"The likelihood has another maximum, only {max(behind, 0):.2f} lower in its log, at {where}."
                yield from self._each("several_modes", "marginal", apart, message, remedy)
                return
        known = landmarks(self._problem)
        offsets = torch.linalg.solve_triangular(known.factors[0], (known.modes - known.modes[0]).T, upper=False)
        if (known.log_masses.softmax(0) * (offsets.norm(dim=0) > 4)).sum() > 0.05:
            yield Finding("several_modes", "marginal", (), "The posterior has several separate peaks.", remedy)

    def _wald(self) -> Iterator[Finding]:
        mass, error = self._wald_mass
        low = mass - error  # so that noise does not earn a better verdict
        unresolved = (error > _UNRESOLVED_MASS) & (mass + 2 * error > MARGINAL_MASS)
        yield from self._each(
            "mass_unresolved",
            "undetermined",
            unresolved,
            "The posterior is too noisy to tell how much the Wald interval holds for {}.",
            "Ask the method for more draws.",
        )
        short = (low < TRUSTWORTHY_MASS) & ~unresolved
        if short.any():
            advice = "" if self._problem.coordinates.name == "log" else ' Try Problem(model, coordinates="log").'
            yield from self._each(
                "wald_misses",
                "unreliable" if low[short].min() < MARGINAL_MASS else "marginal",
                short,
                f"The Wald 95% interval holds {'as little as' if short.sum() > 1 else 'only'} "
                f"{mass[short].min():.0%} of the posterior for {{}}.",
                f"Quote the posterior interval instead.{advice}",
            )

    def _box_edge(self) -> Iterator[Finding]:
        """Moving an edge matters if the strip beside it holds a share of the variance."""
        ends = self._problem.from_natural(self._priors.support)
        spread = self._posterior.covariance.diagonal().sqrt()
        strip = (0.05 * (ends[1] - ends[0]).abs()).minimum(0.25 * spread)
        near = (self._points.points[:, None] - ends).abs() < strip
        share, error = self._points.estimate(self._points.weights @ (near.any(1) * self._z.square().clamp_min(1)))
        yield from self._each(
            "box_edge",
            "marginal",
            share - error > 0.02,
            "The posterior of {} runs into an edge of its range, so that edge shapes the answer.",
            f"{_GIVE_PRIOR}, or check that the constraint is meant.",
        )

    def _prior(self) -> Iterator[Finding]:
        """How each mean and variance responds when the prior is raised to a power: by their covariance with its log."""
        if self._priors.flat.all() and self._priors.normalised:
            return
        weights, log_prior = self._points.weights, self._problem.log_prior(self._points.points).nan_to_num(0, 0, 0)
        centred = weights * (log_prior - (weights @ log_prior)[:, None])
        shift, shift_error = self._points.estimate(centred @ self._z)
        share, share_error = self._points.estimate(-centred @ self._z.square())
        yield from self._each(
            "prior_driven",
            "marginal",
            (shift.abs() - 2 * shift_error > 0.5) | (share - 2 * share_error > 0.3),
            "The prior, as much as the data, decides the posterior of {}. The standard error ignores the prior.",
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
            message = f"The model is not at its optimum: its log likelihood is {behind:.3g} below the maximum."
            remedy = "The report describes the maximum. report.mle.to_model() gives a copy fitted to it."
            yield Finding("not_at_optimum", "trustworthy", (), message, remedy)
