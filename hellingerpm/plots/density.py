"""A histogram of the data with the fitted density."""

from collections.abc import Callable
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from hellingerpm.data.design import subsample_rows
from hellingerpm.numerics.compilation import Array
from hellingerpm.numerics.validation import check_positive
from hellingerpm.plots.canvas import (
    MODEL_COLOR,
    OUTLIER_COLOR,
    add_legend,
    compute_axis_limits,
    escape_mathtext,
    get_or_create_axes,
    pad_limits,
)
from hellingerpm.plots.fit_access import (
    check_fit,
    compute_quantile_residuals,
    format_fit_label,
    get_regression_components,
    get_residual_label,
)
from hellingerpm.regression.solutions.base import RegressionSolution
from hellingerpm.results.fit import Fit

_MAX_BINS, _MAX_OUTLIER_MARKERS = 100, 25


def plot_density(fit: Fit, ax: Axes | None = None, *, bins: int | None = None) -> Axes:
    """Draw a histogram of the data under the fitted density, with the outliers marked.

    A sample is drawn in its own units. For a regression, the quantile residuals are drawn
    against the standard normal density. The legend counts the values outside the axis limits.

    Parameters
    ----------
    fit : Fit
        Of a regression or a sample.
    ax : matplotlib.axes.Axes, optional
    bins : int, optional
        The approximate bin count. For lattice data the width is a multiple of the step.

    Returns
    -------
    matplotlib.axes.Axes
    """
    if bins is not None:
        check_positive("bins", bins, integer=True)
    if check_fit(fit).solution.exact_fit:
        raise ValueError('An exact fit has a scale of zero, and so no density. Use kind="fit".')
    specification, solution = get_regression_components(fit, "density")
    problem, discrete = solution.problem, False
    if problem.identically_distributed:
        values, name = problem.response, specification.response
        if problem.family.location_scale and problem.offset is not None:
            values, name = values - problem.offset, f"{name} minus its offset"
        evaluate_density, discrete = _build_sample_density(solution), problem.family.discrete
    else:
        values, name, evaluate_density = (
            compute_quantile_residuals(fit),
            get_residual_label(fit),
            _compute_normal_density,
        )

    ax = get_or_create_axes(ax)
    outliers, counts = fit.outliers.values, fit.solution.counts
    low, high = compute_axis_limits(values, ~outliers, max_extension=3.0)
    in_range = (values >= low) & (values <= high)
    # Bins must resolve the model's modes, which in a mixture are narrower than the IQR implies.
    peak_density = np.quantile(evaluate_density(subsample_rows(values[in_range])), 0.8)
    edges = _compute_bin_edges(
        values[in_range], counts[in_range], ~outliers[in_range], bins, discrete, peak_density
    )
    bin_width = edges[1] - edges[0]
    heights, outlier_heights = (
        np.histogram(values[rows], edges, weights=counts[rows])[0] / counts.sum() / bin_width
        for rows in (in_range, in_range & outliers)
    )
    limits = pad_limits((edges[0], edges[-1]), 0.05)
    if not problem.identically_distributed:
        limits = min(limits[0], -3.5), max(limits[1], 3.5)
    bars: Any
    style: dict[str, Any]
    if discrete and bin_width == 1:
        bars = ax.bar(edges[:-1] + 0.5, heights, 0.85, color="0.78")
        x_values, style = (
            np.round(edges[:-1] + 0.5),
            {"marker": "o", "markersize": 4, "linewidth": 0.8},
        )
        ax.xaxis.set_major_locator(MaxNLocator(integer=True))
    else:
        bars = ax.stairs(heights, edges, fill=True, color="0.78")
        x_values, style = np.linspace(*limits, 600), {"linewidth": 1.8}
        x_values = np.unique(np.round(x_values)) if discrete else x_values
    model_density = evaluate_density(x_values)
    ax.plot(x_values, model_density, color=MODEL_COLOR, label=format_fit_label(fit), **style)
    # A density may be unbounded at the boundary of its support.
    y_max = 1.06 * min(max(model_density.max(), heights.max()), 2 * heights.max())
    ax.set(xlim=limits, ylim=(0, y_max), xlabel=escape_mathtext(name))
    ax.set_ylabel("probability" if discrete else "density")
    outlier_values = np.unique(values[in_range & outliers])
    if outlier_values.size > _MAX_OUTLIER_MARKERS:
        ax.stairs(
            outlier_heights, edges, fill=True, color=OUTLIER_COLOR, alpha=0.7, label="outliers"
        )
        outlier_values = outlier_values[:0]
    _mark_outliers(ax, outlier_values, counts, (values < low, values > high))
    add_legend(ax, [(bars, "data")])
    return ax


