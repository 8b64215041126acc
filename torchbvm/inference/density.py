"""The posterior as a density of unconstrained u, for finding its peaks and ridges."""

import math

import torch
from torch import Tensor

from torchbvm.model.problem import Problem
from torchbvm.numerics.bijections import Unconstrained
from torchbvm.numerics.maximiser import Slope


class PosteriorDensity:
    """Methods take points u (B, p) and their data sets (B,), or where no data sets are asked for, (D, ..., p)."""

    def __init__(self, problem: Problem) -> None:
        self._priors = problem.priors
        lower, upper = problem.priors.support
        self.space = Unconstrained(lower, upper, problem.live.parameters.positive)
        self._likelihood = problem.natural_likelihood.composed(self.space.to_natural)
        self.entries = self._likelihood.entries
        self.step = self.space.step(problem.scales.step)
        self._nudge = nudge = 1e-4 * self.step
        self._stencil = torch.cat([torch.zeros_like(nudge)[None], nudge.diag(), -nudge.diag()])[:, None]

    def log_prior(self, u: Tensor) -> Tensor:
        natural, log_slopes = self.space.forward(u)
        log_density = self._priors.log_density(natural.flatten(0, -2)).reshape(u.shape[:-1])
        return (log_density + log_slopes.sum(-1)).nan_to_num(-math.inf, -math.inf, -math.inf)

    def log_density(self, u: Tensor) -> Tensor:
        return self._likelihood.value(u) + self.log_prior(u)

    def slope(self, u: Tensor, data: Tensor) -> Slope:
        return Slope(*map(torch.add, self.likelihood_slope(u, data), self.prior_slope(u)))

    def likelihood_slope(self, u: Tensor, data: Tensor) -> Slope:
        return self._likelihood.slope(u, 1e-6 * self.step, data)

    def negative_hessian(self, point: Tensor) -> Tensor:
        """(p,) to (p, p), exactly, for the only data set."""
        own = self._likelihood.curvatures(point[None]).negative_hessian[0]
        return own - torch.autograd.functional.hessian(lambda u: self.log_prior(u[None])[0], point)

    def prior_slope(self, u: Tensor) -> Slope:
        """One batch of central differences costs a fraction of autograd here, and gives the curvature's diagonal."""
        nudge = self._nudge
        values = self.log_prior(u + self._stencil)
        above, below = (values[1:] - values[0]).nan_to_num(0.0, 0.0, 0.0).T.chunk(2, -1)
        curvature = ((above + below) / -nudge.square()).clamp_min(0).diag_embed()
        return Slope(values[0], (above - below) / (2 * nudge), curvature)

    def prior_moments(self, point: Tensor) -> tuple[Tensor, Tensor]:
        """Each coordinate's mean and standard deviation under the prior, the others staying at ``point`` (D, 1, p)."""
        rungs = torch.linspace(-8, 8, 65, dtype=point.dtype, device=point.device)[:, None]
        centre, scale, moved = point, self.step, torch.ones_like(self.step).diag().bool()
        for _ in range(12):  # each ladder is placed by the one before, until it resolves the prior
            ladder = centre + 0.2 * scale * rungs.sinh()
            log_prior = self.log_prior(torch.where(moved, ladder[:, :, None], point[:, None]))
            weights = (log_prior + rungs.cosh().log()).softmax(1).nan_to_num(1 / len(rungs))
            centre = (weights * ladder).sum(1, keepdim=True)
            scale = (weights * (ladder - centre).square()).sum(1, keepdim=True).sqrt().maximum(0.1 * scale)
            if weights.max() < 0.3:
                break
        return centre, scale
