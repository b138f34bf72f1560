"""The features on which a log standard deviation is regressed: normal scores and factor levels.

They are functions of the working design, and do not depend on the units or order of its columns.
"""

from typing import NamedTuple

import numpy as np
from scipy.special import ndtr, ndtri

from hellingerpm.data.design import Design
from hellingerpm.numerics.compilation import Array

# The number of quantiles, evenly spaced in normal scores, that define a variable's transform.
_KNOT_COUNT = 41
# Values closer than this fraction of the variable's central range count as tied.
_TIE_TOLERANCE = 1e-4
# A smaller level has no variance of its own: its standard deviation would have an error above 25%.
MIN_LEVEL_SIZE = 8
# In working units, a smaller value of an indicator column is rounding error.
_ZERO_TOLERANCE = 1e-8


class NormalScores(NamedTuple):
    """The normal scores of the midranks of the continuous predictors and of the fitted mean.

    Attributes
    ----------
    loadings
        Maps the working design to these variables. The last row gives the fitted mean.
    knots, knot_scores
        Each variable's quantiles, and their common normal scores.
    """

    loadings: Array
    knots: Array
    knot_scores: Array

    def compute_scores(self, columns: Array) -> Array:
        """Return each variable's normal scores, which are constant beyond its fitted range."""
        scores = np.zeros((len(self.knots), columns.shape[1]))
        for score, values, knots in zip(scores, self.loadings @ columns, self.knots):
            central_range = np.ptp(knots[_KNOT_COUNT // 3 : -(_KNOT_COUNT // 3)])
            offsets = np.linspace(0, _TIE_TOLERANCE * central_range + _ZERO_TOLERANCE, knots.size)
            # Separating tied knots upward gives their lowest score, and downward their highest.
            for separated in (knots + offsets, knots - offsets[::-1]):
                score += np.interp(values, separated, self.knot_scores) / 2
        return scores

    def compute_features(self, columns: Array) -> Array:
        """Return the normal scores, their centered squares, and the standardized ranks."""
        scores = self.compute_scores(columns)
        return np.vstack([scores, (scores**2 - 1) / 2, 12**0.5 * (ndtr(scores) - 0.5)])


class Levels(NamedTuple):
    """Factor levels, as functions of the indicator columns.

    Attributes
    ----------
    dummy_loadings, dummy_origins
        ``dummy_loadings @ columns`` differs from `dummy_origins` in the rows that have a dummy.
    loadings, origins
        The affine map from the dummies to the levels' indicators.
    """

    dummy_loadings: Array
    dummy_origins: Array
    loadings: Array
    origins: Array

    def compute_features(self, columns: Array) -> Array:
        """Return the indicator of each level."""
        dummies = np.abs(self.dummy_loadings @ columns - self.dummy_origins) > _ZERO_TOLERANCE
        return self.loadings @ dummies + self.origins

    def select(self, indices: Array) -> Levels:
        """Return some of the levels."""
        return self._replace(loadings=self.loadings[indices], origins=self.origins[indices])


def fit_normal_scores(design: Design, counts: Array, beta: Array) -> NormalScores:
    """Return the transforms of a sample of the design, whose fitted coefficients are `beta`."""
    loadings = np.vstack([_compute_column_loadings(design)[design.continuous], beta])
    variables = loadings @ design.columns
    knot_scores = np.linspace(-1, 1, _KNOT_COUNT) * -ndtri(0.5 / counts.sum())
    knots = np.empty((len(variables), _KNOT_COUNT))
    for index, order in enumerate(variables.argsort(axis=1)):
        probabilities = (counts[order].cumsum() - counts[order] / 2) / counts.sum()
        knots[index] = np.interp(ndtr(knot_scores), probabilities, variables[index, order])
    return NormalScores(loadings, knots, knot_scores)


def find_levels(design: Design, counts: Array) -> Levels:
    """Return the distinct levels that have, and that omit, at least `MIN_LEVEL_SIZE` rows.

    Consecutive dummies that share no row are one factor, whose other rows are its reference level.
    """
    dummy_loadings = _compute_column_loadings(design)[~design.continuous]
    values = dummy_loadings @ design.columns
    dummy_origins = np.take_along_axis(values, np.abs(values).argmin(axis=1)[:, None], axis=1)
    dummies = np.abs(values - dummy_origins) > _ZERO_TOLERANCE
    references: list[Array] = []
    is_covered = np.ones(counts.size, dtype=bool)
    for index in np.flatnonzero(dummies.any(axis=1)):
        if (is_covered & dummies[index]).any():
            references.append(np.zeros(len(dummies)))
            is_covered[:] = False
        references[-1][index] = -1.0
        is_covered |= dummies[index]
    loadings = np.vstack([np.eye(len(dummies)), *references])
    origins = np.r_[np.zeros(len(dummies)), np.ones(len(references))][:, None]
    indicators = loadings @ dummies + origins > 0
    sizes = indicators @ counts
    is_large = np.minimum(sizes, counts.sum() - sizes) >= MIN_LEVEL_SIZE
    distinct = {indicators[index].tobytes(): index for index in np.flatnonzero(is_large)}
    levels = Levels(dummy_loadings, dummy_origins, loadings, origins)
    return levels.select(np.array(list(distinct.values()), dtype=int))


def _compute_column_loadings(design: Design) -> Array:
    """Return the map from the working design to the original columns, each of unit scale."""
    loadings = np.linalg.inv(design.basis).T
    continuous = design.continuous
    # The intercept only shifts a continuous column, which could cost all significant digits.
    if design.constant is not None and np.count_nonzero(design.constant) == 1:
        loadings[np.ix_(continuous, design.constant != 0)] = 0.0
    return loadings / np.abs(loadings).max(axis=1, keepdims=True)
