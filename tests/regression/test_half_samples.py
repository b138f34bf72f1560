"""The sampling error that estimated weight and variance functions add to the coefficients."""

import pickle

import numpy as np
from numpy.testing import assert_allclose

import hellingerpm as hpm


def simulate_proportional_noise(rng, exponent):
    x = rng.lognormal(size=200)
    return np.c_[np.ones(200), x], x**exponent * np.exp(0.25 * rng.normal(size=200))


def test_errors_match_the_sampling_error_under_a_curved_mean():
    rng = np.random.default_rng(0)
    models = [hpm.Model.from_arrays(*simulate_proportional_noise(rng, 1.3)) for _ in range(40)]
    fits = [model.fit() for model in models]
    sd = np.std([fit.solution.values[1] for fit in fits])
    # The sandwich alone gives half of the standard deviation.
    assert 0.7 < np.median([fit.se.coef[1] for fit in fits[:8]]) / sd < 1.5


def test_errors_grow_if_a_curved_mean_decides_which_rows_are_rejected():
    rng = np.random.default_rng(2)
    samples = [simulate_proportional_noise(rng, 1.5) for _ in range(40)]
    fits = [
        hpm.Model("y ~ x", {"x": X[:, 1], "y": y}, dispersion_formula="~ 1").fit()
        for X, y in samples
    ]
    sd = np.std([fit.solution.values[1] for fit in fits])
    assert 0.6 < np.median([fit.se.coef[1] for fit in fits[:15]]) / sd < 1.5


def test_the_term_is_small_under_the_right_mean_and_ignores_the_row_order():
    rng = np.random.default_rng(1)
    X = np.c_[np.ones(200), rng.lognormal(size=200)]
    y = X[:, 1] * (1 + 0.1 * rng.normal(size=200))
    fit = hpm.Model.from_arrays(X, y).fit()
    solution = pickle.loads(pickle.dumps(fit.solution))
    ratios = (
        solution.sampling_covariance.diagonal() / solution.compute_working_covariance().diagonal()
    )
    assert (ratios[:2] > 1).all() and (ratios < 1.4).all()
    assert_allclose(hpm.Model.from_arrays(X[::-1], y[::-1]).fit().se.coef, fit.se.coef, rtol=0.01)
