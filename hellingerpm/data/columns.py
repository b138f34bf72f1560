"""The columns that a formula uses, as numbers or as factors."""

import re
from dataclasses import dataclass
from typing import Any, NamedTuple
from unicodedata import normalize

import numpy as np
import pandas as pd

from hellingerpm.data.limits import MAX_COLUMNS
from hellingerpm.data.tables import (
    DATE_KINDS,
    as_dates,
    as_numbers,
    find_non_numeric_cell,
    format_cell,
    format_labels,
)
from hellingerpm.numerics.compilation import Array

_MISPARSED_PATTERNS = {
    "dates": re.compile(r"\s*\d{1,4}([-/.])\d{1,2}\1\d{1,4}([ T].*)?"),
    "numbers": re.compile(
        r"\s*[-+−(]?[$€£]?\s*(\d[\d.,'\s]*|[.,]\d+)([eE][-+]?\d+)?\s*[%$€£)]?\s*"
    ),
}
_ZERO_WIDTH = re.compile("[\N{ZERO WIDTH SPACE}\N{ZERO WIDTH NO-BREAK SPACE}]")


class Factor(NamedTuple):
    """Each row's index into `levels`. Much cheaper to construct than a pandas Categorical."""

    codes: Array
    levels: list[Any]


type Column = Array | Factor
type SeriesByName = dict[str, pd.Series]


@dataclass(frozen=True, eq=False)
class ColumnType:
    """How a column was read for the fit. New data are read in the same way.

    Attributes
    ----------
    kind
        "number", "factor", "date" or "duration".
    levels
        The levels of a factor.
    zone
        The time zone of a date column; also assumed for new dates that have none.
    native_dtype
        The type that formula expressions see, if it is not float64: bool, int64, or a factor's
        CategoricalDtype or object.
    """

    name: str
    kind: str
    levels: list[Any] | None = None
    zone: Any = None
    native_dtype: Any = None

    def read(self, column: pd.Series) -> Column:
        """Convert new values, none of them missing, to the fitted type."""
        if self.levels is not None:
            codes, observed_levels = _factorize(column)
            level_indices = {level: index for index, level in enumerate(self.levels)}
            if unknown := [level for level in observed_levels if level not in level_indices]:
                raise ValueError(
                    f"Column {self.name!r} has levels that the model was not fitted to: "
                    f"{_format_levels(unknown)}. Fitted levels: {_format_levels(self.levels)}."
                )
            return Factor(
                np.array([level_indices[level] for level in observed_levels])[codes], self.levels
            )
        if self.kind == "date":
            column = self.read_dates(column)
        elif (kind := _infer_kind(column)) not in (self.kind, "factor"):
            raise TypeError(f"Column {self.name!r} must hold {self.kind}s, not {kind}s.")
        return as_numbers(column, f"Column {self.name!r}")

    def restore(self, converted: Column) -> pd.Series:
        """Invert `read`. A factor becomes a categorical, and integers remain floats."""
        if isinstance(converted, Factor):
            levels = pd.Index(converted.levels, tupleize_cols=False)
            return pd.Series(pd.Categorical.from_codes(converted.codes, levels))
        if self.kind == "number":
            return pd.Series(converted, dtype=bool if self.native_dtype == np.dtype(bool) else None)
        durations = pd.Series(np.round(converted * 1e6).astype("timedelta64[us]"))
        if self.kind == "duration":
            return durations
        return (pd.Timestamp("1970-01-01", tz="UTC") + durations).dt.tz_convert(self.zone)

    def is_float_exact(self, converted: Column) -> bool:
        """Return whether arithmetic on `converted` agrees with arithmetic on the original type."""
        if self.native_dtype is None:
            return not isinstance(converted, Factor)
        return self.native_dtype.kind == "i" and np.abs(converted).max() < 2**53

    def read_native(self, column: pd.Series, converted: Column) -> pd.Series:
        """Return `column` in `native_dtype`, given the result of `read`.

        New values that the type cannot represent, such as 0.5 for an integer, remain floats.
        """
        if isinstance(converted, Factor):
            levels = pd.Series(converted.levels, dtype=self.native_dtype)
            return levels.take(converted.codes).reset_index(drop=True)
        with np.errstate(invalid="ignore"):
            values = converted.astype(self.native_dtype)
        if not (values == converted).all():
            return pd.Series(converted)
        # The floats have lost the last digits of any integer beyond 2**53.
        return pd.Series(column.to_numpy(self.native_dtype))

    def read_dates(self, column: pd.Series) -> pd.Series:
        """Return dates, or their text in ISO 8601, in the fitted time zone."""
        try:
            if _infer_kind(column) in ("number", "duration"):
                raise ValueError
            dates = as_dates(column)
        except ValueError:
            parsed = pd.to_datetime(column.astype(str), format="ISO8601", errors="coerce", utc=True)
            raise TypeError(
                f"Column {self.name!r} must hold dates, such as '2024-01-31'; "
                f"got {format_cell(column, int(np.argmax(parsed.isna())))}."
            ) from None
        return (dates.dt.tz_convert if dates.dt.tz else dates.dt.tz_localize)(self.zone)


