"""Reading a saved fit, and rebuilding its model without running code from the file."""

from collections.abc import Mapping
from os import PathLike
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from hellingerpm.mixed.syntax import has_group_terms, parse_mixed_formula
from hellingerpm.model import Model
from hellingerpm.numerics.validation import warn_user
from hellingerpm.regression.specification import RegressionSpecification
from hellingerpm.reporting.saved_fit import SavedFit, SavedRegressionSolution, SavedSolution
from hellingerpm.results.analysis_interface import ModelInputs
from hellingerpm.results.comparison import is_saved_fit
from hellingerpm.results.saving.groups import decode_model
from hellingerpm.results.saving.json_values import decode_json
from hellingerpm.results.trees import check_format, infer_layout

_VERSION_1_LIMITATION = (
    "This file has format_version 1, which lacks the formula's knots and factor levels and the "
    "degrees of freedom, so the fit cannot predict or test. Fit the model again to save them."
)
_VECTOR_KEYWORDS = (
    "sigma", "freq_weights", "offset", "trials", "precision_weights", "sampling_weights"
)  # fmt: skip
_SCALAR_KEYWORDS = ("family", "link", "hac_lags", "dispersion_formula")


def load_fit(
    path: str | PathLike | xr.DataTree, functions: Mapping[str, Any] | None = None
) -> SavedFit:
    """Read a fit that ``fit.to_datatree().to_netcdf(path)`` saved.

    No code from the file is run. A formula is evaluated only if it consists of arithmetic,
    comparisons, formulaic's transforms, NumPy's elementwise functions and `functions`.

    Parameters
    ----------
    path : str, path or xarray.DataTree
        The file, or its open tree.
    functions : dict, optional
        The formula's other functions, by their names there, such as ``{"special.expit": expit}``.

    Returns
    -------
    Fit
        It prints, tests and tabulates as the saved fit did. That of a formula, of arrays or of a
        sample also predicts and estimates effects, and has its `model` and a method `refit`.
    """
    if functions is not None and not isinstance(functions, Mapping):
        raise TypeError(f"functions must be a dict by name; got {type(functions).__name__}.")
    if isinstance(path, xr.DataTree):
        tree = path.copy(deep=True).load()
    else:
        with open(path, "rb") as file:
            tree = xr.load_datatree(file, engine="h5netcdf")
    check_format(tree, "The fit")
    if not is_saved_fit(tree) or "rows" not in tree.children:
        raise ValueError("The file holds no fit. Read draws with xarray.open_datatree.")
    try:
        return _read_fit(tree, functions or {})
    except (AttributeError, LookupError) as error:
        raise ValueError(f"The saved fit is incomplete or damaged: {error!r}") from error


def _read_fit(tree: xr.DataTree, functions: Mapping[str, Any]) -> SavedFit:
    layout = infer_layout(tree["params"].to_dataset(), ())
    if tree.attrs["format_version"] == 1:
        warn_user(_VERSION_1_LIMITATION)
        return SavedFit(SavedSolution(tree, layout, {}, _VERSION_1_LIMITATION), None)
    metadata = decode_json(tree["tests"].attrs["metadata"])
    vars(layout)["links"] = tree["tests"].to_dataset()["link"].values.astype(str)
    saved = SavedSolution(tree, layout, metadata, metadata["limitation"])
    if "model" not in tree.children:
        return SavedFit(saved, None)
    labels = tree["rows"].to_dataset().get_index("obs")
    model = _rebuild_model(decode_model(tree["model"].to_dataset()), labels, functions)
    specification = model.specification
    if specification.layout.labels != layout.labels:
        raise ValueError("The saved formula does not give the saved parameters in this release.")
    fit = SavedFit(saved, model)
    if isinstance(specification, RegressionSpecification):
        problem = specification.problem
        if metadata["has_variance_function"]:
            # The file does not store it, because the rows determine it.
            problem = fit.refit().solution.problem  # type: ignore[attr-defined]
        fit.specification, fit.solution = specification, SavedRegressionSolution(saved, problem)
    return fit


def _rebuild_model(inputs: ModelInputs, labels: pd.Index, functions: Mapping[str, Any]) -> Model:
    # Imported on first use, because formulaic loads slowly.
    from hellingerpm.data.formula_state import (
        build_check_rows,
        replace_response,
        set_transform_states,
    )
    from hellingerpm.data.restricted_context import NUMPY_FUNCTIONS, RestrictedContext

    settings, vectors = inputs.settings, inputs.vectors
    keywords: dict[str, Any] = {name: vectors[name] for name in _VECTOR_KEYWORDS if name in vectors}
    keywords |= {
        name: settings[name] for name in _SCALAR_KEYWORDS if settings.get(name) is not None
    }
    if clusters := [vectors[name] for name in ("cluster_0", "cluster_1") if name in vectors]:
        keywords["cluster"] = clusters
    numpy_values = {
        name: np if attribute == "numpy" else vars(np)[attribute]
        for name, attribute in settings["numpy_names"].items()
        if attribute == "numpy" or attribute in NUMPY_FUNCTIONS
    }
    context = RestrictedContext(settings["constants"] | numpy_values, functions)
    table = pd.DataFrame(inputs.columns, pd.RangeIndex(len(labels))).set_axis(labels.rename(None))
    response = pd.Series(vectors["response"], table.index)
    if settings["constructor"] == "formula":
        # The response is saved after its transform, under a name that no predictor has.
        name = "y" + "_" * (1 + max(map(len, inputs.columns), default=0))
        formula = replace_response(settings["title"], name)
        table[name] = vectors["response"]
        for part in _list_formulas(formula, name, keywords.get("dispersion_formula")):
            context.check_formula(part, table.columns)
        model = Model(formula, table, **keywords, _context=context)
    elif "dispersion_formula" in keywords:
        raise ValueError("Only a saved formula can have a dispersion_formula.")
    elif settings["constructor"] == "arrays":
        model = Model.from_arrays(table, response, **keywords)
    else:
        model = Model.from_sample(response, **keywords)
    model.specification.restore_settings(settings)
    formulas = model.specification.get_model_inputs().formulas
    for own, states, expected in zip(
        formulas, settings["transform_states"], settings["check_rows"], strict=True
    ):
        set_transform_states(own, states)
        rebuilt = build_check_rows(own)
        if rebuilt.shape != expected.shape or not np.allclose(rebuilt, expected, 1e-7, 1e-10):
            raise ValueError(
                "The formula does not reproduce the saved design matrix. Check that `functions` "
                "are those that were fitted."
            )
    return model


def _list_formulas(formula: str, response: str, dispersion_formula: str | None) -> list[str]:
    """Return each formula without group terms that `Model` evaluates for these arguments."""
    formulas = [] if dispersion_formula is None else [f"{response} {dispersion_formula.strip()}"]
    if not has_group_terms(formula):
        return [formula, *formulas]
    parsed = parse_mixed_formula(formula)
    return [
        parsed.fixed,
        *(f"{parsed.response} ~ {term.effects}" for term in parsed.terms),
        *formulas,
    ]
