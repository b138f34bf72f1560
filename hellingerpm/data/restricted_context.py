"""The variables and the syntax that a formula from a file may use.

A formula's expressions are Python. Here they are limited to arithmetic, comparisons, literals and a
fixed list of functions and attributes, so that evaluating them cannot run other code.
"""

import ast
import builtins
import re
from collections import UserDict
from collections.abc import Collection, Mapping
from types import SimpleNamespace
from typing import Any

import numpy as np
from formulaic.transforms import TRANSFORMS
from formulaic.utils.code import sanitize_variable_names

from hellingerpm.data.formula_syntax import parse_formula

NUMPY_FUNCTIONS = frozenset(
    [name for name, value in vars(np).items() if isinstance(value, np.ufunc) and name[0] != "_"]
    + ["clip", "digitize", "isin", "max", "mean", "median", "min", "round", "sinc", "std", "where"]
)
_TRANSFORMS = frozenset(
    {"log", "log2", "log10", "exp", "exp2", "exp10", "abs", "round", "I", "Q", "C"}
    | {"bs", "cc", "cr", "cs", "poly", "center", "scale", "standardize", "lag"}
    | {"Treatment", "Sum", "Helmert", "Diff", "Poly"}
    | {f"contr.{name}" for name in ("treatment", "SAS", "sum", "helmert", "diff", "poly")}
    | {f"np.{name}" for name in NUMPY_FUNCTIONS}
)
_CONSTANTS = frozenset({"np.pi", "np.e", "np.inf", "int", "float", "bool", "str"})
_COLUMN_METHODS = frozenset(
    {"abs", "astype", "between", "clip", "isin", "max", "mean", "median", "min", "round", "std"}
)
_DATE_FIELDS = frozenset(
    {"year", "quarter", "month", "day", "hour", "minute", "second", "weekday"}
    | {"dayofweek", "day_of_week", "dayofyear", "day_of_year"}
)
# Formulaic pastes the source of a stateful call into a string literal, which these would end.
_UNSAFE_CHARACTERS = re.compile(r"[\"\\]")
# A power of two constants with a larger exponent could take unbounded time.
_MAX_CONSTANT_EXPONENT = 1000


