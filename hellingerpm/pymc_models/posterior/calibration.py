"""The curvature adjustment of the posterior of a PyMC model without random effects."""

import numpy as np

from hellingerpm.inference.calibration import (
    CurvatureAdjustment,
    compute_curvature_adjustment,
)
from hellingerpm.pymc_models.fitting.solution import ModelSolution
from hellingerpm.pymc_models.flat.covariance import (
    compute_observed_factor,
    differentiate_equation,
    differentiate_weights,
)
from hellingerpm.pymc_models.flat.solution import FlatSolution
from hellingerpm.pymc_models.posterior.pseudo_likelihood import compute_posterior_weights

# The adjustment compares covariances without the priors. This fraction of the priors' precision
# is added to both, so that their ratio is 1 in the directions that only the priors identify.
_PRIOR_FRACTION = 0.05


def calibrate_likelihood(solution: ModelSolution) -> CurvatureAdjustment | None:
    """Return the adjustment to a sandwich covariance, or None if the fit has no sandwich.

    The sandwich is that of the posterior's own weights, which are rounded.
    """
    if not isinstance(solution, FlatSolution) or not solution.has_sandwich:
        return None
    problem, theta = solution.parsed.build_problem(), solution.optimizer_result.theta
    dispersions = problem.repeat_by_variable(solution.overdispersions)
    with np.errstate(all="ignore"):
        objective = solution.build_objective(problem, (solution.inlier_weights / dispersions)[None])
        objective.compute_gradient(theta, True)
        weight_derivatives = differentiate_weights(objective, is_rounded=True)
        objective.weight_function = None
        objective.counts = (compute_posterior_weights(solution) / dispersions)[None]
        objective.compute_gradient(theta, True)
        equation = differentiate_equation(objective, weight_derivatives)
        sandwich = equation.compute_sandwich(
            solution.dependence, bool(dispersions.max() > 1), _PRIOR_FRACTION
        )
        factor = compute_observed_factor(equation, _PRIOR_FRACTION)
        # The likelihood's own maximum, by one Newton step from the fit.
        gradient = objective.block.score_coloring.sum_rows(objective.weighted_scores)[0]
        covariance = equation.axes @ sandwich.covariance @ equation.axes.T
        model_variances = np.square(compute_observed_factor(equation)).sum(axis=1)
        residual_count = max(solution.row_weights.sum() - solution.leverages.sum(), 1.0)
        return compute_curvature_adjustment(
            theta[0] + factor @ (gradient @ factor),
            factor,
            covariance,
            sandwich.degrees_of_freedom,
            residual_count if problem.is_dispersion.any() else np.inf,
            # A coordinate is identified if it keeps a tenth of its precision without the priors.
            is_identified=np.square(factor).sum(axis=1) < 10 * model_variances,
            shrink=not solution.dependence.is_specified,
        )
