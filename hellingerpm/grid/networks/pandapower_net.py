"""Conversion of a pandapower net to a `Network`."""

import copy
from typing import Any

import numpy as np
import pandas as pd

from hellingerpm.grid.networks.circuit import Branches, Circuit
from hellingerpm.grid.networks.network import BranchElements, Network
from hellingerpm.grid.networks.tables import format_label_list, require_unique
from hellingerpm.internals.pandapower_api import PerUnitCase, convert_net, uses_tdpf
from hellingerpm.numerics.compilation import Array

_SIDES = {
    "line": ("from", "to"),
    "trafo": ("hv", "lv"),
    "trafo3w": ("hv", "mv", "lv"),
    "impedance": ("from", "to"),
}
_INJECTION_ELEMENTS = (
    "load", "sgen", "gen", "ext_grid", "motor", "storage", "shunt", "ward", "xward", "svc", "ssc",
    "vsc", "vsc_stacked", "vsc_bipolar", "asymmetric_load", "asymmetric_sgen",
)  # fmt: skip


def is_pandapower(net: Any) -> bool:
    """Return whether `net` is a pandapower net, without importing pandapower."""
    return any(kind.__name__ == "pandapowerNet" for kind in type(net).__mro__)


def as_network(net: Any) -> Network:
    """Return a `Network` as it is, or convert a pandapower net."""
    if isinstance(net, Network):
        return net
    if is_pandapower(net):
        return from_pandapower(net)
    raise TypeError(
        "net must be a pandapower net, or a Network from from_branches or from_matpower; "
        f"got {type(net).__name__}."
    )


def from_pandapower(net: Any) -> Network:
    """Build a network from a pandapower net, which is left unchanged.

    The model is that of ``pandapower.runpp``. Meters read MW, Mvar and kA, and count load as
    positive. A bus that is out of service, or disconnected from every slack, is de-energized.
    """
    if not is_pandapower(net):
        raise TypeError(f"net must be a pandapower net; got {type(net).__name__}.")
    _check_supported(net)
    _check_tables(net)
    has_injection = _find_injection_buses(net)
    net = _replace_sources(net)
    case = convert_net(net)
    rows = case.bus_rows[net.bus.index.to_numpy()]
    energized = case.is_energized[rows]
    # Nodes that represent buses precede the internal nodes.
    states = pd.unique(rows[energized])
    order = np.r_[states, np.setdiff1d(np.arange(len(case.shunt)), states)]
    node_of_row = np.argsort(order)
    # Order the reference nodes by net.ext_grid, then by net.bus.
    sources = np.r_[net.ext_grid["bus"][net.ext_grid["in_service"]], net.bus.index].astype(int)
    reference_rows = pd.unique(case.bus_rows[sources])
    reference_rows = reference_rows[case.is_reference[reference_rows]]
    circuit = Circuit(
        _build_branches(case, node_of_row),
        case.shunt[order],
        len(states),
        node_of_row[reference_rows],
        case.angle[reference_rows],
    )
    return Network(
        circuit,
        net.bus.index.rename("bus"),
        np.where(energized, node_of_row[rows], -1),
        {
            kind: _build_elements(net, kind, case.branch_ranges[kind][0])
            for kind in _SIDES
            if len(net[kind])
        },
        base_mva=float(net.sn_mva),
        base_current=net.sn_mva / (np.sqrt(3) * net.bus["vn_kv"].to_numpy(float)),
        injection_sign=-1.0,
        has_injection=has_injection,
        geodata=net.bus["geo"].to_numpy() if "geo" in net.bus else None,
    )


def _check_supported(net: Any) -> None:
    """Reject the branches whose impedance is a result of the power flow, not a parameter."""
    if "tcsc" in net and net.tcsc["in_service"].any():
        raise ValueError("net.tcsc is not supported: enter each as an impedance at its setting.")
    if uses_tdpf(net) and "tdpf" in net.line:
        lines = net.line.index[net.line["tdpf"].isin([True]) & net.line["in_service"]]
        if len(lines):
            raise ValueError(
                f"The option tdpf is not supported: the resistance of lines "
                f"{format_label_list(lines)} "
                "depends on their current. Copy r_ohm_per_km from net.res_line to net.line, and "
                "set net.line['tdpf'] to False."
            )


