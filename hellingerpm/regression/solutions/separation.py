"""Separation in discrete models, where some coefficients have no finite estimate."""

import numpy as np
from scipy.linalg import eigvalsh
from scipy.optimize import brentq

from hellingerpm.estimation.optimizer import GradientState, OptimizerOptions, maximize_objective
from hellingerpm.numerics.compilation import Array
from hellingerpm.numerics.linalg import factorize_cholesky_batch, solve_cholesky_batch
from hellingerpm.regression.objectives.row_objective import LikelihoodObjective
from hellingerpm.regression.problem import RegressionProblem

# Along a separating direction, the optimizer stops with far less information than this.
_MIN_RELATIVE_INFORMATION = 1e-4
# The precision of a normal prior with standard deviation 5 on the working coefficients.
_RIDGE_PRECISION = 0.04


def count_unbounded_directions(problem: RegressionProblem, cholesky_factor: Array) -> int:
    """Count the near-zero eigenvalues of the Fisher matrix relative to the design's Gram matrix."""
    if not problem.family.discrete or not problem.family.has_linear_predictor:
        return 0
    coefficient_factor = np.tril(cholesky_factor[: problem.column_count, : problem.column_count])
    coefficient_factor *= max(problem.predictor_unit, 1.0)
    coefficient_factor[~np.isfinite(coefficient_factor)] = 0.0
    if coefficient_factor.diagonal().min() > 0.3:
        return 0
    columns = problem.search_sample.columns.clip(-10, 10)
    design_gram = columns @ columns.T / columns.shape[1] + 1e-12 * np.eye(problem.column_count)
    return int(
        (
            eigvalsh(coefficient_factor @ coefficient_factor.T, design_gram)
            < _MIN_RELATIVE_INFORMATION
        ).sum()
    )


def compute_boundary_interval(
    problem: RegressionProblem, theta: Array, inlier_mask: Array, tail: float
) -> Array | None:
    """Return the Clopper-Pearson bounds of `theta` if the inliers have likelihood 1 at it.

    One bound is infinite. At the other, the inliers' likelihood equals `tail`.
    """
    if theta.size > 1 or not inlier_mask.any():
        return None
    inliers = problem.take_rows(np.flatnonzero(inlier_mask), problem.counts[inlier_mask])

    def compute_log_likelihood(value: float) -> float:
        density = inliers.family.compute_logp_and_scores(
            inliers.y[None], inliers.compute_point(np.array([[value]]))
        )
        return float(density[0][0] @ inliers.counts)

    bracket_end = -300.0 if compute_log_likelihood(-300.0) < np.log(tail) else 300.0
    # The optimizer stops at a finite value, whose log-likelihood is not zero for large counts.
    boundary_value = theta[0] - bracket_end / 15
    if not compute_log_likelihood(boundary_value) > -1e-3:
        return None
    finite_bound = brentq(
        lambda value: compute_log_likelihood(value) - np.log(tail),
        boundary_value,
        bracket_end,
        maxiter=1000,
    )
    return np.array([[finite_bound], [-bracket_end * np.inf]])


class _RidgeObjective(LikelihoodObjective):
    def compute_gradient(self, theta: Array, refresh_metric: bool) -> GradientState:
        affinity, column_count = self.evaluate_rows(theta), self.problem.column_count
        gradient, self.cholesky_factor = self.gradient.copy(), self.compute_metric()
        gradient[:, :column_count] -= _RIDGE_PRECISION * theta[:, :column_count]
        gradient[:, column_count:] = 0.0
        self.cholesky_factor += _RIDGE_PRECISION * np.eye(theta.shape[1])
        factorize_cholesky_batch(self.cholesky_factor)
        return GradientState(
            gradient, solve_cholesky_batch(self.cholesky_factor, gradient), affinity
        )

    def compute_increase(self, theta: Array) -> Array:
        squared_norm_increase = (theta**2 - self.theta**2)[:, : self.problem.column_count].sum(
            axis=1
        )
        return self.compute_row_increase(theta) - _RIDGE_PRECISION / 2 * squared_norm_increase


def fit_ridge_estimate(
    problem: RegressionProblem, theta: Array, weights: Array
) -> tuple[Array, Array]:
    """Return the weighted likelihood's mode under a ridge prior, and the Fisher matrix there."""
    objective = _RidgeObjective(problem, counts=(weights * problem.counts)[None])
    start = np.r_[np.zeros(problem.column_count), theta[problem.column_count :]]
    return maximize_objective(objective, start[None], OptimizerOptions(tol=0.01)).theta[
        0
    ], objective.compute_metric()[0]
