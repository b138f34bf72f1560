"""The covariance of the estimates, Satterthwaite's degrees of freedom, and confidence bounds."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.special import chdtri, ndtri, stdtrit

from hellingerpm.families.links import apply_links
from hellingerpm.families.quantile_residuals import interpolate_residuals
from hellingerpm.mixed.fitting.estimators import MixedEstimate
from hellingerpm.mixed.fitting.information import (
    compute_average_information,
    compute_observed_information,
)
from hellingerpm.mixed.fitting.newton import (
    get_nuisance_bounds,
    invert_information,
    iterate_covariance_blocks,
)
from hellingerpm.mixed.fitting.reweighting import WeightedResiduals
from hellingerpm.mixed.parameters import compute_moment_map
from hellingerpm.numerics.compilation import Array
from hellingerpm.numerics.linalg import apply_weights, compute_weighted_grams

# The half width of the difference quotient of a weighted residual, in normal scores.
_SLOPE_STEP = 0.25
# The mean slope of the weighted residuals is noisy, and is held to this fraction of their weight.
_MIN_SLOPE = 0.7


@dataclass(frozen=True, eq=False)
class Uncertainty:
    """The sampling error of an estimate, whose reported parameters are `values`."""

    estimate: MixedEstimate
    values: Array

    @cached_property
    def boundary_blocks(self) -> list[tuple[int, slice, slice]]:
        """The covariance blocks that are singular: their factor, effects and entries."""
        likelihood = self.estimate.likelihood
        covariances, blocks = likelihood.problem.build_covariances(likelihood.theta), []
        for index, block, entries in iterate_covariance_blocks(likelihood.problem):
            precision = likelihood.conditional_score_variances[index].mean(axis=0)[block, block]
            # These are the fractions of a group's marginal variance that its effects explain.
            if (
                not np.linalg.eigvals(covariances[index][block, block] @ precision).real.min()
                > 1e-6
            ):
                blocks.append((index, block, entries))
        return blocks

    @cached_property
    def model_covariance(self) -> Array:
        """The inverse information of `theta` under the weighted model."""
        likelihood, problem = self.estimate.likelihood, self.estimate.likelihood.problem
        information = compute_average_information(likelihood)
        if not problem.is_quadratic:
            free = np.ones(len(information), dtype=bool)
            nuisance = slice(problem.regression.column_count, problem.fixed_count)
            distances = np.abs(get_nuisance_bounds(problem) - likelihood.theta[nuisance])
            free[nuisance] = (distances > 1e-6).all(axis=0)
            for _, _, entries in self.boundary_blocks:
                free[entries] = False
            information = compute_observed_information(likelihood, information, free)
        return invert_information(information)

    @cached_property
    def overdispersion(self) -> float:
        """Pearson's dispersion less its standard error, for a Hellinger fit with no dispersion."""
        rows = self.estimate.likelihood.rows
        if (
            self.estimate.row_residuals is None
            or self.estimate.likelihood.problem.regression.family.has_dispersion
        ):
            return 1.0
        weights = rows.weighted_scores * self.estimate.row_weights
        squares = apply_weights(weights, rows.scores[0] / (rows.information + 1e-300)).sum()
        count = self.estimate.likelihood.residual_degrees_of_freedom
        return max(float(squares / count / (1 + np.sqrt(2 / count))), 1.0)

    @cached_property
    def _information_slopes(self) -> Array:
        """Minus the derivative of the coefficients' information by each covariance entry."""
        likelihood = self.estimate.likelihood
        return np.array([
            sum(cross[:, a].T @ cross[:, b] for a, b in zip(*unit.nonzero()))
            for factor, (*_, cross) in zip(likelihood.problem.factors, likelihood.group_scores)
            for unit in factor.unit_matrices
        ])  # fmt: skip

    @cached_property
    def _restricted_shift(self) -> Array:
        """The scoring step of the covariance entries towards their less biased REML estimate."""
        likelihood, first = self.estimate.likelihood, self.estimate.likelihood.problem.fixed_count
        whitener = likelihood.projection.whitener
        scores = (self._information_slopes * (whitener.T @ whitener)).sum(axis=(1, 2)) / 2
        return self.model_covariance[first:, first:] @ scores

    @cached_property
    def working_covariance(self) -> Array:
        """The covariance of `theta`.

        The coefficients' information is a sum over the rows and over each factor's groups. In a
        Hellinger fit each of these strata has its own sandwich factor, and the variances are taken
        at their one-step REML estimate.
        """
        estimate, likelihood = self.estimate, self.estimate.likelihood
        if estimate.row_residuals is None:
            return self.model_covariance
        projection, information = likelihood.projection, likelihood.rows.weighted_information
        factor = self.overdispersion * _compute_sandwich_factor(estimate.row_residuals)
        excess = (factor - 1) * compute_weighted_grams(projection.columns, information)[0]
        for residuals, own in zip(estimate.group_residuals, likelihood.problem.effect_slices):
            if residuals is not None:
                loadings = projection.loadings[own]
                excess += (_compute_sandwich_factor(residuals) - 1) * loadings.T @ loadings
        if not likelihood.restricted:
            excess += np.tensordot(self._restricted_shift, self._information_slopes, 1)
        bread, covariance = (
            projection.whitener.T @ projection.whitener,
            self.model_covariance.copy(),
        )
        covariance[: len(bread), : len(bread)] += bread @ excess @ bread
        return covariance

    @cached_property
    def _moments(self) -> tuple[Array, Array, Array, Array]:
        """The map to the moments, the pairs, and the variances with their standard errors."""
        problem = self.estimate.likelihood.problem
        matrix, pairs = compute_moment_map(problem)
        first, rows = problem.fixed_count, matrix[: len(matrix) - pairs.shape[1]]
        # Scaling the rows avoids the fourth power of the data's units.
        scales = np.abs(rows).max(axis=1, keepdims=True)
        squares = np.vecdot(
            (rows / scales) @ self.working_covariance[first:, first:], rows / scales
        )
        variances = self.values[first : first + len(rows)] ** 2
        return matrix, pairs, variances, scales[:, 0] * np.sqrt(np.abs(squares))

    @cached_property
    def covariance(self) -> Array:
        """The covariance of the reported parameters, by the delta method.

        Its derivative is unbounded at a variance of zero. So a variance counts as at least a
        quarter of its standard error, which makes the error of a zero `group_sd` that one's root.
        """
        problem, theta = self.estimate.likelihood.problem, self.estimate.likelihood.theta
        (matrix, pairs, variances, errors), first = self._moments, problem.fixed_count
        sds = np.sqrt(np.maximum(variances, errors / 4))[:, None]
        log_slopes = matrix[: len(sds)] / (2 * sds**2)
        correlation_slopes = matrix[len(sds) :] / (sds[pairs[0]] * sds[pairs[1]])
        correlation_slopes -= self.values[first + len(sds) :, None] * log_slopes[pairs].sum(axis=0)
        jacobian = np.zeros((theta.size, theta.size))
        jacobian[:first, :first] = problem.regression.compute_reported_jacobian(theta[:first])
        jacobian[first:, first:] = np.vstack([sds * log_slopes, correlation_slopes])
        return jacobian @ self.working_covariance @ jacobian.T

    def compute_contrast_degrees_of_freedom(self, contrasts: Array) -> Array:
        """Return Satterthwaite's degrees of freedom of each row of ``contrasts @ working beta``."""
        likelihood, problem = self.estimate.likelihood, self.estimate.likelihood.problem
        first, projection = problem.regression.column_count, likelihood.projection
        whitened = contrasts @ projection.whitener.T
        whitened /= np.abs(whitened).max(axis=1, keepdims=True) + 1e-300
        directions, slopes = whitened @ projection.whitener, []
        for coordinate in range(1, problem.fixed_count - first + 1):
            changes = likelihood.rows.differentiate_information(coordinate)
            gram = compute_weighted_grams(projection.columns, changes)[0]
            slopes.append(-np.vecdot(directions @ gram, directions))
        slopes += list(np.vecdot(directions @ self._information_slopes, directions))
        gradients = np.transpose(slopes)
        errors = np.vecdot(gradients @ self.model_covariance[first:, first:], gradients)
        counts = 2 * np.vecdot(whitened, whitened) ** 2 / (np.abs(errors) + 1e-300)
        has_dispersion = problem.regression.family.has_dispersion
        return counts.clip(1.0, max(likelihood.rows.weights.sum(), 1.0) if has_dispersion else 1e9)

    @cached_property
    def degrees_of_freedom(self) -> Array:
        """The degrees of freedom of each reported parameter."""
        problem = self.estimate.likelihood.problem
        regression, pairs = problem.regression, self._moments[1]
        parts = zip(self.estimate.group_weights, self.estimate.likelihood.unabsorbed_fractions)
        group_counts = np.concatenate([weights.sum() * own for weights, own in parts]).clip(1.0)
        residual_count = self.estimate.likelihood.residual_degrees_of_freedom
        return np.concatenate([
            self.compute_contrast_degrees_of_freedom(regression.coefficient_map[0]),
            np.full(len(regression.family.nuisance), residual_count),
            group_counts,
            group_counts[pairs[0]],
        ])  # fmt: skip

    def compute_bounds(self, tail: float) -> Array:
        """Return the lower and upper confidence bounds that leave out `tail` on each side.

        A variance plus the sampling variance of a group's own estimate is taken to be a multiple
        of a chi-square variable, as in a balanced design. Correlations use Fisher's transformation.
        """
        problem, values = self.estimate.likelihood.problem, self.values
        tails, (_, _, variances, variance_errors) = np.array([[tail], [1 - tail]]), self._moments
        errors = np.sqrt(np.abs(self.covariance.diagonal()))
        half_widths = stdtrit(self.degrees_of_freedom, tails) * errors
        bounds = values + half_widths
        own, links = slice(problem.fixed_count), problem.regression.links
        linked = half_widths[:, own] * apply_links(links, "slope", values[own])
        bounds[:, own] = apply_links(
            links, "inverse", apply_links(links, "forward", values[own]) + linked
        )
        own = slice(own.stop, own.stop + variances.size)
        likelihood = self.estimate.likelihood
        # Without REML, a variance is too small by the fraction that the coefficients absorb.
        biases = 1.0 if likelihood.restricted else np.concatenate(likelihood.unabsorbed_fractions)
        counts = self.degrees_of_freedom[own] / biases
        # Where the error exceeds that of a variance of so many values, the excess is added noise.
        marginal = np.maximum(variance_errors * np.sqrt(counts / 2), variances)
        counts = 2 * (marginal / variance_errors) ** 2
        limits = variances + marginal * (counts / chdtri((counts * biases).clip(1.0), tails) - 1)
        bounds[:, own] = np.sqrt(np.maximum(limits, 0.0))
        bounds[0, own] = np.minimum(bounds[0, own], values[own])
        own = slice(own.stop, None)
        correlations = values[own].clip(-1 + 1e-12, 1 - 1e-12)
        shifts = ndtri(tails) * errors[own] / (1 - correlations**2)
        bounds[:, own] = np.tanh(np.arctanh(correlations) + shifts)
        return bounds


def _compute_sandwich_factor(residuals: WeightedResiduals) -> float:
    """Return by how much the weights' dependence on the residuals inflates a variance.

    With ``psi(z) = w(z) z``, it is ``E[psi**2] / E[psi']**2`` over the weighted model's value.
    """
    lower, upper, density, counts = residuals
    weights = density.compute_weights(lower, upper)[0]
    if weights.min() == 1:
        return 1.0
    shifted = []
    for step in (-_SLOPE_STEP, _SLOPE_STEP):
        moved = lower + step
        shifted.append(density.compute_weights(moved, moved if lower is upper else upper + step)[0])
    # Only the rows whose weight changes need their residual.
    changes, scores = (shifted[1] - shifted[0]) / (2 * _SLOPE_STEP), np.ones(weights.size)
    rows = np.flatnonzero((changes != 0) | ((weights > 0) & (weights < 1)))
    scores[rows] = interpolate_residuals(lower[0, rows], upper[0, rows]).clip(-20, 20)
    slope = max(1 + counts @ (changes * scores) / (counts @ weights), _MIN_SLOPE)
    squares = counts * weights * scores**2
    return max(float(squares @ weights / squares.sum() / slope**2), 1.0)
