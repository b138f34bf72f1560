"""Users' statistics of bootstrap resamples, and intervals from bootstrap draws."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from itertools import batched
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from scipy.special import ndtr, ndtri

from hellingerpm.inference.bootstrap import (
    MAX_EXPANDED_ROWS,
    BootstrapReplicate,
    compute_chunk_size,
)
from hellingerpm.inference.jackknife import compute_acceleration, generate_jackknife_counts
from hellingerpm.inference.solution import Solution
from hellingerpm.numerics.compilation import Array
from hellingerpm.numerics.validation import check_choice, check_probability, warn_user
from hellingerpm.results.layout import CI_BOUND, ParameterLayout, Variable
from hellingerpm.results.specification import Specification
from hellingerpm.results.trees import get_posterior, make_draws_dataset

type Statistic = Callable[["Resample"], Any]


class Resample:
    """One resample and its refit, as a bootstrap's `statistic` receives it.

    Its attributes are computed on first use.
    """

    def __init__(
        self, specification: Specification, solution: Solution, replicate: BootstrapReplicate
    ) -> None:
        self._specification, self._solution, self._replicate = specification, solution, replicate

    @cached_property
    def params(self) -> xr.Dataset:
        """The refit's estimates, like `Fit.params`."""
        return self._specification.layout.to_dataset(self._replicate.values)

    @cached_property
    def data(self) -> pd.DataFrame:
        """The resampled rows: a column for each term of the design, and one for the response."""
        return self._specification.build_resampled_data(self._replicate, self._row_indices)

    @cached_property
    def weights(self) -> Array:
        """The weight of each row of `data`: ones, except in a Bayesian bootstrap."""
        counts = self._replicate.counts
        return (
            counts.copy()
            if self._has_fractional_weights and counts is not None
            else np.ones(self._row_indices.size)
        )

    def predict(self, data: Any, **row_values: Any) -> Array:
        """Return the refit's expected response for each new row; arguments as in `Fit.predict`."""
        draws = make_draws_dataset(self._specification.layout, self._replicate.values[None, None])
        return self._specification.predict_draws(draws, data, "mean", 0, **row_values).values[0, 0]

    @cached_property
    def _has_fractional_weights(self) -> bool:
        return self._replicate.counts is not None and bool((self._replicate.counts % 1).any())

    @cached_property
    def _row_indices(self) -> Array:
        counts = (
            self._solution.frequencies if self._replicate.counts is None else self._replicate.counts
        )
        if not self._has_fractional_weights and counts.sum() > MAX_EXPANDED_ROWS:
            raise ValueError(
                f"The frequency weights add up to more than {MAX_EXPANDED_ROWS:,}, "
                'the limit for resampled data. Use kind="bayesian", with `weights`.'
            )
        return np.arange(counts.size).repeat(
            1 if self._has_fractional_weights else counts.astype(int)
        )


@dataclass(frozen=True, eq=False)
class StatisticEvaluator:
    """Appends a user's statistic to the parameters. `layout` names them all."""

    specification: Specification
    solution: Solution
    statistic: Statistic
    layout: ParameterLayout

    def __call__(self, replicate: BootstrapReplicate) -> Array:
        """Return the parameters and the statistic, which is NaN if the refit failed."""
        value_count = len(self.layout.labels)
        if (np.isnan(replicate.values) & ~np.isnan(self.solution.values)).any():
            return np.full(value_count, np.nan)
        resample = Resample(self.specification, self.solution, replicate)
        arrays = _as_named_arrays(self.statistic(resample))
        if (
            resample._has_fractional_weights
            and "data" in vars(resample)
            and "weights" not in vars(resample)
        ):
            raise ValueError(
                "A Bayesian bootstrap changes only the rows' weights, so a statistic of `data` "
                "must use `weights` too."
            )
        expected_names = [variable.name for variable in self.layout.variables[-len(arrays) :]]
        values = np.concatenate([replicate.values, *(array.ravel() for array in arrays.values())])
        if list(arrays) != expected_names or values.size != value_count:
            raise ValueError("statistic must return the same names and shapes for every resample.")
        return values


def make_statistic_evaluator(
    specification: Specification, solution: Solution, statistic: Any
) -> StatisticEvaluator:
    """Infer the names and shapes of a statistic from its value on the original data."""
    if not callable(statistic):
        raise TypeError(f"statistic must be a function of one resample; got {statistic!r}.")
    original = Resample(specification, solution, BootstrapReplicate(solution.values))
    layout = specification.layout
    variables, coords = list(layout.variables), dict(layout.coords)
    for name, array in _as_named_arrays(statistic(original)).items():
        if name in {*layout.slices, *coords, "chain", "draw", *CI_BOUND}:
            raise ValueError(f"statistic returns {name!r}, a name that the results already use.")
        dims = tuple(f"{name}_dim_{axis}" for axis in range(array.ndim))
        variables.append(Variable(name, dims))
        coords |= {dim: np.arange(length) for dim, length in zip(dims, array.shape)}
    return StatisticEvaluator(
        specification, solution, statistic, ParameterLayout(tuple(variables), coords)
    )


