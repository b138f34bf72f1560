"""The Hellinger fit of a sample, with the marginal density."""

from functools import cached_property, partial

import numpy as np

from hellingerpm.estimation.affinity import compute_marginal_log_likelihood
from hellingerpm.estimation.kde import interpolate_at_points
from hellingerpm.estimation.optimizer import OptimizerOptions, OptimizerResult, maximize_objective
from hellingerpm.estimation.options import HellingerOptions
from hellingerpm.inference.pseudo_likelihood import build_marginal_terms
from hellingerpm.inference.sandwich import RowTerms, SandwichEstimate, compute_sandwich
from hellingerpm.numerics.compilation import Array
from hellingerpm.numerics.linalg import invert_symmetric
from hellingerpm.regression.objectives.marginal import (
    AdaptiveMarginalObjective,
    MarginalObjective,
    compute_sample_point,
)
from hellingerpm.regression.objectives.pseudo_likelihood import (
    PseudoLikelihood,
    compute_row_fractions,
    get_row_data,
)
from hellingerpm.regression.problem import RegressionProblem
from hellingerpm.regression.solutions.affinity_maximum import (
    AffinitySolution,
)
from hellingerpm.regression.solutions.marginal_grid import MarginalGridFactory
from hellingerpm.regression.solutions.sandwich import requires_sandwich
from hellingerpm.regression.starts.family import (
    FamilyStart,
    find_shortest_half_start,
    find_start_from_rows,
)

# From this sample size on, the estimate from relative frequencies gets a one-step correction.
_MIN_COUNT_FOR_BIAS_CORRECTION = 100
# Smaller log-likelihood weights are omitted, so a large sample has only the grid as nodes.
_MIN_LOG_LIKELIHOOD_WEIGHT = 1e-3


