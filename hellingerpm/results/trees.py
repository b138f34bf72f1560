"""Draws as `xarray.DataTree` objects that ArviZ reads and netCDF stores."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from hellingerpm.inference.solution import OUTLIER_WEIGHT
from hellingerpm.numerics.compilation import Array
from hellingerpm.numerics.validation import warn_user
from hellingerpm.results.layout import ParameterLayout, Variable

# The version of the groups, names and attributes of saved results.
FORMAT_VERSION = 2
FORMAT_ATTRS = {"inference_library": "hellingerpm", "format_version": FORMAT_VERSION}


def make_obs_coordinate(labels: pd.Index) -> pd.Index:
    """Return row labels as a flat index named "obs"."""
    if isinstance(labels, pd.CategoricalIndex) or hasattr(labels.dtype, "numpy_dtype"):
        # netCDF cannot hold categorical, nullable or Arrow types.
        labels = pd.Index(labels.tolist(), tupleize_cols=False)
    return labels.to_flat_index().rename("obs")


def as_storable_labels(labels: pd.Index) -> Array:
    """Return labels as they are if netCDF can hold them, and otherwise as text."""
    if not isinstance(labels.dtype, np.dtype):
        labels = pd.Index(labels.tolist(), tupleize_cols=False)
    if isinstance(labels.dtype, np.dtype) and labels.dtype.kind in "fiubMm":
        return labels.to_numpy()
    return np.array([str(label) for label in labels], dtype=object)


def assign_storable_labels(dataset: xr.Dataset) -> xr.Dataset:
    """Return a dataset whose labels netCDF can hold."""
    return dataset.assign_coords(
        {dim: as_storable_labels(index) for dim, index in dataset.indexes.items()}
    )


def make_draws_dataset(layout: ParameterLayout, values: Array) -> xr.Dataset:
    """Label draws of shape (chains, draws, parameters)."""
    return layout.to_dataset(
        values, {"chain": np.arange(len(values)), "draw": np.arange(values.shape[1])}
    )


def make_robustness_dataset(weights: Array, obs: pd.Index) -> xr.Dataset:
    """Return the `robustness` group: each row's weight, and whether it is rejected."""
    return xr.Dataset(
        {"weight": ("obs", weights.copy()), "outlier": ("obs", weights < OUTLIER_WEIGHT)},
        {"obs": as_storable_labels(obs)},
    )


def label_row_draws(name: str, values: Array, draws: xr.Dataset, obs: Any) -> xr.Dataset:
    """Label `values` of shape (chains * draws, rows)."""
    coords = {"chain": draws["chain"].values, "draw": draws["draw"].values, "obs": np.asarray(obs)}
    return xr.Dataset({name: (tuple(coords), values.reshape([*map(len, coords.values())]))}, coords)


def expand_frequencies(dataset: xr.Dataset, frequencies: Array | None) -> xr.Dataset:
    """Repeat each row by its frequency weight, because ArviZ does not support weights."""
    if frequencies is None or "obs" not in dataset.dims:
        return dataset
    rows = np.repeat(np.arange(frequencies.size), frequencies.astype(int))
    return dataset.isel(obs=rows).assign_coords(obs=np.arange(rows.size))


def set_tree_attrs(tree: xr.DataTree, **attrs: Any) -> xr.DataTree:
    """Set `attrs` and the format version on the tree and on its first group."""
    for node in (tree, next(iter(tree.children.values()))):
        node.attrs.update(FORMAT_ATTRS | attrs)
    return tree


def make_tree(groups: Mapping[str, xr.Dataset], **attrs: Any) -> xr.DataTree:
    """Return a tree of the non-empty groups, with `attrs` and the format version."""
    return set_tree_attrs(
        xr.DataTree.from_dict({name: g for name, g in groups.items() if g.data_vars}), **attrs
    )


def check_format(tree: xr.DataTree, name: str) -> None:
    """Raise a ValueError if a tree has a newer `format_version` than this release."""
    if tree.attrs.get("format_version", 0) > FORMAT_VERSION:
        raise ValueError(f"{name} was saved by a later release of hellingerpm. Upgrade to read it.")


def get_posterior(tree: Any, name: str = "tree") -> xr.Dataset:
    """Return the draws in a tree's `posterior` group, or its `prior` group if it has only that."""
    if not isinstance(tree, xr.DataTree):
        raise TypeError(f"{name} must be a DataTree of draws; got {type(tree).__name__}.")
    check_format(tree, name)
    for group in ("posterior", "prior"):
        if group in tree.children:
            return tree[group].to_dataset()
    raise ValueError(f"{name} has no posterior group.")


def infer_layout(dataset: xr.Dataset, leading: tuple[str, ...]) -> ParameterLayout:
    """Return the layout of a dataset's variables without their `leading` dimensions."""
    variables = tuple(
        Variable(str(key), tuple(str(dim) for dim in array.dims if dim not in leading))
        for key, array in dataset.data_vars.items()
    )
    coords = {dim: dataset.get_index(dim) for variable in variables for dim in variable.dims}
    return ParameterLayout(variables, coords)


def flatten_dataset(dataset: xr.Dataset, leading: tuple[str, ...]) -> tuple[list[str], Array]:
    """Return the label of each scalar, and values with one axis for all `leading` dimensions."""
    layout = infer_layout(dataset, leading)
    return layout.labels, layout.flatten(dataset, leading).reshape(-1, len(layout.labels))


def check_mixing(tree: xr.DataTree) -> None:
    """Warn about divergent transitions, or a split R-hat above 1.05."""
    from arviz_stats import rhat

    problems = []
    divergence_count = int(tree["sample_stats"].to_dataset().get("diverging", np.zeros(1)).sum())
    if divergence_count:
        problems.append(f"{divergence_count} divergences")
    posterior = tree["posterior"].to_dataset()
    if posterior.sizes["chain"] > 1 and posterior.sizes["draw"] >= 200:
        with np.errstate(all="ignore"):
            max_rhat = max(
                float(v.max()) for v in rhat(posterior, method="split").data_vars.values()
            )
        if max_rhat > 1.05:
            problems.append(f"an R-hat of {max_rhat:.2f}")
    if problems:
        warn_user(
            f"Sampling had {' and '.join(problems)}. "
            "Raise tune or target_accept, or narrow the priors."
        )
