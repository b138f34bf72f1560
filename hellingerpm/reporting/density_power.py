"""The density power score ``f(y)^β / β - ∫ f^(1 + β) / (1 + β)`` (Basu et al., 1998).

It is proper, and bounded below: an outlier costs a model no more than any other row that it misses.
"""

from functools import lru_cache

import numpy as np

from hellingerpm.inference.response_distribution import PredictiveMixture, ResponseDistribution
from hellingerpm.numerics.compilation import Array
from hellingerpm.robust.subsets import make_low_discrepancy_sequence

# The exponent β. A row 3 sd from a normal model then has a tenth of the reward of one at its mean.
POWER = 0.5
# The trapezoidal rule in the quantile residual. At this spacing its relative error for a normal
# density is exp(-2π² / (1.5 * 0.6²)), or 1e-16, and the range allows for a mixture twice as wide.
_RESIDUAL_SPACING = 0.6
_RESIDUAL_NODES = _RESIDUAL_SPACING * np.arange(-10, 10)
# Up to this many components of a mixture each supply nodes. Of more, only the best one does.
_MAX_PROPOSAL_COUNT = 64
# Counts below the first are all summed. Larger ones are spaced by half a Poisson sd, up to the
# second. A row whose mass on these nodes is not 1 within the third is integrated by quantiles.
_ENUMERATED_COUNT, _MAX_COUNT, _MASS_TOLERANCE = 32, 10_000, 1e-3
# The most densities that are evaluated at once: 16 MB.
_CHUNK_VALUE_COUNT = 2_000_000


def compute_density_power_scores(mixture: PredictiveMixture, max_count: float) -> Array:
    """Return each row's score. Discrete distributions are expected to end near `max_count`."""
    components, weights = mixture
    row_count, count_nodes = components.y.size, _make_count_nodes(max_count)
    weights = np.broadcast_to(weights, (len(weights), row_count))
    observed = np.exp(components.compute_logp(components.y[None])[:, 0])
    proposals = np.arange(len(weights))
    if proposals.size > _MAX_PROPOSAL_COUNT:
        proposals = np.array([(observed**POWER).sum(axis=1).argmax()])
    node_count = max(proposals.size * _RESIDUAL_NODES.size, count_nodes.size)
    chunk_size = max(_CHUNK_VALUE_COUNT // (len(weights) * node_count), 1)
    integrals = np.empty(row_count)
    for start in range(0, row_count, chunk_size):
        rows = slice(start, start + chunk_size)
        chunk = components if chunk_size >= row_count else components.take(slice(None), rows)
        integrals[rows] = _integrate_power(chunk, weights[:, rows], proposals, count_nodes)
    return (weights * observed).sum(axis=0) ** POWER / POWER - integrals / (1 + POWER)


@lru_cache(maxsize=1)
def _make_count_nodes(max_count: float) -> Array:
    stop = np.clip(max_count, 1, _MAX_COUNT)
    spaced = np.round(np.arange(_ENUMERATED_COUNT**0.5, stop**0.5, 0.25) ** 2)
    return np.r_[np.arange(min(stop + 1, _ENUMERATED_COUNT)), spaced]


def _integrate_power(
    components: ResponseDistribution, weights: Array, proposals: Array, count_nodes: Array
) -> Array:
    """Return ∫ f^(1 + β) of each row: a sum over counts where that suffices."""
    if not components.is_discrete.all():
        return _integrate_by_quantiles(components, weights, proposals)
    nodes = np.repeat(count_nodes[:, None], components.y.size, axis=1)
    densities = _compute_mixture_density(components, weights, nodes)
    masses = np.gradient(count_nodes)[:, None] * densities
    totals = masses.sum(axis=0)
    integrals = (masses * densities**POWER).sum(axis=0) / (totals + 1e-300)
    if (rows := np.flatnonzero(np.abs(totals - 1) > _MASS_TOLERANCE)).size:
        remaining = components.take(slice(None), rows)
        integrals[rows] = _integrate_by_quantiles(remaining, weights[:, rows], proposals)
    return integrals


def _integrate_by_quantiles(
    components: ResponseDistribution, weights: Array, proposals: Array
) -> Array:
    """Return E[f^β] by quadrature over the quantiles of the components in `proposals`."""
    row_count = components.y.size
    # Each row's nodes have another shift, so that the errors at atoms cancel over the rows.
    shifts = _RESIDUAL_SPACING * make_low_discrepancy_sequence(row_count + 1)[1:]
    residuals = _RESIDUAL_NODES[:, None] + shifts
    is_complete = proposals.size == len(weights)
    proposal = components if is_complete else components.take(proposals, slice(None))
    nodes = proposal.compute_quantiles(residuals).reshape(-1, row_count)
    densities, masses = (
        _compute_mixture_density(components, weights, nodes),
        np.exp(-(residuals**2) / 2),
    )
    if is_complete:
        masses = (weights[:, None] * masses).reshape(-1, row_count)
    else:
        proposed = np.exp(proposal.compute_logp(nodes)[0])
        masses *= densities / np.where(proposed > 0, proposed, np.inf)
    return (masses * densities**POWER).sum(axis=0) / (masses.sum(axis=0) + 1e-300)


def _compute_mixture_density(components: ResponseDistribution, weights: Array, y: Array) -> Array:
    return np.einsum("br,bnr->nr", weights, np.exp(components.compute_logp(y)))
