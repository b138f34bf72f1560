"""The arguments that rebuild a regression or a sample from a saved fit."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from hellingerpm.data.predictors import ArrayPredictors
from hellingerpm.families.catalog import resolve_family
from hellingerpm.inference.solution import Solution
from hellingerpm.regression.analysis_interface import RegressionAnalysisInterface
from hellingerpm.regression.solutions.base import RegressionSolution
from hellingerpm.results.analysis_interface import ModelInputs

_RESTORED_ATTRIBUTES = ("title", "response", "response_levels", "row_value_sources")


class SavableRegression(RegressionAnalysisInterface):
    """The part of `RegressionSpecification` that `Fit.to_datatree` and `load_fit` use."""

    title: str
    row_value_sources: dict[str, Any]

    def get_model_inputs(self) -> ModelInputs:
        """Return the fitted rows and the keywords, or raise a TypeError if they cannot be saved."""
        problem, dispersion = self.problem, self.dispersion_sources.predictors
        family, rows = problem.family, self.get_fitted_rows()
        try:
            default_link = resolve_family(family.name, None, family.level_count).link
        except ValueError:
            raise TypeError(f"its family {family.name} is not one of the named ones") from None
        settings = {name: getattr(self, name) for name in _RESTORED_ATTRIBUTES} | {
            "family": family.name,
            "link": None if family.link == default_link else family.link,
            "hac_lags": problem.dependence.hac_lags,
        }
        vectors = {
            "response": problem.response,
            "offset": rows.offset,
            "sigma" if family.known_parameter == "sigma" else "trials": rows.known_values,
            "sampling_weights" if problem.has_sampling_weights else "freq_weights": None
            if problem.has_unit_counts
            else problem.counts,
            **{f"cluster_{k}": codes for k, codes in enumerate(problem.dependence.clusters)},
        }
        if "precision_weights" in self.row_value_sources:
            offset = (
                np.zeros(problem.y.size)
                if rows.dispersion_offset is None
                else rows.dispersion_offset
            )
            vectors["precision_weights"] = self.dispersion_sources.compute_precision_weights(
                family, offset
            )
        columns: dict[str, pd.Series] = {}
        formulas: list[Any] = []
        if problem.is_sample:
            settings["constructor"] = "sample"
        elif isinstance(self.predictors, ArrayPredictors):
            if dispersion is not None:
                raise TypeError("it has arrays and a dispersion_formula")
            settings |= {"constructor": "arrays", "has_names": self.predictors.has_names}
            columns = dict(self.build_predictor_table().items())
        else:
            settings["constructor"] = "formula"
            formulas = [self.predictors, *filter(None, [dispersion])]
            if dispersion is not None:
                settings["dispersion_formula"] = self.dispersion_sources.formula
        present = {name: values for name, values in vectors.items() if values is not None}
        return ModelInputs(columns, present, settings, formulas)

    def restore_settings(self, settings: Mapping[str, Any]) -> None:
        """Restore the names that `load_fit` could not pass to the constructor."""
        for name in _RESTORED_ATTRIBUTES:
            setattr(self, name, settings[name])
        if isinstance(self.predictors, ArrayPredictors):
            self.predictors.has_names = settings["has_names"]

    def get_prediction_state(self, solution: Solution) -> dict[str, Any]:
        """Return the overdispersion, the rounding, and whether there is a variance function."""
        assert isinstance(solution, RegressionSolution)
        return {
            "overdispersion": solution.overdispersion,
            "rounding_interval": solution.rounding_interval,
            "has_variance_function": solution.problem.variance_function is not None,
        }
