"""The PyMC model of a bambi model, with robust default priors and an uncentered intercept."""

from copy import copy
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt

from hellingerpm.data.design import compute_location_scale

# bambi gives its PyMC models this dimension for the rows.
_ROW_DIMENSION = "__obs__"
_COPIED_MODULES = ("bambi.model", "bambi.terms", "bambi.priors")


def refuse_bambi_backend(model: Any) -> None:
    """Raise a ValueError if `model` is the PyMC model inside a bambi model."""
    if isinstance(model, pm.Model) and _ROW_DIMENSION in model.coords:
        raise ValueError(
            "This PyMC model was built by bambi. Its intercept refers to centered predictors, so "
            "its draws would make bambi's predictions wrong. Use Model.from_bambi(bambi_model)."
        )


def build_bambi_backend(bambi_model: Any) -> pm.Model:
    """Return a new PyMC model whose draws ``bambi_model.predict`` reads correctly."""
    if not type(bambi_model).__module__.startswith("bambi.") or not hasattr(bambi_model, "build"):
        raise TypeError(f"bambi_model must be a bambi.Model; got {type(bambi_model).__name__}.")
    model = _copy_model(bambi_model, {})
    if model.auto_scale:
        _rescale_default_priors(model)
    centered = []
    for component in model.conditional_parameters.values():
        if model.center_predictors and component.intercept_term and component.common_terms:
            name = component.intercept_term.alias or component.intercept_term.name
            component.intercept_term.alias = f"{name}_centered"
            centered.append((name, component.common_terms.values()))
    model.build()
    with model.backend.model as backend:
        for name, terms in centered:
            shifts = (pt.sum(backend[t.alias or t.name] * t.data.mean(axis=0)) for t in terms)
            pm.Deterministic(name, backend[f"{name}_centered"] - sum(shifts))
    return backend


def _copy_model(value: Any, copies: dict[int, Any]) -> Any:
    """Copy bambi's own objects recursively. The data and the formula's namespace stay shared."""
    if isinstance(value, dict):
        return {key: _copy_model(part, copies) for key, part in value.items()}
    if not type(value).__module__.startswith(_COPIED_MODULES):
        return value
    if id(value) not in copies:
        copies[id(value)] = copy(value)
        vars(copies[id(value)]).update(_copy_model(vars(value), copies))
    return copies[id(value)]


def _rescale_default_priors(model: Any) -> None:
    """Scale bambi's default priors by medians and MADs, which outliers do not inflate."""
    from bambi.priors import PriorScaler

    def describe_robustly(values: Any) -> tuple[float, float]:
        (center,), (scale,), (is_continuous,) = compute_location_scale(np.reshape(values, (1, -1)))
        return center, scale if is_continuous else np.std(values)

    class RobustScaler(PriorScaler):
        def get_slope_sigma(self, x: Any) -> float:
            return self.STD * self.response_std / describe_robustly(x)[1]

    scaler = RobustScaler(model)
    if model.family.name in ("gaussian", "t"):
        scaler.response_mean, scaler.response_std = describe_robustly(model.response_term.data)
    scaler.scale()
