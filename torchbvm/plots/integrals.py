"""What is known about an integral."""

import math
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from torchbvm.errors import ArgumentError
from torchbvm.plots.canvas import axes, remark
from torchbvm.quadrature.integral import Integral

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_STEPS = 400


def integral(result: Integral, level: float = 0.95, truth: float | None = None, ax: "Axes | None" = None) -> "Axes":
    """An integral's density, with its interval shaded. ``truth`` marks the exact value, if that is known."""
    if not isinstance(result, Integral):
        raise ArgumentError(f"This plot takes the result of quadrature.integrate, not a {type(result).__name__}.")
    lower, upper = result.interval(level).tolist()
    if not math.isfinite(upper - lower):
        raise ArgumentError("These values do not bound the integral, so it has no density. Evaluate more nodes.")
    try:
        truth = None if truth is None else float(truth)
    except (TypeError, ValueError, RuntimeError) as error:
        raise ArgumentError(f"truth is the integral's exact value, so give one number, not {truth!r}.") from error
    ax = axes(ax)
    if upper - lower < 10 * _STEPS * math.ulp(upper):
        remark(ax, ["narrower than rounding can show"])
    else:
        # As wide as the usual interval at least, whatever the level.
        left, right = result.interval(max(level, 0.95)).tolist()
        ax.plot(*_density(result, 1.5 * left - right / 2, 1.5 * right - left / 2), color="C0", label="density")
        shading = {"color": "C0", "alpha": 0.25, "linewidth": 0, "label": f"{100 * level:g}% interval"}
        ax.fill_between(*_density(result, lower, upper), **shading)  # type: ignore[arg-type]
    ax.axvline(float(result.mean), color="C0", linestyle=":", label="mean")
    if truth is not None:
        ax.axvline(truth, color="C1", linestyle="--", label="exact value")
    ax.set(xlabel=f"integral, from {len(result.nodes):,} values", ylabel="density", ylim=(0, None))
    ax.locator_params("x", nbins=4)
    ax.ticklabel_format(axis="x", useOffset=False)
    ax.legend()
    return ax


def _density(result: Integral, lower: float, upper: float) -> tuple[Tensor, Tensor]:
    values = torch.linspace(lower, upper, _STEPS + 1, dtype=torch.float64, device="cpu")
    return values, torch.gradient(result.cdf(values).cpu(), spacing=(values - values[0],))[0]
