"""A linear model with absorbed factors, in working coordinates, and its high-breakdown start."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from hellingerpm.absorbed.factors import AbsorbedFactors
from hellingerpm.data.design import (
    compute_location_scale,
    compute_row_weights,
    standardize_design,
    subsample_rows,
)
from hellingerpm.numerics.compilation import Array
from hellingerpm.robust.losses import Tukey
from hellingerpm.robust.s_estimator import compute_s_estimate
from hellingerpm.robust.subset_search import make_search_sample

# A column is absorbed if demeaning leaves a smaller fraction of its norm. The tolerance of that
# demeaning is lower by a margin for poorly connected factors.
_ABSORPTION_TOLERANCE, _DEMEANING_TOLERANCE = 1e-6, 1e-9
# The number of alternations between slopes and effects, and of bisquare steps, in the start.
_START_ROUND_COUNT = 3


@dataclass(frozen=True, eq=False)
class AbsorbedProblem:
    """The model ``y = beta @ columns + factors.expand(effects) + noise``.

    Attributes
    ----------
    columns
        The demeaned working design, ``(X @ basis).T - factors.expand(column_effects)``.
    y
        The working responses, ``(response - response_shift) / response_scale``.
    """

    factors: AbsorbedFactors
    columns: Array
    basis: Array
    column_effects: Array
    y: Array
    response_shift: float
    response_scale: float

    def demean(self, weights: Array) -> AbsorbedProblem:
        """Return the same model, with columns orthogonal to the levels under `weights`."""
        change = self.factors.fit_column_effects(self.columns, weights, 1e-3)
        return replace(
            self,
            columns=self.columns - self.factors.expand(change),
            column_effects=self.column_effects + change,
        )


def make_absorbed_problem(
    X: Array, y: Array, terms: Sequence[str], factors: AbsorbedFactors
) -> AbsorbedProblem:
    """Demean and standardize finite data, or raise a ValueError that names an absorbed term."""
    center, scale, _ = compute_location_scale(np.c_[subsample_rows(X), subsample_rows(y)].T, 0.5)
    scale[scale == 0] = 1.0
    columns = np.subtract(X.T, center[:-1, None], order="C")
    weights = compute_row_weights((columns / scale[:-1, None]).clip(-1e100, 1e100))
    norms = np.linalg.norm(columns * np.sqrt(weights), axis=1)
    column_effects = factors.fit_column_effects(columns, weights, _DEMEANING_TOLERANCE)
    columns -= factors.expand(column_effects)
    for term, norm, column in zip(terms, norms, columns):
        if np.linalg.norm(column * np.sqrt(weights)) <= _ABSORPTION_TOLERANCE * norm:
            raise ValueError(
                f"Column {term!r} is collinear with the absorbed factors, so it has no "
                "coefficient. Drop it."
            )
    design = standardize_design(columns.T, terms)
    column_effects += center[:-1, None] / len(factors.indices)
    return AbsorbedProblem(
        factors, design.columns, design.basis, design.basis.T @ column_effects,
        ((y - center[-1]) / scale[-1]).clip(-1e100, 1e100), center[-1], scale[-1],
    )  # fmt: skip


def find_absorbed_start(problem: AbsorbedProblem) -> tuple[Array, float, Array]:
    """Return slopes, a scale and effects that resist outliers.

    The slopes are the S-estimate of differences between rows of one level, in which its effect
    cancels. A fraction e of bad rows affects 1 - (1 - e)² of them, so the breakdown point is 29%.
    """
    factors, columns = problem.factors, problem.columns
    levels = max(factors.indices, key=np.ptp)
    # The fractional part shuffles each level's rows, independently of their order in the data.
    order = (levels + 1009 * (problem.y + np.abs(columns).sum(axis=0)) % 1 / 2).argsort()
    is_pair = np.diff(levels[order]) == 0
    first, second = order[:-1][is_pair], order[1:][is_pair]
    differences = columns.take(first, axis=1) - columns.take(second, axis=1)
    sparse = not compute_location_scale(subsample_rows(differences.T).T)[2].all()
    beta, effects = np.zeros(len(columns)), np.zeros(factors.level_count)
    for _ in range(_START_ROUND_COUNT if len(factors.indices) > 1 else 1):
        partial_residuals = problem.y - factors.expand(effects)
        y = partial_residuals[first] - partial_residuals[second]
        beta, scale = compute_s_estimate(
            make_search_sample(differences, y, np.ones(y.size), sparse), sparse
        )
        effects = factors.polish(problem.y - beta @ columns)
    scale /= np.sqrt(2)
    # A median interpolates one row of its level, and such zeros would shrink the fitted scale.
    for _ in range(_START_ROUND_COUNT):
        residuals = problem.y - beta @ columns - factors.expand(effects)
        weights = Tukey().weight(residuals / scale)
        effects += factors.fit_effects(residuals, weights, factors.sum_by_level(weights), 0.1)
    return beta, scale, effects
