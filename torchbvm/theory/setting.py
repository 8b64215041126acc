"""A model and a truth on one design, and the part of the parameter space that is examined."""

from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from torchbvm.inference.information import Information, at_maxima
from torchbvm.inference.mle import Estimates, finish
from torchbvm.inference.search import Search, climb
from torchbvm.model.problem import Problem
from torchbvm.model.truth import Law
from torchbvm.model.variants import with_likelihood
from torchbvm.numerics.gaussian import Moments
from torchbvm.numerics.isolation import new_generator
from torchbvm.numerics.likelihood import Likelihood
from torchbvm.numerics.sobol import fixed_points
from torchbvm.numerics.stacks import select


class Observed(NamedTuple):
    """Some observations, as the model and the truth describe them."""

    likelihood: Likelihood  # of natural values; only its moments matter
    truth: Law
    present: Tensor  # (b, n): 1 for an observation, and 0 for a gap

    def thinned(self, share: float, seed: int) -> "Observed":
        """A smaller share gives a subset of a larger one's."""
        like, count = self.likelihood, self.present.shape[1]
        if share == 1:
            return self
        order = torch.randperm(count, generator=new_generator(seed), device="cpu")
        rows = order[: round(share * count)].sort().values.to(self.present.device)

        def cut[Pair: (Moments, Law)](pair: Pair) -> Pair:
            return type(pair)(pair.mean[:, :, rows], pair.covariance.index_select(2, rows).index_select(3, rows))

        fewer = replace(like, moments=lambda x, data=None: cut(like.moments(x, data)), columns=like.columns[:, :, rows])
        return Observed(fewer, cut(self.truth), self.present[:, rows])


class Setting(NamedTuple):
    problem: Problem  # for its parameters and coordinates
    averaged: Likelihood  # the expected log likelihood, of theta
    observations: Tensor
    whole: Observed  # under REML, before the contrasts, whose own eigenvalues are arbitrary
    maxima: Tensor  # (K, p), roughly: all that were found, θ* and any twins of it included
    found: Estimates  # θ*, without the axis of data sets
    information: Information

    @staticmethod
    def of(problem: Problem, seen: Observed, whole: Observed, starts: Tensor, search_widely: bool) -> "Setting":
        """``starts`` (K, p) are maxima for the real data in natural units, the estimate first."""
        like = seen.likelihood
        averaged = replace(like, columns=seen.truth.columns())
        problem = with_likelihood(problem, replace(like, columns=seen.truth.mean.expand_as(like.columns)))
        search = Search(problem, averaged, starts[0])
        known = search.optima() if search_widely else None
        optima = climb(search.objective, search.space.from_natural(starts)[None], search.region, known)
        maxima, found = problem.from_natural(search.space.to_natural(optima.x[0])), finish(search, optima)
        central = select((found, at_maxima(problem, found, averaged)), 0)
        observations = seen.present.sum() * like.replicates
        return Setting(
            problem, averaged.composed(problem.coordinates.to_natural), observations, whole, maxima, *central
        )

    @property
    def regular(self) -> bool:
        """Whether θ* is a proper maximum inside Θ."""
        return bool(self.found.summits.converged and self.information.sandwich.isfinite().all())

    def moves(self, theta: Tensor) -> Tensor:
        return self.problem.moves(self.problem.to_natural(theta))


def examined_box(setting: Setting, radius: float) -> Tensor:
    """(2, p) natural values: Θ where the user bounded it. A default box is so wide that no assumption could hold on it.

    In its place stands θ* ± 2 ``radius`` standard errors, though no more than three large moves.
    """
    problem, centre = setting.problem, setting.found.summits.natural
    space, priors, step = problem.scales.search_space, problem.priors, problem.scales.step
    errors = setting.information.expected_covariance.diagonal().sqrt() / problem.moves(centre)  # in large moves
    reach = step * (2 * radius * errors).nan_to_num(3.0).clamp_max(3.0)
    near = space.to_natural(space.from_natural(centre) + torch.stack([-reach, reach])).clamp(*priors.search_box)
    return near.where(priors.invented.any(0), priors.search_box)


def spread_over(problem: Problem, box: Tensor, count: int) -> Tensor:
    """Up to ``count`` values of theta in a box (2, p) of natural values: first corners, where most extremes lie."""
    space, unit = problem.scales.search_space, fixed_points(count // 2, box.shape[1], box.device)
    lower, upper = space.from_natural(box)
    corners = torch.cat([box, torch.where(unit[2:] > 0.5, box[1], box[0])]).unique(dim=0)
    return problem.from_natural(torch.cat([corners, space.to_natural(lower.lerp(upper, unit))]))
