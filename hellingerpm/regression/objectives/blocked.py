"""The pooled objective of large data, which stores only quantile residuals between passes."""

from collections.abc import Callable
from copy import copy
from typing import Self

import numpy as np

from hellingerpm.estimation.optimizer import GradientState, compute_trust_radius
from hellingerpm.numerics.blocks import map_blocks, sum_block_results
from hellingerpm.numerics.compilation import Array
from hellingerpm.regression.objectives.barrier import apply_barrier, compute_barrier_increase
from hellingerpm.regression.objectives.pooled import PooledObjective
from hellingerpm.regression.objectives.row_objective import (
    compute_natural_step,
    requires_metric_refresh,
)
from hellingerpm.regression.problem import RegressionProblem


class BlockedObjective:
    """The sum of each block's `PooledObjective`, under one shared density estimate."""

    def __init__(
        self, problem: RegressionProblem, build_block: Callable[[slice], PooledObjective]
    ) -> None:
        self.problem, self.build_block = problem, build_block
        self.block_cache: dict[int, PooledObjective] = {}
        first_block = build_block(slice(0, 1))
        self.density, self.adjustments, self.step_scaling = (
            first_block.density,
            first_block.adjustments,
            first_block.step_scaling,
        )
        self.trust_radius = compute_trust_radius(problem.observation_count)
        self.block_residuals: dict[int, tuple[Array, Array]] = {}

    def get_block(self, rows: slice) -> PooledObjective:
        """Return an unevaluated copy of a block's objective, which holds only views of the data."""
        if rows.start not in self.block_cache:
            self.block_cache[rows.start] = self.build_block(rows)
        return copy(self.block_cache[rows.start])

    def compute_gradient(self, theta: Array, refresh_metric: bool) -> GradientState:
        """Pass over the rows once for the density, and once for the gradient."""
        family = self.problem.family

        def compute_histogram(rows: slice) -> Array:
            block = self.get_block(rows)
            point = block.problem.compute_point(theta)
            logp = (
                family.compute_logp_and_scores(block.y, point)[0] if family.discrete else point[0]
            )
            self.block_residuals[rows.start] = residuals = block.compute_quantile_residuals(
                point, logp
            )
            return self.density.compute_histogram(*residuals, block.density_counts)

        self.theta, refresh = theta, refresh_metric or requires_metric_refresh(family)
        self.weight_table = self.density.compute_density_ratio(
            np.sum(map_blocks(compute_histogram, self.problem.y.size), 0)
        )
        gradient, self.total_weight, *fisher = sum_block_results(
            self.map_blocks(
                lambda block: (
                    block.gradient,
                    block.total_weight,
                    *([block.compute_metric()] if refresh else []),
                )
            )
        )
        if refresh:
            gradient, self.cholesky_factor = apply_barrier(self.problem, theta, gradient, fisher[0])
        self.natural_gradient = compute_natural_step(
            family, self.cholesky_factor, gradient, self.step_scaling
        )
        return GradientState(
            gradient, self.natural_gradient, self.weight_table.affinity, self.cholesky_factor
        )

    def map_blocks[T](self, function: Callable[[PooledObjective], T]) -> list[T]:
        """Apply `function` to each block's objective, evaluated at the current `theta`."""

        def evaluate_block(rows: slice) -> T:
            block = self.get_block(rows)
            block.shared_state = self.weight_table, self.block_residuals[rows.start]
            block.evaluate_rows(self.theta)
            return function(block)

        return map_blocks(evaluate_block, self.problem.y.size)

    def compute_increase(self, theta: Array) -> Array:
        """Return the objective's increase from the current iterate to `theta`, at fixed weights."""
        increase = np.sum(self.map_blocks(lambda block: block.compute_row_increase(theta)), axis=0)
        return increase - compute_barrier_increase(self.problem, self.theta, theta)

    def select_batch(self, keep: Array) -> Self:
        """Return this objective, whose batch size is 1."""
        return self
