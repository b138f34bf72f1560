"""Tests for systematic errors in the measurement table or the network model."""

from collections.abc import Iterator

import numpy as np
from scipy.special import bdtrc, chdtrc

from hellingerpm.grid.estimators.hellinger import is_operating_point
from hellingerpm.grid.measurements.meters import QUANTITIES, VM
from hellingerpm.grid.networks.tables import format_label_list
from hellingerpm.grid.solution import GridSolution
from hellingerpm.grid.specification import GridSpecification

# The null hypothesis of the binomial test: meters fail independently at no more than this rate.
_MAX_FAILURE_RATE = 0.2
_MAX_RESIDUAL_SCALE = 1.5
# The p-value below which a test gives a warning.
_SIGNIFICANCE_LEVEL = 1e-3


def run_consistency_checks(
    specification: GridSpecification, solution: GridSolution
) -> Iterator[str]:
    """Yield a warning message for each sign of wrong units, signs, sigmas, slacks or switches."""
    network, meters, mapping = specification.network, specification.meters, solution.mapping
    equations, state, accepted = (
        mapping.equations,
        solution.estimate.state,
        solution.estimate.accepted,
    )
    if len(slacks := specification.released_references):
        yield (
            f"The readings contradict the angles given for the slack buses "
            f"{format_label_list(slacks)}, "
            "so only the first slack of each island is held fixed."
        )

    reads_voltage = (meters.quantity == VM) & (np.abs(meters.value - 1) < 0.5)
    if len(disconnected := np.unique(meters.bus[reads_voltage & (network.nodes[meters.bus] < 0)])):
        yield (
            f"Buses {format_label_list(network.buses[disconnected])} read a voltage, but are out "
            "of service or "
            "disconnected from every slack. Check the switches, and give each island a slack."
        )

    kind = 2 * meters.quantity + (meters.terminal >= 0)
    totals = np.bincount(kind, mapping.row >= 0).astype(int)
    rejected = np.bincount(kind, mapping.broadcast_to_meters(~accepted, False)).astype(int)
    excessive = (3 * rejected > totals) & (
        bdtrc(rejected - 1, totals, _MAX_FAILURE_RATE) < _SIGNIFICANCE_LEVEL
    )
    if descriptions := [
        f"{rejected[k]:,} of {totals[k]:,} {('bus', 'branch')[k % 2]} {QUANTITIES[k // 2]!r}"
        for k in np.flatnonzero(excessive)
    ]:
        yield (
            f"Many meters of a kind are rejected: {', '.join(descriptions)}. Check their units, "
            "signs "
            "and std_dev."
        )

    degrees_of_freedom = accepted.sum() - equations.free.sum()
    if solution.method == "hellinger" and solution.converged and degrees_of_freedom > 0:
        chi_square = np.sum(equations.compute_residuals(state)[accepted] ** 2)
        residual_scale = np.sqrt(chi_square / degrees_of_freedom)
        if (
            residual_scale > _MAX_RESIDUAL_SCALE
            and chdtrc(degrees_of_freedom, chi_square) < _SIGNIFICANCE_LEVEL**2
        ):
            yield (
                f"The residual scale of the accepted meters is at least {residual_scale:.1f} times "
                "std_dev. Good meters may be rejected, and the standard errors are too small."
            )

    if not is_operating_point(equations, state):
        yield (
            "The estimate is not a feasible operating point: vm_pu is outside 0.5 to 1.5, "
            "or a branch spans more than 90 degrees."
        )
