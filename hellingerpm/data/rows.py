"""The validated data of a regression or a sample, from a formula or from arrays."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
import xarray as xr

from hellingerpm.data.cluster_labels import CLUSTER_INPUTS, read_cluster_codes
from hellingerpm.data.dispersion import (
    DispersionData,
    bind_dispersion_formula,
    fit_dispersion_data,
    read_column_dispersion,
)
from hellingerpm.data.limits import check_column_count
from hellingerpm.data.predictors import ArrayPredictors, ConstantPredictor, Predictors
from hellingerpm.data.tables import (
    as_frame,
    as_numbers,
    as_table,
    find_complete_rows,
    find_missing,
    get_row_labels,
    is_table,
    read_row_values,
    require_rows,
)
from hellingerpm.numerics.compilation import Array

if TYPE_CHECKING:
    from hellingerpm.data.formula import FormulaPredictors


@dataclass(frozen=True, eq=False)
class ModelData:
    """Complete, finite rows whose frequency is above zero.

    Attributes
    ----------
    row_values
        One value per row for each of `sigma`, `offset`, `trials` and the weights that was given.
    dispersion
        The terms of the `dispersion_formula`, if there is one.
    response_levels
        If `y` holds the codes of categories, the level of each code.
    """

    title: str
    response: str
    predictors: Predictors
    X: Array
    y: Array
    labels: pd.Index
    row_values: dict[str, Array]
    dispersion: DispersionData | None = None
    response_levels: Sequence[Any] = ()

    @property
    def cluster_codes(self) -> list[Array]:
        """A number for each row's label, for each cluster variable."""
        return [self.row_values[name] for name in CLUSTER_INPUTS if name in self.row_values]


def read_formula_data(
    formula: str,
    data: Any,
    context: Mapping[str, Any],
    row_inputs: Mapping[str, Any],
    dispersion_formula: str | None = None,
) -> ModelData:
    """Evaluate a formula, and any formula for the dispersion, on a table."""
    # Imported on first use: formulaic loads slowly, and a fit from arrays does not need it.
    from hellingerpm.data.formula import FormulaPredictors

    if not isinstance(formula, str):
        raise TypeError(f'formula must be a string such as "y ~ x"; got {type(formula).__name__}.')
    table = as_table(data)
    column_names = [value for value in row_inputs.values() if isinstance(value, str)]
    predictors = FormulaPredictors(formula, table, context, column_names)
    required_columns = [*predictors.keys.values(), *column_names]
    if dispersion_formula is None:
        frame = as_frame(table, required_columns=required_columns)
        return evaluate_formula(formula, predictors, frame, row_inputs, {})[0]
    dispersion_predictors = bind_dispersion_formula(
        dispersion_formula, formula.partition("~")[0], table, context, column_names
    )
    required_columns += dispersion_predictors.keys.values()
    frame = as_frame(table, required_columns=required_columns)
    series = dispersion_predictors.select_columns(frame)
    rows, keep = evaluate_formula(formula, predictors, frame, row_inputs, series)
    if keep is not None:
        series = {name: column[keep] for name, column in series.items()}
    dispersion = fit_dispersion_data(dispersion_formula, dispersion_predictors, series, rows.labels)
    return replace(rows, dispersion=dispersion)


def add_column_dispersion(rows: ModelData, dispersion_formula: str | None) -> ModelData:
    """Return the data with a formula for the dispersion in the names of the design's columns."""
    if dispersion_formula is None:
        return rows
    dispersion = read_column_dispersion(dispersion_formula, rows.predictors, rows.X, rows.labels)
    return replace(rows, dispersion=dispersion)


def evaluate_formula(
    title: str,
    predictors: FormulaPredictors,
    frame: pd.DataFrame,
    row_inputs: Mapping[str, Any],
    other_columns: Mapping[str, pd.Series],
) -> tuple[ModelData, Array | None]:
    """Fit `predictors` to the complete rows, and return their data and mask (None for all rows).

    A missing value in `other_columns` also drops its row.
    """
    labels, series = frame.index, predictors.select_columns(frame)
    row_values = _read_row_inputs(row_inputs, len(frame), labels, frame)
    missing = {
        name: mask
        for name, column in {**series, **other_columns}.items()
        if (mask := find_missing(column)).any()
    }
    keep = _select_rows(missing, row_values, labels)
    if keep is not None:
        series, labels = {name: column[keep] for name, column in series.items()}, labels[keep]
        row_values = {name: values[keep] for name, values in row_values.items()}
    X, y, response = predictors.fit_design(series, len(labels))
    return _require_finite(ModelData(title, response, predictors, X, y, labels, row_values)), keep


def read_array_data(X: Any, y: Any, row_inputs: Mapping[str, Any]) -> ModelData:
    """Read a design matrix and a response, without adding an intercept."""
    predictors, matrix, labels = read_matrix(X, "X")
    return _build_model_data(
        "y ~ X", predictors, matrix, y, get_row_labels(y) if labels is None else labels, row_inputs
    )


def read_multivariate_data(y: Any, row_inputs: Mapping[str, Any]) -> ModelData:
    """Read a sample of several variables as the columns `X`, with a response of zeros."""
    predictors, matrix, labels = read_matrix(y, "y", is_design=False)
    return _build_model_data(
        "sample", predictors, matrix, np.zeros(len(matrix)), labels, row_inputs
    )


