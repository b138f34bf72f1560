"""The smallest critical set: the fewest rows whose removal lowers the rank (NP-hard)."""

from dataclasses import dataclass
from itertools import batched, combinations
from math import comb

import numpy as np

from hellingerpm.numerics.compilation import Array

# A squared sine of an angle below this counts as zero.
TOLERANCE = 1e-10
_MAX_PROJECTOR_ROWS = 2000


@dataclass
class OperationBudget:
    """The remaining number of operations. The default takes a few seconds."""

    remaining: float = 6e8

    def try_spend(self, cost: int | float) -> bool:
        """Subtract `cost` and return True, or return False if it exceeds the remainder."""
        if cost > self.remaining:
            return False
        self.remaining -= cost
        return True


def bound_critical_set_size(
    basis: Array, upper_bound: int, budget: OperationBudget
) -> tuple[int, int]:
    """Return bounds on the fewest nonzero entries of a vector spanned by orthonormal `basis`.

    `upper_bound` is a known bound. The results are equal unless `budget` is exhausted.
    """
    basis = basis[np.vecdot(basis, basis) > TOLERANCE**2]
    row_count, rank = basis.shape
    upper = min(upper_bound, row_count - rank + 1)
    if rank == 1:
        return row_count, row_count
    if np.vecdot(basis, basis).max() > 1 - TOLERANCE:
        return 1, 1
    # Enumerate either the hyperplanes through rank - 1 rows, or the subsets by increasing size.
    hyperplane_cost = comb(row_count, rank - 1) * (rank**3 + 3 * row_count + 500)
    costs_by_size = [
        comb(row_count, size - 2) * (row_count**2 + 4000) for size in range(2, min(upper, 40))
    ]
    if (upper > 40 or hyperplane_cost < sum(costs_by_size)) and budget.try_spend(hyperplane_cost):
        size = row_count - _count_max_coplanar(basis)
        return size, size
    if row_count > _MAX_PROJECTOR_ROWS:
        return 2, upper
    residual_maker = np.eye(row_count) - basis @ basis.T
    for size in range(2, upper):
        if size - 2 >= len(costs_by_size) or not budget.try_spend(costs_by_size[size - 2]):
            return size, upper
        if _has_critical_set(residual_maker, size):
            return size, size
    return upper, upper


def _count_max_coplanar(basis: Array) -> int:
    row_count, rank = basis.shape
    directions = basis / np.linalg.norm(basis, axis=1, keepdims=True)
    max_count = 0
    for subsets in batched(
        combinations(range(row_count), rank - 1), max(1, 1_000_000 // (row_count * rank))
    ):
        spanning = directions[np.array(subsets)].transpose(0, 2, 1)
        # Dependent rows give an arbitrary hyperplane, whose count cannot exceed the maximum.
        normals = np.linalg.qr(spanning, mode="complete").Q[:, :, -1]
        max_count = max(max_count, ((normals @ directions.T) ** 2 < TOLERANCE**2).sum(axis=1).max())
    return int(max_count)


def _has_critical_set(covariance: Array, size: int) -> bool:
    """Whether some `size` rows have a singular residual covariance, given that no fewer do."""
    variances = covariance.diagonal()
    if size == 2:
        conditional_variances = variances - covariance**2 / variances[:, None]
        np.fill_diagonal(conditional_variances, 1.0)
        return bool((conditional_variances < TOLERANCE).any())
    for row in range(len(covariance) - size + 1):
        column = covariance[row, row + 1 :]
        schur_complement = covariance[row + 1 :, row + 1 :] - np.outer(
            column, column / variances[row]
        )
        if _has_critical_set(schur_complement, size - 1):
            return True
    return False
