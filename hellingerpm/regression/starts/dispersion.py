"""Starts for a dispersion that varies by row: estimated by default, or stated by a formula."""

from dataclasses import replace

import numpy as np

from hellingerpm.families.quantile_residuals import interpolate_residuals
from hellingerpm.numerics.blocks import map_blocks
from hellingerpm.numerics.compilation import Array
from hellingerpm.numerics.ramps import compute_smoothstep
from hellingerpm.regression.problem import RegressionProblem
from hellingerpm.regression.starts.family import FamilyStart, find_family_start
from hellingerpm.regression.starts.likelihood import compute_dispersion_exponent
from hellingerpm.robust.s_estimator import compute_s_scale
from hellingerpm.robust.subsets import make_dither_offsets
from hellingerpm.robust.variance.function import estimate_variance_function
from hellingerpm.robust.variance.regression import (
    MAX_LOG_RATIO,
    MAX_PRIOR_VARIANCE,
    fit_initial_log_scale,
    fit_scale_regression,
)

# Over these robust distances in a term of the dispersion formula, a row leaves the initial estimate
# of its slopes, and the prior odds that the term's value is a gross error rise to their maximum.
_REMOTE_RANGE, _MAX_ERROR_ODDS = (3.0, 6.0), 0.25
# Quantile residuals are clipped here, since they are infinite outside the support.
_MAX_QUANTILE_RESIDUAL = 1e10
# Keeps the odds finite.
_MAX_LOG_LIKELIHOOD_RATIO = 500.0


def equalize_variances(
    problem: RegressionProblem, start: FamilyStart
) -> tuple[RegressionProblem, FamilyStart]:
    """Divide the rows by the variance function, if there is one, and update the start."""
    is_stated = problem.has_constant_dispersion or problem.dispersion is not None
    if is_stated or not problem.family.has_free_scale:
        return problem, start
    sample, column_count, rounded = (
        problem.search_sample,
        problem.column_count,
        start.rounded_family,
    )
    design, noise = replace(problem.design, columns=sample.columns), np.ones(1)
    if problem.relative_noise is not None:
        noise = problem.relative_noise[sample.rows]
        design = replace(design, columns=sample.columns * noise)
    y, effective_fraction = sample.y, 1 / problem.design_effect
    if rounded is not None:
        y = y + rounded.step / noise * make_dither_offsets(y.size)
    elif not start.tied:
        effective_fraction *= problem.distinct_count / problem.observation_count
    initial_beta, scale = start.theta[:column_count], np.exp(start.theta[column_count])
    estimate = estimate_variance_function(
        design,
        sample._replace(y=y, counts=effective_fraction * sample.counts),
        initial_beta,
        scale,
        problem.response if rounded is None else None,
    )
    if estimate is None:
        return problem, start
    (function, beta), columns = estimate, problem.undo_noise_scaling(problem.columns)
    factors = np.concatenate(map_blocks(lambda rows: function(columns[:, rows]), problem.y.size))
    scaled = replace(problem.scale_rows(factors), variance_function=function)
    own_factors = factors[sample.rows]
    scaled_sample = sample._replace(columns=sample.columns / own_factors, y=sample.y / own_factors)
    # The start's scale changes by the ratio of the M-scales, so that it keeps its own corrections.
    ratio = compute_s_scale(scaled_sample, beta, scale) / compute_s_scale(
        sample, initial_beta, scale
    )
    theta = np.r_[beta, start.theta[column_count:]]
    theta[column_count] += np.log(ratio)
    return scaled, start._replace(theta=theta)


def find_dispersion_start(problem: RegressionProblem) -> FamilyStart:
    """Return a high-breakdown start, which includes the coefficients of any dispersion formula."""
    if problem.dispersion_columns is None:
        return find_family_start(problem)
    bounds, slope_count = problem.nuisance_bounds, len(problem.dispersion_columns) - 1
    constant = replace(
        problem, dispersion=None, nuisance_bounds=bounds[:1] + bounds[1 + slope_count :]
    )
    start = find_family_start(constant)
    if start.exact_fit_mask is not None:
        raise ValueError(
            "Most rows lie exactly on one hyperplane, so their dispersion is zero, and "
            "dispersion_formula has no finite coefficients. Remove it to get the exact fit."
        )
    slopes = _estimate_dispersion_slopes(constant, start.theta, problem.dispersion_columns)
    offset = (slopes @ problem.dispersion_columns[1:]).clip(-MAX_LOG_RATIO, MAX_LOG_RATIO)
    if problem.family.location_scale:
        restart = find_family_start(constant.scale_rows(np.exp(offset)))
        if restart.exact_fit_mask is None:
            start = start._replace(theta=restart.theta)
    else:
        offset += 0.0 if problem.dispersion_offset is None else problem.dispersion_offset
        start = find_family_start(replace(constant, dispersion_offset=offset))
    theta = np.insert(start.theta, problem.column_count + 1, slopes)
    return _downweight_remote_rows(problem, start._replace(theta=theta))


def _measure_remoteness(features: Array) -> Array:
    """Return 0 for each row with ordinary `features`, rising to 1 for extreme ones."""
    distances = np.abs(features - np.median(features, axis=1, keepdims=True)).max(axis=0)
    return compute_smoothstep(distances, *_REMOTE_RANGE)


def _downweight_remote_rows(problem: RegressionProblem, start: FamilyStart) -> FamilyStart:
    """Weight each row by the probability that its terms of the dispersion formula are correct.

    A gross error in a term can make a row's residual far too small, which its Hellinger weight does
    not detect. The alternative is that a remote row has the dispersion of the median row.
    """
    assert problem.dispersion_columns is not None
    odds = _MAX_ERROR_ODDS * _measure_remoteness(problem.dispersion_columns)
    if not odds.any():
        return start
    eta, dispersion, *others = problem.compute_point(start.theta[None])
    with np.errstate(all="ignore"):
        logp, alternative_logp = (
            problem.family.compute_logp_and_scores(problem.y[None], [eta, values, *others])[0][0]
            for values in (dispersion, np.median(dispersion, keepdims=True))
        )
        log_ratios = np.nan_to_num(alternative_logp - logp).clip(0, _MAX_LOG_LIKELIHOOD_RATIO)
    weights = 1 / (1 + odds * np.expm1(log_ratios))
    if start.adjustments.inlier_weights is not None:
        weights *= start.adjustments.inlier_weights
    return start._replace(adjustments=start.adjustments._replace(inlier_weights=weights))


def _estimate_dispersion_slopes(problem: RegressionProblem, theta: Array, features: Array) -> Array:
    """Regress the log scale of the residuals at `theta` on `features`, whose first row is 1."""
    pilot, features = problem.pilot, features[:, problem.search_sample.rows]
    columns, column_count = pilot.columns, problem.column_count
    if problem.family.location_scale:
        residuals = (pilot.y - theta[:column_count] @ columns) * np.exp(-theta[column_count])
    else:
        residuals = interpolate_residuals(*pilot.compute_quantile_residuals(theta))[0]
        residuals = np.nan_to_num(residuals, nan=np.inf).clip(
            -_MAX_QUANTILE_RESIDUAL, _MAX_QUANTILE_RESIDUAL
        )
        columns = columns[:0]
    counts = pilot.counts * (1 - _measure_remoteness(features))
    prior_variances = np.full(len(features), MAX_PRIOR_VARIANCE)
    log_scale = fit_initial_log_scale(residuals, counts, features, prior_variances)
    fit = fit_scale_regression(columns, residuals, counts, features, log_scale, prior_variances)
    return compute_dispersion_exponent(problem.family) * fit.gamma[1:]
