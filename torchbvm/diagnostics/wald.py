"""Each parameter's Wald interval beside its posterior."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from torchbvm.diagnostics.resolution import as_probability
from torchbvm.inference.information import Information
from torchbvm.numerics.weighted import WeightedPoints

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
    def of(information: Information, points: WeightedPoints) -> "Wald":
        """For D data sets, whose axis comes first."""
        reach = HALF_WIDTH * information.standard_error
        ends = information.theta - reach, information.theta + reach
        inside = as_probability(points.probability_between(*ends), points).only(reach.isfinite())
        posterior_ends = points.quantile(reach.new_tensor([0.025, 0.975]))
        return Wald(information.covariance, torch.stack(ends, 1), posterior_ends, *inside)

    @property
    def standard_error(self) -> Tensor:
        """(p,)"""
        return self.covariance.diagonal(0, -2, -1).sqrt()

    @property
    def relative_width(self) -> Tensor:
        """(p,), as a multiple of the posterior interval's."""
        ratio = self.ends.diff(dim=-2) / self.posterior_ends.diff(dim=-2)
        return ratio.squeeze(-2).where(~self.mass.isnan(), math.nan)
