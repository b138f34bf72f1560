"""The high-breakdown estimate and the ordinary mode, by multi-start optimization on subsamples.

An evolutionary search finds the parameters' orders of magnitude. The best points are then refined
by Fisher scoring, under cutoff weights and from elemental subsets.
"""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from hellingerpm.estimation.optimizer import OptimizerOptions, maximize_objective
from hellingerpm.numerics.compilation import Array
from hellingerpm.pymc_models.fitting.block import CoordinateBlock, build_coordinate_block
from hellingerpm.pymc_models.fitting.objective import WeightedPosteriorObjective
from hellingerpm.pymc_models.fitting.problem import ModelProblem
from hellingerpm.pymc_models.fitting.weights import (
    CutoffWeights,
    WeightFunction,
    compute_initial_weights,
)
from hellingerpm.pymc_models.starts.evolution import draw_data_scaled_points, evolve_population

# Cutoffs in MADs. The first accepts little more than half of the rows, the second nearly all.
_TIGHT_CUTOFF, _LOOSE_CUTOFF = 1.3, 3.5
_POPULATION_SIZE, _PILOT_ROW_COUNT = 24, 300
# With more parameters, only four points are optimized.
_MAX_MULTISTART_SIZE = 150
# With more parameters, elemental subsets are rarely clean, and there are no restarts.
_MAX_RESTART_SIZE = 12
# A trimmed row counts as if its log density were this far below the best fit's median.
_TRIMMING_MARGIN = 3.5


class InitialEstimates(NamedTuple):
    """Two points of shape (1, size)."""

    high_breakdown: Array
    ordinary: Array


