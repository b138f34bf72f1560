"""The marginal likelihood of a weighted mixed model, by Laplace's method, and its derivatives.

With ``H = I + L' Z' W Z L`` and W the Fisher information of the rows at the mode u, it is
``sum(w * logp) - u'u / 2 - log det H / 2``. The restricted likelihood also subtracts half the log
determinant of the coefficients' information.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from hellingerpm.mixed.fitting.factorization import (
    Factorization,
    compute_quadratic_forms,
    extract_diagonal_blocks,
)
from hellingerpm.mixed.fitting.mode import (
    RowState,
    SphericalDesign,
    Weighting,
    build_spherical_design,
    evaluate_rows,
    find_mode,
)
from hellingerpm.mixed.fitting.problem import MixedProblem
from hellingerpm.mixed.fitting.small_matrices import (
    factorize_stack,
    multiply_by_transposes,
    multiply_stacks,
)
from hellingerpm.numerics.compilation import Array
from hellingerpm.numerics.linalg import apply_weights, compute_weighted_grams


class Projection(NamedTuple):
    """The design X after the random effects have been projected out.

    Attributes
    ----------
    loadings
        ``T = inv(H) L' Z' W X``, which is minus the derivative of u by the coefficients.
    columns
        ``(X - Z L T)'``.
    information
        ``X' inv(V) X``, where V is the marginal covariance of the working responses.
    whitener
        The inverse of its Cholesky factor.
    """

    loadings: Array
    columns: Array
    information: Array
    whitener: Array

    def solve(self, vector: Array) -> Array:
        """Return ``inv(information) @ vector``."""
        return self.whitener @ vector @ self.whitener


class GroupScores(NamedTuple):
    """For each group of a factor, the score of a shift of its effects, and the score's variance.

    Attributes
    ----------
    scores
        ``Z' inv(V) r``, of shape (groups, size, 1).
    conditional_variances
        ``Z' inv(V) Z``, which holds for known coefficients.
    variances
        ``Z' P Z``, which allows for the estimation of the coefficients.
    cross_information
        ``Z' inv(V) X``, of shape (groups, size, coefficients).
    """

    scores: Array
    conditional_variances: Array
    variances: Array
    cross_information: Array


@dataclass(frozen=True, eq=False)
class MarginalLikelihood:
    """The likelihood at `theta`. Each derived quantity is computed on first use."""

    problem: MixedProblem
    theta: Array
    weighting: Weighting
    restricted: bool
    design: SphericalDesign
    spherical: Array
    rows: RowState
    observed_factorization: Factorization

    @cached_property
    def factorization(self) -> Factorization:
        """The factorization of H."""
        if self.problem.is_canonical:
            return self.observed_factorization
        return self.design.factorize(self.rows.weighted_information)

    @cached_property
    def projection(self) -> Projection:
        """The design with the random effects projected out."""
        return project_design(self.design, self.factorization, self.rows.weighted_information)

    @cached_property
    def value(self) -> float:
        """The log-likelihood in working units."""
        penalty = np.vdot(self.spherical, self.spherical)
        penalty += self.problem.ridge_precisions * self.theta @ self.theta
        value = self.rows.log_likelihood
        value -= (penalty + self.factorization.compute_log_determinant()) / 2
        if self.restricted:
            value += np.log(self.projection.whitener.diagonal() * np.sqrt(2 * np.pi)).sum()
        return float(value)

    @cached_property
    def effects(self) -> list[Array]:
        """The conditional modes of each factor, of shape (groups, size, 1)."""
        return self.design.to_effects(self.spherical)

    @cached_property
    def coefficient_step(self) -> Array:
        """The step of the coefficients that would make the rows' scores orthogonal to the design.

        It is zero for a quadratic family. Otherwise the log determinant shifts the maximum.
        """
        projection = self.projection
        scores = projection.columns @ self.rows.weighted_scores[0]
        return projection.solve(scores + self.spherical[:, 0] @ projection.loadings)

    @cached_property
    def selected_inverse(self) -> Array:
        """The entries of inv(H) on its pattern."""
        return self.factorization.compute_selected_inverse()

    @cached_property
    def conditional_row_variances(self) -> Array:
        """The variance of each row's predictor, given the coefficients."""
        positions = self.problem.pattern.positions
        return compute_quadratic_forms(positions, self.design.columns, self.selected_inverse)

    @cached_property
    def row_variances(self) -> Array:
        """The variance of each row's predictor, the error of the coefficients included."""
        whitened = self.projection.whitener @ self.projection.columns
        return self.conditional_row_variances + np.einsum("ji,ji->i", whitened, whitened)

    @cached_property
    def residual_degrees_of_freedom(self) -> float:
        """The total weight of the rows, less the trace of the hat matrix; at least 1."""
        leverage = self.rows.weighted_information[0] @ self.row_variances
        return max(float(self.rows.weights.sum() - leverage), 1.0)

    @cached_property
    def conditional_score_variances(self) -> list[Array]:
        """``Z' inv(V) Z = inv(L)' (I - inv(H)) inv(L)`` for each group of each factor."""
        problem, variances = self.problem, []
        for factor, own, inverse in zip(
            problem.factors, problem.effect_slices, self.design.inverse_factors
        ):
            diagonal = problem.pattern.diagonal[own]
            blocks = extract_diagonal_blocks(diagonal, self.selected_inverse, factor.size)
            product = multiply_stacks(np.eye(factor.size) - blocks, inverse, False)
            variances.append(multiply_stacks(inverse, product, True))
        return variances

    @cached_property
    def group_scores(self) -> list[GroupScores]:
        """The scores of the groups of each factor."""
        whitener, results = self.projection.whitener, []
        for scores, conditional, cross in zip(
            self.design.to_scores(self.spherical),
            self.conditional_score_variances,
            self.design.to_scores(self.projection.loadings),
        ):
            whitened = (cross.reshape(-1, len(whitener)) @ whitener.T).reshape(cross.shape)
            variances = conditional - multiply_by_transposes(whitened, whitened)
            results.append(GroupScores(scores, conditional, variances, cross))
        return results

    @cached_property
    def unabsorbed_fractions(self) -> list[Array]:
        """For each effect of each factor, the fraction of its information that `coef` leaves."""
        return [
            np.einsum("gii->i", own.variances) / np.einsum("gii->i", own.conditional_variances)
            for own in self.group_scores
        ]

    @cached_property
    def score_variance_sums(self) -> list[Array]:
        """For each factor, the expected sum of the scores' outer products under this likelihood."""
        if self.restricted:
            return [groups.variances.sum(axis=0) for groups in self.group_scores]
        return [variances.sum(axis=0) for variances in self.conditional_score_variances]

    @cached_property
    def gradient(self) -> Array:
        """The derivative of `value` by `theta`."""
        problem, rows, design = self.problem, self.rows, self.design
        column_count, gradient = problem.regression.column_count, np.zeros(self.theta.size)
        variances = self.row_variances if self.restricted else self.conditional_row_variances
        adjoint, adjoint_eta = np.zeros(self.spherical.shape), None
        if not problem.is_quadratic:
            # The determinant depends on the predictor through W, and the mode moves with `theta`.
            slopes = -0.5 * variances * rows.differentiate_information(0)
            adjoint = self.observed_factorization.solve(design.multiply_transpose(slopes))
            adjoint_eta = design.multiply(adjoint)[0]
            totals = rows.weighted_scores + slopes - rows.weighted_curvature * adjoint_eta
            gradient[:column_count] = problem.regression.columns @ totals[0]
        for coordinate, scores in enumerate(rows.scores[1:], 1):
            total = apply_weights(rows.weights, scores).sum()
            total -= rows.differentiate_information(coordinate)[0] @ variances / 2
            if adjoint_eta is not None:
                total += rows.differentiate_scores(coordinate)[0] @ adjoint_eta
            gradient[column_count + coordinate - 1] = total
        pairs = design.to_scores(np.hstack([self.spherical, self.spherical + 2 * adjoint]))
        for factor, entries, pair, expected in zip(
            problem.factors, problem.covariance_slices, pairs, self.score_variance_sums
        ):
            excess = pair[:, :, 0].T @ pair[:, :, 1] - expected
            gradient[entries] = factor.unit_matrices.reshape(-1, excess.size) @ excess.ravel() / 2
        return gradient - problem.ridge_precisions * self.theta

    def evaluate_nearby(
        self, theta: Array, weighting: Weighting | None = None
    ) -> MarginalLikelihood | None:
        """Return the likelihood at other parameters or weights, starting from this mode."""
        effects = self.effects
        if not self.problem.is_quadratic:
            change = (theta - self.theta)[: self.problem.regression.column_count, None]
            effects = self.design.to_effects(self.spherical - self.projection.loadings @ change)
        return evaluate_likelihood(
            self.problem,
            theta,
            weighting or self.weighting,
            self.restricted,
            effects,
            self.rows.weighted_information.sum(),
        )


