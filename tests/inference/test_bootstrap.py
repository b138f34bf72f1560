"""Bootstraps of clusters and blocks, and the correction of dispersions."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats
from scipy.signal import lfilter

import hellingerpm as hpm
from hellingerpm.inference.dependence import RowDependence
from hellingerpm.inference.jackknife import generate_jackknife_counts

KINDS = ["pairs", "residual", "parametric", "bayesian"]


def simulate_clusters(cluster_count, seed=0):
    rng, cluster = np.random.default_rng(seed), np.arange(10 * cluster_count) // 10
    x, y = rng.normal(size=(2, cluster_count))[:, cluster] + rng.normal(size=(2, cluster.size))
    return {"x": x, "y": y, "firm": cluster}


@pytest.mark.parametrize("kind", ["pairs", "bayesian"])
def test_cluster_interval_of_a_mean_is_its_t_interval(kind):
    data = simulate_clusters(14)
    tree = hpm.Model("y ~ 1", data, cluster="firm").fit("mle").bootstrap(8000, kind, 0)
    means = data["y"].reshape(14, 10).mean(axis=1)
    expected = np.diff(stats.t.interval(0.95, 13, scale=stats.sem(means)))
    assert_allclose(np.diff(hpm.bootstrap_interval(tree).coef.values[0]), expected, rtol=0.05)


@pytest.mark.parametrize("kind", ["pairs", "bayesian"])
@pytest.mark.parametrize("keywords", [{"cluster": np.arange(2000) // 40}, {"hac_lags": 10}])
def test_bootstrap_agrees_with_the_sandwich(kind, keywords):
    x, y = lfilter([1], [1, -0.6], np.random.default_rng(1).normal(size=(2, 2000)))
    fit = hpm.Model("y ~ x", {"x": x, "y": y}, **keywords).fit()
    draws = fit.bootstrap(500, kind, 1).posterior.coef
    assert_allclose(draws.std(("chain", "draw")), fit.se.coef, rtol=0.2)


@pytest.mark.parametrize("method", ["hellinger", "mle", "l1"])
def test_cluster_bootstrap_with_fixed_effects(method):
    fit = hpm.Model("y ~ x + C(firm)", simulate_clusters(20), cluster="firm").fit(method)
    tree = fit.bootstrap(200, random_seed=0)
    assert tree.attrs["failed_refits"] <= 10
    # Within clusters, the predictor and the errors have variance 1.
    assert 0.7 < tree.posterior.coef.sel(term="x").std() * np.sqrt(180) < 1.8


@pytest.mark.parametrize("kind", ["residual", "parametric"])
@pytest.mark.parametrize("keywords", [{"cluster": "firm"}, {"hac_lags": 2}])
def test_kinds_with_independent_errors_are_refused(kind, keywords):
    fit = hpm.Model("y ~ x", simulate_clusters(8), **keywords).fit()
    with pytest.raises(ValueError, match='Use kind="pairs"'):
        fit.bootstrap(10, kind)


def test_resamples_and_the_jackknife_keep_clusters_whole():
    data = simulate_clusters(8)
    fit = hpm.Model("y ~ x", data, cluster="firm").fit()

    def count_partial_clusters(resample):
        counts = np.bincount(resample.data.index, resample.weights, 80).reshape(8, 10)
        return np.count_nonzero(np.ptp(counts, axis=1))

    tree = fit.bootstrap(20, random_seed=0, statistic=count_partial_clusters)
    assert not tree.posterior["statistic"].any() and np.isfinite(tree.acceleration.coef).all()
    deleted = 1 - np.array(
        [*generate_jackknife_counts(np.ones(80), RowDependence((data["firm"],)))]
    )
    assert_allclose(deleted, np.eye(8).repeat(10, axis=1))


@pytest.mark.parametrize("kind", KINDS)
def test_percentile_interval_of_sigma_covers(kind):
    rng, is_covered = np.random.default_rng(2), []
    for _ in range(100):
        X = np.c_[np.ones(50), rng.normal(size=(50, 2))]
        tree = hpm.Model.from_arrays(X, rng.normal(size=50)).fit().bootstrap(200, kind, rng)
        lower, upper = np.quantile(tree.posterior.sigma, [0.025, 0.975])
        is_covered.append(lower < 1 < upper)
    # Three Monte Carlo errors are 0.065; uncorrected pairs cover about 0.8.
    assert np.mean(is_covered) > 0.95 - 0.065


def test_a_statistic_receives_the_corrected_dispersion():
    fit = hpm.Model("y ~ x", simulate_clusters(5)).fit()
    draws = fit.bootstrap(201, random_seed=3, statistic=lambda r: r.params.sigma).posterior
    assert_allclose(draws["statistic"], fit.bootstrap(201, random_seed=3).posterior.sigma)
    assert_allclose(draws.sigma.median(), fit.params.sigma, rtol=1e-3)


def test_corrected_covariances_stay_positive_definite():
    x, noise = np.random.default_rng(4).normal(size=(2, 40))
    fit = hpm.Model.from_sample(np.c_[x, x + 0.01 * noise], "mvnormal").fit()
    draws = fit.bootstrap(301, random_seed=0).posterior["cov"].values[0]
    assert np.linalg.eigvalsh(draws).min() > 0
    assert_allclose(np.median(draws, axis=0), fit.params["cov"], rtol=0.01)
