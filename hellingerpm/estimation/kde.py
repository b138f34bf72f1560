"""Smoothing kernels and binning, shared by the marginal and the pooled density."""

import numpy as np
from scipy.special import poch

from hellingerpm.numerics.compilation import Array, jit

KERNELS = ("gaussian", "epanechnikov")
# Both kernels have unit variance and vanish beyond this many bandwidths.
KERNEL_RADIUS = 4.5
# In quantile-residual units. A larger bandwidth no longer changes the fit.
MAX_BANDWIDTH = 20.0


def evaluate_kernel(kernel: str, distance: Array) -> Array:
    """Return the unnormalized kernel at distances measured in bandwidths."""
    if kernel == "epanechnikov":
        return np.maximum(1 - distance**2 / 5, 0.0)
    return np.maximum(np.exp(-(distance**2) / 2) - np.exp(-(KERNEL_RADIUS**2) / 2), 0.0)


def compute_default_bandwidth(degrees_of_freedom: float) -> float:
    """Return ``0.8 * degrees_of_freedom**(-1/5)``, in quantile-residual units."""
    return 0.8 * max(degrees_of_freedom, 1.0) ** -0.2


def compute_root_bias(effective_count: Array) -> Array:
    """Return the relative downward bias of the square root of a density estimate.

    The estimate is modeled as gamma distributed with shape k = `effective_count`, its squared mean
    over its variance. The bias is then ``1 - Gamma(k + 1/2) / (Gamma(k) sqrt(k))``.
    """
    return 1 - poch(effective_count, 0.5) / np.sqrt(effective_count)


@jit
def _compute_bin_positions(points: Array, origin: float, spacing: float, bin_count: int) -> Array:
    """Return the fractional bin index of each point, or `bin_count` if it is outside the grid.

    The overflow bin avoids a branch on outliers, which the processor would often mispredict.
    """
    positions = np.empty(points.size)
    for row in range(points.size):
        position = (points[row] - origin) / spacing
        positions[row] = position if (position >= 0.0) & (position < bin_count - 1) else bin_count
    return positions


@jit
def bin_points(
    points: Array, counts: Array, origin: float, spacing: float, bin_count: int
) -> Array:
    """Return the histogram of `points` by linear binning, omitting points outside the grid.

    `points` and `counts` have shape (batch, rows), or (1, rows) if the batch shares them.
    """
    batch_size = max(points.shape[0], counts.shape[0])
    histogram = np.empty((batch_size, bin_count))
    for batch_index in range(batch_size):
        batch_points, batch_counts = (
            points[batch_index % points.shape[0]],
            counts[batch_index % counts.shape[0]],
        )
        totals, positions = (
            np.zeros(bin_count + 2),
            _compute_bin_positions(batch_points, origin, spacing, bin_count),
        )
        for row in range(batch_points.size):
            left = np.int64(positions[row])
            right_count = (positions[row] - left) * batch_counts[row]
            totals[np.uint64(left)] += batch_counts[row] - right_count
            totals[np.uint64(left + 1)] += right_count
        for bin_index in range(bin_count):
            histogram[batch_index, bin_index] = totals[bin_index]
    return histogram


@jit
def interpolate_at_points(table: Array, points: Array, origin: float, spacing: float) -> Array:
    """Interpolate each row of `table` linearly at its `points`, with zero outside the grid."""
    values, bin_count = np.empty(points.shape), table.shape[1]
    padded_table = np.zeros(bin_count + 2)
    for batch_index in range(points.shape[0]):
        positions, batch_values = (
            _compute_bin_positions(points[batch_index], origin, spacing, bin_count),
            values[batch_index],
        )
        for bin_index in range(bin_count):
            padded_table[bin_index] = table[batch_index, bin_index]
        for row, position in enumerate(positions):
            left = np.int64(position)
            low, high = padded_table[np.uint64(left)], padded_table[np.uint64(left + 1)]
            batch_values[row] = low + (position - left) * (high - low)
    return values


@jit
def _integrate_interval(
    sums: Array, density: Array, left: int, right: int, start: float, stop: float
) -> float:
    """Return the mass of `density` in a located interval, by the nearer tail's cumulative sums."""
    tail = np.uint64(left + right >= density.size)
    return sums[tail, right] - sums[tail, left] + stop * density[right] - start * density[left]


