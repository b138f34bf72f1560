"""The Hellinger fit of partitioned data."""

from functools import cached_property
from typing import NoReturn

import numpy as np

from hellingerpm.estimation.optimizer import OptimizerOptions, OptimizerResult, maximize_objective
from hellingerpm.inference.sandwich import SandwichEstimate
from hellingerpm.inference.solution import OUTLIER_WEIGHT
from hellingerpm.numerics.compilation import Array
from hellingerpm.partitioned.objective import PartitionedObjective
from hellingerpm.partitioned.source import PartitionedData
from hellingerpm.regression.problem import RegressionProblem
from hellingerpm.regression.solutions.base import RegressionSolution
from hellingerpm.regression.solutions.pooled import (
    PooledSolution,
    compute_dispersion_bias,
    compute_pooled_sandwich,
)
from hellingerpm.results.point_estimates import PointSolution

LIMITATION = (
    "A model of a Dask collection has the Hellinger fit with its standard errors, tests, rows and "
    "predictions of new data in memory. For anything else, call .compute() on the data or a sample."
)


class PartitionedSolution(PointSolution, RegressionSolution):
    """The estimate from all rows, in the working coordinates of the sample's `problem`."""

    def __init__(
        self, pilot: PooledSolution, objective: PartitionedObjective, result: OptimizerResult
    ) -> None:
        self.pilot, self.objective = pilot, objective
        histogram, ratio = objective.histogram[0], objective.evaluator.table.ratio[0]
        self.rejected_count = objective.density.observation_count - histogram @ (
            ratio >= OUTLIER_WEIGHT
        )
        self.bias = compute_dispersion_bias(
            histogram @ ratio.clip(max=1),
            pilot.problem.column_count,
            objective.density.bandwidth,
            pilot.factory.distinct_fraction,
        )[0]
        # The last step is short, so it needs no further pass.
        theta = result.theta[0] + objective.step * result.converged[0]
        theta[-1] += self.bias / 2
        RegressionSolution.__init__(self, pilot.problem, theta)
        PointSolution.__init__(self, self.values, result, LIMITATION)

    def compute_weights(self) -> Array:
        """Return the weights of the sample's rows."""
        return self.pilot.compute_weights()

    def compute_robust_r_squared(self) -> float:
        """Return NaN, since it would need another pass."""
        return np.nan

    @cached_property
    def _sandwich(self) -> SandwichEstimate:
        theta = self.optimizer_result.theta[0]
        return compute_pooled_sandwich(self.problem, self.objective, theta, np.exp(self.bias))

    def compute_working_covariance(self) -> Array:
        """Return the sandwich covariance, from two passes, plus the sample's corrections to it."""
        correction = self.pilot.sampling_covariance - self.pilot.sandwich.covariance
        sampled_fraction = self.problem.y.size / self.objective.density.observation_count
        return self._sandwich.covariance + sampled_fraction * correction

    def compute_degrees_of_freedom(self) -> Array | float:
        """Return Satterthwaite's degrees of freedom."""
        return self._sandwich.degrees_of_freedom if self.converged else np.inf

    def list_notes(self) -> list[str]:
        """Report any rounding and variance function, which were estimated from the sample."""
        return self.pilot.list_notes()

    def refit(self, problem: RegressionProblem, y: Array | None, counts: Array | None) -> NoReturn:
        """Raise a ValueError."""
        raise ValueError(LIMITATION)


def fit_partitioned(
    data: PartitionedData, pilot: PooledSolution, options: OptimizerOptions
) -> PartitionedSolution:
    """Solve the estimating equation of all rows, from the fit of their sample."""
    objective = PartitionedObjective(data, pilot)
    return PartitionedSolution(
        pilot, objective, maximize_objective(objective, pilot.maximum[None], options)
    )
