"""How sharply the likelihood is curved, and the standard errors that follow."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from torchbvm.errors import ArgumentError
from torchbvm.inference.determined import Determined
from torchbvm.inference.memory import remembered
from torchbvm.inference.mle import Estimates, estimates, finish
from torchbvm.inference.search import Search
from torchbvm.model.problem import Problem, as_problem
from torchbvm.numerics.isolation import autograd_available
from torchbvm.numerics.likelihood import Likelihood
from torchbvm.numerics.stacks import select

# The squared size of a large move, in standard errors, below which a parameter has no effect. The looser limit is for
# one whose edges say so too: edges alone cannot tell, since a narrow box or a symmetry makes them equally good.
INVISIBLE, _FAINT = 1e-12, 1e-4


@dataclass(frozen=True)
class Information:
    """Everything is in the problem's coordinates. The matrices are (p, p).

    The inverses are infinite for a parameter on a boundary or in a flat direction. Inside a study, every tensor has a
    first axis for the data sets.
    """

    problem: Problem = field(repr=False)
    theta: Tensor  # (p,)
    observed: Tensor  # minus the Hessian of the log likelihood
    expected: Tensor  # D0²: its expectation under the truth, which by default is the model at theta
    score_covariance: Tensor  # V0². Without a truth it equals D0² by assumption, which is no evidence of anything
    sandwich: Tensor  # D0⁻² V0² D0⁻²
    covariance: Tensor  # the inverse of `observed`
    expected_covariance: Tensor  # D0⁻²
    at_boundary: Tensor  # (p,) booleans: `theta` is a maximum that lies on an edge in these, which are then held there
    given_truth: bool
    determined: Determined = field(repr=False)

    @property
    def names(self) -> tuple[str, ...]:
        return self.problem.names

    @property
    def standard_error(self) -> Tensor:
        """(p,), from the observed information."""
        return self.covariance.diagonal(0, -2, -1).sqrt()

    @property
    def robust_standard_error(self) -> Tensor:
        """(p,), from the sandwich."""
        if not self.given_truth:
            raise ArgumentError("Give truth= a richer fitted model. Without one the sandwich is D0⁻² by assumption.")
        return self.sandwich.diagonal(0, -2, -1).sqrt()

    @property
    def flat_directions(self) -> tuple[dict[str, float], ...]:
        """Each names the parameters that can move together unnoticed."""
        rows = self.determined.flat_directions().tolist()
        return tuple({name: share for name, share in zip(self.names, row, strict=True) if share} for row in rows)


@autograd_available()
def information(problem: Any, theta: Any = None, truth: Any = None) -> Information:
    """The observed and expected information of a model or a `Problem`.

    Args:
        theta: (p,) where to evaluate it. By default the MLE or, given a truth, the point θ* closest to that.
        truth: another ExactGP, or a ``MultivariateNormal`` over the targets, from which the data are taken to come.
    """
    problem = as_problem(problem)
    averaged = None if truth is None else problem.expected_likelihood(truth)
    if theta is None:
        return select(at_estimates(problem) if averaged is None else beside_estimate(problem, averaged), 0)
    theta = problem.checked(theta).detach().clone()
    if theta.dim() != 1 or not problem.log_likelihood(theta).isfinite():
        raise ArgumentError(
            f"theta must be one point, in {problem.coordinates.name} coordinates, at which the covariance is positive "
            f"definite; {theta.tolist()} is not. problem.from_natural converts GPyTorch's values."
        )
    nothing = torch.zeros_like(theta[None], dtype=torch.bool)
    return select(_at(problem, theta[None], nothing, nothing, averaged), 0)


def at_maxima(problem: Problem, found: Estimates, averaged: Likelihood | None = None) -> Information:
    """``averaged`` is the expected likelihood under a truth, if there is one."""
    return _at(problem, found.theta, found.summits.at_boundary, found.summits.inert, averaged)


@remembered
def at_estimates(problem: Problem) -> Information:
    return at_maxima(problem, estimates(problem))


def under_truth(problem: Problem, averaged: Likelihood, near: Tensor | None = None) -> Information:
    """At θ*. ``averaged`` has a data set for each of the problem's, or one for all.

    Of equally good points, as when like terms swap roles, it takes the nearest to these natural values (p,).
    """
    search = Search(problem, averaged, near)
    found = finish(search, search.optima())
    return at_maxima(problem, select(found, averaged.data_sets.expand(problem.data_sets)), averaged)


def beside_estimate(problem: Problem, averaged: Likelihood) -> Information:
    """The same for one data set, with θ* labelled as its estimate is."""
    return under_truth(problem, averaged, estimates(problem).summits.natural[0])


def _at(problem: Problem, theta: Tensor, held: Tensor, inert: Tensor, averaged: Likelihood | None) -> Information:
    """``held`` (D, p) marks parameters on a boundary, and ``inert`` (D, p) those already known to have no effect."""

    def curvatures(likelihood: Likelihood) -> tuple[Tensor, Tensor, Tensor]:
        return likelihood.composed(problem.coordinates.to_natural).curvatures(theta)

    observed, fisher, score = curvatures(problem.natural_likelihood)
    expected, _, score = (fisher, fisher, score) if averaged is None else curvatures(averaged)

    # A parameter that a large move would not show in the likelihood has no effect, whatever its correlations.
    effect = fisher.diagonal(0, -2, -1) * problem.moves(problem.to_natural(theta)).square()
    determined = Determined.of(fisher, held, ~held & (effect < torch.where(inert, _FAINT, INVISIBLE)))
    bread = determined.inverse(expected)
    return Information(
        problem=problem,
        theta=theta,
        observed=observed,
        expected=expected,
        score_covariance=score,
        sandwich=determined.rest_infinite(bread @ score @ bread),
        covariance=determined.rest_infinite(determined.inverse(observed)),
        expected_covariance=determined.rest_infinite(bread),
        at_boundary=held,
        given_truth=averaged is not None,
        determined=determined,
    )
