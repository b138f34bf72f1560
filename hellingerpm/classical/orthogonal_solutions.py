"""The solutions of total least squares and of the Hellinger fit to orthogonal residuals."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from hellingerpm.classical.baseline import MAX_RESPONSE
from hellingerpm.classical.interval_draws import draw_corrected_bootstrap, select_pilot_problem
from hellingerpm.classical.orthogonal import (
    OrthogonalObjective,
    PredictorErrors,
    solve_total_least_squares,
)
from hellingerpm.estimation.optimizer import OptimizerResult
from hellingerpm.estimation.options import HellingerOptions
from hellingerpm.inference.sandwich import SandwichEstimate
from hellingerpm.numerics.compilation import Array
from hellingerpm.regression.objectives.blocked import BlockedObjective
from hellingerpm.regression.objectives.pooled import PooledObjective
from hellingerpm.regression.problem import RegressionProblem
from hellingerpm.regression.solutions.base import RegressionSolution
from hellingerpm.regression.solutions.pooled import PooledSolution
from hellingerpm.regression.solutions.pooled_optimization import (
    PooledObjectiveFactory,
    maximize_pooled_affinity,
)
from hellingerpm.regression.solutions.sandwich import compute_row_sandwich
from hellingerpm.regression.starts.family import FamilyStart

# From this many observations on, the asymptotic covariance replaces the bootstrap.
_MIN_SANDWICH_SIZE = 5000


class ErrorsInVariables(RegressionSolution):
    """A fit whose `sigma` is the sd of the response's error. Simulation redraws the predictors.

    Attributes
    ----------
    precision
        Each row's inverse error variance, relative to ``1 / sigma**2``.
    """

    errors: PredictorErrors
    precision: Array

    def simulate_data(self, kind: str, rng: np.random.Generator, size: int) -> tuple[Array, Array]:
        """Return the designs and responses that `refit_simulated` fits, without row scaling."""
        columns, y = map(self._expanded.undo_noise_scaling, self._simulate_rows(kind, rng, size))
        return columns, y

    def _simulate_rows(self, kind: str, rng: np.random.Generator, size: int) -> tuple[Array, Array]:
        """Project each row onto the fitted hyperplane, and add a new orthogonal residual."""
        problem, beta = self._expanded, self.theta[: self.problem.column_count]
        sqrt_precision = np.sqrt(self.precision[self.repeated_rows])
        residuals = problem.y.clip(-MAX_RESPONSE, MAX_RESPONSE) - beta @ problem.columns
        (scale_ratio,), (log_ratio_gradient,) = self.errors.compute_scale_ratio(beta[None])
        if kind == "parametric":
            sigma = np.exp(self.theta[-1]) if problem.known_values is None else 1.0
            new_residuals = sigma * scale_ratio * rng.standard_normal((size, sqrt_precision.size))
        else:
            scaled_residuals = (residuals * sqrt_precision)[sqrt_precision > 0]
            inflation = np.sqrt(
                scaled_residuals.size / max(scaled_residuals.size - problem.column_count, 1)
            )
            new_residuals = inflation * rng.choice(scaled_residuals, (size, sqrt_precision.size))
        new_residuals = np.divide(
            new_residuals,
            sqrt_precision,
            out=np.zeros_like(new_residuals),
            where=sqrt_precision > 0,
        )
        # An outlier's residual is uninformative about its true predictors, so it is not projected.
        shift = residuals * (self.compute_weights()[self.repeated_rows] > 0) - new_residuals
        columns = problem.columns + log_ratio_gradient[:, None] * shift[:, None]
        return columns, beta @ columns + new_residuals

    def refit_simulated(self, kind: str, rng: np.random.Generator, size: int) -> Array:
        """Return the reported parameters for new predictors and responses."""
        problem, thetas = self._expanded, []
        for columns, y in zip(*self._simulate_rows(kind, rng, size)):
            simulated = replace(problem, design=replace(problem.design, columns=columns), y=y)
            thetas.append(self.refit(simulated, y[None], None))
        return problem.to_reported(np.concatenate(thetas))


class TotalLeastSquaresSolution(ErrorsInVariables):
    """The plane with the least weighted sum of squared orthogonal residuals."""

    def __init__(
        self,
        problem: RegressionProblem,
        theta: Array,
        errors: PredictorErrors,
        precision: Array,
        exact_fit: bool,
    ) -> None:
        super().__init__(problem, theta)
        self.errors, self.precision, self.exact_fit = errors, precision, exact_fit

    def refit(self, problem: RegressionProblem, y: Array | None, counts: Array | None) -> Array:
        """Solve for each row of `counts`, or for the problem's own responses."""
        precision = self.precision[slice(None) if problem is self.problem else self.repeated_rows]
        counts = problem.counts[None] if counts is None else counts
        return compute_tls_theta(problem, self.errors, precision, counts)

    def compute_weights(self) -> Array:
        """Return ones: no row is rejected."""
        return np.ones(self.counts.size)

    def compute_residuals(self) -> Array:
        """Return the vertical residuals, free of rounding noise if the fit is exact."""
        residuals = super().compute_residuals()
        return np.where(self.precision > 0, 0.0, residuals) if self.exact_fit else residuals

    def compute_working_covariance(self) -> Array | None:
        """Return the sandwich, or None for small samples, in which the slopes are skewed."""
        if self.exact_fit:
            return np.zeros((self.theta.size, self.theta.size))
        return None if self._sandwich is None else self._sandwich.covariance

    def compute_degrees_of_freedom(self) -> Array | float:
        """Return the sandwich's degrees of freedom, or infinity for the bootstrap."""
        return np.inf if self._sandwich is None else self._sandwich.degrees_of_freedom

    @cached_property
    def _sandwich(self) -> SandwichEstimate | None:
        problem, column_count = self.problem, self.problem.column_count
        counts = self.counts * (self.precision > 0)
        if self.exact_fit or counts.sum() < _MIN_SANDWICH_SIZE:
            return None
        beta, weights = self.theta[:column_count], counts * self.precision
        residuals = problem.y.clip(-MAX_RESPONSE, MAX_RESPONSE) - beta @ problem.columns
        (scale_ratio,), (log_ratio_gradient,) = self.errors.compute_scale_ratio(beta[None])
        sum_of_squares, matrix = weights @ residuals**2, self.errors.matrix
        bread = (
            problem.columns * weights @ problem.columns.T
            - sum_of_squares / scale_ratio**2 * matrix.T @ matrix
        )
        true_columns = problem.columns + np.outer(log_ratio_gradient, residuals)
        influence = np.linalg.solve(bread, true_columns * (self.precision * residuals))
        if problem.known_values is None:
            scale_influence = (
                self.precision * residuals**2 / sum_of_squares - 1 / counts.sum()
            ) / 2
            influence = np.vstack([influence, scale_influence])
        return compute_row_sandwich(problem, influence * (self.precision > 0))

    @cached_property
    def default_draws(self) -> Array:
        """The seeded bootstrap draws used for intervals."""
        return draw_corrected_bootstrap(self, self)

    def list_notes(self) -> list[str]:
        """Return a note if the fit is exact."""
        return ["This is an exact fit: every row lies on it."] * self.exact_fit


