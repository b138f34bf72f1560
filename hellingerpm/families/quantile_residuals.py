"""Quantile residuals Phi^-1(F(y)), which are standard normal under any correct model."""

import numpy as np
from scipy.special import ndtr, ndtri, ndtri_exp

from hellingerpm.numerics.compilation import Array

# The residual beyond which the tail probability is approximated by the probability mass.
_TAIL_THRESHOLD = 5.5


def compute_continuous_residuals(log_cdf: Array) -> Array:
    """Return Phi^-1(exp(log_cdf)), with NaN mapped to infinity."""
    residuals = ndtri_exp(np.minimum(log_cdf, 0.0))
    residuals[np.isnan(residuals)] = np.inf
    return residuals


def compute_discrete_residuals(log_cdf: Array, logp: Array) -> tuple[Array, Array]:
    """Return Phi^-1(F(y - 1)) and Phi^-1(F(y)), from log F(y) and log P(Y = y)."""
    # At the bounds of the support, rounding error must not determine whether a residual is
    # infinite.
    cdf = np.exp(np.where(log_cdf > -1e-13, 0.0, log_cdf))
    previous_cdf = cdf - np.exp(np.minimum(logp, 0.0))
    previous_cdf[previous_cdf < 1e-11 * cdf] = 0.0
    lower, upper = ndtri(previous_cdf), ndtri(cdf)
    # In the tails 1 - F(y) loses precision, and the tail probability is close to P(Y = y).
    # Interpolate linearly to that approximation over one unit of the residual.
    excess = np.maximum(lower, -upper) - _TAIL_THRESHOLD
    tail = np.nonzero(~(excess <= 0))
    if tail[0].size:
        # fmin and fmax replace NaN by the bound.
        tail_residual = np.fmin(-ndtri_exp(np.minimum(logp[tail], -1.0)), 1e9)
        tail_residual = np.where(cdf[tail] < 0.5, -tail_residual, tail_residual)
        fraction = np.fmin(excess[tail], 1.0)
        for bound in (lower, upper):
            bound[tail] = fraction * tail_residual + (1 - fraction) * np.fmax(
                np.fmin(bound[tail], 9.0), -9.0
            )
    return lower, upper


def interpolate_residuals(lower: Array, upper: Array, fraction: Array | float = 0.5) -> Array:
    """Return the `fraction` quantile of the standard normal truncated to each interval."""
    if lower is upper:
        return lower
    # Reflect intervals into the lower tail, where the CDF has full relative precision.
    is_reflected = lower > 0
    reflected_upper, reflected_lower = (
        np.where(is_reflected, -lower, upper),
        np.where(is_reflected, -upper, lower),
    )
    lower_cdf, upper_cdf = ndtr(reflected_lower), ndtr(reflected_upper)
    quantile = ndtri(
        lower_cdf + (upper_cdf - lower_cdf) * np.where(is_reflected, 1 - fraction, fraction)
    )
    quantile = np.where(np.isfinite(quantile), quantile, reflected_upper)
    return np.where(is_reflected, -quantile, quantile)
