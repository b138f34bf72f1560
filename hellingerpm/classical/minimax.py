"""Least quantile of squares: minimization of one order statistic of the absolute residuals."""

from math import comb

import numpy as np

from hellingerpm.numerics.compilation import Array, jit
from hellingerpm.numerics.linalg import dot, fill_residuals
from hellingerpm.numerics.order_statistics import (
    compute_absolute_order_statistics,
    compute_smallest_counts,
)
from hellingerpm.robust.l1 import solve_least_absolute

# Multiplication budget of the exhaustive search, a few tenths of a second.
_MAX_OPERATION_COUNT = 1.5e9
# Relative differences below this are treated as rounding error.
_RELATIVE_TOLERANCE = 1e-9


def minimize_quantile_locally(
    columns: Array, y: Array, counts: Array, rank: float, beta: Array, rank_window: float
) -> tuple[Array, Array]:
    """Locally minimize the absolute residual at `rank`. Return the coefficients and minima.

    Each step solves an L1 problem: it minimizes, over the currently closest rows, the mean of the
    residuals with ranks within `rank_window` of `rank`. The window halves down to zero, where the
    step is a Chebyshev fit. `y` and `counts` have shape (batch, rows) or (1, rows).
    """
    column_count, row_count = columns.shape
    # For half-width t, each row adds |r - t| + |r + t| = 2 max(|r|, t). The last row adds a term
    # that decreases linearly in t.
    augmented_columns = np.zeros((column_count + 1, 2 * row_count + 1))
    augmented_columns[:column_count, :-1], augmented_columns[column_count] = (
        np.tile(columns, 2),
        np.r_[np.repeat([1, -1], row_count), 1],
    )
    responses = np.c_[y, y, np.full(len(y), np.inf)]
    # Smaller than every count, but above the slope tolerance of the simplex method.
    tie_breaking_weight = max(min(counts[counts > 0].min(), 1.0) / 2, 1e-4 * rank / row_count)
    rank_window = max(min(rank_window, counts[0].sum() - rank, rank - column_count - 1), 0.0)

    # Several residuals equal the half-width after each step. Break those ties by row index.
    precedence = 1 + 1e-6 * np.arange(row_count) / row_count
    residuals = y - beta @ columns
    best, half_width = beta, compute_absolute_order_statistics(residuals, counts, rank, False)
    best_half_width = half_width
    for _ in range(40):
        rank_window = rank_window if rank_window >= 1 else 0.0
        selected_counts = compute_smallest_counts(
            residuals * precedence, counts, rank + rank_window
        )
        weights = np.c_[
            selected_counts,
            selected_counts,
            np.full(len(selected_counts), 2 * (rank - rank_window) - tie_breaking_weight),
        ]
        beta = solve_least_absolute(
            augmented_columns, responses, weights, np.c_[beta, half_width]
        ).beta[:, :column_count]
        residuals = y - beta @ columns
        half_width = compute_absolute_order_statistics(residuals, counts, rank, False)
        improved = half_width < best_half_width * (1 - _RELATIVE_TOLERANCE)
        best, best_half_width = (
            np.where(improved[:, None], beta, best),
            np.where(improved, half_width, best_half_width),
        )
        if not rank_window and not improved.any():
            break
        rank_window //= 2
    return best, best_half_width


def minimize_quantile_exhaustively(
    columns: Array, y: Array, counts: Array, rank: float, beta: Array, half_width: float
) -> tuple[Array, bool]:
    """Enumerate all vertices if the budget allows. Return the best, and whether it is global.

    The optimum is the Chebyshev fit of some subset of p + 1 rows (Stromberg, 1993). `half_width` is
    the criterion at the incumbent `beta`.
    """
    column_count, row_count = columns.shape
    if row_count > 1000 or comb(row_count, column_count + 1) * (
        row_count + column_count**2
    ) * column_count > int(_MAX_OPERATION_COUNT):
        return beta, False
    best = beta.copy()
    return best, _enumerate_vertices(columns, y, counts, rank, best, half_width)


