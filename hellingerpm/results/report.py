"""Reports rendered as plain text in a terminal and as HTML in a notebook."""

from collections.abc import Mapping, Sequence
from html import escape
from math import inf, log10
from textwrap import fill
from typing import Self

_MAX_TABLE_ROWS = 40
# From this magnitude on, numbers are written with an exponent.
MAX_POSITIONAL = 1e15


class Report(str):
    """A title, named fields, a table whose first row is its header, and notes."""

    parts: tuple[str, Mapping[str, str], Sequence[Sequence[str]], Sequence[str]]

    def __new__(
        cls,
        title: str,
        fields: Mapping[str, str],
        table: Sequence[Sequence[str]],
        notes: Sequence[str] = (),
    ) -> Self:
        """Render the plain text."""
        omitted_count = len(table) - 1 - _MAX_TABLE_ROWS
        if omitted_count > 1:
            ellipsis_row = [f"... {omitted_count:,} more"] + [""] * (len(table[0]) - 1)
            table = [*table[: _MAX_TABLE_ROWS - 4], ellipsis_row, *table[-5:]]
        name_width = max(map(len, fields), default=0) + 1
        lines = [title, *(f"{name + ':':{name_width}} {value}" for name, value in fields.items())]
        if len(table) > 1:
            label_width, *widths = (max(map(len, column)) for column in zip(*table))
            lines += [""] + [
                "  ".join([row[0].ljust(label_width), *map(str.rjust, row[1:], widths)]).rstrip()
                for row in table
            ]
        if notes:
            lines += ["", *(fill(note, 100) for note in notes)]
        report = super().__new__(cls, "\n".join(lines))
        report.parts = title, fields, table, notes
        return report

    def __reduce__(self) -> tuple:
        return Report, self.parts

    def __repr__(self) -> str:
        return str(self)

    def _repr_html_(self) -> str:
        title, fields, table, notes = self.parts
        items = "".join(
            f"<br><b>{escape_html(name)}:</b> {escape_html(value)}"
            for name, value in fields.items()
        )
        html = f"<p><strong>{escape_html(title)}</strong>{items}</p>"
        if len(table) > 1:
            head = "".join(f"<th>{escape_html(cell)}</th>" for cell in table[0])
            cells = [
                "".join(f"<td>{escape_html(cell)}</td>" for cell in row[1:]) for row in table[1:]
            ]
            body = "".join(
                f"<tr><th>{escape_html(row[0])}</th>{row_cells}</tr>"
                for row, row_cells in zip(table[1:], cells)
            )
            html += f"<table><thead><tr>{head}</tr></thead><tbody>{body}</tbody></table>"
        html += "".join(f"<p>{escape_html(note)}</p>" for note in notes)
        return f'<div class="tex2jax_ignore mathjax_ignore">{html}</div>'


def format_significant(value: float, standard_error: float = 0.0) -> str:
    """Format with 4 significant digits, or up to 12 if needed to resolve `standard_error`."""
    digits = 4
    if 0 < standard_error < abs(value) < inf:
        digits = min(max(int(log10(abs(value)) - log10(standard_error) + 3), 4), 12)
    text = f"{value:,.{digits}g}"
    if "e+" in text and abs(value) < MAX_POSITIONAL:
        return f"{float(text):,.0f}"
    return text


def format_p_value(p_value: float) -> str:
    """Format with four decimals, or as an upper bound."""
    return "<0.0001" if p_value < 1e-4 else f"{p_value:.4f}"


def escape_html(text: str) -> str:
    """Escape `text`, so that neither a browser nor MathJax interprets it."""
    # MathJax treats text between two dollar signs in one text node as LaTeX.
    return escape(text).replace("$", "<span>$</span>")
