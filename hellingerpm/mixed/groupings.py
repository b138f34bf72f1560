"""The groupings of a formula's rows, and the design of their random effects."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, combinations
from typing import Any

import numpy as np
import pandas as pd

from hellingerpm.data.columns import Factor, infer_column
from hellingerpm.data.design import standardize_design
from hellingerpm.data.formula import FormulaPredictors, get_column
from hellingerpm.data.rows import ModelData, evaluate_formula
from hellingerpm.data.tables import (
    as_frame,
    as_table,
    find_missing,
    get_column_names,
    get_index_names,
    require_columns,
    require_rows,
)
from hellingerpm.mixed.fitting.problem import GroupingFactor
from hellingerpm.mixed.syntax import GroupTerm, parse_mixed_formula
from hellingerpm.numerics.compilation import Array

# The codes of rows to predict that have no fitted group: of a label that the data did not have,
# of a table without the grouping's columns, and of a missing label.
NEW_GROUP, NO_GROUP, MISSING_GROUP = -1, -2, -3
MAX_EFFECTS_PER_GROUP = 20


@dataclass(frozen=True, eq=False)
class Grouping:
    """The labels of a `GroupingFactor`, and what builds its design for new rows.

    Attributes
    ----------
    text
        The formula's terms for this grouping.
    keys
        The table's name of each column that defines the groups.
    levels
        The values of each of those columns.
    level_codes
        Each group's index among those values, of shape (columns, groups).
    """

    name: str
    text: str
    keys: tuple[Any, ...]
    levels: tuple[list[Any], ...]
    level_codes: Array
    terms: list[str]
    predictors: tuple[FormulaPredictors, ...]

    @cached_property
    def labels(self) -> pd.Index:
        """The label of each group: its value, or the values of several columns joined by colons."""
        if len(self.levels) == 1:
            return pd.Index(self.levels[0], tupleize_cols=False)
        parts = [[str(own[k]) for k in codes] for own, codes in zip(self.levels, self.level_codes)]
        return pd.Index(list(map(":".join, zip(*parts))))

    @property
    def variable_name(self) -> str:
        """The name, changed if netCDF or PyMC would refuse it."""
        return self.name.replace("/", "∕").replace("::", "∷").strip(": ")

    @property
    def effect_name(self) -> str:
        """The name of the effects in a posterior."""
        return f"{self.variable_name}_effect"

    @property
    def coords(self) -> dict[str, Any]:
        """The labels of the groups and of their effects, by the names of their dimensions."""
        name = self.variable_name
        return {f"{name}_level": self.labels, f"{name}_term": self.terms}

    def build_design(self, frame: pd.DataFrame) -> Array:
        """Return the columns of the effects for new rows, of shape (rows, effects)."""
        return np.hstack([predictors.build_design(frame)[0] for predictors in self.predictors])

    def find_groups(self, frame: pd.DataFrame) -> tuple[Array, Array]:
        """Return each new row's fitted group or negative code, and an index of its label."""
        available = [*frame.columns, *frame.index.names]
        if any(key not in available for key in self.keys):
            return np.full(len(frame), NO_GROUP), np.arange(len(frame))
        is_missing, indices = np.zeros(len(frame), dtype=bool), []
        for key, levels in zip(self.keys, self.levels):
            column = get_column(frame, key)
            is_missing |= find_missing(column)
            codes, found = column.array.factorize(use_na_sentinel=False)
            # A label matches its text too, as after a round trip through a file.
            known = {str(level): k for k, level in enumerate(levels)}
            known |= {level: k for k, level in enumerate(levels)}
            own = [
                known.get(level, known.get(str(level), len(levels) + k))
                for k, level in enumerate(found.tolist())
            ]
            indices.append(np.array(own, dtype=np.int64)[codes])
        group_count = self.level_codes.shape[1]
        combined = _combine_codes(np.hstack([self.level_codes, indices]))
        groups = np.full(combined.max() + 1, NEW_GROUP)
        groups[combined[:group_count]] = np.arange(group_count)
        label_indices = combined[group_count:]
        return np.where(is_missing, MISSING_GROUP, groups[label_indices]), label_indices


