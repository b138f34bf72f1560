"""A cubic Taylor polynomial of a log posterior, whose cost does not depend on the number of rows.

In whitened coordinates, its remainder for a regular model is of order ``dimension**2 / rows``.
"""

from collections.abc import Callable
from itertools import combinations
from typing import Any, NamedTuple

import numpy as np

from hellingerpm.numerics.compilation import Array

# With fewer nodes per squared dimension, a normal regression's remainder exceeds the tolerance at
# 4,000 draws, so the fit would be wasted.
_MIN_NODES_PER_SQUARED_DIMENSION = 100
_VALIDATION_POINT_COUNT = 10
# An error in the log density with standard deviation e shifts any posterior mean by at most about e
# posterior standard deviations. This bounds that shift, in Monte Carlo standard errors.
_MAX_BIAS = 0.5


class CubicSurrogate(NamedTuple):
    """The value and the first three derivatives of a log density at zero.

    Attributes
    ----------
    error
        An estimated upper bound on the posterior standard deviation of the remainder.
    """

    value: float
    gradient: Array
    hessian: Array
    third_derivative: Array
    error: float = np.nan

    def compute_logp_and_gradient(self, points: Array) -> tuple[Array, Array]:
        """Return the polynomial and its gradient at `points`, along their last axis."""
        linear = points @ self.hessian
        quadratic = np.matvec(np.tensordot(points, self.third_derivative, 1), points) / 2
        logp = self.value + np.vecdot(points, self.gradient + linear / 2 + quadratic / 3)
        return logp, self.gradient + linear + quadratic


def fit_cubic_surrogate(
    logp_and_gradient: Callable[[Array], Any],
    dimension: int,
    node_count: int,
    draw_count: int,
    rng: np.random.Generator,
) -> CubicSurrogate | None:
    """Return the polynomial, or None unless it is cheaper and accurate for `draw_count` draws."""
    if node_count < _MIN_NODES_PER_SQUARED_DIMENSION * dimension**2 or draw_count < dimension**2:
        return None
    surrogate = _compute_derivatives(logp_and_gradient, dimension)
    if not all(np.isfinite(part).all() for part in surrogate[:4]):
        return None
    eigenvalues, eigenvectors = np.linalg.eigh(-surrogate.hessian)
    if eigenvalues.min() <= 0:
        return None
    factor = eigenvectors / np.sqrt(eigenvalues)
    standardized = surrogate.gradient @ factor + rng.normal(
        size=(_VALIDATION_POINT_COUNT, dimension)
    )
    points = standardized @ factor.T
    gradients = np.array([logp_and_gradient(point)[1] for point in points])
    # By the Gaussian Poincaré inequality, the remainder's variance is at most the mean squared norm
    # of its gradient.
    remainders = (gradients - surrogate.compute_logp_and_gradient(points)[1]) @ factor
    error = float(np.linalg.norm(remainders) / np.sqrt(_VALIDATION_POINT_COUNT))
    return surrogate._replace(error=error) if error * np.sqrt(draw_count) <= _MAX_BIAS else None


def _compute_derivatives(
    logp_and_gradient: Callable[[Array], Any], dimension: int
) -> CubicSurrogate:
    """Return the polynomial from differences of the gradient, with unit steps."""
    axes, (value, gradient) = np.eye(dimension), logp_and_gradient(np.zeros(dimension))
    above, below = (
        np.array([logp_and_gradient(sign * axis)[1] for axis in axes]) - gradient
        for sign in (1, -1)
    )
    third = axes[:, :, None] * (above + below)
    for j, k in combinations(range(dimension), 2):
        third[j, k] = third[k, j] = (
            logp_and_gradient(axes[j] + axes[k])[1] - gradient - above[j] - above[k]
        )
    hessian = (above - below) / 2
    third = (third + third.transpose(1, 2, 0) + third.transpose(2, 0, 1)) / 3
    return CubicSurrogate(float(value), gradient, (hessian + hessian.T) / 2, third)
