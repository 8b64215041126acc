"""Where the posterior's mass lies: its peaks, ridges and plateaus, and how wide they and the prior are."""

import math

import torch

from torchbvm.errors import ModelError
from torchbvm.inference.density import PosteriorDensity
from torchbvm.inference.memory import remembered
from torchbvm.inference.plateaus import with_plateaus
from torchbvm.inference.ridges import ridges
from torchbvm.inference.search import climb, likelihood_optima
from torchbvm.model.problem import Problem
from torchbvm.numerics.maximiser import Region
from torchbvm.numerics.stacks import joined, pick
from torchbvm.samplers.landmarks import Landmarks, Patches

_NEGLIGIBLE = 20.0  # a mode this far below the heaviest in log mass is left to the guard over the whole prior
_HEAVY = 3.0  # likewise, for having its ridges followed
_FOLLOWED = 20  # peaks times parameters, beyond the heaviest peak


@remembered
def landmarks(problem: Problem) -> Landmarks:
    density = PosteriorDensity(problem)
    optima = likelihood_optima(problem)
    starts = density.space.from_natural(problem.scales.search_space.to_natural(optima.x))
    centre, scale = density.prior_moments(starts[:, :1])
    # The prior may favour a region that has no maximum of the likelihood.
    starts = joined(starts.clamp(centre - 3 * scale, centre + 3 * scale), starts[:, :1], centre)
    wanted = torch.nn.functional.pad(optima.value.isfinite(), (0, 2), value=True)
    limit, centre, scale = torch.where(density.space.bounded, 30.0, math.inf).double(), centre[:, 0], scale[:, 0]
    modes = climb(density.slope, starts, Region(-limit, limit, density.step), wanted=wanted)
    if not modes.value[:, 0].isfinite().all():
        raise ModelError(
            "The posterior density is zero at every maximum of the likelihood and at the prior's centre. "
            "Check that the priors allow values near the data's scale."
        )
    peaks = Patches.laplace(modes.x, modes.value, modes.curvature, scale)
    peaks = pick(peaks, peaks.log_masses.argsort(1, descending=True))
    peaks = peaks.only(peaks.log_masses > peaks.log_masses[:, :1] - _NEGLIGIBLE)
    heavy = peaks.log_masses > peaks.log_masses[:, :1] - _HEAVY
    heavy[:, max(1, _FOLLOWED // len(limit)) :] = False
    # The mean's coefficients have no arms of their own.
    followed = torch.ones_like(limit).index_fill(0, problem.scales.coefficients, 0.0).nonzero()[:, 0]
    known = Landmarks(peaks, ridges(density, peaks.only(heavy), centre, scale, followed), centre, scale)
    typical = density.space.from_natural(problem.scales.typical.clamp(*problem.priors.search_box))
    return with_plateaus(density, known, followed, typical)
