"""The groups of a saved fit that let `load_fit` test it, and rebuild its model."""

from contextlib import suppress
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from hellingerpm.inference.solution import Solution
from hellingerpm.numerics.compilation import Array
from hellingerpm.results.analysis_interface import AnalysisInterface, ModelInputs
from hellingerpm.results.saving.json_values import decode_json, encode_json


def build_saved_groups(
    specification: AnalysisInterface, solution: Solution, metadata: dict[str, Any]
) -> dict[str, xr.Dataset]:
    """Return the group `tests`, with `metadata`, and the group `model` if it can be saved."""
    groups, limitation, layout = {}, "", specification.layout
    try:
        groups["model"] = encode_model(specification.get_model_inputs())
    except TypeError as error:
        limitation = (
            f"The file lacks the model, because {error}, so the fit cannot predict or refit."
        )
    try:
        encode_json(metadata["options"])
    except TypeError:
        metadata = metadata | {"options": None}
    metadata = metadata | specification.get_prediction_state(solution)
    metadata |= {
        "terms": specification.get_terms(),
        "limitation": limitation,
        "n_iter": solution.n_iter,
        "exact_fit": solution.exact_fit,
        "degeneracy": solution.describe_degeneracy(),
        "robust_r_squared": solution.compute_robust_r_squared(),
    }
    degrees_of_freedom = solution.compute_degrees_of_freedom() if solution.converged else np.inf
    wishart_df = solution.compute_wishart_degrees_of_freedom() if solution.converged else np.inf
    groups["tests"] = xr.Dataset(
        {
            "wishart_df": ("parameter", wishart_df + np.zeros(len(layout.labels))),
            "df": ("parameter", degrees_of_freedom + np.zeros(len(layout.labels))),
            "link": ("parameter", layout.links.astype(object)),
        },
        {"parameter": layout.labels},
        {"metadata": encode_json(metadata)},
    )
    return groups


def encode_model(inputs: ModelInputs) -> xr.Dataset:
    """Return the group `model`, or raise a TypeError if a level has an unsupported type."""
    # Imported on first use, because formulaic loads slowly.
    from hellingerpm.data import formula_state

    columns: dict[str, pd.Series] = {}
    for own in [*map(formula_state.get_original_columns, inputs.formulas), inputs.columns]:
        columns = columns | own | columns
    arrays, column_types = {name: own.copy() for name, own in inputs.vectors.items()}, {}
    for index, (name, column) in enumerate(columns.items()):
        arrays[f"column_{index}"], column_types[name] = _encode_column(column)
    constants, numpy_names = {}, {}
    for name, value in (item for own in inputs.formulas for item in own.context.items()):
        own_name = getattr(value, "__name__", "")
        if own_name and (value is np or vars(np).get(own_name) is value):
            numpy_names[name] = own_name
            continue
        # The caller of `load_fit` passes a function, or any other value that cannot be saved.
        with suppress(TypeError):
            constants[name] = decode_json(encode_json(value))
    metadata = inputs.settings | {
        "columns": column_types,
        "constants": constants,
        "numpy_names": numpy_names,
        "transform_states": list(map(formula_state.get_transform_states, inputs.formulas)),
        "check_rows": list(map(formula_state.build_check_rows, inputs.formulas)),
    }
    variables = {name: ("obs", values) for name, values in arrays.items()}
    return xr.Dataset(variables, attrs={"metadata": encode_json(metadata)})


def decode_model(group: xr.Dataset) -> ModelInputs:
    """Invert `encode_model`. The saved state of the formulas is among the `settings`."""
    settings = decode_json(group.attrs["metadata"])
    vectors = {str(name): array.values for name, array in group.data_vars.items()}
    columns = {
        name: _decode_column(vectors.pop(f"column_{index}"), column_type)
        for index, (name, column_type) in enumerate(settings["columns"].items())
    }
    return ModelInputs(columns, vectors, settings)


def _encode_column(column: pd.Series) -> tuple[Array, dict[str, Any]]:
    """Return an array of numbers, and the description that restores the column from it."""
    if isinstance(column.dtype, pd.CategoricalDtype):
        levels, is_ordered = column.cat.categories.tolist(), bool(column.cat.ordered)
        description = {"kind": "category", "levels": levels, "ordered": is_ordered}
        return column.cat.codes.to_numpy(np.int32), description
    if column.dtype.kind in "fib":
        return column.to_numpy(copy=True), {"kind": "number"}
    if column.dtype.kind == "m":
        return column.dt.as_unit("us").astype(np.int64).to_numpy(), {"kind": "duration"}
    if column.dtype.kind == "M":
        zone = None if column.dt.tz is None else str(column.dt.tz)
        return column.dt.as_unit("us").astype(np.int64).to_numpy(), {"kind": "date", "zone": zone}
    codes, labels = column.factorize()
    return codes.astype(np.int32), {"kind": "text", "levels": labels.tolist()}


def _decode_column(values: Array, description: dict[str, Any]) -> pd.Series:
    kind = description["kind"]
    if kind == "number":
        return pd.Series(values)
    if kind == "duration":
        return pd.Series(values.astype("timedelta64[us]"))
    if kind == "date":
        dates = pd.Series(values.astype("datetime64[us]"))
        return dates.dt.tz_localize("UTC").dt.tz_convert(description["zone"])
    levels = pd.Index(description["levels"], tupleize_cols=False)
    column = pd.Series(pd.Categorical.from_codes(values, levels, description.get("ordered", False)))
    return column if kind == "category" else column.astype(object)
