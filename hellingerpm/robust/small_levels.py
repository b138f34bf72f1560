"""Re-estimation of factor levels with too few rows for the S-estimator to identify outliers."""

import numpy as np

from hellingerpm.numerics.compilation import Array
from hellingerpm.numerics.linalg import (
    compute_weighted_grams,
    factorize_cholesky_batch,
    solve_cholesky,
)
from hellingerpm.robust.irls import S_ESTIMATOR_CONFIG, run_irls
from hellingerpm.robust.subset_search import SearchSample
from hellingerpm.robust.subsets import fit_elemental_subsets

# Maximum number of rows evaluated as the location of one level.
_MAX_CANDIDATE_COUNT = 25


def refit_small_levels(sample: SearchSample, beta: Array, scale: float) -> Array:
    """Re-estimate the coefficient of each factor level with at most one accepted row."""
    residuals, accepted, factor, rank = _factorize_accepted_rows(sample, beta, scale)
    if rank < len(beta):
        # Every row of some level is rejected: interpolate the one with the smallest residual.
        order, rejected_residuals = (
            np.abs(residuals).argsort()[None],
            np.where(accepted > 0, 0.0, residuals),
        )
        shift = fit_elemental_subsets(sample.columns.T.copy(), rejected_residuals, order)
        beta = run_irls(*sample[1:], beta + shift, scale, S_ESTIMATOR_CONFIG, 50).beta[0]
        residuals, accepted, factor, _ = _factorize_accepted_rows(sample, beta, scale)
    if ((accepted > 0) == (sample.counts > 0)).all():
        return beta
    directions = _invert_from_cholesky(factor[0]) @ sample.columns
    leverage = accepted * np.einsum("jr,jr->r", directions, sample.columns)
    for row in np.flatnonzero(leverage > 1 - 1e-6):
        # This direction leaves the fitted values of all other accepted rows unchanged.
        beta = beta + _find_best_shift(sample, beta, directions[:, row], scale) * directions[:, row]
    return beta


def _factorize_accepted_rows(
    sample: SearchSample, beta: Array, scale: float
) -> tuple[Array, Array, Array, float]:
    """Return the residuals, accepted counts, Cholesky factor of their Gram matrix, and rank."""
    residuals = sample.y - beta @ sample.columns
    accepted = sample.counts * (np.abs(residuals) < S_ESTIMATOR_CONFIG.tuning * scale)
    factor = compute_weighted_grams(sample.columns, accepted[None])
    return residuals, accepted, factor, factorize_cholesky_batch(factor)[0]


def _invert_from_cholesky(factor: Array) -> Array:
    inverse = np.eye(len(factor))
    for row in inverse:
        solve_cholesky(factor, row)
    return inverse


def _find_best_shift(sample: SearchSample, beta: Array, direction: Array, scale: float) -> float:
    """Return the step along `direction` that interpolates a row and minimizes the Cauchy loss.

    Unlike the bisquare loss, the Cauchy loss distinguishes moderate from extreme residuals.
    """
    derivatives = direction @ sample.columns
    rows = np.flatnonzero(
        (np.abs(derivatives) > 1e-6 * np.abs(derivatives).max()) & (sample.counts > 0)
    )
    y, derivatives, counts = sample.y[rows], derivatives[rows], sample.counts[rows]
    residuals = y - beta @ sample.columns[:, rows]
    candidates = slice(None, None, rows.size // _MAX_CANDIDATE_COUNT + 1)
    shifts = (residuals / derivatives)[candidates]
    losses = np.log(np.hypot(scale, residuals - shifts[:, None] * derivatives)) @ counts
    # Break ties toward the response nearest the overall median.
    return float(
        shifts[
            (losses + 1e-3 * np.log(scale + np.abs(y[candidates] - np.median(sample.y)))).argmin()
        ]
    )
