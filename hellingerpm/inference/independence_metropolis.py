"""Independence Metropolis sampling, for large-sample posteriors that are nearly normal.

It has the same target as NUTS, and needs one log density evaluation per draw instead of several.
Where a cubic polynomial matches the log density within the Monte Carlo error, it replaces it.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import xarray as xr

from hellingerpm.inference.calibration import compute_gradient_differences
from hellingerpm.inference.cubic_surrogate import fit_cubic_surrogate
from hellingerpm.numerics.compilation import Array
from hellingerpm.numerics.parallel import Seed, run_chunks, split_into_chunks

# Below this acceptance rate NUTS gives more effective draws per second.
_MIN_ACCEPTANCE_RATE = 0.7
_PILOT_DRAW_COUNT = 60
WARMUP_DRAW_COUNT = 10
# The full run is discarded if its acceptance rate is this far below _MIN_ACCEPTANCE_RATE.
_ACCEPTANCE_MARGIN = 0.2
_CHUNK_SIZE, _SURROGATE_CHUNK_SIZE = 20, 1000
# The smallest accepted eigenvalue of the negative Hessian, which is about 1 after whitening.
_MIN_CURVATURE = 0.05


def sample_independence_metropolis(
    logp_and_gradient: Callable[[Array], Any],
    dimension: int,
    node_count: int,
    *,
    draws: int,
    chains: int,
    random_seed: Seed,
    progressbar: bool,
) -> tuple[Array, xr.Dataset] | None:
    """Sample approximately whitened coordinates, or return None if too few proposals are accepted.

    `logp_and_gradient` maps a vector of length `dimension` to the log density and its gradient, and
    sums `node_count` terms.
    """
    rng, attrs = np.random.default_rng(random_seed), {}
    surrogate = fit_cubic_surrogate(logp_and_gradient, dimension, node_count, chains * draws, rng)
    if surrogate is not None:
        logp_and_gradient = surrogate.compute_logp_and_gradient
        attrs["surrogate_error"] = surrogate.error
    approximation = _fit_laplace_approximation(logp_and_gradient, dimension)
    if approximation is None:
        return None

    def compute_logp(points: Array) -> Any:
        if surrogate is not None:
            return logp_and_gradient(points)[0]
        return [float(logp_and_gradient(point)[0]) for point in points]

    draw_proposals = partial(_draw_proposals, compute_logp, *approximation)
    pilot = draw_proposals(rng, _PILOT_DRAW_COUNT)[None]
    if _run_metropolis(pilot[..., -1], rng)[1].mean() < _MIN_ACCEPTANCE_RATE:
        return None
    chunks = run_chunks(
        draw_proposals,
        split_into_chunks(
            chains * (WARMUP_DRAW_COUNT + draws),
            _CHUNK_SIZE if surrogate is None else _SURROGATE_CHUNK_SIZE,
        ),
        random_seed=rng,
        executor=None,
        progressbar=progressbar,
        label="sampling",
    )
    proposals = np.concatenate(chunks).reshape(chains, -1, dimension + 2)
    samples, statistics = run_metropolis_chains(proposals, rng)
    if statistics["acceptance_rate"].mean() < _MIN_ACCEPTANCE_RATE - _ACCEPTANCE_MARGIN:
        return None
    return samples, statistics.assign_attrs(attrs)


def run_metropolis_chains(proposals: Array, rng: np.random.Generator) -> tuple[Array, xr.Dataset]:
    """Return the draws and the sampler's statistics, after `WARMUP_DRAW_COUNT` steps.

    `proposals` has shape (chains, steps, dimension + 2). Each ends with its log density and its
    log importance weight.
    """
    states, acceptance = (
        part[:, WARMUP_DRAW_COUNT:] for part in _run_metropolis(proposals[..., -1], rng)
    )
    samples = np.take_along_axis(proposals, states[..., None], axis=1)
    statistics = {
        "lp": samples[..., -2],
        "acceptance_rate": acceptance,
        "log_weight": proposals[:, WARMUP_DRAW_COUNT:, -1] - np.median(proposals[..., -1]),
        # This sampler has no divergences, but ArviZ's plots require the variable.
        "diverging": np.zeros(states.shape, dtype=bool),
    }
    return samples[..., :-2], xr.Dataset(
        {name: (("chain", "draw"), values) for name, values in statistics.items()},
        {"chain": np.arange(len(states)), "draw": np.arange(states.shape[1])},
        {"sampler": "independence Metropolis"},
    )


def _fit_laplace_approximation(
    logp_and_gradient: Callable[[Array], Any], dimension: int
) -> tuple[Array, Array] | None:
    """Return the mode and a covariance factor of the Laplace approximation, or None if it fails.

    The Hessian is a central difference of the gradient, with a step of one standard deviation.
    """
    curvature = compute_gradient_differences(lambda point: logp_and_gradient(point)[1], dimension)
    if not np.isfinite(curvature).all():
        return None
    eigenvalues, eigenvectors = np.linalg.eigh(curvature)
    if eigenvalues.min() < _MIN_CURVATURE:
        return None
    covariance_factor, mode = eigenvectors / np.sqrt(eigenvalues), np.zeros(dimension)
    for _ in range(2):
        mode = mode + covariance_factor @ (logp_and_gradient(mode)[1] @ covariance_factor)
    return mode, covariance_factor


def _draw_proposals(
    compute_logp: Callable[[Array], Any],
    mode: Array,
    covariance_factor: Array,
    rng: np.random.Generator,
    proposal_count: int,
) -> Array:
    """Return Student-t proposals, each followed by its log density and log importance weight."""
    dimension = mode.size
    degrees_of_freedom = 100 + 30 * dimension
    standardized = rng.normal(size=(proposal_count, dimension)) / np.sqrt(
        rng.chisquare(degrees_of_freedom, (proposal_count, 1)) / degrees_of_freedom
    )
    points = mode + standardized @ covariance_factor.T
    logp = np.nan_to_num(compute_logp(points), nan=-np.inf)
    log_proposal = (
        -(degrees_of_freedom + dimension)
        / 2
        * np.log1p((standardized**2).sum(axis=1) / degrees_of_freedom)
    )
    return np.column_stack([points, logp, logp - log_proposal])


def _run_metropolis(log_weights: Array, rng: np.random.Generator) -> tuple[Array, Array]:
    """Return each chain's current proposal index and acceptance probability at each step."""
    states, acceptance = np.zeros(log_weights.shape, dtype=int), np.ones(log_weights.shape)
    chains, uniform = np.arange(len(log_weights)), np.asarray(rng.random(log_weights.shape))
    for step in range(1, log_weights.shape[1]):
        log_ratio = log_weights[:, step] - log_weights[chains, states[:, step - 1]]
        acceptance[:, step] = np.exp(np.minimum(log_ratio, 0.0))
        states[:, step] = np.where(
            uniform[:, step] < acceptance[:, step], step, states[:, step - 1]
        )
    return states, acceptance
