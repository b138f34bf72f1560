"""The group terms of a formula, such as ``(1 + x | g)``, in the syntax of lme4."""

import re
from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

# A quoted name or string, a bracket, or a bar.
_TOKEN = re.compile(r"""`[^`]*`|"[^"]*"|'[^']*'|[()\[\]{}~]|\|\|?""")
_FACTOR_CALL = re.compile(r"C\(\s*(?:`([^`]*)`|(\w+))\s*\)")


class GroupTerm(NamedTuple):
    """Random effects for one grouping. ``(x | a/b)`` expands to two of these.

    Attributes
    ----------
    text
        The term as it was written.
    effects
        The left side of the bar.
    columns
        The columns whose combinations define the groups.
    """

    text: str
    effects: str
    columns: tuple[str, ...]
    is_correlated: bool


class MixedFormula(NamedTuple):
    """A formula's response, the formula without its group terms, and those terms."""

    response: str
    fixed: str
    terms: tuple[GroupTerm, ...]


def has_group_terms(formula: object) -> bool:
    """Return whether a formula has a term of the form ``(effects | group)``."""
    return isinstance(formula, str) and "|" in formula and any(_find_bars(formula))


@lru_cache(maxsize=128)
def parse_mixed_formula(formula: str) -> MixedFormula:
    """Separate the group terms from the fixed part."""
    terms: list[GroupTerm] = []
    pieces, position, response = [], 0, ""
    for tilde, start, bar, stop in _find_bars(formula):
        text, response = formula[start:stop], formula[:tilde].strip()
        before, after = formula[position:start].rstrip(), formula[stop:].lstrip()
        effects, grouping = formula[start + 1 : bar.start()].strip(), formula[bar.end() : stop - 1]
        if not before.endswith(("~", "+")) or after[:1] not in ("", "+", "-"):
            raise ValueError(f"The term {text} must be added to the other terms with +.")
        if not effects or not grouping.strip():
            raise ValueError(f"The term {text} needs both sides of its bar, as in (1 | group).")
        terms += [
            GroupTerm(text, effects, columns, bar[0] == "|")
            for columns in _expand_grouping(grouping, text)
        ]
        pieces.append(before[:-1].rstrip() if before.endswith("+") else f"{before} 1")
        position = stop
    return MixedFormula(response, "".join([*pieces, formula[position:]]), tuple(terms))


def _find_bars(formula: str) -> Iterator[tuple[int, int, re.Match, int]]:
    """Yield the index of the tilde, and each group term's start, bar and stop."""
    depth, tilde, start, bar = 0, None, 0, None
    for token in _TOKEN.finditer(formula):
        if token[0] == "~" and depth == 0:
            tilde = token.start()
        elif token[0] in ("(", "[", "{"):
            if depth == 0:
                start, bar = token.start(), None
            depth += 1
        elif token[0] in (")", "]", "}"):
            depth -= 1
            is_call = re.search(r"[\w)\]]\s*$", formula[:start])
            if depth == 0 and bar and tilde is not None and token[0] == ")" and not is_call:
                yield tilde, start, bar, token.end()
        elif token[0] in ("|", "||") and depth == 1:
            bar = bar or token


def _expand_grouping(grouping: str, text: str) -> list[tuple[str, ...]]:
    """Return the columns of each grouping in the right side of a bar."""
    # Imported on first use, because formulaic loads slowly.
    import formulaic

    advice = "Name grouping columns, joined by : or /, and put `backticks` around odd names."
    try:
        parsed = formulaic.Formula(f"0 + {grouping}")
    except (formulaic.errors.FormulaicError, SyntaxError) as error:
        raise ValueError(f"The grouping of the term {text} cannot be read. {advice}") from error
    groupings = []
    for term in parsed if isinstance(parsed, formulaic.SimpleFormula) else ():
        columns = []
        for factor in term.factors:
            if factor.eval_method.value == "lookup":
                columns.append(factor.expr)
            elif call := _FACTOR_CALL.fullmatch(factor.expr):
                columns.append(call[1] or call[2])
            else:
                raise ValueError(f"The term {text} groups by {factor.expr}, not a column. {advice}")
        groupings.append(tuple(columns))
    if not groupings:
        raise ValueError(f"The grouping of the term {text} cannot be read. {advice}")
    return groupings
