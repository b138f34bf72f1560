"""The base class of regression solutions, and the exact fit."""

from abc import abstractmethod
from collections.abc import Callable
from functools import cached_property

import numpy as np

from hellingerpm.families.rounding import Atom
from hellingerpm.inference.bootstrap import MAX_EXPANDED_ROWS
from hellingerpm.inference.solution import OUTLIER_WEIGHT, Solution
from hellingerpm.numerics.compilation import Array
from hellingerpm.regression.problem import RegressionProblem
from hellingerpm.regression.response_checks import (
    describe_atom,
    describe_skewness,
    find_boundary_atom,
    fits_only_atom,
)
from hellingerpm.regression.solutions.separation import (
    compute_boundary_interval,
    count_unbounded_directions,
)

# In working units, a smaller residual counts as zero.
_EXACT_FIT_TOLERANCE = 1e-9
# A resample that omits a cluster keeps it at this weight, so that its fixed effect is identified.
_OMITTED_CLUSTER_WEIGHT = 1e-7


class RegressionSolution(Solution):
    """An estimate `theta` of a problem's parameters, in working coordinates."""

    # The dimension of the subspace of coefficients that have no finite estimate.
    unbounded_count = 0
    # Maps the solution and its working coefficients' covariance to a term that the formula omits.
    estimate_omitted_covariance: Callable[..., Array] | None = None
    # The step of rounding, in the data's units, whose variance the estimated noise excludes.
    rounding_interval = 0.0

    def __init__(self, problem: RegressionProblem, theta: Array) -> None:
        self.problem, self.theta = problem, theta
        self.counts, self.dependence = problem.counts, problem.dependence
        self.sampling_weights = problem.sampling_weights
        self.values = problem.to_reported(theta[None])[0]

    @cached_property
    def overdispersion(self) -> float:
        """The quasi-likelihood dispersion factor: 1 unless the fit allows for overdispersion."""
        return 1.0

    @abstractmethod
    def refit(self, problem: RegressionProblem, y: Array | None, counts: Array | None) -> Array:
        """Return `theta` for each row of `y` or of `counts`, with NaN where the refit fails.

        The other argument is None. `problem` is this one, or this one with its rows repeated.
        """

    @abstractmethod
    def compute_working_covariance(self) -> Array | None:
        """Return the covariance of `theta`, or None if only a bootstrap can give it."""

    def apply_rounding(self, problem: RegressionProblem) -> RegressionProblem:
        """Return `problem` with the family from which this estimate's responses are simulated."""
        return problem

    def check_bounded(self, cholesky_factor: Array) -> None:
        """Detect separation from the Fisher matrix's Cholesky factor, and record it."""
        self.unbounded_count = count_unbounded_directions(self.problem, cholesky_factor)
        if self.unbounded_count == self.problem.column_count and not self.problem.intercept_only:
            self.converged = False

    def list_notes(self) -> list[str]:
        """Report coefficients that have no finite estimate, or an ordinal model's thresholds."""
        if not self.unbounded_count or self.problem.intercept_only:
            return [self._describe_thresholds()] if self.problem.family.is_ordinal else []
        if self.unbounded_count == self.problem.column_count:
            cause = "Complete separation: the estimates of the coefficients are infinite."
        else:
            cause = (
                "Quasi-complete separation, as in a factor level with no events: the coefficients "
                "with very large standard errors have infinite estimates. The others are valid."
            )
        return [f"{cause} Model.sample() gives finite estimates through its priors."]

    def _describe_thresholds(self) -> str:
        design, column_count = self.problem.design, self.problem.column_count
        coefficients, gaps = np.split(self.values, [column_count])
        is_intercept = np.abs(design.basis @ design.constant) > 1e-9
        shift = coefficients[is_intercept][0] if is_intercept.sum() == 1 else 0.0
        thresholds = ", ".join(f"{value:.4g}" for value in np.cumsum([-shift, *gaps]))
        return (
            f"Without the intercept, the thresholds between the levels are {thresholds}. "
            "The gaps are their differences."
        )

    @cached_property
    def _boundary_atom(self) -> Atom | None:
        return find_boundary_atom(self.problem)

    def describe_degeneracy(self) -> str | None:
        """Report a continuous fit that describes only the responses tied at a floor or at zero."""
        problem, atom = self.problem, self._boundary_atom
        if atom is None or problem.family.discrete:
            return None
        if not fits_only_atom(atom, problem, self.compute_weights()):
            return None
        return (
            "The fit describes only the tied responses and rejects the others, so its intervals "
            f"are unbounded. {describe_atom(atom, problem)}"
        )

    def list_family_advice(self) -> list[str]:
        """Report a majority of responses at a floor or at zero, or else skewed residuals."""
        problem, atom, weights = self.problem, self._boundary_atom, self.compute_weights()
        if atom is not None:
            # Many zeros are ordinary among small counts.
            is_expected = problem.family.discrete and not fits_only_atom(atom, problem, weights)
            return (
                [] if is_expected else [self.describe_degeneracy() or describe_atom(atom, problem)]
            )
        if not (problem.family.is_normal and problem.family.has_free_scale and self.converged):
            return []
        note = None if self.exact_fit else describe_skewness(problem, self.theta, weights)
        return [note] if note else []

    @cached_property
    def _working_covariance(self) -> Array | None:
        covariance = self.compute_working_covariance()
        if covariance is None or self.estimate_omitted_covariance is None:
            return covariance
        covariance, block = covariance.copy(), (slice(self.problem.column_count),) * 2
        covariance[block] += self.estimate_omitted_covariance(self, covariance[block])
        return covariance

    @cached_property
    def sampling_covariance(self) -> Array:
        """The covariance of `theta`, from the bootstrap if there is no formula."""
        working = self._working_covariance
        if working is None:
            return np.atleast_2d(np.cov(self.problem.from_reported(self.default_draws).T))
        return working

    def compute_covariance(self) -> Array | None:
        """Return the covariance of the reported parameters."""
        working = self._working_covariance
        if working is None:
            return None
        jacobian = self.problem.compute_reported_jacobian(self.theta)
        with np.errstate(over="ignore", invalid="ignore"):
            return jacobian @ working @ jacobian.T

    def compute_exact_bounds(self, tail: float) -> Array | None:
        """Return the exact interval of a discrete sample whose estimate is on the boundary."""
        problem = self.problem
        if not (problem.family.discrete and problem.intercept_only and self.converged):
            return None
        bounds = compute_boundary_interval(
            problem, self.theta, self.compute_weights() >= OUTLIER_WEIGHT, tail
        )
        return None if bounds is None else np.sort(problem.to_reported(bounds), axis=0)

    def compute_fitted(self) -> Array:
        """Return each row's expected response."""
        problem, point = self.problem, self.problem.compute_point(self.theta[None])
        if not problem.family.location_scale:
            return problem.family.compute_mean(point)[0]
        fitted = problem.response_shift + problem.response_scale * problem.undo_noise_scaling(
            point[0][0]
        )
        return fitted if problem.offset is None else fitted + problem.offset

    def compute_residuals(self) -> Array:
        """Return each row's response minus its expected response."""
        problem = self.problem
        if not problem.family.location_scale:
            return problem.response - self.compute_fitted()
        return problem.response_scale * problem.undo_noise_scaling(
            problem.y - problem.compute_point(self.theta[None])[0][0]
        )

    def compute_robust_r_squared(self) -> float:
        """Return one minus the ratio of weighted sums of squares about the fit and the mean."""
        weights = self.compute_weights() * self.counts
        has_weight = weights > 0
        residuals, weights = self.compute_residuals()[has_weight], weights[has_weight]
        y = self.compute_fitted()[has_weight] + residuals
        if self.problem.identically_distributed or not has_weight.any() or np.ptp(y) == 0:
            return np.nan
        response_range = np.ptp(y)
        if self.problem.design.constant is not None:
            y = y - np.average(y, weights=weights)
        return float(
            1 - weights @ (residuals / response_range) ** 2 / (weights @ (y / response_range) ** 2)
        )

    def check_bootstrap(self, kind: str) -> None:
        """Reject a nonparametric bootstrap of a nearly saturated model with known dispersion."""
        super().check_bootstrap(kind)
        problem = self.problem
        if (
            kind != "parametric"
            and not problem.family.nuisance
            and problem.observation_count <= 2 * problem.column_count
        ):
            raise ValueError(
                f"The model is nearly saturated, with {problem.observation_count:.0f} rows, so "
                'resampling them would underestimate the variance. Use kind="parametric".'
            )

    def refit_weighted(self, counts: Array) -> Array:
        """Return the reported parameters for each row of `counts`."""
        if self.dependence.clusters and self.problem.design.sparse:
            counts = np.maximum(counts, _OMITTED_CLUSTER_WEIGHT)
        return self.problem.to_reported(self.refit(self.problem, None, counts))

    def refit_simulated(self, kind: str, rng: np.random.Generator, replicate_count: int) -> Array:
        """Return the reported parameters for new responses at the same design."""
        problem = self._expanded
        return problem.to_reported(
            self.refit(problem, self._simulate_responses(kind, rng, replicate_count), None)
        )

    def simulate_data(
        self, kind: str, rng: np.random.Generator, replicate_count: int
    ) -> tuple[Array, Array]:
        """Return the working design, as a batch of one, and simulated responses."""
        problem, y = self._expanded, self._simulate_responses(kind, rng, replicate_count)
        return problem.undo_noise_scaling(problem.columns)[None], problem.undo_noise_scaling(y)

    def _simulate_responses(
        self, kind: str, rng: np.random.Generator, replicate_count: int
    ) -> Array:
        problem = self.apply_rounding(self._expanded)
        point = problem.compute_point(np.tile(self.theta, (replicate_count, 1)))
        if kind == "parametric":
            y = problem.family.draw_responses(point, rng)
        else:
            y = self._resample_residuals(point, rng)
        return np.ascontiguousarray(y)

    @cached_property
    def _expanded(self) -> RegressionProblem:
        problem = self.problem
        if problem.has_unit_counts or problem.has_sampling_weights:
            return problem
        if problem.observation_count > MAX_EXPANDED_ROWS:
            raise ValueError(
                f"The frequency weights add up to more than {MAX_EXPANDED_ROWS:,}, the limit for "
                'residual and parametric bootstraps. Use kind="pairs".'
            )
        return problem.take_rows(self.repeated_rows, np.ones(self.repeated_rows.size))

    @cached_property
    def repeated_rows(self) -> Array:
        """Each row's index, repeated by its frequency weight."""
        return np.repeat(np.arange(self.counts.size), self.frequencies.astype(int))

    def _resample_residuals(self, point: list[Array], rng: np.random.Generator) -> Array:
        problem = self.apply_rounding(self._expanded)
        family = problem.family
        probabilities = None if self.sampling_weights is None else self.counts / self.counts.sum()
        indices = rng.choice(problem.y.size, point[0].shape, p=probabilities)
        if family.location_scale:
            # Correct the residuals' variance for the fitted degrees of freedom.
            inflation = np.sqrt(
                problem.observation_count / max(problem.observation_count - problem.column_count, 1)
            )
            noise = problem.known_values if problem.dispersion is None else np.exp(point[1][0])
            noise = 1.0 if noise is None else noise
            return point[0] + noise * inflation * ((problem.y - point[0][0]) / noise)[indices]
        bounds = problem.compute_quantile_residuals(self.theta)
        return family.resample_responses(bounds[0][0, indices], bounds[1][0, indices], point, rng)


