"""The base class of multivariate normal solutions, and the fit by sample moments."""

from abc import abstractmethod
from functools import cached_property

import numpy as np

from hellingerpm.inference.solution import OUTLIER_WEIGHT, Solution
from hellingerpm.multivariate.problem import AffineFrame, MultivariateProblem
from hellingerpm.multivariate.sandwich import RadialSandwich, build_moment_sandwich
from hellingerpm.numerics.compilation import Array
from hellingerpm.robust.mcd_steps import DIAGONAL_JITTER, compute_moments_batch

# The maximum number of values in one simulated sample, and in one batch of refits.
_MAX_SIMULATED_VALUES, _BATCH_ELEMENT_COUNT = 50_000_000, 2_000_000


class MultivariateSolution(Solution):
    """A mean and a covariance; `values` is the mean followed by the flattened covariance."""

    def __init__(self, problem: MultivariateProblem, values: Array) -> None:
        self.problem, self.values, self.counts = problem, values, problem.counts
        self.dependence = problem.dependence
        self.mean = values[: problem.column_count]
        self.cov = values[problem.column_count :].reshape(
            problem.column_count, problem.column_count
        )

    @property
    @abstractmethod
    def fitted_frame(self) -> AffineFrame:
        """The frame in which the fitted distribution is standard normal."""

    @abstractmethod
    def refit_normal(self, points: Array) -> Array:
        """Return `values` for a batch of samples, given as points in `fitted_frame`."""

    @property
    def parameters_per_response(self) -> int:
        """Two: a mean and a variance."""
        return 2

    @cached_property
    def total_weight(self) -> float:
        """The total weight of the observations."""
        return float(self.compute_weights() @ self.counts)

    def compute_fitted(self) -> Array:
        """Return the mean, once for each row."""
        return np.broadcast_to(self.mean, self.problem.data.shape)

    def compute_residuals(self) -> Array:
        """Return each row minus the mean."""
        return self.problem.data - self.mean

    def refit_simulated(self, kind: str, rng: np.random.Generator, replicate_count: int) -> Array:
        """Refit to simulated samples. For a sample, the residual bootstrap is the pairs one."""
        if kind == "residual":
            return self.refit_resampled("pairs", rng, replicate_count)[0]
        # Simulate only as many rows as are inliers; including the outliers would overstate the
        # precision.
        inlier_count = float(self.counts @ (self.compute_weights() >= OUTLIER_WEIGHT))
        shape = (
            self.problem.column_count + 1,
            max(round(inlier_count), self.problem.column_count + 1),
        )
        if shape[0] * shape[1] > _MAX_SIMULATED_VALUES:
            raise ValueError(
                f"A parametric bootstrap can simulate {_MAX_SIMULATED_VALUES // shape[0]:,} "
                f'rows of these columns at most, not {shape[1]:,}. Use kind="pairs".'
            )
        batch_size, refits = max(_BATCH_ELEMENT_COUNT // (shape[0] * shape[1]), 1), []
        for start in range(0, replicate_count, batch_size):
            points = rng.standard_normal((min(batch_size, replicate_count - start), *shape))
            points[:, 0] = 1.0
            refits.append(self.refit_normal(points))
        return np.concatenate(refits)


def apply_bessel_correction(
    values: Array, column_count: int, observation_count: Array | float
) -> Array:
    """Multiply the covariances in a batch of `values` by n / (n - 1), in place."""
    values[:, column_count:] *= np.reshape(
        observation_count / np.maximum(observation_count - 1.0, 0.5), (-1, 1)
    )
    return values


class MomentSolution(MultivariateSolution):
    """The sample mean and unbiased sample covariance of all rows, or of an exact fit's rows.

    Attributes
    ----------
    weights
        1 for each selected row and 0 for the others.
    points, moments
        All rows, and the moment matrix of the selected rows, in the coordinates of `frame`.
    """

    has_model_covariance = True

    def __init__(
        self,
        problem: MultivariateProblem,
        values: Array,
        weights: Array,
        frame: AffineFrame,
        points: Array,
        moments: Array,
        exact_fit: bool,
    ) -> None:
        super().__init__(problem, values)
        self.weights, self.exact_fit = weights, exact_fit
        self.frame, self.points, self.moments = frame, points, moments

    @cached_property
    def fitted_frame(self) -> AffineFrame:
        """The frame of the fit, with diagonal jitter so that a singular covariance has one."""
        moments = self.moments[0]
        jitter = DIAGONAL_JITTER * np.where(moments.diagonal() > 0, moments.diagonal(), 1e-6)
        cholesky_factor = np.linalg.cholesky(moments + np.diag(jitter))[1:, 1:]
        return AffineFrame(
            self.mean,
            self.frame.cholesky_factor
            @ cholesky_factor
            * np.sqrt(self.total_weight / (self.total_weight - 1)),
        )

    def compute_weights(self) -> Array:
        """Return 1 for the selected rows and 0 for the others."""
        return self.weights

    def compute_affinity(self) -> float:
        """Return the square root of the fraction of rows on an exact fit; otherwise NaN."""
        return (
            float(np.sqrt(self.total_weight / self.problem.observation_count))
            if self.exact_fit
            else np.nan
        )

    @cached_property
    def _sandwich(self) -> RadialSandwich:
        return build_moment_sandwich(self.problem, self.weights, self.mean, self.cov)

    def compute_covariance(self) -> Array:
        """Return the covariance under normality, or the sandwich for dependent rows."""
        if self.dependence.is_specified:
            return self._sandwich.compute_covariance()
        column_count = self.problem.column_count
        matrix = np.zeros((self.values.size,) * 2)
        matrix[:column_count, :column_count] = self.cov / self.total_weight
        with np.errstate(over="ignore", invalid="ignore"):
            products = np.einsum("ik,jl->ijkl", self.cov, self.cov) / (self.total_weight - 1)
            matrix[column_count:, column_count:] = (products + products.swapaxes(2, 3)).reshape(
                column_count**2, -1
            )
        return matrix

    def compute_variances(self) -> Array:
        """Return the diagonal of `compute_covariance`."""
        if self.dependence.is_specified:
            return self._sandwich.compute_variances()
        diagonal = self.cov.diagonal()
        with np.errstate(over="ignore"):
            products = self.cov**2 + np.outer(diagonal, diagonal)
        return np.r_[diagonal / self.total_weight, products.ravel() / (self.total_weight - 1)]

    def compute_degrees_of_freedom(self) -> Array | float:
        """Return the number of selected observations minus one, or the sandwich's value."""
        if self.dependence.is_specified:
            return self._sandwich.compute_degrees_of_freedom()
        return self.total_weight - 1

    def refit_weighted(self, counts: Array) -> Array:
        """Return the weighted moments of the selected rows, or NaN where they are a minority."""
        weights = counts * self.weights
        total_weight = weights.sum(axis=1)
        values = self.frame.to_reported(compute_moments_batch(self.points, weights))
        values[total_weight < self.problem.observation_count / 2] = np.nan
        return apply_bessel_correction(values, self.problem.column_count, total_weight)

    def refit_normal(self, points: Array) -> Array:
        """Return the moments of each sample."""
        moments = compute_moments_batch(points, np.ones(points.shape[::2]))
        return apply_bessel_correction(
            self.fitted_frame.to_reported(moments),
            self.problem.column_count,
            float(points.shape[2]),
        )

    def list_notes(self) -> list[str]:
        """Return a note if the fit is exact."""
        if not self.exact_fit:
            return []
        return [
            f"This is an exact fit: {self.total_weight:.0f} of "
            f"{self.problem.observation_count:.0f} rows lie in one hyperplane, "
            "so the covariance is singular."
        ]


def fit_moments(problem: MultivariateProblem) -> MomentSolution:
    """Return the sample mean and the unbiased sample covariance."""
    return fit_selected_moments(problem, np.ones(problem.counts.size, dtype=bool), exact_fit=False)


def fit_selected_moments(
    problem: MultivariateProblem, mask: Array, exact_fit: bool
) -> MomentSolution:
    """Return the sample mean and the unbiased sample covariance of the rows in `mask`."""
    data, counts = problem.data[mask], problem.counts[mask]
    with np.errstate(over="ignore", invalid="ignore"):
        # Subtracting the first row makes the mean of a constant column exact.
        mean = data[0] + np.average(data - data[0], axis=0, weights=counts)
        max_deviations = np.abs(data - mean).max(axis=0)
        if not np.isfinite(max_deviations**2).all():
            raise ValueError(
                "y has values so large that the covariance overflows. Remove them, or use "
                'method="hellinger".'
            )
    default_scales = np.abs(problem.frame.cholesky_factor).max(axis=1)
    frame = AffineFrame(mean, np.diag(np.where(max_deviations > 0, max_deviations, default_scales)))
    points, weights = frame.to_points(problem.data)[None], mask.astype(np.float64)
    moments = compute_moments_batch(points, (weights * problem.counts)[None])
    values = apply_bessel_correction(
        frame.to_reported(moments), problem.column_count, float(counts.sum())
    )
    return MomentSolution(problem, values[0], weights, frame, points, moments, exact_fit)
