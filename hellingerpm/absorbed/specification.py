"""The specification and the labeled fit of a formula with `absorb`."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from scipy.special import stdtrit

from hellingerpm.absorbed.factors import AbsorbedFactors
from hellingerpm.absorbed.problem import make_absorbed_problem
from hellingerpm.absorbed.solution import LIMITATION, AbsorbedSolution, fit_absorbed
from hellingerpm.data.columns import Factor, infer_column
from hellingerpm.data.formula import FormulaPredictors, get_column
from hellingerpm.data.rows import ModelData, evaluate_formula
from hellingerpm.data.tables import (
    as_frame,
    as_table,
    find_missing,
    get_column_names,
    get_index_names,
    require_columns,
)
from hellingerpm.estimation.optimizer import OptimizerOptions
from hellingerpm.inference.dependence import build_dependence
from hellingerpm.inference.solution import Solution
from hellingerpm.numerics.compilation import Array
from hellingerpm.numerics.validation import check_choice
from hellingerpm.results.fit import Fit
from hellingerpm.results.layout import CI_BOUND, ParameterLayout, Variable
from hellingerpm.results.point_estimates import PointSpecification, read_optimizer_options
from hellingerpm.results.trees import FORMAT_ATTRS, assign_storable_labels, make_obs_coordinate


class AbsorbedFit(Fit):
    """A `Fit` of a model with absorbed factors."""

    specification: AbsorbedSpecification
    solution: AbsorbedSolution

    @cached_property
    def absorbed_effects(self) -> xr.Dataset:
        """Each factor's effects, such as `store` over `store_level`.

        The first factor's include the intercept, and those of each other factor average zero.
        """
        effects, variables = self.solution.compute_effects(), {}
        for (name, column_type), start in zip(
            self.specification.factor_types.items(), self.specification.level_offsets
        ):
            levels = pd.Index(column_type.levels, name=f"{name}_level", tupleize_cols=False)
            variables[name] = xr.DataArray(effects[start : start + len(levels)], [levels])
        return xr.Dataset(variables)

    def to_datatree(self, prob: float = 0.95) -> xr.DataTree:
        """Return `Fit.to_datatree` with the group `absorbed_effects`."""
        tree = super().to_datatree(prob)
        tree["absorbed_effects"] = assign_storable_labels(self.absorbed_effects.copy(deep=True))
        return tree


class AbsorbedSpecification(PointSpecification):
    """A normal regression with an effect for each level of the columns in `factor_columns`."""

    fit_class, limitation = AbsorbedFit, LIMITATION

    def __init__(self, rows: ModelData, factor_columns: Mapping[str, pd.Series]) -> None:
        self.title, self.predictors = rows.title, rows.predictors
        self.obs = make_obs_coordinate(rows.labels)
        self.dependence = build_dependence(rows.cluster_codes, None, len(rows.y))
        # The effects replace the intercept.
        self.slope_indices = [
            k for k, term in enumerate(rows.predictors.terms) if term != "Intercept"
        ]
        terms = [rows.predictors.terms[k] for k in self.slope_indices]
        if not terms:
            raise ValueError(f"With absorb=, the formula {rows.title!r} needs a predictor.")
        variables = Variable("coef", ("term",)), Variable("sigma", (), "log")
        self.layout = ParameterLayout(variables, {"term": terms})

        self.factor_types, indices, self.level_offsets = {}, [], [0]
        for name, column in factor_columns.items():
            self.factor_types[name], factor = infer_column(column, name, True)
            assert isinstance(factor, Factor)
            indices.append(factor.codes + self.level_offsets[-1])
            self.level_offsets.append(self.level_offsets[-1] + len(factor.levels))
        factors = AbsorbedFactors(indices, self.level_offsets[-1])
        parameter_count = factors.level_count - len(indices) + len(terms) + 2
        if len(rows.y) < parameter_count or factors.informative.sum() <= len(terms):
            raise ValueError(
                f"The model has {parameter_count:,} parameters with its absorbed levels, but the "
                f"data have only {len(rows.y):,} rows, or too few that share a level."
            )
        self.problem = make_absorbed_problem(rows.X[:, self.slope_indices], rows.y, terms, factors)

    def describe(self) -> dict[str, str]:
        """Return the formula, the absorbed factors and the number of rows."""
        absorbed = ", ".join(
            f"{name} ({count:,} levels)"
            for name, count in zip(self.factor_types, np.diff(self.level_offsets))
        )
        fields = {"Model": self.title, "Family": "normal", "Rows": f"{len(self.obs):,}"}
        return (
            fields
            | {"Absorbed": absorbed}
            | self.dependence.describe()
            | self.predictors.describe()
        )

    def solve(self, method: str, **options: Any) -> AbsorbedSolution:
        """Fit by "hellinger" or "mle", with the options `tol` and `max_iter`."""
        check_choice("With absorb=, method", method, ("hellinger", "mle"))
        # The effects of small levels converge slowly, and barely change the slopes.
        defaults = OptimizerOptions(tol=1e-2 if method == "hellinger" else 1e-7)
        optimizer_options = read_optimizer_options(defaults, options)
        return fit_absorbed(self.problem, method == "hellinger", optimizer_options, self.dependence)

    def get_terms(self) -> dict[str, list[int]]:
        """Return the indices of each term's slopes."""
        return {
            term: [self.slope_indices.index(column) for column in columns]
            for term, columns in self.predictors.get_term_columns().items()
            if term != "Intercept"
        }

    def compute_quantile_residuals(self, solution: Solution) -> tuple[Array, Array]:
        """Return the studentized residuals, as both bounds."""
        assert isinstance(solution, AbsorbedSolution)
        return (solution.objective.studentize(solution.scale),) * 2

    def predict_fit(self, solution: Solution, data: Any, prob: float) -> xr.Dataset:
        """Predict rows of known levels. The effects' errors count as independent of each other."""
        assert isinstance(solution, AbsorbedSolution)
        problem, objective = solution.problem, solution.objective
        columns, factors, labels = problem.columns, problem.factors, self.obs
        if data is not None:
            X, row_labels, frame = self.predictors.build_design(data, list(self.factor_types))
            assert frame is not None
            factors, is_missing = self._read_levels(frame)
            columns = (X[:, self.slope_indices] @ problem.basis).T - factors.expand(
                problem.column_effects
            )
            columns[:, is_missing], labels = np.nan, make_obs_coordinate(row_labels)
        mean = solution.predict_means(columns, factors.expand(objective.effects))
        noise_variance = solution.values[-1] ** 2
        variance = noise_variance * factors.expand(1 / np.maximum(objective.totals, 1e-300))
        slope_covariance = problem.response_scale**2 * solution.sandwich.covariance[:-1, :-1]
        variance += np.einsum("jr,jr->r", slope_covariance @ columns, columns)
        degrees_of_freedom = np.min(solution.compute_degrees_of_freedom())
        quantiles = stdtrit(degrees_of_freedom, np.array([1 - prob, 1 + prob]) / 2)
        variables: dict[str, Any] = {"mean": ("obs", mean)}
        for name, own in ("mean", variance), ("response", variance + noise_variance):
            bounds = mean[:, None] + np.outer(np.sqrt(own), quantiles)
            variables[f"{name}_interval"] = ("obs", "ci_bound"), bounds
        return xr.Dataset(variables, {"obs": labels, **CI_BOUND}, FORMAT_ATTRS | {"prob": prob})

    def _read_levels(self, frame: pd.DataFrame) -> tuple[AbsorbedFactors, Array]:
        """Return the levels of new rows, and the mask of those that lack one."""
        available = [*get_index_names(frame), *frame.columns]
        require_columns([name for name in self.factor_types if name not in available], available)
        columns = [get_column(frame, name) for name in self.factor_types]
        is_missing = np.any([find_missing(column) for column in columns], axis=0)
        indices = np.zeros((len(columns), len(frame)), dtype=int)
        if not is_missing.all():
            for own, column, column_type, offset in zip(
                indices, columns, self.factor_types.values(), self.level_offsets
            ):
                own[~is_missing] = column_type.read(column[~is_missing])[0] + offset
        return AbsorbedFactors(list(indices), self.level_offsets[-1]), is_missing


def read_absorbed_model(
    formula: str, data: Any, context: Mapping[str, Any], absorb: Any, clusters: Mapping[str, Any]
) -> AbsorbedSpecification:
    """Evaluate a formula and the factors named by `absorb` on the complete rows of a table."""
    names = [absorb] if isinstance(absorb, str) else absorb
    if not (isinstance(names, list | tuple) and names and all(isinstance(k, str) for k in names)):
        raise TypeError("absorb must be the name of a column, or a list of such names.")
    table = as_table(data)
    available = [*get_index_names(table), *get_column_names(table)]
    require_columns([name for name in names if name not in available], available)
    reserved = [*names, *(value for value in clusters.values() if isinstance(value, str))]
    predictors = FormulaPredictors(formula, table, context, reserved)
    frame = as_frame(table, required_columns=[*predictors.keys.values(), *reserved])
    columns = {name: get_column(frame, name) for name in names}
    rows, keep = evaluate_formula(formula, predictors, frame, clusters, columns)
    if keep is not None:
        columns = {name: column[keep] for name, column in columns.items()}
    return AbsorbedSpecification(rows, columns)
