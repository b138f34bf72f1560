"""A one-line diagram that marks the bad and ambiguous meters."""

import json
from collections.abc import Mapping
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from scipy import sparse

from hellingerpm.grid.measurements.meters import Meters
from hellingerpm.grid.networks.network import Network
from hellingerpm.grid.networks.tables import format_label_list
from hellingerpm.grid.plots.graph_layout import compute_graph_layout
from hellingerpm.numerics.compilation import Array
from hellingerpm.plots.canvas import (
    DATA_COLOR,
    MODEL_COLOR,
    OUTLIER_COLOR,
    add_legend,
    get_or_create_axes,
)

_MAX_LABELED_BUSES = 60


def plot_network(
    network: Network,
    meters: Meters,
    verdicts: Array,
    ambiguous: Array,
    ax: Axes | None = None,
    positions: Mapping[Any, Any] | None = None,
) -> Axes:
    """Draw buses and branches. A flow meter's marker is on its branch, near its terminal."""
    terminal_bus, opposite_bus = _get_terminal_buses(network)
    in_service = np.repeat(network.circuit.branches.in_service, 2)
    drawn = np.flatnonzero(terminal_bus >= 0)
    # Fused buses are joined to the first of them.
    energized = np.flatnonzero(network.nodes >= 0)
    switches = np.array([energized, network.get_first_bus_indices()[network.nodes[energized]]])
    points = _get_bus_positions(
        network, positions, np.hstack([[terminal_bus[drawn], opposite_bus[drawn]], switches])
    )
    ax = get_or_create_axes(ax)
    marker_size = min(2500 / len(points), 45)
    line_width = np.clip(np.sqrt(marker_size) / 4, 0.2, 0.9)

    half_branches = np.stack(
        [points[terminal_bus], (points[terminal_bus] + points[opposite_bus]) / 2], axis=1
    )
    solid = np.vstack([half_branches[drawn[in_service[drawn]]], points[switches.T]])
    for segments, style in ((solid, "solid"), (half_branches[drawn[~in_service[drawn]]], "dotted")):
        lines = LineCollection(
            list(segments), colors="0.7", linewidths=line_width, linestyles=style
        )
        ax.add_collection(lines).set_zorder(1)
    ax.scatter(
        points[:, 0], points[:, 1], s=marker_size / 2, color=DATA_COLOR, linewidths=0, zorder=2
    )
    if ambiguous.any():
        ax.scatter(
            points[ambiguous, 0],
            points[ambiguous, 1],
            s=4 * marker_size + 30,
            facecolors="none",
            edgecolors=MODEL_COLOR,
            linewidths=1,
            zorder=4,
            label=f"ambiguous bus ({ambiguous.sum():,})",
        )
    meter_points = points[meters.bus]
    on_branch = meters.terminal >= 0
    meter_points[on_branch] += (
        points[opposite_bus[meters.terminal[on_branch]]] - meter_points[on_branch]
    ) / 4
    for verdict, marker, color in (("bad", "x", OUTLIER_COLOR), ("ambiguous", "+", MODEL_COLOR)):
        if (marked := verdicts == verdict).any():
            area = min(1.5 * marker_size + 6, 6000 / marked.sum())
            ax.scatter(
                meter_points[marked, 0],
                meter_points[marked, 1],
                s=area,
                marker=marker,
                color=color,
                zorder=3,
                linewidths=0.2 + np.sqrt(area) / 6,
                label=f"{verdict} meter ({marked.sum():,})",
            )
    if len(points) <= _MAX_LABELED_BUSES:
        for label, point in zip(network.buses, points):
            ax.annotate(
                str(label), point, (4, 4), textcoords="offset points", size=8, parse_math=False
            )
    add_legend(ax)
    if legend := ax.get_legend():
        for handle in filter(None, legend.legend_handles):
            handle.set(sizes=[35], linewidth=1.2)
    ax.set_aspect("equal", adjustable="datalim")
    ax.set_axis_off()
    return ax


def _get_terminal_buses(network: Network) -> tuple[Array, Array]:
    """Return each terminal's bus, and the bus towards which its branch is drawn; or -1."""
    terminal_bus, opposite_bus = np.full((2, network.circuit.branches.ends.size), -1)
    for elements in network.elements.values():
        terminal_bus[elements.terminals] = elements.buses
        opposite_bus[elements.terminals] = elements.buses[:, [1, 0, 0][: len(elements.sides)]]
    return terminal_bus, opposite_bus


def _get_bus_positions(network: Network, given: Mapping[Any, Any] | None, edges: Array) -> Array:
    if given is not None:
        if missing := [bus for bus in network.buses if bus not in given]:
            raise ValueError(f"positions lacks the buses {format_label_list(missing)}.")
        return np.array([given[bus] for bus in network.buses], dtype=float)
    if network.geodata is not None and all(isinstance(text, str) for text in network.geodata):
        return np.array([json.loads(text)["coordinates"][:2] for text in network.geodata], float)
    shape = (len(network.buses),) * 2
    return compute_graph_layout(
        sparse.csr_array((np.ones(edges.shape[1]), edges.astype(np.int32)), shape)
    )
