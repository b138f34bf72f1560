"""Checks that a fitted trend in scale does not come from outliers, ties or a wrong mean.

The ranges of the fades come from the simulations of benchmarks/dispersion.py.
"""

import numpy as np

from hellingerpm.numerics.compilation import Array
from hellingerpm.numerics.ramps import compute_smoothstep
from hellingerpm.robust.variance.features import NormalScores
from hellingerpm.robust.variance.regression import ScaleRegression, fit_trend_slopes

# The fraction of the fitted trend that each subset of `confirm_trend` must reproduce. The first
# subset spans the least of the trend, so its estimate is the noisiest.
_CONFIRMATION_RANGES = np.array([[0.4, 0.7], [0.5, 0.8], [0.5, 0.8]])
# A standardized residual within this of zero counts partly toward each sign.
_SIGN_MARGIN = 0.3
# The quantiles of the log scale between which rows enter that subset, and a minimum width.
_LOW_SCALE_QUANTILES, _TIED_SCALE_MARGIN = (0.25, 0.45), 0.1
# The standardized residuals over which a fit with one scale starts to reject a row.
_REJECTION_RANGE = 2.5, 4.0
# A cluster of outliers has an imbalance above 0.85, and eight symmetric rows one of 0 ± 0.33.
_DISCOUNT_RANGE, _IMBALANCE_RANGE = (0.5, 0.7), (0.65, 0.85)
# The imbalance times the root of the number of rows, which is standard normal under symmetry.
_IMBALANCE_SIGNIFICANCE_RANGE = 2.5, 3.5
# The smooth of the residuals has a knot for this many rows, and at most `_MAX_SMOOTH_KNOTS`.
_ROWS_PER_KNOT, _MAX_SMOOTH_KNOTS = 8, 8
# The fraction of rows at which a repeated response is an atom, which says nothing about a scale.
_ATOM_FRACTION_RANGE, _MIN_ATOM_SIZE = (0.04, 0.08), 4


def compute_continuity_weights(responses: Array, counts: Array) -> Array:
    """Return 1 for each row, falling to 0 where its response is an atom of the distribution."""
    indices = np.unique(responses, return_inverse=True)[1]
    sizes = np.bincount(indices, counts)[indices]
    return 1 - (sizes >= _MIN_ATOM_SIZE) * compute_smoothstep(
        sizes / counts.sum(), *_ATOM_FRACTION_RANGE
    )


def build_smoother(columns: Array, normal_scores: NormalScores, row_count: float) -> Array:
    """Return a linear spline basis in the fitted mean, with knots at evenly spaced scores."""
    knot_count = int(np.clip(row_count // _ROWS_PER_KNOT, 3, _MAX_SMOOTH_KNOTS))
    quantiles, fitted = normal_scores.knots[-1], normal_scores.loadings[-1] @ columns
    knots = quantiles[np.linspace(0, quantiles.size - 1, knot_count).round().astype(int)]
    return np.array([np.interp(fitted, knots, values) for values in np.eye(knot_count)])


def confirm_trend(fit: ScaleRegression, counts: Array, smoother: Array) -> float:
    """Return a fade that is 0 if the trend in scale comes from outliers or from a wrong mean.

    The log scale of three sets of residuals is regressed on the fitted one. Those about a smooth of
    the fitted mean exclude a wrong mean; they omit the rows of lowest scale, which may be a tight
    cluster of outliers that the fit follows. Those of each sign exclude outliers on one side.
    """
    trend, roots = fit.center_log_scale(fit.information), np.sqrt(fit.weights)
    basis = smoother * np.exp(-trend)
    smooth = np.linalg.lstsq((basis * roots).T, fit.residuals * roots)[0] @ basis
    low, high = np.quantile(trend, _LOW_SCALE_QUANTILES)
    is_high = compute_smoothstep(trend, low - _TIED_SCALE_MARGIN, high) * (fit.weights > 0)
    is_positive = compute_smoothstep(fit.residuals, -_SIGN_MARGIN, _SIGN_MARGIN)
    residuals = fit.residuals - np.outer([1, 0, 0], smooth)
    slopes = fit_trend_slopes(residuals, counts * [is_high, is_positive, 1 - is_positive], trend)
    return float(compute_smoothstep(slopes, *_CONFIRMATION_RANGES.T).prod())


def assess_readmitted_rows(fit: ScaleRegression, initial_residuals: Array) -> tuple[Array, float]:
    """Return the rows' information about the trend, and a fade, given the rows that it readmits.

    Those are the rows that a fit with one scale rejects. Their imbalance is the mean residual over
    its root mean square, with one more row of zero. If it is high they are no evidence of a trend,
    and if it is significant too, they are outliers.
    """
    is_readmitted = compute_smoothstep(np.abs(initial_residuals), *_REJECTION_RANGE)
    weights = fit.weights * is_readmitted
    significance = abs(weights @ fit.residuals) / np.sqrt(weights @ fit.residuals**2 + 1e-300)
    imbalance = significance / np.sqrt(weights.sum() + 1)
    discounts = compute_smoothstep(imbalance, *_DISCOUNT_RANGE) * is_readmitted
    fade = 1 - compute_smoothstep(imbalance, *_IMBALANCE_RANGE) * compute_smoothstep(
        significance, *_IMBALANCE_SIGNIFICANCE_RANGE
    )
    return fit.information * (1 - discounts), float(fade)
