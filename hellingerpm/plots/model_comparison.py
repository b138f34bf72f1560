"""The plot of the ranking that `compare_models` returns."""

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from hellingerpm.plots.canvas import (
    MODEL_COLOR,
    REFERENCE_COLOR,
    add_legend,
    escape_mathtext,
    get_or_create_axes,
    set_row_labels,
)


def plot_compare_models(table: pd.DataFrame, ax: Axes | None = None) -> Axes:
    """Draw each model's difference in score from the best, with one and two standard errors.

    Parameters
    ----------
    table : pandas.DataFrame
        From `compare_models`.
    ax : matplotlib.axes.Axes, optional

    Returns
    -------
    matplotlib.axes.Axes
    """
    if not isinstance(table, pd.DataFrame) or not {"score_diff", "dse", "warning"} <= set(table):
        raise TypeError(f"table must be the result of compare_models; got {type(table).__name__}.")
    differences, errors = table["score_diff"].to_numpy(), table["dse"].to_numpy()
    ax, positions = get_or_create_axes(ax, height=1.3 + 0.35 * len(table)), np.arange(len(table))
    ax.axvline(0.0, color=REFERENCE_COLOR, linestyle="--", linewidth=0.9)
    for multiple, width, label in ((1, 3.0, "1 standard error"), (2, 1.0, "2 standard errors")):
        bounds = differences - multiple * errors, differences + multiple * errors
        ax.hlines(positions, *bounds, color=MODEL_COLOR, linewidth=width, label=label)
    ax.plot(differences, positions, "o", color=MODEL_COLOR, markerfacecolor="white")
    names = [
        escape_mathtext(name) + " (unreliable)" * bool(warning)
        for name, warning in table["warning"].items()
    ]
    set_row_labels(ax, names)
    ax.set_xlabel("cross-validated score, minus that of the best model")
    add_legend(ax)
    return ax
