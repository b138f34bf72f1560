"""Scores and Fisher matrices, against closed forms."""

import numpy as np
import pandas as pd
import pymc as pm
import pytest
from numpy.testing import assert_allclose
from scipy import special, stats

import hellingerpm as hpm


def test_scores():
    y = pd.Series([1.0, 3.0, -4.0], list("abc"))
    expected = np.c_[(y - 1) / 4, (y - 1) ** 2 / 8 - 0.5]
    for scores in (
        hpm.score("normal", y, mu=1, sigma=2),
        hpm.score(pm.Normal.dist(1, 2), y),
        hpm.score(stats.norm(1, 2), y),
    ):
        assert_allclose(scores, expected, atol=1e-8)
        assert list(scores.obs) == list("abc")
    assert_allclose(hpm.score(pm.Poisson.dist(2), y).sel(parameter="mu"), [-0.5, 0.5, np.nan])


GAMMA = [[special.polygamma(1, 2), -1 / 3], [-1 / 3, 2 / 9]]
GUMBEL = [[1, np.euler_gamma - 1], [np.euler_gamma - 1, np.pi**2 / 6 + (1 - np.euler_gamma) ** 2]]


@pytest.mark.parametrize(
    ("source", "parameters", "expected"),
    [
        ("normal", {"mu": 5, "sigma": 2}, np.diag([0.25, 0.5])),
        ("binomial", {"n": 10, "p": 0.2}, [[62.5]]),
        (pm.Gamma.dist(2, 3), {}, GAMMA),
        (pm.Gumbel, {"mu": 0, "beta": 1}, GUMBEL),
        (pm.Cauchy.dist(0, 2), {}, np.eye(2) / 8),
        (stats.logistic(3, 1), {}, np.diag([1 / 3, (np.pi**2 + 3) / 9])),
        (stats.expon(scale=2), {}, [[0.25]]),
        (stats.geom(0.5), {}, [[8.0]]),
    ],
)
def test_fisher_matrix(source, parameters, expected):
    assert_allclose(hpm.fisher_matrix(source, **parameters), expected, atol=1e-7)


def test_regression_scores_and_information():
    rng = np.random.default_rng(2)
    X, sigma = np.c_[np.ones(30), rng.normal(50, 9, 30)], rng.uniform(1, 2, 30)
    fit = hpm.Model.from_arrays(X, rng.normal(size=30), sigma=sigma).fit("mle")
    assert_allclose(hpm.fisher_matrix(fit), X.T / sigma**2 @ X)
    assert_allclose(hpm.score(fit), X * (fit.residuals.values / sigma**2)[:, None])
    assert_allclose(hpm.score(fit).sum("obs"), 0, atol=1e-9)


def test_fit_information_by_quadrature_matches_direct_sum():
    y = np.random.default_rng(3).negative_binomial(2, 0.02, 200)
    fit = hpm.Model.from_sample(y, "negative_binomial").fit("mle")
    direct = hpm.fisher_matrix("negative_binomial", **fit.params)
    assert_allclose(hpm.fisher_matrix(fit) / 200, direct, rtol=1e-3, atol=1e-7)
