"""The multivariate normal log density, and the quantile residuals of Mahalanobis distances."""

from functools import lru_cache
from typing import Any

import numpy as np
from scipy.special import chdtri, ndtr

from hellingerpm.estimation.kde import interpolate_at_points
from hellingerpm.numerics.compilation import Array

# The range of the lookup table. Smaller distances are clipped to it, and larger ones are outside
# the pooled density's grid.
_TABLE_RESIDUALS = np.linspace(-5.0, 9.0, 561)


def compute_radial_logp(squared_distances: Any, log_volume: Any) -> Any:
    """Return the log density without its constant, for arrays or tensors.

    `log_volume` is half the log determinant of the covariance.
    """
    return -squared_distances / 2 - log_volume


def compute_radial_residuals(squared_distances: Array, column_count: int) -> Array:
    """Return Phi^-1 of the chi-squared CDF, with `column_count` degrees of freedom.

    The values are interpolated in a table, because the CDF would dominate the cost of an iteration.
    """
    table, lower, upper = _build_residual_table(column_count)
    log_distances = np.log(np.maximum(squared_distances, 1e-300)).reshape(1, -1)
    spacing = (upper - lower) / (table.size - 1)
    residuals = interpolate_at_points(
        table, log_distances.clip(lower, upper - 1e-9), lower, spacing
    )
    return np.where(log_distances < upper, residuals, np.inf).reshape(squared_distances.shape)


@lru_cache(maxsize=128)
def _build_residual_table(column_count: int) -> tuple[Array, float, float]:
    """Return the residuals on a uniform grid of log squared distances, and the grid's bounds."""
    log_distances = np.log(chdtri(column_count, ndtr(-_TABLE_RESIDUALS)))
    return (
        np.interp(
            np.linspace(log_distances[0], log_distances[-1], 2000), log_distances, _TABLE_RESIDUALS
        )[None],
        log_distances[0],
        log_distances[-1],
    )
