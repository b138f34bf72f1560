"""Weighted normal equations of one wide design, solved for a batch by conjugate gradients."""

from functools import cached_property

import numpy as np
from scipy.linalg import cholesky, solve_triangular

from hellingerpm.numerics.compilation import Array
from hellingerpm.numerics.linalg import (
    compute_weighted_grams,
    factorize_cholesky_batch,
    solve_cholesky_batch,
)

# Below this column count, a factorization for each batch element is faster.
MIN_WIDE_COLUMN_COUNT = 64
# Iterations stop when the squared residual norm is this fraction of the squared solution norm.
_SQUARED_TOLERANCE = 1e-3
# A system that needs more iterations is factorized.
_MAX_ITERATIONS = 30


class WideDesign:
    """A design of shape (columns, rows), with one preconditioner for any weights up to `counts`."""

    def __init__(self, columns: Array, counts: Array) -> None:
        self.columns, self.counts = columns, counts

    @cached_property
    def whitener(self) -> Array:
        """The inverse Cholesky factor of the Gram matrix, with each row's norm bounded.

        Otherwise an extreme row of weight zero would leave a tiny eigenvalue, which conjugate
        gradients do not detect.
        """
        squared_norms = np.einsum("jr,jr->r", self.columns, self.columns) + 1e-300
        weights = self.counts * np.minimum(4 * np.median(squared_norms) / squared_norms, 1.0)
        gram = compute_weighted_grams(self.columns, weights[None])[0]
        np.fill_diagonal(gram, (1 + 1e-10) * gram.diagonal() + 1e-10)
        return solve_triangular(cholesky(gram, lower=True), np.eye(len(gram)), lower=True)

    @cached_property
    def _whitened(self) -> Array:
        # Single precision suffices for the tolerance. A system that overflows it is factorized.
        return self.whitener.astype(np.float32) @ self.columns.astype(np.float32)

    def fit_least_squares(self, y: Array, weights: Array) -> Array:
        """Return the coefficients under each row of `weights`, by iterative refinement."""
        beta = self.solve(weights, (weights * y) @ self.columns.T)
        for _ in range(2 * (len(self.columns) >= MIN_WIDE_COLUMN_COUNT)):
            beta += self.solve(weights, (weights * (y - beta @ self.columns)) @ self.columns.T)
        return beta

    def solve(self, weights: Array, gradients: Array) -> Array:
        """Return approximate solutions of ``X' W X step = gradient``, for a batch of both."""
        if len(self.columns) < MIN_WIDE_COLUMN_COUNT:
            return _solve_directly(self.columns, weights, gradients)
        with np.errstate(all="ignore"):
            residuals, single_weights = gradients @ self.whitener.T, weights.astype(np.float32)
            directions, squared_norms = residuals.copy(), np.vecdot(residuals, residuals)
            steps, decrease = np.zeros(gradients.shape), np.zeros(len(gradients))
            active = np.flatnonzero(squared_norms != 0)
            for _ in range(_MAX_ITERATIONS):
                if not active.size:
                    break
                direction, previous_norms = directions[active], squared_norms[active]
                fitted = direction.astype(np.float32) @ self._whitened
                product = (single_weights[active] * fitted) @ self._whitened.T
                step_sizes = previous_norms / np.vecdot(product, direction)
                steps[active] += step_sizes[:, None] * direction
                decrease[active] += step_sizes * previous_norms
                residuals[active] -= step_sizes[:, None] * product
                squared_norms[active] = np.vecdot(residuals[active], residuals[active])
                momentum = (squared_norms[active] / previous_norms)[:, None]
                directions[active] = residuals[active] + momentum * direction
                active = active[~(squared_norms[active] < _SQUARED_TOLERANCE * decrease[active])]
            steps = steps @ self.whitener
        for index in active:
            steps[index] = _solve_directly(self.columns, weights[[index]], gradients[[index]])[0]
        return steps


def _solve_directly(columns: Array, weights: Array, gradients: Array) -> Array:
    factors = compute_weighted_grams(columns, weights)
    factorize_cholesky_batch(factors)
    return solve_cholesky_batch(factors, gradients)