class ExactSolution(RegressionSolution):
    """A fit on which most rows lie exactly. Its scale is zero, and it has no sampling error."""

    exact_fit = True

    def __init__(self, problem: RegressionProblem, beta: Array, exact_fit_mask: Array) -> None:
        # The other nuisance parameters are not identified at a scale of zero.
        other_nuisance = np.full(len(problem.family.nuisance) - 1, np.nan)
        super().__init__(problem, np.r_[beta, -np.inf, other_nuisance])
        self.exact_fit_mask = exact_fit_mask

    def compute_weights(self) -> Array:
        """Return 1 for the rows on the fit and 0 for the others."""
        return self.exact_fit_mask.astype(np.float64)

    def compute_residuals(self) -> Array:
        """Return the residuals, with exact zeros for the rows on the fit."""
        return np.where(self.exact_fit_mask, 0.0, super().compute_residuals())

    def compute_affinity(self) -> float:
        """Return the affinity of a point mass: the square root of the fraction of rows on it."""
        return float(np.sqrt(self.counts @ self.exact_fit_mask / self.problem.observation_count))

    def compute_working_covariance(self) -> Array:
        """Return zeros."""
        return np.zeros((self.theta.size, self.theta.size))

    def refit(self, problem: RegressionProblem, y: Array | None, counts: Array | None) -> Array:
        """Return the same fit, or NaN for a resample in which its rows are a minority."""
        if counts is not None:
            fraction = counts @ self.exact_fit_mask / problem.observation_count
        else:
            assert y is not None
            fraction = (
                np.abs(y - self.theta[: problem.column_count] @ problem.columns)
                < _EXACT_FIT_TOLERANCE
            ).mean(axis=1)
        return np.where(fraction[:, None] >= 0.5, self.theta, np.nan)

    def list_notes(self) -> list[str]:
        """Report that the fit is exact."""
        exact_count = self.counts @ self.exact_fit_mask
        total_count = self.problem.observation_count
        return [f"This is an exact fit: {exact_count:.0f} of {total_count:.0f} rows lie on it."]