class MarginalSolution(AffinitySolution):
    """Beran's estimator for continuous samples, and Simpson's for counts."""

    def __init__(
        self,
        factory: MarginalGridFactory,
        objective: AdaptiveMarginalObjective,
        result: OptimizerResult,
    ) -> None:
        self.factory, self.objective = factory, objective
        self.start, self.smoothed = factory.start, factory.smoothed
        super().__init__(factory.problem, result, factory.options)

    def compute_central_range(self) -> float:
        """Return the distance between the fitted quantiles at normal scores -1 and 1."""
        family, normal_scores = self.problem.family, np.array([[-1.0, 1.0]])
        point = family.broadcast_point(
            compute_sample_point(self.problem, self.maximum[None]), normal_scores.shape
        )
        low, high = family.compute_quantiles(normal_scores, point)[0].tolist()
        return high - low if np.isfinite([low, high]).all() else np.inf

    def maximize_batch(
        self,
        problem: RegressionProblem,
        y: Array | None,
        counts: Array | None,
        options: OptimizerOptions,
    ) -> OptimizerResult:
        """Maximize from `maximum` on the fixed grid, for each row of `y` or of `counts`."""
        grid = self.objective.grid
        positions = self.objective.positions if y is None else grid.compute_positions(y)
        histogram = grid.compute_histogram(
            positions, problem.counts[None] if counts is None else counts
        )
        objective = MarginalObjective(problem, grid, histogram)
        return maximize_objective(objective, np.tile(self.maximum, (len(histogram), 1)), options)

    def fit_from_rows(self, rows: Array) -> AffinitySolution | None:
        """Fit all rows from a start estimated on `rows`."""
        theta = find_start_from_rows(self.problem, rows)
        if theta is None:
            return None
        return fit_marginal(self.problem, self.start._replace(theta=theta), self.options)

    @cached_property
    def _smoothed_model(self) -> tuple[Array, Array]:
        """The smoothed model's mass in each bin, and its derivatives."""
        mass, derivative = self.objective.compute_smoothed_model()
        return mass[0], derivative[0]

    @cached_property
    def _fisher_matrix(self) -> Array:
        mass, derivative = self._smoothed_model
        standardized = derivative / np.sqrt(mass)
        return standardized @ standardized.T

    @cached_property
    def bias_correction(self) -> Array:
        """One scoring step that offsets the negative bias of a density estimate's square root."""
        problem, options = self.problem, self.options
        is_uncorrected = options.bandwidth is not None or not options.smooth_model
        requires_correction = (
            problem.family.nuisance
            if self.smoothed
            else problem.observation_count >= _MIN_COUNT_FOR_BIAS_CORRECTION
        )
        if (
            is_uncorrected
            or problem.family.component_count
            or not requires_correction
            or not self.converged
        ):
            return np.zeros(self.maximum.size)
        grid = self.objective.grid
        if self.smoothed:
            inlier_count = max(problem.observation_count * self.compute_affinity() ** 2, 1.0)
            bin_correction = 2 * grid.compute_root_bias(self.objective.mass[0], inlier_count)
        else:
            # The penalized Hellinger distance gives empty cells half weight (Harris and Basu,
            # 1994).
            bin_correction = (self.objective.histogram[0] == 0) * 1.0
        max_correction = np.full(self.maximum.size, 0.5)
        if not problem.family.has_linear_predictor:
            # These coordinates may be in the data's units.
            has_identity_link = np.equal(problem.family.links, "identity")
            max_correction[has_identity_link] /= np.sqrt(
                self._fisher_matrix.diagonal()[has_identity_link] + 1e-300
            )
        return (
            invert_symmetric(self._fisher_matrix) @ self._smoothed_model[1] @ bin_correction
        ).clip(-max_correction, max_correction)

    def compute_weights(self) -> Array:
        """Return ``min(affinity * sqrt(model density / data density), 1)`` for each row."""
        objective, grid = self.objective, self.objective.grid
        root_density = objective.coefficient[0]
        ratio = (
            self.compute_affinity()
            * np.sqrt(self._smoothed_model[0])
            / np.maximum(root_density, 1e-9)
        )
        return np.minimum(
            interpolate_at_points(ratio[None], objective.positions, grid.origin, grid.spacing)[0],
            1.0,
        )

    @cached_property
    def _negative_hessian(self) -> Array:
        """Minus the Hessian of the log pseudo-likelihood, on the fit's grid."""
        objective, parameter_count = self.objective, self.maximum.size
        steps = np.diag(
            1e-4
            / np.sqrt(
                np.maximum(
                    self._fisher_matrix.diagonal(),
                    1e-4 if self.problem.family.nuisance_bounds else 1e-300,
                )
            )
        )
        fixed_grid_objective = MarginalObjective(
            self.problem, objective.grid, np.repeat(objective.histogram, 2 * parameter_count, 0)
        )
        gradient = fixed_grid_objective.compute_gradient(
            self.maximum + np.vstack([-steps, steps]), True
        ).gradient
        hessian = (gradient[:parameter_count] - gradient[parameter_count:]) / (
            2 * steps.diagonal()[:, None]
        )
        return (hessian + hessian.T) / 2

    @cached_property
    def _sandwich(self) -> SandwichEstimate:
        """The sandwich from each bin's influence on the gradient."""
        problem, objective, grid = self.problem, self.objective, self.objective.grid
        (mass, derivative), root_density = self._smoothed_model, objective.coefficient[0]
        observation_count, affinity = problem.observation_count, self.compute_affinity()
        scores = np.where(
            root_density > 0, derivative / np.sqrt(mass) / np.maximum(root_density, 1e-150), 0.0
        )
        scores, counts = affinity * scores @ grid.data_smoother, objective.histogram[0]
        scores -= (scores @ counts)[:, None] / observation_count
        weights = np.full(counts.size, affinity**2 * observation_count / counts.sum())
        if requires_sandwich(problem):
            positions = np.repeat(objective.positions, len(scores), axis=0)
            scores = interpolate_at_points(scores, positions, grid.origin, grid.spacing)
            counts, weights = problem.counts, self.compute_weights()
        # Each row contributes to its own density estimate, which biases its influence downward.
        inflation = 1 + min(2 * observation_count**-0.6, 0.07)
        if not problem.dependence.clusters:
            inflation *= observation_count / max(observation_count - 1, 1)
        information = observation_count * affinity**2 * self._fisher_matrix
        # The Hessian is shrunk toward the model's. At a nondifferentiable mode it is a pointwise
        # density estimate, which converges slowly.
        prior_count = 10 if problem.family.smoothed_logp is None else 1000
        shrinkage = prior_count / (prior_count + observation_count)
        terms = RowTerms(
            scores=np.sqrt(inflation) * scores,
            roots=np.empty((1, 0, counts.size)),
            weights=weights,
            counts=counts,
            bread=(1 - shrinkage) * self._negative_hessian + shrinkage * information,
            sampling_weights=problem.sampling_weights,
        )
        return compute_sandwich(terms, information, dependence=problem.dependence)

    def compute_working_covariance(self) -> Array:
        """Return the sandwich covariance."""
        return self._sandwich.covariance

    def compute_degrees_of_freedom(self) -> Array | float:
        """Return the effective number of inliers or clusters, minus one."""
        return self._sandwich.degrees_of_freedom.min() if self.converged else np.inf

    def build_pseudo_likelihood(self) -> PseudoLikelihood:
        """Return ``2 n A**2`` on the fit's grid, mixed with the rows' weighted log-likelihood."""
        problem, grid = self.problem, self.objective.grid
        # The marginal weights of inliers scatter below 1.
        weights = np.minimum(2 * self.compute_weights(), 1.0)
        precision = problem.observation_count * self.compute_affinity() ** 2 * self._fisher_matrix
        fractions = compute_row_fractions(problem, self.theta, weights, precision)
        fraction = float(np.average(fractions, weights=weights * problem.counts))
        if not self.smoothed and np.count_nonzero(self.objective.histogram) < 3:
            # With under three occupied cells, the affinity's gradient is wrong at the boundary.
            fraction = 1.0
        log_likelihood_weights = fraction * weights * problem.counts
        rows = np.flatnonzero(log_likelihood_weights > _MIN_LOG_LIKELIHOOD_WEIGHT)
        data = get_row_data(problem, np.r_[np.zeros(grid.nodes.size, dtype=int), rows]) | {
            "y": np.r_[grid.nodes, problem.y[rows]],
            "log_width": grid.log_width,
            "smoother": grid.model_smoother,
            "coefficient": self.objective.coefficient[0],
            "bounded_count": np.array((1 - fraction) * problem.observation_count),
            "log_likelihood_weights": log_likelihood_weights[rows],
            "linear_correction": (1 - fraction) * self._negative_hessian @ self.bias_correction / 2,
        }
        return PseudoLikelihood(
            problem, build_marginal_terms, data, None, fraction, self.theta, precision
        )


