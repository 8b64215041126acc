"""Profile likelihoods, beside the parabolas that the standard errors stand for."""

import math

import numpy as np
import torch

from torchbvm.errors import ArgumentError
from torchbvm.inference.profile import Profile
from torchbvm.plots.canvas import Chosen, Grid, Panels, remark, selection
from torchbvm.plots.labels import label_parameter

_MOST_PROFILES = 12


def profile(result: Profile, parameters: Chosen = None, ax: Panels = None) -> np.ndarray:
    """(k,) axes: the log likelihood below its maximum, for these parameters or up to 12. It takes further climbs."""
    if not isinstance(result, Profile):
        raise ArgumentError(f"This plot takes the result of torchbvm.profile, not a {type(result).__name__}.")
    chosen, title = selection(parameters, result.names, _MOST_PROFILES)
    curves, cutoff = result.curves(chosen), result.cutoff
    grid = Grid(ax, len(chosen), 4, (2.7, 2.3))
    for panel, index, *curve in zip(grid.axes, chosen, *(part.cpu() for part in curves), strict=True):
        theta, height, error = curve
        centre = float(result.mle.theta[index])
        panel.plot(theta, height, color="C0", label="profile log likelihood")
        panel.set(xlim=panel.get_xlim(), ylim=(-1.7 * cutoff, 0.25 * cutoff))
        if error < math.inf:
            z = torch.linspace(-2, 2, 401, dtype=theta.dtype, device="cpu") * math.sqrt(cutoff)
            panel.plot(centre + error * z, -0.5 * z.square(), "--", color="C1", label="quadratic approximation")
        panel.axhline(-cutoff, color="grey", linestyle=":", label=f"{100 * result.level:g}% cutoff")
        panel.plot(centre, 0, "+", color="C1", markersize=8)
        panel.locator_params(nbins=4)
        label_parameter(panel.xaxis, result.mle.problem, index)
        remark(panel, ["not bounded by the data"] if result.open[:, index].any() else [])
    grid.axes[0].set_ylabel("below the maximum")
    grid.caption(title)
    return grid.axes
