"""What every plot needs: axes, alone or in a grid, and parameters chosen by name."""

import importlib
import math
from collections.abc import Iterable, Sequence
from types import ModuleType
from typing import TYPE_CHECKING, Any

import numpy as np
from torch import Tensor

from torchbvm.errors import ArgumentError, needing

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

type Parameter = str | int
type Chosen = Parameter | Iterable[Parameter] | None
type Panels = Figure | Axes | Sequence[Axes] | np.ndarray | None  # an empty figure to fill, or axes for each panel

_LEAST_WIDTH = 5.5  # inches, for a grid's title and legend


def matplotlib_module(name: str) -> ModuleType:
    with needing("plots", "Matplotlib"):
        return importlib.import_module(f"matplotlib.{name}")


def axes(given: "Axes | None") -> "Axes":
    if given is None:
        return matplotlib_module("pyplot").subplots(layout="constrained")[1]
    if not isinstance(given, matplotlib_module("axes").Axes):
        raise ArgumentError(f"ax= takes one Matplotlib Axes, not a {type(given).__name__}.")
    return given


class Grid:
    """``count`` axes in rows of up to ``columns``, each about ``size`` inches if they are made here."""

    def __init__(self, given: Panels, count: int, columns: int, size: tuple[float, float]) -> None:
        figure: Any = matplotlib_module("pyplot").figure() if given is None else None
        if isinstance(given, matplotlib_module("figure").Figure) and not given.axes:
            figure = given
        if figure is None:
            self.axes = np.array(given, dtype=object).ravel()
            if len(self.axes) != count or not all(isinstance(ax, matplotlib_module("axes").Axes) for ax in self.axes):
                raise ArgumentError(f"This plot has {count} panels. Give ax= that many axes, or an empty Figure.")
            return
        rows = math.ceil(count / columns)
        columns = math.ceil(count / rows)
        figure.set_layout_engine("constrained")
        figure.set_size_inches(max(_LEAST_WIDTH, columns * size[0]), rows * size[1] + 0.6)
        cells = figure.add_gridspec(rows, columns)
        self.axes = np.array([figure.add_subplot(cells[index]) for index in range(count)])

    def caption(self, title: str) -> None:
        """One legend for all the panels. It and a title go around them only if their figure can make room."""
        entries = {
            label: handle for ax in self.axes for handle, label in zip(*ax.get_legend_handles_labels(), strict=True)
        }
        figure = self.axes[0].get_figure(root=False)
        if set(figure.axes) != set(self.axes) or figure.legends or not figure.get_constrained_layout():
            if entries:
                self.axes[0].legend(entries.values(), entries, fontsize="x-small")
            return
        if title and not figure.get_suptitle():
            figure.suptitle(title, fontsize="medium", wrap=True)
        if entries:
            figure.legend(
                entries.values(), entries, loc="outside lower center", ncols=4, frameon=False, fontsize="small"
            )


def remark(ax: "Axes", lines: Iterable[str]) -> None:
    """At the top of the axes, which should leave room for it."""
    if text := "\n".join(lines):
        ax.text(0.98, 0.97, text, transform=ax.transAxes, ha="right", va="top", fontsize="x-small")


def position(parameter: Parameter, names: Sequence[str]) -> int:
    if isinstance(parameter, str) and parameter in names:
        return names.index(parameter)
    if isinstance(parameter, int) and -len(names) <= parameter < len(names):
        return parameter % len(names)
    raise ArgumentError(f"Unknown parameter {parameter!r}. Give one of {', '.join(names)}, or its index.")


def selection(
    parameters: Chosen, names: Sequence[str], most: int, least: tuple[Tensor, str] | None = None
) -> tuple[list[int], str]:
    """The indices to draw, and a title that owns up to any left out.

    Unless the user chooses, they are all, or the first ``most``, or those with the ``least`` of a named score (p,).
    """
    if parameters is not None:
        several = isinstance(parameters, Iterable) and not isinstance(parameters, str)
        chosen = [position(each, names) for each in (parameters if several else [parameters])]  # type: ignore
        if not chosen or len(set(chosen)) < len(chosen):
            raise ArgumentError(f"Give one or more different parameters, not {parameters!r}.")
        return chosen, ""
    if len(names) <= most:
        return list(range(len(names))), ""
    if least is None:
        return list(range(most)), f"The first {most} of {len(names)} parameters"
    chosen = least[0].nan_to_num(math.inf).argsort(stable=True)[:most].tolist()
    return sorted(chosen), f"The {most} of {len(names)} parameters with the least {least[1]}"
