"""Weight functions of the quantile residuals of a PyMC model's rows."""

from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from hellingerpm.estimation.options import HellingerOptions
from hellingerpm.estimation.pooled_density import PooledDensity, WeightTable, build_pooled_density
from hellingerpm.families.quantile_residuals import interpolate_residuals
from hellingerpm.numerics.compilation import Array, as_kernel_input
from hellingerpm.numerics.ramps import compute_smoothstep
from hellingerpm.pymc_models.fitting.problem import ModelProblem

# The residuals over which an isolated row's Hellinger weight falls from 0.9 to 0.04 at 1,000 rows.
_TAIL_WEIGHT_RANGE = (3.5, 5.0)
# A variable with fewer rows uses the residual density of all variables.
_MIN_DENSITY_ROWS = 20
# A smaller weight is set to zero, so that an unbounded score has no influence.
MIN_WEIGHT = 1e-4
_ROUNDING_RANGE = (0.1, 0.6)
# The prior odds at which a single row 4.5 sd out, in an otherwise clean sample, counts half.
_OUTLIER_ODDS = 0.003


class WeightFunction(Protocol):
    """Row weights from the bounds of the quantile residuals. All arrays are (batch, rows)."""

    def __call__(
        self, problem: ModelProblem, lower: Array, upper: Array, logp: Array, counts: Array
    ) -> tuple[Array, Array]:
        """Return the weights before they are capped at 1, and each batch member's affinity."""


def apply_rounding_ramp(weights: Array) -> Array:
    """Return 0 up to a weight of 0.1, 1 from 0.6, and a linear interpolation between them."""
    low, high = _ROUNDING_RANGE
    return ((weights - low) / (high - low)).clip(0, 1)


def round_weights(weights: Array) -> Array:
    """Return converged weights with their sampling noise removed, so that clean rows get 1.

    A row with a small weight is raised to its posterior probability of being clean. The
    increments sum to at most 1, so a cluster of such rows stays rejected.
    """
    rounded = apply_rounding_ramp(weights)
    # A squared Hellinger weight is the ratio of the model's density to the data's.
    probabilities = weights**2 / (weights**2 + _OUTLIER_ODDS * max((1 - rounded).sum(), 1.0))
    increments = np.maximum(probabilities - rounded, 0.0) * (weights > _ROUNDING_RANGE[0] / 10)
    return rounded + increments / max(increments.sum(), 1.0)


@dataclass(frozen=True)
class CutoffWeights:
    """The weights 1 / (1 + u⁶) of initial estimates, where u = abs(residual) / (cutoff * MAD).

    Dividing by the MAD makes them independent of the model's current scale.

    Attributes
    ----------
    parameter_count
        The number of rows that can be fitted exactly, by half of which the median's rank rises.
    is_hard
        Whether the weights are the indicator of u < 1 instead.
    """

    cutoff: float
    parameter_count: int = 0
    is_hard: bool = False

    def __call__(
        self, problem: ModelProblem, lower: Array, upper: Array, logp: Array, counts: Array
    ) -> tuple[Array, Array]:
        """Return the weights, and NaN for the affinity."""
        distances = np.maximum(np.maximum(lower, -upper), 0.0)
        # Beyond 8 a CDF has no digits left, so the distance comes from the log density.
        distances = np.where(distances < 8.0, distances, np.sqrt(np.maximum(-2 * logp, 64.0)))
        level = 0.5 + min(self.parameter_count / distances.shape[1] / 2, 0.25)
        for variable, index in problem.strata:
            is_discrete = variable.is_discrete or (problem.is_atom | problem.is_tied)[index].any()
            cutoff = max(self.cutoff, 2.5) if is_discrete else self.cutoff
            scale = _compute_mad(distances[:, index], is_discrete, level)
            if self.is_hard:
                # Outliers inflate the MAD, so it is recomputed among the accepted rows.
                accepted = (distances[:, index] < cutoff * scale).mean(axis=1, keepdims=True)
                accepted_level = level - (1 - accepted) / 2
                scale = _compute_mad(distances[:, index], is_discrete, accepted_level)
            if variable.rounding_step and lower is not upper:
                # With many ties the MAD is 0, but adjacent values must not be rejected.
                widths = np.fmin(upper[:, index] - lower[:, index], 4.0)
                scale = np.maximum(scale, np.median(widths, axis=1, keepdims=True) / 2)
            distances[:, index] /= cutoff * scale
        weights = 1.0 * (distances < 1) if self.is_hard else 1 / (1 + (distances * distances) ** 3)
        return np.where(weights > MIN_WEIGHT, weights, 0.0), np.full(len(weights), np.nan)


def _compute_mad(distances: Array, is_discrete: Any, level: Array | float) -> Array:
    """Return the quantile at `level` over 0.6745; at least 1 with atoms or under 5 rows."""
    ranks = np.broadcast_to(level * distances.shape[1], (len(distances), 1)).astype(int)
    scale = np.take_along_axis(np.sort(distances, axis=1), ranks, axis=1) / 0.6745
    return np.maximum(scale, 1.0 if is_discrete or distances.shape[1] < 5 else 1e-9)


