"""One parameter's posterior, or two's, drawn beside normal distributions at the estimate."""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from torchbvm.inference.mle import MLE
from torchbvm.inference.posterior import Posterior
from torchbvm.plots.canvas import matplotlib_module, remark
from torchbvm.plots.smoothing import marginal_curve

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_LEVELS = [0.001, 0.25, 0.75, 0.999]
_FENCE = 6.0  # interquartile ranges beyond the quartiles: any more, and the peak could not be made out
_MASSES = (0.95, 0.5)  # within the contours
_TALLEST = 3.0  # of a normal density in view, over the posterior's


class Normal(NamedTuple):
    covariance: Tensor  # (p, p), infinite for a parameter that has no standard error
    style: dict[str, Any]


class Scene:
    """What the panels of one plot share."""

    def __init__(self, posterior: Posterior, estimate: MLE | None = None, normals: Sequence[Normal] = ()) -> None:
        self.posterior, self._estimate = posterior, estimate
        self._normals = [Normal(covariance.cpu(), style) for covariance, style in normals]
        lowest, lower, upper, highest = posterior.quantile(_LEVELS).cpu()
        self._spread = upper - lower
        fence = lower - _FENCE * self._spread, upper + _FENCE * self._spread
        self._ends = torch.stack([lowest, highest]).clamp(*fence)  # (2, p), of the posterior's curve
        self._centre = self._ends.mean(0) if estimate is None else estimate.theta.cpu()
        reaches = [3 * normal.covariance.diagonal().sqrt().nan_to_num(0.0, 0.0) for normal in self._normals]
        marks = [self._centre + sign * reach for reach in reaches for sign in (-1, 1)]
        lower, upper = torch.stack([*self._ends, *marks]).clamp(*fence).aminmax(dim=0)
        self._views = torch.stack([lower.lerp(upper, -0.03), lower.lerp(upper, 1.03)], 1).tolist()

    def marginal(self, ax: "Axes", index: int) -> None:
        (lower, upper), view = self._ends[:, index].tolist(), self._views[index]
        x, density = marginal_curve(self.posterior.points, index, (lower, upper))
        ax.plot(x, density, color="C0", label="posterior")
        ax.fill_between(x, density, color="C0", alpha=0.25, linewidth=0)
        centre, peaks = float(self._centre[index]), [float(density.max())]
        for covariance, style in self._normals:
            if (error := float(covariance[index, index].sqrt())) < math.inf:
                z = torch.linspace(-6, 6, 601, dtype=torch.float64, device="cpu")
                peaks.append(1 / (error * math.sqrt(2 * math.pi)))
                ax.plot(centre + error * z, peaks[-1] * (-0.5 * z.square()).exp(), **style)
        if self._normals and len(peaks) == 1:
            ax.axvline(centre, ymax=0.8, color="C1", linestyle=":", label="estimate")
        remarks = self._remarks(index, has_normal=len(peaks) > 1)
        remark(ax, remarks)
        ax.set(xlim=view, ylim=(0, min(max(peaks), _TALLEST * peaks[0]) * (1.08 + 0.12 * len(remarks))))

    def joint(self, ax: "Axes", pair: list[int]) -> None:
        contoured = len(self.posterior.names) == 2 and self._contours(ax, pair)
        if not contoured:
            draws = self.posterior.sample(1000)[:, pair].cpu()
            ax.plot(*draws.T, ".", color="C0", alpha=0.35, markersize=4, markeredgewidth=0, label="posterior")
        for covariance, style in self._normals:
            factor, failed = torch.linalg.cholesky_ex(covariance[pair][:, pair])
            if not failed and factor.isfinite().all():
                ax.plot(*self._centre[pair, None] + factor @ _circles(_MASSES if contoured else _MASSES[:1]), **style)
        if self._estimate is not None:
            ax.plot(*self._centre[pair], "+", color="C1", markersize=8)
        ax.set(xlim=self._views[pair[0]], ylim=self._views[pair[1]])

    def _contours(self, ax: "Axes", pair: list[int]) -> bool:
        """Draws those of the exact density, unless it is too flat to have any."""
        points = self.posterior.points
        heights, order = points.log_density.cpu().sort(descending=True)
        ranks = torch.searchsorted(points.weights[0].cpu()[order].cumsum(0), heights.new_tensor([0.999, *_MASSES]))
        levels = heights[[*ranks[1:].tolist(), 0]]
        if not (levels.diff() > 1e-6).all():
            return False
        shown = points.points.cpu()[order[: ranks[0]]][:, pair]
        # Neighbours are found in units of the spread, or the triangles would be slivers.
        triangulation = matplotlib_module("tri").Triangulation
        mesh = triangulation(*shown.T, triangulation(*(shown / self._spread[pair]).T).triangles)
        colours = [("C0", 0.25), ("C0", 0.6)]
        ax.tricontourf(mesh, heights[: len(shown)], levels, colors=colours)
        ax.fill([], [], color=colours[1], linewidth=0, label="posterior")
        return True

    def _remarks(self, index: int, has_normal: bool) -> list[str]:
        (left, right), points, remarks = self._views[index], self.posterior.points, []
        values = points.points[:, index]
        for beyond, text in ((values < left, "← {:.1%} further out"), (values > right, "{:.1%} further out →")):
            if (mass := float(points.weights[0] @ beyond.double())) >= 0.005:
                remarks.append(text.format(mass))
        if self._estimate is not None:
            if not left <= (centre := float(self._centre[index])) <= right:
                remarks.append(f"estimate off scale, at {centre:.3g}")
            if not has_normal:
                remarks.append("estimate on a boundary" if self._estimate.at_boundary[index] else "no standard error")
        return remarks


def _circles(masses: Sequence[float]) -> Tensor:
    """(2, m): a closed curve for each of the masses of a standard normal, with a NaN after each to lift the pen."""
    angles = torch.linspace(0, 2 * math.pi, 200, dtype=torch.float64, device="cpu")
    angles = torch.cat([angles, angles.new_tensor([math.nan])])
    unit = torch.stack([angles.cos(), angles.sin()])
    return torch.cat([math.sqrt(-2 * math.log(1 - mass)) * unit for mass in masses], 1)
