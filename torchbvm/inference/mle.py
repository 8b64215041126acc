"""The maximum likelihood estimate."""

import math
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchbvm.inference.memory import remembered
from torchbvm.inference.search import Search, climb, likelihood_optima
from torchbvm.inference.summits import Summits, summits
from torchbvm.model.problem import Problem, as_problem
from torchbvm.numerics.isolation import autograd_available
from torchbvm.numerics.maximiser import Maxima, maximise
from torchbvm.numerics.stacks import pick, select, to_front

# All in log likelihood.
_EXACTLY, _PRECISELY = 1e-17, 1e-9  # 5e-9 and 5e-5 standard errors
_SAME_HEIGHT = 2e-3  # as closely as the search finds a height
_WITHIN_REACH = 4.0  # of the best, for an optimum to affect a verdict

_RIVALS = 4
_CHEAP_ENTRIES = 100**2  # of the covariance; above this, the steps from precise to exact are not worth their time


class Optimum(NamedTuple):
    theta: Tensor  # (p,)
    log_likelihood: Tensor


class Estimates(NamedTuple):
    """What `MLE` holds, for D data sets."""

    summits: Summits
    theta: Tensor  # (D, p)
    other_thetas: Tensor  # (D, K, p)
    other_heights: Tensor  # (D, K), -inf for padding
    error: float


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

    @staticmethod
    def of(problem: Problem, found: Estimates) -> "MLE":
        """From one data set's, without their axis."""
        best, theta, others, heights, error = found
        optima = tuple(Optimum(*pair) for pair in zip(others, heights, strict=True) if pair[1].isfinite())
        flags = best.at_boundary, best.diverging, bool(best.converged)
        return MLE(problem, theta, best.natural, best.log_likelihood, *flags, error, optima)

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
    problem = as_problem(problem)
    return MLE.of(problem, select(estimates(problem), 0))


@remembered
def estimates(problem: Problem) -> Estimates:
    return finish(Search(problem, problem.natural_likelihood), likelihood_optima(problem))


def at_least_as_good(problem: Problem, theta: Tensor, log_likelihood: Tensor) -> Estimates:
    """The estimates, or higher maxima where these points (D, N, p) and their values (D, N) show that there are any."""
    highest, columns = log_likelihood.max(1, keepdim=True)
    higher = highest > estimates(problem).summits.log_likelihood[:, None] + _SAME_HEIGHT
    if not higher.any():
        return estimates(problem)
    search = Search(problem, problem.natural_likelihood)
    starts = search.space.from_natural(problem.to_natural(pick(theta, columns)))
    return finish(search, climb(search.objective, starts, search.region, likelihood_optima(problem), higher))


def finish(search: Search, optima: Maxima) -> Estimates:
    """The best of each data set's rough optima, at full precision."""
    problem = search.problem
    tolerance = _EXACTLY if search.likelihood.entries <= _CHEAP_ENTRIES else _PRECISELY
    optima = _with_rivals_settled(search, optima)
    best = summits(search, search.maximise(optima.x[:, :1], tolerance), tolerance)
    lower = optima.converged & (optima.value < best.log_likelihood[:, None] - _SAME_HEIGHT)
    lower[:, 0] = False
    others = pick(optima.only(lower), to_front(lower))
    theta, other_thetas = map(problem.from_natural, (best.natural, search.space.to_natural(others.x)))
    return Estimates(best, theta, other_thetas, others.value, math.sqrt(2 * tolerance))


def _with_rivals_settled(search: Search, optima: Maxima) -> Maxima:
    """A rough optimum may be a pause on a plateau, from which the climb goes on to another peak or a higher one."""
    optima = _one_for_each_height(search, optima)
    rivals = optima.value > optima.value[:, :1] - _WITHIN_REACH
    rivals[:, _RIVALS:] = False
    rivals = rivals & (rivals.sum(1, keepdim=True) > 1)
    if not rivals.any():
        return optima
    settled = maximise(search.objective, optima.x, search.region, 1e-6, max_steps=30, wanted=rivals)
    return _one_for_each_height(search, climb(search.objective, settled.x, search.region, optima.only(~rivals), rivals))


def _one_for_each_height(search: Search, optima: Maxima) -> Maxima:
    """The points of a flat ridge, and relabellings of one solution, all describe the same distribution of the data.

    The user means the one that the prior favours or, failing that, the nearest to the model's own values.
    """
    problem = search.problem
    log_prior = problem.log_prior(problem.from_natural(search.space.to_natural(optima.x)))
    distance = ((optima.x - search.current) / search.region.scale).norm(dim=-1)
    level = (-optima.value.diff(prepend=optima.value[:, :1]) > _SAME_HEIGHT).cumsum(1)
    # The highest is climbed further, so it need not have converged.
    preference = (log_prior - 1e-6 * distance).where(optima.converged | (level == 0), -math.inf).nan_to_num()
    favourite = preference[:, None].where(level[:, None] == level[..., None], -math.inf).argmax(2)
    kept = optima.value.isfinite() & (favourite == torch.arange(level.shape[1], device=level.device))
    return pick(optima.only(kept), to_front(kept))
