"""Scores and Fisher matrices."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import xarray as xr

from hellingerpm.classical.orthogonal_solutions import ErrorsInVariables
from hellingerpm.data.rows import read_sample_data
from hellingerpm.families.family import Family
from hellingerpm.measures.parametric import (
    ParametricDistribution,
    compute_coordinates,
    read_parametric_distribution,
)
from hellingerpm.numerics.compilation import Array, as_kernel_input
from hellingerpm.regression.solutions.base import RegressionSolution
from hellingerpm.results.fit import Fit

_DISCRETE_NODE_COUNT = 400


def score(distribution: Any, y: Any = None, /, **parameters: float) -> xr.DataArray:
    """Return the gradient of the log density with respect to the parameters.

    Parameters
    ----------
    distribution : str, PyMC class, distribution or Fit
        A family's name or a PyMC class, with `parameters`; a univariate PyMC ``.dist`` or frozen
        SciPy distribution; or the fit of a sample or a regression.
    y : number or vector
        The values at which to evaluate the scores. A fit uses its observed rows.
    **parameters : float
        Under PyMC's names.

    Returns
    -------
    xarray.DataArray
        Over `obs` and `parameter`, with NaN outside the support. Parameters that fix the support,
        such as the binomial `n`, are excluded.

    Examples
    --------
    >>> score("normal", [1.0, 3.0], mu=1, sigma=2).values
    array([[ 0. , -0.5],
           [ 0.5,  0. ]])
    """
    if isinstance(distribution, Fit):
        if y is not None or parameters:
            raise TypeError("A fit has its own rows and parameters; pass it alone.")
        solution, inverse_jacobian = _get_solution_and_jacobian(distribution)
        problem = solution.problem
        logp, *scores = problem.family.compute_logp_and_scores(
            problem.y[None], problem.compute_point(solution.theta[None])
        )
        with np.errstate(all="ignore"):
            values = problem.expand_scores(scores).T @ inverse_jacobian
        obs, labels = distribution.specification.obs, distribution.specification.layout.labels
    else:
        if y is None:
            raise TypeError("score needs y, the values at which to evaluate it.")
        parametric, rows = (
            read_parametric_distribution(distribution, parameters),
            read_sample_data(y if np.ndim(y) else [y], {}),
        )
        values, logp = (
            parametric.compute_scores(rows.y),
            parametric.distribution.compute_logp(rows.y),
        )
        obs, labels = rows.labels.to_flat_index().rename(None), parametric.free_names
    values[~np.isfinite(logp.ravel())] = np.nan
    return xr.DataArray(values, {"obs": obs, "parameter": labels}, name="score")


def fisher_matrix(distribution: Any, /, **parameters: float) -> xr.DataArray:
    """Return the Fisher information, the expected product of the scores.

    It is in closed form for the built-in families that have one, and otherwise by quadrature.

    Parameters
    ----------
    distribution, **parameters
        As for `score`.

    Returns
    -------
    xarray.DataArray
        Over `parameter` and `other_parameter`. A distribution gives the information in one
        observation, and a fit that in all its rows, rejected ones included.

    Examples
    --------
    >>> fisher_matrix("normal", mu=0, sigma=2).values
    array([[0.25, 0.  ],
           [0.  , 0.5 ]])
    """
    if isinstance(distribution, Fit):
        if parameters:
            raise TypeError("A fit has its own parameters; pass it alone.")
        solution, inverse_jacobian = _get_solution_and_jacobian(distribution)
        problem, labels = solution.problem, distribution.specification.layout.labels
        row_matrices = compute_row_information(
            problem.family, problem.compute_point(solution.theta[None])
        )[0]
        working_information = problem.assemble_matrix(row_matrices.transpose(1, 2, 0))
        matrix = inverse_jacobian.T @ working_information @ inverse_jacobian
    else:
        parametric = read_parametric_distribution(distribution, parameters)
        matrix, labels = _compute_distribution_information(parametric), parametric.free_names
    return xr.DataArray(matrix, {"parameter": labels, "other_parameter": labels}, name="fisher")


def compute_row_information(family: Family, point: Sequence[Array]) -> Array:
    """Return each row's Fisher matrix in the family's coordinates, along two last axes."""
    coordinate_count = 1 + len(family.nuisance)
    matrix = np.zeros((*point[0].shape, coordinate_count, coordinate_count))
    entries = _get_closed_form_entries(family, point)
    if entries is not None:
        for j, k, entry in zip(*np.triu_indices(coordinate_count), entries):
            matrix[..., j, k] = matrix[..., k, j] = entry
        return matrix
    total_mass = np.zeros(point[0].shape)
    for mass, scores in _iterate_quadrature_nodes(family, point):
        stacked = np.nan_to_num(np.stack(scores, axis=-1), posinf=0.0, neginf=0.0)
        matrix += (mass[..., None] * stacked)[..., None] * stacked[..., None, :]
        total_mass += mass
    return matrix / total_mass[..., None, None]


def compute_total_information(X: Array, row_matrices: Array) -> Array:
    """Sum `row_matrices` into the Fisher matrix of (coefficients, nuisance coordinates)."""
    cross_block = X.T @ row_matrices[:, 0, 1:]
    return np.block(
        [
            [(X.T * row_matrices[:, 0, 0]) @ X, cross_block],
            [cross_block.T, row_matrices[:, 1:, 1:].sum(axis=0)],
        ]
    )


def _get_closed_form_entries(family: Family, point: Sequence[Array]) -> Sequence[Any] | None:
    entries = [None] if family.fisher is None else family.fisher(*point)
    return None if any(entry is None for entry in entries) else entries


def _iterate_quadrature_nodes(
    family: Family, point: Sequence[Array]
) -> Iterator[tuple[Array, list[Array]]]:
    """Yield each row's probability and scores, one quadrature node at a time."""
    ones = np.ones(point[0].shape)
    if not family.discrete:
        for normal_score in np.arange(-6.875, 7, 0.25):
            scores = family.compute_logp_and_scores(
                family.compute_quantiles(normal_score * ones, point), point
            )[1:]
            yield np.exp(-(normal_score**2) / 2) * ones, list(scores)
        return
    low, high = (
        family.compute_quantiles(-7 * ones, point),
        family.compute_quantiles(7 * ones, point),
    )

    def compute_node(step: int) -> Array:
        # Nodes are consecutive integers at first; their spacing then grows quadratically.
        return low + np.maximum(step, np.round((high - low) * (step / _DISCRETE_NODE_COUNT) ** 3))

    for step in range(int(min(_DISCRETE_NODE_COUNT, (high - low).max())) + 1):
        logp, *scores = family.compute_logp_and_scores(as_kernel_input(compute_node(step)), point)
        node_weight = (compute_node(step + 1) - (compute_node(step - 1) if step else low - 1)) / 2
        yield np.nan_to_num(np.exp(logp)) * node_weight, scores


