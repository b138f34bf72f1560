"""The observed information, bias correction and sandwich covariance of a flat fit."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from hellingerpm.estimation.kde import compute_default_bandwidth
from hellingerpm.estimation.pooled_density import compute_scale_bias_weights
from hellingerpm.estimation.scale_bias import compute_log_variance_bias
from hellingerpm.families.quantile_residuals import interpolate_residuals
from hellingerpm.inference.dependence import RowDependence
from hellingerpm.inference.sandwich import RowTerms, SandwichEstimate, compute_sandwich
from hellingerpm.numerics.compilation import Array
from hellingerpm.pymc_models.fitting.factorization import factorize_sum, to_dense
from hellingerpm.pymc_models.fitting.objective import WeightedPosteriorObjective, weight_rows
from hellingerpm.pymc_models.fitting.weights import HellingerWeights, apply_rounding_ramp

# The step of the central differences, in standard errors.
_DIFFERENCE_STEP = 0.25
# The least ratio of the observed information to the expected one, in any direction.
_MIN_INFORMATION_RATIO = 0.02


class EstimatingEquation(NamedTuple):
    """The derivatives of a fit's weighted scores, in the coordinates u of ``theta + axes @ u``.

    In them the expected information plus the prior's precision is the identity. The dispersions
    come last, and the other axes leave them unchanged.

    Attributes
    ----------
    information
        The rows' weighted observed information. The expected one would ignore the censoring of
        the rows that happen to be uncensored.
    """

    axes: Array
    terms: RowTerms
    information: Array
    prior_precision: Array

    def compute_sandwich(
        self, dependence: RowDependence, is_overdispersed: bool, prior_weight: float = 1.0
    ) -> SandwichEstimate:
        """Return the sandwich covariance of u, and the degrees of freedom of `theta`."""
        prior_precision = prior_weight * self.prior_precision
        return compute_sandwich(
            self.terms,
            self.information + prior_precision,
            self.axes,
            dependence,
            has_known_dispersion=self.terms.roots.shape[1] == len(self.axes)
            and not is_overdispersed,
            prior_precision=prior_precision,
        )


def differentiate_equation(
    objective: WeightedPosteriorObjective, weight_derivatives: Array | None = None
) -> EstimatingEquation:
    """Return the `EstimatingEquation` at the current point of `objective`.

    `weight_derivatives` come from `differentiate_weights`; without them the weights are constant.
    """
    problem, theta, coloring = objective.problem, objective.theta, objective.block.score_coloring
    is_dispersion = problem.is_dispersion
    order, leading_count = np.argsort(is_dispersion, kind="stable"), int((~is_dispersion).sum())
    expected = to_dense(objective.compute_information()[0])
    metric = expected + to_dense(objective.prior_precisions[0])
    axes = to_dense(factorize_sum([metric[np.ix_(order, order)]]).inverse_factor)[order.argsort()]

    def project_scores(compressed: Array) -> Array:
        return (coloring.decompress(compressed) @ axes).T

    weights, scores = objective.total_weights[0], (objective.compute_score_matrix() @ axes).T
    roots = np.array(
        [
            project_scores(weight_rows(weights**0.5, f[None]))
            for f in objective.information_factors[0]
        ]
    )
    roots[~np.isfinite(roots)] = 0.0
    kinds = is_dispersion[order].astype(int)
    observed, bread = np.empty((2, len(axes), len(axes)))
    row_breads = np.zeros(weights.size)
    for k, axis in enumerate(axes.T):
        # A difference across a step is no derivative, so uninformed coordinates stay fixed.
        axis = axis * (expected.diagonal() > 0)
        points = theta + _DIFFERENCE_STEP * np.array([-axis, axis])
        compressed = problem.compute_scores(points, objective.block.directions)
        differences = weight_rows(1.0 * (weights > 0), compressed[:1] - compressed[1:])
        curvatures = np.nan_to_num(project_scores(differences), posinf=0, neginf=0)
        curvatures /= 2 * _DIFFERENCE_STEP
        observed[:, k] = curvatures @ weights
        derivatives = curvatures * weights
        if weight_derivatives is not None:
            shifts = _difference_residuals(objective, points) / (2 * _DIFFERENCE_STEP)
            means, weight_slopes = weight_derivatives[kinds[k]]
            derivatives = means[kinds] * curvatures - weight_slopes[kinds] * shifts * scores
        bread[:, k] = derivatives.sum(axis=1)
        row_breads += derivatives[k] * (k < leading_count)

    expected = axes.T @ expected @ axes
    prior_precision = _compute_matrix_power(np.eye(len(axes)) - expected, 1, 1e-12)
    # The roots are mapped so that their outer products sum to the observed information. The ridge
    # leaves them unchanged in the directions that only the prior identifies.
    ridge = 1e-6 * np.eye(len(axes))
    root, whitener = (_compute_matrix_power(expected + ridge, p, 1e-12) for p in (0.5, -0.5))
    ratio = whitener @ (observed + ridge) @ whitener
    rescaling = root @ _compute_matrix_power(ratio, 0.5, _MIN_INFORMATION_RATIO) @ whitener
    information = rescaling @ expected @ rescaling.T
    roots = _orthogonalize_roots((rescaling @ roots)[:, :leading_count])
    slopes = row_breads / np.maximum((roots**2).sum(axis=(0, 1)), 1e-200)
    weighted_scores = np.vstack(
        [scores[:leading_count] * weights, scores[leading_count:] * objective.dispersion_weights[0]]
    )
    terms = RowTerms(weighted_scores, roots, weights, np.ones(weights.size), bread, slopes)
    return EstimatingEquation(axes, terms, information, prior_precision)


def compute_observed_factor(equation: EstimatingEquation, prior_weight: float = 1.0) -> Array:
    """Return a factor of the inverse of the observed information plus the prior's precision."""
    precision = equation.information + prior_weight * equation.prior_precision
    return equation.axes @ _compute_matrix_power(precision, -0.5, 1e-12)


