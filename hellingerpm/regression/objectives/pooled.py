"""The pooled affinity, as an objective for `maximize_objective`."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from hellingerpm.estimation.affinity import compute_pooled_increase
from hellingerpm.estimation.pooled_density import PooledDensity, WeightTable
from hellingerpm.numerics.compilation import Array
from hellingerpm.regression.objectives.row_objective import RowObjective
from hellingerpm.regression.problem import RegressionProblem


class ResidualAdjustments(NamedTuple):
    """Adjustments of the quantile residuals and weights for masking and overdispersion.

    Attributes
    ----------
    inlier_weights
        Each row's probability of not belonging to a cluster of outliers, or None. It multiplies
        the row's weight, and its count in the density estimate.
    correlation
        The intraclass correlation of the trials of an overdispersed binomial response.
    log_alpha
        If not None, Poisson residuals are those of a negative binomial with this log shape.
    variance_weights
        A factor on the weight of overdispersed rows with many trials or much exposure, or None.
    """

    inlier_weights: Array | None = None
    correlation: float = 0.0
    log_alpha: float | None = None
    variance_weights: Array | None = None

    @property
    def overdispersed(self) -> bool:
        """Whether the responses vary more than a family with no dispersion allows."""
        return self.correlation > 0 or self.log_alpha is not None

    def take_rows(self, rows: Array | slice) -> ResidualAdjustments:
        """Return the adjustments of a subset of the rows."""
        inlier, variance = self.inlier_weights, self.variance_weights
        return self._replace(
            inlier_weights=None if inlier is None else inlier[rows],
            variance_weights=None if variance is None else variance[rows],
        )

    def multiply_weights(self, weights: Array) -> Array:
        """Return `weights` times the inlier and variance weights."""
        for factor in (self.inlier_weights, self.variance_weights):
            weights = weights if factor is None else weights * factor
        return weights


def compute_beta_binomial_sd_ratio(trials: Any, correlation: float) -> Any:
    """Return the ratio of a beta-binomial standard deviation to the binomial one."""
    return np.sqrt(1 + (trials - 1) * correlation)


class PooledObjective(RowObjective):
    """The weighted likelihood whose weights compare the residuals' density with the model's.

    Attributes
    ----------
    shared_state
        For a block of a larger problem: the weight table of all rows, and the block's residuals.
    """

    weight_table: WeightTable
    shared_state: tuple[WeightTable, tuple[Array, Array]] | None = None

    def __init__(
        self,
        problem: RegressionProblem,
        density: PooledDensity,
        adjustments: ResidualAdjustments,
        batch_size: int = 1,
        y: Array | None = None,
        counts: Array | None = None,
    ) -> None:
        super().__init__(problem, batch_size, y, counts)
        self.density, self.adjustments = density, adjustments
        family = problem.family
        # Quasi-likelihood: the log-likelihood is divided by the dispersion factor.
        self.temperature = 1.0
        if adjustments.correlation and problem.known_values is not None:
            self.temperature = (
                compute_beta_binomial_sd_ratio(
                    np.median(problem.known_values), adjustments.correlation
                )
                ** 2
            )
        if adjustments.log_alpha is not None:
            self.temperature = 1 + np.median(problem.y[:1000].clip(0)) * np.exp(
                -adjustments.log_alpha
            )
        self.trust_radius *= self.temperature**0.5
        if (
            family.nuisance_links == ("log",)
            and not family.discrete
            and family.has_linear_predictor
        ):
            # The weights depend on the dispersion, which cancels up to 40% of each scoring step in
            # it.
            self.step_scaling = np.ones(problem.parameter_count)
            self.step_scaling[problem.column_count :] = max(1.7 - density.bandwidth, 1.0) ** 0.5

    def compute_quantile_residuals(
        self, point: Sequence[Array], logp: Array
    ) -> tuple[Array, Array]:
        """Return the lower and upper quantile residual of each response at `point`."""
        family, (_, correlation, log_alpha, _) = self.problem.family, self.adjustments
        if log_alpha is not None and family.overdispersed is not None:
            family, point = family.overdispersed, [point[0], np.full((len(logp), 1), log_alpha)]
            logp = family.compute_logp_and_scores(self.y, point)[0]
        lower, upper = family.compute_quantile_residuals(self.y, point, logp)
        if not correlation:
            return lower, upper
        sd_ratio = compute_beta_binomial_sd_ratio(point[-1], correlation)
        return lower / sd_ratio, upper / sd_ratio

    def look_up_weights(self, lower: Array, upper: Array) -> tuple[Array, Array]:
        """Return the coefficient and nuisance weights of residuals, from the current table."""
        weights, nuisance_weights = self.density.compute_weights(self.weight_table, lower, upper)
        multiply = self.adjustments.multiply_weights
        return multiply(weights), multiply(nuisance_weights)

    @property
    def density_counts(self) -> Array:
        """The rows' counts in the density estimate."""
        inlier_weights = self.adjustments.inlier_weights
        return self.counts if inlier_weights is None else self.counts * inlier_weights

    def compute_weights(self) -> tuple[Array, Array, Array]:
        """Estimate the quantile residuals' density, and return the weights and the affinity."""
        if self.shared_state is None:
            self.residual_intervals = self.compute_quantile_residuals(self.point, self.logp)
            self.weight_table = self.density.compute_weight_table(
                *self.residual_intervals, self.density_counts
            )
        else:
            self.weight_table, self.residual_intervals = self.shared_state
        return *self.look_up_weights(*self.residual_intervals), self.weight_table.affinity

    def compute_density_ratios(self) -> Array:
        """Return the first batch entry's density ratios, before any other weight."""
        return self.density.compute_weights(self.weight_table, *self.residual_intervals)[0][0]

    @property
    def total_weight(self) -> float:
        """The total weight of the rows at the current iterate."""
        return float(self.total_weights.sum())

    def map_blocks[T](self, function: Callable[[PooledObjective], T]) -> list[T]:
        """Apply `function` to this objective, which is a single block."""
        with np.errstate(all="ignore"):
            return [function(self)]

    def compute_logp_increase(self, logp: Array) -> Array:
        """Return the increase of the pooled log pseudo-likelihood."""
        return (
            compute_pooled_increase(
                self.total_weights, logp / self.temperature, self.logp / self.temperature
            )
            * self.temperature
        )
