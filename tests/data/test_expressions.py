"""Formula expressions of boolean, integer and categorical columns, against formulaic."""

import pickle

import formulaic
import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose

from hellingerpm import Model
from hellingerpm.data.rows import read_formula_data

pytestmark = pytest.mark.containers
SIZES = ["xs", "s", "m", "l"]
CONTEXT = {"slopes": np.array([0.5, 2.0, 7.0]), "cube": lambda values: np.asarray(values) ** 3}


@pytest.fixture
def typed(table):
    sizes = table.g.map({"a": "s", "b": "m", "c": "l"})
    return table.assign(
        a=table.x > 0,
        b=table.z > 2,
        size=pd.Categorical(sizes, SIZES, ordered=True),
        count=10**7 * (table.k + 1),
        serial=2**60 + table.index,
        byte=(100 + table.k).astype("int8"),
    )


def read_design(terms, data):
    model_data = read_formula_data(f"y ~ 0 + {terms}", data, CONTEXT, {})
    return model_data.X, model_data.predictors


@pytest.mark.parametrize(
    "terms",
    [
        "I(a & b) + I(a | ~b) + I(a ^ b):x + a",
        "I(a + b)",
        "I(-a)",
        "x.where(a, 0) + np.where(b, x, z)",
        "center(a & b) + scale(k & 1) + bs(x.where(a, 0), df=4)",
        "C(a & b)",
        "C(k & 1):x",
        "I(size > 's') + I(size <= 'm'):x",
        "I((size > 'xs') * x)",
        "I(size.cat.codes)",
        "I(g > 'a') + g.str.count('b')",
        "g.map({'a': 1, 'b': 5, 'c': 2})",
        "C(g + g)",
        "I(k // 2) + I(k % 2)",
        "I(slopes[k])",
        "I(k.astype(str) == '1')",
        "I(count.astype(str).str.len())",
        "I(serial % 7)",
        "I(serial - 2**60)",
        "I((a & b).map(lambda v: 2 * v)):x",
        "I(`a` & Q('b'))",
    ],
)
def test_values_and_labels_match_formulaic_on_fitted_and_new_rows(typed, terms):
    expected = formulaic.model_matrix(f"0 + {terms}", typed, context=CONTEXT)
    X, predictors = read_design(terms, typed)
    assert predictors.terms == list(expected.columns)
    assert_allclose(X, expected.to_numpy(float))
    restored = pickle.loads(pickle.dumps(predictors))
    for rows in ([9], [7, 3, 50]):
        assert_allclose(restored.build_design(typed.iloc[rows])[0], X[rows])


@pytest.mark.parametrize(
    "terms",
    [
        "I(count**3)",
        "I(count**3) + I(k & 1)",
        "cube(count)",
        "I(count**3 * (a & b))",
        "I(count**-1 * (a & b))",
        "poly(count, 3, raw=True)",
        "count:I(count * count):C(g)",
        "I(byte * byte) + center(np.log(byte))",
        "center((k + 1)**-2)",
    ],
)
def test_integer_arithmetic_neither_overflows_nor_rejects_negative_powers(typed, terms):
    floats = typed.astype(
        {"count": float, "byte": float} | ({} if "k &" in terms else {"k": float})
    )
    expected = formulaic.model_matrix(f"0 + {terms}", floats, context=CONTEXT)
    assert_allclose(read_design(terms, typed)[0], expected.to_numpy(float), atol=1e-14)


def test_booleans_are_subtracted_as_zero_and_one(typed):
    assert_allclose(read_design("I(a - b)", typed)[0][:, 0], 1.0 * typed.a - typed.b)


@pytest.mark.parametrize(
    ("terms", "expected"),
    [
        ("C(k // 2)", ["C(k // 2)[0.0]", "C(k // 2)[1.0]"]),
        ("C(a) + x:a", ["C(a)[0.0]", "C(a)[1.0]", "x:a"]),
        (
            "C(size) + I(size > 's'):x",
            ["C(size)[s]", "C(size)[m]", "C(size)[l]", "I(size > 's'):x"],
        ),
    ],
)
def test_factor_labels_are_the_observed_levels_with_numbers_as_floats(typed, terms, expected):
    assert read_design(terms, typed)[1].terms == expected


@pytest.mark.parametrize(
    "convert",
    [
        lambda t: t.convert_dtypes(),
        lambda t: t.convert_dtypes(dtype_backend="pyarrow"),
        lambda t: t.astype({"a": object, "b": object, "k": object}),
        lambda t: pl.from_pandas(t.astype({"size": str})).cast({"size": pl.Enum(SIZES)}),
    ],
)
def test_types_are_recognized_in_every_container(typed, convert):
    terms = "I(a & b) + I(k & 1) + I(size > 's')"
    assert_allclose(read_design(terms, convert(typed))[0], read_design(terms, typed)[0])


def test_new_rows_may_give_booleans_as_numbers_and_levels_as_text(typed):
    predictors = read_design("I(a & b) + I(size > 's')", typed)[1]
    X = predictors.build_design({"a": [1.0, 1.0], "b": [1, 0], "size": ["s", "l"]})[0]
    assert X.tolist() == [[1, 0], [0, 1]]


def test_a_boolean_column_is_a_mask(typed):
    expected = typed.x - typed.x[typed.b].mean()
    assert_allclose(read_design("I(x - x[b].mean())", typed)[0][:, 0], expected)


def test_a_typed_response_is_not_required_for_prediction(typed):
    fit = Model("I(a & b) ~ I(k & 1)", typed, "bernoulli").fit("mle")
    expected = (typed.a & typed.b)[typed.k == 1].mean()
    assert fit.predict({"k": [1]})["mean"].item() == pytest.approx(expected, abs=1e-4)
