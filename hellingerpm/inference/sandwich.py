"""The sandwich covariance of an estimator that solves a sum over rows of estimating functions."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from hellingerpm.inference.autocorrelation import compute_bartlett_weights, compute_long_run_meat
from hellingerpm.inference.clusters import ClusterRows, MeatEstimate, compute_cluster_meat
from hellingerpm.inference.dependence import INDEPENDENT, RowDependence
from hellingerpm.numerics.blocks import sum_block_results
from hellingerpm.numerics.compilation import Array
from hellingerpm.numerics.linalg import invert_lower_triangle

# The bread is a noisy finite difference, so its eigenvalues relative to the information matrix are
# bounded below by this.
MIN_BREAD_EIGENVALUE = 0.6
# The number of inliers at which the model and the data have equal weight in a variance that the
# family determines.
_SHRINKAGE_PRIOR_COUNT = 50
# The largest factor on a score in the HC3 correction. Above leverage 0.9 the residual is nearly
# zero, and the model supplies the variance.
_MAX_SCORE_FACTOR = 10.0


class RowTerms(NamedTuple):
    """The contributions of some rows to the equation ``sum(counts * scores) = 0``.

    The first p of the k parameters affect each row differently, as coefficients do. The others
    affect all rows alike, as a dispersion does. Either group may be empty. A stack of equations
    with independent rows has a leading axis in every array but `counts`.

    Attributes
    ----------
    scores
        The estimating function of one observation of each row, of shape (k, rows).
    roots
        Of shape (m, p, rows). The sum of a row's m outer products is its weighted information.
    weights, counts
        Each row's robustness weight and frequency weight.
    bread
        Minus the derivative of ``sum(counts * scores)``, of shape (k, k).
    slopes
        The ratio of a row's bread to its information along each root; it broadcasts to (m, rows).
    variances
        The ratio of a row's score variance under the model to its information, likewise.
    sampling_weights
        None, or each row's sampling weight, which is a factor of its entry in `counts`.
    """

    scores: Array
    roots: Array
    weights: Array
    counts: Array
    bread: Array
    slopes: Array | float = 1.0
    variances: Array | float = 1.0
    sampling_weights: Array | None = None


# Applies a function to the `RowTerms` of each block of rows, in order.
type BlockMapper = Callable[[Callable[[RowTerms], tuple]], list[tuple]]


class SandwichEstimate(NamedTuple):
    """The covariance of the parameters, and the degrees of freedom of each contrast."""

    covariance: Array
    degrees_of_freedom: Array


class _RowSums(NamedTuple):
    """Sums over independent rows. The last three, by contrast, give the degrees of freedom.

    The scalar sums have a last axis of length 1, so that they broadcast in a stack.
    """

    bread: Array
    empirical_meat: Array
    model_meat: Array
    observation_count: Array
    weight_sum: Array
    squared_weight_sum: Array
    leverage_sum: Array
    variance_terms: Array
    empirical_squares: Array
    model_terms: Array


def compute_sandwich(
    terms: RowTerms | BlockMapper,
    information: Array,
    contrasts: Array | None = None,
    dependence: RowDependence = INDEPENDENT,
    *,
    has_known_dispersion: bool = False,
    prior_precision: Array | float = 0.0,
) -> SandwichEstimate:
    """Return ``bread^-1 meat bread^-1``, with Satterthwaite's degrees of freedom.

    A residual underestimates the error variance at leverage H, so a fraction H of the row's bread
    and meat comes from the model. A factor level with one row then still has a standard error.

    Parameters
    ----------
    information
        The weighted information matrix of all rows, plus `prior_precision`.
    contrasts
        A row for each linear function of the parameters that needs degrees of freedom. By default
        the parameters themselves.
    has_known_dispersion
        Whether the family determines the variance of the coefficients' scores, as Poisson does.
    prior_precision
        The curvature of a prior or a penalty. It is added to the bread and to the meat.
    """
    identity = np.eye(information.shape[-1])
    cholesky_factor = np.linalg.cholesky(information + identity * (1e-12 * information + 1e-200))
    whitener = np.reshape(
        [invert_lower_triangle(own) for own in cholesky_factor.reshape(-1, *identity.shape)],
        information.shape,
    )
    contrasts = _normalize_rows(whitener.mT if contrasts is None else contrasts @ whitener.mT)

    def summarize_block(block: RowTerms) -> tuple:
        # Independent rows need only their sums, so that memory use does not grow with the data.
        retained = block if dependence.is_correlated else None
        return _sum_rows(block, whitener, contrasts), block.roots.shape[-2], retained

    with np.errstate(all="ignore"):
        block_sums, (leading_count, *_), blocks = zip(
            *([summarize_block(terms)] if isinstance(terms, RowTerms) else terms(summarize_block))
        )
    sums, leading = _RowSums(*sum_block_results(list(block_sums))), slice(leading_count)
    # Kish's effective sample size, for sampling weights.
    inlier_count = sums.weight_sum**2 / np.maximum(sums.squared_weight_sum, 1e-300)
    fitted_count = np.maximum(sums.leverage_sum.round(), 1)
    residual_count = np.maximum(inlier_count - fitted_count, 1.0)
    min_inverse_df = 0.0 if has_known_dispersion else 1 / residual_count

    prior = whitener @ (prior_precision * np.ones(identity.shape)) @ whitener.mT
    eigenvalues, eigenvectors = np.linalg.eigh((sums.bread + sums.bread.mT) / 2 + prior)
    eigenvalues = np.maximum(eigenvalues, MIN_BREAD_EIGENVALUE)
    inverse_bread = eigenvectors / eigenvalues[..., None, :] @ eigenvectors.mT
    slopes = np.matvec(eigenvectors[..., leading, :] ** 2, eigenvalues)
    mean_slope = slopes.mean(axis=-1, keepdims=True).clip(max=1.0) if leading_count else 1.0
    residual_fraction, error_factor = _compute_overfitting(sums, mean_slope, fitted_count)
    inverse_bread[..., leading, :] *= error_factor[..., None]

    if dependence.clusters:
        estimate = _estimate_cluster_meat(blocks, whitener, contrasts, dependence)
    else:
        with np.errstate(all="ignore"):
            squares = sums.empirical_squares + sums.model_terms**2 * min_inverse_df
            inverse_df = np.fmax(squares / sums.variance_terms**2, min_inverse_df)
        estimate = MeatEstimate(
            sums.empirical_meat, inverse_df / residual_fraction, 1 / residual_count
        )
        if dependence.hac_lags:
            estimate = _allow_for_autocorrelation(estimate, blocks, whitener, dependence.hac_lags)
        estimate.meat[..., leading, leading] += sums.model_meat
    covariance = inverse_bread @ (estimate.meat + prior) @ inverse_bread.mT

    # Small samples underestimate higher moments, so a variance below the family's is raised.
    variances = np.linalg.diagonal(covariance)
    deficits = np.maximum(sums.weight_sum / residual_count - variances, 0.0)
    deficits[..., leading] = 0.0
    if has_known_dispersion and leading_count and not dependence.is_specified:
        deficits[..., leading] = (1 - variances[..., leading].mean(axis=-1, keepdims=True)).clip(0)
    covariance += identity * (deficits / (1 + inlier_count / _SHRINKAGE_PRIOR_COUNT))[..., None]

    trailing_fractions = np.square(contrasts[..., leading_count:]).sum(axis=-1).clip(max=1)
    inverse_df = (
        np.maximum(estimate.leading_inverse_df, min_inverse_df) * (1 - trailing_fractions)
        + estimate.trailing_inverse_df * trailing_fractions
    )
    return SandwichEstimate(whitener.mT @ covariance @ whitener, 1 / inverse_df.clip(1e-300, 1.0))


def compute_influence_sandwich(
    influence: Array,
    weights: Array,
    counts: Array,
    dependence: RowDependence,
    sampling_weights: Array | None = None,
) -> SandwichEstimate:
    """Return the covariance of ``influence @ counts``, for rows of one distribution.

    `influence` has shape (parameters, rows), and its covariance may be singular.
    """
    scales = np.abs(influence).max(axis=1, keepdims=True) + 1e-300
    scores, identity = influence / scales, np.eye(len(influence))
    no_roots = np.empty((1, 0, counts.size))
    blocks = (RowTerms(scores, no_roots, weights, counts, identity, 1.0, 1.0, sampling_weights),)
    if dependence.clusters:
        estimate = _estimate_cluster_meat(blocks, identity, identity[:0], dependence)
    else:
        sums = _sum_rows(blocks[0], identity, identity[:0])
        inverse_df = 1 / max((sums.weight_sum**2 / sums.squared_weight_sum).item() - 1, 1.0)
        estimate = MeatEstimate(sums.empirical_meat * (1 + inverse_df), np.empty(0), inverse_df)
        if dependence.hac_lags:
            estimate = _allow_for_autocorrelation(estimate, blocks, identity, dependence.hac_lags)
    degrees_of_freedom = np.full(len(influence), max(1 / estimate.trailing_inverse_df, 1.0))
    with np.errstate(over="ignore"):
        return SandwichEstimate(estimate.meat * scales * scales.T, degrees_of_freedom)


def _normalize_rows(matrix: Array) -> Array:
    scaled = matrix / (np.abs(matrix).max(axis=-1, keepdims=True) + 1e-300)
    return scaled / np.maximum(np.linalg.norm(scaled, axis=-1, keepdims=True), 1e-300)


def _whiten_roots(block: RowTerms, whitener: Array) -> Array:
    leading = slice(block.roots.shape[-2])
    return whitener[..., None, leading, leading] @ block.roots


def _sum_rows(block: RowTerms, whitener: Array, contrasts: Array) -> _RowSums:
    """Return the sums over independent rows, in the coordinates of `whitener`."""
    roots, counts = _whiten_roots(block, whitener), block.counts
    leading = slice(roots.shape[-2])
    # A sampling weight multiplies an observation's leverage once, and its variance twice.
    factors = 1.0 if block.sampling_weights is None else block.sampling_weights
    variance_counts, weight_sum = counts * factors, (block.weights @ counts)[..., None]
    leverages = (np.einsum("...pr,...pr->...r", roots, roots) * factors).clip(max=1)
    leverage_sum = (leverages @ (counts / factors)).sum(axis=-1, keepdims=True)

    def sum_outer_products(row_factors: Array) -> Array:
        return (roots * row_factors[..., None, :] @ roots.mT).sum(axis=-3)

    bread = whitener @ block.bread @ whitener.mT
    bread[..., leading, leading] += sum_outer_products(leverages * (1 - block.slopes) * counts)
    # HC3 for the leverage in excess of the mean: such a row's variance may exceed the model's.
    mean_leverage = leverage_sum / np.maximum(weight_sum, 1e-300)
    score_factors = np.fmax((1 - mean_leverage) / (1 - leverages.sum(axis=-2).clip(max=1)), 1.0)
    score_factors = score_factors.clip(max=_MAX_SCORE_FACTOR) * np.sqrt(variance_counts)
    empirical_meat = whitener @ _sum_scaled_squares(block.scores, score_factors) @ whitener.mT
    model_variances = block.variances * variance_counts * np.ones(leverages.shape)
    model_meat = sum_outer_products(leverages * model_variances)
    variance_terms = contrasts[..., None, :, leading] @ roots
    variance_terms **= 2
    empirical_terms = np.einsum(
        "...mcr,...mr->...cr", variance_terms, (1 - leverages) * model_variances
    )
    empirical_terms **= 2
    return _RowSums(
        bread=bread,
        empirical_meat=empirical_meat,
        model_meat=model_meat,
        observation_count=counts.sum(keepdims=True),
        weight_sum=weight_sum,
        squared_weight_sum=(block.weights @ variance_counts)[..., None],
        leverage_sum=leverage_sum,
        variance_terms=np.matvec(variance_terms, model_variances).sum(axis=-2),
        empirical_squares=empirical_terms @ (factors / np.maximum(counts, 1e-300)),
        model_terms=np.matvec(variance_terms, leverages * model_variances).sum(axis=-2),
    )


def _sum_scaled_squares(scores: Array, factors: Array) -> Array:
    scaled = scores * factors[..., None, :]
    return scaled @ scaled.mT


def _compute_overfitting(
    sums: _RowSums, mean_slope: Array | float, fitted_count: Array
) -> tuple[Array, Array]:
    """Return the fraction ``(S - p) / (n - p)`` and the factor ``(1 - p/n) / (1 - p/S)``.

    S is the sum of the derivatives of psi, which is n for least squares. A robust fit takes its p
    degrees of freedom from S rather than from n, so its errors are larger by that factor (Bellec,
    Shen and Zhang, 2022).
    """
    slope_sum = sums.weight_sum * mean_slope
    fraction = (slope_sum - fitted_count).clip(1) / (sums.observation_count - fitted_count).clip(1)
    return fraction.clip(max=1.0), (slope_sum / sums.observation_count / fraction).clip(1.0)


def _estimate_cluster_meat(
    blocks: tuple[RowTerms, ...], whitener: Array, contrasts: Array, dependence: RowDependence
) -> MeatEstimate:
    frequencies, sampling_weights = np.concatenate([block.counts for block in blocks]), None
    if blocks[0].sampling_weights is not None:
        sampling_weights = np.hstack([block.sampling_weights for block in blocks])  # type: ignore[misc]
        frequencies = frequencies / sampling_weights
    roots = np.concatenate([_whiten_roots(block, whitener) for block in blocks], axis=-1)
    rows = ClusterRows(
        whitener @ np.hstack([block.scores for block in blocks]) * frequencies,
        roots * np.sqrt(frequencies),
        np.concatenate([block.weights for block in blocks]) * frequencies,
        sampling_weights,
    )
    model_variance = float(np.mean([np.mean(block.variances) for block in blocks]))
    return compute_cluster_meat(rows, dependence.clusters, contrasts, model_variance)


def _allow_for_autocorrelation(
    independent: MeatEstimate, blocks: tuple[RowTerms, ...], whitener: Array, lag_count: int
) -> MeatEstimate:
    """Return the Newey-West meat. Its variance grows with the kernel's sum of squares."""
    scores = whitener @ np.hstack([block.scores * block.counts for block in blocks])
    kernel_energy = float(np.square(compute_bartlett_weights(lag_count)).sum())
    return MeatEstimate(
        compute_long_run_meat(scores, lag_count),
        independent.leading_inverse_df * kernel_energy,
        independent.trailing_inverse_df * kernel_energy,
    )
