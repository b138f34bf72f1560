"""The starts of a stack, and the detection of problems that need more than a plain fit."""

from dataclasses import replace

import numpy as np

from hellingerpm.families.rounding import MIN_RELATIVE_STEP, find_atom, find_lattice_step
from hellingerpm.numerics.compilation import Array
from hellingerpm.regression.stacked.problem import StackedProblem
from hellingerpm.robust.forward_search import run_forward_search
from hellingerpm.robust.s_estimator import compute_stacked_s_estimates
from hellingerpm.robust.subset_search import SearchSample
from hellingerpm.robust.subsets import compute_stacked_canonical_orders
from hellingerpm.robust.variance.function import estimate_variance_function

# In working units, a smaller scale may be the floating-point error of an exact fit.
_MIN_SCALE = 1e-5


def find_stacked_starts(stack: StackedProblem) -> Array:
    """Return each problem's start, or NaN for rounding, ties, an exact fit or unequal variances."""
    orders = compute_stacked_canonical_orders(stack.columns, stack.y)
    samples = SearchSample(
        orders,
        np.take_along_axis(stack.columns, orders[:, None], axis=2),
        np.take_along_axis(stack.y, orders, axis=1),
        stack.counts,
    )
    sparse, gaps = stack.design.sparse, np.sort(np.diff(np.sort(stack.y)))
    estimates = compute_stacked_s_estimates(samples, sparse)
    scales = np.array([scale for _, scale in estimates])
    # Without ties, the tenth percentile of the gaps rules out a lattice for most responses.
    may_be_rounded = gaps[:, gaps.shape[1] // 10] >= MIN_RELATIVE_STEP * scales
    may_be_rounded |= gaps[:, 0] < _MIN_SCALE * scales
    starts = np.full((len(scales), stack.parameter_count), np.nan)
    for index, (sample, (beta, scale)) in enumerate(zip(samples.unstack(), estimates)):
        if scale < _MIN_SCALE or (may_be_rounded[index] and _has_rounding_or_ties(sample, scale)):
            continue
        if sparse:
            beta, scale = run_forward_search(sample, beta, scale)
        design = replace(stack.design, columns=sample.columns, basis=stack.design.basis[index])
        if estimate_variance_function(design, sample, beta, scale, stack.response[index]) is None:
            starts[index, :-1], starts[index, -1] = beta, np.log(scale)
    return starts


def _has_rounding_or_ties(sample: SearchSample, scale: float) -> bool:
    return (
        2 * np.unique(sample.y).size <= sample.y.size
        or find_lattice_step(sample.y, MIN_RELATIVE_STEP * scale) > 0
        or find_atom(sample.y, sample.counts) is not None
    )
