"""The choice of specification for absorbed factors and for Dask collections.

Their packages are imported on first use, because they load formulaic and Dask.
"""

from collections.abc import Collection, Mapping
from typing import Any

from hellingerpm.data.cluster_labels import CLUSTER_INPUTS
from hellingerpm.families.builtin import NORMAL
from hellingerpm.families.catalog import resolve_family
from hellingerpm.methods import fit_problem
from hellingerpm.mixed.syntax import has_group_terms
from hellingerpm.results.specification import Specification


def is_dask_collection(data: Any) -> bool:
    """Return whether `data` is a Dask DataFrame, Series or array."""
    return type(data).__module__.startswith("dask.")


def specify_large_formula(
    formula: str,
    data: Any,
    context: Mapping[str, Any],
    family: Any,
    keywords: Mapping[str, Any],
    absorb: Any,
) -> Specification:
    """Read a Dask DataFrame, or a table with `absorb`. `keywords` holds the others of `Model`."""
    if not isinstance(formula, str) or has_group_terms(formula):
        raise ValueError(
            "With absorb= or a Dask collection, formula must be a string without group terms; "
            f"got {formula!r}."
        )
    if is_dask_collection(data):
        from hellingerpm.partitioned.source import read_partitioned_formula
        from hellingerpm.partitioned.specification import PartitionedSpecification

        _check_partitioned_model(family, [*keywords, *["absorb"] * (absorb is not None)])
        return PartitionedSpecification(
            read_partitioned_formula(formula, data, context), fit_problem
        )
    from hellingerpm.absorbed.specification import read_absorbed_model

    names = [name for name in keywords if name not in CLUSTER_INPUTS]
    _check_plain_model("absorb=", family, names, "Write the factor as C(g) or as (1 | g).")
    return read_absorbed_model(formula, data, context, absorb, keywords)


def specify_large_arrays(X: Any, y: Any, family: Any, keywords: Mapping[str, Any]) -> Specification:
    """Read a design that is a Dask array or DataFrame."""
    from hellingerpm.partitioned.source import read_partitioned_arrays
    from hellingerpm.partitioned.specification import PartitionedSpecification

    _check_partitioned_model(family, keywords)
    return PartitionedSpecification(read_partitioned_arrays(X, y), fit_problem)


def _check_partitioned_model(family: Any, names: Collection[str]) -> None:
    _check_plain_model("a Dask collection", family, names, "Call .compute() on the data.")


def _check_plain_model(subject: str, family: Any, names: Collection[str], remedy: str) -> None:
    if resolve_family(family, None, 0) is not NORMAL:
        raise ValueError(f"A model with {subject} takes no family but 'normal'. {remedy}")
    for name in names:
        raise ValueError(f"A model with {subject} takes no {name}. {remedy}")
