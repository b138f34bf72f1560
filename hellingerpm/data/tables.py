"""Conversion of users' containers to validated arrays, with errors that name the column or row."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from functools import reduce
from typing import Any

import narwhals as nw
import numpy as np
import pandas as pd
import xarray as xr
from scipy.sparse import issparse

from hellingerpm.numerics.compilation import Array
from hellingerpm.numerics.validation import warn_user

# A pandas DataFrame, a narwhals DataFrame or LazyFrame, an xarray Dataset or a dict.
type Table = Any

DATE_KINDS = ("datetime64", "datetime", "date", "period")


def _wrap_native(data: Any) -> Any:
    """Wrap another library's frame or series in narwhals; return anything else unchanged."""
    if isinstance(data, np.ndarray | pd.Series | pd.DataFrame | Mapping | list):
        return data
    return nw.from_native(data, pass_through=True, allow_series=True)


def is_table(data: Any) -> bool:
    """Return whether `data` is a data frame of any library, or a mapping of columns."""
    return isinstance(_wrap_native(data), pd.DataFrame | Mapping | nw.DataFrame | nw.LazyFrame)


def is_structured_array(data: Any) -> bool:
    """Return whether `data` is a NumPy array with named fields."""
    return isinstance(data, np.ndarray) and data.dtype.names is not None


def as_table(data: Any, name: str = "data") -> Table:
    """Return `data` as a `Table`, which may be the caller's object and must not be modified."""
    data = _wrap_native(data)
    if isinstance(data, nw.DataFrame) and not data.implementation.is_polars():
        # Converting the whole table restores any pandas index that it was created with.
        return data.to_pandas()
    if is_table(data):
        return data
    if isinstance(data, list) or is_structured_array(data):
        return pd.DataFrame(data)
    if isinstance(data, pd.Series) and data.index.inferred_type == "string":
        # One row of a table, as ``frame.iloc[0]`` gives it.
        return pd.DataFrame([data.to_dict()], index=[data.name or 0])
    raise TypeError(
        f"{name} must be a table: a pandas or Polars DataFrame, an xarray Dataset or a dict of "
        f"columns; got {type(data).__name__}."
    )


def get_column_names(table: Table) -> list[Any]:
    """Return the names of a table's columns."""
    if isinstance(table, pd.DataFrame):
        return table.columns.tolist()
    return list(table) if isinstance(table, Mapping) else table.collect_schema().names()


def get_index_names(table: Table) -> list[Any]:
    """Return the names of a table's index levels or coordinates, which a formula may also use."""
    if isinstance(table, pd.DataFrame):
        return [name for name in table.index.names if name is not None]
    return list(table.coords) if isinstance(table, xr.Dataset) else []


def as_frame(data: Any, name: str = "data", required_columns: Collection[Any] = ()) -> pd.DataFrame:
    """Return a table as a pandas DataFrame. With `required_columns`, it may lack the others."""
    table = as_table(data, name)
    if isinstance(table, pd.DataFrame):
        return table
    names = [*get_column_names(table), *get_index_names(table)]
    names = [key for key in names if key in required_columns] or get_column_names(table)
    if isinstance(table, xr.Dataset):
        # The dimensions of an unused variable would repeat the rows.
        return table[names].to_dataframe()
    if not isinstance(table, Mapping):
        frame = table.lazy().select(names).collect().to_pandas()
        # Polars orders levels by first occurrence; the reference level must not depend on that.
        for key, column in frame.select_dtypes("category").items():
            if not column.cat.ordered:
                frame[key] = column.cat.reorder_categories(column.cat.categories.sort_values())
        return frame
    columns = {key: _as_vector(table[key], key) for key in names}
    lengths = {key: len(value) for key, value in columns.items() if np.ndim(value)}
    if len(set(lengths.values())) > 1:
        raise ValueError(f"The columns of {name} differ in length: {lengths}.")
    return pd.DataFrame(columns, index=None if lengths else [0], copy=False)


def _as_vector(values: Any, name: Any) -> Any:
    values = _wrap_native(values)
    if isinstance(values, nw.Series | nw.DataFrame):
        values = values.to_numpy()
    elif isinstance(values, xr.DataArray):
        values = values.to_pandas() if get_row_labels(values) is not None else values.to_numpy()
    if np.ndim(values) == 2 and np.shape(values)[1] == 1:
        return np.ravel(values)
    if np.ndim(values) > 1:
        raise ValueError(f"Column {name!r} must be a vector; got shape {np.shape(values)}.")
    return values


