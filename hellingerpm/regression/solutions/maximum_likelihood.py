"""Maximum likelihood: least squares for the normal family, Fisher scoring for the others."""

from dataclasses import replace
from functools import cached_property

import numpy as np

from hellingerpm.estimation.kde import compute_default_bandwidth
from hellingerpm.estimation.optimizer import OptimizerOptions, maximize_objective
from hellingerpm.estimation.options import REFIT_TOL
from hellingerpm.families.builtin import LAPLACE
from hellingerpm.inference.dependence import RowDependence
from hellingerpm.inference.pseudo_likelihood import build_ordinary_terms
from hellingerpm.inference.sandwich import SandwichEstimate
from hellingerpm.numerics.compilation import Array
from hellingerpm.numerics.least_squares import compute_residual_norms, solve_least_squares
from hellingerpm.numerics.linalg import compute_weighted_grams, factorize_cholesky, invert_symmetric
from hellingerpm.regression.objectives.barrier import compute_barrier
from hellingerpm.regression.objectives.pseudo_likelihood import PseudoLikelihood, get_row_data
from hellingerpm.regression.objectives.row_objective import (
    LikelihoodObjective,
    compute_fisher_matrix,
)
from hellingerpm.regression.problem import RegressionProblem
from hellingerpm.regression.solutions.base import RegressionSolution
from hellingerpm.regression.solutions.sandwich import compute_score_sandwich, requires_sandwich
from hellingerpm.regression.starts.likelihood import maximize_likelihood
from hellingerpm.regression.starts.linear import estimate_floating_point_error
from hellingerpm.robust.l1 import solve_least_absolute


class LikelihoodSolution(RegressionSolution):
    """A maximum of the likelihood.

    Its covariance is the inverse Fisher matrix, or a sandwich for dependent or sampled rows.
    """

    has_model_covariance = True

    def compute_weights(self) -> Array:
        """Return ones."""
        return np.ones(self.counts.size)

    def refit(self, problem: RegressionProblem, y: Array | None, counts: Array | None) -> Array:
        """Maximize the likelihood from `theta`, for each row of `y` or of `counts`."""
        batch_size = max(len(values) for values in (y, counts) if values is not None)
        objective = LikelihoodObjective(problem, batch_size, y, counts)
        result = maximize_objective(
            objective, np.tile(self.theta, (batch_size, 1)), OptimizerOptions(tol=REFIT_TOL)
        )
        return np.where(result.converged[:, None], result.theta, np.nan)

    def compute_precision(self) -> Array:
        """Return the Fisher matrix of all rows."""
        problem = self.problem
        point = problem.compute_point(self.theta[None])
        scores = problem.family.compute_logp_and_scores(problem.y[None], point)[1:]
        fisher = compute_fisher_matrix(problem, point, scores, self.counts[None])[0]
        return fisher + np.diag(compute_barrier(problem, self.theta[None])[2][0])

    @cached_property
    def _sandwich(self) -> SandwichEstimate | None:
        if not requires_sandwich(self.problem) or self.exact_fit or not self.converged:
            return None
        # At a nondifferentiable mode the derivative is a density estimate, which needs a bandwidth.
        is_smooth = self.problem.family.smoothed_logp is None
        spacing = 1e-4 if is_smooth else compute_default_bandwidth(self.problem.observation_count)
        problem = self.problem
        if problem.has_sampling_weights and not problem.dependence.is_correlated:
            # With each row as its own cluster, CR2 is HC2.
            problem = replace(problem, dependence=RowDependence((np.arange(problem.y.size),)))
        return compute_score_sandwich(
            problem, self.theta, lambda _, logp: (np.ones(logp.shape),) * 2, spacing
        )

    def compute_working_covariance(self) -> Array:
        """Return the sandwich if the rows require it, and otherwise the model's covariance."""
        if self._sandwich is not None:
            return self._sandwich.covariance
        return self._compute_model_covariance()

    def compute_degrees_of_freedom(self) -> Array | float:
        """Return the sandwich's degrees of freedom, or those of the residuals."""
        if self._sandwich is not None:
            return self._sandwich.degrees_of_freedom
        return self._count_residual_degrees_of_freedom()

    def _compute_model_covariance(self) -> Array:
        """Return the inverse Fisher matrix, inflated if a dispersion is estimated."""
        covariance, column_count = (
            invert_symmetric(self.compute_precision()),
            self.problem.column_count,
        )
        covariance[:column_count, :column_count] *= (
            1 + column_count / self._count_residual_degrees_of_freedom()
        )
        return covariance

    def _count_residual_degrees_of_freedom(self) -> float:
        """Return the residual degrees of freedom, if a continuous dispersion is estimated."""
        problem, family = self.problem, self.problem.family
        estimates_dispersion = (
            family.nuisance and not family.discrete and family.has_linear_predictor
        )
        return (
            max(problem.observation_count - problem.column_count, 1)
            if estimates_dispersion
            else np.inf
        )

    def build_pseudo_likelihood(self) -> PseudoLikelihood:
        """Return the log-likelihood."""
        problem = self.problem
        rows = np.arange(self.counts.size)
        data = get_row_data(problem, rows) | {"log_likelihood_weights": self.counts}
        return PseudoLikelihood(
            problem, build_ordinary_terms, data, rows, 1.0, self.theta, self.compute_precision()
        )


