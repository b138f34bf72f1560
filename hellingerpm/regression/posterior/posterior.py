"""The posterior of a regression or a sample: as a PyMC model, and as draws."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import pymc as pm
import xarray as xr
from pytensor.tensor import TensorVariable

from hellingerpm.families.builtin import STUDENT_T, get_student_t_family
from hellingerpm.families.mixtures import get_log_odds_mixture
from hellingerpm.inference.calibration import adjust_parameters, build_identity_adjustment
from hellingerpm.inference.samplers import sample_whitened
from hellingerpm.numerics.compilation import Array
from hellingerpm.numerics.validation import check_choice
from hellingerpm.regression.layout import build_problem_layout
from hellingerpm.regression.objectives.pseudo_likelihood import build_weighted_pseudo_likelihood
from hellingerpm.regression.posterior.default_priors import PosteriorTarget
from hellingerpm.regression.posterior.pymc_model import build_model
from hellingerpm.regression.posterior.row_terms import (
    compute_pointwise_log_likelihood,
    compute_pseudo_likelihood_terms,
)
from hellingerpm.regression.posterior.sampling import (
    calibrate_target,
    compile_log_posterior,
    unwhiten,
)
from hellingerpm.regression.posterior.user_priors import describe_priors, extract_prior_arguments
from hellingerpm.regression.prediction import PredictionRows
from hellingerpm.regression.problem import RegressionProblem
from hellingerpm.regression.row_weights import trim_sampling_weights
from hellingerpm.regression.solutions.affinity_maximum import AffinitySolution
from hellingerpm.regression.solutions.base import RegressionSolution
from hellingerpm.regression.solutions.hellinger import fit_hellinger
from hellingerpm.regression.solutions.maximum_likelihood import LikelihoodSolution, fit_mle
from hellingerpm.regression.solutions.separation import fit_ridge_estimate
from hellingerpm.results.layout import ParameterLayout
from hellingerpm.results.posterior import Posterior, require_posterior
from hellingerpm.results.trees import label_row_draws, make_draws_dataset

LIKELIHOODS = ("hellinger", "standard", "student_t")


def build_posterior_target(
    problem: RegressionProblem, likelihood: str
) -> tuple[PosteriorTarget, RegressionSolution]:
    """Fit under a likelihood, and return the posterior around that fit."""
    check_choice("likelihood", likelihood, LIKELIHOODS)
    if likelihood == "student_t":
        if not (problem.family.is_normal or problem.family is STUDENT_T):
            raise ValueError(
                f"likelihood='student_t' needs family='normal' with the identity link, "
                f"not {problem.family.name!r}."
            )
        problem = replace(problem, family=get_student_t_family(problem.family))
    if likelihood == "hellinger":
        solution = fit_hellinger(trim_sampling_weights(problem))
        problem = replace(problem, variance_function=solution.problem.variance_function)
    else:
        solution = fit_mle(problem)
    requires_convergence = likelihood == "hellinger" or not np.isfinite(solution.values).all()
    require_posterior(
        solution,
        solution.converged or not requires_convergence or solution.unbounded_count > 0,
        "If you know the noise of the measurements, pass it as sigma=.",
    )
    assert isinstance(solution, AffinitySolution | LikelihoodSolution)
    pseudo_likelihood = solution.build_pseudo_likelihood()
    if solution.unbounded_count or (problem.family.discrete and not problem.response.any()):
        center, precision = fit_ridge_estimate(problem, solution.theta, solution.compute_weights())
        pseudo_likelihood = replace(
            pseudo_likelihood, center=center, precision=precision, nearly_normal=False
        )
    if problem.family.component_count:
        problem = replace(problem, family=get_log_odds_mixture(problem.family))
        pseudo_likelihood = replace(pseudo_likelihood, problem=problem)
    identity = build_identity_adjustment(pseudo_likelihood.center.size)
    return PosteriorTarget(problem, pseudo_likelihood, identity), solution


@dataclass(eq=False)
class RegressionPosterior(Posterior):
    """A posterior target with its parameter names, user priors and observed data.

    Attributes
    ----------
    layout
        The names of the target's parameters. For a mixture they differ from the reported ones.
    """

    unadjusted_target: PosteriorTarget
    solution: RegressionSolution
    likelihood: str
    is_calibrated: bool
    layout: ParameterLayout
    priors: Mapping[str, TensorVariable]
    observed: xr.Dataset
    rows: PredictionRows
    frequencies: Array | None

    @cached_property
    def target(self) -> PosteriorTarget:
        """The target that is sampled."""
        if self.is_calibrated:
            return calibrate_target(self.unadjusted_target, self.solution)
        return self.unadjusted_target

    @property
    def log_likelihood_fraction(self) -> float:
        """The fraction of the rows' total weight that enters by the ordinary log-likelihood."""
        return self.unadjusted_target.likelihood.log_likelihood_fraction

    @cached_property
    def reported_layout(self) -> ParameterLayout:
        """The names of the variables in the `posterior` group."""
        problem = self.solution.problem
        return build_problem_layout(problem, ()) if problem.family.component_count else self.layout

    def to_pymc(self) -> pm.Model:
        """Return the PyMC model."""
        return build_model(
            self.target, self.layout, self.priors, self.observed, self.rows, self.frequencies,
            self.is_calibrated,
        )  # fmt: skip

    def describe_priors(self) -> dict[str, str]:
        """Return each prior as text."""
        return describe_priors(self.unadjusted_target, self.layout, self.priors)

    def get_tuning(self) -> dict[str, Any]:
        """Return the defaults for NUTS. Whitening leaves little to tune in a normal posterior."""
        if not self.target.likelihood.nearly_normal:
            return {"tune": 700, "target_accept": 0.97}
        return {"tune": 700 if self.priors or self.target.problem.family.nuisance_bounds else 150}

    def sample_directly(self, **options: Any) -> tuple[xr.Dataset, xr.Dataset] | None:
        """Sample the compiled graph, unless a prior is composite or bounded."""
        target, user_priors = self.target, extract_prior_arguments(self.priors, self.layout)
        if user_priors is None:
            return None
        whitened, statistics = sample_whitened(
            compile_log_posterior(target, user_priors),
            target.center.size,
            target.likelihood.data["y"].size,
            self.get_tuning(),
            **options,
        )
        values = unwhiten(target, whitened)
        if target.problem.family.component_count:
            theta = target.problem.from_reported(values.reshape(-1, values.shape[-1]))
            values = self.solution.problem.to_reported(theta).reshape(*values.shape[:2], -1)
        return make_draws_dataset(self.reported_layout, values), statistics

    def compute_log_likelihood(self, draws: xr.Dataset) -> xr.Dataset:
        """Return the log density of each response, in the data's units."""
        problem, theta = self.unadjusted_target.problem, self._read_theta(draws)
        values = compute_pointwise_log_likelihood(problem, theta, self.rows)
        (name,) = map(str, self.observed.data_vars)
        return label_row_draws(name, values, draws, self.observed["obs"])

    def compute_row_terms(self, draws: xr.Dataset) -> Array:
        """Return the rows' terms. Those of the pooled form stand in for a marginal affinity."""
        likelihood, solution = self.target.likelihood, self.solution
        if likelihood.rows is None:
            likelihood = build_weighted_pseudo_likelihood(
                solution.problem, solution.theta, solution.compute_weights()
            )
        theta = adjust_parameters(self._read_theta(draws), self.target.adjustment)
        return compute_pseudo_likelihood_terms(likelihood, theta)

    def _read_theta(self, draws: xr.Dataset) -> Array:
        """Return the working coordinates of each draw, of shape (draws, parameters)."""
        values = self.reported_layout.flatten(draws, ("chain", "draw"))
        return self.solution.problem.from_reported(values.reshape(-1, values.shape[-1]))