class RestrictedContext(UserDict):
    """A file's constants and the caller's functions, under which formulas are checked.

    Attributes
    ----------
    callables
        The functions that may be called, by their possibly dotted names.
    """

    def __init__(self, constants: Mapping[str, Any], functions: Mapping[str, Any]) -> None:
        super().__init__({name: value for name, value in constants.items() if value is not None})
        self.callables, self.value_names = dict.fromkeys(_TRANSFORMS), {*_CONSTANTS, *functions}
        for name, value in (self.data | dict(functions)).items():
            if value is np:
                self.callables |= {f"{name}.{own}": None for own in NUMPY_FUNCTIONS}
                self.value_names |= {f"{name}.{own}" for own in ("pi", "e", "inf")}
            elif callable(value):
                self.callables[name] = value
            else:
                self.value_names.add(name)
        for name, value in functions.items():
            *parents, last = name.split(".")
            scope = self.data
            for parent in parents:
                if not isinstance(scope.get(parent), SimpleNamespace):
                    scope[parent] = SimpleNamespace()
                scope = vars(scope[parent])
            scope[last] = value

    def check_formula(self, formula: str, columns: Collection[str]) -> None:
        """Raise a ValueError unless `formula` uses only the allowed syntax and names."""
        syntax = parse_formula(formula, tuple(columns))
        # Only these are bound to the table. Any other name could be that of a builtin.
        bound = (syntax.left | syntax.right) & set(columns)
        for term in (*syntax.formula.lhs, *syntax.formula.rhs):
            for factor in term.factors:
                if factor.eval_method.value == "python":
                    self._check_expression(factor.expr, bound)

    def _check_expression(self, code: str, columns: Collection[str]) -> None:
        aliases: dict[str, str] = {}
        tree = ast.parse(sanitize_variable_names(code, {}, aliases), mode="eval")
        # A quoted name is replaced by an alias, which must not be that of a builtin.
        column_names = {alias for alias, name in aliases.items() if name in columns}
        column_names = (column_names - vars(builtins).keys()) | set(columns)
        try:
            self._check_node(tree.body, column_names)
        except _DisallowedError as error:
            raise ValueError(f"The saved term {code!r} cannot be evaluated: {error}") from None

    def _check_node(self, node: ast.expr, columns: set[str]) -> None:
        children: list[ast.expr] = []
        match node:
            case ast.Constant():
                pass
            case ast.Name(id=name) if name in columns:
                pass
            case ast.Attribute(ast.Attribute(ast.Name(name), "dt"), field) if (
                name in columns and field in _DATE_FIELDS
            ):
                pass
            case ast.Name() | ast.Attribute():
                name = ast.unparse(node)
                if name not in self.value_names and name not in self.callables:
                    raise _DisallowedError(_format_missing_name(name))
            case ast.List(elts=elements) | ast.Tuple(elts=elements):
                children = elements
            case ast.UnaryOp():
                children = [node.operand]
            case ast.BoolOp():
                children = node.values
            case ast.Compare():
                children = [node.left, *node.comparators]
            case ast.BinOp():
                _check_constant_size(node, columns)
                children = [node.left, node.right]
            case ast.Call():
                children = self._check_call(node, columns)
            case _:
                raise _DisallowedError(f"its syntax {ast.unparse(node)!r} is not allowed.")
        for child in children:
            self._check_node(child, columns)

    def _check_call(self, call: ast.Call, columns: set[str]) -> list[ast.expr]:
        """Check the function of `call`, and return the expressions that remain to be checked."""
        if any(keyword.arg is None or keyword.arg.startswith("_") for keyword in call.keywords):
            raise _DisallowedError("it passes private or unpacked keywords.")
        arguments = [*call.args, *(keyword.value for keyword in call.keywords)]
        function, name = call.func, ast.unparse(call.func)
        if name in self.callables:
            value = self.callables[name] or TRANSFORMS.get(name)
            is_stateful = getattr(value, "__is_stateful_transform__", False)
            if is_stateful and _UNSAFE_CHARACTERS.search(ast.unparse(call)):
                raise _DisallowedError(f"an argument of {name} has a quote or a backslash.")
            return arguments
        is_method = isinstance(function, ast.Attribute) and function.attr in _COLUMN_METHODS
        if isinstance(function, ast.Attribute) and is_method and _uses(function.value, columns):
            return [function.value, *arguments]
        raise _DisallowedError(_format_missing_name(name))


class _DisallowedError(Exception):
    """A part of an expression is not in the fixed lists."""


def _format_missing_name(name: str) -> str:
    return (
        f"{name!r} is not one of the fixed transforms. If it is a function or a value that you "
        f"trust, pass it as in load_fit(path, functions={{{name!r}: ...}})."
    )


def _uses(node: ast.expr, columns: set[str]) -> bool:
    return any(isinstance(child, ast.Name) and child.id in columns for child in ast.walk(node))


def _check_constant_size(node: ast.BinOp, columns: set[str]) -> None:
    if not isinstance(node.op, ast.Pow | ast.LShift) or _uses(node, columns):
        return
    exponent = node.right.operand if isinstance(node.right, ast.UnaryOp) else node.right
    is_small = (
        isinstance(exponent, ast.Constant)
        and isinstance(exponent.value, int | float)
        and exponent.value <= _MAX_CONSTANT_EXPONENT
    )
    if not is_small or any(
        isinstance(child, ast.Pow | ast.LShift) for child in ast.walk(node.left)
    ):
        raise _DisallowedError(f"the constant {ast.unparse(node)!r} may be too large.")
