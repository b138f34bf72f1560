"""Wald tests of linear hypotheses."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import pairwise
from typing import Any

import numpy as np
import xarray as xr
from scipy.special import chdtrc, fdtrc, fdtri, fdtridfd, stdtr

from hellingerpm.data.tables import as_numbers, format_labels
from hellingerpm.families.links import apply_links
from hellingerpm.numerics.compilation import Array
from hellingerpm.results.layout import ParameterLayout
from hellingerpm.results.report import Report, format_significant

# Eigenvalues of the constraints' correlation matrix below this fraction of the largest are zero.
_RANK_TOLERANCE = 1e-12
_NUMBER_PATTERN = r"(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?"


@dataclass(frozen=True, eq=False, repr=False)
class WaldTest:
    """The result of `Fit.wald_test`.

    Attributes
    ----------
    statistic : float
        It follows an F distribution under the hypothesis.
    df, df_denominator : float
        The number of independent constraints; and the denominator degrees of freedom, possibly inf.
    p_value : float
    """

    statistic: float
    df: int
    df_denominator: float
    p_value: float
    _left_sides: list[str]
    _table: Array

    @property
    def constraints(self) -> xr.Dataset:
        """The `estimate` and `se` of each constraint's left side, and its hypothetical `value`."""
        columns = zip(("estimate", "se", "value"), self._table.T.copy())
        return xr.Dataset(
            {k: ("constraint", v) for k, v in columns}, {"constraint": self._left_sides}
        )

    def _build_report(self) -> Report:
        rows = [
            [side, *(format_significant(value, row[1]) for value in row)]
            for side, row in zip(self._left_sides, self._table)
        ]
        fields = {
            f"F({self.df}, {format_significant(self.df_denominator)})": format_significant(
                self.statistic
            ),
            "p-value": f"{self.p_value:.3g}",
        }
        return Report("Wald test", fields, [["", "estimate", "se", "hypothesis"], *rows])

    def __repr__(self) -> str:
        return str(self._build_report())

    def _repr_html_(self) -> str:
        return self._build_report()._repr_html_()


def read_hypothesis(hypothesis: Any, value: Any, layout: ParameterLayout) -> tuple[Array, Array]:
    """Return the matrix, over all parameters, and the values of a user's constraints."""
    if isinstance(hypothesis, tuple) and len(hypothesis) == 2 and np.ndim(hypothesis[0]):
        hypothesis, value = hypothesis
    if isinstance(hypothesis, Mapping):
        hypothesis = [f"{left} = {float(right)!r}" for left, right in hypothesis.items()]
    if isinstance(hypothesis, list | tuple) and all(isinstance(part, str) for part in hypothesis):
        hypothesis = ", ".join(hypothesis)
    if isinstance(hypothesis, str):
        if value is not None:
            raise TypeError(
                'value applies only to a matrix hypothesis. In a string, write "x = 1".'
            )
        return _parse_hypothesis(hypothesis, tuple(layout.labels))
    user_matrix = np.atleast_2d(as_numbers(hypothesis, "hypothesis"))
    parameter_count = len(layout.labels)
    coefficients = layout.slices.get("coef", slice(0, parameter_count))
    column_counts = sorted({parameter_count, coefficients.stop - coefficients.start})
    if user_matrix.ndim != 2 or user_matrix.shape[1] not in column_counts:
        raise ValueError(
            f"The matrix needs {' or '.join(map(str, column_counts))} columns, in the order "
            f"{format_labels(layout.labels, 10)}; got shape {user_matrix.shape}."
        )
    matrix = np.zeros((len(user_matrix), parameter_count))
    columns = slice(None) if user_matrix.shape[1] == parameter_count else coefficients
    matrix[:, columns] = user_matrix
    values = as_numbers(0.0 if value is None else value, "value").ravel()
    if values.size not in (1, len(matrix)):
        raise ValueError(f"value needs one number for each of {len(matrix)} constraints.")
    return matrix, np.resize(values, len(matrix))


