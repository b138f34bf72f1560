"""Weighted least absolute deviations, solved exactly by a long-step simplex method.

A large problem is first reduced to the rows near the fit (Portnoy and Koenker, 1997).
"""

from functools import lru_cache
from typing import NamedTuple

import numpy as np

from hellingerpm.numerics.compilation import Array
from hellingerpm.numerics.linalg import (
    compute_weighted_grams,
    factorize_cholesky_batch,
    solve_cholesky_batch,
)
from hellingerpm.numerics.order_statistics import compute_absolute_order_statistics
from hellingerpm.robust.l1_simplex import solve_simplex_batch

# Responses are clipped to this magnitude so that their sums stay finite.
_MAX_RESPONSE = 1e50
# The slope that breaks ties among minima, in units of the mean weight.
_TIE_BREAKING_SLOPE = 1e-7


class L1Fit(NamedTuple):
    """Coefficients, simplex step counts and convergence flags for a batch."""

    beta: Array
    n_iter: Array
    converged: Array


def solve_least_absolute(
    columns: Array, y: Array, weights: Array, start: Array | None = None
) -> L1Fit:
    """Minimize ``weights @ abs(y - beta @ columns)`` for each fit of a batch.

    Where the minimum is not unique, the result is midway between two opposite ends of the set of
    minima, as the median of an even sample is. A coefficient that the rows with weight do not
    determine stays at its start.

    Parameters
    ----------
    columns
        The design, of shape (columns, rows), in working coordinates.
    y, weights
        Shape (batch, rows), or (rows,) if the batch shares them.
    start
        Shape (batch, columns) or (columns,): a warm start.
    """
    column_count, row_count = columns.shape
    y, weights = (
        y.reshape(-1, row_count).clip(-_MAX_RESPONSE, _MAX_RESPONSE),
        weights.reshape(-1, row_count),
    )
    beta = np.zeros((1, column_count)) if start is None else start.reshape(-1, column_count)
    batch_size = max(len(y), len(weights), len(beta))
    beta = np.array(np.broadcast_to(beta, (batch_size, column_count)), order="C")
    if row_count < max(2500, 100 * column_count) and not _should_use_admm(
        columns, start is not None
    ):
        return L1Fit(
            beta,
            *solve_simplex_batch(
                columns, y, weights, beta, _make_tie_breaking_gradient(column_count)
            ),
        )
    fits = [
        _solve_large(columns, y[k % len(y)], weights[k % len(weights)], beta[k], start is not None)
        for k in range(batch_size)
    ]
    return L1Fit(*map(np.concatenate, zip(*fits)))


@lru_cache(maxsize=32)
def _make_tie_breaking_gradient(column_count: int) -> Array:
    return _TIE_BREAKING_SLOPE * np.random.default_rng(0).uniform(0.5, 1.5, column_count)


def _should_use_admm(columns: Array, warm_start: bool) -> bool:
    """Return whether ADMM is expected to give a pilot estimate faster than a subsample fit."""
    column_count, row_count = columns.shape
    if not 8 * column_count <= row_count < 400 * column_count or column_count < (
        80 if warm_start else 25
    ):
        return False
    # The simplex method needs few steps on indicator columns.
    return bool(2 * np.count_nonzero(columns[:, ::8]) > columns[:, ::8].size)


def _solve_large(columns: Array, y: Array, weights: Array, beta: Array, warm_start: bool) -> L1Fit:
    """Aggregate rows far from a pilot fit by residual sign, solve, and verify the signs."""
    column_count, row_count = columns.shape
    fraction = 3.5 * np.sqrt(column_count / row_count)
    if _should_use_admm(columns, warm_start):
        beta, fraction = _run_admm(columns, y, weights, beta), 4 * column_count / row_count
    elif not warm_start:
        stride = max(int((row_count / column_count) ** (1 / 3) / 1.5), 2)
        subsample = [np.ascontiguousarray(a[..., ::stride]) for a in (columns, y, weights)]
        beta, fraction = solve_least_absolute(*subsample).beta[0], fraction * np.sqrt(stride)
    residuals = y - beta @ columns
    # Divide by the row norm, to which the standard error of a fitted value is proportional.
    distance = np.abs(residuals) / np.sqrt(np.einsum("ij,ij->j", columns, columns) + 1e-300)
    sorted_distances = np.sort(distance[:: max(row_count // 2000, 1)])
    is_active, step_count = np.zeros(row_count, dtype=bool), 0
    while True:
        is_active |= distance <= (
            sorted_distances[int(fraction * sorted_distances.size)] if fraction < 0.7 else np.inf
        )
        aggregation_weights = (
            np.array([(residuals > 0) & ~is_active, (residuals < 0) & ~is_active]) * weights
        )
        active_rows = np.flatnonzero(is_active & (weights > 0))
        mean_weight = weights.mean()
        candidate = beta[None].copy()
        n_iter, converged = solve_simplex_batch(
            np.hstack(
                [columns.take(active_rows, axis=1), columns @ aggregation_weights.T / mean_weight]
            ),
            np.append(y[active_rows], aggregation_weights @ y / mean_weight)[None],
            np.append(weights[active_rows], [mean_weight, mean_weight])[None],
            candidate,
            _make_tie_breaking_gradient(column_count),
        )
        step_count += n_iter
        sign_changed = ((y - candidate[0] @ columns) * residuals < 0) & ~is_active
        if not sign_changed.any():
            return L1Fit(candidate, step_count, converged)
        if sign_changed.sum() > active_rows.size / 2:
            fraction *= 2
        else:
            is_active |= sign_changed


def _run_admm(columns: Array, y: Array, weights: Array, beta: Array) -> Array:
    """Approximate the minimum by ADMM, which factorizes the Gram matrix only once."""
    factor, dual = compute_weighted_grams(columns, weights[None]), np.zeros(y.size)
    factorize_cholesky_batch(factor)
    threshold, total = np.inf, weights.sum()
    for iteration in range(300):
        residuals = y - beta @ columns
        if iteration % 4 == 0:
            median = compute_absolute_order_statistics(
                residuals[None], weights[None], total / 2, False
            )[0]
            threshold = median if median < 0.8 * threshold else threshold
        previous_dual, dual = dual, (dual + residuals).clip(-threshold, threshold)
        gradient = columns @ (weights * (2 * dual - previous_dual))
        step = solve_cholesky_batch(factor, gradient[None])[0]
        beta = beta + step
        if step @ gradient <= total * (threshold * len(beta) / (4 * y.size)) ** 2:
            break
    return beta
