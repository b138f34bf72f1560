"""The start of a flat Hellinger fit, and the weights that it holds fixed."""

from typing import NamedTuple

import numpy as np

from hellingerpm.estimation.mode_selection import (
    FirstEstimate,
    compute_cluster_strength,
    list_contenders,
    refine_mixtures,
    search_mixtures,
    select_start,
)
from hellingerpm.numerics.compilation import Array
from hellingerpm.pymc_models.fitting.block import CoordinateBlock, build_coordinate_block
from hellingerpm.pymc_models.fitting.problem import ModelProblem
from hellingerpm.pymc_models.fitting.reweighting import run_forward_search
from hellingerpm.pymc_models.fitting.weights import (
    CutoffWeights,
    compute_initial_weights,
    estimate_residual_scales,
)
from hellingerpm.pymc_models.starts.contamination import (
    PyMCLikelihood,
    describe_rows,
    find_leverage_predictors,
    find_low_leverage_rows,
)
from hellingerpm.pymc_models.starts.search import InitialEstimates, PilotOptimizer

# The starts are ranked on this many rows of each variable.
_MAX_RANKING_ROWS = 2000


class HellingerStart(NamedTuple):
    """A point of shape (1, size), inlier weights of shape (1, rows), and the overdispersion."""

    theta: Array
    inlier_weights: Array
    residual_scales: tuple[float, ...]


def select_hellinger_start(
    problem: ModelProblem, block: CoordinateBlock, estimates: InitialEstimates, is_small: bool
) -> HellingerStart:
    """Readmit rows to the high-breakdown estimate, and compare it with the other starts.

    In a location-scale family a bad leverage point has a large residual under that estimate. In
    any other, scores are bounded on one side, so the contamination likelihood ranks the starts. It
    needs a complete sample from each variable's distribution.
    """
    theta, weights = run_forward_search(problem, block, estimates.high_breakdown)
    scales, observed = estimate_residual_scales(problem, theta, weights), problem.observed
    has_link = not all(variable.is_location_scale for variable in observed)
    if not (has_link and is_small) or any(variable.is_selected for variable in observed):
        return HellingerStart(theta, np.ones(weights.shape), scales)
    high_breakdown = FirstEstimate(theta[0], weights[0])
    dispersions = problem.repeat_by_variable(scales) ** 2
    theta, inlier_weights = _rank_starts(problem, high_breakdown, estimates.ordinary, dispersions)
    weights = inlier_weights * compute_initial_weights(problem, theta, CutoffWeights(3.0, 0, True))
    return HellingerStart(theta, inlier_weights, estimate_residual_scales(problem, theta, weights))


def _rank_starts(
    problem: ModelProblem, high_breakdown: FirstEstimate, ordinary: Array, dispersions: Array
) -> tuple[Array, Array]:
    """Return the best start by the contamination likelihood, and its inlier weights."""
    theta, predictors = high_breakdown.theta[None], find_leverage_predictors(problem)

    def build_likelihood(mask: Array) -> PyMCLikelihood:
        rows = problem.select_rows(mask)
        block = build_coordinate_block(rows, problem.parameters.variables, theta)
        return PyMCLikelihood(rows, block, dispersions[mask])

    is_possible = np.isfinite(problem.compute_logp(np.vstack([theta, ordinary]))).any(axis=0)
    mask = problem.draw_row_mask(_MAX_RANKING_ROWS, is_possible, np.random.default_rng(0))
    likelihood = build_likelihood(mask)
    pilot, ones = likelihood.problem, np.ones(mask.sum())
    refine = PilotOptimizer(pilot, likelihood.block).refine_points
    central_rows = None
    if len(predictors):
        is_central = 1.0 * find_low_leverage_rows(pilot, predictors[:, mask])
        central_theta = refine(theta, CutoffWeights(3.5), 10, is_central)[0]
        central_rows = FirstEstimate(central_theta, is_central)
    data = describe_rows(pilot, predictors[:, mask])
    fit = search_mixtures(
        likelihood,
        data,
        high_breakdown._replace(weights=high_breakdown.weights[mask]),
        FirstEstimate(refine(ordinary, None, 10)[0], ones),
        central_rows,
    )
    indices, inlier_weights = list_contenders(data, fit), np.ones((1, problem.row_count))
    if not compute_cluster_strength(data, fit, 1.5) and not data.remote_prior.any():
        return fit.theta[indices], inlier_weights
    likelihood = build_likelihood(is_possible)
    data = describe_rows(likelihood.problem, predictors[:, is_possible])
    fit = refine_mixtures(likelihood, data, fit, indices)
    index, weights = select_start(data, fit)
    if weights is not None:
        inlier_weights[0, is_possible] = weights
    return fit.theta[[index]], inlier_weights
