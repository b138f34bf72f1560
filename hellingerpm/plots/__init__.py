"""Plots of a fit. Each function takes and returns Matplotlib axes."""

from collections.abc import Callable
from typing import Any

from matplotlib.axes import Axes

from hellingerpm.mixed.fit import MixedFit
from hellingerpm.numerics.validation import check_choice
from hellingerpm.plots.comparison import plot_compare
from hellingerpm.plots.density import plot_density
from hellingerpm.plots.diagnostics import plot_leverage, plot_weights
from hellingerpm.plots.fit_access import check_fit
from hellingerpm.plots.fitted import plot_fit
from hellingerpm.plots.group_effects import plot_group_effects
from hellingerpm.plots.influence import plot_influence
from hellingerpm.plots.model_comparison import plot_compare_models
from hellingerpm.plots.residuals import plot_calibration, plot_qq
from hellingerpm.regression.specification import RegressionSpecification
from hellingerpm.results.fit import Fit

__all__ = [
    "plot",
    "plot_calibration",
    "plot_compare",
    "plot_compare_models",
    "plot_density",
    "plot_fit",
    "plot_group_effects",
    "plot_influence",
    "plot_leverage",
    "plot_qq",
    "plot_weights",
]

_PLOT_FUNCTIONS: dict[str, Callable[..., Axes]] = {
    "fit": plot_fit,
    "density": plot_density,
    "weights": plot_weights,
    "leverage": plot_leverage,
    "influence": plot_influence,
    "qq": plot_qq,
    "calibration": plot_calibration,
    "groups": plot_group_effects,
}


def plot(fit: Fit, kind: str | None = None, ax: Axes | None = None, **options: Any) -> Axes:
    """Draw the plot of `fit` that `kind` selects.

    Parameters
    ----------
    fit : Fit
    kind : {"fit", "density", "weights", "leverage", "influence", "qq", "calibration", "groups"}
        By default "density" for a sample of one variable, "fit" for a regression or a sample of
        several, "groups" for a mixed model, and "weights" for any other model.
    ax : matplotlib.axes.Axes, optional
    **options
        Keyword arguments of the function that draws this kind, such as `plot_fit`.

    Returns
    -------
    matplotlib.axes.Axes
    """
    kind = _get_default_kind(check_fit(fit)) if kind is None else kind
    check_choice("kind", kind, _PLOT_FUNCTIONS)
    return _PLOT_FUNCTIONS[kind](fit, ax, **options)


def _get_default_kind(fit: Fit) -> str:
    specification = fit.specification
    if isinstance(specification, RegressionSpecification):
        has_density = specification.problem.identically_distributed and not fit.solution.exact_fit
        return "density" if has_density else "fit"
    if isinstance(fit, MixedFit):
        return "groups"
    return "fit" if specification.get_response_coords() else "weights"
