"""Predictions of a regression or a sample."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import xarray as xr
from scipy.special import betaincinv, gammaincinv, stdtrit

from hellingerpm.data.predictors import Predictors
from hellingerpm.data.tables import read_row_values
from hellingerpm.families.family import Family
from hellingerpm.families.ordinal import compute_level_probabilities
from hellingerpm.inference.bootstrap import MAX_VALUES
from hellingerpm.numerics.batches import evaluate_in_batches
from hellingerpm.numerics.compilation import Array, as_kernel_input
from hellingerpm.regression.problem import RegressionProblem
from hellingerpm.regression.row_weights import DispersionSources
from hellingerpm.regression.solutions.base import RegressionSolution
from hellingerpm.results.layout import CI_BOUND
from hellingerpm.results.trees import FORMAT_ATTRS, make_obs_coordinate

_SIGNS = np.array([[-1.0], [1.0]])
_DIFFERENCE_STEP = 1e-5
# NumPy cannot draw counts beyond int64, which a diffuse prior can imply.
_MAX_LOG_COUNT = 33.0


class PredictionRows(NamedTuple):
    """Rows to predict: the working designs, and the offset and known values in data units.

    `dispersion_offset` is the effect of the precision weights on the log dispersion.
    """

    columns: Array
    labels: pd.Index
    offset: Array | None
    known_values: Array | None
    dispersion_columns: Array | None = None
    dispersion_offset: Array | None = None


def build_prediction_rows(
    problem: RegressionProblem,
    predictors: Predictors,
    sources: Mapping[str, Any],
    data: Any,
    overrides: Mapping[str, Any],
    dispersion: DispersionSources = DispersionSources(),  # noqa: B008
) -> PredictionRows:
    """Build the designs of new data, and read their other values by row from `sources`."""
    for name in overrides.keys() - sources.keys():
        raise TypeError(f"The model has no {name!r}, so its predictions take none.")
    X, labels, frame = predictors.build_design(
        data, [source for source in {**sources, **overrides}.values() if isinstance(source, str)]
    )
    row_values = {}
    for name, source in {**sources, **overrides}.items():
        if source is not None:
            row_values[name] = read_row_values(source, name, len(X), labels, frame)
        elif name in ("sigma", "precision_weights"):
            # The mean does not need it.
            row_values[name] = np.full(len(X), np.nan)
        else:
            raise ValueError(f"The model's {name} was a vector. Pass {name}= for the new rows too.")
    known_values = row_values.get("sigma", row_values.get("trials"))
    with np.errstate(all="ignore"):
        columns = problem.design.basis.T @ X.T
    return PredictionRows(
        columns,
        make_obs_coordinate(labels),
        row_values.get("offset"),
        known_values,
        dispersion.build_columns(problem, data),
        dispersion.compute_offset(problem.family, row_values.get("precision_weights"), labels),
    )


def compute_data_point(
    problem: RegressionProblem, theta: Array, rows: PredictionRows
) -> list[Array]:
    """Return the family's point, in the data's units, for a batch of working parameters."""
    beta = problem.response_scale * theta[:, : problem.column_count]
    if problem.design.constant is not None:
        beta = beta + problem.response_shift * problem.design.constant
    eta = beta @ rows.columns + (0.0 if rows.offset is None else rows.offset)
    known_values = None if rows.known_values is None else as_kernel_input(rows.known_values)
    if problem.family.has_free_scale:
        theta = theta.copy()
        theta[:, problem.column_count] += np.log(problem.response_scale)
    offset = compute_total_dispersion_offset(problem, rows)
    return problem.build_point(eta, theta, known_values, rows.dispersion_columns, offset)


def compute_total_dispersion_offset(
    problem: RegressionProblem, rows: PredictionRows
) -> Array | None:
    """Return the rows' `dispersion_offset` plus the log of the problem's variance function."""
    if problem.variance_function is None:
        return rows.dispersion_offset
    log_noise = np.log(problem.variance_function(rows.columns))
    return log_noise if rows.dispersion_offset is None else log_noise + rows.dispersion_offset


def predict_fit(solution: RegressionSolution, rows: PredictionRows, prob: float) -> xr.Dataset:
    """Return the mean, its confidence interval, and the prediction interval of a new response."""
    row_count, labels = len(rows.labels), rows.labels
    if solution.problem.is_sample and all(values is None for values in rows[2:]):
        # All rows of a sample have the same prediction.
        rows = rows._replace(columns=rows.columns[:, :1])
    with np.errstate(all="ignore"):
        mean, *intervals = (
            part if part.shape[1] == row_count else np.repeat(part, row_count, axis=1)
            for part in _compute_predictions(solution, rows, (1 + prob) / 2)
        )
    data: dict[str, Any] = {"mean": ("obs", mean[0])}
    for name, bounds in zip(("mean_interval", "response_interval"), intervals):
        data[name] = ("obs", "ci_bound"), bounds.T
    return xr.Dataset(data, {"obs": labels, **CI_BOUND}, FORMAT_ATTRS | {"prob": prob})


def predict_level_probabilities(solution: RegressionSolution, rows: PredictionRows) -> Array:
    """Return the probability of each level of an ordinal response, of shape (rows, levels)."""
    point = compute_data_point(solution.problem, solution.theta[None], rows)
    return compute_level_probabilities(solution.problem.family.link, point)[:, 0].T


def _compute_predictions(
    solution: RegressionSolution, rows: PredictionRows, upper_probability: float
) -> tuple[Array, Array, Array]:
    problem, column_count, parameter_count = (
        solution.problem,
        solution.problem.column_count,
        solution.theta.size,
    )
    family, point = problem.family, compute_data_point(problem, solution.theta[None], rows)
    covariance = (
        solution.sampling_covariance
        if solution.converged and not solution.describe_degeneracy()
        else np.full((parameter_count, parameter_count), np.nan)
    )
    variance = np.einsum(
        "ij,ij->j", covariance[:column_count, :column_count] @ rows.columns, rows.columns
    )
    standard_error = problem.response_scale * np.sqrt(np.maximum(variance, 0.0))
    degrees_of_freedom = np.broadcast_to(solution.compute_degrees_of_freedom(), parameter_count)[
        :column_count
    ].min()
    t_quantiles = _SIGNS * stdtrit(degrees_of_freedom, upper_probability)
    # An estimated dispersion makes the tails of a new response heavier.
    residual_degrees_of_freedom = (
        max(solution.compute_weights() @ solution.counts - column_count, 1)
        if family.nuisance
        else np.inf
    )
    response_quantiles = _SIGNS * stdtrit(residual_degrees_of_freedom, upper_probability)

    if family.is_normal or solution.exact_fit:
        noise = np.exp(point[1]) if family.has_free_scale else point[1]
        rounding_error = solution.rounding_interval / np.sqrt(12)
        return (
            point[0],
            point[0] + t_quantiles * standard_error,
            point[0]
            + response_quantiles * np.hypot(standard_error, np.hypot(noise, rounding_error)),
        )
    coordinate_count = 1 + len(family.nuisance)
    other_coordinates = [np.repeat(part, 2, axis=0) for part in point[1:coordinate_count]] + point[
        coordinate_count:
    ]
    if family.location_scale:
        mean, mean_interval = point[0], point[0] + t_quantiles * standard_error
    else:
        mean = family.compute_mean(point)
        derivatives = _compute_mean_derivatives(family, point, problem.predictor_unit)
        eta_derivative, nuisance_derivatives = derivatives[0], derivatives[1:]
        if rows.dispersion_columns is not None:
            nuisance_derivatives = np.vstack(
                [nuisance_derivatives[0] * rows.dispersion_columns, nuisance_derivatives[1:]]
            )
        cross_terms = 2 * eta_derivative * (covariance[column_count:, :column_count] @ rows.columns)
        nuisance_terms = covariance[column_count:, column_count:] @ nuisance_derivatives
        mean_standard_error = np.sqrt(
            eta_derivative**2 * variance
            + (nuisance_derivatives * (cross_terms + nuisance_terms)).sum(axis=0)
        )
        if family.has_linear_predictor:
            mean_interval = family.compute_mean(
                [
                    point[0]
                    + t_quantiles
                    * np.where(
                        eta_derivative == 0, standard_error, mean_standard_error / eta_derivative
                    ),
                    *other_coordinates,
                ]
            )
        else:
            # This family's first coordinate is no linear predictor.
            mean_interval, standard_error = (
                mean + t_quantiles * mean_standard_error,
                0 * standard_error,
            )
    dispersion = solution.overdispersion
    if dispersion > 1 and family.overdispersed is not None:
        return (
            mean,
            mean_interval,
            _compute_overdispersed_interval(
                mean, rows.known_values, dispersion, standard_error, upper_probability
            ),
        )
    # Widen the family's interval by adding the linear predictor's variance to the response's.
    noise = np.abs(response_quantiles) / np.sqrt(family.compute_information(point))
    shift = np.nan_to_num(_SIGNS * (np.hypot(noise, response_quantiles * standard_error) - noise))
    is_finite = np.isfinite(sum(point[:coordinate_count], standard_error))
    eta = np.where(is_finite, point[0] + shift, 0.0)
    response = family.compute_quantiles(
        np.broadcast_to(response_quantiles.clip(-7, 7), eta.shape).copy(), [eta, *other_coordinates]
    )
    return mean, mean_interval, np.where(is_finite, response + 0.0, np.nan)


def _compute_overdispersed_interval(
    mean: Array,
    trials: Array | None,
    dispersion: float,
    standard_error: Array,
    upper_probability: float,
) -> Array:
    """Return the prediction interval of counts with `dispersion` times the family's variance.

    The quantiles are those of a gamma distribution with the same two moments, or of a beta
    distribution if there are `trials`, rounded to integers.
    """
    probabilities = np.array([[1 - upper_probability], [upper_probability]])
    if trials is None:
        scale = dispersion + mean * standard_error**2
        return np.round(scale * gammaincinv(mean / scale, probabilities))
    fraction = (mean / trials).clip(1e-12, 1 - 1e-12)
    concentration = np.maximum(
        1 / (dispersion / trials + fraction * (1 - fraction) * standard_error**2) - 1, 1e-3
    )
    return np.round(
        trials * betaincinv(concentration * fraction, concentration * (1 - fraction), probabilities)
    )


def _compute_mean_derivatives(family: Family, point: list[Array], unit: float) -> Array:
    """Return the mean's derivative by each coordinate, up to a factor, in one row or in each."""
    coordinate_count = 1 + len(family.nuisance)
    if not family.has_linear_predictor:
        point = [part[:, :1] for part in point]
    elif coordinate_count == 1:
        return np.ones((1, 1))
    directions = np.vstack([np.eye(coordinate_count), -np.eye(coordinate_count)])
    steps = [_DIFFERENCE_STEP * unit, *[_DIFFERENCE_STEP] * (coordinate_count - 1)]
    perturbed = [point[k] + step * directions[:, [k]] for k, step in enumerate(steps)]
    above, below = family.compute_mean([*perturbed, *point[coordinate_count:]]).reshape(
        2, coordinate_count, -1
    )
    return (above - below) / (2 * np.array(steps)[:, None])


