"""Shared plot utilities: colors, text escaping, axis limits, row markers and legends."""

from collections.abc import Sequence
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.transforms import Bbox, ScaledTranslation

from hellingerpm.data.design import compute_location_scale
from hellingerpm.numerics.compilation import Array

type AxisLimits = tuple[float, float]
# (artist, label) pairs of a legend.
type LegendEntries = list[tuple[Any, str]]

# Based on the Okabe-Ito palette. Line styles distinguish the series in grayscale.
_COLORS = ("#0072B2", "#E69F00", "#009E73", "#CC79A7", "#56B4E9", "#000000", "#8C6D31")
_LINE_STYLES = ("-", "--", "-.", ":")
MODEL_COLOR, OUTLIER_COLOR, DATA_COLOR, REFERENCE_COLOR = _COLORS[0], "#D55E00", "0.35", "0.6"
RASTERIZE_ROW_COUNT = 2000
_MAX_LABELS = 12
_OUT_OF_RANGE_LABEL = "off the scale"


def get_line_style(series_index: int, **overrides: Any) -> dict[str, Any]:
    """Return the color and line style of series `series_index`, updated with `overrides`."""
    return {
        "color": _COLORS[series_index % len(_COLORS)],
        "linestyle": _LINE_STYLES[series_index % len(_LINE_STYLES)],
        **overrides,
    }


def escape_mathtext(text: Any) -> str:
    """Escape dollar signs, so that Matplotlib does not parse `text` as mathtext."""
    return str(text).replace("$", r"\$")


def get_or_create_axes(ax: Axes | None, height: float = 4.2) -> Axes:
    """Return `ax`, or the axes of a new figure of this `height` in inches if it is None."""
    if ax is None:
        ax = plt.subplots(figsize=(6.0, height), layout="constrained")[1]
        ax.spines[["top", "right"]].set_visible(False)
    if not isinstance(ax, Axes):
        raise TypeError(f"ax must be a Matplotlib Axes; got {type(ax).__name__}.")
    return ax


def set_row_labels(ax: Axes, labels: Sequence[str]) -> None:
    """Label the y coordinates 0, 1, ... of `ax` from the top down."""
    ax.set_yticks(range(len(labels)), labels)
    ax.set_ylim(len(labels) - 0.4, -0.6)


def compute_axis_limits(
    values: Array, inliers: Array | None = None, max_extension: float = 10.0
) -> AxisLimits:
    """Return the range of `values` without their extreme outliers.

    The range starts at the robust center of the `inliers`. It is extended three times: to inliers
    within 10 spans, to all values within `max_extension` spans, and then within 0.4 spans.
    """
    finite = np.abs(values) < 1e305
    inlier_values = (
        values[finite & inliers]
        if inliers is not None and (finite & inliers).any()
        else values[finite]
    )
    if not inlier_values.size:
        return -1.0, 1.0
    (center,), (scale,), _ = compute_location_scale(inlier_values[None])
    low = high = float(center)
    span = 2 * float(scale or abs(center) or 1.0)
    # The last extension prevents a limit from splitting a cluster.
    for candidates, factor in (
        (inlier_values, 10.0),
        (values[finite], max_extension),
        (values[finite], 0.4),
    ):
        in_range = candidates[
            (candidates >= low - factor * span) & (candidates <= high + factor * span)
        ]
        low, high = float(in_range.min()), float(in_range.max())
        span = high - low or span
    return (low, high) if high > low else (low - span / 4, high + span / 4)


def pad_limits(limits: AxisLimits, fraction: float = 0.06) -> AxisLimits:
    """Extend `limits` on both sides by `fraction` of their span."""
    margin = fraction * (limits[1] - limits[0])
    return limits[0] - margin, limits[1] + margin