def require_columns(missing_names: Sequence[str], available: Sequence[Any]) -> None:
    """Raise a ValueError that lists `missing_names`, if there are any."""
    if missing_names:
        has_dotted_name = any(str(name).startswith(f"{missing_names[0]}.") for name in available)
        raise ValueError(
            f"The data have no column {', '.join(map(repr, missing_names))}. "
            f"They have: {format_labels([repr(name) for name in available], 20)}."
            + " Inside a function, put `backticks` around a name with a dot."
            * has_dotted_name
        )


def find_missing(column: pd.Series) -> Array:
    """Return a mask of the missing values, which include blank strings."""
    if isinstance(column.dtype, np.dtype) and column.dtype.kind in "fiub":
        return np.isnan(column.values)
    if column.dtype.kind == "f":
        # A nullable column may hold NaN as well as NA.
        return np.isnan(column.to_numpy(np.float64, na_value=np.nan))
    missing_mask = np.asarray(column.array.isna())
    if column.dtype == object or isinstance(column.dtype, pd.StringDtype):
        values = column.array.unique().tolist()
        if blanks := [value for value in values if isinstance(value, str) and not value.strip()]:
            return missing_mask | np.asarray(column.array.isin(blanks))
    return missing_mask


def as_dates(column: pd.Series) -> pd.Series:
    """Return dates, periods or their text in ISO 8601 as a datetime64 column."""
    if isinstance(column.dtype, pd.PeriodDtype):
        return column.dt.to_timestamp()
    if isinstance(column.dtype, pd.ArrowDtype | pd.CategoricalDtype):
        column = column.astype(object)
    if column.dtype.kind == "M":
        return column
    time_zones = {getattr(value, "tzinfo", None) for value in column.dropna()}
    return pd.to_datetime(column, format="ISO8601", utc=len(time_zones) > 1)


def as_numbers(values: Any, name: str) -> Array:
    """Return float64 values with NaN for missing ones. Dates and durations become seconds."""
    if type(values) is np.ndarray and values.dtype.kind in "fiub":
        return values.astype(np.float64, copy=False)
    if (
        isinstance(values, pd.Series)
        and isinstance(values.dtype, np.dtype)
        and values.dtype.kind in "fiub"
    ):
        return values.values.astype(np.float64, copy=False)
    if isinstance(values, np.ma.MaskedArray):
        return np.where(np.ma.getmaskarray(values), np.nan, as_numbers(values.data, name))
    if issparse(values):
        return as_numbers(values.toarray(), name)
    values = _wrap_native(values)
    if isinstance(values, nw.Series | nw.DataFrame) or (
        isinstance(values, xr.DataArray) and values.ndim
    ):
        values = values.to_pandas()
    if isinstance(values, pd.DataFrame):
        if all(isinstance(kind, np.dtype) and kind.kind in "fiub" for kind in values.dtypes):
            return values.to_numpy(np.float64)
        return np.column_stack([as_numbers(c, f"{name}'s column {k!r}") for k, c in values.items()])
    if not isinstance(values, pd.Series):
        try:
            array = np.asarray(values)
        except ValueError as error:
            raise ValueError(f"The rows of {name} differ in length.") from error
        if array.dtype == object and not array.ndim and isinstance(values, Iterable):
            raise TypeError(f"{name} must be a list or an array; got {type(values).__name__}.")
        if array.dtype.kind in "fiub":
            return array.astype(np.float64, copy=False)
        if array.ndim == 2 and array.size:
            return as_numbers(pd.DataFrame(array), name)
        return as_numbers(pd.Series(array.ravel()), name).reshape(array.shape)
    return _convert_series(values, name)


def _convert_series(series: pd.Series, name: str) -> Array:
    if isinstance(series.dtype, pd.CategoricalDtype):
        series = series.astype(object)
    kind = pd.api.types.infer_dtype(series, skipna=True)
    if kind in DATE_KINDS or series.dtype.kind == "M":
        dates = as_dates(series)
        dates = dates.dt.tz_convert(None) if dates.dt.tz else dates
        return (dates.to_numpy() - np.datetime64(0, "s")) / np.timedelta64(1, "s")
    if series.dtype.kind == "m" or kind == "timedelta":
        series = pd.to_timedelta(series).dt.total_seconds()
    elif kind not in ("floating", "integer", "boolean", "mixed-integer-float", "decimal", "empty"):
        non_missing = series.dropna()
        is_real = [
            isinstance(v, int | float | np.integer | np.floating | np.bool_) for v in non_missing
        ]
        if not all(is_real):
            index = find_non_numeric_cell(non_missing)
            cell = format_cell(non_missing, is_real.index(False) if index is None else index)
            raise TypeError(
                f"{name} must hold real numbers, but holds {cell}. "
                "If numbers were read as text, convert them first."
            )
    return series.to_numpy(np.float64, na_value=np.nan)


