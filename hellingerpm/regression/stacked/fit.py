"""The default Hellinger fit of a stack, by the optimizer and the sandwich of the single fit."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from hellingerpm.estimation.optimizer import OptimizerOptions, maximize_objective
from hellingerpm.estimation.options import HellingerOptions
from hellingerpm.numerics.compilation import Array
from hellingerpm.regression.solutions.half_samples import compute_ambiguity, compute_size_fade
from hellingerpm.regression.solutions.pooled import compute_dispersion_bias
from hellingerpm.regression.solutions.pooled_optimization import PooledObjectiveFactory
from hellingerpm.regression.solutions.sandwich import compute_score_sandwich
from hellingerpm.regression.stacked.problem import StackedProblem, make_stacked_problems
from hellingerpm.regression.stacked.start import find_stacked_starts
from hellingerpm.regression.starts.family import FamilyStart

# Up to these sizes, the single fit neither subsamples its rows nor uses conjugate gradients.
_MAX_ROW_COUNT, _MAX_COLUMN_COUNT = 500, 32
# A problem that needs more iterations is left to the single fit, and does not delay its stack.
_OPTIONS = OptimizerOptions(tol=1e-4, max_iter=100)


class Estimates(NamedTuple):
    """The parameters, their standard errors and degrees of freedom, and the rows' weights."""

    values: Array
    standard_errors: Array
    degrees_of_freedom: Array
    weights: Array


def is_stackable(row_count: int, column_count: int) -> bool:
    """Return whether `fit_stack` takes problems of this shape."""
    return column_count + 1 < row_count <= _MAX_ROW_COUNT and column_count <= _MAX_COLUMN_COUNT


def fit_stack(X: Array, y: Array) -> Iterator[tuple[Array, Estimates]]:
    """Fit finite data of shapes (problems, rows, columns) and (problems, rows).

    Yield indices of problems with their estimates. The problems that remain need a single fit.
    """
    for indices, stack in make_stacked_problems(X, y):
        starts = find_stacked_starts(stack)
        if not (has_start := np.isfinite(starts).all(axis=1)).any():
            continue
        stack, starts = stack.select_batch(has_start), starts[has_start]
        factory = PooledObjectiveFactory(stack, FamilyStart(starts), HellingerOptions())
        result = maximize_objective(factory.build_objective(stack, y=stack.y), starts, _OPTIONS)
        if result.converged.any():
            stack, maxima = stack.select_batch(result.converged), result.theta[result.converged]
            estimates, is_complete = _compute_estimates(factory, stack, maxima)
            yield (
                indices[has_start][result.converged][is_complete],
                Estimates(*(field[is_complete] for field in estimates)),
            )


def _compute_estimates(
    factory: PooledObjectiveFactory, stack: StackedProblem, maxima: Array
) -> tuple[Estimates, Array]:
    """Return the estimates, and the mask of those whose covariance needs no half-samples."""
    objective = factory.build_objective(stack, y=stack.y)
    with np.errstate(all="ignore"):
        objective.evaluate_rows(maxima)
    bandwidth, theta = objective.density.bandwidth, maxima.copy()
    biases = np.array(
        [
            compute_dispersion_bias(total_weight, stack.column_count, bandwidth)[0]
            for total_weight in objective.weights.sum(axis=1).tolist()
        ]
    )
    theta[:, -1] += biases / 2
    covariance, degrees_of_freedom = compute_score_sandwich(
        stack,
        maxima,
        lambda *point: objective.look_up_weights(*objective.compute_quantile_residuals(*point)),
        bandwidth / 2,
        np.exp(biases)[:, None, None],
    )
    jacobian = stack.compute_reported_jacobian(theta)
    variances = np.vecdot(jacobian @ covariance, jacobian)
    residuals = objective.residual_intervals[0] * np.exp(-biases / 2)[:, None]
    fades = compute_size_fade(stack.counts.size, stack.column_count) * compute_ambiguity(residuals)
    values = stack.to_reported(theta)
    return Estimates(values, np.sqrt(variances), degrees_of_freedom, objective.weights), fades == 0
