"""The `Posterior` of a grid's state."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
import pymc as pm
import xarray as xr
from scipy import stats

from hellingerpm.grid.networks.network import Network
from hellingerpm.grid.posterior.density import GridDensity, build_density
from hellingerpm.grid.posterior.pymc_model import build_model
from hellingerpm.grid.prediction import build_state
from hellingerpm.grid.solution import GridSolution
from hellingerpm.inference.samplers import sample_whitened
from hellingerpm.numerics.compilation import Array
from hellingerpm.results.layout import ParameterLayout
from hellingerpm.results.posterior import Posterior
from hellingerpm.results.trees import as_storable_labels, label_row_draws, make_draws_dataset


@dataclass(eq=False)
class GridPosterior(Posterior):
    """A state estimate with its network, and the labels of its buses and meters."""

    solution: GridSolution
    likelihood: str
    network: Network
    layout: ParameterLayout
    obs: pd.Index
    is_calibrated = False

    @cached_property
    def density(self) -> GridDensity:
        """The log posterior."""
        return build_density(self.solution)

    @property
    def log_likelihood_fraction(self) -> float:
        """The mean fraction of an accepted row that enters by its normal log density."""
        return float(self.density.log_likelihood_fractions[self.solution.estimate.accepted].mean())

    def to_pymc(self) -> pm.Model:
        """Return the PyMC model."""
        return build_model(self.density, self.network.buses, self.obs)

    def get_tuning(self) -> dict[str, Any]:
        """Return the defaults for NUTS."""
        return {"tune": 200}

    def sample_directly(self, **options: Any) -> tuple[xr.Dataset, xr.Dataset]:
        """Sample by NUTS on one core."""
        density = self.density
        whitened, statistics = sample_whitened(
            density.compute_logp_and_gradient, len(density.free), 0, self.get_tuning(), **options
        )
        states = np.tile(density.center, (*whitened.shape[:2], 1))
        states[..., density.free] += whitened @ density.covariance_factor.T
        values = np.apply_along_axis(density.mapping.compute_bus_voltages, -1, states)
        return make_draws_dataset(self.layout, values), statistics

    def compute_log_likelihood(self, draws: xr.Dataset) -> xr.Dataset:
        """Return the normal log density of each equation's reading, labeled by its first meter."""
        mapping = self.solution.mapping
        logp = stats.norm.logpdf(self._compute_residuals(draws)) - np.log(mapping.equations.sigma)
        labels = as_storable_labels(self.obs[mapping.get_first_meter_indices()])
        return label_row_draws("reading", logp, draws, labels)

    def compute_row_terms(self, draws: xr.Dataset) -> Array:
        """Return the term of each meter's equation; 0 for a meter that has none."""
        return np.array(
            [
                self.solution.mapping.broadcast_to_meters(self.density.compute_row_terms(row)[0], 0)
                for row in self._compute_residuals(draws)
            ]
        )

    def _compute_residuals(self, draws: xr.Dataset) -> Array:
        equations = self.solution.equations
        values = self.layout.flatten(draws, ("chain", "draw"))
        voltages = values.reshape(-1, 2, len(self.network.buses))[:, : equations.states_per_node]
        return np.array(
            [equations.compute_residuals(build_state(self.network, *draw)) for draw in voltages]
        )