def _as_named_arrays(result: Any) -> dict[str, Array]:
    named = result if isinstance(result, Mapping) else {"statistic": result}
    arrays = {str(name): np.asarray(value) for name, value in named.items()}
    if not arrays or any(array.dtype.kind not in "fiub" for array in arrays.values()):
        raise TypeError(
            f"statistic must return a number, an array, or a dict of them; got {result!r}."
        )
    return arrays


def build_bca_groups(
    solution: Solution, layout: ParameterLayout, evaluator: StatisticEvaluator | None
) -> dict[str, xr.Dataset]:
    """Return the groups `estimate` and `acceleration`, which BCa intervals require."""
    rows: list[Array] = []
    jackknife_counts = generate_jackknife_counts(solution.frequencies, solution.dependence)
    for chunk in batched(jackknife_counts, compute_chunk_size(solution.counts)):
        counts = np.array(chunk)
        values = solution.refit_normalized(counts)
        rows.extend(
            values if evaluator is None else map(evaluator, map(BootstrapReplicate, values, counts))
        )
    estimate = (
        solution.values if evaluator is None else evaluator(BootstrapReplicate(solution.values))
    )
    return {
        "estimate": layout.to_dataset(estimate),
        "acceleration": layout.to_dataset(compute_acceleration(np.array(rows))),
    }


def bootstrap_interval(
    tree: xr.DataTree, prob: float = 0.95, kind: str = "percentile"
) -> xr.Dataset:
    """Return confidence intervals from bootstrap draws.

    Parameters
    ----------
    tree : xarray.DataTree
        From `Fit.bootstrap`.
    prob : float, default 0.95
        The coverage probability of the intervals.
    kind : {"percentile", "bca"}
        Equal tails of the draws; or tails corrected for bias and acceleration (Efron, 1987), which
        needs a bootstrap with a `statistic` or with ``bca=True``.

    Returns
    -------
    xarray.Dataset
        The variables of the `posterior` group, with a last dimension `ci_bound`. Draws in which a
        statistic is NaN are excluded, with a warning.
    """
    check_probability("prob", prob)
    check_choice("kind", kind, ("percentile", "bca"))
    posterior = get_posterior(tree)
    if kind == "bca" and "acceleration" not in tree.children:
        raise ValueError("A BCa interval needs the jackknife that fit.bootstrap(bca=True) adds.")
    intervals = {}
    for name, array in posterior.data_vars.items():
        array = array.transpose("chain", "draw", ...)
        draws = array.values.reshape(array.shape[0] * array.shape[1], -1)
        levels = np.tile([(1 - prob) / 2, (1 + prob) / 2], (draws.shape[1], 1))
        template = array.isel(chain=0, draw=0, drop=True)
        if kind == "bca":
            estimate, acceleration = (
                tree[group].to_dataset()[name].reindex_like(template).transpose(*template.dims)
                for group in ("estimate", "acceleration")
            )
            levels = _compute_bca_levels(
                levels, draws, estimate.values.ravel(), acceleration.values.ravel()
            )
        missing = np.isnan(draws)
        if (missing.any(axis=0) & ~missing.all(axis=0)).any():
            warn_user(
                f"{name!r} is NaN in {missing.any(axis=1).sum():,} draws, which are left out."
            )
        bounds = [
            np.quantile(column[~is_missing], pair)
            if not is_missing.all() and pair[0] >= 0
            else [np.nan] * 2
            for column, is_missing, pair in zip(draws.T, missing.T, levels)
        ]
        labeled = template.expand_dims(CI_BOUND, axis=-1)
        intervals[name] = labeled.copy(data=np.reshape(bounds, labeled.shape))
    return xr.Dataset(intervals, attrs={"prob": prob, "kind": kind})


def _compute_bca_levels(levels: Array, draws: Array, estimate: Array, acceleration: Array) -> Array:
    """Return the levels of the BCa bounds, or NaN where every draw is on one side of the fit."""
    valid_count = (~np.isnan(draws)).sum(axis=0).clip(1)
    fraction_below = ((draws < estimate).sum(axis=0) + (draws <= estimate).sum(axis=0)) / (
        2 * valid_count
    )
    if (((fraction_below == 0) | (fraction_below == 1)) & ~np.isnan(estimate)).any():
        warn_user("Some BCa intervals are NaN, because all draws lie on one side of the estimate.")
    with np.errstate(divide="ignore", invalid="ignore"):
        bias = ndtri(fraction_below)[:, None]
        shifted = bias + ndtri(levels)
        return ndtr(bias + shifted / np.maximum(1 - acceleration[:, None] * shifted, 0.0))
