"""A sample of several variables, and the coordinates in which it is fitted."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from hellingerpm.data.design import CollinearityError, standardize_design, subsample_rows
from hellingerpm.families.rounding import detect_rounding_step
from hellingerpm.inference.dependence import INDEPENDENT, RowDependence
from hellingerpm.numerics.compilation import Array, as_kernel_input
from hellingerpm.numerics.linalg import invert_lower_triangle

MAX_VARIABLES = 100
# The sandwich of dependent rows holds every row's influence on every parameter in memory.
_MAX_INFLUENCE_VALUES = 50_000_000
_CONSTANT_TERM = "a constant"
# Coordinates are clipped to this magnitude, so that their squares are finite.
_MAX_COORDINATE = 1e100


class AffineFrame(NamedTuple):
    """Coordinates ``z`` of the data ``origin + cholesky_factor @ z``."""

    origin: Array
    cholesky_factor: Array

    def compose(self, origin: Array, cholesky_factor: Array) -> AffineFrame:
        """Return the frame whose `origin` and `cholesky_factor` are given in this frame."""
        return AffineFrame(
            self.origin + self.cholesky_factor @ origin, self.cholesky_factor @ cholesky_factor
        )

    def compute_whitener(self) -> Array:
        """Return the inverse of the lower triangular `cholesky_factor`."""
        return invert_lower_triangle(as_kernel_input(self.cholesky_factor))

    def to_points(self, data: Array) -> Array:
        """Return a row of ones above the coordinates of `data`, which is (rows, columns)."""
        bound = _MAX_COORDINATE * np.minimum(
            np.abs(self.cholesky_factor).max(axis=1), _MAX_COORDINATE
        )
        points = np.ones((self.origin.size + 1, len(data)))
        np.matmul(
            self.compute_whitener(), (data - self.origin).clip(-bound, bound).T, out=points[1:]
        )
        return points

    def compute_distances(self, data: Array) -> Array:
        """Return each row's Mahalanobis distance, without overflow in its square."""
        deviations = (data - self.origin).T
        max_deviations = np.abs(deviations).max(axis=0) + 1e-300
        with np.errstate(over="ignore"):
            return max_deviations * np.hypot.reduce(
                self.compute_whitener() @ (deviations / max_deviations), axis=0
            )

    def to_reported(self, moments: Array) -> Array:
        """Return the mean and the flattened covariance, for each moment matrix of a batch."""
        means = moments[:, 1:, 0]
        covariances = moments[:, 1:, 1:] - means[:, :, None] * means[:, None]
        with np.errstate(over="ignore", invalid="ignore"):
            covariances = self.cholesky_factor @ covariances @ self.cholesky_factor.T
            flattened = (covariances / 2 + covariances.mT / 2).reshape(len(means), -1)
        return np.hstack([self.origin + means @ self.cholesky_factor.T, flattened])


@dataclass(frozen=True, eq=False)
class MultivariateProblem:
    """Finite `data` of shape (rows, variables), and each row's frequency weight.

    `columns` has the data's coordinates in `frame`, of shape (variables, rows), with a robust scale
    of about 1.
    """

    data: Array
    counts: Array
    frame: AffineFrame
    columns: Array
    dependence: RowDependence = INDEPENDENT

    @property
    def column_count(self) -> int:
        """The number of variables."""
        return self.data.shape[1]

    @cached_property
    def observation_count(self) -> float:
        """The number of observations."""
        return float(self.counts.sum())

    @cached_property
    def rounding_steps(self) -> Array:
        """The rounding step of each coarsely rounded variable, such as a rating; otherwise 0."""
        steps, counts = np.zeros(self.column_count), subsample_rows(self.counts)
        sorted_data = np.sort(data := subsample_rows(self.data), axis=0)
        has_ties = (sorted_data[1:] == sorted_data[:-1]).any(axis=0) | (counts.max() > 1)
        for column in np.flatnonzero(has_ties):
            steps[column] = detect_rounding_step(data[:, column], counts)
        return steps

    def compute_rounding_ridge(self, frame: AffineFrame) -> Array | None:
        """Return the moment matrix, in `frame`, of noise that models rounding; or None.

        The noise has a standard deviation of half a rounding step, so that the values adjacent to a
        frequent value are never outliers.
        """
        if not self.rounding_steps.any():
            return None
        noise_factor = np.vstack(
            [np.zeros(self.column_count), frame.compute_whitener() * self.rounding_steps / 2]
        )
        return noise_factor @ noise_factor.T


def make_multivariate_problem(
    data: Array, counts: Array | None, names: Sequence[str], dependence: RowDependence = INDEPENDENT
) -> MultivariateProblem:
    """Validate that the covariance of `data` has full rank, and return a problem with a copy."""
    row_count, column_count = data.shape
    if column_count > MAX_VARIABLES:
        raise ValueError(
            f"y has {column_count:,} columns; the limit for 'mvnormal' is {MAX_VARIABLES}."
        )
    parameter_count = column_count * (column_count + 1)
    value_count = parameter_count * max(row_count, 4 * parameter_count)
    if dependence.is_specified and value_count > _MAX_INFLUENCE_VALUES:
        raise ValueError(
            f"With cluster or hac_lags, the standard errors of {column_count} columns and "
            f"{row_count:,} rows need {value_count:,} values; the limit is "
            f"{_MAX_INFLUENCE_VALUES:,}. Use fewer columns."
        )
    if row_count <= column_count:
        raise ValueError(
            f"The covariance of {column_count} columns needs at least {column_count + 1} rows; "
            f"y has {row_count}."
        )
    with_constant = np.ones((row_count, column_count + 1))
    with_constant[:, 1:] = data
    try:
        design = standardize_design(with_constant, [_CONSTANT_TERM, *names])
    except CollinearityError as error:
        others = ", ".join(
            name if name == _CONSTANT_TERM else repr(name) for name in error.collinear_with
        )
        cause = f"is collinear with {others}" if others else "is zero in every row"
        raise ValueError(
            f"Column {error.column!r} {cause}, so the covariance is singular. Drop it."
        ) from None
    inverse_basis = invert_lower_triangle(as_kernel_input(design.basis.T))
    frame = AffineFrame(inverse_basis[1:, 0], inverse_basis[1:, 1:])
    counts = np.ones(row_count) if counts is None else counts.copy()
    return MultivariateProblem(with_constant[:, 1:], counts, frame, design.columns[1:], dependence)
