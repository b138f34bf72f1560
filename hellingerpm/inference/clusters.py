"""The cluster-robust meat with the CR2 correction, and Bell and McCaffrey's degrees of freedom.

All arrays are in coordinates where the information matrix is the identity. With X the rows' roots,
Z those times the sampling weights, and e the standardized residuals, the hat matrix is H = X Z'.
A cluster's corrected score is ``Z' B^(-1/2) e``, where B is its block of ``(I - H)(I - H)'``.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy.linalg import block_diag

from hellingerpm.numerics.compilation import Array
from hellingerpm.numerics.semidefinite import factorize_semidefinite

# An eigenvalue of B below this belongs to a direction that one cluster alone determines.
_SATURATION_TOLERANCE = 1e-8
# For independent rows the two-way meat is half the sum of the one-way meats, and correlation raises
# that fraction. A lower bound on its eigenvalues keeps it positive definite.
_MIN_TWO_WAY_FRACTION = 0.15


class ClusterRows(NamedTuple):
    """The fields of `RowTerms` for all rows, whitened and multiplied by the frequencies."""

    scores: Array
    roots: Array
    weights: Array
    sampling_weights: Array | None


class MeatEstimate(NamedTuple):
    """A meat, and the inverse degrees of freedom of its two groups of parameters.

    `leading_inverse_df` has an entry for each contrast.
    """

    meat: Array
    leading_inverse_df: Array
    trailing_inverse_df: Array | float


def compute_cluster_meat(
    rows: ClusterRows, clusters: tuple[Array, ...], contrasts: Array, model_variance: float
) -> MeatEstimate:
    """Return the meat for one or two cluster variables.

    The residuals say nothing about the variance of a cluster's own fixed effect, so it is
    `model_variance` times the inverse information.
    """
    first, *others = (
        _compute_one_way_meat(rows, indices, contrasts, model_variance) for indices in clusters
    )
    if not others:
        return first
    # Cameron, Gelbach and Miller (2011): subtract the meat of the variables' intersection.
    cells = np.unique(clusters[0] * (clusters[1].max() + 1) + clusters[1], return_inverse=True)[1]
    overlap = _compute_one_way_meat(rows, cells, contrasts[:0], model_variance).meat
    total, leading_count = first.meat + others[0].meat, rows.roots.shape[1]
    # The groups are treated separately, so that a dispersion cannot change a coefficient's error.
    groups = np.split(np.arange(len(total)), [leading_count])
    blocks = (np.ix_(group, group) for group in groups if group.size)
    return MeatEstimate(
        block_diag(*(_subtract_overlap(total[block], overlap[block]) for block in blocks)),
        np.maximum(first.leading_inverse_df, others[0].leading_inverse_df),
        max(first.trailing_inverse_df, others[0].trailing_inverse_df),
    )


def _subtract_overlap(total: Array, overlap: Array) -> Array:
    """Return ``total - overlap``, bounded below by `_MIN_TWO_WAY_FRACTION` times `total`."""
    factor, whitener = factorize_semidefinite(total)
    overlap_fractions, rotation = np.linalg.eigh(whitener @ overlap @ whitener.T)
    factor = factor @ rotation
    return factor * np.maximum(1 - overlap_fractions, _MIN_TWO_WAY_FRACTION) @ factor.T


def _compute_one_way_meat(
    rows: ClusterRows, clusters: Array, contrasts: Array, model_variance: float
) -> MeatEstimate:
    (root_count, leading_count, row_count), factors = rows.roots.shape, rows.sampling_weights
    variants = [rows.scores] if factors is None else [rows.scores * factors, rows.scores]
    # Shape (clusters, variants, parameters).
    sums = np.transpose([[np.bincount(clusters, row) for row in v] for v in variants], (2, 0, 1))

    # A parameter that affects all rows alike is corrected as a weighted mean is.
    total_weight = rows.weights.sum() if factors is None else rows.weights @ factors
    trailing = _decompose_clusters(np.sqrt(rows.weights / total_weight)[:, None], factors, clusters)
    corrected = trailing.correct_scores(sums[..., leading_count:])[:, 0]
    trailing_inverse_df = float(trailing.compute_inverse_df(np.ones((1, 1)))[0]) or 1.0
    if not leading_count:
        return MeatEstimate(corrected.T @ corrected, np.zeros(len(contrasts)), trailing_inverse_df)

    leading = _decompose_clusters(
        rows.roots.mT.reshape(root_count * row_count, leading_count),
        None if factors is None else np.tile(factors, root_count),
        np.tile(clusters, root_count),
    )
    leading_sums = sums[..., :leading_count].reshape(len(sums), -1, 1)
    corrected = np.hstack([leading.correct_scores(leading_sums)[..., 0], corrected])
    meat = corrected.T @ corrected
    meat[:leading_count, :leading_count] += model_variance * leading.saturated_information
    inverse_df = leading.compute_inverse_df(contrasts[:, :leading_count])
    return MeatEstimate(meat, inverse_df, trailing_inverse_df)


class _ClusterBatch(NamedTuple):
    """Clusters of similar size. Each one's rows are rotated to the eigenvectors of its B.

    Attributes
    ----------
    residual_map
        Takes the score sums ``[Z' e, X' e]`` to the rotated residuals.
    multipliers
        The eigenvalues of ``B^(-1/2)``, with zero in place of infinity.
    """

    indices: Array
    roots: Array
    weighted_roots: Array
    residual_map: Array
    multipliers: Array


@dataclass(frozen=True, eq=False)
class _ClusterLeverage:
    """The hat matrix's block for each cluster. `weighted_gram` is Z' Z."""

    batches: list[_ClusterBatch]
    weighted_gram: Array
    saturated_information: Array

    def correct_scores(self, sums: Array) -> Array:
        """Map ``[Z' e, X' e]`` to ``Z' B^(-1/2) e``, for shapes (clusters, scores, responses)."""
        corrected = sums[:, : len(self.weighted_gram)].copy()
        for batch in self.batches:
            residuals = batch.residual_map @ sums[batch.indices]
            changes = (batch.multipliers[..., None] - 1) * residuals
            corrected[batch.indices] += batch.weighted_roots.mT @ changes
        return corrected

    def compute_inverse_df(self, contrasts: Array) -> Array:
        """Return the inverse degrees of freedom of the variance of each row of `contrasts`.

        For normal errors that variance is a quadratic form in ``diag(d) - A C' - C A'``. Its
        degrees of freedom are that matrix's squared trace over its squared Frobenius norm.
        """
        inverse_df = np.zeros(len(contrasts))
        for index, contrast in enumerate(contrasts):
            parts = []
            for batch in self.batches:
                loadings = batch.multipliers * (batch.weighted_roots @ contrast)
                projections = (np.vecmat(loadings, r) for r in (batch.roots, batch.weighted_roots))
                parts.append((np.vecdot(loadings, loadings), *projections))
            diagonal, left, right = map(np.concatenate, zip(*parts))
            right -= left @ self.weighted_gram / 2
            low_rank_diagonal = 2 * np.vecdot(left, right)
            if len(left) <= 4 * contrast.size:
                product = left @ right.T
                low_rank_norm = np.square(product + product.T).sum()
            else:
                cross = left.T @ right
                low_rank_norm = 2 * ((left.T @ left) * (right.T @ right) + cross * cross.T).sum()
            squared_norm = diagonal @ (diagonal - 2 * low_rank_diagonal) + low_rank_norm
            trace = (diagonal - low_rank_diagonal).sum()
            trace += contrast @ self.saturated_information @ contrast
            inverse_df[index] = squared_norm / trace**2 if trace > 0 else 0.0
        return inverse_df.clip(0, 1)