def check_prediction_size(draw_count: int, row_count: int) -> None:
    """Raise a ValueError if the predictions would exceed the limit."""
    if draw_count * row_count > 3 * MAX_VALUES:
        raise ValueError(
            f"{draw_count:,} draws for {row_count:,} rows exceed the limit of "
            f"{3 * MAX_VALUES:,} predictions. Thin the draws, or pass fewer rows."
        )


def predict_draws(
    problem: RegressionProblem,
    values: Array,
    rows: PredictionRows,
    kind: str,
    rng: np.random.Generator,
) -> Array:
    """Return a mean or a random response for draws of shape (chains, draws, parameters)."""
    flat = values.reshape(-1, values.shape[-1])
    check_prediction_size(len(flat), len(rows.labels))
    family = problem.family
    if kind == "response":
        if rows.known_values is not None and np.isnan(rows.known_values).all():
            raise ValueError("The model's sigma was a vector. Pass sigma= for the new rows too.")
        if rows.dispersion_offset is not None and np.isnan(rows.dispersion_offset).all():
            raise ValueError(
                "The model's precision_weights were a vector. "
                "Pass precision_weights= for the new rows too."
            )

    def predict_batch(theta: Array) -> Array:
        point = compute_data_point(problem, theta, rows)
        if kind == "mean":
            return point[0] if family.location_scale else family.compute_mean(point)
        missing = np.isnan(sum(point[: 1 + len(family.nuisance)]))
        point = [np.nan_to_num(part) for part in point]
        if family.discrete and family.has_linear_predictor and family.link == "log":
            point[0] = np.minimum(point[0], _MAX_LOG_COUNT)
        return np.where(missing, np.nan, family.draw_responses(point, rng.spawn(1)[0]))

    predicted = evaluate_in_batches(predict_batch, problem.from_reported(flat), len(rows.labels))
    return predicted.reshape(*values.shape[:2], len(rows.labels))
