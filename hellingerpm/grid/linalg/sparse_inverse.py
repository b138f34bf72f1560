"""The sparse inverse subset of a gain matrix ``G = L D L'``."""

from dataclasses import dataclass

import numpy as np

from hellingerpm.numerics.compilation import Array, jit

# A compressed sparse matrix: pointers, indices, values.
type CompressedMatrix = tuple[Array, Array, Array]


@dataclass(frozen=True, eq=False)
class SparseInverse:
    """Variances of the states, and covariances of the predicted measurements.

    Attributes
    ----------
    factor, pivots, jacobian
        L by columns, D, and the Jacobian H by rows, all in elimination order.
    states
        The original states as rows of coefficients on the variables in that order.
    inverse, diagonal
        The entries of ``inv(G)`` on the pattern of L, and on the diagonal.
    parents
        The elimination tree, with one extra column as the parent of its roots.
    first_columns
        The first column of each row of H, or -1. The row's other columns are its ancestors.
    """

    factor: CompressedMatrix
    pivots: Array
    jacobian: CompressedMatrix
    states: CompressedMatrix
    inverse: Array
    diagonal: Array
    parents: Array
    first_columns: Array

    def compute_variances(self) -> Array:
        """Return the variances of the states."""
        return _compute_quadratic_forms(*self.states, *self.factor[:2], self.inverse, self.diagonal)

    def compute_leverages(self) -> Array:
        """Return the diagonal of ``H inv(G) H'``: the variance of each row's prediction."""
        return _compute_quadratic_forms(
            *self.jacobian, *self.factor[:2], self.inverse, self.diagonal
        )

    def compute_block(self, rows: Array) -> Array:
        """Return the block of ``H inv(G) H'`` for `rows`. It is fast for adjacent rows."""
        solved, front_inverse = _solve_to_common_ancestor(
            *self.jacobian, *self.factor, self.pivots, self.inverse, self.diagonal,
            self.parents, self.first_columns, rows,
        )  # fmt: skip
        eliminated, front = (
            solved[: len(solved) - len(front_inverse)],
            solved[len(solved) - len(front_inverse) :],
        )
        return eliminated.T @ eliminated + front.T @ (front_inverse @ front)


def invert_factorization(
    factor: CompressedMatrix, pivots: Array, jacobian: CompressedMatrix, states: CompressedMatrix
) -> SparseInverse:
    """Compute the sparse inverse subset and the elimination tree of ``L D L'``."""
    inverse, diagonal = _invert_on_pattern(*factor, pivots)
    pointers, indices, _ = factor
    parents = np.where(np.diff(pointers), np.append(indices, 0)[pointers[:-1]], len(pivots))
    pointers, columns, _ = jacobian
    first_columns = np.minimum.reduceat(np.append(columns, len(pivots)), pointers[:-1])
    first_columns = np.where(np.diff(pointers), first_columns, -1)
    return SparseInverse(
        factor, pivots, jacobian, states, inverse, diagonal, parents, first_columns
    )


@jit
def _invert_on_pattern(
    pointers: Array, indices: Array, values: Array, pivots: Array
) -> tuple[Array, Array]:
    """Return the inverse where L has entries, and its diagonal, by Takahashi's recurrence."""
    state_count = len(pivots)
    inverse, diagonal = np.zeros(len(values)), 1 / pivots
    dense_column, sums = np.zeros(state_count), np.zeros(state_count)
    for column in range(state_count - 1, -1, -1):
        start, stop = pointers[column], pointers[column + 1]
        for k in range(start, stop):
            dense_column[indices[k]], sums[indices[k]] = values[k], 0.0
        for k in range(start, stop):
            inner, value = indices[k], values[k]
            total = diagonal[inner] * value
            for entry in range(np.uint64(pointers[inner]), np.uint64(pointers[inner + 1])):
                other = np.uint64(indices[entry])
                total += inverse[entry] * dense_column[other]
                sums[other] += inverse[entry] * value
            sums[inner] += total
        for k in range(start, stop):
            inverse[k] = -sums[indices[k]]
            diagonal[column] -= inverse[k] * values[k]
            dense_column[indices[k]] = 0.0
    return inverse, diagonal


