"""Prior and posterior predictive draws, in the groups that ArviZ plots."""

from typing import Any

import numpy as np
import pymc as pm
import xarray as xr

from hellingerpm.inference.bootstrap import MAX_VALUES
from hellingerpm.numerics.compilation import Array
from hellingerpm.numerics.parallel import Seed
from hellingerpm.results.specification import Specification
from hellingerpm.results.trees import (
    as_storable_labels,
    expand_frequencies,
    get_posterior,
    make_draws_dataset,
    make_tree,
)


def draw_posterior_predictive(
    specification: Specification, tree: xr.DataTree, data: Any, random_seed: Seed, **row_values: Any
) -> xr.DataTree:
    """Return a copy of `tree` with new responses for the fitted rows, or for those of `data`."""
    draws, result = get_posterior(tree), tree.copy()
    if data is None and not row_values:
        group = "posterior_predictive" if "posterior" in tree.children else "prior_predictive"
        result[group], result["observed_data"] = _draw_replicated_data(
            specification, draws, random_seed
        )
        name, predictors = "constant_data", _build_expanded_constant_data(specification)
    else:
        predictions = specification.predict_draws(
            draws, data, "response", random_seed, **row_values
        )
        result["predictions"] = predictions.assign_coords(
            obs=as_storable_labels(predictions.indexes["obs"])
        ).to_dataset()
        name, predictors = "predictions_constant_data", specification.build_constant_data(data)
    if predictors.data_vars:
        result[name] = predictors
    return result


def draw_prior_predictive(
    specification: Specification, draw_count: int, random_seed: Seed
) -> xr.DataTree:
    """Return draws from the priors, and a new response from each for the fitted rows."""
    rng, model = (
        np.random.default_rng(random_seed),
        specification.to_pymc("hellinger", calibrate=False),
    )
    _check_prediction_count(draw_count, len(specification.obs))
    names = [name for name in specification.layout.slices if name in model.named_vars]
    values = pm.draw(
        [model[name] for name in names], draw_count, random_seed=rng, mode="FAST_COMPILE"
    )
    reshaped = {name: np.reshape(value, (1, draw_count, -1)) for name, value in zip(names, values)}
    draws = make_draws_dataset(
        specification.layout, np.concatenate(list(reshaped.values()), axis=-1)
    )
    replicated, observed = _draw_replicated_data(specification, draws, rng)
    groups = {"prior": draws, "prior_predictive": replicated, "observed_data": observed}
    groups["constant_data"] = _build_expanded_constant_data(specification)
    return make_tree(groups, method="prior")


def _build_expanded_constant_data(specification: Specification) -> xr.Dataset:
    return expand_frequencies(specification.build_constant_data(), specification.get_frequencies())


def _draw_replicated_data(
    specification: Specification, draws: xr.Dataset, random_seed: Seed
) -> tuple[xr.Dataset, xr.Dataset]:
    """Return new responses and the observed ones, in the same shapes."""
    rng = np.random.default_rng(random_seed)
    leading = {dim: draws[dim].values for dim in ("chain", "draw")}
    shape = tuple(map(len, leading.values()))
    observed, counts = specification.get_observed_data(), specification.get_frequencies()
    if counts is None:
        responses = specification.predict_draws(draws, None, "response", rng).values
    else:
        # ArviZ does not support frequency weights, so expand to one row per observation.
        _check_prediction_count(shape[0] * shape[1], int(counts.sum()))
        rows = np.repeat(np.arange(counts.size), counts.astype(int))
        observed = expand_frequencies(observed, counts)
        responses = specification.take_rows(rows).predict_draws(draws, None, "response", rng).values
    responses = responses.reshape(*shape, -1)
    stops = np.cumsum([array.size for array in observed.data_vars.values()])
    replicated = {}
    for (name, array), block in zip(
        observed.data_vars.items(), np.split(responses, stops[:-1], axis=-1)
    ):
        if array.dtype.kind in "iu" and np.isfinite(block.sum()):
            block = _convert_to_integers(block)
        replicated[name] = ((*leading, *array.dims), block.reshape(*shape, *array.shape))
    return xr.Dataset(replicated, {**leading, **observed.coords}), observed


def _convert_to_integers(values: Array) -> Array:
    """Return float64 draws as int64 in the same memory, which is overwritten."""
    integers = values.view(np.int64)
    for index in np.ndindex(values.shape[:2]):
        integers[index] = values[index].clip(-(2.0**62), 2.0**62)
    return integers


def _check_prediction_count(draw_count: int, row_count: int) -> None:
    if draw_count * row_count > 3 * MAX_VALUES:
        raise ValueError(
            f"{draw_count:,} draws for {row_count:,} observations exceed the limit of "
            f"{3 * MAX_VALUES:,} predictions. Use fewer draws."
        )
