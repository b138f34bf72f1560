"""The objective of a linear model with known errors in each row's predictors and response."""

from copy import copy
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from hellingerpm.estimation.optimizer import GradientState
from hellingerpm.numerics.compilation import Array
from hellingerpm.numerics.linalg import factorize_cholesky_batch, solve_cholesky_batch


class RowErrors(NamedTuple):
    """The measurement errors of each row, relative to the working response's unit.

    Attributes
    ----------
    matrix, origin
        ``matrix @ beta + origin`` gives the slopes of the predictors that have errors.
    predictor_sd, correlation
        Of shape (those predictors, rows). The correlation is with the response's error.
    """

    matrix: Array
    origin: Array
    predictor_sd: Array
    correlation: Array
    response_sd: Array

    def take_rows(self, rows: Array) -> RowErrors:
        """Return the errors of some rows."""
        return RowErrors(self.matrix, self.origin, *(values[..., rows] for values in self[2:]))

    def compute_variances(self, beta: Array) -> tuple[Array, Array]:
        """Return each residual's variance, and half its gradient of shape (batch, columns, rows).

        The estimate of a row's true predictors is the observed ones, plus that half gradient times
        the residual over its variance.
        """
        errors = (beta @ self.matrix.T + self.origin)[:, :, None] * self.predictor_sd
        correlated = self.correlation * self.response_sd
        variances = self.response_sd**2 + (errors * (errors - 2 * correlated)).sum(axis=1)
        return variances, self.matrix.T @ (self.predictor_sd * (errors - correlated))


@dataclass(eq=False)
class YorkObjective:
    """Minus half the sum of the squared standardized residuals z, or their pointwise affinity.

    Attributes
    ----------
    columns, y, counts
        Their first axis is the batch, or has length 1 if the batch shares them.
    decay
        A row's weight is ``exp(-decay * z**2)``. Zero gives York's estimator.
    """

    columns: Array
    y: Array
    counts: Array
    errors: RowErrors
    decay: float
    trust_radius: float = 0.1

    def compute_residuals(self, beta: Array) -> tuple[Array, Array]:
        """Return the standardized residuals, and minus their gradient."""
        variances, half_gradients = self.errors.compute_variances(beta)
        residuals, sd = self.y - np.vecmat(beta, self.columns), np.sqrt(variances)
        true_columns = self.columns + half_gradients * (residuals / variances)[:, None]
        return residuals / sd, true_columns / sd[:, None]

    def compute_value(self, beta: Array) -> Array:
        """Return the objective, on the scale of a log-likelihood."""
        squares = (self.y - np.vecmat(beta, self.columns)) ** 2 / self.errors.compute_variances(
            beta
        )[0]
        terms = np.expm1(-self.decay * squares) / self.decay if self.decay else -squares
        return np.vecdot(self.counts, terms) / 2

    def compute_gradient(self, theta: Array, refresh_metric: bool) -> GradientState:
        """Return the gradient, and the Gauss-Newton step."""
        residuals, gradients = self.compute_residuals(theta)
        weights = self.counts * np.exp(-self.decay * residuals**2)
        weighted = gradients * weights[:, None]
        gradient, metric = np.matvec(weighted, residuals), weighted @ gradients.mT
        factorize_cholesky_batch(metric)
        self.value = self.compute_value(theta)
        affinity = weights.sum(axis=1) / self.counts.sum(axis=1)
        return GradientState(gradient, solve_cholesky_batch(metric, gradient), affinity, metric)

    def compute_increase(self, theta: Array) -> Array:
        """Return the increase from the last gradient's point to `theta`."""
        return self.compute_value(theta) - self.value

    def select_batch(self, keep: Array) -> Self:
        """Return the objective of the batch entries in the mask `keep`."""
        selected = copy(self)
        selected.columns, selected.y, selected.counts = (
            values[keep] if len(values) > 1 else values
            for values in (self.columns, self.y, self.counts)
        )
        return selected
