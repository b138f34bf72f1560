"""`cluster=` and `hac_lags=` for the rows of a PyMC model."""

from typing import Any

import numpy as np

from hellingerpm.data.cluster_labels import read_cluster_codes, split_cluster_variables
from hellingerpm.inference.dependence import RowDependence, build_dependence
from hellingerpm.numerics.compilation import Array
from hellingerpm.pymc_models.fitting.parsed_model import ParsedModel
from hellingerpm.pymc_models.graph.interpreter import evaluate_constant


def read_dependence(parsed: ParsedModel, cluster: Any, hac_lags: Any) -> RowDependence:
    """Validate the dependence between the complete rows of `parsed`."""
    codes = [_read_row_codes(parsed, v) for v in split_cluster_variables(cluster).values()]
    row_count = sum(int(variable.is_complete.sum()) for variable in parsed.observed)
    dependence = build_dependence(codes, hac_lags, row_count)
    if dependence.is_specified and (effects := parsed.parameters.marginalized):
        raise ValueError(
            "cluster and hac_lags apply only to models without random effects, but the model has "
            f"{', '.join(repr(variable.name) for variable in effects)}. Model the dependence there."
        )
    if hac_lags and [len(variable.shape) for variable in parsed.observed] != [1]:
        raise ValueError("hac_lags needs one observed vector, whose rows are in time order.")
    return dependence


def _read_row_codes(parsed: ParsedModel, labels: Any) -> Array:
    """Return a cluster code for each complete row.

    `labels` is the name of a `pm.Data`; or has one label for each index of the observed variables'
    first axis, or for each entry of all of them in turn. Missing responses have labels too.
    """
    if isinstance(labels, str):
        if labels not in {variable.name for variable in parsed.model.data_vars}:
            raise ValueError(f"cluster names {labels!r}, which is not a pm.Data of the model.")
        labels = evaluate_constant(parsed.model[labels])
    masks = [
        parsed.observed_masks.get(v.name.removesuffix("_observed"), np.ones(v.shape, dtype=bool))
        for v in parsed.observed
    ]
    sizes = [mask.size for mask in masks]
    if all(mask.shape[:1] == np.shape(labels)[:1] for mask in masks):
        codes = read_cluster_codes(labels, len(labels), None)
        parts = [np.repeat(codes, size // codes.size) for size in sizes]
    else:
        parts = np.split(read_cluster_codes(labels, sum(sizes), None), np.cumsum(sizes)[:-1])
    rows = zip(parts, masks, parsed.observed)
    codes = np.concatenate([part[mask.ravel()][v.is_complete.ravel()] for part, mask, v in rows])
    if missing_count := np.isnan(codes).sum():
        raise ValueError(f"cluster has no label for {missing_count:,} rows. Drop those rows.")
    return codes