def compute_sandwich_factor(equation: EstimatingEquation, sandwich: SandwichEstimate) -> Array:
    """Return a factor of the covariance of `theta`."""
    return equation.axes @ _compute_matrix_power(sandwich.covariance, 0.5, 0.0)


def _orthogonalize_roots(roots: Array) -> Array:
    """Rotate each row's quadrature nodes to principal axes, so each has a leverage of its own."""
    rotations = np.linalg.eigh(np.einsum("mpr,npr->rmn", roots, roots))[1]
    return np.einsum("rmn,mpr->npr", rotations[:, :, -max(roots.shape[1], 1) :], roots)


def _compute_matrix_power(matrix: Array, power: float, min_eigenvalue: float) -> Array:
    eigenvalues, eigenvectors = np.linalg.eigh((matrix + matrix.T) / 2)
    return eigenvectors * np.maximum(eigenvalues, min_eigenvalue) ** power @ eigenvectors.T


def differentiate_weights(
    objective: WeightedPosteriorObjective, is_rounded: bool = False
) -> Array | None:
    """Return the Hellinger weights and their derivatives by the residual, by central differences.

    The axes are: a step of half a bandwidth or of 5% of the residual, for differences along a
    location or a dispersion; the mean or the derivative; capped or uncapped weights; the rows.
    """
    problem, weight_function, counts = (
        objective.problem,
        objective.weight_function,
        objective.counts,
    )
    if not isinstance(weight_function, HellingerWeights):
        return None
    result = np.zeros((2, 2, 2, counts.size))
    lower, upper = problem.compute_quantile_residuals(objective.theta, objective.logp)
    tables = weight_function.compute_tables(problem, lower, upper, counts)
    bandwidths = [d.bandwidth * s for (d, _), s in zip(tables, weight_function.residual_scales)]

    def compute_shifted(steps: Array) -> Array:
        shifted = lower + steps
        bounds = shifted, shifted if lower is upper else upper + steps
        ratios = weight_function.look_up_ratios(problem, tables, *bounds)
        ratios = apply_rounding_ramp(ratios) if is_rounded else ratios
        return np.vstack([np.minimum(ratios, 1.0), ratios]) * counts

    relative_steps = 0.05 * np.abs(interpolate_residuals(lower, upper)).clip(0.1, 10)
    for part, steps in zip(result, (problem.repeat_by_variable(bandwidths) / 2, relative_steps)):
        before, after = compute_shifted(-steps), compute_shifted(steps)
        part[:] = (before + after) / 2, (after - before) / (2 * steps)
    return result


def _difference_residuals(objective: WeightedPosteriorObjective, points: Array) -> Array:
    """Return the mean change of the finite bounds of each residual between two points."""
    problem = replace(objective.problem, y=np.repeat(objective.problem.y, 2, axis=0))
    bounds = problem.compute_quantile_residuals(points, problem.compute_logp(points))
    changes = np.array([after - before for before, after in bounds])
    is_finite = np.isfinite(changes)
    return np.where(is_finite, changes, 0.0).sum(axis=0) / np.maximum(is_finite.sum(axis=0), 1)


def compute_scale_correction(
    objective: WeightedPosteriorObjective, leverages: Array, bandwidth: float | None
) -> Array:
    """Return the step that corrects dispersions for fitted parameters and downweighted tails."""
    problem, block = objective.problem, objective.block
    is_dispersion = problem.is_dispersion
    residuals = interpolate_residuals(
        *problem.compute_quantile_residuals(objective.theta, objective.logp)
    )
    scores = np.zeros(objective.weighted_scores.shape[1:])
    for variable, rows, index in problem.segments:
        row_count = max(objective.weights[0, index].sum(), 2.0)
        parameter_count = np.clip(leverages[index].sum() - is_dispersion.sum(), 0, 0.75 * row_count)
        width = bandwidth or compute_default_bandwidth(rows.size - parameter_count)
        bias = compute_log_variance_bias(float(row_count), float(parameter_count), float(width))
        # Averaged over a rounding interval, the weights hardly fall in the tails.
        bias *= not variable.rounding_step
        bias += np.log(row_count / (row_count - parameter_count))
        if variable.is_selected:
            continue
        if variable.is_normal:
            nodes, node_weights = variable.hermite_rule
            multipliers = compute_scale_bias_weights(nodes, bias) * node_weights**0.5
            factors = objective.information_factors[0, : len(nodes), :, index]
            expected = (multipliers[:, None] * factors).sum(axis=0)
            scores[:, index] = weight_rows(objective.total_weights[0, index], expected)
        elif is_dispersion.any():
            multipliers = compute_scale_bias_weights(residuals[0, index], bias)
            scores[:, index] = multipliers * objective.weighted_scores[0, :, index]
    gradient = block.score_coloring.sum_rows(scores[None])[0]
    # A probability, such as a hurdle's, has no such bias.
    gradient *= (is_dispersion & (problem.parameters.links != "logodds")) | ~is_dispersion.any()
    limit = np.where(block.is_transformed, 0.5, np.inf)
    return objective.metrics[0].solve(gradient).clip(-limit, limit)
