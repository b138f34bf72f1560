"""Predictive residuals: each row and each group is compared with the fit to the other data."""

import numpy as np

from hellingerpm.mixed.fitting.likelihood import MarginalLikelihood
from hellingerpm.mixed.fitting.mode import evaluate_rows
from hellingerpm.mixed.fitting.small_matrices import factorize_stack, multiply_stacks
from hellingerpm.numerics.compilation import Array
from hellingerpm.numerics.linalg import apply_weights


def predict_left_out_rows(likelihood: MarginalLikelihood, weights: Array) -> tuple[Array, Array]:
    """Return each row's predictor minus its mean without that row, and its variance without it."""
    rows, projection, variances = likelihood.rows, likelihood.projection, likelihood.row_variances
    variances = variances / np.maximum(1 - weights * rows.information * variances, 1e-9)
    shift = likelihood.coefficient_step @ projection.columns
    scores = apply_weights(weights, rows.scores[0] - rows.information * shift)
    return variances * scores - shift, variances


def compute_row_residuals(
    likelihood: MarginalLikelihood, weights: Array, rounding_step: float = 0.0
) -> tuple[Array, Array]:
    """Return the interval of each row's leave-one-out quantile residual, of shape (1, rows).

    Without the row, its predictor is normal with a mean m and a variance v. The quantile residual
    z at a predictor eta is linearized there, which gives
    ``(z + sqrt(W) * (eta - m)) / sqrt(1 + W * v)``. That is exact for the normal family.

    Parameters
    ----------
    weights
        The weight of one observation of each row in `likelihood`, of shape (1, rows).
    rounding_step
        The step to which a location-scale family's responses were rounded.
    """
    problem, rows, family = (
        likelihood.problem,
        likelihood.rows,
        likelihood.problem.regression.family,
    )
    distances, variances = predict_left_out_rows(likelihood, weights)
    if not problem.is_quadratic and not family.location_scale and weights.min() < 1:
        # Linearize where the predictor would be if the row had full weight.
        shrinkage = 1 - 1 / (1 + rows.information * variances)
        move = (
            (1 - weights) * shrinkage * (problem.regression.linearized[1] - rows.eta).clip(-30, 30)
        )
        rows = evaluate_rows(problem, likelihood.theta, rows.weights, rows.eta + move)
        distances += move
    y = problem.regression.y[None]
    if rounding_step:
        lower = family.compute_quantile_residuals(y - rounding_step / 2, rows.point, rows.logp)[0]
        upper = family.compute_quantile_residuals(y + rounding_step / 2, rows.point, rows.logp)[1]
    else:
        lower, upper = family.compute_quantile_residuals(y, rows.point, rows.logp)
    distances *= np.sqrt(rows.information)
    scales = np.sqrt(1 + rows.information * variances)
    predictive = (lower + distances) / scales
    return predictive, predictive if lower is upper else (upper + distances) / scales


def compute_group_residuals(likelihood: MarginalLikelihood, index: int) -> Array:
    """Return the residuals of one factor's groups, of shape (groups, size): standard normal.

    They are the whitened scores of a shift of the group's effects, so they remain defined at a
    variance of zero. They do not depend on the group's own weight.
    """
    groups, extra = likelihood.group_scores[index], likelihood.weighting.extra_covariances[index]
    step = likelihood.coefficient_step
    shifts = groups.cross_information.reshape(-1, step.size) @ step
    identity = np.eye(groups.scores.shape[1])
    ridges = 1e-13 * np.abs(np.einsum("gii->g", groups.conditional_variances))
    roots, inverses = factorize_stack(groups.variances + ridges[:, None, None] * identity, 1e-300)
    residuals = multiply_stacks(
        inverses, groups.scores - shifts.reshape(groups.scores.shape), False
    )
    if extra is not None:
        remainder = identity - multiply_stacks(roots, multiply_stacks(extra, roots, False), True)
        residuals = multiply_stacks(factorize_stack(remainder, 1e-15)[1], residuals, False)
    # A group whose rows all have weight zero has no score.
    return np.where(groups.variances[:, :1, 0] > ridges[:, None], residuals[:, :, 0], 0.0)
