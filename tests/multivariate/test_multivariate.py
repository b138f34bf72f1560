"""The multivariate normal family, against moments of the clean rows and simulation."""

import pickle

import numpy as np
import pandas as pd
import pymc as pm
import pytest
import xarray as xr
from scipy import stats

import hellingerpm as hpm

COV = np.array([[4.0, 1.2, 0.0], [1.2, 1.0, -0.3], [0.0, -0.3, 1.0]])
SAMPLE_DIMS = ("chain", "draw")


def make_model(Y, **options):
    return hpm.Model.from_sample(Y, "mvnormal", **options)


def get_outlier_indices(fit):
    return np.flatnonzero(fit.outliers).tolist()


@pytest.fixture(scope="module")
def table():
    """Three columns, whose first 40 of 200 rows are shifted."""
    Y = np.random.default_rng(0).multivariate_normal([1, 2, 3], COV, 200)
    Y[:40] += [5, -6, 4]
    return pd.DataFrame(Y, [f"row {k}" for k in range(200)], ["a", "b c", "é"])


@pytest.fixture(scope="module")
def fit(table):
    return make_model(table).fit()


def test_fit_is_that_of_the_clean_rows(table, fit):
    assert get_outlier_indices(fit) == list(range(40)) and fit.outliers.sel(obs="row 39")
    assert (np.abs(fit.params["mu"] - table[40:].mean().values) < 0.3 * fit.se["mu"]).all()
    assert (np.abs(fit.params["cov"] - table[40:].cov().values) < 0.5 * fit.se["cov"]).all()
    deviations = table.values - fit.params["mu"].values
    squared_distances = np.vecdot(deviations @ np.linalg.inv(fit.params["cov"].values), deviations)
    np.testing.assert_allclose(fit.distances**2, squared_distances)
    np.testing.assert_allclose(fit.predict(table[:3])["distance"], fit.distances[:3])
    np.testing.assert_allclose(np.diag(fit.cov)[:3], fit.se["mu"] ** 2)


def test_mle_is_the_sample_moments(table):
    mle = make_model(table).fit("mle")
    np.testing.assert_allclose(mle.params["cov"], table.cov())
    np.testing.assert_allclose(mle.se["mu"], table.sem())


@pytest.mark.parametrize("unit", [1e-12, 1.0, 1e12])
def test_affine_equivariance_and_row_order(table, fit, unit):
    rng = np.random.default_rng(1)
    matrix, shift, order = unit * rng.normal(size=(3, 3)), 1e3 * unit, rng.permutation(200)
    transformed = make_model(table.values[order] @ matrix + shift).fit()
    np.testing.assert_allclose(transformed.params["mu"], fit.params["mu"].values @ matrix + shift)
    np.testing.assert_allclose(transformed.distances, fit.distances[order], rtol=1e-5)


@pytest.mark.parametrize("column_count", [2, 5, 10])
@pytest.mark.parametrize("outlier_scale", [1.0, 0.2])
def test_thirty_percent_of_shifted_outliers_are_found(column_count, outlier_scale):
    for Y in np.random.default_rng(column_count).normal(size=(20, 200, column_count)):
        Y[:60] = (
            outlier_scale * Y[:60] + 2 * (stats.chi2.ppf(0.999, column_count) / column_count) ** 0.5
        )
        flagged = make_model(Y).fit().outliers.values
        assert flagged[:60].all() and flagged[60:].sum() <= 2


@pytest.mark.parametrize(
    ("row_count", "shift", "outlier_scale"),
    [(50, 10.9, 1.0), (100, 8.0, 1.0), (50, 20.0, 0.1), (300, 20.0, 0.0), (300, 2.0, 0.1)],
)
def test_clusters_in_ten_columns(row_count, shift, outlier_scale):
    rng, outlier_count = np.random.default_rng(row_count), 3 * row_count // 10
    for _ in range(20):
        Y = rng.normal(size=(row_count, 10))
        Y[:outlier_count] = outlier_scale * Y[:outlier_count] + shift / np.sqrt(10)
        outliers = make_model(Y).fit().outliers
        assert outliers[:outlier_count].mean() >= 0.9 and outliers[outlier_count:].mean() < 0.2


