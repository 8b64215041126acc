"""A posterior, in the problem's coordinates, beside the normal distribution that the standard errors stand for."""

import math
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from torchbvm.diagnostics import Report
from torchbvm.errors import ArgumentError
from torchbvm.inference.posterior import Posterior
from torchbvm.plots.canvas import axes, position

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_SHOWN = [0.0005, 0.9995]  # quantiles
_MASSES = (0.95, 0.5)  # within the contours
_NORMAL = {"color": "C1", "linestyle": "--", "label": "normal at the estimate"}


def marginal(result: Report | Posterior, parameter: str | int = 0, ax: "Axes | None" = None) -> "Axes":
    """One parameter's posterior density. A report adds the normal density of its estimate and standard error."""
    posterior = _posterior_of(result)
    index, points, ax = position(parameter, posterior.names), posterior.points, axes(ax)
    values, (lower, upper) = points.points[:, index].cpu(), posterior.quantile(_SHOWN)[:, index].tolist()
    if len(posterior.names) == 1:
        ordered, order = values.sort()
        shown = order[(ordered >= lower) & (ordered <= upper)]
        ax.plot(values[shown], (points.log_density - points.log_totals[0]).exp().cpu()[shown], label="posterior")
    else:
        weights = points.weights[0].cpu()
        ax.hist(values, 30, range=(lower, upper), density=True, weights=weights, alpha=0.6, label="posterior")
    if isinstance(result, Report) and (error := float(result.wald.standard_error[index])) < math.inf:
        centre = float(result.mle.theta[index])
        ends = min(lower, centre - 3 * error), max(upper, centre + 3 * error)
        x = torch.linspace(*ends, 400, dtype=values.dtype, device="cpu")
        ax.plot(x, (-0.5 * ((x - centre) / error).square()).exp() / (error * math.sqrt(2 * math.pi)), **_NORMAL)  # type: ignore[arg-type]
    ax.set_xlabel(posterior.problem.coordinates.labels[index], parse_math=False)
    ax.set(ylabel="density", ylim=(0, None))
    ax.legend()
    return ax


def joint(
    result: Report | Posterior, parameters: tuple[str | int, str | int] = (0, 1), ax: "Axes | None" = None
) -> "Axes":
    """Two parameters' posterior: the regions that hold 50% and 95% if there are no others, or else draws.

    A report adds the ellipses that hold as much of the normal distribution at its estimate.
    """
    posterior = _posterior_of(result)
    pair = [position(parameter, posterior.names) for parameter in parameters]
    if not len(pair) == len(set(pair)) == 2:
        raise ArgumentError(f"A joint plot takes two different parameters, not {parameters!r}.")
    points, ax = posterior.points, axes(ax)
    if len(posterior.names) == 2:
        heights, order = points.log_density.cpu().sort(descending=True)
        ranks = torch.searchsorted(points.weights[0].cpu()[order].cumsum(0), heights.new_tensor([0.999, *_MASSES]))
        x, y = points.points.cpu()[order[: ranks[0]]][:, pair].T
        ax.tricontourf(x, y, heights[: len(x)], heights[[*ranks[1:].tolist(), 0]], colors=["#aecde4", "#5b9bc8"])
        ax.fill([], [], color="#5b9bc8", label="posterior")
    else:
        ax.plot(*posterior.sample(1000)[:, pair].T.cpu(), ".", alpha=0.3, label="posterior")
    if isinstance(result, Report) and result.wald.standard_error[pair].isfinite().all():
        covariance = result.wald.covariance[pair][:, pair]
        ax.plot(*_ellipses(result.mle.theta[pair].cpu(), covariance.cpu()), **_NORMAL)  # type: ignore[arg-type]
    labels = posterior.problem.coordinates.labels
    ax.set_xlabel(labels[pair[0]], parse_math=False)
    ax.set_ylabel(labels[pair[1]], parse_math=False)
    ax.legend()
    return ax


def _ellipses(centre: Tensor, covariance: Tensor) -> Tensor:
    """(2, m): a closed curve for each of the masses, with a NaN after each to lift the pen."""
    angles = torch.linspace(0, 2 * math.pi, 200, dtype=centre.dtype, device="cpu")
    angles = torch.cat([angles, angles.new_tensor([math.nan])])
    circles = [math.sqrt(-2 * math.log(1 - mass)) * torch.stack([angles.cos(), angles.sin()]) for mass in _MASSES]
    return centre[:, None] + torch.linalg.cholesky(covariance) @ torch.cat(circles, 1)


def _posterior_of(result: Report | Posterior) -> Posterior:
    posterior = result.posterior if isinstance(result, Report) else result
    if not isinstance(posterior, Posterior):
        raise ArgumentError(f"This plot takes the result of diagnose or posterior, not a {type(result).__name__}.")
    if not posterior.converged:
        raise ArgumentError(f"The posterior is not reliable, so it is not drawn: {posterior.reason}. Allow more draws.")
    return posterior
