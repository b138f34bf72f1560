"""Weighted least squares for a batch."""

from functools import reduce

import numpy as np

from hellingerpm.numerics.blocks import map_blocks
from hellingerpm.numerics.compilation import Array
from hellingerpm.numerics.linalg import (
    compute_weighted_grams,
    compute_weighted_sums,
    factorize_cholesky_batch,
    solve_cholesky_batch,
)


def compute_blocked_grams(columns: Array, weights: Array) -> Array:
    """Return ``X' W X`` for each row of `weights`, summed over parallel blocks of rows."""
    first, *remaining = map_blocks(
        lambda rows: compute_weighted_grams(
            columns[:, rows], np.ascontiguousarray(weights[:, rows])
        ),
        columns.shape[1],
        light=len(columns) < 8,
    )
    return sum(remaining, first)


def solve_least_squares(columns: Array, y: Array, weights: Array) -> Array:
    """Return the coefficients of each fit, or NaN where ``X' W X`` is singular.

    `y` and `weights` have shape (batch, rows), or (1, rows) if the batch shares them.
    """
    factors = compute_blocked_grams(columns, weights)
    is_full_rank = factorize_cholesky_batch(factors) == len(columns)
    batch_size = max(len(y), len(weights))
    if len(weights) < batch_size:
        factors, weights = (
            np.repeat(factors, batch_size, axis=0),
            np.repeat(weights, batch_size, axis=0),
        )
    beta = np.zeros((batch_size, len(columns)))

    def compute_block_gradient(rows: slice) -> Array:
        block_columns = columns[:, rows]
        return compute_weighted_sums(
            block_columns, np.ascontiguousarray(weights[:, rows]), y[:, rows] - beta @ block_columns
        )

    # One step of iterative refinement recovers the precision lost in the normal equations.
    with np.errstate(over="ignore", invalid="ignore"):
        for _ in range(2):
            first, *remaining = map_blocks(compute_block_gradient, columns.shape[1], light=True)
            beta += solve_cholesky_batch(factors, sum(remaining, first))
    return np.where(is_full_rank[:, None], beta, np.nan)


def compute_residual_norms(columns: Array, y: Array, beta: Array, weights: Array) -> Array:
    """Return ``sqrt(sum(weights * residuals**2))`` for each fit, scaled to avoid overflow."""

    def compute_block_norms(rows: slice) -> Array:
        residuals = np.abs(y[:, rows] - beta @ columns[:, rows])
        max_residuals = residuals.max(axis=1) + 1e-300
        residuals *= 1 / max_residuals[:, None]
        return max_residuals * np.sqrt(np.vecdot(weights[:, rows] * residuals, residuals)) + 1e-300

    with np.errstate(all="ignore"):
        return reduce(np.hypot, map_blocks(compute_block_norms, columns.shape[1], light=True))
