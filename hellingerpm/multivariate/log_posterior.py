"""The log posterior of a multivariate normal, in the frame in which its fit is standard normal.

In that frame the parameters are a mean `center` and a lower triangular `whitener`, the inverse of
the covariance's Cholesky factor.
"""

from collections.abc import Callable, Mapping
from functools import cache
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pytensor.tensor import TensorVariable

from hellingerpm.inference.calibration import (
    adjust_parameters,
    build_identity_adjustment,
    compute_curvature_adjustment,
    compute_model_factor,
)
from hellingerpm.inference.pseudo_likelihood import (
    build_pooled_row_terms,
    compute_log_likelihood_fractions,
)
from hellingerpm.multivariate.radial import compute_radial_logp
from hellingerpm.multivariate.solution import MultivariateSolution
from hellingerpm.numerics.compilation import Array, Kernel, as_kernel_input, compile_kernel

# The standard deviation of the mean's default prior, in fitted standard deviations.
MEAN_PRIOR_SCALE = 10.0
# Rows with a smaller weight are omitted from the pseudo-likelihood.
_MIN_WEIGHT = 1e-6

type PosteriorData = Mapping[str, Any]


def count_parameters(column_count: int) -> int:
    """Return the number of means and distinct covariances."""
    return column_count * (column_count + 3) // 2


def build_posterior_data(solution: MultivariateSolution, bounded: bool) -> dict[str, Array]:
    """Return the inputs of the log posterior: the rows, their weights and the triangle's indices.

    Unless `bounded`, every row enters by its ordinary log-likelihood.
    """
    column_count, total_weight = solution.problem.column_count, solution.total_weight
    rows = np.flatnonzero(solution.compute_weights() > _MIN_WEIGHT)
    points = solution.fitted_frame.to_points(solution.problem.data[rows])[1:]
    weights, squared_distances = solution.compute_weights()[rows], (points**2).sum(axis=0)
    # The squared norm of a row's score is d**2 for the mean, plus (d**4 - 2 d**2 + columns) / 2.
    fractions = np.ones(rows.size)
    if bounded:
        fractions = compute_log_likelihood_fractions(
            weights * count_parameters(column_count) / total_weight,
            weights * (squared_distances**2 + column_count) / 2 / total_weight,
        )
    triangle_indices = np.zeros((column_count, column_count))
    triangle_indices[np.tril_indices(column_count)] = np.arange(
        column_count * (column_count + 1) // 2
    )
    return {
        "points": points,
        "rows": rows,
        "bounded_weights": (1 - fractions) * weights * solution.counts[rows],
        "log_likelihood_weights": fractions * weights * solution.counts[rows],
        "reference_logp": compute_radial_logp(squared_distances, 0.0),
        "triangle_indices": triangle_indices,
        "standard_error": np.asarray(total_weight**-0.5),
        "prior_weight": np.array(1.0),
    }


def build_whitener(free: TensorVariable, data: PosteriorData) -> TensorVariable:
    """Return the whitener at unconstrained coordinates, in approximate standard errors."""
    entries = (free * data["standard_error"])[pt.cast(data["triangle_indices"], "int64")]
    return pt.tril(entries, -1) + pt.diag(pt.exp(pt.diagonal(entries) / np.sqrt(2)))


def build_free_coordinates(whitener: TensorVariable, data: PosteriorData) -> TensorVariable:
    """Return the unconstrained coordinates of `whitener`; the inverse of `build_whitener`."""
    entries = pt.tril(whitener, -1) + pt.diag(np.sqrt(2) * pt.log(pt.diagonal(whitener)))
    return entries[np.tril_indices(len(data["triangle_indices"]))] / data["standard_error"]


def build_row_logp(points: Any, center: TensorVariable, whitener: TensorVariable) -> TensorVariable:
    """Return the log density of each column of `points`, without its constant."""
    squared_distances = ((whitener @ (points - center[:, None])) ** 2).sum(axis=0)
    return compute_radial_logp(squared_distances, -pt.log(pt.diagonal(whitener)).sum())


def build_center_and_whitener(
    free: TensorVariable, data: PosteriorData
) -> tuple[TensorVariable, TensorVariable]:
    """Return the parameters at the unconstrained coordinates of both."""
    column_count = data["triangle_indices"].shape[0]
    return free[:column_count] * data["standard_error"], build_whitener(free[column_count:], data)


def build_row_terms(free: TensorVariable, data: PosteriorData) -> TensorVariable:
    """Return the terms of the log pseudo-likelihood, after any curvature adjustment in `data`."""
    if "adjustment_center" in data:
        free = adjust_parameters(free, data)
    return build_pooled_row_terms(
        build_row_logp(data["points"], *build_center_and_whitener(free, data)), data
    )


