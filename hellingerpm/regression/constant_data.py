"""The predictors of a regression, as the `constant_data` group that ``arviz.plot_lm`` reads."""

from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from hellingerpm.data.predictors import Predictors
from hellingerpm.data.tables import as_numbers
from hellingerpm.regression.problem import RegressionProblem
from hellingerpm.results.trees import as_storable_labels, make_obs_coordinate

_RESERVED_NAMES = ("obs", "chain", "draw")


def build_constant_data(
    problem: RegressionProblem, predictors: Predictors, obs: pd.Index, data: Any
) -> xr.Dataset:
    """Return the predictors of the rows `obs` that were fitted, or of `data` if it is not None.

    They are the formula's untransformed numeric columns, or the continuous columns of a design
    matrix.
    """
    # Imported on first use, because formulaic loads slowly.
    from hellingerpm.data.formula import FormulaPredictors, get_column

    inputs = {}
    if data is not None:
        X, labels, frame = predictors.build_design(data)
        obs = make_obs_coordinate(labels)
    if isinstance(predictors, FormulaPredictors):
        table = predictors.build_table()
        for name in predictors.inputs:
            column = table[name]
            if predictors.column_types[name].levels is None:
                if data is not None and frame is not None:
                    column = get_column(frame, predictors.keys.get(name, name))
                inputs[name] = np.array(as_numbers(column, name))
    else:
        indices = np.flatnonzero(problem.design.continuous)
        if data is None:
            columns = problem.undo_noise_scaling(
                np.linalg.inv(problem.design.basis).T[indices] @ problem.columns
            )
        else:
            columns = X.T[indices]
        inputs = {predictors.terms[index]: column for index, column in zip(indices, columns)}
    return xr.Dataset(
        {_make_variable_name(name): ("obs", column) for name, column in inputs.items()},
        {"obs": as_storable_labels(obs)} if inputs else {},
    )


def _make_variable_name(name: str) -> str:
    """Return a name that netCDF accepts: no slash, and a letter, digit or underscore first."""
    name = name.replace("/", "∕").strip()
    return name if name[:1].isalnum() and name not in _RESERVED_NAMES else f"_{name}"
