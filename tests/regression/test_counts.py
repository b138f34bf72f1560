"""Counts: outliers against overdispersion, and rows that are totals."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats
from scipy.special import expit

import hellingerpm as hpm


def simulate_design(row_count, seed):
    rng = np.random.default_rng(seed)
    return rng, np.c_[np.ones(row_count), rng.normal(size=row_count)]


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("family", ["poisson", "binomial"])
def test_outlier_cluster_is_not_classified_as_overdispersion(family, seed):
    rng, X = simulate_design(200, seed)
    eta, trials = X @ [0, 0.3], {"trials": 20} if family == "binomial" else {}
    y = rng.binomial(20, expit(eta - 3)) if trials else rng.poisson(np.exp(eta))
    y[:30] = 10
    fit = hpm.Model.from_arrays(X, y, family, **trials).fit()
    clean = hpm.Model.from_arrays(X[30:], y[30:], family, **trials).fit("mle")
    assert fit.outliers[:30].all()
    assert (abs(fit.params.coef - clean.params.coef) < clean.se.coef).all()


@pytest.mark.parametrize("intercept", [-1, 6, 14])
def test_overdispersion_inflates_standard_errors_and_posterior(intercept):
    rng, X = simulate_design(600, 1)
    shape = 0.5 if intercept < 0 else 10
    y = rng.poisson(np.exp(X @ [intercept, 0.5]) * rng.gamma(shape, 1 / shape, 600))
    model = hpm.Model.from_arrays(X, y, "poisson")
    fit = model.fit()
    assert fit.converged and "vary" in fit.summary()
    assert (abs(fit.params.coef - [intercept, 0.5]) < 3 * fit.se.coef).all()
    # One factor for all rows is the quasi-Poisson covariance.
    mean = fit.fitted.values
    quasi_covariance = ((y - mean) ** 2).sum() / mean.sum() * np.linalg.inv(X.T * mean @ X)
    draws = model.sample(500, 2, random_seed=1, progressbar=False).posterior.coef
    assert_allclose(draws.std(("chain", "draw")), np.sqrt(quasi_covariance.diagonal()), rtol=0.25)


def test_a_two_by_two_table_gets_woolfs_interval():
    data = {"y": [10, 30], "treated": [0, 1]}
    fit = hpm.Model("y ~ treated", data, "binomial", trials=10_000).fit()
    standard_error = np.sqrt(1 / 10 + 1 / 30 + 1 / 9990 + 1 / 9970)
    woolf = stats.norm.interval(0.95, np.log(30 / 9970 * 9990 / 10), standard_error)
    assert_allclose(fit.interval().coef[1], woolf, atol=0.005)
    with pytest.raises(ValueError, match='Use kind="parametric"'):
        fit.bootstrap()


def test_single_count_has_poisson_standard_error():
    assert hpm.Model.from_sample([49], "poisson").fit().se.mu == pytest.approx(7, rel=0.02)


def test_labels_other_than_zero_and_one_are_named():
    with pytest.raises(ValueError, match="two values are 1 and 2"):
        hpm.Model.from_sample([1, 1, 2, 1, 1, 2], "bernoulli")


@pytest.mark.parametrize("family", ["poisson", "binomial"])
def test_large_overdispersed_rows_do_not_dominate(family):
    rng, X = simulate_design(400, 2)
    exposure = np.ceil(rng.lognormal(5, 2, 400))
    if family == "binomial":
        y, keywords = (
            rng.binomial(exposure.astype(int), rng.beta(10, 10, 400)),
            {"trials": exposure},
        )
    else:
        y, keywords = rng.poisson(exposure * rng.gamma(5, 0.2, 400)), {"offset": np.log(exposure)}
    fit = hpm.Model.from_arrays(X, y, family, **keywords).fit()
    # Both random effects have a standard deviation of about 0.45 on the link scale.
    assert (abs(fit.params.coef) < 3 * fit.se.coef).all() and fit.outliers.mean() < 0.01
    assert (fit.se.coef < 2 * 0.45 / 20).all() and "outlying" not in fit.summary()


def test_logistic_posterior_near_separation_matches_standard_likelihood():
    rng, X = simulate_design(40, 3)
    model = hpm.Model.from_arrays(X, rng.random(40) < expit(3 * X[:, 1]), "bernoulli")
    hellinger, ordinary = (
        model.sample(likelihood=name, random_seed=1, progressbar=False).posterior.coef[..., 1]
        for name in ("hellinger", "standard")
    )
    assert_allclose(hellinger.quantile([0.05, 0.95]), ordinary.quantile([0.05, 0.95]), rtol=0.15)


def test_zero_events_have_exact_upper_bound():
    fit = hpm.Model.from_sample([0], "poisson", freq_weights=[1e9]).fit()
    assert_allclose(fit.interval().mu, [0, -np.log(0.025) / 1e9])
