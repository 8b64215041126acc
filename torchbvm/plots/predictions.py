"""Predictions with the hyperparameters taken as known, beside those with them integrated out."""

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from torchbvm.diagnostics import Report
from torchbvm.errors import ArgumentError, require_level
from torchbvm.inference.mle import mle
from torchbvm.inference.posterior import COMPONENTS, Posterior
from torchbvm.inference.prediction import kriging_of, predict
from torchbvm.model.new_inputs import checked_inputs
from torchbvm.plots.canvas import axes
from torchbvm.plots.densities import posterior_of

if TYPE_CHECKING:
    from matplotlib.axes import Axes


def bands(
    result: Report | Posterior,
    x: Any,
    observation_noise: bool | Tensor = False,
    level: float = 0.95,
    output: int = 0,
    ax: "Axes | None" = None,
) -> "Axes":
    """The plug-in and the fully Bayesian prediction at the inputs ``x`` (m, d), with any data that lie on their line.

    Args:
        x: as for `predict`. They are drawn against the one column that varies, or else in order.
        output: which to draw, if the model has several or is a batch.
    """
    require_level(level)
    posterior = posterior_of(result)
    plug_in = predict(result.mle if isinstance(result, Report) else mle(posterior.problem), x, observation_noise)
    full, kriging = predict(posterior, x, observation_noise), kriging_of(posterior, COMPONENTS, strict=True)
    process, outcomes = kriging.process, kriging.outcomes
    targets = outcomes.by_point(process.targets)
    # BoTorch repeats the inputs for each output.
    given, own = (
        [part.select(-3, 0) if part.dim() > targets.dim() else part for part in inputs]
        for inputs in (checked_inputs(x, process), process.observed_inputs)
    )
    targets = outcomes.to_user(targets, own[0])
    count = targets[..., 0, :].numel()
    if type(output) is not int or not 0 <= output < count:
        raise ArgumentError(f"output must be an integer from 0 to {count - 1} for this model, not {output!r}.")

    def of_output(values: Tensor) -> Tensor:
        """(..., rows, t), where the batch and t may be 1, to (rows,)."""
        return values.mT.expand(*targets.shape[:-2], targets.shape[-1], -1).flatten(0, -2)[output].detach().cpu()

    points, known = (
        torch.stack([of_output(column) for part in inputs for column in part.double().split(1, -1)], 1)
        for inputs in (given, own)
    )
    varying = (points != points[0]).any(0)
    ax = axes(ax)
    if varying.sum() == 1:
        along, order = points[:, varying][:, 0].sort()
        ax.set_xlabel("x" if len(varying) == 1 else f"x[{int(varying.nonzero())}]")
        shown = ((known >= points.amin(0)) & (known <= points.amax(0))).all(1)
        if shown.any():
            ax.plot(known[shown][:, varying], of_output(targets)[shown], ".", color="0.35", zorder=3, label="data")
    else:
        along = order = torch.arange(len(points), device="cpu")
        ax.set_xlabel("row of x")

    for prediction, name, colour, fill in ((full, "fully Bayesian", "C0", 0.25), (plug_in, "plug-in", "C1", 0.0)):
        curves = (prediction.mean, *prediction.interval(level))
        mean, lower, upper = (of_output(curve[..., None] if outcomes.single else curve)[order] for curve in curves)
        ax.plot(along, mean, "-" if fill else "--", color=colour, label=f"_{name} mean")
        band = ax.fill_between(along, lower, upper, label=f"{name}, {100 * level:g}%")
        band.set(facecolor=(colour, fill), edgecolor="none" if fill else colour)
    ax.set_ylabel("latent function" if observation_noise is False else "new observation")
    ax.margins(x=0)
    ax.legend(fontsize="small")
    return ax
