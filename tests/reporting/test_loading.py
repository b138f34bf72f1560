"""Fits that are saved to netCDF and loaded again."""

import inspect
import pickle
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from numpy.testing import assert_allclose
from scipy import special
from support.tables import make_table

import hellingerpm as hpm
from hellingerpm.reporting import loading
from hellingerpm.results.saving.json_values import decode_json, encode_json

VERSION_1_FILE = Path(__file__).parents[1] / "fixtures" / "format_version_1" / "fit.nc"
KNOTS = [1.5, 2.5]


@pytest.fixture(scope="module")
def table():
    table, rng = make_table(), np.random.default_rng(0)
    return table.assign(
        size=pd.Categorical(np.resize(["s", "m", "l"], 80), ["s", "m", "l", "xl"], ordered=True),
        band=pd.cut(table.z, 3),
        local=table.date.dt.tz_localize("Europe/Oslo"),
        flag=table.x > 0,
        count=rng.poisson(table.z * np.exp(0.5 * table.x)),
        unequal=table.x + np.exp(2 * table.x) * rng.normal(size=80),
        firm=np.arange(80) % 16,
        **{"size (m)": table.z},
    ).set_axis([f"row {index}" for index in range(80)])


@pytest.fixture
def save(tmp_path):
    def save_tree(tree):
        tree.to_netcdf(tmp_path / "fit.nc")
        return tmp_path / "fit.nc"

    return save_tree


def assert_same_results(loaded, fit, new_rows):
    assert loaded.summary() == fit.summary()
    xr.testing.assert_allclose(loaded.predict(new_rows, 0.9), fit.predict(new_rows, 0.9), rtol=1e-7)
    pd.testing.assert_frame_equal(loaded.to_dataframe(), fit.to_dataframe())
    pd.testing.assert_frame_equal(loaded.test_terms(), fit.test_terms())


@pytest.mark.parametrize(
    ("formula", "keywords"),
    [
        ("y ~ x*g + np.log(z)", {}),
        ("np.log(y + 20) ~ bs(x, df=5) + poly(z, 2) + C(k, Treatment(1))", {"cluster": "firm"}),
        ("y ~ bs(z, knots=KNOTS) + scale(x) + C(g, contr.sum)", {"hac_lags": 2}),
        ("y ~ band + I(size > 's') + I(k & 1) + I(flag & (g == 'a'))", {"sampling_weights": "z"}),
        ("y ~ local + C(date.dt.quarter) + I(date > '2020-06-01')", {"sigma": "z"}),
        ("y ~ np.sqrt(`size (m)`) + x.clip(-1, 1)", {"precision_weights": "z"}),
        ("y ~ x + g", {"dispersion_formula": "~ center(z)"}),
        ("unequal ~ x", {}),
        ("count ~ x", {"family": "poisson", "offset": "z", "freq_weights": 2}),
        ("size ~ x", {"family": "cumulative"}),
        ("flag ~ z", {"family": "bernoulli", "link": "probit"}),
        ("y ~ bs(x, df=4) + (0 + z | firm)", {}),
        ("k ~ x", {"family": "binomial", "trials": 2}),
    ],
)
def test_loaded_fit_predicts_and_tests_as_the_original(table, save, formula, keywords):
    fit = hpm.Model(formula, table, **keywords).fit()
    loaded = hpm.load_fit(save(fit.to_datatree()))
    assert_same_results(loaded, fit, table[10:15])
    xr.testing.assert_allclose(loaded.interval(0.5), fit.interval(0.5))
    xr.testing.assert_allclose(loaded.predict(), fit.predict(), rtol=1e-7)
    xr.testing.assert_allclose(loaded.refit().params, fit.params, rtol=1e-4)


def test_every_keyword_of_a_model_is_saved():
    saved = {*loading._VECTOR_KEYWORDS, *loading._SCALAR_KEYWORDS, "formula", "data", "cluster"}
    # A model with absorb is saved without its model group.
    unsaved = {"priors", "absorb", "_context"}
    assert inspect.signature(hpm.Model).parameters.keys() - saved == unsaved


def test_arrays_samples_and_classical_methods_load(table, save):
    X = table[["x", "z"]].assign(one=1.0)
    fit = hpm.Model.from_arrays(X, table.y).fit("huber", k=2.0)
    loaded = hpm.load_fit(save(fit.to_datatree()))
    assert_same_results(loaded, fit, X[:3])
    assert_allclose(loaded.refit().params["coef"], fit.params["coef"])
    fit = hpm.Model.from_sample(table["count"], "poisson").fit()
    xr.testing.assert_allclose(hpm.load_fit(save(fit.to_datatree())).predict(), fit.predict())


def test_saved_estimates_and_knots_are_used_and_not_fitted_again(table, save):
    fit = hpm.Model("y ~ bs(x, df=5)", table).fit("mle")
    tree = fit.to_datatree()
    tree["params"]["coef"].values[0] += 1
    # The first row is checked, and the second is not. Moving it moves the fitted knots.
    tree["model"]["column_0"].values[1:4] = np.median(table.x)
    loaded = hpm.load_fit(save(tree))
    assert_allclose(loaded.predict(table)["mean"], fit.fitted + 1)
    with pytest.warns(UserWarning, match="differs from the saved estimates"):
        loaded.refit()


