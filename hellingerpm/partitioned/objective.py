"""The pooled objective of partitioned data, as sums of histograms and cross products."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from operator import call
from typing import Any, Self

import dask
import numpy as np
import pandas as pd
from scipy.linalg import solve_triangular

from hellingerpm.estimation.kde import bin_points, compute_default_bandwidth
from hellingerpm.estimation.optimizer import GradientState
from hellingerpm.estimation.pooled_density import PooledDensity, WeightTable, build_pooled_density
from hellingerpm.families.derived.rounded import RoundedFamily
from hellingerpm.numerics.blocks import BLOCK_ROW_COUNT, sum_block_results
from hellingerpm.numerics.compilation import Array
from hellingerpm.numerics.linalg import factorize_cholesky_batch
from hellingerpm.partitioned.source import PartitionedData, PartitionReader
from hellingerpm.regression.objectives.pooled import PooledObjective, ResidualAdjustments
from hellingerpm.regression.problem import RegressionProblem
from hellingerpm.regression.rounding import apply_rounding
from hellingerpm.regression.solutions.pooled import PooledSolution

# Bounds on the singular values of the Jacobian, relative to the Fisher matrix. A direction that
# few sampled rows determine has a noisy finite difference.
_JACOBIAN_BOUNDS = 0.4, 2.5


@dataclass(frozen=True, eq=False)
class BlockEvaluator:
    """Evaluates a partition's rows at `theta` under a weight table. It is sent to the workers."""

    reader: PartitionReader
    template: RegressionProblem
    rounded_family: RoundedFamily | None
    density: PooledDensity
    table: WeightTable
    theta: Array

    def generate_blocks(self, X: Array, y: Array) -> Iterator[PooledObjective]:
        """Yield the evaluated objective of each block of rows."""
        template = self.template
        for start in range(0, y.size, BLOCK_ROW_COUNT):
            rows = slice(start, start + BLOCK_ROW_COUNT)
            columns = (template.design.basis.T @ X[rows].T).clip(-1e100, 1e100)
            problem = replace(
                template,
                design=replace(template.design, columns=columns),
                y=(y[rows] - template.response_shift) / template.response_scale,
                response=y[rows],
                counts=np.ones(columns.shape[1]),
                relative_noise=None,
            )
            if template.variance_function is not None:
                problem = problem.scale_rows(template.variance_function(columns))
            problem = apply_rounding(problem, self.rounded_family)
            block = PooledObjective(problem, self.density, ResidualAdjustments())
            point = problem.compute_point(self.theta)
            logp = problem.family.compute_logp_and_scores(block.y, point)[0]
            block.shared_state = self.table, block.compute_quantile_residuals(point, logp)
            block.evaluate_rows(self.theta)
            yield block

    def map_blocks[T](
        self, function: Callable[[PooledObjective], T], frame: pd.DataFrame
    ) -> list[T]:
        """Apply `function` to each block of a partition."""
        with np.errstate(all="ignore"):
            return list(map(function, self.generate_blocks(*self.reader.read(frame)[:2])))


class PartitionedObjective:
    """Quasi-Newton steps from the fit of a sample, each in one pass over the partitions."""

    # The start is within the quadratic region, so steps need no line search.
    trust_radius = np.inf

    def __init__(self, data: PartitionedData, pilot: PooledSolution) -> None:
        self.partitions, problem = data.partitions, pilot.problem
        self.density = pilot.objective.density
        if data.complete_count > problem.y.size:
            has_duplicates = pilot.factory.distinct_fraction < 1
            distinct_count = problem.distinct_count if has_duplicates else data.complete_count
            self.density = build_pooled_density(
                float(data.complete_count),
                problem.column_count,
                compute_default_bandwidth(distinct_count - problem.column_count),
                narrow_model=self.density.narrow_model,
            )
        self.evaluator = BlockEvaluator(
            data.reader, problem.first_row, pilot.start.rounded_family, pilot.objective.density,
            pilot.objective.weight_table, pilot.maximum[None],
        )  # fmt: skip
        self.inverse_jacobian = _estimate_inverse_jacobian(pilot)

    def map_blocks[T](self, function: Callable[[PooledObjective], T]) -> list[T]:
        """Apply `function` to every block at the current iterate, in one pass."""
        task = dask.delayed(partial(self.evaluator.map_blocks, function), traverse=False)
        results = dask.compute(*(dask.delayed(call)(task, own) for own in self.partitions))
        return [result for block_results in results for result in block_results]

    def compute_gradient(self, theta: Array, refresh_metric: bool) -> GradientState:
        """Estimate the density at `theta`, and return the gradient and the step under it."""
        self.evaluator = replace(self.evaluator, theta=theta)
        self.histogram, binned_scores, fisher = sum_block_results(
            self.map_blocks(partial(_summarize_block, self.density))
        )
        table = self.density.compute_density_ratio(self.histogram)
        self.evaluator = replace(self.evaluator, density=self.density, table=table)
        if self.evaluator.rounded_family is None:
            ratio = table.ratio[0]
            gradient = np.r_[binned_scores[:-1] @ ratio.clip(max=1), binned_scores[-1] @ ratio]
        else:
            # An interval's weight is not linear in the table, so the gradient needs its own pass.
            gradient = np.sum(self.map_blocks(lambda block: block.gradient[0]), axis=0)
        factorize_cholesky_batch(fisher)
        whitened = self.inverse_jacobian @ solve_triangular(
            fisher[0], gradient, lower=True, check_finite=False
        )
        self.step = solve_triangular(fisher[0], whitened, trans="T", lower=True, check_finite=False)
        return GradientState(gradient[None], self.step[None], table.affinity)

    def compute_increase(self, theta: Array) -> Array:
        """Return 1. Without a line search it is not called."""
        return np.ones(1)

    def select_batch(self, keep: Array) -> Self:
        """Return this objective, whose batch size is 1."""
        return self


def _summarize_block(density: PooledDensity, block: PooledObjective) -> tuple[Any, ...]:
    """Return the histogram, the scores' sums in its bins, and the Fisher matrix.

    Weights are interpolated linearly in a table, so the binned scores give the gradient under a
    table that is known only after the pass.
    """
    lower, upper = block.residual_intervals
    scores = block.problem.expand_scores([score[0] for score in block.scores])
    binned_scores = bin_points(lower, scores, density.grid[0], density.spacing, density.grid.size)
    return (
        density.compute_histogram(lower, upper, block.counts),
        binned_scores,
        block.compute_metric(),
    )


def _estimate_inverse_jacobian(pilot: PooledSolution) -> Array:
    """Invert the derivative of the sample's gradient, in coordinates that whiten its Fisher matrix.

    Unlike the Fisher matrix, it allows for the change of the weights and of the density.
    """
    objective, identity = pilot.factory.build_objective(pilot.problem), np.eye(pilot.theta.size)
    with np.errstate(all="ignore"):
        state = objective.compute_gradient(pilot.maximum[None], True)
        steps = solve_triangular(
            objective.cholesky_factor[0], identity, lower=True, check_finite=False
        )
        gradients = np.vstack(
            [
                objective.compute_gradient((pilot.maximum + step)[None], False).gradient
                for step in steps
            ]
        )
    left, singular_values, right = np.linalg.svd(steps @ (state.gradient - gradients).T)
    return right.T / singular_values.clip(*_JACOBIAN_BOUNDS) @ left.T
