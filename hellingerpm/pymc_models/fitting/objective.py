"""The weighted log posterior of a PyMC model, as an objective of `maximize_objective`."""

from copy import copy
from dataclasses import replace
from typing import Self

import numpy as np

from hellingerpm.estimation.affinity import compute_pooled_increase
from hellingerpm.estimation.optimizer import (
    GradientState,
    OptimizerOptions,
    OptimizerResult,
    maximize_objective,
)
from hellingerpm.numerics.compilation import Array, as_kernel_input
from hellingerpm.pymc_models.fitting.block import CoordinateBlock
from hellingerpm.pymc_models.fitting.factorization import (
    Matrix,
    compute_gram_matrix,
    compute_squared_row_norms,
    factorize_sum,
)
from hellingerpm.pymc_models.fitting.problem import ModelProblem
from hellingerpm.pymc_models.fitting.weights import HellingerWeights, WeightFunction

# After this many iterations, every step gets a line search.
_MAX_UNGUARDED_ITERATIONS = 80
# This many iterates within this many standard errors have converged to a nondifferentiable point.
_STAGNATION_ITERATIONS, _STAGNATION_RANGE = 20, 0.05


class WeightedPosteriorObjective:
    """``sum(counts * weights * logp) + log_prior`` for a batch of points, by Fisher scoring.

    Only the coordinates of `block` are updated.

    Parameters
    ----------
    weight_function
        Recomputes the weights at each point. If None, they are 1.
    damping
        The initial Levenberg-Marquardt parameter, for points far from a maximum.

    Attributes
    ----------
    theta, logp, weights, total_weights, weighted_scores, information_factors, metrics
        The state at the last call of `compute_gradient`. `total_weights` include the `counts`.
        A metric is the factorized sum of the Fisher information and the prior's precision.
    """

    trust_radius = 0.3
    always_refreshes_metric = False

    def __init__(
        self,
        problem: ModelProblem,
        block: CoordinateBlock,
        weight_function: WeightFunction | None,
        counts: Array,
        damping: float = 0.0,
    ) -> None:
        self.problem, self.block, self.weight_function = problem, block, weight_function
        self.counts, self.damping = counts, np.full(len(counts), damping)

    def compute_gradient(self, theta: Array, refresh_metric: bool) -> GradientState:
        """Recompute the weights at `theta`, and return the gradient at those fixed weights."""
        problem, block = self.problem, self.block
        self.theta, self.logp = theta, problem.compute_logp(theta)
        self.log_prior = problem.compute_log_prior(theta)
        ratios, affinity = np.ones(self.logp.shape), np.full(len(theta), np.nan)
        if self.weight_function is not None:
            bounds = problem.compute_quantile_residuals(theta, self.logp)
            ratios, affinity = self.weight_function(problem, *bounds, self.logp, self.counts)
        self.weights = np.minimum(ratios, 1.0)
        self.total_weights, self.dispersion_weights = (
            self.weights * self.counts,
            ratios * self.counts,
        )
        refresh_metric = refresh_metric or self.always_refreshes_metric
        if refresh_metric:
            scores, self.information_factors = problem.compute_scores_and_factors(
                theta, block.directions
            )
            self.prior_gradient, self.prior_precisions = block.differentiate_prior(problem, theta)
        else:
            scores = problem.compute_scores(theta, block.directions)
            self.prior_gradient = problem.compute_prior_gradient(theta)[:, block.indices]
        self.weighted_scores = weight_rows(self.total_weights, scores)
        gradient = self.prior_gradient + block.score_coloring.sum_rows(self.weighted_scores)
        # Capped weights would bias the dispersions, since only the tails' ratios vary much.
        self._linear_term = np.zeros(gradient.shape)
        if isinstance(self.weight_function, HellingerWeights):
            excess = weight_rows(self.dispersion_weights - self.total_weights, scores)
            self._linear_term = block.score_coloring.sum_rows(excess) * problem.is_dispersion
            gradient += self._linear_term
        # The location of a step has no score, and its prior's gradient would move it off the data.
        has_score = block.score_coloring.sum_rows(1.0 * (scores != 0)) > 0
        gradient *= has_score | ~problem.is_scalar_parent[block.indices]
        if refresh_metric:
            # These limit the step of a transformed coordinate to 3 where its information vanishes.
            increments = block.is_transformed * np.abs(gradient) / 3
            terms = zip(self.compute_information(), self.prior_precisions)
            self.metrics = list(map(factorize_sum, terms, increments, self.damping))
        natural = np.array([metric.solve(g) for metric, g in zip(self.metrics, gradient)])
        natural[~(self.total_weights.sum(axis=1) > 0)] = np.nan
        # The log scale of an exact fit would decrease without bound.
        self.is_exact_fit = problem.find_exact_fits(self.logp)
        natural[self.is_exact_fit] = 0.0
        self._last_trial: tuple[Array, Array] | None = None
        return GradientState(block.embed_vectors(gradient), block.embed_vectors(natural), affinity)

    def compute_information(self) -> list[Matrix]:
        """Return each batch member's weighted sum of the rows' Fisher information."""
        factors = weight_rows(self.total_weights[:, None] ** 0.5, self.information_factors)
        coloring = self.block.score_coloring
        if coloring.columns is None:
            return list((factors @ factors.mT).sum(axis=1))
        return [compute_gram_matrix(coloring.decompress(member)) for member in factors]

    def compute_increase(self, theta: Array) -> Array:
        """Return the objective at `theta` minus that at the current point, at fixed weights."""
        is_new, increases = np.ones(len(theta), dtype=bool), np.zeros(len(theta))
        if self._last_trial is not None:
            is_new, increases = (theta != self._last_trial[0]).any(axis=1), self._last_trial[1]
        if is_new.any():
            logp = self._select_problem(is_new).compute_logp(theta[is_new])
            weights, reference = self.total_weights[is_new], self.logp[is_new]
            if isinstance(self.weight_function, HellingerWeights):
                increase = compute_pooled_increase(
                    weights, *map(as_kernel_input, (logp, reference))
                )
            else:
                increase = np.vecdot(weights, np.where(weights > 0, logp - reference, 0.0))
            log_prior = self.problem.compute_log_prior(theta[is_new])
            steps = (theta - self.theta)[is_new][:, self.block.indices]
            increase += np.vecdot(self._linear_term[is_new], steps)
            increases[is_new] = increase + log_prior - self.log_prior[is_new]
        if self._last_trial is None:
            self.damping = (self.damping * np.where(increases > 0, 0.1, 10.0)).clip(0, 10)
        self._last_trial = theta.copy(), increases
        return increases

    def select_batch(self, keep: Array) -> Self:
        """Return the objective of the batch members in the mask `keep`."""
        selected = copy(self)
        selected.problem, selected.counts = self._select_problem(keep), self.counts[keep]
        selected.metrics = [metric for metric, is_kept in zip(self.metrics, keep) if is_kept]
        selected.damping = self.damping[keep]
        return selected

    def compute_unit_leverages(self) -> Array:
        """Return ``trace(inverse(metric) @ information)`` of each row, for the first member."""
        factors = self.information_factors[0]
        is_finite = np.isfinite(factors).all(axis=(0, 1))
        jacobian = self.block.score_coloring.decompress(np.where(is_finite, factors, 0.0))
        norms = compute_squared_row_norms(jacobian @ self.metrics[0].inverse_factor)
        return np.nan_to_num(norms.reshape(len(factors), -1).sum(axis=0))

    def compute_leverages(self) -> Array:
        """Return the first member's hat values."""
        return (self.total_weights[0] * self.compute_unit_leverages()).clip(0, 1)

    def compute_score_matrix(self) -> Matrix:
        """Return the first member's unweighted scores, with zeros for rows of weight 0."""
        inverse_weights = 1 / np.maximum(self.total_weights[:1], 1e-300)
        scores = weight_rows(inverse_weights, self.weighted_scores[:1])
        return self.block.score_coloring.decompress(scores)

    def compute_logp_variances(self) -> Array:
        """Return the variance of each row's log density under the first member's metric."""
        whitened_scores = self.compute_score_matrix() @ self.metrics[0].inverse_factor
        return compute_squared_row_norms(whitened_scores)

    def _select_problem(self, keep: Array) -> ModelProblem:
        problem = self.problem
        return problem if len(problem.y) == 1 else replace(problem, y=problem.y[keep])


