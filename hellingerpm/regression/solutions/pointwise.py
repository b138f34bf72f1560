"""The Hellinger fit with one kernel at each observation."""

from dataclasses import replace
from functools import cached_property

import numpy as np
from scipy.linalg import block_diag

from hellingerpm.estimation.affinity import (
    compute_pointwise_coefficient,
    compute_pointwise_multiplier,
    evaluate_affinity,
)
from hellingerpm.estimation.optimizer import OptimizerOptions, OptimizerResult, maximize_objective
from hellingerpm.estimation.options import HellingerOptions
from hellingerpm.families.builtin import KNOWN_NORMAL
from hellingerpm.inference.pseudo_likelihood import build_pointwise_terms
from hellingerpm.inference.sandwich import SandwichEstimate
from hellingerpm.numerics.compilation import Array
from hellingerpm.numerics.linalg import compute_weighted_grams, invert_symmetric
from hellingerpm.regression.objectives.pseudo_likelihood import (
    PseudoLikelihood,
    compute_row_fractions,
    get_row_data,
)
from hellingerpm.regression.objectives.row_objective import PointwiseObjective
from hellingerpm.regression.problem import RegressionProblem
from hellingerpm.regression.solutions.affinity_maximum import AffinitySolution
from hellingerpm.regression.solutions.sandwich import (
    compute_mad_influence,
    compute_row_sandwich,
    compute_score_sandwich,
    requires_sandwich,
)
from hellingerpm.robust.irls import BISQUARE, FIXED_SCALE, IRLSConfig
from hellingerpm.robust.m_scale import compute_m_scale, compute_truncated_scale
from hellingerpm.robust.s_estimator import compute_s_estimate
from hellingerpm.robust.small_levels import refit_small_levels
from hellingerpm.robust.subset_search import search_subsets

# At this tuning constant the bisquare loss approximates one minus a term of the affinity.
_SEARCH_CONFIG = IRLSConfig(BISQUARE, 3.6, FIXED_SCALE)


