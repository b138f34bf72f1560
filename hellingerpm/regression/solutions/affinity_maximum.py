"""The base of Hellinger solutions: the optimizer's result, secondary modes and refits."""

from abc import abstractmethod
from functools import cached_property

import numpy as np

from hellingerpm.estimation.kde import MAX_BANDWIDTH
from hellingerpm.estimation.marginal_density import MIN_BANDWIDTH
from hellingerpm.estimation.optimizer import OptimizerOptions, OptimizerResult
from hellingerpm.estimation.options import REFIT_TOL, HellingerOptions
from hellingerpm.inference.solution import (
    OUTLIER_WEIGHT,
    SECONDARY_MODE_AFFINITY_RATIO,
    OptimizerPath,
    SecondaryMode,
)
from hellingerpm.numerics.compilation import Array
from hellingerpm.regression.objectives.pseudo_likelihood import PseudoLikelihood
from hellingerpm.regression.problem import RegressionProblem
from hellingerpm.regression.solutions.base import RegressionSolution

# Far from all the data the affinity is below this, and its gradient vanishes without a maximum.
_MIN_AFFINITY = 1e-6


class AffinitySolution(RegressionSolution):
    """A maximum of an affinity.

    Attributes
    ----------
    maximum
        The optimizer's last iterate. `theta` is this plus `bias_correction`.
    """

    def __init__(
        self, problem: RegressionProblem, result: OptimizerResult, options: HellingerOptions
    ) -> None:
        self.problem, self.optimizer_result, self.options = problem, result, options
        self.maximum = result.theta[0]
        self.converged, self.n_iter = bool(result.converged[0]), int(result.n_iter[0])
        self.converged &= bool(result.affinity[0] > _MIN_AFFINITY)
        super().__init__(problem, self.maximum + self.bias_correction)
        self.converged &= bool(np.isfinite(self.theta).all())

    @cached_property
    def bias_correction(self) -> Array:
        """The small-sample bias correction that is added to `maximum`."""
        return np.zeros(self.maximum.size)

    @abstractmethod
    def maximize_batch(
        self,
        problem: RegressionProblem,
        y: Array | None,
        counts: Array | None,
        options: OptimizerOptions,
    ) -> OptimizerResult:
        """Maximize the objective from `maximum`, for each row of `y` or of `counts`."""

    @abstractmethod
    def fit_from_rows(self, rows: Array) -> AffinitySolution | None:
        """Fit all rows from a start estimated on `rows`; return None if they give no start."""

    @abstractmethod
    def build_pseudo_likelihood(self) -> PseudoLikelihood:
        """Return the pseudo-likelihood whose mode is this fit."""

    def refit(self, problem: RegressionProblem, y: Array | None, counts: Array | None) -> Array:
        """Refit from this maximum and from the secondary mode, and keep the higher affinity."""
        options = OptimizerOptions(tol=max(REFIT_TOL, self.options.tol or 0), max_iter=200)
        theta, best_affinity = np.array(np.nan), np.array(_MIN_AFFINITY)
        for solution in filter(None, (self, self._secondary_solution)):
            result = solution.maximize_batch(problem, y, counts, options)
            is_higher = result.converged & (result.affinity > best_affinity)
            theta = np.where(is_higher[:, None], result.theta + solution.bias_correction, theta)
            best_affinity = np.where(is_higher, result.affinity, best_affinity)
        return theta

    def compute_affinity(self) -> float:
        """Return the affinity at the maximum."""
        return min(float(self.optimizer_result.affinity[0]), 1.0)

    def get_path(self) -> OptimizerPath:
        """Return the optimizer's iterates."""
        thetas, affinity, step_lengths = map(np.array, zip(*self.optimizer_result.path))
        return OptimizerPath(
            self.problem.to_reported(thetas + self.bias_correction), affinity, step_lengths
        )

    def find_secondary_mode(self) -> SecondaryMode | None:
        """Return a local maximum that fits the outliers, if its affinity is nearly as high."""
        return (
            None
            if self._secondary_solution is None
            else SecondaryMode(
                self._secondary_solution.values, self._secondary_solution.compute_affinity()
            )
        )

    @cached_property
    def _secondary_solution(self) -> AffinitySolution | None:
        rejected = np.flatnonzero(self.compute_weights() < OUTLIER_WEIGHT)
        min_rejected_count = max(
            0.25 * self.problem.observation_count, self.problem.column_count + 2
        )
        if self.counts[rejected].sum() < min_rejected_count:
            return None
        candidate = self.fit_from_rows(rejected)
        if candidate is None or not candidate.converged:
            return None
        overlap = (
            self.counts
            @ (candidate.compute_weights() * self.compute_weights())
            / (self.counts @ self.compute_weights())
        )
        return (
            candidate
            if overlap < 0.5
            and candidate.compute_affinity()
            >= SECONDARY_MODE_AFFINITY_RATIO * self.compute_affinity()
            else None
        )


def compute_working_bandwidth(
    problem: RegressionProblem, theta: Array, options: HellingerOptions
) -> float | None:
    """Return `options.bandwidth` in quantile-residual units at `theta`, or None if unset."""
    bandwidth = options.bandwidth
    if bandwidth is None:
        return None
    if problem.family.is_normal:
        sigma = (
            np.exp(theta[-1]) if problem.known_values is None else np.median(problem.known_values)
        )
        bandwidth = float(bandwidth / (problem.response_scale * sigma))
    return float(np.clip(np.nan_to_num(bandwidth, nan=1.0), MIN_BANDWIDTH, MAX_BANDWIDTH))
