"""What a fitted formula remembers, in a form that can be saved and restored."""

from typing import Any

import numpy as np
import pandas as pd
from formulaic.parser.algos.tokenize import tokenize

from hellingerpm.data.formula import FormulaPredictors
from hellingerpm.numerics.compilation import Array

# The number of rows of the design that are saved, to check a rebuilt formula against.
_CHECK_ROW_COUNT = 16


def replace_response(formula: str, name: str) -> str:
    """Return `formula` with the column `name` as its left side."""
    for token in tokenize(formula):
        if token.kind is not None and token.kind.value == "operator" and "~" in token.token:
            return f"{name} {formula[formula.index('~', token.source_start) :]}"
    raise ValueError(f'The formula needs the form "response ~ terms"; got {formula!r}.')


def get_original_columns(predictors: FormulaPredictors) -> dict[str, pd.Series]:
    """Return the inputs of the fitted rows, in the types that the formula's expressions saw."""
    columns = {}
    for name, column in predictors.build_table().items():
        dtype = predictors.column_types[name].native_dtype
        columns[name] = column if dtype is None else column.astype(dtype)
    return columns


def get_transform_states(predictors: FormulaPredictors) -> dict[str, dict[str, Any]]:
    """Return the knots, centers and scales of the right side's transforms, not copied."""
    if predictors.simple_terms is not None:
        return {}
    codes = {factor.expr for term in predictors.spec.formula for factor in term.factors}
    states = {
        code: own.state for code, own in predictors.typed_expressions.items() if code in codes
    }
    return {"": predictors.spec.transform_state, **states}


def set_transform_states(predictors: FormulaPredictors, saved: dict[str, dict[str, Any]]) -> None:
    """Replace the states that were fitted by the `saved` result of `get_transform_states`."""
    if predictors.is_rowwise:
        for code, states in get_transform_states(predictors).items():
            states.update(saved.get(code, {}))


def build_check_rows(predictors: FormulaPredictors) -> Array:
    """Return evenly spaced rows of the design, or none if the formula cannot predict."""
    if not (predictors.inputs and predictors.is_rowwise):
        return np.zeros(0)
    table = pd.DataFrame(get_original_columns(predictors))
    return predictors.build_design(table.iloc[:: max(len(table) // _CHECK_ROW_COUNT, 1)])[0]
