"""The observed variables of a PyMC model at new values of its `pm.Data`."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import pymc as pm
import xarray as xr
from pymc.distributions.shape_utils import change_dist_size
from pytensor.compile import SharedVariable

from hellingerpm.data.tables import as_table, get_column_names
from hellingerpm.numerics.compilation import Array
from hellingerpm.pymc_models.fitting.parsed_model import ParsedModel
from hellingerpm.pymc_models.fitting.problem import MAX_CHUNK_ENTRIES
from hellingerpm.pymc_models.graph.observed import ObservedVariable
from hellingerpm.pymc_models.graph.parameters import ModelParameters
from hellingerpm.pymc_models.graph.row_distribution import compute_batch_shapes
from hellingerpm.pymc_models.graph.structure import (
    copy_model,
    find_index_variables,
    get_distribution_parameters,
)
from hellingerpm.pymc_models.labels import label_rows
from hellingerpm.results.trees import make_obs_coordinate


class PredictionVariables(NamedTuple):
    """The variables to predict, and a label for each of their rows."""

    observed: list[ObservedVariable]
    labels: pd.Index
    is_fitted_data: bool

    def mask_incomplete_rows[T: (xr.Dataset, xr.DataArray)](self, predictions: T) -> T:
        """Drop the fitted rows that lack a predictor, or give NaN for new ones that do."""
        is_complete = np.concatenate([variable.is_complete.ravel() for variable in self.observed])
        if is_complete.all():
            return predictions
        if self.is_fitted_data:
            return predictions.isel(obs=is_complete)
        return predictions.where(xr.DataArray(is_complete, dims="obs"))

    def compute_mean(self, theta: Array) -> Array:
        """Return the expected responses, of shape (batch, rows)."""
        chunk_size = max(MAX_CHUNK_ENTRIES // len(self.labels), 1)
        chunks = np.split(theta, range(chunk_size, len(theta), chunk_size))
        return np.block(
            [[v.compute_mean(c, np.arange(v.data.size)) for v in self.observed] for c in chunks]
        )


def build_prediction_variables(parsed: ParsedModel, data: Any) -> PredictionVariables:
    """Return the variables at `data`, given by the names of `pm.Data`; or at the fitted data."""
    model, observed = parsed.model, parsed.observed
    index = data.index if isinstance(data, pd.DataFrame) else None
    if data is not None:
        for name in parsed.observed_masks:
            raise ValueError(
                f"PyMC fixes the shape of {name!r}, since some of its values are missing. "
                "Drop those rows to predict at new data."
            )
        model, data = copy_model(model), _read_named_arrays(model, data)
        _set_data(model, data)
        try:
            parameters = ModelParameters(model)
            observed = [_resize_variable(parameters, variable) for variable in parsed.observed]
        except (ValueError, IndexError, AssertionError) as error:
            raise ValueError(
                f"The model cannot be evaluated at the new {', '.join(map(repr, data))}. Give "
                f"every pm.Data that has one value per row, and only fitted groups. ({error})"
            ) from error
        for variable, new_shape, fitted_shape in zip(
            parameters.variables, parameters.shapes, parsed.parameters.shapes
        ):
            if new_shape != fitted_shape:
                raise ValueError(f"The new data change the shape of {variable.name!r}.")
    labels = label_rows(model, {v.name: v.shape for v in observed}, parsed.observed_masks)
    if index is not None and [variable.shape for variable in observed] == [index.shape]:
        labels = make_obs_coordinate(index)
    return PredictionVariables(observed, labels, is_fitted_data=data is None)


def _read_named_arrays(model: pm.Model, data: Any) -> Mapping[str, Any]:
    """Return a dict unchanged; or those columns of a table that are named after `pm.Data`."""
    if isinstance(data, Mapping) and not isinstance(data, xr.Dataset):
        return data
    table, data_names = as_table(data), {variable.name for variable in model.data_vars}
    names = get_column_names(table)
    return {name: table[name] for name in [name for name in names if name in data_names] or names}


def _set_data(model: pm.Model, data: Mapping[str, Any]) -> None:
    containers = {v.name: v for v in model.data_vars if isinstance(v, SharedVariable)}
    indices = find_index_variables(model)
    for name in data:
        if name not in containers:
            names = ", ".join(containers) or "none"
            raise ValueError(f"data has {name!r}, but the model's pm.Data are: {names}.")
        variable = containers[name]
        try:
            values = np.array(data[name], dtype=np.float64)
        except TypeError, ValueError:
            raise TypeError(f"data[{name!r}] must be an array of numbers.") from None
        if values.ndim != variable.ndim or not values.size:
            raise ValueError(f"data[{name!r}] must be non-empty and have {variable.ndim} axes.")
        if not variable.dtype.startswith("float") and not (values == np.round(values)).all():
            raise ValueError(f"data[{name!r}] must be integers, as the fitted values are.")
        # pandas encodes an unknown category as -1, which would select the last group.
        if variable in indices and values.min() < 0 <= variable.get_value().min():
            raise ValueError(f"data[{name!r}] has a negative index. Give only fitted groups.")
        variable.set_value(values.astype(variable.dtype))
        for dim, length in zip(model.named_vars_to_dims.get(name, ()), values.shape):
            if isinstance(model.dim_lengths.get(dim), SharedVariable):
                model.dim_lengths[dim].set_value(length)
            if not any(dim in model.named_vars_to_dims.get(v.name, ()) for v in model.free_RVs):
                # The fitted labels belong to other rows.
                labels = data[name].index if isinstance(data[name], pd.Series) else range(length)
                if values.ndim == 1 or len(model.coords.get(dim) or ()) != length:
                    model.coords[dim] = tuple(labels)


def _resize_variable(parameters: ModelParameters, fitted: ObservedVariable) -> ObservedVariable:
    """Return an observed variable in the shape of its parameters, whatever its declared shape."""
    variable = parameters.model[fitted.name]
    arguments, core_ndims = zip(*get_distribution_parameters(variable))
    shapes = compute_batch_shapes(parameters, parameters.replace_rvs(arguments), core_ndims)
    shape = list(np.broadcast_shapes((1,) * len(fitted.shape), *shapes))
    patterns = [a.type.broadcastable[: a.ndim - ndim] for a, ndim in zip(arguments, core_ndims)]
    for axis in range(-len(shape), 0):
        # An axis along which all parameters broadcast keeps its fitted length.
        if all(len(pattern) < -axis or pattern[axis] for pattern in patterns):
            shape[axis] = fitted.shape[axis]
    variable = change_dist_size(variable, tuple(shape))
    return ObservedVariable(parameters, fitted.name, variable, np.zeros(shape))
