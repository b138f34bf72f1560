"""netCDF files written by release 0.1.0, from ``log_light ~ log_Te`` on the stars data."""

from pathlib import Path

import numpy as np
import pytest
import xarray as xr
from numpy.testing import assert_allclose

import hellingerpm as hpm

DIRECTORY = Path(__file__).parents[1] / "fixtures" / "format_version_1"
GROUPS = {
    "fit": {"params", "se", "interval", "rows", "cov"},
    "bootstrap": {"posterior", "observed_data", "estimate", "acceleration"},
    "posterior": {"posterior", "observed_data", "sample_stats"},
    "comparison": set(),
    "prediction": set(),
}


@pytest.fixture(scope="module")
def saved():
    return {name: xr.load_datatree(DIRECTORY / f"{name}.nc") for name in GROUPS}


@pytest.fixture(scope="module")
def results(saved):
    return {name: saved[name] for name in ("fit", "bootstrap", "posterior")}


@pytest.mark.parametrize("name", GROUPS)
def test_file_has_its_groups_and_version(saved, name):
    assert set(saved[name].children) == GROUPS[name]
    assert saved[name].attrs["format_version"] == 1


def test_saved_fit_and_prediction_have_the_released_values(saved):
    stars, fit = hpm.load_data("stars"), saved["fit"]
    intercept, slope = fit["params"]["coef"].values
    assert_allclose([intercept, slope], [-4.2708476, 2.0949192], rtol=1e-6)
    assert np.flatnonzero(fit["rows"]["outlier"]).tolist() == [10, 19, 29, 33]
    assert_allclose(fit["rows"]["residual"], stars.log_light - intercept - slope * stars.log_Te)
    assert_allclose(fit["cov"]["cov"].values.diagonal()[:2], fit["se"]["coef"] ** 2)
    assert_allclose(saved["prediction"]["mean"], intercept + slope * np.array([4.2, 4.5]))


def test_compare_reproduces_the_saved_comparison(saved, results):
    xr.testing.assert_allclose(hpm.compare(results), saved["comparison"].to_dataset())


@pytest.mark.parametrize(("name", "shape"), [("bootstrap", (1, 40)), ("posterior", (2, 20))])
def test_saved_draws_give_predictions(saved, name, shape):
    model = hpm.Model("log_light ~ log_Te", hpm.load_data("stars"))
    coefficients = saved[name]["posterior"]["coef"].values
    means = model.predict(saved[name], {"log_Te": [4.4]})
    assert means.shape == (*shape, 1)
    assert_allclose(means[..., 0], coefficients @ [1, 4.4])
    replicated = model.sample_posterior_predictive(saved[name], random_seed=1)
    assert replicated["posterior_predictive"]["log_light"].shape == (*shape, 47)


def test_saved_bootstrap_gives_intervals(saved):
    draws = saved["bootstrap"]["posterior"]["coef"].values[0]
    percentile = hpm.bootstrap_interval(saved["bootstrap"], 0.8)["coef"]
    assert_allclose(percentile, np.quantile(draws, [0.1, 0.9], axis=0).T)
    bca = hpm.bootstrap_interval(saved["bootstrap"], 0.8, "bca")["coef"]
    assert_allclose(bca, [[-7.6717843, 5.7538382], [-0.1932016, 2.8765494]], rtol=1e-6)


def test_plot_compare_draws_a_panel_per_parameter(results):
    axes = np.ravel(hpm.plot_compare(results))
    assert len(axes) == 3 and all(ax.has_data() for ax in axes)
