"""A cheap stand-in for a Vecchia likelihood of many observations, and the error that it brings to a posterior.

A weighted sample of the blocks has the likelihood's shape, but its peak is off. What the sample misses is nearly
quadratic across the posterior, so it is added from the whole likelihood's gradient and Hessian at the estimate.
That holds only nearby, so the stand-in lives on a box, and must leave the box's edges empty.
"""

import functools
import math
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from torchbvm.inference.mle import estimates
from torchbvm.inference.search import likelihood_optima
from torchbvm.model.problem import Problem
from torchbvm.model.variants import with_likelihood
from torchbvm.model.vecchia import SAMPLE
from torchbvm.numerics.bijections import LogWherePositive
from torchbvm.numerics.compression import CANDIDATES, representatives
from torchbvm.numerics.conditionals import Conditionals
from torchbvm.numerics.isolation import fixed_signs
from torchbvm.numerics.maximiser import Slope
from torchbvm.numerics.stacks import pick, select
from torchbvm.numerics.weighted import WeightedPoints, resample

# On a wider box the quadratic raises false peaks.
_REACH, _INNER, _STRAY = 12.0, 0.7, 2e-4  # in standard errors; a share of that; the most mass beyond it
_LARGEST_ERROR = 0.05  # in log likelihood, which bounds that of a mean in standard deviations
_RIVAL = 20.0  # how far below the best another maximum must lie, since the stand-in is right near one only
_CHECKS, _WIDE_CHECKS, _TEMPERING = 12, 8, 0.3


class StandIn(NamedTuple):
    problem: Problem
    whole: Conditionals  # what it stands for
    blocks: int
    inner: Tensor  # (2, p) natural values: most of the way to the box's edges

    def judged(self, points: WeightedPoints) -> tuple[float, str | None]:
        """From its posterior: the error of its log likelihood, and why it will not do, if so."""
        natural = self.problem.to_natural(points.points)
        if points.weights[0] @ ((natural < self.inner[0]) | (natural > self.inner[1])).any(1).double() > _STRAY:
            return math.nan, "the posterior reaches too far from the estimate"
        rows, shares = _checks(points)
        errors = self.whole.value(natural[rows]) - self.problem.natural_likelihood.value(natural[rows])
        # As a relative error of the density, so that mass which it lacks counts in full.
        error = float((shares @ errors.abs().expm1().square()).sqrt())
        return error, None if error <= _LARGEST_ERROR else f"its log likelihood was off by {error:.2g}"


def stand_ins(problem: Problem) -> Iterator[StandIn]:
    """With ever more blocks, on ever wider boxes. There are none for an exact likelihood."""
    whole, space = problem.natural_likelihood, problem.scales.search_space
    if not (problem.approximation and isinstance(whole, Conditionals) and whole.sample):
        return
    found = estimates(problem)
    if (found.other_heights > found.summits.log_likelihood - _RIVAL).any():
        return
    centre = space.from_natural(found.summits.natural)

    def expansion(likelihood: Conditionals) -> tuple[Slope, Tensor]:
        likelihood = likelihood.composed(space.to_natural)
        observed, fisher, _ = likelihood.curvatures(centre)
        return select((Slope(*likelihood.value_and_gradient(centre), observed), fisher), 0)

    goal, fisher = expansion(whole)
    # On a boundary it is the gradient that confines a parameter.
    confining = (goal.gradient / 3).square() + (0.01 / problem.scales.step).square() + 1e-10 * fisher.diagonal()
    reach, count = _REACH * (fisher + confining.diag()).inverse().diagonal().sqrt(), SAMPLE
    while sample := problem.approximation.sample(count):
        cheap, ends = replace(whole, pieces=sample, sample=None), torch.stack([-reach, reach])
        missed = Slope(*map(torch.sub, goal, expansion(cheap)[0]))
        other = with_likelihood(
            problem, replace(cheap, correction=functools.partial(_quadratic, space, centre[0], missed))
        )
        other.priors = problem.priors.within(space.to_natural(centre + ends))
        other.memory[likelihood_optima.__name__] = pick(likelihood_optima(problem), whole.data_sets[None])
        yield StandIn(
            other, whole, sum(len(piece.weights) for piece in sample), space.to_natural(centre + _INNER * ends)
        )
        reach, count = 2 * reach, 4 * count


def _checks(points: WeightedPoints) -> tuple[Tensor, Tensor]:
    """A few rows, and the share of the posterior that each stands for. Some are from far out, to see the tails."""
    picked = []
    for power, count in ((1.0, _CHECKS), (_TEMPERING, _WIDE_CHECKS)):
        rows = resample((points.log_weights[0] + (power - 1) * points.log_density).softmax(0), CANDIDATES)
        picked.append(rows[representatives(points.points[rows], count)])
    rows, log_wide = torch.cat(picked), (_TEMPERING - 1) * points.log_density
    ratio = (log_wide[rows] - (points.weights[0].log() + log_wide).logsumexp(0)).exp()
    shares = 1 / (_CHECKS + _WIDE_CHECKS * ratio)
    return rows, shares / shares.sum()


def with_error(points: WeightedPoints, error: float) -> WeightedPoints:
    """Their jackknife is shaken, so that it adds this error to the log evidence, and in deviations to every mean."""
    count, shape = len(points.log_weights) - 1, points.points.shape
    signs = fixed_signs((count, 1 + shape[1]), points.points)
    tilts = signs[:, :1] + signs[:, 1:] @ points.standardised().T
    shaken = points.log_weights[1:] + error / math.sqrt(count - 1) * tilts
    return replace(points, log_weights=torch.cat([points.log_weights[:1], shaken]))


def _quadratic(space: LogWherePositive, centre: Tensor, slope: Slope, natural: Tensor) -> Tensor:
    step = space.from_natural(natural) - centre
    return slope.value + step @ (slope.gradient - 0.5 * slope.curvature @ step)
