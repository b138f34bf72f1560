"""Independence Metropolis for a normal mixed model, with effects and coefficients integrated out.

A proposal takes the variances from a multivariate t distribution, and then the coefficients and
effects from their exact conditional distribution under a flat prior.
"""

from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import NamedTuple

import numpy as np
import xarray as xr

from hellingerpm.inference.independence_metropolis import WARMUP_DRAW_COUNT, run_metropolis_chains
from hellingerpm.mixed.fitting.likelihood import evaluate_likelihood
from hellingerpm.mixed.posterior.joint_density import ParameterCoordinates
from hellingerpm.numerics.compilation import Array
from hellingerpm.numerics.parallel import Seed, run_chunks, split_into_chunks

_PROPOSAL_DEGREES = 7.0
_ADAPTATION_ROUNDS = 4
# Below this fraction of effective importance draws, NUTS is the more efficient.
_MIN_EFFECTIVE_FRACTION = 0.35


class _Proposal(NamedTuple):
    """A multivariate t distribution of the coordinates."""

    center: Array
    root: Array


def sample_collapsed(
    parameters: ParameterCoordinates,
    *,
    draws: int,
    chains: int,
    cores: int,
    random_seed: Seed,
    progressbar: bool,
) -> tuple[Array, xr.Dataset] | None:
    """Return draws of `theta` and the effects, or None if the proposal fits too poorly."""
    rng, (center, scales) = np.random.default_rng(random_seed), parameters.initial_distribution
    proposal, count = _Proposal(center, np.diag(1.2 * scales)), 60 + 30 * center.size
    for _ in range(_ADAPTATION_ROUNDS):
        coordinates, log_weights = _draw_coordinates(proposal, rng, count)
        log_weights += [_draw_conditional(parameters, own, rng)[-1] for own in coordinates]
        weights = np.exp(log_weights - log_weights.max())
        weights /= weights.sum()
        effective = 1 / (weights @ weights)
        center = weights @ coordinates
        scatter = (coordinates - center).T * weights @ (coordinates - center)
        # The previous proposal counts as a few draws, which keeps the scatter positive definite.
        prior_count = center.size + 2
        scatter = effective * scatter + prior_count * proposal.root @ proposal.root.T
        proposal = _Proposal(center, np.linalg.cholesky(scatter / (effective + prior_count)))
        if not np.isfinite(effective) or effective > 0.7 * count:
            break
    if not effective > _MIN_EFFECTIVE_FRACTION * count:
        return None
    with ThreadPoolExecutor(cores) as executor:
        chunks = run_chunks(
            partial(_propose, parameters, proposal),
            split_into_chunks(chains * (WARMUP_DRAW_COUNT + draws), 50),
            random_seed=rng,
            executor=executor,
            progressbar=progressbar,
            label="sampling",
        )
    proposals = np.concatenate(chunks)
    weights = np.exp(proposals[:, -1] - proposals[:, -1].max())
    # One proposal of outsized weight would hold its chain.
    if not weights.sum() ** 2 / (weights @ weights) > _MIN_EFFECTIVE_FRACTION / 2 * weights.size:
        return None
    return run_metropolis_chains(proposals.reshape(chains, WARMUP_DRAW_COUNT + draws, -1), rng)


def _draw_coordinates(
    proposal: _Proposal, rng: np.random.Generator, count: int
) -> tuple[Array, Array]:
    """Return proposals, and minus their log density."""
    size = proposal.center.size
    standard = rng.normal(size=(count, size))
    standard /= np.sqrt(rng.chisquare(_PROPOSAL_DEGREES, (count, 1)) / _PROPOSAL_DEGREES)
    squares = np.vecdot(standard, standard)
    inverse_density = (_PROPOSAL_DEGREES + size) / 2 * np.log1p(squares / _PROPOSAL_DEGREES)
    return proposal.center + standard @ proposal.root.T, inverse_density


def _propose(
    parameters: ParameterCoordinates, proposal: _Proposal, rng: np.random.Generator, count: int
) -> Array:
    """Return rows of `theta`, the effects, the log density and the log importance weight."""
    coordinates, inverse_density = _draw_coordinates(proposal, rng, count)
    rows = np.array([_draw_conditional(parameters, own, rng) for own in coordinates])
    return np.column_stack([rows, rows[:, -1] + inverse_density])


def _draw_conditional(
    parameters: ParameterCoordinates, coordinates: Array, rng: np.random.Generator
) -> Array:
    """Return `theta`, the effects, and the log marginal density with the prior of beta."""
    target, fit = parameters.target, parameters.target.likelihood
    problem, first = fit.problem, fit.problem.regression.column_count
    with np.errstate(all="ignore"):
        roots, log_prior = parameters.build_roots(coordinates)
        theta = parameters.build_theta(fit.theta[:first], coordinates, roots)
        information = fit.rows.weighted_information.sum()
        likelihood = evaluate_likelihood(problem, theta, fit.weighting, True, (), information)
    # The sign of a root is arbitrary, and the proposal covers only the positive one.
    if likelihood is None or any(root.diagonal().min() < 0 for root in roots):
        return np.concatenate([fit.theta, np.zeros(problem.effect_count), [-np.inf]])
    design, projection, rows = likelihood.design, likelihood.projection, likelihood.rows
    change = rng.normal(size=first) @ projection.whitener
    theta[:first] = likelihood.theta[:first] + change
    # The right side has the covariance H, so the solution has the covariance inv(H).
    noise = design.multiply_transpose(
        rng.normal(size=rows.eta.shape) * np.sqrt(rows.weighted_information)
    )
    spherical = likelihood.factorization.solve(noise + rng.normal(size=noise.shape))
    spherical += likelihood.spherical - projection.loadings @ change[:, None]
    matrix, origin = target.coefficient_prior
    standardized = matrix @ theta[:first] + origin
    log_prior += parameters.compute_nuisance_prior(theta[first : problem.fixed_count])[0]
    log_density = likelihood.value + log_prior - standardized @ standardized / 2
    effects = problem.join_effects(design.to_effects(spherical))[:, 0]
    return np.concatenate([theta, effects, [log_density]])
