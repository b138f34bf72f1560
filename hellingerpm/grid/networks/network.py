"""A circuit with the labels, units and sign conventions of its measurements."""

import re
from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from hellingerpm.grid.networks.circuit import Branches, Circuit
from hellingerpm.grid.networks.tables import (
    find_label_indices,
    format_label_list,
    normalize_labels,
    read_numeric_column,
    read_table,
    require_unique,
)
from hellingerpm.numerics.compilation import Array
from hellingerpm.numerics.validation import check_positive

# Other tools' names for the optional columns. Ignoring one would silently change the model.
_BRANCH_COLUMN_ALIASES = {
    "r": r"(br_)?r([\W_]+p\.?u\W*)?|resistance.*",
    "b": r"(br_)?bc?([\W_]+p\.?u\W*)?|charging.*",
    "ratio": r"tap([\W_]?ratio)?|turns[\W_]ratio",
    "shift_degree": r"(phase[\W_]?)?shift.*|angle",
    "in_service": r"(br_)?status|in\W?service|closed",
}
_BUS_COLUMN_ALIASES = {"g": r"gs|g_(pu|shunt)", "b": r"bs|b_(pu|shunt)", "in_service": r"status"}


class BranchElements(NamedTuple):
    """The branches of one type. `terminals` and `buses` are indices, of shape (elements, sides)."""

    labels: pd.Index
    sides: tuple[str, ...]
    terminals: Array
    buses: Array


@dataclass(frozen=True, eq=False, repr=False)
class Network:
    """A power network, as `from_branches`, `from_matpower` and `from_pandapower` return it.

    Attributes
    ----------
    buses
        The bus labels.
    nodes
        Each bus's node in `circuit`. Buses joined by a closed switch share one.
        A de-energized bus has -1.
    elements
        The branches that can carry a meter, by their ``element_type``.
    base_mva
        One per unit of power, in the meters' units.
    base_current
        One per unit of current at each bus, in the meters' units.
    injection_sign
        1 if a bus meter counts generation as positive, -1 if it counts load as positive.
    has_injection
        Whether each bus is known to hold a load, a generator or a shunt.
    geodata
        Each bus's position as GeoJSON text, where the source has one.
    """

    circuit: Circuit
    buses: pd.Index
    nodes: Array
    elements: Mapping[str, BranchElements]
    base_mva: float
    base_current: Array
    injection_sign: float
    has_injection: Array
    geodata: Array | None = None

    def get_first_bus_indices(self) -> Array:
        """Return the index of the first bus at each node."""
        nodes, first = np.unique(self.nodes, return_index=True)
        return first[nodes >= 0]

    def __repr__(self) -> str:
        branch_count = self.circuit.branches.in_service.sum()
        return f"Network({len(self.buses):,} buses, {branch_count:,} branches)"


