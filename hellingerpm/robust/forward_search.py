"""Forward search from a high-breakdown estimate, for few observations per coefficient.

In such a design half of the rows usually lie close to some hyperplane by chance, so the S-scale is
biased toward zero.
"""

import numpy as np
from scipy.linalg import solve_triangular
from scipy.special import gammaln

from hellingerpm.numerics.compilation import Array
from hellingerpm.numerics.least_squares import compute_residual_norms, solve_least_squares
from hellingerpm.numerics.linalg import compute_weighted_grams, invert_symmetric
from hellingerpm.robust.subset_search import SearchSample

# Negative log prior odds of an outlier, plus the log normalizer of its log-uniform magnitude.
_OUTLIER_PENALTY = 3.0 + np.log(8.0)
# Rows with larger standardized residuals start outside the subset.
_REJECTION_CUTOFF = 2.5
# The initial estimate is replaced only if the scale grows by this factor.
_MIN_SCALE_RATIO = 1.2


def run_forward_search(sample: SearchSample, beta: Array, scale: float) -> tuple[Array, float]:
    """Add rejected rows in order of absolute residual, to maximize the marginal likelihood.

    Return the least-squares coefficients and scale of the enlarged subset, or `beta` and `scale` if
    the scale grows by less than `_MIN_SCALE_RATIO`.
    """
    columns, y, counts = sample[1:]
    column_count = beta.size
    if counts.sum() > min(6 * column_count, column_count + 200):
        return beta, scale
    distances = np.abs(y - beta @ columns)
    accepted_counts = counts * (distances < _REJECTION_CUTOFF * scale)
    rejected = np.flatnonzero(accepted_counts < counts)
    rejected = rejected[distances[rejected].argsort()]
    degrees_of_freedom = accepted_counts.sum() - column_count + np.r_[0, counts[rejected].cumsum()]
    if not rejected.size or degrees_of_freedom[0] < 1:
        return beta, scale
    initial_beta = solve_least_squares(columns, y[None], accepted_counts[None])
    if not np.isfinite(initial_beta).all():
        return beta, scale

    # Recursive residuals: each row's standardized prediction error given the preceding rows.
    rejected_columns, inverse_gram = (
        columns[:, rejected],
        invert_symmetric(compute_weighted_grams(columns, accepted_counts[None])[0]),
    )
    cholesky_factor = np.linalg.cholesky(
        np.diag(1 / counts[rejected]) + rejected_columns.T @ inverse_gram @ rejected_columns
    )
    recursive_residuals = solve_triangular(
        cholesky_factor, y[rejected] - initial_beta[0] @ rejected_columns, lower=True
    )
    squares = (
        np.r_[
            compute_residual_norms(columns, y[None], initial_beta, accepted_counts[None]),
            recursive_residuals,
        ]
        ** 2
    )
    log_marginal_likelihood = gammaln(degrees_of_freedom / 2) - degrees_of_freedom / 2 * np.log(
        np.pi * squares.cumsum() + 1e-300
    )
    penalties = counts[rejected] * (_OUTLIER_PENALTY + np.log(distances[rejected]))
    log_increments = penalties - np.log(cholesky_factor.diagonal())
    added_count = (log_marginal_likelihood + np.r_[0, log_increments.cumsum()]).argmax()

    updated_scale = float(
        np.sqrt(squares[: added_count + 1].sum() / degrees_of_freedom[added_count])
    )
    if updated_scale < _MIN_SCALE_RATIO * scale:
        return beta, scale
    accepted_counts[rejected[:added_count]] = counts[rejected[:added_count]]
    return solve_least_squares(columns, y[None], accepted_counts[None])[0], updated_scale
