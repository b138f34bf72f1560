"""The response distributions of a regression or a sample, in the data's units."""

from dataclasses import dataclass, replace
from functools import cache
from typing import Self

import numpy as np

from hellingerpm.families.family import Family
from hellingerpm.inference.response_distribution import ResponseDistribution
from hellingerpm.numerics.compilation import Array, as_kernel_input
from hellingerpm.regression.prediction import PredictionRows, compute_data_point
from hellingerpm.regression.problem import RegressionProblem


@dataclass(eq=False)
class RegressionDistribution(ResponseDistribution):
    """A family at a `point`; an axis of length 1 in a nuisance coordinate is broadcast."""

    family: Family
    point: list[Array]
    y: Array

    def __post_init__(self) -> None:
        self.is_discrete = np.full(self.y.size, self.family.discrete)
        self.may_have_atoms = self.family.has_atoms

    def take(self, batch: Array | slice, rows: Array | slice) -> Self:
        """Return the distributions of some parameter values and of some rows."""
        point = [part if len(part) < len(self.point[0]) else part[batch] for part in self.point]
        point = [part if part.shape[1] < self.y.size else part[:, rows] for part in point]
        return replace(self, point=point, y=self.y[rows])

    def compute_logp(self, y: Array) -> Array:
        """Return the log density."""
        values, point = self._broadcast(y)
        return self._unflatten(self._compute_flat_logp(values, point), len(y))

    def compute_quantile_residuals(self, y: Array) -> tuple[Array, Array]:
        """Return the bounds of the quantile residuals."""
        values, point = self._broadcast(y)
        logp = self._compute_flat_logp(values, point)
        with np.errstate(all="ignore"):
            lower, upper = self.family.compute_quantile_residuals(values, point, logp)
        return self._unflatten(lower, len(y)), self._unflatten(upper, len(y))

    def compute_quantiles(self, residuals: Array) -> Array:
        """Return the responses with these quantile residuals."""
        with np.errstate(all="ignore"):
            quantiles = self.family.compute_quantiles(*self._broadcast(residuals))
        return self._unflatten(quantiles, len(residuals))

    def _compute_flat_logp(self, y: Array, point: list[Array]) -> Array:
        family = self.family
        with np.errstate(all="ignore"):
            logp = family.compute_logp_and_scores(y, point)[0]
            is_possible = logp < np.inf
            if family.support is not None:
                is_possible &= family.support(y, point[-1] if family.known_parameter else None)
        return np.where(is_possible, logp, -np.inf)

    def _broadcast(self, values: Array) -> tuple[Array, list[Array]]:
        """Return `values` and the point with a column for each node and row."""
        nuisance = range(1, 1 + len(self.family.nuisance))
        point = [
            as_kernel_input(
                part if index in nuisance and part.shape[1] == 1 else np.tile(part, len(values))
            )
            for index, part in enumerate(self.point)
        ]
        flat = np.empty((len(point[0]), len(values), self.y.size))
        flat[:] = values
        return flat.reshape(len(flat), -1), point

    def _unflatten(self, values: Array, node_count: int) -> Array:
        return values.reshape(len(values), node_count, self.y.size)


def build_regression_distribution(
    problem: RegressionProblem, theta: Array, rows: PredictionRows
) -> RegressionDistribution:
    """Return the distributions of `problem.response`, whose rows are `rows`, at each `theta`."""
    family = problem.family
    if family.smoothed_logp is not None:
        family = _remove_smoothing(family)
    return RegressionDistribution(
        family, compute_data_point(problem, theta, rows), problem.response
    )


@cache
def _remove_smoothing(family: Family) -> Family:
    """Return the family with its exact density: the smoothed one does not integrate to 1."""
    return replace(family, smoothed_logp=None)
