"""The interface that each model type implements for `Model` and `Fit`."""

from abc import abstractmethod
from typing import Any

import numpy as np
import pandas as pd
import pymc as pm
import xarray as xr

from hellingerpm.data.tables import format_labels
from hellingerpm.inference.bootstrap import BootstrapReplicate
from hellingerpm.inference.dependence import INDEPENDENT, RowDependence
from hellingerpm.inference.solution import OUTLIER_WEIGHT, Solution
from hellingerpm.numerics.compilation import Array
from hellingerpm.results.analysis_interface import AnalysisInterface
from hellingerpm.results.layout import ParameterLayout
from hellingerpm.results.posterior import Posterior, read_sampler_options, sample_posterior
from hellingerpm.results.trees import (
    as_storable_labels,
    get_posterior,
    label_row_draws,
    make_robustness_dataset,
)


class Specification(AnalysisInterface):
    """Validated data and the model to fit to them.

    Attributes
    ----------
    layout
        Names for the parameters of every solution.
    obs
        A label for each row.
    dependence
        Each row's clusters, or the number of lags of a time series.
    fit_class
        The subclass of `Fit` that holds its solutions, if it has one.
    """

    layout: ParameterLayout
    obs: pd.Index
    dependence: RowDependence = INDEPENDENT
    fit_class: Any = None

    @abstractmethod
    def describe(self) -> dict[str, str]:
        """Return the header fields of a repr or a summary, by name."""

    @abstractmethod
    def solve(self, method: str, **options: Any) -> Solution:
        """Fit by `method`, or raise a ValueError that lists the methods that apply."""

    @abstractmethod
    def prepare_posterior(self, likelihood: str, calibrate: bool = True) -> Posterior:
        """Fit under `likelihood`, and return the posterior around that fit."""

    def to_pymc(self, likelihood: str, calibrate: bool = True) -> pm.Model:
        """Return a new PyMC model that supports posterior and predictive sampling."""
        return self.prepare_posterior(likelihood, _read_calibrate(calibrate)).to_pymc()

    def sample(self, likelihood: str, *, calibrate: bool = True, **options: Any) -> xr.DataTree:
        """Draw from the posterior. `options` are keywords of `pymc.sample`.

        They include `draws`, `chains`, `random_seed` and `progressbar`.
        """
        options = read_sampler_options(options)
        posterior = self.prepare_posterior(likelihood, _read_calibrate(calibrate))
        groups = self.build_data_groups(posterior.solution, likelihood == "hellinger")
        return sample_posterior(posterior, groups, self.get_frequencies(), **options)

    def compute_log_pseudo_likelihood(self, tree: xr.DataTree) -> xr.DataArray:
        """Return each row's term of the likelihood that `tree` sampled, at each draw.

        Its negative is the log importance ratio for leaving out one observation of that row.
        """
        draws = get_posterior(tree)
        posterior = self.prepare_posterior(
            tree.attrs.get("likelihood", "hellinger"), bool(tree.attrs.get("calibrated", False))
        )
        name, terms = "log_pseudo_likelihood", posterior.compute_row_terms(draws)
        return label_row_draws(name, terms, draws, as_storable_labels(self.obs))[name]

    def build_data_groups(self, solution: Solution, is_robust: bool) -> dict[str, xr.Dataset]:
        """Return the groups over the rows that accompany posterior and bootstrap draws."""
        groups = {
            "observed_data": self.get_observed_data(),
            "constant_data": self.build_constant_data(),
        }
        if is_robust:
            groups["robustness"] = make_robustness_dataset(solution.compute_weights(), self.obs)
        return groups

    def build_constant_data(self, data: Any = None) -> xr.Dataset:
        """Return the predictors of the fitted rows or of `data`, which ``arviz.plot_lm`` reads."""
        return xr.Dataset()

    @abstractmethod
    def predict_fit(self, solution: Solution, data: Any, prob: float) -> xr.Dataset:
        """Return `mean`, `mean_interval` and `response_interval` for `data`, or the fitted rows."""

    def describe_outliers(self, solution: Solution) -> str:
        """Return the number of rejected rows and their first labels."""
        rejected = self.obs[solution.compute_weights() < OUTLIER_WEIGHT]
        return f"{len(rejected):,} ({format_labels(rejected, 20)})" if len(rejected) else "none"

    def describe_priors(self) -> dict[str, str]:
        """Return each parameter's prior as text."""
        return {}

    def get_response_coords(self) -> dict[str, Any]:
        """Return the labels of a multivariate response's second axis, by its name."""
        return {}

    def get_frequencies(self) -> Array | None:
        """Return each row's frequency weight, or None if there are no frequency weights."""
        return None

    def take_rows(self, rows: Array) -> Specification:
        """Return the specification of `rows`, for prediction. Required with frequency weights."""
        raise NotImplementedError

    def build_resampled_data(self, replicate: BootstrapReplicate, rows: Array) -> pd.DataFrame:
        """Return the data of a bootstrap replicate that consists of `rows`."""
        raise ValueError("Only a regression or a sample has resampled data. Use `params`.")

    def get_observed_data(self) -> xr.Dataset:
        """Return the observed data, for the group of that name in results."""
        return xr.Dataset()


def _read_calibrate(calibrate: Any) -> bool:
    if not isinstance(calibrate, bool | np.bool_):
        raise TypeError(f"calibrate must be True or False; got {calibrate!r}.")
    return bool(calibrate)
