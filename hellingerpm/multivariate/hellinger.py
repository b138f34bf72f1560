"""The Hellinger fit of a multivariate normal, by the pooled density of Mahalanobis distances."""

from functools import cached_property
from typing import Any

import numpy as np
from scipy.special import chdtri

from hellingerpm.estimation.kde import MAX_BANDWIDTH
from hellingerpm.estimation.marginal_density import MIN_BANDWIDTH
from hellingerpm.estimation.optimizer import OptimizerOptions, OptimizerResult, maximize_objective
from hellingerpm.estimation.options import REFIT_TOL, HellingerOptions
from hellingerpm.estimation.pooled_density import PooledDensity, build_pooled_density
from hellingerpm.inference.solution import (
    OUTLIER_WEIGHT,
    SECONDARY_MODE_AFFINITY_RATIO,
    OptimizerPath,
    SecondaryMode,
)
from hellingerpm.multivariate.objective import MultivariateObjective, pack_moments, unpack_moments
from hellingerpm.multivariate.problem import AffineFrame, MultivariateProblem
from hellingerpm.multivariate.sandwich import RadialSandwich, compute_radial_sandwich
from hellingerpm.multivariate.solution import (
    MultivariateSolution,
    apply_bessel_correction,
    fit_selected_moments,
)
from hellingerpm.multivariate.start import MultivariateStart, find_mcd_start, read_start
from hellingerpm.numerics.compilation import Array

# A row belongs to an exact fit if its distance has at least this chi-squared tail probability.
_EXACT_FIT_TAIL_PROBABILITY = 1e-6
# A secondary mode is searched for only if at least this fraction of observations are outliers.
_MIN_SECONDARY_MODE_FRACTION = 0.25
# A secondary mode must reject the fitted mean at this significance level.
_SEPARATION_LEVEL = 0.05
_REFIT_MAX_ITER = 200


def fit_multivariate(problem: MultivariateProblem, **keywords: Any) -> MultivariateSolution:
    """Solve the weighted-likelihood equations. `keywords` are fields of `HellingerOptions`."""
    options = HellingerOptions(**keywords)
    if options.density not in (None, "pooled"):
        raise ValueError(f"family='mvnormal' has only density='pooled'; got {options.density!r}.")
    if options.start is not None:
        return _fit_from_start(problem, read_start(options.start, problem.column_count), options)
    start = find_mcd_start(problem, slice(None))
    solution: MultivariateSolution
    if start.is_singular:
        max_distance = np.sqrt(chdtri(problem.column_count, _EXACT_FIT_TAIL_PROBABILITY))
        in_hyperplane = start.frame.compute_distances(problem.data) < max_distance
        solution = fit_selected_moments(problem, in_hyperplane, exact_fit=True)
    else:
        solution = _fit_from_start(problem, start, options)
    # The fit can converge to a concentrated minority, such as mean-imputed rows. It then rejects
    # the majority, which is fitted separately.
    outliers, half_count = _find_outliers(solution), problem.observation_count / 2
    if problem.counts @ outliers > half_count:
        alternative = _fit_subset(problem, outliers, options)
        if alternative and problem.counts @ _find_outliers(alternative) < half_count:
            return alternative
    return solution


def _find_outliers(solution: MultivariateSolution) -> Array:
    """Return the mask of the rows whose weight is below `OUTLIER_WEIGHT`, or NaN."""
    return ~(solution.compute_weights() >= OUTLIER_WEIGHT)


def _fit_from_start(
    problem: MultivariateProblem, start: MultivariateStart, options: HellingerOptions
) -> RadialSolution:
    """Run the optimizer in the coordinates of `start.frame`."""
    objective = MultivariateObjective(
        start.frame.to_points(problem.data)[None],
        problem.counts[None],
        _build_density(problem.observation_count, options),
        start.excluded,
        problem.compute_rounding_ridge(start.frame),
    )
    result = maximize_objective(
        objective,
        _make_standard_theta(problem.column_count),
        options.build_optimizer_options(problem.observation_count),
    )
    return RadialSolution(problem, start.frame, options, objective, result)


def _fit_subset(
    problem: MultivariateProblem, mask: Array, options: HellingerOptions
) -> RadialSolution | None:
    """Return the fit that gives zero weight to the rows outside `mask`, or None if it fails."""
    if problem.counts @ mask < 2 * problem.column_count + 2:
        return None
    start = find_mcd_start(problem, np.flatnonzero(mask))
    if start.is_singular:
        return None
    excluded = ~mask[None] if start.excluded is None else start.excluded | ~mask
    solution = _fit_from_start(problem, start._replace(excluded=excluded), options)
    return solution if solution.converged else None


def _build_density(observation_count: float, options: HellingerOptions) -> PooledDensity:
    bandwidth = options.bandwidth
    if bandwidth is not None:
        bandwidth = min(max(float(bandwidth), MIN_BANDWIDTH), MAX_BANDWIDTH)
    return build_pooled_density(
        observation_count, 0, bandwidth, options.kernel, options.smooth_model, narrow_model=False
    )


def _make_standard_theta(column_count: int) -> Array:
    """Return `theta` of the standard normal distribution, as a batch of size one."""
    return pack_moments(np.eye(column_count + 1)[None])


