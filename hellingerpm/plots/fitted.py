"""The data with fitted lines, their bands and the outliers."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from matplotlib.patches import Patch

from hellingerpm.numerics.compilation import Array
from hellingerpm.numerics.validation import check_probability
from hellingerpm.plots.canvas import (
    DATA_COLOR,
    MODEL_COLOR,
    RASTERIZE_ROW_COUNT,
    REFERENCE_COLOR,
    AxisLimits,
    LegendEntries,
    add_legend,
    annotate_rows,
    compute_axis_limits,
    draw_rows,
    escape_mathtext,
    get_line_style,
    get_or_create_axes,
    pad_limits,
)
from hellingerpm.plots.ellipse import draw_ellipses
from hellingerpm.plots.fit_access import check_fit, format_fit_label, get_known_values
from hellingerpm.plots.predictor_axis import PredictorAxis, find_predictor_axis
from hellingerpm.regression.prediction import build_prediction_rows, predict_fit
from hellingerpm.regression.solutions.base import RegressionSolution
from hellingerpm.regression.specification import RegressionSpecification
from hellingerpm.results.fit import Fit
from hellingerpm.robust.subsets import make_low_discrepancy_sequence

# Curves are clipped this many axis spans beyond the limits, to avoid overflow in the renderer.
_CLIP_MARGIN = 1e3
# More error bars than this would fill the axes, which are about 400 typographic points wide.
_MAX_ERROR_BAR_COUNT = 500


def plot_fit(
    fits: Fit | Mapping[str, Fit],
    ax: Axes | None = None,
    *,
    prob: float = 0.95,
    bands: bool = True,
    labels: bool = True,
    columns: Sequence[str] | None = None,
) -> Axes:
    """Draw the data, one or several fits, and the outliers.

    With one predictor, the fit is a curve over the untransformed column. A second predictor that
    is a factor of up to six levels gives one curve per level. A multivariate sample has an ellipse.
    Any other model is drawn as observed against fitted values. Up to 500 rows with a known `sigma`
    have error bars.

    Parameters
    ----------
    fits : Fit or dict
        A fit, or fits of the same data keyed by legend label. The first gives bands and outliers.
    ax : matplotlib.axes.Axes, optional
    prob : float, default 0.95
        The bands' probability.
    bands : bool, default True
        Whether a curve has a confidence band for the mean and a prediction band for new rows.
    labels : bool, default True
        Whether to annotate the outliers with their row labels, if there are at most 12.
    columns : pair of str, optional
        The two columns to draw of a multivariate sample. By default the first two.

    Returns
    -------
    matplotlib.axes.Axes
    """
    check_probability("prob", prob)
    fits_by_label = _read_fits(fits)
    first_fit = next(iter(fits_by_label.values()))
    specification = first_fit.specification
    predictor_axes = [
        find_predictor_axis(fit.specification)
        if isinstance(fit.specification, RegressionSpecification)
        else None
        for fit in fits_by_label.values()
    ]
    if columns is not None and not specification.get_response_coords():
        raise ValueError("columns applies only to a multivariate sample.")
    ax = get_or_create_axes(ax)
    if specification.get_response_coords():
        points, entries = draw_ellipses(ax, fits_by_label, prob, columns)
    elif (
        all(predictor_axes)
        and len({(axis.name, axis.groups and axis.groups.name) for axis in predictor_axes if axis})
        == 1
    ):
        axes_by_label = dict(zip(fits_by_label, filter(None, predictor_axes)))
        draw_function = (
            _draw_curves if next(iter(axes_by_label.values())).groups is None else _draw_groups
        )
        points, entries = draw_function(ax, fits_by_label, axes_by_label, prob, bands)
    else:
        points, entries = _draw_against_fitted(ax, fits_by_label)
    _draw_error_bars(ax, first_fit, points)
    if labels:
        annotate_rows(ax, points, first_fit.outliers.values.ravel(), specification.obs)
    add_legend(ax, entries)
    return ax


def _read_fits(fits: Any) -> dict[str, Fit]:
    if not isinstance(fits, Mapping):
        return {format_fit_label(check_fit(fits, "fits")): fits}
    if not fits:
        raise ValueError("fits is empty.")
    fits_by_label = {
        escape_mathtext(name): check_fit(fit, f"fits[{name!r}]") for name, fit in fits.items()
    }
    first_fit, *other_fits = fits_by_label.values()
    for name, fit in zip(list(fits)[1:], other_fits):
        same_rows = fit.specification.obs.equals(first_fit.specification.obs)
        if not (
            same_rows
            and np.allclose(
                _get_observed_values(fit), _get_observed_values(first_fit), 1e-6, 0, True
            )
        ):
            raise ValueError(f"fits[{name!r}] has other rows or responses than the first fit.")
    return fits_by_label


def _get_observed_values(fit: Fit) -> Array:
    observed_variables = list(fit.specification.get_observed_data().data_vars.values())
    # With extreme fitted values, fitted + residuals loses the responses to cancellation.
    if len(observed_variables) == 1 and observed_variables[0].shape == fit.fitted.shape:
        return observed_variables[0].values
    return fit.fitted.values + fit.residuals.values


def _draw_error_bars(ax: Axes, fit: Fit, points: Array) -> None:
    """Draw the known sigma of each row that is within the axis limits, if the model has one."""
    sigma = get_known_values(fit, "sigma")
    if sigma is None or sigma.size > _MAX_ERROR_BAR_COUNT:
        return
    rows = np.isclose(points[:, 1], _get_observed_values(fit), rtol=1e-9, atol=0)
    style: dict[str, Any] = {"ecolor": REFERENCE_COLOR, "elinewidth": 0.8, "zorder": 1.5}
    ax.errorbar(points[rows, 0], points[rows, 1], sigma[rows], fmt="none", label="± sigma", **style)


def _draw_against_fitted(ax: Axes, fits: dict[str, Fit]) -> tuple[Array, LegendEntries]:
    first_fit, *other_fits = fits.values()
    y, x, outliers = (
        _get_observed_values(first_fit),
        first_fit.fitted.values,
        first_fit.outliers.values,
    )
    axis_limits = compute_axis_limits(x, ~outliers), compute_axis_limits(y, ~outliers)
    entries: LegendEntries = []
    for index, (name, fit) in enumerate(fits.items() if other_fits else ()):
        color = get_line_style(index)["color"]
        entries.append((Line2D([], [], color=color, marker="o", linestyle=""), name))
        if index:
            draw_rows(
                ax,
                fit.fitted.values,
                y,
                fit.outliers.values,
                axis_limits,
                (color,) * 2,
                (None, None),
            )
    if other_fits:
        points = draw_rows(
            ax, x, y, outliers, axis_limits, (MODEL_COLOR, MODEL_COLOR), (None, "outlier")
        )
    else:
        points = draw_rows(ax, x, y, outliers, axis_limits)
    endpoints = pad_limits(axis_limits[0])
    (line,) = ax.plot(
        endpoints,
        endpoints,
        color=REFERENCE_COLOR if other_fits else MODEL_COLOR,
        linewidth=1.2,
        zorder=3,
    )
    response = getattr(first_fit.specification, "response", "")
    ax.set(
        xlabel=escape_mathtext(f"fitted {response}"), ylabel=escape_mathtext(f"observed {response}")
    )
    return points, [*entries, (line, "observed = fitted")]


def _draw_curves(
    ax: Axes,
    fits: dict[str, Fit],
    predictor_axes: dict[str, PredictorAxis],
    prob: float,
    bands: bool,
) -> tuple[Array, LegendEntries]:
    first_fit, axis = next(iter(fits.values())), next(iter(predictor_axes.values()))
    specification = first_fit.specification
    assert isinstance(specification, RegressionSpecification)
    x, (y, response), outliers = (
        axis.positions,
        _get_plotted_response(specification),
        first_fit.outliers.values,
    )
    if axis.levels is None:
        x_limits = compute_axis_limits(x, ~outliers)
        grid = np.linspace(*x_limits, 300)
    else:
        x_limits, grid = (-0.3, len(axis.levels) - 0.7), np.arange(float(len(axis.levels)))
        x = x + 0.4 * (make_low_discrepancy_sequence(x.size) - 0.5)

    y_limits = compute_axis_limits(y, ~outliers)
    entries: LegendEntries = []
    for index, (name, fit) in enumerate(fits.items()):
        x_values, predicted = _predict_on_axis(fit, predictor_axes[name], grid, prob)
        if axis.levels is not None:
            # Each level's mean is a horizontal segment; NaN separates consecutive segments.
            x_values = (x_values[:, None] + [-0.32, 0.32, np.nan]).ravel()
            predicted = predicted.isel(obs=np.repeat(np.arange(grid.size), 3))
        mean = predicted["mean"].values.clip(*pad_limits(y_limits, _CLIP_MARGIN))
        if not ((mean >= y_limits[0]) & (mean <= y_limits[1])).any():
            name, mean = f"{name} (off the scale)", np.nan * mean
        elif bands and index == 0:
            # Restrict the bands to the range of the inliers, beyond which they grow very wide.
            in_inlier_range = np.ones(x_values.size, dtype=bool)
            if axis.levels is None and not outliers.all():
                low, high = pad_limits((x[~outliers].min(), x[~outliers].max()), 0.03)
                in_inlier_range = (x_values >= low) & (x_values <= high)
            is_dense = x.size > RASTERIZE_ROW_COUNT
            y_limits = _draw_bands(
                ax,
                x_values[in_inlier_range],
                predicted.isel(obs=in_inlier_range),
                prob,
                y_limits,
                is_dense,
            )
        entries.append(
            (ax.plot(x_values, mean, **get_line_style(index), linewidth=1.8, zorder=3)[0], name)
        )
    points = draw_rows(ax, x, y, outliers, (x_limits, y_limits))
    axis.configure_axes(ax)
    ax.set_ylabel(escape_mathtext(response))
    return points, entries


def _draw_groups(
    ax: Axes,
    fits: dict[str, Fit],
    predictor_axes: dict[str, PredictorAxis],
    prob: float,
    bands: bool,
) -> tuple[Array, LegendEntries]:
    """Draw each group in one color, with one curve per fit over the group's x range."""
    first_fit, axis = next(iter(fits.values())), next(iter(predictor_axes.values()))
    specification, groups = first_fit.specification, axis.groups
    assert (
        isinstance(specification, RegressionSpecification) and groups and groups.levels is not None
    )
    x, (y, response), outliers = (
        axis.positions,
        _get_plotted_response(specification),
        first_fit.outliers.values,
    )
    axis_limits, points = (
        (compute_axis_limits(x, ~outliers), compute_axis_limits(y, ~outliers)),
        np.empty((x.size, 2)),
    )
    entries: LegendEntries = []
    for level, name in enumerate(groups.levels):
        rows, color = groups.positions == level, get_line_style(level)["color"]
        points[rows] = draw_rows(
            ax, x[rows], y[rows], outliers[rows], axis_limits, (color,) * 2, (None, None)
        )
        low, high = np.clip([x[rows].min(), x[rows].max()], *axis_limits[0])
        grid = np.linspace(low, high, 200)
        for index, fit in enumerate(fits.values()):
            x_values, predicted = _predict_on_axis(fit, axis.select_group(level), grid, prob)
            predicted = predicted.clip(*pad_limits(axis_limits[1], _CLIP_MARGIN))
            style = get_line_style(index, color=color)
            ax.plot(x_values, predicted["mean"].values, **style, linewidth=1.8, zorder=3)
            if bands and index == 0:
                band = predicted["mean_interval"].values
                ax.fill_between(x_values, *band.T, color=color, alpha=0.18, lw=0, zorder=1)
        entries.append(
            (Line2D([], [], color=color, marker="o"), escape_mathtext(f"{groups.name} = {name}"))
        )
    if len(fits) > 1:
        entries += [
            (Line2D([], [], **get_line_style(index, color=DATA_COLOR)), name)
            for index, name in enumerate(fits)
        ]
    if bands:
        entries.append((Patch(color=DATA_COLOR, alpha=0.18, lw=0), f"{100 * prob:.6g}% confidence"))
    if outliers.any():
        entries.append((Line2D([], [], color=DATA_COLOR, marker="x", linestyle=""), "outlier"))
    axis.configure_axes(ax)
    ax.set_ylabel(escape_mathtext(response))
    return points, entries