def project_design(
    design: SphericalDesign, factorization: Factorization, information: Array
) -> Projection:
    """Project the random effects out of X, under the rows' weighted `information`."""
    columns = design.problem.regression.columns
    loadings = factorization.solve(design.multiply_transpose(columns * information))
    projected = columns - design.multiply(loadings)
    # As a sum of squares this keeps its digits when the effects are much larger than the noise.
    total = compute_weighted_grams(projected, information)[0] + loadings.T @ loadings
    # The ridge only keeps a coefficient finite whose rows all have weight zero.
    whitener = factorize_stack(
        total[None], 1e-13 * np.sort(total.diagonal())[(len(total) - 1) // 2] + 1e-300
    )[1][0]
    return Projection(loadings, projected, total, whitener)


def evaluate_likelihood(
    problem: MixedProblem,
    theta: Array,
    weighting: Weighting,
    restricted: bool,
    effects: Sequence[Array],
    total_information: float,
) -> MarginalLikelihood | None:
    """Return the likelihood, or None where it is not finite.

    The mode's search starts at `effects`. A quadratic family's coefficients are profiled out, so
    the result's `theta` may differ from the argument.
    """
    design = build_spherical_design(problem, theta, weighting, total_information)
    if problem.is_quadratic:
        likelihood = _profile_coefficients(design, theta, weighting, restricted)
    else:
        start = design.to_spherical(effects)
        spherical, rows, factorization = find_mode(design, theta, weighting.rows, start)
        if factorization is None:
            return None
        likelihood = MarginalLikelihood(
            problem, theta, weighting, restricted, design, spherical, rows, factorization
        )
    return likelihood if np.isfinite(likelihood.value) else None


def _profile_coefficients(
    design: SphericalDesign, theta: Array, weighting: Weighting, restricted: bool
) -> MarginalLikelihood:
    """Solve the mixed model equations, which one Newton step does exactly."""
    problem, columns = design.problem, design.problem.regression.columns
    rows = evaluate_rows(problem, theta, weighting.rows, theta[None, : len(columns)] @ columns)
    factorization = design.factorize(rows.weighted_information)
    projection = project_design(design, factorization, rows.weighted_information)
    step = projection.solve(projection.columns @ rows.weighted_scores[0])
    spherical = factorization.solve(design.multiply_transpose(rows.weighted_scores))
    spherical -= projection.loadings @ step[:, None]
    theta = np.concatenate([theta[: step.size] + step, theta[step.size :]])
    eta = theta[: step.size] @ columns + design.multiply(spherical)
    rows = evaluate_rows(problem, theta, weighting.rows, eta)
    likelihood = MarginalLikelihood(
        problem, theta, weighting, restricted, design, spherical, rows, factorization
    )
    vars(likelihood)["projection"] = projection
    return likelihood
