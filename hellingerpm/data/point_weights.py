"""The values by row that a method takes as an option."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from hellingerpm.data.tables import read_row_values, require_rows
from hellingerpm.numerics.compilation import Array
from hellingerpm.numerics.validation import check_choice


def read_row_options(
    options: Mapping[str, Any], labels: pd.Index, terms: Sequence[str], continuous: Array
) -> dict[str, Any]:
    """Return a method's options, with those that have a value by row validated and aligned.

    `predictor_sd` and `error_correlation` become dicts by term. Their bare values belong to the one
    term in the mask `continuous`.
    """
    result = dict(options)
    if options.get("weights") is not None:
        result["weights"] = _read_values(options["weights"], "weights", labels)
    for name in ("predictor_sd", "error_correlation"):
        if (by_term := options.get(name)) is None:
            continue
        if not isinstance(by_term, Mapping | pd.DataFrame):
            if continuous.sum() != 1:
                raise ValueError(
                    f"{name} must be a dict by term, unless there is one continuous predictor; "
                    f"the model has {continuous.sum()}."
                )
            by_term = {terms[int(continuous.argmax())]: by_term}
        if not len(by_term.keys()):
            raise ValueError(f"{name} must name at least one term.")
        for term in by_term:
            check_choice(f"A term in {name}", term, terms)
        result[name] = {term: _read_values(by_term[term], name, labels) for term in by_term}
    return result


def _read_values(values: Any, name: str, labels: pd.Index) -> Array:
    """Return a value for each fitted row. A Series may also contain dropped rows."""
    if isinstance(values, str):
        raise TypeError(f"{name} must be numbers, such as data[{values!r}], not a column's name.")
    if isinstance(values, pd.Series) and len(values) > len(labels):
        values = values[values.index.isin(labels)]
    numbers = read_row_values(values, name, len(labels), labels).copy()
    if name == "error_correlation":
        require_rows(np.abs(numbers) < 1, labels, f"{name} must be between -1 and 1, but is not")
    else:
        is_valid = (numbers >= 0) & (numbers < np.inf)
        require_rows(is_valid, labels, f"{name} must be finite and not negative, but are not")
    return numbers
