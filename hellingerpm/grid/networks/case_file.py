"""The statements of a MATPOWER ``.m`` case file.

Each statement either defines the network, provably leaves it unchanged, or is rejected.
"""

import math
import re
import textwrap
from dataclasses import dataclass, field
from typing import Any

from hellingerpm.grid.networks.matlab import (
    MatlabSyntaxError,
    Statement,
    evaluate_scalar,
    is_pure,
    parse_matrix,
    split_statements,
)

NETWORK_FIELDS = ("baseMVA", "bus", "branch")
# The outputs of MATPOWER's index functions, in order.
_INDEX_OUTPUTS = {
    "idx_bus": "PQ PV REF NONE BUS_I BUS_TYPE PD QD GS BS BUS_AREA VM VA BASE_KV ZONE VMAX VMIN "
    "LAM_P LAM_Q MU_VMAX MU_VMIN",
    "idx_brch": "F_BUS T_BUS BR_R BR_X BR_B RATE_A RATE_B RATE_C TAP SHIFT BR_STATUS PF QF PT QT "
    "MU_SF MU_ST ANGMIN ANGMAX MU_ANGMIN MU_ANGMAX",
    "idx_gen": "GEN_BUS PG QG QMAX QMIN VG MBASE GEN_STATUS PMAX PMIN MU_PMAX MU_PMIN MU_QMAX "
    "MU_QMIN PC1 PC2 QC1MIN QC1MAX QC2MIN QC2MAX RAMP_AGC RAMP_10 RAMP_30 RAMP_Q APF",
}
# The one-based columns that are not part of the network model: loads, limits and ratings.
_UNUSED_COLUMNS = {
    "bus": {"PD": 3, "QD": 4, "BUS_AREA": 7, "VM": 8, "ZONE": 11, "VMAX": 12, "VMIN": 13},
    "branch": {"RATE_A": 6, "RATE_B": 7, "RATE_C": 8, "ANGMIN": 12, "ANGMAX": 13},
}
_INDEX_CONSTANTS = {
    **dict.fromkeys(" ".join(_INDEX_OUTPUTS.values()).split(), math.nan),
    **_UNUSED_COLUMNS["bus"],
    **_UNUSED_COLUMNS["branch"],
    "BASE_KV": 10,
}
_HEADER = re.compile(r"function\s+\[?\s*mpc\s*\]?\s*=\s*[\w-]+\s*(\(\s*\))?")
_ASSIGNMENT = re.compile(
    r"(?P<name>[A-Za-z]\w*(?:\.\w+)*)\s*(?:\((?P<index>.*?)\))?\s*=(?!=)(?P<value>.+)", re.DOTALL
)
# The statement by which MATPOWER's distribution cases convert ohms to per unit.
_OHM_CONVERSION = re.compile(
    r"(mpc\.branch\(:,\[BR_R,?BR_X\]\))=\1/(?P<base_impedance>\(Vbase\^2/Sbase\))"
)


def parse_case_file(source: str) -> dict[str, Any]:
    """Return the `NETWORK_FIELDS` of a case file as lists of rows, or None for a missing one."""
    interpreter = _CaseInterpreter()
    for index, statement in enumerate(split_statements(source)):
        if index == 0 and _HEADER.fullmatch(statement.text):
            continue
        if not interpreter.apply_statement(statement):
            raise MatlabSyntaxError(
                statement.line_number,
                f"unsupported statement {textwrap.shorten(statement.text[:200], 80)!r}. Expected a "
                "version 2 case that does not alter its network by code: load the case in MATPOWER "
                "and write it with savecase.",
            )
    if interpreter.open_blocks:
        raise MatlabSyntaxError(interpreter.open_blocks[-1], "this 'if' has no 'end'.")
    fields = {name: interpreter.variables.get(f"mpc.{name}") for name in NETWORK_FIELDS}
    return {name: [[x]] if isinstance(x, float) else x for name, x in fields.items()}


