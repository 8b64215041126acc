"""A simulation's averages against the sample size."""

from typing import TYPE_CHECKING

import torch

from torchbvm.errors import ArgumentError
from torchbvm.plots.canvas import axes, position
from torchbvm.plots.labels import set_label, short_names
from torchbvm.studies.simulation import Simulation

if TYPE_CHECKING:
    from matplotlib.axes import Axes


def trend(
    study: Simulation, name: str, parameter: str | int = 0, label: str | None = None, ax: "Axes | None" = None
) -> "Axes":
    """A statistic's average in a band of 95% intervals. ``parameter`` matters if each has its own value of it."""
    if not isinstance(study, Simulation):
        raise ArgumentError(f"This plot takes the result of simulate, not a {type(study).__name__}.")
    curves, title = torch.cat([study.average(name)[None], study.interval(name)]).cpu(), name
    if curves.dim() == 3:
        index = position(parameter, study.names)
        curves, title = curves[..., index], f"{name} of {short_names(study.names)[index]}"
    sizes, order = torch.tensor(study.sizes, device="cpu").sort()
    (average, lower, upper), ax = curves[:, order], axes(ax)
    (line,) = ax.plot(sizes, average, "o-", label=label)
    ax.fill_between(sizes, lower, upper, color=line.get_color(), alpha=0.2, linewidth=0)
    ax.set(xscale="log", xlabel="n")
    ax.set_xticks(sizes.tolist(), map(str, sizes.tolist()))
    ax.set_xticks([], minor=True)
    set_label(ax.yaxis, title)
    if label is not None:
        for text in ax.legend().get_texts():
            text.set_parse_math(False)
    return ax
