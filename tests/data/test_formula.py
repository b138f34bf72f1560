"""Formulas: their designs, their transforms on new data, and their errors."""

import pickle
import subprocess
import sys

import formulaic
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

from hellingerpm import Model

pytestmark = pytest.mark.containers


@pytest.mark.parametrize(
    "formula",
    [
        "y ~ x + g + z",
        "y ~ 0 + g + C(k) + x:z",
        "y ~ x - 1",
        "y ~ g*x + z:C(k):x",
        "y ~ x:g + C(k):x + np.log(z):g - 1",
        "y ~ g*C(k)",
        "y ~ C(g) + flag + (x + z)**2",
        "np.log(z) ~ I(x**2) + {-x / 2} + np.sqrt(k + 1):x",
        "y ~ x*g + C(k, contr.sum)",
        "y ~ bs(x, df=4) + poly(z, 2) + center(k)",
        "y ~ scale(x) + C(g, Treatment('b')) + C(z > 2)",
    ],
)
def test_the_design_is_formulaics_and_new_rows_reuse_its_transforms(table, formula):
    table = table.assign(flag=table.z > 2.5)
    y, X = formulaic.model_matrix(formula, table)
    fit = Model(formula, table).fit("mle")
    expected = np.linalg.lstsq(X.to_numpy(float), y.to_numpy()[:, 0])[0]
    assert fit.params["term"].values.tolist() == list(X.columns)
    assert_allclose(fit.params["coef"], expected, atol=1e-6)
    for rows in (table.iloc[[9, 5]], table.iloc[9]):
        assert fit.predict(rows)["mean"][0] == pytest.approx(X.to_numpy(float)[9] @ expected, 1e-6)


def test_a_dot_excludes_the_response_and_the_weights(table):
    model = Model("y ~ .", table[["x", "y", "z"]].assign(n=2), freq_weights="n")
    assert model.fit().params["term"].values.tolist() == ["Intercept", "x", "z"]


def test_dates_support_datetime_operations_in_a_formula(table):
    fit = Model("y ~ date + C(date.dt.quarter) + I(date > '2020-06-01')", table).fit()
    precomputed = table.assign(q=table.date.dt.quarter, late=table.date > "2020-06-01")
    assert_allclose(
        fit.fitted, Model("y ~ date + C(q) + late", precomputed).fit().fitted, atol=1e-6
    )
    assert_allclose(fit.predict(table[40:42])["mean"], fit.fitted[40:42], atol=1e-6)


def test_the_callers_variables_do_not_shadow_transforms(table):
    C, scale, power = 3, "log", 2  # noqa: F841
    fit = Model("y ~ C(k) + scale(x) + I(z**power)", table).fit()
    assert_allclose(fit.fitted, Model("y ~ C(k) + x + I(z*z)", table).fit().fitted, atol=1e-6)


def test_a_callers_vector_is_a_column(table):
    w = table.z.where(table.index != 9)[::-1]  # noqa: F841
    with pytest.warns(UserWarning, match=r"'w' \(row 9\)"):
        fit = Model("y ~ x + w", table).fit()
    assert_allclose(fit.fitted, Model("y ~ x + z", table.drop(9)).fit().fitted)
    with pytest.raises(ValueError, match="no column 'w'"):
        fit.predict(table)


def test_a_term_that_depends_on_other_rows_is_not_predicted_wrongly(table):
    fit = Model("y ~ I(x - x.mean())", table).fit()
    assert_allclose(fit.predict()["mean"], fit.fitted)
    with pytest.raises(ValueError, match=r"center\(x\)"):
        fit.predict(table[:5])


@pytest.mark.parametrize("formula", ["y ~ np.log(z) + g", "y ~ cube(x)*g + pd.cut(z, [0, 2, 4])"])
def test_models_and_fits_pickle_with_their_functions(table, formula):
    def cube(x):
        return x**3

    model = Model(formula, table)
    fit = model.fit()
    expected = fit.predict(table)
    assert pickle.loads(pickle.dumps(fit)).predict(table).identical(expected)
    assert pickle.loads(pickle.dumps(model)).fit().predict(table).identical(expected)


@pytest.mark.parametrize(
    ("formula", "change", "message"),
    [
        ("y ~ height", None, "no column 'height'. They have: 'x'"),
        ("y ~ exp", None, "no column 'exp'"),
        ("y ~ my x", None, "backticks"),
        ("y ~ x + 1 | g", None, "group term"),
        ("~ x", None, "response ~ terms"),
        ("y ~ 0", None, "no terms"),
        ("y ~ x + y", None, "also a predictor"),
        ("g ~ x", None, "one column of numbers"),
        ("y ~ log(x)", None, r"'log\(x\)' is infinite or undefined in rows"),
        ("y ~ nowhere(x)", None, "'nowhere' is not defined"),
        ("y ~ x + I(2*x)", None, "collinear with 'x'"),
        ("y ~ g", lambda t: t.assign(g="a"), "'g' has one level"),
        ("y ~ C(date)", None, "80 levels in 80 rows"),
        ("y ~ x", lambda t: pd.concat([t, t.x], axis=1), "more than one column named 'x'"),
        ("y ~ `1`", lambda t: t.rename(columns={"x": 1}), "taken for the intercept"),
        ("y ~ .", lambda t: t.rename(columns={"x": "Intercept"}), "taken for the intercept"),
        ("y ~ x", lambda t: t[:0], "no rows"),
        ("y ~ x", lambda t: t[:2], "3 parameters"),
        ("y ~ x", lambda t: t.assign(x=np.nan), "No row is complete"),
        ("y ~ x", lambda t: {"x": [1, 2], "y": [1, 2, 3]}, "differ in length"),
    ],
)
def test_a_bad_formula_or_table_names_the_cause(table, formula, change, message):
    with pytest.raises(ValueError, match=message):
        Model(formula, change(table) if change else table)


@pytest.mark.parametrize(
    ("build", "kind", "message"),
    [
        (lambda t: Model(t, "y ~ x"), TypeError, "formula must be a string"),
        (lambda t: Model("y ~ x", "data.csv"), TypeError, "must be a table"),
        (lambda t: Model("y ~ x", t, "gauss"), ValueError, "family must be one of 'normal'"),
        (lambda t: Model("y ~ x", t, sigma="x"), ValueError, "sigma must be positive"),
        (lambda t: Model("y ~ x", t, freq_weights="z"), ValueError, "whole numbers"),
        (lambda t: Model("y ~ x", t, "binomial"), ValueError, "trials must be given"),
        (lambda t: Model.from_arrays(t[["x", "g"]], t.y), TypeError, "column 'g' must hold real"),
        (lambda t: Model.from_arrays(t.x, t.y.values[1:]), ValueError, "each of 80 rows"),
        (lambda t: Model.from_sample(t[["x", "y"]]), ValueError, "mvnormal"),
        (lambda t: Model.from_sample(set(t.x)), TypeError, "list or an array; got set"),
        (lambda t: Model("y ~ g", t).fit().predict({"g": ["q"]}), ValueError, "fitted to: 'q'"),
        (lambda t: Model("y ~ x", t).fit().interval(95), ValueError, "prob"),
    ],
)
def test_a_bad_argument_names_the_cause(table, build, kind, message):
    with pytest.raises(kind, match=message):
        build(table)


def test_import_defers_slow_dependencies():
    deferred = {"arviz", "formulaic", "matplotlib", "nutpie", "polars", "sklearn"}
    code = f"import sys, hellingerpm; print(*{deferred} & sys.modules.keys())"
    assert not subprocess.check_output([sys.executable, "-c", code]).strip()
