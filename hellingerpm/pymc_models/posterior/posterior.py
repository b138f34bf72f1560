"""The `Posterior` of a PyMC model."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import xarray as xr
from pytensor.graph import clone_replace
from pytensor.tensor import TensorVariable

from hellingerpm.inference.calibration import CurvatureAdjustment, adjust_parameters
from hellingerpm.inference.samplers import sample_whitened
from hellingerpm.numerics.compilation import Array
from hellingerpm.pymc_models.fitting.solution import ModelSolution
from hellingerpm.pymc_models.fitting.whitening import AffineWhitening
from hellingerpm.pymc_models.graph.compiled_density import compile_density
from hellingerpm.pymc_models.graph.structure import build_entry_logp
from hellingerpm.pymc_models.labels import (
    build_dataset,
    build_draws_dataset,
    evaluate_at_points,
    read_draws,
)
from hellingerpm.pymc_models.posterior.pseudo_likelihood import (
    as_tensor_inputs,
    build_terms_at,
    compute_entry_data,
    compute_ordinary_fractions,
    compute_posterior_weights,
)
from hellingerpm.pymc_models.posterior.pymc_model import build_posterior_model
from hellingerpm.results.posterior import Posterior, require_posterior


@dataclass(eq=False)
class PyMCPosterior(Posterior):
    """The priors times the pseudo-likelihood of `solution`, evaluated after any `adjustment`."""

    solution: ModelSolution
    likelihood: str
    adjustment: CurvatureAdjustment | None

    def __post_init__(self) -> None:
        self.is_calibrated = self.adjustment is not None

    @property
    def log_likelihood_fraction(self) -> float:
        """The fraction of the rows' total weight that enters by the ordinary log-likelihood."""
        weights = compute_posterior_weights(self.solution)
        return float(weights @ compute_ordinary_fractions(self.solution) / weights.sum())

    def to_pymc(self) -> pm.Model:
        """Return a copy of the user's model with this posterior."""
        return build_posterior_model(self.solution, self.adjustment)

    def get_tuning(self) -> dict[str, Any]:
        """Return no options: `pymc.sample` does not know the fit's correlations."""
        return {}

    def sample_directly(self, **options: Any) -> tuple[xr.Dataset, xr.Dataset] | None:
        """Sample the compiled density in whitened coordinates, unless there are imputed values."""
        solution, parsed = self.solution, self.solution.parsed
        if len(parsed.parameters.variables) < len(parsed.model.free_RVs) or not solution.converged:
            return None
        density, whitening = self.compile_density(), solution.whitening
        if self.adjustment is not None:
            whitening = AffineWhitening(solution.theta[0], solution.covariance_factor)

        def evaluate_whitened(whitened: Array) -> tuple[Array, Array]:
            with np.errstate(all="ignore"):
                return whitening.evaluate_density(density, whitened)

        is_flat = not parsed.parameters.marginalized
        whitened, statistics = sample_whitened(
            evaluate_whitened,
            solution.theta.size,
            solution.counts.size,
            {"tune": 300} if is_flat else {"tune": 300, "target_accept": 0.9},
            allow_metropolis=is_flat,
            **options,
        )
        theta = np.array([whitening.compute_points(chain) for chain in whitened])
        return build_draws_dataset(parsed, theta), statistics

    def compile_density(self) -> Callable[[Array], Any]:
        """Return a function of the coordinates that gives the log posterior and its gradient."""
        model, parameters = self.solution.parsed.model, self.solution.parsed.parameters
        theta, values = pt.dvector("theta"), dict[TensorVariable, Array]()
        data = [as_tensor_inputs(entries, values) for entries in compute_entry_data(self.solution)]
        adjustment = self.adjustment and as_tensor_inputs(self.adjustment, values)
        log_prior = model.logp([*model.free_RVs, *model.potentials, *parameters.unweighted])
        log_posterior = clone_replace(log_prior, parameters.split_tensor(theta))
        for terms in build_terms_at(self.solution, theta, data, adjustment):
            log_posterior += terms.sum()
        return compile_density(log_posterior, theta, values)

    def compute_log_likelihood(self, draws: xr.Dataset) -> xr.Dataset:
        """Return the ordinary log densities, with zeros at the rows that lack a predictor."""
        parsed, arrays = self.solution.parsed, {}
        theta = read_draws(parsed, draws)
        for variable in parsed.observed:
            y = parsed.data[variable.name]
            logp = build_entry_logp(parsed.model, variable.full_variable, y)
            values = evaluate_at_points(parsed, [logp], theta)
            values = values.reshape(draws.sizes["chain"], draws.sizes["draw"], *variable.shape)
            arrays[variable.name] = np.where(variable.is_complete, values, 0.0)
        dataset = build_dataset(parsed.model, arrays, ("chain", "draw"))
        return dataset.assign_coords(chain=draws["chain"], draw=draws["draw"])

    def compute_row_terms(self, draws: xr.Dataset) -> Array:
        """Return each row's term of the sampled log pseudo-likelihood."""
        solution, parsed = self.solution, self.solution.parsed
        theta = read_draws(parsed, draws)
        if self.adjustment is not None:
            theta = adjust_parameters(theta, self.adjustment)
        point = pt.concatenate([value.ravel() for value in parsed.parameters.values])
        terms = build_terms_at(solution, point, compute_entry_data(solution), None)
        is_complete = np.concatenate([v.is_complete.ravel() for v in parsed.observed])
        return evaluate_at_points(parsed, terms, theta)[:, is_complete]


def check_posterior_exists(solution: ModelSolution) -> None:
    """Raise a ValueError if `solution` cannot be the reference point of a posterior."""
    converged = solution.converged or solution.weight_function is None
    require_posterior(solution, converged, "If you know the noise, fix it in the model.")
