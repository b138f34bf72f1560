"""The `Solution` interface that every estimator returns, in NumPy arrays."""

from abc import ABC, abstractmethod
from functools import cached_property
from typing import NamedTuple

import numpy as np

from hellingerpm.inference.bootstrap import run_bootstrap
from hellingerpm.inference.dependence import INDEPENDENT, RowDependence
from hellingerpm.inference.row_weights import resample_counts
from hellingerpm.numerics.compilation import Array

# A row is an outlier when its weight is below this.
OUTLIER_WEIGHT = 0.1
# A secondary mode has at least this fraction of the fit's affinity: sqrt(36 / 64), for two
# clusters with 36% and 64% of the rows.
SECONDARY_MODE_AFFINITY_RATIO = 0.75
_DEFAULT_DRAW_COUNT = 1000
# A sandwich's off-diagonal entries vary less than those of a Wishart matrix with the diagonal's
# degrees of freedom: by a factor of 1.5 for normal predictors, and more for factors.
_WISHART_FACTOR = 2.0


class OptimizerPath(NamedTuple):
    """The reported parameters, affinity and step length at each iteration."""

    values: Array
    affinity: Array
    step_length: Array


class SecondaryMode(NamedTuple):
    """Another local maximum whose affinity is close to the fit's."""

    values: Array
    affinity: float


class Solution(ABC):
    """A point estimate with its diagnostics. Expensive quantities are computed lazily.

    Attributes
    ----------
    values
        The reported parameters in one flat vector, in the data's units.
    counts
        The frequency weight or the sampling weight of each row.
    sampling_weights
        `counts` if they are sampling weights, with a mean of 1; otherwise None.
    dependence
        The clusters or the autocorrelation that standard errors and resamples allow for.
    exact_fit
        Whether most rows have zero residuals, so that the fitted scale is zero.
    has_model_covariance
        Whether the covariance for independent, unweighted rows is the model's, and no sandwich.
    allows_missing_values
        Whether a converged solution can have NaN for some values or variances.
    """

    allows_missing_values = False
    values: Array
    counts: Array
    dependence: RowDependence = INDEPENDENT
    sampling_weights: Array | None = None
    converged: bool = True
    n_iter: int = 0
    exact_fit: bool = False
    has_model_covariance: bool = False

    @abstractmethod
    def compute_weights(self) -> Array:
        """Return each row's weight, in [0, 1]."""

    @abstractmethod
    def compute_fitted(self) -> Array:
        """Return each row's expected response."""

    @abstractmethod
    def compute_residuals(self) -> Array:
        """Return each row's response minus its expected response."""

    @abstractmethod
    def compute_covariance(self) -> Array | None:
        """Return the covariance of `values`, or None if it requires a bootstrap."""

    @abstractmethod
    def refit_weighted(self, counts: Array) -> Array:
        """Return `values` for each row of `counts`, of shape (batch, rows); NaN where it fails."""

    @abstractmethod
    def refit_simulated(self, kind: str, rng: np.random.Generator, replicate_count: int) -> Array:
        """Return `values` for each simulated data set of `kind` "residual" or "parametric"."""

    def refit_resampled(
        self, kind: str, rng: np.random.Generator, replicate_count: int
    ) -> tuple[Array, Array]:
        """Return `values` and the row counts of each resample of `kind` "pairs" or "bayesian"."""
        counts = resample_counts(
            self.frequencies,
            kind,
            rng,
            replicate_count,
            self.parameters_per_response,
            self.dependence,
        )
        return self.refit_normalized(counts), counts

    def refit_normalized(self, counts: Array) -> Array:
        """Call `refit_weighted` with resampled frequencies, weighted and scaled to their total."""
        if self.sampling_weights is not None:
            counts = counts * self.sampling_weights
        return self.refit_weighted(counts * (self.counts.sum() / counts.sum(axis=1, keepdims=True)))

    @property
    def frequencies(self) -> Array:
        """The number of observations in each row, which a bootstrap resamples."""
        return self.counts if self.sampling_weights is None else np.ones(self.counts.size)

    @property
    def parameters_per_response(self) -> int:
        """The number of parameters estimated from each response variable."""
        return self.values.size

    def compute_variances(self) -> Array | None:
        """Return the diagonal of `compute_covariance`; subclasses may avoid the full matrix."""
        covariance = self.compute_covariance()
        return None if covariance is None else covariance.diagonal()

    @cached_property
    def default_draws(self) -> Array:
        """The seeded pairs bootstrap that is used where `compute_covariance` returns None."""
        draws = run_bootstrap(self, _DEFAULT_DRAW_COUNT, "pairs", random_seed=0)
        return draws[~(np.isnan(draws) & ~np.isnan(self.values)).any(axis=1)]

    def compute_degrees_of_freedom(self) -> Array | float:
        """Return the degrees of freedom of the t quantiles in intervals, for all or each value."""
        return np.inf

    def compute_wishart_degrees_of_freedom(self) -> Array | float:
        """Return the degrees of freedom of the covariance as a Wishart matrix, for joint tests.

        A covariance from the model is known up to one factor, which the F distribution allows for.
        """
        if self.dependence.clusters:
            max_rank = min(self.dependence.cluster_counts) - 1.0
            return np.minimum(self.compute_degrees_of_freedom(), max_rank)
        is_weighted_or_dependent = self.dependence.is_specified or self.sampling_weights is not None
        if self.has_model_covariance and not is_weighted_or_dependent:
            return np.inf
        return _WISHART_FACTOR * self.compute_degrees_of_freedom()

    def check_bootstrap(self, kind: str) -> None:
        """Raise a ValueError if the bootstrap of this `kind` is invalid for the estimate."""
        if self.dependence.is_correlated and kind in ("residual", "parametric"):
            keyword, units = (
                ("cluster", "whole clusters")
                if self.dependence.clusters
                else ("hac_lags", "blocks of consecutive rows")
            )
            raise ValueError(
                f"kind={kind!r} draws independent errors, which contradicts {keyword}. "
                f'Use kind="pairs" or kind="bayesian", which resample {units}.'
            )

    def compute_exact_bounds(self, tail: float) -> Array | None:
        """Return bounds with probability `tail` on each side, or None if Wald bounds apply."""
        return None

    def compute_robust_r_squared(self) -> float:
        """Return the weighted coefficient of determination, or NaN if undefined."""
        return np.nan

    def compute_affinity(self) -> float:
        """Return the affinity between the fitted model and the data, or NaN if undefined."""
        return np.nan

    def get_path(self) -> OptimizerPath:
        """Return the optimizer's iterates; for a non-iterative method, only the estimate."""
        return OptimizerPath(self.values[None], np.array([self.compute_affinity()]), np.zeros(1))

    def find_secondary_mode(self) -> SecondaryMode | None:
        """Return another local maximum whose affinity is close to the fit's, or None."""
        return None

    def describe_degeneracy(self) -> str | None:
        """Return why the data set no bounds on the estimate, or None if they do."""
        return None

    def list_family_advice(self) -> list[str]:
        """Return the summary's notes on other families that may suit the responses."""
        return []

    def list_notes(self) -> list[str]:
        """Return the notes to print in the summary."""
        return []