def draw_rows(
    ax: Axes,
    x: Array,
    y: Array,
    outliers: Array,
    axis_limits: tuple[AxisLimits, AxisLimits],
    colors: tuple[str, str] = (DATA_COLOR, OUTLIER_COLOR),
    names: tuple[str | None, str | None] = ("data", "outlier"),
) -> Array:
    """Draw one marker per row, and return the plotted coordinates, of shape (rows, 2).

    A row outside `axis_limits` is clipped to the boundary and drawn as an arrowhead.
    """
    points = np.column_stack([x, y])
    low, high = np.transpose([pad_limits(limits, 0.04) for limits in axis_limits])
    overflow_sign = (points > high).astype(int) - (points < low)
    points = points.clip(low, high)
    ax.set(xlim=pad_limits(axis_limits[0]), ylim=pad_limits(axis_limits[1]))

    out_of_range = overflow_sign.any(axis=1)
    for is_outlier, color, name in zip((False, True), colors, names):
        rows = (outliers == is_outlier) & ~out_of_range
        if rows.any():
            density_ratio = max(rows.sum() / 150, 1.0)
            ax.plot(
                *points[rows].T,
                "x" if is_outlier else "o",
                color=color,
                label=name,
                markersize=max((5.5 if is_outlier else 4.5) * density_ratio**-0.22, 1.2),
                markeredgewidth=1.3 * density_ratio**-0.22 if is_outlier else 0,
                alpha=max(0.9 * density_ratio**-0.25, 0.15),
                rasterized=rows.sum() > RASTERIZE_ROW_COUNT,
                zorder=2,
            )
    label = (
        None if _OUT_OF_RANGE_LABEL in ax.get_legend_handles_labels()[1] else _OUT_OF_RANGE_LABEL
    )
    for marker, axis, side in (("^", 1, 1), ("v", 1, -1), (">", 0, 1), ("<", 0, -1)):
        for is_outlier, color in zip((False, True), colors):
            rows = (overflow_sign[:, axis] == side) & (outliers == is_outlier)
            if rows.any():
                ax.plot(
                    *points[rows].T,
                    marker,
                    color=color,
                    markersize=5.5,
                    label=label,
                    rasterized=rows.sum() > RASTERIZE_ROW_COUNT,
                )
                label = None
    return points


def annotate_rows(ax: Axes, points: Array, selected: Array, labels: pd.Index) -> None:
    """Annotate up to `_MAX_LABELS` `selected` rows, omitting labels that would overlap."""
    if selected.sum() > _MAX_LABELS:
        return
    # Coordinates in typographic points; a character is about 5 wide and 8 high.
    display_points = ax.transData.transform(points[selected]) * 72 / ax.figure.dpi
    occupied_boxes = [Bbox.from_bounds(x - 2, y - 2, 4, 4) for x, y in display_points]
    axes_box = Bbox(ax.bbox.get_points() * 72 / ax.figure.dpi).padded(5)
    for point, (x, y), label in zip(points[selected], display_points, labels[selected]):
        text = str(label).removesuffix(" 00:00:00")
        width = 5 * len(text)
        for dx, dy in ((5, -4), (-5 - width, -4), (-width / 2, 5), (-width / 2, -13)):
            box = Bbox.from_bounds(x + dx, y + dy, width, 8)
            if (
                axes_box.contains(*box.p0)
                and axes_box.contains(*box.p1)
                and not box.count_overlaps(occupied_boxes)
            ):
                occupied_boxes.append(box)
                ax.annotate(
                    escape_mathtext(text),
                    point,
                    (dx, dy),
                    textcoords="offset points",
                    va="bottom",
                    fontsize=8,
                    color=OUTLIER_COLOR,
                ).set_in_layout(False)
                break


def add_legend(ax: Axes, leading_entries: Sequence[tuple[Any, str]] = ()) -> None:
    """Add a legend above `ax`, with `leading_entries` before the labeled artists."""
    entries = [*leading_entries, *zip(*ax.get_legend_handles_labels())]
    if not entries:
        return
    available_width, widths = (
        17 * ax.bbox.width / ax.figure.dpi,
        [len(name) + 6 for _, name in entries],
    )
    feasible_column_counts = (
        column_count
        for column_count in range(len(entries), 0, -1)
        if sum(column.max() for column in np.array_split(widths, column_count)) <= available_width
    )
    row_count = -(-len(entries) // next(feasible_column_counts, 1))
    legend = ax.legend(
        *zip(*entries),
        loc="lower left",
        bbox_to_anchor=(0, 1),
        frameon=False,
        fontsize="small",
        ncols=-(-len(entries) // row_count),
        borderaxespad=0.2,
        columnspacing=1.2,
        handletextpad=0.5,
    )
    # Title placement accounts for child axes but not for legends, so an invisible inset, sized in
    # inches, reserves the legend's height.
    corner_transform = ax.figure.dpi_scale_trans + ScaledTranslation(0, 1, ax.transAxes)  # type: ignore[arg-type]
    ax.inset_axes((0, 0, 0.01, 0.18 * row_count + 0.06), transform=corner_transform).set_axis_off()
    for handle in legend.legend_handles:
        # Dense plots use small, translucent markers; restore their size and opacity.
        if isinstance(handle, plt.Line2D) and handle.get_marker() in ("o", "x"):
            handle.set(
                alpha=1.0, markersize=5.0, markeredgewidth=1.2 * (handle.get_marker() == "x")
            )
