"""The objectives whose gradient is a weighted sum of the rows' scores."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from copy import copy
from itertools import combinations_with_replacement
from typing import Self

import numpy as np

from hellingerpm.estimation.affinity import compute_pointwise_coefficient, evaluate_affinity
from hellingerpm.estimation.optimizer import GradientState, compute_trust_radius
from hellingerpm.families.family import Family
from hellingerpm.numerics.compilation import Array
from hellingerpm.numerics.linalg import (
    apply_weights,
    compute_weighted_grams,
    compute_weighted_sums,
    solve_cholesky_batch,
)
from hellingerpm.regression.objectives.barrier import apply_barrier, compute_barrier_increase
from hellingerpm.regression.problem import RegressionProblem


def requires_metric_refresh(family: Family) -> bool:
    """Return whether the Fisher matrix can change much over a step of small Fisher norm."""
    has_shape = bool(family.nuisance_bounds or family.nuisance_precisions)
    return family.discrete or family.has_atoms or has_shape or bool(family.majorizer_curvature)


class RowObjective(ABC):
    """A batch of problems that share a design, and may differ in `y` or `counts`.

    `compute_gradient` stores each row's `point`, `logp`, `scores` and `weights` at the iterate.
    """

    step_scaling: Array | float = 1.0

    def __init__(
        self,
        problem: RegressionProblem,
        batch_size: int = 1,
        y: Array | None = None,
        counts: Array | None = None,
    ) -> None:
        self.problem = problem
        if y is None:
            y = problem.y[None] if batch_size == 1 else np.tile(problem.y, (batch_size, 1))
        self.y = y
        self.counts = problem.counts[None] if counts is None else counts
        self.unit_counts = counts is None and problem.has_unit_counts
        self.trust_radius = compute_trust_radius(problem.observation_count)

    @abstractmethod
    def compute_weights(self) -> tuple[Array, Array, Array]:
        """Return the rows' coefficient weights and nuisance weights, and the affinity."""

    @abstractmethod
    def compute_logp_increase(self, logp: Array) -> Array:
        """Return the objective's increase from the current log densities to `logp`."""

    def compute_gradient(self, theta: Array, refresh_metric: bool) -> GradientState:
        """Refresh the weights at `theta`, and return the gradient there."""
        affinity = self.evaluate_rows(theta)
        gradient, family = self.gradient, self.problem.family
        if refresh_metric or requires_metric_refresh(family):
            gradient, self.cholesky_factor = apply_barrier(
                self.problem, theta, gradient, self.compute_metric()
            )
        return GradientState(
            gradient,
            compute_natural_step(family, self.cholesky_factor, gradient, self.step_scaling),
            affinity,
            self.cholesky_factor,
        )

    def evaluate_rows(self, theta: Array) -> Array:
        """Set the rows' attributes and their total `gradient` at `theta`. Return the affinity."""
        problem, column_count = self.problem, self.problem.column_count
        self.theta, self.point = theta, problem.compute_point(theta)
        self.logp, *self.scores = problem.family.compute_logp_and_scores(self.y, self.point)
        self.weights, self.nuisance_weights, affinity = self.compute_weights()
        self.total_weights = self._multiply_by_counts(self.weights)
        self.gradient = np.empty(theta.shape)
        self.gradient[:, :column_count] = problem.sum_weighted_columns(
            self.total_weights, self.scores[0]
        )
        if problem.family.nuisance:
            self.gradient[:, column_count:] = sum_nuisance_scores(
                problem, self._multiply_by_counts(self.nuisance_weights), self.scores
            )
        return affinity

    def compute_metric(self) -> Array:
        """Return the weighted Fisher matrices, or the majorizer's curvature if there is one."""
        problem, majorizer_curvature = self.problem, self.problem.family.majorizer_curvature
        fisher = compute_fisher_matrix(problem, self.point, self.scores, self.total_weights)
        if majorizer_curvature is not None:
            curvature_weights = apply_weights(
                self.total_weights, majorizer_curvature(self.y, *self.point)
            )
            fisher[:, : problem.column_count, : problem.column_count] = compute_weighted_grams(
                problem.columns, curvature_weights
            )
        return fisher

    def compute_increase(self, theta: Array) -> Array:
        """Return the objective's increase from the current iterate to `theta`, at fixed weights."""
        return self.compute_row_increase(theta) - compute_barrier_increase(
            self.problem, self.theta, theta
        )

    def compute_row_increase(self, theta: Array) -> Array:
        """Return `compute_increase` without the family's barrier."""
        logp = self.problem.family.compute_logp_and_scores(
            self.y, self.problem.compute_point(theta)
        )[0]
        nuisance_step = (theta - self.theta)[:, self.problem.column_count :]
        return self.compute_logp_increase(logp) + np.vecdot(
            self.compute_linear_correction(), nuisance_step
        )

    def compute_linear_correction(self) -> Array:
        """Return the nuisance gradient under the nuisance weights minus that under `weights`."""
        return self.gradient[:, self.problem.column_count :] - sum_nuisance_scores(
            self.problem, self.total_weights, self.scores
        )

    def select_batch(self, keep: Array) -> Self:
        """Return the objective of the batch entries in the mask `keep`."""
        selected = copy(self)
        selected.problem = self.problem.select_batch(keep)
        selected.y, selected.cholesky_factor = self.y[keep], self.cholesky_factor[keep]
        selected.counts = self.counts[keep] if len(self.counts) > 1 else self.counts
        return selected

    def _multiply_by_counts(self, weights: Array) -> Array:
        return weights if self.unit_counts else weights * self.counts


