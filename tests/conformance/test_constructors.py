"""Awkward but ordinary data give the same right answer through every constructor."""

from typing import NamedTuple

import numpy as np
import pandas as pd
import pymc as pm
import pytensor.tensor as pt
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import hellingerpm as hpm


class Estimate(NamedTuple):
    """A fit's coefficients and their errors, its dispersion, and its rejected rows' labels."""

    coef: np.ndarray
    se: np.ndarray
    dispersion: float
    outliers: list
    fit: hpm.Fit


def make_normal_scores(count):
    return stats.norm.ppf((np.arange(count) + 0.5) / count)


def make_noise(count):
    return np.random.default_rng(0).permutation(make_normal_scores(count))


def describe_fit(fit, dispersion="sigma"):
    coef, se = (np.atleast_1d(values["coef"].values) for values in (fit.params, fit.se))
    outliers = fit.outliers.obs.values[fit.outliers.values].tolist()
    return Estimate(coef, se, float(fit.params[dispersion]), outliers, fit)


def add_intercept(X):
    return np.c_[np.ones(len(X)), X]


def fit_formula(X, y):
    data = pd.DataFrame(add_intercept(X)[:, 1:]).add_prefix("x").assign(y=y)
    return describe_fit(hpm.Model("y ~ .", data).fit())


def fit_arrays(X, y):
    return describe_fit(hpm.Model.from_arrays(add_intercept(X), y).fit())


def fit_pymc(X, y):
    design = add_intercept(X)
    with pm.Model() as model:
        mean = pt.dot(design, pm.Flat("coef", shape=design.shape[1]))
        pm.Normal("y", mean, pm.HalfFlat("sigma"), observed=y)
    return describe_fit(hpm.Model.from_pymc(model).fit())


def fit_sklearn(X, y):
    return describe_fit(hpm.HellingerRegressor().fit(add_intercept(X)[:, 1:], y).fit_)


def fit_sample(y):
    fit = hpm.Model.from_sample(y).fit()
    return fit, float(fit.params["mu"]), float(fit.params["sigma"])


def fit_intercept_formula(y):
    fit = hpm.Model("y ~ 1", {"y": y}).fit()
    return fit, float(fit.params["coef"][0]), float(fit.params["sigma"])


def fit_pymc_sample(y):
    with pm.Model() as model:
        pm.Normal("y", pm.Flat("mu"), pm.HalfFlat("sigma"), observed=y)
    fit = hpm.Model.from_pymc(model).fit()
    return fit, float(fit.params["mu"]), float(fit.params["sigma"])


def fit_multivariate_sample(y):
    fit = hpm.Model.from_sample(y[:, None], family="mvnormal").fit()
    return fit, float(fit.params["mu"][0]), float(np.sqrt(fit.params["cov"][0, 0]))


