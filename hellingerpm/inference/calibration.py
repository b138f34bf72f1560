"""The curvature adjustment, which calibrates a pseudo-likelihood to a sandwich covariance.

The pseudo-likelihood is evaluated at ``center + C (theta - center)``, with C such that its
curvature is the inverse of the target covariance, after Chandler and Bate. The priors are
evaluated at `theta` itself. docs/posterior.md defines the target.
"""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pytensor.tensor import TensorVariable
from scipy.linalg import polar
from scipy.special import stdtrit

from hellingerpm.numerics.compilation import Array

# The inputs of `adjust_parameters`, by name.
type CurvatureAdjustment = dict[str, Array]

# The smallest ratio of the target variance to the model's, in any direction. A sandwich from few
# clusters is singular, and would otherwise override every prior.
_MIN_VARIANCE_RATIO = 0.25
# The smallest ratio of a measured curvature to the expected one, as for the sandwich's bread.
_MIN_CURVATURE_RATIO = 0.25
# The fewest degrees of freedom of the tails; with fewer, the fourth moment is infinite.
_MIN_TAIL_DEGREES_OF_FREEDOM = 5.0
# Intervals at this upper probability match those of the t distribution.
_MATCHED_PROBABILITY = 0.975
# The variance of the true log variance ratio where the sandwich agrees with the model, and the
# degrees of freedom at which a sample's sandwich has half weight. Both were chosen for the width on
# clean normal data and the coverage under unequal variances; see benchmarks/posterior.py.
_LOG_RATIO_PRIOR_VARIANCE = 0.05
_HALF_WEIGHT_DEGREES_OF_FREEDOM = 20.0


def build_identity_adjustment(dimension: int) -> CurvatureAdjustment:
    """Return the adjustment that leaves the parameters unchanged."""
    return _pack_adjustment(np.zeros(dimension), np.eye(dimension), np.eye(dimension), 0.0)


def compute_gradient_differences(gradient: Callable[[Array], Array], dimension: int) -> Array:
    """Return minus the Hessian at zero, by central differences of `gradient` with unit steps."""
    curvature = np.array([(gradient(-axis) - gradient(axis)) / 2 for axis in np.eye(dimension)])
    return (curvature + curvature.T) / 2


def compute_model_factor(gradient: Callable[[Array], Array], factor: Array) -> Array:
    """Return a square root of the inverse curvature of a log pseudo-likelihood.

    `factor` is an approximation of the result. ``gradient(whitened)`` is the gradient, with respect
    to `whitened`, of the unadjusted log pseudo-likelihood at ``center + factor @ whitened``.
    """
    curvature = compute_gradient_differences(gradient, len(factor))
    if not np.isfinite(curvature).all():
        return factor
    eigenvalues, eigenvectors = np.linalg.eigh(curvature)
    return factor @ eigenvectors / np.sqrt(np.maximum(eigenvalues, _MIN_CURVATURE_RATIO))


def compute_curvature_adjustment(
    center: Array,
    model_factor: Array,
    covariance: Array,
    degrees_of_freedom: Array | float,
    model_degrees_of_freedom: float = np.inf,
    jacobian: Array | None = None,
    is_identified: Array | None = None,
    shrink: bool = True,
) -> CurvatureAdjustment:
    """Return the adjustment that gives a pseudo-likelihood the uncertainty of a sandwich.

    Parameters
    ----------
    center
        The point estimate, in unconstrained coordinates.
    model_factor
        A square root of the inverse curvature of the log pseudo-likelihood, without the priors.
    covariance
        The sandwich covariance of `center`, without the priors.
    degrees_of_freedom
        Those of the sandwich, for all reported parameters or for each.
    model_degrees_of_freedom
        Those that the unadjusted posterior already has, by integrating over a dispersion.
    jacobian
        The derivative of the reported parameters at `center`, if they are other coordinates.
    is_identified
        False for the reported parameters that have no usable sandwich, such as separated
        coefficients. They keep their distribution given the others.
    shrink
        Whether to shrink the sandwich toward the model. Pass False if the user has declared
        clusters, autocorrelation or sampling weights, since the model is then known to be wrong.
    """
    dimension = center.size
    # Rotate the whitened coordinates so that each is closest to one reported parameter.
    loadings = model_factor if jacobian is None else jacobian @ model_factor
    loadings = loadings / np.abs(loadings).max(axis=1, keepdims=True)
    loadings /= np.linalg.norm(loadings, axis=1, keepdims=True)
    rotation = polar(loadings)[0]
    model_factor, loadings = model_factor @ rotation.T, loadings @ rotation.T
    whitener = np.linalg.inv(model_factor)
    ratio = whitener @ covariance @ whitener.T
    if not np.isfinite(ratio).all():
        return build_identity_adjustment(dimension)

    inverse_degrees = 1 / np.broadcast_to(degrees_of_freedom, dimension)
    if is_identified is not None and not is_identified.all():
        basis = np.linalg.qr(loadings[is_identified].T)[0]
        ratio = np.eye(dimension) + basis @ (basis.T @ ratio @ basis - basis.T @ basis) @ basis.T
        inverse_degrees = inverse_degrees * is_identified
    weights = np.ones(dimension)
    if shrink:
        weights = _compute_sandwich_weights(np.vecdot(loadings @ ratio, loadings), inverse_degrees)
    ratio = np.diag(1 - weights) + ratio * np.sqrt(np.outer(weights, weights))

    # The tails take the degrees of freedom that all parameters share, and scale factors the rest.
    model_inverse = 1 / model_degrees_of_freedom
    excess = weights * np.maximum(inverse_degrees - model_inverse, 0.0)
    inverse_tail_degrees = min(excess.min(), 1 / _MIN_TAIL_DEGREES_OF_FREEDOM)
    inflation = _compute_t_quantile(model_inverse + excess) / _compute_t_quantile(
        model_inverse + inverse_tail_degrees
    )
    ratio *= np.outer(inflation, inflation)
    eigenvalues, eigenvectors = np.linalg.eigh(ratio)
    inverse_root = (
        eigenvectors / np.sqrt(np.maximum(eigenvalues, _MIN_VARIANCE_RATIO))
    ) @ eigenvectors.T
    return _pack_adjustment(center, inverse_root @ whitener, model_factor, inverse_tail_degrees)


