"""A monotone map of each coordinate that makes its marginal distribution nearly standard normal.

Skew and plateaus in p coordinates would take a mixture exponentially many components; a warp removes them one by one.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from torchbvm.numerics.interpolation import segments
from torchbvm.numerics.weighted import weighted_mean

_KNOTS, _REACH = 61, 6.0


@dataclass(frozen=True)
class Warp:
    """Piecewise linear through knots, each (D, p, m) and increasing. Points are (D, N, p)."""

    original: Tensor
    warped: Tensor

    @staticmethod
    def identity(like: Tensor) -> "Warp":
        """``like`` is (D, p)."""
        knots = like.new_tensor([0.0, 1.0]).expand(*like.shape, -1)
        return Warp(knots, knots)

    @staticmethod
    def fitted(points: Tensor, weights: Tensor, size: Tensor) -> "Warp":
        """To points with normalised ``weights`` (D, N) that are worth ``size`` (D,) equal ones."""
        mean = weighted_mean(points, weights)
        spread = weighted_mean((points - mean[:, None]).square(), weights).sqrt().clamp_min(1e-12)
        ladder = torch.linspace(-_REACH, _REACH, _KNOTS, dtype=points.dtype, device=points.device)
        knots, original = ladder.repeat(*mean.shape, 1), mean[..., None] + spread[..., None] * ladder
        # Each pass smooths in the previous one's units, so that narrow peaks get a narrow bandwidth.
        for _ in range(2):
            scores = _normal_scores(Warp(original, knots).forward(points)[0], weights, ladder, 1.3 * size**-0.2)
            original = segments(knots, scores, original)[0]
        return Warp(original, knots)

    def within(self, reach: float) -> "Warp":
        """The same up to this distance from zero, and linear beyond."""
        kept = self.warped[0, 0].abs() <= reach
        return Warp(self.original[..., kept], self.warped[..., kept])

    def forward(self, points: Tensor) -> tuple[Tensor, Tensor]:
        """The warped points, and the log slope of each coordinate."""
        warped, slopes = segments(points.mT, self.original, self.warped)
        return warped.mT, slopes.log().mT

    def inverse(self, warped: Tensor) -> Tensor:
        return segments(warped.mT, self.warped, self.original)[0].mT

    def pull_back(self, warped: Tensor, log_density: Tensor, gradient: Tensor) -> tuple[Tensor, Tensor]:
        """A log density (D, N) and its gradient at ``inverse(warped)``, as those of the warped points.

        The Jacobian is a staircase, and the gradient is that of the ramp beneath it.
        """
        slopes = segments(warped.mT, self.warped, self.original)[1].mT
        middles = 0.5 * (self.warped[..., 1:] + self.warped[..., :-1])
        ramp = segments(warped.mT, middles, (self.original.diff() / self.warped.diff()).log())[1].mT
        return log_density + slopes.log().sum(-1), gradient * slopes + ramp * (warped.abs() < middles[:, None, :, -1])


def _normal_scores(points: Tensor, weights: Tensor, knots: Tensor, bandwidths: Tensor) -> Tensor:
    """(D, p, m): the normal quantile of each coordinate's smoothed distribution function, at the knots (m,)."""
    bins = ((points.mT - knots[0]) / (knots[1] - knots[0])).round().clamp(0, len(knots) - 1).long()
    masses = points.new_zeros(*bins.shape[:2], len(knots)).scatter_add_(2, bins, weights[:, None].expand_as(bins))
    bandwidth = bandwidths[:, None, None]
    shrink = (1 + bandwidth**2) ** -0.5  # so that smoothing adds no variance
    below = masses @ torch.special.ndtr((knots / shrink - knots[:, None]) / bandwidth)
    # The points say nothing about the far tails, which must not come out thin.
    return torch.special.ndtri(below.lerp(torch.special.ndtr(knots / 1.3), 0.03))
