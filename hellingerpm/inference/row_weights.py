"""The random row weights of the pairs and Bayesian bootstraps, by row, cluster or block."""

from math import prod

import numpy as np
from scipy.special import ndtri, stdtrit

from hellingerpm.inference.dependence import INDEPENDENT, RowDependence
from hellingerpm.numerics.compilation import Array, jit


def resample_counts(
    counts: Array,
    kind: str,
    rng: np.random.Generator,
    replicate_count: int,
    parameter_count: int,
    dependence: RowDependence = INDEPENDENT,
) -> Array:
    """Return the row weights of `replicate_count` resamples of `kind` "pairs" or "bayesian".

    For correlated rows their sum varies. Two-way clusters multiply the weights of both variables,
    as in Owen's (2007) pigeonhole bootstrap.
    """
    if dependence.clusters:
        weights = counts * prod(
            _draw_unit_weights(kind, rng, replicate_count, count, count)[:, indices]
            for indices, count in zip(dependence.clusters, dependence.cluster_counts)
        )
        # A two-way resample may contain only combinations of clusters that have no rows.
        is_empty = ~weights.any(axis=1)
        if is_empty.any():
            weights[is_empty] = resample_counts(
                counts, kind, rng, int(is_empty.sum()), parameter_count, dependence
            )
        return weights
    if dependence.hac_lags:
        length = compute_block_length(dependence, counts.size)
        starts = _draw_unit_weights(kind, rng, replicate_count, counts.size, counts.size / length)
        # Each row is in the circular blocks that start at it or at the `length - 1` rows before it.
        sums = np.hstack([starts[:, -length:], starts]).cumsum(axis=1)
        return sums[:, length:] - sums[:, :-length]
    observation_count = counts.sum()
    if kind == "bayesian":
        # A Dirichlet concentration of 1 gives intervals that undercover in small samples.
        concentration = max(1 - 2 * (parameter_count + 1) / observation_count, 0.6)
        gamma_draws = rng.standard_gamma(concentration * counts, (replicate_count, counts.size))
        return gamma_draws * (observation_count / gamma_draws.sum(axis=1, keepdims=True))
    if (counts == 1).all():
        return _draw_multinomial(rng, replicate_count, counts.size, counts.size)
    return rng.multinomial(
        round(observation_count), counts / observation_count, replicate_count
    ).astype(np.float64)


def compute_block_length(dependence: RowDependence, row_count: int) -> int:
    """Return twice the Bartlett bandwidth, which halves its bias, up to a quarter of the rows."""
    return max(min(2 * ((dependence.hac_lags or 0) + 1), row_count // 4), 1)


def _draw_unit_weights(
    kind: str, rng: np.random.Generator, replicate_count: int, unit_count: int, sample_size: float
) -> Array:
    """Return weights for clusters or block starts, of which the data hold `sample_size`.

    A resample has ``(G - 1) (z / t)²`` draws in place of G = `sample_size`, with z and t the 97.5%
    quantiles of the normal and of t on G - 1 degrees of freedom. The 95% percentile interval of a
    mean then has the length of its t interval.
    """
    draw_count = (sample_size - 1) * (ndtri(0.975) / stdtrit(sample_size - 1, 0.975)) ** 2
    if kind == "pairs":
        return _draw_multinomial(rng, replicate_count, unit_count, max(round(draw_count), 1))
    # Dirichlet weights of total concentration m - 1 have the covariance of m multinomial draws.
    concentration = max(draw_count - 1, 1.0) / unit_count
    return sample_size * rng.dirichlet(np.full(unit_count, concentration), replicate_count)


def _draw_multinomial(
    rng: np.random.Generator, replicate_count: int, unit_count: int, draw_count: int
) -> Array:
    return _count_indices(rng.integers(unit_count, size=(replicate_count, draw_count)), unit_count)


@jit
def _count_indices(indices: Array, unit_count: int) -> Array:
    counts = np.zeros((indices.shape[0], unit_count))
    for batch_index in range(indices.shape[0]):
        for index in indices[batch_index]:
            counts[batch_index, index] += 1.0
    return counts
