"""The specification of a regression or a univariate sample."""

from collections.abc import Callable, Mapping
from copy import copy
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from hellingerpm.data.cluster_labels import CLUSTER_INPUTS
from hellingerpm.data.point_weights import read_row_options
from hellingerpm.data.rows import ModelData
from hellingerpm.data.tables import require_rows
from hellingerpm.families.builtin import KNOWN_NORMAL
from hellingerpm.families.family import Family
from hellingerpm.families.mixtures import get_log_odds_mixture
from hellingerpm.inference.bootstrap import BootstrapReplicate
from hellingerpm.inference.dependence import build_dependence
from hellingerpm.inference.solution import Solution
from hellingerpm.numerics.compilation import Array
from hellingerpm.regression.constant_data import build_constant_data
from hellingerpm.regression.layout import build_problem_layout
from hellingerpm.regression.posterior.posterior import RegressionPosterior, build_posterior_target
from hellingerpm.regression.posterior.user_priors import check_priors
from hellingerpm.regression.prediction import (
    PredictionRows,
    build_prediction_rows,
    predict_draws,
    predict_fit,
    predict_level_probabilities,
)
from hellingerpm.regression.problem import RegressionProblem
from hellingerpm.regression.response_checks import check_identified
from hellingerpm.regression.row_weights import (
    apply_row_weights,
    check_row_weights,
    describe_row_weights,
    read_dispersion_sources,
)
from hellingerpm.regression.saving import SavableRegression
from hellingerpm.regression.solutions.base import RegressionSolution
from hellingerpm.regression.standardization import make_problem
from hellingerpm.results.layout import ParameterLayout
from hellingerpm.results.posterior import requires_calibration
from hellingerpm.results.specification import Specification
from hellingerpm.results.trees import as_storable_labels, make_obs_coordinate
from hellingerpm.robust.variance.function import VarianceFunction

# Fits a problem by a named method with its options.
type Solver = Callable[[RegressionProblem, str, Mapping[str, Any]], RegressionSolution]


