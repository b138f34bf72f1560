"""Each row's effect on each parameter, under a robust fit and under maximum likelihood."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from tqdm import tqdm

from hellingerpm.data.tables import format_labels
from hellingerpm.inference.bootstrap import MAX_VALUES, compute_chunk_size
from hellingerpm.inference.solution import Solution
from hellingerpm.numerics.compilation import Array
from hellingerpm.numerics.validation import warn_user
from hellingerpm.results.analysis.estimability import find_essential_rows
from hellingerpm.results.analysis.estimates import NormalApproximation, compute_differences
from hellingerpm.results.analysis.importance import compute_importance_weights
from hellingerpm.results.analysis_interface import refit_in_chunks
from hellingerpm.results.specification import Specification
from hellingerpm.results.trees import FORMAT_ATTRS, flatten_dataset, get_posterior

# The number of refits times the number of rows is at most this, so up to 1,000 rows each has its
# own refit. Beyond that the most influential rows do, and at least `_MIN_REFIT_COUNT` of them.
_REFIT_BUDGET, _MIN_REFIT_COUNT = 1_000_000, 10
# The largest relative change of a row's count when the linear response to counts is measured.
_MAX_COUNT_CHANGE = 0.5
_DIMS = ("obs", "parameter")


@dataclass(frozen=True, eq=False)
class CountChanges:
    """Refits of `solution` from `counts`, with the count of one row changed by its `changes`.

    Attributes
    ----------
    row_weights
        The estimator's own weights, which multiply the rows' scores.
    """

    specification: Specification
    solution: Solution
    counts: Array
    changes: Array
    row_weights: Array

    def compute_effects(self, rows: Array | None, errors: Array, progressbar: bool) -> Array:
        """Return the change of the parameters for each of `rows`, or for all if None."""
        row_count = self.counts.size
        center = self.solution.refit_normalized(self.counts[None])[0]
        effects = np.zeros((row_count, center.size))
        refitted = np.arange(row_count) if rows is None else rows
        refitted = refitted[self.changes[refitted] != 0]
        max_refit_count = max(_REFIT_BUDGET // row_count, _MIN_REFIT_COUNT)
        if rows is None and refitted.size > max_refit_count:
            effects = self._approximate_effects(center)
            sizes = np.abs(effects / np.where(errors > 0, errors, np.inf)).max(axis=1)
            refitted = np.argsort(-sizes)[:max_refit_count]
        size = compute_chunk_size(self.counts)
        chunks = [refitted[start : start + size] for start in range(0, refitted.size, size)]
        for chunk in tqdm(chunks, "influence", leave=False, delay=1.0, disable=not progressbar):
            counts = np.tile(self.counts, (chunk.size, 1))
            counts[np.arange(chunk.size), chunk] += self.changes[chunk]
            effects[chunk] = self.solution.refit_normalized(counts) - center
        return effects if rows is None else effects[rows]

    def _approximate_effects(self, center: Array) -> Array:
        """Return first-order effects, which are one matrix times each row's weighted score.

        The matrix is measured by refits whose counts change along each component of the scores.
        """
        scores = self._compute_scores(center) * self.row_weights
        counts, roots = self.counts, np.sqrt(self.counts)
        _, singular_values, components = np.linalg.svd(scores * roots, full_matrices=False)
        components = components[singular_values > 1e-12 * singular_values[0]]
        relative = components / np.where(roots > 0, roots, np.inf)
        steps = counts * relative * (_MAX_COUNT_CHANGE / np.abs(relative).max(axis=1)[:, None])
        above, below = np.split(refit_in_chunks(self.solution, counts + np.r_[steps, -steps]), 2)
        matrix = np.linalg.pinv(steps @ scores.T) @ ((above - below) / 2)
        return (scores * self.changes).T @ matrix

    def _compute_scores(self, center: Array) -> Array:
        """Return the derivatives of each row's log density, of shape (directions, rows)."""
        solution, specification = self.solution, self.specification
        covariance = solution.compute_covariance()
        if covariance is None:
            covariance = np.atleast_2d(np.cov(solution.default_draws.T))
        points = NormalApproximation(center, covariance, np.array(np.inf)).build_difference_points()
        try:
            distribution = specification.build_solution_distribution(solution, points)
        except ValueError as error:
            raise ValueError(
                f"With {self.counts.size:,} rows, this kind of model needs a refit for each row. "
                "Pass the labels of the rows of interest, as in rows=fit.outliers."
            ) from error
        with np.errstate(all="ignore"):
            scores = compute_differences(distribution.compute_logp(distribution.y[None])[:, 0])
        if solution.sampling_weights is not None:
            scores *= solution.sampling_weights
        return np.nan_to_num(scores, posinf=0.0, neginf=0.0).clip(-1e100, 1e100)


