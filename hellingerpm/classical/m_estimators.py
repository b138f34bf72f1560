"""Huber's and Tukey's M-estimators, with the defaults of R's ``MASS::rlm``."""

from dataclasses import dataclass

import numpy as np

from hellingerpm.classical.baseline import (
    BaselineEstimate,
    BaselineEstimator,
    BaselineSolution,
    LinearBatch,
    compute_log_mad_influence,
    fit_baseline,
)
from hellingerpm.classical.m_sandwich import compute_m_sandwich
from hellingerpm.numerics.compilation import Array
from hellingerpm.numerics.linalg import compute_weighted_grams, factorize_cholesky_batch
from hellingerpm.regression.problem import RegressionProblem
from hellingerpm.regression.solutions.base import RegressionSolution
from hellingerpm.robust.irls import FIXED_SCALE, MAD_SCALE, IRLSConfig, run_irls
from hellingerpm.robust.l1 import solve_least_absolute
from hellingerpm.robust.losses import Huber, Loss, Squared, Tukey

# Responses above this magnitude, in working units, are excluded from the least-squares start.
_MAX_START_RESPONSE = 1e8
_MAX_ITER = 2000


@dataclass(frozen=True)
class MEstimator(BaselineEstimator):
    """An M-estimator fitted by IRLS. Each step recomputes the MAD unless `has_known_scale`."""

    loss: Loss
    has_known_scale: bool
    sparse: bool
    weight_loss: Loss = Tukey()
    # The standard deviation of the rounding error, in rounding steps.
    dither_threshold = 12**-0.5

    def fit(self, data: LinearBatch) -> BaselineEstimate:
        """Start from least squares, or from L1 if the rows with positive weight lose rank."""
        columns, y, counts = data
        tol = 1e-4 / counts.sum() ** 0.5 if y.size > 500 else 1e-9
        redescends = isinstance(self.loss, Tukey)
        if not (redescends and self.has_known_scale):
            start_counts = counts * (np.abs(y) < _MAX_START_RESPONSE)
            least_squares_config, zero = (
                IRLSConfig(*Squared().definition, FIXED_SCALE),
                np.zeros((1, len(columns))),
            )
            start = run_irls(columns, y, start_counts, zero, 1.0, least_squares_config, 1).beta
            estimate = self._solve(data, start, tol)
            if not (redescends and self.sparse) or self._has_full_rank(data, estimate):
                return estimate
        return self._solve(data, solve_least_absolute(*data).beta, tol)

    def refit(self, data: LinearBatch, previous: BaselineEstimate) -> BaselineEstimate:
        """Start from the previous estimate."""
        start = previous.beta.repeat(max(len(data.y), len(data.counts)), axis=0)
        return self._solve(data, start, 1e-3 / data.counts[0].sum() ** 0.5)

    def _solve(self, data: LinearBatch, start: Array, tol: float) -> BaselineEstimate:
        scale_settings = (FIXED_SCALE, None) if self.has_known_scale else (MAD_SCALE, 0.5)
        result = run_irls(
            *data, start, 1.0, IRLSConfig(*self.loss.definition, *scale_settings), _MAX_ITER, tol
        )
        return BaselineEstimate(result.beta, result.scale, result.n_iter, result.converged)

    def _has_full_rank(self, data: LinearBatch, estimate: BaselineEstimate) -> bool:
        is_inlier = self.loss.weight((data.y - estimate.beta @ data.columns) / estimate.scale) > 0
        return bool(
            factorize_cholesky_batch(compute_weighted_grams(data.columns, is_inlier * 1.0))[0]
            == len(data.columns)
        )

    def compute_covariance(self, solution: BaselineSolution) -> tuple[Array, Array]:
        """Return the sandwich of the coefficients and the log MAD."""
        return compute_m_sandwich(
            solution.problem,
            self.loss,
            solution.compute_standardized_residuals(),
            solution.scale,
            compute_log_mad_influence(solution),
        )


def fit_huber(problem: RegressionProblem, k: float = Huber.k) -> RegressionSolution:
    """Fit Huber's M-estimator."""
    has_known_scale, sparse = problem.known_values is not None, problem.design.sparse
    return fit_baseline(problem, MEstimator(Huber(k), has_known_scale, sparse))


def fit_tukey(problem: RegressionProblem, c: float = Tukey.c) -> RegressionSolution:
    """Fit Tukey's biweight M-estimator."""
    has_known_scale, sparse = problem.known_values is not None, problem.design.sparse
    return fit_baseline(
        problem, MEstimator(Tukey(c), has_known_scale, sparse, weight_loss=Tukey(c))
    )
