"""The Hellinger fit with the pooled density."""

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from hellingerpm.estimation.kde import compute_root_bias
from hellingerpm.estimation.optimizer import OptimizerOptions, OptimizerResult, maximize_objective
from hellingerpm.estimation.options import HellingerOptions
from hellingerpm.estimation.pooled_density import (
    compute_scale_bias_weights,
)
from hellingerpm.estimation.scale_bias import compute_log_variance_bias
from hellingerpm.families.quantile_residuals import interpolate_residuals
from hellingerpm.numerics.compilation import Array
from hellingerpm.numerics.linalg import apply_weights, solve_cholesky_batch
from hellingerpm.regression.objectives.blocked import BlockedObjective
from hellingerpm.regression.objectives.pooled import PooledObjective
from hellingerpm.regression.objectives.pseudo_likelihood import (
    PseudoLikelihood,
    build_weighted_pseudo_likelihood,
)
from hellingerpm.regression.objectives.row_objective import sum_nuisance_scores
from hellingerpm.regression.problem import RegressionProblem
from hellingerpm.regression.rounding import apply_rounding, impute_responses
from hellingerpm.regression.solutions.affinity_maximum import (
    AffinitySolution,
)
from hellingerpm.regression.solutions.pooled_optimization import (
    PooledObjectiveFactory,
    maximize_pooled_affinity,
)
from hellingerpm.regression.solutions.sandwich import (
    SandwichEstimate,
    WeightFunction,
    compute_blocked_sandwich,
)
from hellingerpm.regression.starts.dispersion import find_dispersion_start
from hellingerpm.regression.starts.family import FamilyStart, find_start_from_rows
from hellingerpm.regression.variance_report import describe_variance_function


