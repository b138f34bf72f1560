"""The cluster labels that `cluster=` gives, as column names or as vectors."""

from typing import Any

import numpy as np
import pandas as pd

from hellingerpm.data.tables import align_vector, as_frame, find_missing, is_table
from hellingerpm.numerics.compilation import Array

# The names of the one or two cluster variables among a model's row inputs.
CLUSTER_INPUTS = ("cluster", "cluster[1]")


def split_cluster_variables(cluster: Any) -> dict[str, Any]:
    """Return the column names or vectors in `cluster`, keyed by `CLUSTER_INPUTS`."""
    if cluster is None:
        return {}
    variables = [cluster]
    if is_table(cluster):
        variables = [column for _, column in as_frame(cluster, "cluster").items()]
    elif isinstance(cluster, list | tuple):
        has_names = len(cluster) <= 2 and any(isinstance(entry, str) for entry in cluster)
        if has_names or (len(cluster) and np.ndim(cluster[0])):
            variables = list(cluster)
    elif np.ndim(cluster) == 2:
        variables = [cluster[:, column] for column in range(cluster.shape[1])]
    if not 1 <= len(variables) <= len(CLUSTER_INPUTS):
        raise ValueError(f"cluster takes one or two variables; got {len(variables):,}.")
    return dict(zip(CLUSTER_INPUTS, variables))


def read_cluster_codes(
    variable: Any, row_count: int, labels: pd.Index | None, frame: pd.DataFrame | None = None
) -> Array:
    """Return a number for each row's cluster label, or NaN where the label is missing."""
    if isinstance(variable, str):
        if frame is None:
            raise TypeError("cluster can name a column only with a formula. Pass its values.")
        if variable not in frame and variable not in frame.index.names:
            raise ValueError(f"cluster names the column {variable!r}, which is not in the data.")
        variable = frame[variable] if variable in frame else frame.index.get_level_values(variable)
    if np.shape(variable) not in ((row_count,), (row_count, 1)):
        raise ValueError(
            f"cluster needs one or two column names, or a label for each of {row_count:,} rows; "
            f"got shape {np.shape(variable)}."
        )
    if labels is None:
        variable, labels = np.asarray(variable), pd.RangeIndex(row_count)
    column = align_vector(variable, "cluster", labels)
    # Sorted codes make seeded resamples independent of the rows' order.
    return np.where(find_missing(column), np.nan, pd.factorize(column, sort=True)[0])