@dataclass
class _CaseInterpreter:
    """The variables so far, the first lines of the open ``if`` blocks, and the end of the case."""

    variables: dict[str, Any] = field(
        default_factory=lambda: {name: float(x) for name, x in _INDEX_CONSTANTS.items()}
    )
    open_blocks: list[int] = field(default_factory=list)
    has_returned: bool = False

    def apply_statement(self, statement: Statement) -> bool:
        """Apply `statement` to the variables, and return whether it is supported."""
        text = statement.text
        if text == "end" and self.open_blocks:
            self.open_blocks.pop()
            return True
        if text in ("end", "endfunction", "return"):
            self.has_returned = True
            return not self.open_blocks
        if self.has_returned:
            return False
        if text == "define_constants" or (text == "else" and self.open_blocks):
            return True
        if condition := re.fullmatch(r"if\b(.+)", text, re.DOTALL):
            self.open_blocks.append(statement.line_number)
            return is_pure(condition[1], self.variables)
        if call := re.fullmatch(r"\[([\w\s,]+)\]\s*=\s*(\w+)", text):
            names = call[1].replace(",", " ").split()
            return names == _INDEX_OUTPUTS.get(call[2], "").split()[: len(names)]
        if conversion := _OHM_CONVERSION.fullmatch("".join(text.split())):
            return self._convert_from_ohms(conversion["base_impedance"])
        if assignment := _ASSIGNMENT.fullmatch(text):
            name, index, value = assignment.groups()
            return self._assign(name, index, value, statement.line_number)
        return False

    def _assign(self, name: str, index: str | None, value: str, line_number: int) -> bool:
        root, field_name, *subfields = [*name.split("."), ""]
        is_network_field = root == "mpc" and field_name in NETWORK_FIELDS
        if name == "mpc" or root in _INDEX_CONSTANTS or (is_network_field and any(subfields)):
            return False
        if is_network_field and index is None:
            return self._define_field(name, value, line_number)
        if not is_pure(f"{index or ''} {value}", self.variables):
            return False
        if is_network_field:
            return self._invalidate_columns(field_name, index or "", value)
        is_computed = index is None and not self.open_blocks
        self.variables[name] = evaluate_scalar(value, self.variables) if is_computed else math.nan
        return True

    def _define_field(self, name: str, value: str, line_number: int) -> bool:
        if self.open_blocks or name in self.variables:
            return False
        if literal := re.fullmatch(r"(\s*)\[([^\[\]]*)\]", value):
            rows = parse_matrix(literal[1] + literal[2], line_number, name, self.variables)
            if name != "mpc.baseMVA":
                self.variables[name] = rows
                return True
            value = repr(rows[0][0]) if sum(map(len, rows)) == 1 else ""
        self.variables[name] = evaluate_scalar(value, self.variables)
        return name == "mpc.baseMVA" and not math.isnan(self.variables[name])

    def _invalidate_columns(self, field_name: str, index: str, value: str) -> bool:
        """Accept an assignment to unused columns only, and set those columns to NaN."""
        selection = re.fullmatch(r".+,\s*(?:\[([\w\s,]+)\]|(\w+))\s*", index, re.DOTALL)
        rows = self.variables.get(f"mpc.{field_name}")
        # Assigning an empty value deletes the columns, which renumbers the others.
        if not selection or not isinstance(rows, list) or re.fullmatch(r"[\s\[\]'();,]*", value):
            return False
        entries = (selection[1] or selection[2]).replace(",", " ").split()
        columns = {evaluate_scalar(entry, self.variables) for entry in entries}
        if not columns <= set(_UNUSED_COLUMNS[field_name].values()):
            return False
        for row in rows:
            row[:] = [math.nan if column in columns else x for column, x in enumerate(row, 1)]
        return True

    def _convert_from_ohms(self, expression: str) -> bool:
        base_impedance = evaluate_scalar(expression, self.variables)
        if self.open_blocks or "mpc.branch" not in self.variables:
            return False
        if not 0 < base_impedance < math.inf:
            return False
        for row in self.variables["mpc.branch"]:
            row[2:4] = [x / base_impedance for x in row[2:4]]
        return True
