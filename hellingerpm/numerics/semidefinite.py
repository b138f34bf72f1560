"""Square roots of symmetric matrices that may be singular."""

import numpy as np

from hellingerpm.numerics.compilation import Array

# An eigenvalue below this fraction of the largest is rounding error.
_RANK_TOLERANCE = 1e-12


def factorize_semidefinite(matrix: Array) -> tuple[Array, Array]:
    """Return a factor F of full column rank with ``F F' = matrix``, and its pseudo-inverse."""
    eigenvalues, eigenvectors = np.linalg.eigh(matrix)
    in_range = eigenvalues > _RANK_TOLERANCE * max(eigenvalues[-1], 0.0)
    roots, basis = np.sqrt(eigenvalues[in_range]), eigenvectors[:, in_range]
    return basis * roots, (basis / roots).T
