"""The sparse gain matrix ``G = H' W H`` (the Fisher information) and its LDL' factorization."""

from dataclasses import dataclass

import numpy as np
import qdldl
from scipy import sparse

from hellingerpm.grid.linalg.sparse_inverse import SparseInverse, invert_factorization
from hellingerpm.numerics.compilation import Array, jit

# Keeps the pivots positive under round-off error.
_MIN_RIDGE = 1e-15


@dataclass(eq=False)
class GainMatrix:
    """The gain matrix of Jacobians with one sparsity pattern. Not thread-safe.

    Attributes
    ----------
    row_pointers, columns
        The CSR pattern of the Jacobian, or of ``H T`` if there is a `basis`.
    column_pointers, column_rows, column_entries
        Its CSC pattern, and the CSR index of each CSC entry.
    upper_triangle, diagonal
        Storage for G, and its diagonal before the ridge is added.
    basis, entry_map
        An optional change of variables T, and the matrix that maps the entries of H to those of
        ``H T``. Then ``T' G T`` is factorized. All results are in the original variables.
    """

    row_pointers: Array
    columns: Array
    column_pointers: Array
    column_rows: Array
    column_entries: Array
    upper_triangle: sparse.csc_matrix
    diagonal: Array
    basis: sparse.csr_array | None = None
    entry_map: sparse.csr_array | None = None
    _solver: qdldl.Solver | None = None

    def transform_entries(self, derivatives: Array) -> Array:
        """Return the stored entries of ``H T`` from those of H."""
        return derivatives if self.entry_map is None else self.entry_map @ derivatives

    def factorize(
        self,
        jacobian: sparse.csr_array,
        weights: Array,
        ridge: float = 0.0,
        extra_term: tuple[Array, Array] | None = None,
    ) -> None:
        """Factorize ``H' W H``, with its diagonal multiplied by ``1 + ridge``.

        `extra_term` holds the entries and the weights of a second such product to add.
        """
        matrix = self.upper_triangle
        matrix.data[:] = 0.0
        for derivatives, row_weights in filter(None, [(jacobian.data, weights), extra_term]):
            derivatives = self.transform_entries(derivatives)
            _accumulate_gain(
                self.row_pointers, self.columns, derivatives, row_weights, self.column_pointers,
                self.column_rows, self.column_entries, matrix.indptr, matrix.indices, matrix.data,
            )  # fmt: skip
        last = matrix.indptr[1:] - 1
        self.diagonal = matrix.data[last]
        # A reference angle has an empty column.
        regularized = self.diagonal * (1 + max(ridge, _MIN_RIDGE))
        matrix.data[last] = np.where(regularized > 0, regularized, 1.0)
        if self._solver is None:
            self._solver = qdldl.Solver(matrix, upper=True)
        else:
            self._solver.update(matrix, upper=True)

    def solve(self, vector: Array) -> Array:
        """Solve ``G x = vector`` with the last factorization."""
        assert self._solver is not None
        if self.basis is None:
            return self._solver.solve(vector)
        return self.basis @ self._solver.solve(vector @ self.basis)

    def compute_sparse_inverse(self, jacobian: sparse.csr_array) -> SparseInverse:
        """Return the sparse inverse of the last matrix factorized, that of `jacobian`."""
        assert self._solver is not None
        lower, pivots, order = self._solver.factors()
        permutation = np.argsort(order).astype(np.int64)
        factor = (lower.indptr.astype(np.int64), lower.indices.astype(np.int64), lower.data)
        rows = (self.row_pointers, permutation[self.columns], self.transform_entries(jacobian.data))
        if self.basis is None:
            states = (np.arange(len(order) + 1), permutation, np.ones(len(order)))
        else:
            states = (
                self.basis.indptr.astype(np.int64),
                permutation[self.basis.indices],
                self.basis.data,
            )
        return invert_factorization(factor, np.abs(pivots), rows, states)


def allocate_gain_matrix(
    row_pointers: Array, columns: Array, state_count: int, basis: sparse.csr_array | None = None
) -> GainMatrix:
    """Return an unfactorized gain matrix for Jacobians with this CSR pattern."""
    row_pointers, columns = np.asarray(row_pointers, np.int64), np.asarray(columns, np.int64)
    entry_map = None
    if basis is not None:
        row_pointers, columns, entry_map = _transform_pattern(row_pointers, columns, basis)
    shape = (len(row_pointers) - 1, state_count)
    entries = sparse.csr_array((np.arange(1, len(columns) + 1), columns, row_pointers), shape)
    by_column, pattern = entries.tocsc(), entries.astype(bool)
    upper = sparse.triu(
        pattern.T @ pattern + sparse.eye_array(state_count, dtype=bool), format="csc"
    )
    upper.sort_indices()
    return GainMatrix(
        row_pointers,
        columns,
        by_column.indptr.astype(np.int64),
        by_column.indices.astype(np.int64),
        by_column.data - 1,
        sparse.csc_matrix(upper, dtype=np.float64),
        np.zeros(state_count),
        basis,
        entry_map,
    )


def _transform_pattern(
    row_pointers: Array, columns: Array, basis: sparse.csr_array
) -> tuple[Array, Array, sparse.csr_array]:
    """Return the CSR pattern of ``H @ basis``, and the map from the entries of H to its own."""
    row_count, state_count = len(row_pointers) - 1, basis.shape[0]
    products = basis[columns].tocoo()
    rows = np.repeat(np.arange(row_count), np.diff(row_pointers))[products.row]
    keys, targets = np.unique(rows * state_count + products.col, return_inverse=True)
    entry_map = sparse.csr_array(
        (products.data, (targets, products.row)), (len(keys), len(columns))
    )
    return (
        np.searchsorted(keys, np.arange(row_count + 1) * state_count),
        keys % state_count,
        entry_map,
    )


@jit
def _accumulate_gain(
    pointers: Array,
    columns: Array,
    derivatives: Array,
    weights: Array,
    column_pointers: Array,
    column_rows: Array,
    column_entries: Array,
    gain_pointers: Array,
    gain_rows: Array,
    gain: Array,
) -> None:
    """Add the upper triangle of ``H' W H`` to `gain`, by Gustavson's sparse product."""
    sums = np.zeros(len(gain_pointers) - 1)
    for column in range(len(sums)):
        for k in range(column_pointers[column], column_pointers[column + 1]):
            row, last = column_rows[k], column_entries[k]
            scale = weights[row] * derivatives[last]
            for entry in range(np.uint64(pointers[row]), np.uint64(last + 1)):
                sums[np.uint64(columns[entry])] += scale * derivatives[entry]
        for k in range(gain_pointers[column], gain_pointers[column + 1]):
            gain[k] += sums[gain_rows[k]]
            sums[gain_rows[k]] = 0.0
