"""Estimators built on order statistics: L1, the median and the trimmed mean."""

from dataclasses import dataclass
from numbers import Real

import numpy as np

from hellingerpm.classical.baseline import (
    BaselineEstimate,
    BaselineEstimator,
    BaselineSolution,
    LinearBatch,
    compute_log_mad_influence,
    compute_mad_scale,
    fit_baseline,
)
from hellingerpm.numerics.compilation import Array
from hellingerpm.numerics.order_statistics import compute_order_statistic, compute_trimmed_means
from hellingerpm.regression.problem import RegressionProblem
from hellingerpm.regression.solutions.base import RegressionSolution
from hellingerpm.regression.solutions.sandwich import compute_row_sandwich
from hellingerpm.robust.l1 import solve_least_absolute


class L1Estimator(BaselineEstimator):
    """Least absolute deviations."""

    def fit(self, data: LinearBatch) -> BaselineEstimate:
        """Solve without an initial estimate."""
        return self._solve(data, None)

    def refit(self, data: LinearBatch, previous: BaselineEstimate) -> BaselineEstimate:
        """Solve from the previous estimate."""
        return self._solve(data, previous.beta)

    def _solve(self, data: LinearBatch, start: Array | None) -> BaselineEstimate:
        beta, n_iter, converged = solve_least_absolute(*data, start)
        return BaselineEstimate(beta, compute_mad_scale(data, beta), n_iter, converged)


@dataclass(frozen=True)
class TrimmedMean(BaselineEstimator):
    """The mean after removing ``floor(trim * n)`` values from each tail.

    With a `trim` of one half it is the median.
    """

    trim: float
    tolerates_ties = True

    def fit(self, data: LinearBatch) -> BaselineEstimate:
        """Average the middle of the ordered values."""
        trim_count = self._count_trimmed(round(data.counts[0].sum()))
        beta = compute_trimmed_means(data.y, data.counts, trim_count)[:, None] / data.columns[0, 0]
        batch_size = len(beta)
        return BaselineEstimate(
            beta,
            compute_mad_scale(data, beta),
            np.zeros(batch_size),
            np.ones(batch_size, dtype=bool),
        )

    def refit(self, data: LinearBatch, previous: BaselineEstimate) -> BaselineEstimate:
        """Fit without using `previous`, since the estimate has a closed form."""
        return self.fit(data)

    def compute_covariance(self, solution: BaselineSolution) -> tuple[Array, Array] | None:
        """Return the winsorized variance, or None if too few values are retained."""
        observation_count, counts = solution.problem.observation_count, solution.counts
        trim_count = self._count_trimmed(observation_count)
        retained_count = observation_count - 2 * trim_count
        if retained_count < max(observation_count / 4, 3):
            return None
        values, workspace = solution.compute_standardized_residuals(), np.empty((2, counts.size))
        bounds = (
            compute_order_statistic(values, counts, rank, False, False, workspace)
            for rank in (trim_count + 1, observation_count - trim_count)
        )
        values = values.clip(*bounds) * solution.scale / solution.problem.linearized[0][0, 0]
        # With the sandwich's factor n / (n - 1), this gives Tukey and McLaughlin's variance.
        influence = (values - counts @ values / observation_count) * np.sqrt(
            (1 - 1 / observation_count) / (retained_count * (retained_count - 1))
        )
        scale = compute_log_mad_influence(solution)
        covariance, degrees_of_freedom = compute_row_sandwich(
            solution.problem,
            influence[None] if scale is None else np.stack([influence, scale.influence]),
        )
        degrees_of_freedom[0] = min(degrees_of_freedom[0], retained_count - 1)
        return covariance, degrees_of_freedom

    def _count_trimmed(self, observation_count: float) -> float:
        return (
            observation_count / 2
            if self.trim == 0.5
            else float(np.floor(self.trim * observation_count + 1e-9))
        )


def fit_l1(problem: RegressionProblem) -> RegressionSolution:
    """Minimize the sum of absolute residuals, each divided by its sigma if that is known."""
    is_univariate = problem.identically_distributed
    return fit_baseline(problem, TrimmedMean(0.5) if is_univariate else L1Estimator())


def fit_median(problem: RegressionProblem) -> RegressionSolution:
    """Return the median and the MAD of a sample, or the median regression, which is L1."""
    return fit_l1(problem)


def fit_trimmed(problem: RegressionProblem, trim: float = 0.1) -> RegressionSolution:
    """Return the trimmed mean of a sample."""
    if isinstance(trim, bool) or not isinstance(trim, Real):
        raise TypeError(f"trim must be a number; got {trim!r}.")
    if not 0 <= float(trim) < 0.5:
        raise ValueError(f"trim, the fraction per tail, must be in [0, 0.5); got {trim}.")
    if not problem.identically_distributed:
        raise ValueError(
            'method="trimmed" needs identically distributed rows, as in a sample or "y ~ 1" '
            'with one sigma. For a regression use method="lts".'
        )
    return fit_baseline(problem, TrimmedMean(float(trim)))
