"""Numerical quantiles, for families whose CDF has no inverse in PyMC.

`target` holds log probabilities. `log_cdf` takes and returns arrays of the same shape.
"""

from collections.abc import Callable

import numpy as np
from scipy.optimize.elementwise import find_root
from scipy.special import ndtri_exp

from hellingerpm.numerics.compilation import Array

# The range of magnitudes searched. The square of the upper bound is finite.
_MIN_MAGNITUDE, _MAX_MAGNITUDE = 1e-300, 1e150
_LOG_RANGE = np.log(_MAX_MAGNITUDE) - np.log(_MIN_MAGNITUDE)
# Exceeds the normal score of every positive float64 probability, which is at most 38.5.
_MAX_SCORE = 39.0
# Stop at a normal-score error near rounding level or, at a discontinuity, at adjacent floats.
_TOLERANCES = {"fatol": 1e-14, "xatol": _MIN_MAGNITUDE, "xrtol": 1.000001 * np.finfo(float).eps}
# The upper bound reaches 4**25 - 1, below which float64 represents every integer and midpoint.
_MAX_EXPANSION_COUNT = 24


def find_count_quantiles(log_cdf: Callable[[Array], Array], target: Array) -> Array:
    """Return the smallest nonnegative integers at which `log_cdf` reaches `target`.

    This is an exponential search over integers. A continuous root finder needs twice as many
    evaluations of a step function, and SciPy's overhead would dominate the fit of a count sample.
    """
    low, high = np.full(target.shape, -1.0), np.full(target.shape, 3.0)
    for _ in range(_MAX_EXPANSION_COUNT):
        below = log_cdf(high) < target
        if not below.any():
            break
        low, high = np.where(below, high, low), np.where(below, 4 * high + 3, high)
    while (high - low > 1).any():
        middle = np.ceil((low + high) / 2)
        below = (log_cdf(middle) < target) & (middle < high)
        low, high = np.where(below, middle, low), np.where(below, high, middle)
    return high


def find_real_quantiles(log_cdf: Callable[[Array], Array], target: Array) -> Array:
    """Return the values at which `log_cdf` reaches `target`, by Chandrupatla's method.

    A first pass on a signed logarithmic scale brackets each quantile within a factor of e, in any
    units. A second pass refines it. Both solve for the normal score, which is nearly linear.
    """
    target_scores = ndtri_exp(target).ravel().clip(-_MAX_SCORE, _MAX_SCORE)
    indices, trial_values = np.arange(target.size), np.zeros(target.size)
    max_value = _expand_log_scale(np.array(_LOG_RANGE))

    def compute_score_errors(values: Array, active: Array) -> Array:
        # SciPy passes only the unconverged elements, but `log_cdf` needs the full shape.
        trial_values[active] = values
        log_probabilities = log_cdf(trial_values.reshape(target.shape)).ravel()[active]
        scores = ndtri_exp(np.minimum(log_probabilities, 0.0))
        # A CDF may overflow in the far tails. Its limits keep the initial bracket valid.
        use_limit = np.isnan(scores) | (np.abs(values) >= max_value)
        scores = np.where(use_limit, np.where(values < 1, -np.inf, np.inf), scores)
        return scores.clip(-_MAX_SCORE - 1, _MAX_SCORE + 1) - target_scores[active]

    coarse = find_root(
        lambda log_values, active: compute_score_errors(_expand_log_scale(log_values), active),
        (-_LOG_RANGE, _LOG_RANGE),
        args=(indices,),
        tolerances={"xatol": 1.0},
    )
    bracket = tuple(map(_expand_log_scale, coarse.bracket))
    result = find_root(compute_score_errors, bracket, args=(indices,), tolerances=_TOLERANCES)
    # At an atom, such as a censoring bound, the quantile is the upper end of the bracket.
    is_root = np.abs(result.f_x) <= _TOLERANCES["fatol"]
    return np.where(is_root, result.x, np.maximum(*result.bracket)).reshape(target.shape)


def _expand_log_scale(log_values: Array) -> Array:
    """Return ``sign(t) * _MIN_MAGNITUDE * exp(|t|)`` for each t in `log_values`."""
    return np.sign(log_values) * np.exp(np.abs(log_values) + np.log(_MIN_MAGNITUDE))
