"""The design of a `dispersion_formula`."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import pandas as pd

from hellingerpm.data.design import Design, standardize_design
from hellingerpm.data.predictors import Predictors
from hellingerpm.data.tables import Table, require_rows
from hellingerpm.numerics.compilation import Array

if TYPE_CHECKING:
    from hellingerpm.data.formula import FormulaPredictors

_RESPONSE_PLACEHOLDER = "response_"


class DispersionData(NamedTuple):
    """The dispersion's predictors, and their matrix in the fitted rows."""

    formula: str
    predictors: Predictors
    Z: Array

    @property
    def is_constant(self) -> bool:
        """Whether the formula is ``"~ 1"``."""
        return self.Z.shape[1] == 1 and not np.ptp(self.Z)


class ColumnFormulaPredictors(Predictors):
    """A formula in the names of the columns of another design."""

    def __init__(self, columns: Predictors, formula: Predictors) -> None:
        self.columns, self.formula, self.terms = columns, formula, formula.terms

    def build_design(
        self, data: Any, extra_columns: Collection[str] = ()
    ) -> tuple[Array, pd.Index, pd.DataFrame | None]:
        """Evaluate the formula on the other design's matrix for `data`."""
        X, labels, _ = self.columns.build_design(data)
        return self.formula.build_design(pd.DataFrame(X, labels, self.columns.terms))


def bind_dispersion_formula(
    formula: Any, response: str, table: Table, context: Mapping[str, Any], reserved: Collection[str]
) -> FormulaPredictors:
    """Return the predictors of a one-sided formula, for the left side `response`."""
    from hellingerpm.data.formula import FormulaPredictors

    if not isinstance(formula, str):
        raise TypeError(
            f'dispersion_formula must be a string such as "~ x"; got {type(formula).__name__}.'
        )
    if not formula.lstrip().startswith("~"):
        raise ValueError(f'dispersion_formula needs the form "~ terms"; got {formula!r}.')
    return FormulaPredictors(f"{response.strip()} {formula.strip()}", table, context, reserved)


def fit_dispersion_data(
    formula: str, predictors: FormulaPredictors, series: dict[str, pd.Series], labels: pd.Index
) -> DispersionData:
    """Evaluate the dispersion's terms on complete rows."""
    Z = predictors.fit_design(series, len(labels))[0]
    for term, values in zip(predictors.terms, Z.T):
        require_rows(
            np.isfinite(values), labels, f"{term!r} in dispersion_formula is infinite or undefined"
        )
    return DispersionData(formula, predictors, Z)


def read_column_dispersion(
    formula: Any, columns: Predictors, X: Array, labels: pd.Index
) -> DispersionData:
    """Evaluate a `dispersion_formula` on the named columns of `X`."""
    frame = pd.DataFrame(X, labels, columns.terms).assign(**{_RESPONSE_PLACEHOLDER: 0.0})
    predictors = bind_dispersion_formula(formula, _RESPONSE_PLACEHOLDER, frame, {}, ())
    data = fit_dispersion_data(formula, predictors, predictors.select_columns(frame), labels)
    return data._replace(predictors=ColumnFormulaPredictors(columns, predictors))


def standardize_dispersion_design(data: DispersionData) -> Design:
    """Return the working design: a column of ones, then centered columns."""
    if len(data.Z) < data.Z.shape[1]:
        raise ValueError(f"dispersion_formula {data.formula!r} has more terms than there are rows.")
    design = standardize_design(data.Z, data.predictors.terms)
    if design.constant is None:
        raise ValueError(
            f"dispersion_formula {data.formula!r} needs an intercept or a full set of levels. "
            "Without one, the fit would depend on the units of the response."
        )
    others = np.delete(np.eye(design.constant.size), np.abs(design.constant).argmax(), axis=0)
    centered = others - np.outer(others @ design.columns.mean(axis=1), design.constant)
    transform = np.vstack([design.constant, centered])
    return replace(
        design,
        columns=transform @ design.columns,
        basis=design.basis @ transform.T,
        constant=np.eye(len(transform))[0],
        continuous=np.r_[False, others @ design.continuous > 0],
    )
