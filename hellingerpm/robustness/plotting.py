"""Plots of study results."""

from typing import Any

import numpy as np
import xarray as xr

# The variable that is plotted by default, by study.
_DEFAULT_VARIABLES = {
    "sensitivity_curve": "influence",
    "influence_function": "influence",
    "asymptotic_variance": "efficiency",
    "gross_error_sensitivity": "sensitivity",
    "maximum_bias": "bias",
    "breakdown_point": "breakdown_point",
    "simulate": "efficiency",
    "coverage": "coverage",
    "wrong_family": "variance",
}
_AXIS_LABELS = {
    "value": "response of the added point",
    "contamination": "share of bad rows",
    "replaced": "share of rows replaced",
    "size": "rows",
    "breakdown_point": "breakdown point",
    "mse": "mean squared error",
    "rejected": "share of rows rejected",
    "sensitivity": "gross-error sensitivity",
}


def plot(
    result: xr.Dataset, variable: str | None = None, ax: Any = None, *, parameter: str | None = None
) -> Any:
    """Draw the result of any study.

    A variable with a numeric dimension gives one curve per method; others give a dot plot. Bands
    and bars span two Monte Carlo standard errors on each side.

    Parameters
    ----------
    result : xarray.Dataset
        From a study. Use ``.sel`` first if it has both dimensions `size` and `contamination`.
    variable : str, optional
        By default the study's main result; for `simulate` under contamination, `mse`.
    ax : matplotlib.axes.Axes, optional
    parameter : str, optional
        By default the first, or in a regression the first slope.

    Returns
    -------
    matplotlib.axes.Axes
    """
    from hellingerpm.plots.canvas import escape_mathtext, get_or_create_axes

    study = result.attrs.get("study") if isinstance(result, xr.Dataset) else None
    if study == "contaminated_sample":
        return _draw_sample(result, get_or_create_axes(ax))
    if study not in _DEFAULT_VARIABLES:
        raise TypeError(
            "result must be the Dataset that a study of hellingerpm.robustness returns."
        )
    if variable is None:
        is_contaminated = study == "simulate" and result["contamination"].any()
        variable = "mse" if is_contaminated else _DEFAULT_VARIABLES[study]
    if variable not in result.data_vars or "replication" in result[variable].dims:
        names = [str(name) for name in result.data_vars if "replication" not in result[name].dims]
        raise ValueError(f"variable must be one of {', '.join(names)}; got {variable!r}.")
    result = _select_parameter(result, parameter)
    result = result if "estimator" in result.dims else result.expand_dims("estimator")
    values = result[variable].broadcast_like(result["estimator"])
    errors = 2 * result.get(f"{variable}_se", xr.zeros_like(values))
    x_dims = [str(dim) for dim in values.dims if dim != "estimator"]
    if len(x_dims) > 1:
        raise ValueError(f"{variable} has dimensions {' and '.join(x_dims)}; select one with .sel.")

    # In a new figure, the layout engine reserves space for a legend beside the axes.
    legend_options = {"loc": "center left", "bbox_to_anchor": (1, 0.5)} if ax is None else {}
    ax = get_or_create_axes(ax)
    label = "maximum bias" if (study, variable) == ("maximum_bias", "bias") else variable
    label = _AXIS_LABELS.get(label, label)
    if "parameter" in result[variable].coords:
        label = f"{label}: {escape_mathtext(result['parameter'].item())}"
    reference = _get_reference_value(result, study, variable)
    if x_dims and x_dims[0] != "distribution":
        _draw_curves(ax, values, errors, x_dims[0], reference)
        ax.set(xlabel=_AXIS_LABELS[x_dims[0]], ylabel=label)
    else:
        _draw_dots(ax, values, errors, reference)
        ax.set(xlabel=label)
    if np.isinf(values).any():
        marker = ">" if x_dims in ([], ["distribution"]) else "^"
        ax.plot([], [], marker, color="0.35", mfc="none", label="unbounded")
    if ax.get_legend_handles_labels()[0]:
        ax.legend(framealpha=0.7, edgecolor="none", **legend_options)
    return ax


def _select_parameter(result: xr.Dataset, parameter: str | None) -> xr.Dataset:
    labels = np.atleast_1d(result["parameter"]).tolist()
    if parameter is None:
        slopes = [label for label in labels if label.startswith("coef[")][1:]
        parameter = (slopes or labels)[0]
    if parameter not in labels:
        raise ValueError(f"parameter must be one of {', '.join(labels)}; got {parameter!r}.")
    return result.sel(parameter=parameter) if "parameter" in result.dims else result


