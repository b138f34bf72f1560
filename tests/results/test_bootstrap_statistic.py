"""Users' statistics, and percentile and BCa intervals."""

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from numpy.testing import assert_allclose
from scipy import stats

import hellingerpm as hpm
from hellingerpm.inference.jackknife import compute_acceleration, generate_jackknife_counts


@pytest.fixture(scope="module")
def data():
    rng = np.random.default_rng(0)
    x = rng.exponential(size=30)
    return pd.DataFrame({"x": x, "y": 1 + 2 * x + rng.normal(size=30)})


@pytest.fixture(scope="module")
def fit(data):
    return hpm.Model("y ~ x", data).fit("mle")


def compute_correlation(resample):
    return np.corrcoef(resample.data.to_numpy()[:, 1:].T)[0, 1]


@pytest.mark.parametrize("kind", ["percentile", "bca"])
def test_intervals_match_scipy(data, fit, kind):
    def run_scipy_bootstrap(**options):
        return stats.bootstrap(
            (data.x, data.y), lambda x, y, axis: stats.pearsonr(x, y, axis=axis).statistic,
            paired=True, method=kind, confidence_level=0.9, rng=0, **options,
        )  # fmt: skip

    tree = fit.bootstrap(2000, random_seed=0, statistic=compute_correlation)
    draws = tree.posterior["statistic"].values[0]
    reference = run_scipy_bootstrap(n_resamples=4000)
    assert stats.ks_2samp(draws, reference.bootstrap_distribution).pvalue > 0.01
    reference.bootstrap_distribution = draws
    same_draws = run_scipy_bootstrap(n_resamples=0, bootstrap_result=reference)
    assert_allclose(
        hpm.bootstrap_interval(tree, 0.9, kind).statistic, same_draws.confidence_interval
    )


@pytest.mark.parametrize("method", ["mle", "tls"])
@pytest.mark.parametrize("kind", ["pairs", "residual", "parametric", "bayesian"])
def test_the_statistic_receives_the_resampled_data(data, method, kind):
    def compute_statistic(resample):
        rows, weights = resample.data, resample.weights
        refit_model = hpm.Model.from_arrays(rows[["Intercept", "x"]], rows.y, offset=3.0)
        ratio = 1.0 if method == "tls" else np.inf
        return {
            "refitted": refit_model.fit("tls", weights=weights, variance_ratio=ratio).params.coef,
            "at_two": resample.predict({"x": [2.0]})[0],
            "slope": resample.params.coef.sel(term="x"),
        }

    fit = hpm.Model("y ~ x", data, offset=3.0, freq_weights=1 + data.index % 2).fit(method)
    draws = fit.bootstrap(5, kind, 1, statistic=compute_statistic, bca=False).posterior
    assert_allclose(draws["refitted"], draws["coef"])
    assert_allclose(draws["at_two"], draws["coef"].values @ [1, 2] + 3)
    assert_allclose(draws["slope"], draws["coef"][..., 1])
    assert_allclose(draws["coef"], fit.bootstrap(5, kind, 1).posterior["coef"])


def test_bca_intervals_round_trip_through_netcdf(data, tmp_path):
    tree = hpm.Model("y ~ x", data).fit().bootstrap(300, random_seed=0, bca=True)
    tree.to_netcdf(tmp_path / "draws.nc")
    with xr.open_datatree(tmp_path / "draws.nc") as saved:
        bounds = hpm.bootstrap_interval(saved, kind="bca")
    xr.testing.assert_allclose(bounds, hpm.bootstrap_interval(tree, kind="bca"))
    assert bounds.coef.dims == ("term", "ci_bound")
    assert bounds.coef[1, 0] < 2 < bounds.coef[1, 1]


@pytest.mark.parametrize("count", [1.0, 3.0])
def test_the_grouped_jackknife_gives_the_acceleration_of_a_mean(count):
    y, counts = np.random.default_rng(0).lognormal(0, 2, 1000), np.full(1000, count)
    means = np.array([[kept @ y / kept.sum()] for kept in generate_jackknife_counts(counts)])
    assert len(means) == 200
    assert_allclose(
        compute_acceleration(means), stats.skew(y) / (6 * np.sqrt(counts.sum())), atol=0.01
    )


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"statistic": 3}, TypeError, "function"),
        ({"statistic": lambda r: None}, TypeError, "must return a number"),
        ({"statistic": lambda r: {"coef": 1}}, ValueError, "already use"),
        ({"statistic": lambda r: r.data.y.unique()}, ValueError, "same names and shapes"),
        ({"statistic": compute_correlation, "kind": "bayesian"}, ValueError, "must use `weights`"),
    ],
)
def test_an_invalid_statistic_raises(fit, options, error, message):
    with pytest.raises(error, match=message):
        fit.bootstrap(10, random_seed=0, **options)


def test_bca_needs_the_jackknife(fit):
    with pytest.raises(ValueError, match="bca=True"):
        hpm.bootstrap_interval(fit.bootstrap(10, random_seed=0), kind="bca")