def _get_plotted_response(specification: RegressionSpecification) -> tuple[Array, str]:
    problem = specification.problem
    if _has_varying_trials(specification):
        return problem.response / problem.known_values, f"{specification.response} per trial"
    return problem.response, specification.response


def _has_varying_trials(specification: RegressionSpecification) -> bool:
    problem = specification.problem
    return (
        problem.family.known_parameter == "n"
        and problem.known_values is not None
        and np.ptp(problem.known_values) > 0
    )


def _has_other_dispersion_inputs(specification: RegressionSpecification) -> bool:
    """Return whether the dispersion formula has a variable that the mean's formula lacks."""
    mean_inputs, dispersion_inputs = (
        set(getattr(predictors, "inputs", ()))
        for predictors in (specification.predictors, specification.dispersion_sources.predictors)
    )
    return bool(dispersion_inputs - mean_inputs)


def _predict_at_mean_dispersion(
    fit: Fit,
    specification: RegressionSpecification,
    data: Any,
    prob: float,
    row_values: dict[str, Any],
) -> xr.Dataset:
    """Predict at the rows' mean log dispersion. No one response interval holds for all of them."""
    problem, solution = specification.problem, fit.solution
    assert problem.dispersion_columns is not None and isinstance(solution, RegressionSolution)
    rows = build_prediction_rows(
        problem, specification.predictors, specification.row_value_sources, data, row_values
    )
    mean_row = problem.dispersion_columns.mean(axis=1, keepdims=True)
    rows = rows._replace(dispersion_columns=mean_row.repeat(len(rows.labels), axis=1))
    predicted = predict_fit(solution, rows, prob)
    predicted["response_interval"] *= np.nan
    return predicted