class RegressionSpecification(SavableRegression, Specification):
    """The data, family and priors of a regression or a sample. The data are copied."""

    def __init__(
        self,
        rows: ModelData,
        family: Family,
        row_arguments: Mapping[str, Any],
        priors: Mapping[str, Any] | None,
        solver: Solver,
        is_sample: bool = False,
        hac_lags: int | None = None,
    ) -> None:
        self.solver = solver
        family, known_values = _resolve_known_parameter(family, rows)
        check_row_weights(family, rows)
        if not family.has_linear_predictor and (not is_sample or "offset" in row_arguments):
            raise ValueError(
                f"The family {family.name} is for Model.from_sample only, with no offset."
            )
        counts, offset = (rows.row_values.get(name) for name in ("freq_weights", "offset"))
        observation_count, column_count = (
            len(rows.y) if counts is None else counts.sum(),
            rows.X.shape[1],
        )
        parameter_count = column_count + len(family.nuisance)
        if observation_count < parameter_count or len(rows.y) < column_count:
            raise ValueError(
                f"The model has {parameter_count} parameters, "
                f"but the data have only {len(rows.y)} rows."
            )
        self.title, self.response, self.predictors = rows.title, rows.response, rows.predictors
        self.labels, self.response_levels = rows.labels, rows.response_levels
        # How to read each of these from new data: a column name, a scalar, or None for a vector.
        self.row_value_sources = {
            name: value if isinstance(value, str) or np.ndim(value) == 0 else None
            for name, value in row_arguments.items()
            if name not in ("freq_weights", "sampling_weights", *CLUSTER_INPUTS)
        }
        self.dependence = build_dependence(rows.cluster_codes, hac_lags, len(rows.y), counts)
        self.problem = make_problem(
            family, rows.X, rows.y, rows.predictors.terms, is_sample=is_sample,
            counts=counts, known=_copy_if_present(known_values), offset=_copy_if_present(offset),
            dependence=self.dependence,
        )  # fmt: skip
        check_identified(self.problem, rows.X, rows.predictors.terms)
        self.dispersion_sources = read_dispersion_sources(rows)
        self.problem = apply_row_weights(self.problem, rows, self.dispersion_sources)
        self.dispersion_fields = describe_row_weights(self.problem, rows)
        self.in_support = None if family.support is None else family.support(rows.y, known_values)
        if (
            self.in_support is not None
            and self.problem.counts @ self.in_support <= observation_count / 2
        ):
            require_rows(
                self.in_support,
                self.labels,
                f"Most of the data are outside the support. {self._support_message}",
            )
        if (
            family.level_count == 2
            and self.in_support is not None
            and self.in_support.mean() < 0.95
        ):
            labels = np.unique(rows.y)
            if labels.size == 2:
                raise ValueError(
                    f"Under family='bernoulli', {self.response!r} must be 0 or 1, but its two "
                    f"values are {labels[0]:g} and {labels[1]:g}. Recode it."
                )
        self.priors = {}
        if priors is not None:
            log_odds_family = get_log_odds_mixture(family) if family.component_count else family
            layout = build_problem_layout(
                replace(self.problem, family=log_odds_family), rows.predictors.terms
            )
            self.priors = check_priors(priors, layout)

    @property
    def _support_message(self) -> str:
        family = self.problem.family
        return (
            f"Under family={family.name!r}, {self.response!r} must be "
            f"{family.support_text}, but is not"
        )

    @cached_property
    def layout(self) -> ParameterLayout:  # type: ignore[override]
        """The names of the parameters."""
        return build_problem_layout(self.problem, self.predictors.terms)

    @cached_property
    def obs(self) -> pd.Index:  # type: ignore[override]
        """The label of each row."""
        return make_obs_coordinate(self.labels)

    def describe(self) -> dict[str, str]:
        """Return the formula, the family and the number of rows."""
        problem = self.problem
        rows = f"{problem.y.size:,}"
        if self.get_frequencies() is not None:
            rows += f" ({problem.observation_count:,.0f} with their frequencies)"
        noise = ", known sigma" if problem.family.known_parameter == "sigma" else ""
        family = problem.family.name + noise
        if problem.family.has_chosen_link:
            family += f", {problem.family.link} link"
        description = {"Model": self.title, "Family": family, "Rows": rows}
        if self.response_levels:
            description["Levels"] = ", ".join(
                f"{code} = {level!r}" for code, level in enumerate(self.response_levels)
            )
        return (
            description
            | self.dispersion_fields
            | self.dependence.describe()
            | self.predictors.describe()
        )

    def solve(self, method: str, **options: Any) -> RegressionSolution:
        """Fit by `method`."""
        if method == "mle":
            self.require_support()
        if options.get("start") is not None:
            options["start"] = self.layout.read_start(options["start"])
        if method in ("tls", "hellinger_tls"):
            options = read_row_options(
                options, self.labels, self.predictors.terms, self.problem.design.continuous
            )
        return self.solver(self.problem, method, options)

    def require_support(self) -> None:
        """Raise a ValueError that names the rows outside the family's support, if any."""
        if self.in_support is not None:
            require_rows(
                self.in_support, self.labels, f"The likelihood is zero. {self._support_message}"
            )

    def prepare_posterior(self, likelihood: str, calibrate: bool = True) -> RegressionPosterior:
        """Return the posterior under one of the likelihoods."""
        if likelihood != "hellinger":
            self.require_support()
        target, solution = build_posterior_target(self.problem, likelihood)
        return RegressionPosterior(
            target,
            solution,
            likelihood,
            calibrate and requires_calibration(solution, likelihood),
            build_problem_layout(target.problem, self.predictors.terms),
            self.priors,
            self.get_observed_data(),
            self.get_fitted_rows(),
            self.get_frequencies(),
        )

    def describe_priors(self) -> dict[str, str]:
        """Return each parameter's prior, or nothing if the data allow no posterior."""
        try:
            return self.prepare_posterior("hellinger").describe_priors()
        except ValueError:
            return {}

    @cached_property
    def response_variable(self) -> str:
        """The response's name in results: valid in netCDF and PyMC, and not reserved."""
        name = self.response.replace("/", "∕").replace("::", "∷").strip(": ") or "y"
        taken = {
            *self.layout.slices,
            *self.layout.coords,
            "obs",
            "chain",
            "draw",
            "sample",
            "nu",
            "X",
        }
        return f"{name}_observed" if name in taken else name

    def get_observed_data(self) -> xr.Dataset:
        """Return the response."""
        y = self.problem.response
        # ArviZ detects discrete data by their dtype.
        is_integer_valued = (
            self.problem.family.discrete and (np.abs(y) < 2**62).all() and (y % 1 == 0).all()
        )
        y = y.astype(np.int64 if is_integer_valued else np.float64)
        return xr.Dataset(
            {self.response_variable: ("obs", y)}, {"obs": as_storable_labels(self.obs)}
        )

    def build_constant_data(self, data: Any = None) -> xr.Dataset:
        """Return the numeric predictors of the fitted rows, or of `data`."""
        return build_constant_data(self.problem, self.predictors, self.obs, data)

    def get_frequencies(self) -> Array | None:
        """Return the frequency weights, unless they are all one."""
        problem = self.problem
        return None if problem.has_unit_counts or problem.has_sampling_weights else problem.counts

    def take_rows(self, rows: Array) -> RegressionSpecification:
        """Return the model of these rows, each counted once."""
        subset = copy(self)
        subset.problem = self.problem.take_rows(rows, np.ones(rows.size))
        subset._variance_function = self._variance_function
        subset.dependence = subset.problem.dependence
        subset.labels = subset.obs = pd.RangeIndex(rows.size, name="obs")
        return subset

    def build_resampled_data(self, replicate: BootstrapReplicate, rows: Array) -> pd.DataFrame:
        """Return a column for each term of the design, and one for the response."""
        problem = self.problem
        if replicate.y is None:
            columns = problem.undo_noise_scaling(problem.columns)[:, rows]
            y = problem.response[rows]
        else:
            assert replicate.columns is not None
            columns = replicate.columns
            y = problem.response_shift + problem.response_scale * replicate.y
            if problem.family.location_scale and problem.offset is not None:
                y += problem.offset[rows]
        X = columns.T @ np.linalg.inv(problem.design.basis)
        names = [*self.predictors.terms, self.response]
        return pd.DataFrame(np.column_stack([X, y]), self.obs[rows], names)

    def get_fitted_rows(self) -> PredictionRows:
        """Return the fitted rows in the data's units."""
        problem = self.problem
        known_values = problem.known_values
        if known_values is not None and problem.family.location_scale:
            known_values = known_values * problem.response_scale
        noise = problem.relative_noise
        return PredictionRows(
            problem.undo_noise_scaling(problem.columns), self.obs, problem.offset, known_values,
            problem.dispersion_columns,
            problem.dispersion_offset if noise is None else np.log(noise),
        )  # fmt: skip

    def build_prediction_rows(self, data: Any, overrides: Mapping[str, Any]) -> PredictionRows:
        """Return the rows of `data`, or the fitted rows if it is None."""
        if data is None and not overrides:
            return self.get_fitted_rows()
        if data is None:
            raise ValueError(f"{', '.join(overrides)} can be given only together with new data.")
        return build_prediction_rows(
            self.problem,
            self.predictors,
            self.row_value_sources,
            data,
            overrides,
            self.dispersion_sources,
        )

    def predict_fit(
        self, solution: Solution, data: Any, prob: float, **overrides: Any
    ) -> xr.Dataset:
        """Predict from a fit, with intervals."""
        assert isinstance(solution, RegressionSolution)
        rows = self.build_prediction_rows(data, overrides)
        prediction = predict_fit(solution, rows, prob)
        if not self.problem.family.is_ordinal:
            return prediction
        probabilities = (("obs", "level"), predict_level_probabilities(solution, rows))
        levels = as_storable_labels(pd.Index(self.response_levels, name="level"))
        return prediction.assign(probability=probabilities).assign_coords(level=levels)

    @cached_property
    def _variance_function(self) -> VarianceFunction | None:
        """That of the default fit, which draws do not store because the data determine it."""
        if not self.problem.family.has_free_scale:
            return None
        return self.solve("hellinger").problem.variance_function

    def add_variance_function(
        self, problem: RegressionProblem, draws: xr.Dataset
    ) -> RegressionProblem:
        """Return `problem` with the variance function of the estimator that gave `draws`."""
        if not _has_hellinger_origin(draws):
            return problem
        return replace(problem, variance_function=self._variance_function)

    def predict_draws(
        self, draws: xr.Dataset, data: Any, kind: str, random_seed: Any, **overrides: Any
    ) -> xr.DataArray:
        """Predict from each draw."""
        problem, values = self.read_draws(draws)
        if kind == "response":
            problem = self.add_variance_function(problem, draws)
        rows = self.build_prediction_rows(data, overrides)
        predicted = predict_draws(problem, values, rows, kind, np.random.default_rng(random_seed))
        coords = {"chain": draws["chain"], "draw": draws["draw"], "obs": rows.labels}
        return xr.DataArray(predicted, coords, tuple(coords), name=self.response_variable)


def _has_hellinger_origin(draws: xr.Dataset) -> bool:
    return draws.attrs.get("likelihood", draws.attrs.get("estimator", "hellinger")) == "hellinger"


def _copy_if_present(values: Array | None) -> Array | None:
    return None if values is None else values.copy()


def _resolve_known_parameter(family: Family, rows: ModelData) -> tuple[Family, Array | None]:
    """Return the family that uses `sigma` or `trials`, and their values."""
    sigma, trials = rows.row_values.get("sigma"), rows.row_values.get("trials")
    if sigma is not None and not family.is_normal:
        raise ValueError(
            f"sigma applies only to family='normal' with the identity link, not {family.name!r}."
        )
    if (trials is not None) != (family.known_parameter == "n"):
        raise ValueError("trials must be given with family='binomial', and only with it.")
    if sigma is not None:
        require_rows(sigma > 0, rows.labels, "sigma must be positive, but is not")
        return KNOWN_NORMAL, sigma
    if trials is not None:
        is_positive_integer = (trials >= 1) & (trials == np.round(trials))
        require_rows(
            is_positive_integer, rows.labels, "trials must be positive integers, but are not"
        )
    return family, trials
