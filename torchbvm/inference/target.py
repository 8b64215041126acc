"""The posterior as samplers see it: a density of v, which is u with its locations standardised.

Given the covariance, the posterior of a mean's coefficients is nearly Gaussian, and the factorisation that the
likelihood needs anyway gives its centre and spread. In those units they are independent of everything else. Otherwise
their spread grows with the outputscale, a funnel that defeats every sampler.
"""

import math
from collections import defaultdict
from typing import NamedTuple

import torch
from torch import Tensor

from torchbvm.inference.density import PosteriorDensity
from torchbvm.inference.modes import landmarks
from torchbvm.model.locations import locations
from torchbvm.model.problem import Problem
from torchbvm.numerics.batching import in_chunks
from torchbvm.numerics.gaussian import Expansion
from torchbvm.numerics.sobol import fixed_points
from torchbvm.numerics.stacks import over_points
from torchbvm.samplers.contract import Evaluation, Target


class _Point(NamedTuple):
    """The k locations are at u = origin + centre + root v."""

    u: Tensor  # (B, p)
    natural: Tensor  # (B, p)
    log_slopes: Tensor  # (B, p), log |d natural / d u|
    log_likelihood: Tensor  # (B,)
    log_volume: Tensor  # (B,), log |d u / d v|
    moves: Tensor  # (B, k), along the directions of the expansion
    centre: Tensor  # (B, k, 1)
    root: Tensor  # (B, k, k), upper triangular


class Tally(NamedTuple):
    evaluations: int  # of the likelihood
    failures: list[list[float]]  # the values of theta at which one failed


