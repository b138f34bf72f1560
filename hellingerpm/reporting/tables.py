"""Publication tables of several results side by side, or of a DataFrame."""

from collections.abc import Mapping
from math import floor, isfinite, isnan, log10
from numbers import Integral, Real
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd
import xarray as xr

from hellingerpm.numerics.validation import check_choice, check_positive, check_probability
from hellingerpm.reporting.markup import RENDERERS, TextTable
from hellingerpm.results.comparison import tabulate_result
from hellingerpm.results.fit import Fit
from hellingerpm.results.report import MAX_POSITIONAL, format_p_value, format_significant

_STAR_LEVELS = (0.05, 0.01, 0.001)
# Numbers that need more decimals are written with an exponent.
_MAX_DECIMALS = 8
_MAX_DIGITS = 15


class FormattedTable(str):
    """The text of a table, which a notebook renders."""

    html: str

    def __new__(cls, text: str, html: str) -> Self:
        """Store the text, and the HTML for a notebook."""
        table = super().__new__(cls, text)
        table.html = html
        return table

    def __reduce__(self) -> tuple:
        return FormattedTable, (str(self), self.html)

    def __repr__(self) -> str:
        return str(self)

    def _repr_html_(self) -> str:
        return self.html


class _Style(NamedTuple):
    uncertainty: str
    prob: float
    digits: int
    stars: bool


def format_table(
    results: Any,
    format: str = "markdown",
    *,
    uncertainty: str = "se",
    prob: float = 0.95,
    digits: int = 3,
    stars: bool = False,
    labels: Mapping[str, str] | None = None,
) -> str:
    """Write results side by side, with a row for each parameter.

    Parameters
    ----------
    results : dict, list, Fit, DataTree or DataFrame
        Fits, saved fits, and trees of bootstrap or posterior draws, by the names of their columns.
        A DataFrame, such as that of `compare_models` or `Fit.test_terms`, is written as it is.
    format : {"markdown", "latex", "html"}
    uncertainty : {"se", "interval", "none"}
        What follows each estimate: its standard error in parentheses, or its interval in brackets.
    prob : float, default 0.95
        The coverage probability of the intervals.
    digits : int, default 3
        The significant digits of each standard error. Its estimate has as many decimals.
    stars : bool, default False
        Whether a fit's estimates get a star for each of p < 0.05, 0.01 and 0.001.
    labels : dict, optional
        Other names to show, by the name of a term or a parameter.

    Returns
    -------
    str
        Names are escaped, so that they are shown as they are. A notebook renders the table.
    """
    check_choice("format", format, RENDERERS)
    check_choice("uncertainty", uncertainty, ("se", "interval", "none"))
    check_probability("prob", prob)
    check_positive("digits", digits, integer=True)
    if digits > _MAX_DIGITS:
        raise ValueError(f"digits must be at most {_MAX_DIGITS}; got {digits}.")
    if isinstance(results, pd.DataFrame):
        table = _tabulate_frame(results, digits)
    else:
        table = _tabulate_results(_name_results(results), _Style(uncertainty, prob, digits, stars))
    if labels:
        names = {cell for row in table.body for cell in row[: table.label_count]}
        for name in labels.keys() - names:
            raise ValueError(f"labels has {name!r}, which is not the name of a row of the table.")
        count = table.label_count
        body = [[*(str(labels.get(k, k)) for k in row[:count]), *row[count:]] for row in table.body]
        table = table._replace(body=body)
    return FormattedTable(RENDERERS[format](table), RENDERERS["html"](table))


def _name_results(results: Any) -> Mapping[Any, Any]:
    if isinstance(results, list | tuple):
        results = {f"({number})": result for number, result in enumerate(results, 1)}
    elif isinstance(results, xr.DataTree) or not isinstance(results, Mapping):
        results = {"estimate": results}
    if not results:
        raise ValueError("results is empty.")
    return results


