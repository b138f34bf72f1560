"""The labeled result of a mixed model."""

from collections.abc import Sequence
from functools import cached_property

import xarray as xr

from hellingerpm.mixed.groupings import Grouping
from hellingerpm.mixed.solution import MixedSolution
from hellingerpm.numerics.compilation import Array
from hellingerpm.results.fit import Fit
from hellingerpm.results.trees import assign_storable_labels


class MixedFit(Fit):
    """A `Fit` of a formula with group terms.

    Its Datasets of groups have a variable for each grouping, such as ``Subject``, over the
    dimensions ``Subject_level`` and, for effects, ``Subject_term``.
    """

    solution: MixedSolution

    @cached_property
    def group_effects(self) -> xr.Dataset:
        """Each group's deviations from `coef`. Those of a rejected group are not shrunk."""
        return _label_groups(self.solution.groupings, self.solution.compute_group_effects())

    @cached_property
    def group_effects_se(self) -> xr.Dataset:
        """The standard errors of `group_effects` as predictions of the true effects."""
        return _label_groups(self.solution.groupings, self.solution.compute_group_effect_errors())

    @cached_property
    def group_weights(self) -> xr.Dataset:
        """Each group's weight, from 0 for a rejected group to 1."""
        return _label_groups(self.solution.groupings, self.solution.compute_group_weights())

    @property
    def log_likelihood(self) -> float:
        """The maximized likelihood of ``method="mle"``, restricted under REML; otherwise NaN."""
        return self.solution.compute_log_likelihood()

    def to_datatree(self, prob: float = 0.95) -> xr.DataTree:
        """Return `Fit.to_datatree` with `group_effects`, `group_effects_se` and `group_weights`."""
        tree = super().to_datatree(prob)
        for name in ("group_effects", "group_effects_se", "group_weights"):
            tree[name] = assign_storable_labels(getattr(self, name).copy(deep=True))
        return tree


def _label_groups(groupings: Sequence[Grouping], arrays: Sequence[Array]) -> xr.Dataset:
    variables = {}
    for grouping, array in zip(groupings, arrays):
        coords = dict(list(grouping.coords.items())[: array.ndim])
        variables[grouping.variable_name] = xr.DataArray(array, coords, tuple(coords))
    return xr.Dataset(variables)
