"""The marginal affinity of a sample, as an objective for `maximize_objective`."""

from collections.abc import Callable, Sequence
from copy import copy
from typing import Self

import numpy as np

from hellingerpm.estimation.affinity import compute_marginal_log_likelihood, evaluate_marginal
from hellingerpm.estimation.marginal_density import MarginalGrid
from hellingerpm.estimation.optimizer import GradientState, compute_trust_radius
from hellingerpm.numerics.blocks import map_blocks
from hellingerpm.numerics.compilation import Array
from hellingerpm.numerics.linalg import solve_cholesky_batch
from hellingerpm.regression.objectives.barrier import (
    apply_barrier,
    compute_barrier_increase,
    has_barrier,
)
from hellingerpm.regression.problem import RegressionProblem

# A larger change from the start indicates a degenerate fit, whose scale tends to zero at ties.
_MAX_LOG_DISPERSION_CHANGE = 14.0


def compute_sample_point(problem: RegressionProblem, theta: Array) -> list[Array]:
    """Return the point, with one row, that all of a sample's rows share."""
    return problem.first_row.compute_point(theta)


class MarginalObjective:
    """The affinity of a batch of histograms on one grid. An evaluation costs the same at any size.

    After `compute_gradient`, `mass` and `scores` describe the model at the grid's nodes.
    """

    def __init__(self, problem: RegressionProblem, grid: MarginalGrid, histogram: Array) -> None:
        self.problem, self.grid = problem, grid
        self.coefficient = grid.compute_coefficients(histogram, problem.observation_count)
        self.trust_radius = compute_trust_radius(problem.observation_count)

    def compute_gradient(self, theta: Array, refresh_metric: bool) -> GradientState:
        """Differentiate the log pseudo-likelihood at `theta`."""
        observation_count = self.problem.observation_count
        log_mass, scores = self._evaluate_at_nodes(theta)
        self.affinity, mass_derivatives = evaluate_marginal(
            self.coefficient, log_mass, self.grid.model_smoother
        )
        self.mass, self.scores = np.exp(log_mass), np.stack(scores, axis=1)
        self.scores[:, 0] *= self.problem.columns[0, 0]
        self.scores[~np.isfinite(self.scores)] = 0.0
        gradient = (
            4
            * observation_count
            * self.affinity[:, None]
            * np.matvec(self.scores, mass_derivatives)
        )
        self.theta = theta
        if refresh_metric or has_barrier(self.problem):
            smoothed, derivative = self.compute_smoothed_model()
            fisher = (derivative / smoothed[:, None]) @ derivative.transpose(0, 2, 1)
            fisher *= observation_count * self.affinity[:, None, None] ** 2
            gradient, self.cholesky_factor = apply_barrier(self.problem, theta, gradient, fisher)
        return GradientState(
            gradient,
            solve_cholesky_batch(self.cholesky_factor, gradient),
            self.affinity,
            self.cholesky_factor,
        )

    def compute_smoothed_model(self) -> tuple[Array, Array]:
        """Return the model's mass in each bin at the current iterate, and its derivatives."""
        smoother = self.grid.model_smoother
        return self.mass @ smoother + 1e-200, (self.scores * self.mass[:, None]) @ smoother

    def compute_increase(self, theta: Array) -> Array:
        """Return the log pseudo-likelihood at `theta` minus that at the current iterate."""
        log_mass = self._evaluate_at_nodes(theta)[0]
        affinity = evaluate_marginal(self.coefficient, log_mass, self.grid.model_smoother)[0]
        observation_count = self.problem.observation_count
        increase = compute_marginal_log_likelihood(
            affinity, observation_count
        ) - compute_marginal_log_likelihood(self.affinity, observation_count)
        return increase - compute_barrier_increase(self.problem, self.theta, theta)

    def select_batch(self, keep: Array) -> Self:
        """Return the objective of the batch entries in the mask `keep`."""
        selected = copy(self)
        selected.coefficient, selected.cholesky_factor = (
            self.coefficient[keep],
            self.cholesky_factor[keep],
        )
        return selected

    def _evaluate_at_nodes(self, theta: Array) -> tuple[Array, Sequence[Array]]:
        family, nodes = self.problem.family, np.tile(self.grid.nodes, (len(theta), 1))
        point = family.broadcast_point(compute_sample_point(self.problem, theta), nodes.shape)
        logp, *scores = family.compute_logp_and_scores(nodes, point)
        return logp + self.grid.log_width, scores


class AdaptiveMarginalObjective(MarginalObjective):
    """One sample's affinity, with the grid and bandwidth recomputed at each iterate."""

    def __init__(
        self, problem: RegressionProblem, build_grid: Callable[[Array], MarginalGrid], start: Array
    ) -> None:
        self.start = start
        self.problem, self.build_grid, self.short_step_count = problem, build_grid, 0
        self.trust_radius = compute_trust_radius(problem.observation_count)

    def compute_gradient(self, theta: Array, refresh_metric: bool) -> GradientState:
        """Estimate the data's density at `theta`, and differentiate there."""
        problem = self.problem
        # The set of nodes is discontinuous in theta, so it is fixed after three short steps.
        self.short_step_count = 0 if refresh_metric else self.short_step_count + 1
        if self.short_step_count < 3 or not (
            problem.family.discrete or problem.family.component_count
        ):
            self.grid = self.build_grid(theta)
            y = problem.y[None]
            blocks = map_blocks(lambda rows: self.grid.compute_positions(y[:, rows]), y.size)
            self.positions = np.concatenate(blocks, axis=1)
            self.histogram = self.grid.compute_histogram(self.positions, problem.counts[None])
            self.coefficient = self.grid.compute_coefficients(
                self.histogram, problem.observation_count
            )
        state = super().compute_gradient(theta, refresh_metric)
        exceeds_limit = np.abs(theta[0] - self.start)[1:2] > _MAX_LOG_DISPERSION_CHANGE
        is_degenerate = (
            bool(exceeds_limit.any())
            and problem.family.has_linear_predictor
            and not problem.family.discrete
        )
        return (
            state._replace(natural_gradient=np.full(theta.shape, np.nan))
            if is_degenerate
            else state
        )
