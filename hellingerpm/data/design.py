"""Standardization of the design matrix, which makes fits invariant to units and offsets."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from hellingerpm.data.limits import check_column_count
from hellingerpm.numerics.blocks import map_blocks
from hellingerpm.numerics.compilation import Array, as_kernel_input, jit
from hellingerpm.numerics.least_squares import compute_blocked_grams
from hellingerpm.numerics.linalg import factorize_cholesky

# Bounds on the norm of a column's residual on the earlier columns, relative to its own norm.
# Below the first the column is orthogonalized; below the second it is rejected.
CONDITIONING_TOLERANCE, _COLLINEARITY_TOLERANCE = 1e-3, 1e-11
# The fixed subsample from which the location and scale of a larger design are estimated.
_SUBSAMPLE_SIZE = 2000
_SUBSAMPLE_FRACTIONS = np.random.default_rng(0).random(_SUBSAMPLE_SIZE)


class CollinearityError(ValueError):
    """A column of the design is a linear combination of earlier columns.

    Attributes
    ----------
    column : str
        The name of the dependent column.
    collinear_with : list of str
        The earlier columns in the combination; empty for a column of zeros.
    """

    def __init__(self, column: str, collinear_with: Sequence[str]) -> None:
        self.column, self.collinear_with = column, list(collinear_with)
        super().__init__(self.column, self.collinear_with)

    def __str__(self) -> str:
        others = ", ".join(map(repr, self.collinear_with))
        cause = f"is collinear with {others}" if others else "is zero in every row"
        remedy = "Drop one of them" if others else "Drop it"
        return f"Column {self.column!r} {cause}, so it has no coefficient. {remedy}."


@dataclass(frozen=True, eq=False)
class Design:
    """The design ``X @ basis``: columns of unit scale, centered if X has an intercept.

    Attributes
    ----------
    columns
        The working design, of shape (columns, rows).
    basis
        Maps working coefficients to the coefficients of X.
    constant
        The working coefficients that give a column of ones, or None if there are none.
    continuous
        Mask of the working columns with three or more values, none of them in a majority.
    """

    columns: Array
    basis: Array
    constant: Array | None
    continuous: Array

    @property
    def sparse(self) -> bool:
        """Whether a few rows may determine a coefficient, as for a rare factor level."""
        return bool((~self.continuous).sum() > (self.constant is not None))


def compute_location_scale(rows: Array, quantile: float = 0.0) -> tuple[Array, Array, Array]:
    """Return each row's median and normalized MAD, and whether the row is continuous.

    A row is continuous if it has three or more values and at most half equal the median.
    Otherwise its scale is this `quantile` of the nonzero absolute deviations.
    """
    sorted_rows = np.array(rows, dtype=np.float64, order="C")
    sorted_rows.sort()
    return _compute_sorted_location_scale(sorted_rows, quantile)


@jit
def _compute_sorted_location_scale(rows: Array, quantile: float) -> tuple[Array, Array, Array]:
    row_count, length = rows.shape
    center, scale = np.empty(row_count), np.empty(row_count)
    continuous = np.empty(row_count, np.bool_)
    for j in range(row_count):
        values = rows[j]
        median, tie_count, interior_count = values[length // 2], 0, 0
        for i in range(length):
            tie_count += values[i] == median
            interior_count += (values[i] != values[0]) & (values[i] != values[length - 1])
        continuous[j] = tie_count <= length // 2 and interior_count > 0
        if continuous[j]:
            rank = length // 2
        else:
            rank = min(tie_count + int(quantile * (length - tie_count - 1)), length - 1)
        # The values nearest the median are contiguous, so the absolute deviation of this rank
        # is the minimum radius over all windows of rank + 1 values.
        radius = np.inf
        for start in range(length - rank):
            radius = min(radius, max(median - values[start], values[start + rank] - median))
        radius *= 1.4826 if continuous[j] else 1.0
        center[j], scale[j] = median, radius if radius < np.inf else 0.0
    return center, scale, continuous


def standardize_design(X: Array, terms: Sequence[str]) -> Design:
    """Build the working design, or raise a `CollinearityError`."""
    row_count, column_count = X.shape
    check_column_count(column_count)
    center, scale, continuous = compute_location_scale(
        subsample_rows(X, _SUBSAMPLE_SIZE // (1 if column_count < 10 else 4)).T, 0.5
    )
    zero_scale = np.flatnonzero(scale == 0)
    if zero_scale.size:
        # The subsample may have missed a rare level.
        max_deviations = map_blocks(
            lambda rows: np.abs(X[rows].T[zero_scale] - center[zero_scale, None]).max(1),
            row_count,
            light=True,
        )
        scale[zero_scale] = np.max(max_deviations, axis=0)

    constants = np.flatnonzero((scale == 0) & (center != 0))
    intercept = constants[0] if constants.size else None
    center, scale = choose_column_transforms(center, scale, continuous, intercept is not None)
    basis = np.diag(1 / scale)
    constant = None
    if intercept is not None:
        basis[intercept] -= center / scale / scale[intercept]
        constant = np.eye(column_count)[intercept]
    columns = np.empty((column_count, row_count))
    map_blocks(
        lambda rows: _scale_rows(as_kernel_input(X[rows]), center, scale, columns, rows.start),
        row_count,
        light=column_count < 3,
    )
    # Full rank in a subset of the rows implies full rank in all of them.
    subset_size = min(max(500, 4 * column_count), _SUBSAMPLE_SIZE)
    subset_suffices = row_count > 2 * subset_size and _is_well_conditioned(
        subsample_rows(columns.T, subset_size).T.copy()
    )
    if not (subset_suffices or _is_well_conditioned(columns)):
        transform = _build_orthogonalizer(columns, compute_row_weights(columns), terms)
        basis = basis @ transform
        map_blocks(
            lambda rows: np.copyto(columns[:, rows], transform.T @ columns[:, rows]), row_count
        )
        constant = None if constant is None else np.linalg.solve(transform, constant)
    if constant is None:
        constant = _find_implicit_intercept(columns, compute_row_weights(columns)[None])
    return Design(columns, basis, constant, continuous)


def choose_column_transforms(
    center: Array, scale: Array, continuous: Array, has_intercept: bool
) -> tuple[Array, Array]:
    """Return what to subtract from each column and what to divide it by, given its location."""
    scale = np.where(scale > 0, scale, np.where(center != 0, center, 1.0))
    if not has_intercept:
        return np.zeros(center.shape), np.hypot(scale, center)
    # Indicator columns are not centered, which preserves their zeros.
    return np.where(continuous | (np.abs(center) > np.abs(scale)), center, 0.0), scale


def subsample_rows(values: Array, max_rows: int = _SUBSAMPLE_SIZE) -> Array:
    """Return a fixed subsample of at most `max_rows` rows, for choosing coordinates."""
    if len(values) <= max_rows:
        return values
    return values[(_SUBSAMPLE_FRACTIONS[:max_rows] * len(values)).astype(int)]


@jit
def _scale_rows(X: Array, center: Array, scale: Array, columns: Array, offset: int) -> None:
    """Write the standardized rows of `X` into `columns`, starting at row index `offset`."""
    for start in range(0, len(X), 256):
        source = X[start : start + 256]
        for j in range(X.shape[1]):
            target = columns[j, offset + start :]
            for row in range(len(source)):
                target[row] = min(max((source[row, j] - center[j]) / scale[j], -1e100), 1e100)


@jit
def compute_row_weights(columns: Array) -> Array:
    """Return min(1, 3 / max|x|)^2 per row, so that no extreme row dominates the Gram matrix."""
    weights = np.empty(columns.shape[1])
    weights[:] = 3.0
    for j in range(len(columns)):
        column = columns[j]
        for row in range(weights.size):
            weights[row] = max(weights[row], abs(column[row]))
    for row in range(weights.size):
        weights[row] = (3.0 / weights[row]) ** 2
    return weights


def _is_well_conditioned(columns: Array) -> bool:
    gram = compute_blocked_grams(columns, compute_row_weights(columns)[None])[0]
    norms = np.sqrt(gram.diagonal())
    full_rank = factorize_cholesky(gram) == len(columns)
    return bool(full_rank and (gram.diagonal() >= CONDITIONING_TOLERANCE * norms).all())


def _build_orthogonalizer(columns: Array, weights: Array, terms: Sequence[str]) -> Array:
    """Return the matrix that replaces each nearly dependent column by its scaled residual."""
    blocks = map_blocks(
        lambda rows: np.linalg.qr((columns[:, rows] * np.sqrt(weights[rows])).T, mode="r"),
        weights.size,
    )
    r_factor = np.linalg.qr(np.vstack(blocks), mode="r")
    norms = np.linalg.norm(r_factor, axis=0)
    transform = np.eye(len(columns))
    for j in range(len(columns)):
        residual_norm = abs(r_factor[j, j])
        if residual_norm > 10 * CONDITIONING_TOLERANCE * norms[j]:
            continue
        loadings = np.linalg.solve(r_factor[:j, :j], r_factor[:j, j])
        if residual_norm <= _COLLINEARITY_TOLERANCE * norms[j]:
            others = [terms[int(k)] for k in np.flatnonzero(np.abs(loadings) > 1e-7)]
            raise CollinearityError(terms[j], others)
        transform[:j, j] = -loadings
        transform[:, j] *= np.sqrt(weights.sum()) / residual_norm
    return transform


def _find_implicit_intercept(columns: Array, weights: Array) -> Array | None:
    """Return coefficients that give a column of ones, as a full set of indicators has, or None."""
    coefficients = np.linalg.solve(compute_blocked_grams(columns, weights)[0], columns @ weights[0])
    spans_constant = np.abs(coefficients @ columns - 1).max() < 1e-9
    return coefficients if spans_constant else None
