"""The Newey-West meat of a time series of scores, with VAR(1) prewhitening."""

import numpy as np
from scipy.fft import irfft, next_fast_len, rfft

from hellingerpm.numerics.compilation import Array
from hellingerpm.numerics.linalg import invert_symmetric
from hellingerpm.numerics.semidefinite import factorize_semidefinite

# Andrews and Monahan's (1992) bound on the singular values of the VAR(1) matrix.
_MAX_AUTOCORRELATION = 0.97


def compute_bartlett_weights(lag_count: int) -> Array:
    """Return the Bartlett kernel at the lags from ``-lag_count`` to `lag_count`."""
    return 1 - np.abs(np.arange(-lag_count, lag_count + 1)) / (lag_count + 1)


def compute_long_run_meat(scores: Array, lag_count: int) -> Array:
    """Return the variance of the sum of `scores`, of shape (parameters, time points).

    The Bartlett kernel is applied to the residuals of a VAR(1) model, which removes most of its
    downward bias (Andrews and Monahan, 1992).
    """
    factor, whitener = factorize_semidefinite(scores @ scores.T)
    standardized = whitener @ scores
    rank, time_count = standardized.shape
    if not rank:
        return np.zeros((len(scores), len(scores)))
    previous, current = standardized[:, :-1], standardized[:, 1:]
    left, singular_values, right = np.linalg.svd(
        current @ previous.T @ invert_symmetric(previous @ previous.T)
    )
    # The regression on the previous scores overfits by the fraction rank / time_count.
    transition = (
        left * np.minimum(singular_values, _MAX_AUTOCORRELATION) * (1 - rank / time_count) @ right
    )
    innovations = current - transition @ previous
    length = next_fast_len(time_count + 2 * lag_count, real=True)
    spectrum = rfft(innovations, length) * rfft(compute_bartlett_weights(lag_count), length)
    smoothed = irfft(spectrum, length)[:, lag_count : lag_count + time_count - 1]
    recoloring = factor @ np.linalg.inv(np.eye(rank) - transition)
    return recoloring @ (innovations @ smoothed.T) @ recoloring.T * time_count / (time_count - 1)
