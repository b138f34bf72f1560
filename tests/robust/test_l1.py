"""L1 regression on wide and on tall designs, against a linear program."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.optimize import linprog

import hellingerpm as hpm
from hellingerpm.robust.l1 import solve_least_absolute


def make_design(kind, rng, row_count, column_count):
    if kind == "levels":
        levels = np.r_[
            np.arange(column_count),
            rng.geometric(4 / column_count, row_count - column_count) % column_count,
        ]
        return np.eye(column_count)[levels]
    X = np.c_[np.ones(row_count), rng.normal(size=(row_count, column_count - 1))]
    X[: row_count // 10, 1] += 30 * (kind == "leverage")
    return X


@pytest.mark.parametrize("shape", [(600, 40), (3000, 4)])
@pytest.mark.parametrize("kind", ["normal", "low_noise", "leverage", "levels", "weighted"])
def test_the_minimum_matches_a_linear_program(kind, shape):
    rng = np.random.default_rng(3)
    X, row_count = make_design(kind, rng, *shape), shape[0]
    y = X @ rng.normal(size=shape[1]) * (1e5 if kind == "low_noise" else 1) + rng.normal(
        size=row_count
    )
    y[: row_count // 10] += 50
    counts = rng.integers(0, 5, row_count) if kind == "weighted" else np.ones(row_count)
    coef = hpm.Model.from_arrays(X, y, freq_weights=counts).fit("l1").params.coef.values
    residuals = y - X @ coef
    dual = linprog(-residuals, A_eq=X.T, b_eq=np.zeros(shape[1]), bounds=np.c_[-counts, counts])
    assert counts @ np.abs(residuals) == pytest.approx(-dual.fun, rel=1e-8)


@pytest.mark.parametrize("size", [12, 80, 2600])
@pytest.mark.parametrize("tied", [False, True])
def test_weighted_l1_matches_a_linear_program(size, tied):
    rng = np.random.default_rng(size)
    X = np.c_[np.ones(size), rng.normal(size=(size, 2)), np.arange(size) < 3]
    y = X.sum(axis=1) + rng.standard_t(2, (2, size))
    X, y = (X.round(), y.round()) if tied else (X, y)
    weights = rng.poisson(1.0, y.shape).astype(float)
    for start in (None, np.ones(4)):
        result = solve_least_absolute(X.T.copy(), y, weights, start)
        assert result.converged.all()
        for beta, response, w in zip(result.beta, y, weights):
            dual = linprog(-response, A_eq=X.T, b_eq=np.zeros(4), bounds=np.c_[-w, w])
            assert_allclose(w @ np.abs(response - X @ beta), -dual.fun, rtol=1e-9, atol=1e-9)
