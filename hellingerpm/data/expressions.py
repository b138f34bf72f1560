"""Evaluation of a formula's Python expressions on columns that are not floats.

Columns are normally converted to floats and to unordered factors of the observed levels. That
avoids integer overflow, but changes the meaning of ``x[mask]``, ``a & b`` or ``size > "s"``.
Each expression therefore gets the most converted representation of its columns that still gives
the value that it has on the original types.
"""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from decimal import Decimal
from enum import Enum, auto
from functools import partialmethod
from typing import Any

import numpy as np
import pandas as pd
from formulaic import FactorValues
from formulaic.transforms import TRANSFORMS
from formulaic.utils.layered_mapping import LayeredMapping
from formulaic.utils.stateful_transforms import stateful_eval

from hellingerpm.data.columns import Column, SeriesByName


class Representation(Enum):
    """The types that an expression's columns have."""

    # Floats and unordered factors.
    CONVERTED = auto()
    # The original types, except that integers are floats.
    FLOAT_INTEGERS = auto()
    # The original types, with 64-bit integers.
    NATIVE = auto()
    # The original types, except that integers are decimals, which print alike but do not overflow.
    DECIMAL_INTEGERS = auto()


class DateSeconds(pd.Series):
    """Dates as seconds, which a formula can still compare with a date, or ask for ``.dt.month``."""

    dt = dates = None

    @classmethod
    def from_dates(cls, seconds: Column, dates: pd.Series) -> DateSeconds:
        """Return a series of `seconds` that keeps the corresponding `dates`."""
        self = cls(seconds)
        self.dates = dates = dates.reset_index(drop=True)
        self.dt = dates.dt
        return self

    def _compare(self, name: str, other: Any) -> pd.Series:
        return getattr(self.dates, name)(other.dates if isinstance(other, DateSeconds) else other)

    __lt__, __le__ = partialmethod(_compare, "lt"), partialmethod(_compare, "le")
    __gt__, __ge__ = partialmethod(_compare, "gt"), partialmethod(_compare, "ge")
    __eq__, __ne__ = partialmethod(_compare, "eq"), partialmethod(_compare, "ne")  # type: ignore[assignment]


@dataclass(frozen=True, eq=False)
class Namespace:
    """The `converted` columns, the `native` ones where they differ, and the caller's `context`."""

    converted: pd.DataFrame
    native: SeriesByName
    context: Mapping[str, Any]

    def build_layers(self, representation: Representation) -> LayeredMapping:
        """Return the variables of an expression, in formulaic's order of precedence."""
        columns = {} if representation is Representation.CONVERTED else dict(self.native)
        for name in [name for name, column in columns.items() if column.dtype.kind == "i"]:
            if representation is Representation.FLOAT_INTEGERS:
                del columns[name]
            elif representation is Representation.DECIMAL_INTEGERS:
                columns[name] = columns[name].map(Decimal)
        data = LayeredMapping(columns, dict(self.converted.items()), name="data")
        return LayeredMapping(data, self.context, TRANSFORMS)


@dataclass(frozen=True, eq=False)
class TypedExpression:
    """An expression, the representation of its columns, and the state of its transforms."""

    code: str
    representation: Representation
    state: dict[str, Any] = field(default_factory=dict)

    def evaluate(self, namespace: Namespace) -> Any:
        """Return the value. The first call fits any stateful transform, such as ``center``."""
        layers = namespace.build_layers(self.representation)
        return stateful_eval(self.code, layers, None, self.state, None)


def select_representation(code: str, namespace: Namespace, has_integers: bool) -> Representation:
    """Return the representation in which to evaluate `code`.

    The target is the value on the native types. Integers become floats if that value is an error,
    as for ``k ** -1``, or has overflowed. Booleans do too if it is still an error, as for
    ``a - b``.
    """

    def try_evaluate(representation: Representation) -> Any:
        # The expression may call any function, and its error only rules out one representation.
        with suppress(Exception):
            return TypedExpression(code, representation).evaluate(namespace)
        return None

    value = try_evaluate(Representation.FLOAT_INTEGERS)
    if has_integers:
        native = try_evaluate(Representation.NATIVE)
        if native is not None and (
            value is None
            or not _are_equivalent(native, value)
            and _are_equivalent(native, try_evaluate(Representation.DECIMAL_INTEGERS))
        ):
            return Representation.NATIVE
    if value is None or _are_equivalent(value, try_evaluate(Representation.CONVERTED)):
        return Representation.CONVERTED
    return Representation.FLOAT_INTEGERS


def _are_equivalent(first: Any, second: Any) -> bool:
    """Return whether two values give the same design columns, apart from their labels."""
    if second is None:
        return False
    (left, left_is_factor), (right, right_is_factor) = map(_as_comparable, (first, second))
    if left_is_factor != right_is_factor or left.shape != right.shape:
        return False
    # Integer and float arithmetic round differently beyond 2**53.
    return np.allclose(left, right, rtol=1e-12, atol=0, equal_nan=True)


def _as_comparable(value: Any) -> tuple[np.ndarray, bool]:
    """Return a value as floats or as factor codes, and whether it is a factor."""
    is_factor = False
    if isinstance(value, FactorValues):
        is_factor = value.__formulaic_metadata__.kind.value == "categorical"
        value = value.__wrapped__
    is_factor |= isinstance(getattr(value, "dtype", None), pd.CategoricalDtype)
    array = np.asarray(list(value.values()) if isinstance(value, Mapping) else value)
    if not is_factor and pd.api.types.infer_dtype(array.ravel()) != "string":
        with suppress(TypeError, ValueError):
            return array.astype(np.float64), False
    return pd.factorize(array.ravel())[0], True
