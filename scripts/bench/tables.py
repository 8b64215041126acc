"""Markdown tables."""

from collections.abc import Iterable, Mapping

type Row = Mapping[str, object]


def print_table(title: str, rows: Iterable[Row]) -> None:
    """The columns are the rows' keys in order of appearance. A row that lacks one gets a dash."""
    if not (rows := list(rows)):
        return
    columns = list(dict.fromkeys(column for row in rows for column in row))
    lines = [columns, ["---"] * len(columns), *([_cell(row.get(column, "–")) for column in columns] for row in rows)]
    print(f"\n### {title}\n", *(f"| {' | '.join(line)} |" for line in lines), sep="\n", flush=True)


def _cell(value: object) -> str:
    if isinstance(value, float):
        return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"
    return f"{value:,}" if isinstance(value, int) else str(value)
