"""The plot of the estimates and intervals that `compare` returns."""

from collections.abc import Sequence
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.layout_engine import ConstrainedLayoutEngine
from matplotlib.lines import Line2D
from scipy.ndimage import gaussian_filter1d

from hellingerpm.data.design import compute_location_scale
from hellingerpm.estimation.kde import bin_points
from hellingerpm.numerics.compilation import Array, as_kernel_input
from hellingerpm.plots.canvas import (
    REFERENCE_COLOR,
    AxisLimits,
    escape_mathtext,
    get_line_style,
    pad_limits,
)
from hellingerpm.results.comparison import Results, compare, flatten_draws, is_saved_fit

MAX_PANELS = 36
# Values further than this many widths of the narrowest interval do not affect the axis limits.
_MAX_INTERVAL_WIDTHS = 150


def plot_compare(
    results: Results,
    prob: float = 0.95,
    *,
    var_names: str | Sequence[str] | None = None,
    ax: Any = None,
) -> Array:
    """Draw several results of one model, with a panel for each parameter.

    Bootstrap and posterior draws are overlaid as densities. Under them, every result has the
    estimate and interval that `compare` gives. An arrowhead marks a value outside the axis limits.

    Parameters
    ----------
    results : dict
        Fits, and trees of bootstrap or posterior draws, keyed by legend label.
    prob : float, default 0.95
        The intervals' probability.
    var_names : str or list of str, optional
        Variables such as ``"coef"``, or entries such as ``"coef[x]"``. By default all; at most 36.
    ax : matplotlib.axes.Axes or an array of them, optional
        One for each parameter.

    Returns
    -------
    numpy.ndarray of matplotlib.axes.Axes
        One for each parameter.
    """
    table = compare(results, prob)
    labels = select_parameters(table["parameter"].values.tolist(), var_names)
    axes = _create_panels(len(labels)) if ax is None else np.ravel(ax)
    if len(axes) != len(labels) or not all(isinstance(panel, Axes) for panel in axes):
        raise ValueError(f"ax needs one Matplotlib Axes for each of {len(labels)} parameters.")

    draws: list[dict[str, Array]] = []
    for name, result in results.items():
        draws.append({})
        if isinstance(result, xr.DataTree) and not is_saved_fit(result):
            names, values = flatten_draws(result, name)
            draws[-1] = dict(zip(names, values.T))
    for panel, label in zip(axes, labels):
        intervals = table[["lower", "estimate", "upper"]].sel(parameter=label).to_dataarray()
        _draw_panel(panel, intervals.values.T, [result_draws.get(label) for result_draws in draws])
        panel.set_xlabel(escape_mathtext(label))

    handles = [
        Line2D(
            [],
            [],
            **(
                get_line_style(index)
                if result_draws
                else get_line_style(index, linestyle="-", marker="D")
            ),
            ms=4,
        )
        for index, result_draws in enumerate(draws)
    ]
    names = [escape_mathtext(name) for name in results]
    if ax is None:
        figure = axes[0].figure
        column_count = int(12 * figure.get_figwidth() // (max(map(len, names)) + 7))
        figure.legend(
            handles, names, loc="outside upper center", ncols=max(column_count, 1), frameon=False
        )
        figure.supxlabel(
            f"Bars: estimates and {100 * prob:.6g}% intervals", fontsize="small", color="0.35"
        )
    else:
        axes[0].legend(handles, names, frameon=False, fontsize="small")
    return axes


def select_parameters(labels: list[str], var_names: str | Sequence[str] | None) -> list[str]:
    """Return the `labels` that `var_names` selects by variable or by entry; by default all."""
    if var_names is not None:
        selected = []
        for name in [var_names] if isinstance(var_names, str) else var_names:
            matches = [label for label in labels if name in (label, label.partition("[")[0])]
            if not matches:
                raise ValueError(
                    f"var_names has {name!r}, but the parameters are: {', '.join(labels[:20])}."
                )
            selected += matches
        labels = list(dict.fromkeys(selected))
    if not 1 <= len(labels) <= MAX_PANELS:
        raise ValueError(
            f"Choose 1 to {MAX_PANELS} parameters with var_names; there are {len(labels):,}."
        )
    return labels


def _create_panels(panel_count: int) -> Array:
    column_count = (
        panel_count if panel_count <= 3 else 2 if panel_count == 4 else 3 if panel_count <= 9 else 4
    )
    row_count = -(-panel_count // column_count)
    size = (max(3.1 * column_count, 4.8), 2.4 * row_count + 0.7)
    figure = plt.figure(figsize=size, layout=ConstrainedLayoutEngine(wspace=0.06))
    return np.array(
        [figure.add_subplot(row_count, column_count, index + 1) for index in range(panel_count)]
    )


def _draw_panel(ax: Axes, intervals: Array, draws: list[Array | None]) -> None:
    """Draw the densities of `draws` above y = 0, and (lower, estimate, upper) rows below it."""
    curves = {
        index: _estimate_density(values) for index, values in enumerate(draws) if values is not None
    }
    limits = _compute_panel_limits(intervals, [grid for grid, _ in curves.values()])
    max_density = max((densities.max(initial=0.0) for _, densities in curves.values()), default=0.0)
    for index, (grid, densities) in curves.items():
        in_range = (grid >= limits[0]) & (grid <= limits[1])
        grid, densities = grid[in_range], densities[in_range] / (max_density or 1.0)
        ax.fill_between(
            grid, densities, color=get_line_style(index)["color"], alpha=0.13, linewidth=0
        )
        ax.plot(grid, densities, **get_line_style(index), linewidth=1.5)

    low, high = pad_limits(limits, -0.015)
    for index, (lower, estimate, upper) in enumerate(intervals):
        y_position, color = -0.1 * (index + 1), get_line_style(index)["color"]
        ax.plot(np.clip([lower, upper], low, high), [y_position] * 2, color=color, linewidth=1.8)
        if low <= estimate <= high:
            ax.plot(
                estimate, y_position, "o" if index in curves else "D", color=color, markersize=4.5
            )
        for edge, marker, side, is_clipped in (
            (low, "<", 1, lower < low),
            (high, ">", -1, upper > high),
        ):
            if is_clipped:
                ax.plot(edge, y_position, marker, color=color, markersize=5)
            if side * estimate < side * edge:
                ax.annotate(
                    f"{estimate:.3g}",
                    (edge, y_position),
                    (6 * side, 0),
                    textcoords="offset points",
                    ha="left" if side > 0 else "right",
                    va="center",
                    color=color,
                    fontsize=8,
                    bbox={"facecolor": "white", "linewidth": 0, "pad": 0.5},
                )
    if max_density:
        ax.axhline(0, color=REFERENCE_COLOR, linewidth=0.6)
    ax.set(xlim=limits, ylim=(-0.1 * (len(intervals) + 1), 1.05 if max_density else 0), yticks=[])
    ax.locator_params(axis="x", nbins=5)
    ax.spines[["top", "right", "left"]].set_visible(False)


def _estimate_density(draws: Array) -> tuple[Array, Array]:
    """Return a grid and the Gaussian KDE of `draws` on it; both are empty for constant draws."""
    draws = draws[np.abs(draws) < 1e300]
    if draws.size < 2:
        return np.zeros(0), np.zeros(0)
    (center,), (scale,), (has_variation,) = compute_location_scale(draws[None])
    if not has_variation or scale < 1e-13 * abs(center):
        return np.zeros(0), np.zeros(0)
    standardized = (draws - center).clip(-1e3 * scale, 1e3 * scale) / scale
    bandwidth = 1.1 * min(standardized.std(), 1.0) * draws.size**-0.2
    low, high = np.quantile(standardized, [0.002, 0.998]).clip(-60, 60)
    grid = np.arange(low - 2 * bandwidth, high + 2 * bandwidth, bandwidth / 4)
    counts = bin_points(
        as_kernel_input(standardized[None]),
        np.ones((1, draws.size)),
        grid[0],
        bandwidth / 4,
        grid.size,
    )[0]
    densities = gaussian_filter1d(counts, 4.0, mode="constant") / (draws.size * bandwidth / 4)
    visible = np.flatnonzero(densities > 0.01 * densities.max())
    visible_slice = slice(visible[0], visible[-1] + 1)
    return center + scale * grid[visible_slice], densities[visible_slice] / scale


def _compute_panel_limits(intervals: Array, grids: list[Array]) -> AxisLimits:
    """Return limits that span all values near the narrowest interval."""
    with np.errstate(all="ignore"):
        widths = np.nan_to_num(intervals[:, 2] - intervals[:, 0], nan=np.inf, posinf=np.inf)
        if not np.isfinite(intervals[:, 1]).any():
            return -1.0, 1.0
        narrowest_index = np.lexsort((widths, ~np.isfinite(intervals[:, 1])))[0]
        center = intervals[narrowest_index, 1]
        # The intervals of an exact fit have zero width.
        reference_width = (
            widths[narrowest_index] if 0 < widths[narrowest_index] < np.inf else abs(center) or 1.0
        )
        endpoints = np.concatenate([intervals.ravel(), *grids])
        endpoints = endpoints[np.abs(endpoints - center) <= _MAX_INTERVAL_WIDTHS * reference_width]
    low, high = float(endpoints.min()), float(endpoints.max())
    return pad_limits(
        (low, high) if high > low else (low - reference_width / 2, high + reference_width / 2), 0.05
    )
