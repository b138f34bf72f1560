"""The dependence between rows that `cluster=` and `hac_lags=` describe."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from numbers import Integral
from typing import Any

import pandas as pd

from hellingerpm.numerics.compilation import Array


@dataclass(frozen=True, eq=False)
class RowDependence:
    """Independent rows, one- or two-way clusters, or a time series.

    Attributes
    ----------
    clusters
        For each cluster variable, each row's cluster index. The indices are 0 to G - 1.
    hac_lags
        The number of lags in the Newey-West estimator, or None if the rows are not a time series.
    """

    clusters: tuple[Array, ...] = ()
    hac_lags: int | None = None

    @property
    def is_specified(self) -> bool:
        """Whether `cluster` or `hac_lags` was given."""
        return bool(self.clusters) or self.hac_lags is not None

    @property
    def is_correlated(self) -> bool:
        """Whether rows may be correlated; ``hac_lags=0`` allows only for unequal variances."""
        return bool(self.clusters or self.hac_lags)

    @property
    def cluster_counts(self) -> list[int]:
        """The number of clusters of each cluster variable."""
        return [int(indices.max()) + 1 for indices in self.clusters]

    def take_rows(self, rows: Array | slice) -> RowDependence:
        """Return the dependence of a subset of the rows."""
        if not self.clusters:
            return self
        return replace(self, clusters=tuple(_renumber(indices[rows]) for indices in self.clusters))

    def describe(self) -> dict[str, str]:
        """Return the header field of a summary, or nothing for independent rows."""
        if self.clusters:
            return {"Clusters": " and ".join(f"{count:,}" for count in self.cluster_counts)}
        return {} if self.hac_lags is None else {"HAC lags": str(self.hac_lags)}


INDEPENDENT = RowDependence()


def build_dependence(
    cluster_codes: Sequence[Array], hac_lags: Any, row_count: int, frequencies: Array | None = None
) -> RowDependence:
    """Validate the dependence of the complete rows."""
    clusters = tuple(map(_renumber, cluster_codes))
    if hac_lags is None:
        dependence = RowDependence(clusters)
        if 1 in dependence.cluster_counts:
            raise ValueError("cluster needs at least 2 clusters, but every row has the same label.")
        return dependence
    if clusters:
        raise ValueError(
            "Give cluster or hac_lags, not both. Clusters allow any correlation within a series."
        )
    if isinstance(hac_lags, bool) or not isinstance(hac_lags, Integral):
        raise TypeError(f"hac_lags must be an integer; got {hac_lags!r}.")
    if not 0 <= int(hac_lags) <= row_count // 2:
        raise ValueError(
            f"hac_lags must be between 0 and half the number of rows, {row_count // 2:,}; "
            f"got {hac_lags}."
        )
    if hac_lags and frequencies is not None and (frequencies != 1).any():
        raise ValueError("hac_lags needs one row for each time point, so it takes no freq_weights.")
    return RowDependence(hac_lags=int(hac_lags))


def _renumber(codes: Array) -> Array:
    return pd.factorize(codes, sort=True)[0]
