"""The split of observations into the folds of a cross-validation."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from hellingerpm.inference.dependence import RowDependence
from hellingerpm.numerics.compilation import Array


@dataclass(frozen=True, eq=False)
class Folds:
    """The number of each row's observations that each fold holds out.

    Attributes
    ----------
    held_out
        Of shape (folds, rows). A row is in several folds only if it has a frequency weight.
    units
        The index of each row's cluster or block of consecutive rows, or None if independent.
    """

    held_out: Array
    units: Array | None

    @cached_property
    def entries(self) -> tuple[Array, ...]:
        """The fold and the row of each nonzero count in `held_out`, ordered by fold."""
        return np.nonzero(self.held_out)

    def compute_standard_errors(self, scores: Array, weights: Array) -> Array:
        """Return the standard error of each total, from `scores` of shape (models, entries).

        `weights` multiply the entries' observations, and are zero for entries that are left out.
        """
        frequencies, rows = self.held_out[self.entries] * (weights > 0), self.entries[1]
        means = scores @ (frequencies * weights) / (frequencies @ weights)
        deviations = (scores - means[:, None]) * weights
        if self.units is None:
            squares, unit_count = deviations**2 @ frequencies, frequencies.sum()
        else:
            sums = np.array(
                [np.bincount(self.units[rows], own * frequencies) for own in deviations]
            )
            squares, unit_count = np.square(sums).sum(axis=1), sums.shape[1]
        return np.sqrt(squares * unit_count / max(unit_count - 1, 1))


def make_folds(
    frequencies: Array, dependence: RowDependence, fold_count: int, rng: np.random.Generator
) -> Folds:
    """Assign observations or whole clusters to folds at random, or cut a series into periods."""
    row_count, units = frequencies.size, None
    if dependence.clusters:
        # Of two cluster variables, the one with fewer clusters has the larger ones.
        units = dependence.clusters[int(np.argmin(dependence.cluster_counts))]
        row_folds = (rng.permutation(units.max() + 1) % fold_count)[units]
    elif dependence.hac_lags:
        # Sums over blocks of this length have the variance of a Bartlett window of that many lags.
        units = np.arange(row_count) // (dependence.hac_lags + 1)
        row_folds = units * fold_count // (units[-1] + 1)
    elif (frequencies == 1).all():
        row_folds = rng.permutation(row_count) % fold_count
    else:
        fold_count = min(fold_count, int(frequencies.sum()))
        counts = rng.multinomial(frequencies.astype(np.int64), np.full(fold_count, 1 / fold_count))
        return Folds(counts.T[counts.any(axis=0)].astype(np.float64), None)
    return Folds((np.unique(row_folds)[:, None] == row_folds) * frequencies, units)
