"""The marginal density: a kernel estimate or the frequencies of the responses, on a grid."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
from scipy.linalg import toeplitz

from hellingerpm.estimation.kde import KERNEL_RADIUS, bin_points, compute_root_bias, evaluate_kernel
from hellingerpm.families.bounded_support import EDGE_SMOOTHING_SD, NODE_SPACING
from hellingerpm.families.family import Family
from hellingerpm.families.quantile_residuals import interpolate_residuals
from hellingerpm.numerics.compilation import Array, as_kernel_input

# The nodes cover quantile residuals up to this magnitude; beyond it the CDF loses precision.
_MAX_RESIDUAL = 7.0
# A smaller bandwidth would need more than about 2,000 nodes.
MIN_BANDWIDTH = 0.02
# The largest range of counts that a grid of unsmoothed frequencies covers.
_MAX_FREQUENCY_RANGE = 2000
# Unsmoothed frequencies need this many observations for each count within one sd of the median.
_MIN_OBSERVATIONS_PER_VALUE = 12


@dataclass(frozen=True, eq=False)
class MarginalGrid:
    """Histogram bins for the data and quadrature nodes for the model.

    Attributes
    ----------
    reference
        The single-row point whose distribution positions the bins and nodes.
    nodes, log_width
        The model's log mass at a node is its log density there plus `log_width`.
    model_smoother
        The smoothing matrix from the nodes' masses to the bins, of shape (nodes, bins).
    data_smoother
        The smoothing matrix of a histogram, of shape (bins, bins).
    origin, spacing
        The first bin's position and the bin width: in quantile residuals, or in the response's
        units if `uses_response_units`.
    knots
        If not None, the response at each bin; positions are then bin indices.
    """

    family: Family
    reference: Sequence[Array]
    nodes: Array
    log_width: Array
    model_smoother: Array
    data_smoother: Array
    origin: float
    spacing: float
    uses_response_units: bool = False
    knots: Array | None = None

    def compute_positions(self, y: Array) -> Array:
        """Return the grid positions of responses of shape (batch, rows)."""
        if self.knots is not None:
            return np.interp(y, self.knots, np.arange(self.knots.size), left=-1, right=-1)
        return (
            y
            if self.uses_response_units
            else _compute_mid_residuals(self.family, self.reference, y)
        )

    def compute_histogram(self, positions: Array, counts: Array) -> Array:
        """Return the counts in each bin, of shape (batch, bins)."""
        return bin_points(positions, counts, self.origin, self.spacing, len(self.data_smoother))

    def compute_coefficients(self, histogram: Array, observation_count: float) -> Array:
        """Return the square root of the smoothed relative frequency in each bin."""
        return np.sqrt(histogram @ self.data_smoother / observation_count)

    def compute_root_bias(self, mass: Array, observation_count: float) -> Array:
        """Return the relative downward bias of `compute_coefficients` in samples from the model.

        `mass` is the model's probability mass at each node.
        """
        mean = mass @ self.model_smoother + 1e-100
        variance = np.maximum(mass @ self.model_smoother**2 - mean**2, 1e-9 * mean)
        return compute_root_bias(observation_count * mean**2 / variance)


def requires_smoothing(family: Family, point: Sequence[Array], observation_count: float) -> bool:
    """Return whether a sample is continuous, or too sparse for unsmoothed frequencies."""
    if not family.discrete:
        return True
    bounds = np.array([[-1.0, 1.0]])
    low, high = family.compute_quantiles(bounds, family.broadcast_point(point, bounds.shape))[0]
    if family.component_count:
        return bool(high > 150)
    is_dense = (
        observation_count >= _MIN_OBSERVATIONS_PER_VALUE * (high - low + 1) or high - low <= 1
    )
    return bool(high - low > max(3, min(observation_count**0.5 / 6, 50)) or not is_dense)


def build_marginal_grid(
    family: Family,
    point: Sequence[Array],
    bandwidth: float | None,
    kernel: str = "gaussian",
    smooth_model: bool = True,
) -> MarginalGrid:
    """Build the grid at a single-row `point`. A `bandwidth` of None means no smoothing."""
    if bandwidth is None:
        bounds = np.array([[-_MAX_RESIDUAL, _MAX_RESIDUAL]])
        low, high = family.compute_quantiles(bounds, family.broadcast_point(point, bounds.shape))[0]
        # The extra bin keeps the largest count inside the half-open range of the grid.
        nodes = np.arange(low, min(high, low + _MAX_FREQUENCY_RANGE) + 1)
        identity = np.eye(nodes.size + 1)
        return MarginalGrid(
            family, point, nodes, 0 * nodes, identity[:-1].copy(), identity, low, 1.0, True
        )

    # Quantile residuals would collapse the gaps between a mixture's components, and are infinite
    # beyond a boundary of the support.
    if family.component_count:
        nodes, spacing = _make_mixture_nodes(family, point, bandwidth)
        data_smoother, model_smoother = _build_smoothers(
            nodes.size, spacing / bandwidth, kernel, smooth_model
        )
        return _build_grid_from_knots(
            family,
            point,
            nodes,
            data_smoother if family.discrete else model_smoother,
            data_smoother,
        )
    if family.make_uniform_nodes:
        nodes = family.make_uniform_nodes(*np.ravel(point))
        # The model's boundaries are already smoothed by EDGE_SMOOTHING_SD; add that to the data.
        data_smoother, model_smoother = (
            _build_smoothers(nodes.size, NODE_SPACING / smoothing_sd, kernel, smooth_model)[index]
            for index, smoothing_sd in enumerate(
                (np.hypot(bandwidth, EDGE_SMOOTHING_SD), bandwidth)
            )
        )
        return _build_grid_from_knots(family, point, nodes, model_smoother, data_smoother)
    grid, data_smoother, model_smoother = _build_residual_grid(bandwidth, kernel, smooth_model)
    spacing = grid[1] - grid[0]
    node_indices = np.flatnonzero(np.abs(grid) <= _MAX_RESIDUAL)
    residuals = grid[None, node_indices]
    nodes = family.compute_quantiles(residuals, family.broadcast_point(point, residuals.shape))
    if family.discrete:
        # Quantiles alone would omit low-probability counts next to a point mass at zero.
        low, high = nodes.min(), nodes.max()
        nodes = np.union1d(nodes, np.arange(low, high if high < low + 200 else low + 30))[None]
        log_width = np.log(np.gradient(nodes[0])) if nodes.size > 1 else np.zeros(1)
        positions = _compute_mid_residuals(family, point, nodes).T.copy()
        binning_matrix = bin_points(positions, np.ones((1, 1)), grid[0], spacing, grid.size)
        smoother = binning_matrix @ (data_smoother if smooth_model else model_smoother)
    else:
        node_point = family.broadcast_point(point, nodes.shape)
        logp = family.compute_logp_and_scores(nodes, node_point)[0][0]
        log_width = np.log(spacing / np.sqrt(2 * np.pi)) - residuals[0] ** 2 / 2 - logp
        smoother = model_smoother[node_indices[0] : node_indices[-1] + 1]
    # A quantile can underflow to the boundary of the support.
    is_finite = np.isfinite(log_width)
    if not is_finite.all():
        nodes, log_width, smoother = nodes[:, is_finite], log_width[is_finite], smoother[is_finite]
    return MarginalGrid(
        family, point, nodes[0], log_width, smoother, data_smoother, grid[0], spacing
    )


def _build_grid_from_knots(
    family: Family,
    point: Sequence[Array],
    nodes: Array,
    model_smoother: Array,
    data_smoother: Array,
) -> MarginalGrid:
    log_width = np.log(np.gradient(nodes))
    return MarginalGrid(
        family, point, nodes, log_width, model_smoother, data_smoother, 0.0, 1.0, knots=nodes
    )


def _make_mixture_nodes(
    family: Family, point: Sequence[Array], bandwidth: float
) -> tuple[Array, float]:
    """Return nodes that are uniform in units of the nearest component's scale, and the spacing."""
    component_count, coordinates = family.component_count, np.ravel(point)
    means = (
        np.exp(coordinates[:component_count]) if family.discrete else coordinates[:component_count]
    )
    scales = (
        np.sqrt(means + 1)
        if family.discrete
        else np.exp(coordinates[component_count : 2 * component_count])
    )
    bounds = np.min(means - _MAX_RESIDUAL * scales), np.max(means + _MAX_RESIDUAL * scales)
    table = np.sort(np.ravel(means + scales * np.sinh(np.linspace(-12, 12, 1500))[:, None]))
    transformed = 4 * np.arcsinh((table[:, None] - means) / scales / 4).sum(axis=1)
    low, high = np.nan_to_num(np.interp(bounds, table, transformed))
    spacing = max(min(bandwidth / 2, 0.3), (high - low) / 1500)
    nodes = np.interp(spacing * np.arange(low // spacing, high // spacing + 2), transformed, table)
    return np.unique(np.round(nodes).clip(0)) if family.discrete else nodes, spacing


def _compute_mid_residuals(family: Family, point: Sequence[Array], y: Array) -> Array:
    """Return the mid-quantile residuals of `y` at a single-row `point`."""
    broadcast = family.broadcast_point(point, y.shape)
    logp = family.compute_logp_and_scores(y, broadcast)[0] if family.discrete else y
    return interpolate_residuals(*family.compute_quantile_residuals(y, broadcast, logp))


def _build_residual_grid(
    bandwidth: float, kernel: str, smooth_model: bool
) -> tuple[Array, Array, Array]:
    """Return a uniform grid of quantile residuals, and its data and model smoothers."""
    spacing = min(bandwidth / 3, 0.25)
    half_bin_count = int(np.ceil((_MAX_RESIDUAL + max(KERNEL_RADIUS * bandwidth - 2, 0)) / spacing))
    grid = spacing * np.arange(-half_bin_count, half_bin_count + 1)
    return grid, *_build_smoothers(grid.size, spacing / bandwidth, kernel, smooth_model)


@lru_cache(maxsize=8)
def _build_smoothers(
    bin_count: int, spacing: float, kernel: str, smooth_model: bool
) -> tuple[Array, Array]:
    """Return the Toeplitz smoothers of the data and of the model; `spacing` is in bandwidths."""
    taps = evaluate_kernel(kernel, spacing * np.arange(bin_count))
    data_taps = taps / (2 * taps.sum() - taps[0])
    # Linear binning adds variance spacing**2 / 6 to the data; the filter [1, 10, 1] / 12 adds the
    # same to the model.
    model_taps = (
        np.r_[data_taps[1], data_taps[:-1]] + 10 * data_taps + np.r_[data_taps[1:], 0.0]
    ) / 12
    model_smoother = as_kernel_input(toeplitz(model_taps)) if smooth_model else np.eye(bin_count)
    return as_kernel_input(toeplitz(data_taps)), model_smoother
