"""Initial estimates for a generalized linear model, by trimmed likelihood."""

import numpy as np

from hellingerpm.estimation.mode_selection import FirstEstimate
from hellingerpm.estimation.optimizer import OptimizerOptions, maximize_objective
from hellingerpm.families.rounding import detect_rounding_step, find_minority_atom
from hellingerpm.numerics.compilation import Array
from hellingerpm.regression.objectives.row_objective import LikelihoodObjective
from hellingerpm.regression.problem import RegressionProblem
from hellingerpm.regression.starts.likelihood import build_initial_theta
from hellingerpm.robust.forward_search import run_forward_search
from hellingerpm.robust.s_estimator import compute_s_estimate
from hellingerpm.robust.subsets import make_dither_offsets

# With fewer repeated values, rounding is too fine to bias a fit.
_MIN_TIED_FRACTION = 0.2


def find_linked_rounding_step(problem: RegressionProblem) -> float:
    """Return the step to which continuous responses were rounded, if that is coarse; else zero.

    Under a link the noise varies by row, so the step is compared with that of the least noisy rows.
    """
    family, pilot = problem.family, problem.pilot
    y, counts = pilot.y[pilot.in_support], pilot.counts[pilot.in_support]
    if family.discrete or np.unique(y).size > (1 - _MIN_TIED_FRACTION) * y.size:
        return 0.0
    assert family.linearize is not None
    _, scale, residuals = _fit_linearized_model(problem, pilot.y, pilot.in_support * pilot.counts)
    with np.errstate(all="ignore"):
        increments = 1e-7 * np.abs(y) + 1e-300
        units = increments / (family.linearize(y, None) - family.linearize(y - increments, None))
    # The change of the response, per unit of the linearized one, in the least noisy 5% of the rows.
    unit = float(np.quantile(np.nan_to_num(units, nan=1.0), 0.05, method="lower"))
    residuals = np.where(residuals > 1e-9, residuals, 0.0)[pilot.in_support]
    return detect_rounding_step(y, counts, unit * residuals, unit * scale)


def find_trimmed_estimate(problem: RegressionProblem) -> FirstEstimate:
    """Return an S-estimate of the linearized model, and the pilot rows that lie near it."""
    family, pilot = problem.family, problem.pilot
    counts = pilot.in_support * pilot.counts
    # Counts are dithered, or their ties would be detected as an exact fit.
    offsets = 0.8 * family.discrete * pilot.in_support * make_dither_offsets(pilot.y.size)
    beta, scale, absolute_residuals = _fit_linearized_model(problem, pilot.y + offsets, counts)
    if not family.discrete and (tie_mask := find_minority_atom(pilot.y, pilot.counts)) is not None:
        beta, scale, absolute_residuals = _fit_linearized_model(
            problem, pilot.y, counts * ~tie_mask
        )
    if scale < 1e-9:
        scale = _estimate_scale_without_ties(absolute_residuals[problem.pilot.in_support], problem)
    else:
        # Outliers inflate the S-scale, and one retained outlier would dominate the likelihood.
        for _ in range(3):
            inlier_counts = counts * (absolute_residuals < 2.5 * scale)
            sum_of_squares = inlier_counts @ np.minimum(absolute_residuals, 1e9) ** 2
            scale = min(
                scale,
                1.2
                * np.sqrt(sum_of_squares / max(inlier_counts.sum() - problem.column_count, 1e-9))
                + 1e-9,
            )
    counts, initial_theta = counts * (absolute_residuals < 3.5 * scale), beta
    if family.nuisance or not family.has_linear_predictor:
        initial_theta = build_initial_theta(
            pilot.take_rows(np.flatnonzero(counts), counts[counts > 0]), beta, scale
        )
    return FirstEstimate(initial_theta, counts / pilot.counts)


def maximize_trimmed_likelihood(pilot: RegressionProblem, trimmed: FirstEstimate) -> Array:
    """Return the maximum likelihood estimate of the rows that `trimmed` retains."""
    counts = trimmed.weights * pilot.counts
    if pilot.family.has_linear_predictor:
        # These upper tails are far lighter than the linearized noise suggests.
        counts = counts * (pilot.compute_quantile_residuals(trimmed.theta)[0][0] < 4)
    objective = LikelihoodObjective(pilot, counts=counts[None])
    options = OptimizerOptions(tol=0.5, max_iter=8 if pilot.family.fisher else 100)
    theta = maximize_objective(objective, trimmed.theta[None], options).theta[0]
    return theta if np.isfinite(theta).all() else trimmed.theta


def _fit_linearized_model(
    problem: RegressionProblem, y: Array, counts: Array
) -> tuple[Array, float, Array]:
    """Return the S-estimate of the linearized responses, its scale, and the absolute residuals."""
    sample, pilot, linearize = problem.search_sample, problem.pilot, problem.family.linearize
    assert linearize is not None
    with np.errstate(all="ignore"):
        response = np.where(pilot.in_support, linearize(y, pilot.known_values), 0.0).clip(
            -1e50, 1e50
        )
    response -= 0.0 if pilot.offset is None else pilot.offset
    # The zeros of a zero-inflated family are neither outliers nor informative about the mean.
    is_inflated_zero = (pilot.y == 0) & (
        "psi" in problem.family.parameter_names and pilot.y.max() > 0
    )
    search_sample = sample._replace(
        y=response, counts=sample.counts * ((counts > 1e-6) & ~is_inflated_zero)
    )
    beta, scale = compute_s_estimate(search_sample, problem.design.sparse)
    if problem.design.sparse and scale > 1e-9:
        beta, scale = run_forward_search(search_sample, beta, scale)
    return beta, scale, np.where(is_inflated_zero, scale, np.abs(response - beta @ sample.columns))


def _estimate_scale_without_ties(absolute_residuals: Array, problem: RegressionProblem) -> float:
    nonzero_residuals = absolute_residuals[absolute_residuals > 1e-9]
    if not problem.family.has_dispersion:
        return 1.0
    if nonzero_residuals.size < max(3, 0.1 * absolute_residuals.size):
        raise ValueError(
            "This is an exact fit: nearly all responses lie on it, and "
            f"family={problem.family.name!r} cannot have a scale of zero. The normal family can."
        )
    return float(np.median(nonzero_residuals)) / 1.5
