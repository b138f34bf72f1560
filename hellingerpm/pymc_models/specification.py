"""A user's PyMC model, as the specification of a `Model`."""

from collections.abc import Mapping
from dataclasses import fields
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
import pymc as pm
import xarray as xr
from pymc.backends.arviz import find_constants
from pymc.printing import str_for_dist

from hellingerpm.data.tables import format_labels
from hellingerpm.estimation.options import HellingerOptions
from hellingerpm.inference.response_distribution import ResponseDistribution
from hellingerpm.inference.solution import Solution
from hellingerpm.numerics.compilation import Array
from hellingerpm.numerics.seeds import make_generator
from hellingerpm.numerics.validation import check_choice
from hellingerpm.pymc_models.dependence import read_dependence
from hellingerpm.pymc_models.distribution import PyMCResponseDistribution, build_predictor_table
from hellingerpm.pymc_models.fit import fit_model
from hellingerpm.pymc_models.fitting.parsed_model import ParsedModel, parse_model
from hellingerpm.pymc_models.fitting.solution import ModelSolution
from hellingerpm.pymc_models.graph.interpreter import REWRITE_LOCK
from hellingerpm.pymc_models.labels import (
    build_dataset,
    build_model_layout,
    label_complete_rows,
    read_draws,
)
from hellingerpm.pymc_models.posterior.calibration import calibrate_likelihood
from hellingerpm.pymc_models.posterior.posterior import PyMCPosterior, check_posterior_exists
from hellingerpm.pymc_models.posterior.student_t import (
    get_tail_parameter_names,
    parse_student_t_model,
)
from hellingerpm.pymc_models.prediction import predict_draws, predict_fit
from hellingerpm.pymc_models.prediction_data import build_prediction_variables
from hellingerpm.results.posterior import requires_calibration
from hellingerpm.results.specification import Specification

_METHOD_OPTIONS = {
    "hellinger": [field.name for field in fields(HellingerOptions)],
    "mle": ["start", "tol", "max_iter"],
}


