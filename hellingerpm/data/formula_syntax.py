"""Formula parsing: the terms, and the role of each name in them."""

import ast
import re
import unicodedata
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import formulaic
from formulaic.errors import FormulaicError

_GROUP_TERM_ADVICE = 'A "|" belongs in a parenthesized group term, such as + (1 | group).'
_INTERCEPT_PATTERNS = {"1": r"`1`", "Intercept": r"\bIntercept\b"}
_QUOTED_NAME = re.compile(r"`([^`]*)`|\bQ\(['\"](.*?)['\"]\)")


@dataclass(frozen=True, eq=False)
class ParsedFormula:
    """A parsed formula.

    Attributes
    ----------
    left, right
        The names whose values each side uses.
    called
        The names that are called as functions.
    factors
        The names that ``C(name)`` declares to be factors, and that have no other use.
    """

    text: str
    formula: Any
    left: frozenset[str]
    right: frozenset[str]
    called: frozenset[str]
    factors: frozenset[str]


@lru_cache(maxsize=128)
def parse_formula(text: str, columns: tuple[str, ...]) -> ParsedFormula:
    """Parse a formula, in which "." stands for those `columns` that are not in the response."""
    try:
        formula = formulaic.Formula(text, _context={"__formulaic_variables_available__": columns})
    except (FormulaicError, SyntaxError) as error:
        advice = (
            _GROUP_TERM_ADVICE
            if "|" in text
            else "Put `backticks` around names with spaces or signs."
        )
        raise ValueError(
            f"The formula {text!r} cannot be read. {advice} {str(error).splitlines()[0]}"
        ) from error
    sides = [getattr(formula, side, None) for side in ("lhs", "rhs")]
    if not all(isinstance(side, formulaic.SimpleFormula) for side in sides):
        advice = f" {_GROUP_TERM_ADVICE}" * ("|" in text)
        raise ValueError(f'The formula needs the form "response ~ terms"; got {text!r}.{advice}')
    # Formulaic would merge a column of either name with the intercept.
    expanded = re.sub(
        r"(?<=[~+(])\s*\.\s*(?=[-+)]|$)",
        "".join(f"`{c}`" for c in {*_INTERCEPT_PATTERNS} & {*columns}),
        text,
    )
    for name, pattern in _INTERCEPT_PATTERNS.items():
        conflicts = name == "1" or "1" in [str(term) for term in formula.rhs]
        if name in columns and conflicts and re.search(pattern, expanded.partition("~")[2]):
            raise ValueError(f"The column {name!r} would be taken for the intercept. Rename it.")
    for term in set(formula.lhs) & set(formula.rhs):
        raise ValueError(f"The response {str(term)!r} is also a predictor in {text!r}.")
    left, right = (list(_find_name_roles(side)) for side in sides)
    roles = {
        role: {n for n, r in left + right if r == role} for role in ("value", "call", "factor")
    }
    return ParsedFormula(
        text,
        formula,
        frozenset(name for name, role in left if role != "call"),
        frozenset(name for name, role in right if role != "call"),
        frozenset(roles["call"]),
        frozenset(roles["factor"] - roles["value"]),
    )


def normalize_identifier(name: str) -> str:
    """Apply the NFKC normalization that Python applies to identifiers."""
    return unicodedata.normalize("NFKC", name)


def _find_name_roles(side: Any) -> Iterator[tuple[str, str]]:
    """Yield each name in one side, and its role: "call", "factor" or "value"."""
    for factor in (factor for term in side for factor in term.factors):
        if factor.eval_method.value == "lookup":
            yield factor.expr, "value"
        elif factor.eval_method.value == "python":
            yield from find_expression_names(factor.expr)


def find_expression_names(code: str) -> Iterator[tuple[str, str]]:
    """Yield each free name in a Python expression, and its role."""
    quoted = [first or second for first, second in _QUOTED_NAME.findall(code)]
    aliases = {f"_quoted_{k}": name for k, name in enumerate(quoted)}
    for alias in aliases:
        code = _QUOTED_NAME.sub(alias, code, count=1)
    nodes = list(ast.walk(ast.parse(code.strip(), mode="eval")))
    calls = [node for node in nodes if isinstance(node, ast.Call)]
    roles = {call.func: "call" for call in calls}
    roles |= {
        call.args[0]: "factor" for call in calls if call.args and ast.unparse(call.func) == "C"
    }
    names = [node for node in nodes if isinstance(node, ast.Name)]
    bound_names = {node.arg for node in nodes if isinstance(node, ast.arg)}
    bound_names |= {node.id for node in names if isinstance(node.ctx, ast.Store)}
    for node in names:
        if node.id not in bound_names:
            yield aliases.get(node.id, node.id), roles.get(node, "value")
