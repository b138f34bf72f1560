"""Elemental subsets and order-invariant systematic subsampling."""

from functools import lru_cache

import numpy as np

from hellingerpm.numerics.blocks import map_blocks
from hellingerpm.numerics.compilation import Array, jit
from hellingerpm.numerics.linalg import compute_weighted_grams, dot

# A row is linearly dependent if its relative norm after orthogonalization is below this.
_RANK_TOLERANCE = 1e-7
# Squares of larger values could overflow.
_MAX_MAGNITUDE = 1e100


def make_low_discrepancy_sequence(size: int) -> Array:
    """Return the golden-ratio additive recurrence, which is equidistributed on [0, 1)."""
    return np.arange(size) * ((5**0.5 - 1) / 2) % 1


@jit
def fit_elemental_subsets(design: Array, y: Array, subset_indices: Array) -> Array:
    """Return the exact fit to one elemental subset for each row of `subset_indices`.

    `design` has shape (rows, columns). Gram-Schmidt orthogonalization skips linearly dependent
    rows, and continues through all rows once the indices are exhausted. Each subset is therefore
    nonsingular, even with rare factor levels.
    """
    row_count, column_count = design.shape
    fits = np.zeros((len(subset_indices), column_count))
    basis = np.empty((column_count, column_count))
    for batch_index in range(len(subset_indices)):
        beta, rank = fits[batch_index], 0
        for attempt in range(subset_indices.shape[1] + row_count):
            if attempt < subset_indices.shape[1]:
                row = subset_indices[batch_index, attempt]
            else:
                row = (subset_indices[batch_index, -1] + attempt) % row_count
            x, direction = design[row], basis[rank]
            for j in range(column_count):
                direction[j] = x[j]
            for k in range(rank):
                projection = dot(basis[k], direction)
                for j in range(column_count):
                    direction[j] -= projection * basis[k, j]
            norm = np.sqrt(dot(direction, direction))
            if norm > _RANK_TOLERANCE * np.sqrt(dot(x, x)):
                # The direction is orthogonal to the previous rows, so their residuals stay zero.
                step = (y[row] - dot(x, beta)) / norm
                for j in range(column_count):
                    direction[j] /= norm
                    beta[j] += step * direction[j]
                rank += 1
                if rank == column_count:
                    break
    return fits


@lru_cache(maxsize=32)
def draw_subset_indices(row_count: int, column_count: int, subset_count: int) -> Array:
    """Return seeded random row indices, with extra ones to replace dependent rows."""
    return np.random.default_rng(0).integers(row_count, size=(subset_count, 3 * column_count + 4))


def count_required_subsets(
    column_count: int, inlier_fraction: float, failure_probability: float
) -> float:
    """Return m such that ``(1 - inlier_fraction**column_count)**m = failure_probability``."""
    return np.log(failure_probability) / np.log1p(-max(inlier_fraction**column_count, 1e-300))


def select_representative_rows(
    columns: Array,
    y: Array,
    counts: Array,
    max_row_count: int,
    sparse: bool,
    by_count: bool = False,
) -> tuple[Array, Array]:
    """Return indices and counts of a systematic sample of about `max_row_count` rows at most.

    Rows are evenly spaced in canonical order, so each cluster keeps its proportion. For a `sparse`
    design, rows of rare factor levels are added. With `by_count`, the limit applies to the total
    count.
    """
    order = compute_canonical_order(columns, y, counts)
    if (counts.sum() if by_count else y.size) <= max_row_count:
        return order, counts[order]
    positions = (np.arange(max_row_count) + 0.5) / max_row_count
    if counts.min() == counts.max() and not by_count:
        selected, selected_counts = order[(positions * y.size).astype(int)], np.ones(max_row_count)
    else:
        cumulative = np.cumsum(counts[order])
        ranks = np.searchsorted(cumulative, positions * cumulative[-1])
        ranks, repeats = np.unique(ranks, return_counts=True)
        selected, selected_counts = order[ranks], repeats.astype(np.float64)
    if sparse:
        rare_rows = _select_rare_level_rows(columns, order, selected)
        return np.r_[selected, rare_rows], np.r_[selected_counts, np.ones(rare_rows.size)]
    return selected, selected_counts


