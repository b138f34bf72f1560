"""Weighted Gram matrices and Cholesky solves for transposed designs, of shape (columns, rows).

A row of weight zero never contributes, even if its values overflow.
"""

import numpy as np

from hellingerpm.numerics.compilation import Array, jit

# Rows per block, chosen so that a block of every column fits in the CPU cache.
_BLOCK_SIZE = 512
# From this column count on, BLAS computes a Gram matrix faster than `fill_gram`.
_MIN_BLAS_COLUMN_COUNT = 24
# A column is linearly dependent if its pivot is below this fraction of its diagonal entry.
_PIVOT_TOLERANCE = 1e-13


@jit
def dot(left: Array, right: Array) -> float:
    """Return the inner product of two vectors."""
    total = 0.0
    for row in range(left.size):
        total += left[row] * right[row]
    return total


@jit
def fill_residuals(columns: Array, y: Array, beta: Array, residuals: Array) -> None:
    """Write ``y - beta @ columns`` into `residuals`."""
    for start in range(0, y.size, 4 * _BLOCK_SIZE):
        stop = start + 4 * _BLOCK_SIZE
        block, response = residuals[start:stop], y[start:stop]
        for row in range(block.size):
            block[row] = response[row]
        for j in range(beta.size):
            column, coefficient = columns[j, start:stop], beta[j]
            for row in range(block.size):
                block[row] -= coefficient * column[row]


