"""Each parameter's Wald interval beside its posterior."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from torchbvm.diagnostics.resolution import as_probability
from torchbvm.inference.information import Information
from torchbvm.inference.posterior import Posterior

HALF_WIDTH = 1.959963984540054  # of a normal 95% interval, in standard errors


@dataclass(frozen=True)
class Wald:
    """All in the problem's coordinates. For a parameter without a standard error, the mass and width are NaN."""

    covariance: Tensor  # (p, p), the inverse of the observed information
    ends: Tensor  # (2, p)
    posterior_ends: Tensor  # (2, p), with 2.5% of the posterior beyond each
    mass: Tensor  # (p,), the posterior probability between the `ends`
    mass_error: Tensor  # (p,)

    @staticmethod
    def of(information: Information, posterior: Posterior) -> "Wald":
        reach = HALF_WIDTH * information.standard_error
        ends = torch.stack([information.theta - reach, information.theta + reach])
        inside = as_probability(posterior.points.probability_between(*ends), posterior.points)
        mass, error = (part.where(reach.isfinite(), math.nan) for part in inside)
        return Wald(information.covariance, ends, posterior.quantile([0.025, 0.975]), mass, error)

    @property
    def standard_error(self) -> Tensor:
        """(p,)"""
        return self.covariance.diagonal().sqrt()

    @property
    def relative_width(self) -> Tensor:
        """(p,), as a multiple of the posterior interval's."""
        return (self.ends.diff(dim=0) / self.posterior_ends.diff(dim=0))[0].where(~self.mass.isnan(), math.nan)
