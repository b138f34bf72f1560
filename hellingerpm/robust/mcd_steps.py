"""Kernels of the MCD estimator: moments, distances, C-steps and projection pursuit.

`points` has shape (1 + dimension, points) and a first row of ones. The Cholesky factor of its
moment matrix is ``[[1, 0], [mean, L]]``, where L is the Cholesky factor of the covariance.
"""

import numpy as np

from hellingerpm.numerics.compilation import Array, jit
from hellingerpm.numerics.linalg import dot, factorize_cholesky, fill_gram

# Relative diagonal increment that keeps the moment matrix of coplanar points positive definite.
DIAGONAL_JITTER = 1e-12
_BLOCK_SIZE = 512
# Approximate standardized thresholds that split off 15%, 30% or 50% of the points.
_SPLIT_OFFSETS = (0.9, 0.4, 0.4, 0.0)
_PURSUIT_STEP_COUNT = 6


@jit
def fill_distances(points: Array, factor: Array, distances: Array, whitened: Array) -> None:
    """Write the squared Mahalanobis distances. `whitened` is a scratch buffer of 512 columns."""
    for start in range(0, distances.size, _BLOCK_SIZE):
        total = distances[start : start + _BLOCK_SIZE]
        for row in range(total.size):
            total[row] = 0.0
        for j in range(1, len(points)):
            current, coordinate = whitened[j, : total.size], points[j, start : start + _BLOCK_SIZE]
            center, scale = factor[j, 0], 1.0 / factor[j, j]
            for row in range(total.size):
                current[row] = coordinate[row] - center
            for k in range(1, j):
                previous, loading = whitened[k, : total.size], factor[j, k]
                for row in range(total.size):
                    current[row] -= loading * previous[row]
            for row in range(total.size):
                current[row] *= scale
                total[row] += current[row] * current[row]


@jit
def compute_distances_batch(points: Array, factors: Array) -> Array:
    """Return squared distances for a batch. The first axis of `points` may have length 1."""
    distances = np.empty((len(factors), points.shape[2]))
    whitened = np.empty((points.shape[1], _BLOCK_SIZE))
    for batch_index in range(len(factors)):
        fill_distances(
            points[batch_index % len(points)],
            factors[batch_index],
            distances[batch_index],
            whitened,
        )
    return distances


@jit
def compute_moments_batch(points: Array, weights: Array) -> Array:
    """Return weighted moment matrices for a batch. The first axis of `points` may be 1."""
    size = points.shape[1]
    moments, scratch = np.empty((len(weights), size, size)), np.empty(_BLOCK_SIZE)
    for batch_index in range(len(weights)):
        matrix = moments[batch_index]
        fill_gram(points[batch_index % len(points)], weights[batch_index], matrix, scratch)
        total = matrix[0, 0]
        for j in range(size):
            for k in range(size):
                matrix[j, k] /= total
    return moments


@jit
def fit_weighted_moments(
    points: Array, weights: Array, ridge: Array, factor: Array, distances: Array, scratch: Array
) -> float:
    """Write the Cholesky `factor` and squared `distances`, and return log det(factor).

    `ridge` is added to the moments. `scratch` has the shape (coordinates, 512).
    """
    fill_gram(points, weights, factor, scratch[0])
    total, log_volume = factor[0, 0], 0.0
    for j in range(len(factor)):
        for k in range(j + 1):
            factor[j, k] = factor[j, k] / total + ridge[j, k]
        if j:
            factor[j, j] += DIAGONAL_JITTER * (factor[j, j] + 1e-8)
    factorize_cholesky(factor)
    for j in range(len(factor)):
        log_volume += np.log(factor[j, j])
    fill_distances(points, factor, distances, scratch)
    return log_volume


@jit
def fill_nearest_counts(
    distances: Array, counts: Array, subset_size: float, weights: Array
) -> None:
    """Write the counts of the `subset_size` nearest observations, prorating ties."""
    low, high, count_at_low, count_at_high = -1.0, np.inf, 0.0, np.inf
    threshold = 0.0
    for row in range(distances.size):
        threshold += min(distances[row], 20.0) / distances.size
    for _ in range(60):
        count = 0.0
        for row in range(distances.size):
            count += counts[row] if distances[row] <= threshold else 0.0
        if count <= subset_size:
            low, count_at_low = threshold, count
        if count >= subset_size:
            high, count_at_high = threshold, count
        if high - low < 1e-7 * max(low, 1e-3):
            break
        threshold = 4 * threshold + 1 if high == np.inf else (max(low, 0.0) + high) / 2
    fraction = (
        (subset_size - count_at_low) / (count_at_high - count_at_low)
        if count_at_high > count_at_low
        else 0.0
    )
    for row in range(distances.size):
        tied_fraction = fraction if distances[row] <= high else 0.0
        weights[row] = counts[row] * (1.0 if distances[row] <= low else tied_fraction)


