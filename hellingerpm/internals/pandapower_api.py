"""The private API of pandapower: its conversion of a net to a per-unit bus-branch case.

The public ``to_ppc`` drops columns that transformers need, and renumbers the branches.
pandapower is an optional dependency, so it is imported on first use.
"""

import copy
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

# The options of ``runpp`` that change the network model.
_MODEL_OPTIONS = (
    "calculate_voltage_angles", "trafo_model", "trafo3w_losses", "switch_rx_ratio",
    "consider_line_temperature", "neglect_open_switch_branches",
)  # fmt: skip


class PerUnitCase(NamedTuple):
    """The bus rows and branch rows of a converted net, including those out of service.

    Attributes
    ----------
    bus_rows
        The bus row of each bus label. Buses joined by a closed switch share a row.
    is_energized, is_reference, shunt, angle
        For each bus row: its type, its admittance to ground, and its angle setpoint in radians.
    ends, impedance, charging
        Shape (branches, 2): at each end the bus row, the series impedance and the shunt admittance.
    ratio, shift, in_service
        For each branch row: the tap ratio, the phase shift in radians, and the status.
    branch_ranges, branch_labels
        For each element table, the (start, stop) of its branch rows, and its elements' labels.
    """

    bus_rows: np.ndarray
    is_energized: np.ndarray
    is_reference: np.ndarray
    shunt: np.ndarray
    angle: np.ndarray
    ends: np.ndarray
    impedance: np.ndarray
    charging: np.ndarray
    ratio: np.ndarray
    shift: np.ndarray
    in_service: np.ndarray
    branch_ranges: dict[str, tuple[int, int]]
    branch_labels: dict[str, pd.Index]


def convert_net(net: Any) -> PerUnitCase:
    """Convert `net` with the model options of its ``user_pf_options``, without modifying it."""
    from pandapower.auxiliary import _init_runse_options
    from pandapower.pd2ppc import _pd2ppc

    net = copy.copy(net)
    for name, table in list(net.items()):
        if isinstance(table, pd.DataFrame) and len(table) and not name.startswith(("res_", "meas")):
            net[name] = table.copy()
    net["_pd2ppc_lookups"] = dict(net["_pd2ppc_lookups"])
    _init_runse_options(net, v_start="flat", delta_start="flat", calculate_voltage_angles=True)
    options = net.get("user_pf_options", {})
    net._options.update({name: options[name] for name in _MODEL_OPTIONS if name in options})
    try:
        case, internal_case = _pd2ppc(net)
    except UserWarning as error:
        raise ValueError(f"pandapower cannot model this net: {error}") from error
    except FloatingPointError as error:
        raise ValueError("A transformer of this net has a zero or missing rating.") from error
    return _read_case(net, case["bus"], case["branch"].real, internal_case["internal"]["branch_is"])


def uses_tdpf(net: Any) -> bool:
    """Return whether the user options or the last power flow enable the ``tdpf`` option."""
    return any(net.get(name, {}).get("tdpf", False) for name in ("user_pf_options", "_options"))


def _read_case(
    net: Any, bus: np.ndarray, branch: np.ndarray, in_service: np.ndarray
) -> PerUnitCase:
    from pandapower.pypower import idx_brch, idx_bus

    impedance = branch[:, idx_brch.BR_R] + 1j * branch[:, idx_brch.BR_X]
    impedance_asymmetry = branch[:, idx_brch.BR_R_ASYM] + 1j * branch[:, idx_brch.BR_X_ASYM]
    charging = branch[:, idx_brch.BR_G] + 1j * branch[:, idx_brch.BR_B]
    charging_asymmetry = branch[:, idx_brch.BR_G_ASYM] + 1j * branch[:, idx_brch.BR_B_ASYM]
    ranges = net._pd2ppc_lookups["branch"]
    labels = {kind: net[kind].index for kind in ranges}
    if "switch" in labels:
        labels["switch"] = labels["switch"][net._impedance_bb_switches]
    return PerUnitCase(
        bus_rows=net._pd2ppc_lookups["bus"],
        is_energized=bus[:, idx_bus.BUS_TYPE] != idx_bus.NONE,
        is_reference=bus[:, idx_bus.BUS_TYPE] == idx_bus.REF,
        shunt=(bus[:, idx_bus.GS] + 1j * bus[:, idx_bus.BS]) / net.sn_mva,
        angle=np.radians(bus[:, idx_bus.VA]),
        ends=branch[:, [idx_brch.F_BUS, idx_brch.T_BUS]].astype(int),
        impedance=np.column_stack([impedance, impedance + impedance_asymmetry]),
        charging=np.column_stack([charging, charging + charging_asymmetry]) / 2,
        ratio=np.where(branch[:, idx_brch.TAP] == 0, 1.0, branch[:, idx_brch.TAP]),
        shift=np.radians(branch[:, idx_brch.SHIFT]),
        in_service=in_service,
        branch_ranges=ranges,
        branch_labels=labels,
    )