@pytest.mark.parametrize("imputed_count", [150, 225])
def test_mean_imputed_rows_are_outliers(imputed_count):
    Y = np.random.default_rng(0).normal(size=(500, 6))
    Y[:imputed_count] = Y[imputed_count:].mean(axis=0)
    fit = make_model(Y).fit()
    assert fit.converged and get_outlier_indices(fit) == list(range(imputed_count))
    np.testing.assert_allclose(fit.params["cov"], np.cov(Y[imputed_count:].T), atol=0.06)


@pytest.mark.parametrize("distribution", [stats.expon, stats.uniform])
def test_skewed_or_uniform_population_is_not_split_into_clusters(distribution):
    for seed in range(10):
        assert (
            make_model(distribution.rvs(size=(500, 2), random_state=seed)).fit().outliers.mean()
            < 0.1
        )


def test_efficiency_and_coverage_on_clean_data():
    samples = np.random.default_rng(0).normal(size=(200, 500, 3))
    fits = [make_model(Y).fit() for Y in samples]
    means = np.array([fit.params["mu"] for fit in fits])
    assert (samples.mean(axis=1) ** 2).mean() / (means**2).mean() > 0.95
    for name, truth in (("mu", 0.0), ("cov", np.eye(3))):
        bounds = np.array([fit.interval()[name] for fit in fits])
        assert 0.92 < ((bounds[..., 0] < truth) & (truth < bounds[..., 1])).mean() < 0.98


def test_frequency_weights_are_repeated_rows(table):
    counts = np.random.default_rng(0).integers(0, 4, 200)
    weighted = make_model(table, freq_weights=counts)
    repeated = make_model(table.iloc[np.repeat(np.arange(200), counts)]).fit()
    xr.testing.assert_allclose(weighted.fit().params, repeated.params, rtol=1e-4)
    xr.testing.assert_allclose(weighted.fit().se, repeated.se, rtol=1e-4)
    tree = weighted.sample_posterior_predictive(weighted.fit().bootstrap(5, random_seed=0))
    assert tree["posterior_predictive"]["y"].shape == (1, 5, counts.sum(), 3)


@pytest.mark.filterwarnings("error")
def test_fill_value(table, fit):
    filled = table.copy()
    filled.iloc[0, 1] = 1e300
    xr.testing.assert_allclose(make_model(filled).fit().params, fit.params, rtol=1e-4)


@pytest.mark.containers
def test_missing_values_and_text(table):
    incomplete = table.astype("Float64")
    incomplete.iloc[50, 0] = pd.NA
    with pytest.warns(UserWarning, match="missing"):
        fit = make_model(incomplete).fit()
    xr.testing.assert_allclose(fit.weights, make_model(table.drop("row 50")).fit().weights)
    with pytest.raises((TypeError, ValueError), match="'a'"):
        make_model(table.assign(a="1,5"))


def test_exact_fit(table):
    Y = table.values[40:].copy()
    Y[10:, 2] = Y[10:, 0] - Y[10:, 1]
    fit = make_model(Y).fit()
    assert get_outlier_indices(fit) == list(range(10)) and "exact fit" in fit.summary()
    with pytest.raises(ValueError, match="exact fit"):
        make_model(Y).sample()


def test_coarse_rounding():
    Y = np.round(0.5 * np.random.default_rng(0).normal(size=(400, 3)))
    fit = make_model(Y).fit()
    assert fit.outliers.sum() <= 4
    np.testing.assert_allclose(fit.params["cov"], np.cov(Y.T), atol=0.02)


def test_two_populations():
    Y = np.random.default_rng(0).normal(size=(200, 2)) + 10 * (np.arange(200) >= 120)[:, None]
    fit = make_model(Y).fit()
    np.testing.assert_allclose(fit.params["mu"], Y[:120].mean(axis=0), atol=0.05)
    np.testing.assert_allclose(
        fit.solution.find_secondary_mode().values[:2], Y[120:].mean(axis=0), atol=0.05
    )


@pytest.mark.parametrize(
    ("expression", "cause"),
    [("2 * a", "is collinear with .*'a'"), ("0 * a + 7", "is (collinear with a constant|zero)")],
)
def test_dependent_column_is_named(table, expression, cause):
    with pytest.raises(ValueError, match=f"Column 'extra' {cause}.* the covariance is singular"):
        make_model(table.assign(extra=table.eval(expression)))


