"""Construction and maximization of the pooled objective."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import ClassVar

import numpy as np

from hellingerpm.estimation.kde import compute_default_bandwidth
from hellingerpm.estimation.optimizer import OptimizerOptions, OptimizerResult, maximize_objective
from hellingerpm.estimation.options import HellingerOptions
from hellingerpm.estimation.pooled_density import PooledDensity, build_pooled_density
from hellingerpm.numerics.blocks import BLOCK_ROW_COUNT, requires_blocks
from hellingerpm.numerics.compilation import Array
from hellingerpm.regression.objectives.blocked import BlockedObjective
from hellingerpm.regression.objectives.pooled import PooledObjective
from hellingerpm.regression.problem import RegressionProblem
from hellingerpm.regression.rounding import apply_rounding
from hellingerpm.regression.solutions.affinity_maximum import compute_working_bandwidth
from hellingerpm.regression.starts.family import FamilyStart


@dataclass(frozen=True, eq=False)
class PooledObjectiveFactory:
    """Builds the pooled objective of a problem, of subsets of its rows and of its resamples."""

    problem: RegressionProblem
    start: FamilyStart
    options: HellingerOptions

    # Whether the objective is a sum over rows, so that it can be evaluated in blocks.
    additive: ClassVar[bool] = True

    @cached_property
    def distinct_fraction(self) -> float:
        """The effective fraction of observations, without duplicates unless ties are expected."""
        problem, start = self.problem, self.start
        if (
            problem.family.discrete
            or problem.family.has_atoms
            or start.tied
            or start.rounded_family
        ):
            return 1 / problem.design_effect
        return min(problem.distinct_count / problem.observation_count, 1 / problem.design_effect)

    def build_objective(
        self,
        problem: RegressionProblem,
        rows: Array | None = None,
        y: Array | None = None,
        counts: Array | None = None,
    ) -> PooledObjective:
        """Return the objective of `problem`, which holds the given `rows` of the full problem."""
        batch_size = max((len(values) for values in (y, counts) if values is not None), default=1)
        adjustments = self.start.adjustments
        if rows is not None:
            adjustments = adjustments.take_rows(rows)
        density = self._build_density(problem)
        problem = apply_rounding(problem, self.start.rounded_family)
        return PooledObjective(problem, density, adjustments, batch_size, y, counts)

    def build_block_objective(self, rows: slice) -> PooledObjective:
        """Return the objective of a block of rows, with the full problem's density estimator."""
        block = self.problem.take_rows(rows, self.problem.counts[rows])
        block = apply_rounding(block, self.start.rounded_family)
        adjustments = self.start.adjustments.take_rows(rows)
        return PooledObjective(block, self._build_density(self.problem), adjustments)

    def _build_density(self, problem: RegressionProblem) -> PooledDensity:
        bandwidth = compute_working_bandwidth(self.problem, self.start.theta, self.options)
        return build_pooled_density(
            problem.observation_count,
            problem.column_count,
            bandwidth or self._compute_default_bandwidth(problem),
            self.options.kernel,
            self.options.smooth_model,
            narrow_model=problem.family.has_dispersion and not self.start.tied,
        )

    def _compute_default_bandwidth(self, problem: RegressionProblem) -> float:
        # Duplicates are not counted: a smaller bandwidth would resolve each as a separate mode.
        distinct_count = min(
            problem.observation_count, self.distinct_fraction * self.problem.observation_count
        )
        degrees_of_freedom = max(distinct_count - problem.column_count, 1.0)
        # In a small factor level, downweighting a row increases its residual. A larger bandwidth
        # flattens the weight function, which damps that feedback.
        inflation = min(distinct_count / degrees_of_freedom, 2.0) if problem.design.sparse else 1.0
        return compute_default_bandwidth(degrees_of_freedom) * inflation


def maximize_pooled_affinity(
    factory: PooledObjectiveFactory,
) -> tuple[PooledObjective | BlockedObjective, OptimizerResult]:
    """Return the objective, evaluated at the solution, and the optimizer's result.

    A large problem is first solved on subsamples, unless the user gave a start.
    """
    problem, options, theta = factory.problem, factory.options, factory.start.theta[None]
    if problem.y.size > 4 * problem.search_sample.rows.size and options.start is None:
        pilot = factory.build_objective(problem.pilot, problem.search_sample.rows)
        theta = maximize_objective(pilot, theta, OptimizerOptions(tol=0.05, max_iter=50)).theta
    optimizer_options = options.build_optimizer_options(
        problem.observation_count, factory.start.floating_point_error
    )
    if not (factory.additive and requires_blocks(problem.y.size)):
        objective = factory.build_objective(problem)
        return objective, maximize_objective(objective, theta, optimizer_options)

    blocked = BlockedObjective(problem, factory.build_block_objective)
    if options.start is None:
        theta = _refine_on_subsample(factory, theta)
    if options.tol is not None:
        return blocked, maximize_objective(blocked, theta, optimizer_options)
    # The objective of a large sample is nearly quadratic: stop early, and take the last scoring
    # step without another pass over the rows.
    tol = max(optimizer_options.tol, 0.05 * min(problem.observation_count / 1e6, 1.0))
    result = maximize_objective(blocked, theta, replace(optimizer_options, tol=tol))
    final_step = blocked.natural_gradient * result.converged[0]
    return blocked, replace(result, theta=result.theta + final_step)


def _refine_on_subsample(factory: PooledObjectiveFactory, theta: Array) -> Array:
    """Improve `theta` on a larger subsample, so that steps on all rows need no line search."""
    problem = factory.problem
    subsample_size = min(BLOCK_ROW_COUNT, problem.y.size // 6)
    rows = np.random.default_rng(0).integers(problem.y.size, size=subsample_size)
    rows = np.sort(np.r_[rows, problem.search_sample.rows])
    objective = factory.build_objective(problem.take_rows(rows, problem.counts[rows]), rows)
    result = maximize_objective(objective, theta, OptimizerOptions(tol=0.5, max_iter=10))
    return result.theta if result.converged[0] else theta
