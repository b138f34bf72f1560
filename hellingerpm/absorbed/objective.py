"""The pooled estimating equation with absorbed effects, for `maximize_objective`."""

from typing import Self

import numpy as np

from hellingerpm.absorbed.problem import AbsorbedProblem
from hellingerpm.estimation.optimizer import GradientState, compute_trust_radius
from hellingerpm.estimation.pooled_density import PooledDensity
from hellingerpm.numerics.compilation import Array
from hellingerpm.numerics.least_squares import compute_blocked_grams
from hellingerpm.numerics.linalg import factorize_cholesky_batch, solve_cholesky_batch

# The residual of a level's only accepted row has a variance of zero, which is raised to this.
_MIN_VARIANCE_FRACTION = 0.1
# The density ratio is unbounded where no row is, and an effect's update can move a row there.
_MAX_SCALE_WEIGHT = 2.0
# Each iteration refines the effects, so a rough solution of their equations suffices.
_EFFECT_TOLERANCE = 0.03


class AbsorbedObjective:
    """The slopes and the log scale are the parameters; each evaluation updates the effects.

    Rows are weighted by their studentized residuals; without a `density`, every weight is 1.

    Attributes
    ----------
    freedom
        Each residual's variance over sigma²: ``1 - 2 w / sum(w) + sum(w²) / sum(w)²``, with sums
        over the row's level. A studentized residual therefore does not depend on its own weight.
        For several factors, their terms are added.
    """

    def __init__(
        self, problem: AbsorbedProblem, density: PooledDensity | None, effects: Array
    ) -> None:
        self.problem, self.density, self.effects = problem, density, effects
        self.counts = problem.factors.informative
        self.trust_radius = compute_trust_radius(self.counts.sum())
        self._set_weights(np.ones(self.counts.size))
        self.affinity = np.full(1, np.nan)

    def update_rows(self, theta: Array) -> None:
        """Set the weights at one parameter vector, then refit the effects under those weights."""
        problem, factors = self.problem, self.problem.factors
        self.residuals = problem.y - theta[:-1] @ problem.columns - factors.expand(self.effects)
        if self.density is not None:
            scores = self.studentize(np.exp(theta[-1]))[None]
            # A level's only accepted row has a residual of zero, and no count in the density.
            counts = self.counts * np.minimum(self.freedom * self.inflation**2, 1.0)
            counts *= self.density.observation_count / counts.sum()
            self.table = self.density.compute_weight_table(scores, scores, counts[None])
            self.affinity = self.table.affinity
        weights, self.scale_weights = self.look_up_weights(self.studentize(np.exp(theta[-1])))
        self._set_weights(np.maximum(weights, 1 - self.counts))
        step = factors.fit_effects(self.residuals, self.weights, self.totals, _EFFECT_TOLERANCE)
        self.effects = self.effects + step
        self.residuals -= factors.expand(step)

    def demean(self, beta: Array) -> None:
        """Make the columns orthogonal to the levels under the current weights, at the same fit."""
        previous, self.problem = self.problem, self.problem.demean(self.weights)
        self.effects = self.effects + beta @ (self.problem.column_effects - previous.column_effects)

    def studentize(self, scale: float) -> Array:
        """Return the current residuals, divided by their standard deviations."""
        return self.residuals * self.inflation / scale

    def look_up_weights(self, scores: Array) -> tuple[Array, Array]:
        """Return the coefficient and scale weights of studentized residuals."""
        if self.density is None:
            return self.counts, self.counts
        points = scores[None]
        weights, scale_weights = self.density.compute_weights(self.table, points, points)
        return weights[0] * self.counts, np.minimum(
            scale_weights[0], _MAX_SCALE_WEIGHT
        ) * self.counts

    def compute_gradient(self, theta: Array, refresh_metric: bool) -> GradientState:
        """Return the gradient, and the step to the weighted least-squares estimates."""
        self.update_rows(theta[0])
        columns, precision = self.problem.columns, np.exp(-2 * theta[0, -1])
        if refresh_metric:
            self.cholesky_factor = compute_blocked_grams(columns, self.weights[None])
            factorize_cholesky_batch(self.cholesky_factor)
        sums = columns @ (self.weights * self.residuals)
        step = solve_cholesky_batch(self.cholesky_factor, sums[None])[0]
        freedom = self.scale_weights @ self.freedom
        sum_of_squares = self.scale_weights * self.residuals @ self.residuals
        scale_step = np.log(precision * sum_of_squares / freedom) / 2
        gradient = np.r_[precision * sums, 2 * freedom * scale_step]
        return GradientState(gradient[None], np.r_[step, scale_step][None], self.affinity)

    def compute_increase(self, theta: Array) -> Array:
        """Return 1: a step maximizes the weighted likelihood, so it needs no line search."""
        return np.ones(1)

    def select_batch(self, keep: Array) -> Self:
        """Return this objective, whose batch size is 1."""
        return self

    def _set_weights(self, weights: Array) -> None:
        factors = self.problem.factors
        self.weights, self.totals = weights, factors.sum_by_level(weights)
        inverse_totals = 1 / (self.totals + 1e-100)
        effect_variances = factors.sum_by_level(weights**2) * inverse_totals**2
        # Each factor after the first has one redundant level.
        redundancy = (len(factors.indices) - 1) / weights.sum()
        leverages = 2 * weights * factors.expand(inverse_totals) - factors.expand(effect_variances)
        self.freedom = (1 + redundancy - leverages).clip(0.0)
        self.inflation = 1 / np.sqrt(np.maximum(self.freedom, _MIN_VARIANCE_FRACTION))
