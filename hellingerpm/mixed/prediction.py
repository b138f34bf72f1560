"""Predictions for rows of fitted groups, of new groups, and of the population."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd
import xarray as xr
from scipy.special import stdtrit

from hellingerpm.mixed.fitting.factorization import compute_quadratic_forms
from hellingerpm.mixed.fitting.likelihood import MarginalLikelihood
from hellingerpm.mixed.fitting.problem import MixedProblem
from hellingerpm.mixed.groupings import MISSING_GROUP, NEW_GROUP, NO_GROUP, Grouping
from hellingerpm.mixed.parameters import build_reported_covariances
from hellingerpm.mixed.solution import MixedSolution
from hellingerpm.numerics.compilation import Array
from hellingerpm.regression.prediction import PredictionRows, compute_data_point
from hellingerpm.results.layout import CI_BOUND
from hellingerpm.results.trees import FORMAT_ATTRS

_SIGNS = np.array([[-1.0], [1.0]])
# The most numbers in the right sides of one solve.
_SOLVE_CELLS = 2_000_000


class GroupRows(NamedTuple):
    """One factor in rows to predict.

    Attributes
    ----------
    columns
        The design of the effects in the data's units, of shape (size, rows).
    codes
        Each row's fitted group, or `NEW_GROUP`, `NO_GROUP` or `MISSING_GROUP`.
    label_indices
        Equal for rows with the same label.
    """

    columns: Array
    codes: Array
    label_indices: Array


class LinearPredictor(NamedTuple):
    """The family's point for some rows, and the variances of their predictors in the data's units.

    Attributes
    ----------
    contrasts
        The derivative of the predictor by the working coefficients, the effects' response included.
    conditional, new, population
        The variance from the effects of fitted groups, of new groups, and of rows without a label.
    """

    point: list[Array]
    contrasts: Array
    conditional: Array
    new: Array
    population: Array


def get_fitted_group_rows(problem: MixedProblem) -> list[GroupRows]:
    """Return the factors of the fitted rows."""
    return [
        GroupRows(np.linalg.solve(f.basis.T, f.columns), f.codes.astype(np.int64), f.codes)
        for f in problem.factors
    ]


def build_group_rows(groupings: Sequence[Grouping], frame: pd.DataFrame) -> list[GroupRows]:
    """Return the factors of new rows."""
    return [GroupRows(own.build_design(frame).T, *own.find_groups(frame)) for own in groupings]


def predict_fit(
    solution: MixedSolution, rows: PredictionRows, groups: Sequence[GroupRows], prob: float
) -> xr.Dataset:
    """Return the mean, its confidence interval, and the prediction interval of a new response.

    A new group has effects of zero, and both intervals allow for their variance. Without the
    grouping's column, only the interval of a response does.
    """
    with np.errstate(all="ignore"):
        mean, *intervals = _compute_predictions(solution, rows, groups, (1 + prob) / 2)
    data = {"mean": (("obs",), mean[0])} | {
        name: (("obs", "ci_bound"), bounds.T)
        for name, bounds in zip(("mean_interval", "response_interval"), intervals)
    }
    return xr.Dataset(data, {"obs": rows.labels, **CI_BOUND}, FORMAT_ATTRS | {"prob": prob})


def sum_effects(groups: GroupRows, effects: Array) -> Array:
    """Return the known groups' predictors, for effects of shape (draws, groups, size)."""
    codes, columns = groups.codes.clip(0), groups.columns * (groups.codes >= 0)
    return sum((effects[:, codes, k] * column for k, column in enumerate(columns)), np.zeros(1))


def predict_linear_predictor(
    solution: MixedSolution, rows: PredictionRows, groups: Sequence[GroupRows]
) -> LinearPredictor:
    """Return the predictor at the estimate, and the parts of its variance."""
    problem, regression = solution.problem, solution.problem.regression
    point = compute_data_point(regression, solution.theta[None, : problem.fixed_count], rows)
    new, population = np.zeros((2, point[0].size))
    covariances = build_reported_covariances(problem, solution.values[None])
    for own, effects, covariance in zip(groups, solution.compute_group_effects(), covariances):
        point[0] += sum_effects(own, effects[None])
        point[0][0, own.codes == MISSING_GROUP] = np.nan
        variances = np.vecdot(own.columns.T @ covariance[0], own.columns.T)
        new += variances * (own.codes == NEW_GROUP)
        population += variances * (own.codes == NO_GROUP)
    contrasts, conditional = _project_rows(solution.estimate.likelihood, rows.columns, groups)
    return LinearPredictor(
        point, contrasts, conditional * regression.response_scale**2, new, population
    )


