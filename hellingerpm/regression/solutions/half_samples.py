"""The parts of the coefficients' covariance that a sandwich omits, from refits of half-samples.

The sandwich holds the variance function and the weight function fixed. If the mean is misspecified
or the errors are skewed, the coefficients depend on both to first order.
"""

from collections.abc import Callable
from contextlib import suppress

import numpy as np

from hellingerpm.estimation.optimizer import OptimizerOptions, maximize_objective
from hellingerpm.estimation.options import REFIT_TOL
from hellingerpm.numerics.compilation import Array
from hellingerpm.numerics.linalg import compute_weighted_grams, invert_symmetric
from hellingerpm.numerics.ramps import compute_smoothstep
from hellingerpm.numerics.semidefinite import factorize_semidefinite
from hellingerpm.regression.problem import RegressionProblem
from hellingerpm.regression.solutions.base import RegressionSolution
from hellingerpm.regression.solutions.pooled import PooledSolution

# Both terms fade in over this range of the number of rows beyond 8 per coefficient. Half of a
# smaller sample says little about the whole sample's fit.
_SPARE_ROW_RANGE, _ROWS_PER_COEFFICIENT = (40.0, 100.0), 8
# Twelve fits estimate a standard error to about 20%.
_FULL_FIT_COUNT = 12
# Residuals of these magnitudes are neither clear inliers nor clear outliers. Normal errors have
# 1.2% of them, and the weight function's term fades in from 3% to 6%.
_AMBIGUOUS_RESIDUALS, _AMBIGUOUS_FRACTION_RANGE = (2.5, 8.0), (0.03, 0.06)
# With 12 refits per coefficient, chance alone gives variance ratios up to about 1.7.
_REFITS_PER_COEFFICIENT, _MAX_REFIT_COUNT, _VARIANCE_RATIO_RANGE = 12, 300, (1.5, 3.0)
# A difference is winsorized at four times the median Mahalanobis length, since a half-sample may
# miss a pattern that the whole sample shows clearly.
_MAX_SQUARED_LENGTH_RATIO = 16.0
# The rows of factor levels with a higher leverage are in every half-sample.
_MAX_LEVEL_LEVERAGE = 0.1


def estimate_omitted_covariance(
    fit: Callable[[RegressionProblem], RegressionSolution],
    unscaled: RegressionProblem,
    solution: PooledSolution,
    covariance: Array,
) -> Array:
    """Return the term to add to `covariance`, the sandwich of the working coefficients.

    `solution` is ``fit(unscaled)``, where `unscaled` is not divided by the variance function.
    """
    pilot = solution.problem.pilot
    fade = compute_size_fade(pilot.y.size, pilot.column_count)
    if not fade:
        return np.zeros(covariance.shape)
    ambiguity = compute_ambiguity(pilot.compute_quantile_residuals(solution.theta)[0][0])
    has_variance_function = solution.problem.variance_function is not None
    if not (ambiguity or has_variance_function) or not np.isfinite(covariance).all():
        return np.zeros(covariance.shape)

    # In these coordinates the sandwich of the pilot sample is the identity.
    factor, whitener = factorize_semidefinite(covariance)
    whitener *= np.sqrt(min(pilot.y.size / unscaled.frequencies.sum(), 1.0))
    omitted = np.zeros((len(whitener),) * 2)
    if ambiguity:
        ratios, axes = np.linalg.eigh(
            _average_outer_products(_refit_weights(solution) @ whitener.T)
        )
        excess = (ratios - 1) * compute_smoothstep(ratios, *_VARIANCE_RATIO_RANGE)
        omitted += ambiguity * (axes * excess) @ axes.T
    if has_variance_function:
        omitted += _average_outer_products(_refit_variances(fit, unscaled.pilot) @ whitener.T)
    return fade * factor @ omitted @ factor.T


def compute_size_fade(row_count: int, column_count: int) -> Array:
    """Return the factor on both terms, which is 0 for a sample too small to halve."""
    return compute_smoothstep(row_count - _ROWS_PER_COEFFICIENT * column_count, *_SPARE_ROW_RANGE)


def compute_ambiguity(residuals: Array) -> Array:
    """Return the factor on the weight function's term, from quantile residuals on the last axis."""
    magnitudes = np.abs(residuals)
    is_ambiguous = (magnitudes > _AMBIGUOUS_RESIDUALS[0]) & (magnitudes < _AMBIGUOUS_RESIDUALS[1])
    return compute_smoothstep(is_ambiguous.mean(axis=-1), *_AMBIGUOUS_FRACTION_RANGE)


def _refit_weights(solution: PooledSolution) -> Array:
    """Return the half-samples' coefficients minus their mean, refitted from `solution`."""
    problem, column_count = solution.problem, solution.problem.column_count
    refit_count = min(_REFITS_PER_COEFFICIENT * (column_count + 1), _MAX_REFIT_COUNT)
    counts = _draw_half_samples(problem.pilot, refit_count)
    result = maximize_objective(
        solution.factory.build_objective(problem.pilot, problem.search_sample.rows, None, counts),
        np.tile(solution.maximum, (refit_count, 1)),
        OptimizerOptions(tol=REFIT_TOL, max_iter=200),
    )
    coefficients = result.theta[result.converged, :column_count]
    return coefficients - coefficients.sum(axis=0) / max(len(coefficients), 1)


def _refit_variances(
    fit: Callable[[RegressionProblem], RegressionSolution], problem: RegressionProblem
) -> Array:
    """Return each half-sample's coefficients under its own variance function minus the whole's."""
    whole, counts, differences = fit(problem), _draw_half_samples(problem, _FULL_FIT_COUNT), []
    for mask, fixed in zip(counts > 0, whole.refit(whole.problem, None, counts)):
        # A half-sample that cannot be fitted is left out, as a failed bootstrap refit is.
        with suppress(ValueError):
            half = fit(problem.take_rows(np.flatnonzero(mask), problem.counts[mask]))
            if half.converged and np.isfinite(fixed).all():
                differences.append((half.theta - fixed)[: problem.column_count])
    return np.reshape(differences, (-1, problem.column_count))


def _average_outer_products(errors: Array) -> Array:
    """Return the winsorized mean outer product of the rows of `errors`, or zeros without rows."""
    if not len(errors):
        return errors.T @ errors
    lengths = np.vecdot(errors, errors) + 1e-300
    weights = np.minimum(_MAX_SQUARED_LENGTH_RATIO * np.median(lengths) / lengths, 1.0)
    return (errors.T * weights) @ errors / len(errors)


def compute_level_leverages(problem: RegressionProblem) -> Array:
    """Return each row's leverage in the design's columns that are not continuous."""
    if not problem.design.sparse:
        return np.zeros(problem.y.size)
    columns = problem.columns[~problem.design.continuous]
    inverse = invert_symmetric(compute_weighted_grams(columns, problem.counts[None])[0])
    return np.einsum("ij,ij->j", inverse @ columns, columns)


def _draw_half_samples(problem: RegressionProblem, sample_count: int) -> Array:
    """Return the seeded row counts of each half-sample, scaled to the number of observations."""
    is_selected = np.tile(np.arange(problem.y.size) % 2 == 0, (sample_count, 1))
    masks = np.random.default_rng(0).permuted(is_selected, axis=1)
    counts = (masks | (compute_level_leverages(problem) > _MAX_LEVEL_LEVERAGE)) * problem.counts
    return counts * (problem.observation_count / counts.sum(axis=1, keepdims=True))
