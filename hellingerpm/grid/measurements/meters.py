"""Validation of a measurement table, and the location of each meter in a network."""

from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from hellingerpm.data.tables import find_complete_rows
from hellingerpm.grid.networks.network import Network
from hellingerpm.grid.networks.tables import (
    find_label_indices,
    format_label_list,
    read_numeric_column,
    read_table,
)
from hellingerpm.numerics.compilation import Array
from hellingerpm.numerics.validation import warn_user

QUANTITIES = ("p", "q", "i", "v", "va", "ia")
P, Q, CURRENT, VM, VA, CURRENT_ANGLE = range(6)
# pandapower accepts measurements on these elements, but its estimator ignores them too.
_INJECTION_ELEMENTS = ("load", "gen", "sgen", "shunt", "ward", "xward", "ext_grid")


class Meters(NamedTuple):
    """One entry for each meter.

    Attributes
    ----------
    table
        The user's rows that have a value.
    row_index
        The row's index in the user's table.
    quantity
        The index in `QUANTITIES`.
    bus
        The index of the meter's bus, or -1 for an unsupported measurement type.
    terminal
        The branch end that it measures, or -1 for a bus meter.
    """

    table: pd.DataFrame
    row_index: Array
    quantity: Array
    bus: Array
    terminal: Array
    value: Array
    sigma: Array


def read_meter_table(data: Any, name: str, columns: tuple[str, ...] = ()) -> pd.DataFrame:
    """Return a table with the location columns and `columns`. ``sigma`` aliases ``std_dev``."""
    table = read_table(data, name)
    if "std_dev" not in table:
        table = table.rename(columns={"sigma": "std_dev"})
    table = read_table(table, name, ("measurement_type", "element_type", "element", *columns))
    return table if "side" in table else table.assign(side=None)


def locate_meters(network: Network, data: Any) -> Meters:
    """Validate a table in pandapower's measurement format, and locate each meter."""
    table = read_meter_table(data, "meters", ("value", "std_dev"))
    value = read_numeric_column(table, "value", finite=False)
    row_index = np.flatnonzero(find_complete_rows({"value": np.isnan(value)}, table.index))
    table, value = table.iloc[row_index], value[row_index]
    sigma = read_numeric_column(table, "std_dev", finite=False)
    valid_sigma = (sigma >= 1e-30) & (sigma <= 1e30)
    _reject_rows(table, ~valid_sigma, "need a positive std_dev, from 1e-30 to 1e30", "std_dev")

    quantity = _encode_choices(table["measurement_type"], QUANTITIES)
    choices = format_label_list(QUANTITIES)
    _reject_rows(
        table, quantity < 0, f"need a measurement_type among {choices}", "measurement_type"
    )
    kinds = ("bus", *network.elements)
    kind = _encode_choices(table["element_type"], (*kinds, *_INJECTION_ELEMENTS))
    _reject_rows(
        table, kind < 0, f"need an element_type among {format_label_list(kinds)}", "element_type"
    )
    is_voltage, is_current = (
        np.isin(quantity, (VM, VA)),
        np.isin(quantity, (CURRENT, CURRENT_ANGLE)),
    )
    _reject_rows(
        table, is_voltage & (kind > 0), "measure voltage, but not at a bus", "element_type"
    )
    _reject_rows(
        table, is_current & (kind == 0), "measure current, but not on a branch", "element_type"
    )

    bus, terminal = np.full((2, len(table)), -1)
    for code, name in enumerate(kinds):
        if (selected := kind == code).any():
            bus[selected], terminal[selected] = _locate_on_element(network, name, table[selected])
    bus[quantity == CURRENT_ANGLE] = -1
    if (bus < 0).any():
        warn_user(
            f"Meters {format_label_list(table.index[bus < 0])} are not used: they measure a "
            "current's "
            "angle or a single load or generator. Enter such a power as its bus's injection."
        )
    return Meters(table, row_index, quantity, bus, terminal, value, sigma)


def _locate_on_element(
    network: Network, kind: str, table: pd.DataFrame
) -> tuple[Array, Array | int]:
    """Return the bus and the terminal of meters on one type of element."""
    labels = network.buses if kind == "bus" else network.elements[kind].labels
    element_index = find_label_indices(labels, table["element"])
    _reject_rows(
        table, element_index < 0, f"are on a {kind} that the network does not have", "element"
    )
    if kind == "bus":
        return element_index, -1
    _, sides, terminals, buses = network.elements[kind]
    side = _encode_choices(table["side"], sides)
    if (by_bus := side < 0).any():
        side_bus = find_label_indices(network.buses, table["side"][by_bus])
        matches = buses[element_index[by_bus]] == side_bus[:, None]
        side[by_bus] = np.where(matches.any(axis=1), matches.argmax(axis=1), -1)
    _reject_rows(
        table, side < 0, f"need a side: {format_label_list(sides)} or the bus at that end", "side"
    )
    return buses[element_index, side], terminals[element_index, side]


def _encode_choices(column: pd.Series, choices: tuple[str, ...]) -> Array:
    """Return each entry's index in `choices`, ignoring case and padding, or -1."""
    codes, names = pd.factorize(column)
    normalized = [str(name).strip().lower() for name in names]
    return np.array([choices.index(s) if s in choices else -1 for s in normalized] + [-1])[codes]


def _reject_rows(table: pd.DataFrame, invalid: Array, message: str, column: str) -> None:
    if invalid.any():
        raise ValueError(
            f"Meters {format_label_list(table.index[invalid])} {message}; "
            f"the first has {column} {table[column][invalid].tolist()[0]!r}."
        )
