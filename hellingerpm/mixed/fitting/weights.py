"""Hellinger weights for rows and for groups, from the pooled density of predictive residuals."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy.special import gammaincc, ndtri

from hellingerpm.data.design import subsample_rows
from hellingerpm.estimation.kde import compute_default_bandwidth
from hellingerpm.estimation.options import HellingerOptions
from hellingerpm.estimation.pooled_density import PooledDensity, WeightTable, build_pooled_density
from hellingerpm.mixed.fitting.likelihood import MarginalLikelihood
from hellingerpm.mixed.fitting.mode import Weighting
from hellingerpm.mixed.fitting.problem import GroupingFactor
from hellingerpm.mixed.fitting.small_matrices import (
    factorize_stack,
    multiply_stacks,
    sum_group_grams,
)
from hellingerpm.numerics.compilation import Array, jit
from hellingerpm.numerics.ramps import compute_smoothstep
from hellingerpm.robust.m_scale import compute_m_scale

# The constants below balance the efficiency and contamination tables of benchmarks/mixed.py.
# A root density ratio of at least this gives full weight.
FULL_WEIGHT_RATIO = 0.7
# The degrees of freedom of a residual's t distribution, per degree of freedom of its variance.
T_DEGREES_FACTOR = 3.0
# An M-scale differs from 1 only by what exceeds this many of its standard errors.
SCALE_STANDARD_ERRORS = 0.7

# The standard error of the log M-scale of m normal values is 0.96 / sqrt(m).
_LOG_SCALE_ERROR = 0.96
# The M-scale of normal values of which 10% are gross. Only a larger one shows overdispersion.
_CONTAMINATED_SCALE = 1.14
# Residuals of discrete or rounded responses lie on a lattice, which a narrower kernel resolves.
_MIN_BANDWIDTH = 0.35
# At this weight a group's residual keeps five digits.
MIN_GROUP_WEIGHT = 1e-10


class ResidualDensity(NamedTuple):
    """The density ratio of residuals, after `_divide` by `scale` and `loadings`."""

    density: PooledDensity
    table: WeightTable
    scale: float
    loadings: Array | float = 1.0

    def compute_weights(self, lower: Array, upper: Array) -> Array:
        """Return a smooth step of the root density ratio, which is 1 from `FULL_WEIGHT_RATIO`."""
        ratios = self.density.compute_weights(
            self.table, *_divide(lower, upper, self.scale, self.loadings)
        )[1]
        return compute_smoothstep(ratios**2, 0.0, FULL_WEIGHT_RATIO**2)


def estimate_row_density(
    lower: Array,
    upper: Array,
    counts: Array,
    degrees_of_freedom: float,
    information: Array | None,
    initial_scale: float,
    options: HellingerOptions,
) -> ResidualDensity:
    """Compare the density of the rows' residuals with the normal one.

    If the family has a dispersion, `information` is None, and the normal is narrowed to the
    residuals' M-scale, so that outliers cannot mask themselves by inflating it. If not, the normal
    is widened to that of overdispersed responses. Noise in the predictor causes that, so the excess
    variance is proportional to a row's `information`, or to its root below the median.
    """
    total, loadings = float(counts.sum()), np.ones(1)
    if information is not None:
        typical = np.sort(subsample_rows(information[0], 501))
        ratios = information / typical[typical.size // 2]
        loadings = np.fmax(ratios, np.sqrt(ratios))
    density = _build_density(total, options)
    histogram = density.compute_histogram(
        *_divide(lower, upper, initial_scale, loadings), counts[None]
    )
    target = max(histogram.sum() - total / 2, 0.02 * total)
    scale = initial_scale * compute_m_scale(density.grid, histogram[0], target, 1.0, 1e-6)
    margin = np.exp(SCALE_STANDARD_ERRORS * _LOG_SCALE_ERROR / np.sqrt(degrees_of_freedom))
    if information is None:
        scale = min(max(scale * margin, 0.2), 1.0)
    else:
        scale = max(scale / margin / _CONTAMINATED_SCALE, 1.0)
    if scale != initial_scale:
        histogram = density.compute_histogram(*_divide(lower, upper, scale, loadings), counts[None])
    return ResidualDensity(density, density.compute_density_ratio(histogram), scale, loadings)


def studentize_residuals(residuals: Array, degrees_of_freedom: float) -> Array:
    """Return the normal scores of residuals whose variance is estimated (Wallace, 1959)."""
    count = T_DEGREES_FACTOR * degrees_of_freedom
    return np.copysign(np.sqrt((count - 0.5) * np.log1p(residuals**2 / count)), residuals)


def compute_group_scores(
    factor: GroupingFactor, squared_distances: Array, degrees_of_freedom: float
) -> Array:
    """Return the absolute normal score with the tail probability of each group's distance."""
    distances = studentize_residuals(np.sqrt(squared_distances), degrees_of_freedom)
    if factor.size == 1:
        return distances
    return -ndtri(gammaincc(np.minimum(factor.row_counts, factor.size) / 2, distances**2 / 2) / 2)


