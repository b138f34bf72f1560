"""The joint posterior of parameters and effects under the default priors, for NUTS.

It is built from the family's kernel and from `effect_kernels`, so no model needs compiling. A
vector holds the standardized coefficients, then the coordinates of the nuisance parameters and of
the covariances, then the standardized effects.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pymc as pm

from hellingerpm.mixed.posterior.effect_kernels import (
    add_effects,
    build_covariance_root,
    differentiate_effects,
    sum_by_group,
    transform_effects,
)
from hellingerpm.mixed.posterior.target import MixedTarget
from hellingerpm.numerics.compilation import Array
from hellingerpm.numerics.linalg import apply_weights
from hellingerpm.regression.posterior.default_priors import get_default_prior


@dataclass(frozen=True, eq=False)
class ParameterCoordinates:
    """Unconstrained coordinates of the nuisance parameters and covariances, and their priors.

    They are in the order of `theta`, after its coefficients.
    """

    target: MixedTarget

    @cached_property
    def slices(self) -> list[slice]:
        """The coordinates of each factor's covariance."""
        first = self.target.problem.regression.column_count
        return [
            slice(s.start - first, s.stop - first) for s in self.target.problem.covariance_slices
        ]

    @cached_property
    def root_arguments(self) -> list[tuple[Array, Array, Array]]:
        """For each factor, the arguments of `build_covariance_root` after the coordinates."""
        target = self.target
        return [
            (target.sampling_sds[k], target.sd_prior_scales[k], target.compute_lkj_shapes(k))
            for k in range(len(self.slices))
        ]

    @cached_property
    def initial_distribution(self) -> tuple[Array, Array]:
        """The coordinates of the fit, moved off the boundary, and their rough standard errors."""
        target, problem = self.target, self.target.problem
        center = list(
            target.likelihood.theta[problem.regression.column_count : problem.fixed_count]
        )
        scales = [problem.regression.observation_count**-0.5] * len(center)
        for factor, root, (units, _, shapes) in zip(
            problem.factors, target.initial_roots, self.root_arguments
        ):
            for i, row in enumerate(root):
                center += [
                    np.arctanh(0.99 * row[j] / np.linalg.norm(row[j:]))
                    for j in np.flatnonzero(shapes[i])
                ]
                center.append(np.arcsinh(np.linalg.norm(row) / units[i]))
            scales += [factor.group_count**-0.5] * len(factor.unit_matrices)
        return np.array(center), np.array(scales)

    @cached_property
    def _nuisance_prior(self) -> Array:
        """Rows of the center, precision, linear coefficient and rate of each coordinate's prior."""
        regression, parts = self.target.problem.regression, []
        first = regression.column_count
        origins = regression.unstandardize(np.zeros((1, self.target.problem.fixed_count)))[0]
        for name, link, center, scale, origin in zip(
            regression.family.nuisance,
            regression.family.nuisance_links,
            *(part[first:] for part in (*self.target.fixed_prior, origins)),
        ):
            distribution, keywords = get_default_prior(regression.family, name, link, center, scale)
            if distribution is pm.Gamma:
                parts.append((0.0, 0.0, keywords["alpha"], keywords["beta"]))
            else:
                parts.append((center - origin, scale**-2, 0.0, 0.0))
        return np.reshape(parts, (-1, 4)).T

    def compute_nuisance_prior(self, nuisance: Array) -> tuple[float, Array]:
        """Return the log prior of the nuisance coordinates, and its gradient."""
        center, precision, linear, rate = self._nuisance_prior
        slopes, exponentials = precision * (center - nuisance), rate * np.exp(nuisance)
        log_prior = linear * nuisance - exponentials + slopes * (nuisance - center) / 2
        return log_prior.sum(), linear - exponentials + slopes

    def build_roots(self, coordinates: Array) -> tuple[list[Array], float]:
        """Return a root of each factor's covariance, and the log prior of the covariances."""
        roots, log_prior = [], 0.0
        for own, arguments in zip(self.slices, self.root_arguments):
            root, value = build_covariance_root(coordinates[own], *arguments)
            roots.append(root)
            log_prior += value
        return roots, log_prior

    def build_theta(self, beta: Array, coordinates: Array, roots: list[Array]) -> Array:
        """Return the parameter vector of the fit."""
        entries = [(root @ root.T)[own] for root, own in zip(roots, self._entry_indices)]
        return np.concatenate([beta, coordinates[: self.slices[0].start], *entries])

    @cached_property
    def _entry_indices(self) -> list[tuple[Array, ...]]:
        return [np.tril(f.unit_matrices).nonzero()[1:] for f in self.target.problem.factors]


class _Forward(NamedTuple):
    """The model's quantities at a sampler's vector."""

    coordinates: Array
    roots: list[Array]
    ratio: float
    scales: Array
    beta: Array
    group_arguments: list[tuple[Array, Array, Array, Array]]
    effects: list[Array]
    log_density: float


