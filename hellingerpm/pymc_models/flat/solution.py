"""The result of a flat fit, with its secondary mode and bootstrap refits."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from hellingerpm.estimation.optimizer import OptimizerOptions, OptimizerResult, maximize_objective
from hellingerpm.estimation.options import REFIT_TOL
from hellingerpm.inference.solution import (
    OUTLIER_WEIGHT,
    SECONDARY_MODE_AFFINITY_RATIO,
    SecondaryMode,
)
from hellingerpm.numerics.compilation import Array
from hellingerpm.pymc_models.fitting.objective import WeightedPosteriorObjective
from hellingerpm.pymc_models.fitting.problem import ModelProblem
from hellingerpm.pymc_models.fitting.solution import HIGH_LEVERAGE, ModelSolution
from hellingerpm.pymc_models.graph.potentials import find_likelihood_potentials
from hellingerpm.pymc_models.starts.search import find_initial_estimates

_REFIT_OPTIONS = OptimizerOptions(tol=REFIT_TOL, max_iter=80)


@dataclass(eq=False, kw_only=True)
class FlatSolution(ModelSolution):
    """A root of the weighted estimating equation, plus `bias_correction`.

    Attributes
    ----------
    uninformed_names
        The free variables in which the likelihood has a zero gradient.
    has_sandwich
        Whether the covariance is a sandwich, and not model-based.
    """

    use_priors: bool
    bias_correction: Array
    uninformed_names: list[str]
    has_sandwich: bool

    def find_secondary_mode(self) -> SecondaryMode | None:
        """Return a maximum that fits the rejected rows, if its affinity is nearly as high."""
        if self._secondary_result is None:
            return None
        values = self.parsed.compute_reported(self._secondary_result.theta + self.bias_correction)
        return SecondaryMode(values[0], float(self._secondary_result.affinity[0]))

    @cached_property
    def _secondary_result(self) -> OptimizerResult | None:
        problem = self.parsed.build_problem()
        is_possible = np.isfinite(problem.compute_logp(self.optimizer_result.theta)[0])
        is_eligible = (self.compute_weights() < OUTLIER_WEIGHT) & is_possible & ~problem.is_tied
        if self.exact_fit or any(
            is_eligible[index].sum() < max(rows.size / 4, self.theta.size + 2)
            for _, rows, index in problem.segments
        ):
            return None
        with np.errstate(all="ignore"):
            candidates = self.parsed.candidate_points
            start = find_initial_estimates(problem, candidates, is_eligible).high_breakdown
            objective = self.build_objective(problem, self.counts[None])
            result = maximize_objective(objective, start, _REFIT_OPTIONS)
        is_distinct = objective.weights[0] @ self.row_weights < self.row_weights.sum() / 2
        is_close = result.affinity[0] >= SECONDARY_MODE_AFFINITY_RATIO * self.compute_affinity()
        is_valid = result.converged[0] and not objective.is_exact_fit[0]
        return result if is_distinct and is_close and is_valid else None

    def list_notes(self) -> list[str]:
        """Return sentences for the summary, also on exact fits and uninformed variables."""
        if self.exact_fit:
            accepted_count = (self.row_weights >= OUTLIER_WEIGHT).sum()
            return [f"This is an exact fit: {accepted_count} of {self.counts.size} rows lie on it."]
        notes = super().list_notes() + [
            f"{(v.data == v.tie[0]).sum():,} values of {v.name!r} equal {v.tie[0]:g}. If that is a "
            "limit of the measurement, use pm.Censored; for true zeros, a hurdle distribution."
            for v in self.parsed.observed
            if v.tie[1]
        ]
        notes += [
            f"The potential {potential.name!r} is part of the likelihood, but has no robustness "
            "weights. If it holds data that may be wrong, make them an observed variable."
            for potential in find_likelihood_potentials(self.parsed.model)
        ]
        return notes + [
            f"The likelihood has a zero gradient in {name!r}, as with a step function, so its "
            "standard error is its prior's and a bootstrap does not vary it. Use its posterior."
            for name in self.uninformed_names
            if self.converged
        ]

    def compute_bootstrap_residuals(self) -> tuple[Array, Array]:
        """Return the bounds of the rows' quantile residuals."""
        problem, theta = self.parsed.build_problem(), self.optimizer_result.theta
        return problem.compute_quantile_residuals(theta, problem.compute_logp(theta))

    def refit_weighted(self, counts: Array) -> Array:
        """Refit from this maximum, with each row of `counts` as the rows' frequencies."""
        if self.row_weights.sum() - self.leverages.sum() < 1:
            raise ValueError("The model has too few rows to resample. Use kind='parametric'.")
        # The effect of a small group with no resampled row would otherwise revert to its prior.
        counts = np.maximum(counts, 0.02 * (self.leverages > HIGH_LEVERAGE))
        problem = self.parsed.build_problem(self.use_priors)
        return self._refit(problem, counts * self.inlier_weights, self._secondary_result)

    def refit_simulated(self, kind: str, rng: np.random.Generator, size: int) -> Array:
        """Refit from this maximum to `size` sets of simulated responses."""
        problem = self.parsed.build_problem(self.use_priors)
        residuals = self.simulate_residuals(kind, rng, size)
        y = problem.compute_quantiles(np.repeat(self.theta, size, axis=0), residuals)
        return self._refit(replace(problem, y=y), self.inlier_weights * np.ones(y.shape))

    def _refit(
        self, problem: ModelProblem, counts: Array, secondary: OptimizerResult | None = None
    ) -> Array:
        """Refit from this maximum and from the `secondary` one, and keep the higher affinity."""
        values = np.full((len(counts), self.values.size), np.nan)
        best_affinity = np.full(len(counts), -1.0)
        for origin in filter(None, (self.optimizer_result, secondary)):
            objective = self.build_objective(problem, counts)
            start = np.repeat(origin.theta, len(counts), axis=0)
            result = maximize_objective(objective, start, _REFIT_OPTIONS)
            is_better = result.converged & ~(result.affinity <= best_affinity)
            if is_better.any():
                theta = result.theta[is_better] + self.bias_correction
                values[is_better] = self.parsed.compute_reported(theta)
                best_affinity[is_better] = result.affinity[is_better]
        return values

    def build_objective(self, problem: ModelProblem, counts: Array) -> WeightedPosteriorObjective:
        """Return the objective of `problem` under this fit's weight function."""
        block = self.parsed.get_block(self.optimizer_result.theta)
        return WeightedPosteriorObjective(problem, block, self.weight_function, counts)
