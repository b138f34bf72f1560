"""York's problem: the fit to rows whose predictors and response have known errors."""

from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property

import numpy as np

from hellingerpm.classical.baseline import MAX_RESPONSE
from hellingerpm.classical.york_objective import RowErrors, YorkObjective
from hellingerpm.estimation.optimizer import OptimizerOptions, OptimizerResult, maximize_objective
from hellingerpm.estimation.options import REFIT_TOL, HellingerOptions
from hellingerpm.inference.sandwich import SandwichEstimate
from hellingerpm.numerics.compilation import Array
from hellingerpm.numerics.least_squares import solve_least_squares
from hellingerpm.numerics.linalg import invert_symmetric
from hellingerpm.numerics.ramps import compute_smoothstep
from hellingerpm.regression.problem import RegressionProblem
from hellingerpm.regression.solutions.base import RegressionSolution
from hellingerpm.regression.solutions.sandwich import compute_row_sandwich, requires_sandwich
from hellingerpm.robust.m_scale import compute_m_scale, compute_truncated_scale
from hellingerpm.robust.s_estimator import compute_s_estimate

# The affinity of a row's normal density with a kernel as wide is proportional to exp(-z² / 8).
_POINTWISE_DECAY = 1 / 8
# The z statistic of the residuals' log scale over which it replaces the stated errors' scale: the
# one-sided 10% and 1% points.
_EXCESS_SCALE_RANGE = 1.28, 2.33
# The asymptotic efficiency of `compute_truncated_scale` at the normal is about this.
_TRUNCATED_SCALE_EFFICIENCY = 0.6
# The expected Hessian is held to this fraction of the Gauss-Newton matrix, since it is noisy.
_MIN_RELIABILITY = 0.1


class YorkSolution(RegressionSolution):
    """York's estimate, or the pointwise Hellinger fit to its standardized residuals."""

    def __init__(
        self, problem: RegressionProblem, objective: YorkObjective, result: OptimizerResult
    ) -> None:
        super().__init__(problem, result.theta[0])
        self.objective = objective
        self.converged, self.n_iter = bool(result.converged[0]), int(result.n_iter[0])
        (self.residuals,), (self.gradients,) = objective.compute_residuals(result.theta)

    def compute_weights(self) -> Array:
        """Return each row's term of the affinity; ones for York's estimate."""
        return np.exp(-self.objective.decay * self.residuals**2)

    @cached_property
    def residual_scale(self) -> float:
        """The root of the reduced chi-squared; of the inliers only, for the robust fit."""
        residuals, counts = self.residuals, self.counts
        degrees_of_freedom = max(counts.sum() - self.theta.size, 1.0)
        if not self.objective.decay:
            return float(np.sqrt(counts @ residuals**2 / degrees_of_freedom))
        scale = compute_m_scale(residuals, counts, degrees_of_freedom / 2, 1.0, 1e-6)
        return compute_truncated_scale(residuals, counts, max(scale, 1.0))

    @cached_property
    def excess_scale(self) -> float:
        """`residual_scale` if it is significantly above 1, fading to 1 otherwise."""
        information = 2 * max(self.counts.sum() - self.theta.size, 0.0)
        information *= _TRUNCATED_SCALE_EFFICIENCY if self.objective.decay else 1.0
        log_scale = np.log(max(self.residual_scale, 1.0))
        fade = compute_smoothstep(log_scale * np.sqrt(information), *_EXCESS_SCALE_RANGE)
        return float(np.exp(fade * log_scale))

    @cached_property
    def _estimate(self) -> SandwichEstimate:
        """The asymptotic covariance (Fuller 1987), whose leading term is York's formula."""
        errors, weights, scale = self.objective.errors, self.compute_weights(), self.excess_scale
        (variances,), (half_gradients,) = errors.compute_variances(self.theta[None])
        inlier_counts = self.counts * np.minimum(2 * weights, 1.0)
        information = self.gradients * inlier_counts @ self.gradients.T
        # The estimates of the true predictors have errors too, which inflate `information`.
        precisions = inlier_counts / variances
        error_information = scale**2 * (
            errors.matrix.T * (errors.predictor_sd**2 @ precisions) @ errors.matrix
            - half_gradients * (precisions / variances) @ half_gradients.T
        )
        largest = np.linalg.eigvals(invert_symmetric(information) @ error_information).real.max()
        error_information /= max(largest / (1 - _MIN_RELIABILITY), 1.0)
        # The mean derivative of z exp(-decay z²), and its variance, for normal z of this scale.
        slope, variance = (1 + np.array([2, 4]) * self.objective.decay * scale**2) ** -1.5
        inverse = invert_symmetric(information - error_information) / slope
        if requires_sandwich(self.problem):
            scores = self.gradients * (weights * self.residuals)
            return compute_row_sandwich(self.problem, inverse @ scores)
        residual_count = max(inlier_counts.sum() - self.theta.size, 1.0)
        return SandwichEstimate(
            scale**2 * variance * inverse @ information @ inverse,
            np.full(self.theta.size, residual_count if scale > 1 else np.inf),
        )

    def compute_working_covariance(self) -> Array:
        """Return the covariance under the stated errors, or under clearly larger ones."""
        return self._estimate.covariance

    def compute_degrees_of_freedom(self) -> Array | float:
        """Return infinity, unless the scale of the errors is estimated."""
        return self._estimate.degrees_of_freedom if self.converged else np.inf

    def refit(self, problem: RegressionProblem, y: Array | None, counts: Array | None) -> Array:
        """Refit for each row of `counts`. New responses come with new predictors."""
        assert counts is not None
        return self._maximize_batch(replace(self.objective, counts=counts), len(counts))

    def _maximize_batch(self, objective: YorkObjective, size: int) -> Array:
        starts = np.tile(self.theta, (size, 1))
        result = maximize_objective(objective, starts, OptimizerOptions(tol=REFIT_TOL))
        return np.where(result.converged[:, None], result.theta, np.nan)

    def simulate_data(self, kind: str, rng: np.random.Generator, size: int) -> tuple[Array, Array]:
        """Project each row onto the fitted hyperplane, and add a new error along that direction."""
        rows, errors = self.repeated_rows, self.objective.errors
        (variances,), (half_gradients,) = errors.take_rows(rows).compute_variances(self.theta[None])
        if kind == "parametric":
            new = self.excess_scale * rng.standard_normal((size, rows.size))
        else:
            inflation = np.sqrt(rows.size / max(rows.size - self.theta.size, 1))
            new = inflation * rng.choice(self.residuals[rows], (size, rows.size))
        # An outlier's residual is uninformative about its true predictors, so it is not projected.
        shifts = (self.residuals * (self.compute_weights() > 1e-3))[rows] - new
        sd = np.sqrt(variances)
        columns = self.problem.columns[:, rows] + half_gradients / sd * shifts[:, None]
        return columns, self.theta @ columns + sd * new

    def refit_simulated(self, kind: str, rng: np.random.Generator, size: int) -> Array:
        """Return the reported parameters for new predictors and responses."""
        (columns, y), counts = self.simulate_data(kind, rng, size), self._expanded.counts[None]
        errors = self.objective.errors.take_rows(self.repeated_rows)
        objective = YorkObjective(columns, y, counts, errors, self.objective.decay)
        return self.problem.to_reported(self._maximize_batch(objective, size))

    def list_notes(self) -> list[str]:
        """Report the reduced chi-squared, and whether the standard errors allow for it."""
        subject = "The inliers' reduced" if self.objective.decay else "The reduced"
        note = f"{subject} chi-squared (MSWD) is {self.residual_scale**2:.3g}."
        if self.excess_scale > 1:
            note += (
                " The stated errors are too small, so the standard errors allow for errors "
                f"{self.excess_scale:.2f} times as large."
            )
        return [note]


