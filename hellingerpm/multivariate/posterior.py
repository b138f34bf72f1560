"""The `Posterior` of a multivariate normal sample."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import xarray as xr
from pytensor.tensor import TensorVariable

from hellingerpm.inference.samplers import sample_whitened
from hellingerpm.multivariate.log_posterior import (
    build_posterior_data,
    build_row_terms,
    calibrate_data,
    compile_log_posterior,
    compute_free_coordinates,
    convert_draws,
    count_parameters,
)
from hellingerpm.multivariate.problem import AffineFrame
from hellingerpm.multivariate.pymc_model import build_model
from hellingerpm.multivariate.radial import compute_radial_logp
from hellingerpm.multivariate.solution import MultivariateSolution
from hellingerpm.numerics.compilation import Array, build_function
from hellingerpm.results.layout import ParameterLayout
from hellingerpm.results.posterior import Posterior
from hellingerpm.results.trees import label_row_draws, make_draws_dataset

# The curvature adjustment is a dense matrix over the parameters: 495 of them at this limit.
MAX_CALIBRATED_COLUMNS = 30


@dataclass(eq=False)
class MultivariatePosterior(Posterior):
    """A fit with its parameter names, user priors and observed data."""

    solution: MultivariateSolution
    likelihood: str
    is_calibrated: bool
    layout: ParameterLayout
    priors: Mapping[str, TensorVariable]
    observed: xr.Dataset

    @cached_property
    def data(self) -> dict[str, Array]:
        """The inputs of the log posterior."""
        data = build_posterior_data(self.solution, bounded=self.likelihood == "hellinger")
        return calibrate_data(self.solution, data) if self.is_calibrated else data

    @property
    def log_likelihood_fraction(self) -> float:
        """The fraction of the rows' total weight that enters by the ordinary log-likelihood."""
        ordinary_weight = self.data["log_likelihood_weights"].sum()
        return float(ordinary_weight / (ordinary_weight + self.data["bounded_weights"].sum()))

    def to_pymc(self) -> pm.Model:
        """Return the PyMC model."""
        return build_model(
            self.solution, self.data, self.priors, self.observed, self.likelihood == "standard"
        )

    def get_tuning(self) -> dict[str, Any]:
        """Return the defaults for NUTS."""
        return {"tune": 700 if self.priors else 200}

    def sample_directly(self, **options: Any) -> tuple[xr.Dataset, xr.Dataset] | None:
        """Sample the compiled graph, unless there are user priors."""
        if self.priors:
            return None
        free, statistics = sample_whitened(
            compile_log_posterior(self.data),
            count_parameters(self.solution.problem.column_count),
            self.data["points"].shape[1],
            self.get_tuning(),
            **options,
        )
        values = convert_draws(self.solution, self.data, free)
        return make_draws_dataset(self.layout, values), statistics

    def compute_log_likelihood(self, draws: xr.Dataset) -> xr.Dataset:
        """Return the normal log density of each row."""
        problem, values = self.solution.problem, self._flatten_draws(draws)
        column_count, logp = problem.column_count, np.empty((len(values), len(problem.data)))
        for index, draw in enumerate(values):
            cholesky_factor = np.linalg.cholesky(draw[column_count:].reshape(column_count, -1))
            points = AffineFrame(draw[:column_count], cholesky_factor).to_points(problem.data)[1:]
            log_volume = np.log(np.sqrt(2 * np.pi) * cholesky_factor.diagonal()).sum()
            logp[index] = compute_radial_logp((points**2).sum(axis=0), log_volume)
        return label_row_draws("y", logp, draws, self.observed["obs"])

    def compute_row_terms(self, draws: xr.Dataset) -> Array:
        """Return one observation's term for each row; 0 for the omitted rows."""
        solution, rows, free = self.solution, self.data["rows"], pt.dvector()
        evaluate = build_function([free], [build_row_terms(free, self.data)], "FAST_COMPILE")
        points = compute_free_coordinates(solution, self.data, self._flatten_draws(draws))
        terms = np.zeros((len(points), solution.counts.size))
        for index, point in enumerate(points):
            terms[index, rows] = evaluate(point)[0] / solution.counts[rows]
        return terms

    def _flatten_draws(self, draws: xr.Dataset) -> Array:
        return self.layout.flatten(draws, ("chain", "draw")).reshape(-1, len(self.layout.labels))
