"""Initial parameters and weights, from a median polish of the linearized responses."""

from typing import NamedTuple

import numpy as np

from hellingerpm.families.rounding import MIN_RELATIVE_STEP, find_lattice_step
from hellingerpm.mixed.fitting.likelihood import MarginalLikelihood, evaluate_likelihood
from hellingerpm.mixed.fitting.mode import Weighting, evaluate_rows
from hellingerpm.mixed.fitting.newton import get_nuisance_bounds
from hellingerpm.mixed.fitting.problem import GroupingFactor, MixedProblem
from hellingerpm.numerics.compilation import Array, jit
from hellingerpm.numerics.ramps import compute_smoothstep
from hellingerpm.regression.objectives.mixture import get_leverage_predictors
from hellingerpm.robust.irls import BISQUARE, FIXED_SCALE, HUBER, MAD_SCALE, IRLSConfig, run_irls
from hellingerpm.robust.leverage_features import find_central_rows
from hellingerpm.robust.m_scale import compute_m_scale, compute_truncated_scale
from hellingerpm.robust.mcd import estimate_robust_scatter

# A row whose residual from the fixed part exceeds this many robust standard deviations is rejected
# even if its whole group agrees with it, since the weight of a group has a lower bound.
_GROSS_RESIDUAL = 1e3
# With this many rows for each continuous predictor, the start discounts outer rows half as
# steeply as in a large sample (the efficiency table of benchmarks/mixed.py).
_ROWS_PER_PREDICTOR = 300
# The weight of a separate cluster in a large sample. In a small one it may be a chance gap.
_MIN_CENTRAL_WEIGHT = 1e-7
# In working units. A smaller residual is zero by construction, or a tie.
_ZERO_RESIDUAL = 1e-7
# A row says little about a slope if its working column is smaller than this.
_MIN_SLOPE_COLUMN = 0.4
# With this constant Huber's loss is nearly the absolute loss.
_L1_CONFIG = IRLSConfig(HUBER, 0.5, MAD_SCALE, 0.5)
_BISQUARE_CONFIG = IRLSConfig(BISQUARE, 4.685, FIXED_SCALE)


class Polish(NamedTuple):
    """A resistant fit of the linearized responses by the fixed part and group medians.

    Attributes
    ----------
    responses
        The linearized responses less the offset.
    fitted
        The predictor of each row.
    noise, spread
        The robust scale of the residuals with and without the group effects.
    rounding_step
        The step to which a location-scale family's responses were coarsely rounded, or zero.
    is_informative
        Marks the rows that are not the median of a group, whose residual is zero by construction.
    leverage_weights
        From 1 for a central row to 0 for one with outlying predictors or a gross residual.
    """

    responses: Array
    coefficients: Array
    fitted: Array
    noise: float
    spread: float
    rounding_step: float
    is_informative: Array
    leverage_weights: Array


def polish_responses(problem: MixedProblem, robust: bool) -> Polish:
    """Alternate between group medians and an M-estimate. If `robust`, use only central rows."""
    regression, columns = problem.regression, problem.regression.columns
    responses = regression.y if regression.family.location_scale else regression.linearized[1]
    y, weights = responses.clip(-1e9, 1e9), regression.in_support.astype(np.float64)
    if robust and len(predictors := get_leverage_predictors(problem.row_level_regression)):
        # Among few rows, the central ones alone predict the others too poorly.
        exponent = y.size / (y.size + _ROWS_PER_PREDICTOR * len(predictors))
        weights *= (
            np.maximum(find_central_rows(predictors, regression.counts), _MIN_CENTRAL_WEIGHT)
            ** exponent
        )
    counts, beta = weights * regression.counts, np.zeros((1, len(columns)))
    beta = run_irls(columns, y, counts, beta, 1.0, _L1_CONFIG, 30, 0.02).beta
    marginal = y - beta[0] @ columns
    spread = _estimate_scale(marginal, counts)
    # Each step fits one column of one factor, coarse factors first.
    steps = [
        (factor, column)
        for factor in sorted(problem.factors, key=lambda factor: factor.group_count)
        for column in factor.columns
    ]
    effects, noise = np.zeros((len(steps), y.size)), spread
    for sweep in range(2):
        residuals = y - beta[0] @ columns - effects.sum(axis=0)
        for own, (factor, column) in zip(effects, steps):
            residuals += own
            own[:] = _fit_group_medians(factor, column, residuals, weights, noise)
            residuals -= own
        is_informative = (np.abs(residuals) > _ZERO_RESIDUAL) | (effects == 0).all(axis=0)
        noise = min(_estimate_scale(residuals, counts), spread)
        if sweep == 0:
            within = y - effects.sum(axis=0)
            beta = run_irls(columns, within, counts, beta, noise, _BISQUARE_CONFIG, 10, 0.05).beta
    if (informative := counts * (np.abs(residuals) > _ZERO_RESIDUAL)).any():
        noise = min(compute_truncated_scale(residuals, informative, noise), noise)
    step = 0.0
    if regression.family.location_scale:
        step = find_lattice_step(regression.y, MIN_RELATIVE_STEP * noise)
        # The residuals of coarsely rounded responses are mostly ties.
        noise, spread = max(noise, step / 2), max(spread, step / 2)
    weights *= np.abs(marginal) < _GROSS_RESIDUAL * spread
    return Polish(responses, beta[0], y - residuals, noise, spread, step, is_informative, weights)