def weight_rows(weights: Array, scores: Array) -> Array:
    """Return ``weights * scores`` along the rows, with 0 at weight 0 even for a NaN score."""
    weights = weights[..., None, :]
    product = weights * scores
    return product if np.isfinite(product.sum()) else np.where(weights > 0, product, 0.0)


def maximize_with_safeguard(
    objective: WeightedPosteriorObjective, start: Array, options: OptimizerOptions
) -> OptimizerResult:
    """Run `maximize_objective`; if one point converges slowly, line search all further steps."""
    limit, max_iter = _MAX_UNGUARDED_ITERATIONS, options.max_iter
    if len(start) > 1 or options.optimizer == "steepest" or options.max_iter <= 100:
        return maximize_objective(objective, start, options)
    first = maximize_objective(objective, start, replace(options, max_iter=limit))
    if first.converged[0] or first.n_iter[0] < limit:
        return first
    objective.trust_radius = 0.0
    result, options = first, replace(options, max_iter=_STAGNATION_ITERATIONS)
    while result.n_iter[0] + options.max_iter <= max_iter:
        last = maximize_objective(objective, result.theta, options)
        recent = np.array([theta for theta, _, _ in last.path])[:, objective.block.indices]
        with np.errstate(all="ignore"):
            errors = np.sqrt(compute_squared_row_norms(objective.metrics[0].inverse_factor))
            is_stagnant = (np.ptp(recent, axis=0) / errors < _STAGNATION_RANGE).all()
        result = replace(
            last,
            converged=last.converged | (is_stagnant and last.path[-1][2] < 1.0),
            n_iter=result.n_iter + last.n_iter,
            path=result.path + last.path[1:],
        )
        if result.converged[0] or last.n_iter[0] < options.max_iter:
            break
    return result
