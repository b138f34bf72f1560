"""A fast path that builds the design matrix of a simple formula without formulaic's overhead.

A simple term is a product of numeric columns, of elementwise expressions of them, and of at most
one factor. The columns and their names are those that formulaic gives.
"""

import ast
from collections.abc import Mapping
from functools import lru_cache, reduce
from types import CodeType
from typing import Any, NamedTuple

import numpy as np
from formulaic.transforms import TRANSFORMS

from hellingerpm.data.columns import Factor
from hellingerpm.numerics.compilation import Array

_ELEMENTWISE_FUNCTIONS = {"I", "log", "log2", "log10", "exp", "exp2"}
_ELEMENTWISE_FUNCTIONS |= {
    f"np.{name}"
    for name, value in vars(np).items()
    if isinstance(value, np.ufunc) and "d->d" in value.types
}


class SimpleTerm(NamedTuple):
    """The `names` of a term's columns, the numeric `expressions` to multiply, and any `factor`."""

    names: list[str]
    expressions: tuple[str, ...] = ()
    factor: str | None = None


def parse_simple_terms(
    side: Any, columns: Mapping[str, Any], operands: set[str]
) -> list[SimpleTerm] | None:
    """Return the terms of one side of a formula, or None if any of them is not simple.

    `operands` names the columns that expressions may use: those that floats represent exactly.
    """
    numeric = {name for name, column in columns.items() if not isinstance(column, Factor)}
    factors = {text: name for name in columns.keys() - numeric for text in (name, f"C({name})")}
    terms, spanned = [], set()
    for term in side:
        texts = [factor.expr for factor in term.factors]
        if any(factor.eval_method.value == "literal" for factor in term.factors):
            if texts != ["1"]:
                return None
            texts = []
        expressions, categorical = (
            tuple(t for t in texts if t not in factors),
            [t for t in texts if t in factors],
        )
        if len(categorical) > 1 or not all(
            t in numeric or _is_elementwise(t, operands) for t in expressions
        ):
            return None
        if categorical:
            # Drop the reference level if earlier terms span the sum of the indicators.
            reduced, (text,) = frozenset(expressions) in spanned, categorical
            index, levels = texts.index(text), columns[factors[text]].levels[reduced:]
            prefix, suffix = ":".join(texts[: index + 1]), ":".join(["", *texts[index + 1 :]])
            names = [f"{prefix}[{'T.' * reduced}{level}]{suffix}" for level in levels]
            terms.append(SimpleTerm(names, expressions, factors[text]))
        else:
            terms.append(SimpleTerm([":".join(expressions) or "Intercept"], expressions))
        spanned.add(frozenset(expressions))
    return terms


def build_simple_matrix(
    terms: list[SimpleTerm], columns: Mapping[str, Any], row_count: int
) -> Array:
    """Return the terms' columns."""
    X, index = np.zeros((row_count, sum(len(term.names) for term in terms)), order="F"), 0
    for names, expressions, factor in terms:
        values = reduce(
            np.multiply,
            [_evaluate_expression(expression, columns) for expression in expressions]
            or [np.ones(1)],
        )
        if factor is None:
            X[:, index] = values
        else:
            dropped_count = len(columns[factor].levels) - len(names)
            levels = columns[factor].codes - dropped_count
            rows = np.flatnonzero(levels >= 0)
            X[rows, index + levels[rows]] = values[rows] if expressions else 1.0
        index += len(names)
    return X


def _evaluate_expression(expression: str, columns: Mapping[str, Any]) -> Array:
    return (
        columns[expression]
        if expression in columns
        else eval(_compile_expression(expression), dict(TRANSFORMS), columns)
    )


@lru_cache(maxsize=1024)
def _compile_expression(expression: str) -> CodeType:
    return compile(expression, "<formula>", "eval")


def _is_elementwise(expression: str, operands: set[str]) -> bool:
    names = _find_operands(expression)
    return names is not None and bool(names) and names <= operands


@lru_cache(maxsize=1024)
def _find_operands(expression: str) -> frozenset[str] | None:
    """Return the names in an expression, or None if it is more than arithmetic and ufuncs."""
    names = set()

    def is_simple(node: ast.AST) -> bool:
        match node:
            case ast.Name(id=name):
                names.add(name)
                return True
            case ast.Constant(value=int() | float()):
                return True
            case ast.UnaryOp(op=ast.USub(), operand=operand):
                return is_simple(operand)
            case ast.BinOp(op=ast.Add() | ast.Sub() | ast.Mult() | ast.Div() | ast.Pow()):
                return is_simple(node.left) and is_simple(node.right)
            case ast.Call(func=function, args=[argument], keywords=[]):
                return ast.unparse(function) in _ELEMENTWISE_FUNCTIONS and is_simple(argument)
        return False

    try:
        tree = ast.parse(expression, mode="eval")
    except SyntaxError:
        # The expression contains a name in backticks.
        return None
    return frozenset(names) if is_simple(tree.body) else None