@dataclass(frozen=True)
class PilotOptimizer:
    """Damped Fisher scoring of a batch of points, to within 0.3 standard errors."""

    problem: ModelProblem
    block: CoordinateBlock

    def refine_points(
        self, points: Array, weight_function: WeightFunction | None, max_iter: int, counts: Any = 1
    ) -> Array:
        """Return the refined points, or the given one where the optimization fails."""
        counts = counts * np.ones((len(points), self.problem.row_count))
        objective = WeightedPosteriorObjective(
            self.problem, self.block, weight_function, counts, damping=1e-2
        )
        options = OptimizerOptions(tol=0.3, max_iter=max_iter)
        refined = maximize_objective(objective, points, options).theta
        return np.where(np.isfinite(refined).all(axis=1, keepdims=True), refined, points)

    def concentrate_points(self, points: Array) -> Array:
        """Refine under tight weights, then on the rows within 3 MADs."""
        size = points.shape[1]
        points = self.refine_points(points, CutoffWeights(_TIGHT_CUTOFF, size), 12)
        return self.refine_points(points, CutoffWeights(3.0, size, is_hard=True), 4)

    def drop_priors(self) -> PilotOptimizer:
        """Ignore the priors: far from the data, even a vague one dominates the steps."""
        problem = replace(self.problem, prior_weights=0 * self.problem.prior_weights)
        return replace(self, problem=problem)

    def count_starts(self) -> int:
        """Return the number of points to refine, which falls as their cost rises."""
        if self.problem.parameters.size > _MAX_MULTISTART_SIZE:
            return 4
        is_costly = any(v.uses_monte_carlo or not v.is_elementwise for v in self.problem.observed)
        cost = self.problem.row_count * len(self.block.directions) * (1 + 30 * is_costly)
        return int(np.clip(400_000 // cost, 6, _POPULATION_SIZE))


def find_initial_estimates(
    problem: ModelProblem, prior_draws: Array, is_eligible: Array | bool = True
) -> InitialEstimates:
    """Search on the rows in the mask `is_eligible`, other than those tied at a floor or ceiling."""
    rng, size = np.random.default_rng(0), problem.parameters.size
    problem = problem.select_rows(is_eligible & ~problem.is_tied).dither_responses()
    row_limit, all_rows = max(_PILOT_ROW_COUNT, 15 * size), np.ones(problem.row_count, dtype=bool)
    pilot = problem.select_rows(problem.draw_row_mask(row_limit, all_rows, rng))
    candidates = np.vstack([prior_draws, draw_data_scaled_points(pilot, prior_draws, rng)])
    theta = _find_high_breakdown_estimate(pilot, candidates, rng)

    # A narrow feature, such as a peak, is among the rows that this estimate rejects. They are
    # oversampled, so that the ordinary mode of the second pilot has that feature.
    is_accepted = compute_initial_weights(problem, theta, CutoffWeights(_LOOSE_CUTOFF))[0] > 0.5
    is_rejected = ~is_accepted & np.isfinite(problem.compute_logp(theta)[0])
    if size > _MAX_RESTART_SIZE or is_rejected.sum() < 2:
        return InitialEstimates(theta, theta)
    rows = problem.draw_row_mask(row_limit, is_accepted, rng)
    pilot = problem.select_rows(rows | problem.draw_row_mask(row_limit // 3, is_rejected, rng))
    optimizer, ordinary = _find_ordinary_modes(pilot, theta, candidates, rng)
    concentrated = optimizer.concentrate_points(ordinary)
    return InitialEstimates(
        _select_trimmed_modes(problem, np.vstack([theta, concentrated]), 1),
        _select_ordinary_modes(problem.select_rows(is_accepted | is_rejected), ordinary, 1),
    )


def _find_high_breakdown_estimate(
    pilot: ModelProblem, candidates: Array, rng: np.random.Generator
) -> Array:
    size, row_count = pilot.parameters.size, pilot.row_count

    def compute_fitness(points: Array) -> Array:
        winsorized = _compute_winsorized_likelihood(pilot, pilot.compute_logp(points))
        return winsorized + pilot.compute_log_prior(points)

    population_size = _POPULATION_SIZE if size <= _MAX_MULTISTART_SIZE else 4
    theta, reserve = evolve_population(pilot, compute_fitness, candidates, population_size, rng)
    optimizer = _build_optimizer(pilot, theta)
    pilot.check_support(theta[:1], optimizer.block.directions)
    refine, refine_without_priors = optimizer.refine_points, optimizer.drop_priors().refine_points
    tight, loose = CutoffWeights(_TIGHT_CUTOFF, size), CutoffWeights(_LOOSE_CUTOFF, size)
    count = optimizer.count_starts()
    theta = theta[: count * 2 // 3]
    if size <= _MAX_MULTISTART_SIZE:
        theta = np.vstack([theta, refine_without_priors(reserve[:count], loose, 12)])
    theta = np.vstack([theta[: count // 2], refine(theta, loose, 20)])
    theta = _select_trimmed_modes(pilot, theta, count)
    if size <= _MAX_RESTART_SIZE:
        restarts = _propose_coordinate_restarts(pilot, theta[0], candidates)
        for weight_function, max_iter in (CutoffWeights(10.0, size), 4), (loose, 4), (tight, 6):
            restarts = refine_without_priors(restarts, weight_function, max_iter)
        theta = _select_trimmed_modes(pilot, np.vstack([theta, refine(restarts, loose, 4)]), count)
    if size <= _MAX_RESTART_SIZE and row_count >= 4 * size:
        # Some elemental subsets contain no bad leverage point.
        ranks = rng.random((2 * count, row_count)).argsort(axis=1)
        subset_counts = 10.0 * (ranks < size + len(pilot.rows))
        theta = np.vstack([theta, refine(theta[np.arange(2 * count) % 4], None, 4, subset_counts)])
    finalists = _select_trimmed_modes(pilot, refine(theta, tight, 3), min(count, 8))
    finalists = np.vstack([theta[:1], optimizer.concentrate_points(finalists)])
    return _select_trimmed_modes(pilot, finalists, 1)


def _find_ordinary_modes(
    pilot: ModelProblem, theta: Array, candidates: Array, rng: np.random.Generator
) -> tuple[PilotOptimizer, Array]:
    """Return three maxima of the ordinary posterior, searched for from crossovers with `theta`."""
    crossovers = np.where(rng.random(candidates.shape) < 0.4, theta, candidates)
    population, reserve = evolve_population(
        pilot,
        lambda points: _compute_log_posterior(pilot, points),
        np.vstack([theta, candidates, crossovers]),
        _POPULATION_SIZE,
        rng,
    )
    optimizer = _build_optimizer(pilot, np.vstack([theta, population]))
    count = optimizer.count_starts() // 2
    points = optimizer.refine_points(np.vstack([population[:count], reserve[:count]]), None, 20)
    return optimizer, _select_ordinary_modes(pilot, points, 3)


def _build_optimizer(pilot: ModelProblem, theta: Array) -> PilotOptimizer:
    block = build_coordinate_block(pilot, pilot.parameters.variables, theta[:3])
    return PilotOptimizer(pilot, block)


def _compute_log_posterior(problem: ModelProblem, theta: Array) -> Array:
    """Return the ordinary log posterior, floored so that a fill value leaves it finite."""
    logp = np.maximum(problem.compute_logp(theta), -1e12)
    return logp.sum(axis=1) + problem.compute_log_prior(theta)


def _select_ordinary_modes(problem: ModelProblem, theta: Array, count: int) -> Array:
    return theta[np.argsort(-_compute_log_posterior(problem, theta))[:count]]


def _select_trimmed_modes(problem: ModelProblem, theta: Array, count: int) -> Array:
    """Return the `count` points with the highest ``sum(log(f + c)) + log_prior``, c a constant."""
    logp, values = problem.compute_logp(theta), problem.compute_log_prior(theta)
    winsorized = _compute_winsorized_likelihood(problem, logp) + values
    best = np.nan_to_num(winsorized, nan=-np.inf).argmax()
    for is_discrete, index in problem.likelihood_strata:
        best_logp, margin = logp[best, index], _TRIMMING_MARGIN + 1.5 * is_discrete
        log_floor = np.median(best_logp[best_logp >= np.median(best_logp) - margin]) - margin
        values = values + np.logaddexp(logp[:, index], log_floor).sum(axis=1)
    return theta[np.argsort(-values)[:count]]


def _propose_coordinate_restarts(problem: ModelProblem, point: Array, candidates: Array) -> Array:
    """Return, for each coordinate, the two replacements that most improve the worst rows.

    A curve that fits only the flat part of the data has no gradient toward the other rows.
    """
    logp = problem.compute_logp(point[None])[0]
    medians = problem.repeat_by_variable([np.median(logp[i]) for _, _, i in problem.segments])
    restarts = []
    for k in range(point.size):
        trials = np.where(np.arange(point.size) == k, candidates[-100:], point)
        deficits = np.nan_to_num(medians - problem.compute_logp(trials))
        restarts.append(trials[np.log1p(deficits.clip(0, 1e6)).sum(axis=1).argsort()[:2]])
    return np.vstack(restarts)


def _compute_winsorized_likelihood(problem: ModelProblem, logp: Array) -> Array:
    """Return the log-likelihood, with each stratum's log densities raised to their 40% quantile."""
    total = np.zeros(len(logp))
    for is_discrete, index in problem.likelihood_strata:
        rank = 2 * logp[0, index].size // 5
        quantile = np.partition(logp[:, index], rank, axis=1)[:, rank, None]
        total += np.maximum(logp[:, index], quantile - 3.0 * is_discrete).sum(axis=1)
    return total
