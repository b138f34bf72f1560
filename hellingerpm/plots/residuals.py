"""Checks of the response distribution: a Q-Q plot, and the calibration of probabilities."""

import numpy as np
from matplotlib.axes import Axes
from scipy.special import betaincinv, ndtr, ndtri

from hellingerpm.numerics.compilation import Array
from hellingerpm.numerics.validation import check_positive, check_probability
from hellingerpm.plots.canvas import (
    DATA_COLOR,
    MODEL_COLOR,
    add_legend,
    annotate_rows,
    compute_axis_limits,
    draw_rows,
    get_or_create_axes,
)
from hellingerpm.plots.fit_access import (
    check_fit,
    compute_quantile_residuals,
    get_known_values,
    get_residual_label,
)
from hellingerpm.results.fit import Fit

# A row with a frequency weight is drawn once for each observation, up to this many in all.
_MAX_EXPANDED_COUNT = 20_000
_BAND_POINT_COUNT = 200
# By default a bin has at least this many observations, so its proportion's se is at most 0.1.
_MIN_BIN_SIZE, _MAX_DEFAULT_BIN_COUNT = 25, 10


def plot_qq(fit: Fit, ax: Axes | None = None, *, prob: float = 0.95, labels: bool = True) -> Axes:
    """Draw the sorted quantile residuals against the quantiles of the standard normal.

    Under a correct model of any family, the accepted rows follow the curve. It is the diagonal
    unless rejected rows occupy the extreme ranks. Residuals of counts are randomized.

    Parameters
    ----------
    fit : Fit
    ax : matplotlib.axes.Axes, optional
    prob : float, default 0.95
        The probability of the pointwise band.
    labels : bool, default True
        Whether to annotate the outliers with their row labels, if there are at most 12.

    Returns
    -------
    matplotlib.axes.Axes
    """
    check_probability("prob", prob)
    if check_fit(fit).solution.exact_fit:
        raise ValueError('An exact fit has no quantile residuals. Use kind="weights".')
    rows = _expand_rows(fit)
    residuals = compute_quantile_residuals(fit, rows)
    order = np.argsort(residuals)[: np.count_nonzero(~np.isnan(residuals))]
    residuals, rows, count = residuals[order], rows[order], order.size
    outliers, expected = fit.outliers.values[rows], ndtri((np.arange(count) + 0.5) / count)

    ax = get_or_create_axes(ax)
    if (accepted := expected[~outliers]).size:
        # The uniform order statistic of rank k among m has a Beta(k, m + 1 - k) distribution.
        quantiles = np.linspace(-1, 1, _BAND_POINT_COUNT) * ndtri(1 - 0.5 / accepted.size)
        ranks = np.unique(np.round(ndtr(quantiles) * accepted.size + 0.5).astype(int))
        tails = np.array([[1 - prob], [1 + prob]]) / 2
        band = ndtri(betaincinv(ranks, accepted.size + 1 - ranks, tails))
        x = accepted[ranks - 1]
        ax.plot(x, ndtri((ranks - 0.5) / accepted.size), color=MODEL_COLOR, label="model", zorder=3)
        label = f"{100 * prob:.6g}% band"
        ax.fill_between(x, *band, color=MODEL_COLOR, alpha=0.18, lw=0, label=label, zorder=1)
    low, high = compute_axis_limits(residuals, ~outliers, max_extension=2.0)
    limits = (min(expected[0], -1.0), max(expected[-1], 1.0)), (min(low, -3.0), max(high, 3.0))
    points = draw_rows(ax, expected, residuals, outliers, limits)
    ax.set(xlabel="normal quantile", ylabel=get_residual_label(fit))
    if labels:
        annotate_rows(ax, points, outliers, fit.specification.obs[rows])
    add_legend(ax)
    return ax


def plot_calibration(
    fit: Fit, ax: Axes | None = None, *, bins: int | None = None, prob: float = 0.95
) -> Axes:
    """Draw the observed proportion of events against the fitted probability, in bins.

    Parameters
    ----------
    fit : Fit
        Of a binary or binomial response. Rejected rows count too.
    ax : matplotlib.axes.Axes, optional
    bins : int, optional
        The number of bins, which hold about equally many trials. By default from 3 to 10.
    prob : float, default 0.95
        The probability of each proportion's Jeffreys interval.

    Returns
    -------
    matplotlib.axes.Axes
    """
    check_probability("prob", prob)
    fitted, trials = check_fit(fit).fitted.values, get_known_values(fit, "n")
    events = np.round(fitted + fit.residuals.values, 9)
    trials = np.ones(fitted.shape) if trials is None else trials
    is_valid = (events % 1 == 0) & (events >= 0) & (events <= trials)
    if fitted.ndim > 1 or is_valid.mean() < 0.9 or ((fitted < 0) | (fitted > trials)).any():
        raise ValueError('The calibration plot needs a binary or binomial response. Use kind="qq".')
    weights = fit.specification.get_row_weights()[is_valid]
    probabilities = (fitted / trials)[is_valid]
    events, trials = weights * events[is_valid], weights * trials[is_valid]
    if bins is None:
        bins = int(np.clip(trials.sum() // _MIN_BIN_SIZE, 3, _MAX_DEFAULT_BIN_COUNT))
    check_positive("bins", bins, integer=True)

    # Rows with equal probabilities share a bin.
    indices = np.unique(probabilities.round(12), return_inverse=True)[1]
    sizes = np.bincount(indices, trials)
    bin_indices = np.floor((sizes.cumsum() - sizes / 2) / sizes.sum() * bins)
    indices = np.unique(bin_indices, return_inverse=True)[1][indices]
    totals, expected, observed = (
        np.bincount(indices, values) for values in (trials, trials * probabilities, events)
    )
    x, y = expected / totals, observed / totals
    tails = np.array([[1 - prob], [1 + prob]]) / 2
    bounds = betaincinv(observed + 0.5, np.maximum(totals - observed, 0) + 0.5, tails)

    ax = get_or_create_axes(ax)
    limits = 0.0, min(1.05 * max(x.max(), bounds.max()), 1.0)
    ax.plot(limits, limits, color=MODEL_COLOR, linewidth=1.2, label="observed = fitted")
    errors = np.maximum([y - bounds[0], bounds[1] - y], 0.0)
    label = f"bin, with a {100 * prob:.6g}% interval"
    ax.errorbar(x, y, errors, fmt="o", color=DATA_COLOR, markersize=4.5, lw=1, label=label)
    ax.set(xlabel="fitted probability", ylabel="observed proportion")
    add_legend(ax)
    return ax


def _expand_rows(fit: Fit) -> Array:
    """Return each row's index once for each observation, or a systematic sample of them."""
    frequencies = fit.specification.get_frequencies()
    if frequencies is None:
        return np.arange(len(fit.specification.obs))
    count = int(min(frequencies.sum(), max(_MAX_EXPANDED_COUNT, frequencies.size)))
    return np.searchsorted(
        frequencies.cumsum(), (np.arange(count) + 0.5) * frequencies.sum() / count
    )
