"""Lays a table out for a terminal."""

from collections.abc import Callable, Sequence


def format_table(rows: Sequence[Sequence[str]], left_columns: int | None = None) -> str:
    """Aligns the first `left_columns` to the left, by default all, and the others to the right."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    left = len(widths) if left_columns is None else left_columns
    lines = ([*map(str.ljust, row[:left], widths), *map(str.rjust, row[left:], widths[left:])] for row in rows)
    return "\n".join("  ".join(cells).rstrip() for cells in lines)


def without_empty_columns(rows: Sequence[dict[str, str]]) -> list[list[str]]:
    """Returns the header and the rows. A column that has only dashes is left out."""
    names = [name for name in rows[0] if any(row[name] != "-" for row in rows)]
    return [names, *([row[name] for name in names] for row in rows)]


def or_dash(value: float | None, form: str | Callable[[float], str]) -> str:
    """Formats a figure that may be missing, by a format specification or a function."""
    if value is None:
        return "-"
    return form(value) if callable(form) else format(value, form)
