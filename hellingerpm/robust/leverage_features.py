"""Affine-equivariant descriptions of the predictors, for the contamination likelihood."""

from typing import NamedTuple

import numpy as np
from scipy.special import chdtri

from hellingerpm.numerics.compilation import Array, as_kernel_input
from hellingerpm.numerics.linalg import compute_weighted_grams, invert_lower_triangle
from hellingerpm.numerics.ramps import compute_smoothstep
from hellingerpm.robust.mcd import estimate_robust_scatter

# Rows beyond this upper tail probability of normal predictors lose weight in the whitening.
WHITENING_TAIL = 0.001
# The gate sees a row at most this many standard deviations beyond the typical distance: in its
# linear features, and in its quadratic one.
MAX_LINEAR_DISTANCE, MAX_RADIAL_DISTANCE = 30.0, 5.0
# A row's prior probability of being an outlier rises to one half as its squared distance, divided
# by the row count, crosses this range. It then nearly decides a slope alone.
REMOTE_RANGE = (0.15, 0.5)
# A start for leverage clusters leaves out the rows beyond this tail of normal predictors.
OUTER_TAIL = 0.2


class LeverageFeatures(NamedTuple):
    """The gate's design, of shape (features, rows), and each row's prior outlier probability."""

    features: Array
    remote_prior: Array


def compute_leverage_features(predictors: Array, counts: Array) -> LeverageFeatures:
    """Return a constant, the whitened predictors and their squared length.

    `predictors` has shape (columns, rows), with the bulk of each column near zero at about unit
    scale. The whitening takes a fixed number of reweighting steps, so it is continuous in them.
    """
    column_count = len(predictors)
    if not column_count:
        return LeverageFeatures(np.ones((1, counts.size)), np.zeros(counts.size))
    points = np.vstack([np.ones(counts.size), predictors.clip(-1e6, 1e6)])
    cutoff, weights = chdtri(column_count, WHITENING_TAIL), np.ones(counts.size)
    for _ in range(4):
        moments = compute_weighted_grams(points, (weights * counts)[None])[0]
        moments = moments / moments[0, 0] + np.diag(1e-12 * moments.diagonal() / moments[0, 0])
        whitened = invert_lower_triangle(np.linalg.cholesky(moments))[1:] @ points
        distances = np.einsum("jr,jr->r", whitened, whitened)
        weights = (cutoff / np.maximum(distances, cutoff)) ** 4
    limit = (column_count**0.5 + MAX_LINEAR_DISTANCE) ** 2
    whitened *= np.sqrt(limit / np.maximum(distances, limit))
    limit = (column_count**0.5 + MAX_RADIAL_DISTANCE) ** 2
    radial = (np.minimum(distances, limit) - column_count) / np.sqrt(2 * column_count)
    remote_prior = compute_smoothstep((distances - cutoff) / counts.sum(), *REMOTE_RANGE) / 2
    return LeverageFeatures(
        as_kernel_input(np.vstack([points[:1], whitened, radial])), remote_prior
    )


def find_central_rows(predictors: Array, counts: Array) -> Array:
    """Mark the rows that are neither far out nor in a separate cluster.

    It rests on the MCD, whose search is not continuous in the data, so it only seeds a fit.
    """
    scatter, column_count = estimate_robust_scatter(predictors, counts), len(predictors)
    is_near = scatter.compute_squared_distances(predictors) < chdtri(column_count, OUTER_TAIL)
    planes = scatter.separating_hyperplanes
    separate = (planes[:, :1] + planes[:, 1:] @ predictors.clip(-1e8, 1e8) > 0).any(axis=0)
    return is_near & ~separate
