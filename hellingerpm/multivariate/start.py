"""Initial estimates of a multivariate normal: by minimum covariance determinant, or given."""

from typing import NamedTuple

import numpy as np

from hellingerpm.multivariate.problem import AffineFrame, MultivariateProblem
from hellingerpm.numerics.compilation import Array
from hellingerpm.numerics.linalg import invert_lower_triangle
from hellingerpm.robust.mcd import estimate_robust_scatter

# A start is singular if a conditional variance is below this fraction of the second moment.
_SINGULARITY_TOL = 1e-10


class MultivariateStart(NamedTuple):
    """An initial estimate of the mean and the covariance.

    Attributes
    ----------
    frame
        The coordinates in which the estimate is standard normal.
    excluded
        A mask of shape (1, rows) of the rows in separate clusters, or None.
    is_singular
        Whether the covariance is singular, because most rows lie in a hyperplane.
    """

    frame: AffineFrame
    excluded: Array | None = None
    is_singular: bool = False


def read_start(values: Array, column_count: int) -> MultivariateStart:
    """Return the start whose mean and flattened covariance are `values`."""
    cov = values[column_count:].reshape(column_count, column_count)
    try:
        cholesky_factor = np.linalg.cholesky((cov + cov.T) / 2)
    except np.linalg.LinAlgError:
        raise ValueError("start's cov must be positive definite.") from None
    return MultivariateStart(AffineFrame(values[:column_count], cholesky_factor))


def find_mcd_start(problem: MultivariateProblem, rows: Array | slice) -> MultivariateStart:
    """Return the minimum covariance determinant estimate of the given `rows`."""
    ridge = problem.compute_rounding_ridge(problem.frame)
    scatter = estimate_robust_scatter(problem.columns[:, rows], problem.counts[rows], True, ridge)
    cholesky_factor = invert_lower_triangle(scatter.whitener)
    second_moments = (cholesky_factor**2).sum(axis=1) + scatter.center**2 + 1e-8
    is_singular = bool((cholesky_factor.diagonal() ** 2 < _SINGULARITY_TOL * second_moments).any())
    hyperplanes, excluded = scatter.separating_hyperplanes, None
    if len(hyperplanes):
        margins = hyperplanes[:, :1] + hyperplanes[:, 1:] @ problem.columns
        excluded = (margins > 0).any(axis=0)[None]
    frame = problem.frame.compose(scatter.center, cholesky_factor)
    return MultivariateStart(frame, excluded, is_singular)
