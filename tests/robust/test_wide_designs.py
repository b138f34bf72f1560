"""The start of a design with many columns."""

import numpy as np
import pytest

import hellingerpm as hpm
from hellingerpm.numerics.conjugate_gradient import MIN_WIDE_COLUMN_COUNT, WideDesign
from hellingerpm.robust import irls
from hellingerpm.robust.s_estimator import compute_s_estimate

COLUMN_COUNT, ROW_COUNT = MIN_WIDE_COLUMN_COUNT + 6, 700


def simulate_whitened_cluster(seed):
    """Return data with 20% bad leverage points that no column and no principal component shows."""
    rng = np.random.default_rng(seed)
    Z, errors = rng.normal(size=(ROW_COUNT, COLUMN_COUNT - 1)), rng.normal(size=ROW_COUNT)
    Z[: ROW_COUNT // 5, 0] += 10
    errors[: ROW_COUNT // 5] += 30
    rotation = np.linalg.qr(rng.normal(size=(COLUMN_COUNT - 1,) * 2))[0]
    X = np.c_[np.ones(ROW_COUNT), np.linalg.qr(Z - Z.mean(axis=0))[0] @ rotation * ROW_COUNT**0.5]
    return X, X @ rng.normal(0, 10, COLUMN_COUNT) + errors


def compute_start_residuals(X, y):
    """Return the residuals of the S-estimate, divided by its scale."""
    problem = hpm.Model.from_arrays(X, y).specification.problem
    beta, scale = compute_s_estimate(problem.search_sample, sparse=False)
    return (problem.y - beta @ problem.columns) / scale


@pytest.mark.parametrize("seed", range(3))
def test_start_rejects_a_leverage_cluster(seed):
    outliers = np.abs(compute_start_residuals(*simulate_whitened_cluster(seed))) > 5
    assert outliers[: ROW_COUNT // 5].all() and not outliers[ROW_COUNT // 5 :].any()


def test_start_is_invariant_to_the_order_of_rows_and_columns():
    X, y = simulate_whitened_cluster(3)
    rng = np.random.default_rng(0)
    rows, columns = rng.permutation(ROW_COUNT), rng.permutation(COLUMN_COUNT)
    permuted = compute_start_residuals(X[rows][:, columns], y[rows])
    np.testing.assert_allclose(permuted, compute_start_residuals(X, y)[rows], atol=0.01)


@pytest.mark.parametrize("magnitude", [1.0, 1e6, 1e60])
def test_conjugate_gradients_ignore_an_extreme_row_of_weight_zero(magnitude):
    rng = np.random.default_rng(0)
    columns, y = rng.normal(size=(COLUMN_COUNT, ROW_COUNT)), rng.normal(size=ROW_COUNT)
    columns[3, 0] *= magnitude
    weights = np.r_[0.0, np.ones(ROW_COUNT - 1)]
    beta = WideDesign(columns, np.ones(ROW_COUNT)).fit_least_squares(y, weights[None])
    np.testing.assert_allclose(beta[0], np.linalg.lstsq(columns.T[1:], y[1:])[0], atol=1e-4)


@pytest.mark.parametrize(
    "config",
    [
        irls.S_ESTIMATOR_CONFIG,
        irls.IRLSConfig(irls.HUBER, 1.345, irls.MAD_SCALE, 0.5),
        irls.IRLSConfig(irls.BISQUARE, 4.685, irls.FIXED_SCALE),
    ],
)
def test_wide_irls_agrees_with_the_kernel(config, monkeypatch):
    rng = np.random.default_rng(0)
    columns, y = rng.normal(size=(COLUMN_COUNT, 3000)), rng.standard_t(3, (2, 3000))
    arguments = columns, y, np.ones(3000), np.zeros((2, COLUMN_COUNT)), 1.0, config, 2000, 1e-7
    wide = irls.run_irls(*arguments)
    monkeypatch.setattr(irls, "MIN_WIDE_COLUMN_COUNT", np.inf)
    expected = irls.run_irls(*arguments)
    assert wide.converged.all()
    np.testing.assert_allclose(wide.beta, expected.beta, atol=1e-4)
    np.testing.assert_allclose(wide.criterion, expected.criterion, rtol=1e-5)
