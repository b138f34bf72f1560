"""The Laplace approximation to the marginal posterior of a hierarchical model.

The joint mode would shrink the scale of the random effects to zero. So an outer optimization
updates the shared parameters, and at each of its points an inner one finds the effects' mode.
"""

from dataclasses import replace
from typing import Any, NamedTuple, Self

import numpy as np

from hellingerpm.estimation.optimizer import (
    GradientState,
    OptimizerOptions,
    OptimizerResult,
    maximize_objective,
)
from hellingerpm.numerics.compilation import Array
from hellingerpm.pymc_models.fitting.block import CoordinateBlock
from hellingerpm.pymc_models.fitting.factorization import factorize_sum, to_dense
from hellingerpm.pymc_models.fitting.objective import WeightedPosteriorObjective, weight_rows
from hellingerpm.pymc_models.fitting.problem import MAX_CHUNK_ENTRIES, ModelProblem
from hellingerpm.pymc_models.fitting.reweighting import LeaveOneOutReweighter
from hellingerpm.pymc_models.fitting.weights import round_weights

# The step of the finite differences, in standard errors.
_DIFFERENCE_STEP = 0.1
_INNER_OPTIONS = OptimizerOptions(tol=1e-5, max_iter=40)
_COARSE_INNER_OPTIONS = OptimizerOptions(tol=0.1, max_iter=12)
# After this many updates the weights are fixed, since a few rows may oscillate indefinitely.
_MAX_WEIGHT_UPDATES = 60
# After this many iterations the quadrature nodes are fixed, since new ones perturb the objective.
_MAX_NODE_UPDATES = 10
# With more transformed coordinates, their mixed derivatives omit the log determinant.
_MAX_MIXED_DERIVATIVE_SIZE = 6


class ResamplingFrequencies(NamedTuple):
    """The frequency of each row and of each coordinate's prior term in a cluster bootstrap."""

    rows: Array | float = 1.0
    coordinates: Array | float = 1.0


