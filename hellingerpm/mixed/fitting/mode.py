"""The conditional mode of the random effects, in spherical coordinates ``b = L u``."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from hellingerpm.mixed.fitting.factorization import (
    Factorization,
    factorize_system,
    multiply_design,
    multiply_design_transpose,
)
from hellingerpm.mixed.fitting.problem import DIFFERENCE_STEP, MixedProblem
from hellingerpm.mixed.fitting.small_matrices import (
    factorize_stack,
    multiply_stacks,
    transform_rows,
)
from hellingerpm.numerics.compilation import Array
from hellingerpm.numerics.linalg import apply_weights

# Added to each covariance, as a fraction of the sampling variance of a group's own estimate. It
# keeps L invertible, and leaves 8 digits in the gradient at a variance of zero.
_RELATIVE_RIDGE = 1e-8
# The squared Newton decrement per effect at which the mode counts as found.
_MODE_TOLERANCE = 1e-12
_MAX_MODE_ITERATIONS = 40
_MAX_HALVINGS = 40


class Weighting(NamedTuple):
    """The weighted model that a likelihood refers to.

    Attributes
    ----------
    rows
        The exponent of each row's density, frequencies included, of shape (1, rows).
    extra_covariances
        For each factor, None or what is added to each group's covariance.
    """

    rows: Array
    extra_covariances: tuple[Array | None, ...]


def make_unit_weighting(problem: MixedProblem) -> Weighting:
    """Return the weighting of the ordinary likelihood."""
    return Weighting(problem.regression.counts[None], (None,) * len(problem.factors))


@dataclass(frozen=True, eq=False)
class SphericalDesign:
    """The design ``Z L`` of standard normal effects u, where ``L L'`` is a group's covariance."""

    problem: MixedProblem
    cholesky_factors: Sequence[Array]
    inverse_factors: Sequence[Array]
    columns: Array

    def multiply(self, effects: Array) -> Array:
        """Return ``(Z L effects)'``."""
        return multiply_design(self.problem.pattern.effect_indices, self.columns, effects)

    def multiply_transpose(self, values: Array) -> Array:
        """Return ``L' Z' values'``."""
        problem = self.problem
        return multiply_design_transpose(
            problem.pattern.effect_indices, self.columns, values, problem.effect_count
        )

    def factorize(self, weights: Array) -> Factorization:
        """Factorize ``I + L' Z' W Z L``."""
        return factorize_system(self.problem.pattern, self.columns, weights[0])

    def to_effects(self, spherical: Array) -> list[Array]:
        """Return ``L u`` for each factor."""
        parts = zip(self.cholesky_factors, self.problem.split_effects(spherical))
        return [multiply_stacks(factor, part, False) for factor, part in parts]

    def to_spherical(self, effects: Sequence[Array]) -> Array:
        """Undo `to_effects`."""
        parts = zip(self.inverse_factors, effects)
        return self.problem.join_effects([multiply_stacks(a, b, False) for a, b in parts])

    def to_scores(self, spherical: Array) -> list[Array]:
        """Return ``inv(L)' u`` for each factor."""
        parts = zip(self.inverse_factors, self.problem.split_effects(spherical))
        return [multiply_stacks(inverse, part, True) for inverse, part in parts]


def build_spherical_design(
    problem: MixedProblem, theta: Array, weighting: Weighting, total_information: float
) -> SphericalDesign:
    """Factorize each group's covariance. `total_information` is that of all rows' predictors."""
    columns = np.empty(problem.pattern.effect_indices.shape)
    factors, inverses = [], []
    for factor, covariance, extra, slots in zip(
        problem.factors,
        problem.build_covariances(theta),
        weighting.extra_covariances,
        problem.slot_slices,
    ):
        ridge = _RELATIVE_RIDGE * factor.group_count / total_information
        ridge += 1e-14 * covariance.trace()
        stack = covariance[None] if extra is None else covariance + extra
        cholesky, inverse = factorize_stack(stack, ridge)
        transform_rows(factor.codes, factor.columns, cholesky, columns[slots])
        factors.append(cholesky)
        inverses.append(inverse)
    return SphericalDesign(problem, factors, inverses, columns)


