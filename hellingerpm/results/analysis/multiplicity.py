"""Adjustment of p-values and intervals for multiple comparisons."""

import numpy as np
from scipy.special import chdtri, ndtri

from hellingerpm.numerics.compilation import Array

ADJUSTMENTS = ("holm", "bonferroni", "max_t", "fdr", "none")
# The number of quasi-random points that simulate max |t|. An adjusted p-value of 0.05 then has an
# error below that of independent points, sqrt(0.05 * 0.95 / 2**15) = 0.0012.
_SIMULATION_LOG2_SIZE = 15


def adjust_p_values(p_values: Array, adjust: str) -> Array:
    """Apply "holm", "bonferroni", "fdr" (Benjamini-Hochberg) or "none". NaN is not counted."""
    order = np.argsort(p_values)[: np.isfinite(p_values).sum()]
    ordered, count, ranks = p_values[order], order.size, np.arange(order.size)
    adjusted = p_values.copy()
    if adjust == "bonferroni":
        adjusted[order] = count * ordered
    elif adjust == "holm":
        adjusted[order] = np.maximum.accumulate((count - ranks) * ordered)
    elif adjust == "fdr":
        adjusted[order] = np.minimum.accumulate((count / (ranks + 1) * ordered)[::-1])[::-1]
    return np.minimum(adjusted, 1.0)


def simulate_max_statistics(loadings: Array, degrees_of_freedom: float) -> Array:
    """Return sorted draws of max |t| for estimates with covariance ``loadings @ loadings.T``."""
    # Imported on first use, because scipy.stats loads slowly.
    from scipy.stats.qmc import Sobol

    norms = np.linalg.norm(loadings, axis=1, keepdims=True)
    left, singular_values, _ = np.linalg.svd(loadings / np.where(norms > 0, norms, 1.0), False)
    factor = (left * singular_values)[:, singular_values >= 1e-6 * singular_values[0]]
    uniforms = Sobol(factor.shape[1] + 1, rng=0).random_base2(_SIMULATION_LOG2_SIZE)
    blocks = np.array_split(ndtri(uniforms[:, 1:].clip(1e-12)), 1 + len(factor) // 100)
    maxima = np.concatenate([np.abs(block @ factor.T).max(axis=1) for block in blocks])
    if np.isfinite(degrees_of_freedom):
        maxima /= np.sqrt(chdtri(degrees_of_freedom, uniforms[:, 0]) / degrees_of_freedom)
    return np.sort(maxima)


def compute_max_t_p_values(maxima: Array, statistics: Array, p_values: Array) -> Array:
    """Return P(max |t| >= |statistic|), kept between the raw and the Bonferroni p-values."""
    simulated = 1 - np.searchsorted(maxima, np.abs(statistics)) / maxima.size
    upper_bounds = adjust_p_values(p_values, "bonferroni")
    # Beyond the largest simulated maximum, Bonferroni's bound is nearly exact.
    return np.where(simulated > 0, simulated, 1.0).clip(p_values, upper_bounds)
