"""Plain-text tables, lists and numbers."""

import math
import textwrap
from collections.abc import Iterable, Sequence

WIDTH = 110


def table(rows: Sequence[Sequence[str]]) -> str:
    """The first row is the heading. The first column is aligned left, and the others right."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ["  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]) for row in rows]
    return "\n".join([lines[0], "-" * len(lines[0]), *map(str.rstrip, lines[1:])])


def paragraph(text: str, label: str = "") -> str:
    """Wrapped, with the lines after the first indented past the label."""
    wrapper = textwrap.TextWrapper(WIDTH, label, " " * len(label), break_long_words=False, break_on_hyphens=False)
    return wrapper.fill(text)


def numbered(items: Iterable[str]) -> str:
    return "\n".join(paragraph(item, f"[{number}] ") for number, item in enumerate(items, 1))


def listed(names: Sequence[str], most: int = 4) -> str:
    """As in "a, b and c", or "a, b, c and 7 more"."""
    if len(names) > most:
        names = [*names[: most - 1], f"{len(names) - most + 1} more"]
    return " and ".join([", ".join(names[:-1]), names[-1]]) if len(names) > 1 else "".join(names)


def rounded(value: float, error: float, least: int = 2) -> str:
    """With the digits that reach the error's second, and at least ``least`` of them."""
    digits = least
    if value and math.isfinite(value) and 0 < error < math.inf:
        digits = min(12, max(least, math.floor(math.log10(abs(value))) - math.floor(math.log10(error)) + 2))
    text = f"{value:#.{digits}g}"
    if "e+" in text and abs(value) < 1e6:
        return f"{float(text):.0f}"
    return text.removesuffix(".").replace(".e", "e")


def interval(ends: Sequence[float] | None) -> str:
    """With the digits that reach a fiftieth of its width, which is how well a quantile is known."""
    if ends is None or any(map(math.isnan, ends)):
        return "-"
    return f"[{', '.join(rounded(end, (ends[1] - ends[0]) / 2) for end in ends)}]"


def with_error(value: float, error: float) -> tuple[str, str]:
    """The value down to the error's first digit, though with at most five digits, and the error to one digit."""
    error = float(f"{error:.0e}")
    size = max(abs(value), error)
    if not 0 < size < math.inf:
        return f"{value:g}", f"{error:g}"
    place = math.floor(math.log10(max(error, 1e-4 * size)))
    if not -7 < place < 3:
        return rounded(value, 10.0 ** (place + 1), 1), f"{error:g}"
    return f"{round(value, -place):.{max(0, -place)}f}", f"{error:g}"
