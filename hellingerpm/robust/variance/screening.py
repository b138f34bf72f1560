"""Inexpensive score statistics that rule out unequal variances for most data."""

import numpy as np

from hellingerpm.numerics.compilation import Array, jit
from hellingerpm.numerics.ramps import compute_smoothstep
from hellingerpm.robust.variance.regression import (
    MEDIAN_SCORE_CONSTANT,
    MEDIAN_SCORE_SLOPE,
    compute_median_scores,
)

# A trend's one-step effect must reach this many standard errors, within these bounds. The lower is
# half of the smallest modeled trend; the upper is reached by eight standards in duplicate.
_TREND_SIGNIFICANCE, _TREND_EFFECT_BOUNDS = 3.0, (0.18, 0.36)
# The fade is complete at this multiple of that effect.
_TREND_FADE_RATIO = 1.25
# The one-step log ratio of a level's scale to the other rows', and its z statistic.
_LEVEL_EFFECT_RANGE, _LEVEL_SIGNIFICANCE_RANGE = (0.4, 0.55), (1.2, 1.8)
# A row with this standardized residual has half weight, so that gross outliers show no trend. With
# fewer rows than this count the other rows may not show a real one, so the residual grows as 1 / n.
_HALF_WEIGHT_RESIDUAL, _SUFFICIENT_ROW_COUNT = 6.0, 100
# The standard deviation of a median score at the normal.
_SCORE_SD = 0.98


def screen_trends(
    columns: Array, beta: Array, continuous: Array, residuals: Array, counts: Array
) -> float:
    """Return 0 if no predictor and not the fitted mean shows a trend in scale, 1 if one does."""
    row_count = float(counts.sum())
    cutoff = _HALF_WEIGHT_RESIDUAL * max(_SUFFICIENT_ROW_COUNT / row_count, 1.0)
    effect = _compute_max_effect(columns, beta @ columns, continuous, residuals, counts, cutoff)
    lowest, highest = _TREND_EFFECT_BOUNDS
    threshold = min(max(_TREND_SIGNIFICANCE * _SCORE_SD / row_count**0.5, lowest), highest)
    if not effect > threshold:
        return 0.0
    return float(compute_smoothstep(effect / threshold, 1.0, _TREND_FADE_RATIO))


def screen_levels(indicators: Array, residuals: Array, counts: Array) -> Array:
    """Return a value from 0 to 1 for each level, as its scale differs from the other rows'."""
    scores, sizes, total = compute_median_scores(residuals), indicators @ counts, counts.sum()
    effects = np.abs(indicators @ (counts * (scores - counts @ scores / total)))
    effects *= total / (sizes * (total - sizes))
    significance = effects * np.sqrt(sizes * (total - sizes) / total) / _SCORE_SD
    # The largest of k standard normal variables is about sqrt(2 log k).
    adjusted = np.sqrt(np.maximum(significance**2 - 2 * np.log(max(sizes.size, 1)), 0.0))
    return compute_smoothstep(effects, *_LEVEL_EFFECT_RANGE) * compute_smoothstep(
        adjusted, *_LEVEL_SIGNIFICANCE_RANGE
    )


@jit
def _compute_max_effect(
    columns: Array, fitted: Array, continuous: Array, residuals: Array, counts: Array, cutoff: float
) -> float:
    """Return the largest one-step change of the log scale per standard deviation of a feature.

    The features are ``t = x / (1 + |x|)`` and its centered square, for each continuous column x and
    for the fitted mean.
    """
    row_count = residuals.size
    weights, scores, bounded = np.empty(row_count), np.empty(row_count), np.empty(row_count)
    total = score_sum = max_effect = 0.0
    for row in range(row_count):
        square = min(residuals[row] ** 2, 1e100)
        weights[row] = counts[row] / (1 + (square / cutoff**2) ** 2)
        scores[row] = square / (square + MEDIAN_SCORE_CONSTANT)
        total += weights[row]
        score_sum += weights[row] * scores[row]
    for row in range(row_count):
        weights[row] /= total
        scores[row] = weights[row] * (scores[row] - score_sum / total) / MEDIAN_SCORE_SLOPE
    for j in range(len(columns) + 1):
        if j < len(columns) and not continuous[j]:
            continue
        values, mean = columns[j] if j < len(columns) else fitted, 0.0
        for row in range(row_count):
            bounded[row] = values[row] / (1 + abs(values[row]))
            mean += weights[row] * bounded[row]
        second_moment = fourth_moment = linear_term = quadratic_term = 0.0
        for row in range(row_count):
            deviation = bounded[row] - mean
            square = deviation * deviation
            second_moment += weights[row] * square
            fourth_moment += weights[row] * square * square
            linear_term += scores[row] * deviation
            quadratic_term += scores[row] * square
        max_effect = max(
            max_effect,
            abs(linear_term) / np.sqrt(second_moment + 1e-20),
            abs(quadratic_term) / np.sqrt(fourth_moment - 0.999 * second_moment**2 + 1e-30),
        )
    return max_effect