@pytest.mark.parametrize("fit_line", [fit_formula, fit_arrays, fit_pymc, fit_sklearn])
class TestRegression:
    def test_exact_fit(self, fit_line):
        x = np.arange(21.0)
        y = 3 - 0.5 * x
        y[[4, 17]] = 90
        estimate = fit_line(x, y)
        assert_allclose([*estimate.coef, estimate.dispersion], [3, -0.5, 0], atol=1e-6)
        assert estimate.outliers == [4, 17] and "exact fit" in estimate.fit.summary()

    def test_constant_response(self, fit_line):
        estimate = fit_line(np.arange(12.0), np.full(12, 7.25))
        assert_allclose([*estimate.coef, estimate.dispersion], [7.25, 0, 0], atol=1e-6)

    def test_coarse_rounding(self, fit_line):
        x = make_normal_scores(400)
        estimate = fit_line(x, np.round(0.2 * x + 0.5 * make_noise(400)))
        assert abs(estimate.coef[1] - 0.2) < 2 * estimate.se[1] and len(estimate.outliers) <= 2

    def test_timestamps(self, fit_line):
        index = np.arange(50.0)
        estimate = fit_line(1.8e12 + 6e4 * index, 10 + 0.5 * index + 0.1 * make_noise(50))
        assert_allclose(estimate.coef[1], 0.5 / 6e4, rtol=0.01)

    @pytest.mark.parametrize("unit", [1e-12, 1e12])
    def test_units(self, fit_line, unit):
        x = np.arange(40.0)
        y = 1 + 2 * x + make_noise(40) + 60 * (x < 4)
        plain, scaled = fit_line(x, y), fit_line(x, y * unit)
        assert (np.abs(scaled.coef / unit - plain.coef) < 0.01 * plain.se).all()
        assert_allclose(scaled.se / unit, plain.se, rtol=0.01)
        assert scaled.outliers == [0, 1, 2, 3]

    @pytest.mark.parametrize("fill_value", [9.97e36, 1e300])
    def test_fill_value(self, fit_line, fill_value):
        x = np.arange(40.0)
        y = 1 + 2 * x + make_noise(40)
        without, estimate = fit_line(x[1:], y[1:]), fit_line(x, np.r_[fill_value, y[1:]])
        assert (np.abs(estimate.coef - without.coef) < 0.1 * without.se).all()
        assert estimate.outliers == [0]

    def test_rare_levels(self, fit_line):
        level = np.repeat(np.arange(7), [40, 40, 4, 4, 4, 4, 1])
        estimate = fit_line(np.eye(7)[level, 1:], 10 * level + 0.1 * make_noise(97))
        assert_allclose(estimate.coef, 10 * np.arange(7), atol=0.3)
        assert not estimate.outliers and (estimate.se > 0.01).all()

    def test_row_order(self, fit_line):
        stars, order = hpm.load_data("stars"), np.random.default_rng(0).permutation(47)
        x, y = stars["log_Te"].to_numpy(), stars["log_light"].to_numpy()
        first, second = fit_line(x, y), fit_line(x[order], y[order])
        assert (np.abs(first.coef - second.coef) < 0.01 * first.se).all()

    def test_leverage_cluster(self, fit_line):
        x = np.r_[np.linspace(0, 5, 40), np.full(8, 30.0)]
        estimate = fit_line(x, np.r_[1 + 2 * x[:40] + 0.2 * make_noise(40), np.zeros(8)])
        assert_allclose(estimate.coef, [1, 2], atol=0.15)
        assert estimate.outliers == list(range(40, 48))

    def test_standard_errors_are_those_of_the_covariance(self, fit_line):
        x = make_normal_scores(60)
        estimate = fit_line(x, x + make_noise(60))
        assert_allclose(estimate.se, np.sqrt(estimate.fit.cov.values.diagonal()[:2]))

    def test_agreement_with_the_formula(self, fit_line):
        rng = np.random.default_rng(1)
        X = rng.normal(size=(200, 2))
        y = X @ [1, -1] + rng.normal(size=200) + 12 * (np.arange(200) < 20)
        expected, estimate = fit_formula(X, y), fit_line(X, y)
        assert (np.abs(estimate.coef - expected.coef) < 0.1 * expected.se).all()
        assert_allclose(estimate.se, expected.se, rtol=0.05)


@pytest.mark.parametrize("fit_line", [fit_formula, fit_arrays, fit_pymc])
class TestIncompleteDesign:
    def test_missing_predictor(self, fit_line):
        x = np.arange(30.0)
        y = 1 + 2 * x + make_noise(30)
        with pytest.warns(UserWarning, match="Dropped 1 of 30") as record:
            estimate = fit_line(np.r_[np.nan, x[1:]], y)
        expected = fit_line(x[1:], y[1:])
        assert len(record) == 1 and estimate.fit.weights.obs.values[0] == 1
        assert (np.abs(estimate.coef - expected.coef) < 0.01 * expected.se).all()

    def test_duplicated_column_is_named(self, fit_line):
        x = make_normal_scores(30)
        with pytest.raises(ValueError, match=r"x1|coef"):
            fit_line(np.c_[x, x], x + make_noise(30))


@pytest.mark.parametrize(
    "fit_location", [fit_sample, fit_intercept_formula, fit_pymc_sample, fit_multivariate_sample]
)
class TestSample:
    def test_zero_mad(self, fit_location):
        _, location, scale = fit_location(np.r_[np.full(16, 5.0), 4, 4, 6, 9])
        assert abs(location - 5) < 0.15 and np.isfinite(scale)

    def test_two_populations(self, fit_location):
        y = np.r_[make_normal_scores(60), 10 + make_normal_scores(40)]
        fit, location, scale = fit_location(y)
        assert_allclose([location, scale], [0, 1], atol=0.1)
        assert "rival" in fit.summary()

    def test_fill_value(self, fit_location):
        fit, location, scale = fit_location(np.r_[1e300, make_normal_scores(50)])
        assert_allclose([location, scale], [0, 1], atol=0.1)
        assert fit.outliers.values.nonzero()[0].tolist() == [0]
