"""The baselines against R, and against brute force."""

import json
from itertools import combinations
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.optimize import linprog
from scipy.stats import trim_mean

import hellingerpm as hpm
from hellingerpm.classical.minimax import minimize_quantile_exhaustively

REFERENCE = json.loads((Path(__file__).parents[1] / "fixtures" / "r_reference.json").read_text())


@pytest.fixture(params=REFERENCE["regression"])
def case(request):
    expected = REFERENCE["regression"][request.param]
    return hpm.Model(expected["formula"], hpm.load_data(request.param)), expected


@pytest.mark.parametrize(
    ("method", "key"),
    [("mle", "ols"), ("huber", "rlm_huber"), ("tukey", "rlm_bisquare"), ("mm", "lmrob")],
)
def test_coefficients_match_r(case, method, key):
    model, expected = case
    fit, errors = model.fit(method), np.minimum(expected["ols"]["se"], expected["lmrob"]["se"])
    assert (np.abs(fit.params.coef - expected[key]["coef"]) < 0.01 * errors).all()
    assert_allclose(
        fit.params.sigma, expected[key].get("scale", expected["ols"]["sigma"]), rtol=0.01
    )


def test_mm_has_the_errors_and_outliers_of_lmrob(case):
    fit, expected = case[0].fit("mm"), case[1]["lmrob"]
    assert_allclose(fit.se.coef, expected["se"], rtol=0.08)
    assert np.flatnonzero(fit.outliers).tolist() == expected["outliers"]


def test_objectives_are_as_good_as_those_of_r(case):
    model, expected = case
    l1, lms, lts = (np.sort(model.fit(m).residuals.values ** 2) for m in ("l1", "lms", "lts"))
    best = expected.get("lms_global", expected["lms"])
    assert np.sqrt(l1).sum() <= expected["rq"]["sum_abs_resid"] * (1 + 1e-9)
    assert lms[best["quantile"] - 1] <= best["criterion"] * (1 + 1e-9)
    assert lts[: expected["lts"]["quan"]].sum() <= expected["lts"]["objective"] * (1 + 1e-9)


@pytest.mark.parametrize("name", REFERENCE["univariate"])
def test_samples_match_r(name):
    expected, y = REFERENCE["univariate"][name], hpm.load_data(name)["value"]
    model = hpm.Model.from_sample(y)
    median = model.fit("median").params
    assert_allclose(median.mu, expected["median"], rtol=1e-12)
    assert_allclose(median.sigma, expected["mad"], rtol=1e-5)
    assert_allclose(model.fit("trimmed").params.mu, expected["trimmed_mean_10"])
    assert_allclose(model.fit("trimmed", trim=0.2).params.mu, expected["trimmed_mean_20"])
    huber = hpm.Model.from_sample(y, sigma=expected["mad"]).fit("huber", k=1.5)
    assert_allclose(huber.params.mu, expected["huber"]["mu"], rtol=1e-6)


@pytest.mark.parametrize("size", [2, 7, 10, 3000, 6001])
def test_median_and_trimmed_mean_match_numpy_and_scipy(size):
    y = np.random.default_rng(size).standard_cauchy(size)
    model = hpm.Model.from_sample(y)
    assert_allclose(model.fit("median").params.mu, np.median(y), atol=1e-12)
    assert_allclose(model.fit("trimmed", trim=0.15).params.mu, trim_mean(y, 0.15), atol=1e-12)


def test_l1_of_groups_gives_their_medians():
    y, group = np.random.default_rng(0).normal(size=24), np.repeat(range(4), 6)
    fit = hpm.Model("y ~ 0 + C(group)", {"y": y, "group": group}).fit("l1")
    assert_allclose(fit.params.coef, np.median(y.reshape(4, 6), axis=1))


def solve_chebyshev(X, y):
    constraints = np.c_[np.r_[X, -X], -np.ones(2 * len(y))]
    return linprog(np.eye(X.shape[1] + 1)[-1], constraints, np.r_[y, -y], bounds=(None, None)).fun


@pytest.mark.parametrize("seed", range(6))
def test_lms_and_lts_are_exact_on_small_problems(seed):
    rng = np.random.default_rng(seed)
    # Half of the designs have repeated rows and singular subsets.
    X = rng.normal(size=(8, 3)) if seed % 2 else np.r_[np.eye(3), rng.integers(-1, 2, (5, 3))]
    y, rank = rng.standard_t(2, 8), 5 + seed // 3
    subsets = [list(rows) for rows in combinations(range(8), rank)]
    model, min_half_width = (
        hpm.Model.from_arrays(X, y),
        min(solve_chebyshev(X[s], y[s]) for s in subsets),
    )

    lms = model.fit("lms", quantile=rank)
    assert_allclose(np.sort(np.abs(lms.residuals))[rank - 1], min_half_width, rtol=1e-7)
    assert "global minimum" in lms.summary()
    beta, _ = minimize_quantile_exhaustively(
        X.T.copy(), y, np.ones(8), float(rank), np.zeros(3), np.inf
    )
    assert_allclose(np.sort(np.abs(y - X @ beta))[rank - 1], min_half_width, rtol=1e-7)

    min_sum_of_squares = min(
        ((y[s] - X[s] @ np.linalg.lstsq(X[s], y[s])[0]) ** 2).sum() for s in subsets
    )
    assert_allclose(
        np.sort(model.fit("lts", quantile=rank).residuals ** 2)[:rank].sum(), min_sum_of_squares
    )


def test_keeping_every_row_gives_the_chebyshev_and_least_squares_fits():
    rng = np.random.default_rng(0)
    X, y = rng.normal(size=(300, 4)), rng.normal(size=300)
    model = hpm.Model.from_arrays(X, y)
    assert_allclose(np.abs(model.fit("lms", quantile=1.0).residuals).max(), solve_chebyshev(X, y))
    assert_allclose(model.fit("lts", quantile=1.0).params.coef, np.linalg.lstsq(X, y)[0])


def test_a_low_quantile_recovers_a_minority_line():
    rng = np.random.default_rng(0)
    x = rng.uniform(0, 10, 100)
    y = np.r_[1 + 2 * x[:35] + rng.normal(0, 0.05, 35), rng.uniform(-30, 50, 65)]
    fit = hpm.Model("y ~ x", {"x": x, "y": y}).fit("lms", quantile=0.3)
    assert_allclose(fit.params.coef, [1, 2], atol=0.1)
    assert fit.outliers[:35].sum() == 0
    assert fit.outliers[35:].sum() > 60


def test_mm_errors_scale_with_the_noise():
    x, noise = np.random.default_rng(0).normal(size=(2, 60))
    large, small = (
        hpm.Model("y ~ x", {"x": x, "y": x + scale * noise}).fit("mm").se for scale in (1.0, 1e-9)
    )
    assert_allclose(small.sigma, 1e-9 * large.sigma, rtol=0.01)
    assert_allclose(small.coef, 1e-9 * large.coef, rtol=0.01)
