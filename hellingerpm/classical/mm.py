"""The MM-estimator of Yohai (1987), with the defaults of R's ``lmrob``."""

from functools import cached_property

import numpy as np

from hellingerpm.classical.baseline import LinearBatch, compute_rounded_scale, make_linear_batch
from hellingerpm.classical.m_sandwich import ScaleInfluence, compute_m_sandwich
from hellingerpm.inference.sandwich import SandwichEstimate
from hellingerpm.numerics.compilation import Array
from hellingerpm.numerics.validation import check_positive
from hellingerpm.regression.problem import RegressionProblem
from hellingerpm.regression.solutions.base import ExactSolution, RegressionSolution
from hellingerpm.regression.solutions.sandwich import compute_mad_influence
from hellingerpm.regression.starts.linear import find_linear_start
from hellingerpm.robust.irls import (
    BISQUARE,
    FIXED_SCALE,
    S_ESTIMATOR_CONFIG,
    IRLSConfig,
    IRLSResult,
    run_irls,
)
from hellingerpm.robust.losses import Tukey
from hellingerpm.robust.m_scale import S_TUNING
from hellingerpm.robust.s_estimator import compute_s_estimate, compute_s_scale

# The bisquare constant that gives 95% efficiency at the normal.
MM_TUNING = 4.685061
# The efficiency of the S-scale at the normal.
_S_EFFICIENCY = 0.539
# The lmrob scale has broken down if it exceeds the initial scale by this factor.
_BREAKDOWN_SCALE_RATIO = 1.3
_MAX_ITER = 500


class MMSolution(RegressionSolution):
    """A bisquare M-estimate at the scale of an S-estimate, started from that S-estimate.

    Attributes
    ----------
    s_config
        The configuration of the S-step, or None if the scale is fixed.
    """

    def __init__(
        self,
        problem: RegressionProblem,
        s_beta: Array,
        result: IRLSResult,
        s_config: IRLSConfig | None,
        tuning: float,
    ) -> None:
        super().__init__(problem, _compute_theta(problem, result)[0])
        self.s_beta, self.scale = s_beta, float(result.scale[0])
        self.s_config, self.tuning = s_config, tuning
        self.n_iter, self.converged = int(result.n_iter[0]), bool(result.converged[0])

    def refit(self, problem: RegressionProblem, y: Array | None, counts: Array | None) -> Array:
        """Refine the S-estimate and then the M-estimate, for each row of `y` or of `counts`."""
        data, tol = make_linear_batch(problem, y, counts), 1e-3 / problem.observation_count**0.5
        _, result = _run_mm_steps(data, self.s_beta, self.scale, self.s_config, self.tuning, tol)
        return np.where(result.converged[:, None], _compute_theta(problem, result), np.nan)

    def _compute_standardized_residuals(self, beta: Array) -> Array:
        columns, y = self.problem.linearized
        with np.errstate(over="ignore"):
            return (y - beta @ columns) / self.scale

    def compute_weights(self) -> Array:
        """Return the bisquare weights."""
        beta = self.theta[: self.problem.column_count]
        return Tukey(self.tuning).weight(self._compute_standardized_residuals(beta))

    def _compute_scale_influence(self) -> ScaleInfluence | None:
        """Return the influence function of the S-scale, or None if sigma is known."""
        problem = self.problem
        if problem.known_values is not None:
            return None
        model_variance = 1 / (2 * _S_EFFICIENCY * problem.observation_count)
        residuals = self._compute_standardized_residuals(self.s_beta)
        if self.s_config is None:
            return ScaleInfluence(
                compute_mad_influence(problem, residuals, model_variance), model_variance
            )
        squares = residuals.clip(-S_TUNING, S_TUNING) ** 2 / S_TUNING**2
        losses, slope = 1 - (1 - squares) ** 3, 6 * squares * (1 - squares) ** 2 @ self.counts
        return ScaleInfluence(
            (losses - np.average(losses, weights=self.counts)) / slope, model_variance
        )

    @cached_property
    def _sandwich(self) -> SandwichEstimate:
        """The covariance of ``lmrob``, unless the model has options that ``lmrob`` lacks."""
        problem = self.problem
        return compute_m_sandwich(
            problem,
            Tukey(self.tuning),
            self._compute_standardized_residuals(self.theta[: problem.column_count]),
            self.scale,
            self._compute_scale_influence(),
            asymptotic=not (problem.dependence.is_specified or problem.has_sampling_weights),
        )

    def compute_working_covariance(self) -> Array:
        """Return the sandwich of the coefficients and the log S-scale."""
        return self._sandwich.covariance

    def compute_degrees_of_freedom(self) -> Array:
        """Return Satterthwaite's degrees of freedom for each parameter."""
        return self._sandwich.degrees_of_freedom


def _compute_theta(problem: RegressionProblem, result: IRLSResult) -> Array:
    if problem.known_values is not None:
        return result.beta
    return np.c_[result.beta, np.log(result.scale)]


def _run_mm_steps(
    data: LinearBatch,
    beta: Array,
    scale: float,
    s_config: IRLSConfig | None,
    tuning: float,
    tol: float,
) -> tuple[Array, IRLSResult]:
    """Return the refined S-coefficients of a batch, and the M-estimates that start from them."""
    batch_size = max(len(data.y), len(data.counts))
    betas, scales = np.tile(beta, (batch_size, 1)), np.full(batch_size, scale)
    if s_config is not None:
        # The scale is stationary in the coefficients, so its error is quadratic in theirs.
        betas, scales, *_ = run_irls(*data, betas, scales, s_config, _MAX_ITER, tol**0.5 / 10)
    m_config = IRLSConfig(BISQUARE, tuning, FIXED_SCALE)
    return betas, run_irls(*data, betas, scales, m_config, _MAX_ITER, tol)


def fit_mm(problem: RegressionProblem, tuning: float = MM_TUNING) -> RegressionSolution:
    """Fit the MM-estimator. A known sigma replaces the S-scale."""
    check_positive("tuning", tuning)
    s_config = None
    if problem.known_values is not None:
        beta, scale = compute_s_estimate(problem.search_sample, problem.design.sparse)[0], 1.0
    else:
        start = find_linear_start(problem)
        if start.exact_fit_mask is not None:
            return ExactSolution(problem, start.beta, start.exact_fit_mask)
        beta, scale = start.beta, start.scale
        if start.dithered:
            # The S-estimate depends on one set of dither offsets, and includes their variance.
            data = make_linear_batch(problem, None, None)
            efficient_beta = _run_mm_steps(data, beta, scale, None, tuning, 1e-3)[1].beta
            scale = float(compute_rounded_scale(data, efficient_beta, start.rounding_step)[0])
        elif not start.tied:
            # The lmrob scale tolerates one outlier fewer than the maximal-breakdown scale.
            lmrob_scale = compute_s_scale(problem.search_sample, beta, scale)
            has_broken_down = bool(lmrob_scale > _BREAKDOWN_SCALE_RATIO * scale)
            s_config = S_ESTIMATOR_CONFIG._replace(maximal_breakdown=has_broken_down)
    data = make_linear_batch(problem, None, None)
    s_betas, result = _run_mm_steps(data, beta, scale, s_config, tuning, 1e-9)
    return MMSolution(problem, s_betas[0], result, s_config, tuning)
