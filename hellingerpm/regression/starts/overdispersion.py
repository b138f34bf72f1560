"""Overdispersion of Poisson and binomial responses."""

from functools import partial

import numpy as np

from hellingerpm.estimation.mode_selection import MIN_INLIER_FRACTION, MixtureFit
from hellingerpm.numerics.compilation import Array
from hellingerpm.numerics.ramps import compute_smoothstep
from hellingerpm.regression.objectives.mixture import RegressionLikelihood
from hellingerpm.regression.objectives.pooled import (
    ResidualAdjustments,
    compute_beta_binomial_sd_ratio,
)
from hellingerpm.regression.problem import RegressionProblem

# Overdispersion fades in over this range of the wider family's gain in nats, which the model's
# own family exceeds with probability 0.023 and 0.002 (half a chi-squared tail).
OVERDISPERSION_EVIDENCE_RANGE = (2.0, 4.0)
# It also fades in over this range of the excess variance, which is 4% to 8% of a standard error.
EXCESS_VARIANCE_RANGE = (0.08, 0.16)


def suggests_overdispersion(likelihood: RegressionLikelihood, fit: MixtureFit) -> bool:
    """Tell whether the wider family is worth fitting, by the inliers' Pearson statistic.

    The limit lies well below the values at which `estimate_overdispersion` is above zero.
    """
    problem, index = likelihood.problem, fit.best_unclustered_index
    weights = fit.responsibilities.inlier[index] * problem.counts
    with np.errstate(all="ignore"):
        information = problem.family.compute_information(likelihood.point)[index]
        squares = np.where(weights > 1e-9, likelihood.scores[0][index] ** 2 / information, 0.0)
    degrees_of_freedom = max(weights.sum() - problem.column_count, 1.0)
    limit = 1.03 * degrees_of_freedom + np.sqrt(degrees_of_freedom)
    # A tight fit to few rows has a small statistic, since it rejects the others.
    rejects_many = degrees_of_freedom < (0.1 + MIN_INLIER_FRACTION) * problem.observation_count
    return bool(weights @ squares > limit or rejects_many)


def estimate_overdispersion(
    problem: RegressionProblem, fit: MixtureFit, index: int, evidence: float
) -> float:
    """Return the reciprocal shape of the wider family of `problem`, faded in by the evidence."""
    weights = fit.responsibilities.inlier[index] * problem.counts
    size = weights.sum()
    estimate = np.exp(-fit.theta[index, -1]) * size / max(size - problem.column_count, 1.0)
    totals = problem.y if problem.known_values is None else problem.known_values - 1
    excess_variance = estimate * (weights @ totals) / size
    strength = compute_smoothstep(evidence, *OVERDISPERSION_EVIDENCE_RANGE)
    return float(estimate * strength * compute_smoothstep(excess_variance, *EXCESS_VARIANCE_RANGE))


def allow_overdispersion(
    problem: RegressionProblem, adjustments: ResidualAdjustments, overdispersion: float
) -> ResidualAdjustments:
    """Widen the residuals' distribution, and downweight rows with many trials or much exposure.

    Their variance is the most understated, and a few of them would otherwise decide the fit.
    """
    if not overdispersion:
        return adjustments
    median = partial(np.quantile, q=0.5, weights=problem.counts, method="inverted_cdf")
    inflation: Array
    if problem.known_values is not None:
        correlation = overdispersion / (1 + overdispersion)
        adjustments = adjustments._replace(correlation=correlation)
        inflation = compute_beta_binomial_sd_ratio(problem.known_values, correlation) ** 2
    else:
        adjustments = adjustments._replace(log_alpha=-np.log(overdispersion))
        if problem.offset is None:
            return adjustments
        exposure = np.exp((problem.offset - median(problem.offset)).clip(-100, 100))
        inflation = 1 + exposure * median(problem.y.clip(0) / exposure + 0.1) * overdispersion
    return adjustments._replace(variance_weights=np.minimum(median(inflation) / inflation, 1.0))
