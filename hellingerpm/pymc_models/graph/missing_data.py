"""Missing predictors in a PyMC model, and sentinel values such as 9999."""

from collections.abc import Iterable

import numpy as np
import pymc as pm
import pytensor.scalar as ps
from pytensor.graph import ancestors, graph_inputs, graph_replace
from pytensor.tensor import TensorVariable

from hellingerpm.numerics.compilation import Array
from hellingerpm.pymc_models.graph.interpreter import build_sampler
from hellingerpm.pymc_models.graph.structure import (
    build_initial_point_graphs,
    find_data_arrays,
    get_distribution_parameters,
)

# A predictor this many interdecile ranges from its median may overflow an inverse link.
_EXTREME_INTERDECILE_RANGES = 20


def find_missing_data(outputs: Iterable[TensorVariable]) -> dict[TensorVariable, Array]:
    """Return the data arrays that contain NaN, except those that the graph tests with isnan."""
    nan_tests = [
        variable
        for variable in ancestors(outputs)
        if variable.owner and isinstance(getattr(variable.owner.op, "scalar_op", None), ps.IsNan)
    ]
    tested = set(graph_inputs(nan_tests))
    return {
        leaf: array
        for leaf, array in find_data_arrays(outputs).items()
        if array.dtype.kind == "f" and np.isnan(array).any() and leaf not in tested
    }


def impute_predictors(graph: TensorVariable, is_excluded: Array | None = None) -> TensorVariable:
    """Return `graph` with medians in place of NaN predictors, which would make gradients NaN.

    Extreme predictors of the entries where `is_excluded` is true are replaced too.
    """
    masks = {leaf: np.isnan(array) for leaf, array in find_missing_data([graph]).items()}
    if is_excluded is not None and is_excluded.any():
        for leaf, is_extreme in _find_extreme_predictors(graph, is_excluded.shape).items():
            masks[leaf] = masks.get(leaf, False) | (is_extreme.T & is_excluded.T).T
    replacements, arrays = {}, find_data_arrays([graph]) if masks else {}
    for leaf, mask in masks.items():
        array = arrays[leaf]
        median = np.ma.median(np.ma.masked_invalid(array), np.argmax(array.shape), keepdims=True)
        values = np.where(mask, np.ma.filled(median, 1.0), array).astype(array.dtype)
        replacements[leaf] = leaf.type.filter_variable(leaf.type.make_constant(values))
    return graph_replace(graph, replacements) if replacements else graph


def find_extreme_entries(graph: TensorVariable, shape: tuple[int, ...]) -> Array:
    """Return a mask of the entries of a variable that have an extreme predictor."""
    masks = _find_extreme_predictors(graph, shape).values()
    entry_masks = [mask.reshape(*shape, -1).any(axis=-1) for mask in masks]
    return np.any([np.zeros(shape, dtype=bool), *entry_masks], axis=0)


def _find_extreme_predictors(
    graph: TensorVariable, shape: tuple[int, ...]
) -> dict[TensorVariable, Array]:
    masks = {}
    for leaf, array in find_data_arrays([graph]).items():
        if shape and array.shape[: len(shape)] == shape and array.dtype.kind in "fi":
            low, median, high = np.quantile(
                np.nan_to_num(array), [0.1, 0.5, 0.9], axis=0, method="nearest"
            )
            with np.errstate(all="ignore"):
                masks[leaf] = np.abs(array - median) > _EXTREME_INTERDECILE_RANGES * (high - low)
    return masks


def find_complete_entries(model: pm.Model, variable: TensorVariable) -> Array:
    """Return a broadcastable mask of the entries whose parameters use no missing predictor."""
    is_complete = np.array(True)
    if not find_missing_data([variable]):
        return is_complete
    values = dict(zip(model.free_RVs, build_initial_point_graphs(model, {}, transformed=False)))
    values |= {observed: model.rvs_to_values[observed] for observed in model.observed_RVs}
    replacements = {rv: rv.type.filter_variable(value) for rv, value in values.items()}
    parameters, core_ndims = zip(*get_distribution_parameters(variable))
    graphs = graph_replace(list(parameters), replacements, strict=False)
    arrays = build_sampler([*graphs, *map(impute_predictors, graphs)])(np.random.default_rng(0))
    for core_ndim, original, imputed in zip(core_ndims, arrays, arrays[len(core_ndims) :]):
        is_missing = np.isnan(original) & ~np.isnan(imputed)
        is_complete = is_complete & ~is_missing.any(axis=tuple(range(-core_ndim, 0)))
    return is_complete
