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
from torchbvm.numerics.gaussian import Moments
from torchbvm.numerics.likelihood import Likelihood
from torchbvm.numerics.sobol import fixed_points
from torchbvm.numerics.stacks import select


class Setting(NamedTuple):
    problem: Problem  # for its parameters and coordinates
    averaged: Likelihood  # the expected log likelihood, of theta
    truth: Law  # without the axis of designs, as is the rest
    present: Tensor  # (b, n): 1 for an observation, and 0 for a gap
    found: Estimates  # θ*, and any lower maxima
    information: Information

    @staticmethod
    def of(problem: Problem, like: Likelihood, truth: Law, present: Tensor, start: Tensor | None) -> "Setting":
        """``like`` gives the model's moments. ``start`` is θ* in natural units, where that is known."""
        averaged = replace(like, columns=truth.columns())
        problem = problem.with_likelihood(replace(like, columns=truth.mean.expand_as(like.columns)))
        search = Search(problem, averaged)
        if start is None:
            optima = search.optima()
        else:
            optima = climb(search.objective, search.space.from_natural(start)[None, None], search.region)
        found = finish(search, optima)
        central = select((found, at_maxima(problem, found, averaged)), 0)
        return Setting(problem, averaged.composed(problem.coordinates.to_natural), select(truth, 0), present, *central)

    @property
    def regular(self) -> bool:
        """Whether θ* is a proper maximum inside Θ."""
        return bool(self.found.summits.converged and self.information.sandwich.isfinite().all())

    def moves(self, theta: Tensor) -> Tensor:
        return self.problem.moves(self.problem.to_natural(theta))


def thinned(like: Likelihood, truth: Law, rows: Tensor) -> tuple[Likelihood, Law]:
    """Both, for these observations of each block."""

    def cut[Pair: (Moments, Law)](pair: Pair) -> Pair:
        return type(pair)(pair.mean.index_select(2, rows), pair.covariance.index_select(2, rows).index_select(3, rows))

    if len(rows) == like.columns.shape[2]:
        return like, truth
    fewer = replace(like, moments=lambda x, data=None: cut(like.moments(x, data)), columns=like.columns[:, :, rows])
    return fewer, cut(truth)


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
