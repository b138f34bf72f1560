"""The result of a hierarchical fit, with its cluster and parametric bootstrap refits."""

from dataclasses import dataclass, replace
from math import prod

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import connected_components

from hellingerpm.estimation.optimizer import OptimizerOptions
from hellingerpm.families.links import apply_links
from hellingerpm.numerics.compilation import Array
from hellingerpm.pymc_models.fitting.factorization import Matrix
from hellingerpm.pymc_models.fitting.problem import ModelProblem
from hellingerpm.pymc_models.fitting.reweighting import LeaveOneOutReweighter
from hellingerpm.pymc_models.fitting.solution import ModelSolution
from hellingerpm.pymc_models.fitting.weights import CutoffWeights, compute_initial_weights
from hellingerpm.pymc_models.hierarchical.objective import (
    LaplaceObjective,
    ResamplingFrequencies,
    maximize_marginal,
    maximize_with_rounded_weights,
)

_REFIT_OPTIONS = OptimizerOptions(tol=0.03, max_iter=40)
_MIN_CLUSTER_COUNT = 5


@dataclass(eq=False, kw_only=True)
class HierarchicalSolution(ModelSolution):
    """The shared parameters' marginal mode, and the effects' conditional mode there.

    Attributes
    ----------
    shared_metric
        The `precision`, `covariance_factor` and `sensitivity` of the `LaplaceObjective`.
    effect_factor
        A factor of the effects' conditional covariance, with a row for every coordinate.
    """

    rounded_weights: Array
    shared_metric: tuple[Array, Array, Array]
    effect_factor: Matrix
    effect_prior_precision: Matrix
    leave_one_out_residuals: tuple[Array, Array]

    def compute_bootstrap_residuals(self) -> tuple[Array, Array]:
        """Return the bounds of the leave-one-out residuals."""
        return self.leave_one_out_residuals

    def refit_weighted(self, counts: Array) -> Array:
        """Resample clusters, each with the frequency that `counts` gives its first row.

        A cluster's effects do not depend on its frequency, so they are drawn from their conditional
        distribution instead.
        """
        first_rows, row_clusters, coordinate_clusters = self._find_clusters()
        results = np.full((len(counts), self.values.size), np.nan)
        for result, row_counts in zip(results, counts):
            frequencies = np.r_[row_counts[first_rows], 1.0]
            frequencies[:-1] /= max(frequencies[:-1].mean(), 1e-9)
            problem = self.parsed.build_problem()
            objective = self._build_objective(problem, self.theta, self.rounded_weights)
            objective.is_metric_fixed = True
            objective.frequencies = ResamplingFrequencies(
                frequencies[row_clusters], frequencies[coordinate_clusters]
            )
            if maximize_marginal(objective, _REFIT_OPTIONS).converged[0]:
                rng = np.random.default_rng(row_counts.view(np.uint32))
                noise = self.effect_factor @ rng.normal(size=self.effect_factor.shape[1])
                result[:] = self.parsed.compute_reported(objective.theta + noise)[0]
        return results

    def refit_simulated(self, kind: str, rng: np.random.Generator, size: int) -> Array:
        """Refit to new effects and responses, and return the estimate plus each refit's error."""
        parsed, problem = self.parsed, self.parsed.build_problem()
        redrawn = {variable.name: "prior" for variable in parsed.parameters.random_effects}
        values = parsed.compute_free_values(self.theta[0]) | redrawn
        draw_point = parsed.parameters.build_point_sampler(values)
        sizes = [prod(shape) for shape in parsed.reported_shapes.values()]
        links = np.repeat(list(parsed.interval_links.values()), sizes)
        results = np.full((size, self.values.size), np.nan)
        for result, residuals in zip(results, self.simulate_residuals(kind, rng, size)):
            true_point = draw_point(rng)[None]
            simulated = replace(problem, y=problem.compute_quantiles(true_point, residuals[None]))
            weights: Array | LeaveOneOutReweighter = np.ones(simulated.y.shape)
            if self.weight_function is not None:
                initial = compute_initial_weights(simulated, true_point, CutoffWeights(3.0))
                weights = LeaveOneOutReweighter(self.weight_function, initial)
            objective = self._build_objective(simulated, true_point, weights)
            if maximize_with_rounded_weights(objective, _REFIT_OPTIONS)[0].converged[0]:
                points = np.vstack([self.theta, objective.theta, true_point])
                fit, refit, truth = apply_links(links, "forward", parsed.compute_reported(points))
                result[:] = apply_links(links, "inverse", fit + refit - truth)
        return results

    def _build_objective(
        self, problem: ModelProblem, theta: Array, weights: Array | LeaveOneOutReweighter
    ) -> LaplaceObjective:
        objective = LaplaceObjective(problem, self.parsed.get_block(self.theta), theta, weights)
        objective.precision, objective.covariance_factor, objective.sensitivity = self.shared_metric
        return objective

    def _find_clusters(self) -> tuple[Array, Array, Array]:
        """Return the connected components of the graph of rows and effects.

        The results are each component's first row, each row's component, and each coordinate's
        component, which is -1 for a coordinate in none.
        """
        block, row_count = self.parsed.get_block(self.theta), self.counts.size
        problem = self.parsed.build_problem()
        with np.errstate(all="ignore"):
            _, factors = problem.compute_scores_and_factors(self.theta, block.directions)
        jacobian = block.score_coloring.decompress(np.abs(factors).sum(axis=1))
        incidence, coupling = sparse.csr_array(jacobian != 0), self.effect_prior_precision != 0
        adjacency = sparse.block_array([[None, incidence], [incidence.T, coupling]])
        component_count, labels = connected_components(adjacency, directed=False)
        row_labels, effect_labels = labels[:row_count], labels[row_count:]
        used, first_rows, row_clusters = np.unique(
            row_labels, return_index=True, return_inverse=True
        )
        if np.intersect1d(used, effect_labels).size < _MIN_CLUSTER_COUNT:
            raise ValueError(
                "This bootstrap resamples whole groups, but the model's random effects do not "
                f"split the rows into {_MIN_CLUSTER_COUNT} or more independent ones. "
                "Use kind='parametric' or kind='residual'."
            )
        clusters, coordinate_clusters = np.full(component_count, -1), np.full(self.theta.size, -1)
        clusters[used] = np.arange(used.size)
        coordinate_clusters[block.indices] = clusters[effect_labels]
        return first_rows, row_clusters, coordinate_clusters
