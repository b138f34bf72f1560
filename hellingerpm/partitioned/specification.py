"""The specification and the lazily labeled fit of a Dask collection."""

from functools import cached_property
from typing import Any, NoReturn

import dask
import dask.array as da
import numpy as np
import pandas as pd
import xarray as xr

from hellingerpm.estimation.optimizer import OptimizerOptions
from hellingerpm.families.builtin import NORMAL
from hellingerpm.inference.solution import OUTLIER_WEIGHT, Solution
from hellingerpm.numerics.compilation import Array
from hellingerpm.partitioned.objective import BlockEvaluator
from hellingerpm.partitioned.solution import LIMITATION, PartitionedSolution, fit_partitioned
from hellingerpm.partitioned.source import PartitionedData
from hellingerpm.regression.solutions.pooled import PooledSolution
from hellingerpm.regression.specification import RegressionSpecification, Solver
from hellingerpm.results.fit import Fit
from hellingerpm.results.point_estimates import PointSpecification, read_optimizer_options

# A step this long, in standard errors, is still taken; it leaves an error of about a tenth of that.
_DEFAULT_OPTIONS = OptimizerOptions(tol=0.3, max_iter=30)


class PartitionedFit(Fit):
    """A `Fit` whose results by row are Dask arrays, with NaN in incomplete rows."""

    specification: PartitionedSpecification
    solution: PartitionedSolution

    @cached_property
    def weights(self) -> xr.DataArray:
        """Each row's weight, from 0 for a rejected row to 1."""
        return xr.DataArray(self._row_results[0], dims="obs", name="weight")

    @cached_property
    def outliers(self) -> xr.DataArray:
        """Whether each row's weight is below 0.1."""
        return (self.weights < OUTLIER_WEIGHT).rename("outlier")

    @cached_property
    def fitted(self) -> xr.DataArray:
        """Each row's expected response."""
        return xr.DataArray(self._row_results[1], dims="obs", name="fitted")

    @cached_property
    def residuals(self) -> xr.DataArray:
        """Each row's response minus its fitted value."""
        return xr.DataArray(self._row_results[2], dims="obs", name="residual")

    def plot(self, kind: str | None = None, ax: Any = None, **options: Any) -> NoReturn:
        """Raise a ValueError."""
        raise ValueError(LIMITATION)

    @cached_property
    def _row_results(self) -> da.Array:
        data, solution = self.specification.data, self.solution
        evaluator = dask.delayed(solution.objective.evaluator, traverse=False)
        evaluate = dask.delayed(_compute_row_results)
        blocks = [
            da.from_delayed(evaluate(evaluator, solution.values[:-1], partition), (3, count), float)
            for partition, count in zip(data.partitions, data.row_counts)
        ]
        return da.concatenate(blocks, axis=1)


def _compute_row_results(evaluator: BlockEvaluator, beta: Array, frame: pd.DataFrame) -> Array:
    X, y, is_complete = evaluator.reader.read(frame)
    results, fitted = np.full((3, len(frame)), np.nan), X @ beta
    with np.errstate(all="ignore"):
        weights = [block.weights[0] for block in evaluator.generate_blocks(X, y)]
    results[:, is_complete] = np.concatenate([[], *weights]), fitted, y - fitted
    return results


class PartitionedSpecification(PointSpecification):
    """A normal regression whose rows stay in their partitions. `pilot` is that of their sample."""

    fit_class, limitation = PartitionedFit, LIMITATION

    def __init__(self, data: PartitionedData, solver: Solver) -> None:
        self.data, self.pilot = data, RegressionSpecification(data.sample, NORMAL, {}, None, solver)
        self.layout, self.obs = self.pilot.layout, pd.RangeIndex(sum(data.row_counts), name="obs")

    def describe(self) -> dict[str, str]:
        """Return the formula, the family and the numbers of rows and partitions."""
        rows = f"{self.data.complete_count:,} in {len(self.data.partitions):,} partitions"
        return self.pilot.describe() | {"Rows": rows}

    def describe_outliers(self, solution: Solution) -> str:
        """Return the number of rejected rows, from the histogram of the residuals."""
        assert isinstance(solution, PartitionedSolution)
        return f"about {abs(solution.rejected_count):,.0f}"

    def solve(self, method: str, **options: Any) -> PartitionedSolution:
        """Fit by "hellinger", with the options `tol` and `max_iter`."""
        if method != "hellinger":
            raise ValueError(LIMITATION)
        optimizer_options = read_optimizer_options(_DEFAULT_OPTIONS, options)
        pilot = self.pilot.solve(method, density="pooled")
        if not (isinstance(pilot, PooledSolution) and pilot.converged):
            cause = " ".join(pilot.list_notes()) or "It did not converge."
            raise ValueError(f"The fit of a sample of the Dask collection gives no start. {cause}")
        return fit_partitioned(self.data, pilot, optimizer_options)

    def get_terms(self) -> dict[str, list[int]]:
        """Return the indices of each term's coefficients."""
        return self.pilot.get_terms()

    def predict_fit(self, solution: Solution, data: Any, prob: float) -> xr.Dataset:
        """Predict new rows that are in memory."""
        if data is None:
            raise ValueError(f"{LIMITATION} The fitted rows' means are in `fitted`.")
        return self.pilot.predict_fit(solution, data, prob)