def test_invalid_input_raises(table):
    with pytest.raises(ValueError, match="at least 4 rows"):
        make_model(table[:3])
    with pytest.raises(ValueError, match="limit"):
        make_model(np.random.default_rng(0).normal(size=(200, 101)))
    with pytest.raises(ValueError, match="'hellinger', 'mle'"):
        make_model(table).fit("mm")
    with pytest.raises(TypeError, match="unnamed distribution"):
        make_model(table, priors={"cov": pm.Normal.dist()})
    with pytest.warns(hpm.ConvergenceWarning):
        assert make_model(table).fit(max_iter=1, tol=1e-12).se["mu"].isnull().all()


@pytest.mark.parametrize("kind", ["pairs", "parametric", "bayesian"])
def test_bootstrap_sd_matches_the_standard_error_of_the_mean(table, fit, kind):
    draws = fit.bootstrap(1000, kind, 0, progressbar=False)["posterior"]
    np.testing.assert_allclose(draws["mu"].std(SAMPLE_DIMS), table[40:].sem(), rtol=0.17)


@pytest.mark.parametrize("likelihood", ["hellinger", "standard"])
def test_posterior_matches_the_conjugate_one_of_the_clean_rows(table, likelihood, tmp_path):
    data, clean = table[40:] if likelihood == "standard" else table, table[40:]
    tree = make_model(data).sample(1000, 2, likelihood, 0, calibrate=False, progressbar=False)
    exact = stats.invwishart(162, 160 * clean.cov())
    cov, errors = tree["posterior"]["cov"], np.sqrt(exact.var())
    shift = 0.15 if likelihood == "standard" else 0.6
    assert (np.abs(cov.mean(SAMPLE_DIMS) - exact.mean()) < shift * errors).all()
    np.testing.assert_allclose(cov.std(SAMPLE_DIMS), errors, rtol=0.15)
    np.testing.assert_allclose(tree["posterior"]["mu"].std(SAMPLE_DIMS), clean.sem(), rtol=0.12)
    tree.to_netcdf(tmp_path / "draws.nc")
    xr.testing.assert_equal(xr.load_datatree(tmp_path / "draws.nc"), tree)


def test_calibrated_posterior_has_the_sandwich_errors():
    model = make_model(np.random.default_rng(0).uniform(size=(900, 2)))
    se, tree = model.fit().se, model.sample(1000, 2, random_seed=0, progressbar=False)
    for name in ("mu", "cov"):
        np.testing.assert_allclose(tree["posterior"][name].std(SAMPLE_DIMS), se[name], rtol=0.1)


def test_log_likelihood_and_row_terms_are_the_normal_density(table):
    model = make_model(table[40:])
    tree = model.sample(3, 1, "standard", 0, progressbar=False)
    mu, cov = (tree["posterior"][name].values[0] for name in ("mu", "cov"))
    expected = np.array(
        [stats.multivariate_normal.logpdf(table[40:], *own) for own in zip(mu, cov)]
    )
    np.testing.assert_allclose(tree["log_likelihood"]["y"][0], expected)
    assert np.ptp(model.specification.compute_log_pseudo_likelihood(tree).values - expected) < 1e-8


def test_user_priors_and_predictive_draws_through_pymc(table, fit):
    sd_prior = pm.HalfNormal.dist(5, shape=3)
    priors = {
        "mu": pm.Normal.dist(0, 10),
        "cov": pm.LKJCholeskyCov.dist(n=3, eta=2, sd_dist=sd_prior),
    }
    robust = make_model(table, priors=priors)
    tree = robust.sample(400, 2, random_seed=0, tune=200, cores=1, progressbar=False)
    for name in ("mu", "cov"):
        error = tree["posterior"][name].mean(SAMPLE_DIMS) - fit.params[name]
        assert (np.abs(error) < 0.6 * fit.se[name]).all()
    predictions = robust.predict(tree, kind="response", random_seed=0).values.reshape(-1, 3)
    np.testing.assert_allclose(np.cov(predictions.T), fit.params["cov"], atol=0.15)


def test_parametric_bootstrap_simulates_only_the_inliers():
    Y = np.random.default_rng(0).normal(size=(200, 2))
    Y[:80] += 20
    draws = make_model(Y).fit().bootstrap(2000, "parametric", 0, progressbar=False).posterior
    np.testing.assert_allclose(draws["mu"].std(SAMPLE_DIMS), stats.sem(Y[80:]), rtol=0.06)


def test_pickle(fit):
    xr.testing.assert_identical(pickle.loads(pickle.dumps(fit)).interval(), fit.interval())