def _compute_sandwich_weights(variance_ratios: Array, inverse_degrees: Array) -> Array:
    """Return each parameter's weight on the sandwich; the rest of the weight is on the model.

    The log of a variance ratio has the sampling variance ``2 * inverse_degrees``. The first factor
    is its empirical Bayes weight. The second vanishes in very small samples, where a large ratio
    says more about the shape of the pseudo-likelihood than about the noise.
    """
    signal = _LOG_RATIO_PRIOR_VARIANCE + np.log(variance_ratios.clip(_MIN_VARIANCE_RATIO)) ** 2
    sample_size_factor = 1 / (1 + (_HALF_WEIGHT_DEGREES_OF_FREEDOM * inverse_degrees.min()) ** 2)
    return signal / (signal + 2 * inverse_degrees) * sample_size_factor


def _compute_t_quantile(inverse_degrees: Array | float) -> Array:
    return stdtrit(1 / np.maximum(inverse_degrees, 1e-10), _MATCHED_PROBABILITY)


def _pack_adjustment(
    center: Array, whitener: Array, model_factor: Array, inverse_tail_degrees: float
) -> CurvatureAdjustment:
    return {
        "adjustment_center": center,
        "adjustment_whitener": whitener,
        "adjustment_factor": model_factor,
        "inverse_tail_degrees": np.array(inverse_tail_degrees),
    }


def adjust_parameters(theta: Any, adjustment: Mapping[str, Any]) -> Any:
    """Return the point at which to evaluate the pseudo-likelihood, along the last axis.

    `theta` is an array or a tensor. After the linear map, a radial contraction turns a normal
    log-likelihood into that of a multivariate t distribution.
    """
    backend: Any = pt if isinstance(theta, TensorVariable) else np
    center, inverse_degrees = adjustment["adjustment_center"], adjustment["inverse_tail_degrees"]
    whitened = _multiply_matrix(adjustment["adjustment_whitener"], theta - center)
    # The offset avoids 0 / 0, and keeps the gradient accurate.
    scaled_radius = inverse_degrees * (whitened**2).sum(axis=-1, keepdims=True) + 1e-9
    contraction = backend.sqrt(
        (1 + inverse_degrees * center.shape[0]) * backend.log1p(scaled_radius) / scaled_radius
    )
    return center + _multiply_matrix(adjustment["adjustment_factor"], whitened * contraction)


def adjust_precision(precision: Array, adjustment: CurvatureAdjustment) -> Array:
    """Return ``C.T @ precision @ C``, for the matrix C of the adjustment's linear part."""
    matrix = adjustment["adjustment_factor"] @ adjustment["adjustment_whitener"]
    return matrix.T @ precision @ matrix


def _multiply_matrix(matrix: Any, vectors: Any) -> Any:
    # In a graph, an elementwise product compiles faster than a BLAS call.
    return (matrix * vectors).sum(axis=1) if vectors.ndim == 1 else vectors @ matrix.T
