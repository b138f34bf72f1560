"""Comparison tables of fits, bootstraps and posteriors."""

from collections.abc import Mapping

import numpy as np
import xarray as xr

from hellingerpm.numerics.compilation import Array
from hellingerpm.numerics.validation import check_probability
from hellingerpm.results.fit import Fit
from hellingerpm.results.trees import FORMAT_ATTRS, check_format, flatten_dataset, get_posterior

type Results = Mapping[str, Fit | xr.DataTree]
_COLUMNS = ["estimate", "sd", "lower", "upper"]


def compare(results: Results, prob: float = 0.95) -> xr.Dataset:
    """Tabulate several results of one model.

    Parameters
    ----------
    results : dict
        Fits, saved fits, and trees of bootstrap or posterior draws, by the names to show.
    prob : float, default 0.95
        The coverage probability of the intervals.

    Returns
    -------
    xarray.Dataset
        `estimate`, `sd`, `lower` and `upper` over `method` and `parameter`, with NaN where a
        method lacks a parameter. Draws give their median and an equal-tailed interval.
        ``.to_dataframe()`` shows it as a table, and ``.sel({"method": name})`` selects one result.
    """
    check_probability("prob", prob)
    if not isinstance(results, Mapping):
        raise TypeError(
            f"results must be a dict of names and results; got {type(results).__name__}."
        )
    if not results:
        raise ValueError("results is empty.")
    tables = [tabulate_result(name, result, prob) for name, result in results.items()]
    labels = list(dict.fromkeys(label for result_labels, _ in tables for label in result_labels))
    label_indices = {label: index for index, label in enumerate(labels)}
    values = np.full((len(_COLUMNS), len(tables), len(labels)), np.nan)
    for row, (result_labels, table) in enumerate(tables):
        values[:, row, [label_indices[label] for label in result_labels]] = table
    data = {name: (("method", "parameter"), column) for name, column in zip(_COLUMNS, values)}
    coords = {"method": [str(name) for name in results], "parameter": labels}
    return xr.Dataset(data, coords, FORMAT_ATTRS | {"prob": prob})


def flatten_draws(tree: xr.DataTree, name: str) -> tuple[list[str], Array]:
    """Return the label of each scalar parameter, and draws of shape (draws, parameters)."""
    return flatten_dataset(get_posterior(tree, f"results[{name!r}]"), ("chain", "draw"))


def is_saved_fit(result: object) -> bool:
    """Return whether a result is a tree from `Fit.to_datatree`."""
    return isinstance(result, xr.DataTree) and {"params", "se", "interval"} <= set(result.children)


def _tabulate_saved_fit(name: str, tree: xr.DataTree, prob: float) -> tuple[list[str], Array]:
    check_format(tree, f"results[{name!r}]")
    if not tree.attrs["converged"]:
        raise ValueError(f"results[{name!r}] did not converge, so it is not a result.")
    if (saved_prob := tree["interval"].attrs["prob"]) != prob:
        raise ValueError(f"results[{name!r}] was saved with prob={saved_prob}; got prob={prob}.")
    labels, bounds = flatten_dataset(tree["interval"].to_dataset(), ("ci_bound",))
    estimates = [flatten_dataset(tree[group].to_dataset(), ())[1] for group in ("params", "se")]
    return labels, np.vstack([*estimates, bounds])


def tabulate_result(name: str, result: Fit | xr.DataTree, prob: float) -> tuple[list[str], Array]:
    """Return the parameters' labels, and rows of estimates, errors, and lower and upper bounds."""
    if isinstance(result, Fit):
        result.require_converged()
        return result.specification.layout.labels, result.table(prob)
    if not isinstance(result, xr.DataTree):
        raise TypeError(
            f"results[{name!r}] must be a Fit or a DataTree; got {type(result).__name__}."
        )
    if is_saved_fit(result):
        return _tabulate_saved_fit(name, result, prob)
    labels, draws = flatten_draws(result, name)
    lower, median, upper = np.quantile(draws, [(1 - prob) / 2, 0.5, (1 + prob) / 2], axis=0)
    return labels, np.array([median, draws.std(axis=0, ddof=min(1, len(draws) - 1)), lower, upper])
