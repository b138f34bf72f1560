"""The rows' contributions to the sandwich, for regressions that solve a weighted sum of scores."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
from scipy.linalg import block_diag

from hellingerpm.inference.sandwich import (
    RowTerms,
    SandwichEstimate,
    compute_influence_sandwich,
    compute_sandwich,
)
from hellingerpm.numerics.compilation import Array
from hellingerpm.numerics.linalg import apply_weights
from hellingerpm.numerics.order_statistics import NORMAL_MAD
from hellingerpm.regression.objectives.barrier import compute_barrier
from hellingerpm.regression.objectives.row_objective import compute_fisher_matrix
from hellingerpm.regression.problem import RegressionProblem

# Returns each row's coefficient weight and nuisance weight from a point and its logp.
type WeightFunction = Callable[[Sequence[Array], Array], tuple[Array, Array]]
# Applies a function to the problem and the weight function of each block of rows.
type ProblemMapper = Callable[[Callable[[RegressionProblem, WeightFunction], Any]], list]


def compute_score_sandwich(
    problem: RegressionProblem,
    theta: Array,
    weight_function: WeightFunction,
    spacing: float,
    inflation: Array | float = 1.0,
) -> SandwichEstimate:
    """Return the sandwich covariance from the weighted scores and their finite differences.

    For a stack of problems, `theta` and the results have a leading axis.

    Parameters
    ----------
    spacing
        Half the width of the central differences, in quantile-residual units.
    inflation
        Multiplies the model's variance at `theta`.
    """
    with np.errstate(all="ignore"):
        return compute_blocked_sandwich(
            problem,
            theta,
            lambda function: [function(problem, weight_function)],
            spacing,
            inflation,
        )


def compute_blocked_sandwich(
    problem: RegressionProblem,
    theta: Array,
    map_blocks: ProblemMapper,
    spacing: float,
    inflation: Array | float,
) -> SandwichEstimate:
    """Compute `compute_score_sandwich` by blocks of rows."""
    build_terms = partial(_build_row_terms, theta, spacing, inflation)
    parameter_count = theta.shape[-1]
    ridge = np.zeros((parameter_count, parameter_count))
    if problem.family.nuisance_precisions:
        ridge = np.diag(compute_barrier(problem, theta[None])[2][0])
    covariance, degrees_of_freedom = compute_sandwich(
        lambda function: map_blocks(lambda *block: function(build_terms(*block))),
        np.sum(map_blocks(partial(_compute_information, theta)), axis=0) + ridge,
        build_parameter_contrasts(problem, parameter_count),
        problem.dependence,
        has_known_dispersion=not problem.family.nuisance and bool(inflation == 1),
        prior_precision=ridge,
    )
    if problem.family.has_free_scale and not problem.dependence.clusters:
        # With few rows per coefficient, a fit sometimes follows a chance subset with a small scale.
        # This factor lengthens the t distribution's tails to match (benchmarks/uncertainty.py).
        coefficient_df = degrees_of_freedom[..., : problem.column_count]
        factor = 1 - problem.column_count / problem.observation_count
        np.maximum(factor * coefficient_df, 1.0, out=coefficient_df)
    if problem.dispersion is not None:
        # Satterthwaite's approximation from the design: a few rows may decide such a coefficient.
        columns, entries = problem.dispersion.columns, problem.coordinate_designs[1][0]
        loadings = problem.dispersion.basis @ np.linalg.solve(
            columns * problem.counts @ columns.T, columns
        )
        terms = np.square(loadings / np.abs(loadings).max(axis=1, keepdims=True))
        effective_counts = (terms @ problem.counts) ** 2 / (terms**2 @ problem.counts)
        degrees_of_freedom[entries] = np.minimum(degrees_of_freedom[entries], effective_counts)
    return SandwichEstimate(covariance, degrees_of_freedom)


def requires_sandwich(problem: RegressionProblem) -> bool:
    """Return whether dependence or sampling weights invalidate a model-based covariance."""
    return problem.dependence.is_specified or problem.has_sampling_weights


def compute_row_sandwich(problem: RegressionProblem, influence: Array) -> SandwichEstimate:
    """Return the covariance of estimates with this `influence`, of shape (parameters, rows)."""
    return compute_influence_sandwich(
        influence,
        np.ones(problem.y.size),
        problem.counts,
        problem.dependence,
        problem.sampling_weights,
    )


def compute_mad_influence(problem: RegressionProblem, residuals: Array, variance: float) -> Array:
    """Return each row's influence on a median-like log scale of this variance under independence.

    `residuals` are divided by that scale.
    """
    is_large = np.abs(residuals) > NORMAL_MAD
    centered = is_large - is_large @ problem.counts / problem.observation_count
    return centered * np.sqrt(variance / (centered**2 @ problem.counts + 1e-300))


def build_parameter_contrasts(problem: RegressionProblem, parameter_count: int) -> Array:
    """Return the direction of each reported coefficient and nuisance parameter in `theta`."""
    bases = [design.basis for design in (problem.design, problem.dispersion) if design is not None]
    return block_diag(*bases, np.eye(parameter_count - sum(basis.shape[-1] for basis in bases)))


def _compute_information(
    theta: Array, problem: RegressionProblem, weight_function: WeightFunction
) -> Array:
    point = problem.compute_point(np.atleast_2d(theta))
    logp, *scores = problem.family.compute_logp_and_scores(np.atleast_2d(problem.y), point)
    total_weights = weight_function(point, logp)[0] * problem.counts
    return compute_fisher_matrix(problem, point, scores, total_weights).reshape(*theta.shape, -1)


def _build_row_terms(
    theta: Array,
    spacing: float,
    inflation: Array | float,
    problem: RegressionProblem,
    weight_function: WeightFunction,
) -> RowTerms:
    family, columns = problem.family, problem.columns
    y, point = np.atleast_2d(problem.y), problem.compute_point(np.atleast_2d(theta))

    def compute_weighted_scores(trial_point: Sequence[Array]) -> tuple[Array, Array]:
        logp, *scores = family.compute_logp_and_scores(y, trial_point)
        coefficient_weights, nuisance_weights = weight_function(trial_point, logp)
        factors = [coefficient_weights] + [nuisance_weights] * len(scores)
        products = np.reshape(list(map(apply_weights, factors, scores)), (-1, *problem.y.shape))
        return products, coefficient_weights.reshape(problem.y.shape)

    psi, weights = compute_weighted_scores(point)
    has_weight = weights > 0
    information = np.where(
        has_weight, family.compute_information(point).reshape(weights.shape), 1.0
    )
    weighted_information = weights * information

    derivatives = np.empty((len(psi), *psi.shape))
    eta_step = spacing / np.sqrt(information)
    # A larger step in a dispersion would shift extreme residuals by more than the bandwidth.
    nuisance_steps = [min(0.05, spacing / 2)] * (len(psi) - 1)
    steps = [eta_step if family.location_scale else np.minimum(eta_step, 0.25), *nuisance_steps]
    if family.nuisance_precisions:
        # Coordinates that need a ridge are nearly collinear, which amplifies the truncation error.
        steps = [step / 10 for step in steps]
    for k, step in enumerate(steps):
        perturbed = [[*point[:k], point[k] + sign * step, *point[k + 1 :]] for sign in (-1, 1)]
        derivatives[:, k] = (
            compute_weighted_scores(perturbed[0])[0] - compute_weighted_scores(perturbed[1])[0]
        ) / (2 * step)
    derivatives = np.where(has_weight, derivatives, 0.0)
    return RowTerms(
        scores=problem.expand_scores(list(psi)),
        roots=(columns * np.sqrt(weighted_information)[..., None, :])[..., None, :, :],
        weights=weights,
        counts=problem.counts,
        bread=problem.assemble_matrix(derivatives),
        slopes=(derivatives[0, 0] / np.maximum(weighted_information, 1e-200))[..., None, :],
        variances=inflation,
        sampling_weights=problem.sampling_weights,
    )
