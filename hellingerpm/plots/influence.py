"""The plot of the rows' effects on the parameters."""

from collections.abc import Sequence

import numpy as np
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.lines import Line2D

from hellingerpm.plots.canvas import (
    DATA_COLOR,
    MODEL_COLOR,
    OUTLIER_COLOR,
    REFERENCE_COLOR,
    add_legend,
    annotate_rows,
    draw_rows,
    escape_mathtext,
    get_or_create_axes,
    set_row_labels,
)
from hellingerpm.plots.comparison import select_parameters
from hellingerpm.plots.fit_access import check_fit
from hellingerpm.results.fit import Fit

# Each series' variable, legend label, color and offset from its parameter's line.
_SERIES = (
    ("influence", "effect on this fit", MODEL_COLOR, -0.25),
    ("mle_influence", "effect on the MLE", DATA_COLOR, 0.0),
    ("restoration", "effect of full weight", OUTLIER_COLOR, 0.25),
)
# Effects beyond this many standard errors are drawn at the edge, so that one of 1 stays visible.
_MAX_EFFECT = 30.0
# A row is labeled if it is among a parameter's largest effects, and above this many errors.
_LABELED_COUNT, _MIN_LABELED_EFFECT = 4, 0.5


def plot_influence(
    fit: Fit | xr.Dataset,
    ax: Axes | None = None,
    *,
    var_names: str | Sequence[str] | None = None,
    labels: bool = True,
) -> Axes:
    """Draw each row's effect on each parameter, in standard errors of the fit.

    A diamond marks the maximum likelihood estimate. The rows whose `restoration` points toward it
    are those that separate the two fits.

    Parameters
    ----------
    fit : Fit or xarray.Dataset
        A fit, or the result of `compute_influence`.
    ax : matplotlib.axes.Axes, optional
    var_names : str or list of str, optional
        Variables such as ``"coef"``, or entries such as ``"coef[x]"``. By default all; at most 36.
    labels : bool, default True
        Whether to annotate the most influential rows of each parameter.

    Returns
    -------
    matplotlib.axes.Axes
    """
    if isinstance(fit, xr.Dataset) and "influence" in fit:
        names = select_parameters(fit["parameter"].values.tolist(), var_names)
        table = fit.sel(parameter=names)
    else:
        fit = check_fit(fit)
        names = select_parameters(fit.specification.layout.labels, var_names)
        table = fit.compute_influence().sel(parameter=names)
    errors, obs = table["se"].where(table["se"] > 0).values, table.indexes["obs"]
    if np.isnan(errors).all():
        raise ValueError("The fit has no standard errors, so there is no scale for the effects.")
    is_robust = "restoration" in table and table.attrs["method"] != "mle"
    series = _SERIES if is_robust else [(*_SERIES[0][:3], 0.0)]
    effects = np.array([table[name].values / errors for name, *_ in series])
    shifts = (
        (table["mle_estimate"] - table["estimate"]).values / errors if is_robust else errors * 0
    )
    values = np.nan_to_num(np.r_[effects.ravel(), shifts, -1.0, 1.0]).clip(
        -_MAX_EFFECT, _MAX_EFFECT
    )
    limits = (values.min(), values.max()), (-0.45, len(names) - 0.55)

    ax = get_or_create_axes(ax, height=1.4 + 0.55 * len(names))
    ax.axvline(0.0, color=REFERENCE_COLOR, linewidth=0.9, zorder=1)
    entries, positions = [], np.arange(len(names))
    for own, (_, label, color, offset) in zip(effects, series):
        y = np.broadcast_to(positions + offset, own.shape).ravel()
        is_outlier = np.zeros(own.size, dtype=bool)
        points = draw_rows(ax, own.ravel(), y, is_outlier, limits, (color,) * 2, (None, None))
        # Many rows get small, faint markers, but the influential ones must stand out.
        is_large = np.abs(own.ravel()) > _MIN_LABELED_EFFECT
        is_large &= points[:, 0] == own.ravel()
        ax.plot(*points[is_large].T, "o", color=color, markersize=4.5, markeredgewidth=0)
        entries.append((Line2D([], [], color=color, marker="o", linestyle=""), label))
    if is_robust:
        x = shifts.clip(*limits[0])
        ax.plot(x, positions, "D", color="black", fillstyle="none", label="MLE")
    set_row_labels(ax, list(map(escape_mathtext, names)))
    ax.set_xlabel("change of the estimate, in standard errors")
    if labels:
        sizes, points = np.abs(np.nan_to_num(effects[-1])), points.reshape(len(obs), -1, 2)
        for index, column in enumerate(sizes.T):
            selected = np.zeros(len(obs), dtype=bool)
            selected[np.argsort(column)[-_LABELED_COUNT:]] = True
            annotate_rows(ax, points[:, index], selected & (column > _MIN_LABELED_EFFECT), obs)
    add_legend(ax, entries)
    return ax
