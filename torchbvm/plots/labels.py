"""Parameters' names, made to fit their axes."""

import re
import textwrap
from collections.abc import Sequence
from typing import TYPE_CHECKING

from torchbvm.model.problem import Problem

if TYPE_CHECKING:
    from matplotlib.axis import Axis

_CHARACTER = 0.62  # its width, over the font's size
_MOST_LINES = 4


def label_parameter(axis: "Axis", problem: Problem, index: int) -> None:
    """With its short name, in the problem's coordinates."""
    names = problem.names
    before, _, after = problem.coordinates.labels[index].rpartition(names[index])
    set_label(axis, before + short_names(names)[index] + after)


def set_label(axis: "Axis", text: str) -> None:
    """As plain text, on as many lines as the axis needs."""
    box = axis.axes.bbox
    inches = (box.width if axis is axis.axes.xaxis else box.height) / axis.axes.figure.dpi
    width = max(16, int(72 * inches / (_CHARACTER * axis.label.get_fontproperties().get_size_in_points())))
    axis.set_label_text(_wrapped(text, width), parse_math=False, usetex=False)


def short_names(names: Sequence[str]) -> list[str]:
    """Each name's last part, after only those modules that set it apart from others that end alike."""
    paths = [re.split(r"\.(?!\d+\.)", name) for name in names]  # "kernels.0" is one module
    endings = [path[-1].partition("[")[0] for path in paths]
    short = []
    for path, ending in zip(paths, endings, strict=True):
        alike = [other[:-1] for other, its in zip(paths, endings, strict=True) if its == ending]
        modules = [part for i, part in enumerate(path[:-1]) if any(other[i : i + 1] != [part] for other in alike)]
        short.append(".".join([*modules, path[-1]]))
    return short


def _wrapped(text: str, width: int) -> str:
    lines = [""]
    for word in re.split(r"(?<=[ ._])(?!\d)", text):
        for piece in textwrap.wrap(word, width, drop_whitespace=False):
            if len(lines[-1] + piece) > width:
                lines.append("")
            lines[-1] += piece
    if len(lines) > _MOST_LINES:
        lines[1 : 2 - _MOST_LINES] = ["…"]
    return "\n".join(map(str.strip, lines))
