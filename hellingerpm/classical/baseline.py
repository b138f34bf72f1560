"""Shared fitting of the classical estimators: rounded responses, exact fits, weights and refits."""

from abc import ABC, abstractmethod
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy.special import gammainc

from hellingerpm.classical.interval_draws import draw_rescaled_bootstrap, select_pilot_problem
from hellingerpm.classical.m_sandwich import ScaleInfluence
from hellingerpm.data.design import subsample_rows
from hellingerpm.families.rounding import find_lattice_step
from hellingerpm.numerics.compilation import Array
from hellingerpm.numerics.order_statistics import (
    NORMAL_MAD,
    compute_absolute_order_statistics,
    compute_residual_order_statistics,
)
from hellingerpm.regression.problem import RegressionProblem
from hellingerpm.regression.solutions.base import ExactSolution, RegressionSolution
from hellingerpm.regression.solutions.sandwich import compute_mad_influence
from hellingerpm.regression.starts.linear import (
    estimate_floating_point_error,
    find_linear_start,
)
from hellingerpm.robust.losses import Loss, Tukey
from hellingerpm.robust.m_scale import MIN_SCALE

# Responses, in working units, are clipped to this magnitude so that their squares stay finite.
MAX_RESPONSE = 1e50
# A rounded response is replaced by copies at these offsets, in rounding steps.
_UNIFORM_OFFSETS = (np.arange(8) + 0.5) / 8 - 0.5
_TRUNCATION_CUTOFF = 3.0
# The variance of a standard normal variable truncated at that cutoff.
_TRUNCATED_VARIANCE = gammainc(1.5, _TRUNCATION_CUTOFF**2 / 2) / gammainc(
    0.5, _TRUNCATION_CUTOFF**2 / 2
)


class LinearBatch(NamedTuple):
    """Homoscedastic linear models. `y` and `counts` have shape (batch, rows) or (1, rows)."""

    columns: Array
    y: Array
    counts: Array


class BaselineEstimate(NamedTuple):
    """Results for a batch. `search_result` holds the state that refits and notes need."""

    beta: Array
    scale: Array
    n_iter: Array
    converged: Array
    search_result: object = None


class BaselineEstimator(ABC):
    """A classical method with its options.

    Attributes
    ----------
    rate
        The exponent r for which the standard errors are proportional to n**-r.
    judge
        The loss whose weights are reported.
    collapse
        Rounded responses are dithered if the scale is below this fraction of the rounding step.
    keeps_ties
        Whether the location of a univariate sample is estimated without dithering.
    """

    convergence_rate = 0.5
    weight_loss: Loss = Tukey()
    dither_threshold = 1e-6
    tolerates_ties = False

    @abstractmethod
    def fit(self, data: LinearBatch) -> BaselineEstimate:
        """Fit a batch of size 1 without an initial estimate."""

    @abstractmethod
    def refit(self, data: LinearBatch, previous: BaselineEstimate) -> BaselineEstimate:
        """Fit a batch of resamples of the data that gave `previous`."""

    def get_dither_offsets(self, columns: Array) -> Array:
        """Return the dither offsets in rounding steps, with shape (copies,) or (rows, copies)."""
        return _UNIFORM_OFFSETS

    def compute_covariance(self, solution: BaselineSolution) -> tuple[Array, Array | float] | None:
        """Return the covariance of `theta` and its degrees of freedom, or None to bootstrap."""
        return None

    def list_notes(self, estimate: BaselineEstimate) -> list[str]:
        """Return sentences for the summary."""
        return []


def compute_mad_scale(data: LinearBatch, beta: Array) -> Array:
    """Return the normalized MAD of the residuals, excluding one zero residual per slope."""
    rank = (data.counts[0].sum() + len(data.columns) - 1) / 2
    return (
        compute_residual_order_statistics(data.columns, data.y, beta, data.counts, rank, True)
        / NORMAL_MAD
    )


def compute_iterated_truncated_scale(data: LinearBatch, beta: Array, scale: Array) -> Array:
    """Return the fixed point of the truncated standard deviation, iterating from `scale`."""
    residuals = np.abs(data.y - beta @ data.columns).clip(max=1e100)
    for _ in range(20):
        inlier_counts = data.counts * (residuals <= _TRUNCATION_CUTOFF * scale[:, None])
        degrees_of_freedom = np.maximum(inlier_counts.sum(axis=1) - len(data.columns), 1)
        previous_scale, scale = (
            scale,
            np.sqrt(
                np.vecdot(inlier_counts, residuals**2) / degrees_of_freedom / _TRUNCATED_VARIANCE
            ),
        )
        if (previous_scale == scale).all():
            break
    return scale


