"""Render tables that drop optional columns when the width is insufficient."""

from collections.abc import Callable
from typing import NamedTuple

from losspath_tui.canvas.line import Line, Span, align_left, apply_style, fit_line, measure_text

type TableCell = str | Span | Callable[[int], Line]
"""The content of a table cell. A callable receives the width of its column."""


class Column(NamedTuple):
    """The specification of a table column.

    `align` is ">" for right-aligned numbers, which are never truncated, "<" for left-aligned text,
    or "*" to expand into the remaining width. Columns with a positive `drop_priority` may be
    dropped, highest first.
    """

    title: str
    width: int
    align: str = ">"
    drop_priority: int = 0


def get_name_column_width(names: list[str], table_width: int) -> int:
    """Return the width of a column of `names`, limited to about a quarter of `table_width`."""
    return min(max([5, *map(measure_text, names)]), max(7, table_width // 4))


class Table:
    """A layout of `columns` in `width` cells; a "*" column grows up to `max_bar_width`."""

    def __init__(self, columns: list[Column], width: int, max_bar_width: int = 81) -> None:
        self.width = width
        self.columns = dict(enumerate(columns))
        remaining_width = width - 1 - sum(column.width + 1 for column in columns)
        while remaining_width < 0:
            index = max(self.columns, key=lambda index: columns[index].drop_priority)
            if not columns[index].drop_priority:
                break
            remaining_width += self.columns.pop(index).width + 1
        for index, column in self.columns.items():
            if column.align == "*":
                expanded_width = min(max_bar_width, column.width + max(0, remaining_width))
                self.columns[index] = column._replace(width=expanded_width)

    def render_header(self) -> Line:
        """Render the titles of the visible columns."""
        return self.render_row(
            [
                Span(self.columns[index].title if index in self.columns else "", "dim")
                for index in range(max(self.columns) + 1)
            ]
        )

    def render_row(
        self, entries: list[TableCell], row: int | None = None, selected: bool = False
    ) -> Line:
        """Render one row from `entries`, which has an item per column, including dropped ones.

        If the index `row` is provided, the line is fitted to the table width and is clickable.
        """
        line = [Span("▸" if selected else " ", "accent")]
        for index, column in self.columns.items():
            entry = entries[index]
            if callable(entry):
                line += [Span(" "), *entry(column.width)]
            else:
                text, style = (entry, "") if isinstance(entry, str) else entry[:2]
                text = (
                    text.rjust(column.width)
                    if column.align == ">"
                    else align_left(text, column.width)
                )
                line.append(Span(" " + text, style))
        if row is None:
            return line
        return apply_style(fit_line(line, self.width), "selected" if selected else "", ("row", row))
