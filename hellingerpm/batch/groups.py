"""One regression for each group of a table's rows."""

import sys
from collections import ChainMap
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from hellingerpm.batch.driver import Batch, fit_batch
from hellingerpm.batch.result import BatchFit
from hellingerpm.data.cluster_labels import split_cluster_variables
from hellingerpm.data.dispersion import bind_dispersion_formula
from hellingerpm.data.formula import FormulaPredictors, get_column
from hellingerpm.data.tables import (
    align_vector,
    as_frame,
    as_numbers,
    as_table,
    find_complete_rows,
    find_missing,
    get_column_names,
    get_index_names,
    require_columns,
)
from hellingerpm.mixed.syntax import has_group_terms
from hellingerpm.model import Model
from hellingerpm.numerics.compilation import Array
from hellingerpm.results.trees import make_obs_coordinate

# The keywords of `Model`, besides `cluster`, that name a column or hold a value for each row.
_ROW_KEYWORDS = (
    "sigma", "freq_weights", "offset", "trials", "precision_weights", "sampling_weights",
)  # fmt: skip


def fit_groups(
    formula: str, data: Any, by: str, *, progressbar: bool = True, **model_options: Any
) -> BatchFit:
    """Fit one model to each group of rows, as ``Model(formula, group).fit()`` does.

    Small normal regressions are solved together, which is much faster than a loop.

    Parameters
    ----------
    formula : str
        As for `Model`, without group terms.
    data : pandas or Polars DataFrame, xarray.Dataset or dict
    by : str
        The column or index level that holds each row's group.
    progressbar : bool, default True
    **model_options
        Other keywords of `Model`, such as `family` or `offset`.

    Returns
    -------
    BatchFit
        Its `params`, `se`, `converged` and `failure` have a dimension named `by`, with the groups
        in sorted order. A group that fails is marked with its cause, and the others are fitted.
    """
    if not isinstance(formula, str) or has_group_terms(formula):
        raise ValueError(f"formula must be a string without group terms; got {formula!r}.")
    if not isinstance(by, str):
        raise TypeError(f"by must be the name of one column; got {type(by).__name__}.")
    caller, table = sys._getframe(1), as_table(data)
    context = ChainMap(caller.f_locals, caller.f_globals)
    available = [*get_index_names(table), *get_column_names(table)]
    options = {name: value for name, value in model_options.items() if value is not None}
    row_inputs = {name: options[name] for name in _ROW_KEYWORDS if name in options}
    clusters = split_cluster_variables(options.pop("cluster", None))
    row_inputs |= clusters
    names = [by, *(value for value in row_inputs.values() if isinstance(value, str))]
    require_columns([name for name in names if name not in available], available)
    predictors = FormulaPredictors(formula, table, context, names)
    if "dispersion_formula" in options:
        names += bind_dispersion_formula(
            options["dispersion_formula"], formula.partition("~")[0], table, context, names
        ).keys.values()
    frame = as_frame(table, required_columns=[*predictors.keys.values(), *names])

    series = predictors.select_columns(frame)
    others = {name: get_column(frame, name) for name in names}
    for name, value in row_inputs.items():
        if np.ndim(value):
            row_inputs[name] = f"{name} values"
            others[row_inputs[name]] = align_vector(value, name, frame.index)
    if clusters:
        options["cluster"] = [row_inputs.pop(name) for name in clusters]
    options |= row_inputs
    missing = {name: find_missing(column) for name, column in (series | others).items()}
    is_complete = find_complete_rows(missing, frame.index)
    if isinstance(frequency_name := options.get("freq_weights"), str):
        is_complete &= as_numbers(others[frequency_name], "freq_weights") != 0
    complete = np.flatnonzero(is_complete)
    columns = {name: column.array[complete] for name, column in (series | others).items()}
    # Index levels that the formula uses are among the columns.
    rows = pd.DataFrame(columns, frame.index[complete].to_flat_index().rename(None))
    X, y, _ = predictors.fit_design({name: rows[name] for name in series}, len(rows))

    codes, labels = pd.factorize(others[by].mask(missing[by]), sort=True)
    order, sizes = (
        codes[complete].argsort(kind="stable"),
        np.bincount(codes[complete], None, len(labels)),
    )
    groups = np.split(order, sizes.cumsum()[:-1])
    # The dot would otherwise include `by` in each group's formula.
    group_table = rows if by in series or by in names[1:] else rows.drop(columns=by)

    def build_model(index: int) -> Model:
        group = group_table.take(groups[index])
        model = Model(formula, group, **options, _context=context)
        _check_reference_levels(model, predictors.terms, X[groups[index]])
        return model

    def label_weights(weights: Array) -> xr.DataArray:
        padded = np.full(len(frame), np.nan)
        padded[complete] = weights[0]
        return xr.DataArray(padded, {"obs": make_obs_coordinate(frame.index)}, "obs", "weight")

    # A transform with state, such as a spline's knots, is fitted to each group.
    is_stateless = predictors.simple_terms is not None or (
        predictors.is_rowwise and not predictors.spec.transform_state
    )
    is_plain = is_stateless and options in ({}, {"family": "normal"})
    index = pd.Index(np.asarray(labels) if labels.dtype == "category" else labels, name=by)
    batch = Batch(index, predictors.terms, X, y[None], groups, build_model, is_plain)
    return fit_batch(batch, label_weights, progressbar)


def _check_reference_levels(model: Model, terms: list[str], X: Array) -> None:
    """Raise a ValueError if the model omits a column that is not zero in the rows `X`."""
    own_terms = set(model.specification.layout.coords["term"])
    for term, is_used in zip(terms, X.any(axis=0)):
        if is_used and term not in own_terms:
            raise ValueError(f"The group has no row in the reference level of {term!r}.")