def from_branches(
    branches: Any,
    buses: Any = None,
    *,
    reference: Hashable | Mapping[Any, float] | None = None,
    base_mva: float = 1.0,
) -> Network:
    """Build a network from a table of branches in per unit.

    Parameters
    ----------
    branches : table
        Columns ``from_bus``, ``to_bus`` and ``x``; optionally ``r``, ``b`` (total charging),
        ``ratio`` and ``shift_degree`` (a transformer at the from end) and ``in_service``. Meters
        name a branch by its index label.
    buses : table, optional
        Labelled by its column ``bus`` or else its index, with the optional columns ``g`` and ``b``
        (a shunt, in per unit) and ``in_service``. By default, the buses that the branches name,
        sorted. Labels that differ only in whitespace or Unicode form name the same bus.
    reference
        The bus whose angle is zero, or ``{bus: degrees}`` with a bus in each island. By default,
        the last bus.
    base_mva
        One per unit of power in the meters' units. By default the meters read per unit.

    Returns
    -------
    Network
        Its bus meters count generation as positive.
    """
    branches = read_table(branches, "branches", ("from_bus", "to_bus", "x"))
    _reject_column_aliases(branches, "branches", _BRANCH_COLUMN_ALIASES)
    # In a spreadsheet, the transformer columns are blank for a line.
    branches = branches.dropna(how="all").fillna({"ratio": 1.0, "shift_degree": 0.0})
    require_unique(branches.index, "branches repeats the index labels")
    check_positive("base_mva", base_mva)
    end_labels = pd.concat([branches["from_bus"], branches["to_bus"]])
    if buses is None:
        buses = pd.DataFrame(index=_infer_bus_labels(end_labels))
    buses = read_table(buses, "buses")
    _reject_column_aliases(buses, "buses", _BUS_COLUMN_ALIASES)
    buses = buses.set_index("bus") if "bus" in buses else buses
    require_unique(normalize_labels(buses.index), "buses repeats the labels")
    ends = find_label_indices(buses.index, end_labels).reshape(2, -1).T
    impedance = read_numeric_column(branches, "r", 0.0) + 1j * read_numeric_column(branches, "x")
    ratio = read_numeric_column(branches, "ratio", 1.0)
    in_service = read_numeric_column(branches, "in_service", 1.0) != 0
    for invalid, message in (
        ((ends < 0).any(axis=1), "end at a missing or unknown bus"),
        (ends[:, 0] == ends[:, 1], "join a bus to itself"),
        (in_service & (impedance == 0), "have no impedance; merge their buses"),
        (ratio <= 0, "have a ratio that is not positive"),
    ):
        if invalid.any():
            raise ValueError(f"Branches {format_label_list(branches.index[invalid])} {message}.")

    energized = read_numeric_column(buses, "in_service", 1.0) != 0
    if not energized.any():
        raise ValueError("No bus is in service.")
    nodes = np.where(energized, np.cumsum(energized) - 1, -1)
    if reference is None:
        reference = buses.index[energized][-1]
    angles = dict(reference) if isinstance(reference, Mapping) else {reference: 0.0}
    references = np.append(nodes, -1)[find_label_indices(buses.index, pd.Series(list(angles)))]
    degrees = np.array(list(angles.values()), dtype=float)
    if not angles or (references < 0).any() or not np.isfinite(degrees).all():
        raise ValueError(
            f"reference must name buses in service, at finite angles; got {reference}."
        )

    pi_models = Branches(
        nodes[ends],
        np.column_stack([impedance, impedance]),
        np.outer(read_numeric_column(branches, "b", 0.0), [0.5j, 0.5j]),
        ratio,
        np.radians(read_numeric_column(branches, "shift_degree", 0.0)),
        in_service & energized[ends].all(axis=1),
    )
    shunt = (read_numeric_column(buses, "g", 0.0) + 1j * read_numeric_column(buses, "b", 0.0))[
        energized
    ]
    terminals = np.arange(ends.size).reshape(-1, 2)
    return Network(
        Circuit(pi_models, shunt, len(shunt), references, np.radians(degrees)),
        buses.index.rename("bus"),
        nodes,
        {"branch": BranchElements(branches.index, ("from", "to"), terminals, ends)},
        base_mva=float(base_mva),
        base_current=np.ones(len(buses)),
        injection_sign=1.0,
        has_injection=np.ones(len(buses), dtype=bool),
    )


def _infer_bus_labels(end_labels: pd.Series) -> pd.Index:
    """Return the sorted bus labels, with the shortest spelling of each normalized label."""
    labels = pd.factorize(end_labels, sort=True)[1]
    if pd.api.types.is_numeric_dtype(labels):
        return labels
    keys = normalize_labels(labels)
    by_length = np.argsort([len(str(label)) for label in labels], kind="stable")
    selected = np.sort(by_length[~keys[by_length].duplicated() & keys[by_length].notna()])
    labels, keys = labels[selected], keys[selected]
    folded = pd.Index([str(key).casefold() for key in keys])
    if (ambiguous := folded.duplicated(keep=False)).any():
        raise ValueError(
            f"The bus labels {format_label_list(labels[ambiguous])} differ only in case. Spell "
            "each bus one way, or list them in `buses` if they are distinct."
        )
    return labels


def _reject_column_aliases(table: pd.DataFrame, name: str, aliases: dict[str, str]) -> None:
    for column, pattern in aliases.items():
        matches = [label for label in table if re.fullmatch(pattern, str(label))]
        if matches and column not in table:
            raise ValueError(
                f"{name} has a column {matches[0]!r}, which is not read. Give it as {column!r}, or "
                "drop it."
            )
