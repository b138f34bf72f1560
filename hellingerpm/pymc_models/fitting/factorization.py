"""Operations on matrices that may be dense or sparse, and their regularized factorization."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, reduce
from math import isfinite
from operator import add
from typing import Any

import numpy as np
from scipy import sparse
from scipy.linalg import solve_triangular
from scipy.linalg.lapack import dpotrf, dpotrs
from scipy.sparse.linalg import splu

from hellingerpm.numerics.compilation import Array

# A dense array or a sparse one.
type Matrix = Any

# Up to this order, a dense factorization is faster than a sparse one.
_MAX_DENSE_ORDER = 150
# The ridges that are tried in turn, relative to the diagonal.
_RIDGES = (2e-15, 1e-13, *10.0 ** np.arange(-10, 12))


def to_dense(matrix: Matrix) -> Array:
    """Return `matrix` as a NumPy array."""
    return matrix if isinstance(matrix, np.ndarray) else matrix.toarray()


def compute_squared_row_norms(matrix: Matrix) -> Array:
    """Return the diagonal of ``matrix @ matrix.T``."""
    return np.asarray((matrix * matrix).sum(axis=1))


def compute_gram_matrix(matrix: Matrix) -> Matrix:
    """Return ``matrix.T @ matrix``."""
    gram = matrix.T @ matrix
    return sparse.csr_array(gram) if sparse.issparse(matrix) else gram


@dataclass(frozen=True, eq=False)
class Factorization:
    """The factorization of a positive definite matrix, scaled to a unit diagonal.

    This base class represents a matrix that could not be factorized, and gives NaN.

    Attributes
    ----------
    diagonal
        The diagonal before scaling.
    pivots
        The diagonal D of the scaled matrix's LDLᵀ factorization.
    """

    diagonal: Array
    pivots: Array

    @property
    def is_valid(self) -> bool:
        """Whether the factorization succeeded."""
        return bool(self.pivots.min() > 0)

    @cached_property
    def scale(self) -> Array:
        """The inverse square root of `diagonal`."""
        return self.diagonal**-0.5

    @property
    def log_pivots(self) -> Array:
        """Each coordinate's term of the log determinant."""
        return np.log(self.pivots * self.diagonal)

    @cached_property
    def inverse_factor(self) -> Matrix:
        """A matrix R such that ``R @ R.T`` is the inverse."""
        return sparse.diags_array(np.full(self.diagonal.size, np.nan), format="csr")

    def solve(self, vector: Array) -> Array:
        """Return the product of the inverse and `vector`."""
        return np.full(vector.shape, np.nan)


@dataclass(frozen=True, eq=False)
class _DenseFactorization(Factorization):
    lower: Array

    @cached_property
    def inverse_factor(self) -> Array:
        identity = np.eye(self.diagonal.size)
        return solve_triangular(self.lower, identity, lower=True).T * self.scale[:, None]

    def solve(self, vector: Array) -> Array:
        return self.scale * dpotrs(self.lower, self.scale * vector, lower=True)[0]


@dataclass(frozen=True, eq=False)
class _SparseFactorization(Factorization):
    lu: Any
    order: Array
    rank: Array

    @cached_property
    def inverse_factor(self) -> Matrix:
        # (I - N)⁻¹ = (I + N)(I + N²)(I + N⁴)..., and N is nilpotent of low index for group effects.
        inverse = sparse.eye_array(self.diagonal.size, format="csr")
        power = -sparse.tril(sparse.csr_array(self.lu.L), -1, format="csr")
        while power.nnz:
            inverse, power = inverse + inverse @ power, power @ power
        factor = inverse.T.tocsr()[self.rank] * self.pivots[self.order] ** -0.5
        return sparse.csr_array(factor * self.scale[:, None])

    def solve(self, vector: Array) -> Array:
        return self.scale * self.lu.solve((self.scale * vector)[self.order])[self.rank]


def factorize_sum(
    terms: Sequence[Matrix], diagonal_increment: Array | float = 0.0, damping: float = 0.0
) -> Factorization:
    """Factorize a sum of symmetric matrices, with the first ridge that makes it positive definite.

    Its diagonal d is replaced by ``(abs(d) + diagonal_increment) * (1 + damping + ridge)``.
    """
    is_sparse = terms[0].shape[0] > _MAX_DENSE_ORDER and all(map(sparse.issparse, terms))
    matrix: Matrix = reduce(add, terms if is_sparse else map(to_dense, terms))
    original = matrix.diagonal()
    diagonal = np.abs(original) + (diagonal_increment + 1e-280)
    if isfinite(diagonal.max() + (matrix.data if is_sparse else matrix).sum()):
        factorize = _factorize_sparse if is_sparse else _factorize_dense
        for ridge in _RIDGES:
            result = factorize(matrix, diagonal, (1 + damping + ridge) - original / diagonal)
            if result is not None and result.is_valid:
                return result
    return Factorization(diagonal, np.full(diagonal.size, np.nan))


def _factorize_dense(matrix: Array, diagonal: Array, shift: Array) -> Factorization | None:
    scale = diagonal**-0.5
    scaled = matrix * scale * scale[:, None]
    scaled.flat[:: shift.size + 1] += shift
    lower, error_code = dpotrf(scaled, lower=True)
    return None if error_code else _DenseFactorization(diagonal, lower.diagonal() ** 2, lower)


def _factorize_sparse(matrix: Matrix, diagonal: Array, shift: Array) -> Factorization | None:
    matrix, scale = sparse.coo_array(matrix), diagonal**-0.5
    (rows, columns), indices = matrix.coords, np.arange(shift.size)
    # Eliminating coordinates in order of increasing degree limits fill-in.
    order = np.bincount(rows, minlength=shift.size).argsort(kind="stable")
    rank = order.argsort()
    entries = np.r_[matrix.data * scale[rows] * scale[columns], shift]
    positions = rank[np.r_[rows, indices]], rank[np.r_[columns, indices]]
    permuted = sparse.csc_array((entries, positions))
    try:
        lu = splu(permuted, "NATURAL", 0.0, options={"SymmetricMode": True})
    except RuntimeError:
        return None
    return _SparseFactorization(diagonal, lu.U.diagonal()[rank], lu, order, rank)
