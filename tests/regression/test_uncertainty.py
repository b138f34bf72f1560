"""Bootstraps and posteriors against closed forms, each other, and the clean rows."""

import arviz as az
import numpy as np
import pymc as pm
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import hellingerpm as hpm
from hellingerpm.regression.posterior import sampling


def simulate_regression(row_count, outlier_count=0, seed=0):
    rng = np.random.default_rng(seed)
    X = np.c_[np.ones(row_count), rng.normal(size=row_count)]
    y = X @ [1, 2] + rng.normal(size=row_count)
    X[:outlier_count, 1] += 10
    return X, y


def summarize_draws(tree):
    table = hpm.compare({"draws": tree})
    return table["estimate"].values[0], table["sd"].values[0]


def test_efficiency_and_coverage_on_clean_data():
    errors, covered = [], []
    for seed in range(600):
        model = hpm.Model.from_arrays(*simulate_regression(50, seed=seed))
        fit = model.fit()
        errors.append([f.solution.values[1] - 2 for f in (fit, model.fit("mle"))])
        lower, upper = fit.interval().coef.values[1]
        covered.append(lower < 2 < upper)
    hellinger, least_squares = np.mean(np.square(errors), axis=0)
    # Three Monte Carlo errors: 0.015 for the ratio, 0.009 for the coverage.
    assert least_squares / hellinger > 0.97 - 0.045
    assert abs(np.mean(covered) - 0.95) < 0.027


@pytest.mark.parametrize("kind", ["pairs", "residual", "parametric", "bayesian"])
def test_bootstrap_sd_matches_clean_rows(kind):
    X, y = simulate_regression(600)
    y[:60] += 50
    fit = hpm.Model.from_arrays(X, y).fit()
    tree = fit.bootstrap(1000, kind, random_seed=1)
    clean = hpm.Model.from_arrays(X[60:], y[60:]).fit("mle")
    assert_allclose(summarize_draws(tree)[1][:2], clean.se.coef, rtol=0.15)
    assert tree.attrs["failed_refits"] == 0 and tree.attrs["bootstrap_kind"] == kind
    assert tree.posterior.equals(fit.bootstrap(1000, kind, random_seed=1).posterior)


def test_posterior_ignores_bad_leverage_points():
    X, y = simulate_regression(200, outlier_count=50)
    # Exact normal quantiles, so that chance puts no outlier among the clean rows.
    noise = stats.norm.ppf((np.random.default_rng(0).permutation(150) + 0.5) / 150)
    y[50:] = X[50:] @ [1, 2] + noise
    tree = hpm.Model.from_arrays(X, y).sample(random_seed=1)
    clean = hpm.Model.from_arrays(X[50:], y[50:]).sample(likelihood="standard", random_seed=1)
    (center, sd), (clean_center, clean_sd) = summarize_draws(tree), summarize_draws(clean)
    assert (abs(center - clean_center) < 0.6 * clean_sd).all()
    assert ((sd > 0.9 * clean_sd) & (sd < 1.2 * clean_sd)).all()
    assert az.rhat(tree).to_dataset().to_dataarray().max() < 1.01
    assert not tree.sample_stats["diverging"].any() and "log_likelihood" not in tree.children


@pytest.mark.parametrize(("row_count", "sampler"), [(30, None), (4000, "independence Metropolis")])
def test_posterior_with_a_prior_has_its_conjugate_form(row_count, sampler):
    X, y = simulate_regression(row_count)
    prior_sds = np.array([2.0, 3.0]) / row_count**0.5
    priors = {"coef": pm.Normal.dist([1.1, 1.9], prior_sds)}
    model = hpm.Model.from_arrays(X, y, sigma=1.0, priors=priors)
    tree = model.sample(likelihood="standard", random_seed=1)
    covariance = np.linalg.inv(X.T @ X + np.diag(prior_sds**-2))
    mean, sd = covariance @ (X.T @ y + [1.1, 1.9] / prior_sds**2), np.sqrt(covariance.diagonal())
    # Over 2,500 effective draws estimate a median to 0.025 sd, and an sd to 1.5%.
    assert (abs(summarize_draws(tree)[0] - mean) < 0.09 * sd).all()
    assert_allclose(summarize_draws(tree)[1], sd, rtol=0.05)
    assert tree.sample_stats.attrs.get("sampler") == sampler


def test_both_samplers_have_the_same_target():
    model = hpm.Model.from_arrays(*simulate_regression(4000, outlier_count=600))
    metropolis, nuts = model.sample(random_seed=1), model.sample(tune=150, random_seed=1)
    assert metropolis.sample_stats["acceptance_rate"].mean() > 0.85
    assert {"lp", "acceptance_rate", "diverging", "tree_depth"} <= set(nuts.sample_stats.data_vars)
    assert (
        abs(summarize_draws(metropolis)[0] - summarize_draws(nuts)[0])
        < 0.12 * summarize_draws(nuts)[1]
    ).all()
    assert_allclose(summarize_draws(metropolis)[1], summarize_draws(nuts)[1], rtol=0.07)


def test_new_data_and_new_prior_values_need_no_compilation():
    def sample(row_count):
        priors = {"x1": pm.Normal.dist(2, row_count / 100), "sigma": pm.HalfNormal.dist(row_count)}
        hpm.Model.from_arrays(*simulate_regression(row_count), priors=priors).sample(50, 1)
        return sampling._compile_structure.cache_info().misses

    assert sample(60) == sample(90)