def _predict_on_axis(
    fit: Fit, axis: PredictorAxis, x_values: Array, prob: float
) -> tuple[Array, xr.Dataset]:
    """Return the x values used and the predictions there; uninformative intervals are NaN."""
    specification = fit.specification
    assert isinstance(specification, RegressionSpecification)
    fitted_rows = specification.get_fitted_rows()

    def predict_at(x_values: Array) -> xr.Dataset:
        row_values = {}
        for name in specification.row_value_sources:
            if name == "precision_weights":
                row_values[name] = np.full(x_values.size, np.nan)
                continue
            values = fitted_rows.offset if name == "offset" else fitted_rows.known_values
            assert values is not None
            fill_value = 1.0 if name == "trials" else np.nan
            row_values[name] = np.full(x_values.size, fill_value if np.ptp(values) else values[0])
        with np.errstate(all="ignore"):
            data = axis.build_new_data(x_values)
            if _has_other_dispersion_inputs(specification):
                return _predict_at_mean_dispersion(fit, specification, data, prob, row_values)
            return fit.predict(data, prob, **row_values)

    try:
        predicted = predict_at(x_values)
    except ValueError:
        # A transform such as C(x // 10) may be defined at the observed values only.
        x_values = np.unique(np.quantile(axis.positions, np.linspace(0, 1, 300), method="nearest"))
        predicted = predict_at(x_values)
    if _has_varying_trials(specification) or specification.problem.family.level_count == 2:
        predicted["response_interval"] *= np.nan
    return x_values, predicted


def _draw_bands(
    ax: Axes,
    x_values: Array,
    predicted: xr.Dataset,
    prob: float,
    limits: AxisLimits,
    is_dense: bool,
) -> AxisLimits:
    """Draw both bands, and return `limits` extended to include them, by at most 1/3 per side."""
    endpoints = [np.array(limits)]
    for variable, name, alpha in (("mean", "confidence", 0.25), ("response", "prediction", 0.1)):
        band = predicted[f"{variable}_interval"].values.clip(*pad_limits(limits, _CLIP_MARGIN))
        if (band[:, 1] > band[:, 0]).any():
            label = f"{100 * prob:.6g}% {name}"
            ax.fill_between(
                x_values, *band.T, color=MODEL_COLOR, alpha=alpha, lw=0, label=label, zorder=1
            )
            if is_dense and variable == "response":
                ax.plot(x_values, band, color=MODEL_COLOR, linewidth=0.7, zorder=3)
            endpoints.append(band[np.isfinite(band)].clip(*pad_limits(limits, 1 / 3)))
    return float(np.concatenate(endpoints).min()), float(np.concatenate(endpoints).max())
