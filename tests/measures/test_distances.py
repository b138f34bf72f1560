"""Affinities and distances, against closed forms."""

import numpy as np
import pymc as pm
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import hellingerpm as hpm

PAIRS = {
    "normals": (stats.norm(0, 1), pm.Normal.dist(2, 2), 0.8**0.5 * np.exp(-0.2)),
    "tiny units": (stats.norm(0, 1e-20), stats.Normal(mu=2e-20, sigma=1e-20), np.exp(-0.5)),
    "far origin": (stats.norm(1e6, 0.01), stats.norm(1e6 + 0.02, 0.01), np.exp(-0.5)),
    "uniforms": (stats.uniform(0, 3), pm.Uniform.dist(2, 4), 6**-0.5),
    "infinite at 0": (stats.gamma(0.2), pm.Gamma.dist(0.2, 2), (8**0.5 / 3) ** 0.2),
    "heavy tails": (stats.pareto(0.5), stats.pareto(2), 0.8),
    "separate modes": (pm.NormalMixture.dist([0.6, 0.4], [0, 1e3], [1, 1]), stats.norm(), 0.6**0.5),
    "counts": (stats.poisson(4), pm.Poisson.dist(9), np.exp(-0.5)),
    "singular": (stats.poisson(4), stats.norm(4, 2), 0.0),
    "multivariate": (
        pm.MvNormal.dist(np.zeros(2), np.eye(2)),
        stats.multivariate_normal([2, 0], np.diag([1, 4])),
        0.8**0.5 * np.exp(-0.5),
    ),
}


@pytest.mark.parametrize("name", PAIRS)
def test_affinity_of_two_distributions(name):
    first, second, expected = PAIRS[name]
    assert_allclose(hpm.affinity(first, second), expected, atol=1e-7)
    assert_allclose(hpm.hellinger_distance(second, first) ** 2, 2 - 2 * expected, atol=1e-7)


def test_multivariate_affinity_is_bhattacharyya_coefficient():
    first, second, mean_difference = (
        np.array([[2, 1], [1, 1]]),
        np.array([[1, -0.5], [-0.5, 3]]),
        np.r_[1, 2],
    )
    mean, det = (first + second) / 2, np.linalg.det
    expected = (det(first) * det(second) / det(mean) ** 2) ** 0.25
    expected *= np.exp(-mean_difference @ np.linalg.solve(mean, mean_difference) / 8)
    normal = stats.multivariate_normal
    assert_allclose(
        hpm.affinity(normal(mean_difference, first), normal(0 * mean_difference, second)), expected
    )


def test_affinity_with_a_sample():
    quantile_sample = stats.norm.ppf((np.arange(4000) + 0.5) / 4000)
    # Smoothed by a kernel of unit variance, both are normals of variance 2.
    assert_allclose(
        hpm.affinity(stats.norm(1), quantile_sample, bandwidth=1), np.exp(-1 / 16), atol=1e-3
    )
    unsmoothed = hpm.affinity(quantile_sample, pm.Normal.dist(), bandwidth=1, smooth_model=False)
    assert_allclose(unsmoothed, (8**0.5 / 3) ** 0.5, atol=2e-3)
    contaminated = np.r_[np.exp(quantile_sample), np.full(500, -1.0), np.full(500, 1e300)]
    assert_allclose(hpm.affinity(stats.lognorm(1), contaminated), 0.8**0.5, atol=1e-3)
    affinity_terms = np.sqrt(stats.poisson(1).pmf([0, 1, 2]) * [2, 1, 1] / 6)
    assert_allclose(
        hpm.affinity(stats.poisson(1), [0, 0, 1, 2, 2.5, -1] * 20), affinity_terms.sum()
    )


@pytest.mark.parametrize("family", ["normal", "poisson"])
def test_fit_affinity_matches_fitted_distribution(family):
    rng = np.random.default_rng(1)
    y = np.r_[rng.normal(900, 30, 270) if family == "normal" else rng.poisson(900, 270), [5e3] * 30]
    fit = hpm.Model.from_sample(y, family).fit()
    fitted = (stats.norm if family == "normal" else stats.poisson)(*fit.solution.values)
    assert_allclose(hpm.affinity(fitted, y), fit.affinity, atol=5e-4)


def test_fisher_rao_distance():
    expected = 2**0.5 * np.arccosh((3**2 + 2 * (1 + 4)) / (4 * 2))
    assert_allclose(hpm.fisher_rao_distance(stats.norm(0, 1), pm.Normal.dist(3, 2)), expected)
    assert_allclose(hpm.fisher_rao_distance((0, 1), (0, np.e)), 2**0.5)
    assert_allclose(hpm.fisher_rao_distance((0, 2), (1e-12, 2)), 5e-13)
    close = stats.norm(0, 1), stats.norm(0.01, 1.01)
    assert_allclose(hpm.fisher_rao_distance(*close), 2 * hpm.hellinger_distance(*close), rtol=1e-4)
