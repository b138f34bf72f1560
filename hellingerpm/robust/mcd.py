"""The reweighted minimum covariance determinant (MCD) estimator of location and scatter.

Every initial subset is affine invariant and independent of row order.
"""

from functools import lru_cache
from typing import NamedTuple

import numpy as np
from scipy.special import betaincinv, chdtr, chdtri

from hellingerpm.numerics.compilation import Array, as_kernel_input
from hellingerpm.numerics.linalg import invert_lower_triangle
from hellingerpm.robust.mcd_steps import (
    fit_two_clusters,
    fit_weighted_moments,
    run_concentration_steps,
    run_projection_pursuit,
)
from hellingerpm.robust.subsets import count_required_subsets, select_representative_rows

# In scale units: points beyond the first bound are excluded from the initial subsets, and all
# points are clipped to the second.
_MAX_INITIAL_MAGNITUDE, _MAX_MAGNITUDE = 1e4, 1e8
# The fraction of normal points that the reweighting step rejects.
_REWEIGHTING_TAIL = 0.01
_MAX_HYPERPLANE_COUNT = 3
# Maximum ratio of the density at a separating hyperplane to that at the cluster's mean.
_MAX_ANTIMODE_DENSITY_RATIO = 0.7
# The MCD subset includes a cluster if this fraction of it lies beyond the hyperplane.
_MIN_CLUSTER_FRACTION = 0.2
# Minimum distance from the majority's mean to a hyperplane, in standard deviations.
_MIN_HYPERPLANE_DISTANCE = 2.5


class RobustScatter(NamedTuple):
    """A location estimate, and the inverse Cholesky factor of the scatter matrix.

    Each row of `separating_hyperplanes` holds the intercept and coefficients of an affine function
    that is positive on a separated minority cluster.
    """

    center: Array
    whitener: Array
    separating_hyperplanes: Array

    def compute_squared_distances(self, columns: Array) -> Array:
        """Return the squared Mahalanobis distance of points of shape (dimension, points)."""
        whitened = self.whitener @ (columns.clip(-1e100, 1e100) - self.center[:, None])
        return np.einsum("jr,jr->r", whitened, whitened)


