"""The specification of a mixed model."""

from collections.abc import Mapping, Sequence
from copy import copy
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from hellingerpm.estimation.options import HellingerOptions
from hellingerpm.families.builtin import get_student_t_family
from hellingerpm.inference.bootstrap import BootstrapReplicate
from hellingerpm.inference.solution import Solution
from hellingerpm.mixed.analysis_interface import MixedAnalysisInterface
from hellingerpm.mixed.fit import MixedFit
from hellingerpm.mixed.fitting.problem import MAX_CROSSED_EFFECTS, GroupingFactor, MixedProblem
from hellingerpm.mixed.groupings import Grouping
from hellingerpm.mixed.parameters import build_mixed_layout
from hellingerpm.mixed.posterior.posterior import MixedPosterior
from hellingerpm.mixed.posterior.target import LKJ_CONCENTRATION, MixedTarget
from hellingerpm.mixed.prediction import (
    predict_fit,
)
from hellingerpm.mixed.resampling import build_group_dependence, take_rows
from hellingerpm.mixed.solution import Estimator, MixedSolution
from hellingerpm.numerics.compilation import Array
from hellingerpm.numerics.validation import check_choice, check_positive
from hellingerpm.regression.layout import build_problem_layout
from hellingerpm.regression.posterior.posterior import LIKELIHOODS
from hellingerpm.regression.posterior.user_priors import check_priors
from hellingerpm.regression.specification import RegressionSpecification
from hellingerpm.results.layout import ParameterLayout, Variable
from hellingerpm.results.posterior import require_posterior
from hellingerpm.results.specification import Specification

_METHOD_OPTIONS = {
    "hellinger": ("bandwidth", "kernel", "smooth_model", "tol", "max_iter"),
    "mle": ("reml", "tol", "max_iter"),
}
# Above this, every response is predicted with certainty, and the estimates are infinite.
_SEPARATED_LOG_LIKELIHOOD = -1e-3


