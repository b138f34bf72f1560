"""The methods "tls" and "hellinger_tls": their options, and the choice of solver."""

from typing import Any

import numpy as np

from hellingerpm.classical.orthogonal import (
    PredictorErrors,
)
from hellingerpm.classical.orthogonal_solutions import (
    TotalLeastSquaresSolution,
    compute_tls_theta,
    fit_orthogonal,
    to_orthogonal_start,
)
from hellingerpm.classical.york import fit_york
from hellingerpm.estimation.options import HellingerOptions
from hellingerpm.numerics.compilation import Array
from hellingerpm.regression.problem import RegressionProblem
from hellingerpm.regression.solutions.base import ExactSolution, RegressionSolution
from hellingerpm.regression.starts.family import find_family_start
from hellingerpm.regression.starts.linear import estimate_floating_point_error


def fit_tls(
    problem: RegressionProblem,
    variance_ratio: Any = None,
    weights: Any = None,
    predictor_sd: Any = None,
    error_correlation: Any = None,
) -> RegressionSolution:
    """Fit total least squares. Without `predictor_sd`, a known sigma scales all the errors."""
    if _has_row_errors(
        predictor_sd, error_correlation, variance_ratio=variance_ratio, weights=weights
    ):
        return fit_york(problem, predictor_sd, error_correlation or {})
    precision = np.ones(problem.y.size) if weights is None else weights
    if problem.known_values is not None:
        precision = precision / problem.known_values**2
    errors = _build_predictor_errors(problem, variance_ratio)
    theta = compute_tls_theta(problem, errors, precision, problem.counts[None])[0]
    if not np.isfinite(theta[: problem.column_count]).all():
        raise ValueError(
            "Total least squares has no finite solution: the best hyperplane is parallel to the "
            "response axis, or the rows with weight above zero are rank deficient. If the data "
            'contain extreme outliers, remove them or use method="hellinger_tls".'
        )
    exact_fit = False
    if problem.known_values is None:
        resolution = estimate_floating_point_error(problem, theta[:-1]) * np.sqrt(precision.mean())
        if not np.exp(theta[-1]) * errors.compute_scale_ratio(theta[None, :-1])[0][0] > resolution:
            theta[-1], exact_fit = -np.inf, True
    return TotalLeastSquaresSolution(problem, theta, errors, precision, exact_fit)


def fit_hellinger_tls(
    problem: RegressionProblem,
    variance_ratio: Any = None,
    bandwidth: float | None = None,
    kernel: str = "gaussian",
    optimizer: str = "natural",
    tol: float | None = None,
    max_iter: int | None = None,
    predictor_sd: Any = None,
    error_correlation: Any = None,
) -> RegressionSolution:
    """Maximize the pooled affinity of the orthogonal residuals, from the high-breakdown start."""
    options = HellingerOptions(
        None, bandwidth, kernel, optimizer=optimizer, tol=tol, max_iter=max_iter
    )
    other_kernel = None if kernel == "gaussian" else kernel
    if _has_row_errors(
        predictor_sd,
        error_correlation,
        variance_ratio=variance_ratio,
        bandwidth=bandwidth,
        kernel=other_kernel,
    ):
        return fit_york(problem, predictor_sd, error_correlation or {}, options)
    if problem.known_values is not None:
        raise ValueError(
            'method="hellinger_tls" estimates the scale, so the model must have no sigma. Pass '
            "the ratio of the variances as variance_ratio, or the errors as predictor_sd."
        )
    errors, start = _build_predictor_errors(problem, variance_ratio), find_family_start(problem)
    if start.exact_fit_mask is not None:
        return ExactSolution(problem, start.theta, start.exact_fit_mask)
    return fit_orthogonal(problem, to_orthogonal_start(start, errors), options, errors)


def _has_row_errors(predictor_sd: Any, error_correlation: Any, **other_options: Any) -> bool:
    """Return whether `predictor_sd` is given, which excludes the `other_options`."""
    if predictor_sd is None and error_correlation is not None:
        raise ValueError("error_correlation needs predictor_sd.")
    for name, value in other_options.items():
        if predictor_sd is not None and value is not None:
            raise ValueError(f"{name} cannot be combined with predictor_sd.")
    return predictor_sd is not None


def _build_predictor_errors(problem: RegressionProblem, variance_ratio: Any) -> PredictorErrors:
    """Validate `variance_ratio`, and return the predictors' errors in working coordinates."""
    ratios = np.asarray(1.0 if variance_ratio is None else variance_ratio)
    if ratios.dtype.kind not in "fiu":
        raise TypeError(f"variance_ratio must hold numbers; got {variance_ratio!r}.")
    if not (ratios > 0).all():
        raise ValueError(f"variance_ratio must be positive; got {variance_ratio!r}.")
    distinct_counts = _count_distinct_values(problem)
    varying = distinct_counts > 1
    if ratios.ndim == 0:
        ratios = np.where(distinct_counts > 2, ratios, np.inf)[varying]
    elif ratios.shape == varying.shape:
        ratios = ratios[varying]
    if ratios.shape != (varying.sum(),):
        raise ValueError(
            f"variance_ratio needs one number, or one for each of the {varying.sum()} columns "
            f"besides the intercept; got shape {ratios.shape}."
        )
    matrix, origin = problem.coefficient_map
    relative_sd = 1 / np.sqrt(ratios)
    return PredictorErrors(matrix[varying] * relative_sd[:, None], origin[varying] * relative_sd)


def _count_distinct_values(problem: RegressionProblem) -> Array:
    """Count the distinct values of each original column, up to 3, to identify indicators."""
    inverse, distinct_counts = np.linalg.inv(problem.design.basis), np.full(problem.column_count, 3)
    columns = problem.undo_noise_scaling(problem.columns)
    sample = np.sort(np.abs(columns[:, :: max(problem.y.size // 50, 1)]))
    median_magnitudes = sample[:, sample.shape[1] // 2] + 1
    for j in np.flatnonzero(~problem.design.continuous):
        column = inverse[:, j] @ columns
        tolerance = 1e-14 * np.abs(inverse[:, j]) @ median_magnitudes
        other_values = column[np.abs(column - column[0]) > tolerance]
        if not other_values.size or np.ptp(other_values) <= tolerance:
            distinct_counts[j] = 1 + bool(other_values.size)
    return distinct_counts
