"""Numerical quantiles against SciPy's inverse CDFs."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats
from scipy.special import log_ndtr, ndtr

from hellingerpm.numerics.root_finding import find_count_quantiles, find_real_quantiles

SCORES = np.linspace(-5, 5, 20).reshape(2, 10)


@pytest.mark.parametrize("unit", [1e-200, 1e-12, 1.0, 1e12, 1e120])
@pytest.mark.parametrize("distribution", [stats.gamma(0.1), stats.beta(2, 5), stats.logistic(-3)])
def test_real_quantiles_are_accurate_in_any_unit(distribution, unit):
    with np.errstate(over="ignore"):
        actual = find_real_quantiles(lambda y: distribution.logcdf(y / unit), log_ndtr(SCORES))
    assert_allclose(actual / unit, distribution.ppf(ndtr(SCORES)), rtol=1e-9)


def test_each_element_has_its_own_location_and_full_precision():
    locations = np.array([[1.8e12], [-1e6]])
    actual = find_real_quantiles(lambda y: log_ndtr(y - locations), log_ndtr(SCORES))
    assert_allclose(actual, locations + SCORES, rtol=3e-16)


@pytest.mark.parametrize(("lower", "upper"), [(0.0, 1.0), (-0.3, 2.7), (-2.0, 0.0)])
def test_quantiles_at_censoring_bounds_are_exact(lower, upper):
    def compute_log_cdf(y):
        return np.where(y < lower, -np.inf, np.where(y >= upper, 0.0, log_ndtr(y)))

    actual, expected = (
        find_real_quantiles(compute_log_cdf, log_ndtr(SCORES)),
        SCORES.clip(lower, upper),
    )
    assert_allclose(actual, expected, atol=1e-13)
    assert_array_equal(actual[expected != SCORES], expected[expected != SCORES])


def test_overflow_in_the_far_tails_is_ignored():
    actual = find_real_quantiles(
        lambda y: np.where(np.abs(y) > 1e3, np.nan, log_ndtr(y)), log_ndtr(SCORES)
    )
    assert_allclose(actual, SCORES, atol=1e-13)


@pytest.mark.parametrize("mean", [1e-3, 4.0, 1e5])
def test_count_quantiles_are_exact(mean):
    distribution = stats.poisson(mean)
    actual = find_count_quantiles(distribution.logcdf, log_ndtr(SCORES))
    assert_array_equal(actual, distribution.ppf(ndtr(SCORES)))
