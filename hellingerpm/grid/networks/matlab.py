"""The subset of MATLAB syntax that case files use: statements, scalar arithmetic and matrices.

Nothing is executed. Input outside the subset raises a ValueError.
"""

import ast
import math
import operator
import re
import unicodedata
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

# Replaces a line continuation: whitespace that still counts as a line.
_CONTINUATION = "\v"
_TOKEN = re.compile(
    r"""(?P<comment>%[^\n]*)
    |(?P<continuation>\.\.\.[^\n]*\n?)
    |(?P<string>(?<![\w)\]}.'])'(?:[^'\n]|'')*'|"(?:[^"\n]|"")*")
    |(?P<open>[(\[{])|(?P<close>[)\]}])|(?P<separator>[;,\n])
    |(?P<code>(?:[^%'"()\[\]{};,\n.]+|\.(?!\.\.))+|.)""",
    re.VERBOSE,
)
_INVALID_CHARACTER = re.compile(r"[^\t -~]")
_NUMBER = r"(?:\d+(?:\.\d*)?|\.\d+)(?:[eE][-+]?\d+)?"
_NUMERIC_ROW = re.compile(rf"(?:\s*+[-+]?(?>{_NUMBER})(?!\S))*+\s*")
_NUMBER_OR_NAME = re.compile(rf"{_NUMBER}|([A-Za-z]\w*)(?:\.[A-Za-z]\w*)*")
_CONSTANTS = {"pi": math.pi, "Inf": math.inf, "inf": math.inf, "NaN": math.nan, "nan": math.nan}
_FUNCTIONS: dict[str, Callable[..., float]] = {
    "sqrt": math.sqrt, "sin": math.sin, "cos": math.cos, "tan": math.tan, "asin": math.asin,
    "acos": math.acos, "atan": math.atan, "exp": math.exp, "log": math.log, "abs": abs,
}  # fmt: skip
# Built-ins without side effects, accepted in expressions whose value is not needed.
_PURE_NAMES = frozenset(
    {"find", "isinf", "isnan", "ones", "zeros", "size", "min", "max", "sum", "true", "false", "end"}
)
_OPERATORS: dict[type, Callable[..., float]] = {
    ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul, ast.Div: operator.truediv,
    ast.Pow: math.pow, ast.USub: operator.neg, ast.UAdd: operator.pos,
}  # fmt: skip

# Scalars, and matrices as lists of rows. NaN stands for a value that was not computed.
type Variables = Mapping[str, float | list[list[float]]]


class Statement(NamedTuple):
    """A statement without comments and with its strings emptied, and its first line number."""

    text: str
    line_number: int


class MatlabSyntaxError(ValueError):
    """Input outside the supported subset. The message starts with the line number."""

    def __init__(self, line_number: int, message: str) -> None:
        super().__init__(f"line {line_number}: {message}")


def split_statements(source: str) -> Iterator[Statement]:
    """Yield the statements of `source`. Only comments and strings may be non-ASCII."""
    parts: list[str] = []
    depth, line_number, first_line = 0, 1, 1
    for token in _TOKEN.finditer(_remove_block_comments(source) + "\n\n"):
        kind, text = token.lastgroup, token[0]
        if kind == "code" and (invalid := _INVALID_CHARACTER.search(text)):
            name = unicodedata.name(invalid[0], "a control character")
            raise MatlabSyntaxError(
                line_number,
                f"invalid character U+{ord(invalid[0]):04X} ({name}). Use ASCII outside comments, "
                "and save the file as UTF-8.",
            )
        depth += (kind == "open") - (kind == "close")
        if depth < 0:
            raise MatlabSyntaxError(line_number, f"unmatched {text!r}.")
        if kind == "separator" and not depth:
            if parts:
                yield Statement("".join(parts).strip(), first_line)
            parts = []
        elif parts and kind == "continuation":
            parts.append(_CONTINUATION)
        elif kind not in ("comment", "continuation") and (parts or text.strip()):
            first_line = first_line if parts else line_number
            parts.append("''" if kind == "string" else text)
        line_number += text.endswith("\n")
    if parts:
        raise MatlabSyntaxError(first_line, "a bracket is never closed. Is the file truncated?")


