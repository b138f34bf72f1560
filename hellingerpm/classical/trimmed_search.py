"""The global searches for least trimmed squares and least quantile of squares."""

from typing import NamedTuple

import numpy as np

from hellingerpm.classical.minimax import minimize_quantile_exhaustively, minimize_quantile_locally
from hellingerpm.families.builtin import NORMAL
from hellingerpm.numerics.compilation import Array
from hellingerpm.numerics.linalg import compute_weighted_grams
from hellingerpm.numerics.order_statistics import compute_residual_order_statistics
from hellingerpm.regression.problem import RegressionProblem
from hellingerpm.regression.standardization import make_problem
from hellingerpm.robust.irls import HUBER, TRIMMED_MAXIMUM, IRLSConfig, IRLSResult, run_irls
from hellingerpm.robust.subset_search import clip_extreme_responses, search_subsets, select_best

# Approximate number of residuals computed in the first rounds, so small problems get more starts.
_RESIDUAL_BUDGET = 150_000
# Random starts per round of a refit. With fewer, the bootstrap variance is too small.
_RESTART_COUNT = 10


class TrimmedSearchResult(NamedTuple):
    """The best coefficients, other local minima, and whether the minimum is provably global."""

    beta: Array
    candidates: Array
    is_global_minimum: bool


def make_trimming_config(criterion: int, fraction: float) -> IRLSConfig:
    """Return the IRLS configuration for C-steps on the closest `fraction` of the rows."""
    return IRLSConfig(HUBER, np.inf, criterion, fraction)


