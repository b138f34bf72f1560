"""Blocked evaluation matches unblocked evaluation, and bounds peak memory."""

import tracemalloc

import numpy as np
import pytest
from numpy.testing import assert_allclose

import hellingerpm as hpm
from hellingerpm.numerics import blocks


def simulate_contaminated(family, row_count, column_count):
    rng = np.random.default_rng(0)
    X = np.c_[np.ones(row_count), rng.normal(size=(row_count, column_count - 1))]
    mean = np.exp(1 + X[:, 1] / 2)
    y = {"normal": rng.normal(X[:, 1]), "poisson": rng.poisson(mean), "gamma": rng.gamma(3, mean)}
    X[: row_count // 10, 1] += 8
    return X, y[family]


@pytest.mark.parametrize("family", ["normal", "poisson", "gamma"])
def test_blocks_do_not_change_the_fit(family, monkeypatch):
    data = simulate_contaminated(family, 70_000, 3)
    blocked = hpm.Model.from_arrays(*data, family).fit()
    standard_errors, weights = blocked.se.to_stacked_array("all", ()), blocked.weights
    monkeypatch.setattr(blocks, "BLOCK_ROW_COUNT", 10**6)
    unblocked = hpm.Model.from_arrays(*data, family).fit()
    assert type(blocked.solution.objective) is not type(unblocked.solution.objective)
    assert (abs(blocked.solution.values - unblocked.solution.values) < 1e-3 * standard_errors).all()
    assert_allclose(standard_errors, unblocked.se.to_stacked_array("all", ()), rtol=1e-4)
    assert_allclose(weights, unblocked.weights, atol=1e-4)


def test_rare_level_among_many_rows():
    X, y = simulate_contaminated("normal", 100_000, 3)
    X[:, 2] = np.isin(np.arange(100_000), [20_011, 50_021, 70_001])
    fit = hpm.Model.from_arrays(X, y + 40 * X[:, 2]).fit()
    assert (abs(fit.params.coef - [0, 1, 40]) < 4 * fit.se.coef).all() and fit.se.coef[2] < 1.5


def test_rare_levels_resist_outliers():
    rng = np.random.default_rng(0)
    frequencies = np.arange(1, 81) ** -1.5
    group = rng.choice(80, 60_000, p=frequencies / frequencies.sum())
    y = 3 * group + rng.normal(size=group.size) + 50 * (rng.random(group.size) < 0.1)
    fit = hpm.Model("y ~ 0 + C(g)", {"g": group, "y": y}).fit()
    assert_allclose(fit.params.coef, 3 * np.arange(80), atol=1)


def test_wide_design():
    fit = hpm.Model.from_arrays(*simulate_contaminated("normal", 2000, 60)).fit()
    assert (abs(fit.params.coef - np.eye(60)[1]) < 4.5 * fit.se.coef).all()
    assert fit.outliers[:200].mean() > 0.98


def test_memory_stays_below_twice_the_data():
    X, y = simulate_contaminated("normal", 1_000_000, 5)
    assert hpm.Model.from_arrays(X[::10], y[::10]).fit().se.sigma > 0
    tracemalloc.start()
    assert hpm.Model.from_arrays(X, y).fit().se.sigma > 0
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2 * (X.nbytes + y.nbytes)
