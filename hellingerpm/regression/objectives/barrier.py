"""Barriers and ridges on nuisance parameters in which the likelihood can be unbounded."""

from dataclasses import replace

import numpy as np

from hellingerpm.numerics.compilation import Array
from hellingerpm.numerics.linalg import factorize_cholesky_batch
from hellingerpm.regression.problem import RegressionProblem


def compute_barrier(problem: RegressionProblem, theta: Array) -> tuple[Array, Array, Array]:
    """Return the barrier, its gradient and its Hessian diagonal for each row of `theta`.

    The barrier is the sum of ``exp(2 (low - t)) + exp(2 (t - high))`` over the nuisance coordinates
    t, which are the last entries of `theta`, plus the family's ridge ``precision * t**2 / 2``.
    """
    gradient_term, curvature = np.zeros((2, *theta.shape))
    bounds = problem.nuisance_bounds or problem.family.nuisance_bounds
    if bounds:
        nuisance, (low, high) = slice(-len(bounds), None), np.transpose(bounds)
        below, above = np.exp([2 * (low - theta[:, nuisance]), 2 * (theta[:, nuisance] - high)])
        gradient_term[:, nuisance], curvature[:, nuisance] = (
            2 * (above - below),
            4 * (above + below),
        )
    barrier = curvature.sum(axis=1) / 4
    if precisions := problem.family.nuisance_precisions:
        # The slopes of a dispersion formula have no ridge.
        slope_count = problem.parameter_count - problem.column_count - len(precisions)
        precisions = (precisions[0], *[0.0] * slope_count, *precisions[1:])
        nuisance = slice(-len(precisions), None)
        barrier += theta[:, nuisance] ** 2 @ precisions / 2
        gradient_term[:, nuisance] += theta[:, nuisance] * precisions
        curvature[:, nuisance] += precisions
    return barrier, gradient_term, curvature


def has_barrier(problem: RegressionProblem) -> bool:
    """Return whether the family penalizes a nuisance coordinate."""
    return bool(problem.family.nuisance_bounds or problem.family.nuisance_precisions)


def apply_barrier(
    problem: RegressionProblem, theta: Array, gradient: Array, fisher: Array
) -> tuple[Array, Array]:
    """Return the penalized gradient and the Cholesky factor of the penalized metric."""
    if has_barrier(problem):
        _, gradient_term, curvature = compute_barrier(problem, theta)
        gradient = gradient - gradient_term
        # Where the Fisher information vanishes, damping limits the step length to about 1.
        damping = np.where(curvature > 0, 2 * curvature + np.abs(gradient), 0.0)
        if not problem.family.nuisance_bounds:
            damping = curvature
        fisher += damping[:, None] * np.eye(theta.shape[1])
    factorize_cholesky_batch(fisher)
    return gradient, fisher


def compute_barrier_increase(
    problem: RegressionProblem, previous_theta: Array, theta: Array
) -> Array | float:
    """Return the barrier at `theta` minus that at `previous_theta`."""
    if not has_barrier(problem):
        return 0.0
    return compute_barrier(problem, theta)[0] - compute_barrier(problem, previous_theta)[0]


def raise_min_degrees_of_freedom(problem: RegressionProblem) -> RegressionProblem:
    """Bound a Student-t's `nu` below by ``10 * column_count / observation_count``.

    With small `nu` the likelihood is unbounded: the fit interpolates `column_count` rows, and its
    scale tends to zero.
    """
    *other_bounds, (low, high) = problem.nuisance_bounds or problem.family.nuisance_bounds
    low = max(low, np.log(10 * problem.column_count / problem.observation_count))
    return replace(problem, nuisance_bounds=(*other_bounds, (low, high)))