def read_mixed_data(
    formula: str, data: Any, context: Mapping[str, Any], row_inputs: Mapping[str, Any]
) -> tuple[ModelData, list[Grouping], list[GroupingFactor]]:
    """Evaluate a formula with group terms on the complete rows of a table."""
    parsed, table = parse_mixed_formula(formula), as_table(data)
    available = {str(key): key for key in [*get_index_names(table), *get_column_names(table)]}
    names = list(dict.fromkeys(name for term in parsed.terms for name in term.columns))
    reserved = [value for value in row_inputs.values() if isinstance(value, str)]
    reserved += [available[name] for name in names if name in available]
    fixed, effects = FormulaPredictors(parsed.fixed, table, context, reserved), []
    for term in parsed.terms:
        with _name_term(term.text):
            require_columns([n for n in term.columns if n not in available], list(available))
            text = f"{parsed.response} ~ {term.effects}"
            effects.append(FormulaPredictors(text, table, context, reserved))
    keys = [key for predictors in (fixed, *effects) for key in predictors.keys.values()]
    frame = as_frame(table, required_columns=[*keys, *reserved])
    column_sets = [{name: get_column(frame, available[name]) for name in names}]
    column_sets += [predictors.select_columns(frame) for predictors in effects]
    others = {name: column for columns in column_sets for name, column in columns.items()}
    rows, keep = evaluate_formula(formula, fixed, frame, row_inputs, others)
    if keep is not None:
        column_sets = [{n: column[keep] for n, column in own.items()} for own in column_sets]
    levels = {name: infer_column(column, name, True)[1] for name, column in column_sets[0].items()}

    by_grouping: dict[frozenset[str], list[tuple[GroupTerm, FormulaPredictors, Array]]] = {}
    for term, predictors, columns in zip(parsed.terms, effects, column_sets[1:]):
        with _name_term(term.text):
            matrix = predictors.fit_design(columns, len(rows.y))[0]
            for name, values in zip(predictors.terms, matrix.T):
                require_rows(np.isfinite(values), rows.labels, f"{name!r} is infinite or undefined")
        by_grouping.setdefault(frozenset(term.columns), []).append((term, predictors, matrix))
    groupings, factors = [], []
    for parts in by_grouping.values():
        own = parts[0][0].columns
        grouping, factor = _build_grouping(
            parts, [levels[name] for name in own], tuple(available[name] for name in own)
        )
        groupings.append(grouping)
        factors.append(factor)
    _require_distinct(groupings, factors)
    return rows, groupings, factors


def _build_grouping(
    parts: Sequence[tuple[GroupTerm, FormulaPredictors, Array]],
    columns: Sequence[Any],
    keys: tuple[Any, ...],
) -> tuple[Grouping, GroupingFactor]:
    """Join the terms that share a grouping. Each is a block, or several if it has a double bar."""
    name = ":".join(parts[0][0].columns)
    text = " + ".join(dict.fromkeys(term.text for term, _, _ in parts))
    assert all(isinstance(column, Factor) for column in columns)
    stacked = np.array([column.codes for column in columns])
    codes = _combine_codes(stacked)
    level_codes = np.empty((len(columns), codes.max() + 1), np.int64)
    level_codes[:, codes] = stacked
    terms = [term for _, predictors, _ in parts for term in predictors.terms]
    with _name_term(text):
        if level_codes.shape[1] == 1:
            raise ValueError(f"{name!r} has one level only, so its effects have no variance.")
        if len(terms) > MAX_EFFECTS_PER_GROUP:
            raise ValueError(
                f"Each group has {len(terms)} effects; the limit is {MAX_EFFECTS_PER_GROUP}."
            )
        for term in {term for term in terms if terms.count(term) > 1}:
            raise ValueError(f"{term!r} varies by {name!r} twice. Write 0 + to omit an intercept.")
        designs = [
            standardize_design(np.ascontiguousarray(matrix[:, block]), predictors.terms[block])
            for term, predictors, matrix in parts
            for block in (
                [slice(None)]
                if term.is_correlated
                else [slice(k, k + 1) for k in range(matrix.shape[1])]
            )
        ]
    bounds = list(accumulate((len(design.columns) for design in designs), initial=0))
    blocks, basis = tuple(map(slice, bounds, bounds[1:])), np.zeros((len(terms), len(terms)))
    for block, design in zip(blocks, designs):
        basis[block, block] = design.basis
    working = np.vstack([design.columns for design in designs])
    levels, predictors = tuple(c.levels for c in columns), tuple(part[1] for part in parts)
    return (
        Grouping(name, text, keys, levels, level_codes, terms, predictors),
        GroupingFactor(codes.astype(np.uint32), level_codes.shape[1], working, basis, blocks),
    )


def _require_distinct(groupings: Sequence[Grouping], factors: Sequence[GroupingFactor]) -> None:
    """Raise a ValueError if two groupings give one effect to the same groups."""
    for (first, finer), (second, other) in combinations(zip(groupings, factors), 2):
        is_same = finer.group_count == other.group_count and finer.is_nested_in(other)
        if is_same and set(first.terms) & set(second.terms):
            texts = " and ".join(dict.fromkeys([first.text, second.text]))
            raise ValueError(
                f"In {texts}, {first.name!r} and {second.name!r} define the same groups, so their "
                "variances cannot be told apart. Drop one of them."
            )


def _combine_codes(codes: Array) -> Array:
    """Return an index of each distinct column of `codes`, in lexicographic order."""
    combined = codes[0]
    for row in codes[1:]:
        combined = np.unique(combined * (row.max() + 1) + row, return_inverse=True)[1]
    return combined


@contextmanager
def _name_term(text: str) -> Iterator[None]:
    """Prefix the message of a ValueError with the term that caused it."""
    try:
        yield
    except ValueError as error:
        raise ValueError(f"In the term {text}: {error}") from None
