"""The choice among fixed points of the weights, by the contamination likelihood."""

from dataclasses import replace

import numpy as np
from scipy.special import chdtri

from hellingerpm.estimation.contamination import (
    FRACTION_PRIOR_RATE,
    ResponseCells,
    build_contamination_data,
)
from hellingerpm.estimation.mode_selection import (
    FirstEstimate,
    refine_mixtures,
    search_mixtures,
    select_start,
)
from hellingerpm.mixed.fitting.likelihood import MarginalLikelihood
from hellingerpm.mixed.fitting.residuals import compute_group_residuals, predict_left_out_rows
from hellingerpm.mixed.fitting.reweighting import Reweighting
from hellingerpm.mixed.fitting.weights import MIN_GROUP_WEIGHT, DampedWeights
from hellingerpm.numerics.compilation import Array
from hellingerpm.regression.objectives.mixture import (
    RegressionLikelihood,
    describe_rows,
    get_leverage_predictors,
    has_binary_responses,
)
from hellingerpm.robust.leverage_features import compute_leverage_features

# Nats charged for a cluster of outlying groups, besides the prior of its size (the first two
# tables of benchmarks/mixed.py).
GROUP_CLUSTER_PENALTY = 1.5
# A group beyond this normal score stays rejected in both fits that the criterion compares.
_GROSS_SCORE = 6.0
# The search for a leverage cluster is skipped unless the outer rows move the coefficients by more
# than this tail of their errors.
_MOVE_TAIL = 0.1
# With fewer residual degrees of freedom it finds clusters in clean data (the efficiency table of
# benchmarks/mixed.py), since it takes the predicted effects as known.
_MIN_DEGREES_OF_FREEDOM = 30


def release_groups(state: Reweighting, index: int) -> Reweighting | None:
    """Return the state with full weight for one factor's groups, gross ones aside.

    Return None if that changes the weights by less than half a group.
    """
    residuals, weights = state.group_residuals[index], state.groups[index].values
    if residuals is None:
        return None
    raised = np.where(np.abs(residuals.lower[0]) > _GROSS_SCORE, weights, 1.0)
    if (raised - weights).sum() < 0.5:
        return None
    released = state.copy()
    released.groups[index] = DampedWeights.start_at(raised)
    return released


def favors_rejection(
    fit: MarginalLikelihood, state: Reweighting, rival: MarginalLikelihood, released: Reweighting
) -> bool:
    """Return whether the fit that rejects more groups is better by `GROUP_CLUSTER_PENALTY`."""
    gain = _compute_criterion(fit, state) - _compute_criterion(rival, released)
    return gain > GROUP_CLUSTER_PENALTY


def _compute_criterion(likelihood: MarginalLikelihood, state: Reweighting) -> float:
    """Return the log-likelihood in which each factor's outlying groups form one normal cluster."""
    criterion = likelihood.value
    for index, weights in enumerate(own.values for own in state.groups):
        if not (outlying := 1 - weights).any():
            continue
        residuals, fraction = compute_group_residuals(likelihood, index), outlying.mean()
        squares, size = np.vecdot(residuals, residuals), residuals.shape[1]
        deviations = residuals - outlying @ residuals / outlying.sum()
        variance = max(outlying @ np.vecdot(deviations, deviations) / outlying.sum() / size, 1.0)
        cluster = np.log(fraction) - size / 2 * (1 + np.log(variance))
        mixture = np.logaddexp(np.log1p(-fraction) - squares / 2, cluster + np.log(outlying))
        weights = np.maximum(weights, MIN_GROUP_WEIGHT)
        criterion += (mixture - (size * np.log(weights) - weights * squares) / 2).sum()
        criterion -= FRACTION_PRIOR_RATE * fraction
    return float(criterion)


def has_moved_significantly(central: MarginalLikelihood, final: MarginalLikelihood) -> bool:
    """Return whether the coefficients of continuous predictors differ between two fits."""
    regression = central.problem.row_level_regression
    is_small = central.residual_degrees_of_freedom < _MIN_DEGREES_OF_FREEDOM
    if is_small or not len(get_leverage_predictors(regression)):
        return False
    own = np.flatnonzero(regression.design.continuous)
    change, whitener = (final.theta - central.theta)[own], central.projection.whitener[:, own]
    return bool(
        change @ np.linalg.solve(whitener.T @ whitener, change) > chdtri(own.size, _MOVE_TAIL)
    )


def find_inlier_weights(central: MarginalLikelihood, weights: Array) -> Array | None:
    """Return each row's probability of not being in a cluster at high leverage, if there is one.

    The search is that of a regression, in which the effects that the other central rows predict
    are an offset. `weights` are those of the rows in `central`.
    """
    problem, regression = central.problem, central.problem.row_level_regression
    theta, rows = central.theta[: problem.fixed_count], np.flatnonzero(regression.in_support)
    distances = predict_left_out_rows(central, weights[None])[0]
    effects = (central.rows.eta - distances)[0] - theta[
        : regression.column_count
    ] @ regression.columns
    regression = regression.take_rows(rows, regression.counts[rows])
    if regression.family.location_scale:
        y = regression.y - effects[rows]
        regression, cells = replace(regression, y=y), ResponseCells(y, y, y, np.zeros(y.size))
        features = compute_leverage_features(get_leverage_predictors(regression), regression.counts)
        data, is_binary = build_contamination_data(cells, regression.counts, *features), False
    else:
        offset = effects[rows] + (0.0 if regression.offset is None else regression.offset)
        regression = replace(regression, offset=offset)
        data, is_binary = describe_rows(regression, True), has_binary_responses(regression)
    likelihood = RegressionLikelihood(regression, is_binary)
    start = FirstEstimate(theta, weights[rows])
    fit = search_mixtures(likelihood, data, None, FirstEstimate(theta, np.ones(rows.size)), start)
    fit = refine_mixtures(likelihood, data, fit, [fit.best_index, fit.best_unclustered_index])
    found = select_start(data, fit)[1]
    if found is None:
        return None
    inlier_weights = np.ones(weights.size)
    inlier_weights[rows] = found
    return inlier_weights
