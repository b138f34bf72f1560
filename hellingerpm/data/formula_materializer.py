"""A formulaic materializer that counts the columns of a design before it builds them."""

from collections.abc import Sequence
from math import prod
from typing import Any

import pandas as pd
from formulaic.materializers import PandasMaterializer
from formulaic.utils.cast import as_columns

from hellingerpm.data.limits import check_column_count


class BoundedMaterializer(PandasMaterializer):
    """Raises a `DesignSizeError` after evaluating the factors, and before encoding them."""

    @PandasMaterializer.override
    def _build_model_matrix(self, spec: Any, drop_rows: Sequence[int]) -> Any:
        """Check the column count, unless `spec` has already been fitted."""
        if not spec.structure:
            check_column_count(
                sum(
                    prod(map(_count_factor_columns, scoped_term.factors))
                    for _, scoped_terms in self._get_scoped_terms(spec.formula)
                    for scoped_term in scoped_terms
                )
            )
        return super()._build_model_matrix(spec, drop_rows)


def _count_factor_columns(scoped_factor: Any) -> int:
    values = scoped_factor.factor.values.__wrapped__
    if scoped_factor.factor.metadata.kind.value == "categorical":
        return pd.Series(values).nunique() - scoped_factor.reduced
    columns = as_columns(values)
    return (len(columns) if isinstance(columns, dict) else 1) - scoped_factor.reduced
