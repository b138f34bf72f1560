"""Quadrature rules for a density that is given by its log density function and random draws."""

from collections.abc import Callable, Sequence

import numpy as np
from scipy.special import expit

from hellingerpm.numerics.compilation import Array

MAX_DISCRETE_NODES = 4_000_000
_MAX_SPLITS, _MAX_PANELS, _TOLERANCE = 40, 5000, 1e-11

# The tanh-sinh rule on (0, 1). Its nodes cluster at the endpoints, where a density may diverge.
_STEPS = np.arange(-20, 21) * 0.16
_UNIT_NODES = expit(np.pi * np.sinh(_STEPS))
_UNIT_WEIGHTS = 0.16 * np.pi * np.cosh(_STEPS) * _UNIT_NODES * _UNIT_NODES[::-1]

type LogDensity = Callable[[Array], Array]


def compute_panel_edges(draws: Array) -> Array:
    """Return panel edges at quantiles of `draws`, and at geometric distances in both tails."""
    sorted_draws = np.sort(draws[np.isfinite(draws)])
    quantiles = sorted_draws[np.linspace(0, sorted_draws.size - 1, 100).astype(int)]
    tail_offsets = (quantiles[75] - quantiles[25]) * 4.0 ** np.arange(-2, 60)
    # Most bounded supports end at 0 or 1.
    return np.unique(
        np.r_[quantiles[0] - tail_offsets, quantiles, quantiles[-1] + tail_offsets, 0.0, 1.0]
    )


def build_continuous_quadrature(
    edges: Array, densities: Sequence[LogDensity]
) -> tuple[Array, Array]:
    """Return sorted nodes and weights, bisecting panels whose error exceeds `_TOLERANCE`."""
    low, high = edges[:-1], edges[1:]
    accepted_nodes, accepted_weights = [], []
    for split in range(_MAX_SPLITS + 1):
        span = (high - low)[:, None]
        nodes = np.where(
            _STEPS < 0, low[:, None] + span * _UNIT_NODES, high[:, None] - span * _UNIT_NODES[::-1]
        )
        weights = span * _UNIT_WEIGHTS
        unresolved = np.zeros(low.size, dtype=bool)
        if split < _MAX_SPLITS and low.size < _MAX_PANELS:
            for logp in densities:
                mass = weights * np.exp(logp(nodes))
                unresolved |= (
                    np.abs(mass[:, ::2].sum(axis=1) - mass[:, 1::2].sum(axis=1)) > _TOLERANCE
                )
        accepted_nodes.append(nodes[~unresolved].ravel())
        accepted_weights.append(weights[~unresolved].ravel())
        if not unresolved.any():
            break
        midpoints = (low + high)[unresolved] / 2
        low, high = np.r_[low[unresolved], midpoints], np.r_[midpoints, high[unresolved]]
    nodes, inverse_indices = np.unique(np.concatenate(accepted_nodes), return_inverse=True)
    return nodes, np.bincount(inverse_indices, np.concatenate(accepted_weights))


def find_discrete_nodes(draws: Array, logp: LogDensity) -> Array:
    """Return the integers with positive probability, at most `MAX_DISCRETE_NODES` of them."""
    center, radius = np.floor(np.median(draws)), 64 + 8 * np.ptp(np.quantile(draws, [0.1, 0.9]))
    while True:
        radius = min(np.ceil(radius), MAX_DISCRETE_NODES // 2)
        nodes = np.arange(center - radius, center + radius)
        mass = np.exp(logp(nodes))
        if mass.sum() > 1 - 1e-10 or nodes.size >= MAX_DISCRETE_NODES:
            return nodes[mass > 0]
        radius *= 8
