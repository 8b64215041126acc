"""The posterior as samplers see it: a density of unconstrained u."""

import math

import torch
from torch import Tensor

from torchbvm.model.problem import Problem
from torchbvm.numerics.bijections import Unconstrained
from torchbvm.numerics.maximiser import Slope


class PosteriorDensity:
    """Methods take a batch u (B, p). It counts the likelihood's evaluations, and keeps the points where one failed."""

    def __init__(self, problem: Problem) -> None:
        self._problem, self._likelihood = problem, problem.natural_likelihood
        lower, upper = problem.priors.support
        self.space = Unconstrained(lower, upper, problem.live.parameters.positive)
        self.step = self.space.step(problem.scales.step)
        self._nudge = 1e-4 * self.step
        self._stencil = torch.cat([torch.zeros_like(lower)[None], self._nudge.diag(), -self._nudge.diag()])[:, None]
        self.evaluations = 0
        self.failures = lower.new_empty(0, len(lower))

    def log_prior(self, u: Tensor) -> Tensor:
        return self._log_prior(*self.space.forward(u))

    def log_density(self, u: Tensor) -> Tensor:
        natural, log_slopes = self.space.forward(u)
        log_prior = self._log_prior(natural, log_slopes)
        wanted = log_prior.isfinite()
        values = torch.full_like(log_prior, -math.inf)
        if wanted.any():
            values[wanted] = self._counted(u[wanted], self._likelihood.value(natural[wanted]))
        return values + log_prior

    def value_and_gradient(self, u: Tensor) -> tuple[Tensor, Tensor]:
        natural, log_slopes, prior = self._prior_slope(u)
        value, gradient = self._likelihood.value_and_gradient(natural)
        gradient = prior.gradient.addcmul(gradient, log_slopes.exp() * self.space.sign)
        return self._counted(u, value) + prior.value, gradient

    def slope(self, u: Tensor, _: Tensor) -> Slope:
        prior = self._prior_slope(u)[2]
        own = self._likelihood.composed(self.space.to_natural).slope(u, 1e-6 * self.step)
        curvature = own.curvature + prior.curvature.clamp_min(0).diag_embed()
        return Slope(own.value + prior.value, own.gradient + prior.gradient, curvature)

    def negative_hessian(self, point: Tensor) -> Tensor:
        """(p,) to (p, p), exactly."""
        own = self._likelihood.composed(self.space.to_natural).curvatures(point[None]).negative_hessian[0]
        return own - torch.autograd.functional.hessian(lambda u: self.log_prior(u[None])[0], point)

    def to_theta(self, u: Tensor) -> tuple[Tensor, Tensor]:
        natural, log_slopes = self.space.forward(u)
        coordinates = self._problem.coordinates
        return coordinates.from_natural(natural), (log_slopes + coordinates.log_slope(natural)).sum(-1)

    def _counted(self, u: Tensor, values: Tensor) -> Tensor:
        self.evaluations += len(u)
        if (failed := values.isinf()).any():
            self.failures = torch.cat([self.failures, u[failed]])
        return values

    def _log_prior(self, natural: Tensor, log_slopes: Tensor) -> Tensor:
        total = self._problem.priors.log_density(natural) + log_slopes.sum(-1)
        return total.nan_to_num(-math.inf, -math.inf, -math.inf)

    def _prior_slope(self, u: Tensor) -> tuple[Tensor, Tensor, Slope]:
        """The natural values, the map's log slopes, and the prior of u with the diagonal of its curvature.

        One batch of central differences costs a fraction of autograd here, and gives the curvature too.
        """
        count, p = u.shape
        natural, log_slopes = self.space.forward((u + self._stencil).flatten(0, 1))
        values = self._log_prior(natural, log_slopes).view(-1, count)
        above, below = ((values[1:] - values[0]).nan_to_num(0.0, 0.0, 0.0).T).split(p, -1)
        slope = Slope(values[0], (above - below) / (2 * self._nudge), (above + below) / -self._nudge.square())
        return natural[:count], log_slopes[:count], slope