def fit_york(
    problem: RegressionProblem,
    predictor_sd: Mapping[str, Array],
    correlation: Mapping[str, Array],
    options: HellingerOptions | None = None,
) -> YorkSolution:
    """Minimize the sum of squared standardized residuals; with `options`, fit them robustly.

    `predictor_sd` and `correlation` hold a value for each row, by the name of a term.
    """
    errors = _build_row_errors(problem, predictor_sd, correlation)
    y, counts = problem.y.clip(-MAX_RESPONSE, MAX_RESPONSE)[None], problem.counts[None]
    objective = YorkObjective(problem.columns[None], y, counts, errors, 0.0)
    optimizer_options = (options or HellingerOptions()).build_optimizer_options(
        problem.observation_count, np.finfo(float).eps / errors.response_sd.min()
    )

    def maximize_from(objective: YorkObjective, starts: Array) -> YorkSolution:
        ends = maximize_objective(objective, starts, OptimizerOptions(tol=1e-2, max_iter=100)).theta
        best = ends[[np.nan_to_num(objective.compute_value(ends), nan=-np.inf).argmax()]]
        return YorkSolution(
            problem, objective, maximize_objective(objective, best, optimizer_options)
        )

    with np.errstate(all="ignore"):
        starts = _find_starts(problem, objective)
        if options is None:
            return maximize_from(objective, starts)
        solution = maximize_from(replace(objective, decay=_POINTWISE_DECAY), starts)
        if (scale := solution.excess_scale) == 1:
            return solution
        # Errors that are understated in all rows must not make most of them outliers.
        return maximize_from(replace(objective, decay=_POINTWISE_DECAY / scale**2), starts)


def _find_starts(problem: RegressionProblem, objective: YorkObjective) -> Array:
    """Return least-squares and S-estimates, weighted by each of two estimates of the variances."""
    starts, sd = [], objective.errors.response_sd
    for _ in range(2):
        weighted = replace(problem, known_values=sd)
        starts.append(
            solve_least_squares(problem.columns, objective.y, objective.counts / sd**2)[0]
        )
        starts.append(compute_s_estimate(weighted.search_sample, problem.design.sparse)[0])
        sd = np.sqrt(objective.errors.compute_variances(starts[-1][None])[0][0])
    return np.nan_to_num(starts)


def _build_row_errors(
    problem: RegressionProblem, predictor_sd: Mapping[str, Array], correlation: Mapping[str, Array]
) -> RowErrors:
    if problem.known_values is None:
        raise ValueError(
            "predictor_sd needs the standard deviations of the responses too. Pass them to the "
            "model as sigma=. If only their ratio is known, use variance_ratio."
        )
    for term in correlation.keys() - predictor_sd.keys():
        raise ValueError(f"error_correlation names {term!r}, which has no predictor_sd.")
    correlations = np.array([correlation.get(term, 0 * sd) for term, sd in predictor_sd.items()])
    if not (np.square(correlations).sum(axis=0) < 1).all():
        raise ValueError("The squares of a row's error_correlation must add up to less than 1.")
    matrix, origin = problem.coefficient_map
    indices = [problem.terms.index(term) for term in predictor_sd]
    sd = np.array(list(predictor_sd.values())) / problem.response_scale
    return RowErrors(matrix[indices], origin[indices], sd, correlations, problem.known_values)
