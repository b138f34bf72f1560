"""The posterior density of the state, evaluated with the estimator's compiled kernels."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from hellingerpm.estimation.affinity import compute_pointwise_multiplier
from hellingerpm.grid.estimators.objectives import compute_pointwise_affinity
from hellingerpm.grid.measurements.mapping import MeterMapping
from hellingerpm.grid.solution import GridSolution
from hellingerpm.inference.pseudo_likelihood import compute_log_likelihood_fractions
from hellingerpm.numerics.compilation import Array

# The whitening matrix is dense.
MAX_BUSES = 300
# Standard deviations of the normal prior centered on the flat start: radians, and per unit.
_PRIOR_SDS = (np.pi, 0.5)


@dataclass(frozen=True, eq=False)
class GridDensity:
    """The pointwise pseudo-posterior of a Hellinger fit, or the normal posterior of "mle".

    Attributes
    ----------
    center, free
        The point estimate, and the indices of the free states.
    log_likelihood_fractions
        The fraction of each row that enters by its normal log density instead of its affinity.
    covariance_factor
        A square root of the Laplace approximation's covariance of the free states.
    """

    mapping: MeterMapping
    center: Array
    free: Array
    prior_sd: Array
    log_likelihood_fractions: Array
    covariance_factor: Array

    @cached_property
    def affinity_multipliers(self) -> Array:
        """The factor of each row's affinity term."""
        return compute_pointwise_multiplier(1.0) * (1 - self.log_likelihood_fractions)

    def compute_row_terms(self, residuals: Array) -> tuple[Array, Array]:
        """Return each row's term of the log pseudo-likelihood, and its derivative by h(x)."""
        terms, scores = compute_pointwise_affinity(residuals, np.full(len(residuals), np.sqrt(2)))
        normal_scores = self.log_likelihood_fractions * residuals
        return (
            self.affinity_multipliers * terms - normal_scores * residuals / 2,
            self.affinity_multipliers * scores + normal_scores,
        )

    def compute_logp_and_gradient(self, whitened: Array) -> tuple[float, Array]:
        """Return the log posterior at whitened coordinates, up to a constant, and its gradient."""
        equations, state = self.mapping.equations, self.center.copy()
        state[self.free] += self.covariance_factor @ whitened
        residuals, derivatives = equations.compute_residuals_and_derivatives(state)
        terms, scores = self.compute_row_terms(residuals)
        gradient = equations.multiply_transposed_jacobian(derivatives, scores)[self.free]
        prior = (state - equations.flat_start)[self.free] / self.prior_sd
        value = terms.sum() - prior @ prior / 2
        return value, (gradient - prior / self.prior_sd) @ self.covariance_factor


def build_density(solution: GridSolution) -> GridDensity:
    """Return the posterior centered on `solution`, whitened by its Laplace approximation."""
    equations, estimate = solution.equations, solution.estimate
    free = np.flatnonzero(equations.free)
    prior_sd = np.resize(_PRIOR_SDS[: equations.states_per_node], len(estimate.state))[free]
    residuals, jacobian = equations.linearize(estimate.state)
    fractions = np.ones(residuals.size)
    if solution.method != "mle":
        leverages = np.where(estimate.accepted, solution.leverages, 0.0)
        fractions = compute_log_likelihood_fractions(leverages, leverages * residuals * residuals)
    jacobian = jacobian[estimate.accepted][:, free]
    basis = (
        np.eye(len(free)) if equations.basis is None else equations.basis[free][:, free].toarray()
    )
    rows = np.vstack([jacobian @ basis, basis / prior_sd[:, None]])
    return GridDensity(
        solution.mapping,
        estimate.state,
        free,
        prior_sd,
        fractions,
        basis @ np.linalg.inv(np.linalg.cholesky(rows.T @ rows)).T,
    )
