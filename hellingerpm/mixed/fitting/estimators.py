"""The maximum likelihood fit and the Hellinger fit."""

from dataclasses import dataclass, field, replace

import numpy as np

from hellingerpm.estimation.options import HellingerOptions
from hellingerpm.mixed.fitting.likelihood import MarginalLikelihood
from hellingerpm.mixed.fitting.masking import (
    favors_rejection,
    find_inlier_weights,
    has_moved_significantly,
    release_groups,
)
from hellingerpm.mixed.fitting.mode import make_unit_weighting
from hellingerpm.mixed.fitting.newton import NewtonIteration
from hellingerpm.mixed.fitting.problem import MixedProblem
from hellingerpm.mixed.fitting.reweighting import Reweighting, WeightedResiduals, start_reweighting
from hellingerpm.mixed.fitting.start import build_initial_theta, evaluate_start, polish_responses
from hellingerpm.mixed.fitting.weights import DampedWeights
from hellingerpm.numerics.compilation import Array

# The default length of the last step, in standard errors.
LIKELIHOOD_TOL, HELLINGER_TOL = 2e-4, 5e-3
MAX_ITERATIONS = 300


@dataclass(frozen=True, eq=False)
class MixedEstimate:
    """The likelihood at the estimate, and the weights in it.

    Attributes
    ----------
    path
        `theta` and the length of the step from it, at each iteration.
    row_residuals, group_residuals
        What the weights of a Hellinger fit come from. A factor without groups of several
        observations has None.
    """

    likelihood: MarginalLikelihood
    converged: bool
    path: list[tuple[Array, float]]
    row_weights: Array
    group_weights: list[Array]
    row_residuals: WeightedResiduals | None = None
    group_residuals: list[WeightedResiduals | None] = field(default_factory=list)


def fit_likelihood(
    problem: MixedProblem, restricted: bool, options: HellingerOptions
) -> MixedEstimate:
    """Maximize the marginal or the restricted likelihood."""
    with np.errstate(all="ignore"):
        polish = polish_responses(problem, robust=False)
        residuals = (polish.responses - polish.fitted)[polish.is_informative]
        noise = max(np.sqrt(residuals @ residuals / max(residuals.size, 1)), polish.noise)
        theta = build_initial_theta(problem, polish, noise)
        likelihood = evaluate_start(
            problem, polish, theta, make_unit_weighting(problem), restricted
        )
        path: list[tuple[Array, float]] = []
        likelihood, converged = _maximize_likelihood(
            likelihood, path, options.tol or LIKELIHOOD_TOL, options.max_iter or MAX_ITERATIONS
        )
    group_weights = [np.ones(factor.group_count) for factor in problem.factors]
    return MixedEstimate(likelihood, converged, path, np.ones(polish.fitted.size), group_weights)


def _maximize_likelihood(
    likelihood: MarginalLikelihood,
    path: list[tuple[Array, float]],
    tol: float,
    max_iter: int,
    takes_last_step: bool = False,
) -> tuple[MarginalLikelihood, bool]:
    """Take steps under fixed weights until one is shorter than `tol`; append each to `path`."""
    newton = NewtonIteration()
    while len(path) < max_iter:
        step, length = newton.compute_step(likelihood)
        path.append((likelihood.theta, length))
        if length < tol and not takes_last_step:
            return likelihood, True
        if (trial := newton.take_step(likelihood, step, length)) is None:
            break
        if length < tol:
            return trial, True
        likelihood = trial
    return likelihood, False


def fit_hellinger(problem: MixedProblem, options: HellingerOptions) -> MixedEstimate:
    """Find the fixed point of the weights and the weighted likelihood, from a robust start.

    The start rests on the rows with central predictors. If the other rows move the coefficients
    significantly, the contamination likelihood looks for a masked cluster among them.
    """
    path: list[tuple[Array, float]] = []
    with np.errstate(all="ignore"):
        central, state = start_reweighting(problem, options)
        central = _maximize_likelihood(
            central, path, _get_trust_radius(problem), MAX_ITERATIONS, True
        )[0]
        estimate = _fit_from_start(central, state.copy(), path)
        if has_moved_significantly(central, estimate.likelihood):
            inlier_weights = find_inlier_weights(central, state.rows.values)
            if inlier_weights is not None:
                inlier_weights *= state.inlier_weights
                estimate = _fit_from_start(
                    central, replace(state, inlier_weights=inlier_weights), path
                )
    return estimate


def _get_trust_radius(problem: MixedProblem) -> float:
    """Return the step length after which the variances are too inexact to judge residuals by."""
    return float(np.sqrt(max(4.0, 0.3 * min(factor.group_count for factor in problem.factors))))


def _fit_from_start(
    likelihood: MarginalLikelihood, state: Reweighting, path: list[tuple[Array, float]]
) -> MixedEstimate:
    """Iterate from high-breakdown group weights, then release those that lack evidence."""
    state.update_rows(likelihood)
    likelihood = state.apply_to(likelihood) or likelihood
    # Rows that returned together may contradict each other, and would inflate the dispersion.
    state.rows = DampedWeights.start_at(state.rows.values)
    state.update_rows(likelihood)
    state.update_groups(likelihood, high_breakdown=True)
    estimate = _iterate_weights(state.apply_to(likelihood) or likelihood, state, path)
    for index in range(len(state.groups)):
        released = release_groups(state, index) if estimate.converged else None
        rival = None if released is None else released.apply_to(estimate.likelihood)
        if released is None or rival is None:
            continue
        rival = _maximize_likelihood(rival, [], 1.0, 10, True)[0]
        if favors_rejection(estimate.likelihood, state, rival, released):
            continue
        if (other := _iterate_weights(rival, released, path)).converged:
            estimate, state = other, released
    return estimate


def _iterate_weights(
    likelihood: MarginalLikelihood, state: Reweighting, path: list[tuple[Array, float]]
) -> MixedEstimate:
    """Alternate between a step on the weighted likelihood and an update of the weights."""
    tol, radius = state.options.tol or HELLINGER_TOL, _get_trust_radius(state.problem)
    newton, change, converged = NewtonIteration(), np.inf, False
    for _ in range(state.options.max_iter or MAX_ITERATIONS):
        step, length = newton.compute_step(likelihood)
        path.append((likelihood.theta, length))
        if converged := max(length, change) < tol:
            break
        trial = likelihood if length < tol else newton.take_step(likelihood, step, length)
        if trial is not None and length < radius:
            change = max(state.update_rows(trial), state.update_groups(trial))
            likelihood, trial = trial, state.apply_to(trial)
        if trial is None:
            break
        likelihood = trial
    group_weights = [weights.values for weights in state.groups]
    return MixedEstimate(
        likelihood, converged, list(path), state.rows.values, group_weights,
        state.row_residuals, state.group_residuals,
    )  # fmt: skip
