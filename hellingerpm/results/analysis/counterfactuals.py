"""Average predictions over the fitted rows, with some predictors set to other values."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import product
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from scipy.sparse import csr_array

from hellingerpm.data.tables import format_labels
from hellingerpm.numerics.compilation import Array
from hellingerpm.numerics.validation import check_choice
from hellingerpm.results.specification import Specification

type Names = str | Sequence[str] | None

# The most rows in a table of effects or contrasts.
MAX_ESTIMANDS = 2000
# The most predictions that are held at once: 40 MB.
_CHUNK_VALUE_COUNT = 5_000_000
# A rejected row is left out of averages if it lies this fraction of the accepted rows' range beyond
# that range. For 50 normal values the margin is 1.1 sd, which 1 new value in 500 exceeds.
_EXTRAPOLATION_MARGIN = 0.25


@dataclass(frozen=True, eq=False)
class Counterfactuals:
    """The fitted predictors, the values to fix, and the groups of rows to average over.

    Attributes
    ----------
    settings
        Each combination of the values in `at`.
    averaging
        A matrix of shape (groups, rows) whose rows add up to 1.
    label_names, labels
        The columns of `at` and `by`, and their values in each setting and group.
    """

    specification: Specification
    table: pd.DataFrame
    scale: str
    settings: list[dict[str, Any]]
    averaging: csr_array
    label_names: list[str]
    labels: list[tuple]

    def predict(
        self, draws: xr.Dataset, changes: Mapping[str, Any], row_factors: Array | None = None
    ) -> Array:
        """Return the average predictions times `row_factors`, of shape (draws, labels)."""
        averaging = self.averaging if row_factors is None else self.averaging * row_factors
        chunk_size = max(_CHUNK_VALUE_COUNT // (len(self.table) * draws.sizes["chain"]), 1)
        blocks = []
        for setting in self.settings:
            table, chunks = self.table.copy(deep=False), []
            for name, value in {**setting, **changes}.items():
                table[name] = value
            for start in range(0, draws.sizes["draw"], chunk_size):
                chunk = draws.isel(draw=slice(start, start + chunk_size))
                means = self.specification.predict_means(chunk, table, self.scale)
                chunks.append(means.reshape(-1, len(table)) @ averaging.T)
            blocks.append(np.vstack(chunks))
        averages = np.hstack(blocks)
        if np.isnan(averages).any():
            raise ValueError(
                "The model's predictions are undefined at the requested values of "
                f"{', '.join(map(repr, {**self.settings[0], **changes}))}."
            )
        return averages

    def select_setting(self, setting: dict[str, Any]) -> Counterfactuals:
        """Return the predictions of one of the `settings`; `labels` then no longer apply."""
        return replace(self, settings=[setting])

    def build_index(self, names: Sequence[str], keys: Sequence[tuple]) -> pd.Index:
        """Return the index of each of `keys`, whose parts have these `names`, in each label."""
        check_estimand_count(len(keys) * len(self.labels))
        index = pd.MultiIndex.from_tuples(
            [(*key, *label) for key in keys for label in self.labels],
            names=[*names, *self.label_names],
        )
        return index if index.nlevels > 1 else index.get_level_values(0)


def build_counterfactuals(
    specification: Specification,
    is_rejected: Array,
    by: Any,
    at: Mapping[str, Any] | None,
    scale: str,
) -> Counterfactuals:
    """Validate the arguments that marginal effects and contrasts share."""
    check_choice("scale", scale, ("response", "link"))
    if at is not None and not isinstance(at, Mapping):
        raise TypeError(f"at must be a dict of predictors and values; got {type(at).__name__}.")
    table = specification.build_predictor_table()
    fixed = {
        name: read_values(at[name], f"at[{name!r}]")
        for name in read_predictor_names(list(at or ()), table, "at")
        if at
    }
    by = read_predictor_names([] if by is None else by, table, "by")
    for name in fixed.keys() & set(by):
        raise ValueError(f"{name!r} is in both by and at. Give it in one of them.")
    codes, groups = np.zeros(len(table), dtype=int), [()]
    if by:
        codes, group_index = pd.MultiIndex.from_frame(table[by]).factorize()
        first_rows = np.unique(codes, return_index=True)[1]
        order = table[by].iloc[first_rows].reset_index(drop=True).sort_values(by).index.to_numpy()
        codes, groups = order.argsort()[codes], list(group_index[order])
    check_estimand_count(len(groups) * int(np.prod([len(own) for own in fixed.values()])))
    is_averaged = ~_find_remote_outliers(table, is_rejected)
    is_averaged |= np.bincount(codes, is_averaged)[codes] == 0
    rows = np.flatnonzero(is_averaged)
    codes, weights = codes[rows], specification.get_row_weights()[rows]
    averaging = csr_array(
        (weights / np.bincount(codes, weights)[codes], (codes, rows)), (len(groups), len(table))
    )
    combinations = list(product(*fixed.values()))
    return Counterfactuals(
        specification,
        table,
        scale,
        [dict(zip(fixed, values)) for values in combinations],
        averaging,
        [*fixed, *by],
        [(*values, *group) for values in combinations for group in groups],
    )


def _find_remote_outliers(table: pd.DataFrame, is_rejected: Array) -> Array:
    """Return the rejected rows at which predictions are extrapolations from the accepted rows."""
    numbers = table.select_dtypes("number", "timedelta").to_numpy(np.float64)
    if is_rejected.all():
        return ~is_rejected
    low, high = numbers[~is_rejected].min(axis=0), numbers[~is_rejected].max(axis=0)
    margin = _EXTRAPOLATION_MARGIN * (high - low)
    return ((numbers < low - margin) | (numbers > high + margin)).any(axis=1)


def read_predictor_names(names: Any, table: pd.DataFrame, argument: str) -> list[str]:
    """Return one name or several as a list, after checking that `table` has them."""
    names = list(names) if isinstance(names, list | tuple) else [names]
    for name in names:
        if not isinstance(name, str) or name not in table:
            raise ValueError(
                f"{argument} must name predictors of the model; got {name!r}. They are: "
                f"{format_labels([repr(column) for column in table], 20)}."
            )
    return list(dict.fromkeys(names))


def read_values(values: Any, argument: str) -> list[Any]:
    """Return a scalar or a vector as a non-empty list."""
    values = list(values) if pd.api.types.is_list_like(values) else [values]
    if not values or not all(map(pd.api.types.is_hashable, values)):
        raise ValueError(f"{argument} must be a value or a non-empty list of values.")
    return values


def check_estimand_count(count: int) -> None:
    """Raise a ValueError if a table would have more than `MAX_ESTIMANDS` rows."""
    if count > MAX_ESTIMANDS:
        raise ValueError(
            f"The table would have {count:,} rows; the limit is {MAX_ESTIMANDS:,}. Give fewer "
            "values, or a factor with fewer levels in by."
        )