def _decompose_clusters(
    roots: Array, sampling_weights: Array | None, clusters: Array
) -> _ClusterLeverage:
    """Diagonalize each cluster's B. `roots` has shape (rows, parameters)."""
    count = roots.shape[1]
    # Without sampling weights Z is X, and a prior may supply part of the identity.
    stacked, gram = roots, np.eye(count)
    if sampling_weights is not None:
        stacked = np.hstack([roots * sampling_weights[:, None], roots])
        gram = stacked[:, :count].T @ stacked[:, :count]
    batches, saturated_information = [], np.zeros((count, count))
    for indices, padded in _generate_padded_clusters(stacked, clusters):
        compressed, residual_map = _compress_rows(padded)
        weighted, plain = compressed[..., :count], compressed[..., -count:]
        hat = plain @ weighted.mT
        leverages, rotation = np.linalg.eigh(hat + hat.mT - plain @ gram @ plain.mT)
        is_saturated = leverages > 1 - _SATURATION_TOLERANCE
        rotated = (rotation.mT @ matrix for matrix in (plain, weighted, residual_map))
        multipliers = np.where(is_saturated, np.inf, 1 - leverages) ** -0.5
        batches.append(_ClusterBatch(indices, *rotated, multipliers))  # type: ignore[call-arg]
        saturated = batches[-1].weighted_roots[is_saturated]
        saturated_information += saturated.T @ saturated
    return _ClusterLeverage(batches, gram, saturated_information)


def _compress_rows(matrices: Array) -> tuple[Array, Array]:
    """Return D with orthogonal rows and ``D' D = U' U`` for each U, and the inverse of D'."""
    if matrices.shape[1] < matrices.shape[2]:
        eigenvalues, rotations = np.linalg.eigh(matrices @ matrices.mT)
        compressed = rotations.mT @ matrices
    else:
        eigenvalues, eigenvectors = np.linalg.eigh(matrices.mT @ matrices)
        compressed = eigenvectors.mT * np.sqrt(eigenvalues.clip(0))[..., None]
    in_range = eigenvalues > 1e-12 * eigenvalues[:, -1:] + 1e-200
    return compressed, compressed / np.where(in_range, eigenvalues, np.inf)[..., None]


def _generate_padded_clusters(rows: Array, clusters: Array) -> Iterator[tuple[Array, Array]]:
    """Yield cluster indices and their rows, padded with zeros to at most twice their number."""
    sizes, order = np.bincount(clusters), np.argsort(clusters, kind="stable")
    starts, size_classes = sizes.cumsum() - sizes, np.ceil(np.log2(sizes))
    for size_class in np.unique(size_classes):
        indices = np.flatnonzero(size_classes == size_class)
        offsets = np.arange(sizes[indices].max())
        is_present = offsets < sizes[indices, None]
        padded = rows[order[(starts[indices, None] + offsets) * is_present]]
        yield indices, padded * is_present[..., None]
