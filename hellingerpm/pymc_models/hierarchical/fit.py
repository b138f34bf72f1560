"""The marginal mode of a hierarchical model's shared parameters, and the effects' mode there."""

from dataclasses import replace

import numpy as np
from scipy import sparse

from hellingerpm.estimation.optimizer import OptimizerOptions
from hellingerpm.estimation.options import HellingerOptions
from hellingerpm.families.quantile_residuals import interpolate_residuals
from hellingerpm.numerics.compilation import Array
from hellingerpm.pymc_models.fitting.factorization import Matrix, factorize_sum
from hellingerpm.pymc_models.fitting.objective import weight_rows
from hellingerpm.pymc_models.fitting.parsed_model import ParsedModel
from hellingerpm.pymc_models.fitting.reweighting import (
    LeaveOneOutReweighter,
    compute_leave_one_out_residuals,
    reassign_small_groups,
)
from hellingerpm.pymc_models.fitting.weights import (
    CutoffWeights,
    HellingerWeights,
    compute_initial_weights,
    compute_residual_scales,
)
from hellingerpm.pymc_models.fitting.whitening import AffineWhitening, FunnelWhitening
from hellingerpm.pymc_models.graph.parameters import ModelParameters
from hellingerpm.pymc_models.hierarchical.objective import (
    LaplaceObjective,
    maximize_marginal,
    maximize_with_rounded_weights,
)
from hellingerpm.pymc_models.hierarchical.solution import HierarchicalSolution
from hellingerpm.pymc_models.starts.contamination import (
    find_leverage_predictors,
    find_low_leverage_rows,
)
from hellingerpm.pymc_models.starts.search import find_initial_estimates

_PILOT_OPTIONS = OptimizerOptions(tol=0.3, max_iter=25)
# Above this standard error, a log scale's posterior has a long tail toward a scale of zero.
_MAX_LOG_SCALE_ERROR = 0.4


def fit_hierarchical_model(
    parsed: ParsedModel, options: HellingerOptions, is_robust: bool
) -> HierarchicalSolution:
    """Maximize the Laplace approximation, with Hellinger weights if `is_robust`."""
    problem = parsed.build_problem()
    theta = _find_pooled_start(parsed, is_robust) if options.start is None else options.start[None]
    block, weight_function, pilot_factor = parsed.get_block(theta), None, None
    weights: Array | LeaveOneOutReweighter = np.ones(problem.y.shape)
    if is_robust:
        pilot_weights = compute_initial_weights(problem, theta, CutoffWeights(3.0))
        for cutoff in (2.0, 3.0):
            reweighter = LeaveOneOutReweighter(CutoffWeights(cutoff), pilot_weights)
            pilot = LaplaceObjective(problem, block, theta, reweighter)
            pilot.covariance_factor = pilot_factor
            maximize_marginal(pilot, _PILOT_OPTIONS)
            theta, pilot_factor = pilot.theta, pilot.covariance_factor
            pilot_weights = reassign_small_groups(pilot.inner)
        residuals = interpolate_residuals(*compute_leave_one_out_residuals(pilot.inner))
        scales = compute_residual_scales(problem, residuals, pilot.weights)
        weight_function = HellingerWeights(scales, 0, options)
        weights = LeaveOneOutReweighter(weight_function, pilot_weights)
    objective = LaplaceObjective(problem, block, theta, weights)
    objective.covariance_factor = pilot_factor
    options = replace(options, tol=options.tol or 5e-3, max_iter=options.max_iter or 100)
    result, row_weights = maximize_with_rounded_weights(
        objective, options.build_optimizer_options(problem.row_count)
    )

    inner, size = objective.inner, problem.parameters.size
    shared_factor = objective.sensitivity.T @ factorize_sum([objective.precision]).inverse_factor
    embedding = sparse.eye_array(size, format="csc")[:, block.indices].tocsr()
    effect_factor = embedding @ sparse.csr_array(inner.metrics[0].inverse_factor)
    errors = np.empty(size)
    errors[block.indices] = inner.metrics[0].diagonal ** -0.5
    errors[objective.shared_indices] = objective.compute_conditional_errors()
    return HierarchicalSolution(
        parsed=parsed,
        optimizer_result=result,
        theta=objective.theta,
        values=parsed.compute_reported(objective.theta)[0],
        path_points=np.array(objective.path[: len(result.path)]),
        covariance_factor=sparse.hstack([effect_factor, sparse.csr_array(shared_factor)], "csr"),
        conditional_errors=errors,
        degrees_of_freedom=objective.compute_degrees_of_freedom(),
        whitening=_build_whitening(objective, effect_factor, errors, parsed.parameters),
        leverages=inner.compute_leverages(),
        logp_variances=inner.compute_logp_variances(),
        row_weights=row_weights,
        weight_function=weight_function,
        rounded_weights=objective.weights,
        shared_metric=(objective.precision, objective.covariance_factor, objective.sensitivity),
        effect_factor=effect_factor,
        effect_prior_precision=sparse.csr_array(inner.prior_precisions[0]),
        leave_one_out_residuals=compute_leave_one_out_residuals(inner),
    )


