"""The fit of a linear model with absorbed factors, and its sandwich covariance."""

from functools import cached_property

import numpy as np
from scipy.linalg import block_diag

from hellingerpm.absorbed.objective import AbsorbedObjective
from hellingerpm.absorbed.problem import AbsorbedProblem, find_absorbed_start
from hellingerpm.estimation.kde import compute_default_bandwidth
from hellingerpm.estimation.optimizer import OptimizerOptions, OptimizerResult, maximize_objective
from hellingerpm.estimation.pooled_density import build_pooled_density
from hellingerpm.inference.dependence import RowDependence
from hellingerpm.inference.sandwich import RowTerms, SandwichEstimate, compute_sandwich
from hellingerpm.numerics.compilation import Array
from hellingerpm.numerics.least_squares import compute_blocked_grams, solve_least_squares
from hellingerpm.regression.solutions.pooled import compute_dispersion_bias
from hellingerpm.results.point_estimates import PointSolution

LIMITATION = (
    "A model with absorb= has a fit with standard errors, tests and predictions, but no posterior, "
    "bootstrap, refits or marginal effects. For those, write the factor as C(g) or as (1 | g)."
)
# In working units, a smaller initial scale is floating-point error.
_MIN_SCALE = 1e-10
# The step of the central difference in the log scale.
_LOG_SCALE_STEP = 0.05


class AbsorbedSolution(PointSolution):
    """The slopes, the scale and the effects."""

    def __init__(
        self, objective: AbsorbedObjective, result: OptimizerResult, dependence: RowDependence
    ) -> None:
        self.objective, self.problem, self.dependence = objective, objective.problem, dependence
        self.beta, self.scale = result.theta[0, :-1], np.exp(result.theta[0, -1])
        self.counts = np.ones(self.problem.y.size)
        self.residual_count = float(objective.weights @ objective.freedom)
        density = objective.density
        self.bandwidth = 1.0 if density is None else density.bandwidth
        biases = compute_dispersion_bias(self.residual_count, self.beta.size, self.bandwidth)
        self.variance_inflation = np.exp(biases[1] if density is None else biases[0])
        values = np.r_[self.problem.basis @ self.beta, self.scale * self.variance_inflation**0.5]
        super().__init__(self.problem.response_scale * values, result, LIMITATION)

    def compute_weights(self) -> Array:
        """Return each row's weight, which is 1 for a row that is alone in its level."""
        return self.objective.weights

    def compute_fitted(self) -> Array:
        """Return each row's expected response."""
        return self.predict_means(
            self.problem.columns, self.problem.factors.expand(self.objective.effects)
        )

    def predict_means(self, columns: Array, effect_sums: Array) -> Array:
        """Return the expected responses of demeaned working columns and their working effects."""
        problem = self.problem
        return problem.response_shift + problem.response_scale * (self.beta @ columns + effect_sums)

    def compute_residuals(self) -> Array:
        """Return each row's response minus its expected response."""
        return self.problem.response_scale * self.objective.residuals

    def compute_effects(self) -> Array:
        """Return the effects in the data's units. Each factor's but the first's average zero."""
        problem, (first, *others) = self.problem, self.problem.factors.indices
        effects = problem.response_scale * (
            self.objective.effects - self.beta @ problem.column_effects
        )
        intercept = problem.response_shift
        for indices in others:
            own = effects[indices.min() : indices.max() + 1]
            intercept += own.mean()
            own -= own.mean()
        effects[: first.max() + 1] += intercept
        return effects

    def compute_covariance(self) -> Array:
        """Return the covariance of the slopes and the scale."""
        jacobian = block_diag(self.problem.response_scale * self.problem.basis, self.values[-1])
        return jacobian @ self.sandwich.covariance @ jacobian.T

    def compute_degrees_of_freedom(self) -> Array | float:
        """Return Satterthwaite's degrees of freedom, at most those of the residuals."""
        if not self.converged:
            return np.inf
        return self.sandwich.degrees_of_freedom.clip(
            1, max(self.residual_count - self.beta.size, 1)
        )

    @cached_property
    def sandwich(self) -> SandwichEstimate:
        """The covariance of the working slopes and the log scale, on the demeaned design."""
        objective, columns = self.objective, self.problem.columns / self.scale
        scores, spacing = objective.studentize(self.scale).clip(-1e100, 1e100), self.bandwidth / 2

        def compute_psi(z: Array) -> Array:
            return objective.look_up_weights(z)[0] * z

        def compute_scale_psi(z: Array) -> Array:
            return objective.look_up_weights(z)[1] * (z**2 - 1)

        slopes = (compute_psi(scores + spacing) - compute_psi(scores - spacing)) / (2 * spacing)
        wide, narrow = (compute_scale_psi(scores * np.exp(k * _LOG_SCALE_STEP)) for k in (1, -1))
        weights = objective.weights * objective.counts
        information, bread = compute_blocked_grams(columns, np.array([weights, slopes]))
        # A level's residuals are dependent, and hold 1 - h degrees of freedom each.
        scale_scores = compute_scale_psi(scores) * objective.freedom
        if not self.dependence.clusters:
            scale_scores *= objective.inflation
        terms = RowTerms(
            scores=np.vstack(
                [columns * (compute_psi(scores) * self._compute_nesting()), scale_scores]
            ),
            roots=(columns * np.sqrt(weights))[None],
            weights=weights,
            counts=self.counts,
            bread=block_diag(bread, (wide - narrow) @ objective.freedom / (2 * _LOG_SCALE_STEP)),
            slopes=slopes / np.maximum(weights, 1e-200),
            variances=self.variance_inflation,
        )
        return compute_sandwich(
            terms,
            block_diag(information, 2 * self.residual_count),
            block_diag(self.problem.basis, 1.0),
            self.dependence,
        )

    def _compute_nesting(self) -> Array:
        """Return the factor that undoes the studentization for levels that lie in one cluster.

        Fitting such a level's effect does not change the cluster's sum of scores.
        """
        leverages, totals = np.zeros(self.counts.size), np.maximum(self.objective.totals, 2.0)
        for indices in self.problem.factors.indices:
            is_split = np.ones(totals.size, dtype=bool)
            for clusters in self.dependence.clusters:
                level_clusters = np.zeros(totals.size, dtype=int)
                level_clusters[indices] = clusters
                is_split &= (
                    np.bincount(indices, clusters != level_clusters[indices], totals.size) > 0
                )
            leverages += (~is_split / totals)[indices]
        return 1 / np.sqrt(1 + leverages * self.objective.inflation**2)


