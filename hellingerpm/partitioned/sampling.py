"""The first pass over a partitioned table: its row counts, and a sample that fits in memory."""

from collections.abc import Collection, Sequence
from itertools import batched
from typing import Any, NamedTuple

import dask
import numpy as np
import pandas as pd

from hellingerpm.data.limits import check_column_count
from hellingerpm.data.tables import find_missing
from hellingerpm.numerics.compilation import Array

# The sample's estimates are within sqrt(rows / this) standard errors of those of all rows.
SAMPLE_SIZE = 100_000
# The sample also has this many rows of each factor level, so that a rare level has a robust start.
_MIN_LEVEL_ROW_COUNT = 15
# The number of samples that one task merges, which bounds its memory.
_MERGE_COUNT = 4


class TableSample(NamedTuple):
    """Complete rows in the order of their random `keys`, and counts for each partition."""

    rows: pd.DataFrame
    keys: Array
    row_counts: list[int]
    complete_count: int


def sample_partitions(partitions: Sequence[Any], factor_names: Collection[Any]) -> TableSample:
    """Return a uniform sample, plus rows with each factor level and each column's extremes.

    Columns of text and categoricals are factors, as are those in `factor_names`.
    """
    factor_names = frozenset(factor_names)
    samples = [
        dask.delayed(_sample_partition)(partition, index, factor_names)
        for index, partition in enumerate(partitions)
    ]
    while len(samples) > 1:
        merge = dask.delayed(_merge_samples)
        samples = [merge(factor_names, *own) for own in batched(samples, _MERGE_COUNT)]
    return samples[0].compute()


def find_incomplete_rows(frame: pd.DataFrame) -> Array:
    """Return the mask of the rows with a missing value."""
    return np.any([find_missing(column) for _, column in frame.items()], axis=0)


def _sample_partition(
    frame: pd.DataFrame, index: int, factor_names: Collection[Any]
) -> TableSample:
    is_incomplete = find_incomplete_rows(frame)
    complete = frame[~is_incomplete] if is_incomplete.any() else frame
    keys = np.random.default_rng(index).random(len(complete))
    return TableSample(*_select_rows(complete, keys, factor_names), [len(frame)], len(complete))


def _merge_samples(factor_names: Collection[Any], *samples: TableSample) -> TableSample:
    frames, keys, row_counts, complete_counts = zip(*samples)
    frame = pd.concat([frame for frame in frames if len(frame)] or frames)
    selection = _select_rows(frame, np.concatenate(keys), factor_names)
    return TableSample(*selection, sum(row_counts, []), sum(complete_counts))


def _select_rows(
    frame: pd.DataFrame, keys: Array, factor_names: Collection[Any]
) -> tuple[pd.DataFrame, Array]:
    order = keys.argsort()
    is_selected = np.zeros(keys.size, dtype=bool)
    is_selected[order[:SAMPLE_SIZE]] = True
    for name, column in frame.items() if keys.size > SAMPLE_SIZE else ():
        if name in factor_names or column.dtype.kind not in "fiumM":
            codes, levels = column.factorize()
            check_column_count(len(levels))
            ranks = pd.Series(order).groupby(codes[order]).cumcount().to_numpy()
            is_selected[order[ranks < _MIN_LEVEL_ROW_COUNT]] = True
        else:
            is_selected[[column.argmin(), column.argmax()]] = True
    rows = order[is_selected[order]]
    return frame.take(rows), keys[rows]