@jit
def _locate_interval(
    lower: float, upper: float, origin: float, spacing: float, bin_count: int
) -> tuple:
    """Return whether an interval is in the grid, its end bins, and the offset within each.

    The interval is padded to a width of at least one bin.
    """
    start = max((lower - origin) / spacing + 0.5, 0.0)
    stop = min((upper - origin) / spacing + 0.5, bin_count - 1e-9)
    padding = max(1.0 - (stop - start), 0.0) / 2
    start, stop = start - padding, stop + padding
    in_grid = (start >= 0.0) & (start < stop) & (stop < bin_count)
    start, stop = (start, stop) if in_grid else (0.0, 1.0)
    left, right = np.uint64(start), np.uint64(stop)
    return in_grid, left, right, start - left, stop - right


@jit
def _compute_cumulative_sums(values: Array) -> Array:
    """Return the exclusive prefix sums of `values`, and the negated inclusive suffix sums.

    A difference of either gives the sum over an interval; that of the nearer tail avoids
    catastrophic cancellation.
    """
    sums, last = np.empty((2, values.size)), values.size - 1
    prefix_sum = negated_suffix_sum = 0.0
    for index in range(values.size):
        sums[0, index] = prefix_sum
        prefix_sum += values[index]
        negated_suffix_sum -= values[last - index]
        sums[1, last - index] = negated_suffix_sum
    return sums


@jit
def bin_intervals(
    lower: Array, upper: Array, counts: Array, origin: float, spacing: float, normal_density: Array
) -> Array:
    """Distribute each count over its interval, in proportion to `normal_density` in each bin."""
    bin_count, middle, one = normal_density.size, normal_density.size // 2, np.uint64(1)
    histogram, sums = (
        np.empty((lower.shape[0], bin_count)),
        _compute_cumulative_sums(normal_density),
    )
    for batch_index in range(lower.shape[0]):
        batch_lower, batch_upper, batch_counts = (
            lower[batch_index],
            upper[batch_index],
            counts[batch_index % counts.shape[0]],
        )
        # Accumulate the first differences of histogram / normal_density.
        differences, central_ratio = np.zeros(bin_count + 1), 0.0
        for row in range(batch_lower.size):
            in_grid, left, right, start, stop = _locate_interval(
                batch_lower[row], batch_upper[row], origin, spacing, bin_count
            )
            mass = _integrate_interval(sums, normal_density, left, right, start, stop)
            ratio = batch_counts[row] / mass if in_grid else 0.0
            differences[left] += ratio * (1 - start)
            differences[left + one] += ratio * start
            differences[right] -= ratio * (1 - stop)
            differences[right + one] -= ratio * stop
            central_ratio += ratio * max(
                min(right + stop, middle + 1) - max(left + start, middle), 0.0
            )
        # The ratio grows toward the tails, so summing outward from the center preserves precision.
        ratio = central_ratio
        for bin_index in range(middle, bin_count):
            histogram[batch_index, bin_index] = max(ratio, 0.0) * normal_density[bin_index]
            ratio += differences[bin_index + 1]
        ratio = central_ratio
        for bin_index in range(middle - 1, -1, -1):
            ratio -= differences[bin_index + 1]
            histogram[batch_index, bin_index] = max(ratio, 0.0) * normal_density[bin_index]
    return histogram


@jit
def average_over_intervals(
    table: Array, lower: Array, upper: Array, origin: float, spacing: float, normal_density: Array
) -> Array:
    """Average each row of `table` over each interval, weighted by `normal_density`."""
    bin_count, values = normal_density.size, np.empty(lower.shape)
    sums, weighted_table = _compute_cumulative_sums(normal_density), np.empty(bin_count)
    for batch_index in range(lower.shape[0]):
        batch_lower, batch_upper, batch_values = (
            lower[batch_index],
            upper[batch_index],
            values[batch_index],
        )
        for bin_index in range(bin_count):
            weighted_table[bin_index] = table[batch_index, bin_index] * normal_density[bin_index]
        weighted_sums = _compute_cumulative_sums(weighted_table)
        for row in range(batch_lower.size):
            in_grid, left, right, start, stop = _locate_interval(
                batch_lower[row], batch_upper[row], origin, spacing, bin_count
            )
            mass = _integrate_interval(sums, normal_density, left, right, start, stop)
            weighted_sum = _integrate_interval(
                weighted_sums, weighted_table, left, right, start, stop
            )
            batch_values[row] = weighted_sum / mass if in_grid else 0.0
    return values