class MixedSpecification(MixedAnalysisInterface, Specification):
    """The specification of the fixed part, with the groupings of its rows and the priors."""

    fit_class = MixedFit

    def __init__(
        self,
        fixed: RegressionSpecification,
        groupings: Sequence[Grouping],
        factors: Sequence[GroupingFactor],
        priors: Mapping[str, Any] | None,
    ) -> None:
        self.fixed, self.groupings = fixed, groupings
        self.problem = MixedProblem(fixed.problem, tuple(factors))
        _check_group_counts(self.problem, groupings)
        self.dependence = build_group_dependence(self.problem)
        self.priors, self.lkj_concentration = {}, LKJ_CONCENTRATION
        if isinstance(priors, Mapping) and "group_corr" in priors:
            priors = dict(priors)
            self.lkj_concentration = priors.pop("group_corr")
            check_positive("The LKJ concentration priors['group_corr']", self.lkj_concentration)
        if priors is not None:
            scalars = map(Variable, ["group_sd", *self.layout.coords["group_term"]])
            self.priors = check_priors(
                priors, replace(fixed.layout, variables=(*fixed.layout.variables, *scalars))
            )

    @cached_property
    def layout(self) -> ParameterLayout:  # type: ignore[override]
        """The names of the parameters."""
        return build_mixed_layout(self.fixed.layout, self.groupings, self.problem.factors)

    @property
    def obs(self) -> pd.Index:  # type: ignore[override]
        """The label of each row."""
        return self.fixed.obs

    def describe(self) -> dict[str, str]:
        """Return the formula, the family, and the numbers of rows and groups."""
        counts = zip(self.groupings, self.problem.factors)
        groups = ", ".join(f"{factor.group_count:,} of {own.name}" for own, factor in counts)
        return self.fixed.describe() | {"Groups": groups}

    def solve(self, method: str, **options: Any) -> MixedSolution:
        """Fit by "hellinger" or "mle"."""
        check_choice("The method of a mixed model", method, _METHOD_OPTIONS)
        for name in options.keys() - set(_METHOD_OPTIONS[method]):
            raise TypeError(
                f"method={method!r} has no option {name!r} in a mixed model. "
                f"It takes: {', '.join(_METHOD_OPTIONS[method])}."
            )
        return self._solve_problem(self.problem, method, **options)

    def _solve_problem(
        self, problem: MixedProblem, method: str, reml: bool | None = None, **options: Any
    ) -> MixedSolution:
        if method == "mle":
            self.fixed.require_support()
        if reml not in (None, True, False):
            raise TypeError(f"reml must be True or False; got {reml!r}.")
        if reml and not problem.is_quadratic:
            raise ValueError(
                "reml=True needs the normal family with the identity link, or the lognormal."
            )
        restricted = problem.is_quadratic if reml is None else bool(reml)
        estimator = Estimator(method, restricted, HellingerOptions(**options))
        estimate = estimator.fit(problem)
        is_discrete = problem.regression.family.discrete
        if is_discrete and estimate.likelihood.rows.log_likelihood > _SEPARATED_LOG_LIKELIHOOD:
            return MixedSolution(
                replace(estimate, converged=False), estimator, self.groupings, self.obs
            )
        with np.errstate(all="ignore"):
            fractions = estimate.likelihood.unabsorbed_fractions
        for grouping, own in zip(self.groupings, fractions):
            for index in np.flatnonzero(own < 1e-6):
                raise ValueError(
                    f"In the term {grouping.text}: the fixed terms already give each level of "
                    f"{grouping.name!r} its own {grouping.terms[index]!r}. Drop one of the two."
                )
        return MixedSolution(estimate, estimator, self.groupings, self.obs)

    def prepare_posterior(self, likelihood: str, calibrate: bool = True) -> MixedPosterior:
        """Fit under one of the likelihoods, and return the posterior around that fit."""
        check_choice("likelihood", likelihood, LIKELIHOODS)
        problem = self.problem
        if likelihood == "student_t":
            if (name := problem.regression.family.name) not in ("normal", "student_t"):
                raise ValueError(f"likelihood='student_t' needs family='normal', not {name!r}.")
            family = get_student_t_family(problem.regression.family)
            problem = replace(problem, regression=replace(problem.regression, family=family))
        solution = self._solve_problem(problem, "hellinger" if likelihood == "hellinger" else "mle")
        require_posterior(solution, solution.converged or likelihood != "hellinger")
        fitted = solution.estimate.likelihood
        if (dispersion := solution.uncertainty.overdispersion) > 1:
            weighting = fitted.weighting._replace(rows=fitted.weighting.rows / dispersion)
            fitted = fitted.evaluate_nearby(fitted.theta, weighting) or fitted
        fixed = build_problem_layout(problem.regression, self.fixed.predictors.terms)
        return MixedPosterior(
            MixedTarget(fitted, self.lkj_concentration),
            solution,
            likelihood,
            build_mixed_layout(fixed, self.groupings, problem.factors),
            self.groupings,
            self.priors,
            self.get_observed_data(),
            self.build_draws_distribution,
        )

    def describe_priors(self) -> dict[str, str]:
        """Return each parameter's prior, or nothing if the data allow no posterior."""
        try:
            return self.prepare_posterior("hellinger").describe_priors()
        except ValueError:
            return {}

    def get_observed_data(self) -> xr.Dataset:
        """Return the response."""
        return self.fixed.get_observed_data()

    def build_constant_data(self, data: Any = None) -> xr.Dataset:
        """Return the numeric predictors of the fixed part."""
        return self.fixed.build_constant_data(data)

    def get_frequencies(self) -> Array | None:
        """Return the frequency weights, unless they are all one."""
        return self.fixed.get_frequencies()

    def take_rows(self, rows: Array) -> MixedSpecification:
        """Return the model of these rows, each counted once. They must include every group."""
        subset = copy(self)
        subset.fixed = self.fixed.take_rows(rows)
        subset.problem = take_rows(self.problem, rows, np.ones(rows.size))
        return subset

    def build_resampled_data(self, replicate: BootstrapReplicate, rows: Array) -> pd.DataFrame:
        """Return the fixed terms, the response and the groups of a resample of groups."""
        if replicate.counts is None:
            raise ValueError(
                'A mixed model has resampled data only with kind="pairs". Use `params`.'
            )
        frame = self.fixed.build_resampled_data(replicate, rows)
        for grouping, factor in zip(self.groupings, self.problem.factors):
            frame[grouping.name] = grouping.labels[factor.codes[rows]]
        return frame

    def predict_fit(
        self, solution: Solution, data: Any, prob: float, **overrides: Any
    ) -> xr.Dataset:
        """Predict from a fit, with intervals."""
        assert isinstance(solution, MixedSolution)
        return predict_fit(solution, *self.build_prediction_rows(data, overrides), prob)


def _check_group_counts(problem: MixedProblem, groupings: Sequence[Grouping]) -> None:
    """Raise a ValueError if effects cannot be told from the noise, or too many are crossed."""
    regression, family = problem.regression, problem.regression.family
    has_free_noise = family.has_dispersion and not family.discrete
    is_categorical = family.level_count > 0
    for grouping, factor in zip(groupings, problem.factors):
        count = factor.group_count * (
            max(b.stop - b.start for b in factor.blocks) if has_free_noise else 1
        )
        if (has_free_noise or is_categorical) and count >= regression.observation_count:
            cause = "a level for every row" if count == factor.group_count else f"{count:,} effects"
            raise ValueError(
                f"In the term {grouping.text}: {grouping.name!r} has {cause} in "
                f"{regression.observation_count:,.0f} rows, so under family={family.name!r} its "
                "effects cannot be told from the noise. Drop the term, or simplify it."
            )
    if problem.crossed_effect_count > MAX_CROSSED_EFFECTS:
        raise ValueError(
            f"The groupings have {problem.crossed_effect_count:,} effects besides those of the "
            f"largest one and of those that it is nested in; the limit is {MAX_CROSSED_EFFECTS:,}."
        )
