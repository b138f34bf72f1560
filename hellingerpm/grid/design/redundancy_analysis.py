"""Measurement redundancy: observability, critical measurements and the exact-fit point."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from hellingerpm.grid.design.critical_sets import (
    TOLERANCE,
    OperationBudget,
    bound_critical_set_size,
)
from hellingerpm.grid.linalg.gain import allocate_gain_matrix
from hellingerpm.grid.linalg.observability import (
    compute_row_normalization,
    find_unobservable_states,
)
from hellingerpm.grid.networks.tables import format_label_list
from hellingerpm.numerics.compilation import Array
from hellingerpm.results.report import Report

# Rows times squared columns: beyond this the design is treated as sparse, and only bounded.
_MAX_DENSE_WORK = 2e9
# The accuracy of a leverage computed from the normal equations.
_SPARSE_TOLERANCE = 1e-7


@dataclass(frozen=True, eq=False, repr=False)
class Redundancy:
    """The redundancy of a design of m rows and n columns.

    Attributes
    ----------
    rows, columns
        m and n.
    unobservable
        The labels of the columns that the rows do not determine.
    critical
        The zero-based indices of the rows whose removal lowers the rank.
    fundamental_sets
        For each column's label, the indices of the rows that involve it.
    local_surplus
        For each column, the fewest rows of its fundamental set whose removal makes another of them
        critical. Its column ``exact`` is false where the figure is only an upper bound.
    surplus_bounds
        The lower and upper bounds of the global surplus.
    """

    rows: int
    columns: int
    unobservable: list[Any]
    critical: Array
    fundamental_sets: dict[Any, Array]
    local_surplus: pd.DataFrame
    surplus_bounds: tuple[int, int]

    @property
    def observable(self) -> bool:
        """Whether the rows determine every column."""
        return not self.unobservable

    @property
    def exact(self) -> bool:
        """Whether `surplus`, `max_coplanar` and `exact_fit_point` are exact, or only bounds."""
        return self.surplus_bounds[0] == self.surplus_bounds[1]

    @property
    def surplus(self) -> int:
        """The fewest rows whose removal makes another critical; an upper bound unless `exact`."""
        return self.surplus_bounds[1]

    @property
    def max_coplanar(self) -> int:
        """M, the most rows in one hyperplane through the origin; a lower bound unless `exact`."""
        return self.rows - self.surplus - self.observable

    @property
    def exact_fit_point(self) -> float:
        """The maximum exact-fit point of any estimator; an upper bound unless `exact`."""
        return self.surplus // 2 / self.rows

    @property
    def general_position(self) -> bool | None:
        """Whether any n rows are independent, or None if the bounds leave that open."""
        if not self.observable or self.max_coplanar >= self.columns:
            return False
        return True if self.exact else None

    def _build_report(self) -> Report:
        upper_prefix, lower_prefix = ("", "") if self.exact else ("at most ", "at least ")
        lower_bound_text = "" if self.exact else f", at least {self.surplus_bounds[0]}"
        facts = {
            "Observable": "yes"
            if self.observable
            else f"no: {format_label_list(self.unobservable)}",
            "Critical rows": format_label_list(self.critical) or "none",
            "Surplus": f"{upper_prefix}{self.surplus}{lower_bound_text}",
            "M": f"{lower_prefix}{self.max_coplanar}",
            "General position": {True: "yes", False: "no", None: "unknown"}[self.general_position],
            "Exact-fit point": f"{upper_prefix}{self.surplus // 2}/{self.rows}",
        }
        return Report(f"Redundancy of {self.rows:,} rows on {self.columns:,} states", facts, [[]])

    def __repr__(self) -> str:
        return str(self._build_report())

    def _repr_html_(self) -> str:
        return self._build_report()._repr_html_()

    def renumber_rows(self, indices: Array) -> Redundancy:
        """Return the analysis with each row index k replaced by ``indices[k]``."""
        sets = {label: indices[rows] for label, rows in self.fundamental_sets.items()}
        return replace(self, critical=indices[self.critical], fundamental_sets=sets)


def as_design(matrix: Any) -> sparse.csr_array:
    """Return a copy of a dense or sparse matrix, after checking it."""
    try:
        matrix = matrix if sparse.issparse(matrix) else np.asarray(matrix, dtype=float)
    except (TypeError, ValueError) as error:
        raise TypeError(f"H must be a matrix of numbers: {error}") from error
    if matrix.ndim != 2 or 0 in matrix.shape:
        raise ValueError(f"H must be a matrix with rows and columns; got shape {matrix.shape}.")
    design = sparse.csr_array(matrix, dtype=float, copy=True)
    design.sum_duplicates()
    design.eliminate_zeros()
    if (invalid := ~np.isfinite(design.data)).any():
        raise ValueError(
            f"H is not finite in rows {format_label_list(np.unique(design.tocoo().row[invalid]))}."
        )
    return design


def analyze_redundancy(matrix: Any, labels: pd.Index | None = None) -> Redundancy:
    """Analyze the redundancy of a design matrix. `labels` default to the column indices."""
    design = as_design(matrix)
    rows, columns = design.shape
    labels = pd.RangeIndex(columns) if labels is None else labels
    by_column = design.tocsc()
    sets = np.split(by_column.indices.astype(np.int64), by_column.indptr[1:-1])
    # A fundamental set is an upper bound: removing it leaves its state unobservable.
    size_bounds = np.array([[min(len(set_rows), 1), len(set_rows)] for set_rows in sets])
    # The results are invariant to row and column scaling, so equilibrate the matrix.
    design = design @ sparse.diags_array(np.sqrt(compute_row_normalization(design.T.tocsr())))
    design = (sparse.diags_array(np.sqrt(compute_row_normalization(design))) @ design).tocsr()
    design.sort_indices()

    if rows * columns * max(columns, 50) <= _MAX_DENSE_WORK:
        unobservable, basis = _compute_column_space(design.toarray())
        critical = np.vecdot(basis, basis) > 1 - TOLERANCE
        size_bounds = _bound_local_critical_sets(basis, sets, size_bounds)
        bounds = (
            (1, 1)
            if unobservable.any()
            else bound_critical_set_size(basis, size_bounds[:, 1].min(), OperationBudget())
        )
    else:
        unobservable, critical = _analyze_sparse_design(design)
        contains_critical = np.array([critical[set_rows].any() for set_rows in sets])
        size_bounds[:, 0] = np.minimum(2, size_bounds[:, 1])
        size_bounds[contains_critical] = 1
        bounds = (1, 1) if unobservable.any() or critical.any() else (2, size_bounds[:, 1].min())
    local = {
        "surplus": np.maximum(size_bounds[:, 1] - 1, 0),
        "exact": size_bounds[:, 0] == size_bounds[:, 1],
    }
    return Redundancy(
        rows,
        columns,
        labels[unobservable].tolist(),
        np.flatnonzero(critical),
        dict(zip(labels, sets)),
        pd.DataFrame(local, labels),
        (int(bounds[0]) - 1, int(bounds[1]) - 1),
    )


def _compute_column_space(design: Array) -> tuple[Array, Array]:
    """Return a mask of the undetermined columns, and an orthonormal basis of the columns."""
    left, values, right = np.linalg.svd(design, full_matrices=False)
    kept = values > TOLERANCE * values[0]
    return (right[kept] ** 2).sum(axis=0) < 1 - TOLERANCE, left[:, kept]


def _bound_local_critical_sets(basis: Array, sets: list[Array], size_bounds: Array) -> Array:
    """Tighten the size bounds of the smallest critical set within each fundamental set."""
    budget, size_bounds, cache = OperationBudget(), size_bounds.copy(), {}
    for column, rows in enumerate(sets):
        key = rows.tobytes()
        cost = len(rows) * basis.shape[1] * min(len(rows), basis.shape[1])
        if key not in cache and len(rows) and budget.try_spend(cost):
            left, values, _ = np.linalg.svd(basis[rows], full_matrices=False)
            # The subspace of the column space that is supported on this set.
            cache[key] = bound_critical_set_size(
                left[:, values**2 > 1 - TOLERANCE], len(rows), budget
            )
        size_bounds[column] = cache.get(key, size_bounds[column])
    return size_bounds


def _analyze_sparse_design(design: sparse.csr_array) -> tuple[Array, Array]:
    """Return masks of the undetermined columns and of the critical rows."""
    rows, columns = design.shape
    if np.sum(np.diff(design.indptr) ** 2.0) > _MAX_DENSE_WORK:
        raise ValueError(
            f"H, of shape {design.shape}, is too large for a matrix that is not sparse."
        )
    gain = allocate_gain_matrix(design.indptr, design.indices, columns)
    unobservable = find_unobservable_states(
        gain, design, np.ones(rows, dtype=bool), np.ones(columns, dtype=bool)
    )
    gain.factorize(design, np.ones(rows), 1e-12 * unobservable.any())
    return unobservable, gain.compute_sparse_inverse(
        design
    ).compute_leverages() > 1 - _SPARSE_TOLERANCE