@jit
def _compute_quadratic_forms(
    row_pointers: Array,
    columns: Array,
    derivatives: Array,
    pointers: Array,
    indices: Array,
    inverse: Array,
    diagonal: Array,
) -> Array:
    forms = np.zeros(len(row_pointers) - 1)
    for row in range(len(forms)):
        for a in range(row_pointers[row], row_pointers[row + 1]):
            column, total = columns[a], diagonal[columns[a]] * derivatives[a]
            for b in range(row_pointers[row], row_pointers[row + 1]):
                if columns[b] > column:
                    low, high = pointers[column], pointers[column + 1] - 1
                    while low < high:
                        middle = (low + high) >> 1
                        if indices[middle] < columns[b]:
                            low = middle + 1
                        else:
                            high = middle
                    total += 2 * inverse[low] * derivatives[b]
            forms[row] += total * derivatives[a]
    return forms


@jit
def _find_common_ancestor(parents: Array, first_columns: Array, rows: Array) -> int:
    """Return the lowest common ancestor of the rows in the elimination tree."""
    ancestor = -1
    for row in rows:
        column = first_columns[row]
        if ancestor < 0:
            ancestor = column
        while column >= 0 and column != ancestor:
            column, ancestor = parents[min(column, ancestor)], max(column, ancestor)
    return ancestor


@jit
def _solve_to_common_ancestor(
    row_pointers: Array,
    columns: Array,
    derivatives: Array,
    pointers: Array,
    indices: Array,
    values: Array,
    pivots: Array,
    inverse: Array,
    diagonal: Array,
    parents: Array,
    first_columns: Array,
    rows: Array,
) -> tuple[Array, Array]:
    """Run forward substitution with L for `rows`, up to their lowest common ancestor.

    The remainder lies in the pattern of that column (the front), where the inverse is known.
    Returns the solution with the front last, and the inverse on the front.
    """
    ancestor = _find_common_ancestor(parents, first_columns, rows)
    # Merging the paths gives their columns in order.
    path, cursors = np.empty(len(pivots) + 1, np.int64), np.empty(len(rows), np.int64)
    for k in range(len(rows)):
        cursors[k] = first_columns[rows[k]] if first_columns[rows[k]] >= 0 else ancestor
    path_length, column = 0, -1
    while column < ancestor:
        last, column = column, ancestor
        for k in range(len(rows)):
            if cursors[k] == last:
                cursors[k] = parents[last]
            column = min(column, cursors[k])
        path[path_length] = column
        path_length += column < ancestor
    count = path_length
    if 0 <= ancestor < len(pivots):
        count += 1
        for entry in range(pointers[ancestor], pointers[ancestor + 1]):
            path[count] = indices[entry]
            count += 1
    slots = np.empty(len(pivots), np.int64)
    for slot in range(count):
        slots[path[slot]] = slot

    solved, source = np.zeros((count, len(rows))), np.empty(len(rows))
    for k in range(len(rows)):
        for entry in range(row_pointers[rows[k]], row_pointers[rows[k] + 1]):
            solved[slots[columns[entry]], k] = derivatives[entry]
    for slot in range(path_length):
        column = path[slot]
        scale = 1 / np.sqrt(pivots[column])
        for k in range(len(rows)):
            source[k] = solved[slot, k]
            solved[slot, k] *= scale
        for entry in range(pointers[column], pointers[column + 1]):
            target, value = np.uint64(slots[indices[entry]]), values[entry]
            for k in range(len(rows)):
                solved[target, k] -= value * source[k]

    front_inverse = np.empty((count - path_length, count - path_length))
    for a in range(len(front_inverse)):
        front_inverse[a, a], entry = (
            diagonal[path[path_length + a]],
            pointers[path[path_length + a]],
        )
        for b in range(a + 1, len(front_inverse)):
            while indices[entry] < path[path_length + b]:
                entry += 1
            front_inverse[a, b] = front_inverse[b, a] = inverse[entry]
    return solved, front_inverse
