"""Default priors: proper, weakly informative, and scaled by robust statistics."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pymc as pm

from hellingerpm.data.design import subsample_rows
from hellingerpm.families.family import Family
from hellingerpm.families.links import apply_links
from hellingerpm.inference.calibration import CurvatureAdjustment, adjust_precision
from hellingerpm.numerics.compilation import Array
from hellingerpm.numerics.linalg import invert_symmetric
from hellingerpm.regression.objectives.pseudo_likelihood import PseudoLikelihood
from hellingerpm.regression.problem import RegressionProblem

_NORMAL_ON_LINK = {"identity": pm.Normal, "log": pm.LogNormal, "logit": pm.LogitNormal}


class UserPrior(NamedTuple):
    """A user's prior on `indices` of the flat vector: its operator, and one row per argument."""

    op: Any
    arguments: Array
    indices: Array


def get_default_prior(
    family: Family, name: str, link: str, center: Any, scale: Any
) -> tuple[Any, dict]:
    """Return the class and keywords of a parameter's default prior, which is normal on its link."""
    if family.has_degrees_of_freedom and name == "nu":
        return pm.Gamma, {"alpha": 2.0, "beta": 0.1}
    return _NORMAL_ON_LINK[link], {"mu": center, "sigma": scale}


def compute_prior_scales(problem: RegressionProblem, theta: Array) -> tuple[Array, Array]:
    """Return the center and scale of each reported parameter's default prior, on its link.

    A coefficient may move the predictor by ten times the response scale, multiplied by the
    square root of its variance inflation factor, or by three times its estimate if larger.
    """
    column_count, family = problem.column_count, problem.family
    center, scale = theta.copy(), np.full(theta.size, 2.5)
    columns = problem.undo_noise_scaling(problem.columns).T
    columns = (columns if problem.design.sparse else subsample_rows(columns)).clip(-3, 3)
    gram = columns.T @ columns
    collinearity_factor = np.sqrt(
        np.maximum(np.linalg.pinv(gram, hermitian=True).diagonal() * gram.diagonal(), 1)
    )
    response_scale = problem.predictor_unit
    if family.location_scale:
        noise = (
            np.exp(theta[column_count])
            if problem.known_values is None
            else np.median(problem.known_values)
        )
        response_scale = max(response_scale, float(noise))
    center[:column_count] = 0.0
    if not family.location_scale and problem.design.constant is not None:
        center[:column_count] = (
            np.median(theta[:column_count] @ columns.T) * problem.design.constant
        )
    scale[:column_count] = np.maximum(
        10 * response_scale * collinearity_factor, 3 * np.abs(theta - center)[:column_count]
    )
    linked_center = apply_links(problem.links, "forward", problem.to_reported(center[None])[0])
    scaled = compute_link_jacobian(problem, theta) * scale
    max_entries = np.abs(scaled).max(axis=1)
    return linked_center, max_entries * np.linalg.norm(scaled / max_entries[:, None], axis=1)


def compute_link_jacobian(problem: RegressionProblem, theta: Array) -> Array:
    """Return the derivative by `theta` of the reported parameters on their links."""
    link_derivatives = apply_links(problem.links, "slope", problem.to_reported(theta[None])[0])
    return link_derivatives[:, None] * problem.compute_reported_jacobian(theta)


@dataclass(frozen=True, eq=False)
class PosteriorTarget:
    """An adjusted pseudo-likelihood, default priors, and a normal approximation of the posterior.

    The approximation is ``center + covariance_factor @ standard_normal``, for the reported
    parameters on their link scales.
    """

    problem: RegressionProblem
    likelihood: PseudoLikelihood
    adjustment: CurvatureAdjustment

    @cached_property
    def prior(self) -> tuple[Array, Array]:
        """The center and scale of the default priors."""
        problem, theta = self.problem, self.likelihood.center
        if not problem.uses_distribution_parameters:
            return compute_prior_scales(problem, theta)
        # A parameter in the data's units gets 20 times the unit-information standard deviation.
        jacobian = compute_link_jacobian(problem, theta)
        variances = np.vecdot(jacobian @ invert_symmetric(self.likelihood.precision), jacobian)
        has_units = [
            link == "identity" and not name.startswith("log_")
            for link, name in zip(problem.links, problem.family.parameter_names)
        ]
        return self.center, np.where(
            has_units, 20 * np.sqrt(problem.observation_count * variances), 2.5
        )

    @cached_property
    def center(self) -> Array:
        """The point estimate on the link scales."""
        values = self.problem.to_reported(self.likelihood.center[None])[0]
        return apply_links(self.problem.links, "forward", values)

    @cached_property
    def jacobian(self) -> Array:
        """The derivative of `center` with respect to the working coordinates."""
        return compute_link_jacobian(self.problem, self.likelihood.center)

    @cached_property
    def prior_sd(self) -> Array:
        """The standard deviation of each default prior, on its link."""
        sd = self.prior[1].copy()
        if self.problem.family.has_degrees_of_freedom:
            # That of the log of a Gamma(2, 0.1) variable.
            sd[-1] = 0.8
        return sd

    @cached_property
    def working_factor(self) -> Array:
        """A square root of the approximation's covariance, in working coordinates."""
        prior_factor = self.jacobian / self.prior_sd[:, None]
        precision = adjust_precision(self.likelihood.precision, self.adjustment)
        return np.linalg.inv(np.linalg.cholesky(precision + prior_factor.T @ prior_factor)).T

    @cached_property
    def covariance_factor(self) -> Array:
        """A square root of the approximation's covariance."""
        return self.jacobian @ self.working_factor

    def build_data(self) -> dict[str, Array]:
        """Return the likelihood's data and adjustment, and the map to working coordinates."""
        matrix, origin = self.problem.working_map
        return {**self.likelihood.data, **self.adjustment, "to_working": matrix, "origin": origin}
