"""Bad-data identification by local search over the subset of accepted measurements.

The cost of a subset is its weighted sum of squares plus `REJECTION_PENALTY` for each rejected row.
In the linearized model, accepting or rejecting one row is a rank-one (Sherman-Morrison) update of
the residuals and their covariance. A block of that covariance therefore gives the exact cost of
every subset of the block's rows.
"""

from typing import NamedTuple

import numpy as np

from hellingerpm.grid.linalg.sparse_inverse import SparseInverse
from hellingerpm.grid.measurements.equations import MeasurementEquations
from hellingerpm.inference.solution import OUTLIER_WEIGHT
from hellingerpm.numerics.compilation import Array, jit

# The squared normalized residual t**2 at which exp(-t**2 / 8) equals OUTLIER_WEIGHT.
REJECTION_PENALTY = -8 * np.log(OUTLIER_WEIGHT)
# An accepted row with a smaller residual variance is a critical measurement.
CRITICAL_VARIANCE = 1e-6
_MAX_FLIPS = 12
# Moves beyond this total number of rows are deferred to the next round.
_MAX_COMBINED_ROWS = 800
# Forcing a row with a larger normalized residual would lose the costs to round-off error.
_MAX_FORCED_RESIDUAL = 1e5
_MIN_CORRELATION = 0.02
_EXTRA_WEIGHT = 100.0
# The rows of a tableau. A measurement's sign is 1 if it is rejected, -1 if it is accepted.
_RESIDUAL, _LEVERAGE, _SIGN = range(3)


class Moves(NamedTuple):
    """Sets of rows to flip between accepted and rejected, padded with -1, and the cost changes."""

    rows: Array
    change: Array

    def concatenate(self, other: Moves) -> Moves:
        """Return the moves of both."""
        return Moves(np.vstack([self.rows, other.rows]), np.r_[self.change, other.change])


def compute_residual_variances(leverages: Array, accepted: Array) -> Array:
    """Return ``1 - leverage`` if accepted, ``1 + leverage`` if rejected, infinity if critical."""
    variance = np.where(accepted, 1 - leverages, 1 + np.abs(leverages))
    return np.where(variance > CRITICAL_VARIANCE, variance, np.inf)


def normalize_residuals(residuals: Array, leverages: Array, accepted: Array) -> Array:
    """Return the normalized residuals: each residual over its own standard deviation."""
    return residuals / np.sqrt(compute_residual_variances(leverages, accepted))


def find_single_moves(residuals: Array, leverages: Array, accepted: Array, limit: float) -> Moves:
    """Return the flips of one row that change the cost by less than `limit`."""
    excess = normalize_residuals(residuals, leverages, accepted) ** 2 - REJECTION_PENALTY
    change = np.where(accepted, -excess, excess)
    rows = np.flatnonzero(change < limit)
    padded = np.full((len(rows), _MAX_FLIPS), -1)
    padded[:, 0] = rows
    return Moves(padded, change[rows])


def find_fundamental_sets(equations: MeasurementEquations, *masks: Array) -> list[Array]:
    """Return the fundamental set of each node that has a row in every one of `masks`."""
    (pointers, rows), selected = equations.rows_by_node, True
    for mask in masks:
        selected &= np.diff(np.r_[0, np.cumsum(mask[rows])][pointers]) > 0
    return [rows[pointers[node] : pointers[node + 1]] for node in np.flatnonzero(selected)]


def find_exchange_moves(
    inverse: SparseInverse, groups: list[Array], residuals: Array, accepted: Array, limit: float
) -> Moves:
    """Return the exchanges within each group of rows that change the cost by less than `limit`."""
    signs = np.where(accepted, -1.0, 1.0)
    rows, change = [np.empty((0, _MAX_FLIPS), dtype=np.int64)], [np.empty(0)]
    for group in groups:
        moves, changes = np.full((len(group), _MAX_FLIPS), -1), np.empty(len(group))
        count = _search_fundamental_set(
            inverse.compute_block(group),
            group,
            residuals[group],
            signs[group],
            limit,
            moves,
            changes,
        )
        if count:
            rows.append(moves[:count])
            change.append(changes[:count])
    distinct, first = np.unique(np.vstack(rows), axis=0, return_index=True)
    return Moves(distinct, np.concatenate(change)[first])