def test_bounded_prior_is_sampled_by_pymc():
    model = hpm.Model.from_arrays(*simulate_regression(80), priors={"x1": pm.Uniform.dist(2.1, 3)})
    assert "Uniform(2.1, 3)" in repr(model)
    slope = model.sample(300, 2, random_seed=1).posterior.coef.sel(term="x1")
    assert slope.min() > 2.1 and slope.median() < 2.3


def test_stars_under_the_three_likelihoods():
    model = hpm.Model("log_light ~ log_Te", hpm.load_data("stars"))
    slopes = {
        name: model.sample(likelihood=name, random_seed=1).posterior.coef[..., 1].median()
        for name in ("hellinger", "standard", "student_t")
    }
    assert 1.9 < slopes["hellinger"] < 2.6 and slopes["student_t"] < 0
    assert_allclose(slopes["standard"], -0.41, atol=0.03)


def test_pymc_model_samples_and_predicts():
    model = hpm.Model.from_arrays(*simulate_regression(200, outlier_count=40))
    with model.to_pymc():
        tree = pm.sample(500, tune=300, chains=2, random_seed=1, progressbar=False)
        predictive = pm.sample_posterior_predictive(tree, random_seed=1, progressbar=False)
    direct = summarize_draws(model.sample(random_seed=1))
    assert (abs(summarize_draws(tree)[0] - direct[0]) < 0.2 * direct[1]).all()
    assert_allclose(
        predictive.posterior_predictive["y"].std(("chain", "draw"))[40:].mean(),
        direct[0][2],
        rtol=0.05,
    )


def test_posterior_of_a_count_sample():
    y = np.r_[stats.poisson.rvs(6, size=900, random_state=1), np.full(100, 70)]
    center, sd = summarize_draws(hpm.Model.from_sample(y, "poisson").sample(random_seed=1))
    assert abs(center - y[:900].mean()) < 0.5 * sd
    assert_allclose(sd, np.sqrt(y[:900].mean() / 900), rtol=0.12)


def test_small_sample_posterior_matches_inliers():
    y = 10 + stats.norm.ppf((np.arange(7) + 0.5) / 7)
    draws = hpm.Model.from_sample(np.r_[y, 90]).sample(random_seed=1).posterior.mu
    assert_allclose(
        np.quantile(draws, [0.1, 0.9]), stats.t.interval(0.8, 6, 10, stats.sem(y)), atol=0.1
    )


def test_posterior_with_no_events_is_conjugate():
    model = hpm.Model.from_sample(np.zeros(17), "poisson", priors={"mu": pm.Gamma.dist(2, 1)})
    draws = model.sample(random_seed=1).posterior.mu
    assert_allclose([draws.mean(), draws.std()], [2 / 18, 2**0.5 / 18], rtol=0.1)


def test_heteroscedastic_level_has_correct_standard_error():
    rng = np.random.default_rng(3)
    noisy = np.arange(500) % 5 == 0
    y = 5 * noisy + rng.normal(size=500) * np.where(noisy, 10, 1)
    y[1:30:5] += 40
    fit = hpm.Model("y ~ noisy", {"noisy": noisy, "y": y}).fit()
    assert abs(fit.params.coef[1] - y[noisy].mean()) < 0.5 and fit.outliers.sum() in (6, 7, 8)
    assert_allclose(fit.se.coef[1], stats.sem(y[noisy]), rtol=0.2)
    assert_allclose(fit.fitted + fit.residuals, y)
    assert_allclose(fit.predict()["mean"], fit.fitted)


@pytest.mark.parametrize("row_count", [4, 5, 8])
def test_false_outlier_rate_in_small_samples(row_count):
    samples = np.random.default_rng(row_count).normal(size=(200, row_count))
    fits = [hpm.Model.from_sample(y).fit() for y in samples]
    rejected = np.array([int(fit.outliers.sum()) for fit in fits])
    # Any estimator that resists two outliers among five values must sometimes reject two inliers.
    assert (rejected < row_count / 2 + (row_count > 4)).all() and (rejected > 0).mean() < 0.2
    assert hpm.Model.from_sample(np.r_[samples[0, 1:], 100]).fit().outliers[-1]


def test_sigma_standard_error_with_small_bandwidth():
    fit = hpm.Model.from_arrays(*simulate_regression(100)).fit(bandwidth=0.03)
    assert 0.5 < fit.se.sigma / fit.params.sigma * np.sqrt(200) < 2


def test_scale_does_not_implode_in_block_design():
    rng, ratios = np.random.default_rng(32), []
    for _ in range(60):
        data = {"a": np.arange(25) // 5, "b": np.arange(25) % 5, "y": rng.normal(size=25)}
        model = hpm.Model("y ~ C(a) + C(b)", data)
        ratios.append(float(model.fit().params.sigma / model.fit("mle").params.sigma))
    assert np.mean(np.less(ratios, 0.5)) < 0.04


def test_an_understated_sigma_widens_the_errors():
    X, y = simulate_regression(400)
    fit = hpm.Model.from_arrays(X, y, sigma=0.5).fit()
    sd = summarize_draws(fit.bootstrap(1000, random_seed=1))[1]
    assert_allclose(fit.se.coef, sd, rtol=0.3)
    assert "too small" in fit.summary()
    assert "too small" not in hpm.Model.from_arrays(X, y, sigma=1).fit().summary()
