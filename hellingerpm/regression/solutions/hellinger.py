"""The choice of density and of start for a Hellinger fit."""

from functools import partial, reduce
from typing import Any

import numpy as np

from hellingerpm.estimation.options import HellingerOptions
from hellingerpm.families.mixtures import sort_components
from hellingerpm.numerics.compilation import Array
from hellingerpm.regression.objectives.barrier import raise_min_degrees_of_freedom
from hellingerpm.regression.problem import RegressionProblem
from hellingerpm.regression.rounding import dither_responses
from hellingerpm.regression.solutions.base import ExactSolution, RegressionSolution
from hellingerpm.regression.solutions.half_samples import estimate_omitted_covariance
from hellingerpm.regression.solutions.marginal import (
    MarginalSolution,
    fit_marginal,
    refit_from_shortest_half,
    select_by_common_bandwidth,
)
from hellingerpm.regression.solutions.pointwise import fit_pointwise
from hellingerpm.regression.solutions.pooled import fit_pooled
from hellingerpm.regression.starts.dispersion import equalize_variances, find_dispersion_start
from hellingerpm.regression.starts.family import (
    FamilyStart,
)
from hellingerpm.regression.starts.likelihood import rank_proposed_starts


def fit_hellinger(problem: RegressionProblem, **keywords: Any) -> RegressionSolution:
    """Maximize the affinity. The keywords are the fields of `HellingerOptions`."""
    options = HellingerOptions(**keywords)
    density = _select_density(problem, options)
    user_start = None if options.start is None else problem.from_reported(options.start)
    if density == "pointwise" and problem.known_values is not None:
        return fit_pointwise(problem, options, None if user_start is None else user_start[None])

    if problem.family.has_degrees_of_freedom:
        problem = raise_min_degrees_of_freedom(problem)
    start = find_dispersion_start(problem)
    if start.exact_fit_mask is not None:
        return ExactSolution(problem, start.theta, start.exact_fit_mask)
    unscaled = problem
    if density == "pooled":
        problem, start = equalize_variances(problem, start)
    if user_start is not None:
        start = start._replace(theta=user_start)

    if density == "pointwise":
        scale = float(np.exp(start.theta[-1]))
        return fit_pointwise(problem, options, start.theta[None, :-1], scale)
    # The marginal density would downweight both tails of overdispersed counts; it has no intervals.
    requires_pooled = start.adjustments.overdispersed or start.rounded_family is not None
    if density == "pooled" or (options.density is None and requires_pooled):
        if start.rounded_family and problem.family.component_count and user_start is None:
            dithered = dither_responses(problem.pilot, start.rounded_family.step)
            unrounded = start._replace(rounded_family=None)
            start = start._replace(theta=_fit_mixture(dithered, unrounded, options).maximum)
        solution = fit_pooled(problem, start, options)
        if problem.family.has_free_scale:
            solution.estimate_omitted_covariance = partial(
                estimate_omitted_covariance, partial(fit_hellinger, **keywords), unscaled
            )
        return solution
    if user_start is not None:
        return fit_marginal(problem, start, options)
    if problem.family.component_count:
        return _fit_mixture(problem, start, options)
    if problem.family.make_uniform_nodes:
        return _fit_bounded_support(problem, start, options)
    return refit_from_shortest_half(fit_marginal(problem, start, options))


def _fit_from_each_start(
    proposals: Array, problem: RegressionProblem, start: FamilyStart, options: HellingerOptions
) -> list[MarginalSolution]:
    distinct_starts = np.unique(np.concatenate(proposals), axis=0)
    return [
        fit_marginal(problem, start._replace(theta=theta), options) for theta in distinct_starts
    ]


def _fit_bounded_support(
    problem: RegressionProblem, start: FamilyStart, options: HellingerOptions
) -> MarginalSolution:
    proposals = rank_proposed_starts(problem, 0.55, 0.7, 0.85, 0.995)[:, :1]
    solutions = _fit_from_each_start(proposals, problem, start, options)
    return reduce(
        select_by_common_bandwidth, sorted(solutions, key=lambda fit: -fit.compute_central_range())
    )


def _fit_mixture(
    problem: RegressionProblem, start: FamilyStart, options: HellingerOptions
) -> MarginalSolution:
    # Try several coverages: trimming removes outliers, but can also remove a small component.
    solutions = _fit_from_each_start(
        rank_proposed_starts(problem, 0.85, 0.95, 0.995)[:, :2], problem, start, options
    )
    best = max(solutions, key=lambda solution: (solution.converged, solution.compute_affinity()))
    sorted_theta = sort_components(problem.family, best.maximum)
    if best.converged and not np.array_equal(sorted_theta, best.maximum):
        return fit_marginal(problem, start._replace(theta=sorted_theta), options)
    return best


def _select_density(problem: RegressionProblem, options: HellingerOptions) -> str:
    is_normal = problem.family.is_normal
    if options.density is None:
        family = problem.family
        # A small sample gives a poor density estimate, and this family's variance is known.
        is_small_sample = (
            problem.observation_count < 20 and not family.nuisance and family.has_linear_predictor
        )
        if problem.identically_distributed and not (is_small_sample or family.has_atoms):
            return "marginal"
        is_gaussian_kernel = options.kernel == "gaussian"
        return (
            "pointwise"
            if is_normal and problem.known_values is not None and is_gaussian_kernel
            else "pooled"
        )
    if options.density == "marginal" and not problem.identically_distributed:
        raise ValueError(
            'density="marginal" needs rows that share one distribution, as in a sample or '
            '"y ~ 1". Use density="pooled".'
        )
    if options.density == "marginal" and problem.family.has_atoms:
        raise ValueError(f'family={problem.family.name!r} needs density="pooled".')
    if options.density == "pooled" and problem.family.make_uniform_nodes:
        raise ValueError(f'family={problem.family.name} needs density="marginal".')
    if options.density == "pointwise" and problem.dispersion is not None:
        raise ValueError('density="pointwise" has one scale, so it takes no dispersion_formula.')
    if options.density == "pointwise" and not (is_normal and options.kernel == "gaussian"):
        raise ValueError('density="pointwise" needs family="normal" and kernel="gaussian".')
    return options.density