def combine_moves(inverse: SparseInverse, moves: Moves, residuals: Array, accepted: Array) -> Array:
    """Return a mask of rows to flip: the best move, then each other that still lowers the cost."""
    ranked = moves.rows[np.argsort(moves.change, kind="stable")]
    rows, first = np.unique(ranked, return_index=True)
    first = np.sort(first[rows >= 0])
    if len(first) > _MAX_COMBINED_ROWS:
        ranked = ranked[: first[_MAX_COMBINED_ROWS] // _MAX_FLIPS]
    rows = np.unique(ranked[ranked >= 0])
    block, initial_signs = inverse.compute_block(rows), np.where(accepted[rows], -1.0, 1.0)
    tableau, update_count = np.array([residuals[rows], np.diag(block), initial_signs]), 0
    updates, scales = np.empty((len(rows), len(rows))), np.empty(len(rows))
    for padded in ranked:
        move = np.searchsorted(rows, padded[padded >= 0])
        if (tableau[_SIGN, move] != initial_signs[move]).any():
            continue
        trial, cost_change = tableau.copy(), 0.0
        # Apply acceptances before rejections, so that no row is critical in between.
        for number, row in enumerate(move[np.argsort(-initial_signs[move])], update_count):
            if cost_change < np.inf:
                cost_change += _flip_row(block, row, trial, updates, scales, number, 0.0)
        if cost_change < -1e-6:
            tableau, update_count = trial, update_count + len(move)
    flipped = np.zeros(len(accepted), dtype=bool)
    flipped[rows] = tableau[_SIGN] != initial_signs
    return flipped


@jit
def _flip_row(
    block: Array,
    row: int,
    tableau: Array,
    updates: Array,
    scales: Array,
    update_count: int,
    extra_weight: float,
) -> float:
    """Flip `row` in the tableau, with `extra_weight`, and return the change in cost."""
    sign = tableau[_SIGN, row]
    tableau[_SIGN, row] = -sign
    return (
        _update_row_weight(block, row, tableau, updates, scales, update_count, sign + extra_weight)
        - sign * REJECTION_PENALTY
    )


@jit
def _update_row_weight(
    block: Array,
    row: int,
    tableau: Array,
    updates: Array,
    scales: Array,
    update_count: int,
    weight: float,
) -> float:
    """Add `weight` to that of `row`, and return the change in the sum of squares.

    `block` is not modified: the rank-one term is stored at index `update_count` of `updates`.
    """
    row_count = len(block)
    for k in range(row_count):
        updates[update_count, k] = block[row, k]
    for earlier in range(update_count):
        factor = scales[earlier] * updates[earlier, row]
        for k in range(row_count):
            updates[update_count, k] -= factor * updates[earlier, k]
    variance = 1 + weight * updates[update_count, row]
    if variance <= CRITICAL_VARIANCE:
        return np.inf
    scales[update_count] = weight / variance
    residual_update = scales[update_count] * tableau[_RESIDUAL, row]
    change = residual_update * tableau[_RESIDUAL, row]
    for k in range(row_count):
        tableau[_RESIDUAL, k] -= residual_update * updates[update_count, k]
        tableau[_LEVERAGE, k] -= (
            scales[update_count] * updates[update_count, k] * updates[update_count, k]
        )
    return change


@jit
def _search_fundamental_set(
    block: Array,
    group: Array,
    residuals: Array,
    signs: Array,
    limit: float,
    moves: Array,
    changes: Array,
) -> int:
    """Force the acceptance of each rejected row, alone and with each correlated rejected row.

    Fills `moves` and `changes` with each row's best result below `limit`; returns their number.
    """
    row_count, count = len(group), 0
    tableau, updates = np.empty((3, row_count)), np.empty((_MAX_FLIPS + 2, row_count))
    scales = np.empty(_MAX_FLIPS + 2)
    for first_row in range(row_count):
        best = limit
        for second_row in range(first_row, row_count if signs[first_row] > 0 else first_row):
            if signs[second_row] < 0 or not _is_candidate_pair(
                block, residuals, first_row, second_row
            ):
                continue
            for k in range(row_count):
                tableau[_RESIDUAL, k], tableau[_LEVERAGE, k] = residuals[k], block[k, k]
                tableau[_SIGN, k] = signs[k]
            cost_change = _force_acceptance(block, tableau, updates, scales, first_row, second_row)
            if cost_change < best:
                best, flip_count = cost_change, 0
                for k in range(_MAX_FLIPS):
                    moves[count, k] = -1
                for k in range(row_count):
                    if tableau[_SIGN, k] != signs[k]:
                        moves[count, flip_count] = group[k]
                        flip_count += 1
        if best < limit:
            changes[count] = best
            count += 1
    return count


@jit
def _is_candidate_pair(block: Array, residuals: Array, first_row: int, second_row: int) -> bool:
    """Return whether both normalized residuals are bounded, and the rows are correlated."""
    first, second = 1 + block[first_row, first_row], 1 + block[second_row, second_row]
    if (
        max(residuals[first_row] ** 2 / first, residuals[second_row] ** 2 / second)
        > _MAX_FORCED_RESIDUAL**2
    ):
        return False
    return (
        first_row == second_row
        or block[first_row, second_row] ** 2 > _MIN_CORRELATION**2 * first * second
    )


@jit
def _force_acceptance(
    block: Array, tableau: Array, updates: Array, scales: Array, first_row: int, second_row: int
) -> float:
    """Accept the two rows, flip others greedily, and return the change in cost.

    A pair temporarily gets extra weight, to overcome masking by bad leverage points.
    """
    extra_weight, flip_balance = 0.0 if first_row == second_row else _EXTRA_WEIGHT, 0.0
    for k in range(len(block)):
        flip_balance += tableau[_SIGN, k] > 0
    row, cost_change, update_count = first_row, 0.0, 0
    while row >= 0 and update_count < _MAX_FLIPS:
        # Prune: rejecting many more rows than can be accepted cannot lower the cost.
        flip_balance += min(tableau[_SIGN, row], 0)
        if flip_balance < -2:
            return np.inf
        cost_change += _flip_row(
            block, row, tableau, updates, scales, update_count, extra_weight * (update_count < 2)
        )
        update_count += 1
        row = (
            second_row
            if extra_weight and update_count == 1
            else _find_best_flip(tableau, first_row, second_row)
        )
    if extra_weight:
        cost_change += _update_row_weight(
            block, first_row, tableau, updates, scales, update_count, -extra_weight
        )
        cost_change += _update_row_weight(
            block, second_row, tableau, updates, scales, update_count + 1, -extra_weight
        )
    return cost_change


@jit
def _find_best_flip(tableau: Array, first_row: int, second_row: int) -> int:
    """Return the other row whose flip lowers the cost most, or -1."""
    row, best = -1, -1e-6
    for k in range(tableau.shape[1]):
        sign, residual = tableau[_SIGN, k], tableau[_RESIDUAL, k]
        variance = 1 + sign * tableau[_LEVERAGE, k]
        if k != first_row and k != second_row and variance > CRITICAL_VARIANCE:
            change = sign * (residual * residual / variance - REJECTION_PENALTY)
            if change < best:
                row, best = k, change
    return row