def compute_fit_influence(
    specification: Specification,
    solution: Solution,
    errors: Array,
    method: str,
    rows: Any,
    progressbar: bool,
) -> xr.Dataset:
    """Return the Dataset that `Fit.compute_influence` describes."""
    frequencies, weights = solution.frequencies, solution.compute_weights()
    if frequencies.size != len(specification.obs):
        raise ValueError("Influence needs a model in which every row enters the fit.")
    rows = None if rows is None else _find_rows(rows, specification.obs)
    selection = slice(None) if rows is None else rows
    _check_size(frequencies[selection].size, errors.size)
    ones = np.ones(frequencies.size)
    # Without an essential row some parameter is undefined, so it is not refitted.
    design, is_essential = specification.get_design(), np.zeros(frequencies.size, dtype=bool)
    if design is not None:
        is_essential = find_essential_rows(design) & (frequencies == 1)

    def compute_effects(own: Solution, counts: Array, changes: Array, row_weights: Array) -> Array:
        refits = CountChanges(specification, own, counts, changes * ~is_essential, row_weights)
        effects = refits.compute_effects(rows, errors, progressbar)
        return np.where(is_essential[selection, None], np.nan, effects)

    influence = mle_influence = -compute_effects(solution, frequencies, -ones, weights)
    mle_values, restoration = solution.values, np.zeros_like(influence)
    if method != "mle":
        if (mle := _fit_mle(specification)) is None:
            mle_values, mle_influence, restoration = errors * np.nan, *[influence * np.nan] * 2
        else:
            mle_values, mle_influence = mle.values, -compute_effects(mle, frequencies, -ones, ones)
            restoration = compute_effects(mle, frequencies * weights, 1 - weights, ones)
    variables = {
        "influence": (_DIMS, influence),
        "mle_influence": (_DIMS, mle_influence.copy()),
        "restoration": (_DIMS, restoration.copy()),
        "weight": ("obs", weights[selection].copy()),
        "estimate": ("parameter", solution.values.copy()),
        "mle_estimate": ("parameter", mle_values.copy()),
        "se": ("parameter", errors.copy()),
    }
    coords = {"obs": specification.obs[selection], "parameter": specification.layout.labels}
    return xr.Dataset(variables, coords, FORMAT_ATTRS | {"method": method})


def compute_posterior_influence(specification: Specification, tree: xr.DataTree) -> xr.Dataset:
    """Return the Dataset that `Model.compute_influence` describes."""
    labels, draws = flatten_dataset(get_posterior(tree), ("chain", "draw"))
    _check_size(len(specification.obs), len(labels))
    weights, pareto_k = compute_importance_weights(specification, tree, "tree")
    mean = draws.mean(axis=0)
    variables = {
        "influence": (_DIMS, weights.T @ (mean - draws)),
        "pareto_k": ("obs", pareto_k),
        "estimate": ("parameter", mean),
        "se": ("parameter", draws.std(axis=0, ddof=1)),
    }
    coords = {"obs": specification.obs, "parameter": labels}
    return xr.Dataset(variables, coords, FORMAT_ATTRS | {"method": "posterior"})


def _fit_mle(specification: Specification) -> Solution | None:
    try:
        solution = specification.solve("mle")
    except ValueError as error:
        reason = str(error)
    else:
        if solution.converged:
            return solution
        reason = "It did not converge."
    warn_user(f"There is no maximum likelihood fit, so its influence is NaN. {reason}")
    return None


def _find_rows(rows: Any, obs: pd.Index) -> Array:
    """Return the indices of a boolean mask of the rows, or of their labels."""
    values = np.asarray(rows) if hasattr(rows, "dtype") else pd.Index(rows).to_numpy()
    if values.dtype == bool:
        if values.shape != obs.shape:
            raise ValueError(f"A mask in rows needs {len(obs):,} values; got {values.size:,}.")
        return np.flatnonzero(values)
    labels = pd.Index(values, tupleize_cols=False)
    if len(unknown := labels[~labels.isin(obs)]):
        raise ValueError(f"rows has labels that were not fitted: {format_labels(unknown)}.")
    return np.flatnonzero(obs.isin(labels))


def _check_size(row_count: int, parameter_count: int) -> None:
    if row_count * parameter_count > MAX_VALUES // 4:
        raise ValueError(
            f"{row_count:,} rows times {parameter_count:,} parameters exceed the limit of "
            f"{MAX_VALUES // 4:,} influence values."
        )
