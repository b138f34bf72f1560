"""A formula's design matrix, with the transforms and factor levels fitted to the data."""

import builtins
import re
import warnings
from collections.abc import Collection, Iterable, Mapping
from copy import copy, deepcopy
from functools import cached_property
from itertools import accumulate, pairwise
from typing import Any

import cloudpickle
import numpy as np
import pandas as pd
from formulaic.errors import DataMismatchWarning, FormulaicError
from formulaic.transforms import TRANSFORMS

from hellingerpm.data.columns import (
    Column,
    ColumnType,
    Factor,
    SeriesByName,
    check_levels,
    infer_column,
)
from hellingerpm.data.expressions import (
    DateSeconds,
    Namespace,
    Representation,
    TypedExpression,
    select_representation,
)
from hellingerpm.data.formula_materializer import BoundedMaterializer
from hellingerpm.data.formula_syntax import (
    find_expression_names,
    normalize_identifier,
    parse_formula,
)
from hellingerpm.data.limits import DesignSizeError, check_column_count
from hellingerpm.data.predictors import Predictors
from hellingerpm.data.simple_terms import SimpleTerm, build_simple_matrix, parse_simple_terms
from hellingerpm.data.tables import (
    Table,
    align_vector,
    as_frame,
    as_table,
    find_missing,
    get_column_names,
    get_index_names,
    is_structured_array,
    is_table,
    require_columns,
)
from hellingerpm.numerics.compilation import Array


