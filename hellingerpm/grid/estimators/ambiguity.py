"""Alternative subsets of accepted measurements with nearly the same cost as the estimate's."""

from typing import NamedTuple

import numpy as np
from scipy import sparse

from hellingerpm.grid.estimators import subset_search
from hellingerpm.grid.estimators.least_squares import (
    ResidualAnalysis,
    StateEstimate,
    analyze_residuals,
)
from hellingerpm.grid.linalg.gain import GainMatrix
from hellingerpm.grid.linalg.observability import find_unobservable_states
from hellingerpm.grid.measurements.equations import MeasurementEquations
from hellingerpm.numerics.compilation import Array

# An alternative counts if its likelihood ratio is at least 1/100.
_MAX_COST_INCREASE = 2 * np.log(100)
# A state is ambiguous if an alternative changes it by more than this many standard errors.
_MIN_STATE_SHIFT = 3.0


class AlternativeSubset(NamedTuple):
    """Rows to flip between accepted and rejected, and the change in the sum of squares."""

    rows: Array
    squares_change: float


class Ambiguity(NamedTuple):
    """The alternative subsets, and masks of the rows and states in which they differ.

    `states` includes `unobservable_states`, which the accepted rows do not determine.
    """

    alternatives: list[AlternativeSubset]
    rows: Array
    states: Array
    unobservable_states: Array

    def select_accepted_rows(self, accepted: Array, counts: Array) -> Array:
        """Return the rows to accept, if rejecting a row costs `counts` times the usual penalty."""
        penalties = subset_search.REJECTION_PENALTY * np.where(accepted, counts, -counts)
        changes = np.array(
            [squares_change + penalties[rows].sum() for rows, squares_change in self.alternatives]
        )
        flipped = np.zeros_like(accepted)
        for k in np.argsort(changes)[: np.sum(changes < 0)]:
            if not flipped[self.alternatives[k].rows].any():
                flipped[self.alternatives[k].rows] = True
        return accepted ^ flipped


def find_ambiguity(equations: MeasurementEquations, estimate: StateEstimate) -> Ambiguity:
    """Find subsets that exchange rejected for accepted rows at a small increase in cost."""
    accepted, gain = estimate.accepted, equations.allocate_gain()
    _, jacobian = equations.linearize(estimate.state)
    rows = np.zeros(len(accepted), dtype=bool)
    unobservable = find_unobservable_states(gain, jacobian, accepted, equations.free)
    analysis = analyze_residuals(equations, gain, estimate.state, accepted)
    residuals, _, inverse = analysis
    groups = subset_search.find_fundamental_sets(equations, ~accepted)
    moves = subset_search.find_exchange_moves(
        inverse, groups, residuals, accepted, _MAX_COST_INCREASE
    )
    alternatives = {
        tuple(move) for padded in moves.rows if accepted[move := padded[padded >= 0]].any()
    }
    for rejected_row in {
        row for alternative in alternatives for row in alternative if not accepted[row]
    }:
        alternatives |= _find_pairwise_swaps(rejected_row, analysis, accepted, gain, jacobian)

    limits, states, evaluated = (
        _MIN_STATE_SHIFT * np.sqrt(inverse.compute_variances()),
        unobservable.copy(),
        [],
    )
    for alternative in map(np.array, sorted(alternatives)):
        signs = np.diag(np.where(accepted[alternative], -1.0, 1.0))
        multipliers = np.linalg.lstsq(
            signs + inverse.compute_block(alternative), residuals[alternative]
        )[0]
        evaluated.append(AlternativeSubset(alternative, residuals[alternative] @ multipliers))
        rows[alternative] = True
        states |= np.abs(gain.solve(jacobian[alternative].T @ multipliers)) > limits
    return Ambiguity(evaluated, rows, states, unobservable)


def _find_pairwise_swaps(
    row: int,
    analysis: ResidualAnalysis,
    accepted: Array,
    gain: GainMatrix,
    jacobian: sparse.csr_array,
) -> set[tuple[int, ...]]:
    """Return the exchanges of `row` for one accepted row anywhere, as in a critical set."""
    residuals, leverages, _ = analysis
    covariance = jacobian @ gain.solve(jacobian[[row]].toarray()[0])
    response = covariance / (1 + leverages[row])
    normalized = subset_search.normalize_residuals(
        residuals - response * residuals[row], leverages - response * covariance, accepted
    )
    change = residuals[row] ** 2 / (1 + leverages[row]) - normalized**2
    tied = (
        accepted & (change < _MAX_COST_INCREASE) & (normalized**2 > subset_search.REJECTION_PENALTY)
    )
    return {(min(row, other), max(row, other)) for other in map(int, np.flatnonzero(tied))}