def infer_column(column: pd.Series, name: str, declared_factor: bool) -> tuple[ColumnType, Column]:
    """Infer the type of a column with no missing values, and convert it."""
    kind = "factor" if declared_factor else _infer_kind(column)
    if kind != "factor":
        zone = as_dates(column).dt.tz if kind == "date" else None
        column_type = ColumnType(name, kind, zone=zone, native_dtype=_infer_native_dtype(column))
        return column_type, as_numbers(column, f"Column {name!r}")
    codes, observed_levels = _factorize(column)
    if isinstance(column.dtype, pd.CategoricalDtype):
        order = np.argsort(column.dtype.categories.get_indexer(observed_levels))
    else:
        # Numbers come before text, if there are both.
        keys = [(isinstance(level, str), level) for level in observed_levels]
        order = np.array(sorted(range(len(observed_levels)), key=keys.__getitem__))
    factor = Factor(order.argsort()[codes], [observed_levels[k] for k in order])
    if declared_factor:
        return ColumnType(name, kind, factor.levels), factor
    if isinstance(column.dtype, pd.CategoricalDtype):
        return ColumnType(name, kind, factor.levels, native_dtype=column.dtype), factor
    _reject_misparsed_text(column, factor, name)
    return ColumnType(name, kind, factor.levels, native_dtype=np.dtype(object)), factor


def _infer_native_dtype(column: pd.Series) -> np.dtype | None:
    """Return bool or int64 for a column of booleans or integers, and otherwise None."""
    kind = pd.api.types.infer_dtype(column) if column.dtype == object else column.dtype.kind
    if kind in ("b", "boolean"):
        return np.dtype(bool)
    return np.dtype(np.int64) if kind in ("i", "u", "integer") else None


def _factorize(column: pd.Series) -> tuple[Array, list[Any]]:
    codes, observed_levels = column.array.factorize()
    return codes, observed_levels.tolist()


def check_levels(factor: Factor, name: str) -> None:
    """Raise a ValueError if a factor has one level, or too many to estimate."""
    level_count = len(factor.levels)
    if level_count > min(MAX_COLUMNS, max(len(factor.codes) - 1, 2)):
        raise ValueError(
            f"Column {name!r} is a factor with {level_count:,} levels in {len(factor.codes):,} "
            f"rows: too many. The limit is {MAX_COLUMNS:,}, and fewer than the rows. "
            "absorb= takes a factor with more levels."
        )
    if level_count == 1:
        raise ValueError(f"Column {name!r} has one level only, so it has no effect. Drop it.")


def _infer_kind(column: pd.Series) -> str:
    if column.dtype.kind in "fiub":
        return "number"
    kind = pd.api.types.infer_dtype(column)
    if kind in ("string", "categorical", "bytes"):
        return "factor"
    if kind in DATE_KINDS or column.dtype.kind == "M":
        return "date"
    return "duration" if kind.startswith("timedelta") or column.dtype.kind == "m" else "number"


def _reject_misparsed_text(column: pd.Series, factor: Factor, name: str) -> None:
    """Raise a ValueError if a text column looks like a parsing error and not like a factor."""
    levels = [str(level) for level in factor.levels[: MAX_COLUMNS + 1]]
    counts = np.bincount(factor.codes)[: len(levels)]
    advice = f"or write C({name if name.isidentifier() else f'`{name}`'}) if it is a factor."
    for kind, pattern in _MISPARSED_PATTERNS.items():
        matches = np.array([bool(pattern.fullmatch(level)) for level in levels])
        if counts @ matches > counts.sum() / 2:
            is_match = np.array([bool(pattern.fullmatch(str(level))) for level in factor.levels])
            index = None if is_match.all() else int(is_match[factor.codes].argmin())
            if index is None and kind == "numbers":
                index = find_non_numeric_cell(column)
            other_cell = "" if index is None else f", beside {format_cell(column, index)}"
            raise ValueError(
                f"Column {name!r} holds {kind} as text, such as {levels[matches.argmax()]!r}"
                f"{other_cell}. Convert it to {kind}, {advice}"
            )
    if len(levels) > max(len(factor.codes) / 2, 10):
        raise ValueError(
            f"Column {name!r} holds text that differs in most rows, such as {levels[0]!r}. "
            f"Convert it to numbers, {advice}"
        )
    spellings: dict[str, str] = {}
    for level in levels:
        normalized = " ".join(_ZERO_WIDTH.sub("", normalize("NFKC", level)).split()).rstrip(".")
        # The case of a short code, such as a genotype, is significant.
        first_spelling = spellings.setdefault(
            normalized.casefold() if len(normalized) > 2 else normalized, level
        )
        if first_spelling != level:
            indices = [np.argmax(factor.codes == levels.index(s)) for s in (first_spelling, level)]
            labels = " and ".join(map(repr, column.index[indices].tolist()))
            raise ValueError(
                f"Column {name!r} has levels that differ only in spelling: {first_spelling!a} "
                f"and {level!a}, first in rows {labels}. Merge them, {advice}"
            )


def _format_levels(levels: list[Any]) -> str:
    return format_labels([repr(level) for level in levels], 10)
