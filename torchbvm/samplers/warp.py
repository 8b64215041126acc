"""A monotone map of each coordinate that makes its marginal distribution nearly standard normal.

Skew and plateaus in p coordinates would take a mixture exponentially many components; a warp removes them one by one.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from torchbvm.numerics.interpolation import segments

_KNOTS, _REACH = 61, 6.0


@dataclass(frozen=True)
class Warp:
    """Piecewise linear through knots, each (p, m) and increasing."""

    original: Tensor
    warped: Tensor

    @staticmethod
    def identity(like: Tensor) -> "Warp":
        """For points shaped like ``like`` (p,)."""
        knots = like.new_tensor([0.0, 1.0]).expand(len(like), -1)
        return Warp(knots, knots)

    @staticmethod
    def fitted(points: Tensor, weights: Tensor, size: float) -> "Warp":
        """To points (N, p) with normalised ``weights`` (N,) that are worth ``size`` equal ones."""
        mean = weights @ points
        spread = (weights @ (points - mean).square()).sqrt().clamp_min(1e-12)
        knots = torch.linspace(-_REACH, _REACH, _KNOTS, dtype=points.dtype, device=points.device).repeat(len(mean), 1)
        original = mean[:, None] + spread[:, None] * knots
        # Each pass smooths in the previous one's units, so that narrow peaks get a narrow bandwidth.
        for _ in range(2):
            scores = _normal_scores(Warp(original, knots).forward(points)[0], weights, knots[0], 1.3 * size**-0.2)
            original = segments(knots, scores, original)[0]
        return Warp(original, knots)

    def within(self, reach: float) -> "Warp":
        """The same up to this distance from zero, and linear beyond."""
        kept = self.warped[0].abs() <= reach
        return Warp(self.original[:, kept], self.warped[:, kept])

    def forward(self, points: Tensor) -> tuple[Tensor, Tensor]:
        """The warped points (N, p), and the log slope of each coordinate (N, p)."""
        warped, slopes = segments(points.T, self.original, self.warped)
        return warped.T, slopes.log().T

    def inverse(self, warped: Tensor) -> Tensor:
        return segments(warped.T, self.warped, self.original)[0].T

    def pull_back(self, warped: Tensor, log_density: Tensor, gradient: Tensor) -> tuple[Tensor, Tensor]:
        """A log density (N,) and its gradient (N, p) at ``inverse(warped)``, as those of the warped points.

        The Jacobian is a staircase, and the gradient is that of the ramp beneath it.
        """
        slopes = segments(warped.T, self.warped, self.original)[1].T
        middles = 0.5 * (self.warped[:, 1:] + self.warped[:, :-1])
        ramp = segments(warped.T, middles, (self.original.diff() / self.warped.diff()).log())[1].T
        return log_density + slopes.log().sum(-1), gradient * slopes + ramp * (warped.abs() < middles[:, -1])


def _normal_scores(points: Tensor, weights: Tensor, knots: Tensor, bandwidth: float) -> Tensor:
    """(p, m): the normal quantile of each coordinate's smoothed distribution function, at the knots (m,)."""
    bins = ((points.T - knots[0]) / (knots[1] - knots[0])).round().clamp(0, len(knots) - 1).long()
    masses = points.new_zeros(len(bins), len(knots)).scatter_add_(1, bins, weights.expand_as(bins))
    shrink = (1 + bandwidth**2) ** -0.5  # so that smoothing adds no variance
    below = masses @ torch.special.ndtr((knots / shrink - knots[:, None]) / bandwidth)
    # The points say nothing about the far tails, which must not come out thin.
    return torch.special.ndtri(below.lerp(torch.special.ndtr(knots / 1.3), 0.03))