def estimate_group_density(
    scores: Array, counts: Array, options: HellingerOptions
) -> ResidualDensity:
    """Compare the density of the groups' scores with the standard normal one."""
    density = _build_density(float(counts.sum()), options)
    return ResidualDensity(density, density.compute_weight_table(scores, scores, counts[None]), 1.0)


def build_weighting(
    likelihood: MarginalLikelihood, row_weights: Array, group_weights: list[Array]
) -> Weighting:
    """Return the weighted model, in which a group of weight v has 1/v times its marginal variance.

    The excess is added to the covariance of the group's effects. So a group of weight 0 informs
    neither the mean nor the variance of the effects, but its rows still inform the contrasts
    within it.
    """
    problem, rows = likelihood.problem, likelihood.rows
    extras: list[Array | None] = []
    for factor, covariance, weights in zip(
        problem.factors, problem.build_covariances(likelihood.theta), group_weights
    ):
        if weights.min() == 1:
            extras.append(None)
            continue
        information = rows.weighted_information[0]
        grams = sum_group_grams(factor.codes, factor.columns, information, factor.group_count)
        # The ridge bounds the sampling variance of an effect that a group's rows do not determine.
        inverses = factorize_stack(grams, 1e-2 * information.sum() / factor.group_count)[1]
        excess = 1 / np.maximum(weights, MIN_GROUP_WEIGHT) - 1
        marginal = covariance + multiply_stacks(inverses, inverses, True)
        extras.append(excess[:, None, None] * marginal)
    return Weighting(row_weights * problem.regression.counts, tuple(extras))


@dataclass(eq=False)
class DampedWeights:
    """Weights in a fixed-point iteration, each with a step size that halves when it oscillates.

    Two rows that contradict each other would otherwise be rejected and accepted in turn.
    """

    values: Array
    step_sizes: Array
    last_changes: Array

    @classmethod
    def start_at(cls, values: Array) -> DampedWeights:
        """Return weights with full step sizes."""
        return cls(values.copy(), np.ones(values.size), np.zeros(values.size))

    def copy(self) -> DampedWeights:
        """Return weights that can change independently."""
        return DampedWeights(self.values.copy(), self.step_sizes.copy(), self.last_changes.copy())

    def move_towards(self, targets: Array) -> float:
        """Update the weights, and return the root mean square of the change."""
        squares = _move_weights(self.values, targets, self.step_sizes, self.last_changes)
        return float(np.sqrt(squares / targets.size))


@jit
def _move_weights(values: Array, targets: Array, step_sizes: Array, last_changes: Array) -> float:
    squares = 0.0
    for k in range(values.size):
        difference = targets[k] - values[k]
        if difference * last_changes[k] < -0.25 * last_changes[k] ** 2:
            step_sizes[k] *= 0.5
        elif targets[k] != values[k]:
            step_sizes[k] = min(1.25 * step_sizes[k], 1.0)
        last_changes[k] = change = step_sizes[k] * difference
        values[k] = targets[k] if abs(difference) < 1e-9 else values[k] + change
        squares += change**2
    return squares


def _build_density(count: float, options: HellingerOptions) -> PooledDensity:
    bandwidth = options.bandwidth or max(compute_default_bandwidth(count), _MIN_BANDWIDTH)
    return build_pooled_density(count, 0, bandwidth, options.kernel, options.smooth_model, False)


def _divide(
    lower: Array, upper: Array, scale: float, loadings: Array | float
) -> tuple[Array, Array]:
    """Divide an interval by ``sqrt(1 + (scale**2 - 1) * loadings)``. A point stays one object."""
    if scale == 1:
        return lower, upper
    divisors = np.sqrt(1 + (scale**2 - 1) * loadings)
    divided = lower / divisors
    return divided, divided if lower is upper else upper / divisors
