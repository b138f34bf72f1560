"""Each row's posterior probability of being an outlier, from its quantile residual.

The residuals have the density ``(1 - ε) N(m, s²) + ε q`` (Efron's two-groups model). The result is
one minus the local false discovery rate, averaged over a grid posterior of ε, s and q. Averaging,
unlike maximizing, does not take the most extreme row of clean data for a cluster of one.
"""

from itertools import product

import numpy as np
from scipy.special import logsumexp, ndtr, softmax

from hellingerpm.families.quantile_residuals import interpolate_residuals
from hellingerpm.numerics.compilation import Array

# Residuals are binned to this width, and clipped where a normal tail probability is 1e-33.
_BIN_WIDTH, _MAX_RESIDUAL = 0.05, 12.0
# The ends of a wide interval are rounded to this many bins, which bounds the number of cells.
_COARSE_BIN_COUNT = 4
# Near outliers pull a fit toward them, so the inliers' center is re-estimated up to this often.
_CENTERING_STEP_COUNT = 5
# Half of the prior is on clean data, and half is log-uniform from 0.1% to 45% of outliers.
_FRACTIONS = np.r_[0.0, np.geomspace(0.001, 0.45, 18)]
_FRACTION_PRIOR = np.r_[18.0, np.ones(18)]
# The inliers' scale is near 1, but is lower if outliers inflated the fit's, and higher for
# overdispersed counts.
_INLIER_SCALES = np.array([0.7, 0.8, 0.9, 1.0, 1.12, 1.3, 1.6, 2.0, 2.6])
_INLIER_SCALE_PRIOR = np.array([0.02, 0.05, 0.2, 0.6, 0.1, 0.02, 0.005, 0.003, 0.002])
# In units of that scale, q is a wider normal, or a cluster on one side or on both. Each of the two
# kinds has half of the prior. benchmarks/model_comparison.py measures the calibration.
_WIDE_SCALES = (3.0, 4.0, 5.0, 7.0, 10.0)
_CLUSTERS = list(product((3.0, 3.5, 4.0, 4.5, 5.0, 6.0, 7.0, 9.0), (1.0, 1.5, 2.0)))
# This fraction of every q is the widest normal, so that each q can explain any gross error.
_WIDEST_FRACTION = 0.1


def compute_outlier_probabilities(lower: Array, upper: Array, frequencies: Array) -> Array:
    """Return the probabilities of rows whose residuals lie in these intervals; NaN stays NaN."""
    is_defined = ~(np.isnan(lower) | np.isnan(upper))
    max_bin = round(_MAX_RESIDUAL / _BIN_WIDTH)
    first, last = (
        np.floor(bound[is_defined] / _BIN_WIDTH).clip(-max_bin, max_bin).astype(int) + max_bin
        for bound in (lower, upper)
    )
    is_wide = last - first > 2 * _COARSE_BIN_COUNT
    first, last = (
        np.where(
            is_wide,
            (bound + _COARSE_BIN_COUNT // 2) // _COARSE_BIN_COUNT * _COARSE_BIN_COUNT,
            bound,
        )
        for bound in (first, last)
    )
    edges = np.r_[-np.inf, _BIN_WIDTH * np.arange(1 - max_bin, max_bin + 1), np.inf]
    cells, indices = np.unique(first * edges.size + np.maximum(first, last), return_inverse=True)
    low, high = edges[cells // edges.size], edges[cells % edges.size + 1]
    counts = np.bincount(indices, frequencies[is_defined])

    midpoints, center = interpolate_residuals(low, high).clip(-_MAX_RESIDUAL, _MAX_RESIDUAL), 0.0
    for _ in range(_CENTERING_STEP_COUNT):
        probabilities = _average_over_scales(low - center, high - center, counts)
        inlier_counts = counts * (1 - probabilities)
        step = inlier_counts @ midpoints / (inlier_counts.sum() + 1) - center
        if abs(step) < _BIN_WIDTH / 2:
            break
        center += step
    result = np.full(lower.size, np.nan)
    result[is_defined] = probabilities[indices]
    return result


def _average_over_scales(lower: Array, upper: Array, counts: Array) -> Array:
    """Return each cell's outlier probability, for inliers centered at zero."""
    log_evidence, probabilities = zip(
        *(_average_over_outlier_models(lower / s, upper / s, counts) for s in _INLIER_SCALES)
    )
    return (softmax(log_evidence + np.log(_INLIER_SCALE_PRIOR)) @ probabilities).clip(0, 1)


def _average_over_outlier_models(lower: Array, upper: Array, counts: Array) -> tuple[float, Array]:
    """Return the log evidence and each cell's outlier probability, for inliers of scale 1."""
    wide = np.array([_compute_mass(lower, upper, 0.0, scale) for scale in _WIDE_SCALES])
    above, below = (
        np.array([_compute_mass(lower, upper, sign * center, scale) for center, scale in _CLUSTERS])
        for sign in (1, -1)
    )
    clusters = np.vstack([above, below, (above + below) / 2])
    shapes = (1 - _WIDEST_FRACTION) * np.vstack([wide, clusters]) + _WIDEST_FRACTION * wide[-1]
    shape_prior = np.repeat([1 / len(wide), 1 / len(clusters)], [len(wide), len(clusters)])

    fractions = _FRACTIONS[:, None, None]
    outlier_mass = fractions * shapes
    mass = outlier_mass + (1 - fractions) * _compute_mass(lower, upper, 0.0, 1.0)
    log_posterior = np.log(mass) @ counts + np.log(_FRACTION_PRIOR[:, None] * shape_prior)
    probabilities = np.tensordot(softmax(log_posterior), outlier_mass / mass)
    return float(logsumexp(log_posterior)), probabilities


def _compute_mass(lower: Array, upper: Array, center: float, scale: float) -> Array:
    """Return a normal probability of each interval, reflected into the precise lower tail."""
    signs = np.where(lower > center, -1 / scale, 1 / scale)
    return np.abs(ndtr(signs * (upper - center)) - ndtr(signs * (lower - center))) + 1e-300
