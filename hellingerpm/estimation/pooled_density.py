"""The pooled density: a kernel estimate of all quantile residuals, and its Hellinger weights."""

from dataclasses import dataclass
from functools import lru_cache
from math import exp, lgamma, pi, sqrt
from typing import NamedTuple

import numpy as np

from hellingerpm.estimation.affinity import evaluate_pooled_table
from hellingerpm.estimation.kde import (
    KERNEL_RADIUS,
    average_over_intervals,
    bin_intervals,
    bin_points,
    compute_default_bandwidth,
    evaluate_kernel,
    interpolate_at_points,
)
from hellingerpm.numerics.compilation import Array, jit
from hellingerpm.robust.m_scale import compute_m_scale

# Beyond this quantile residual a weight would be below 1e-4, and is set to zero.
_MAX_RESIDUAL = 8.5
# A row has weight 1 if its density ratio is at least this fraction of the central rows' mean ratio.
_FULL_WEIGHT_RATIO = 0.9
# With `narrow_model`, the lower bound on the model's scale.
_MIN_MODEL_SCALE = 0.2
# A robust scale has about half the efficiency of the standard deviation, so the predictive t has
# half the residual degrees of freedom. The minimum keeps its variance finite.
_PREDICTIVE_EFFICIENCY, _MIN_PREDICTIVE_DEGREES_OF_FREEDOM = 0.5, 3.0
# The t's excess tapers to zero over these residuals, so that outliers do not inflate the scale.
_PREDICTIVE_RANGE = 3.3, 4.3


class WeightTable(NamedTuple):
    """The ratio sqrt(model / data) on a grid of quantile residuals, for each batch element.

    Attributes
    ----------
    ratio
        Shape (batch, bins), normalized to be slightly above 1 near the center.
    affinity
        The affinity between the two densities, of shape (batch,).
    """

    ratio: Array
    affinity: Array


@dataclass(frozen=True, eq=False)
class PooledDensity:
    """The grid and filters of a binned kernel density estimate. See `build_pooled_density`."""

    bandwidth: float
    spacing: float
    grid: Array
    normal_density: Array
    predictive_excess: Array
    taps: Array
    model_taps: Array
    observation_count: float
    parameter_count: int
    narrow_model: bool

    def compute_weight_table(self, lower: Array, upper: Array, counts: Array) -> WeightTable:
        """Estimate the density of the quantile residuals, and return its ratio to the model's.

        `lower` and `upper` bound each row's residual, with shape (batch, rows). They are the same
        object for continuous data. `counts` has that shape or (1, rows), and sums to
        `observation_count`.
        """
        return self.compute_density_ratio(self.compute_histogram(lower, upper, counts))

    def compute_histogram(self, lower: Array, upper: Array, counts: Array) -> Array:
        """Return the counts in each bin, of shape (batch, bins); see `compute_weight_table`."""
        if lower is upper:
            return bin_points(lower, counts, self.grid[0], self.spacing, self.grid.size)
        return bin_intervals(lower, upper, counts, self.grid[0], self.spacing, self.normal_density)

    def compute_density_ratio(self, histogram: Array) -> WeightTable:
        """Smooth `histogram`, and return sqrt(model / data) in each bin and the affinity."""
        densities = _smooth_densities(
            histogram, self.grid, self.taps, self.model_taps, self.normal_density,
            self.predictive_excess, self.observation_count, float(self.parameter_count),
            self.narrow_model,
        )  # fmt: skip
        return WeightTable(*evaluate_pooled_table(*densities))

    def compute_weights(
        self, table: WeightTable, lower: Array, upper: Array
    ) -> tuple[Array, Array]:
        """Return each row's weight for the predictor (at most 1) and for the nuisance terms."""
        if lower is upper:
            ratio = interpolate_at_points(table.ratio, lower, self.grid[0], self.spacing)
        else:
            ratio = average_over_intervals(
                table.ratio, lower, upper, self.grid[0], self.spacing, self.normal_density
            )
        return np.minimum(ratio, 1.0), ratio


@lru_cache(maxsize=256)
def build_pooled_density(
    observation_count: float,
    parameter_count: int,
    bandwidth: float | None = None,
    kernel: str = "gaussian",
    smooth_model: bool = True,
    narrow_model: bool = True,
) -> PooledDensity:
    """Build the grid and filters for `observation_count` residuals.

    With `narrow_model`, the model's standard deviation is the residuals' M-scale where that is
    below 1. This prevents masking, in which moderate outliers inflate the fitted scale. As the
    scale is then an estimate, an isolated row is compared with its predictive distribution, a
    Student-t. The t's excess is divided by the number of rows nearby, so a cluster gains nothing.
    """
    if bandwidth is None:
        bandwidth = compute_default_bandwidth(observation_count - parameter_count)
    spacing = min(bandwidth / 3, 0.2)
    half_width = int(np.ceil(_MAX_RESIDUAL * max(1.0, bandwidth) / spacing))
    grid = spacing * np.arange(-half_width, half_width + 1)
    offsets = spacing * np.arange(1 + int(KERNEL_RADIUS * bandwidth / spacing))
    taps = evaluate_kernel(kernel, np.r_[-offsets[:0:-1], offsets] / bandwidth)
    taps /= taps.sum()
    excess = _tabulate_predictive_excess(
        grid, float(observation_count - parameter_count), float(bandwidth)
    )
    return PooledDensity(
        bandwidth=bandwidth,
        spacing=spacing,
        grid=grid,
        normal_density=np.exp(-np.minimum(grid**2 / 2, 600.0)),
        predictive_excess=narrow_model * spacing * excess,
        taps=taps,
        model_taps=taps if smooth_model else np.ones(1),
        observation_count=observation_count,
        parameter_count=parameter_count,
        narrow_model=narrow_model,
    )


