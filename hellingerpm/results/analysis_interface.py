"""What tests of terms, effects, diagnostics, model comparison and saving need from a model type."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from hellingerpm.inference.bootstrap import compute_chunk_size
from hellingerpm.inference.response_distribution import PredictiveMixture, ResponseDistribution
from hellingerpm.inference.solution import Solution
from hellingerpm.numerics.compilation import Array
from hellingerpm.results.layout import ParameterLayout
from hellingerpm.results.trees import make_draws_dataset


@dataclass(frozen=True, eq=False)
class ModelInputs:
    """The arguments that rebuild a model on its fitted rows.

    Attributes
    ----------
    columns
        The predictors and the group labels, besides the inputs of `formulas`.
    vectors
        The response and the keywords that have a value for each row.
    settings
        The formula, the other keywords and the labels, which `encode_json` supports.
    formulas
        The `FormulaPredictors` of each formula, whose inputs, states and constants are saved.
    """

    columns: dict[str, pd.Series]
    vectors: dict[str, Array]
    settings: dict[str, Any]
    formulas: list[Any] = field(default_factory=list)


class AnalysisInterface(ABC):
    """The part of a `Specification` that `results.analysis` and `reporting` use.

    A method that a model type does not override raises an error that names the supported types.
    """

    layout: ParameterLayout
    obs: pd.Index

    @abstractmethod
    def predict_draws(
        self, draws: xr.Dataset, data: Any, kind: str, random_seed: Any
    ) -> xr.DataArray:
        """Return the "mean" or a random "response" for each draw and each row of `data`."""

    def get_terms(self) -> dict[str, list[int]]:
        """Return the indices of the parameters that are tested against zero, by term."""
        return {}

    def get_design(self) -> Array | None:
        """Return the design of the linear predictor, of shape (columns, rows), if there is one."""
        return None

    def get_row_weights(self) -> Array:
        """Return each row's frequency weight or sampling weight."""
        return np.ones(len(self.obs))

    def build_predictor_table(self) -> pd.DataFrame:
        """Return the untransformed predictors of the fitted rows, with factors as categoricals."""
        raise ValueError(
            "This needs a model with predictors: a formula, arrays, or a PyMC model with pm.Data."
        )

    def predict_means(self, draws: xr.Dataset, table: pd.DataFrame, scale: str) -> Array:
        """Return the "response" mean or the "link" predictor, of shape (chains, draws, rows).

        `table` is a changed copy of `build_predictor_table`.
        """
        if scale != "response":
            raise ValueError(f"scale={scale!r} needs a formula or arrays: this model has no link.")
        return self.predict_draws(draws, table, "mean", 0).transpose("chain", "draw", ...).values

    def build_draws_distribution(self, draws: xr.Dataset) -> ResponseDistribution:
        """Return the fitted rows' distributions, for a batch of all chains and draws in order."""
        raise ValueError(
            "This needs the density of a univariate response, as in a regression, a sample of one "
            "variable, a mixed model or a PyMC model."
        )

    def build_solution_distribution(
        self, solution: Solution, values: Array
    ) -> ResponseDistribution:
        """Return the distributions at a batch of `values` near `solution`, or refitted from it."""
        return self.build_draws_distribution(make_draws_dataset(self.layout, values[None]))

    def build_held_out_distributions(
        self, solution: Solution, counts: Array
    ) -> list[PredictiveMixture | None]:
        """Refit to each row of `counts`, and predict the rows whose count is below their frequency.

        A refit that fails gives None.
        """
        values = refit_in_chunks(solution, counts)
        has_failed = (np.isnan(values) & ~np.isnan(solution.values)).any(axis=1)
        values[has_failed] = solution.values
        distribution = self.build_solution_distribution(solution, values)
        return [
            None
            if has_failed[fold]
            else PredictiveMixture(distribution.take(slice(fold, fold + 1), np.flatnonzero(own)))
            for fold, own in enumerate(counts < solution.frequencies)
        ]

    def compute_quantile_residuals(self, solution: Solution) -> tuple[Array, Array]:
        """Return the bounds of each row's quantile residual, which are equal if it is a point."""
        distribution = self.build_solution_distribution(solution, solution.values[None])
        lower, upper = distribution.compute_quantile_residuals(distribution.y[None])
        return lower[0, 0], upper[0, 0]

    def get_model_inputs(self) -> ModelInputs:
        """Return what rebuilds the model, or raise a TypeError with a clause that says why not."""
        raise TypeError("its kind cannot be rebuilt from a file")

    def restore_settings(self, settings: Mapping[str, Any]) -> None:
        """Restore the `ModelInputs.settings` that `load_fit` could not pass to the constructor."""
        raise NotImplementedError

    def get_prediction_state(self, solution: Solution) -> dict[str, Any]:
        """Return what predictions need of `solution` besides its estimates and covariance."""
        return {}


def refit_in_chunks(solution: Solution, counts: Array) -> Array:
    """Call `Solution.refit_normalized` in batches of the bootstrap's size."""
    size = compute_chunk_size(solution.counts)
    chunks = np.split(counts, range(size, len(counts), size))
    return np.vstack([solution.refit_normalized(chunk) for chunk in chunks])