@jit
def _enumerate_vertices(
    columns: Array, y: Array, counts: Array, rank: float, best: Array, half_width: float
) -> bool:
    """Enumerate independent row subsets depth first, extending each by every later row."""
    column_count, row_count = columns.shape
    # Per depth: the rows in a basis that starts with the subset, the dual basis, and the
    # coefficients that interpolate the subset.
    loadings, directions = (
        np.empty((column_count + 1, row_count, column_count)),
        np.zeros((column_count + 1, column_count, column_count)),
    )
    fits, subset = np.zeros((column_count + 1, column_count)), np.full(column_count + 1, -1)
    residuals, subset_residuals, trial = (
        np.empty(row_count),
        np.empty(row_count),
        np.empty(column_count),
    )
    for j in range(column_count):
        directions[0, j, j] = 1.0
        for row in range(row_count):
            loadings[0, row, j] = columns[j, row]
    depth, operation_count = 0, 0.0
    while depth >= 0 and operation_count < 2 * _MAX_OPERATION_COUNT:
        subset[depth] += 1
        if subset[depth] > row_count - column_count + depth:
            depth -= 1
        elif _pivot_on_row(columns, y, subset[depth], depth, loadings, directions, fits):
            if depth < column_count - 1:
                depth += 1
                subset[depth] = subset[depth - 1]
                continue
            fill_residuals(columns, y, fits[column_count], subset_residuals)
            for row in range(row_count):
                loading, total, zero_loading_count, is_first_visit = (
                    loadings[column_count, row],
                    1.0,
                    0,
                    True,
                )
                for j in range(column_count):
                    total += abs(loading[j])
                    zero_loading_count += abs(loading[j]) <= _RELATIVE_TOLERANCE
                    # Visit each subset once: when this row follows every row that it depends on.
                    is_first_visit &= (subset[j] < row) | (abs(loading[j]) <= _RELATIVE_TOLERANCE)
                trial_half_width = abs(subset_residuals[row]) / total
                if not is_first_visit or not trial_half_width < half_width * (
                    1 - _RELATIVE_TOLERANCE
                ):
                    continue
                # A subset row with zero loading may have a residual of either sign.
                for sign_pattern in range(1 << zero_loading_count):
                    for k in range(column_count):
                        trial[k] = fits[column_count, k]
                    bits = sign_pattern
                    for j in range(column_count):
                        is_positive = loading[j] * subset_residuals[row] > 0
                        if abs(loading[j]) <= _RELATIVE_TOLERANCE:
                            is_positive, bits = bits % 2 == 1, bits // 2
                        for k in range(column_count):
                            trial[k] += (
                                trial_half_width if is_positive else -trial_half_width
                            ) * directions[column_count, j, k]
                    fill_residuals(columns, y, trial, residuals)
                    covered_count, radius = (
                        0.0,
                        trial_half_width * (1 + _RELATIVE_TOLERANCE) + 1e-13,
                    )
                    for other in range(row_count):
                        count = counts[other]
                        covered_count += count if abs(residuals[other]) <= radius else 0.0
                    operation_count += (row_count + column_count**2) * column_count
                    if covered_count >= rank * (1 - 1e-12):
                        half_width = trial_half_width
                        for k in range(column_count):
                            best[k] = trial[k]
                        break
    return depth < 0


@jit
def _pivot_on_row(
    columns: Array, y: Array, row: int, depth: int, loadings: Array, directions: Array, fits: Array
) -> bool:
    """Add `row` to the basis by Gauss-Jordan elimination. Return False if it is dependent."""
    column_count, row_count = columns.shape
    row_loadings, pivot, residual = loadings[depth, row], depth, y[row]
    for j in range(column_count):
        residual -= columns[j, row] * fits[depth, j]
        if j > depth and abs(row_loadings[j]) > abs(row_loadings[pivot]):
            pivot = j
    if not abs(row_loadings[pivot]) > _RELATIVE_TOLERANCE * np.sqrt(
        dot(row_loadings, row_loadings)
    ):
        return False
    for j in range(column_count):
        source = pivot if j == depth else depth if j == pivot else j
        source_factor, pivot_factor = (
            (0.0, 1 / row_loadings[pivot])
            if j == depth
            else (1.0, -row_loadings[source] / row_loadings[pivot])
        )
        old, new = loadings[depth], loadings[depth + 1]
        for other in range(row_count):
            new[other, j] = source_factor * old[other, source] + pivot_factor * old[other, pivot]
        for k in range(column_count):
            directions[depth + 1, j, k] = (
                source_factor * directions[depth, source, k]
                + pivot_factor * directions[depth, pivot, k]
            )
    for k in range(column_count):
        fits[depth + 1, k] = fits[depth, k] + residual * directions[depth + 1, depth, k]
    return True