@dataclass(frozen=True, eq=False)
class OrthogonalObjectiveFactory(PooledObjectiveFactory):
    """Builds the pooled objective of orthogonal residuals."""

    errors: PredictorErrors

    additive = False

    def build_objective(
        self,
        problem: RegressionProblem,
        rows: Array | None = None,
        y: Array | None = None,
        counts: Array | None = None,
    ) -> OrthogonalObjective:
        """Return the orthogonal objective, with the density estimator of the vertical one."""
        vertical = super().build_objective(problem, rows, y, counts)
        return OrthogonalObjective(
            problem, self.errors, vertical.density, vertical.adjustments, len(vertical.y), y, counts
        )


class OrthogonalSolution(ErrorsInVariables, PooledSolution):
    """The pooled Hellinger fit to orthogonal residuals."""

    def __init__(
        self,
        factory: OrthogonalObjectiveFactory,
        objective: PooledObjective | BlockedObjective,
        result: OptimizerResult,
    ) -> None:
        self.errors, self.precision = factory.errors, np.ones(factory.problem.y.size)
        super().__init__(factory, objective, result)

    def fit_from_rows(self, rows: Array) -> OrthogonalSolution | None:
        """Fit all rows, starting from the vertical fit initialized on `rows`."""
        vertical = super().fit_from_rows(rows)
        if vertical is None:
            return None
        start = to_orthogonal_start(self.start._replace(theta=vertical.maximum), self.errors)
        return fit_orthogonal(self.problem, start, self.options, self.errors)

    def compute_working_covariance(self) -> None:  # type: ignore[override]
        """Return None, which selects the bootstrap."""
        return

    def compute_degrees_of_freedom(self) -> float:  # type: ignore[override]
        """Return infinity, since there is no analytic covariance."""
        return np.inf

    @cached_property
    def default_draws(self) -> Array:
        """The seeded bootstrap draws used for intervals."""
        pilot = fit_orthogonal(
            select_pilot_problem(self.problem), self.start, self.options, self.errors
        )
        return draw_corrected_bootstrap(self, pilot)


def fit_orthogonal(
    problem: RegressionProblem,
    start: FamilyStart,
    options: HellingerOptions,
    errors: PredictorErrors,
) -> OrthogonalSolution:
    """Maximize the pooled affinity of the orthogonal residuals from `start`."""
    factory = OrthogonalObjectiveFactory(problem, start, options, errors)
    return OrthogonalSolution(factory, *maximize_pooled_affinity(factory))


def compute_tls_theta(
    problem: RegressionProblem, errors: PredictorErrors, precision: Array, counts: Array
) -> Array:
    """Return the coefficients for each row of `counts`, and log sigma unless it is known."""
    joint = np.vstack([problem.columns, problem.y.clip(-MAX_RESPONSE, MAX_RESPONSE)])
    weights = counts * precision
    beta = solve_total_least_squares(joint, weights, errors)
    if problem.known_values is not None:
        return beta
    with np.errstate(all="ignore"):
        sum_of_squares = np.vecdot(weights, (joint[-1] - beta @ joint[:-1]) ** 2)
        degrees_of_freedom = np.maximum(counts @ (precision > 0) - problem.column_count, 1)
        return np.c_[
            beta,
            np.log(
                np.sqrt(sum_of_squares / degrees_of_freedom) / errors.compute_scale_ratio(beta)[0]
            ),
        ]


def to_orthogonal_start(start: FamilyStart, errors: PredictorErrors) -> FamilyStart:
    """Convert the scale of vertical residuals in `start` to the response's error."""
    beta, log_scale = start.theta[:-1], start.theta[-1]
    return start._replace(
        theta=np.r_[beta, log_scale - np.log(errors.compute_scale_ratio(beta[None])[0])]
    )
