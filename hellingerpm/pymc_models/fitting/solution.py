"""The result that all fits of a PyMC model share."""

from abc import abstractmethod
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from hellingerpm.estimation.optimizer import OptimizerResult
from hellingerpm.families.quantile_residuals import interpolate_residuals
from hellingerpm.inference.solution import OptimizerPath, Solution
from hellingerpm.numerics.compilation import Array
from hellingerpm.pymc_models.fitting.factorization import (
    Matrix,
    compute_squared_row_norms,
    to_dense,
)
from hellingerpm.pymc_models.fitting.parsed_model import ParsedModel
from hellingerpm.pymc_models.fitting.weights import HellingerWeights
from hellingerpm.pymc_models.fitting.whitening import AffineWhitening

# A row with a larger hat value is one of a few that determine some parameter.
HIGH_LEVERAGE = 0.1
# The maximum order of a returned covariance matrix: 800 MB.
_MAX_COVARIANCE_ORDER = 10_000


@dataclass(eq=False, kw_only=True)
class ModelSolution(Solution):
    """A fit of a PyMC model. It holds no objective, so that it can be pickled.

    Attributes
    ----------
    theta
        The unconstrained coordinates, of shape (1, size).
    path_points
        All coordinates at each iteration of `optimizer_result`.
    covariance_factor
        A matrix R such that ``R @ R.T`` is the covariance of `theta`.
    conditional_errors
        The standard error of each coordinate given the others.
    degrees_of_freedom
        Those of each coordinate.
    whitening
        The parameterization in which the posterior is sampled.
    leverages
        The rows' hat values.
    logp_variances
        The approximate posterior variance of each row's log density.
    inlier_weights
        Each row's probability of not belonging to a cluster of outliers. It multiplies
        `row_weights`.
    weight_function
        None for the ordinary likelihood.
    """

    parsed: ParsedModel
    optimizer_result: OptimizerResult
    theta: Array
    values: Array
    path_points: Array
    covariance_factor: Matrix
    conditional_errors: Array
    degrees_of_freedom: Array
    whitening: AffineWhitening
    leverages: Array
    logp_variances: Array
    row_weights: Array
    weight_function: HellingerWeights | None
    inlier_weights: Array | float = 1.0
    exact_fit: bool = False

    def __post_init__(self) -> None:
        self.converged = bool(self.optimizer_result.converged[0])
        self.n_iter = int(self.optimizer_result.n_iter[0])
        self.counts, self.dependence = np.ones(self.row_weights.size), self.parsed.dependence

    @abstractmethod
    def compute_bootstrap_residuals(self) -> tuple[Array, Array]:
        """Return the bounds of the quantile residuals that a residual bootstrap resamples."""

    def simulate_residuals(self, kind: str, rng: np.random.Generator, size: int) -> Array:
        """Return `size` sets of quantile residuals, of the `kind` "residual" or "parametric"."""
        shape = (size, self.counts.size)
        if kind == "parametric":
            return rng.normal(size=shape)
        segments = self.parsed.build_problem().segments
        rows = np.hstack([rng.integers(i.start, i.stop, (size, r.size)) for _, r, i in segments])
        lower, upper = (bound[0, rows] for bound in self.compute_bootstrap_residuals())
        return interpolate_residuals(lower, upper, rng.random(shape)).clip(-7.0, 7.0)

    def compute_weights(self) -> Array:
        """Return each row's weight."""
        return self.row_weights * self.inlier_weights

    def compute_fitted(self) -> Array:
        """Return each row's expected response."""
        return self.parsed.build_problem().compute_mean(self.theta)[0]

    def compute_residuals(self) -> Array:
        """Return each row's response minus its expected response."""
        return self.parsed.build_problem().y[0] - self.compute_fitted()

    def compute_covariance(self) -> Array:
        """Return the covariance of the reported values, by the delta method."""
        if self.values.size > _MAX_COVARIANCE_ORDER:
            raise ValueError(
                f"cov is limited to {_MAX_COVARIANCE_ORDER:,} parameters, and the model has "
                f"{self.values.size:,}. Use se."
            )
        return to_dense(self._reported_factor @ self._reported_factor.T)

    def compute_variances(self) -> Array:
        """Return the diagonal of the covariance."""
        return compute_squared_row_norms(self._reported_factor)

    def compute_coordinate_variances(self) -> Array:
        """Return the variance of each coordinate of `theta`."""
        return compute_squared_row_norms(self.covariance_factor)

    def compute_degrees_of_freedom(self) -> Array:
        """Return each value's: the variance-weighted harmonic mean of its coordinates'."""
        errors = np.sqrt(self.compute_coordinate_variances())
        terms = self._reported_jacobian * errors
        with np.errstate(all="ignore"):
            inverse = compute_squared_row_norms(terms * self.degrees_of_freedom**-0.5)
            result = compute_squared_row_norms(terms) / inverse
        return np.where(result > 0, result, self.degrees_of_freedom.min())

    def compute_affinity(self) -> float:
        """Return the pooled affinity, averaged over the observed variables by their rows."""
        return min(float(self.optimizer_result.affinity[0]), 1.0)

    def get_path(self) -> OptimizerPath:
        """Return the optimizer's iterations."""
        _, affinity, step_lengths = map(np.array, zip(*self.optimizer_result.path))
        return OptimizerPath(self.parsed.compute_reported(self.path_points), affinity, step_lengths)

    @property
    def overdispersions(self) -> Array:
        """The variance of each variable's quantile residuals if it is overdispersed; else 1."""
        if self.weight_function is None:
            return np.ones(len(self.parsed.observed))
        return np.square(self.weight_function.residual_scales)

    def list_notes(self) -> list[str]:
        """Return a sentence for each overdispersed variable."""
        return [
            f"The residuals of {name!r} spread {dispersion**0.5:.1f} times as widely as its "
            "distribution allows. The weights and the posterior allow for that."
            for name, dispersion in zip(self.parsed.observed_names, self.overdispersions)
            if dispersion > 1.44
        ]

    @cached_property
    def _reported_jacobian(self) -> Matrix:
        with np.errstate(all="ignore"):
            return self.parsed.compute_reported_jacobian(self.theta[0])

    @cached_property
    def _reported_factor(self) -> Matrix:
        with np.errstate(all="ignore"):
            return self._reported_jacobian @ self.covariance_factor
