"""Multistart global search with nested subsamples, as in FAST-LTS and fast-S."""

from functools import partial
from typing import NamedTuple

import numpy as np

from hellingerpm.numerics.compilation import Array
from hellingerpm.numerics.conjugate_gradient import WideDesign
from hellingerpm.robust.irls import HUBER, M_SCALE, IRLSConfig, IRLSResult, run_irls
from hellingerpm.robust.subsets import (
    count_required_subsets,
    draw_subset_indices,
    fit_elemental_subsets,
    select_representative_rows,
)

MAX_SUBSETS = 500
# Above this an outlier-free subset is improbable, and projection starts replace the subsets.
_MAX_ELEMENTAL_COLUMN_COUNT = 15
# With fewer columns, the elemental subsets suffice.
_MIN_PROJECTION_COLUMN_COUNT = 4
# Set by the whitened clusters in the part `leverage` of benchmarks/scale.py.
_SKEWNESS_SEED_COUNT, _SKEWNESS_ITERATION_COUNT = 32, 25
# Responses are clipped to this multiple of their median magnitude. A fit through a larger one would
# round the other residuals to zero.
_MAX_RESPONSE_RATIO = 1e10
_APPROXIMATE_L1_CONFIG = IRLSConfig(HUBER, 0.1, M_SCALE)


class SearchSample(NamedTuple):
    """The subsample used by a search: row indices, design, responses and counts.

    A stack of samples with equal `counts` has a leading axis in the other fields.
    """

    rows: Array
    columns: Array
    y: Array
    counts: Array

    def unstack(self) -> list[SearchSample]:
        """Return the samples of a stack."""
        return [SearchSample(*fields, self.counts) for fields in zip(*self[:3])]


def make_search_sample(
    columns: Array, y: Array, counts: Array, sparse: bool, expand_counts: bool = False
) -> SearchSample:
    """Return all rows or a systematic subsample; with `expand_counts`, one row per count."""
    max_row_count = max(2000, 20 * len(columns))
    rows, sample_counts = select_representative_rows(
        columns, y, counts, max_row_count, sparse or expand_counts, expand_counts
    )
    if expand_counts:
        rows, sample_counts = (
            rows.repeat(sample_counts.astype(int)),
            np.ones(int(sample_counts.sum())),
        )
    return SearchSample(
        rows, columns.take(rows, axis=1), clip_extreme_responses(y[rows]), sample_counts
    )


