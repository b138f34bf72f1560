"""Kernels for stacks of small matrices, one per group. A stack of length 1 is broadcast."""

import numpy as np

from hellingerpm.numerics.compilation import Array, jit


@jit
def multiply_stacks(left: Array, right: Array, transpose_left: bool) -> Array:
    """Return ``left @ right``, or ``left.mT @ right``, for each group. `left` is square."""
    size, column_count = right.shape[1:]
    products = np.empty((max(len(left), len(right)), size, column_count))
    for group in range(len(products)):
        first, second = min(group, len(left) - 1), min(group, len(right) - 1)
        for i in range(size):
            for j in range(column_count):
                total = 0.0
                for k in range(size):
                    entry = left[first, k, i] if transpose_left else left[first, i, k]
                    total += entry * right[second, k, j]
                products[group, i, j] = total
    return products


@jit
def multiply_by_transposes(left: Array, right: Array) -> Array:
    """Return ``left @ right.mT`` for each group, from two stacks of one shape."""
    group_count, size, column_count = left.shape
    products = np.empty((group_count, size, size))
    for group in range(group_count):
        for i in range(size):
            for j in range(size):
                total = 0.0
                for k in range(column_count):
                    total += left[group, i, k] * right[group, j, k]
                products[group, i, j] = total
    return products


@jit
def factorize_stack(matrices: Array, ridge: float) -> tuple[Array, Array]:
    """Return the lower Cholesky factors of ``matrices + ridge * I``, and their inverses.

    The matrices are positive semidefinite, so a pivot below `ridge` is rounding error.
    """
    factors, inverses = np.zeros(matrices.shape), np.zeros(matrices.shape)
    for group in range(len(matrices)):
        for i in range(matrices.shape[1]):
            for j in range(i + 1):
                total = matrices[group, i, j]
                for k in range(j):
                    total -= factors[group, i, k] * factors[group, j, k]
                if j < i:
                    factors[group, i, j] = total * inverses[group, j, j]
                else:
                    factors[group, i, i] = np.sqrt(max(total, 0.0) + ridge)
            inverses[group, i, i] = 1.0 / factors[group, i, i]
            for j in range(i):
                total = 0.0
                for k in range(j, i):
                    total -= factors[group, i, k] * inverses[group, k, j]
                inverses[group, i, j] = total * inverses[group, i, i]
    return factors, inverses


@jit
def sum_group_grams(codes: Array, columns: Array, weights: Array, group_count: int) -> Array:
    """Return ``Z' W Z`` over the rows of each group. `columns` has shape (size, rows)."""
    grams = np.zeros((group_count, len(columns), len(columns)))
    for i in range(len(columns)):
        for j in range(len(columns)):
            for row in range(codes.size):
                grams[codes[row], i, j] += weights[row] * columns[i, row] * columns[j, row]
    return grams


@jit
def transform_rows(codes: Array, columns: Array, factors: Array, transformed: Array) -> None:
    """Write ``factors[group].T @ z`` of each row z into `transformed`. `factors` are lower."""
    last = len(factors) - 1
    for j in range(len(columns)):
        target = transformed[j]
        target[:] = 0.0
        for i in range(j, len(columns)):
            for row in range(codes.size):
                target[row] += factors[min(codes[row], last), i, j] * columns[i, row]
