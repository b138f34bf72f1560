"""Average marginal effects, and contrasts of average predictions."""

from collections.abc import Callable
from functools import partial
from itertools import combinations, pairwise
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from hellingerpm.data.design import compute_location_scale
from hellingerpm.data.tables import as_numbers
from hellingerpm.numerics.compilation import Array
from hellingerpm.numerics.validation import check_choice
from hellingerpm.results.analysis.counterfactuals import (
    Counterfactuals,
    check_estimand_count,
    read_predictor_names,
    read_values,
)
from hellingerpm.results.analysis.estimates import Estimands

# Each maps the number of values to pairs of indices (subtracted, kept); None subtracts nothing.
_COMPARISONS: dict[str, Callable[[int], Any]] = {
    "pairwise": lambda count: combinations(range(count), 2),
    "reference": lambda count: ((0, index) for index in range(1, count)),
    "sequential": lambda count: pairwise(range(count)),
    "none": lambda count: ((None, index) for index in range(count)),
}
# The half width of a predictor's central difference, relative to its scale or to its value.
_RELATIVE_STEP = 1e-4
# At a jump, the difference quotient halves when the step doubles. A smooth one changes by a
# relative amount of the order of the step.
_MAX_RELATIVE_CHANGE = 0.01


def define_marginal_effects(counterfactuals: Counterfactuals, variables: Any) -> Estimands:
    """Return each variable's average slope, or a factor's differences from its first level."""
    table = counterfactuals.table
    if variables is None:
        # A constant column of a design matrix is its intercept.
        variables = [name for name, column in table.items() if column.nunique() > 1]
    if not (names := read_predictor_names(variables, table, "variables")):
        raise ValueError("There is no variable whose effect could be estimated.")
    keys, functions = [], []
    for name in names:
        if (levels := _get_levels(table[name])) is None:
            keys.append((name,))
            functions.append(partial(_compute_checked_slopes, counterfactuals, name))
        else:
            _require_free(counterfactuals, name)
            pairs = list(_COMPARISONS["reference"](len(levels)))
            keys += [(f"{name}[{_format_pair(levels, *pair)}]",) for pair in pairs]
            functions.append(partial(_compute_contrasts, counterfactuals, name, levels, pairs))
    return Estimands(
        counterfactuals.build_index(["effect"], keys),
        lambda draws: np.hstack([function(draws) for function in functions]),
    )


def define_contrasts(
    counterfactuals: Counterfactuals, variable: str, values: Any, comparison: str
) -> Estimands:
    """Return the differences between the average predictions at `values` of `variable`."""
    check_choice("comparison", comparison, _COMPARISONS)
    (variable,) = read_predictor_names([variable], counterfactuals.table, "variable")
    _require_free(counterfactuals, variable)
    column = counterfactuals.table[variable]
    if values is not None:
        values = read_values(values, "values")
    elif (values := _get_levels(column)) is None:
        if column.nunique() > 2:
            raise ValueError(
                f"{variable!r} is not a factor. Give the values to compare, as in values=[0, 1], "
                "or use estimate_marginal_effects."
            )
        values = sorted(column.unique().tolist())
    check_estimand_count(len(values) - 1)
    pairs = list(_COMPARISONS[comparison](len(values)))
    if not pairs:
        raise ValueError(f"comparison={comparison!r} needs at least 2 values; got {values!r}.")
    return Estimands(
        counterfactuals.build_index(
            ["contrast"], [(_format_pair(values, *pair),) for pair in pairs]
        ),
        partial(_compute_contrasts, counterfactuals, variable, values, pairs),
    )


def _get_levels(column: pd.Series) -> list[Any] | None:
    if isinstance(column.dtype, pd.CategoricalDtype):
        return column.cat.categories.tolist()
    return [False, True] if column.dtype.kind == "b" else None


def _require_free(counterfactuals: Counterfactuals, name: str) -> None:
    if name in counterfactuals.settings[0]:
        raise ValueError(f"at cannot fix {name!r}, whose values are being compared.")


def _format_pair(values: list[Any], subtracted: int | None, kept: int) -> str:
    labels = [
        f"{values[index]:.12g}" if isinstance(values[index], float) else str(values[index])
        for index in (kept, subtracted)
        if index is not None
    ]
    return " - ".join(labels)


def _compute_contrasts(
    counterfactuals: Counterfactuals,
    name: str,
    values: list[Any],
    pairs: list[tuple[int | None, int]],
    draws: xr.Dataset,
) -> Array:
    means = [counterfactuals.predict(draws, {name: value}) for value in values]
    return np.hstack(
        [means[kept] - (0.0 if other is None else means[other]) for other, kept in pairs]
    )


def _compute_checked_slopes(
    counterfactuals: Counterfactuals, name: str, draws: xr.Dataset
) -> Array:
    """Return the average slopes, after checking at one draw that they converge with the step."""
    slopes = _compute_slopes(counterfactuals, name, draws, _RELATIVE_STEP)
    first_draw = draws.isel(chain=[0], draw=[0])
    coarse = _compute_slopes(counterfactuals, name, first_draw, 2 * _RELATIVE_STEP)[0]
    # A slope that changes the predictions by under 1e-6 of their size is lost to rounding.
    scale = _compute_scale(as_numbers(counterfactuals.table[name], name))
    resolution = 1e-6 * np.abs(counterfactuals.predict(first_draw, {})[0]) / scale
    if (np.abs(coarse - slopes[0]) > _MAX_RELATIVE_CHANGE * np.abs(slopes[0]) + resolution).any():
        raise ValueError(
            f"The predictions have no finite slope in {name!r} at some of its values, as with a "
            f"step or a root. Use estimate_contrasts({name!r}, values=...)."
        )
    return slopes


def _compute_slopes(
    counterfactuals: Counterfactuals, name: str, draws: xr.Dataset, relative_step: float
) -> Array:
    """Return the average central differences, which are one-sided at the data's extremes."""
    fitted = as_numbers(counterfactuals.table[name], name)
    scale, blocks = _compute_scale(fitted), []
    if not scale:
        raise ValueError(f"{name!r} is constant, so it has no marginal effect.")
    for setting in counterfactuals.settings:
        column = counterfactuals.table[name]
        if name in setting:
            column = pd.Series([setting[name]] * len(column)).astype(
                np.float64 if column.dtype.kind in "fiu" else column.dtype
            )
        x = as_numbers(column, name)
        # The logarithm of a positive predictor varies on the scale of the value itself.
        local_scale = np.abs(x).clip(1e-4 * scale, scale) if fitted.min() > 0 else scale
        step = relative_step * np.maximum(local_scale, 1e-8 * np.abs(x))
        # A spline is undefined beyond the range of the data.
        low = np.where(x >= fitted.min(), np.maximum(x - step, fitted.min()), x - step)
        high = np.where(x <= fitted.max(), np.minimum(x + step, fitted.max()), x + step)
        ends = [_shift_column(column, end - x) for end in (low, high)]
        widths = as_numbers(ends[1], name) - as_numbers(ends[0], name)
        own = counterfactuals.select_setting(setting)
        below, above = (own.predict(draws, {name: end}, 1 / widths) for end in ends)
        blocks.append(above - below)
    return np.hstack(blocks)


def _compute_scale(values: Array) -> float:
    return float(compute_location_scale(values[None], 0.5)[1][0])


def _shift_column(column: pd.Series, shifts: Array) -> pd.Series:
    """Add `shifts` to numbers, or as seconds to dates and durations."""
    if column.dtype.kind in "Mm":
        return column + np.round(shifts * 1e6).astype("timedelta64[us]")
    return column + shifts