@dataclass(frozen=True, eq=False)
class JointDensity:
    """The log posterior of a sampler's vector, which is roughly standard normal."""

    target: MixedTarget
    parameters: ParameterCoordinates

    @property
    def dimension(self) -> int:
        """The length of a vector."""
        return self.target.likelihood.theta.size + self.target.problem.effect_count

    @cached_property
    def _coefficient_scaling(self) -> tuple[Array, Array, Array, list[Array]]:
        """Axes of the coefficients, and each one's variance as a linear function of the model's.

        The variance is a constant, plus a multiple of the rows' variance, plus the inner products
        of the factors' covariances with the last matrices. Scaling by it avoids a funnel.
        """
        likelihood, prior = self.target.likelihood, self.target.coefficient_prior[0]
        projection = likelihood.projection
        whitener = np.linalg.inv(np.linalg.cholesky(projection.information + prior.T @ prior))
        between = whitener @ projection.loadings.T @ projection.loadings @ whitener.T
        axes = whitener.T @ np.linalg.eigh(between)[1]
        within = (axes.T @ projection.columns) ** 2 @ likelihood.rows.weighted_information[0]
        matrices, constant = [], 1 - within
        for groups, covariance in zip(likelihood.group_scores, self.target.covariances):
            loadings = groups.cross_information @ axes
            matrices.append(np.einsum("gac,gbc->cab", loadings, loadings).reshape(len(axes), -1))
            constant -= matrices[-1] @ covariance.ravel()
        return axes, constant.clip(1e-6), within, matrices

    def _transform(self, vector: Array) -> _Forward:
        target, problem, theta = self.target, self.target.problem, self.target.likelihood.theta
        first, (center, steps) = (
            problem.regression.column_count,
            self.parameters.initial_distribution,
        )
        coordinates = center + steps * vector[first : theta.size]
        roots, log_density = self.parameters.build_roots(coordinates)
        count = problem.fixed_count - first
        ratio = np.exp(target.precision_slopes @ (coordinates - center)[:count]) if count else 1.0
        axes, constant, within, matrices = self._coefficient_scaling
        variances = constant + within / ratio
        for matrix, root in zip(matrices, roots):
            variances += matrix @ (root @ root.T).ravel()
        scales = np.sqrt(variances)
        change = axes @ (scales * vector[:first])
        arguments, effects = [], []
        for root, own, (precisions, shifts, slopes, extras) in zip(
            roots, problem.effect_slices, target.approximations
        ):
            standard = vector[theta.size :][own].reshape(shifts.shape)
            shifts = shifts - (slopes @ change).reshape(shifts.shape)
            arguments.append((precisions, shifts, extras, standard))
            outputs = np.empty((1, *shifts.shape))
            log_density += transform_effects(root, ratio, *arguments[-1], standard, outputs)[0]
            effects.append(outputs[0])
        log_density += np.log(scales).sum()
        return _Forward(
            coordinates,
            roots,
            ratio,
            scales,
            theta[:first] + change,
            arguments,
            effects,
            log_density,
        )

    def compute_draw(self, vector: Array) -> Array:
        """Return `theta`, followed by the working effects."""
        state = self._transform(vector)
        theta = self.parameters.build_theta(state.beta, state.coordinates, state.roots)
        order = self.target.problem.elimination_order
        return np.concatenate([theta, *(state.effects[index].ravel() for index in order)])

    def compute_logp_and_gradient(self, vector: Array) -> tuple[float, Array]:
        """Return the log posterior up to a constant, and its gradient."""
        with np.errstate(all="ignore"):
            return self._differentiate(vector, self._transform(vector))

    def _differentiate(self, vector: Array, state: _Forward) -> tuple[float, Array]:
        target, problem, parameters = self.target, self.target.problem, self.parameters
        regression, weights = problem.regression, target.likelihood.weighting.rows
        first, count, size = (
            state.beta.size,
            target.precision_slopes.size,
            target.likelihood.theta.size,
        )
        eta = state.beta @ regression.columns
        for factor, effects in zip(problem.factors, state.effects):
            add_effects(factor.codes, factor.columns, effects, eta)
        point = problem.build_point(eta[None], np.concatenate([state.beta, state.coordinates]))
        logp, scores, *nuisance_scores = (
            apply_weights(weights, values)[0]
            for values in regression.family.compute_logp_and_scores(regression.y[None], point)
        )
        matrix, origin = target.coefficient_prior
        standardized = matrix @ state.beta + origin
        value = state.log_density + logp.sum() - standardized @ standardized / 2
        by_beta = regression.columns @ scores - standardized @ matrix

        gradient, by_log_ratio, jacobians = np.empty(vector.size), 0.0, []
        by_coordinates = gradient[first:size]
        for k, (factor, own) in enumerate(zip(problem.factors, parameters.slices)):
            slopes, outputs, jacobian = differentiate_effects(
                state.coordinates[own], *parameters.root_arguments[k], state.ratio,
                *state.group_arguments[k],
                sum_by_group(factor.codes, factor.columns, scores, factor.group_count),
                own.stop - own.start + (count > 0),
            )  # fmt: skip
            by_coordinates[own] = slopes[: len(jacobian)]
            by_log_ratio += slopes[-1]
            gradient[size:][problem.effect_slices[k]] = outputs[1].ravel()
            by_beta -= outputs[2].ravel() @ target.approximations[k].slopes
            jacobians.append(jacobian)
        axes, _, within, matrices = self._coefficient_scaling
        gradient[:first] = by_beta @ axes * state.scales
        by_variances = (gradient[:first] * vector[:first] + 1) / (2 * state.scales**2)
        for own, jacobian, matrix in zip(parameters.slices, jacobians, matrices):
            by_coordinates[own] += jacobian @ (by_variances @ matrix)
        if count:
            log_prior, slopes = parameters.compute_nuisance_prior(state.coordinates[:count])
            by_log_ratio -= by_variances @ within / state.ratio
            slopes += by_log_ratio * target.precision_slopes
            by_coordinates[:count] = slopes + [own.sum() for own in nuisance_scores]
            value += log_prior
        by_coordinates *= parameters.initial_distribution[1]
        return value, gradient
