"""Transforms a regression's data to the working coordinates of its problem."""

from collections.abc import Sequence

import numpy as np

from hellingerpm.data.design import (
    compute_location_scale,
    standardize_design,
    subsample_rows,
)
from hellingerpm.families.family import Family
from hellingerpm.inference.dependence import INDEPENDENT, RowDependence
from hellingerpm.numerics.blocks import map_blocks
from hellingerpm.numerics.compilation import Array
from hellingerpm.regression.problem import RegressionProblem


def make_problem(
    family: Family,
    X: Array,
    y: Array,
    terms: Sequence[str],
    *,
    counts: Array | None = None,
    known: Array | None = None,
    offset: Array | None = None,
    is_sample: bool = False,
    dependence: RowDependence = INDEPENDENT,
) -> RegressionProblem:
    """Transform finite data to working coordinates, sharing no memory with `X`, `y` or `counts`."""
    design = standardize_design(X, terms)
    response_shift, response_scale, working = 0.0, 1.0, family.mask_responses(y, known)
    if family.location_scale:
        working = working if offset is None else working - offset
        center, scale, _ = compute_location_scale(subsample_rows(working)[None])
        if design.constant is None:
            response_scale = float(np.hypot(scale[0], center[0])) or 1.0
        else:
            response_shift, response_scale = (
                float(center[0]),
                float(scale[0] or abs(center[0]) or 1.0),
            )
        known = None if known is None else known / response_scale
    response, scaled, copied_counts = (np.empty(y.size) for _ in range(3))

    def fill_block(rows: slice) -> None:
        response[rows], copied_counts[rows] = y[rows], 1.0 if counts is None else counts[rows]
        np.divide(working[rows] - response_shift, response_scale, out=scaled[rows])

    map_blocks(fill_block, y.size, light=True)
    return RegressionProblem(
        family,
        design,
        scaled,
        response,
        copied_counts,
        known,
        offset,
        response_shift,
        response_scale,
        is_sample,
        terms=tuple(terms),
        dependence=dependence,
    )
