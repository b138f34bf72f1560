"""Cluster-robust and Newey-West standard errors, against R and against the true sampling error."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy.signal import lfilter

import hellingerpm as hpm
from hellingerpm.inference.autocorrelation import compute_long_run_meat

FIXTURES = Path(__file__).parents[1] / "fixtures"
PANEL = pd.read_csv(FIXTURES / "panel.csv")
# From panel_reference.R.
REFERENCE = pd.read_csv(FIXTURES / "panel_reference.csv", index_col="case")
SANDWICH_METHODS = ["hellinger", "mle", "mm", "huber", "tukey"]


@pytest.mark.parametrize(
    ("case", "formula", "keywords"),
    [
        ("cluster", "y ~ x + z", {"cluster": "firm"}),
        ("fixed_effects", "y ~ C(firm) + x + z", {"cluster": "firm"}),
        ("weighted_cluster", "y ~ x + z", {"cluster": "firm", "sampling_weights": "w"}),
        ("scaled_cluster", "y ~ x + z", {"cluster": "firm", "precision_weights": "w"}),
    ],
)
def test_least_squares_reproduces_estimatr(case, formula, keywords):
    fit, expected = hpm.Model(formula, PANEL, **keywords).fit("mle"), REFERENCE.loc[case]
    entries = slice(-1 - len(expected), -1)
    assert_allclose(fit.table()[:2, entries], expected[["estimate", "se"]].T, rtol=1e-6)
    assert_allclose(fit.solution.compute_degrees_of_freedom()[entries], expected["df"], rtol=1e-6)


@pytest.mark.parametrize(
    ("case", "formula", "keywords", "tolerance"),
    [
        ("weighted", "y ~ x + z", {"sampling_weights": "w"}, 0.02),
        ("two_way", "y ~ z", {"cluster": ["firm", "year"]}, 1e-6),
        # R applies the leverage correction to unstandardized residuals.
        ("poisson_cluster", "count ~ x + z", {"cluster": "firm", "family": "poisson"}, 0.04),
        # R corrects for leverage by the factor n / (n - p).
        ("hac", "y ~ x + z", {"hac_lags": 4}, 0.01),
    ],
)
def test_maximum_likelihood_agrees_with_r(case, formula, keywords, tolerance):
    fit, expected = hpm.Model(formula, PANEL, **keywords).fit("mle"), REFERENCE.loc[case]
    assert_allclose(fit.params.coef, expected["estimate"], rtol=1e-5)
    assert_allclose(fit.se.coef, expected["se"], rtol=tolerance)


@pytest.mark.parametrize("method", [*SANDWICH_METHODS, "l1", "tls"])
def test_copies_within_a_cluster_add_no_information(method):
    rng = np.random.default_rng(0)
    X = np.c_[np.ones(300), 3 * rng.normal(size=300)]
    y, rows = X @ [1, 2] + rng.normal(size=300), np.arange(300).repeat(4)
    original = hpm.Model.from_arrays(X, y).fit(method)
    copied = hpm.Model.from_arrays(X[rows], y[rows], cluster=rows).fit(method)
    assert_allclose(copied.se.coef, original.se.coef, rtol=0.12)
    assert_allclose(copied.se.sigma, original.se.sigma, rtol=0.25)
    assert "Clusters: 300" in " ".join(copied.summary().split())


@pytest.mark.parametrize(
    ("column_count", "keywords", "method"),
    [
        (1, {}, "hellinger"),
        (1, {}, "trimmed"),
        (1, {"sigma": 1.0}, "hellinger"),
        (2, {"family": "mvnormal"}, "hellinger"),
        (2, {"family": "mvnormal"}, "mle"),
    ],
)
def test_samples_allow_for_clusters(column_count, keywords, method):
    rng, cluster = np.random.default_rng(1), np.arange(2000) // 10
    y = np.sqrt(0.5) * (rng.normal(size=(200, 2))[cluster] + rng.normal(size=(2000, 2)))
    y = y[:, :column_count].squeeze()
    fit = hpm.Model.from_sample(y, cluster=cluster, **keywords).fit(method)
    # The design effect is 1 + 9 / 2, and 200 clusters estimate a standard error to 5%.
    assert_allclose(fit.se.mu, np.sqrt(5.5 / 2000), rtol=0.15)


def test_known_sigma_allows_for_clusters():
    rng, cluster = np.random.default_rng(2), np.arange(2000) // 10
    X = np.c_[np.ones(2000), rng.normal(size=200)[cluster]]
    y = np.sqrt(0.5) * (rng.normal(size=200)[cluster] + rng.normal(size=2000))
    fit = hpm.Model.from_arrays(X, y, sigma=1.0, cluster=cluster).fit()
    assert_allclose(fit.se.coef, np.sqrt(5.5 / 2000), rtol=0.2)


def test_two_way_covariance_is_positive_definite():
    # For this model, first + second - intersection has a negative eigenvalue.
    fit = hpm.Model("y ~ x + z + C(year)", PANEL, cluster=["firm", "year"]).fit("mle")
    assert np.linalg.eigvalsh(fit.cov).min() > 0


def test_frequencies_equal_repeated_rows():
    counts = np.resize([1, 3, 2], len(PANEL))
    weighted = hpm.Model("y ~ x + z", PANEL, freq_weights=counts, cluster="firm").fit("mle")
    repeated = hpm.Model("y ~ x + z", PANEL.loc[PANEL.index.repeat(counts)], cluster="firm")
    assert_allclose(weighted.table(), repeated.fit("mle").table(), rtol=1e-6)


def test_coverage_and_test_size_with_twelve_clusters():
    rng, cluster = np.random.default_rng(3), np.arange(180) // 15
    is_covered, p_values = [], []
    for _ in range(250):
        effects = rng.normal(size=(12, 4))[cluster] + rng.normal(size=(180, 4))
        y = effects[:, 0] + 15 * (rng.random(180) < 0.05)
        fit = hpm.Model.from_arrays(np.c_[np.ones(180), effects[:, 1:]], y, cluster=cluster).fit()
        is_covered.append(fit.table()[2:, :4].prod(axis=0) < 0)
        p_values.append(fit.wald_test(np.eye(4)[1:]).p_value)
    # Three Monte Carlo errors are 0.021 and 0.041.
    assert abs(np.mean(is_covered) - 0.95) < 0.021
    assert np.mean(np.less(p_values, 0.05)) < 0.05 + 0.041


def test_long_run_meat_of_an_autoregression():
    scores = lfilter([1], [1, -0.6], np.random.default_rng(4).normal(size=(2, 50_000)))
    # The long-run variance is 1 / (1 - 0.6)²; without prewhitening, 4 lags give 66% of it.
    assert_allclose(compute_long_run_meat(scores, 4) / 50_000, 6.25 * np.eye(2), atol=0.35)


@pytest.mark.parametrize("method", SANDWICH_METHODS)
def test_autocorrelated_errors_and_predictor(method):
    x, y = lfilter([1], [1, -0.6], np.random.default_rng(5).normal(size=(2, 5000)))
    fit = hpm.Model("y ~ x", {"x": x, "y": y}, hac_lags=4).fit(method)
    assert_allclose(fit.se.coef, np.sqrt(np.array([6.25, 1.36 / 0.64]) / 5000), rtol=0.12)
    margin = fit.predict({"x": [0.0]})["mean_interval"].diff("ci_bound").item() / 2
    assert_allclose(margin, 1.96 * fit.se.coef[0], rtol=0.01)
