"""Construction of the measurement equations, and their mapping to meters and buses."""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from hellingerpm.grid.measurements.equations import (
    CURRENT_MAGNITUDE,
    LINEAR,
    POWER,
    VOLTAGE_MAGNITUDE,
    MeasurementEquations,
)
from hellingerpm.grid.measurements.meters import CURRENT, VA, VM, Meters, P, Q
from hellingerpm.grid.networks.network import Network
from hellingerpm.grid.networks.state_basis import build_state_basis
from hellingerpm.numerics.compilation import Array
from hellingerpm.numerics.validation import check_choice

MODELS = ("ac", "dc")
# A larger weight ratio only worsens the condition number of the gain matrix.
_MIN_ZERO_INJECTION_SIGMA_RATIO = 0.01


class MeterMapping(NamedTuple):
    """The equations, and the mapping from their rows and states to meters and buses.

    Attributes
    ----------
    row, readings
        Each meter's row (-1 if it has none) and value. A meter has a row to itself, except that
        injections at buses fused by a switch are known only as a sum, and share one.
    variance_fraction
        Each meter's fraction of its row's variance.
    bus_map, bus_offset
        ``bus_map @ state + bus_offset`` holds the buses' angles in degrees, then their magnitudes.
    """

    equations: MeasurementEquations
    row: Array
    readings: Array
    variance_fraction: Array
    bus_map: sparse.csr_array
    bus_offset: Array

    def broadcast_to_meters(self, values: Array, missing: Any = np.nan) -> Array:
        """Return the value of each meter's row."""
        return np.append(values, missing)[self.row]

    def get_first_meter_indices(self) -> Array:
        """Return the first meter of each row."""
        rows, first = np.unique(self.row, return_index=True)
        return first[rows >= 0]

    def compute_bus_voltages(self, state: Array) -> Array:
        """Return the buses' angles in degrees, then their magnitudes."""
        return self.bus_map @ state + self.bus_offset

    def wrap_angles(self, state: Array) -> MeterMapping:
        """Return a mapping in which the angles of this AC state lie in [-180, 180] degrees."""
        revolutions = np.round(np.nan_to_num(self.compute_bus_voltages(state)) / 360) * (
            self.equations.states_per_node - 1
        )
        revolutions[len(revolutions) // 2 :] = 0
        return self._replace(bus_offset=self.bus_offset - 360 * revolutions)

    def get_bus_mask(self, states: Array) -> Array:
        """Return a mask of the buses whose angle or magnitude is in the mask `states`."""
        return (self.bus_map @ states).reshape(2, -1).any(axis=0)

    def predict_meters(self, state: Array) -> Array:
        """Return each meter's predicted value. A sum's residual is allocated by variance."""
        predicted, reading = self.equations.predict(state), self.equations.reading
        angles = self.equations.angle_rows
        predicted[angles] += 360 * np.round((reading - predicted)[angles].clip(-720, 720) / 360)
        with np.errstate(invalid="ignore"):
            allocated = self.readings - self.variance_fraction * self.broadcast_to_meters(
                reading - predicted
            )
        return np.where(self.variance_fraction < 1, allocated, self.broadcast_to_meters(predicted))


def build_meter_mapping(
    network: Network, meters: Meters, model: str, shunt_fraction: float = 1.0
) -> MeterMapping:
    """Build the measurement equation of each meter that `model` supports."""
    check_choice("model", model, MODELS)
    usable = meters.bus >= 0
    if model == "dc":
        usable &= np.isin(meters.quantity, (P, VA))
    node = network.nodes[meters.bus]
    on_branch = meters.terminal >= 0
    node[on_branch] = network.circuit.terminal_nodes[meters.terminal[on_branch]]
    representative, reading, sigma = _sum_fused_injections(network, meters, usable, node)
    representatives = np.flatnonzero(representative == np.arange(len(representative)))
    if not representatives.size:
        raise ValueError(f"None of the meters enters the {model.upper()} model.")
    equations = _build_equations(
        network,
        model,
        meters.quantity[representatives],
        node[representatives],
        meters.terminal[representatives],
        network.base_current[meters.bus[representatives]],
        reading[representatives],
        sigma[representatives],
    )
    equations = replace(equations, shunt_fraction=shunt_fraction)
    row = np.where(representative < 0, -1, np.searchsorted(representatives, representative))
    variance_fraction = meters.sigma**2 / np.bincount(row + 1, meters.sigma**2)[row + 1]
    return MeterMapping(
        equations,
        row,
        meters.value,
        variance_fraction,
        *_build_bus_map(network, equations.states_per_node),
    )


def _build_bus_map(network: Network, states_per_node: int) -> tuple[sparse.csr_array, Array]:
    bus_count, energized = len(network.buses), np.flatnonzero(network.nodes >= 0)
    components = np.arange(states_per_node)[:, None]
    rows, columns = (
        energized + bus_count * components,
        network.nodes[energized] * states_per_node + components,
    )
    units = np.repeat([np.degrees(1.0), 1.0][:states_per_node], len(energized))
    shape = (2 * bus_count, network.circuit.node_count * states_per_node)
    offset = np.full((2, bus_count), np.nan)
    # The DC model holds every magnitude at 1.
    offset[0, energized], offset[1, energized] = 0.0, float(states_per_node == 1)
    return sparse.csr_array((units, (rows.ravel(), columns.ravel())), shape), offset.ravel()


def _sum_fused_injections(
    network: Network, meters: Meters, usable: Array, node: Array
) -> tuple[Array, Array, Array]:
    """Return each meter's representative, and the reading and sigma of the summed rows.

    Sets `node` to -1 for the injections that must be zero.
    """
    representative = np.where(usable, np.arange(len(usable)), -1)
    reading, sigma = meters.value.copy(), meters.sigma.copy()
    energized, node_count = network.nodes >= 0, network.circuit.node_count
    bus_counts = np.bincount(network.nodes[energized], minlength=node_count)
    injection_bus_counts = np.bincount(
        network.nodes[energized & network.has_injection], minlength=node_count
    )
    injections = usable & (meters.terminal < 0) & (meters.quantity <= Q) & (node >= 0)
    fused = injections & (bus_counts[node] > 1)
    zero_injection = fused & (injection_bus_counts[node] > 0) & ~network.has_injection[meters.bus]
    node[zero_injection] = -1
    summed = np.flatnonzero(fused & ~zero_injection)
    keys = 2 * node[summed] + meters.quantity[summed]
    order = np.argsort(keys, kind="stable")
    for group in np.split(summed[order], np.flatnonzero(np.diff(keys[order])) + 1):
        buses, bus_index = np.unique(meters.bus[group], return_inverse=True)
        if len(buses) and len(buses) < injection_bus_counts[node[group[0]]]:
            # An incomplete sum of injections has no measurement equation.
            representative[group] = -1
        elif len(buses) > 1:
            precision = np.bincount(bus_index, sigma[group] ** -2.0)
            with np.errstate(over="ignore", invalid="ignore"):
                total = np.sum(reading[group] / sigma[group] ** 2 / precision[bus_index])
            representative[group], reading[group[0]] = group[0], np.nan_to_num(total, nan=np.inf)
            sigma[group[0]] = np.sqrt(np.sum(1 / precision))
    return representative, reading, sigma


def _build_equations(
    network: Network,
    model: str,
    quantity: Array,
    node: Array,
    terminal: Array,
    base_current: Array,
    reading: Array,
    sigma: Array,
) -> MeasurementEquations:
    circuit, ac = network.circuit, model == "ac"
    node_count, row_count, states_per_node = circuit.node_count, len(node), 1 + ac
    energized = node >= 0
    flow = np.flatnonzero(energized & (terminal >= 0))
    injection = np.flatnonzero(energized & (terminal < 0) & (quantity <= Q))
    unit = np.where(quantity == CURRENT, base_current, network.base_mva).astype(complex)
    unit[quantity == Q] *= 1j
    unit[injection] *= network.injection_sign

    # An injection is the sum of the flows that leave its node.
    ends = circuit.terminal_nodes
    connected = np.flatnonzero(ends >= 0)
    incidence = sparse.csr_array(
        (np.ones(connected.size), (ends[connected], connected)), (node_count, ends.size)
    )
    sums = incidence[node[injection]].tocoo()
    rows, terminals = np.r_[flow, injection[sums.row]], np.r_[terminal[flow], sums.col]
    selection = sparse.csr_array((unit[rows], (rows, terminals)), (row_count, ends.size))
    matrix, constants = (
        (circuit.build_admittance_matrix(), np.zeros(ends.size))
        if ac
        else circuit.build_susceptance_matrix()
    )
    current_entries = (selection @ matrix).tocoo()

    # The sparsity pattern of every energized row includes its own node, possibly as a zero.
    energized_rows = np.flatnonzero(energized)
    direct = np.select(
        [quantity[energized_rows] == VM, quantity[energized_rows] == VA],
        [1.0, np.degrees(1.0)],
        0.0,
    )
    coefficients = sparse.csr_array(
        (
            np.r_[current_entries.data, direct],
            (
                np.r_[current_entries.row, energized_rows],
                np.r_[current_entries.col, node[energized_rows]],
            ),
        ),
        (row_count, node_count),
    )
    coefficients.sort_indices()
    shunt = np.zeros(row_count)
    shunt[injection] = (unit[injection] * circuit.shunt[node[injection]]).real
    forms = np.array(
        [POWER, POWER, CURRENT_MAGNITUDE, VOLTAGE_MAGNITUDE, LINEAR] if ac else [LINEAR] * 5
    )
    flat_start, free = (
        np.ones(node_count * states_per_node),
        np.ones(node_count * states_per_node, dtype=bool),
    )
    flat_start[::states_per_node], free[circuit.references * states_per_node] = (
        circuit.compute_flat_start_angles(),
        False,
    )
    return MeasurementEquations(
        coefficients=coefficients,
        form=forms[quantity],
        node=np.maximum(node, 0),
        offset=(selection @ constants).real,
        shunt=shunt,
        angle_rows=np.flatnonzero(quantity == VA),
        reading=reading,
        sigma=_floor_zero_injection_sigma(
            coefficients, quantity <= CURRENT, reading, sigma, np.abs(unit)
        ),
        states_per_node=states_per_node,
        flat_start=flat_start,
        free=free,
        basis=build_state_basis(circuit, free),
    )


def _floor_zero_injection_sigma(
    coefficients: sparse.csr_array, is_power: Array, reading: Array, sigma: Array, unit: Array
) -> Array:
    """Return sigma, with that of each zero injection at least 1% of its neighbors' smallest.

    The row still acts as an equality constraint: the state changes by about 1e-4 standard errors.
    """
    is_zero = is_power & (np.abs(reading) < 5 * sigma)
    per_unit_sigma = np.where(is_power & ~is_zero, sigma / unit, np.inf)
    if not is_zero.any() or np.isinf(per_unit_sigma.min()):
        return sigma
    entries = coefficients.tocoo()
    node_sigma, neighbor_sigma = (np.full(length, np.inf) for length in entries.shape[::-1])
    np.minimum.at(node_sigma, entries.col, per_unit_sigma[entries.row])
    np.minimum.at(neighbor_sigma, entries.row, node_sigma[entries.col])
    neighbor_sigma[np.isinf(neighbor_sigma)] = per_unit_sigma.min()
    return np.maximum(sigma, is_zero * _MIN_ZERO_INJECTION_SIGMA_RATIO * neighbor_sigma * unit)
