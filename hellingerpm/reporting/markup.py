"""Tables in Markdown, LaTeX and HTML, in which every cell is plain text."""

import re
from collections.abc import Callable, Sequence
from html import escape
from typing import NamedTuple

from hellingerpm.results.report import escape_html

type Rows = Sequence[Sequence[str]]

_LATEX_ESCAPES = str.maketrans(
    {character: f"\\{character}" for character in "&%$#_{}"}
    | {
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
        "`": r"\textasciigrave{}",
        "²": r"\textsuperscript{2}",
    }
)
# An underscore inside a word is not emphasis, and a bracket starts a link only before these.
_MARKDOWN_SPECIALS = re.compile(r"[\\`*|$~]|(?<![^\W_])_|_(?![^\W_])|\](?=[(\[])|\[(?=\^)")


class TextTable(NamedTuple):
    """A header, the rows of the body and of the footer, and a note below the table.

    Attributes
    ----------
    label_count
        The number of leading columns that hold labels, and are aligned to the left.
    """

    header: Sequence[str]
    body: Rows
    footer: Rows = ()
    note: str = ""
    label_count: int = 1


def render_markdown(table: TextTable) -> str:
    """Return a pipe table."""
    header, *rows = _pad_cells(table, _escape_markdown)
    rule = [
        ":" + "-" * (len(cell) - 1) if index < table.label_count else "-" * (len(cell) - 1) + ":"
        for index, cell in enumerate(header)
    ]
    lines = [f"| {' | '.join(row)} |" for row in (header, rule, *rows)]
    return "\n".join(lines + ["", _escape_markdown(table.note)] * bool(table.note))


def render_latex(table: TextTable) -> str:
    """Return a `tabular` environment, which needs no package."""
    header, *rows = (f"{' & '.join(row)} \\\\" for row in _pad_cells(table, _escape_latex))
    body, footer = rows[: len(table.body)], rows[len(table.body) :]
    column_count = len(table.header)
    lines = [
        f"\\begin{{tabular}}{{{('l' * table.label_count).ljust(column_count, 'r')}}}",
        *(line for block in ([header], body, footer) if block for line in (r"\hline", *block)),
        r"\hline",
    ]
    if table.note:
        note = _escape_latex(table.note)
        lines.append(f"\\multicolumn{{{column_count}}}{{l}}{{\\footnotesize {note}}} \\\\")
    return "\n".join([*lines, r"\end{tabular}"])


def render_html(table: TextTable) -> str:
    """Return a `table` element."""

    def render_rows(tag: str, rows: Rows, heading_count: int) -> list[str]:
        lines = []
        for row in rows:
            cells = []
            for index, cell in enumerate(row):
                name = "th" if index < heading_count else "td"
                side = "left" if index < table.label_count else "right"
                cells.append(f'<{name} style="text-align: {side}">{escape_html(cell)}</{name}>')
            lines.append(f"<tr>{''.join(cells)}</tr>")
        return [f"<{tag}>", *lines, f"</{tag}>"] if lines else []

    caption = f'<caption style="caption-side: bottom">{escape_html(table.note)}</caption>'
    return "\n".join(
        [
            '<table class="tex2jax_ignore mathjax_ignore">',
            *[caption] * bool(table.note),
            *render_rows("thead", [table.header], len(table.header)),
            *render_rows("tbody", table.body, table.label_count),
            *render_rows("tfoot", table.footer, table.label_count),
            "</table>",
        ]
    )


RENDERERS = {"markdown": render_markdown, "latex": render_latex, "html": render_html}


def _pad_cells(table: TextTable, escape_text: Callable[[str], str]) -> list[list[str]]:
    """Return the header, the body and the footer, escaped and with columns of equal width."""
    rows = [list(map(escape_text, row)) for row in (table.header, *table.body, *table.footer)]
    widths = [max(3, *map(len, column)) for column in zip(*rows)]
    return [
        [
            cell.ljust(width) if index < table.label_count else cell.rjust(width)
            for index, (cell, width) in enumerate(zip(row, widths))
        ]
        for row in rows
    ]


def _escape_markdown(text: str) -> str:
    return escape(_MARKDOWN_SPECIALS.sub(r"\\\g<0>", " ".join(text.split())), quote=False)


def _escape_latex(text: str) -> str:
    text = " ".join(text.split()).translate(_LATEX_ESCAPES)
    # After the line break of the previous row, a bracket or a star would be its argument.
    text = "{}" * text.startswith(("[", "*")) + text
    return re.sub(r"(?<![\w.])-(?=\d)", "$-$", text).replace("--", "-{}-")
