"""The minimum Hellinger distance state estimator."""

from dataclasses import replace

import numpy as np

from hellingerpm.estimation.optimizer import OptimizerOptions, maximize_objective
from hellingerpm.grid.estimators import subset_search
from hellingerpm.grid.estimators.least_squares import (
    StateEstimate,
    analyze_residuals,
    fit_least_squares,
)
from hellingerpm.grid.estimators.objectives import AnnealedAffinityObjective
from hellingerpm.grid.linalg.gain import GainMatrix
from hellingerpm.grid.measurements.equations import (
    CURRENT_MAGNITUDE,
    MAX_RESIDUAL,
    MeasurementEquations,
)
from hellingerpm.numerics.compilation import Array

# Bandwidths, in standard deviations of a meter.
_MIN_INITIAL_BANDWIDTH = 8.0
_FINAL_BANDWIDTHS = np.array([2.0, 2.0, 1.0, 1.0])
# The bandwidth's factor per step: for the first attempt, then for restarts after a failure.
_ANNEALING_RATES = (0.5, 0.75, 0.87)
_COARSE_OPTIONS = OptimizerOptions(tol=0.1, max_iter=10)
_MAX_ROUNDS = 60
# The search stops after this many rounds without a lower cost.
_MAX_STALLED_ROUNDS = 3
_MIN_COST_DECREASE = 0.1
# The log odds required to select shunts="load" over the default, shunts="network".
_SHUNT_LOG_ODDS = 2.0


def fit_initial_estimate(
    equations: MeasurementEquations,
    gain: GainMatrix,
    detect_shunts: bool,
    annealing_rate: float = _ANNEALING_RATES[0],
) -> tuple[MeasurementEquations, StateEstimate]:
    """Maximize the affinity from a flat start, with a geometrically decreasing bandwidth.

    With `detect_shunts`, sigma is inflated to cover both shunt conventions, and the returned
    equations have the convention with the higher likelihood.
    """
    relaxed = equations
    if detect_shunts := detect_shunts and bool(equations.shunt.any()):
        sigma = np.hypot(equations.sigma, equations.shunt / 2)
        relaxed = equations.replace_values(shunt_fraction=0.5, sigma=sigma)
    # A current magnitude is not differentiable at the flat start, so it enters in a second pass.
    currents = equations.form == CURRENT_MAGNITUDE
    estimate = StateEstimate(equations.flat_start, ~currents, False, ())
    for used in [~currents, np.ones_like(currents)][: 1 + currents.any()]:
        used = used & ~equations.out_of_range
        absolute_residuals = np.abs(relaxed.compute_residuals(estimate.state)) * used
        initial_bandwidth = max(np.quantile(absolute_residuals, 0.9), _MIN_INITIAL_BANDWIDTH)
        step_count = int(
            np.ceil(np.log(_FINAL_BANDWIDTHS[0] / initial_bandwidth) / np.log(annealing_rate))
        )
        estimate = _maximize_annealed_affinity(
            relaxed,
            gain,
            estimate,
            initial_bandwidth * annealing_rate ** np.arange(step_count),
            used,
        )
    if detect_shunts:
        equations = _select_shunt_convention(equations, estimate.state)
    return equations, estimate


def fit_hellinger(
    equations: MeasurementEquations,
    gain: GainMatrix,
    start: StateEstimate,
    options: OptimizerOptions,
) -> StateEstimate:
    """Finish the annealing from `start`, run the subset search, and refit the accepted rows."""
    fits: list[StateEstimate] = []
    for annealing_rate in _ANNEALING_RATES:
        if fits:
            _, start = fit_initial_estimate(equations, gain, False, annealing_rate)
        annealed = _maximize_annealed_affinity(
            equations, gain, start, _FINAL_BANDWIDTHS, ~equations.out_of_range
        )
        searched = _run_subset_search(equations, gain, annealed)
        fit = fit_least_squares(equations, gain, searched.state, searched.accepted, options)
        fits.append(replace(fit, steps=searched.steps + fit.steps))
        if fit.converged and is_operating_point(equations, fit.state):
            break
    return min(fits, key=lambda fit: (not fit.converged, _compute_truncated_cost(equations, fit)))


def is_operating_point(equations: MeasurementEquations, state: Array) -> bool:
    """Return whether all magnitudes are in (0.5, 1.5) and all branch angles below 90 degrees."""
    if equations.states_per_node == 1:
        return True
    first, second = equations.adjacent_nodes
    angles = (state - equations.flat_start)[::2]
    max_angle_difference = np.abs(angles[first] - angles[second]).max(initial=0.0)
    return bool(max_angle_difference < np.pi / 2 and np.abs(state[1::2] - 1).max() < 0.5)


