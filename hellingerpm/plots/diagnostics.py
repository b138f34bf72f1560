"""Diagnostic plots: the row weights, and the residuals against the robust distances."""

import re
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from scipy.special import chdtri

from hellingerpm.data.design import compute_location_scale
from hellingerpm.data.tables import as_numbers
from hellingerpm.inference.solution import OUTLIER_WEIGHT
from hellingerpm.numerics.compilation import Array
from hellingerpm.plots.canvas import (
    REFERENCE_COLOR,
    add_legend,
    annotate_rows,
    compute_axis_limits,
    draw_rows,
    escape_mathtext,
    get_or_create_axes,
)
from hellingerpm.plots.fit_access import (
    check_fit,
    compute_quantile_residuals,
    get_residual_label,
)
from hellingerpm.results.fit import Fit
from hellingerpm.results.specification import Specification
from hellingerpm.robust.mcd import estimate_robust_scatter

# The cutoffs of Rousseeuw and van Zomeren's (1990) outlier map.
_RESIDUAL_CUTOFF, _LEVERAGE_TAIL_PROBABILITY = 2.5, 0.025
_REFERENCE_LINE_STYLE: dict[str, Any] = {
    "color": REFERENCE_COLOR,
    "linestyle": "--",
    "linewidth": 0.9,
    "zorder": 3,
}


def plot_weights(fit: Fit, ax: Axes | None = None, *, labels: bool = True) -> Axes:
    """Draw each row's weight, in the order of the rows. This works for every fit.

    Parameters
    ----------
    fit : Fit
    ax : matplotlib.axes.Axes, optional
    labels : bool, default True
        Whether to annotate the outliers with their row labels, if there are at most 12.

    Returns
    -------
    matplotlib.axes.Axes
    """
    weights, outliers = check_fit(fit).weights.values, fit.outliers.values
    obs, ax = fit.specification.obs, get_or_create_axes(ax)
    row_indices = np.arange(weights.size, dtype=np.float64)
    points = draw_rows(
        ax, row_indices, weights, outliers, ((0.0, max(row_indices[-1], 1.0)), (0.0, 1.0))
    )
    ax.axhline(OUTLIER_WEIGHT, **_REFERENCE_LINE_STYLE, label="outlier limit")

    ticks = [
        int(tick) for tick in ax.get_xticks() if tick % 1 == 0 and 0 <= tick < row_indices.size
    ]
    tick_labels = [escape_mathtext(label).removesuffix(" 00:00:00") for label in obs[ticks]]
    tick_style: dict[str, Any] = (
        {"rotation": 30, "ha": "right"} if max(map(len, tick_labels), default=0) > 7 else {}
    )
    ax.set_xticks(ticks, tick_labels, **tick_style)
    ax.set(xlabel="row", ylabel="weight")
    if labels:
        annotate_rows(ax, points, outliers, obs)
    add_legend(ax)
    return ax


def plot_leverage(fit: Fit, ax: Axes | None = None, *, labels: bool = True) -> Axes:
    """Draw the residuals against the robust distance of the continuous predictors.

    The distance is that of the data's own columns, so that a square, a spline or an interaction
    does not change it. A column that enters only through a monotone function, such as its
    logarithm, is measured on that scale.

    The dashed lines are at residuals of 2.5 and at the distance that 2.5% of normal predictors
    exceed. Rows beyond both are bad leverage points; those beyond the second only, good ones.

    Parameters
    ----------
    fit : Fit
        Of a model with at least one continuous predictor.
    ax : matplotlib.axes.Axes, optional
    labels : bool, default True
        Whether to annotate the outliers with their row labels, if there are at most 12.

    Returns
    -------
    matplotlib.axes.Axes
    """
    specification, solution = check_fit(fit).specification, fit.solution
    columns, outliers = _standardize_predictors(specification), fit.outliers.values
    if not len(columns):
        raise ValueError(
            'The leverage plot needs a continuous predictor; this model has none. Use kind="fit" '
            'or kind="weights".'
        )
    distances = np.sqrt(
        estimate_robust_scatter(columns, solution.counts).compute_squared_distances(columns)
    )
    distance_cutoff = np.sqrt(chdtri(len(columns), _LEVERAGE_TAIL_PROBABILITY))
    ax = get_or_create_axes(ax)
    if solution.exact_fit:
        residuals, y_label = solution.compute_residuals(), "residual"
        y_limits = compute_axis_limits(residuals)
    else:
        residuals, y_label = compute_quantile_residuals(fit), get_residual_label(fit)
        low, high = compute_axis_limits(residuals, ~outliers)
        y_limits = min(low, -3.0), max(high, 3.0)
        for sign in (-1, 1):
            ax.axhline(sign * _RESIDUAL_CUTOFF, **_REFERENCE_LINE_STYLE)
    ax.axvline(distance_cutoff, **_REFERENCE_LINE_STYLE)
    x_limits = (
        0.0,
        max(
            compute_axis_limits(distances, distances <= distance_cutoff, max_extension=15.0)[1],
            1.1 * distance_cutoff,
        ),
    )
    points = draw_rows(ax, distances, residuals, outliers, (x_limits, y_limits))
    ax.set(xlabel="robust distance of the predictors", ylabel=y_label)
    if labels:
        annotate_rows(ax, points, outliers, specification.obs)
    add_legend(ax)
    return ax


def _standardize_predictors(specification: Specification) -> Array:
    """Return the continuous original predictors at unit scale, of shape (columns, rows)."""
    try:
        table = specification.build_predictor_table()
    except ValueError as error:
        raise ValueError(f"The leverage plot needs a continuous predictor. {error}") from None
    design, terms, columns = specification.get_design(), specification.get_terms(), []
    for name, column in table.select_dtypes(exclude="category").items():
        values, pattern = as_numbers(column, name), rf"(?<![\w.]){re.escape(name)}(?![\w(])"
        indices = [j for term, own in terms.items() if re.search(pattern, term) for j in own]
        if design is not None and len(indices) == 1 and indices[0] < len(design):
            steps = np.diff(design[indices[0], np.argsort(values)])
            is_monotone = (steps >= 0).all() or (steps <= 0).all()
            values = design[indices[0]] if is_monotone else values
        columns.append(values)
    predictors = np.reshape(columns, (-1, len(table)))
    center, scale, is_continuous = compute_location_scale(predictors)
    standardized = (predictors - center[:, None])[is_continuous] / scale[is_continuous, None]
    return standardized.clip(-1e100, 1e100)
