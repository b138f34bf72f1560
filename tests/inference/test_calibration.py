"""The curvature adjustment, on log-likelihoods that are exactly quadratic."""

import numpy as np
import pytensor.tensor as pt
from numpy.testing import assert_allclose
from scipy import stats

from hellingerpm.inference.calibration import (
    adjust_parameters,
    adjust_precision,
    build_identity_adjustment,
    compute_curvature_adjustment,
    compute_model_factor,
)

CENTER = np.array([1.0, -2.0, 0.5])
MODEL_FACTOR = np.array([[1.0, 0, 0], [0.8, 0.5, 0], [0.1, -0.2, 2.0]])
MODEL_COVARIANCE = MODEL_FACTOR @ MODEL_FACTOR.T
SANDWICH = MODEL_FACTOR @ np.array([[3.0, 1, 0], [1, 2, 0.3], [0, 0.3, 0.6]]) @ MODEL_FACTOR.T
POINTS = np.random.default_rng(0).normal(0, 5, (10, 3))


def compute_adjusted_covariance(*arguments, **options):
    adjustment = compute_curvature_adjustment(CENTER, MODEL_FACTOR, *arguments, **options)
    return np.linalg.inv(adjust_precision(np.linalg.inv(MODEL_COVARIANCE), adjustment))


def test_large_sample_has_the_sandwich_covariance():
    assert_allclose(compute_adjusted_covariance(SANDWICH, np.inf), SANDWICH)


def test_adjusted_log_likelihood_is_a_multivariate_t():
    adjustment = compute_curvature_adjustment(CENTER, MODEL_FACTOR, SANDWICH, 7.0, shrink=False)
    adjusted = adjust_parameters(POINTS, adjustment)
    logp = stats.multivariate_normal(CENTER, MODEL_COVARIANCE).logpdf(adjusted)
    assert np.ptp(logp - stats.multivariate_t(CENTER, SANDWICH, 7).logpdf(POINTS)) < 1e-6
    symbolic = adjust_parameters(pt.as_tensor(POINTS[0]), adjustment)
    assert_allclose(symbolic.eval(mode="FAST_COMPILE"), adjusted[0])


def test_identity_adjustment_leaves_the_parameters():
    assert_allclose(adjust_parameters(POINTS, build_identity_adjustment(3)), POINTS)


def test_each_parameter_has_its_own_t_interval():
    degrees_of_freedom = np.array([3.0, 10.0, np.inf])
    adjustment = compute_curvature_adjustment(
        CENTER, np.eye(3), np.eye(3), degrees_of_freedom, shrink=False
    )
    sd = adjust_precision(np.eye(3), adjustment).diagonal() ** -0.5
    assert_allclose(sd * stats.norm.ppf(0.975), stats.t.ppf(0.975, degrees_of_freedom))


def test_noisy_sandwich_is_shrunk_unless_it_clearly_differs():
    ratios, degrees_of_freedom = np.array([0.8, 20.0, 1.0]), np.array([6.0, 6.0, 1000.0])
    adjustment = compute_curvature_adjustment(
        CENTER, np.eye(3), np.diag(ratios), degrees_of_freedom
    )
    variances = 1 / adjust_precision(np.eye(3), adjustment).diagonal()
    t_inflation = (stats.t.ppf(0.975, 6) / stats.norm.ppf(0.975)) ** 2
    assert_allclose(variances, [1, 20 * t_inflation, 1], rtol=0.07)


def test_very_small_sample_keeps_the_model_covariance():
    assert_allclose(
        compute_adjusted_covariance(2 * MODEL_COVARIANCE, 3.0, 3.0), MODEL_COVARIANCE, rtol=0.02
    )


def test_singular_sandwich_keeps_a_quarter_of_the_model_variance():
    assert_allclose(compute_adjusted_covariance(np.zeros((3, 3)), np.inf), MODEL_COVARIANCE / 4)


def test_unidentified_parameter_keeps_its_conditional_variance():
    sandwich = SANDWICH + np.diag([0, 0, 1e8])
    adjusted = compute_adjusted_covariance(sandwich, np.inf, is_identified=np.arange(3) < 2)
    assert_allclose(adjusted[:2, :2], SANDWICH[:2, :2], atol=1e-6)
    assert_allclose(np.linalg.inv(adjusted)[2, 2], np.linalg.inv(MODEL_COVARIANCE)[2, 2])


def test_model_factor_inverts_the_curvature():
    approximation, precision = 1.2 * MODEL_FACTOR + 0.05, np.linalg.inv(MODEL_COVARIANCE)
    curvature = approximation.T @ precision @ approximation
    factor = compute_model_factor(lambda whitened: -curvature @ whitened, approximation)
    assert_allclose(factor @ factor.T, MODEL_COVARIANCE)
