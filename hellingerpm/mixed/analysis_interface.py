"""Predictions from the draws of a mixed model, and what the analysis tools need from it."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from hellingerpm.data.tables import as_frame
from hellingerpm.families.builtin import KNOWN_NORMAL
from hellingerpm.inference.response_distribution import PredictiveMixture
from hellingerpm.inference.solution import Solution
from hellingerpm.mixed.fitting.problem import MixedProblem
from hellingerpm.mixed.fitting.residuals import compute_row_residuals
from hellingerpm.mixed.groupings import NEW_GROUP, Grouping
from hellingerpm.mixed.parameters import build_mixed_layout, build_reported_covariances
from hellingerpm.mixed.prediction import (
    GroupRows,
    build_group_rows,
    draw_group_predictors,
    get_fitted_group_rows,
    predict_linear_predictor,
    sum_effects,
)
from hellingerpm.mixed.resampling import take_rows
from hellingerpm.mixed.solution import MixedSolution
from hellingerpm.numerics.compilation import Array
from hellingerpm.regression.distribution import (
    RegressionDistribution,
    build_regression_distribution,
)
from hellingerpm.regression.layout import build_problem_layout
from hellingerpm.regression.prediction import PredictionRows, check_prediction_size, predict_draws
from hellingerpm.regression.specification import RegressionSpecification
from hellingerpm.results.analysis_interface import AnalysisInterface, ModelInputs
from hellingerpm.results.layout import ParameterLayout, Variable

_LEADING = ("chain", "draw")
# The nodes of a held-out row's predictor span this many standard deviations on each side.
_NODE_RADIUS = 4.5
_NODE_COUNT_RANGE = (11, 64)


class MixedAnalysisInterface(AnalysisInterface):
    """The part of `MixedSpecification` that implements `AnalysisInterface`."""

    fixed: RegressionSpecification
    groupings: Sequence[Grouping]
    problem: MixedProblem

    def get_terms(self) -> dict[str, list[int]]:
        """Return the terms of the fixed part."""
        return self.fixed.get_terms()

    def get_design(self) -> Array:
        """Return the working design of the fixed part."""
        return self.fixed.get_design()

    def get_row_weights(self) -> Array:
        """Return each row's frequency."""
        return self.fixed.get_row_weights()

    def get_model_inputs(self) -> ModelInputs:
        """Return the fixed part's inputs, with the grouping columns and the effects' formulas."""
        inputs = self.fixed.get_model_inputs()
        columns = {
            str(key): pd.Series(
                pd.Categorical.from_codes(
                    codes[factor.codes], pd.Index(levels, tupleize_cols=False)
                )
            )
            for own, factor in zip(self.groupings, self.problem.factors)
            for key, levels, codes in zip(own.keys, own.levels, own.level_codes)
        }
        effects = [predictors for own in self.groupings for predictors in own.predictors]
        return replace(inputs, columns=columns, formulas=[*inputs.formulas, *effects])

    def restore_settings(self, settings: Mapping[str, Any]) -> None:
        """Restore the settings of the fixed part."""
        self.fixed.restore_settings(settings)

    def build_predictor_table(self) -> pd.DataFrame:
        """Return the inputs of the fixed part."""
        return self.fixed.build_predictor_table()

    def predict_means(self, draws: xr.Dataset, table: pd.DataFrame, scale: str) -> Array:
        """Predict for groups whose effects are zero."""
        return self.fixed.predict_means(draws, table, scale)

    def build_prediction_rows(
        self, data: Any, overrides: Mapping[str, Any]
    ) -> tuple[PredictionRows, list[GroupRows]]:
        """Return the fixed part and the factors of `data`, or of the fitted rows if it is None."""
        if data is None:
            rows = self.fixed.build_prediction_rows(None, overrides)
            return rows, get_fitted_group_rows(self.problem)
        keys = [key for own in self.groupings for key in own.keys]
        predictors = [self.fixed.predictors, *(p for own in self.groupings for p in own.predictors)]
        keys += [name for own in predictors for name in getattr(own, "inputs", ())]
        sources = {**self.fixed.row_value_sources, **overrides}.values()
        frame = as_frame(data, required_columns=keys + [v for v in sources if isinstance(v, str)])
        rows = self.fixed.build_prediction_rows(frame, overrides)
        return rows, build_group_rows(self.groupings, frame)

    def predict_draws(
        self, draws: xr.Dataset, data: Any, kind: str, random_seed: Any, **overrides: Any
    ) -> xr.DataArray:
        """Predict from each draw. Draws without group effects ignore the rows' labels."""
        regression, rng = self.fixed.read_draws(draws)[0], np.random.default_rng(random_seed)
        problem = replace(self.problem, regression=regression)
        fixed = build_problem_layout(regression, self.fixed.predictors.terms)
        values = build_mixed_layout(fixed, self.groupings, problem.factors).flatten(draws, _LEADING)
        rows, groups = self.build_prediction_rows(data, overrides)
        check_prediction_size(values[..., 0].size, len(rows.labels))
        covariances = build_reported_covariances(problem, np.concatenate(values))
        effects = draw_group_predictors(groups, covariances, self._read_effects(draws), kind, rng)
        predicted = predict_draws(
            regression, values[..., : problem.fixed_count], _add_offset(rows, effects), kind, rng
        )
        coords = {"chain": draws["chain"], "draw": draws["draw"], "obs": rows.labels}
        return xr.DataArray(predicted, coords, tuple(coords), name=self.fixed.response_variable)

    def _read_effects(self, draws: xr.Dataset) -> list[Array | None]:
        """Return each factor's draws of shape (draws, groups, size), or None if there are none."""
        return [
            ParameterLayout((Variable(own.effect_name, tuple(own.coords)),), own.coords)
            .flatten(draws, _LEADING)
            .reshape(-1, len(own.labels), len(own.terms))
            if own.effect_name in draws
            else None
            for own in self.groupings
        ]

    def build_draws_distribution(self, draws: xr.Dataset) -> RegressionDistribution:
        """Return the rows' distributions, given the drawn effects of their groups."""
        regression, values = self.fixed.read_draws(draws)
        effects = [own for own in self._read_effects(draws) if own is not None]
        if len(effects) < len(self.groupings):
            raise ValueError(
                "This needs draws of the group effects. Use a posterior, not a bootstrap."
            )
        theta = regression.from_reported(np.concatenate(values))
        return build_regression_distribution(regression, theta, self._add_fitted_effects(effects))

    def build_solution_distribution(
        self, solution: Solution, values: Array
    ) -> RegressionDistribution:
        """Return the rows' distributions at `values`, given the group effects of `solution`."""
        assert isinstance(solution, MixedSolution)
        regression = self.problem.regression
        theta = regression.from_reported(values[:, : self.problem.fixed_count])
        effects = [own[None] for own in solution.compute_group_effects()]
        return build_regression_distribution(regression, theta, self._add_fitted_effects(effects))

    def _add_fitted_effects(self, effects: Sequence[Array]) -> PredictionRows:
        rows, groups = self.build_prediction_rows(None, {})
        return _add_offset(rows, np.sum(list(map(sum_effects, groups, effects)), axis=0))

    def compute_quantile_residuals(self, solution: Solution) -> tuple[Array, Array]:
        """Return the leave-one-out quantile residuals."""
        assert isinstance(solution, MixedSolution)
        estimate = solution.estimate
        with np.errstate(all="ignore"):
            lower, upper = compute_row_residuals(estimate.likelihood, estimate.row_weights[None])
        return lower[0], upper[0]

    def build_held_out_distributions(
        self, solution: Solution, counts: Array
    ) -> list[PredictiveMixture | None]:
        """Refit to each row of `counts`, and integrate the held-out rows over their effects."""
        assert isinstance(solution, MixedSolution)
        return [self._predict_held_out_rows(solution, own) for own in counts]

    def _predict_held_out_rows(
        self, solution: MixedSolution, counts: Array
    ) -> PredictiveMixture | None:
        training, held_out = np.flatnonzero(counts), np.flatnonzero(counts < solution.frequencies)
        estimate = solution.estimator.refit(take_rows(self.problem, training, counts[training]))
        if estimate is None:
            return None
        rows, groups = self.build_prediction_rows(None, {})
        for index, (own, factor) in enumerate(zip(groups, estimate.likelihood.problem.factors)):
            codes = np.full(own.codes.max() + 1, NEW_GROUP)
            codes[own.codes[training]] = factor.codes
            groups[index] = own._replace(codes=codes[own.codes])
        refit = MixedSolution(estimate, solution.estimator, self.groupings, self.obs)
        with np.errstate(all="ignore"):
            predictor = predict_linear_predictor(refit, rows, groups)
        regression, sds = self.problem.regression, np.sqrt(predictor.conditional + predictor.new)
        eta, family = predictor.point[0], regression.family
        noise = family.compute_information(predictor.point) ** -0.5
        if self.problem.is_quadratic and family.location_scale:
            total = RegressionDistribution(
                KNOWN_NORMAL, [eta, np.hypot(noise, sds)], regression.response
            )
            return PredictiveMixture(total.take(slice(None), held_out))
        # Nodes about one noise standard deviation apart give a smooth mixture.
        count = np.clip(2 * _NODE_RADIUS * (sds / noise)[0, held_out].max(), *_NODE_COUNT_RANGE)
        nodes = np.linspace(-_NODE_RADIUS, _NODE_RADIUS, int(count))[:, None]
        effects = sum(
            map(sum_effects, groups, (own[None] for own in refit.compute_group_effects()))
        )
        theta = np.tile(refit.theta[: self.problem.fixed_count], (len(nodes), 1))
        components = build_regression_distribution(
            regression, theta, _add_offset(rows, effects + nodes * sds)
        )
        weights = np.exp(-(nodes**2) / 2)
        return PredictiveMixture(components.take(slice(None), held_out), weights / weights.sum())


def _add_offset(rows: PredictionRows, effects: Array) -> PredictionRows:
    return rows._replace(offset=effects if rows.offset is None else effects + rows.offset)