def _fit_group_medians(
    factor: GroupingFactor, column: Array, residuals: Array, weights: Array, noise: float
) -> Array:
    """Return each row's fitted value from a median effect of `column` in its group.

    A median slope is noisy, so it needs four rows and fades in from two to three times `noise`.
    """
    if (column == column[0]).all():
        return _find_group_medians(factor.codes, factor.row_counts, residuals, weights, 2)
    is_usable = np.abs(column) > _MIN_SLOPE_COLUMN
    ratios = residuals / np.where(is_usable, column, 1.0)
    slopes = _find_group_medians(factor.codes, factor.row_counts, ratios, weights * is_usable, 4)
    return column * slopes * compute_smoothstep(np.abs(slopes), 2 * noise, 3 * noise)


def build_initial_theta(problem: MixedProblem, polish: Polish, noise: float) -> Array:
    """Return parameters that divide the variance beyond the `noise` among independent effects."""
    regression = problem.regression
    center = float(np.median(polish.fitted[:: 1 + polish.fitted.size // 1000]))
    nuisance = np.clip(
        regression.family.initial_nuisance(center, noise), *get_nuisance_bounds(problem)
    )
    variance = max(polish.spread**2 - polish.noise**2, 0.3 * polish.spread**2)
    variance /= sum(factor.size for factor in problem.factors)
    entries = [variance * np.einsum("kii->k", factor.unit_matrices) for factor in problem.factors]
    return np.concatenate([polish.coefficients, nuisance, *entries])


def compute_initial_residuals(
    problem: MixedProblem, polish: Polish, theta: Array
) -> tuple[Array, Array]:
    """Return the interval of each row's quantile residual at the polished predictor."""
    regression = problem.regression
    rows = evaluate_rows(problem, theta, regression.counts[None], polish.fitted[None])
    lower, upper = regression.family.compute_quantile_residuals(
        regression.y[None], rows.point, rows.logp
    )
    # A row that is alone in its group was not compared with a median.
    alone = np.all([factor.row_counts[factor.codes] == 1 for factor in problem.factors], axis=0)
    scales = np.sqrt(1 + alone * rows.information * polish.spread**2)
    scaled = lower / scales
    return scaled, scaled if lower is upper else upper / scales


def evaluate_start(
    problem: MixedProblem, polish: Polish, theta: Array, weighting: Weighting, restricted: bool
) -> MarginalLikelihood:
    """Return the likelihood at `theta`, or at a constant predictor if `theta` is impossible."""
    regression, constant = problem.regression, theta.copy()
    constant[: regression.column_count] = (
        0.0 if regression.design.constant is None else regression.design.constant
    ) * np.median(polish.responses[:: 1 + polish.fitted.size // 1000])
    effects = [np.zeros((factor.group_count, factor.size, 1)) for factor in problem.factors]
    for trial in (theta, constant):
        eta = trial[None, : regression.column_count] @ regression.columns
        information = evaluate_rows(problem, trial, weighting.rows, eta).weighted_information.sum()
        likelihood = evaluate_likelihood(
            problem, trial, weighting, restricted, effects, information
        )
        if likelihood is not None:
            return likelihood
    raise ValueError(
        "The likelihood is not finite at the initial estimate. Check the response for fill values "
        'such as 1e300, which only method="hellinger" rejects, and that the link suits its range.'
    )


def compute_noise_fraction(likelihood: MarginalLikelihood, index: int) -> float:
    """Return the fraction of the variance of one factor's group residuals that the rows cause."""
    variances = likelihood.group_scores[index].conditional_variances.mean(axis=0)
    covariance = likelihood.problem.build_covariances(likelihood.theta)[index]
    return float(1 - np.vdot(variances, covariance) / len(covariance))


def compute_robust_group_distances(
    likelihood: MarginalLikelihood, index: int, residuals: Array, is_judged: Array
) -> Array:
    """Return the squared distances of the groups' residuals from their MCD estimate."""
    factor = likelihood.problem.factors[index]
    is_full_rank = is_judged & (factor.row_counts >= factor.size)
    if (count := is_full_rank.sum()) < 3 * factor.size + 2:
        return np.einsum("gi,gi->g", residuals, residuals)
    columns = np.ascontiguousarray(residuals[is_full_rank].T)
    scatter = estimate_robust_scatter(columns, np.ones(count))
    root = np.linalg.inv(scatter.whitener)
    # The residuals vary at least as much as the rows' noise makes them, however many are tied.
    noise = compute_noise_fraction(likelihood, index)
    values, axes = np.linalg.eigh(root @ root.T)
    values = np.fmax(values, max(noise, 1e-12))
    return (((residuals - scatter.center) @ axes) ** 2 / values).sum(axis=1)


def _estimate_scale(residuals: Array, counts: Array) -> float:
    """Return the M-scale of the residuals that are not zero, which ties cannot make vanish."""
    counts = counts * (np.abs(residuals) > _ZERO_RESIDUAL)
    if not counts.any():
        return 1e-3
    return float(compute_m_scale(residuals, counts, counts.sum() / 2, 1.0, 1e-3))


@jit
def _find_group_medians(
    codes: Array, row_counts: Array, values: Array, weights: Array, min_count: int
) -> Array:
    """Return for each row the median of its group's values and one more value of zero.

    The zero breaks ties between the two middle values in favor of the smaller effect. Rows of
    weight below one half are left out, and a group of fewer than `min_count` rows gets zero.
    """
    starts = np.cumsum(row_counts) - row_counts
    stops, grouped, medians = starts.copy(), np.empty(values.size), np.zeros(starts.size)
    for row in range(values.size):
        if weights[row] >= 0.5:
            grouped[stops[codes[row]]] = values[row]
            stops[codes[row]] += 1
    for group in range(starts.size):
        own = grouped[starts[group] : stops[group]]
        if own.size >= min_count:
            own.sort()
            medians[group] = min(max(own[(own.size - 1) // 2], 0.0), own[own.size // 2])
    return medians[codes]