class PooledSolution(AffinitySolution):
    """A root of the weighted-likelihood estimating equation ``sum(weight * score) = 0``.

    The weights compare the kernel density estimate of the quantile residuals with the normal
    density.
    """

    def __init__(
        self,
        factory: PooledObjectiveFactory,
        objective: PooledObjective | BlockedObjective,
        result: OptimizerResult,
    ) -> None:
        self.factory, self.start, self.objective = factory, factory.start, objective
        if (rounded := self.start.rounded_family) is not None:
            self.rounding_interval = rounded.step * factory.problem.response_scale
        super().__init__(factory.problem, result, factory.options)

    def maximize_batch(
        self,
        problem: RegressionProblem,
        y: Array | None,
        counts: Array | None,
        options: OptimizerOptions,
    ) -> OptimizerResult:
        """Maximize the objective from `maximum`, for each row of `y` or of `counts`."""
        rows = None if problem.y.size == self.problem.y.size else self.repeated_rows
        objective = self.factory.build_objective(problem, rows, y, counts)
        return maximize_objective(objective, np.tile(self.maximum, (len(objective.y), 1)), options)

    def apply_rounding(self, problem: RegressionProblem) -> RegressionProblem:
        """Return `problem` with its responses as intervals, if they are rounded."""
        return apply_rounding(problem, self.start.rounded_family)

    def fit_from_rows(self, rows: Array) -> AffinitySolution | None:
        """Fit all rows from a start estimated on `rows`."""
        theta = find_start_from_rows(self.problem, rows, find_dispersion_start)
        if theta is None:
            return None
        return fit_pooled(self.problem, self.start._replace(theta=theta), self.options)

    @cached_property
    def bias_correction(self) -> Array:
        """The dispersion's correction for degrees of freedom and for downweighting of the tails."""
        problem, objective = self.problem, self.objective
        correction = np.zeros(self.maximum.size)
        if not problem.family.has_dispersion or not self.converged:
            return correction
        bias, log_variance_inflation, inlier_count = compute_dispersion_bias(
            objective.total_weight,
            problem.column_count,
            objective.density.bandwidth,
            self.factory.distinct_fraction,
        )
        if problem.family.location_scale:
            # If there is a shape parameter, the tail bias affects it instead of the scale.
            has_shape_parameter = len(problem.family.nuisance) > 1
            correction[problem.column_count] = (
                log_variance_inflation if has_shape_parameter else bias
            ) / 2
            return (
                correction + self._compute_tail_correction(inlier_count)
                if has_shape_parameter
                else correction
            )

        def sum_bias_scores(block: PooledObjective) -> Array:
            bias_weights = apply_weights(
                block.total_weights,
                compute_scale_bias_weights(interpolate_residuals(*block.residual_intervals), bias),
            )
            return sum_nuisance_scores(block.problem, bias_weights, block.scores)[0]

        correction[problem.column_count :] = np.sum(objective.map_blocks(sum_bias_scores), axis=0)
        if problem.family.has_linear_predictor:
            # A probability, such as psi, has no such bias.
            for (block, _), link in zip(
                problem.coordinate_designs[1:], problem.family.nuisance_links
            ):
                correction[block] *= link != "logit"
        return solve_cholesky_batch(objective.cholesky_factor, correction[None])[0].clip(-0.5, 0.5)

    def _compute_tail_correction(self, inlier_count: float) -> Array:
        """Return one scoring step that offsets the root density's bias in the sparse tails."""
        problem, bandwidth = self.problem, self.objective.density.bandwidth
        normal_scores, spacing = np.linspace(-6.0, 6.0, 25, retstep=True)
        expected_counts = inlier_count * np.exp(-(normal_scores**2) / 2) / np.sqrt(2 * np.pi)
        bias_weights = (
            2
            * compute_root_bias(2 * np.sqrt(np.pi) * bandwidth * expected_counts)
            * expected_counts
            * spacing
        )
        point = problem.family.broadcast_point(
            problem.first_row.compute_point(self.maximum[None]), (1, expected_counts.size)
        )
        y = problem.family.compute_quantiles(normal_scores[None], point)
        score_sum = np.zeros((1, self.maximum.size))
        indices = [block.start for block, _ in problem.coordinate_designs[1:]]
        score_sum[0, indices] = (
            np.concatenate(problem.family.compute_logp_and_scores(y, point)[2:]) @ bias_weights
        )
        return solve_cholesky_batch(self.objective.cholesky_factor, score_sum)[0].clip(-0.5, 0.5)

    def compute_weights(self) -> Array:
        """Return each row's density ratio times its inlier weight."""
        return self._weights

    @cached_property
    def _weights(self) -> Array:
        ratios = np.concatenate(self.objective.map_blocks(PooledObjective.compute_density_ratios))
        inlier_weights = self.start.adjustments.inlier_weights
        return ratios if inlier_weights is None else ratios * inlier_weights

    @cached_property
    def overdispersion(self) -> float:
        """The inliers' variance divided by the model's if they are overdispersed; else 1."""
        if not self.start.adjustments.overdispersed:
            return 1.0

        def sum_variances(block: PooledObjective) -> list[float]:
            information = block.problem.family.compute_information(block.point).copy()
            variances = block.scores[0] ** 2, information
            return [apply_weights(block.total_weights, variance).sum() for variance in variances]

        observed, expected = np.sum(self.objective.map_blocks(sum_variances), axis=0)
        return max(float(observed / expected), 1.0)

    def list_notes(self) -> list[str]:
        """Report overdispersion and the variance function."""
        notes = super().list_notes()
        if self.overdispersion >= 1.2:
            notes.append(
                f"The responses vary {self.overdispersion:.1f} times as much as the family allows. "
                "Weights, intervals and the posterior allow for that."
            )
        if self.rounding_interval:
            notes.append(
                f"The responses are rounded to steps of {self.rounding_interval:.4g}. "
                "Each stands for its interval, and the parameters are those before rounding."
            )
        if (function := self.problem.variance_function) is not None:
            notes.append(
                describe_variance_function(
                    self.problem, function, self.values[self.problem.column_count]
                )
            )
        return notes

    @cached_property
    def sandwich(self) -> SandwichEstimate:
        """The covariance at fixed weight and variance functions, and its degrees of freedom."""
        # The model-based part of each row's variance uses the reported dispersion.
        family = self.problem.family
        inflation = (
            np.exp(2 * self.bias_correction[self.problem.column_count])
            if family.has_free_scale
            else self.overdispersion
        )
        return compute_pooled_sandwich(self.problem, self.objective, self.maximum, inflation)

    def compute_working_covariance(self) -> Array:
        """Return the sandwich covariance, allowing for estimated relative variances.

        Errors of variance v in the rows' log weights raise the coefficients' variance by a factor
        of 1 + v, and lower its estimate as much (Kenward and Roger 1997).
        """
        problem, log_weight_variance = self.problem, 0.0
        if problem.variance_function is not None:
            log_weight_variance = 4 * problem.variance_function.log_scale_variance
        elif problem.dispersion_columns is not None:
            log_weight_variance = (
                2 * (len(problem.dispersion_columns) - 1) / self.objective.total_weight
            )
        factors = np.ones(self.theta.size)
        factors[: problem.column_count] = np.sqrt(1 + 2 * log_weight_variance)
        return self.sandwich.covariance * np.outer(factors, factors)

    def compute_degrees_of_freedom(self) -> Array | float:
        """Return Satterthwaite's degrees of freedom."""
        if not self.converged:
            return np.inf
        # A mixture reports one more weight than it has coordinates.
        degrees_of_freedom = self.sandwich.degrees_of_freedom
        return (
            np.min(degrees_of_freedom)
            if self.problem.family.component_count
            else degrees_of_freedom
        )

    def build_pseudo_likelihood(self) -> PseudoLikelihood:
        """Return three times the pooled affinity's terms, with the weights of the fit."""
        weights = np.concatenate(self.objective.map_blocks(lambda block: block.weights[0]))
        if self.start.rounded_family is None:
            return build_weighted_pseudo_likelihood(
                self.problem, self.theta, weights, self.overdispersion
            )
        imputed, rows = impute_responses(self.apply_rounding(self.problem), self.theta)
        likelihood = build_weighted_pseudo_likelihood(imputed, self.theta, weights[rows])
        return likelihood if rows.size == weights.size else replace(likelihood, rows=None)