def _replace_sources(net: Any) -> Any:
    """Return a shallow copy with an external grid at each slack converter, and no xward shunts.

    A converter in slack mode energizes its island at angle 0. An extended ward is an equivalent of
    an external network, so all of its power is an injection under either shunt convention.
    """
    from pandapower import create_ext_grid

    net = copy.copy(net)
    net["xward"] = net.xward.assign(pz_mw=0.0, qz_mvar=0.0)
    net["ext_grid"] = net.ext_grid.copy()
    for kind in ("vsc", "vsc_stacked", "vsc_bipolar"):
        if "control_mode_ac" in (table := net.get(kind, ())):
            for bus in table["bus"][table["in_service"] & (table["control_mode_ac"] == "slack")]:
                create_ext_grid(net, bus)
    return net


def _check_tables(net: Any) -> None:
    """Raise a ValueError that names any duplicate index or unknown bus in the element tables."""
    require_unique(net.bus.index, "net.bus repeats the labels")
    ends = {kind: [f"{side}_bus" for side in sides] for kind, sides in _SIDES.items()}
    for kind, columns in (
        ends | {kind: ["bus"] for kind in (*_INJECTION_ELEMENTS, "switch")}
    ).items():
        if not len(table := net.get(kind, ())):
            continue
        require_unique(table.index, f"net.{kind} repeats the labels")
        for column in columns:
            if (unknown := net.bus.index.get_indexer(table[column]) < 0).any():
                raise ValueError(
                    f"Rows {format_label_list(table.index[unknown])} of net.{kind} have a {column} "
                    "that is "
                    "not in net.bus."
                )


def _build_branches(case: PerUnitCase, node_of_row: Array) -> Branches:
    in_service, impedance = case.in_service.copy(), case.impedance[:, 0]
    # The output of an extended ward's voltage source is unknown, so it is part of the injection.
    in_service[slice(*case.branch_ranges.get("xward", (0, 0)))] = False
    invalid = in_service & ~(np.isfinite(impedance + case.charging[:, 0]) & (impedance != 0))
    for kind, (start, stop) in case.branch_ranges.items():
        if invalid[start:stop].any():
            labels = case.branch_labels[kind]
            labels = labels[invalid[start:stop].reshape(-1, len(labels)).any(axis=0)]
            raise ValueError(
                f"Rows {format_label_list(labels)} of net.{kind} have a zero or missing impedance."
            )
    return Branches(
        node_of_row[case.ends], case.impedance, case.charging, case.ratio, case.shift, in_service
    )


def _build_elements(net: Any, kind: str, first_branch: int) -> BranchElements:
    table, sides = net[kind], _SIDES[kind]
    first = 2 * (first_branch + np.arange(len(table)))
    # A three-winding transformer is three blocks of branches: hv-star, star-mv and star-lv.
    offsets = [0, 1] if len(sides) == 2 else [0, 2 * len(table) + 1, 4 * len(table) + 1]
    buses = [net.bus.index.get_indexer(table[f"{side}_bus"]) for side in sides]
    return BranchElements(table.index, sides, first[:, None] + offsets, np.column_stack(buses))


def _find_injection_buses(net: Any) -> Array:
    """Return a mask of the buses that have an in-service load, generator or shunt."""
    bus_columns = [(kind, "bus") for kind in _INJECTION_ELEMENTS] + [
        ("dcline", "from_bus"),
        ("dcline", "to_bus"),
    ]
    injection_buses = [
        net[kind][column].to_numpy()[net[kind]["in_service"].to_numpy(bool)]
        for kind, column in bus_columns
        if len(net.get(kind, ()))
    ]
    # A net with only a slack element has no load data, so every injection is unknown.
    if len(injection_buses) <= 1:
        return np.zeros(len(net.bus), dtype=bool)
    return net.bus.index.isin(np.concatenate(injection_buses))
