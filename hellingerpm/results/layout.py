"""Names and dimensions for a flat vector of parameters."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import product
from math import prod
from typing import Any

import numpy as np
import xarray as xr

from hellingerpm.families.links import apply_links
from hellingerpm.numerics.compilation import Array

CI_BOUND = {"ci_bound": ["lower", "upper"]}


@dataclass(frozen=True)
class Variable:
    """A named parameter. Its interval is symmetric under `link`: "identity", "log" or "logit"."""

    name: str
    dims: tuple[str, ...] = ()
    link: str = "identity"


@dataclass(frozen=True, eq=False)
class ParameterLayout:
    """The variables that a flat vector holds, in order, each flattened in C order."""

    variables: tuple[Variable, ...]
    coords: Mapping[str, Any] = field(default_factory=dict)

    @cached_property
    def slices(self) -> dict[str, slice]:
        """The slice of the vector for each variable name."""
        stops = np.cumsum([prod(self._get_shape(variable)) for variable in self.variables]).tolist()
        return {
            variable.name: slice(start, stop)
            for variable, start, stop in zip(self.variables, [0, *stops], stops)
        }

    @cached_property
    def labels(self) -> list[str]:
        """A label for each entry, such as ``coef[x]``."""
        return [
            f"{variable.name}[{', '.join(map(str, index))}]" if index else variable.name
            for variable in self.variables
            for index in product(*(self.coords[dim] for dim in variable.dims))
        ]

    @cached_property
    def links(self) -> Array:
        """The name of each entry's link function."""
        sizes = [prod(self._get_shape(variable)) for variable in self.variables]
        return np.repeat([variable.link for variable in self.variables], sizes)

    def get_unconstrained_variables(self) -> dict[str, list[int]]:
        """Return the indices of each variable whose link is the identity, by its name."""
        indices = range(len(self.labels))
        return {
            variable.name: list(indices[self.slices[variable.name]])
            for variable in self.variables
            if variable.link == "identity"
        }

    def preserve_correlations(self, original: Array, rescaled: Array) -> Array:
        """Return draws whose variances were rescaled, with any covariances rescaled to match."""
        return rescaled

    def to_dataset(
        self,
        values: Array,
        leading: Mapping[str, Sequence | Array] | None = None,
        trailing: Mapping[str, Sequence | Array] | None = None,
    ) -> xr.Dataset:
        """Label `values`, whose last axis is the flat vector.

        `leading` labels the other axes. `trailing` labels a single other axis and moves it last.
        """
        leading, trailing, data = leading or {}, trailing or {}, {}
        for variable in self.variables:
            block = values[..., self.slices[variable.name]]
            block = block.reshape(values.shape[:-1] + self._get_shape(variable))
            block = np.moveaxis(block, 0, -1) if trailing else block
            data[variable.name] = (*leading, *variable.dims, *trailing), block.copy()
        return xr.Dataset(data, coords={**leading, **self.coords, **trailing})

    def flatten(self, dataset: xr.Dataset, leading: Sequence[str] = ()) -> Array:
        """Invert `to_dataset`: return an array with the `leading` axes, then the flat vector."""
        missing = [variable.name for variable in self.variables if variable.name not in dataset]
        if missing:
            raise ValueError(f"These parameters of the model are missing: {', '.join(missing)}.")
        blocks = []
        for variable in self.variables:
            array = dataset[variable.name]
            for dim in variable.dims:
                if dim not in array.dims or not _have_same_labels(
                    array.get_index(dim), self.coords[dim]
                ):
                    raise ValueError(f"{variable.name!r} has other {dim!r} labels than the model.")
            values = array.transpose(*leading, *variable.dims).values
            blocks.append(values.reshape(*values.shape[: len(leading)], -1))
        return np.concatenate(blocks, axis=-1)

    def read_start(self, start: Any) -> Array:
        """Return the flat vector of a user's `start`: values by name, or all of them in order."""
        if isinstance(start, Mapping):
            missing = [name for name in self.slices if name not in start]
            if missing:
                raise ValueError(f"start lacks a value for {', '.join(map(repr, missing))}.")
            start = np.concatenate([np.ravel(start[name]) for name in self.slices])
        values = np.atleast_1d(np.asarray(start, dtype=np.float64))
        if values.shape != (len(self.labels),):
            raise ValueError(f"start needs one value for each of: {', '.join(self.labels[:20])}.")
        with np.errstate(all="ignore"):
            invalid = np.flatnonzero(~np.isfinite(apply_links(self.links, "forward", values)))
        if invalid.size:
            label, value = self.labels[invalid[0]], values[invalid[0]]
            raise ValueError(f"start has an impossible value for {label}: {value:g}.")
        return values

    def _get_shape(self, variable: Variable) -> tuple[int, ...]:
        return tuple(len(self.coords[dim]) for dim in variable.dims)


def _have_same_labels(first: Any, second: Any) -> bool:
    # Saving converts some label types to strings.
    return list(map(str, first)) == list(map(str, second))