class LeastSquaresSolution(LikelihoodSolution):
    """Least squares. As is usual, sigma divides by the residual degrees of freedom."""

    def refit(self, problem: RegressionProblem, y: Array | None, counts: Array | None) -> Array:
        """Solve least squares for each row of `y` or of `counts`."""
        return _solve_normal(problem, y, counts)

    def _compute_model_covariance(self) -> Array:
        """Return the classical covariance."""
        problem = self.problem
        if problem.known_values is not None:
            return super()._compute_model_covariance()
        covariance = np.eye(self.theta.size) / (
            2 * (problem.observation_count - problem.column_count)
        )
        gram = compute_weighted_grams(problem.columns, self.counts[None])[0]
        with np.errstate(over="ignore", invalid="ignore"):
            covariance[:-1, :-1] = np.exp(2 * self.theta[-1]) * np.linalg.inv(gram)
        return covariance

    def compute_residuals(self) -> Array:
        """Return the residuals, which are exactly zero if the fit is exact."""
        return np.zeros(self.counts.size) if self.exact_fit else super().compute_residuals()

    def list_notes(self) -> list[str]:
        """Report whether the fit is exact."""
        return ["This is an exact fit: every row lies on it."] * self.exact_fit


class LaplaceSolution(LikelihoodSolution):
    """Least absolute deviations, with their mean as the scale."""

    def refit(self, problem: RegressionProblem, y: Array | None, counts: Array | None) -> Array:
        """Solve for each row of `y` or of `counts`."""
        return _solve_laplace(problem, y, counts)


def fit_mle(problem: RegressionProblem) -> LikelihoodSolution:
    """Maximize the likelihood."""
    if problem.family.make_uniform_nodes:
        raise ValueError(
            f"The likelihood of family={problem.family.name} rests on the extremes, and has "
            'no Fisher information. Use "hellinger".'
        )
    if problem.family.is_normal and problem.dispersion is None:
        return _fit_least_squares(problem)
    if problem.family is LAPLACE and problem.dispersion is None:
        return _fit_laplace(problem)
    result = maximize_likelihood(problem)
    solution = LikelihoodSolution(problem, result.theta[0])
    solution.converged, solution.n_iter = bool(result.converged[0]), int(result.n_iter[0])
    if problem.family.has_dispersion and not problem.family.discrete:
        # The likelihood of a constant is unbounded, but its gradient can vanish in rounding error.
        solution.converged &= bool(np.ptp(problem.y) > 0)
    # The information is undefined where the predictor has left the range of its link.
    if (
        problem.family.discrete
        and np.isfinite(cholesky_factor := solution.compute_precision()).all()
    ):
        factorize_cholesky(cholesky_factor)
        solution.check_bounded(cholesky_factor)
    return solution


def _fit_least_squares(problem: RegressionProblem) -> LeastSquaresSolution:
    theta = _solve_normal(problem)[0]
    if not np.isfinite(theta[: problem.column_count]).all():
        raise ValueError(
            "Least squares has no finite solution: a few values are so large that the others "
            'are lost to floating-point rounding. Remove them, or use method="hellinger".'
        )
    exact_fit = problem.known_values is None and _has_zero_scale(problem, theta)
    if exact_fit:
        theta[-1] = -np.inf
    solution = LeastSquaresSolution(problem, theta)
    solution.exact_fit = exact_fit
    return solution


def _fit_laplace(problem: RegressionProblem) -> LaplaceSolution:
    solution = LaplaceSolution(problem, _solve_laplace(problem)[0])
    solution.exact_fit = _has_zero_scale(problem, solution.theta)
    return solution


def _has_zero_scale(problem: RegressionProblem, theta: Array) -> bool:
    return bool(np.exp(theta[-1]) < estimate_floating_point_error(problem, theta[:-1]))


def _solve_normal(
    problem: RegressionProblem, y: Array | None = None, counts: Array | None = None
) -> Array:
    y = problem.y[None] if y is None else y
    counts = problem.counts[None] if counts is None else counts
    if problem.known_values is not None:
        return solve_least_squares(problem.columns, y, counts / problem.known_values**2)
    beta = solve_least_squares(problem.columns, y, counts)
    residual_norms = compute_residual_norms(problem.columns, y, beta, counts)
    with np.errstate(all="ignore"):
        return np.column_stack(
            [
                beta,
                np.log(residual_norms / np.sqrt(problem.observation_count - problem.column_count)),
            ]
        )


def _solve_laplace(
    problem: RegressionProblem, y: Array | None = None, counts: Array | None = None
) -> Array:
    y = problem.y[None] if y is None else y
    counts = problem.counts[None] if counts is None else counts
    beta = solve_least_absolute(problem.columns, y, counts).beta
    scale = np.vecdot(counts / problem.observation_count, np.abs(y - beta @ problem.columns))
    return np.column_stack([beta, np.log(scale + 1e-100)])
