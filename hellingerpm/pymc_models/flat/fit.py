"""Solving ``sum(weight * score) + gradient(log_prior) = 0`` for a model without random effects."""

import numpy as np

from hellingerpm.estimation.options import HellingerOptions
from hellingerpm.pymc_models.fitting.factorization import to_dense
from hellingerpm.pymc_models.fitting.objective import (
    WeightedPosteriorObjective,
    maximize_with_safeguard,
)
from hellingerpm.pymc_models.fitting.parsed_model import ParsedModel
from hellingerpm.pymc_models.fitting.weights import HellingerWeights
from hellingerpm.pymc_models.fitting.whitening import AffineWhitening
from hellingerpm.pymc_models.flat.covariance import (
    compute_observed_factor,
    compute_sandwich_factor,
    compute_scale_correction,
    differentiate_equation,
    differentiate_weights,
)
from hellingerpm.pymc_models.flat.degeneracy import (
    check_identified,
    check_maximum_exists,
    compute_exact_fit_limit,
    find_uninformed_variables,
)
from hellingerpm.pymc_models.flat.solution import FlatSolution
from hellingerpm.pymc_models.graph.potentials import find_likelihood_potentials
from hellingerpm.pymc_models.starts.search import InitialEstimates, find_initial_estimates
from hellingerpm.pymc_models.starts.selection import select_hellinger_start

# With more parameters, there is no search for masked clusters and the covariance is model-based.
_MAX_SANDWICH_SIZE = 150


def fit_flat_model(
    parsed: ParsedModel, options: HellingerOptions, is_robust: bool, use_priors: bool
) -> FlatSolution:
    """Return the weighted posterior mode, with Hellinger weights if `is_robust`."""
    problem = parsed.build_problem(use_priors)
    size, inlier_weights = problem.parameters.size, np.ones(problem.y.shape)
    is_small, weight_function = size <= _MAX_SANDWICH_SIZE, None
    if options.start is None:
        estimates = find_initial_estimates(parsed.build_problem(), parsed.candidate_points)
    else:
        estimates = InitialEstimates(options.start[None], options.start[None])
    block, start = parsed.get_block(estimates.high_breakdown), estimates.ordinary
    if is_robust:
        theta, inlier_weights, scales = select_hellinger_start(problem, block, estimates, is_small)
        start = theta if options.start is None else start
        weight_function = HellingerWeights(scales, int((~problem.is_dispersion).sum()), options)
    objective = WeightedPosteriorObjective(problem, block, weight_function, inlier_weights)
    optimizer_options = options.build_optimizer_options(problem.row_count, 1e-9)
    result = maximize_with_safeguard(objective, start, optimizer_options)
    state = objective.compute_gradient(result.theta, True)

    metric, leverages = objective.metrics[0], objective.compute_leverages()
    if metric.is_valid and metric.pivots.min() < 1e-9 and is_small:
        check_identified(objective)
    if not use_priors and result.converged[0] and any(v.is_discrete for v in problem.observed):
        check_maximum_exists(objective, state)
    is_exact_fit, correction = bool(objective.is_exact_fit[0]), np.zeros(size)
    covariance_factor = model_factor = metric.inverse_factor
    degrees_of_freedom = np.full(size, max(objective.weights.sum() - leverages.sum(), 1.0))
    has_sandwich, dependence = False, parsed.dependence
    if is_exact_fit:
        covariance_factor = 0 * to_dense(covariance_factor)
    elif result.converged[0]:
        if is_robust:
            correction = compute_scale_correction(objective, leverages, options.bandwidth)
        if is_small or dependence.is_specified:
            equation = differentiate_equation(objective, differentiate_weights(objective))
            covariance_factor = model_factor = compute_observed_factor(equation)
            # The sandwich would lack the scores of the rows that a potential holds.
            has_all_rows = not find_likelihood_potentials(parsed.model)
            if has_sandwich := (is_robust and has_all_rows) or dependence.is_specified:
                is_overdispersed = bool(
                    weight_function and max(weight_function.residual_scales) > 1
                )
                sandwich = equation.compute_sandwich(dependence, is_overdispersed)
                covariance_factor = compute_sandwich_factor(equation, sandwich)
                degrees_of_freedom = sandwich.degrees_of_freedom
    theta = result.theta + correction
    reported_point = compute_exact_fit_limit(objective) if is_exact_fit else theta
    return FlatSolution(
        parsed=parsed,
        optimizer_result=result,
        theta=theta,
        values=parsed.compute_reported(reported_point)[0],
        path_points=np.array([point for point, _, _ in result.path]) + correction,
        covariance_factor=covariance_factor,
        conditional_errors=metric.diagonal**-0.5,
        degrees_of_freedom=degrees_of_freedom,
        whitening=AffineWhitening(theta[0], model_factor),
        leverages=leverages,
        logp_variances=objective.compute_logp_variances(),
        row_weights=objective.weights[0],
        weight_function=weight_function,
        inlier_weights=inlier_weights[0],
        exact_fit=is_exact_fit,
        use_priors=use_priors,
        has_sandwich=has_sandwich,
        bias_correction=correction,
        uninformed_names=find_uninformed_variables(parsed, objective),
    )
