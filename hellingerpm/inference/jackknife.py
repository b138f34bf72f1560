"""The jackknife for BCa intervals. Large samples use a grouped jackknife to bound the cost."""

from collections.abc import Iterator

import numpy as np

from hellingerpm.inference.dependence import INDEPENDENT, RowDependence
from hellingerpm.inference.row_weights import compute_block_length
from hellingerpm.numerics.compilation import Array

MAX_GROUPS = 200


def generate_jackknife_counts(
    counts: Array, dependence: RowDependence = INDEPENDENT
) -> Iterator[Array]:
    """Yield `counts` without one observation, cluster or block, or one of `MAX_GROUPS` groups."""
    if dependence.is_correlated:
        groups = _find_dependent_groups(dependence, counts.size)
        yield from (counts * (groups != group) for group in range(groups.max() + 1))
        return
    observation_count = round(counts.sum())
    if observation_count <= MAX_GROUPS:
        for row in np.repeat(np.arange(counts.size), counts.astype(int)):
            yield counts - (np.arange(counts.size) == row)
        return
    rng = np.random.default_rng(0)
    if observation_count == counts.size:
        groups = rng.permutation(observation_count) % MAX_GROUPS
        yield from (counts - (groups == group) for group in range(MAX_GROUPS))
        return
    remaining_counts = counts.astype(np.int64)
    for remaining_groups in range(MAX_GROUPS, 0, -1):
        deleted_counts = rng.binomial(remaining_counts, 1 / remaining_groups)
        remaining_counts = remaining_counts - deleted_counts
        yield counts - deleted_counts


def _find_dependent_groups(dependence: RowDependence, row_count: int) -> Array:
    """Return each row's group: clusters of the coarser variable, or consecutive rows."""
    if dependence.clusters:
        return min(dependence.clusters, key=np.max) % MAX_GROUPS
    group_count = min(row_count // compute_block_length(dependence, row_count), MAX_GROUPS)
    return np.arange(row_count) * group_count // row_count


def compute_acceleration(values: Array) -> Array:
    """Return the BCa acceleration ``sum(d**3) / (6 * sum(d**2)**1.5)`` of each column.

    `values` has one jackknife replicate per row, NaN if it failed; d is their mean minus each
    value.
    """
    is_finite = np.isfinite(values)
    values = np.where(is_finite, values, 0.0)
    deviations = is_finite * (values.sum(axis=0) / is_finite.sum(axis=0).clip(1) - values)
    max_deviation = np.abs(deviations).max(axis=0)
    # Values that differ only by rounding error are assigned zero skewness.
    is_varying = max_deviation > 1e-13 * np.abs(values).max(axis=0)
    deviations = deviations / np.where(is_varying, max_deviation, np.inf)
    return (deviations**3).sum(axis=0) / (6 * (deviations**2).sum(axis=0).clip(1) ** 1.5)