class FormulaPredictors(Predictors):
    """A formula bound to a table and to the caller's variables.

    Attributes
    ----------
    keys
        The table's own name of each column that the formula uses.
    inputs
        The columns of the right side.
    context
        The caller's functions and constants that the formula uses.
    typed_expressions
        The expressions that need their columns' original types, by their code.
    """

    def __init__(
        self, formula: str, data: Table, context: Mapping[str, Any], reserved: Collection[str]
    ) -> None:
        available = get_column_names(data)
        self.syntax = parse_formula(formula, tuple(str(k) for k in available if k not in reserved))
        names = sorted(self.syntax.left | self.syntax.right)
        self.keys = _match_column_keys(names, [*get_index_names(data), *available])
        others = [name for name in names if name not in self.keys]
        # A notebook's own `C`, `I` or `scale` must not shadow the transform of that name.
        functions = [name for name in self.syntax.called if callable(context.get(name))]
        self.context: dict[str, Any] = {
            name: copy(value)
            if isinstance(value := context[name], list | dict | np.ndarray)
            else value
            for name in (*others, *functions)
            if name in context and context[name] is not TRANSFORMS.get(name)
        }
        namespaces = (self.context, TRANSFORMS, vars(builtins))
        factors = _list_factors(self.syntax.formula.lhs, self.syntax.formula.rhs)
        lookup_names = {factor.expr for factor in factors} - self.context.keys()
        require_columns(
            [
                name
                for name in others
                if name in lookup_names or not any(name in k for k in namespaces)
            ],
            available,
        )

    def select_columns(self, frame: pd.DataFrame) -> SeriesByName:
        """Return the columns to fit. A caller's vector with one value per row is also a column."""
        series = {name: get_column(frame, key) for name, key in self.keys.items()}
        for name, value in list(self.context.items()):
            if np.ndim(value) == 1 and len(value) == len(frame):
                series[name] = align_vector(self.context.pop(name), name, frame.index)
        self.inputs = [name for name in series if name in self.syntax.right]
        return series

    def fit_design(self, series: SeriesByName, row_count: int) -> tuple[Array, Array, str]:
        """Return the design, the response and its name, from complete rows."""
        self.column_types: dict[str, ColumnType] = {}
        columns = {}
        for name, column in series.items():
            self.column_types[name], columns[name] = infer_column(
                column, name, name in self.syntax.factors
            )
            if isinstance(factor := columns[name], Factor) and name in self.inputs:
                check_levels(factor, name)
        self.typed_expressions: dict[str, TypedExpression] = {}
        self.simple_terms: list[SimpleTerm] | None = None
        if simple_formula := self._parse_simple_formula(columns):
            response_term, self.simple_terms = simple_formula
            self.terms = [name for term in self.simple_terms for name in term.names]
            check_column_count(len(self.terms))
            with np.errstate(all="ignore"):
                X = build_simple_matrix(self.simple_terms, columns, row_count)
                y = build_simple_matrix([response_term], columns, row_count)
            self._keep_inputs(columns, dict(zip(self.terms, X.T)))
            return X, y[:, 0], response_term.names[0]
        self._keep_inputs(columns, {})
        namespace = self._build_namespace(series, columns, row_count)
        formula = self._bind_typed_expressions(namespace)
        matrices = self._evaluate(formula, namespace, self.typed_expressions.values())
        self.spec, response = matrices.rhs.model_spec, matrices.lhs.model_spec
        self.terms = list(self.spec.column_names)
        if matrices.lhs.shape[1] != 1 or any(
            kind.value == "categorical" for kind, _ in response.encoder_state.values()
        ):
            raise ValueError(
                f"The response {str(response.formula)!r} must be one column of numbers. "
                "For two classes, write I(y == 'yes') ~ x."
            )
        if not self.terms:
            raise ValueError(f"The formula {self.syntax.text!r} has no terms on its right side.")
        X, y = (np.asarray(side, dtype=np.float64) for side in (matrices.rhs, matrices.lhs))
        rows = [0, row_count // 3, row_count - 1]
        self._rowwise_test_case = {name: series[name].take(rows) for name in self.inputs}, X[rows]
        return X, y[:, 0], response.column_names[0]

    def build_design(
        self, data: Any, extra_columns: Collection[str] = ()
    ) -> tuple[Array, pd.Index, pd.DataFrame | None]:
        """Apply the fitted transforms to new data."""
        if not self.is_rowwise:
            raise ValueError(
                f"The formula {self.syntax.text!r} cannot be applied to new rows: a term depends "
                "on the other rows, as x.mean() does. Use center(x) or scale(x), or add the term "
                "to the data as a column."
            )
        if len(self.inputs) == 1 and _is_vector(data, self.inputs[0]):
            data = {self.inputs[0]: data}
        available = get_column_names(data := as_table(data))
        keys = _match_column_keys(self.inputs, [*get_index_names(data), *available])
        require_columns([name for name in self.inputs if name not in keys], available)
        frame = as_frame(data, required_columns=[*keys.values(), *extra_columns])
        series = {name: get_column(frame, key) for name, key in keys.items()}
        missing = np.zeros(len(frame), dtype=bool)
        for column in series.values():
            missing |= find_missing(column)
        if len(frame) and not missing.any():
            return self._build_matrix(series, len(frame)), frame.index, frame
        X = np.full((len(frame), len(self.terms)), np.nan)
        if not missing.all():
            X[~missing] = self._build_matrix(
                {k: v[~missing] for k, v in series.items()}, (~missing).sum()
            )
        return X, frame.index, frame

    def build_table(self) -> pd.DataFrame:
        """Return the `inputs` of the fitted rows, with factors as categoricals."""
        return pd.DataFrame(
            {name: self.column_types[name].restore(own) for name, own in self._inputs.items()}
        )

    @cached_property
    def plot_columns(self) -> SeriesByName:
        """The one or two inputs that a curve can be drawn against; otherwise nothing."""
        # An expression of integers is undefined between them, so it has no curve.
        representations = {e.representation for e in self.typed_expressions.values()}
        if len(self.inputs) > 2 or Representation.NATIVE in representations:
            return {}
        return dict(self.build_table().items())

    def get_term_columns(self) -> dict[str, list[int]]:
        """Return the design columns of each term of the formula, such as a factor or a spline."""
        terms = self.syntax.formula.rhs
        if self.simple_terms is None:
            indices = [list(self.spec.term_indices[term]) for term in terms]
        else:
            stops = list(accumulate((len(term.names) for term in self.simple_terms), initial=0))
            indices = [list(range(start, stop)) for start, stop in pairwise(stops)]
        names = (":".join(factor.expr for factor in term.factors) for term in terms)
        return {"Intercept" if name == "1" else name: own for name, own in zip(names, indices)}

    def describe(self) -> dict[str, str]:
        """Return a field with the units of dates and durations, if there are any."""
        units = {"date": "seconds since 1970", "duration": "seconds"}
        descriptions = [
            f"{k} in {units[t.kind]}" for k, t in self.column_types.items() if t.kind in units
        ]
        return {"Units": ", ".join(descriptions)} if descriptions else {}

    @cached_property
    def is_rowwise(self) -> bool:
        """Whether a subset of the rows, evaluated alone, reproduces its rows of the design."""
        if self.simple_terms is not None:
            return True
        series, X = self._rowwise_test_case
        try:
            rebuilt = self._build_matrix(series, len(X))
        except ValueError:
            return False
        return rebuilt.shape == X.shape and np.allclose(rebuilt, X, 1e-7, 1e-10)

    def _keep_inputs(self, columns: dict[str, Column], design: dict[str, Array]) -> None:
        """Store the inputs, sharing memory with `design` but not with the caller's table."""
        self._inputs: dict[str, Column] = {}
        for name in self.inputs:
            column = columns[name]
            if not isinstance(column, Factor):
                column = design[name] if name in design else column.copy()
            self._inputs[name] = column

    def _parse_simple_formula(
        self, columns: dict[str, Column]
    ) -> tuple[SimpleTerm, list[SimpleTerm]] | None:
        """Return the response and the terms for the fast path, or None if it does not apply."""
        if self.context or self.syntax.called & columns.keys():
            return None
        operands = {
            name
            for name, column in columns.items()
            if self.column_types[name].is_float_exact(column)
        }
        left = parse_simple_terms(self.syntax.formula.lhs, columns, operands)
        right = parse_simple_terms(self.syntax.formula.rhs, columns, operands)
        if left and right and len(left) == 1 and left[0].expressions and not left[0].factor:
            return left[0], right
        return None

    def _bind_typed_expressions(self, namespace: Namespace) -> Any:
        """Fill `typed_expressions`, and return the formula in which they are variables."""
        formula = self.syntax.formula
        codes = {
            f.expr
            for f in _list_factors(formula.lhs, formula.rhs)
            if f.eval_method.value == "python"
        }
        for code in codes:
            names = {name for name, _ in find_expression_names(code)} & namespace.native.keys()
            if not names:
                continue
            has_integers = any(namespace.native[name].dtype.kind == "i" for name in names)
            with np.errstate(all="ignore"):
                representation = select_representation(code, namespace, has_integers)
            if representation is not Representation.CONVERTED:
                self.typed_expressions[code] = TypedExpression(code, representation)
        if self.typed_expressions:
            # The parsed formula is cached, and shared with other models.
            formula = deepcopy(formula)
            for factor in _list_factors(formula.lhs, formula.rhs):
                if factor.expr in self.typed_expressions:
                    factor.eval_method = "lookup"
        return formula

    def _build_matrix(self, series: SeriesByName, row_count: int) -> Array:
        columns = {name: self.column_types[name].read(column) for name, column in series.items()}
        if self.simple_terms is not None:
            with np.errstate(all="ignore"):
                return build_simple_matrix(self.simple_terms, columns, row_count)
        namespace = self._build_namespace(series, columns, row_count)
        codes = {factor.expr for factor in _list_factors(self.spec.formula)}
        expressions = [e for code, e in self.typed_expressions.items() if code in codes]
        return np.asarray(self._evaluate(self.spec, namespace, expressions), dtype=np.float64)

    def _build_namespace(
        self, series: SeriesByName, columns: dict[str, Column], row_count: int
    ) -> Namespace:
        converted: dict[str, Any] = {}
        native, context = {}, dict(self.context)
        for name, column in columns.items():
            column_type = self.column_types[name]
            if column_type.kind == "date":
                context[name] = DateSeconds.from_dates(column, column_type.read_dates(series[name]))
                continue
            is_factor = isinstance(column, Factor)
            converted[name] = pd.Categorical.from_codes(*column) if is_factor else column
            if column_type.native_dtype is not None:
                native[name] = column_type.read_native(series[name], column)
        table = pd.DataFrame(converted, index=pd.RangeIndex(row_count), copy=False)
        return Namespace(table, native, context)

    def _evaluate(
        self, spec: Any, namespace: Namespace, expressions: Iterable[TypedExpression]
    ) -> Any:
        try:
            with np.errstate(all="ignore"), warnings.catch_warnings():
                warnings.simplefilter("error", DataMismatchWarning)
                context = {
                    **namespace.context,
                    **{e.code: e.evaluate(namespace) for e in expressions},
                }
                return BoundedMaterializer(namespace.converted, context).get_model_matrix(
                    spec, output="numpy", na_action="ignore"
                )
        except DesignSizeError:
            raise
        except DataMismatchWarning as mismatch:
            levels = re.search(r"\{.*\}", str(mismatch))
            raise ValueError(
                f"The data have levels that the model was not fitted to: {levels and levels[0]}."
            ) from None
        except (FormulaicError, LookupError, TypeError, ValueError) as error:
            advice = " Put C() around a term that gives text." * isinstance(error, TypeError)
            advice += " Pass an offset as offset=." * ("offset(" in self.syntax.text)
            raise ValueError(
                f"The formula {self.syntax.text!r} cannot be evaluated.{advice} {error}"
            ) from error

    def __getstate__(self) -> dict[str, Any]:
        # Modules, lambdas and a notebook's functions cannot be serialized by the standard pickle.
        return vars(self) | {"context": cloudpickle.dumps(self.context)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, context=cloudpickle.loads(state["context"]))


def _list_factors(*sides: Any) -> list[Any]:
    """Return formulaic's factors of all terms in these sides of a formula."""
    return [factor for side in sides for term in side for factor in term.factors]


def _is_vector(data: Any, name: str) -> bool:
    """Return whether `data` is a vector of the predictor `name`, and not a table or a row."""
    if isinstance(data, pd.Series):
        return data.index.inferred_type != "string" or name not in data.index
    if is_table(data) or is_structured_array(data):
        return False
    return not (isinstance(data, list) and data and isinstance(data[0], Mapping))


def _match_column_keys(names: list[str], available: list[Any]) -> dict[str, Any]:
    """Return the table's key for each name that it has, in the table's order."""
    exact = {str(key): key for key in available}
    found = {name: key for name, key in exact.items() if name in names}
    for name in names:
        if name not in found and not name.isascii():
            for text, key in exact.items():
                if normalize_identifier(text) == normalize_identifier(name):
                    found[name] = key
    return found


def get_column(frame: pd.DataFrame, key: Any) -> pd.Series:
    """Return the column or index level named `key`."""
    if key not in frame.columns:
        return frame.index.get_level_values(key).to_series(index=frame.index)
    column = frame[key]
    if column.ndim > 1:
        raise ValueError(f"The data have more than one column named {key!r}.")
    return column
