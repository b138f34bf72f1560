"""The bisquare S-estimator of a linear model."""

from hellingerpm.numerics.compilation import Array
from hellingerpm.robust.irls import S_ESTIMATOR_CONFIG
from hellingerpm.robust.m_scale import compute_m_scale
from hellingerpm.robust.small_levels import refit_small_levels
from hellingerpm.robust.subset_search import SearchSample, search_subsets

_SEARCH_CONFIG = S_ESTIMATOR_CONFIG._replace(maximal_breakdown=True)


def compute_s_estimate(sample: SearchSample, sparse: bool) -> tuple[Array, float]:
    """Return the coefficients with the smallest M-scale of residuals, and that scale."""
    minima = search_subsets(sample, _SEARCH_CONFIG)
    return _complete_estimate(sample, minima.beta[0], float(minima.scale[0]), sparse)


def compute_stacked_s_estimates(stack: SearchSample, sparse: bool) -> list[tuple[Array, float]]:
    """Return `compute_s_estimate` of each sample in a stack, from one search."""
    minima = search_subsets(stack, _SEARCH_CONFIG)
    return [
        _complete_estimate(*minimum, sparse)
        for minimum in zip(stack.unstack(), minima.beta[:, 0], minima.scale[:, 0].tolist())
    ]


def _complete_estimate(
    sample: SearchSample, beta: Array, scale: float, sparse: bool
) -> tuple[Array, float]:
    # The lmrob scale has less small-sample bias; the cap applies when it has broken down.
    scale = min(compute_s_scale(sample, beta, scale), 1.5 * scale)
    if sparse:
        beta = refit_small_levels(sample, beta, scale)
    return beta, scale


def compute_s_scale(sample: SearchSample, beta: Array, initial_scale: float) -> float:
    """Return the residuals' M-scale as ``lmrob`` defines it."""
    target = (sample.counts.sum() - beta.size) / 2
    return compute_m_scale(
        sample.y - beta @ sample.columns, sample.counts, target, initial_scale, 1e-3
    )