class BaselineSolution(RegressionSolution):
    """A classical estimate. With known sigma, rows are divided by it and the scale is 1.

    Attributes
    ----------
    rounding_step
        The width of the dither used to estimate the scale, or zero.
    is_dithered
        Whether the coefficients are also estimated from the dithered responses.
    """

    def __init__(
        self,
        problem: RegressionProblem,
        estimator: BaselineEstimator,
        estimate: BaselineEstimate,
        theta: Array,
        rounding_step: float,
        is_dithered: bool,
    ) -> None:
        super().__init__(problem, theta)
        self.estimator, self.estimate = estimator, estimate
        self.rounding_step, self.is_dithered = rounding_step, is_dithered
        self.n_iter, self.converged = int(estimate.n_iter[0]), bool(estimate.converged[0])

    @property
    def scale(self) -> float:
        """The scale of the linear model's residuals."""
        return float(np.exp(self.theta[-1])) if self.problem.known_values is None else 1.0

    def refit(self, problem: RegressionProblem, y: Array | None, counts: Array | None) -> Array:
        """Refit for each row of `y` or of `counts`."""
        data = make_linear_batch(problem, y, counts)
        fitted_data = _prepare_batch(data, self.estimator, self.rounding_step, self.is_dithered)
        estimate = self.estimator.refit(fitted_data, self.estimate)
        theta = _compute_theta(problem, data, estimate, self.rounding_step)
        return np.where(estimate.converged[:, None], theta, np.nan)

    def compute_standardized_residuals(self) -> Array:
        """Return each residual divided by the scale."""
        columns, y = self.problem.linearized
        return (y.clip(-MAX_RESPONSE, MAX_RESPONSE) - self.estimate.beta[0] @ columns) / self.scale

    def compute_weights(self) -> Array:
        """Return the bisquare weights, so that outliers are comparable across estimators."""
        return self.estimator.weight_loss.weight(self.compute_standardized_residuals())

    @cached_property
    def _analytic_covariance(self) -> tuple[Array, Array | float] | None:
        return None if self.rounding_step else self.estimator.compute_covariance(self)

    def compute_working_covariance(self) -> Array | None:
        """Return the estimator's analytic covariance, or None if it has none."""
        return None if self._analytic_covariance is None else self._analytic_covariance[0]

    def compute_degrees_of_freedom(self) -> Array | float:
        """Return the degrees of freedom of the analytic covariance, or infinity."""
        return np.inf if self._analytic_covariance is None else self._analytic_covariance[1]

    @cached_property
    def default_draws(self) -> Array:
        """The seeded bootstrap draws used for intervals."""
        pilot = _run_estimator(
            select_pilot_problem(self.problem), self.estimator, self.rounding_step, self.is_dithered
        )
        return draw_rescaled_bootstrap(self, pilot, self.estimator.convergence_rate)

    def list_notes(self) -> list[str]:
        """Return a note on dithering, if it applies, and the estimator's notes."""
        step = self.rounding_step * self.problem.response_scale
        note = (
            f"Most responses are tied at multiples of {step:.4g}, so each is dithered over its "
            "rounding interval to remove the bias toward the tied values."
        )
        return [note] * self.is_dithered + self.estimator.list_notes(self.estimate)


def compute_log_mad_influence(solution: BaselineSolution) -> ScaleInfluence | None:
    """Return the rows' influence on the log MAD, or None if sigma is known."""
    if solution.problem.known_values is not None:
        return None
    residuals, variance = (
        solution.compute_standardized_residuals(),
        _compute_log_mad_variance(solution),
    )
    return ScaleInfluence(compute_mad_influence(solution.problem, residuals, variance), variance)


def _compute_log_mad_variance(solution: BaselineSolution) -> float:
    """Return ``1 / (4 n f² MAD²)``, with the density f from a quantile difference quotient."""
    observation_count = solution.problem.observation_count
    bandwidth = min(observation_count ** (-1 / 3), 0.25)
    residuals, counts = solution.compute_standardized_residuals()[None], solution.counts[None]
    low, high = (
        compute_absolute_order_statistics(
            residuals, counts, observation_count * (0.5 + shift), True
        )
        for shift in (-bandwidth, bandwidth)
    )
    # Bound the range above, so that outliers just beyond the median do not deflate the density.
    quantile_range = min(high[0] - low[0], 4 * (NORMAL_MAD - low[0]))
    # Bound it below, so that ties cannot raise the density above twice that of the normal.
    quantile_range = max(quantile_range, 1.573 * bandwidth)
    return float((quantile_range / (2 * bandwidth) / NORMAL_MAD) ** 2 / (4 * observation_count))


