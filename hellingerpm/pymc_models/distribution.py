"""The `ResponseDistribution` and the predictor table of a PyMC model."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import pandas as pd
from pytensor.compile import SharedVariable

from hellingerpm.inference.response_distribution import ResponseDistribution
from hellingerpm.numerics.compilation import Array
from hellingerpm.pymc_models.fitting.parsed_model import ParsedModel
from hellingerpm.pymc_models.fitting.problem import ModelProblem
from hellingerpm.pymc_models.graph.observed import ObservedVariable
from hellingerpm.pymc_models.graph.structure import find_data_arrays, find_index_variables


@dataclass(eq=False)
class PyMCResponseDistribution(ResponseDistribution):
    """The rows of `problem` at the points `theta`."""

    problem: ModelProblem
    theta: Array

    def __post_init__(self) -> None:
        problem = self.problem
        self.y = problem.y[0]
        self.is_discrete = problem.repeat_by_variable([v.is_discrete for v in problem.observed])

    def take(self, batch: Array | slice, rows: Array | slice) -> Self:
        """Return the distributions of some points and of some rows, in sorted order."""
        is_selected = np.zeros(self.y.size, dtype=bool)
        is_selected[rows] = True
        return replace(self, problem=self.problem.select_rows(is_selected), theta=self.theta[batch])

    def compute_logp(self, y: Array) -> Array:
        """Return the log density, which is minus infinity outside the support."""
        (logp,) = self._map_variables(lambda v, y, rows: [v.exact_logp(self.theta, y, rows)], y)
        is_fractional = self.is_discrete & (y != np.round(y))
        return np.where((logp < np.inf) & ~is_fractional, logp, -np.inf)

    def compute_quantile_residuals(self, y: Array) -> tuple[Array, Array]:
        """Return the bounds of the quantile residuals, which are infinite outside the support."""

        def compute_bounds(variable: ObservedVariable, y: Array, rows: Array) -> Sequence[Array]:
            logp = variable.exact_logp(self.theta, y, rows)
            return variable.compute_quantile_residuals(self.theta, y, rows, logp, False)

        lower, upper = self._map_variables(compute_bounds, y)
        is_possible, limits = np.isfinite(self.compute_logp(y)), np.copysign(np.inf, upper)
        return np.where(is_possible, lower, limits), np.where(is_possible, upper, limits)

    def compute_quantiles(self, residuals: Array) -> Array:
        """Return the responses with the given quantile residuals."""
        return self._map_variables(
            lambda v, z, rows: [v.compute_quantiles(self.theta, z, rows)], residuals
        )[0]

    def _map_variables(
        self, function: Callable[[ObservedVariable, Array, Array], Sequence[Array]], values: Array
    ) -> list[Array]:
        values = np.broadcast_to(values, (len(self.theta), len(values), self.y.size))
        segments = [segment for segment in self.problem.segments if segment[1].size]
        with np.errstate(all="ignore"):
            results = [function(v, values[..., index], rows) for v, rows, index in segments]
        return [np.concatenate(parts, axis=2) for parts in zip(*results)]


def build_predictor_table(parsed: ParsedModel) -> pd.DataFrame:
    """Return the complete rows of each `pm.Data` vector of predictors; indices are categorical."""
    model, variable = parsed.model, parsed.observed[0]
    arrays, indices = (
        find_data_arrays(model[variable.name].owner.inputs),
        find_index_variables(model),
    )
    columns = {
        data.name: (pd.Categorical if data in indices else np.array)(
            arrays[data][variable.is_complete]
        )
        for data in model.data_vars
        if isinstance(data, SharedVariable)
        and data in arrays
        and arrays[data].shape == variable.shape
    }
    if not columns or [len(v.shape) for v in parsed.observed] != [1]:
        raise ValueError(
            "This needs a model with one observed vector, whose predictors are pm.Data vectors."
        )
    return pd.DataFrame(columns)
