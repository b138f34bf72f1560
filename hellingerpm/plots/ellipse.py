"""Two columns of a multivariate sample, with the fitted ellipses."""

from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes
from scipy.special import chdtri

from hellingerpm.numerics.compilation import Array
from hellingerpm.plots.canvas import (
    LegendEntries,
    compute_axis_limits,
    draw_rows,
    escape_mathtext,
    get_line_style,
    pad_limits,
)
from hellingerpm.results.fit import Fit


def draw_ellipses(
    ax: Axes, fits: dict[str, Fit], prob: float, columns: Sequence[str] | None
) -> tuple[Array, LegendEntries]:
    """Draw the rows, and for each fit the ellipse with probability `prob` under the model."""
    first_fit = next(iter(fits.values()))
    (data,) = first_fit.specification.get_observed_data().data_vars.values()
    names = data["column"].values.tolist()
    selected = names[:2] if columns is None else [str(name) for name in columns]
    if len(set(selected) & set(names)) != 2 or len(selected) != 2:
        raise ValueError(f'columns must name two of {names[:20]}. Or use kind="weights".')
    column_indices, outliers = [names.index(name) for name in selected], first_fit.outliers.values
    points, angles = data.values[:, column_indices].T, np.linspace(0, 2 * np.pi, 200)
    axis_limits, entries = [compute_axis_limits(values, ~outliers) for values in points], []
    for index, (name, fit) in enumerate(fits.items()):
        cov = fit.params["cov"].values[np.ix_(column_indices, column_indices)]
        standard_deviations = np.sqrt(cov.diagonal())
        phase = np.arccos(np.clip(cov[0, 1] / (standard_deviations.prod() or 1.0), -1, 1))
        offsets = (
            np.sqrt(chdtri(2, 1 - prob))
            * standard_deviations[:, None]
            * np.cos([angles, angles - phase])
        )
        ellipse = fit.params["mu"].values[column_indices, None] + offsets
        for axis, values in enumerate(ellipse):
            endpoints = np.r_[axis_limits[axis], values.clip(*pad_limits(axis_limits[axis], 1 / 3))]
            axis_limits[axis] = endpoints.min(), endpoints.max()
            ellipse[axis] = values.clip(*pad_limits(axis_limits[axis], 1e3))
        (line,) = ax.plot(*ellipse, **get_line_style(index), linewidth=1.8, zorder=3)
        entries.append((line, f"{name}, {100 * prob:.6g}%"))
    ax.set(xlabel=escape_mathtext(selected[0]), ylabel=escape_mathtext(selected[1]))
    return draw_rows(ax, points[0], points[1], outliers, (axis_limits[0], axis_limits[1])), entries
