"""Sparse Jacobians by column coloring (Curtis, Powell and Reid)."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from scipy import sparse

from hellingerpm.numerics.compilation import Array

# The maximum number of entries in a compressed Jacobian: 1.6 GB.
MAX_JACOBIAN_ENTRIES = 200_000_000
# Up to these sizes, a variable is not colored and a Jacobian is stored densely, which is faster.
MAX_UNCOLORED_SIZE, _MAX_DENSE_COLUMNS = 12, 30


@dataclass(frozen=True, eq=False)
class ColumnColoring:
    """A partition of a Jacobian's columns such that columns of one color have no row in common.

    One directional derivative per color gives the compressed Jacobian, of shape (colors, rows).

    Attributes
    ----------
    colors
        The color of each column.
    columns
        Shape (colors, rows): the column of each compressed entry, or -1 for a structural zero.
        None if every column has its own color.
    """

    colors: Array
    columns: Array | None

    @cached_property
    def directions(self) -> Array:
        """The indicator vector of each color, of shape (colors, columns)."""
        return (self.colors == np.arange(self.colors.max() + 1)[:, None]).astype(np.float64)

    def decompress(self, compressed: Array) -> Any:
        """Return the vertically stacked Jacobians of an array of shape (nodes, colors, rows)."""
        if self.columns is None:
            return compressed.transpose(0, 2, 1).reshape(-1, self.colors.size)
        if self.colors.size <= _MAX_DENSE_COLUMNS:
            node_count, _, row_count = compressed.shape
            # Structural zeros have column -1, and are written to an extra last column.
            jacobian = np.zeros((node_count, row_count, self.colors.size + 1))
            jacobian[:, np.arange(row_count), self.columns] = compressed
            return jacobian.reshape(node_count * row_count, -1)[:, :-1]
        is_stored = self.columns.T >= 0
        row_ends = np.cumsum(np.tile(is_stored.sum(axis=1), len(compressed)))
        entries = compressed.transpose(0, 2, 1)[:, is_stored].ravel()
        return sparse.csr_array(
            (entries, np.tile(self.columns.T[is_stored], len(compressed)), np.r_[0, row_ends]),
            shape=(row_ends.size, self.colors.size),
        )

    def sum_rows(self, compressed: Array) -> Array:
        """Return the column sums of each Jacobian in an array of shape (batch, colors, rows)."""
        if self.columns is None:
            return compressed.sum(axis=2)
        bins, bin_count = self.columns.ravel() + 1, self.colors.size + 1
        return np.array([np.bincount(bins, part.ravel(), bin_count)[1:] for part in compressed])


def color_columns(
    find_dependent_rows: Callable[[Array], Array],
    sizes: Sequence[int],
    row_count: int,
    max_uncolored_size: int = MAX_UNCOLORED_SIZE,
) -> ColumnColoring:
    """Color the columns of a Jacobian by variables with the given `sizes`.

    `find_dependent_rows` maps column masks of shape (probes, columns) to masks of the rows that
    depend on them. A variable with at most `max_uncolored_size` entries gets a color for each.
    """
    column_count, colors = sum(sizes), []
    columns: list[Array] = []
    for offset, size in zip(np.cumsum(sizes) - sizes, sizes):
        if size <= max_uncolored_size:
            local_colors = np.arange(size)
            local_columns = np.broadcast_to(local_colors[:, None], (size, row_count))
        else:
            padding = (offset, column_count - offset - size)
            local_colors, local_columns = _color_by_bisection(
                find_dependent_rows, size, row_count, padding
            )
        colors.append(local_colors + sum(map(len, columns)))
        columns.append(np.where(local_columns >= 0, local_columns + offset, -1))
    if 2 * sum(map(len, columns)) > column_count:
        return ColumnColoring(np.arange(column_count), None)
    return ColumnColoring(np.concatenate(colors), np.concatenate(columns))


def color_by_nan_propagation(
    differentiate: Callable[[Array], Array],
    sizes: Sequence[int],
    row_count: int,
    max_uncolored_size: int = MAX_UNCOLORED_SIZE,
) -> ColumnColoring:
    """Color a Jacobian by differentiating along NaN, which propagates through zero derivatives.

    `differentiate` maps directions to derivatives of shape (points, directions, rows).
    """

    def find_dependent_rows(masks: Array) -> Array:
        directions = np.vstack([np.zeros(masks.shape[1]), np.where(masks, np.nan, 0.0)])
        is_nan = np.isnan(differentiate(directions))
        return (is_nan[:, 1:] & ~is_nan[:, :1]).any(axis=0)

    return color_columns(find_dependent_rows, sizes, row_count, max_uncolored_size)


def _color_by_bisection(
    find_dependent_rows: Callable[[Array], Array],
    size: int,
    row_count: int,
    padding: tuple[int, int],
) -> tuple[Array, Array]:
    """Bisect blocks of columns down to single columns, probing blocks of one color together."""
    indices = np.arange(size)
    colors, columns = np.zeros(1, dtype=int), np.zeros((1, row_count), dtype=int)
    for shift in reversed(range(int(size - 1).bit_length())):
        if 2 * columns.size > MAX_JACOBIAN_ENTRIES // 10:
            raise ValueError(
                f"A variable with {size:,} entries is too large: each of the {row_count:,} rows "
                "depends on too many of them. Index group effects instead of multiplying them by "
                "a matrix."
            )
        blocks = indices >> shift
        column_probes = 2 * colors[blocks >> 1] + (blocks & 1)
        masks = column_probes == np.arange(2 * len(columns))[:, None]
        is_dependent = find_dependent_rows(np.pad(masks, ((0, 0), padding)))
        probes, rows = np.nonzero(is_dependent & (np.repeat(columns, 2, axis=0) >= 0))
        row_blocks = 2 * columns[probes >> 1, rows] + (probes & 1)
        pattern = sparse.csr_array(
            (np.ones(rows.size, dtype=bool), (row_blocks, rows)), shape=(blocks[-1] + 1, row_count)
        )
        colors, columns = _color_greedily(pattern)
    return colors, columns


def _color_greedily(pattern: sparse.csr_array) -> tuple[Array, Array]:
    """Give each block of `pattern`, of shape (blocks, rows), the first color that is free."""
    colors = np.zeros(pattern.shape[0], dtype=int)
    columns: list[Array] = []
    for block, rows in enumerate(np.split(pattern.indices, pattern.indptr[1:-1])):
        # A block on which most rows depend can rarely share a color, so none is tried.
        candidates = () if 2 * rows.size > pattern.shape[1] else enumerate(columns)
        color = next((k for k, used in candidates if (used[rows] < 0).all()), len(columns))
        if color == len(columns):
            columns.append(np.full(pattern.shape[1], -1))
        colors[block], columns[color][rows] = color, block
    return colors, np.array(columns)