def estimate_robust_scatter(
    columns: Array, counts: Array, thorough: bool = False, ridge: Array | None = None
) -> RobustScatter:
    """Return the reweighted MCD estimate, excluding separated minority clusters.

    Parameters
    ----------
    columns
        Shape (dimension, points), robustly centered and scaled.
    counts
        The frequency weight of each point.
    thorough
        Whether to use several times as many starts and points.
    ridge
        Added to every moment matrix, whose first row and column belong to the constant.
    """
    dimension, observation_count = len(columns), counts.sum()
    points = np.ones((dimension + 1, counts.size))
    np.clip(columns, -_MAX_MAGNITUDE, _MAX_MAGNITUDE, out=points[1:])
    ridge = np.zeros((dimension + 1, dimension + 1)) if ridge is None else ridge
    is_moderate = np.abs(points).max(axis=0) < _MAX_INITIAL_MAGNITUDE
    is_moderate |= not is_moderate.any()
    distances = _fit_moments(points, is_moderate * counts, ridge)[1]
    max_point_count = max(600, 40 * dimension) if thorough else max(400, 20 * dimension)
    rows, counts = select_representative_rows(
        distances[None], distances, counts, max_point_count, False
    )
    points, counts = points.take(rows, axis=1), as_kernel_input(counts)
    # The subset fraction (n + p + 1) / 2n uses the size of the subsample for n.
    effective_size = min(observation_count, max_point_count)
    subset_size = min((effective_size + dimension + 1) // 2 / effective_size, 1.0) * counts.sum()

    seed_count, initial_counts = (
        min(3 * dimension, 24) if thorough else min(dimension, 4),
        counts * is_moderate[rows],
    )
    sample = _PointSample(points, counts, ridge, effective_size / counts.sum())
    projections, initial_hyperplane = _find_cluster_split(
        sample._replace(counts=initial_counts), seed_count
    )
    # In any dimension, some projection has a cluster of outliers on one side of zero.
    subsets = (
        np.vstack([initial_counts > 0, projections <= 0, projections[3::4] >= 0]) * initial_counts
    )
    if thorough:
        subsets = np.vstack([subsets, _make_elemental_subsets(counts, dimension)])
    for step_count, retained_count in ((2, 6 if thorough else 2), (30 if thorough else 6, 1)):
        log_volumes = run_concentration_steps(
            points, counts, subsets, subset_size, ridge, step_count
        )
        subsets = subsets[log_volumes.argsort(kind="stable")[:retained_count]]
    scatter = _reweight_scatter(sample, subsets[0])

    # The MCD subset may combine a concentrated cluster of outliers with part of the majority.
    hyperplanes, cutoff = scatter.separating_hyperplanes, chdtri(dimension, _REWEIGHTING_TAIL)
    includes_cluster = initial_hyperplane is not None and _includes_cluster(
        initial_hyperplane @ points, initial_counts, subsets[0]
    )
    for attempt in range(_MAX_HYPERPLANE_COUNT):
        distances = scatter.compute_squared_distances(points[1:])
        inliers = distances < 10 * cutoff
        if attempt == 0 and (includes_cluster or np.array_equal(inliers, is_moderate[rows])):
            inliers, hyperplane = is_moderate[rows], initial_hyperplane
        else:
            hyperplane = _find_cluster_split(
                sample._replace(counts=sample.counts * inliers), seed_count
            )[1]
        if (
            hyperplane is None
            or sample.counts @ (inliers & (hyperplane @ points <= 0)) < subset_size
        ):
            break
        hyperplanes = np.vstack([hyperplanes, hyperplane])
        in_cluster = hyperplane @ points > 0
        sample = sample._replace(counts=sample.counts * ~in_cluster)
        if (distances[in_cluster] < 2 * cutoff).any():
            subset = (sample.counts * inliers)[None]
            run_concentration_steps(points, sample.counts, subset, subset_size, ridge, 6)
            scatter = _reweight_scatter(sample, subset[0])
    return scatter._replace(separating_hyperplanes=hyperplanes)


class _PointSample(NamedTuple):
    """Weighted points. A count of 1 represents `observations_per_count` observations."""

    points: Array
    counts: Array
    ridge: Array
    observations_per_count: float


def _find_cluster_split(sample: _PointSample, seed_count: int) -> tuple[Array, Array | None]:
    """Return projection-pursuit projections and a hyperplane that separates two clusters.

    The hyperplane is None unless the split passes a penalized likelihood-ratio test and the
    projected density has an antimode.
    """
    points, counts, ridge, observations_per_count = sample
    factor, distances = _fit_moments(points, counts, ridge)
    whitening, total = invert_lower_triangle(factor), counts.sum()
    observation_count = observations_per_count * total
    whitened_sample = (
        whitening[1:] @ points,
        counts / total,
        np.minimum(distances / observation_count, 1.0),
    )
    projections = run_projection_pursuit(*whitened_sample, seed_count)
    log_likelihood_ratios, hyperplanes = fit_two_clusters(*whitened_sample, projections.copy(), 6)
    # 1.5 times the BIC penalty for a second mean and a mixing proportion.
    penalty, best = 0.75 * len(points) * np.log(observation_count), log_likelihood_ratios.argmax()
    hyperplane = hyperplanes[best] @ whitening
    is_separated = observation_count * log_likelihood_ratios[best] > penalty and _has_antimode(
        hyperplane @ points, counts
    )
    return projections, hyperplane if is_separated else None


def _has_antimode(values: Array, counts: Array) -> bool:
    """Return whether the kernel density of `values` has an antimode near zero."""
    in_cluster = values > 0
    sizes, sums = (np.bincount(in_cluster, weights, 2) for weights in (counts, counts * values))
    means = sums / np.maximum(sizes, 1e-300)
    variance = counts @ (values - means[1 * in_cluster]) ** 2 / sizes.sum()
    # The antimode shifts toward a cluster with smaller variance than the majority.
    positions = means[1] * np.array([[0.0], [0.3], [1.0]])
    *boundary_densities, cluster_density = (
        np.exp(-2 * (values - positions) ** 2 / (variance + 1e-100)) @ counts
    )
    return min(boundary_densities) <= _MAX_ANTIMODE_DENSITY_RATIO * cluster_density


def _includes_cluster(values: Array, counts: Array, subset_counts: Array) -> bool:
    """Return whether the MCD subset includes a cluster that is distant from the majority."""
    in_cluster = values > 0
    if subset_counts @ in_cluster <= _MIN_CLUSTER_FRACTION * subset_counts.sum():
        return False
    majority_weights = counts * ~in_cluster / (counts @ ~in_cluster)
    mean = majority_weights @ values
    return mean**2 > _MIN_HYPERPLANE_DISTANCE**2 * (majority_weights @ (values - mean) ** 2)


def _fit_moments(points: Array, weights: Array, ridge: Array) -> tuple[Array, Array]:
    """Return the Cholesky factor of the weighted moment matrix, and the squared distances."""
    factor, distances = np.empty(ridge.shape), np.empty(weights.size)
    fit_weighted_moments(points, weights, ridge, factor, distances, np.empty((len(points), 512)))
    return factor, distances


def _make_elemental_subsets(counts: Array, dimension: int) -> Array:
    """Return indicators of seeded random subsets of ``dimension + 1`` observations."""
    positions = _draw_subset_positions(dimension) * counts.sum()
    subsets = np.zeros((len(positions), counts.size))
    subsets[np.arange(len(positions))[:, None], np.searchsorted(np.cumsum(counts), positions)] = 1.0
    return subsets


@lru_cache(maxsize=32)
def _draw_subset_positions(dimension: int) -> Array:
    # In high dimension an outlier-free subset is improbable; projection starts replace them.
    count = int(
        min(
            count_required_subsets(dimension + 1, 0.55, 1e-3),
            100 * min(1.0, 10 / dimension) ** 3 + 1,
        )
    )
    return np.random.default_rng(0).random((count, dimension + 1))


def _reweight_scatter(sample: _PointSample, weights: Array) -> RobustScatter:
    """Iterate the reweighting step: keep the points inside the normal prediction ellipsoid."""
    points, counts, ridge, observations_per_count = sample
    dimension, total = len(points) - 1, counts.sum()
    fraction = weights.sum() / total
    for step in range(4):
        factor, distances = _fit_moments(points, weights, ridge)
        # Consistency factor for the covariance of a normal sample truncated to an ellipsoid.
        central_fraction = fraction if step == 0 else 1 - _REWEIGHTING_TAIL
        consistency_factor = (
            chdtr(dimension + 2, chdtri(dimension, 1 - central_fraction)) / central_fraction
        )
        cutoff = compute_predictive_distance_quantile(
            _REWEIGHTING_TAIL, dimension, fraction * total * observations_per_count
        )
        inliers = counts * (distances * consistency_factor <= cutoff)
        if step == 3 or (step and np.array_equal(inliers, weights)):
            break
        weights, fraction = inliers, inliers.sum() / total
    whitener = invert_lower_triangle(factor)[1:, 1:] * np.sqrt(consistency_factor)
    return RobustScatter(factor[1:, 0], whitener, np.zeros((0, dimension + 1)))


def compute_predictive_distance_quantile(
    tail: float, dimension: int, observation_count: float
) -> float:
    """Return the squared distance that a fraction `tail` of new normal points exceed.

    The mean and covariance are estimated from other points, so this is a scaled F quantile.
    """
    degrees_of_freedom = max(observation_count - dimension, 1.0)
    return (degrees_of_freedom + dimension + 1) * (
        1 / betaincinv(degrees_of_freedom / 2, dimension / 2, tail) - 1
    )
