"""The sandwich covariance of a linear M-estimator with an estimated or a known scale."""

from typing import NamedTuple

import numpy as np
from scipy.linalg import block_diag

from hellingerpm.inference.sandwich import RowTerms, SandwichEstimate, compute_sandwich
from hellingerpm.numerics.compilation import Array
from hellingerpm.numerics.linalg import compute_weighted_grams
from hellingerpm.regression.problem import RegressionProblem
from hellingerpm.regression.solutions.sandwich import build_parameter_contrasts
from hellingerpm.robust.losses import Loss

# Half the width of the central difference that smooths the derivative of psi, in scale units.
_DIFFERENCE_STEP = 0.1
# Clipping a standardized residual to this magnitude keeps its differences exact.
_MAX_RESIDUAL = 1e6
# A leverage or a weight above this is 1, to the tolerance of the iteration.
_UNIT_LEVERAGE = 0.998


class ScaleInfluence(NamedTuple):
    """Each row's influence on the log scale, and the log scale's variance for normal errors."""

    influence: Array
    model_variance: float


def compute_m_sandwich(
    problem: RegressionProblem,
    loss: Loss,
    residuals: Array,
    scale: float,
    scale_influence: ScaleInfluence | None,
    *,
    asymptotic: bool = False,
) -> SandwichEstimate:
    """Return the sandwich of both estimating equations (Croux, Dhaene and Hoorelbeke, 2003).

    `residuals` are divided by `scale`. `scale_influence` is None if the scale is known. If
    `asymptotic`, the covariance has no small-sample corrections.
    """
    columns, counts = problem.linearized[0] / scale, problem.counts
    residuals = residuals.clip(-_MAX_RESIDUAL, _MAX_RESIDUAL)
    weights = loss.weight(residuals)
    derivatives = (
        loss.psi(residuals + _DIFFERENCE_STEP) - loss.psi(residuals - _DIFFERENCE_STEP)
    ) / (2 * _DIFFERENCE_STEP)
    scores = columns * (weights * residuals)
    information, bread = compute_weighted_grams(columns, np.stack([weights, derivatives]) * counts)
    if scale_influence is not None:
        influence, precision = scale_influence.influence, 1 / scale_influence.model_variance
        scale_sensitivity = columns @ (derivatives * residuals * counts)
        scores = np.vstack([scores - np.outer(scale_sensitivity, influence), precision * influence])
        information, bread = block_diag(information, precision), block_diag(bread, precision)
    terms = RowTerms(
        scores=scores,
        roots=(columns * np.sqrt(weights))[None],
        weights=weights,
        counts=counts,
        bread=bread,
        slopes=derivatives / np.maximum(weights, 1e-200),
        sampling_weights=problem.sampling_weights,
    )
    estimate = compute_sandwich(
        terms,
        information,
        build_parameter_contrasts(problem, len(information)),
        problem.dependence,
        has_known_dispersion=scale_influence is None,
    )
    if asymptotic:
        return estimate._replace(covariance=_compute_asymptotic_covariance(terms))
    return estimate


def _compute_asymptotic_covariance(terms: RowTerms) -> Array:
    (roots,) = terms.roots
    leading = slice(len(roots))
    # The two blocks have different units, so one rank tolerance would discard the smaller.
    blocks = terms.bread[leading, leading], terms.bread[len(roots) :, len(roots) :]
    inverse_bread = block_diag(*(np.linalg.pinv(block, hermitian=True) for block in blocks))
    influence = inverse_bread @ terms.scores
    covariance = influence * terms.counts @ influence.T
    # A row with leverage 1 has a zero residual, so the model supplies its variance.
    directions = inverse_bread[leading, leading] @ roots
    is_interpolated = np.einsum("jr,jr->r", directions, roots) * terms.counts > _UNIT_LEVERAGE
    is_interpolated &= terms.weights > _UNIT_LEVERAGE
    directions = directions[:, is_interpolated]
    covariance[leading, leading] += directions * terms.counts[is_interpolated] @ directions.T
    return covariance