def compute_canonical_order(columns: Array, y: Array, counts: Array) -> Array:
    """Return indices that sort the rows by a projection invariant to units and to any order.

    Each column's coefficient follows from its covariance with a bounded function of `y`, so it
    does not depend on the column's position, and columns with equal distributions do not tie.
    """
    row_count = y.size
    sums = map_blocks(
        lambda rows: _sum_moments(columns, y, counts, rows.start, rows.stop), row_count, light=True
    )
    direction = _compute_sort_direction(sum(sums[1:], sums[0]) / counts.sum())
    keys = np.empty(row_count)
    # Store the row index in each key's low bits: an in-place sort is faster than argsort.
    mask, bits = (1 << row_count.bit_length()) - 1, keys.view(np.int64)

    def fill_keys(rows: slice) -> None:
        keys[rows] = direction[:-1] @ columns[:, rows] + direction[-1] * y[rows].clip(
            -_MAX_MAGNITUDE, _MAX_MAGNITUDE
        )
        # Zero with its low bits set would be subnormal, which a sort may treat as zero.
        keys[rows] += 1e-200
        bits[rows] &= ~mask
        bits[rows] |= np.arange(rows.start, rows.stop)

    map_blocks(fill_keys, row_count, light=True)
    keys.sort()
    bits &= mask
    return bits


def compute_stacked_canonical_orders(columns: Array, y: Array) -> Array:
    """Return `compute_canonical_order` for each of a stack of designs, with unit counts."""
    counts = np.ones(y.shape[1])
    sums = np.array([_sum_moments(*own, counts, 0, counts.size) for own in zip(columns, y)])
    directions = _compute_sort_direction(sums.swapaxes(0, 1) / counts.size)
    return (np.vecmat(directions[:, :-1], columns) + directions[:, -1:] * y).argsort(kind="stable")


def _compute_sort_direction(moments: Array) -> Array:
    means, squares, products = moments
    variances = squares - means**2
    inverse_scales = np.where(variances > 1e-9 * squares, variances, np.inf) ** -0.5
    covariances = ((products - means * products[..., -1:]) * inverse_scales)[..., :-1]
    norms = np.sqrt(np.vecdot(covariances, covariances))[..., None] + 1e-300
    inverse_scales[..., :-1] *= 1 + 0.6 * covariances / norms
    inverse_scales[..., -1] *= np.sqrt(0.5)
    return inverse_scales


@jit
def _sum_moments(columns: Array, y: Array, counts: Array, start: int, stop: int) -> Array:
    """Return three sums for each column and for `y`, over a range of rows.

    They are of the values, their squares, and their products with ``y / (1 + |y|)``. For `y`, the
    last is the sum of that function itself.
    """
    sums, count = np.empty((3, len(columns) + 1)), counts[start:stop]
    bounded = np.empty(count.size)
    for row in range(count.size):
        value = min(max(y[start + row], -_MAX_MAGNITUDE), _MAX_MAGNITUDE)
        bounded[row] = count[row] * value / (1.0 + abs(value))
    for j in range(len(columns) + 1):
        values = columns[j, start:stop] if j < len(columns) else y[start:stop]
        total = squares = products = 0.0
        for row in range(values.size):
            value = min(max(values[row], -_MAX_MAGNITUDE), _MAX_MAGNITUDE)
            total += count[row] * value
            squares += count[row] * value * value
            products += bounded[row] * (value if j < len(columns) else 1.0)
        sums[0, j], sums[1, j], sums[2, j] = total, squares, products
    return sums


def _select_rare_level_rows(columns: Array, order: Array, selected: Array) -> Array:
    """Return 15 to 60 more rows for each direction spanned by fewer than ten selected rows."""
    # With indicator columns, leverage is the reciprocal of the level's row count.
    is_rare = _compute_leverages(columns, columns[:, selected]) > 0.1
    is_rare[selected] = False
    rows = order[is_rare[order]]
    submatrix = columns[:, rows]
    inclusion_probability = np.minimum(
        np.clip(2000 / len(columns), 15, 60) * _compute_leverages(submatrix, submatrix), 1.0
    )
    return rows[make_low_discrepancy_sequence(rows.size) < inclusion_probability]


def _compute_leverages(columns: Array, sample: Array) -> Array:
    """Return ``x' (S'S)⁻¹ x`` for each row x, with S the `sample`, after clipping both."""
    gram = compute_weighted_grams(sample.clip(-8, 8), np.ones((1, sample.shape[1])))[0]
    inverse = np.linalg.inv(gram + 1e-3 * np.eye(len(gram)))

    def compute_block_leverages(rows: slice) -> Array:
        submatrix = columns[:, rows].clip(-8, 8)
        return np.einsum("jr,jr->r", inverse @ submatrix, submatrix)

    return np.concatenate(map_blocks(compute_block_leverages, columns.shape[1]))


def make_dither_offsets(size: int) -> Array:
    """Return a low-discrepancy sequence on [-0.5, 0.5)."""
    return make_low_discrepancy_sequence(size) - 0.5
