"""Networks from MATPOWER case files."""

import os
from io import BytesIO
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from scipy.io import loadmat

from hellingerpm.grid.networks.case_file import NETWORK_FIELDS, parse_case_file
from hellingerpm.grid.networks.matlab import MatlabSyntaxError
from hellingerpm.grid.networks.network import Network, from_branches
from hellingerpm.grid.networks.tables import format_label_list, read_numeric_column

_BUS = ("bus", "type", "Pd", "Qd", "Gs", "Bs", "area", "Vm", "Va")
_BRANCH = (
    "from_bus", "to_bus", "r", "x", "b", "rateA", "rateB", "rateC", "ratio", "shift_degree",
    "in_service",
)  # fmt: skip
_REFERENCE, _ISOLATED = 3, 4


def from_matpower(path: str | os.PathLike[str]) -> Network:
    """Read a network from a MATPOWER ``.m`` or ``.mat`` case file.

    Buses keep their numbers, and branches are numbered from 1 in the file's order. Meters read MW
    and Mvar, and count generation as positive. The file is parsed, never run. A statement that
    could alter the network is rejected with its line number, except the usual conversion from ohms.
    """
    matrices = _load_mat_file(path) if Path(path).suffix.lower() == ".mat" else _parse_m_file(path)
    base_mva = float(
        read_numeric_column(_read_matrix(matrices, "baseMVA", ("baseMVA",)), "baseMVA")[0]
    )
    if base_mva <= 0:
        raise ValueError(f"mpc.baseMVA must be positive; got {base_mva}.")
    bus, branch = _read_matrix(matrices, "bus", _BUS), _read_matrix(matrices, "branch", _BRANCH)
    labels, kind = read_numeric_column(bus, "bus"), read_numeric_column(bus, "type")
    if (invalid := (labels % 1 != 0) | ~np.isin(kind, (1, 2, _REFERENCE, _ISOLATED))).any():
        raise ValueError(
            f"Rows {format_label_list(bus.index[invalid])} of mpc.bus need an integer bus number "
            "and a type from 1 to 4."
        )
    labels = labels.astype(int)
    if not (slack := kind == _REFERENCE).any():
        raise ValueError(f"{path} has no reference bus (type 3).")
    shunts = {
        "g": read_numeric_column(bus, "Gs") / base_mva,
        "b": read_numeric_column(bus, "Bs") / base_mva,
    }
    ratio = read_numeric_column(branch, "ratio")
    return from_branches(
        branch.assign(ratio=np.where(ratio == 0, 1.0, ratio)),
        pd.DataFrame({**shunts, "in_service": kind != _ISOLATED}, index=labels),
        reference=dict(zip(labels[slack], read_numeric_column(bus, "Va")[slack])),
        base_mva=base_mva,
    )


def _parse_m_file(path: str | os.PathLike[str]) -> dict[str, Any]:
    # An undecodable byte becomes U+FFFD, which the parser rejects outside comments and strings.
    source = Path(path).read_text(encoding="utf-8-sig", errors="replace")
    try:
        return parse_case_file(source)
    except MatlabSyntaxError as error:
        raise ValueError(f"{path}, {error}") from None


def _load_mat_file(path: str | os.PathLike[str]) -> dict[str, Any]:
    content = BytesIO(Path(path).read_bytes())
    try:
        case = loadmat(content, simplify_cells=True)["mpc"]
        return {name: np.atleast_2d(case[name]).real.tolist() for name in NETWORK_FIELDS}
    except Exception as error:
        raise ValueError(
            f"{path} is not a MAT-file of version 7 or less that holds a case named mpc."
        ) from error


def _read_matrix(matrices: dict[str, Any], name: str, columns: tuple[str, ...]) -> pd.DataFrame:
    if not (rows := matrices[name]):
        raise ValueError(f"The file has no mpc.{name}; is it a MATPOWER case of version 2?")
    column_count = max(len(columns), len(rows[0]))
    for number, row in enumerate(rows, 1):
        if len(row) != column_count:
            raise ValueError(
                f"Row {number} of mpc.{name} has {len(row)} entries, not {column_count}."
            )
        if text_entries := [entry for entry in row[: len(columns)] if isinstance(entry, str)]:
            raise ValueError(f"Row {number} of mpc.{name} holds {text_entries[0]!r}, not a number.")
    table = [row[: len(columns)] for row in rows]
    return pd.DataFrame(table, columns=columns, index=pd.RangeIndex(1, len(rows) + 1))
