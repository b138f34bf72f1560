"""A Dask DataFrame or array as partitions, with a sample and the means to build their designs."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import dask
import dask.array as da
import numpy as np
import pandas as pd

from hellingerpm.data.formula import FormulaPredictors
from hellingerpm.data.limits import check_column_count
from hellingerpm.data.predictors import ArrayPredictors, Predictors
from hellingerpm.data.rows import ModelData, read_array_data, read_formula_data
from hellingerpm.data.tables import require_rows
from hellingerpm.numerics.compilation import Array
from hellingerpm.numerics.validation import warn_user
from hellingerpm.partitioned.sampling import TableSample, find_incomplete_rows, sample_partitions

# A column name that stands for a response which has no name of its own.
_RESPONSE_KEY = "hellingerpm_response"


class PartitionReader(NamedTuple):
    """The fitted transforms of the predictors and of the response."""

    predictors: Predictors
    response: Predictors

    def read(self, frame: pd.DataFrame) -> tuple[Array, Array, Array]:
        """Return the design and the responses of a partition's complete rows, and their mask."""
        is_complete = ~find_incomplete_rows(frame)
        frame = frame if is_complete.all() else frame[is_complete]
        X, y = (side.build_design(frame)[0] for side in self)
        if not (np.isfinite(X).all() and np.isfinite(y).all()):
            for name, values in zip([*self.predictors.terms, *self.response.terms], [*X.T, *y.T]):
                require_rows(np.isfinite(values), frame.index, f"{name!r} is infinite or undefined")
        return X, y[:, 0], is_complete


@dataclass(frozen=True, eq=False)
class PartitionedData:
    """Delayed pandas DataFrames, and the evaluated rows of a sample of them."""

    partitions: Sequence[Any]
    row_counts: list[int]
    complete_count: int
    reader: PartitionReader
    sample: ModelData


def read_partitioned_formula(
    formula: str, data: Any, context: Mapping[str, Any]
) -> PartitionedData:
    """Sample a Dask DataFrame, and fit the formula's transforms to the sample."""
    if not hasattr(data, "columns"):
        raise TypeError(f"data must be a table; got a Dask {type(data).__name__}.")
    unfitted = FormulaPredictors(formula, pd.DataFrame(columns=data.columns), context, ())
    factor_names = [key for name, key in unfitted.keys.items() if name in unfitted.syntax.factors]
    partitions = data[list(unfitted.keys.values())].to_delayed()
    sample = _draw_sample(partitions, factor_names)
    rows = read_formula_data(formula, sample.rows, context, {})
    response_formula = f"{_RESPONSE_KEY} ~ 0 + {formula.partition('~')[0]}"
    table = sample.rows.assign(**{_RESPONSE_KEY: 0.0})
    response = read_formula_data(response_formula, table, context, {}).predictors
    reader = PartitionReader(rows.predictors, response)
    # A term that depends on other rows is refused here, and not on the workers.
    reader.read(sample.rows[:1])
    return PartitionedData(partitions, sample.row_counts, sample.complete_count, reader, rows)


def read_partitioned_arrays(X: Any, y: Any) -> PartitionedData:
    """Sample a Dask array or DataFrame, and responses in the same order."""
    names = [str(name) for name in getattr(X, "columns", ())]
    X, y = (
        own.to_dask_array() if hasattr(own, "to_dask_array") else da.asarray(own) for own in (X, y)
    )
    X = X[:, None] if X.ndim == 1 else X
    if X.ndim != 2 or y.ndim != 1 or abs(X.shape[0] - y.shape[0]) > 0:
        raise ValueError(
            f"X and y must have shapes (n, columns) and (n,); got {X.shape}, {y.shape}."
        )
    check_column_count(X.shape[1])
    if not np.isnan(X.shape[0] + y.shape[0]):
        y = y.rechunk(X.chunks[:1])
    elif X.numblocks[0] != y.numblocks[0]:
        raise ValueError(
            "X and y have partitions of unknown lengths, so need equally many of them."
        )
    terms = names or [f"x{index}" for index in range(X.shape[1])]
    partitions = [
        dask.delayed(_build_frame)(tuple(terms), responses, *blocks)
        for blocks, responses in zip(X.to_delayed(), y.to_delayed())
    ]
    sample = _draw_sample(partitions, ())
    design = sample.rows[terms] if names else sample.rows[terms].to_numpy()
    rows = read_array_data(design, sample.rows[_RESPONSE_KEY].to_numpy(), {})
    reader = PartitionReader(rows.predictors, ArrayPredictors([_RESPONSE_KEY], True))
    return PartitionedData(partitions, sample.row_counts, sample.complete_count, reader, rows)


def _build_frame(terms: Sequence[str], y: Array, *blocks: Array) -> pd.DataFrame:
    if len(y) != len(blocks[0]):
        raise ValueError(f"A partition has {len(blocks[0]):,} rows in X, but {len(y):,} in y.")
    return pd.DataFrame(np.column_stack([*blocks, y]), columns=[*terms, _RESPONSE_KEY], copy=False)


def _draw_sample(partitions: Sequence[Any], factor_names: Sequence[Any]) -> TableSample:
    sample = sample_partitions(partitions, factor_names)
    if dropped_count := (row_count := sum(sample.row_counts)) - sample.complete_count:
        warn_user(f"Dropped {dropped_count:,} of {row_count:,} rows with missing values.")
    return sample
