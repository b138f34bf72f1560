"""The user's names and coordinates for the parameters and rows of a PyMC model."""

from collections.abc import Mapping, Sequence
from itertools import product
from math import prod

import numpy as np
import pandas as pd
import pymc as pm
import xarray as xr
from pytensor.tensor import TensorVariable

from hellingerpm.data.tables import find_complete_rows
from hellingerpm.numerics.compilation import Array
from hellingerpm.pymc_models.fitting.parsed_model import ParsedModel
from hellingerpm.pymc_models.fitting.problem import MAX_CHUNK_ENTRIES
from hellingerpm.pymc_models.graph.missing_data import find_missing_data
from hellingerpm.pymc_models.graph.observed import ObservedVariable
from hellingerpm.results.layout import ParameterLayout, Variable
from hellingerpm.results.trees import as_storable_labels, make_obs_coordinate


def get_axis_labels(model: pm.Model, name: str, shape: tuple[int, ...]) -> dict[str, pd.Index]:
    """Return the labels of each axis of a variable, by the dimension names of `pymc.sample`."""
    dims = model.named_vars_to_dims.get(name) or (None,) * len(shape)
    axes: dict[str, pd.Index] = {}
    for k, (dim, length) in enumerate(zip(dims, shape)):
        labels = model.coords.get(dim)
        has_labels = labels is not None and len(labels) == length
        key = f"{name}_dim_{k}" if dim is None or dim in axes else dim
        axes[key] = pd.Index(labels, tupleize_cols=False) if has_labels else pd.RangeIndex(length)
    return axes


def build_dataset(
    model: pm.Model, arrays: Mapping[str, Array], leading_dims: tuple[str, ...] = ()
) -> xr.Dataset:
    """Return labeled copies of the `arrays` of some variables, whose first axes are given."""
    variables = {}
    for name, values in arrays.items():
        coords = {dim: np.arange(length) for dim, length in zip(leading_dims, values.shape)}
        axes = get_axis_labels(model, name, values.shape[len(leading_dims) :])
        coords |= {dim: as_storable_labels(labels) for dim, labels in axes.items()}
        variables[name] = xr.DataArray(values.copy(), coords, tuple(coords))
    return xr.Dataset(variables)


def evaluate_at_points(
    parsed: ParsedModel, outputs: Sequence[TensorVariable], theta: Array
) -> Array:
    """Return the flattened graphs `outputs` of the value variables, at each row of `theta`."""
    evaluate = parsed.parameters.build_function(outputs)
    chunk_size = max(MAX_CHUNK_ENTRIES // sum(array.size for array in parsed.data.values()), 1)
    return np.vstack(
        list(map(evaluate, np.split(theta, range(chunk_size, len(theta), chunk_size))))
    )


def read_draws(parsed: ParsedModel, draws: xr.Dataset) -> Array:
    """Return the coordinates of `draws`, of shape (chains * draws, size)."""
    values = []
    for name in (variable.name for variable in parsed.parameters.variables):
        if name not in draws:
            raise ValueError(f"The draws lack the model's parameter {name!r}.")
        array = draws[name].transpose("chain", "draw", ...).values
        if array.shape[2:] != parsed.reported_shapes[name]:
            raise ValueError(f"{name!r} has another shape in the draws than in the model.")
        values.append(array.reshape(prod(array.shape[:2]), *array.shape[2:]))
    return parsed.parameters.unconstrain_values(values)


def build_draws_dataset(parsed: ParsedModel, theta: Array) -> xr.Dataset:
    """Return every free variable and deterministic at `theta`, of shape (chain, draw, size)."""
    model, parameters = parsed.model, parsed.parameters
    variables, points = [*model.free_RVs, *model.deterministics], theta.reshape(-1, parameters.size)
    shapes = parsed.compute_shapes(variables)
    values = evaluate_at_points(parsed, parameters.replace_rvs(variables), points)
    parts = np.split(values, np.cumsum([prod(shape) for shape in shapes]), axis=1)
    arrays = {
        variable.name: part.reshape(*theta.shape[:2], *shape).astype(variable.dtype, copy=False)
        for variable, part, shape in zip(variables, parts, shapes)
    }
    return build_dataset(model, arrays, ("chain", "draw"))


def build_model_layout(parsed: ParsedModel) -> ParameterLayout:
    """Return the layout of the reported variables."""
    variables = []
    coords: dict[str, Array] = {}
    for name, shape in parsed.reported_shapes.items():
        axes = get_axis_labels(parsed.model, name, shape)
        variables.append(Variable(name, tuple(axes), parsed.interval_links[name]))
        coords |= {dim: as_storable_labels(labels) for dim, labels in axes.items()}
    return ParameterLayout(tuple(variables), coords)


def label_complete_rows(parsed: ParsedModel, observed: Sequence[ObservedVariable]) -> pd.Index:
    """Return the labels of the rows with no missing predictor, and warn once about the others."""
    labels = label_rows(parsed.model, {v.name: v.shape for v in observed}, parsed.observed_masks)
    is_incomplete = ~np.concatenate([variable.is_complete.ravel() for variable in observed])
    if not is_incomplete.any():
        return labels
    missing = {}
    for variable in observed:
        if not variable.is_complete.any():
            raise ValueError(f"Every row of {variable.name!r} has a missing predictor.")
        for leaf in find_missing_data([parsed.model[variable.name]]):
            missing[leaf.name or "predictors"] = is_incomplete
    return labels[find_complete_rows(missing, labels)]


def label_rows(
    model: pm.Model, shapes: Mapping[str, tuple[int, ...]], observed_masks: Mapping[str, Array]
) -> pd.Index:
    """Return the coordinate of a single vector; or else labels such as ``y[north, 3]``, in C order.

    The observed entries of an array with missing values keep their labels in the full array.
    """
    labels: list[str] = []
    for name, shape in shapes.items():
        selected: Array | slice = slice(None)
        if (mask := observed_masks.get(full_name := name.removesuffix("_observed"))) is not None:
            name, shape, selected = full_name, mask.shape, mask.ravel()
        axes = list(get_axis_labels(model, name, shape).values())
        if len(shapes) == len(axes) == 1:
            return make_obs_coordinate(axes[0][selected])
        entries = [f"{name}[{', '.join(map(str, key))}]" if key else name for key in product(*axes)]
        labels.extend(np.array(entries, dtype=object)[selected])
    return make_obs_coordinate(pd.Index(np.array(labels, dtype=object)))
