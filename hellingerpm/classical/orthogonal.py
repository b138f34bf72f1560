"""Regression with errors in the predictors: total least squares and its Hellinger counterpart."""

from typing import NamedTuple

import numpy as np

from hellingerpm.estimation.optimizer import GradientState
from hellingerpm.estimation.pooled_density import PooledDensity
from hellingerpm.numerics.compilation import Array
from hellingerpm.numerics.least_squares import compute_blocked_grams
from hellingerpm.numerics.linalg import factorize_cholesky_batch, solve_cholesky_batch
from hellingerpm.regression.objectives.pooled import PooledObjective, ResidualAdjustments
from hellingerpm.regression.problem import RegressionProblem


class PredictorErrors(NamedTuple):
    """``matrix @ beta + origin`` is each predictor's error sd in the residual, divided by sigma."""

    matrix: Array
    origin: Array

    def compute_scale_ratio(self, beta: Array) -> tuple[Array, Array]:
        """Return the ratio of vertical to orthogonal residuals, and the gradient of its log.

        The maximum likelihood estimate of a row's true predictors is the observed ones plus this
        gradient times the vertical residual.
        """
        error_loadings = beta @ self.matrix.T + self.origin
        squared_ratio = 1 + np.vecdot(error_loadings, error_loadings)
        return np.sqrt(squared_ratio), error_loadings @ self.matrix / squared_ratio[:, None]


def solve_total_least_squares(joint: Array, weights: Array, errors: PredictorErrors) -> Array:
    """Minimize each fit's weighted sum of squared orthogonal residuals; NaN if that fails.

    `joint` is the design with the responses as its last row, and `weights` has shape (batch, rows).
    The minimum is a generalized eigenvector of the Gram matrix and the error covariance.
    """
    column_count = len(joint) - 1
    grams = compute_blocked_grams(joint, weights)
    is_full_rank = (
        factorize_cholesky_batch(grams[:, :column_count, :column_count].copy()) == column_count
    )
    grams[~is_full_rank] = np.eye(column_count + 1)
    error_factor = np.vstack([np.c_[-errors.matrix, errors.origin], np.eye(column_count + 1)[-1]])
    covariance = error_factor.T @ error_factor
    # The shift preserves the eigenvectors, and makes the Gram matrix of an exact fit nonsingular.
    spectral_shift = 1e-6 * weights.sum(axis=1)[:, None, None] * covariance / covariance.trace()
    diagonal_roots = np.sqrt(np.einsum("bjj->bj", grams + spectral_shift))
    eigenvalues, eigenvectors = np.linalg.eigh(
        (grams + spectral_shift) / diagonal_roots[:, None] / diagonal_roots[:, :, None]
    )
    whitener = eigenvectors / np.sqrt(eigenvalues.clip(1e-17))[:, None] / diagonal_roots[:, :, None]
    normal = np.matvec(whitener, np.linalg.svd(error_factor @ whitener)[2][:, 0])
    with np.errstate(all="ignore"):
        beta = -normal[:, :column_count] / normal[:, column_count:]
    # A hyperplane parallel to the response axis has no finite coefficients.
    return np.where((is_full_rank & (np.abs(beta) < 1e12).all(axis=1))[:, None], beta, np.nan)


class OrthogonalObjective(PooledObjective):
    """The pooled affinity of orthogonal residuals, whose scale is the last parameter.

    With r the scale ratio, their quantile residuals equal those of the vertical residuals at scale
    r * sigma, and their density is r times as large. Both come from the base class.
    """

    def __init__(
        self,
        problem: RegressionProblem,
        errors: PredictorErrors,
        density: PooledDensity,
        adjustments: ResidualAdjustments,
        batch_size: int,
        y: Array | None,
        counts: Array | None,
    ) -> None:
        super().__init__(problem, density, adjustments, batch_size, y, counts)
        self.errors = errors

    def _to_vertical(self, theta: Array) -> tuple[Array, Array, Array]:
        scale_ratio, log_ratio_gradient = self.errors.compute_scale_ratio(theta[:, :-1])
        log_scale_ratio = np.log(scale_ratio)[:, None]
        return (
            np.hstack([theta[:, :-1], theta[:, -1:] + log_scale_ratio]),
            log_scale_ratio,
            log_ratio_gradient,
        )

    def compute_gradient(self, theta: Array, refresh_metric: bool) -> GradientState:
        """Add the gradient through the scale ratio, which corrects the attenuation bias."""
        vertical, self.log_scale_ratio, log_ratio_gradient = self._to_vertical(theta)
        state = super().compute_gradient(vertical, refresh_metric)
        sum_of_squares = np.vecdot(
            self.total_weights, np.where(self.total_weights > 0, self.scores[1] + 1, 0.0)
        )
        gradient = state.gradient.copy()
        gradient[:, :-1] += sum_of_squares[:, None] * log_ratio_gradient
        self.log_sigma = theta[:, -1]
        return state._replace(
            gradient=gradient, natural_gradient=solve_cholesky_batch(self.cholesky_factor, gradient)
        )

    def compute_increase(self, theta: Array) -> Array:
        """Return the increase from the current iterate to `theta`, with the weights fixed."""
        vertical, log_scale_ratio, _ = self._to_vertical(theta)
        logp = self.problem.family.compute_logp_and_scores(
            self.y, self.problem.compute_point(vertical)
        )[0]
        increase = self.compute_logp_increase(logp + log_scale_ratio - self.log_scale_ratio)
        return increase + self.compute_linear_correction()[:, 0] * (theta[:, -1] - self.log_sigma)