class RadialSolution(MultivariateSolution):
    """A weighted mean and covariance, whose weights depend on its own Mahalanobis distances.

    `objective` is in the coordinates of `start_frame`, and was last evaluated at the estimate.
    """

    def __init__(
        self,
        problem: MultivariateProblem,
        start_frame: AffineFrame,
        options: HellingerOptions,
        objective: MultivariateObjective,
        optimizer_result: OptimizerResult,
    ) -> None:
        self.problem, self.start_frame, self.options = problem, start_frame, options
        self.objective, self.optimizer_result = objective, optimizer_result
        self.converged = bool(optimizer_result.converged[0])
        self.n_iter = int(optimizer_result.n_iter[0])
        self.total_weight = max(float(objective.weighted_counts.sum()), 2.0)
        super().__init__(problem, self._to_reported(optimizer_result.theta)[0])

    def _to_moments(self, theta: Array) -> Array:
        """Return the moment matrices of `theta`, without the ridge that models rounding."""
        moments = unpack_moments(theta, self.problem.column_count)
        return moments if self.objective.ridge is None else moments - self.objective.ridge

    def _to_reported(self, theta: Array) -> Array:
        values = self.start_frame.to_reported(self._to_moments(theta))
        return apply_bessel_correction(values, self.problem.column_count, self.total_weight)

    @cached_property
    def fitted_frame(self) -> AffineFrame:
        """The frame of the fit, or of its start if the covariance is not positive definite."""
        try:
            factor = np.linalg.cholesky(self._to_moments(self.optimizer_result.theta)[0])
        except np.linalg.LinAlgError:
            return self.start_frame
        bessel_factor = np.sqrt(self.total_weight / (self.total_weight - 1))
        return self.start_frame.compose(factor[1:, 0], bessel_factor * factor[1:, 1:])

    def compute_weights(self) -> Array:
        """Return each row's Hellinger weight."""
        return self.objective.weights[0]

    def compute_affinity(self) -> float:
        """Return the affinity between the distances' quantile residuals and the standard normal."""
        return min(float(self.optimizer_result.affinity[0]), 1.0)

    def get_path(self) -> OptimizerPath:
        """Return the optimizer's iterates."""
        thetas, affinity, step_lengths = map(np.array, zip(*self.optimizer_result.path))
        return OptimizerPath(self._to_reported(thetas), affinity, step_lengths)

    @cached_property
    def _sandwich(self) -> RadialSandwich:
        return compute_radial_sandwich(self.problem, self.objective, self.mean, self.cov)

    def compute_covariance(self) -> Array:
        """Return the sandwich covariance."""
        return self._sandwich.compute_covariance()

    def compute_variances(self) -> Array:
        """Return the diagonal of the sandwich covariance."""
        return self._sandwich.compute_variances()

    def compute_degrees_of_freedom(self) -> Array | float:
        """Return Satterthwaite's degrees of freedom."""
        return self._sandwich.compute_degrees_of_freedom() if self.converged else np.inf

    def _maximize_batch(
        self, objective: MultivariateObjective, theta: Array, batch_size: int
    ) -> OptimizerResult:
        tol = max(REFIT_TOL, self.options.tol or 0)
        options = OptimizerOptions(tol=tol, max_iter=_REFIT_MAX_ITER)
        return maximize_objective(objective, np.tile(theta, (batch_size, 1)), options)

    def refit_weighted(self, counts: Array) -> Array:
        """Refit from this estimate and from the secondary mode, and keep the higher affinity."""
        values = np.full((len(counts), self.values.size), np.nan)
        best_affinity = np.zeros(len(counts))
        for mode in filter(None, (self, self._secondary_solution)):
            original = mode.objective
            objective = MultivariateObjective(
                original.points, counts, original.density, original.excluded, original.ridge
            )
            result = self._maximize_batch(objective, mode.optimizer_result.theta, len(counts))
            is_better = result.converged & (result.affinity > best_affinity)
            values[is_better] = mode._to_reported(result.theta)[is_better]
            best_affinity[is_better] = result.affinity[is_better]
        return values

    def refit_normal(self, points: Array) -> Array:
        """Refit each sample, starting from the distribution that it was drawn from."""
        column_count, row_count = self.problem.column_count, points.shape[2]
        density = _build_density(float(row_count), self.options)
        objective = MultivariateObjective(points, np.ones((1, row_count)), density, None, None)
        result = self._maximize_batch(objective, _make_standard_theta(column_count), len(points))
        values = self.fitted_frame.to_reported(unpack_moments(result.theta, column_count))
        values = apply_bessel_correction(values, column_count, float(row_count))
        return np.where(result.converged[:, None], values, np.nan)

    def find_secondary_mode(self) -> SecondaryMode | None:
        """Return the fit of the outliers, if it is separate and its affinity is close to this."""
        secondary = self._secondary_solution
        if secondary is None:
            return None
        return SecondaryMode(secondary.values, secondary.compute_affinity())

    @cached_property
    def _secondary_solution(self) -> RadialSolution | None:
        problem, outliers = self.problem, _find_outliers(self)
        if self.counts @ outliers < _MIN_SECONDARY_MODE_FRACTION * problem.observation_count:
            return None
        if (candidate := _fit_subset(problem, outliers, self.options)) is None:
            return None
        # Diffuse outliers also fit a normal with large variance, but it covers this fit's mean.
        squared_distance = candidate.fitted_frame.compute_distances(self.mean[None])[0] ** 2
        is_separate = squared_distance > chdtri(problem.column_count, _SEPARATION_LEVEL)
        min_affinity = SECONDARY_MODE_AFFINITY_RATIO * self.compute_affinity()
        return candidate if is_separate and candidate.compute_affinity() >= min_affinity else None