@jit
def fill_gram(columns: Array, weights: Array, gram: Array, scaled: Array) -> None:
    """Write ``X' W X`` into `gram`. `scaled` is a scratch buffer of 512 values."""
    column_count = len(columns)
    gram[:] = 0.0
    for start in range(0, weights.size, _BLOCK_SIZE):
        stop = min(start + _BLOCK_SIZE, weights.size)
        weight, block = weights[start:stop], scaled[: stop - start]
        for j in range(column_count):
            column = columns[j, start:stop]
            for row in range(block.size):
                block[row] = weight[row] * column[row]
            # Unrolled by four, to reuse each load of the weighted column.
            for k in range(0, j - 2, 4):
                first, second = columns[k, start:stop], columns[k + 1, start:stop]
                third, fourth = columns[k + 2, start:stop], columns[k + 3, start:stop]
                a = b = c = d = 0.0
                for row in range(block.size):
                    a += block[row] * first[row]
                    b += block[row] * second[row]
                    c += block[row] * third[row]
                    d += block[row] * fourth[row]
                gram[j, k] += a
                gram[j, k + 1] += b
                gram[j, k + 2] += c
                gram[j, k + 3] += d
            for k in range((j + 1) // 4 * 4, j + 1):
                gram[j, k] += dot(block, columns[k, start:stop])
    for j in range(column_count):
        for k in range(j):
            gram[k, j] = gram[j, k]


def compute_weighted_grams(columns: Array, weights: Array) -> Array:
    """Return ``X' W X`` for each row of `weights`, with shape (batch, columns, columns)."""
    use_loop = len(columns) < _MIN_BLAS_COLUMN_COUNT
    if use_loop and columns.flags.c_contiguous:
        return _compute_grams_by_loop(columns, weights)
    grams = np.zeros((len(weights), len(columns), len(columns)))
    with np.errstate(over="ignore", invalid="ignore"):
        for start in range(0, columns.shape[1], 8 * _BLOCK_SIZE):
            block = columns[:, start : start + 8 * _BLOCK_SIZE]
            block_weights = weights[:, start : start + 8 * _BLOCK_SIZE]
            if use_loop:
                grams += _compute_grams_by_loop(block.copy(), block_weights.copy())
                continue
            for gram, weight in zip(grams, block_weights):
                if weight.min() >= 0:
                    # BLAS halves the work for a matrix times its own transpose.
                    scaled_block = block * np.sqrt(weight)
                    gram += scaled_block @ scaled_block.T
                else:
                    gram += (block * weight) @ block.T
    return grams


@jit
def _compute_grams_by_loop(columns: Array, weights: Array) -> Array:
    grams = np.empty((len(weights), len(columns), len(columns)))
    scaled = np.empty(_BLOCK_SIZE)
    for batch_index in range(len(weights)):
        fill_gram(columns, weights[batch_index], grams[batch_index], scaled)
    return grams


@jit
def apply_weights(weights: Array, values: Array) -> Array:
    """Return ``weights * values`` for a batch, with 0 wherever the weight is 0."""
    products = np.empty(weights.shape)
    for batch_index in range(len(weights)):
        weight, value, product = (
            weights[batch_index],
            values[batch_index % len(values)],
            products[batch_index],
        )
        for row in range(weight.size):
            product[row] = weight[row] * value[row] if weight[row] != 0 else 0.0
    return products


def compute_weighted_sums(columns: Array, weights: Array, values: Array) -> Array:
    """Return ``X' (weights * values)`` for a batch, with shape (batch, columns)."""
    return apply_weights(weights, values) @ columns.T


@jit
def factorize_cholesky(gram: Array) -> int:
    """Overwrite a lower triangle with its Cholesky factor, and return the rank.

    A dependent column gets an infinite pivot, so that `solve_cholesky` returns 0 for it.
    """
    rank = 0
    for j in range(len(gram)):
        for k in range(j):
            gram[j, k] = (gram[j, k] - dot(gram[j, :k], gram[k, :k])) / gram[k, k]
        pivot = gram[j, j] - dot(gram[j, :j], gram[j, :j])
        independent = pivot > _PIVOT_TOLERANCE * gram[j, j]
        gram[j, j] = np.sqrt(pivot) if independent else np.inf
        rank += independent
    return rank


@jit
def solve_cholesky(factor: Array, vector: Array) -> None:
    """Overwrite `vector` with the solution of ``L L' x = vector``, where L is `factor`."""
    for j in range(vector.size):
        vector[j] = (vector[j] - dot(factor[j, :j], vector[:j])) / factor[j, j]
    for j in range(vector.size - 1, -1, -1):
        vector[j] /= factor[j, j]
        for k in range(j):
            vector[k] -= factor[j, k] * vector[j]


@jit
def factorize_cholesky_batch(grams: Array) -> Array:
    """Apply `factorize_cholesky` to each matrix of a batch, and return the ranks."""
    ranks = np.empty(len(grams))
    for batch_index in range(len(grams)):
        ranks[batch_index] = factorize_cholesky(grams[batch_index])
    return ranks


@jit
def solve_cholesky_batch(factors: Array, vectors: Array) -> Array:
    """Return the solution of each factorized system of a batch."""
    solutions = vectors.copy()
    for batch_index in range(len(vectors)):
        solve_cholesky(factors[batch_index], solutions[batch_index])
    return solutions


def invert_symmetric(matrix: Array) -> Array:
    """Return the pseudo-inverse of a symmetric matrix, equilibrated to a unit diagonal."""
    diagonal_roots = np.sqrt(np.abs(matrix.diagonal()))
    diagonal_roots[~(diagonal_roots > 0)] = 1.0
    scaling = diagonal_roots[:, None] * diagonal_roots
    scaled = matrix / scaling
    scaled[~np.isfinite(scaled)] = 0.0
    eigenvalues, eigenvectors = np.linalg.eigh(scaled)
    magnitudes = np.abs(eigenvalues)
    return (
        (
            eigenvectors
            / np.where(magnitudes > 1e-15 * magnitudes.max(initial=0), eigenvalues, np.inf)
        )
        @ eigenvectors.T
        / scaling
    )


@jit
def invert_lower_triangle(matrix: Array) -> Array:
    """Return the inverse of the lower triangle of `matrix`, by forward substitution."""
    inverse = np.zeros(matrix.shape)
    for j in range(len(matrix)):
        inverse[j, j] = 1.0 / matrix[j, j]
        for k in range(j):
            loading = matrix[j, k] * inverse[j, j]
            for column in range(k + 1):
                inverse[j, column] -= loading * inverse[k, column]
    return inverse