def compute_pooled_sandwich(
    problem: RegressionProblem, objective: Any, theta: Array, inflation: float
) -> SandwichEstimate:
    """Return the sandwich of an `objective` that has a `density`, and `map_blocks` at `theta`."""

    def map_blocks(function: Callable[[RegressionProblem, WeightFunction], Any]) -> list:
        return objective.map_blocks(
            lambda block: function(
                block.problem,
                lambda *point: block.look_up_weights(*block.compute_quantile_residuals(*point)),
            )
        )

    # At a nondifferentiable mode the derivative is a density estimate, which needs a larger step.
    spacing = objective.density.bandwidth * (0.5 if problem.family.smoothed_logp is None else 1.0)
    return compute_blocked_sandwich(problem, theta, map_blocks, spacing, inflation)


def compute_dispersion_bias(
    total_weight: float, column_count: int, bandwidth: float, distinct_fraction: float = 1.0
) -> tuple[float, float, float]:
    """Return the log variance's bias, its part from the coefficients, and the inlier count."""
    inlier_count = max(total_weight, column_count + 1.0)
    inflation = float(np.log(inlier_count / (inlier_count - column_count)))
    inlier_count = max(inlier_count * distinct_fraction, 1.0)
    bias = inflation + compute_log_variance_bias(inlier_count, float(column_count), bandwidth)
    return bias, inflation, inlier_count


def fit_pooled(
    problem: RegressionProblem, start: FamilyStart, options: HellingerOptions
) -> PooledSolution:
    """Solve the weighted-likelihood estimating equation from `start`."""
    factory = PooledObjectiveFactory(problem, start, options)
    solution = PooledSolution(factory, *maximize_pooled_affinity(factory))
    solution.check_bounded(solution.objective.cholesky_factor[0])
    return solution
