"""A PyMC model's side of the contamination likelihood, which finds masked clusters of outliers."""

from dataclasses import dataclass, fields

import numpy as np

from hellingerpm.data.design import compute_location_scale
from hellingerpm.estimation.contamination import (
    ContaminationData,
    ResponseCells,
    build_contamination_data,
)
from hellingerpm.estimation.mode_selection import ScoringStep
from hellingerpm.families.quantile_residuals import interpolate_residuals
from hellingerpm.numerics.compilation import Array
from hellingerpm.pymc_models.fitting.block import CoordinateBlock
from hellingerpm.pymc_models.fitting.objective import WeightedPosteriorObjective
from hellingerpm.pymc_models.fitting.problem import ModelProblem
from hellingerpm.pymc_models.graph.observed import ObservedVariable
from hellingerpm.robust.leverage_features import compute_leverage_features, find_central_rows

# The MCD of more predictors takes longer than the fit.
_MAX_PREDICTOR_COUNT = 50
# The precision of a normal prior with sd 5 on a categorical response's typical logit. Without it,
# rejecting the few misclassified rows would win by complete separation.
_LOGIT_PRECISION = 0.04


@dataclass(eq=False)
class PyMCLikelihood:
    """The weighted likelihood of a PyMC model, for a batch of starts.

    Attributes
    ----------
    dispersions
        Each row's overdispersion, for which the density is widened as in Efron's (1986) double
        exponential families.
    """

    problem: ModelProblem
    block: CoordinateBlock
    dispersions: Array

    def compute_logp(self, theta: Array) -> Array:
        """Return each row's log density, and remember `theta`."""
        self.theta, logp = theta, self.problem.compute_logp(theta)
        if (self.dispersions == 1).all():
            return logp
        residuals = interpolate_residuals(*self.problem.compute_quantile_residuals(theta, logp))
        deviances = np.where(np.abs(residuals) < 8, residuals**2, -2 * logp.clip(-1e100))
        return logp + (deviances * (1 - 1 / self.dispersions) - np.log(self.dispersions)) / 2

    def compute_step(self, weights: Array) -> ScoringStep:
        """Return the Fisher scoring step from the last `theta`."""
        problem, counts = self.problem, np.where(weights > 1e-12, weights, 0.0) / self.dispersions
        objective = WeightedPosteriorObjective(problem, self.block, None, counts)
        state = objective.compute_gradient(self.theta, True)
        log_pivots = np.array([metric.log_pivots for metric in objective.metrics])
        log_prior = objective.log_prior - log_pivots @ ~problem.is_dispersion / 2
        is_categorical = (
            problem.repeat_by_variable([v.category_count for v in problem.observed]) > 0
        )
        if is_categorical.any():
            logp = objective.logp[:, is_categorical].clip(-35, -1e-15)
            logits = logp - np.log(-np.expm1(logp))
            log_prior -= _LOGIT_PRECISION / 2 * np.mean(logits**2, axis=1)
        squared_length = np.vecdot(state.gradient, state.natural_gradient)
        return ScoringStep(state.natural_gradient, squared_length, log_prior)


def describe_rows(problem: ModelProblem, predictors: Array) -> ContaminationData:
    """Return the rows' cells, standardized within each variable, and their leverage features."""
    features, remote_prior = compute_leverage_features(predictors, np.ones(problem.row_count))
    parts = [
        build_contamination_data(
            ResponseCells(*(array[rows] for array in _transform_responses(variable))),
            np.ones(rows.size),
            features[:, index],
            remote_prior[index],
        )
        for variable, rows, index in problem.segments
        if rows.size
    ]
    names = [field.name for field in fields(ContaminationData)]
    return ContaminationData(*(np.hstack([getattr(p, name) for p in parts]) for name in names))


def _transform_responses(variable: ObservedVariable) -> ResponseCells:
    """Return the logits of bounded responses, the logarithms of positive ones, or themselves."""
    y, sides, (minimum, maximum) = variable.data, variable.atom_sides, variable.support
    # A count occupies a unit interval, so its support extends half a unit further.
    half_width = 0.5 * variable.is_discrete
    minimum, maximum = minimum - half_width, maximum + half_width

    def transform(values: Array) -> Array:
        if np.isinf(minimum):
            return values
        above, below = np.maximum(values - minimum, 0), np.maximum(maximum - values, 0)
        return np.log(above) - np.where(np.isinf(maximum), 0.0, np.log(below))

    with np.errstate(all="ignore"):
        slopes = 1.0 if np.isinf(minimum) else 1 / (y - minimum) + 1 / (maximum - y)
        values = transform(y)
        # An atom at a bound of the support extends to the nearest other response.
        finite = values[np.isfinite(values)]
        values = np.nan_to_num(values).clip(finite.min(), finite.max()) if finite.size else 0 * y
        lower, upper = (transform(y + h) if h else values for h in (-half_width, half_width))
        lower, upper = np.where(sides < 0, -np.inf, lower), np.where(sides > 0, np.inf, upper)
        # A censored row is represented by the point of its interval that is nearest the median.
        values = np.where(sides == 0, values, np.clip(np.median(values), lower, upper))
        log_jacobian = np.nan_to_num(np.log(slopes + 0 * values), posinf=0.0, neginf=0.0)
    return ResponseCells(values, lower, upper, log_jacobian)


def find_leverage_predictors(problem: ModelProblem) -> Array:
    """Return the standardized continuous predictors, of shape (columns, rows).

    Each variable's columns are zero in the other variables' rows.
    """
    blocks = [np.zeros((0, problem.row_count))]
    for variable, rows, index in problem.segments:
        arrays = [
            array.reshape(variable.data.size, -1).T[:, rows]
            for array in variable.predictors
            if array.dtype.kind == "f" and array.shape[: len(variable.shape)] == variable.shape
        ]
        # A censoring bound equals some responses, and is no predictor.
        arrays = [
            a
            for a in arrays
            if not (a == variable.data[rows])[:, variable.atom_sides[rows] != 0].any()
        ]
        if not arrays or not variable.shape or variable.is_location_scale:
            continue
        columns = np.unique(np.nan_to_num(np.vstack(arrays)), axis=0)
        center, scale, is_continuous = compute_location_scale(columns)
        if is_continuous.sum() <= min(rows.size / 5, _MAX_PREDICTOR_COUNT):
            blocks.append(np.zeros((is_continuous.sum(), problem.row_count)))
            standardized = (columns - center[:, None]) / scale[:, None]
            blocks[-1][:, index] = standardized[is_continuous]
    return np.vstack(blocks)


def find_low_leverage_rows(problem: ModelProblem, predictors: Array) -> Array:
    """Return a mask of the rows whose `predictors` are neither remote nor in a separate cluster."""
    mask = np.ones(problem.row_count, dtype=bool)
    for _, rows, index in problem.segments:
        columns = predictors[:, index]
        if len(columns := columns[columns.any(axis=1)]):
            mask[index] = find_central_rows(np.ascontiguousarray(columns), np.ones(rows.size))
    return mask
