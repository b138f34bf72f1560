"""One regression for each column of a matrix of responses."""

from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from hellingerpm.batch.driver import Batch, fit_batch
from hellingerpm.batch.result import BatchFit
from hellingerpm.data.rows import read_matrix
from hellingerpm.data.tables import find_complete_rows, read_row_values
from hellingerpm.model import Model
from hellingerpm.numerics.compilation import Array
from hellingerpm.numerics.validation import warn_user
from hellingerpm.results.trees import make_obs_coordinate


def fit_responses(
    X: Any, Y: Any, family: Any = "normal", *, progressbar: bool = True, **row_values: Any
) -> BatchFit:
    """Fit one model to each column of `Y`, as ``Model.from_arrays(X, y).fit()`` does.

    Small normal regressions are solved together, which is much faster than a loop.

    Parameters
    ----------
    X : array or DataFrame of shape (rows, columns)
        Used as given: no intercept is added.
    Y : array or DataFrame of shape (rows, responses)
        A missing value drops its row from that response's fit only.
    family : str, default "normal"
    progressbar : bool, default True
    **row_values
        A number or a numeric vector for keywords of `Model.from_arrays`, such as `offset`.

    Returns
    -------
    BatchFit
        Its `params`, `se`, `converged` and `failure` have the dimension `response`. A response
        that fails is marked with its cause, and the others are fitted.
    """
    predictors, design, design_labels = read_matrix(X, "X")
    columns, responses, response_labels = read_matrix(Y, "Y", is_design=False)
    labels, row_count = response_labels if design_labels is None else design_labels, len(design)
    positions = pd.Series(np.arange(len(responses)), response_labels)
    positions = positions.to_numpy() if response_labels is None else positions
    responses = responses[read_row_values(positions, "Y", row_count, labels).astype(int)].T
    options: dict[str, Any] = {
        name: read_row_values(value, name, row_count, labels) if np.ndim(value) else value
        for name, value in row_values.items()
        if value is not None
    }
    obs = pd.RangeIndex(row_count) if labels is None else labels
    vectors = {name: value for name, value in options.items() if np.ndim(value)}
    inputs = dict(zip(predictors.terms, design.T)) | vectors
    is_complete = find_complete_rows({k: np.isnan(values) for k, values in inputs.items()}, obs)
    is_complete &= options.get("freq_weights", 1) != 0
    if missing_count := np.isnan(responses[:, is_complete]).sum():
        warn_user(f"Y has {missing_count:,} missing values. Each is dropped from its own fit.")
    rows = [np.flatnonzero(is_complete & ~np.isnan(y)) for y in responses]
    names = pd.Index(columns.terms if columns.has_names else range(len(rows)), name="response")

    def build_model(index: int) -> Model:
        own = rows[index]
        own_options = options | {name: values[own] for name, values in vectors.items()}
        table = pd.DataFrame(design[own], obs[own], predictors.terms)
        return Model.from_arrays(table, responses[index, own], family, **own_options)

    def label_weights(weights: Array) -> xr.DataArray:
        coords = {"response": names, "obs": make_obs_coordinate(obs)}
        return xr.DataArray(weights, coords, tuple(coords), "weight")

    is_plain = not options and isinstance(family, str) and family == "normal"
    batch = Batch(names, predictors.terms, design, responses, rows, build_model, is_plain)
    return fit_batch(batch, label_weights, progressbar)