def _compute_predictions(
    solution: MixedSolution, rows: PredictionRows, groups: Sequence[GroupRows], probability: float
) -> tuple[Array, Array, Array]:
    regression, uncertainty = solution.problem.regression, solution.uncertainty
    (eta, *others), contrasts, conditional, new_variances, population_variances = (
        predict_linear_predictor(solution, rows, groups)
    )
    family, size, is_finite = regression.family, regression.column_count, np.isfinite(eta)
    covariance = uncertainty.working_covariance[:size, :size] if solution.converged else np.nan
    fixed = regression.response_scale**2 * np.vecdot(np.dot(contrasts, covariance), contrasts)
    # Each part of the variance, with its own degrees of freedom.
    residual_count = solution.estimate.likelihood.residual_degrees_of_freedom
    group_count = min(weights.sum() for weights in solution.estimate.group_weights)
    parts: list[tuple[Array, Array | float]] = [
        (fixed, uncertainty.compute_contrast_degrees_of_freedom(contrasts)),
        (conditional, residual_count),
        (new_variances, max(group_count - 1, 1.0)),
    ]
    widths = _compute_half_widths(parts, probability)
    doubled = [np.repeat(part, 2, axis=0) for part in others[: len(family.nuisance)]]
    doubled += others[len(family.nuisance) :]
    if family.location_scale:
        mean, mean_interval = eta, eta + _SIGNS * widths
    else:
        mean = family.compute_mean([eta, *others])
        mean_interval = family.compute_mean([eta + _SIGNS * widths, *doubled])

    # The response's quantile is taken where the predictor and the noise share its normal score in
    # proportion to their standard deviations. That is exact for the normal family.
    parts.append((population_variances, parts[2][1]))
    eta_widths = np.nan_to_num(_compute_half_widths(parts, probability))
    score = stdtrit(residual_count if family.has_dispersion else np.inf, probability)
    score *= np.sqrt(uncertainty.overdispersion)
    center = np.where(is_finite, eta, np.median(solution.estimate.likelihood.rows.point[0]))
    bounds = np.repeat(center, 2, axis=0)
    for _ in range(4):
        noise_widths = score / np.sqrt(family.compute_information([bounds, *doubled]))
        angles = np.nan_to_num(np.arctan2(eta_widths, noise_widths))
        bounds = center + _SIGNS * eta_widths * np.sin(angles)
    response = family.compute_quantiles(
        (_SIGNS * score * np.cos(angles)).clip(-7, 7), [bounds, *doubled]
    )
    return mean, mean_interval, np.where(np.isfinite(eta + widths), response + 0.0, np.nan)


def _compute_half_widths(parts: Sequence[tuple[Array, Array | float]], probability: float) -> Array:
    """Return the t quantile times the root of a sum of variances, by Welch's approximation."""
    total = sum(variances for variances, _ in parts) + np.zeros(1)
    inverse = sum((variances / (total + 1e-300)) ** 2 / count for variances, count in parts)
    return stdtrit(1 / (inverse + 1e-12), probability) * np.sqrt(total)


def _project_rows(
    likelihood: MarginalLikelihood, columns: Array, groups: Sequence[GroupRows]
) -> tuple[Array, Array]:
    """Return each row's ``x - T' z``, and the conditional variance ``z' inv(H) z``."""
    problem = likelihood.problem
    shape = len(problem.pattern.effect_indices), columns.shape[1]
    indices, values = np.empty(shape, np.int64), np.empty(shape)
    for factor, own, roots, effects, slots in zip(
        problem.factors,
        groups,
        likelihood.design.cholesky_factors,
        problem.effect_slices,
        problem.slot_slices,
    ):
        codes = own.codes.clip(0)
        indices[slots] = effects.start + np.arange(factor.size)[:, None] + codes * factor.size
        working = np.nan_to_num(factor.basis.T @ own.columns) * (own.codes >= 0)
        values[slots] = np.einsum("iab,ai->bi", roots[codes.clip(max=len(roots) - 1)], working)
    contrasts = columns.T.copy()
    for own_indices, own_values in zip(indices, values):
        contrasts -= own_values[:, None] * likelihood.projection.loadings[own_indices]
    positions, is_stored = problem.pattern.find_positions(indices, values != 0)
    variances = compute_quadratic_forms(positions, values, likelihood.selected_inverse)
    # The selected inverse lacks the pairs of groups that share no fitted row.
    remaining, chunk_size = np.flatnonzero(~is_stored), max(_SOLVE_CELLS // problem.effect_count, 1)
    for start in range(0, remaining.size, chunk_size):
        rows = remaining[start : start + chunk_size]
        vectors = np.zeros((problem.effect_count, rows.size))
        vectors[indices[:, rows], np.arange(rows.size)] = values[:, rows]
        variances[rows] = (vectors * likelihood.factorization.solve(vectors)).sum(axis=0)
    return contrasts, variances


def draw_group_predictors(
    groups: Sequence[GroupRows],
    covariances: Sequence[Array],
    effects: Sequence[Array | None],
    kind: str,
    rng: np.random.Generator,
) -> Array:
    """Return the effects' part of the predictor, of shape (draws, rows).

    `effects` holds each factor's draws of shape (draws, groups, size), or None. A new group gets
    random effects, which its rows share. Without a label or a draw, only a "response" does.
    """
    total = np.zeros((len(covariances[0]), groups[0].codes.size))
    for own, covariance, drawn in zip(groups, covariances, effects):
        is_known = (own.codes >= 0) & (drawn is not None)
        if drawn is not None:
            total += sum_effects(own, drawn)
        is_random = ~is_known if kind == "response" else own.codes == NEW_GROUP
        labels, codes = np.unique(own.label_indices[is_random], return_inverse=True)
        sds = np.sqrt(np.einsum("dii->di", covariance))
        scales = np.where(sds > 0, sds, 1.0)
        values, axes = np.linalg.eigh(covariance / scales[:, :, None] / scales[:, None])
        roots = sds[:, :, None] * axes * np.sqrt(values.clip(0))[:, None]
        new = rng.normal(size=(len(roots), labels.size, len(own.columns))) @ roots.mT
        for k, column in enumerate(own.columns):
            total[:, is_random] += new[:, codes, k] * column[is_random]
        total[:, own.codes == MISSING_GROUP] = np.nan
    return total