@jit
def run_concentration_steps(
    points: Array, counts: Array, subsets: Array, subset_size: float, ridge: Array, step_count: int
) -> Array:
    """Apply up to `step_count` C-steps to each row of `subsets`, in place.

    Return each log volume, which no step increases (Rousseeuw and Van Driessen, 1999).
    """
    size = len(points)
    factor, distances = np.empty((size, size)), np.empty(counts.size)
    scratch, log_volumes = np.empty((size, _BLOCK_SIZE)), np.empty(len(subsets))
    for batch_index in range(len(subsets)):
        weights, previous_log_volume = subsets[batch_index], np.inf
        for step in range(step_count + 1):
            log_volumes[batch_index] = fit_weighted_moments(
                points, weights, ridge, factor, distances, scratch
            )
            if step == step_count or abs(log_volumes[batch_index] - previous_log_volume) < 1e-7:
                break
            previous_log_volume = log_volumes[batch_index]
            fill_nearest_counts(distances, counts, subset_size, weights)
    return log_volumes


@jit
def _fill_projection(whitened: Array, direction: Array, offset: float, values: Array) -> None:
    for row in range(values.size):
        values[row] = offset
    for j in range(direction.size):
        coordinate, loading = whitened[j], direction[j]
        for row in range(values.size):
            values[row] += loading * coordinate[row]


@jit
def run_projection_pursuit(
    whitened: Array, probabilities: Array, leverages: Array, seed_count: int
) -> Array:
    """Return projections with low density at zero; every fourth one targets an even split.

    Initial directions are the skewness vector and `seed_count` evenly spaced points. `whitened` has
    mean zero and unit covariance under `probabilities`. Each step uses leave-one-out projections;
    otherwise every initial direction is a fixed point in a small sample.
    """
    projections, contrast = (
        np.empty((2 * seed_count + 2, probabilities.size)),
        np.empty(probabilities.size),
    )
    direction, seed_index, cumulative_probability = np.empty(len(whitened)), 0, probabilities[0]
    weighted = np.empty(probabilities.size)
    for batch_index in range(len(projections)):
        values, offset = projections[batch_index], _SPLIT_OFFSETS[batch_index % 4]
        while (
            cumulative_probability * seed_count < batch_index // 2 - 0.4999
            and seed_index < probabilities.size - 1
        ):
            seed_index += 1
            cumulative_probability += probabilities[seed_index]
        for row in range(contrast.size):
            weighted[row] = (
                probabilities[row] * leverages[row]
                if batch_index < 2
                else 1.0 * (row == seed_index)
            )
            contrast[row] = 0.0
        for _ in range(_PURSUIT_STEP_COUNT + 1):
            for j in range(direction.size):
                direction[j] = dot(whitened[j], weighted)
            _fill_projection(whitened, direction, 0.0, values)
            center = dot(probabilities, contrast)
            for row in range(values.size):
                values[row] -= leverages[row] * (contrast[row] - center)
                weighted[row] = probabilities[row] * values[row]
            scale = 1 / np.sqrt(1e-300 + dot(weighted, values))
            # FastICA fixed-point step, with a constant for the mean derivative of the contrast.
            for row in range(values.size):
                value = scale * values[row]
                contrast[row] = min(max(2 * (value - offset), -1.0), 1.0) - 0.4 * value
                weighted[row], values[row] = probabilities[row] * contrast[row], value - offset
    return projections


@jit
def fit_two_clusters(
    whitened: Array, probabilities: Array, leverages: Array, projections: Array, step_count: int
) -> tuple:
    """Refine each split at zero by classification EM for two normals with equal covariance.

    Return each split's log-likelihood ratio per observation against one cluster, and its
    hyperplane, which is positive on the smaller cluster. Arguments are as for
    `run_projection_pursuit`.
    """
    log_likelihood_ratios = np.full(len(projections), -np.inf)
    hyperplanes = np.zeros((len(projections), len(whitened) + 1))
    cluster_weights, direction = np.empty(probabilities.size), np.empty(len(whitened))
    for batch_index in range(len(projections)):
        values, previous_fraction = projections[batch_index], 0.0
        for _ in range(step_count):
            fraction = 0.0
            for row in range(values.size):
                cluster_weights[row] = probabilities[row] if values[row] > 0 else 0.0
                fraction += cluster_weights[row]
            if fraction == previous_fraction or not 1e-9 < fraction < 1 - 1e-9:
                break
            previous_fraction, complement = fraction, 1 - fraction
            # This is the difference of the two means, and Fisher's discriminant.
            for j in range(direction.size):
                direction[j] = dot(whitened[j], cluster_weights) / (fraction * complement)
            squared_separation = dot(direction, direction)
            within_variance = max(1 - fraction * complement * squared_separation, 1e-12)
            log_likelihood_ratios[batch_index] = (
                fraction * np.log(fraction)
                + complement * np.log(complement)
                - np.log(within_variance) / 2
            )
            sign = 1.0 if fraction <= 0.5 else -1.0
            boundary = squared_separation * (complement - fraction) / 2 + within_variance * np.log(
                complement / fraction
            )
            hyperplanes[batch_index, 0] = -sign * boundary
            for j in range(direction.size):
                direction[j] *= sign
                hyperplanes[batch_index, j + 1] = direction[j]
            _fill_projection(whitened, direction, -sign * boundary, values)
            self_influence = sign / (fraction * complement)
            for row in range(values.size):
                values[row] -= (
                    self_influence
                    * leverages[row]
                    * (complement if cluster_weights[row] > 0 else -fraction)
                )
    return log_likelihood_ratios, hyperplanes