class PointwiseSolution(AffinitySolution):
    """The maximum of the pointwise affinity.

    Attributes
    ----------
    scale
        The fixed robust scale, or None if the noise is known.
    noise, relative_bandwidth
        Each row's standard deviation, and its bandwidth in units of that.
    smoothed_problem
        The problem whose known variances include the kernel's.
    """

    has_model_covariance = True

    def __init__(
        self,
        problem: RegressionProblem,
        objective: PointwiseObjective,
        result: OptimizerResult,
        options: HellingerOptions,
        scale: float | None,
    ) -> None:
        self.objective, self.smoothed_problem, self.scale = objective, objective.problem, scale
        self.noise, bandwidth = _get_noise_and_bandwidth(problem, options, scale)
        self.relative_bandwidth = bandwidth / self.noise
        super().__init__(problem, _append_log_scale(result, scale), options)

    def maximize_batch(
        self,
        problem: RegressionProblem,
        y: Array | None,
        counts: Array | None,
        options: OptimizerOptions,
    ) -> OptimizerResult:
        """Maximize the objective from `maximum`, for each row of `y` or of `counts`."""
        smoothed_problem = self.smoothed_problem
        if problem is not self.problem:
            smoothed_problem = smoothed_problem.take_rows(self.repeated_rows, problem.counts)
        batch_size = max(len(values) for values in (y, counts) if values is not None)
        objective = PointwiseObjective(smoothed_problem, batch_size, y, counts)
        starts = np.tile(self.maximum[: problem.column_count], (batch_size, 1))
        result = _append_log_scale(maximize_objective(objective, starts, options), self.scale)
        if self.scale is not None:
            result.theta[:, -1] += self._compute_log_scale_ratios(problem, result.theta, y, counts)
        return result

    def _compute_log_scale_ratios(
        self, problem: RegressionProblem, theta: Array, y: Array | None, counts: Array | None
    ) -> Array:
        """Return the log ratio of each refit's M-scale to this fit's."""
        target_sum = (problem.observation_count - problem.column_count) / 2
        fitted = problem.compute_point(np.vstack([self.maximum, theta]))[0]
        reference_scale = compute_m_scale(
            problem.y - fitted[0], problem.counts, target_sum, self.scale, 1e-6
        )
        residuals = (problem.y if y is None else y) - fitted[1:]
        row_counts = np.broadcast_to(problem.counts if counts is None else counts, residuals.shape)
        return np.log(
            [
                compute_m_scale(residual_row, count_row.copy(), target_sum, reference_scale, 1e-6)
                / reference_scale
                for residual_row, count_row in zip(residuals, row_counts)
            ]
        )

    def fit_from_rows(self, rows: Array) -> AffinitySolution | None:
        """Fit all rows from a start estimated on `rows`."""
        subproblem = self.smoothed_problem.take_rows(rows, self.counts[rows])
        starts = search_subsets(subproblem.search_sample, _SEARCH_CONFIG).beta[:1]
        return fit_pointwise(self.problem, self.options, starts, self.scale)

    def compute_weights(self) -> Array:
        """Return each row's term of the affinity, which is 1 at a zero residual."""
        return np.minimum(self.objective.weights[0], 1.0)

    def compute_affinity(self) -> float:
        """Return the mean affinity between each row's kernel and its model."""
        ratio = self.relative_bandwidth
        overlap = np.sqrt(2 * ratio / (1 + ratio**2)) * self.compute_weights()
        return float(overlap @ self.counts / self.problem.observation_count)

    def _compute_precision(self) -> Array:
        """Return the inverse covariance under the model, counting only the inliers."""
        ratio = self.relative_bandwidth
        variance_ratio = 2 * (1 + ratio**2)
        efficiency = (
            compute_pointwise_multiplier(ratio)
            / variance_ratio
            * (variance_ratio / (variance_ratio + 1)) ** 1.5
        )
        inlier_weights = np.minimum(self.compute_weights() * 2, 1.0) * self.counts
        return compute_weighted_grams(
            self.problem.columns, (efficiency * inlier_weights / self.noise**2)[None]
        )[0]

    @cached_property
    def noise_ratio(self) -> float:
        """The robust residual scale divided by the known sigma if significantly above 1; else 1."""
        problem, degrees_of_freedom = (
            self.problem,
            self.problem.observation_count - self.problem.column_count,
        )
        if self.scale is not None or degrees_of_freedom < 8:
            return 1.0
        residuals = ((problem.y - self.maximum @ problem.columns) / self.noise).clip(-1e50, 1e50)
        scale = compute_m_scale(residuals, self.counts, degrees_of_freedom / 2, 1.0, 1e-3)
        # Outliers bias an M-scale more than a low quantile. The 0.3 quantile of |N(0, 1)| is 1 /
        # 2.6.
        low_quantile = np.quantile(
            np.abs(residuals), 0.3, weights=self.counts, method="inverted_cdf"
        )
        scale = compute_truncated_scale(
            residuals, self.counts, max(min(scale, 2.6 * low_quantile), 1.0)
        )
        return scale if scale > np.exp(0.05 + 1.7 / np.sqrt(degrees_of_freedom)) else 1.0

    def _compute_variance_inflation(self) -> float:
        """Return the estimator's asymptotic variance at `noise_ratio` divided by that at 1."""
        variance_ratio = 2 * (1 + np.median(self.relative_bandwidth) ** 2)
        stated, actual = (
            ratio * (1 + ratio / variance_ratio) ** 3 / (1 + 2 * ratio / variance_ratio) ** 1.5
            for ratio in (1.0, self.noise_ratio**2)
        )
        return float(actual / stated)

    @cached_property
    def _sandwich(self) -> SandwichEstimate:
        """The coefficients' sandwich, for dependent or sampled rows."""
        coefficient = self.objective.coefficient
        noise_fraction = self.noise_ratio**2 / (1 + np.median(self.relative_bandwidth) ** 2)
        return compute_score_sandwich(
            self.smoothed_problem,
            self.maximum[: self.problem.column_count],
            lambda _, logp: (evaluate_affinity(coefficient, logp)[0],) * 2,
            spacing=1e-4,
            # The variance of the weighted score over the weighted information, for normal errors.
            inflation=noise_fraction
            * (1 + noise_fraction / 2) ** 0.5
            / (1 + noise_fraction) ** 1.5,
        )

    def compute_working_covariance(self) -> Array:
        """Return the covariance under the stated noise or the robust scale, or the sandwich."""
        problem = self.problem
        # The M-scale's variance at the normal is 0.93 over the number of rows.
        scale_variance = 0.93 / max(problem.observation_count - problem.column_count, 1)
        if requires_sandwich(problem):
            covariance = self._sandwich.covariance
            residuals = (problem.y - problem.compute_point(self.maximum[None])[0][0]) / self.noise
            influence = compute_mad_influence(problem, residuals, scale_variance)
            scale_variance = compute_row_sandwich(problem, influence[None]).covariance.item()
        else:
            covariance = invert_symmetric(self._compute_precision())
            covariance *= self._compute_variance_inflation()
        return covariance if self.scale is None else block_diag(covariance, scale_variance)

    def compute_degrees_of_freedom(self) -> Array | float:
        """Return infinity if the noise is known and the covariance is the model's."""
        if requires_sandwich(self.problem) and self.converged:
            return np.resize(self._sandwich.degrees_of_freedom, self.theta.size)
        return (
            np.inf
            if self.scale is None
            else max((self.problem.observation_count - self.problem.column_count) / 2, 1)
        )

    def list_notes(self) -> list[str]:
        """Warn if the stated noise is too small for most rows."""
        if self.noise_ratio > 1:
            return [
                f"sigma looks too small: the rows scatter {self.noise_ratio:.1f} times as much. "
                "Intervals allow for that, but a fit without sigma would be more precise."
            ]
        if (
            self.scale is None
            and self.compute_weights() @ self.counts < 0.4 * self.problem.observation_count
        ):
            return ["Most rows are far from the fit: sigma looks too small for these data."]
        return []

    def build_pseudo_likelihood(self) -> PseudoLikelihood:
        """Return the affinity's terms, scaled so that their curvature equals the score variance."""
        smoothed_problem, weights = self.smoothed_problem, self.compute_weights()
        assert smoothed_problem.known_values is not None
        precision, variance_ratio = self._compute_precision(), 1 + self.relative_bandwidth**2
        information = weights * self.counts / smoothed_problem.known_values**2
        fisher = compute_weighted_grams(smoothed_problem.columns, information[None])[0]
        fractions = compute_row_fractions(
            smoothed_problem, self.theta, weights, fisher, 1 / np.median(variance_ratio)
        )
        rows = np.flatnonzero(weights > 1e-100)
        bounded_weights = (
            compute_pointwise_multiplier(self.relative_bandwidth)
            * compute_pointwise_coefficient(smoothed_problem.known_values)
            * (1 - fractions)
        )
        data = get_row_data(smoothed_problem, rows) | {
            "bounded_weights": (bounded_weights * self.counts)[rows],
            "log_likelihood_weights": (variance_ratio * weights * fractions * self.counts)[rows],
        }
        mean_fraction = float(np.average(fractions, weights=weights * self.counts))
        return PseudoLikelihood(
            smoothed_problem,
            build_pointwise_terms,
            data,
            rows,
            mean_fraction,
            self.theta,
            precision,
        )


