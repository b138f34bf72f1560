"""Numerical observability analysis."""

import numpy as np
from scipy import sparse

from hellingerpm.grid.linalg.gain import GainMatrix
from hellingerpm.numerics.compilation import Array

_RIDGE = 1e-13
_MAX_ITERATIONS = 40
_NULL_SPACE_TOL = 1e-6


def compute_row_normalization(jacobian: sparse.csr_array) -> Array:
    """Return the weights that scale each row to unit norm, which removes units and sigma."""
    squared_norms = jacobian.multiply(jacobian).sum(axis=1)
    return np.divide(1.0, squared_norms, out=np.zeros_like(squared_norms), where=squared_norms > 0)


def find_unobservable_states(
    gain: GainMatrix, jacobian: sparse.csr_array, used: Array | bool, free: Array
) -> Array:
    """Return a mask of the free states with a component in the null space of the `used` rows.

    Inverse iteration with a ridge projects a random vector onto that null space.
    """
    transformed = sparse.csr_array(
        (gain.transform_entries(jacobian.data), gain.columns, gain.row_pointers), jacobian.shape
    )
    weights = used * compute_row_normalization(transformed)
    gain.factorize(jacobian, weights, _RIDGE)
    is_measured = gain.diagonal > 0
    null_vector = np.random.default_rng(0).uniform(1.0, 2.0, len(free)) * (free & is_measured)
    for _ in range(_MAX_ITERATIONS):
        null_vector -= gain.solve(jacobian.T @ (weights * (jacobian @ null_vector)))
        if np.abs(null_vector).max() < _NULL_SPACE_TOL:
            break
    return free & (~is_measured | (np.abs(null_vector) >= _NULL_SPACE_TOL))