def make_linear_batch(
    problem: RegressionProblem, y: Array | None, counts: Array | None
) -> LinearBatch:
    """Return the linear model for each row of `y` or `counts`; None selects the problem's own."""
    columns, response = problem.linearized
    if y is None:
        y = response[None]
    elif problem.known_values is not None:
        y = y / problem.known_values
    return LinearBatch(
        columns,
        y.clip(-MAX_RESPONSE, MAX_RESPONSE),
        problem.counts[None] if counts is None else counts,
    )


def _dither_batch(data: LinearBatch, offsets: Array) -> LinearBatch:
    return LinearBatch(
        data.columns.repeat(offsets.shape[-1], axis=1),
        (data.y[:, :, None] + offsets).reshape(len(data.y), -1),
        data.counts.repeat(offsets.shape[-1], axis=1) / offsets.shape[-1],
    )


def _prepare_batch(
    data: LinearBatch, estimator: BaselineEstimator, rounding_step: float, is_dithered: bool
) -> LinearBatch:
    """Return the data from which `estimator` computes its coefficients."""
    return (
        _dither_batch(data, rounding_step * estimator.get_dither_offsets(data.columns))
        if is_dithered
        else data
    )


def compute_rounded_scale(data: LinearBatch, beta: Array, rounding_step: float) -> Array:
    """Return the scale of rounded responses about `beta`, from evenly dithered copies of each."""
    data = _dither_batch(data, rounding_step * _UNIFORM_OFFSETS)
    scale = compute_iterated_truncated_scale(data, beta, compute_mad_scale(data, beta))
    # Subtract the variance of the dither, with that of rounding as a lower bound.
    rounding_variance = rounding_step**2 / 12
    return np.sqrt(np.maximum(scale**2 - rounding_variance, rounding_variance))


def _compute_theta(
    problem: RegressionProblem, data: LinearBatch, estimate: BaselineEstimate, rounding_step: float
) -> Array:
    """Return the coefficients, followed by the log scale unless sigma is known."""
    if problem.known_values is not None:
        return estimate.beta
    scale = estimate.scale
    if rounding_step:
        scale = compute_rounded_scale(data, estimate.beta, rounding_step)
    log_scale = np.log(np.maximum(scale, MIN_SCALE))
    return np.concatenate([estimate.beta, log_scale[:, None]], axis=1)


def _run_estimator(
    problem: RegressionProblem,
    estimator: BaselineEstimator,
    rounding_step: float = 0.0,
    is_dithered: bool = False,
) -> BaselineSolution:
    data = make_linear_batch(problem, None, None)
    estimate = estimator.fit(_prepare_batch(data, estimator, rounding_step, is_dithered))
    theta = _compute_theta(problem, data, estimate, rounding_step)[0]
    return BaselineSolution(problem, estimator, estimate, theta, rounding_step, is_dithered)


def fit_baseline(problem: RegressionProblem, estimator: BaselineEstimator) -> RegressionSolution:
    """Fit `estimator`. If the scale is near zero, distinguish an exact fit from rounding."""
    solution = _run_estimator(problem, estimator)
    if problem.known_values is not None:
        return solution
    beta, scale = solution.estimate.beta[0], solution.scale
    floating_point_error = estimate_floating_point_error(problem, beta)
    if solution.converged and scale > max(
        10 * floating_point_error, find_lattice_step(subsample_rows(problem.y), 3 * scale) / 3
    ):
        return solution

    start = find_linear_start(problem)
    step = start.rounding_step * start.dithered
    if scale < estimator.dither_threshold * step and not (
        estimator.tolerates_ties and problem.identically_distributed
    ):
        return _run_estimator(problem, estimator, step, is_dithered=True)
    if scale < step / 12**0.5:
        # The scale is below the standard deviation of the rounding error, step / sqrt(12).
        return _run_estimator(problem, estimator, step)
    if start.exact_fit_mask is not None and (
        scale <= 10 * floating_point_error or not solution.converged
    ):
        return ExactSolution(problem, start.beta, start.exact_fit_mask)
    if scale <= floating_point_error:
        return ExactSolution(
            problem,
            beta,
            np.abs(solution.compute_standardized_residuals()) * scale <= 10 * floating_point_error,
        )
    return solution