def _find_pooled_start(parsed: ParsedModel, is_robust: bool) -> Array:
    """Return the complete-pooling fit, with the best of several values of the effects' scales."""
    parameters, pooled = parsed.pooled_parameters, parsed.build_problem(is_pooled=True)
    candidates, ones = (
        parsed.candidate_points[:, parameters.coordinate_mask],
        np.ones(pooled.y.shape),
    )
    is_central = find_low_leverage_rows(pooled, find_leverage_predictors(pooled))
    estimates = find_initial_estimates(pooled, candidates, is_central)
    theta = estimates.high_breakdown if is_robust else estimates.ordinary
    weights = compute_initial_weights(pooled, theta, CutoffWeights(3.0)) if is_robust else ones

    # That fit does not inform the scales, whose priors may be in other units than the data.
    scores = weight_rows(weights, pooled.compute_scores(theta, np.eye(theta.size)))
    is_uninformed = ~scores[0].any(axis=1)
    residuals = np.abs(pooled.y - pooled.compute_quantiles(theta, 0 * pooled.y))
    log_scales = np.log(np.outer([np.median(residuals) + 1e-300, 1.0], [0.1, 1.0])).reshape(-1, 1)
    scaled = np.where(parameters.links == "log", log_scales, candidates[0])
    trials = np.where(is_uninformed, np.vstack([candidates[:4], scaled]), theta)
    trials = parameters.embed_points(np.vstack([theta, trials]))
    block = parsed.get_block(trials[:1])
    objective = LaplaceObjective(parsed.build_problem(), block, trials[:1], weights)
    return objective.select_best_point(trials)


def _build_whitening(
    objective: LaplaceObjective, effect_factor: Matrix, errors: Array, parameters: ModelParameters
) -> AffineWhitening:
    """Return the sampler's parameterization, given the effects' factor and conditional errors."""
    center, sensitivity = objective.theta[0], objective.sensitivity
    scale_rates = objective.compute_scale_rates()
    # Near a scale of zero the effects follow their prior, so their log sd is not linear in it.
    is_diffuse = np.linalg.norm(objective.covariance_factor, axis=1) > _MAX_LOG_SCALE_ERROR
    if (scale_rates[is_diffuse] > 0.25).any():
        return AffineWhitening(center, sparse.diags_array(errors, format="csr"))
    scale_rates[is_diffuse] = 0.0
    mean_rates = np.zeros(scale_rates.shape)
    for variable in parameters.marginalized:
        mask = parameters.get_coordinate_mask([variable])
        residual_sums = ((sensitivity - center * scale_rates)[:, mask] ** 2).sum(axis=1)
        is_proportional = residual_sums < 0.7 * (sensitivity[:, mask] ** 2).sum(axis=1)
        mean_rates[:, mask] = scale_rates[:, mask] * is_proportional[:, None]
    axes = objective.covariance_factor.T
    return FunnelWhitening(
        center, effect_factor, axes @ sensitivity, axes @ scale_rates, axes @ mean_rates
    )