def fit_pointwise(
    problem: RegressionProblem,
    options: HellingerOptions,
    starts: Array | None = None,
    scale: float | None = None,
) -> PointwiseSolution:
    """Maximize the pointwise affinity, at the known noise or at a fixed robust `scale`.

    `starts` defaults to the results of a subset search. They are compared on the pilot sample,
    and the one that reaches the highest affinity is optimized on all rows.
    """
    noise, bandwidth = _get_noise_and_bandwidth(problem, options, scale)
    smoothed_problem = replace(
        problem, family=KNOWN_NORMAL, known_values=np.hypot(noise, bandwidth)
    )
    optimizer_options = options.build_optimizer_options(
        problem.observation_count, np.finfo(float).eps / noise.min()
    )
    if starts is None:
        starts = _search_starts(smoothed_problem)
    if len(starts) > 1:
        pilot = PointwiseObjective(smoothed_problem.pilot, len(starts))
        pilot_result = maximize_objective(pilot, starts, OptimizerOptions(tol=1e-2, max_iter=100))
        starts = starts[[np.nan_to_num(pilot_result.affinity).argmax()]]
    objective = PointwiseObjective(smoothed_problem)
    result = maximize_objective(objective, starts, optimizer_options)
    return PointwiseSolution(problem, objective, result, options, scale)


def _get_noise_and_bandwidth(
    problem: RegressionProblem, options: HellingerOptions, scale: float | None
) -> tuple[Array, Array | float]:
    noise = np.full(problem.y.size, scale) if problem.known_values is None else problem.known_values
    return noise, noise if options.bandwidth is None else options.bandwidth / problem.response_scale


def _search_starts(problem: RegressionProblem) -> Array:
    sample = problem.search_sample
    candidates = search_subsets(sample, _SEARCH_CONFIG).beta
    candidates[0] = refit_small_levels(sample, candidates[0], 2.0)
    return np.vstack([candidates, compute_s_estimate(sample, problem.design.sparse)[0]])


def _append_log_scale(result: OptimizerResult, scale: float | None) -> OptimizerResult:
    if scale is None:
        return result
    log_scale = np.log(scale)
    theta = np.column_stack([result.theta, np.full(len(result.theta), log_scale)])
    path = tuple((np.r_[beta, log_scale], *rest) for beta, *rest in result.path)
    return replace(result, theta=theta, path=path)  # type: ignore[arg-type]