class LaplaceObjective:
    """``sum(weights * logp) + log_prior - log(det(inner metric)) / 2`` at the effects' mode.

    It is a function of the shared coordinates, differentiated by central differences.

    Attributes
    ----------
    theta
        All coordinates at the last call of `compute_gradient`, of shape (1, size).
    inner
        The objective of the effects at `theta`.
    precision, covariance_factor
        Minus the Hessian, and a factor of its regularized inverse.
    sensitivity
        Shape (shared, size): the derivative of `theta` by each shared coordinate.
    path
        `theta` at each iteration.
    """

    trust_radius = 0.5

    def __init__(
        self,
        problem: ModelProblem,
        block: CoordinateBlock,
        theta: Array,
        weights: Array | LeaveOneOutReweighter,
    ) -> None:
        self.problem, self.block, self.theta = problem.fix_nodes(theta), block, theta
        self.reweighter = weights if isinstance(weights, LeaveOneOutReweighter) else None
        self.weights = weights.weights if isinstance(weights, LeaveOneOutReweighter) else weights
        self.shared_indices = np.setdiff1d(np.arange(theta.shape[1]), block.indices)
        self.is_transformed = problem.parameters.links[self.shared_indices] != "identity"
        self.shared_directions = 1.0 * (self.shared_indices[:, None] == np.arange(theta.shape[1]))
        self.sensitivity, self.frequencies = self.shared_directions, ResamplingFrequencies()
        self.covariance_factor: Any = None
        self.precision = np.full((self.shared_indices.size,) * 2, np.nan)
        self.is_metric_fixed, self.update_count = False, 0
        self.path: list[Array] = []
        self._last_trial = theta

    def compute_gradient(self, shared: Array, refresh_metric: bool) -> GradientState:
        """Update the effects and the weights at `shared`, and return the gradient there."""
        refresh_metric = refresh_metric and not self.is_metric_fixed
        self._update_effects(shared, refresh_metric and len(self.path) < _MAX_NODE_UPDATES)
        self.path.append(self.theta[0])
        self.value = self._compute_value(self.inner)[0]
        if self.covariance_factor is None:
            self.covariance_factor = np.diag(self.compute_conditional_errors())
        # The log determinant curves mainly along transformed coordinates, so each is stepped alone.
        inverse, is_linear = np.linalg.inv(self.covariance_factor), ~self.is_transformed
        pattern = np.outer(is_linear, is_linear) | np.eye(is_linear.size, dtype=bool)
        factor = factorize_sum([inverse.T @ inverse * pattern]).inverse_factor
        steps = _DIFFERENCE_STEP * to_dense(factor).T
        points, values = self._evaluate(self._extrapolate(shared + np.vstack([steps, -steps])))
        if not np.isfinite(values).all():
            return GradientState(shared * np.nan, shared * np.nan, np.full(1, np.nan))
        gradient = np.linalg.solve(steps, np.subtract(*np.split(values, 2)) / 2)
        if refresh_metric:
            self._update_metric(steps, points, values)
        # This limits the step of a transformed coordinate to 2 where its information vanishes.
        metric = factorize_sum([self.precision], self.is_transformed * np.abs(gradient) / 2)
        affinity = self.reweighter.affinity if self.reweighter else np.full(1, np.nan)
        return GradientState(gradient[None], metric.solve(gradient)[None], affinity)

    def compute_increase(self, shared: Array) -> Array:
        """Return the objective at `shared` minus that at the current point, at fixed weights."""
        self._last_trial, value = self._evaluate(self._extrapolate(shared))
        return value - self.value

    def select_batch(self, keep: Array) -> Self:
        """Return this objective, whose batch has one member."""
        return self

    def select_best_point(self, theta: Array) -> Array:
        """Return the point with the highest objective, with its effects at their mode."""
        theta, values = self._evaluate(theta, _COARSE_INNER_OPTIONS)
        return theta[[np.nan_to_num(values, nan=-np.inf, neginf=-np.inf).argmax()]]

    def compute_scale_rates(self) -> Array:
        """Return the derivative of each effect's log conditional sd by each shared coordinate."""
        rates, shared = np.zeros(self.sensitivity.shape), self.theta[:, self.shared_indices]
        for k in np.flatnonzero(self.is_transformed):
            step = np.linalg.norm(self.covariance_factor[k]) * np.eye(shared.size)[k]
            inner = self._build_inner_objective(2)
            inner.compute_gradient(self._extrapolate(shared + [step, -step]), True)
            after, before = (np.log(metric.diagonal) for metric in inner.metrics)
            rates[k, self.block.indices] = np.nan_to_num((before - after) / (4 * step[k]))
        return rates.clip(-1, 1)

    def compute_degrees_of_freedom(self) -> Array:
        """Return (effects - 1) / b² for each shared coordinate; b is its between-group fraction."""
        # Marginalizing leaves the rows' information intact where the effects cannot absorb it.
        ratio = self.precision.diagonal() / self._compute_row_information()
        between = np.nan_to_num(1 - np.minimum(ratio, 1 / ratio), nan=1.0)
        degrees = np.full(self.theta.size, np.inf)
        degrees[self.shared_indices] = max(self.block.indices.size - 1, 2) / between**2
        return degrees

    def compute_conditional_errors(self) -> Array:
        """Return each shared coordinate's standard error given all other coordinates."""
        steps = 1e-4 * self.problem.prior_scales[self.shared_indices]
        points = np.vstack([self.theta, self.theta + steps[:, None] * self.shared_directions])
        gradients = self.problem.compute_prior_gradient(points)[:, self.shared_indices]
        prior_precisions = np.abs((gradients[1:] - gradients[0]).diagonal() / steps)
        return (self._compute_row_information() + self.is_transformed + prior_precisions) ** -0.5

    def _update_effects(self, shared: Array, refresh_nodes: bool) -> None:
        """Set `theta` and `inner`, alternating up to three times with updates of the weights."""
        is_last_trial = np.array_equal(shared, self._last_trial[:, self.shared_indices])
        start = self._last_trial if is_last_trial else self._extrapolate(shared)
        theta, inner = self._optimize_effects(start)
        if refresh_nodes:
            self.problem = self.problem.fix_nodes(theta)
            if any(self.problem.fixed_nodes):
                theta, inner = self._optimize_effects(theta)
        if self.reweighter is not None and self.update_count < _MAX_WEIGHT_UPDATES:
            for _ in range(3):
                max_change = self.reweighter.update_weights(inner)
                self.weights, self.update_count = self.reweighter.weights, self.update_count + 1
                theta, inner = self._optimize_effects(theta)
                if max_change < 0.02:
                    break
        self.theta, self.inner = theta, inner

    def _update_metric(self, steps: Array, points: Array, values: Array) -> None:
        """Set `sensitivity` and `precision` from the `points` and `values` at ± `steps`."""
        self.sensitivity = np.linalg.solve(steps, np.subtract(*np.split(points, 2)) / 2)
        gradients = self._compute_partial_gradient(points)
        hessian = np.subtract(*np.split(gradients, 2)) @ steps.T / 2
        curvature = -(hessian + hessian.T) / 2
        after, before = np.split(values, 2)
        np.fill_diagonal(curvature, 2 * self.value - after - before)
        transformed = np.flatnonzero(self.is_transformed)
        if 1 < transformed.size <= _MAX_MIXED_DERIVATIVE_SIZE:
            j, k = transformed[np.array(np.triu_indices(transformed.size, 1))]
            offsets = np.vstack([steps[j] + steps[k], -steps[j] - steps[k]])
            pair_points = self._extrapolate(self.theta[:, self.shared_indices] + offsets)
            joint = 2 * self.value - np.add(*np.split(self._evaluate(pair_points)[1], 2))
            curvature[j, k] = curvature[k, j] = (joint - curvature[j, j] - curvature[k, k]) / 2
        eigenvalues, vectors = np.linalg.eigh(np.nan_to_num(curvature) / _DIFFERENCE_STEP**2)
        scaled_vectors = vectors * np.sqrt(np.abs(eigenvalues) + 1e-4)
        factor = np.linalg.solve(steps / _DIFFERENCE_STEP, scaled_vectors)
        self.precision = factor @ factor.T
        metric = factorize_sum([self.precision], 0.25 * self.is_transformed)
        self.covariance_factor = to_dense(metric.inverse_factor)

    def _extrapolate(self, shared: Array) -> Array:
        """Return all coordinates at `shared`, with the effects predicted to first order."""
        theta = self.theta + (shared - self.theta[:, self.shared_indices]) @ self.sensitivity
        theta[:, self.shared_indices] = shared
        return theta

    def _build_inner_objective(self, batch_size: int) -> WeightedPosteriorObjective:
        counts = np.repeat(self.weights, batch_size, axis=0)
        return WeightedPosteriorObjective(self.problem, self.block, None, counts)

    def _optimize_effects(
        self, theta: Array, options: OptimizerOptions = _INNER_OPTIONS
    ) -> tuple[Array, WeightedPosteriorObjective]:
        """Return the points with the effects at their mode, and the inner objective there."""
        inner = self._build_inner_objective(len(theta))
        inner.trust_radius, inner.always_refreshes_metric = 3.0, True
        theta = maximize_objective(inner, theta, options).theta
        if not np.array_equal(theta, inner.theta):
            inner.compute_gradient(theta, True)
        return theta, inner

    def _evaluate(
        self, theta: Array, options: OptimizerOptions = _INNER_OPTIONS
    ) -> tuple[Array, Array]:
        """Return the points with the effects at their mode, and the objective's values."""
        chunk_size = max(MAX_CHUNK_ENTRIES // (4 * self.weights.size), 1)
        points, values = [], []
        for chunk in np.split(theta, range(chunk_size, len(theta), chunk_size)):
            modes, inner = self._optimize_effects(chunk, options)
            points.append(modes)
            values.append(self._compute_value(inner))
        return np.vstack(points), np.hstack(values)

    def _compute_value(self, inner: WeightedPosteriorObjective) -> Array:
        rows, coordinates = self.frequencies
        log_likelihood = np.where(self.weights > 0, inner.logp, 0.0) @ (self.weights[0] * rows)
        effect_frequencies = np.broadcast_to(coordinates, self.theta.size)[self.block.indices]
        log_determinant = np.array([m.log_pivots @ effect_frequencies for m in inner.metrics])
        log_prior = inner.log_prior
        if np.ndim(coordinates):
            log_prior = self.problem.compute_log_prior(inner.theta, coordinates)
        return log_likelihood + log_prior - log_determinant / 2

    def _compute_partial_gradient(self, theta: Array) -> Array:
        """Return the joint log posterior's gradient by the shared coordinates."""
        chunk_count = min(1 + self.weights.size * len(theta) // MAX_CHUNK_ENTRIES, len(theta))
        gradients = [
            weight_rows(self.weights, self.problem.compute_scores(c, self.shared_directions)).sum(2)
            for c in np.array_split(theta, chunk_count)
        ]
        prior_gradient = self.problem.compute_prior_gradient(theta)[:, self.shared_indices]
        return prior_gradient + np.concatenate(gradients)

    def _compute_row_information(self) -> Array:
        _, factors = self.problem.compute_scores_and_factors(self.theta, self.shared_directions)
        return (weight_rows(self.weights[0] ** 0.5, factors[0]) ** 2).sum(axis=(0, 2))


def maximize_marginal(objective: LaplaceObjective, options: OptimizerOptions) -> OptimizerResult:
    """Maximize `objective` from its current point."""
    return maximize_objective(objective, objective.theta[:, objective.shared_indices], options)


def maximize_with_rounded_weights(
    objective: LaplaceObjective, options: OptimizerOptions
) -> tuple[OptimizerResult, Array]:
    """Maximize until the weights converge, then again at `round_weights` of them.

    Hellinger weights are below 1 in the tails of clean data, which would bias the noise scale
    downward. Returns the result and the unrounded weights.
    """
    first, weights = maximize_marginal(objective, options), objective.weights[0]
    if objective.reweighter is None or not first.converged[0]:
        return first, weights
    objective.reweighter, objective.weights = None, round_weights(weights)[None]
    second = maximize_marginal(objective, options)
    path = first.path + tuple((theta, first.affinity[0], step) for theta, _, step in second.path)
    iteration_count = first.n_iter + 1 + second.n_iter
    return replace(second, affinity=first.affinity, n_iter=iteration_count, path=path), weights
