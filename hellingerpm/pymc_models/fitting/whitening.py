"""Reparameterizations under which a model's posterior is approximately standard normal."""

from collections.abc import Callable
from typing import Any

import numpy as np

from hellingerpm.numerics.compilation import Array, jit
from hellingerpm.pymc_models.fitting.factorization import Matrix, to_dense

# A function of a vector that returns a log density and its gradient.
type LogDensity = Callable[[Array], Any]

# Up to this many coordinates, a dense product is faster than a sparse one.
_MAX_DENSE_SIZE = 200


class AffineWhitening:
    """The map ``theta = center + factor @ whitened``."""

    def __init__(self, center: Array, factor: Matrix) -> None:
        self.center = center
        self.factor = to_dense(factor) if center.size <= _MAX_DENSE_SIZE else factor
        self.factor_transpose = self.factor.T

    def compute_points(self, whitened: Array) -> Array:
        """Return `theta` for a batch of whitened points."""
        return self.center + whitened @ self.factor_transpose

    def evaluate_density(self, density: LogDensity, whitened: Array) -> tuple[Array, Array]:
        """Return the log density of `whitened` and its gradient, given that of `theta`."""
        logp, gradient = density(self.center + self.factor @ whitened)
        return logp, self.factor_transpose @ gradient


class FunnelWhitening(AffineWhitening):
    """A partially non-centered parameterization of a hierarchical model.

    The whitened vector is (u, v), where v belongs to the shared parameters, and

        theta = exp(v @ mean_rates) * (center + v @ shift_rates) + exp(v @ scale_rates) * factor @ u

    with ``shift_rates = sensitivity - center * mean_rates``.

    Parameters
    ----------
    sensitivity, scale_rates
        Shape (shared, size): the derivatives by v of each coordinate's conditional mean and of its
        log conditional standard deviation.
    mean_rates
        The part of `scale_rates` that also multiplies the mean, as for a non-centered effect.
    """

    def __init__(
        self,
        center: Array,
        factor: Matrix,
        sensitivity: Array,
        scale_rates: Array,
        mean_rates: Array,
    ) -> None:
        super().__init__(center, factor)
        self.effect_count = factor.shape[1]
        shift_rates = sensitivity - center * mean_rates
        self.rates = np.stack([shift_rates, mean_rates, scale_rates], axis=1).copy()
        self.log_jacobian_rates = scale_rates.sum(axis=1)

    def compute_points(self, whitened: Array) -> Array:
        """Return `theta` for a batch of whitened points."""
        noise = np.ascontiguousarray(whitened[:, : self.effect_count] @ self.factor_transpose)
        pairs = zip(whitened.copy(), noise)
        return np.array([_map_forward(self.center, self.rates, *pair)[0] for pair in pairs])

    def evaluate_density(self, density: LogDensity, whitened: Array) -> tuple[Array, Array]:
        """Return the log density of `whitened` and its gradient, given that of `theta`."""
        noise = self.factor.dot(whitened[: self.effect_count])
        theta, terms = _map_forward(self.center, self.rates, whitened, noise)
        logp, gradient = density(theta)
        log_jacobian, whitened_gradient, noise_gradient = _pull_back_gradient(
            self.rates, self.log_jacobian_rates, whitened, terms, gradient
        )
        whitened_gradient[: self.effect_count] = self.factor_transpose.dot(noise_gradient)
        return float(logp) + log_jacobian, whitened_gradient


@jit
def _map_forward(center: Array, rates: Array, whitened: Array, noise: Array) -> tuple[Array, Array]:
    """Return `theta`, and as four rows its mean multiplier, mean, deviation and scale."""
    theta, terms = np.empty(center.size), np.empty((4, center.size))
    effect_count = whitened.size - len(rates)
    for k in range(center.size):
        shift = log_multiplier = log_scale = 0.0
        for j in range(len(rates)):
            shift += whitened[effect_count + j] * rates[j, 0, k]
            log_multiplier += whitened[effect_count + j] * rates[j, 1, k]
            log_scale += whitened[effect_count + j] * rates[j, 2, k]
        # The limits prevent overflow on divergent trajectories.
        terms[0, k], terms[3, k] = np.exp(min(log_multiplier, 100.0)), np.exp(min(log_scale, 100.0))
        terms[1, k], terms[2, k] = terms[0, k] * (center[k] + shift), terms[3, k] * noise[k]
        theta[k] = terms[1, k] + terms[2, k]
    return theta, terms


@jit
def _pull_back_gradient(
    rates: Array, log_jacobian_rates: Array, whitened: Array, terms: Array, gradient: Array
) -> tuple[float, Array, Array]:
    """Return the log Jacobian, the gradient by v (u's entries are unset), and that by the noise."""
    whitened_gradient, noise_gradient = np.empty(whitened.size), np.empty(gradient.size)
    effect_count, log_jacobian = whitened.size - len(rates), 0.0
    for j in range(len(rates)):
        log_jacobian += log_jacobian_rates[j] * whitened[effect_count + j]
        derivative = log_jacobian_rates[j]
        for row in range(3):
            for k in range(gradient.size):
                derivative += rates[j, row, k] * terms[row, k] * gradient[k]
        whitened_gradient[effect_count + j] = derivative
    for k in range(gradient.size):
        noise_gradient[k] = terms[3, k] * gradient[k]
    return log_jacobian, whitened_gradient, noise_gradient