def _get_reference_value(
    result: xr.Dataset, study: str, variable: str
) -> tuple[float, str | None] | None:
    """Return the position and label of the reference line for `variable`, or None."""
    if variable == "efficiency":
        return 1.0, "Cramér–Rao bound"
    if variable == "coverage":
        return result.attrs["prob"], "nominal"
    if variable == "breakdown_point":
        return float(result["upper_bound"]), "upper bound"
    return (0.0, None) if variable in ("influence", "bias") else None


def _needs_log_scale(values: Any) -> bool:
    finite = values[np.isfinite(values)]
    return bool(finite.size and finite.min() > 0 and finite.max() > 50 * finite.min())


def _draw_curves(
    ax: Any, values: xr.DataArray, errors: xr.DataArray, x_dim: str, reference: tuple | None
) -> None:
    from hellingerpm.plots.canvas import REFERENCE_COLOR, escape_mathtext, get_line_style

    values, errors = (
        array.sortby(x_dim).transpose("estimator", x_dim) for array in (values, errors)
    )
    x = values[x_dim].values
    for series_index, (name, y, error) in enumerate(
        zip(values["estimator"].values, values.values, errors.values)
    ):
        style = get_line_style(series_index)
        ax.plot(
            x, y, label=escape_mathtext(name), marker="o" if x.size < 15 else None, ms=3.5, **style
        )
        if np.nan_to_num(error).any():
            ax.fill_between(x, y - error, y + error, color=style["color"], alpha=0.15, lw=0)
        for start in x[np.isinf(y)][:1]:
            _mark_infinity(
                ax, start, 0.98 - 0.04 * series_index, "^", ax.get_xaxis_transform(), style
            )
    if reference is not None:
        ax.axhline(reference[0], color=REFERENCE_COLOR, lw=0.8, zorder=0, label=reference[1])
    elif _needs_log_scale(values.values):
        ax.set_yscale("log")
    if x_dim == "size" and _needs_log_scale(x):
        ax.set_xscale("log")


def _draw_dots(
    ax: Any, values: xr.DataArray, errors: xr.DataArray, reference: tuple | None
) -> None:
    from hellingerpm.plots.canvas import REFERENCE_COLOR, escape_mathtext, get_line_style

    grouped = "distribution" in values.dims
    names = values["estimator"].values
    ticks = values["distribution"].values if grouped else names
    for series_index, name in enumerate(names):
        x, error = (np.atleast_1d(array.isel(estimator=series_index)) for array in (values, errors))
        offset = 0.6 * ((series_index + 0.5) / names.size - 0.5)
        y_positions, style = (
            np.arange(x.size) + (offset if grouped else series_index),
            get_line_style(series_index),
        )
        ax.errorbar(
            np.where(np.isinf(x), np.nan, x), y_positions, xerr=np.nan_to_num(error, posinf=0.0),
            fmt="osD^v"[series_index % 5], ms=5, color=style["color"],
            label=escape_mathtext(name) if grouped else None,
        )  # fmt: skip
        for y_position in y_positions[np.isinf(x)]:
            _mark_infinity(ax, 0.98, y_position, ">", ax.get_yaxis_transform(), style)
    ax.set_yticks(np.arange(ticks.size), [escape_mathtext(tick) for tick in ticks])
    ax.set_ylim(ticks.size - 0.5, -0.5)
    ax.margins(x=0.2 if np.isinf(values).any() else 0.05)
    ax.grid(axis="y", color="0.92")
    if reference is not None:
        ax.axvline(reference[0], color=REFERENCE_COLOR, lw=0.8, zorder=0, label=reference[1])
    elif _needs_log_scale(values.values):
        ax.set_xscale("log")


def _mark_infinity(ax: Any, x: float, y: float, marker: str, transform: Any, style: dict) -> None:
    ax.plot(x, y, marker, transform=transform, color=style["color"], mfc="none")


def _draw_sample(sample: xr.Dataset, ax: Any) -> Any:
    from hellingerpm.plots.canvas import compute_axis_limits, draw_rows

    x_name = "x1" if "x1" in sample else "obs"
    x, y, is_outlier = (sample[name].values for name in (x_name, "y", "outlier"))
    draw_rows(
        ax,
        1.0 * x,
        y,
        is_outlier,
        (compute_axis_limits(1.0 * x, ~is_outlier), compute_axis_limits(y, ~is_outlier)),
        names=("clean", "bad"),
    )
    ax.set(xlabel=x_name, ylabel="y")
    ax.legend(frameon=False)
    return ax
