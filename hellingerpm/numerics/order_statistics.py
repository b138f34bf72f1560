"""Order statistics of weighted values, in linear time."""

import numpy as np

from hellingerpm.numerics.compilation import Array, jit
from hellingerpm.numerics.linalg import fill_residuals

# The median of the absolute value of a standard normal variable.
NORMAL_MAD = 0.6744897501960817
# Relative tolerance for comparing cumulative weights.
_WEIGHT_TOLERANCE = 1e-12
# From this size on, a subsample first brackets the rank, as in Floyd-Rivest selection.
_MIN_SAMPLING_SIZE = 400


@jit
def select_weighted(
    values: Array, weights: Array, size: int, target: float, tolerance: float
) -> float:
    """Return the smallest value whose cumulative weight reaches `target`, by quickselect.

    If the excess over `target` is below `tolerance`, return the midpoint to the next value. If the
    total weight is below `target`, return the maximum. Only the first `size` entries are used, and
    they are overwritten.
    """
    pivot, next_value, random_state = np.nan, np.inf, 1
    while size > 0:
        # Median of three pseudorandom entries, since sorted and V-shaped inputs are common.
        random_state = random_state * 48271 % 2147483647
        a, b, c = (
            values[random_state % size],
            values[random_state // 7 % size],
            values[random_state // 211 % size],
        )
        pivot = max(min(a, b), min(max(a, b), c))
        weight_below = weight_at_or_below = 0.0
        for row in range(size):
            weight = weights[row]
            weight_below += weight if values[row] < pivot else 0.0
            weight_at_or_below += weight if values[row] <= pivot else 0.0
        if weight_below < target <= weight_at_or_below:
            if weight_at_or_below >= target + tolerance:
                return pivot
            for row in range(size):
                next_value = min(next_value, values[row] if values[row] > pivot else np.inf)
            return (pivot + next_value) / 2 if next_value < np.inf else pivot
        sign = 1.0
        if target > weight_at_or_below:
            sign, target = -1.0, target - weight_at_or_below
        else:
            next_value = pivot
        retained_count = np.uint64(0)
        for row in range(size):
            value = values[row]
            values[retained_count], weights[retained_count] = value, weights[row]
            retained_count += np.uint64(sign * value < sign * pivot)
        size = int(np.int64(retained_count))
    return pivot


@jit
def compute_order_statistic(
    values: Array, counts: Array, rank: float, midpoint: bool, absolute: bool, workspace: Array
) -> float:
    """Return the value, or `absolute` value, at `rank`. `workspace` has shape (2, rows).

    With `midpoint`, a rank that falls between two values gives their mean, as a median does.
    """
    row_count, candidates, weights = values.size, workspace[0], workspace[1]
    target, tolerance = rank * (1 - _WEIGHT_TOLERANCE), 2 * _WEIGHT_TOLERANCE * rank
    bounds = np.array([-np.inf, np.inf])
    if row_count >= _MIN_SAMPLING_SIZE:
        total, stride = 0.0, int(2 * row_count ** (1 / 3))
        for row in range(row_count):
            total += counts[row]
        sample_size = row_count // stride
        for side in range(2):
            fraction, sample_weight = (
                rank / total + (2 * side - 1) * 1.3 / np.sqrt(sample_size),
                0.0,
            )
            for k in range(sample_size):
                row = k * stride + k * k % stride
                candidates[k], weights[k] = (
                    abs(values[row]) if absolute else values[row],
                    counts[row],
                )
                sample_weight += counts[row]
            if 0 < fraction < 1 and sample_weight > 0:
                bounds[side] = select_weighted(
                    candidates, weights, sample_size, fraction * sample_weight, 0.0
                )
    while True:
        low, high = bounds[0], bounds[1]
        weight_below = weight_at_or_below = 0.0
        for row in range(row_count):
            value, count = abs(values[row]) if absolute else values[row], counts[row]
            weight_below += count if value < low else 0.0
            weight_at_or_below += count if value <= high else 0.0
        if weight_below >= target and low > -np.inf:
            bounds[0] = -np.inf
        elif weight_at_or_below < target + tolerance and high < np.inf:
            bounds[1] = np.inf
        else:
            break
    size = np.uint64(0)
    for row in range(row_count):
        value = abs(values[row]) if absolute else values[row]
        candidates[size], weights[size] = value, counts[row]
        size += np.uint64((low <= value) & (value <= high) & (counts[row] > 0))
    return select_weighted(
        candidates, weights, np.int64(size), target - weight_below, tolerance if midpoint else 0.0
    )


@jit
def compute_absolute_order_statistic(
    residuals: Array, counts: Array, rank: float, midpoint: bool, workspace: Array
) -> float:
    """Return the absolute residual at `rank`; see `compute_order_statistic`."""
    return compute_order_statistic(residuals, counts, rank, midpoint, np.bool_(True), workspace)


@jit
def compute_trimmed_means(values: Array, batch_counts: Array, trim_count: float) -> Array:
    """Return each sample's mean with `trim_count` values trimmed from each tail.

    The result is the median if no value remains.

    Both arrays have shape (batch, rows) or (1, rows).
    """
    means, workspace = np.empty(max(len(values), len(batch_counts))), np.empty((2, values.shape[1]))
    false = np.bool_(False)
    for batch_index in range(means.size):
        sample, counts = (
            values[batch_index % len(values)],
            batch_counts[batch_index % len(batch_counts)],
        )
        total_count = 0.0
        for row in range(sample.size):
            total_count += counts[row]
        if 2 * trim_count >= total_count * (1 - 1e-9):
            means[batch_index] = compute_order_statistic(
                sample, counts, total_count / 2, ~false, false, workspace
            )
            continue
        # Both ranks are shifted inward, so that rounding in a sum cannot include an outlier.
        low = compute_order_statistic(
            sample, counts, trim_count + 1e-10 * total_count, false, false, workspace
        )
        high = compute_order_statistic(
            sample, counts, total_count - trim_count - 1e-10 * total_count, false, false, workspace
        )
        total = 0.0
        for row in range(sample.size):
            value = sample[row] if sample[row] > low else low
            total += counts[row] * (value if value < high else high)
        means[batch_index] = (total - trim_count * (low + high)) / (total_count - 2 * trim_count)
    return means


@jit
def fill_smallest_counts(
    residuals: Array, counts: Array, rank: float, threshold: float, selected_counts: Array
) -> None:
    """Write the counts of the `rank` smallest residuals, prorating ties at `threshold`."""
    count_below = tied_count = 0.0
    for row in range(residuals.size):
        magnitude, count = abs(residuals[row]), counts[row]
        count_below += count if magnitude < threshold else 0.0
        tied_count += count if magnitude == threshold else 0.0
    fraction = (rank - count_below) / tied_count if tied_count > 0 else 0.0
    for row in range(residuals.size):
        magnitude = abs(residuals[row])
        selected_counts[row] = counts[row] * (
            1.0 if magnitude < threshold else fraction if magnitude == threshold else 0.0
        )


@jit
def compute_absolute_order_statistics(
    residuals: Array, counts: Array, rank: float, midpoint: bool
) -> Array:
    """Return the absolute residual at `rank` for a batch. `counts` may have a single row."""
    statistics, workspace = np.empty(len(residuals)), np.empty((2, residuals.shape[1]))
    for batch_index in range(len(residuals)):
        row_counts = counts[batch_index % len(counts)]
        statistics[batch_index] = compute_absolute_order_statistic(
            residuals[batch_index], row_counts, rank, midpoint, workspace
        )
    return statistics


@jit
def compute_residual_order_statistics(
    columns: Array, y: Array, betas: Array, counts: Array, rank: float, midpoint: bool
) -> Array:
    """Return each fit's absolute residual at `rank`, storing one residual vector at a time."""
    statistics, residuals = np.empty(len(betas)), np.empty(y.shape[1])
    workspace = np.empty((2, residuals.size))
    for batch_index in range(len(betas)):
        fill_residuals(columns, y[batch_index % len(y)], betas[batch_index], residuals)
        statistics[batch_index] = compute_absolute_order_statistic(
            residuals, counts[batch_index % len(counts)], rank, midpoint, workspace
        )
    return statistics


def compute_smallest_counts(residuals: Array, counts: Array, rank: float) -> Array:
    """Return the counts of each fit's `rank` smallest residuals, and zero for the others."""
    selected_counts = np.empty(residuals.shape)
    for batch_index, threshold in enumerate(
        compute_absolute_order_statistics(residuals, counts, rank, False)
    ):
        fill_smallest_counts(
            residuals[batch_index],
            counts[batch_index % len(counts)],
            rank,
            threshold,
            selected_counts[batch_index],
        )
    return selected_counts
