"""Equivariance under changes of units, offsets, coordinates, row order and frequency weights."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import hellingerpm as hpm

RESPONSES = {
    "normal": lambda rng, eta: rng.normal(eta),
    "gamma": lambda rng, eta: rng.gamma(4, np.exp(eta) / 4),
    "poisson": lambda rng, eta: rng.poisson(np.exp(eta)),
}
CASES = [
    ("normal", "hellinger"),
    ("normal", "mm"),
    ("gamma", "hellinger"),
    ("poisson", "hellinger"),
]
each_case = pytest.mark.parametrize(("family", "method"), CASES)
each_seed = pytest.mark.parametrize("seed", range(4))
each_column_count = pytest.mark.parametrize("column_count", [1, 3])


def simulate_contaminated(family, seed, column_count, row_count=80):
    rng = np.random.default_rng(seed)
    X = np.c_[np.ones(row_count), rng.normal(size=(row_count, column_count - 1))]
    y = RESPONSES[family](rng, X @ [1.5, 0.5, -0.3][:column_count]).astype(float)
    y[: row_count // 10] += 80
    return rng, X, y


def assert_fits_match(fit, coef, other):
    assert (abs(coef - fit.params.coef.values) < 2e-3 * fit.se.coef.values).all()
    assert_allclose(other.affinity, fit.affinity, atol=1e-5)


@each_seed
@each_column_count
@pytest.mark.parametrize("method", ["hellinger", "mm", "mle"])
def test_affine_changes_of_a_linear_model(seed, column_count, method):
    rng, X, y = simulate_contaminated("normal", seed, column_count)
    unit = -(10.0 ** rng.uniform(-8, 8))
    basis_change = np.triu(rng.normal(size=(column_count, column_count))) * 10.0 ** rng.uniform(
        -6, 6, column_count
    )
    shift = 1000 * rng.normal(size=column_count)
    fit = hpm.Model.from_arrays(X, y).fit(method)
    transformed = hpm.Model.from_arrays(X @ basis_change, unit * (y + X @ shift)).fit(method)
    assert_fits_match(
        fit, basis_change @ transformed.params.coef.values / unit - shift, transformed
    )
    assert_allclose(transformed.params.sigma / abs(unit), fit.params.sigma, rtol=1e-3)


@each_seed
@each_column_count
def test_units_of_a_positive_response_equal_an_offset(seed, column_count):
    rng, X, y = simulate_contaminated("gamma", seed, column_count)
    log_unit = rng.uniform(-20, 20)
    fit = hpm.Model.from_arrays(X, y, "gamma").fit()
    transformed = hpm.Model.from_arrays(X, y * np.exp(log_unit), "gamma", offset=log_unit).fit()
    assert_fits_match(fit, transformed.params.coef.values, transformed)


@each_seed
@each_column_count
@each_case
@pytest.mark.parametrize("row_count", [80, 6000])
def test_row_order(family, method, seed, column_count, row_count):
    rng, X, y = simulate_contaminated(family, seed, column_count, row_count)
    order = rng.permutation(row_count)
    fit, shuffled = (
        hpm.Model.from_arrays(X[rows], y[rows], family).fit(method) for rows in (..., order)
    )
    assert_fits_match(fit, shuffled.params.coef.values, shuffled)
    assert_allclose(shuffled.weights, fit.weights[order], atol=2e-3)


@each_seed
@each_column_count
@each_case
def test_frequency_weights_equal_repeated_rows(family, method, seed, column_count):
    rng, X, y = simulate_contaminated(family, seed, column_count)
    counts = rng.integers(1, 4, len(y))
    fit = hpm.Model.from_arrays(X, y, family, freq_weights=counts).fit(method)
    repeated = hpm.Model.from_arrays(X.repeat(counts, 0), y.repeat(counts), family).fit(method)
    assert_fits_match(fit, repeated.params.coef.values, repeated)
    assert_allclose(repeated.se.coef, fit.se.coef, rtol=5e-3)