@jit
def compute_predictive_excess(z: float, degrees_of_freedom: float, bandwidth: float) -> float:
    """Return the predictive density minus the normal one, if positive, both widened by a kernel."""
    nu = _MIN_PREDICTIVE_DEGREES_OF_FREEDOM + _PREDICTIVE_EFFICIENCY * min(
        max(degrees_of_freedom, 0.0), 1e7
    )
    variance = 1 + bandwidth**2
    peak, power = exp(lgamma((nu + 1) / 2) - lgamma(nu / 2)) / sqrt(nu / 2), -(nu + 1) / 2
    student = (1 + z**2 / variance / nu) ** power
    low, high = _PREDICTIVE_RANGE
    fraction = min(max((high - abs(z)) / (high - low), 0.0), 1.0)
    taper = fraction**2 * (3 - 2 * fraction)
    return taper * max(peak * student - exp(-(z**2) / variance / 2), 0.0) / sqrt(2 * pi * variance)


@jit
def _tabulate_predictive_excess(grid: Array, degrees_of_freedom: float, bandwidth: float) -> Array:
    excess = np.empty(grid.size)
    for index, z in enumerate(grid):
        excess[index] = compute_predictive_excess(z, degrees_of_freedom, bandwidth)
    return excess


@jit
def _convolve(values: Array, taps: Array, smoothed: Array) -> None:
    """Write the zero-padded convolution of `values` with the symmetric `taps` to `smoothed`."""
    half_width, bin_count = taps.size // 2, values.size
    smoothed[:] = 0.0
    for tap in range(taps.size):
        shift = tap - half_width
        if abs(shift) < bin_count:
            source = values[max(shift, 0) : bin_count + min(shift, 0)]
            target = smoothed[max(-shift, 0) : bin_count + min(-shift, 0)]
            for bin_index in range(source.size):
                target[bin_index] += taps[tap] * source[bin_index]


@jit
def _smooth_densities(
    histogram: Array,
    grid: Array,
    taps: Array,
    model_taps: Array,
    central_weights: Array,
    predictive_excess: Array,
    observation_count: float,
    parameter_count: float,
    narrow_model: bool,
) -> tuple[Array, Array, Array]:
    """Return the inputs of `evaluate_pooled_table`; `central_weights` weights its normalization."""
    batch_size, bin_count = histogram.shape
    data, model = np.empty((batch_size, bin_count)), np.empty((batch_size, bin_count))
    central_counts, model_mass = np.empty((batch_size, bin_count)), np.empty(bin_count)
    spacing, middle = grid[1] - grid[0], bin_count // 2
    for batch_index in range(batch_size):
        counts = histogram[batch_index]
        model_scale = 1.0
        off_grid_count = observation_count
        for bin_index in range(bin_count):
            off_grid_count -= counts[bin_index]
        target_loss = (observation_count - parameter_count) / 2 - off_grid_count
        if narrow_model and target_loss > 0:
            model_scale = min(
                max(compute_m_scale(grid, counts, target_loss, 1.0, 1e-5), _MIN_MODEL_SCALE), 1.0
            )

        # Linear binning and interpolation each add spacing**2 / 6 to the variance.
        variance = model_scale**2 + spacing**2 / 3
        normal_mass = spacing / np.sqrt(2 * np.pi * variance)
        decay = np.exp(-(spacing**2) / (2 * variance))
        factor = decay
        for offset in range(middle + 1):
            model_mass[middle + offset] = model_mass[middle - offset] = max(normal_mass, 1e-100)
            normal_mass = normal_mass * factor if normal_mass > 1e-100 else 0.0
            factor = factor * decay * decay if normal_mass > 0 else 0.0
        _convolve(counts, taps, data[batch_index])
        _convolve(model_mass, model_taps, model[batch_index])

        central_total = 0.0
        for bin_index in range(bin_count):
            central_total += central_weights[bin_index] * counts[bin_index]
        for bin_index in range(bin_count):
            nearby_count = max(data[batch_index, bin_index] / taps[taps.size // 2], 1.0)
            model[batch_index, bin_index] += predictive_excess[bin_index] / nearby_count
            data[batch_index, bin_index] /= observation_count
            central_counts[batch_index, bin_index] = (
                _FULL_WEIGHT_RATIO * central_weights[bin_index] * counts[bin_index] / central_total
            )
    return data, model, central_counts


def compute_scale_bias_weights(residuals: Array, bias: float) -> Array:
    """Return the relative change in weights that raises the residuals' log variance by `bias`."""
    return bias * (residuals.clip(-9, 9) ** 2 - 1) / 2
