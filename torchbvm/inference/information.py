"""How sharply the likelihood is curved, and the standard errors that follow."""

import math
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from torchbvm.errors import ArgumentError
from torchbvm.inference.memory import remembered
from torchbvm.inference.mle import MLE, finish, mle
from torchbvm.inference.search import Search
from torchbvm.model.problem import Problem, as_problem
from torchbvm.numerics.isolation import autograd_available
from torchbvm.numerics.likelihood import Likelihood

_FLAT = 1e-8  # an eigenvalue of the information, scaled to a unit diagonal
# The squared size of a large move, in standard errors, below which a parameter has no effect. The looser limit is for
# one whose edges say so too: edges alone cannot tell, since a narrow box or a symmetry makes them equally good.
_INVISIBLE, _FAINT = 1e-12, 1e-4
_INVOLVED = 1e-4  # a parameter's squared share of the flat directions


@dataclass(frozen=True)
class Information:
    """Everything is in the problem's coordinates. The matrices are (p, p).

    The inverses are infinite for a parameter on a boundary or in a flat direction.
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
    flat_directions: tuple[dict[str, float], ...]  # each names the parameters that can move together unnoticed

    @property
    def names(self) -> tuple[str, ...]:
        return self.problem.names

    @property
    def standard_error(self) -> Tensor:
        """(p,), from the observed information."""
        return self.covariance.diagonal().sqrt()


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
        if averaged is None:
            return _at_estimate(problem)
        search = Search(problem, averaged)
        return at_maximum(finish(search, search.optima()), averaged)
    theta = problem.checked(theta).detach().clone()
    if theta.dim() != 1 or not problem.log_likelihood(theta).isfinite():
        raise ArgumentError(
            f"theta must be one point, in {problem.coordinates.name} coordinates, at which the covariance is positive "
            f"definite; {theta.tolist()} is not. problem.from_natural converts GPyTorch's values."
        )
    nothing = torch.zeros_like(theta, dtype=torch.bool)
    return _at(problem, theta, nothing, nothing, averaged)


def at_maximum(maximum: MLE, averaged: Likelihood | None = None) -> Information:
    """``averaged`` is the expected likelihood under a truth, if there is one."""
    return _at(maximum.problem, maximum.theta, maximum.at_boundary, maximum.inert, averaged)


@remembered
def _at_estimate(problem: Problem) -> Information:
    return at_maximum(mle(problem))


def _at(problem: Problem, theta: Tensor, held: Tensor, inert: Tensor, averaged: Likelihood | None) -> Information:
    """``held`` (p,) marks parameters on a boundary, and ``inert`` (p,) those already known to have no effect."""

    def curvatures(likelihood: Likelihood) -> list[Tensor]:
        return [matrix[0] for matrix in likelihood.composed(problem.coordinates.to_natural).curvatures(theta[None])]

    observed, fisher, score = curvatures(problem.natural_likelihood)
    expected, _, score = (fisher, fisher, score) if averaged is None else curvatures(averaged)

    # A parameter that a large move would not show in the likelihood has no effect, whatever its correlations.
    natural = problem.to_natural(theta)
    move = problem.scales.step * natural.where(problem.live.parameters.positive & (natural > 0), 1.0)
    effect = fisher.diagonal() * (move * problem.coordinates.log_slope(natural).exp()).square()
    inert = ~held & (effect < torch.where(inert, _FAINT, _INVISIBLE))
    determined = _Determined(fisher, ~held & ~inert)
    directions = torch.cat([inert.double().diag()[inert], determined.flat_directions()])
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
        flat_directions=tuple(
            {name: share for name, share in zip(problem.names, row, strict=True) if share}
            for row in directions.tolist()
        ),
    )


class _Determined:
    """The directions that the data determine: among the ``free`` parameters (p,), those across the flat ones."""

    def __init__(self, fisher: Tensor, free: Tensor) -> None:
        self._free, self._units = free, fisher.diagonal().rsqrt().where(free, 0.0)
        values, vectors = torch.linalg.eigh(self._scaled(fisher))
        self._flat = vectors[:, values < _FLAT]

    def inverse(self, matrix: Tensor) -> Tensor:
        """NaN on the diagonal for the parameters in a direction along which the matrix describes no maximum."""
        along = self._flat @ self._flat.T
        across = torch.ones_like(self._units).diag() - along
        values, vectors = torch.linalg.eigh((across @ self._scaled(matrix) @ across + along).nan_to_num(0.0, 0.0, 0.0))
        curved = values > 0
        inverse = across @ (vectors[:, curved] / values[curved]) @ vectors[:, curved].T @ across
        inverse.diagonal().masked_fill_(vectors[:, ~curved].square().sum(-1) > _INVOLVED, math.nan)
        return inverse * self._units.outer(self._units)

    def rest_infinite(self, covariance: Tensor) -> Tensor:
        unknown = ~self._free | (self._flat.square().sum(-1) > _INVOLVED) | covariance.diagonal().isnan()
        return torch.where(unknown | unknown[:, None], torch.where(unknown, math.inf, 0.0).double().diag(), covariance)

    def flat_directions(self) -> Tensor:
        """(k, p), recombined to involve few parameters each, and scaled so that the largest move is 1."""
        rows = self._flat.T.clone()
        for index in range(len(rows)):
            pivot = rows[index].abs().argmax()
            row = rows[index] / rows[index, pivot]
            rows = rows - rows[:, pivot, None] * row
            rows[index] = row
        rows = (rows * self._units).where(rows.square() > _INVOLVED, 0.0)
        return rows / rows.gather(1, rows.abs().argmax(1, keepdim=True))

    def _scaled(self, matrix: Tensor) -> Tensor:
        """In units that give the Fisher information a unit diagonal, with an identity for what is not free."""
        return matrix * self._units.outer(self._units) + (~self._free).double().diag()
