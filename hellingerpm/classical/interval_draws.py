"""The seeded bootstrap for estimators without an accurate analytic covariance."""

import numpy as np
from scipy.linalg import eigh
from scipy.special import ndtri, stdtrit

from hellingerpm.inference.bootstrap import run_bootstrap
from hellingerpm.numerics.compilation import Array
from hellingerpm.numerics.linalg import compute_weighted_grams
from hellingerpm.regression.problem import RegressionProblem
from hellingerpm.regression.solutions.base import RegressionSolution
from hellingerpm.regression.solutions.half_samples import compute_level_leverages

# Above this leverage, a row's factor level is so small that a pairs resample may omit it.
_MAX_PAIRS_LEVERAGE = 0.15
_DRAW_COUNT, _MIN_CONVERGED_COUNT = 1000, 100


def _draw_converged_refits(solution: RegressionSolution, kind: str) -> Array:
    """Return the converged refits, or NaN if they are fewer than `_MIN_CONVERGED_COUNT`."""
    draws = run_bootstrap(solution, _DRAW_COUNT, kind, random_seed=0)
    complete = draws[~np.isnan(draws).any(axis=1)]
    return complete if len(complete) >= _MIN_CONVERGED_COUNT else np.full(draws.shape, np.nan)


def select_pilot_problem(problem: RegressionProblem) -> RegressionProblem:
    """Return the subsample to bootstrap. One would lose clusters, blocks or a design effect."""
    return (
        problem
        if problem.dependence.is_correlated or problem.has_sampling_weights
        else problem.pilot
    )


def draw_rescaled_bootstrap(
    solution: RegressionSolution, pilot: RegressionSolution, convergence_rate: float
) -> Array:
    """Bootstrap `pilot`, the fit to a subsample, and rescale its errors to the full sample.

    In each generalized eigendirection the factor is the information ratio to the power
    `convergence_rate`. It is 1 for a rare factor level that the subsample contains entirely.
    """
    problem, column_count = solution.problem, solution.problem.column_count
    draws = _draw_converged_refits(pilot, _select_resampling_kind(pilot.problem))
    errors = _compute_centered_errors(pilot, draws)
    if pilot.problem.observation_count == problem.observation_count:
        return problem.to_reported(pilot.theta + errors)
    information = _compute_information(solution)
    information_ratios, eigenvectors = eigh(_compute_information(pilot), information)
    errors[:, :column_count] = (
        errors[:, :column_count]
        @ information
        @ eigenvectors
        * np.abs(information_ratios) ** convergence_rate
        @ eigenvectors.T
    )
    errors[:, column_count:] *= np.sqrt(pilot.problem.observation_count / problem.observation_count)
    return problem.to_reported(solution.theta + errors)


def draw_corrected_bootstrap(solution: RegressionSolution, pilot: RegressionSolution) -> Array:
    """Return bootstrap draws with a small-sample correction, for a smooth estimator.

    Errors are multiplied by ``sqrt(n / (n - p))`` and by the ratio of the t and normal 97.5%
    quantiles.
    """
    problem = solution.problem
    degrees_of_freedom = max(problem.observation_count - problem.column_count, 1)
    # With few residual degrees of freedom, most pairs resamples would be exact fits.
    draws = (
        _draw_converged_refits(solution, "parametric")
        if degrees_of_freedom < 5 and not problem.dependence.is_correlated
        else draw_rescaled_bootstrap(solution, pilot, 0.5)
    )
    errors = _compute_centered_errors(solution, draws)
    errors *= (
        np.sqrt(problem.observation_count / degrees_of_freedom)
        * stdtrit(degrees_of_freedom, 0.975)
        / ndtri(0.975)
    )
    return problem.to_reported(solution.theta + errors)


def _compute_centered_errors(solution: RegressionSolution, draws: Array) -> Array:
    """Return the errors in `theta`, with the log scale's median bias removed."""
    errors, column_count = (
        solution.problem.from_reported(draws) - solution.theta,
        solution.problem.column_count,
    )
    errors[:, column_count:] -= np.median(errors[:, column_count:], axis=0)
    return errors


def _compute_information(solution: RegressionSolution) -> Array:
    weights = solution.compute_weights() * solution.counts
    gram = compute_weighted_grams(solution.problem.linearized[0], weights[None])[0]
    return gram + np.diag(1e-10 * gram.diagonal() + 1e-200)


def _select_resampling_kind(problem: RegressionProblem) -> str:
    """Return "residual" if a pairs resample could omit a factor level, and "pairs" otherwise."""
    has_rare_level = compute_level_leverages(problem).max() > _MAX_PAIRS_LEVERAGE
    return "residual" if has_rare_level and not problem.dependence.is_correlated else "pairs"