def clip_extreme_responses(y: Array) -> Array:
    """Clip `y` to `_MAX_RESPONSE_RATIO` times its median magnitude."""
    magnitudes = np.abs(y)
    magnitudes.partition(y.size // 2)
    bound = _MAX_RESPONSE_RATIO * min(max(magnitudes[y.size // 2], 1.0), 1e40)
    return y.clip(-bound, bound)


def search_subsets(
    sample: SearchSample,
    config: IRLSConfig,
    scale: float = 1.0,
    subset_count: int | None = None,
    finalist_count: int = 3,
    candidate_count: int = 8,
) -> IRLSResult:
    """Return `finalist_count` local minima of the criterion, in ascending order.

    About `candidate_count` starts are retained after the first IRLS step.
    """
    *stack_shape, column_count, row_count = sample.columns.shape
    if subset_count is None:
        max_subset_count = MAX_SUBSETS * min(1.0, _MAX_ELEMENTAL_COLUMN_COUNT / column_count) ** 3
        subset_count = int(
            min(count_required_subsets(column_count, 0.5, 1e-4) + 10, max_subset_count)
        )
    subset_indices = draw_subset_indices(row_count, column_count, subset_count)

    # Outliers may be overrepresented in one block, so retain candidates from several.
    block_count = int(np.clip(row_count // max(200, 10 * column_count), 1, 5))
    stride = max(row_count // max(300, 15 * column_count), block_count)
    design = WideDesign(sample.columns, sample.counts)
    refine = partial(run_irls, *sample[1:], design=design)

    def propose_starts(own: SearchSample) -> Array:
        elemental = fit_elemental_subsets(own.columns.T.copy(), own.y, subset_indices)
        if column_count < _MIN_PROJECTION_COLUMN_COUNT:
            return elemental
        own_design = WideDesign(own.columns, own.counts) if stack_shape else design
        projected = _compute_projection_starts(own, own_design, max(stride // 2, 1))
        return np.concatenate([elemental, projected])

    starts = (
        np.array([propose_starts(own) for own in sample.unstack()])
        if stack_shape
        else propose_starts(sample)
    )
    candidates = []
    for block in range(block_count):
        fits = run_irls(
            *_take_strided_rows(sample, block, stride), starts[..., block::block_count, :],
            scale, config, 1, design=design if stride == 1 else None,
        )  # fmt: skip
        candidates.append(select_best(fits, max(candidate_count // block_count, 2)).beta)
    zero = np.zeros((*stack_shape, 1, column_count))
    candidates.append(refine(zero, 1.0, _APPROXIMATE_L1_CONFIG, 12, 1e-2).beta)

    fits = select_best(refine(np.concatenate(candidates, -2), scale, config, 4), finalist_count)
    return select_best(refine(fits.beta, fits.scale, config, 200, 2e-3), finalist_count)


def _take_strided_rows(
    sample: SearchSample, offset: int, stride: int
) -> tuple[Array, Array, Array]:
    if stride == 1:
        return sample.columns, sample.y, sample.counts
    subsample = slice(offset, None, stride)
    return (
        sample.columns[..., subsample].copy(),
        sample.y[..., subsample].copy(),
        sample.counts[subsample].copy(),
    )


def select_best(fits: IRLSResult, count: int) -> IRLSResult:
    """Return the `count` fits with the lowest criterion, in ascending order."""
    # Penalize each criterion by the rounding error of its coefficients.
    penalized = fits.criterion + 1e-14 * np.abs(fits.beta).max(axis=-1)
    order = penalized.argsort(kind="stable")[..., :count]
    index = order if order.ndim == 1 else (np.arange(len(order))[:, None], order)
    return IRLSResult(*(field[index] for field in fits))


def _compute_projection_starts(sample: SearchSample, design: WideDesign, stride: int) -> Array:
    """Return least-squares fits to both halves of a median split along several projections.

    A cluster of outliers lies in one half for some projection, in any dimension.
    """
    columns, y, counts = _take_strided_rows(sample, 0, stride)
    joint = np.vstack([columns, y]).clip(-50, 50)
    joint -= joint.mean(axis=1, keepdims=True)
    variances, eigenvectors = np.linalg.eigh(joint @ joint.T)
    whitened = eigenvectors.T @ joint / np.sqrt(np.maximum(variances, 1e-9))[:, None]
    # The multivariate skewness vector points toward a cluster of outliers.
    skewness_projection = (whitened @ (whitened**2).sum(axis=0)) @ whitened
    most_skewed = np.argsort(-np.abs(np.vecdot(joint * joint, joint)))[:8]
    projections = np.vstack([whitened[-2:], skewness_projection, joint[most_skewed]])
    design = design if stride == 1 else WideDesign(columns, counts)
    if len(columns) > _MAX_ELEMENTAL_COLUMN_COUNT:
        projections = np.vstack([projections, _maximize_skewness(whitened.astype(np.float32))])
    medians = np.partition(projections, y.size // 2, axis=1)[:, y.size // 2, None]
    weights = np.vstack([projections <= medians, projections >= medians]) * counts
    return design.fit_least_squares(y, weights)


def _maximize_skewness(whitened: Array) -> Array:
    """Return the two most skewed projections that tensor power iterations find.

    The iterations start from the directions of the rows of largest norm, so the result is affine
    invariant. Clipping at 3 standard deviations keeps them from converging to single rows.
    """
    seeds = np.argsort(-np.einsum("jr,jr->r", whitened, whitened))[:_SKEWNESS_SEED_COUNT]
    projections = whitened[:, seeds].T @ whitened
    for _ in range(_SKEWNESS_ITERATION_COUNT):
        projections /= projections.std(axis=1, keepdims=True) + 1e-30
        clipped = projections.clip(-3, 3)
        projections = clipped**2 @ whitened.T @ whitened
    return projections[np.argsort(-np.vecdot(clipped**2, clipped))[:2]]