def _compute_truncated_cost(equations: MeasurementEquations, fit: StateEstimate) -> float:
    """Return the accepted rows' sum of squares plus the penalty of each rejected row."""
    return np.where(
        fit.accepted, equations.compute_residuals(fit.state) ** 2, subset_search.REJECTION_PENALTY
    ).sum()


def _maximize_annealed_affinity(
    equations: MeasurementEquations,
    gain: GainMatrix,
    start: StateEstimate,
    bandwidths: Array,
    used: Array,
) -> StateEstimate:
    """Take one natural-gradient step at each bandwidth."""
    objective = AnnealedAffinityObjective(equations, gain, bandwidths, used)
    result = maximize_objective(
        objective, start.state[None], OptimizerOptions(tol=1e-3, max_iter=len(bandwidths))
    )
    accepted = equations.compute_residuals(result.theta[0]) ** 2 < subset_search.REJECTION_PENALTY
    return StateEstimate(result.theta[0], accepted, False, start.steps + result.path[:-1])


def _select_shunt_convention(equations: MeasurementEquations, state: Array) -> MeasurementEquations:
    """Return the equations with the shunt convention that has the higher likelihood."""
    as_load = equations.replace_values(shunt_fraction=0.0)
    # Truncation removes the influence of rows that are outliers under both conventions.
    network_squares, load_squares = (
        np.minimum(e.compute_residuals(state) ** 2, 36.0) for e in (equations, as_load)
    )
    # Cauchy likelihoods, with the scale estimated if the residuals are smaller than sigma.
    scale = np.clip(4 * np.median(np.minimum(network_squares, load_squares)), 1e-12, 1.0)
    log_odds = np.sum(np.log((scale + network_squares) / (scale + load_squares)))
    return as_load if log_odds > _SHUNT_LOG_ODDS else equations


def update_shunt_convention(
    equations: MeasurementEquations, estimate: StateEstimate, leverages: Array
) -> MeasurementEquations:
    """Switch the shunt convention if that lowers the truncated cost at a converged estimate."""
    residuals = equations.compute_residuals(estimate.state)
    shift = (2 * equations.shunt_fraction - 1) * equations.shunt / equations.sigma
    shift *= estimate.state[1::2][equations.node] ** 2 if equations.states_per_node == 2 else 1.0
    # An accepted row's residual changes by only 1 - leverage times the shift.
    shift *= np.where(estimate.accepted, 1 - leverages, 1.0)
    current_cost, alternative_cost = (
        np.minimum(
            subset_search.normalize_residuals(r, leverages, estimate.accepted) ** 2,
            subset_search.REJECTION_PENALTY,
        ).sum()
        for r in (residuals, residuals + shift)
    )
    if current_cost - alternative_cost < subset_search.REJECTION_PENALTY / 2:
        return equations
    return equations.replace_values(shunt_fraction=1 - equations.shunt_fraction)


def _run_subset_search(
    equations: MeasurementEquations, gain: GainMatrix, start: StateEstimate
) -> StateEstimate:
    """Minimize the truncated cost by local search, with a refit after each round of moves."""
    state, accepted, steps = start.state, start.accepted, start.steps
    best, min_cost, stalled_rounds = start, np.inf, 0
    unexplored = np.ones(len(accepted), dtype=bool)
    rejection_counts = np.zeros(len(accepted), dtype=int)
    for round_index in range(_MAX_ROUNDS):
        fit = fit_least_squares(equations, gain, state, accepted, _COARSE_OPTIONS)
        state, steps = fit.state, steps + fit.steps[:-1]
        residuals, leverages, inverse = analyze_residuals(equations, gain, state, accepted)
        if (cost := _compute_truncated_cost(equations, fit)) < min_cost - _MIN_COST_DECREASE / 2:
            best, min_cost, stalled_rounds = fit, cost, 0
        elif (stalled_rounds := stalled_rounds + 1) == _MAX_STALLED_ROUNDS:
            break
        # Prevent cycling on rows that the linearized model accepts and the AC model rejects.
        residuals[~accepted & (equations.out_of_range | (rejection_counts >= 2))] = MAX_RESIDUAL
        moves = subset_search.find_single_moves(residuals, leverages, accepted, -_MIN_COST_DECREASE)
        if round_index or not len(moves.rows):
            groups = subset_search.find_fundamental_sets(equations, ~accepted, unexplored)
            moves = moves.concatenate(
                subset_search.find_exchange_moves(
                    inverse, groups, residuals, accepted, -_MIN_COST_DECREASE
                )
            )
            unexplored[:] = False
        flipped = subset_search.combine_moves(inverse, moves, residuals, accepted)
        if not flipped.any():
            break
        rejection_counts += flipped & accepted
        accepted = accepted ^ flipped
        unexplored[moves.rows[moves.rows >= 0]] = True
    return replace(best, steps=steps)
