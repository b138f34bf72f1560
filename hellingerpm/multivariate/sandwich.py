"""Sandwich covariance of a weighted mean and covariance, whose weights depend on distance."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from hellingerpm.inference.sandwich import (
    MIN_BREAD_EIGENVALUE,
    SandwichEstimate,
    compute_influence_sandwich,
)
from hellingerpm.multivariate.objective import MultivariateObjective
from hellingerpm.multivariate.problem import MultivariateProblem
from hellingerpm.numerics.compilation import Array

_CHUNK_ELEMENT_COUNT = 200_000
_MIN_CHUNK_ROW_COUNT = 50


@dataclass(frozen=True, eq=False)
class RadialSandwich:
    """The empirical influence function of a weighted mean and covariance.

    With r a row's residual divided by each column's standard deviation, its standardized influence
    on the mean is ``mean_coefficients * r``, and on the covariance
    ``product_coefficients * outer(r, r) + correlation_coefficients * correlation``.

    A covariance of 100 columns has 10,000 entries, so independent rows are summed in chunks, and
    their variances do not need the full matrix.
    """

    problem: MultivariateProblem
    weights: Array
    mean: Array
    cov: Array
    mean_coefficients: Array
    product_coefficients: Array
    correlation_coefficients: Array

    @cached_property
    def _total_weight(self) -> float:
        return max(float(self.weights @ self.problem.counts), 2.0)

    @cached_property
    def _sd(self) -> Array:
        return np.sqrt(self.cov.diagonal()) + 1e-150

    @cached_property
    def _scales(self) -> Array:
        """The factors that convert the influence on each estimate to the data's units."""
        return np.r_[self._sd, np.outer(self._sd, self._sd).ravel()]

    def _generate_influences(self) -> Iterator[tuple[Array, Array]]:
        """Yield the counts and the standardized influences of each chunk of rows."""
        problem, correlation = self.problem, self.cov / self._sd / self._sd[:, None]
        chunk_size = max(_CHUNK_ELEMENT_COUNT // self._scales.size, _MIN_CHUNK_ROW_COUNT)
        for start in range(0, problem.counts.size, chunk_size):
            rows = slice(start, start + chunk_size)
            has_weight = self.weights[rows, None] > 0
            residuals = np.where(has_weight, problem.data[rows] - self.mean, 0.0) / self._sd
            weighted_residuals = self.product_coefficients[rows, None] * residuals
            cov_influence = weighted_residuals[:, :, None] * residuals[:, None]
            cov_influence += self.correlation_coefficients[rows, None, None] * correlation
            mean_influence = self.mean_coefficients[rows, None] * residuals
            influence = np.hstack([mean_influence, cov_influence.reshape(len(residuals), -1)])
            yield problem.counts[rows], influence

    @cached_property
    def _dependent_estimate(self) -> SandwichEstimate:
        influence = np.vstack([influence for _, influence in self._generate_influences()]).T
        problem = self.problem
        return compute_influence_sandwich(
            influence, self.weights, problem.counts, problem.dependence
        )

    @cached_property
    def _power_sums(self) -> Array:
        """The sums of the second and of the fourth powers of the influences."""
        sums = np.zeros((2, self._scales.size))
        for counts, influence in self._generate_influences():
            squares = influence**2
            sums += counts @ squares, counts @ squares**2
        return sums

    @property
    def _bessel_factor(self) -> float:
        return self._total_weight / (self._total_weight - 1)

    def compute_covariance(self) -> Array:
        """Return the covariance of the mean and the flattened covariance."""
        if self.problem.dependence.is_correlated:
            matrix = self._dependent_estimate.covariance
        else:
            matrix = sum(
                (influence.T * counts) @ influence
                for counts, influence in self._generate_influences()
            ) * np.array(self._bessel_factor)
        with np.errstate(over="ignore"):
            return matrix * self._scales * self._scales[:, None]

    def compute_variances(self) -> Array:
        """Return the diagonal of `compute_covariance`."""
        if self.problem.dependence.is_correlated:
            return self.compute_covariance().diagonal()
        with np.errstate(over="ignore"):
            return self._bessel_factor * self._power_sums[0] * self._scales**2

    def compute_degrees_of_freedom(self) -> Array:
        """Return Satterthwaite's degrees of freedom, ``2 v**2 / Var(v)``, of each variance v."""
        if self.problem.dependence.is_correlated:
            return self._dependent_estimate.degrees_of_freedom
        square_sums, fourth_power_sums = self._power_sums
        relative_variance = fourth_power_sums / (square_sums**2 + 1e-300) - 1 / self._total_weight
        return np.clip(2 / np.maximum(relative_variance, 1e-300), 1.0, self._total_weight - 1)


def build_moment_sandwich(
    problem: MultivariateProblem, weights: Array, mean: Array, cov: Array
) -> RadialSandwich:
    """Return the sandwich of a mean and a covariance with fixed `weights`."""
    fractions = weights / (weights @ problem.counts)
    return RadialSandwich(problem, weights, mean, cov, fractions, fractions, -fractions)


def compute_radial_sandwich(
    problem: MultivariateProblem, objective: MultivariateObjective, mean: Array, cov: Array
) -> RadialSandwich:
    """Return the sandwich at the point of the last `objective.compute_gradient` call.

    The bread assumes an elliptical distribution, so it is one scalar each for location, shape and
    size. The meat is empirical.
    """
    column_count, weights = objective.column_count, objective.weights[0]
    step = objective.density.bandwidth / np.sqrt(2 * column_count)
    inner_weights, outer_weights = (
        objective.look_up_weights(
            objective.compute_quantile_residuals(objective.squared_distances * np.exp(log_factor))
        )[0]
        for log_factor in (-step, step)
    )
    counts = problem.counts * (weights > 0)
    squared_distances = np.where(weights > 0, objective.squared_distances[0], 0.0)
    total_weight = max(float(weights @ counts), 2.0)
    # Central differences of the weights in the log squared distance, divided by the total weight.
    derivatives = counts * (outer_weights - inner_weights) / (2 * step * total_weight)
    size_scores = squared_distances / column_count - 1
    location_bread, shape_bread, size_bread = (
        total_weight * max(1 + derivatives @ sensitivity, MIN_BREAD_EIGENVALUE)
        for sensitivity in (
            np.full(weights.size, 2 / column_count),
            2 * squared_distances / (column_count * (column_count + 2)),
            size_scores,
        )
    )
    trace_terms = size_scores / size_bread - squared_distances / (column_count * shape_bread)
    coefficients = weights / location_bread, weights / shape_bread, weights * trace_terms
    return RadialSandwich(problem, weights, mean, cov, *coefficients)
