"""Approximations of the information matrix of `theta`."""

from itertools import combinations_with_replacement

import numpy as np

from hellingerpm.mixed.fitting.likelihood import MarginalLikelihood
from hellingerpm.mixed.fitting.small_matrices import factorize_stack, multiply_stacks
from hellingerpm.numerics.compilation import Array
from hellingerpm.numerics.linalg import apply_weights

# This fraction of the expected information is added, for groups whose scores are all zero.
_RIDGE = 1e-7
# The step of the differenced Hessian, in conditional standard errors.
_HESSIAN_STEP = 3e-3


def compute_average_information(likelihood: MarginalLikelihood) -> Array:
    """Return the average information matrix of Gilmour, Thompson and Cullis (1995).

    Its entries are ``f' P f / 2`` for the working variates ``f = dV P y``. The scores that form
    them are first rescaled to their expected second moments. That changes nothing at an interior
    maximum, and elsewhere gives the long steps of Fisher scoring.
    """
    problem, projection = likelihood.problem, likelihood.projection
    column_count, count = problem.regression.column_count, likelihood.theta.size
    variates, ridges = np.zeros((problem.effect_count, count - column_count)), np.zeros(count)
    for factor, groups, expected, inverse, own, entries in zip(
        problem.factors,
        likelihood.group_scores,
        likelihood.score_variance_sums,
        likelihood.design.inverse_factors,
        problem.split_effects(variates),
        problem.covariance_slices,
    ):
        scores, diagonal = groups.scores[:, :, 0], np.abs(expected.diagonal())
        ridges[entries] = _RIDGE / factor.group_count * (factor.unit_matrices @ diagonal @ diagonal)
        moments = np.stack([expected, scores.T @ scores])
        roots, inverse_roots = factorize_stack(moments, 1e-14 * abs(expected.trace()) + 1e-300)
        maps = (factor.unit_matrices @ (roots[0] @ inverse_roots[1])).T.reshape(factor.size, -1)
        shifts = (scores @ maps).reshape(factor.group_count, factor.size, -1)
        own[:, :, entries.start - column_count : entries.stop - column_count] = multiply_stacks(
            inverse, shifts, False
        )
    products = variates.T @ variates
    has_scale = problem.is_quadratic and problem.fixed_count > column_count
    if has_scale:
        # The variate of log(sigma) is twice the residual, which enters only through u.
        rows = likelihood.rows
        squares = apply_weights(rows.weighted_scores, rows.scores[0] / rows.information).sum()
        expected_squares = likelihood.residual_degrees_of_freedom
        # Scaling it up would make it collinear with the others as the noise vanishes.
        variates[:, :1] = -2 * np.sqrt(min(expected_squares / squares, 1.0)) * likelihood.spherical
        products[0, 0] = 4 * expected_squares
    through_coefficients = projection.whitener @ (projection.loadings.T @ variates)
    products -= variates.T @ likelihood.factorization.solve(variates)
    products -= through_coefficients.T @ through_coefficients
    information = np.diag(ridges)
    information[:column_count, :column_count] = projection.information
    information[column_count:, column_count:] += (products + products.T) / 4
    if problem.fixed_count > column_count and not has_scale:
        nuisance = slice(column_count, problem.fixed_count)
        information[nuisance, nuisance] = _compute_nuisance_information(likelihood)
        information += np.diag(problem.ridge_precisions)
    return information


def _compute_nuisance_information(likelihood: MarginalLikelihood) -> Array:
    """Return the rows' Fisher information, less the part that the effects absorb."""
    rows, family = likelihood.rows, likelihood.problem.regression.family
    leverage = rows.weighted_information * likelihood.conditional_row_variances
    weights, count = rows.weights * (1 - leverage) ** 2, len(rows.scores)
    pairs = list(combinations_with_replacement(range(count), 2))
    entries = [None] * len(pairs) if family.fisher is None else family.fisher(*rows.point)
    information = np.empty((count, count))
    for (a, b), entry in zip(pairs, entries):
        values = (
            rows.scores[a] * rows.scores[b] if entry is None else entry + np.zeros(weights.shape)
        )
        information[a, b] = information[b, a] = apply_weights(weights, values).sum()
    return information[1:, 1:]


def compute_observed_information(
    likelihood: MarginalLikelihood, approximation: Array, free: Array
) -> Array:
    """Return minus the differenced Hessian in the `free` entries, and `approximation` elsewhere.

    The result is `approximation` itself if that Hessian is not negative definite.
    """
    indices = np.flatnonzero(free)
    hessian = np.empty((indices.size, indices.size))
    for row, index in zip(hessian, indices):
        theta = likelihood.theta.copy()
        theta[index] += (step := _HESSIAN_STEP / np.sqrt(approximation[index, index]))
        shifted = likelihood.evaluate_nearby(theta) if np.isfinite(step) else None
        if shifted is None:
            return approximation
        row[:] = (shifted.gradient - likelihood.gradient)[indices] / step
    observed, scales = -(hessian + hessian.T) / 2, np.sqrt(approximation.diagonal()[indices])
    if not np.linalg.eigvalsh(observed / scales / scales[:, None])[0] > 0:
        return approximation
    information = approximation * ~np.logical_or.outer(free, free)
    information[np.ix_(indices, indices)] = observed
    return information
