"""Joint M-estimation of a linear mean and a log-linear standard deviation."""

from typing import NamedTuple

import numpy as np

from hellingerpm.numerics.compilation import Array
from hellingerpm.numerics.linalg import invert_symmetric
from hellingerpm.robust.losses import Tukey

# The score z² / (z² + c) has the mean 1/2 at the standard normal for this c, so that half of the
# rows may be arbitrary. `MEDIAN_SCORE_SLOPE` is its expected derivative by log |z|.
MEDIAN_SCORE_CONSTANT, MEDIAN_SCORE_SLOPE = 0.3745, 0.3127
# Each monotone step changes a scale by up to a factor of 5, so these reach a ratio of 10,000.
_MONOTONE_STEP_COUNT = 6
# A fixed number of steps makes the estimate a continuous function of the data.
_STEP_COUNT = 16
# The prior variance of a feature's coefficient, at which the scale spans e^±5 over its range.
MAX_PRIOR_VARIANCE = 25.0
# Relative to the initial scale, a log scale is limited to this magnitude.
MAX_LOG_RATIO = 15.0
_CUTOFF = Tukey.c
# `fit_trend_slopes` starts near its solution, so it needs fewer steps.
_SLOPE_STEP_COUNT = 8


def _compute_weights(clipped_residuals: Array) -> Array:
    return (1 - (clipped_residuals / _CUTOFF) ** 2) ** 2


def _compute_bisquare_moments() -> tuple[Array, Array, Array]:
    """Return the constants of the scale's score ``w(z) (z² - k)`` at the standard normal.

    They are k, which makes its mean zero; its derivative over its variance; and the information
    per unit of weight.
    """
    nodes, masses = np.polynomial.hermite_e.hermegauss(101)
    masses, weights = masses / masses.sum(), _compute_weights(nodes.clip(-_CUTOFF, _CUTOFF))
    consistency = masses @ (weights * nodes**2) / (masses @ weights)
    scores = weights * (nodes**2 - consistency)
    derivative, variance = masses @ (scores * (nodes**2 - 1)), masses @ scores**2
    return consistency, derivative / variance, derivative**2 / variance / (masses @ weights)


_CONSISTENCY, _SCORE_FACTOR, _INFORMATION_FACTOR = _compute_bisquare_moments()


class ScaleRegression(NamedTuple):
    """A fit of ``y = beta @ columns + exp(gamma @ features) z``, whose first feature is 1.

    Attributes
    ----------
    covariance
        That of `gamma`, under normal errors and its prior.
    log_scale, residuals
        Each row's ``gamma @ features``, and its z, clipped where its weight reaches zero.
    weights, information
        Each row's count times its bisquare weight, and its information about its log scale.
    """

    beta: Array
    gamma: Array
    covariance: Array
    log_scale: Array
    residuals: Array
    weights: Array
    information: Array

    def center_log_scale(self, weights: Array) -> Array:
        """Return the log scale minus its weighted mean."""
        return self.log_scale - weights @ self.log_scale / weights.sum()


def compute_median_scores(residuals: Array) -> Array:
    """Return a monotone, bounded estimate of the log scale from each standardized residual."""
    squares = residuals.clip(-1e50, 1e50) ** 2
    return (squares / (squares + MEDIAN_SCORE_CONSTANT) - 0.5) / MEDIAN_SCORE_SLOPE


def fit_initial_log_scale(
    residuals: Array, counts: Array, features: Array, prior_variances: Array
) -> Array:
    """Return each row's log scale, from a monotone M-estimate that starts at zero.

    A redescending score alone would reject a group of rows whose scale is many times the others'.
    """
    projector = invert_symmetric(features * counts @ features.T + np.diag(1 / prior_variances))
    log_scale = np.zeros(residuals.size)
    for _ in range(_MONOTONE_STEP_COUNT):
        targets = log_scale + compute_median_scores(residuals * np.exp(-log_scale))
        log_scale = (projector @ (features @ (counts * targets)) @ features).clip(
            -MAX_LOG_RATIO, MAX_LOG_RATIO
        )
    return log_scale


def fit_scale_regression(
    columns: Array,
    y: Array,
    counts: Array,
    features: Array,
    log_scale: Array,
    prior_variances: Array,
    *,
    selects_features: bool = False,
) -> ScaleRegression:
    """Iterate bisquare scoring steps from coefficients of zero and the rows' `log_scale`.

    As in restricted maximum likelihood, a row of leverage h has an expected squared residual and
    an information of 1 - h. With `selects_features`, each slope's prior variance is estimated by
    automatic relevance determination (MacKay 1992), with `prior_variances` as the upper bound.
    """
    beta, variances = np.zeros(len(columns)), prior_variances.copy()
    for step in range(_STEP_COUNT):
        inverse_scale = np.exp(-log_scale)
        residuals = ((y - beta @ columns) * inverse_scale).clip(-_CUTOFF, _CUTOFF)
        unit_weights = _compute_weights(residuals)
        weights, freedom = unit_weights * counts, np.ones(y.size)
        if len(columns):
            scaled = np.where(weights > 0, columns * inverse_scale, 0.0)
            directions = invert_symmetric(scaled * weights @ scaled.T) @ scaled
            beta = beta + directions @ (weights * residuals)
            freedom = (1 - unit_weights * np.einsum("jr,jr->r", directions, scaled)).clip(1e-3)
        information = _INFORMATION_FACTOR * weights * freedom
        scores = _SCORE_FACTOR * weights * (residuals**2 - _CONSISTENCY * freedom)
        covariance = np.linalg.inv(features * information @ features.T + np.diag(1 / variances))
        gamma = covariance @ (features @ (information * log_scale + scores))
        log_scale = (gamma @ features).clip(-MAX_LOG_RATIO, MAX_LOG_RATIO)
        # The first steps use the full prior, so that no feature is dropped before it has an effect.
        if selects_features and step >= _STEP_COUNT // 4:
            determination = np.maximum(1 - covariance.diagonal() / variances, 1e-9)
            variances[1:] = np.minimum((gamma**2 / determination).clip(1e-9), prior_variances)[1:]
    return ScaleRegression(beta, gamma, covariance, log_scale, residuals, weights, information)


def fit_trend_slopes(residuals: Array, counts: Array, trend: Array) -> Array:
    """Return the slope of the log scale on `trend`, for each row of `residuals` and of `counts`.

    The residuals have been divided by ``exp(trend)``. The slopes have a standard normal prior.
    """
    log_scale = np.broadcast_to(trend, residuals.shape)
    for _ in range(_SLOPE_STEP_COUNT):
        standardized = (residuals * np.exp(trend - log_scale)).clip(-_CUTOFF, _CUTOFF)
        weights = _INFORMATION_FACTOR * counts * _compute_weights(standardized) + 1e-12
        targets = log_scale + _SCORE_FACTOR / _INFORMATION_FACTOR * (standardized**2 - _CONSISTENCY)
        fractions = weights / weights.sum(axis=1, keepdims=True)
        centered = trend - (fractions @ trend)[:, None]
        slopes = np.vecdot(weights * centered, targets) / (np.vecdot(weights, centered**2) + 1)
        log_scale = np.vecdot(fractions, targets)[:, None] + slopes[:, None] * centered
    return slopes