def read_matrix(
    X: Any, name: str, is_design: bool = True
) -> tuple[ArrayPredictors, Array, pd.Index | None]:
    """Return a matrix's column names, its values and any row labels."""
    if is_table(X):
        X = as_frame(X, name)
    if is_design and getattr(X, "ndim", None) == 2:
        # Before the conversion, which makes a sparse matrix dense.
        check_column_count(X.shape[1])
    matrix = as_numbers(X, name)
    matrix = matrix[:, None] if matrix.ndim == 1 else matrix
    if matrix.ndim != 2 or not matrix.shape[1]:
        raise ValueError(f"{name} must have shape (rows, columns); got {matrix.shape}.")
    names = _get_term_names(X)
    terms = names or [f"{name.lower()}{j}" for j in range(matrix.shape[1])]
    if len(set(terms)) < len(terms):
        duplicate = next(term for term in terms if terms.count(term) > 1)
        raise ValueError(f"{name} has more than one column named {duplicate!r}.")
    return ArrayPredictors(terms, names is not None), matrix, get_row_labels(X)


def read_sample_data(y: Any, row_inputs: Mapping[str, Any]) -> ModelData:
    """Read a sample as the response of a constant."""
    if is_table(y):
        y = as_frame(y, "y")
    numbers = as_numbers(y, "y")
    if numbers.ndim == 0 or numbers.shape[1:] not in ((), (1,)):
        raise ValueError(
            f"y must be a vector; got shape {numbers.shape}. "
            'For several columns use family="mvnormal".'
        )
    return _build_model_data(
        "sample", ConstantPredictor(), np.ones((len(numbers), 1)), y, get_row_labels(y), row_inputs
    )


def _get_term_names(X: Any) -> list[str] | None:
    if isinstance(X, pd.DataFrame):
        return [str(name) for name in X.columns]
    if isinstance(X, pd.Series) and X.name is not None:
        return [str(X.name)]
    if isinstance(X, xr.DataArray) and X.ndim == 2 and X.dims[1] in X.indexes:
        return [str(name) for name in X.indexes[X.dims[1]]]
    return None


def _build_model_data(
    title: str,
    predictors: Predictors,
    X: Array,
    y: Any,
    labels: pd.Index | None,
    row_inputs: Mapping[str, Any],
) -> ModelData:
    row_count = len(X)
    if np.isscalar(y) or y is None:
        raise ValueError(f"y needs one value for each of {row_count} rows; got {y!r}.")
    response = str(getattr(y, "name", None) or "y")
    y = read_row_values(y, "y", row_count, labels)
    row_values = _read_row_inputs(row_inputs, row_count, labels, None)
    labels = pd.RangeIndex(row_count) if labels is None else labels
    missing = {}
    if not (_is_all_finite(X) and _is_all_finite(y)):
        missing = {response: np.isnan(y)} | dict(zip(predictors.terms, np.isnan(X).T))
    keep = _select_rows(missing, row_values, labels)
    if keep is not None:
        X, y, labels = X[keep], y[keep], labels[keep]
        row_values = {name: values[keep] for name, values in row_values.items()}
    rows = ModelData(title, response, predictors, X, y, labels, row_values)
    return _require_finite(rows) if missing or row_values else rows


def _read_row_inputs(
    row_inputs: Mapping[str, Any],
    row_count: int,
    labels: pd.Index | None,
    frame: pd.DataFrame | None,
) -> dict[str, Array]:
    return {
        name: read_cluster_codes(value, row_count, labels, frame)
        if name in CLUSTER_INPUTS
        else read_row_values(value, name, row_count, labels, frame)
        for name, value in row_inputs.items()
    }


def _is_all_finite(values: Array) -> bool:
    return bool(np.isfinite(values).all())


def _select_rows(
    missing: dict[str, Array], row_values: Mapping[str, Array], labels: pd.Index
) -> Array | None:
    """Return a mask of the rows to fit, or None for all. Zero weights cause no warning."""
    if not len(labels):
        raise ValueError("The data have no rows.")
    if not missing and not row_values:
        return None
    missing = missing | {name: np.isnan(values) for name, values in row_values.items()}
    has_weight = np.ones(len(labels), dtype=bool)
    if "freq_weights" in row_values:
        counts = np.nan_to_num(row_values["freq_weights"], nan=1.0, posinf=-1.0)
        is_integer = (counts >= 0) & (counts == np.round(counts))
        require_rows(
            is_integer, labels, "freq_weights count rows, but are not whole numbers of 0 or more"
        )
        has_weight = counts > 0
        if not has_weight.any():
            raise ValueError("freq_weights are zero in every row.")
    keep = has_weight & find_complete_rows(
        {name: mask & has_weight for name, mask in missing.items()}, labels
    )
    return None if keep.all() else keep


def _require_finite(rows: ModelData) -> ModelData:
    columns = {rows.response: rows.y, **rows.row_values}
    if not _is_all_finite(rows.X):
        columns |= dict(zip(rows.predictors.terms, rows.X.T))
    for name, values in columns.items():
        require_rows(np.isfinite(values), rows.labels, f"{name!r} is infinite or undefined")
    return rows