def test_loaded_fit_has_effects_plots_and_tables_but_needs_a_refit_to_resample(table, save):
    fit = hpm.Model("y ~ x*g", table).fit()
    loaded = pickle.loads(pickle.dumps(hpm.load_fit(save(fit.to_datatree()))))
    assert_allclose(loaded.estimate_contrasts("g"), fit.estimate_contrasts("g"), rtol=1e-6)
    assert hpm.format_table(loaded) == hpm.format_table(fit)
    assert loaded.plot().has_data()
    assert hpm.load_fit(save(loaded.to_datatree(0.8))).summary(0.8) == fit.summary(0.8)
    with pytest.raises(ValueError, match=r"Use fit.refit\(\)"):
        loaded.bootstrap()


def test_the_caller_passes_other_functions(table, save):
    def halve(values):
        return values / 2

    fit = hpm.Model("y ~ halve(x) + special.expit(z)", table).fit()
    path, functions = save(fit.to_datatree()), {"halve": halve, "special.expit": special.expit}
    assert_same_results(hpm.load_fit(path, functions), fit, table[:3])
    with pytest.raises(ValueError, match="'halve' is not one of the fixed transforms"):
        hpm.load_fit(path)
    with pytest.raises(ValueError, match="does not reproduce the saved design"):
        hpm.load_fit(path, functions | {"halve": np.square})


@pytest.mark.parametrize(
    "template",
    [
        "y ~ x + I(open('{}', 'w').write('a'))",
        "y ~ x + I(__import__('pathlib').Path('{}').touch())",
        "y ~ x + np.savetxt('{}', x)",
        "y ~ x + I(x.to_csv('{}'))",
        "y ~ x + I(x.values.tofile('{}'))",
        "y ~ x + I((lambda: open('{}', 'w'))())",
        "y ~ x + I([open('{}', 'w') for _ in x])",
        "y ~ x + I(x.__class__.to_csv(x, '{}'))",
        "y ~ x + I(x.clip(print))",
        "y ~ x + center(x + (g == '\"'))",
        "y ~ x + center(x, _state=1)",
        "y ~ x + I(x + 9**9**9)",
        "y ~ x + (I(x.to_csv('{}')) | g)",
        "~ I(x.to_csv('{}'))",
    ],
)
def test_formula_outside_the_fixed_list_is_not_evaluated(table, save, tmp_path, template):
    tree, marker = hpm.Model("y ~ x + g", table).fit("mle").to_datatree(), tmp_path / "marker"
    metadata = decode_json(tree["model"].attrs["metadata"])
    metadata["dispersion_formula" if template[0] == "~" else "title"] = template.format(marker)
    tree["model"].attrs["metadata"] = encode_json(metadata)
    with pytest.raises(ValueError, match="The saved term .* cannot be evaluated"):
        hpm.load_fit(save(tree))
    assert not marker.exists()


def test_a_file_cannot_name_other_numpy_functions(table, save):
    tree = hpm.Model("y ~ x", table).fit("mle").to_datatree()
    metadata = decode_json(tree["model"].attrs["metadata"])
    metadata |= {"title": "y ~ read(x)", "numpy_names": {"read": "load"}}
    tree["model"].attrs["metadata"] = encode_json(metadata)
    with pytest.raises(ValueError, match="'read' is not one of the fixed transforms"):
        hpm.load_fit(save(tree))


def test_fit_without_a_saved_model_tests_and_says_what_it_lacks(table, save):
    fit = hpm.Model.from_sample(table[["x", "z"]], "mvnormal").fit()
    loaded = hpm.load_fit(save(fit.to_datatree()))
    xr.testing.assert_allclose(loaded.interval(0.5), fit.interval(0.5))
    assert loaded.wald_test("mu[x]").p_value == pytest.approx(fit.wald_test("mu[x]").p_value)
    assert "lacks the model" in loaded.summary()
    with pytest.raises(ValueError, match="lacks the model"):
        loaded.predict()


def test_version_1_file_opens_and_says_what_it_lacks():
    with pytest.warns(UserWarning, match="format_version 1"):
        loaded = hpm.load_fit(VERSION_1_FILE)
    assert_allclose(loaded.params["coef"], [-4.2708476, 2.0949192], rtol=1e-6)
    assert np.flatnonzero(loaded.outliers).tolist() == [10, 19, 29, 33]
    assert "log_light ~ log_Te" in repr(loaded) and "lacks" in repr(loaded)
    assert "2.095 (" in hpm.format_table(loaded) and len(loaded.to_dataframe()) == 3
    for call in (loaded.predict, loaded.test_terms, loaded.refit, lambda: loaded.interval(0.5)):
        with pytest.raises(ValueError, match="format_version 1"):
            call()


def test_other_files_are_refused(table, save):
    tree = hpm.Model("y ~ x", table).fit("mle").to_datatree()
    with pytest.raises(ValueError, match="holds no fit"):
        hpm.load_fit(VERSION_1_FILE.with_name("posterior.nc"))
    with pytest.raises(ValueError, match="incomplete or damaged"):
        hpm.load_fit(save(tree.drop_nodes("tests")))
    tree.attrs["format_version"] = 3
    with pytest.raises(ValueError, match="later release"):
        hpm.load_fit(save(tree))