def minimize_trimmed_criterion(
    columns: Array, y: Array, counts: Array, config: IRLSConfig
) -> TrimmedSearchResult:
    """Minimize the LTS or LMS criterion of `config` by a multistart search."""
    problem = _make_canonical_problem(columns, y, counts)
    (column_count, row_count), sample = problem.columns.shape, problem.search_sample
    subset_count = (
        int(np.clip(_RESIDUAL_BUDGET // row_count, 500, 3000) * min(1.0, 10 / column_count) ** 2)
        + 10
    )
    finalist_count = int(np.clip(_RESIDUAL_BUDGET // (10 * row_count * column_count), 5, 200))
    beta = search_subsets(
        sample, config, 1.0, subset_count, finalist_count, 4 * finalist_count
    ).beta
    data = problem.columns, clip_extreme_responses(problem.y), problem.counts
    if row_count > sample.y.size:
        beta = select_best(
            run_irls(*data, beta, 1.0, config, 2), 3 if row_count < 20_000 else 1
        ).beta
    minima = select_best(_run_concentration_steps(*data, beta, config), finalist_count)
    if config.scale_method == TRIMMED_MAXIMUM:
        best, is_global_minimum = _refine_least_quantile(*data, config, minima)
    else:
        best, is_global_minimum = _run_basin_hopping(*data, config, minima), False
    matrix, origin = problem.coefficient_map
    return TrimmedSearchResult(
        matrix @ best + origin, minima.beta @ matrix.T + origin, is_global_minimum
    )


def _run_basin_hopping(
    columns: Array, y: Array, counts: Array, config: IRLSConfig, minima: IRLSResult
) -> Array:
    """Restart from random perturbations of the best minimum, with decreasing radius."""
    rng, best = np.random.default_rng(0), select_best(minima, 1)
    trial_count = min(_RESIDUAL_BUDGET // (y.size * len(columns)), 30)
    covariance_factor = _compute_covariance_factor(columns, y, counts, best.beta[0], best.scale[0])
    for radius in (6.0, 3.0, 1.5) if trial_count else ():
        starts = (
            best.beta
            + radius * rng.standard_normal((trial_count, len(columns))) @ covariance_factor
        )
        best = select_best(
            _run_concentration_steps(columns, y, counts, np.r_[best.beta, starts], config), 1
        )
    return best.beta[0]


def _refine_least_quantile(
    columns: Array, y: Array, counts: Array, config: IRLSConfig, minima: IRLSResult
) -> tuple[Array, bool]:
    """Refine the C-step minima for LMS. Return the coefficients and whether they are global."""
    assert config.fraction is not None
    (column_count, row_count), rank = columns.shape, config.fraction * counts.sum()
    data, rng = (columns, y[None], counts[None], rank), np.random.default_rng(0)
    beta, half_widths = minimize_quantile_locally(*data, minima.beta, _compute_rank_window(rank))
    # The criterion has local minima at every scale, so add a random search with decreasing radius.
    covariance_factor = _compute_covariance_factor(
        columns, y, counts, beta[half_widths.argmin()], half_widths.min()
    )
    trial_count, elite_count = (
        min(20 * _RESIDUAL_BUDGET // row_count, 250),
        int(np.clip(_RESIDUAL_BUDGET // (4 * row_count * column_count), 1, 40)),
    )
    for radius in counts.sum() ** (1 / 6) * np.geomspace(2.0, 0.1, 8) if trial_count >= 20 else ():
        parents = beta[half_widths.argsort(kind="stable")[:10]]
        trials = parents[np.arange(trial_count) % len(parents)]
        trials += radius * rng.standard_normal(trials.shape) @ covariance_factor
        trial_half_widths = compute_residual_order_statistics(
            columns, y[None], trials, counts[None], rank, False
        )
        beta, half_widths = np.r_[beta, trials], np.r_[half_widths, trial_half_widths]
    beta, half_widths = minimize_quantile_locally(
        *data, beta[half_widths.argsort(kind="stable")[:elite_count]], 2.0
    )
    return minimize_quantile_exhaustively(
        columns, y, counts, rank, beta[half_widths.argmin()], half_widths.min()
    )


def search_resamples(
    columns: Array,
    y: Array,
    counts: Array,
    config: IRLSConfig,
    previous: TrimmedSearchResult,
    scale: float,
) -> Array:
    """Minimize the criterion for each resample, starting at and around the `previous` minima.

    A single start would stop at the nearest local minimum and underestimate the variance. `y` and
    `counts` have shape (batch, rows) or (1, rows).
    """
    assert config.fraction is not None
    (column_count, row_count), rank = columns.shape, config.fraction * counts[0].sum()
    shifts = np.random.default_rng(0).standard_normal((2, _RESTART_COUNT, column_count))
    beta = np.empty((max(len(y), len(counts)), column_count))
    for batch_index in range(len(beta)):
        resample_counts = counts[batch_index % len(counts)]
        resampled_rows = np.flatnonzero(resample_counts)
        data = (
            columns.take(resampled_rows, axis=1),
            y[batch_index % len(y), resampled_rows],
            resample_counts[resampled_rows],
        )
        covariance_factor = _compute_covariance_factor(*data, previous.beta, scale)
        best = np.concatenate([previous.beta[None], previous.candidates[1 : 4000 // row_count : 4]])
        for radius, shift in zip((5.0, 3.0), shifts):
            starts = np.concatenate([best, best[0] + radius * shift @ covariance_factor])
            best = select_best(run_irls(*data, starts, 1.0, config, 12), 1).beta
        beta[batch_index] = run_irls(*data, best, 1.0, config, 30).beta[0]
    if config.scale_method == TRIMMED_MAXIMUM:
        return minimize_quantile_locally(
            columns, y, counts, rank, beta, _compute_rank_window(rank)
        )[0]
    return beta


def _compute_covariance_factor(
    columns: Array, y: Array, counts: Array, beta: Array, scale: float
) -> Array:
    """Return R such that R'R is the least-squares covariance on the rows within 3 scales."""
    inlier_counts = counts * (np.abs(y - beta @ columns) <= 3 * scale)
    gram = compute_weighted_grams(columns, inlier_counts[None])[0]
    gram += np.diag(1e-9 * gram.diagonal() + 1e-3)
    return scale * np.linalg.inv(np.linalg.cholesky(gram))


def _compute_rank_window(rank: float) -> float:
    return rank ** (2 / 3) // 4


def _run_concentration_steps(
    columns: Array, y: Array, counts: Array, beta: Array, config: IRLSConfig
) -> IRLSResult:
    """Iterate until the subset is fixed, or the step is far below the standard error."""
    tol = 1e-9 if y.size <= 5000 else 0.03 / y.size**0.5
    return run_irls(columns, y, counts, beta, 1.0, config, 500, tol)


def _make_canonical_problem(columns: Array, y: Array, counts: Array) -> RegressionProblem:
    """Return the problem with sorted, distinct rows, making the search invariant to row order."""
    order = y.argsort()
    if (y[order[1:]] == y[order[:-1]]).any():
        order = np.lexsort([*columns, y])
    design, y = columns.T[order], y[order]
    first_indices = np.flatnonzero(
        np.r_[True, (y[1:] != y[:-1]) | (design[1:] != design[:-1]).any(axis=1)]
    )
    terms = [f"working column {j}" for j in range(len(columns))]
    counts = np.add.reduceat(counts[order], first_indices)
    return make_problem(NORMAL, design[first_indices], y[first_indices], terms, counts=counts)
