"""A problem whose responses are the rounding intervals around their recorded values."""

from dataclasses import replace

import numpy as np

from hellingerpm.families.derived.rounded import RoundedFamily, build_rounded_family
from hellingerpm.families.quantile_residuals import interpolate_residuals
from hellingerpm.numerics.compilation import Array
from hellingerpm.regression.problem import RegressionProblem
from hellingerpm.robust.subsets import compute_canonical_order, make_dither_offsets

# Rows with frequency weights are imputed several times each, up to about this many rows in all.
_IMPUTED_ROW_COUNT = 1000


def find_rounded_family(problem: RegressionProblem, theta: Array, step: float) -> RoundedFamily:
    """Return the problem's family for responses rounded to `step`, from an initial `theta`."""
    family, pilot, extends_to_bounds = problem.family, problem.pilot, True
    if family.support is not None:
        outside = problem.response[~problem.in_support]
        neighbors = outside + 1e-6 * step * np.array([[-1], [1]])
        extends_to_bounds = not family.support(neighbors, None).any()
    return build_rounded_family(
        family, step, pilot.y[pilot.in_support], pilot.compute_point(theta[None]), extends_to_bounds
    )


def apply_rounding(problem: RegressionProblem, family: RoundedFamily | None) -> RegressionProblem:
    """Return `problem` under `family`, if there is one. A bound of the support becomes valid."""
    if family is None or isinstance(problem.family, RoundedFamily):
        return problem
    if problem.relative_noise is not None:
        family = family.scale_rows(problem.relative_noise)
    y = problem.y if family.support is None else family.mask_responses(problem.response, None)
    return replace(problem, family=family, y=y)


def dither_responses(problem: RegressionProblem, step: float) -> RegressionProblem:
    """Return the problem with its responses spread uniformly over their rounding intervals."""
    y = problem.y + step * _make_row_offsets(problem)
    if (support := problem.family.support) is not None:
        y = np.where(problem.in_support & support(y, None), y, problem.y)
    return replace(problem, y=y)


def impute_responses(problem: RegressionProblem, theta: Array) -> tuple[RegressionProblem, Array]:
    """Return the problem of the base family with each response drawn from its interval at `theta`.

    The draws are stratified. Also return the original index of each row.
    """
    family = problem.family
    assert isinstance(family, RoundedFamily)
    copy_count = 1 if problem.has_unit_counts else max(_IMPUTED_ROW_COUNT // problem.y.size, 1)
    rows = np.arange(problem.y.size).repeat(copy_count)
    fractions = (_make_row_offsets(problem)[:, None] + 0.5 + np.arange(copy_count)) / copy_count
    lower, upper = (bound[:, rows] for bound in problem.compute_quantile_residuals(theta))
    residuals = interpolate_residuals(lower, upper, fractions.reshape(1, -1)).clip(-7, 7)
    imputed = replace(
        problem.take_rows(rows, problem.counts[rows] / copy_count), family=family.base
    )
    y = family.base.compute_quantiles(residuals, imputed.compute_point(theta[None]))[0]
    # The CDF cannot resolve an interval far in a tail, where the recorded value serves instead.
    return replace(imputed, y=np.where(np.abs(residuals[0]) < 7, y, imputed.y)), rows


def _make_row_offsets(problem: RegressionProblem) -> Array:
    """Return evenly spread offsets in [-0.5, 0.5) that do not depend on the order of the rows."""
    offsets = np.empty(problem.y.size)
    order = compute_canonical_order(problem.columns, problem.y, problem.counts)
    offsets[order] = make_dither_offsets(offsets.size)
    return offsets