@dataclass(frozen=True)
class HellingerWeights:
    """The ratios sqrt(model / data), from each variable's density of quantile residuals.

    Attributes
    ----------
    residual_scales
        The divisor of each variable's residuals: 1 unless it is overdispersed.
    parameter_count
        The number of fitted parameters.
    """

    residual_scales: tuple[float, ...]
    parameter_count: int
    options: HellingerOptions

    def __call__(
        self, problem: ModelProblem, lower: Array, upper: Array, logp: Array, counts: Array
    ) -> tuple[Array, Array]:
        """Return the weights, and the variables' affinities averaged by their numbers of rows."""
        tables = self.compute_tables(problem, lower, upper, counts)
        fractions = [rows.size / lower.shape[1] for rows in problem.rows]
        affinity = sum(fraction * table.affinity for fraction, (_, table) in zip(fractions, tables))
        if any(variable.is_selected for variable in problem.observed):
            affinity = affinity * np.nan
        return self.look_up_ratios(problem, tables, lower, upper), np.asarray(affinity)

    def compute_tables(
        self, problem: ModelProblem, lower: Array, upper: Array, counts: Array
    ) -> list[tuple[PooledDensity, WeightTable]]:
        """Return each variable's kernel density and its table of density ratios."""
        tables = []
        for variable, rows, index in problem.segments:
            index = index if rows.size >= _MIN_DENSITY_ROWS else slice(None)
            bounds = self._scale_residuals(problem, lower, upper, index)
            row_count = bounds[0].shape[1]
            frequencies = counts[:, index] * (row_count / counts[:, index].sum(axis=1)[:, None])
            density = build_pooled_density(
                float(row_count),
                min(self.parameter_count * row_count // lower.shape[1], row_count // 2),
                self.options.bandwidth,
                self.options.kernel,
                self.options.smooth_model,
                not variable.is_discrete and row_count >= 5,
            )
            table = density.compute_weight_table(*bounds, as_kernel_input(frequencies))
            tables.append((density, table))
        return tables

    def look_up_ratios(
        self,
        problem: ModelProblem,
        tables: list[tuple[PooledDensity, WeightTable]],
        lower: Array,
        upper: Array,
    ) -> Array:
        """Return the root density ratios at fixed `tables`."""
        parts = []
        for (density, table), (variable, _, index) in zip(tables, problem.segments):
            bounds = self._scale_residuals(problem, lower, upper, index)
            if variable.is_selected:
                parts.append(_compute_tail_weights(*bounds))
            else:
                # The likelihood treats rounded and tied responses as points, so the model is too
                # wide for their intervals. Ratios above 1 in its tails would widen it further.
                capped, ratios = density.compute_weights(table, *bounds)
                parts.append(capped if variable.rounding_step or variable.tie[1] else ratios)
        weights = np.hstack(parts)
        return np.where(weights > MIN_WEIGHT, weights, 0.0)

    def _scale_residuals(
        self, problem: ModelProblem, lower: Array, upper: Array, index: slice
    ) -> tuple[Array, Array]:
        scales = problem.repeat_by_variable(self.residual_scales)[index]
        scaled = as_kernel_input(lower[:, index] / scales)
        return scaled, scaled if lower is upper else as_kernel_input(upper[:, index] / scales)


def _compute_tail_weights(lower: Array, upper: Array) -> Array:
    """Return weights that assume no shape of the residuals' density, only that of its tails."""
    squares = np.maximum(np.maximum(lower, -upper), 0.0).clip(max=1e3) ** 2
    excess = np.maximum(squares - np.median(squares, axis=1, keepdims=True), 0.0)
    return 1 - compute_smoothstep(np.sqrt(excess), *_TAIL_WEIGHT_RANGE)


def estimate_residual_scales(
    problem: ModelProblem, theta: Array, weights: Array
) -> tuple[float, ...]:
    """Return each variable's `residual_scales`, from the `weights` of an initial estimate."""
    bounds = problem.compute_quantile_residuals(theta, problem.compute_logp(theta))
    return compute_residual_scales(problem, interpolate_residuals(*bounds), weights)


def compute_residual_scales(
    problem: ModelProblem, residuals: Array, weights: Array
) -> tuple[float, ...]:
    """Return 1 for each variable, unless its residual variance exceeds 1.15 + 3 / sqrt(rows)."""
    scales = []
    for variable, rows, index in problem.segments:
        z, w = residuals[0, index], weights[0, index]
        is_accepted = (w > 0.1) & np.isfinite(z)
        variance = w[is_accepted] @ z[is_accepted] ** 2 / (w.sum() + 1e-9)
        is_testable = rows.size >= 10 and not variable.is_selected
        is_overdispersed = is_testable and variance > 1.15 + 3 / rows.size**0.5
        scales.append(float(np.sqrt(variance / 0.9)) if is_overdispersed else 1.0)
    return tuple(scales)


def compute_initial_weights(
    problem: ModelProblem, theta: Array, weight_function: CutoffWeights
) -> Array:
    """Return the cutoff weights of the rows at `theta`."""
    logp = problem.compute_logp(theta)
    lower, upper = problem.compute_quantile_residuals(theta, logp)
    return weight_function(problem, lower, upper, logp, np.ones(logp.shape))[0]
