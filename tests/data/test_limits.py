"""A design that is too wide is refused before it is built."""

import tracemalloc

import numpy as np
import pandas as pd
import pytest

import hellingerpm as hpm
from hellingerpm.data import limits
from hellingerpm.data.rows import read_formula_data

ROW_COUNT = 20_000


@pytest.fixture(scope="module")
def data():
    rng = np.random.default_rng(0)
    level_counts = {"a": 100, "b": 100, "c": 1500, "d": 1500, "e": 3, "f": 4}
    factors = {name: rng.integers(count, size=ROW_COUNT) for name, count in level_counts.items()}
    return pd.DataFrame(factors | {name: rng.normal(size=ROW_COUNT) for name in "xy"})


@pytest.mark.parametrize(
    "formula",
    [
        "y ~ C(a)*C(b)",
        "y ~ C(c) + C(d)",
        "y ~ C(c)*x",
        "y ~ C(100*a + b)",
        "y ~ C(a):bs(x, df=30)",
        "y ~ C(a, Sum):C(b):C(c)",
    ],
)
def test_wide_formula_is_refused_without_allocating_the_design(formula, data):
    hpm.Model("y ~ C(e):bs(x, df=4)", data[:200])
    tracemalloc.start()
    try:
        with pytest.raises(ValueError, match=r"^The design has [\d,]+ columns; the limit is 2,000"):
            hpm.Model(formula, data)
        peak_bytes = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak_bytes < 8 * ROW_COUNT * 200


@pytest.mark.parametrize(
    "formula",
    [
        "y ~ C(e)*x",
        "y ~ C(e)*C(f)",
        "y ~ 0 + C(e):C(f)",
        "y ~ C(e + f) + poly(x, 3)",
        "y ~ C(e)*bs(x, df=5, include_intercept=True)",
    ],
)
def test_column_count_is_exact(formula, data, monkeypatch):
    column_count = read_formula_data(formula, data[:500], {}, {}).X.shape[1]
    monkeypatch.setattr(limits, "MAX_COLUMNS", column_count - 1)
    with pytest.raises(limits.DesignSizeError, match=f"has {column_count} columns"):
        read_formula_data(formula, data[:500], {}, {})
