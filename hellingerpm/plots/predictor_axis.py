"""The untransformed predictor that forms the x axis of a regression plot."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import matplotlib.dates as mdates
import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from hellingerpm.data.columns import ColumnType, Factor
from hellingerpm.data.formula import FormulaPredictors
from hellingerpm.data.predictors import ArrayPredictors
from hellingerpm.data.tables import as_numbers
from hellingerpm.numerics.compilation import Array
from hellingerpm.plots.canvas import escape_mathtext
from hellingerpm.regression.specification import RegressionSpecification

_SECONDS_PER_DAY = 86_400.0
_MAX_TICKS = 30
_MAX_GROUPS = 6


@dataclass(frozen=True, eq=False)
class PredictorAxis:
    """The x coordinate of each row, and the mapping from coordinates to predictor values.

    Attributes
    ----------
    build_new_data
        Converts x coordinates to the new data of `Fit.predict`.
    levels
        The names of a factor's levels, at coordinates 0, 1, ...; None for a numeric predictor.
    groups
        A second predictor, a factor of at most `_MAX_GROUPS` levels, with one curve per level.
    """

    name: str
    positions: Array
    build_new_data: Callable[[Array], Any]
    levels: pd.Index | None = None
    is_datetime: bool = False
    groups: PredictorAxis | None = None

    def select_group(self, level: int) -> PredictorAxis:
        """Return the axis with the grouping factor fixed at `level`."""
        assert self.groups is not None
        build_group_data = self.groups.build_new_data
        return replace(
            self,
            build_new_data=lambda x_values: (
                self.build_new_data(x_values) | build_group_data(np.full(x_values.size, level))
            ),
        )

    def configure_axes(self, ax: Axes) -> None:
        """Set the x label of `ax`, and its date or factor ticks."""
        ax.set_xlabel(escape_mathtext(self.name))
        if self.is_datetime:
            locator = mdates.AutoDateLocator(maxticks=8)
            ax.xaxis.set_major_locator(locator)
            ax.xaxis.set_major_formatter(mdates.ConciseDateFormatter(locator))
        elif self.levels is not None:
            ticks = np.arange(0, len(self.levels), -(-len(self.levels) // _MAX_TICKS))
            names = [escape_mathtext(level) for level in self.levels[ticks]]
            labels_overlap = (
                len(names) * (max(map(len, names)) + 1) > 11 * ax.bbox.width / ax.figure.dpi
            )
            ax.set_xticks(ticks, names, rotation=90 * labels_overlap)


def find_predictor_axis(specification: RegressionSpecification) -> PredictorAxis | None:
    """Return the axis of the only predictor that varies within groups, or None if several do."""
    problem, predictors = specification.problem, specification.predictors
    if problem.offset is not None and np.ptp(problem.offset) > 0:
        return None
    if isinstance(predictors, FormulaPredictors) and predictors.plot_columns:
        return _build_formula_axis(predictors) if predictors.is_rowwise else None
    varying_columns = np.flatnonzero(
        np.ptp(problem.undo_noise_scaling(problem.columns), axis=1) > 1e-12
    )
    if isinstance(predictors, ArrayPredictors) and varying_columns.size <= 1:
        return _build_array_axis(specification, varying_columns)
    if not varying_columns.size:
        rows = np.arange(problem.y.size, dtype=np.float64)
        return PredictorAxis("row", rows, lambda x_values: pd.DataFrame(index=range(x_values.size)))
    return None


def _build_formula_axis(predictors: FormulaPredictors) -> PredictorAxis | None:
    first, *others = sorted(
        (
            _build_column_axis(column, predictors.column_types[name])
            for name, column in predictors.plot_columns.items()
        ),
        key=lambda axis: axis.levels is not None,
    )
    if not others:
        return first
    groups = others[0]
    has_few_levels = groups.levels is not None and len(groups.levels) <= _MAX_GROUPS
    return replace(first, groups=groups) if has_few_levels and first.levels is None else None


def _build_column_axis(column: pd.Series, column_type: ColumnType) -> PredictorAxis:
    name = column_type.name
    if column_type.levels is not None or column.dtype.kind == "b":
        levels = pd.Index(column_type.levels or [False, True], tupleize_cols=False)
        values = column_type.read(column)
        codes = values.codes.astype(np.float64) if isinstance(values, Factor) else values
        return PredictorAxis(
            name, codes, lambda x_values: {name: levels[x_values.astype(int)]}, levels
        )
    numeric_values = as_numbers(column, name)
    if column_type.kind == "number":
        return PredictorAxis(name, numeric_values, lambda x_values: {name: x_values})
    if column_type.kind == "duration":
        return PredictorAxis(
            f"{name} (seconds)",
            numeric_values,
            lambda x_values: {name: pd.to_timedelta(x_values, "s")},
        )
    epoch = mdates.date2num(np.datetime64("1970-01-01"))

    def build_new_data(x_values: Array) -> dict[str, Any]:
        microseconds = np.round((x_values - epoch) * _SECONDS_PER_DAY * 1e6).astype(np.int64)
        return {name: pd.to_datetime(microseconds, unit="us", utc=True)}

    label = name if column_type.zone is None else f"{name} (UTC)"
    return PredictorAxis(
        label, epoch + numeric_values / _SECONDS_PER_DAY, build_new_data, is_datetime=True
    )


def _build_array_axis(
    specification: RegressionSpecification, varying_columns: Array
) -> PredictorAxis:
    problem = specification.problem
    X = problem.undo_noise_scaling(problem.columns).T @ np.linalg.inv(problem.design.basis)

    def build_new_data(x_values: Array) -> Array:
        design = np.tile(X[0], (x_values.size, 1))
        design[:, varying_columns] = x_values[:, None]
        return design

    if not varying_columns.size:
        return PredictorAxis("row", np.arange(len(X), dtype=np.float64), build_new_data)
    return PredictorAxis(
        specification.predictors.terms[varying_columns[0]], X[:, varying_columns[0]], build_new_data
    )
