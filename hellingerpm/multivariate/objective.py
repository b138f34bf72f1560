"""The pooled objective of a multivariate normal sample.

`theta` holds the model's first and second moments. In this expectation parameterization, a full
natural-gradient step gives the weighted moments of the data.
"""

from copy import copy
from functools import lru_cache
from typing import Self

import numpy as np

from hellingerpm.estimation.affinity import compute_pooled_increase
from hellingerpm.estimation.optimizer import GradientState, compute_trust_radius
from hellingerpm.estimation.pooled_density import PooledDensity
from hellingerpm.multivariate.radial import compute_radial_logp, compute_radial_residuals
from hellingerpm.numerics.compilation import Array, as_kernel_input
from hellingerpm.numerics.linalg import factorize_cholesky_batch
from hellingerpm.robust.mcd_steps import compute_distances_batch, compute_moments_batch

# A fit of fewer than half the observations is degenerate if its mean log scale, relative to the
# start's, is below this.
_MIN_LOG_SCALE = -13.0


@lru_cache(maxsize=32)
def _index_lower_triangle(order: int) -> tuple[Array, Array, Array]:
    """Return the free entries' flat indices, each entry's index in `theta`, and multiplicities."""
    rows, columns = (indices[1:] for indices in np.tril_indices(order))
    theta_indices = np.zeros((order, order), dtype=int)
    theta_indices[rows, columns] = theta_indices[columns, rows] = np.arange(rows.size)
    return rows * order + columns, theta_indices, np.where(rows == columns, 1.0, 2.0)


def pack_moments(moments: Array) -> Array:
    """Return `theta` for a batch of moment matrices, whose first entry is one."""
    return moments.reshape(len(moments), -1).take(
        _index_lower_triangle(moments.shape[1])[0], axis=1
    )


def unpack_moments(theta: Array, column_count: int) -> Array:
    """Return the moment matrices of `theta`; the inverse of `pack_moments`."""
    moments = theta.take(_index_lower_triangle(column_count + 1)[1], axis=1)
    moments[:, 0, 0] = 1.0
    return moments


class MultivariateObjective:
    """The objective of a batch of samples, which may differ in their points or their counts.

    `compute_gradient` sets `squared_distances`, `weights` and `weighted_counts` for each row.

    Attributes
    ----------
    points
        Shape (1 or batch, 1 + coordinates, rows), with ones as the first coordinate.
    counts
        Shape (1 or batch, rows).
    excluded
        A mask of shape (1 or batch, rows) of the rows in a separate cluster, or None. The density
        of the distances averages over all directions, so it would underestimate such a cluster's.
    ridge
        The moment matrix of the noise that models rounding, or None.
    """

    def __init__(
        self,
        points: Array,
        counts: Array,
        density: PooledDensity,
        excluded: Array | None,
        ridge: Array | None,
    ) -> None:
        self.points, self.counts, self.density = points, counts, density
        self.excluded, self.ridge, self.column_count = excluded, ridge, points.shape[1] - 1
        self.trust_radius = (
            compute_trust_radius(density.observation_count)
            * (self.column_count * (self.column_count + 3) / 4) ** 0.5
        )

    def compute_gradient(self, theta: Array, refresh_metric: bool) -> GradientState:
        """Update the weights at `theta`, and return the gradients there."""
        moments = unpack_moments(theta, self.column_count)
        self.theta = theta
        self.squared_distances, self.log_volume = self._compute_distances(moments)
        residuals = self.compute_quantile_residuals(self.squared_distances)
        self.weight_table = self.density.compute_weight_table(residuals, residuals, self.counts)
        self.weights = self.look_up_weights(residuals)
        self.weighted_counts = self.weights * self.counts

        moment_step = compute_moments_batch(self.points, self.weighted_counts) - moments
        if self.ridge is not None:
            moment_step += self.ridge
        # A degenerate covariance gives a NaN gradient, which the optimizer reports as not
        # converged.
        total_weight = self.weighted_counts.sum(axis=1, keepdims=True)
        is_degenerate = (self.log_volume < self.column_count * _MIN_LOG_SCALE) & (
            2 * total_weight < self.density.observation_count
        )
        is_valid = (np.isfinite(self.log_volume) & ~is_degenerate)[..., None]
        precision = np.linalg.inv(np.where(is_valid, moments, np.eye(self.column_count + 1)))
        moment_step = np.where(is_valid, moment_step, np.nan)
        gradient = (
            pack_moments(precision @ moment_step @ precision)
            * _index_lower_triangle(self.column_count + 1)[2]
        )
        gradient *= total_weight / 2
        return GradientState(gradient, pack_moments(moment_step), self.weight_table.affinity)

    def compute_quantile_residuals(self, squared_distances: Array) -> Array:
        """Return the quantile residuals of squared distances, infinite in excluded rows."""
        residuals = compute_radial_residuals(squared_distances, self.column_count)
        return residuals if self.excluded is None else np.where(self.excluded, np.inf, residuals)

    def look_up_weights(self, residuals: Array) -> Array:
        """Return the weights at `residuals`. Small distances get the median's weight."""
        clipped = np.maximum(residuals, 0.0)
        return self.density.compute_weights(self.weight_table, clipped, clipped)[0]

    def compute_increase(self, theta: Array) -> Array:
        """Return the increase from the last gradient's point to `theta`, at fixed weights."""
        increase = compute_pooled_increase(
            self.weighted_counts, self._compute_logp(theta), self._compute_logp(self.theta)
        )
        return np.where(np.isnan(increase), -np.inf, increase)

    def select_batch(self, keep: Array) -> Self:
        """Return the objective of the batch elements in the mask `keep`."""
        selected = copy(self)
        for name in ("points", "counts", "excluded"):
            values = getattr(self, name)
            if values is not None and len(values) > 1:
                setattr(selected, name, values[keep])
        return selected

    def _compute_distances(self, moments: Array) -> tuple[Array, Array]:
        """Return the squared Mahalanobis distances, and half the log determinants as a column."""
        factors = moments.copy()
        factorize_cholesky_batch(factors)
        log_volume = np.log(factors.diagonal(axis1=1, axis2=2)).sum(axis=1, keepdims=True)
        return compute_distances_batch(self.points, factors), log_volume

    def _compute_logp(self, theta: Array) -> Array:
        moments = unpack_moments(theta, self.column_count)
        squared_distances, log_volume = (
            (self.squared_distances, self.log_volume)
            if theta is self.theta
            else self._compute_distances(moments)
        )
        if self.ridge is not None:
            # The rounding noise adds trace(precision @ ridge) to the expected squared distance.
            trace_terms = np.linalg.pinv(np.nan_to_num(moments), hermitian=True) * self.ridge
            squared_distances = squared_distances + trace_terms.sum(axis=(1, 2))[:, None]
        return as_kernel_input(compute_radial_logp(squared_distances, log_volume))
