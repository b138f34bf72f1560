"""The bisquare M-scale, with a breakdown point of 50%."""

import numpy as np

from hellingerpm.numerics.compilation import Array, jit

# With this constant the mean loss of standard normal values is one half.
S_TUNING = 1.54764
# In working units, where the responses have unit scale, a smaller scale is rounding noise.
MIN_SCALE = 1e-14
# Truncation point in scales, and 1 / sd of a standard normal variable truncated there.
_TRUNCATION_CUTOFF, _TRUNCATION_CONSISTENCY = 2.5, 1.05


@jit
def sum_bisquare_loss(residuals: Array, counts: Array, cutoff: float) -> tuple[float, float]:
    """Return the sum of bisquare losses with maximum 1, and minus its log(cutoff) derivative."""
    loss = derivative = 0.0
    inverse_cutoff = 1.0 / cutoff
    for row in range(residuals.size):
        squared = (residuals[row] * inverse_cutoff) ** 2
        squared = squared if squared < 1.0 else 1.0
        complement = 1.0 - squared
        loss += counts[row] * (1.0 - complement * complement * complement)
        derivative += counts[row] * squared * complement * complement
    return loss, 6.0 * derivative


@jit
def compute_m_scale(
    residuals: Array, counts: Array, target: float, initial_scale: float, tol: float
) -> float:
    """Return the scale at which the total loss is `target`, by bracketed Newton steps."""
    low, high = np.log(MIN_SCALE), 700.0
    log_scale, max_step = min(max(np.log(initial_scale), low), high), 1.0
    for _ in range(200):
        loss, derivative = sum_bisquare_loss(residuals, counts, S_TUNING * np.exp(log_scale))
        if loss > target:
            low = log_scale
        else:
            high = log_scale
        step = (loss - target) / (derivative + 1e-300)
        if abs(step) > max_step:
            step = max_step if step > 0 else -max_step
            max_step *= 2.0
        if abs(step) < tol or high - low < tol:
            return np.exp(min(max(log_scale + step, low), high))
        log_scale = log_scale + step if low < log_scale + step < high else (low + high) / 2
    return np.exp(log_scale)


def compute_truncated_scale(residuals: Array, counts: Array, scale: float) -> float:
    """Return the iterated root mean square of the residuals within 2.5 scales of zero."""
    for _ in range(3):
        is_inlier = np.abs(residuals) <= _TRUNCATION_CUTOFF * scale
        scale = _TRUNCATION_CONSISTENCY * np.sqrt(
            np.average(residuals[is_inlier] ** 2, weights=counts[is_inlier])
        )
    return float(scale)
