"""Least squares and median polish on the indicators of factors, without a dense design."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd
from scipy.sparse import diags_array
from scipy.sparse.linalg import LinearOperator, cg

from hellingerpm.numerics.compilation import Array

# Median polish changes little after this many sweeps (Hoaglin, Mosteller and Tukey, 1983).
_POLISH_SWEEP_COUNT = 3


@dataclass(frozen=True, eq=False)
class AbsorbedFactors:
    """Each row's level of each factor. A vector of effects holds the levels of all factors.

    Attributes
    ----------
    indices
        For each factor, each row's index into that vector.
    """

    indices: Sequence[Array]
    level_count: int

    def expand(self, effects: Array) -> Array:
        """Return the sum of each row's effects, along the last axis."""
        first, *others = (effects.take(indices, axis=-1) for indices in self.indices)
        return sum(others, first)

    def sum_by_level(self, values: Array) -> Array:
        """Return the sum of `values` in each level."""
        first, *others = (np.bincount(own, values, self.level_count) for own in self.indices)
        return sum(others, first)

    def fit_effects(self, values: Array, weights: Array, totals: Array, tol: float) -> Array:
        """Return weighted least-squares effects, given the levels' `totals` of `weights`.

        Several factors need conjugate gradients, with the relative tolerance `tol`.
        """
        sums = self.sum_by_level(weights * values)
        inverse_totals = 1 / np.where(totals > 0, totals, np.inf)
        if len(self.indices) == 1:
            return sums * inverse_totals
        gram = LinearOperator(
            (self.level_count,) * 2,
            lambda effects: self.sum_by_level(weights * self.expand(effects)),
            dtype=np.float64,
        )
        # Below this absolute tolerance the sums are rounding errors, which no effects can fit.
        min_norm = 1e-13 * np.abs(weights * values).sum() / self.level_count**0.5
        return cg(gram, sums, rtol=tol, atol=min_norm, M=diags_array(inverse_totals))[0]

    def fit_column_effects(self, columns: Array, weights: Array, tol: float) -> Array:
        """Return `fit_effects` of each column, with shape (columns, levels)."""
        totals = self.sum_by_level(weights)
        return np.array([self.fit_effects(column, weights, totals, tol) for column in columns])

    def polish(self, values: Array) -> Array:
        """Return the effects of Tukey's median polish."""
        effects = np.zeros(self.level_count)
        for indices in [*self.indices] * (_POLISH_SWEEP_COUNT if len(self.indices) > 1 else 1):
            medians = pd.Series(values - self.expand(effects)).groupby(indices).median()
            effects[medians.index] += medians.to_numpy()
        return effects

    @cached_property
    def informative(self) -> Array:
        """1 for each row, or 0 if it is alone in a level once all such rows are removed."""
        counts = np.ones(self.indices[0].size)
        while (is_singleton := self.sum_by_level(counts) == 1).any():
            counts[self.expand(is_singleton)] = 0.0
        return counts