def _compute_distribution_information(parametric: ParametricDistribution) -> Array:
    family = parametric.family
    if family is not None:
        coordinates, jacobian = compute_coordinates(family, parametric.values)
        known_values = [parametric.values[family.known_parameter]] if family.known_parameter else []
        point = [np.full((1, 1), value) for value in (*coordinates, *known_values)]
        if _get_closed_form_entries(family, point) is not None:
            return jacobian.T @ compute_row_information(family, point)[0, 0] @ jacobian
    nodes, mass = parametric.distribution.probability_table
    scores = np.nan_to_num(parametric.compute_scores(nodes[mass > 1e-30]), posinf=0.0, neginf=0.0)
    mass = mass[mass > 1e-30]
    matrix = (scores.T * mass) @ scores
    for name, mean, variance in zip(parametric.free_names, mass @ scores, matrix.diagonal()):
        if mean**2 > 1e-6 * variance:
            raise ValueError(
                f"The score of {name} has a nonzero mean, as when the support depends on the "
                "parameter. Its Fisher information is undefined."
            )
    return matrix


def _get_solution_and_jacobian(fit: Fit) -> tuple[RegressionSolution, Array]:
    """Return the solution of `fit`, and d(working coordinates) / d(reported parameters)."""
    fit.require_converged()
    solution = fit.solution
    if not isinstance(solution, RegressionSolution) or isinstance(solution, ErrorsInVariables):
        raise TypeError("The fit must be a univariate sample's, or a regression's with exact x.")
    if solution.values.size != solution.theta.size:
        raise ValueError("A mixture's weights add up to 1, so they have no separate scores.")
    if solution.exact_fit:
        raise ValueError("The fit is exact: at a scale of zero, scores are infinite.")
    return solution, np.linalg.inv(solution.problem.compute_reported_jacobian(solution.theta))
