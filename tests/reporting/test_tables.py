"""Tables in Markdown, LaTeX and HTML."""

import pickle
import re
from html.parser import HTMLParser

import numpy as np
import pandas as pd
import pytest
from markdown_it import MarkdownIt

import hellingerpm as hpm

SPECIAL_NAMES = [
    "<b>a</b> & b|c",
    "*x* _y_ `z` ~~w~~ [k](l)",
    "50% of $5 #1 {a}^2 \\end",
    "[first]",
]


class CellParser(HTMLParser):
    def __init__(self):
        super().__init__()
        self.rows, self.tags, self.is_in_cell = [], set(), False

    def handle_starttag(self, tag, attrs):
        self.tags.add(tag)
        if tag == "tr":
            self.rows.append([])
        elif tag in ("th", "td"):
            self.rows[-1].append("")
            self.is_in_cell = True

    def handle_endtag(self, tag):
        self.is_in_cell &= tag not in ("th", "td")

    def handle_data(self, data):
        if self.is_in_cell:
            self.rows[-1][-1] += data


def parse_table(results, format="html", **options):
    text, parser = hpm.format_table(results, format, **options), CellParser()
    parser.feed(
        MarkdownIt().enable(["table", "strikethrough"]).render(text)
        if format == "markdown"
        else text
    )
    assert parser.tags <= {
        "table",
        "thead",
        "tbody",
        "tfoot",
        "tr",
        "th",
        "td",
        "caption",
        "p",
        "span",
    }
    return {row[0]: row[1:] for row in parser.rows}


@pytest.fixture(scope="module")
def fit():
    return hpm.Model("stack_loss ~ .", hpm.load_data("stackloss")).fit("mle")


@pytest.mark.parametrize("format", ["markdown", "html"])
def test_results_stand_side_by_side(fit, format):
    reduced = hpm.Model("stack_loss ~ Air_Flow", hpm.load_data("stackloss")).fit("mle")
    results = {"full": fit, "reduced": reduced, "saved": fit.to_datatree()}
    rows = parse_table(results, format, stars=True, labels={"Air_Flow": "Air flow"})
    assert rows[""] == ["full", "reduced", "saved"]
    # Brownlee's regression, as R prints it: 0.7156 (0.1349) and 1.2953 (0.3680).
    assert rows["Air flow"][::2] == ["0.716*** (0.135)", "0.716 (0.135)"]
    assert rows["Water_Temp"][:2] == ["1.295** (0.368)", ""]
    assert rows["Rows"] == ["21"] * 3


def test_intervals_draws_and_extreme_units(fit):
    rows = parse_table([fit, fit.bootstrap(100, random_seed=0)], uncertainty="interval", digits=2)
    assert rows["Air_Flow"][0] == "0.72 [0.43, 1.00]"
    assert rows["Method"] == ["mle", "mle bootstrap"]
    for factor, cell in ((1e5, "71,564 (13,486)"), (1e-12, "7.16e-13 (1.35e-13)")):
        table = hpm.load_data("stackloss").eval(f"stack_loss = stack_loss * {factor}")
        assert parse_table(hpm.Model("stack_loss ~ .", table).fit("mle"))["Air_Flow"] == [cell]


@pytest.mark.parametrize("format", ["markdown", "html"])
def test_names_remain_text(fit, format):
    rows = parse_table(dict.fromkeys(SPECIAL_NAMES, fit), format)
    assert rows[""] == SPECIAL_NAMES


def test_latex_has_no_unescaped_special_character():
    frame = pd.DataFrame({"p_value": [1e-9, 0.5, np.nan, 1.0], "a_b": -1.5}, SPECIAL_NAMES)
    lines = hpm.format_table(frame, "latex").splitlines()
    assert (lines[0], lines[-1]) == (r"\begin{tabular}{lrr}", r"\end{tabular}")
    rows = [line for line in lines if line.endswith(r"\\")]
    assert len(rows) == 5 and rows[-1].startswith("{}[first]")
    for row in rows:
        remainder = re.sub(r"\\[&%$#_{}]|\\text[a-z]+\{\}|\$-\$|^\{\}|\\\\$", "", row)
        assert re.findall(r"[\\&%$#_{}~^<>|]", remainder) == ["&", "&"]


def test_dataframes_are_written_with_their_index(fit):
    rows = parse_table(fit.estimate_marginal_effects(at={"Air_Flow": 60}, adjust="none"))
    assert rows["effect"][:3] == ["Air_Flow", "estimate", "se"]
    assert rows["Water_Temp"] == ["60", "1.295", "0.368", "0.519", "2.072", "3.52", "17", "0.0026"]


def test_table_is_a_string_that_a_notebook_renders(fit):
    table = pickle.loads(pickle.dumps(hpm.format_table(fit, "latex")))
    assert isinstance(table, str) and table._repr_html_() == hpm.format_table(fit, "html")


@pytest.mark.parametrize(
    ("options", "message"),
    [({"format": "word"}, "format must be"), ({"labels": {"air": "Air"}}, "labels has 'air'")],
)
def test_invalid_options_are_refused(fit, options, message):
    with pytest.raises(ValueError, match=message):
        hpm.format_table(fit, **options)
