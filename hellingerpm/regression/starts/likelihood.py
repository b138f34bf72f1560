"""Maximum likelihood by Fisher scoring, with automatic initial values."""

from dataclasses import replace

import numpy as np

from hellingerpm.data.design import subsample_rows
from hellingerpm.estimation.optimizer import OptimizerOptions, OptimizerResult, maximize_objective
from hellingerpm.families.family import Family
from hellingerpm.families.mixtures import sort_components
from hellingerpm.numerics.compilation import Array
from hellingerpm.numerics.least_squares import solve_least_squares
from hellingerpm.regression.objectives.row_objective import LikelihoodObjective
from hellingerpm.regression.problem import RegressionProblem
from hellingerpm.robust.s_estimator import compute_s_estimate

_MAX_SHRINK_COUNT = 20


def build_initial_theta(problem: RegressionProblem, beta: Array, scale: float) -> Array:
    """Return `theta` from the coefficients and residual scale of the problem's linear model."""
    if not problem.family.has_linear_predictor:
        return rank_proposed_starts(problem, 1.0)[0, 0]
    center = float(np.median(beta @ subsample_rows(problem.columns.T).T))
    nuisance = problem.family.initial_nuisance(center, max(scale, 1e-9))
    dispersion_slopes = np.zeros(problem.parameter_count - beta.size - len(nuisance))
    return np.concatenate([beta, nuisance[:1], dispersion_slopes, nuisance[1:]])


def compute_dispersion_exponent(family: Family) -> float:
    """Return k such that the dispersion parameter is proportional to a small noise to the power k.

    It is 1 for a scale, -2 for the gamma shape, and 0 if the family has no such parameter.
    """
    if not (family.has_dispersion and family.has_linear_predictor) or family.discrete:
        return 0.0
    smaller, larger = (family.initial_nuisance(0.0, scale)[0] for scale in (1e-6, np.exp(1) * 1e-6))
    return float(round(larger - smaller))


def rank_proposed_starts(problem: RegressionProblem, *coverages: float) -> Array:
    """Rank the family's proposed starts by their winsorized likelihood, once for each coverage."""
    assert problem.family.propose_starts is not None
    rows = problem.search_sample.rows[problem.in_support[problem.search_sample.rows]]
    subproblem = problem.take_rows(
        rows[:: max(rows.size // 300, 1)], problem.counts[rows[:: max(rows.size // 300, 1)]]
    )
    thetas = np.array(list(problem.family.propose_starts(subproblem.y, subproblem.counts)))
    if not len(thetas):
        raise ValueError(
            f"Nearly all values are equal, but family={problem.family.name} needs a positive scale."
        )
    logp = subproblem.family.compute_logp_and_scores(
        np.tile(subproblem.y, (len(thetas), 1)), subproblem.compute_point(thetas)
    )[0]
    logp = np.nan_to_num(logp, nan=-1e100).clip(-1e100, 1e100)
    logp_thresholds = np.quantile(logp, 1 - np.array(coverages), axis=1, keepdims=True)
    return thetas[np.argsort(-np.maximum(logp, logp_thresholds) @ subproblem.counts, kind="stable")]


def _make_feasible(problem: RegressionProblem, theta: Array) -> Array:
    """Shrink the predictor toward its mean until it is within the link's range in each row."""
    family, constant = problem.family, problem.design.constant
    if family.location_scale or not family.has_linear_predictor or constant is None:
        return theta
    beta = theta[: problem.column_count]
    center = np.mean(beta @ problem.columns) * constant
    for _ in range(_MAX_SHRINK_COUNT):
        with np.errstate(all="ignore"):
            point = problem.compute_point(theta[None])
            if np.isfinite(family.compute_logp_and_scores(problem.y[None], point)[:2]).all():
                break
        beta[:] = (beta + center) / 2
    return theta


def maximize_likelihood(
    problem: RegressionProblem, tol: float = 1e-6, max_iter: int = 300
) -> OptimizerResult:
    """Maximize the likelihood, from least squares on the linearized responses."""
    columns, y = problem.linearized
    y = y.clip(-1e50, 1e50)
    beta = np.nan_to_num(solve_least_squares(columns, y[None], problem.counts[None])[0])
    scale = np.sqrt(np.average((y - beta @ columns) ** 2, weights=problem.counts))
    starts = [_make_feasible(problem, build_initial_theta(problem, beta, scale))]
    if problem.family.location_scale:
        # Heavy tails give the likelihood a second maximum, at which outliers are ignored.
        starts.append(
            build_initial_theta(
                problem, *compute_s_estimate(problem.search_sample, problem.design.sparse)
            )
        )
    if problem.family.component_count:
        starts = list(rank_proposed_starts(problem, 1.0)[0, :4])
    # The outer product of scores is a poor metric under misspecification, so a family without a
    # Fisher matrix uses Newton's method. That is also the fallback if scoring fails.
    optimizer = "natural" if problem.family.fisher else "newton"
    best_result, best_log_likelihood = None, -np.inf
    for start in starts:
        objective = LikelihoodObjective(problem)
        result = maximize_objective(
            objective, start[None], OptimizerOptions(optimizer, tol, max_iter)
        )
        if not result.converged[0] and optimizer == "natural":
            result = maximize_objective(
                objective, result.theta, OptimizerOptions("newton", tol, max_iter)
            )
        log_likelihood = objective.logp[0] @ problem.counts if result.converged[0] else -np.inf
        if best_result is None or log_likelihood > best_log_likelihood:
            best_result, best_log_likelihood = result, log_likelihood
    assert best_result is not None
    if problem.family.component_count:
        return replace(
            best_result, theta=sort_components(problem.family, best_result.theta[0])[None]
        )
    return best_result