@lru_cache(maxsize=128)
def _parse_hypothesis(text: str, labels: tuple[str, ...]) -> tuple[Array, Array]:
    # Imported on first use: formulaic loads slowly, and a fit from arrays does not need it.
    from formulaic.errors import FormulaicError
    from formulaic.utils.constraints import LinearConstraints

    indices = {label[5:-1]: j for j, label in enumerate(labels) if label.startswith("coef[")}
    indices |= {label: j for j, label in enumerate(labels)}
    groups: dict[str, list[int]] = {}
    for name, index in indices.items():
        groups.setdefault(re.sub(r"\[[^\]]*\](?=:|$)", "", name), []).append(index)
    groups |= {name: [index] for name, index in indices.items()}

    # Names such as "g[T.b]:x" contain operators, so each is replaced by a symbol.
    names = [name for name in sorted(groups, key=len, reverse=True) if name in text]
    name_pattern = (
        "|".join(re.escape(name) for name in names if not re.fullmatch(_NUMBER_PATTERN, name))
        or "(?!)"
    )
    token_pattern = (
        rf"(?<![\w.])({name_pattern})(?![\w.\[(])|`([^`]*)`|({_NUMBER_PATTERN})|([^\s,=+\-*/()]+)"
    )
    symbol_indices: list[list[int]] = []

    def substitute_symbol(match: re.Match) -> str:
        if match[3]:
            return np.format_float_positional(float(match[3]), trim="0")
        name = match[1] or match[2] or match[4]
        if name not in groups:
            raise ValueError(
                f"The hypothesis names {name!r}, but the parameters are: "
                f"{format_labels(list(indices), 20)}."
            )
        symbol_indices.append(groups[name])
        return f"p{len(symbol_indices) - 1}"

    # Formulaic's parser supports neither "a = b = c" nor "a = -b".
    equations = [
        re.split("==?", part) for part in re.sub(token_pattern, substitute_symbol, text).split(",")
    ]
    symbolic = ", ".join(
        f"({left}) - ({right})"
        for equation in equations
        for left, right in pairwise(equation if len(equation) > 1 else [*equation, "0"])
    )
    try:
        parsed = LinearConstraints.from_spec(
            symbolic, [f"p{k}" for k in range(len(symbol_indices))]
        )
    except (FormulaicError, RuntimeError, TypeError, ValueError, ZeroDivisionError) as error:
        raise ValueError(
            f'The hypothesis {text!r} is not a list of linear equations, like "a = b, 2*c = 1".'
        ) from error
    rows, values = [], []
    for weights, value in zip(parsed.constraint_matrix, parsed.constraint_values):
        nonzero = np.flatnonzero(weights)
        # A factor or a vector expands to one constraint per entry.
        block = np.zeros((max((len(symbol_indices[k]) for k in nonzero), default=1), len(labels)))
        for k in nonzero:
            if len(symbol_indices[k]) not in (1, len(block)):
                raise ValueError(f"The hypothesis {text!r} combines vectors that differ in length.")
            block[np.arange(len(block)), symbol_indices[k]] += weights[k]
        rows.append(block)
        values += [value + 0.0] * len(block)
    return np.concatenate([np.zeros((0, len(labels))), *rows]), np.array(values, dtype=float)


