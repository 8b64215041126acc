"""The posterior as samplers see it: a density of v, which is u with its locations standardised.

Given the covariance, the posterior of a mean's coefficients is nearly Gaussian, and the factorisation that the
likelihood needs anyway gives its centre and spread. In those units they are independent of everything else. Otherwise
their spread grows with the outputscale, a funnel that defeats every sampler.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from torchbvm.inference.density import PosteriorDensity
from torchbvm.inference.modes import landmarks
from torchbvm.model.locations import locations
from torchbvm.model.problem import Problem
from torchbvm.numerics.batching import in_chunks
from torchbvm.numerics.gaussian import Expansion
from torchbvm.numerics.isolation import autograd_available
from torchbvm.samplers.contract import Evaluation, Target


class PosteriorTarget(Target):
    """It counts the likelihood's evaluations, and keeps the values of theta at which one failed."""

    def __init__(self, problem: Problem) -> None:
        self._problem, self._likelihood = problem, problem.natural_likelihood
        self._density, known = PosteriorDensity(problem), landmarks(problem)
        self._indices, design = locations(problem)
        self.landmarks = known.standardised(self._indices)
        # The likelihood is expanded about the heaviest mode's locations, in steps of one unit of u there.
        natural, log_slopes = self._density.space.forward(known.peaks.centres[0])
        self._origin, self._natural_origin = known.peaks.centres[0, self._indices], natural[self._indices]
        self._units = (log_slopes.exp() * self._density.space.sign)[self._indices]
        self._directions = design * self._units
        precisions = known.prior_scale[self._indices] ** -2
        self._prior_curvature = precisions.diag()
        self._prior_gradient = precisions * (known.prior_centre[self._indices] - self._origin)
        self.evaluations = 0
        self.failures = natural.new_empty(0, len(natural))

    def evaluate(self, v: Tensor) -> Evaluation:
        return self._counted(*self._evaluate(v, self._likelihood.expansion))

    def value_and_gradient(self, v: Tensor) -> tuple[Tensor, Tensor]:
        @autograd_available()
        def chunk(v: Tensor) -> tuple[Tensor, ...]:
            v = v.clone().requires_grad_()
            evaluation, failed = self._evaluate(v, self._likelihood.differentiable_expansion)
            (gradient,) = torch.autograd.grad(evaluation.log_density.sum(), v)
            return *(part.detach() for part in evaluation), failed, gradient

        *evaluation, failed, gradient = in_chunks(chunk, v, entries=self._likelihood.entries)
        return self._counted(Evaluation(*evaluation), failed).log_density, gradient

    def _evaluate(self, v: Tensor, expand: Callable[[Tensor, Tensor], Expansion]) -> tuple[Evaluation, Tensor]:
        """Also gives whether the factorisation failed at a point that the prior allows."""
        space, indices, coordinates = self._density.space, self._indices, self._problem.coordinates
        natural, log_slopes = space.forward(v)
        anchored = natural.index_copy(1, indices, self._natural_origin.expand(len(v), -1))
        value, gradient, curvature = expand(anchored, self._directions)
        usable, log_volume = value.isfinite(), torch.zeros_like(value)
        if len(indices):
            offsets, log_volume = self._placed(v[:, indices], gradient, curvature)
            natural, log_slopes = space.forward(v.index_copy(1, indices, self._origin + offsets))
            moves = (natural[:, indices] - self._natural_origin) / self._units
            value = value + (moves * (gradient - 0.5 * (curvature * moves[:, None]).sum(-1))).sum(-1)
        log_prior, log_volume = self._problem.priors.log_density(natural), log_volume + log_slopes.sum(-1)
        log_density = (value + log_prior + log_volume).nan_to_num(-math.inf, -math.inf, -math.inf)
        natural = natural.detach()
        log_slope = log_volume.detach() + coordinates.log_slope(natural).sum(-1)
        return Evaluation(log_density, coordinates.from_natural(natural), log_slope), ~usable & log_prior.isfinite()

    def _placed(self, standardised: Tensor, gradient: Tensor, curvature: Tensor) -> tuple[Tensor, Tensor]:
        """The locations' u less the origin (B, k), and the log Jacobian determinant (B,).

        Taking the prior as Gaussian only makes the standardising imperfect. The change of variables is exact.
        """
        factor = torch.linalg.cholesky_ex(curvature + self._prior_curvature)[0]
        centre = torch.linalg.solve_triangular(factor, (gradient + self._prior_gradient)[..., None], upper=False)
        offsets = torch.linalg.solve_triangular(factor.mT, centre + standardised[..., None], upper=True)
        return offsets[..., 0].nan_to_num(0.0, 0.0, 0.0), -factor.diagonal(0, -2, -1).log().sum(-1)

    def _counted(self, evaluation: Evaluation, failed: Tensor) -> Evaluation:
        self.evaluations += len(failed)
        if failed.any():
            self.failures = torch.cat([self.failures, evaluation.theta[failed]])
        return evaluation
