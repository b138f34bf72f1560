"""The S-estimate that starts a linear model, with detection of rounding, ties and exact fits."""

from typing import NamedTuple

import numpy as np

from hellingerpm.families.rounding import detect_rounding_step, find_minority_atom
from hellingerpm.numerics.compilation import Array
from hellingerpm.numerics.least_squares import solve_least_squares
from hellingerpm.regression.problem import RegressionProblem
from hellingerpm.robust.s_estimator import compute_s_estimate
from hellingerpm.robust.subsets import (
    make_dither_offsets,
)

_EPSILON = np.finfo(float).eps


class LinearStart(NamedTuple):
    """An S-estimate.

    Attributes
    ----------
    rounding_step
        The step to which responses were rounded, if it is large relative to the scale; else zero.
    dithered
        Whether the estimate was computed from dithered responses.
    exact_fit_mask
        If the fit is exact, the mask of the rows on it. The scale is then zero.
    tied
        Whether the estimate excludes a large minority of equal responses.
    """

    beta: Array
    scale: float
    rounding_step: float = 0.0
    dithered: bool = False
    exact_fit_mask: Array | None = None
    tied: bool = False


def find_linear_start(problem: RegressionProblem) -> LinearStart:
    """Return the S-estimate of a location-scale problem whose scale is unknown."""
    sample = problem.search_sample
    beta, scale = compute_s_estimate(sample, problem.design.sparse)
    tolerance = estimate_floating_point_error(problem, beta)
    residuals = sample.y - beta @ sample.columns
    residuals[np.abs(residuals) <= tolerance + 1e3 * _EPSILON * np.abs(sample.y)] = 0.0
    origin = -problem.response_shift / problem.response_scale
    step = detect_rounding_step(sample.y, sample.counts, residuals, scale, origin)
    if sample.counts @ (residuals == 0) >= (sample.counts.sum() + problem.column_count) / 2:
        if not step:
            return _build_exact_start(problem, beta, tolerance)
        scale = 0.0
    if scale < 0.75 * step:
        dithered_y = sample.y + step * make_dither_offsets(sample.y.size)
        beta, scale = compute_s_estimate(sample._replace(y=dithered_y), problem.design.sparse)
        return LinearStart(beta, scale, step, dithered=True)
    tie_mask = None if step else find_minority_atom(sample.y, sample.counts)
    if tie_mask is not None:
        untied_sample = sample._replace(counts=sample.counts * ~tie_mask)
        return LinearStart(*compute_s_estimate(untied_sample, problem.design.sparse), tied=True)
    return LinearStart(beta, scale, step)


def estimate_floating_point_error(problem: RegressionProblem, beta: Array) -> float:
    """Return the size of residual, in working units, that floating-point error could explain."""
    matrix, origin = problem.coefficient_map
    cancellation = abs(problem.response_shift) / problem.response_scale
    if problem.design.constant is not None:
        intercept = problem.design.basis @ problem.design.constant != 0
        relative_coefficients = (matrix @ beta + origin) / np.abs(matrix).max(axis=1)
        cancellation += min(np.abs(relative_coefficients[intercept]).max(), 1e9)
    return 1e-11 + 4 * _EPSILON * cancellation


def _build_exact_start(problem: RegressionProblem, beta: Array, tolerance: float) -> LinearStart:
    tolerances = tolerance + 1e3 * _EPSILON * np.abs(problem.y)
    exact_fit_mask = np.abs(problem.y - beta @ problem.columns) <= tolerances
    if not problem.y[exact_fit_mask].any():
        return LinearStart(np.zeros_like(beta), 0.0, exact_fit_mask=exact_fit_mask)
    counts = (problem.counts * exact_fit_mask)[None]
    return LinearStart(
        solve_least_squares(problem.columns, problem.y[None], counts)[0],
        0.0,
        exact_fit_mask=exact_fit_mask,
    )