def fit_absorbed(
    problem: AbsorbedProblem, is_robust: bool, options: OptimizerOptions, dependence: RowDependence
) -> AbsorbedSolution:
    """Fit by Hellinger weights, or by least squares."""
    column_count, factors = len(problem.columns), problem.factors
    if is_robust:
        beta, scale, effects = find_absorbed_start(problem)
        if scale < _MIN_SCALE:
            raise ValueError(
                "Most rows of each level lie exactly on the fit, as binary responses do, so the "
                'robust scale is zero. Use method="mle".'
            )
        row_count = factors.informative.sum()
        bandwidth = compute_default_bandwidth(problem.y.size - factors.level_count - column_count)
        density = build_pooled_density(row_count, column_count, bandwidth)
        objective = AbsorbedObjective(problem, density, effects)
    else:
        problem = problem.demean(np.ones(problem.y.size))
        beta = solve_least_squares(problem.columns, problem.y[None], np.ones((1, problem.y.size)))[
            0
        ]
        scale, objective = 1.0, AbsorbedObjective(problem, None, np.zeros(factors.level_count))
    theta = np.r_[beta, np.log(scale)]
    with np.errstate(all="ignore"):
        objective.update_rows(theta)
        objective.demean(beta)
        result = maximize_objective(objective, theta[None], options)
        objective.demean(result.theta[0, :-1])
    return AbsorbedSolution(objective, result, dependence)
