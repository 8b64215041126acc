"""The maximum likelihood estimate."""

import math
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import Tensor

from torchbvm.inference.memory import remembered
from torchbvm.inference.search import Search, climb, likelihood_optima
from torchbvm.inference.summits import Summits, summits
from torchbvm.model.problem import Problem, as_problem
from torchbvm.numerics.isolation import autograd_available
from torchbvm.numerics.maximiser import Maxima, maximise

# All in log likelihood.
_EXACTLY, _PRECISELY = 1e-17, 1e-9  # 5e-9 and 5e-5 standard errors
_SAME_HEIGHT = 2e-3  # as closely as the search finds a height
_WITHIN_REACH = 4.0  # of the best, for an optimum to affect a verdict

_RIVALS = 4
_CHEAP_ENTRIES = 100**2  # of the covariance; above this, the steps from precise to exact are not worth their time


class Optimum(NamedTuple):
    theta: Tensor  # (p,)
    log_likelihood: Tensor


@dataclass(frozen=True)
class MLE:
    """The highest maximum of the likelihood over Θ. Priors only bound Θ, and choose between equal maxima."""

    problem: Problem = field(repr=False)
    theta: Tensor  # (p,), in the problem's coordinates
    natural: Tensor  # (p,), as GPyTorch shows them
    log_likelihood: Tensor
    at_boundary: Tensor  # (p,) booleans: on an edge of Θ, or of the box that was searched
    diverging: Tensor  # (p,) booleans: on an edge with only infinity beyond it
    converged: bool
    error: float  # how far `theta` may be from the exact maximum, in standard errors, if it converged
    other_optima: tuple[Optimum, ...]  # the best first, and one for each height
    inert: Tensor = field(repr=False)  # (p,) booleans: as good at both of its edges as at the estimate
    edge_drops: Tensor = field(repr=False)  # (2, p): the fall in log likelihood if one parameter goes to an edge

    @property
    def names(self) -> tuple[str, ...]:
        return self.problem.names

    @property
    def has_finite_maximum(self) -> bool:
        return not self.diverging.any()

    @autograd_available()
    def to_model(self) -> Any:
        """A copy of the user's model, holding the estimate."""
        return self.problem.model_at(self.natural)


@autograd_available()
def mle(problem: Any) -> MLE:
    """Maximises the exact likelihood of a model or a `Problem`, from several starts."""
    return _estimate(as_problem(problem))


@remembered
def _estimate(problem: Problem) -> MLE:
    return finish(Search(problem, problem.natural_likelihood), likelihood_optima(problem))


def at_least_as_good(estimate: MLE, theta: Tensor, log_likelihood: Tensor) -> MLE:
    """The estimate, or a higher maximum if these points (N, p) and their values (N,) show that there is one."""
    if not log_likelihood.max() > estimate.log_likelihood + _SAME_HEIGHT:
        return estimate
    problem = estimate.problem
    search = Search(problem, problem.natural_likelihood)
    start = search.space.from_natural(problem.to_natural(theta[log_likelihood.argmax()]))
    return finish(search, climb(search.objective, start[None], search.region, likelihood_optima(problem)))


def finish(search: Search, optima: Maxima) -> MLE:
    """The best of the rough optima, at full precision."""
    problem = search.problem
    tolerance = _EXACTLY if search.likelihood.entries <= _CHEAP_ENTRIES else _PRECISELY
    optima = _with_rivals_settled(search, optima)
    best = Summits(*(field[0] for field in summits(search, optima.x[:1], tolerance)))
    others = optima.select(slice(1, None))
    others = others.select(others.converged & (others.value < best.log_likelihood - _SAME_HEIGHT))
    return MLE(
        problem=problem,
        theta=problem.from_natural(best.natural),
        natural=best.natural,
        log_likelihood=best.log_likelihood,
        at_boundary=best.at_boundary,
        diverging=best.diverging,
        converged=bool(best.converged),
        error=math.sqrt(2 * tolerance),
        other_optima=tuple(map(Optimum, problem.from_natural(search.space.to_natural(others.x)), others.value)),
        inert=best.inert,
        edge_drops=best.edge_drops,
    )


def _with_rivals_settled(search: Search, optima: Maxima) -> Maxima:
    """A rough optimum may be a pause on a plateau, from which the climb goes on to another peak or a higher one."""
    optima = _one_for_each_height(search, optima)
    count = min(_RIVALS, int((optima.value > optima.value[0] - _WITHIN_REACH).sum()))
    if count == 1:
        return optima
    settled = maximise(search.objective, optima.x[:count], search.region, 1e-6, max_steps=30)
    optima = climb(search.objective, settled.x, search.region, optima.select(slice(count, None)))
    return _one_for_each_height(search, optima)


def _one_for_each_height(search: Search, optima: Maxima) -> Maxima:
    """The points of a flat ridge, and relabellings of one solution, all describe the same distribution of the data.

    The user means the one that the prior favours or, failing that, the nearest to the model's own values.
    """
    problem = search.problem
    log_prior = problem.log_prior(problem.from_natural(search.space.to_natural(optima.x)))
    distance = ((optima.x - search.current) / search.region.scale).norm(dim=-1)
    preference = (log_prior - 1e-6 * distance).where(optima.converged, -math.inf).nan_to_num()
    level = (-optima.value.diff(prepend=optima.value[:1]) > _SAME_HEIGHT).cumsum(0)
    return optima.select(preference.where(level == level.unique()[:, None], -math.inf).argmax(1))
