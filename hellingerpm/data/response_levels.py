"""A binary or ordinal response, coded by the index of its level.

The `kind` of a response is "binary", "ordinal" or "number". Its categories are replaced by codes
before the data are read, and `attach_levels` then keeps those of the rows that are fitted.
"""

from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from hellingerpm.data.columns import Factor, infer_column
from hellingerpm.data.rows import ModelData
from hellingerpm.data.tables import (
    align_vector,
    as_frame,
    as_table,
    find_missing,
    format_labels,
    get_column_names,
    get_row_labels,
    is_table,
)


def encode_formula_response(formula: Any, data: Any, kind: str) -> tuple[Any, list[Any]]:
    """Return `data` with codes in place of a response column of categories, and their levels."""
    if kind == "number" or not isinstance(formula, str):
        return data, []
    name, table = formula.partition("~")[0].strip().strip("`"), as_table(data)
    if list(get_column_names(table)).count(name) != 1:
        return table, []
    codes, levels = _encode_column(as_frame(table, required_columns=[name])[name], name, kind)
    if codes is None:
        return table, []
    return as_frame(table).assign(**{name: codes}), levels


def encode_vector_response(y: Any, kind: str) -> tuple[Any, list[Any]]:
    """Return codes in place of a vector of categories, and their levels."""
    if kind == "number" or is_table(y) or np.ndim(y) != 1:
        return y, []
    labels, name = get_row_labels(y), getattr(y, "name", None) or "y"
    column = align_vector(y, "y", pd.RangeIndex(len(y)) if labels is None else labels)
    codes, levels = _encode_column(column, str(name), kind)
    if codes is None:
        return y, []
    return codes.to_numpy() if labels is None else codes.rename(name), levels


def _encode_column(column: pd.Series, name: str, kind: str) -> tuple[pd.Series | None, list[Any]]:
    """Return the codes, with NaN for missing values, and the levels; or None for numbers.

    Levels are in the order of a categorical, and otherwise sorted.
    """
    is_present = ~find_missing(column)
    if not is_present.any() or not isinstance(
        factor := infer_column(column[is_present], name, False)[1], Factor
    ):
        return None, []
    if kind == "ordinal" and not getattr(column.dtype, "ordered", False):
        raise ValueError(
            f"Under family='cumulative', the levels of {name!r} need an order, but "
            f"{_format_levels(factor.levels)} have none. Use numbers, or "
            "pandas.Categorical(values, categories, ordered=True)."
        )
    codes = np.full(len(column), np.nan)
    if kind == "binary" and set(factor.levels) <= {0, 1}:
        codes[is_present] = np.array(factor.levels, dtype=np.float64)[factor.codes]
        return pd.Series(codes, column.index), []
    codes[is_present] = factor.codes
    return pd.Series(codes, column.index), factor.levels


def attach_levels(rows: ModelData, levels: list[Any], kind: str) -> ModelData:
    """Return the data with the levels that occur in them, coded 0, 1, ... in order."""
    if kind != "ordinal" and not levels:
        return rows
    values, codes = np.unique(rows.y, return_inverse=True)
    numbers = [int(value) if value.is_integer() else value for value in values.tolist()]
    levels = [levels[int(number)] for number in numbers] if levels else numbers
    if kind == "binary" and len(levels) != 2:
        raise ValueError(
            f"Under family='bernoulli', {rows.response!r} must have two levels, but has "
            f"{len(levels):,}: {_format_levels(levels)}."
        )
    return replace(rows, y=codes.astype(np.float64), response_levels=levels)


def _format_levels(levels: list[Any]) -> str:
    return format_labels([repr(level) for level in levels], 10)