def _remove_block_comments(source: str) -> str:
    """Blank the lines between ``%{`` and ``%}``, which can nest, and keep the line count."""
    lines, depth = source.split("\n"), 0
    for index, line in enumerate(lines):
        depth += line.strip() == "%{"
        if depth:
            lines[index] = ""
            depth -= line.strip() == "%}"
    return "\n".join(lines)


def is_pure(expression: str, variables: Variables) -> bool:
    """Return whether `expression` names only `variables` and built-ins without side effects."""
    known = {name.partition(".")[0] for name in variables}
    known |= {*_CONSTANTS, *_FUNCTIONS, *_PURE_NAMES, ""}
    has_assignment = re.search(r"(?<![=<>~])=(?!=)", expression)
    return not has_assignment and known.issuperset(_NUMBER_OR_NAME.findall(expression))


def evaluate_scalar(expression: str, variables: Variables) -> float:
    """Return the value of an arithmetic expression, or NaN if it is outside the subset."""
    if not re.fullmatch(r"[\w\s.+\-*/^(),]+", expression) or "**" in expression:
        return math.nan
    # MATLAB's power is left-associative and Python's is not.
    if re.search(r"\^[^*/]*\^", expression):
        return math.nan
    source = _NUMBER_OR_NAME.sub(lambda m: m[0] if m[1] else f" {float(m[0])!r} ", expression)
    try:
        tree = ast.parse(" ".join(source.replace("^", "**").split()), mode="eval")
        return _evaluate_node(tree.body, {**_CONSTANTS, **variables})
    except SyntaxError, ValueError, LookupError, ArithmeticError, RecursionError:
        return math.nan


def _evaluate_node(node: ast.expr, variables: Variables) -> float:
    match node:
        case ast.Constant(float(value)):
            return value
        case ast.UnaryOp(op, operand):
            return _OPERATORS[type(op)](_evaluate_node(operand, variables))
        case ast.BinOp(left, op, right):
            return _OPERATORS[type(op)](*(_evaluate_node(x, variables) for x in (left, right)))
        case ast.Name() | ast.Attribute():
            if isinstance(scalar := variables[ast.unparse(node)], float):
                return scalar
        case ast.Call(ast.Name(name), [argument]) if name not in variables:
            return _FUNCTIONS[name](_evaluate_node(argument, variables))
        case ast.Call(target, [_, _] as arguments):
            matrix = variables[ast.unparse(target)]
            row, column = (_evaluate_node(argument, variables) for argument in arguments)
            if isinstance(matrix, list) and all(x >= 1 and x.is_integer() for x in (row, column)):
                return matrix[int(row) - 1][int(column) - 1]
    return math.nan


def parse_matrix(body: str, line_number: int, name: str, variables: Variables) -> list[list[float]]:
    """Return the rows of the matrix literal ``[body]``, which starts at `line_number`."""
    rows: list[list[float]] = []
    for line in body.split("\n"):
        for text in line.replace(",", " ").split(";"):
            if entries := text.split():
                label = f"Row {len(rows) + 1} of {name}"
                if _NUMERIC_ROW.fullmatch(text):
                    rows.append([float(entry) for entry in entries])
                else:
                    rows.append([_parse_entry(x, line_number, label, variables) for x in entries])
                if len(entries) != len(rows[0]):
                    raise MatlabSyntaxError(
                        line_number,
                        f"{label} has {len(entries)} entries; row 1 has {len(rows[0])}.",
                    )
            line_number += text.count(_CONTINUATION)
        line_number += 1
    return rows


def _parse_entry(entry: str, line_number: int, label: str, variables: Variables) -> float:
    value = evaluate_scalar(entry, variables)
    if math.isnan(value) and entry not in _CONSTANTS:
        raise MatlabSyntaxError(line_number, f"{label} holds {entry!r}, not a number.")
    return value