def build_covariance_log_prior(whitener: TensorVariable) -> TensorVariable:
    """Return the log density of the covariance's default prior, without its constant.

    It is inverse Wishart with the fitted covariance as scale, and one degree of freedom per column.
    """
    log_diagonal = pt.log(pt.diagonal(whitener))
    return (2 * log_diagonal.size + 1) * log_diagonal.sum() - (whitener**2).sum() / 2


def build_log_jacobian(whitener: TensorVariable) -> TensorVariable:
    """Return the log Jacobian determinant of the covariance in the unconstrained coordinates.

    The constant is omitted.
    """
    log_diagonal = pt.log(pt.diagonal(whitener))
    return -((2 * log_diagonal.size - pt.arange(log_diagonal.size)) * log_diagonal).sum()


@cache
def _compile_posterior_kernel(ndims: tuple[tuple[str, int], ...]) -> Kernel:
    free = pt.dvector("free")
    data = {name: pt.tensor(name, shape=(None,) * ndim) for name, ndim in ndims}
    center, whitener = build_center_and_whitener(free, data)
    log_prior = build_covariance_log_prior(whitener) + build_log_jacobian(whitener)
    log_prior -= (center**2).sum() / (2 * MEAN_PRIOR_SCALE**2)
    logp = build_row_terms(free, data).sum() + data["prior_weight"] * log_prior
    return compile_kernel([free, *data.values()], [logp, pt.grad(logp, free)])


def compile_log_posterior(data: PosteriorData) -> Callable[[Array], Any]:
    """Return the compiled log posterior under the default priors, with its gradient."""
    kernel = _compile_posterior_kernel(tuple((name, values.ndim) for name, values in data.items()))
    arrays = [as_kernel_input(values) for values in data.values()]
    return lambda free: kernel(free, *arrays)


def calibrate_data(solution: MultivariateSolution, data: PosteriorData) -> dict[str, Array]:
    """Return `data` with the curvature adjustment to the covariance of `solution`."""
    column_count = solution.problem.column_count
    dimension = count_parameters(column_count)
    unadjusted = {**data, **build_identity_adjustment(dimension), "prior_weight": np.array(0.0)}
    log_likelihood, identity = compile_log_posterior(unadjusted), np.eye(dimension)
    distinct = np.flatnonzero(np.r_[np.ones(column_count), np.tri(column_count).ravel()])
    with np.errstate(all="ignore"):
        above, below = convert_draws(solution, data, np.array([identity, -identity]))[..., distinct]
        jacobian = (above - below).T / 2
        covariance = np.asarray(solution.compute_covariance())[np.ix_(distinct, distinct)]
        adjustment = compute_curvature_adjustment(
            np.zeros(dimension),
            compute_model_factor(lambda free: log_likelihood(free)[1], identity),
            np.linalg.solve(jacobian, np.linalg.solve(jacobian, covariance).T),
            np.broadcast_to(solution.compute_degrees_of_freedom(), solution.values.shape)[distinct],
            max(solution.total_weight - 1, 1.0),
            jacobian,
            shrink=not solution.dependence.is_specified,
        )
    return {**data, **adjustment}


def compute_free_coordinates(
    solution: MultivariateSolution, data: PosteriorData, values: Array
) -> Array:
    """Return the unconstrained coordinates of each row of `values`; inverts `convert_draws`."""
    frame, column_count = solution.fitted_frame, solution.problem.column_count
    covariances = values[:, column_count:].reshape(-1, column_count, column_count)
    whiteners = np.linalg.solve(np.linalg.cholesky(covariances), frame.cholesky_factor)
    diagonal = np.arange(column_count)
    whiteners[:, diagonal, diagonal] = np.sqrt(2) * np.log(whiteners[:, diagonal, diagonal])
    centers = (values[:, :column_count] - frame.origin) @ frame.compute_whitener().T
    entries = whiteners[:, *np.tril_indices(column_count)]
    return np.hstack([centers, entries]) / data["standard_error"]


def convert_draws(solution: MultivariateSolution, data: PosteriorData, free: Array) -> Array:
    """Map unconstrained `free` to the mean and the flattened covariance, along the last axis."""
    column_count, scaled = (
        solution.problem.column_count,
        free.reshape(-1, free.shape[-1]) * data["standard_error"],
    )
    whiteners = np.tril(scaled[:, column_count:][:, data["triangle_indices"].astype(int)])
    diagonal = np.arange(column_count)
    whiteners[:, diagonal, diagonal] = np.exp(whiteners[:, diagonal, diagonal] / np.sqrt(2))
    factors = np.zeros((len(scaled), column_count + 1, column_count + 1))
    factors[:, 0, 0], factors[:, 1:, 0] = 1.0, scaled[:, :column_count]
    factors[:, 1:, 1:] = np.linalg.inv(whiteners)
    return solution.fitted_frame.to_reported(factors @ factors.mT).reshape(*free.shape[:-1], -1)
