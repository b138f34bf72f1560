"""The rows that a fit to other rows cannot predict, such as the only row of a factor level."""

import numpy as np

from hellingerpm.numerics.compilation import Array
from hellingerpm.numerics.linalg import compute_weighted_grams

# A direction in which a subset has less than this fraction of the rows' sum of squares is empty.
_RANK_TOLERANCE = 1e-9


def whiten_design(columns: Array) -> Array:
    """Return an orthonormal basis of the design, after giving each row a maximum entry of 1.

    Scaling a row does not change which rows span it, and an extreme row then hides no other.
    """
    scaled = columns / (np.abs(columns).max(axis=0) + 1e-300)
    return np.ascontiguousarray(np.linalg.qr(scaled.T)[0].T)


def find_inestimable_rows(columns: Array, is_included: Array) -> Array:
    """Return whether each row lies outside the span of each subset in `is_included`."""
    basis, is_inestimable = whiten_design(columns), np.zeros(is_included.shape, dtype=bool)
    eigenvalues, eigenvectors = np.linalg.eigh(compute_weighted_grams(basis, is_included + 0.0))
    for subset in np.flatnonzero(eigenvalues[:, 0] < _RANK_TOLERANCE):
        null_space = eigenvectors[subset][:, eigenvalues[subset] < _RANK_TOLERANCE]
        is_inestimable[subset] = np.square(null_space.T @ basis).sum(axis=0) > _RANK_TOLERANCE
    return is_inestimable


def find_essential_rows(columns: Array) -> Array:
    """Return whether each row lies outside the span of all the others."""
    return np.square(whiten_design(columns)).sum(axis=0) > 1 - _RANK_TOLERANCE
