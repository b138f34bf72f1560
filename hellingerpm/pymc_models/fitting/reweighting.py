"""Iterative reweighting by leave-one-out residuals."""

import numpy as np
from scipy import sparse

from hellingerpm.estimation.optimizer import OptimizerOptions, maximize_objective
from hellingerpm.families.quantile_residuals import interpolate_residuals
from hellingerpm.numerics.compilation import Array
from hellingerpm.pymc_models.fitting.block import CoordinateBlock
from hellingerpm.pymc_models.fitting.objective import WeightedPosteriorObjective
from hellingerpm.pymc_models.fitting.problem import ModelProblem
from hellingerpm.pymc_models.fitting.weights import (
    MIN_WEIGHT,
    CutoffWeights,
    WeightFunction,
    compute_initial_weights,
)

# In a larger group, outliers are rarely the majority.
_MAX_SMALL_GROUP_SIZE = 50


class LeaveOneOutReweighter:
    """Damped fixed-point iteration of `weights`, of shape (1, rows), on deletion residuals."""

    def __init__(self, weight_function: WeightFunction, weights: Array) -> None:
        self.weight_function, self.weights = weight_function, weights
        self.affinity = np.full(1, np.nan)
        self._step_sizes, self._last_change = np.ones(weights.shape), np.zeros(weights.shape)

    def update_weights(self, objective: WeightedPosteriorObjective) -> float:
        """Take one step from the current point of `objective`, and return the largest change."""
        bounds, counts = compute_leave_one_out_residuals(objective), np.ones(self.weights.shape)
        # This log density makes extreme distances depend on the leave-one-out residuals only.
        logp = -(interpolate_residuals(*bounds) ** 2) / 2
        target, self.affinity = self.weight_function(objective.problem, *bounds, logp, counts)
        change, last_change = np.minimum(target, 1.0) - self.weights, self._last_change
        # Undamped, two contradicting rows would be rejected and restored in alternation.
        is_oscillating = (change * last_change < 0) & (np.abs(change) > 0.5 * np.abs(last_change))
        self._step_sizes = np.where(is_oscillating, self._step_sizes / 2, self._step_sizes)
        weights = self.weights + self._step_sizes * change
        weights[(weights < MIN_WEIGHT) | ((target == 0) & (weights < 0.02))] = 0.0
        max_change = float(np.abs(weights - self.weights).max())
        self.weights, self._last_change = weights, change
        return max_change


def compute_leave_one_out_residuals(objective: WeightedPosteriorObjective) -> tuple[Array, Array]:
    """Return the bounds of the first member's studentized deletion residuals.

    With unit leverage h, weight w and v = h / (1 - w h), z becomes z (1 + w v) / sqrt(1 + v).
    """
    theta, logp = objective.theta[:1], objective.logp[:1]
    lower, upper = objective.problem.compute_quantile_residuals(theta, logp)
    leverages, weights = objective.compute_unit_leverages(), objective.total_weights[0]
    variances = leverages / np.maximum(1 - weights * leverages, 1e-3)
    residuals = interpolate_residuals(lower, upper)
    shifts = np.where(np.isfinite(residuals), weights * variances * residuals, 0.0)
    # A residual that has overflowed is recovered from the log density, so that it can be scaled.
    magnitudes = np.sqrt(np.maximum(-2 * logp, 64.0)) * (1 + weights * variances)
    low, high = (
        np.where(np.isinf(residuals), np.sign(residuals) * magnitudes, bound + shifts)
        / np.sqrt(1 + variances)
        for bound in (lower, upper)
    )
    return (low, low) if lower is upper else (low, high)


def reassign_small_groups(objective: WeightedPosteriorObjective) -> Array:
    """Return the first member's weights, with each small group centered on its best row.

    A group effect that fits an outlier rejects the group's other rows, which is a local maximum.
    So the effect is tried at each row in turn, under a quadratic loss truncated at 3 sd.
    """
    block, weights = objective.block, objective.total_weights[0].copy()
    compressed = (
        objective.problem.compute_scores(objective.theta[:1], block.directions),
        (objective.information_factors[:1] ** 2).sum(axis=1),
    )
    scores, information = (
        sparse.csc_array(block.score_coloring.decompress(np.nan_to_num(c, posinf=0.0, neginf=0.0)))
        for c in compressed
    )
    sizes, accepted = np.diff(information.indptr), (information != 0).T @ weights
    prior_precisions = np.abs(objective.prior_precisions[0].diagonal())
    has_rejections = accepted < np.minimum(0.8 * sizes, sizes - 0.5)
    for k in np.flatnonzero(has_rejections & (sizes > 1) & (sizes <= _MAX_SMALL_GROUP_SIZE)):
        entries = slice(*information.indptr[k : k + 2])
        rows, precisions = information.indices[entries], information.data[entries]
        row_shifts = scores[:, [k]].toarray()[rows, 0] / precisions
        shifts = np.r_[0.0, row_shifts]
        losses = (row_shifts - shifts[:, None]) ** 2 * precisions
        # The difference between two rows has twice the variance of one.
        losses[1:] /= 2
        log_prior = objective.prior_gradient[0, k] * shifts - prior_precisions[k] * shifts**2 / 2
        values = np.nan_to_num(log_prior - np.minimum(losses, 9.0).sum(axis=1) / 2, nan=-np.inf)
        if values.max() > values[0] + 0.5:
            weights[rows] = losses[values.argmax()] < 9.0
    return weights[None]


def run_forward_search(
    problem: ModelProblem, block: CoordinateBlock, theta: Array
) -> tuple[Array, Array]:
    """Refit on the rows whose leave-one-out residual is within 3 MADs, until they are stable.

    Returns the point and the weights.
    """
    # Under smooth weights, a cluster of bad leverage points would gradually regain influence.
    weight_function = CutoffWeights(3.0, is_hard=True)
    options = OptimizerOptions(tol=0.1, max_iter=15)
    with np.errstate(all="ignore"):
        weights = compute_initial_weights(problem, theta, weight_function)
        reweighter, reassignments_left = LeaveOneOutReweighter(weight_function, weights), 2
        for iteration in range(20):
            objective = WeightedPosteriorObjective(problem, block, None, reweighter.weights)
            result = maximize_objective(objective, theta, options)
            if not np.isfinite(result.theta).all():
                break
            theta = result.theta
            if reweighter.update_weights(objective) < 0.1 or iteration % 7 == 6:
                weights = reassign_small_groups(objective)
                if not reassignments_left or np.array_equal(weights, objective.total_weights):
                    break
                reweighter = LeaveOneOutReweighter(weight_function, weights)
                reassignments_left -= 1
    return theta, reweighter.weights