class PyMCSpecification(Specification):
    """A copy of a PyMC model, taken when the `Model` was built."""

    def __init__(self, model: pm.Model, cluster: Any = None, hac_lags: int | None = None) -> None:
        if not isinstance(model, pm.Model):
            raise TypeError(f"model must be a pymc.Model; got {type(model).__name__}.")
        with REWRITE_LOCK:
            self.parsed = parse_model(model.root)
            self.layout = build_model_layout(self.parsed)
        self.obs = label_complete_rows(self.parsed, self.parsed.observed)
        self.dependence = self.parsed.dependence = read_dependence(self.parsed, cluster, hac_lags)
        self._default_solutions: dict[str, ModelSolution] = {}

    def describe(self) -> dict[str, str]:
        """Return the observed variables, the number of rows, and any random effects."""
        model, effects = self.parsed.model, self.parsed.parameters.random_effects
        facts = {
            "Model": "; ".join(str_for_dist(model[name]) for name in self.parsed.observed_names),
            "Rows": f"{len(self.obs):,}",
        } | self.dependence.describe()
        return facts | ({"Random effects": ", ".join(v.name for v in effects)} if effects else {})

    def describe_priors(self) -> dict[str, str]:
        """Return each free variable's prior."""
        return {v.name: str_for_dist(v).partition(" ~ ")[2] for v in self.parsed.model.free_RVs}

    def solve(self, method: str, **options: Any) -> ModelSolution:
        """Fit with Hellinger weights under the priors, or by maximum likelihood."""
        check_choice("For a PyMC model, method", method, _METHOD_OPTIONS)
        for name in options.keys() - set(_METHOD_OPTIONS[method]):
            accepted = ", ".join(_METHOD_OPTIONS[method])
            raise TypeError(f"method={method!r} has no option {name!r}. It takes: {accepted}.")
        if options.get("density") is not None:
            check_choice("For a PyMC model, density", options["density"], ["pooled"])
        if options.get("start") is not None:
            options["start"] = self._read_start(options["start"])
        is_robust = method == "hellinger"
        if is_robust and not options:
            return self._get_default_solution("hellinger")
        if not is_robust:
            self._check_rows_in_support()
        return fit_model(self.parsed, HellingerOptions(**options), is_robust, use_priors=is_robust)

    def prepare_posterior(self, likelihood: str, calibrate: bool = True) -> PyMCPosterior:
        """Return the posterior around the default fit under `likelihood`."""
        check_choice("likelihood", likelihood, ("hellinger", "standard", "student_t"))
        solution = self._get_default_solution(likelihood)
        check_posterior_exists(solution)
        calibrate = calibrate and requires_calibration(solution, likelihood)
        return PyMCPosterior(
            solution, likelihood, calibrate_likelihood(solution) if calibrate else None
        )

    def build_constant_data(self, data: Any = None) -> xr.Dataset:
        """Return the fitted values of `pm.Data`; nothing for new `data`."""
        model = self.parsed.model
        return build_dataset(model, find_constants(model) if data is None else {})

    def build_draws_distribution(self, draws: xr.Dataset) -> ResponseDistribution:
        """Return the distribution of each fitted row at each draw."""
        parsed = self._get_sampled_model(draws)
        return PyMCResponseDistribution(parsed.build_problem(), read_draws(parsed, draws))

    def get_terms(self) -> dict[str, list[int]]:
        """Return the unconstrained free variables that are not random effects."""
        parameters = self.parsed.parameters
        names = {v.name for v in parameters.variables if v not in parameters.marginalized}
        names -= {v.name for v, t in self.parsed.model.rvs_to_transforms.items() if t is not None}
        terms = self.layout.get_unconstrained_variables()
        return {name: indices for name, indices in terms.items() if name in names}

    def build_predictor_table(self) -> pd.DataFrame:
        """Return the `pm.Data` vectors that have a predictor for each row."""
        return build_predictor_table(self.parsed).set_axis(self.obs)

    def predict_fit(self, solution: Solution, data: Any, prob: float) -> xr.Dataset:
        """Predict at new values of `pm.Data`, given by name."""
        assert isinstance(solution, ModelSolution)
        return predict_fit(solution, build_prediction_variables(self.parsed, data), prob)

    def predict_draws(
        self, draws: xr.Dataset, data: Any, kind: str, random_seed: Any
    ) -> xr.DataArray:
        """Predict from each draw at new values of `pm.Data`, given by name."""
        parsed = self._get_sampled_model(draws)
        targets = build_prediction_variables(parsed, data)
        return predict_draws(parsed, draws, targets, kind, make_generator(random_seed))

    def get_observed_data(self) -> xr.Dataset:
        """Return the observed variables in their own shapes."""
        return build_dataset(self.parsed.model, self.parsed.data)

    @cached_property
    def _student_t_model(self) -> ParsedModel:
        return parse_student_t_model(self.parsed)

    def _get_sampled_model(self, draws: xr.Dataset) -> ParsedModel:
        """Return the model with Student-t noise if `draws` has its degrees of freedom."""
        names = set(get_tail_parameter_names(self.parsed).values()) - set(
            self.parsed.model.named_vars
        )
        return self._student_t_model if names & set(draws) else self.parsed

    def _get_default_solution(self, likelihood: str) -> ModelSolution:
        """Return the cached default fit under the priors, which `fit` and `sample` share."""
        if likelihood not in self._default_solutions:
            parsed = self._student_t_model if likelihood == "student_t" else self.parsed
            solution = fit_model(parsed, HellingerOptions(), likelihood == "hellinger")
            self._default_solutions[likelihood] = solution
        return self._default_solutions[likelihood]

    def _check_rows_in_support(self) -> None:
        with np.errstate(all="ignore"):
            theta = self._get_default_solution("hellinger").theta
            is_impossible = np.isneginf(self.parsed.build_problem().compute_logp(theta)[0])
        if is_impossible.any():
            rows = format_labels(self.obs[is_impossible], 5)
            raise ValueError(f"The likelihood is zero, or too small to compute, at {rows}.")

    def _read_start(self, start: Any) -> Array:
        """Return the unconstrained coordinates of the user's `start`."""
        if not isinstance(start, Mapping):
            raise TypeError(
                f"start must map variables' names to values; got {type(start).__name__}."
            )
        parameters, values = self.parsed.parameters, []
        for name in (variable.name for variable in parameters.variables):
            if name not in start:
                raise ValueError(f"start lacks a value for {name!r}.")
            value, shape = np.asarray(start[name], np.float64), self.parsed.reported_shapes[name]
            if value.shape not in ((), shape):
                raise ValueError(f"start[{name!r}] must have the shape {shape}.")
            values.append(np.broadcast_to(value, (1, *shape)))
        theta = parameters.unconstrain_values(values)[0]
        for variable, part in zip(parameters.variables, parameters.split_vector(theta)):
            if not np.isfinite(part).all():
                raise ValueError(f"start has a value outside the support of {variable.name!r}.")
        return theta
