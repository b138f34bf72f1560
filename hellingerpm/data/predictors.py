"""Design matrices for new data: the interface, and those of arrays and of samples."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from hellingerpm.data.limits import MAX_COLUMNS
from hellingerpm.data.tables import as_frame, as_numbers, get_row_labels, is_table, require_columns
from hellingerpm.numerics.compilation import Array


class Predictors(ABC):
    """Builds the design matrix of new data, as it was built for the fitted data."""

    terms: list[str]

    def describe(self) -> dict[str, str]:
        """Return header fields for a repr or a summary, by name."""
        return {}

    def get_term_columns(self) -> dict[str, list[int]]:
        """Return the design columns of each term, by its name."""
        return {name: [index] for index, name in enumerate(self.terms)}

    def build_table(self) -> pd.DataFrame:
        """Return the untransformed inputs of the fitted rows, if they are kept."""
        return pd.DataFrame()

    @abstractmethod
    def build_design(
        self, data: Any, extra_columns: Collection[str] = ()
    ) -> tuple[Array, pd.Index, pd.DataFrame | None]:
        """Return the matrix, the row labels, and any table, which includes `extra_columns`.

        The matrix has NaN in incomplete rows.
        """


class ArrayPredictors(Predictors):
    """Columns that are used as they are given."""

    def __init__(self, terms: list[str], has_names: bool) -> None:
        self.terms, self.has_names = terms, has_names

    def build_design(
        self, data: Any, extra_columns: Collection[str] = ()
    ) -> tuple[Array, pd.Index, pd.DataFrame | None]:
        """Return new columns, matched by name if both they and the fitted ones have names."""
        if isinstance(data, xr.DataArray) and data.ndim == 2 and data.dims[1] in data.indexes:
            data = data.to_pandas()
        elif isinstance(data, pd.Series) and set(self.terms) <= set(
            map(str, data.index[:MAX_COLUMNS])
        ):
            data = data.to_frame().T
        if is_table(data):
            data = as_frame(data).rename(columns=str)
            if self.has_names or set(self.terms) <= set(data.columns):
                require_columns([t for t in self.terms if t not in data], list(data.columns))
                data = data[self.terms]
        X = as_numbers(data, "data")
        X = X.reshape(-1, 1) if len(self.terms) == 1 and X.ndim < 2 else np.atleast_2d(X)
        if X.ndim != 2 or X.shape[1] != len(self.terms):
            raise ValueError(f"data needs {len(self.terms)} columns; got shape {X.shape}.")
        labels = get_row_labels(data)
        return X, pd.RangeIndex(len(X)) if labels is None or len(labels) != len(X) else labels, None


class ConstantPredictor(Predictors):
    """The design of a sample."""

    terms = ["Intercept"]

    def build_design(
        self, data: Any, extra_columns: Collection[str] = ()
    ) -> tuple[Array, pd.Index, pd.DataFrame | None]:
        """Return a one for each row of a table, or each value of a vector."""
        if not isinstance(data, Mapping) and np.ndim(data) == 1:
            labels = get_row_labels(data)
            data = pd.DataFrame(index=range(len(data)) if labels is None else labels)
        frame = as_frame(data)
        return np.ones((len(frame), 1)), frame.index, frame
