"""The maximum likelihood estimate."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchbvm.inference.memory import remembered
from torchbvm.inference.search import Search, likelihood_optima
from torchbvm.model.problem import Problem, as_problem
from torchbvm.numerics.isolation import autograd_available
from torchbvm.numerics.maximiser import Maxima, maximise

_EXACTLY = 1e-17  # in log likelihood: 5e-9 standard errors
_TIE = 1e-7


class Optimum(NamedTuple):
    theta: Tensor  # (p,)
    log_likelihood: Tensor


@dataclass(frozen=True)
class MLE:
    """The highest maximum of the likelihood over Θ. Priors play no part, beyond bounding Θ."""

    problem: Problem = field(repr=False)
    theta: Tensor  # (p,), in the problem's coordinates
    natural: Tensor  # (p,), as GPyTorch shows them
    log_likelihood: Tensor
    at_boundary: Tensor  # (p,) booleans: on an edge of Θ, or of the box that was searched
    diverging: Tensor  # (p,) booleans: on an edge with only infinity beyond it
    converged: bool
    other_optima: tuple[Optimum, ...]  # the best first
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


def finish(search: Search, optima: Maxima) -> MLE:
    """Takes the best of the rough optima to full precision, and onto any edge that it is creeping towards."""
    problem, region = search.problem, search.region
    edges = torch.stack([region.lower, region.upper])
    moved = torch.ones_like(region.lower).diag().bool()
    starts = optima.x[:1]
    for _ in range(len(problem.names) + 1):
        best = maximise(search.objective, starts, region, _EXACTLY)
        x = best.x[0]
        probes = torch.where(moved, edges[:, None], x).flatten(0, 1)
        drops = best.value - search.likelihood.value(probes).view(2, -1)
        # A parameter that is as good at both of its edges has no effect, which is not the same as a boundary maximum.
        inert = (drops.abs() < _TIE).all(0)
        better = (drops < _TIE) & ~inert & (edges != x)
        if not better.any():
            break
        starts = probes[drops.where(better, torch.inf).argmin()][None]
    on_edge, priors = edges == x, problem.priors
    natural = torch.where(on_edge[0], priors.search_box[0], search.space.to_natural(x))
    natural = torch.where(on_edge[1], priors.search_box[1], natural)
    others = optima.select(slice(1, None))
    others = others.select(others.converged)
    return MLE(
        problem=problem,
        theta=problem.from_natural(natural),
        natural=natural,
        log_likelihood=best.value[0],
        at_boundary=on_edge.any(0) & ~inert,
        diverging=(on_edge & priors.invented & priors.constraints.isinf()).any(0) & ~inert,
        converged=bool(best.converged[0]),
        other_optima=tuple(map(Optimum, problem.from_natural(search.space.to_natural(others.x)), others.value)),
        edge_drops=drops,
    )