def run_wald_test(
    matrix: Array,
    values: Array,
    estimate: Array,
    covariance: Array,
    degrees_of_freedom: Array,
    wishart_degrees_of_freedom: Array | float,
    layout: ParameterLayout,
) -> WaldTest:
    """Test ``matrix @ parameters = values``. Both degrees of freedom are per parameter."""
    if not (len(matrix) and matrix.any(axis=1).all() and np.isfinite(np.c_[matrix, values]).all()):
        raise ValueError("Each constraint must be finite, and must involve a parameter.")
    used = np.flatnonzero(matrix.any(axis=0))
    matrix, estimate, labels = matrix[:, used], estimate[used], [layout.labels[j] for j in used]
    constraint_covariance = matrix @ covariance[np.ix_(used, used)] @ matrix.T
    errors = np.sqrt(np.maximum(constraint_covariance.diagonal(), 0.0))
    left_sides = [_format_left_side(row, labels) for row in matrix]
    if not (errors > 0).all():
        side = left_sides[np.flatnonzero(~(errors > 0))[0]]
        raise ValueError(f"{side} has no sampling error in this fit, so it cannot be tested.")
    differences = matrix @ estimate - values
    # A single parameter is tested on its link scale, so that the test agrees with its interval.
    for k in np.flatnonzero(np.count_nonzero(matrix, axis=1) == 1):
        (j,) = np.flatnonzero(matrix[k])
        link, pair = (
            layout.links[used[[j]]],
            np.array([[estimate[j]], [values[k] / matrix[k, j]]]),
        )
        with np.errstate(all="ignore"):
            (linked_estimate,), (linked_null,) = apply_links(link, "forward", pair)
        if not np.isfinite(linked_null):
            raise ValueError(f"{labels[j]} cannot be {pair[1, 0]:g}: that is not inside its range.")
        differences[k] = (
            matrix[k, j] * (linked_estimate - linked_null) / apply_links(link, "slope", pair[0])[0]
        )

    eigenvalues, eigenvectors = np.linalg.eigh(constraint_covariance / errors / errors[:, None])
    nonsingular = eigenvalues > _RANK_TOLERANCE * eigenvalues[-1]
    rotated = eigenvectors.T @ ((matrix @ estimate - values) / errors)
    if (np.abs(rotated[~nonsingular]) > 1e-5 * (1 + np.abs(rotated).max())).any():
        raise ValueError(
            "The constraints contradict each other, or their covariance is singular, as it is "
            "when they outnumber the clusters."
        )
    rank = int(nonsingular.sum())
    components = (eigenvectors.T @ (differences / errors))[nonsingular]
    chi_square = float((components**2 / eigenvalues[nonsingular]).sum())

    variance_terms = matrix**2 * covariance.diagonal()[used]
    inverse_df = float(compute_inverse_df(variance_terms, degrees_of_freedom[used]).mean())
    wishart_df = np.broadcast_to(wishart_degrees_of_freedom, degrees_of_freedom.shape)[used]
    inverse_wishart_df = float(compute_inverse_df(variance_terms, wishart_df).mean())
    statistic = chi_square / rank
    df_denominator = _compute_denominator_df(rank, inverse_df, inverse_wishart_df)
    p_value = (
        fdtrc(rank, df_denominator, statistic)
        if df_denominator < np.inf
        else chdtrc(rank, chi_square)
    )
    table = np.column_stack([matrix @ estimate, errors, values])
    return WaldTest(statistic, rank, df_denominator, float(p_value), left_sides, table)


def _compute_denominator_df(rank: int, inverse_df: float, inverse_wishart_df: float) -> float:
    """Return the degrees of freedom whose F test has the 5% critical value of Hotelling's test.

    With q = `rank` and a Wishart covariance on m degrees of freedom, Hotelling's test multiplies
    the statistic and its denominator degrees of freedom by ``(m - q + 1) / m``.
    """
    factor = min(max(1 - (rank - 1) * inverse_wishart_df, inverse_wishart_df), 1.0)
    if factor == 1:
        return 1 / inverse_df if inverse_df else np.inf
    critical_value = fdtri(rank, max(factor / max(inverse_df, 1e-8), 1.0), 0.95) / factor
    return float(fdtridfd(rank, 0.95, critical_value))


def compute_inverse_df(variance_terms: Array, degrees_of_freedom: Array) -> Array:
    """Return the reciprocal degrees of freedom of linear combinations of the parameters.

    It is the mean of the parameters' reciprocals, weighted by each row of `variance_terms`.
    """
    return variance_terms @ (1 / degrees_of_freedom) / variance_terms.sum(axis=1)


def compute_t_tests(
    estimates: Array, standard_errors: Array, degrees_of_freedom: Array | float
) -> tuple[Array, Array]:
    """Return the t statistics against zero and their two-sided p-values; NaN without an error."""
    statistics = estimates / np.where(standard_errors > 0, standard_errors, np.nan)
    return statistics, 2 * stdtr(degrees_of_freedom, -np.abs(statistics))


def _format_left_side(weights: Array, labels: Sequence[str]) -> str:
    terms = [
        f"{'-' if weight < 0 else '+'} {'' if abs(weight) == 1 else f'{abs(weight):g} '}{label}"
        for weight, label in zip(weights, labels)
        if weight
    ]
    return " ".join(terms).removeprefix("+ ")
