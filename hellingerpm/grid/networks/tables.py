"""Validation of input tables, with error messages that name the column and the rows."""

import unicodedata
from collections.abc import Hashable, Sequence
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from hellingerpm.data.tables import as_frame, as_numbers, format_labels
from hellingerpm.numerics.compilation import Array

format_label_list = partial(format_labels, limit=20)


def read_table(data: Any, name: str, columns: Sequence[str] = ()) -> pd.DataFrame:
    """Return a non-empty table that contains `columns`, with lower-case column names."""
    table = as_frame(data, name).rename(
        columns=lambda label: label.strip().lower() if isinstance(label, str) else label
    )
    if not len(table):
        raise ValueError(f"{name} has no rows.")
    if missing := [column for column in columns if column not in table]:
        raise ValueError(
            f"{name} lacks the columns {format_label_list(missing)}. It has "
            f"{format_label_list(table.columns)}."
        )
    require_unique(table.columns, f"{name} repeats the columns")
    return table


def require_unique(labels: pd.Index, message: str) -> None:
    """Raise a ValueError that names the repeated labels, if there are any."""
    if not labels.is_unique:
        raise ValueError(f"{message} {format_label_list(labels[labels.duplicated()].unique())}.")


def read_numeric_column(
    table: pd.DataFrame, column: str, default: float = np.nan, finite: bool = True
) -> Array:
    """Return a column as floats, or `default` in every row if the column is absent."""
    if column not in table:
        return np.full(len(table), default)
    values = as_numbers(table[column], f"Column {column!r}")
    if finite and (invalid := ~np.isfinite(values)).any():
        raise ValueError(
            f"Column {column!r} needs a finite number in rows "
            f"{format_label_list(table.index[invalid])}."
        )
    return values.copy()


def find_label_indices(labels: pd.Index, column: pd.Series) -> Array:
    """Return the index in `labels` of each entry of `column`, or -1."""
    # A CSV column that mixes strings with numbers is parsed as strings.
    if pd.api.types.is_numeric_dtype(labels):
        column = pd.to_numeric(column, errors="coerce")
    indices = labels.get_indexer(column)
    if (unmatched := indices < 0).any() and (keys := normalize_labels(labels)).is_unique:
        indices[unmatched] = keys.get_indexer(normalize_labels(column[unmatched]))
    return np.where(column.isna(), -1, indices)


def normalize_labels(labels: pd.Index | pd.Series) -> pd.Index:
    """Return keys that are equal for labels that display alike, and None for blank labels.

    Strings get Unicode form NFC and single inner spaces. The labels 7, 7.0 and "7" share a key.
    """
    return pd.Index(
        [_normalize_label(label) for label in labels], dtype=object, tupleize_cols=False
    )


def _normalize_label(label: Hashable) -> Hashable:
    if isinstance(label, str):
        visible = "".join(char for char in label if unicodedata.category(char) != "Cf")
        return " ".join(unicodedata.normalize("NFC", visible).split()) or None
    if isinstance(label, int | float | np.integer | np.floating) and float(label).is_integer():
        return str(int(label))
    return None if pd.isna(label) else label