def fit_marginal(
    problem: RegressionProblem, start: FamilyStart, options: HellingerOptions
) -> MarginalSolution:
    """Maximize the marginal affinity from `start`."""
    factory = MarginalGridFactory(problem, start, options)
    objective = AdaptiveMarginalObjective(problem, factory.build_grid, start.theta)
    optimizer_options = options.build_optimizer_options(
        problem.observation_count, start.floating_point_error
    )
    result = maximize_objective(objective, start.theta[None], optimizer_options)
    return MarginalSolution(factory, objective, result)


def refit_from_shortest_half(solution: MarginalSolution) -> MarginalSolution:
    """Return the better of `solution` and a fit that starts from the sample's shortest half."""
    theta = find_shortest_half_start(solution.problem, solution.maximum)
    if theta is None or solution.start.tied:
        return solution
    start = solution.start._replace(theta=theta)
    return select_by_common_bandwidth(
        solution, fit_marginal(solution.problem, start, solution.options)
    )


def select_by_common_bandwidth(
    wide: MarginalSolution, narrow: MarginalSolution
) -> MarginalSolution:
    """Return the fit with the higher pseudo-likelihood at the bandwidth of `narrow`.

    A model that covers two clusters is a local maximum too. Its bandwidth grows with its scale,
    which inflates its affinity, so the two affinities are not comparable as they stand.
    """
    range_ratio = narrow.compute_central_range() / max(wide.compute_central_range(), 1e-300)
    if not narrow.converged or (wide.converged and range_ratio > 0.99):
        return wide
    bandwidth_factor = 1.0 if wide.options.bandwidth else min(range_ratio, 1.0)
    build_grid = partial(wide.factory.build_grid, bandwidth_factor=bandwidth_factor)
    objective = AdaptiveMarginalObjective(wide.problem, build_grid, wide.maximum)
    with np.errstate(all="ignore"):
        wide_affinity = objective.compute_gradient(wide.maximum[None], True).affinity
    wide_value, narrow_value = compute_marginal_log_likelihood(
        np.r_[wide_affinity, narrow.compute_affinity()], wide.problem.observation_count
    )
    # Small samples cluster by chance, so `narrow` must be higher by one log-likelihood unit.
    return wide if wide.converged and narrow_value <= wide_value + 1 else narrow