@dataclass(frozen=True, eq=False)
class RowState:
    """The family's log density and its derivatives at a predictor, each of shape (1, rows)."""

    problem: MixedProblem
    weights: Array
    eta: Array
    point: list[Array]
    logp: Array
    scores: Sequence[Array]

    @cached_property
    def log_likelihood(self) -> float:
        """The weighted sum of the log densities."""
        return float(apply_weights(self.weights, self.logp).sum())

    @cached_property
    def weighted_scores(self) -> Array:
        """The weighted derivatives by the predictor."""
        return apply_weights(self.weights, self.scores[0])

    @cached_property
    def information(self) -> Array:
        """The Fisher information about the predictor, without weights."""
        return np.array(self.problem.regression.family.compute_information(self.point))

    @cached_property
    def weighted_information(self) -> Array:
        """The weighted Fisher information."""
        return apply_weights(self.weights, self.information)

    @cached_property
    def weighted_curvature(self) -> Array:
        """The weighted observed information, where it is positive."""
        if self.problem.is_canonical:
            return self.weighted_information
        return np.maximum(-self.differentiate_scores(0), 0.0)

    def differentiate_scores(self, coordinate: int) -> Array:
        """Return the derivative of `weighted_scores` by one coordinate of the point."""
        regression = self.problem.regression
        shifted = regression.family.compute_logp_and_scores(
            regression.y[None], self._shift_point(coordinate)
        )[1]
        return apply_weights(self.weights, (shifted - self.scores[0]) / DIFFERENCE_STEP)

    def differentiate_information(self, coordinate: int) -> Array:
        """Return the derivative of `weighted_information` by one coordinate of the point."""
        shifted = self.problem.regression.family.compute_information(self._shift_point(coordinate))
        return apply_weights(self.weights, (shifted - self.information) / DIFFERENCE_STEP)

    def _shift_point(self, coordinate: int) -> list[Array]:
        point = list(self.point)
        point[coordinate] = point[coordinate] + DIFFERENCE_STEP
        return point


def evaluate_rows(problem: MixedProblem, theta: Array, weights: Array, eta: Array) -> RowState:
    """Evaluate the family at the predictor `eta`."""
    regression, point = problem.regression, problem.build_point(eta, theta)
    logp, *scores = regression.family.compute_logp_and_scores(regression.y[None], point)
    return RowState(problem, weights, eta, point, logp, scores)


def find_mode(
    design: SphericalDesign, theta: Array, weights: Array, spherical: Array
) -> tuple[Array, RowState, Factorization | None]:
    """Maximize the penalized likelihood over u by Newton's method with step halving.

    Return the mode, the rows there, and the factorization under the observed information, which is
    None if the search failed.
    """
    problem, regression = design.problem, design.problem.regression
    eta = theta[: regression.column_count] @ regression.columns + design.multiply(spherical)
    rows = evaluate_rows(problem, theta, weights, eta)
    objective = rows.log_likelihood - np.vdot(spherical, spherical) / 2
    for _ in range(_MAX_MODE_ITERATIONS if np.isfinite(objective) else 0):
        factorization = design.factorize(rows.weighted_curvature)
        gradient = design.multiply_transpose(rows.weighted_scores) - spherical
        step = factorization.solve(gradient)
        decrement = np.vdot(gradient, step)
        eta_step = design.multiply(step)
        if decrement < _MODE_TOLERANCE * spherical.size:
            rows = evaluate_rows(problem, theta, weights, rows.eta + eta_step)
            return spherical + step, rows, factorization
        for _ in range(_MAX_HALVINGS):
            trial = evaluate_rows(problem, theta, weights, rows.eta + eta_step)
            value = trial.log_likelihood - np.vdot(spherical + step, spherical + step) / 2
            # Large counts leave few digits in the log density, so short steps are not tested.
            if value > objective or (decrement < 1e-3 and np.isfinite(value)):
                break
            step, eta_step, decrement = step / 2, eta_step / 2, decrement / 2
        else:
            break
        spherical, rows, objective = spherical + step, trial, value
    return spherical, rows, None