class LikelihoodObjective(RowObjective):
    """The log-likelihood."""

    def compute_weights(self) -> tuple[Array, Array, Array]:
        """Give every row full weight."""
        ones = np.ones(self.y.shape)
        return ones, ones, np.full(len(ones), np.nan)

    def compute_logp_increase(self, logp: Array) -> Array:
        """Return the log-likelihood ratio."""
        return _compute_weighted_totals(self.total_weights, logp - self.logp)


class PointwiseObjective(RowObjective):
    """The pointwise affinity. The problem's known noise already includes the kernel's."""

    def compute_weights(self) -> tuple[Array, Array, Array]:
        """Weight each row by its own term of the affinity."""
        assert self.problem.known_values is not None
        self.coefficient = np.tile(
            compute_pointwise_coefficient(self.problem.known_values), (len(self.y), 1)
        )
        terms, derivatives = evaluate_affinity(self.coefficient, self.logp)
        return (
            2 * derivatives,
            derivatives,
            np.vecdot(terms, self.counts) / self.problem.observation_count,
        )

    def compute_logp_increase(self, logp: Array) -> Array:
        """Return twice the increase of the terms, whose gradient is the weighted score."""
        terms = evaluate_affinity(self.coefficient, logp)[0]
        return 2 * np.vecdot(terms - self.weights, self.counts)


def compute_natural_step(
    family: Family, cholesky_factor: Array, gradient: Array, step_scaling: Array | float
) -> Array:
    """Return the natural gradient ``S F^-1 S gradient``, where S is `step_scaling`.

    Under a log link a scoring step can overshoot exponentially, so its largest entry is limited to
    2.
    """
    step = step_scaling * solve_cholesky_batch(cholesky_factor, step_scaling * gradient)
    if family.link != "log" or not family.has_linear_predictor:
        return step
    return step / np.maximum(np.abs(step).max(axis=1, keepdims=True) / 2, 1.0)


def compute_fisher_matrix(
    problem: RegressionProblem, point: Sequence[Array], scores: Sequence[Array], weights: Array
) -> Array:
    """Return the weighted sum of the rows' Fisher matrices, of shape (batch, k, k)."""
    family, blocks = problem.family, problem.coordinate_designs
    pairs = list(combinations_with_replacement(range(len(scores)), 2))
    entries = [None] * len(pairs) if family.fisher is None else family.fisher(*point)
    matrix = np.zeros((len(weights), problem.parameter_count, problem.parameter_count))
    for (j, k), entry in zip(pairs, entries):
        if entry is None:
            entry = scores[j] * scores[k]
        if isinstance(entry, float) and entry == 0:
            continue
        if np.shape(entry)[1:] == weights.shape[1:]:
            row_weights = apply_weights(weights, np.ascontiguousarray(entry))
            sums = problem.sum_cross_products(j, k, row_weights)
        else:
            # An entry that is the same in every row multiplies the sums instead.
            sums = problem.sum_cross_products(j, k, weights) * np.reshape(entry, (-1, 1, 1))
        matrix[:, blocks[j][0], blocks[k][0]] = sums
        if j != k:
            matrix[:, blocks[k][0], blocks[j][0]] = sums.mT
    return matrix


def sum_nuisance_scores(
    problem: RegressionProblem, weights: Array, scores: Sequence[Array]
) -> Array:
    """Return the weighted gradient in the nuisance entries of `theta`, from all `scores`."""
    sums = np.empty((len(scores[0]), problem.parameter_count))
    for score, (block, columns) in zip(scores[1:], problem.coordinate_designs[1:]):
        if columns is None:
            sums[:, block.start] = _compute_weighted_totals(weights, score)
        else:
            sums[:, block] = compute_weighted_sums(columns, weights, score)
    return sums[:, problem.column_count :]


def _compute_weighted_totals(weights: Array, values: Array) -> Array:
    totals = np.vecdot(weights, values)
    if np.isfinite(totals).all():
        return totals
    return np.vecdot(weights, np.where(weights != 0, values, 0.0))