def find_non_numeric_cell(column: pd.Series) -> int | None:
    """Return the index of the first value that is neither a number nor the text of one."""
    is_invalid = pd.to_numeric(column.astype(object), errors="coerce").isna().to_numpy()
    return int(is_invalid.argmax()) if is_invalid.any() else None


def format_cell(column: pd.Series, index: int) -> str:
    """Return the value at the position `index` and its row label, for an error message."""
    cell = column.iloc[[index]]
    return f"{cell.tolist()[0]!r} in row {cell.index.tolist()[0]!r}"


def get_row_labels(values: Any) -> pd.Index | None:
    """Return the labels of a pandas or xarray object's rows, or None if it has none."""
    if isinstance(values, pd.Series | pd.DataFrame):
        return values.index
    if isinstance(values, xr.DataArray) and values.ndim:
        return values.indexes.get(values.dims[0])
    return None


def read_row_values(
    value: Any,
    name: str,
    row_count: int,
    labels: pd.Index | None,
    frame: pd.DataFrame | None = None,
) -> Array:
    """Return one number per row, from a number, a vector, or the name of a column of `frame`."""
    if isinstance(value, str) and frame is not None:
        if value not in frame:
            raise ValueError(f"{name} names the column {value!r}, which is not in the data.")
        value = frame[value]
    elif isinstance(value, str):
        raise TypeError(f"{name} can name a column only with a formula. Pass its values.")
    numbers = as_numbers(value, name)
    if numbers.ndim == 0:
        if np.isnan(numbers):
            raise ValueError(f"{name} is not a number.")
        return np.full(row_count, numbers)
    if numbers.shape not in ((row_count,), (row_count, 1)):
        raise ValueError(
            f"{name} needs one value for each of {row_count} rows; got shape {numbers.shape}."
        )
    return numbers.ravel()[_get_alignment_indexer(get_row_labels(value), labels, name)]


def align_vector(vector: Any, name: str, labels: pd.Index) -> pd.Series:
    """Return a vector of any type as a column of the rows with these labels."""
    values = pd.Series(_as_vector(vector, name)).array
    return pd.Series(values[_get_alignment_indexer(get_row_labels(vector), labels, name)], labels)


def _get_alignment_indexer(
    vector_labels: pd.Index | None, labels: pd.Index | None, name: str
) -> Array | slice:
    """Return the index of each of `labels` in `vector_labels`."""
    if vector_labels is None or labels is None or vector_labels.equals(labels):
        return slice(None)
    if vector_labels.is_unique and labels.is_unique and vector_labels.isin(labels).all():
        return vector_labels.get_indexer(labels)
    raise ValueError(f"{name} has other row labels than the data. Align them, or pass an array.")


def format_labels(labels: pd.Index | Sequence, limit: int = 5) -> str:
    """Return the first `limit` labels as text."""
    shown = ", ".join(str(label) for label in labels[:limit])
    return shown if len(labels) <= limit else f"{shown} and {len(labels) - limit:,} more"


def require_rows(is_valid: Array, labels: pd.Index, message: str) -> None:
    """Raise a ValueError that names the rows where `is_valid` is false."""
    if not is_valid.all():
        rows = labels[~is_valid]
        raise ValueError(f"{message} in row{'s' * (len(rows) > 1)} {format_labels(rows)}.")


def find_complete_rows(missing: Mapping[str, Array], labels: pd.Index) -> Array:
    """Return a mask of the rows with no missing value, and warn once about the others."""
    missing_mask = reduce(np.logical_or, missing.values(), np.zeros(len(labels), dtype=bool))
    if missing_mask.any():
        column_list = ", ".join(repr(name) for name, mask in missing.items() if mask.any())
        if missing_mask.all():
            raise ValueError(f"No row is complete: values are missing in {column_list}.")
        warn_user(
            f"Dropped {missing_mask.sum():,} of {missing_mask.size:,} rows with missing values "
            f"in {column_list} (row{'s' * int(missing_mask.sum() > 1)} "
            f"{format_labels(labels[missing_mask])})."
        )
    return ~missing_mask
