"""Text columns as spreadsheets and CSV readers produce them."""

import re

import numpy as np
import polars as pl
import pytest

from hellingerpm import Model

pytestmark = pytest.mark.containers
BUILDERS = {
    "predictor": lambda t: Model("y ~ x", t),
    "response": lambda t: Model("x ~ y", t),
    "offset": lambda t: Model("y ~ z", t, offset="x"),
    "frame": lambda t: Model.from_arrays(t[["z", "x"]], t.y),
    "matrix": lambda t: Model.from_arrays(t[["z", "x"]].to_numpy(), t.y),
    "sample": lambda t: Model.from_sample(t.x),
    "list": lambda t: Model.from_sample(t.x.tolist()),
    "polars": lambda t: Model.from_sample(pl.Series(t.x.tolist())),
    "new rows": lambda t: Model("y ~ x", t.assign(x=t.z)).fit().predict(t),
}


def replace_cell(column, value, index=37):
    return column.astype(object).where(column.index != index, value)


@pytest.mark.parametrize("build_model", BUILDERS.values(), ids=BUILDERS)
@pytest.mark.parametrize("cell", ["#DIV/0!", "<0.01", "1,234.5", "\N{MINUS SIGN}2"])
def test_error_names_the_cell_that_is_not_a_number(table, build_model, cell):
    with pytest.raises((TypeError, ValueError), match=re.escape(f"{cell!r} in row 37")):
        build_model(table.assign(x=replace_cell(table.x.astype(str), cell)))


def test_error_names_the_row_label_among_many_distinct_values():
    x = [*map(str, range(5000)), "n.d."]
    with pytest.raises(ValueError, match="'n.d.' in row 5000"):
        Model("y ~ x", {"x": x, "y": np.arange(5001)})


def test_error_names_the_cell_that_is_not_a_date(table):
    text = table.assign(date=replace_cell(table.date.astype(str), "unknown"))
    with pytest.raises(ValueError, match="'unknown' in row 37"):
        Model("y ~ date", text)
    with pytest.raises(TypeError, match="'unknown' in row 37"):
        Model("y ~ date", table).fit().predict(text)


@pytest.mark.parametrize("cell", ["a\N{NO-BREAK SPACE}", "\N{ZERO WIDTH NO-BREAK SPACE}a"])
def test_error_names_the_row_of_a_level_with_an_invisible_character(table, cell):
    with pytest.raises(ValueError, match=r"differ only in spelling.* rows \d+ and 37"):
        Model("y ~ g", table.assign(g=replace_cell(table.g, cell)))


@pytest.mark.parametrize("blank", ["   ", "\t", "\N{NO-BREAK SPACE}"])
def test_whitespace_is_a_missing_value(table, blank):
    with pytest.warns(UserWarning, match=r"'g' \(row 37\)"):
        Model("y ~ g", table.assign(g=replace_cell(table.g, blank)))
