"""What every plot needs: axes, and a parameter chosen by name."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from torchbvm.errors import ArgumentError, Error

if TYPE_CHECKING:
    from matplotlib.axes import Axes


def axes(given: "Axes | None") -> "Axes":
    if given is not None:
        return given
    try:
        import matplotlib.pyplot as plt
    except ModuleNotFoundError as error:
        raise Error('Plots need Matplotlib. In the project\'s folder, run: pip install ".[plots]"') from error
    return plt.subplots(layout="constrained")[1]


def position(parameter: str | int, names: Sequence[str]) -> int:
    if isinstance(parameter, str) and parameter in names:
        return names.index(parameter)
    if isinstance(parameter, int) and -len(names) <= parameter < len(names):
        return parameter % len(names)
    raise ArgumentError(f"Unknown parameter {parameter!r}. Give one of {', '.join(names)}, or its index.")