def _compute_normal_density(residuals: Array) -> Array:
    return np.exp(-(residuals.clip(-50, 50) ** 2) / 2) / np.sqrt(2 * np.pi)


def _build_sample_density(solution: RegressionSolution) -> Callable[[Array], Array]:
    problem = solution.problem.first_row

    def evaluate_density(x_values: Array) -> Array:
        y = ((x_values - problem.response_shift) / problem.response_scale)[None]
        point = problem.family.broadcast_point(problem.compute_point(solution.theta[None]), y.shape)
        with np.errstate(all="ignore"):
            heights = (
                np.exp(problem.family.compute_logp_and_scores(y, point)[0][0])
                / problem.response_scale
            )
        return np.where(np.isfinite(heights), heights, 0.0)

    return evaluate_density


def _compute_bin_edges(
    values: Array,
    counts: Array,
    inliers: Array,
    bins: int | None,
    discrete: bool,
    peak_density: float,
) -> Array:
    """Return equally spaced bin edges, by the Freedman-Diaconis rule if `bins` is None."""
    low, span = values.min(), np.ptp(values)
    if bins is None:
        rows = inliers if inliers.any() else ~inliers
        quartiles = np.quantile(
            values[rows], [0.25, 0.75], weights=counts[rows], method="inverted_cdf"
        )
        inlier_range = np.ptp(values[rows])
        width_scale = min(2 * np.ptp(quartiles), 1 / max(peak_density, 1e-300))
        bin_width = min(width_scale / counts[rows].sum() ** (1 / 3), inlier_range / 7)
        bin_width = max(bin_width, span / _MAX_BINS)
    else:
        bin_width = span / bins
    # For lattice data, a bin width that is not a multiple of the step causes aliasing.
    distinct = np.unique(values)
    step = 1.0 if discrete or not span else np.diff(distinct).min()
    steps = (distinct - low) / step if step > 1e-4 * span else np.full(1, 0.5)
    if discrete or np.abs(steps - np.round(steps)).max() < 1e-3:
        use_unit_bins = discrete and bins is None and span <= 40
        bin_width = step if use_unit_bins else step * max(np.round(bin_width / step), 1.0)
        low = np.floor(low) - 0.5 if discrete else low - step / 2
        return low + bin_width * np.arange(int((values.max() - low) / bin_width) + 2)
    return np.linspace(low, values.max(), int(np.ceil(span / bin_width - 1e-9)) + 1)


def _mark_outliers(
    ax: Axes, outlier_values: Array, counts: Array, out_of_range: tuple[Array, Array]
) -> None:
    """Mark `outlier_values` on the x axis, and add the `out_of_range` counts to the legend."""
    if outlier_values.size:
        ax.plot(
            outlier_values,
            np.full(outlier_values.size, 0.02),
            "x",
            color=OUTLIER_COLOR,
            label="outlier",
            transform=ax.get_xaxis_transform(),
            markersize=5.5,
            markeredgewidth=1.3,
        )
    for rows, marker, edge in zip(out_of_range, "<>", (0.015, 0.985)):
        if rows.any():
            label = f"{counts[rows].sum():,.0f} off the scale"
            ax.plot(edge, 0.02, marker, color=OUTLIER_COLOR, label=label, transform=ax.transAxes)