def _tabulate_results(results: Mapping[Any, Any], style: _Style) -> TextTable:
    columns = [_format_result(name, result, style) for name, result in results.items()]
    parameters = list(dict.fromkeys(label for column in columns for label in column))
    parameters.sort(key=lambda label: not label.startswith("coef["))
    names = {label: label[5:-1] if label.startswith("coef[") else label for label in parameters}
    body = [
        # A term may have the name of another parameter, such as sigma.
        [label if name in names else name, *(column.get(label, "") for column in columns)]
        for label, name in names.items()
    ]
    facts = list(map(_describe_result, results.values()))
    footer = [
        [key, *(own.get(key, "") for own in facts)]
        for key in ("Method", "Family", "Rows", "Clusters", "Groups", "Rejected")
        if any(key in own for own in facts)
    ]
    notes = {
        "se": ["Standard errors in parentheses."],
        "interval": [f"Intervals of {100 * style.prob:.6g}% in brackets."],
    }.get(style.uncertainty, [])
    if style.stars:
        levels = (f"{'*' * count} p < {level}" for count, level in enumerate(_STAR_LEVELS, 1))
        notes.append(f"{', '.join(levels)}.")
    return TextTable(["", *map(str, results)], body, footer, " ".join(notes))


def _format_result(name: Any, result: Any, style: _Style) -> dict[str, str]:
    """Return the cell of each parameter, by its label."""
    labels, table = tabulate_result(name, result, style.prob)
    p_values = np.full(len(labels), np.nan)
    if style.stars and isinstance(result, Fit):
        p_values = result.to_dataframe()["p_value"].to_numpy()
    cells = {}
    for label, values, p_value in zip(labels, table.T.tolist(), p_values):
        estimate, error, lower, upper = (_format_number(v, values[1], style.digits) for v in values)
        suffixes = {"se": f" ({error})", "interval": f" [{lower}, {upper}]", "none": ""}
        star_count = sum(p_value < level for level in _STAR_LEVELS)
        cells[label] = estimate + "*" * star_count + suffixes[style.uncertainty]
    return cells


def _describe_result(result: Fit | xr.DataTree) -> dict[str, str]:
    if isinstance(result, Fit):
        rejected = f"{int(result.outliers.sum()):,}"
        return result.specification.describe() | {"Method": result.method, "Rejected": rejected}
    words = (result.attrs.get(key) for key in ("likelihood", "estimator", "method"))
    facts = {"Method": " ".join(filter(None, words))}
    for group in ("observed_data", "robustness", "rows"):
        if group in result.children:
            rows = result[group].to_dataset()
            facts |= {"Rows": f"{rows.sizes['obs']:,}"} if "obs" in rows.dims else {}
            facts |= {"Rejected": f"{int(rows['outlier'].sum()):,}"} if "outlier" in rows else {}
    return facts


def _format_number(value: float, standard_error: float, digits: int) -> str:
    """Round to the decimal at which `standard_error` has `digits` significant digits."""
    if not (isfinite(value) and 0 < standard_error < MAX_POSITIONAL):
        return "" if isnan(value) else format_significant(value)
    decimals = digits - 1 - floor(log10(standard_error))
    if decimals > _MAX_DECIMALS or abs(value) >= MAX_POSITIONAL:
        precision = floor(log10(abs(value) or standard_error)) + decimals
        return f"{value:.{min(max(precision, 0), _MAX_DIGITS)}e}"
    return f"{value:z,.{max(decimals, 0)}f}"


def _tabulate_frame(frame: pd.DataFrame, digits: int) -> TextTable:
    def format_cell(column: Any, value: Any, standard_error: Any) -> str:
        if isinstance(value, bool) or not isinstance(value, Real):
            return "" if value is None or value is pd.NA else str(value)
        if isinstance(value, Integral):
            return f"{value:,}"
        if isnan(number := float(value)):
            return ""
        if column in ("p_value", "p_adjusted"):
            return format_p_value(number)
        if column in ("estimate", "se", "lower", "upper") and isinstance(standard_error, Real):
            return _format_number(number, float(standard_error), digits)
        return format_significant(number)

    body = []
    for label, *values in frame.itertuples(name=None):
        error = dict(zip(frame.columns, values)).get("se")
        cells = (format_cell(column, value, error) for column, value in zip(frame.columns, values))
        body.append([*map(str, label if frame.index.nlevels > 1 else [label]), *cells])
    names = ["" if name is None else str(name) for name in frame.index.names]
    return TextTable([*names, *map(str, frame.columns)], body, label_count=len(names))