class PosteriorTarget(Target):
    def __init__(self, problem: Problem) -> None:
        self._problem, self._likelihood = problem, problem.natural_likelihood
        self._density, known = PosteriorDensity(problem), landmarks(problem)
        indices, design = locations(problem)
        self._indices, self.landmarks = indices, known.standardised(indices)
        # The likelihood is expanded about the heaviest mode's locations, in steps of one unit of u there.
        natural, log_slopes = self._density.space.forward(known.peaks.centres[:, 0])
        self._origin, self._natural_origin = known.peaks.centres[:, 0, indices], natural[:, indices]
        self._units = (log_slopes.exp() * self._density.space.sign)[:, indices]
        self._directions = design * self._units[:, None, None]
        precisions = known.prior_scale[:, indices] ** -2
        self._prior_curvature, self._identity = precisions.diag_embed(), torch.ones_like(precisions[0]).diag()
        self._prior_gradient = precisions * (known.prior_centre[:, indices] - self._origin)
        self._evaluations = torch.zeros_like(self._likelihood.data_sets)
        self._failures: dict[int, list[list[float]]] = defaultdict(list)

    def evaluate(self, v: Tensor, data: Tensor) -> Evaluation:
        return over_points(self._evaluate, v, data)

    def value_and_gradient(self, v: Tensor, data: Tensor) -> tuple[Tensor, Tensor]:
        value, gradient, at_origin, u = in_chunks(self._first_order, v, data, entries=self._likelihood.entries // 2)
        self._count(at_origin, u, data)
        return _or_rejected(value), gradient

    def guessed(self, natural: Tensor) -> Tensor:
        """Points v (N, p) with these natural values, but for locations drawn anew. Any outside Θ are moved in."""
        normal = torch.special.ndtri(fixed_points(len(natural), 1 + len(self._indices), natural.device)[:, 1:])
        return self._density.space.from_natural(natural).index_copy(1, self._indices, normal)

    def tallies(self, data: Tensor) -> list[Tally]:
        """For each of these data sets, since it was last asked about."""
        counts, self._evaluations[data] = self._evaluations[data].tolist(), 0
        return [Tally(count, self._failures.pop(index, [])) for index, count in zip(data.tolist(), counts, strict=True)]

    def _evaluate(self, v: Tensor, data: Tensor) -> Evaluation:
        expansion = self._likelihood.expansion(self._anchored(v, data), self._directions, data)
        point = self._located(v, data, expansion)
        log_density = point.log_likelihood + self._density.log_prior(point.u) + point.log_volume
        coordinates = self._problem.coordinates
        log_slope = (point.log_slopes + coordinates.log_slope(point.natural)).sum(-1) + point.log_volume
        self._count(expansion.value, point.u, data)
        return Evaluation(_or_rejected(log_density), coordinates.from_natural(point.natural), log_slope)

    def _first_order(self, v: Tensor, data: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """The chain rule by hand: autograd takes longer over these small steps than over the whole kernel."""
        expansion, gradient_of = self._likelihood.linearised_expansion(self._anchored(v, data), self._directions, data)
        point, indices = self._located(v, data, expansion), self._indices
        prior, slopes = self._density.prior_slope(point.u), point.log_slopes.exp() * self._density.space.sign
        moves, root = point.moves[..., None], point.root
        in_moves = expansion.gradient - (expansion.curvature @ moves)[..., 0]
        in_u = in_moves * slopes[:, indices] / self._units[data] + prior.gradient[:, indices]
        in_v = root.mT @ in_u[..., None]
        pulled = root @ in_v
        # The derivative of a Cholesky factor keeps the lower triangle, and half the diagonal.
        lower = (v[:, indices, None] * in_v.mT).tril()
        lower = lower + 0.5 * (1 - lower.diagonal(0, -2, -1)).diag_embed()
        in_curvature = -0.5 * moves * moves.mT - pulled * point.centre.mT - root @ lower @ root.mT
        gradient = prior.gradient.addcmul(gradient_of((moves + pulled)[..., 0], in_curvature), slopes)
        value = point.log_likelihood + prior.value + point.log_volume
        return value, gradient.index_copy(1, indices, in_v[..., 0]), expansion.value, point.u

    def _anchored(self, v: Tensor, data: Tensor) -> Tensor:
        """The natural values, with the locations at the origin."""
        return self._density.space.to_natural(v.index_copy(1, self._indices, self._origin[data]))

    def _located(self, v: Tensor, data: Tensor, expansion: Expansion) -> _Point:
        """Taking the prior as Gaussian only makes the standardising imperfect. The change of variables is exact."""
        value, gradient, curvature = expansion
        factor = torch.linalg.cholesky_ex(curvature + self._prior_curvature[data])[0]
        root = torch.linalg.solve_triangular(factor.mT, self._identity, upper=True)
        centre = root @ (root.mT @ (gradient + self._prior_gradient[data])[..., None])
        offsets = (centre + root @ v[:, self._indices, None])[..., 0].nan_to_num(0.0, 0.0, 0.0)
        offsets = offsets.masked_fill(value.isinf()[:, None], 0.0)  # or a failure would seem to lie far away
        u = v.index_copy(1, self._indices, self._origin[data] + offsets)
        natural, log_slopes = self._density.space.forward(u)
        moves = (natural[:, self._indices] - self._natural_origin[data]) / self._units[data]
        value = value + (moves * (gradient - 0.5 * (curvature * moves[:, None]).sum(-1))).sum(-1)
        return _Point(u, natural, log_slopes, value, root.diagonal(0, -2, -1).log().sum(-1), moves, centre, root)

    def _count(self, log_likelihood: Tensor, u: Tensor, data: Tensor) -> None:
        self._evaluations.index_add_(0, data, torch.ones_like(data))
        if len(rows := log_likelihood.isinf().nonzero()[:, 0]):
            rows = rows[self._density.log_prior(u[rows]).isfinite()]
            theta = self._problem.from_natural(self._density.space.to_natural(u[rows]))
            for index, point in zip(data[rows].tolist(), theta.tolist(), strict=True):
                self._failures[index].append(point)


def _or_rejected(log_density: Tensor) -> Tensor:
    return log_density.nan_to_num(-math.inf, -math.inf, -math.inf)
