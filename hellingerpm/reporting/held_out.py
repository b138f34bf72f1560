"""Predictions of held-out rows, from refits or by importance sampling, and their scores."""

from typing import NamedTuple

import numpy as np
import xarray as xr

from hellingerpm.data.design import compute_location_scale, subsample_rows
from hellingerpm.inference.response_distribution import PredictiveMixture
from hellingerpm.model import Model
from hellingerpm.numerics.compilation import Array
from hellingerpm.reporting.common_measure import AtomicDistribution, RoundedDistribution, find_atoms
from hellingerpm.reporting.density_power import (
    POWER,
    compute_density_power_scores,
)
from hellingerpm.reporting.folds import Folds
from hellingerpm.results.analysis.estimability import find_inestimable_rows
from hellingerpm.results.analysis.importance import compute_importance_weights
from hellingerpm.results.fit import Fit
from hellingerpm.results.specification import Specification
from hellingerpm.results.trees import get_posterior

# A posterior is thinned to about this many draws, since each is evaluated at 20 nodes in each row.
_MAX_DRAW_COUNT = 1000


class PredictedRows(NamedTuple):
    """The predictive `mixture` of some sorted `rows`, which applies to these `entries` of folds."""

    mixture: PredictiveMixture
    rows: Array
    entries: Array


class Predictions(NamedTuple):
    """One model's predictive distributions, in parts.

    Attributes
    ----------
    has_failed
        Whether the refit failed, for each entry. Any other entry that no part covers scores zero.
    warning
        What makes the predictions unreliable, or nothing.
    """

    parts: list[PredictedRows]
    has_failed: Array
    warning: str


def predict_by_refits(fit: Fit, split: Folds) -> Predictions:
    """Predict each fold from a refit to the others."""
    specification, frequencies = fit.specification, fit.solution.frequencies
    counts, (entry_folds, entry_rows) = frequencies - split.held_out, split.entries
    is_inestimable = np.zeros(counts.shape, dtype=bool)
    if (design := specification.get_design()) is not None:
        # These rows stay in the refit, so that all its parameters are defined. They score zero,
        # as an infinitely wide prediction does.
        is_inestimable = find_inestimable_rows(design, counts > 0)
        counts = np.where(is_inestimable, frequencies, counts)
    is_predicted = ~is_inestimable[entry_folds, entry_rows]
    has_failed, warnings = np.zeros(entry_folds.size, dtype=bool), []
    parts: list[PredictedRows] = []
    folds = np.unique(entry_folds[is_predicted])
    if not folds.size:
        raise ValueError(
            f"No held-out row of the model {specification.describe()['Model']} can be predicted: "
            "each has a factor level that the other folds lack, as when the factor is the cluster."
        )
    mixtures = specification.build_held_out_distributions(fit.solution, counts[folds])
    for fold, mixture in zip(folds, mixtures):
        entries = np.flatnonzero((entry_folds == fold) & is_predicted)
        if mixture is None:
            has_failed[entries] = True
        else:
            parts.append(PredictedRows(mixture, entry_rows[entries], entries))
    if failed_count := sum(mixture is None for mixture in mixtures):
        warnings.append(f"{failed_count} of {len(counts)} refits failed")
    if unpredicted_count := np.count_nonzero(is_inestimable.any(axis=0)):
        warnings.append(f"{unpredicted_count:,} rows cannot be predicted from the other folds")
    return Predictions(parts, has_failed, ", ".join(warnings))


def predict_by_importance_sampling(
    model: Model, tree: xr.DataTree, split: Folds, name: str
) -> Predictions:
    """Predict each row from the posterior without it. Errors call the pair `name`."""
    specification, sizes = model.specification, get_posterior(tree, name).sizes
    if "observed_data" in tree.children and specification.get_frequencies() is None:
        sampled = flatten_responses(tree["observed_data"].to_dataset())
        if not np.array_equal(
            sampled, flatten_responses(specification.get_observed_data()), equal_nan=True
        ):
            raise ValueError(f"The tree of {name} has other responses than its model.")
    stride = max(sizes["chain"] * sizes["draw"] // _MAX_DRAW_COUNT, 1)
    tree = tree.isel(draw=slice(None, None, stride))
    importance = compute_importance_weights(specification, tree, name, split.units)
    components = specification.build_draws_distribution(get_posterior(tree))
    entry_count, warning = split.entries[1].size, ""
    if count := np.count_nonzero(importance.is_unreliable):
        warning = f"{count:,} rows have a Pareto k of up to {importance.pareto_k.max():.2f}"
    mixture = PredictiveMixture(components, importance.weights)
    part = PredictedRows(mixture, np.arange(components.y.size), np.arange(entry_count))
    return Predictions([part], np.zeros(entry_count, dtype=bool), warning)


def score_predictions(
    predictions: list[Predictions], specification: Specification, split: Folds
) -> Array:
    """Return the scores, of shape (models, entries), with densities per robust sd of y."""
    parts = [(index, part) for index, own in enumerate(predictions) for part in own.parts]
    distributions = [part.mixture.components for _, part in parts]
    has_discrete = any(own.is_discrete.all() for own in distributions)
    observed, row_count = specification.get_observed_data(), len(specification.obs)
    scales, max_count = _compute_response_scales(observed, row_count), 1.0
    if has_discrete:
        max_count = 2 * np.nanquantile(subsample_rows(flatten_responses(observed)), 0.99) + 8
    is_atom = np.zeros(row_count, dtype=bool)
    for (_, part), own in zip(parts, distributions):
        is_atom[part.rows] |= find_atoms(own, own.y[None])[0]
    if (has_atoms := is_atom.any()) and has_discrete:
        raise ValueError(
            "A discrete family cannot be compared with a continuous one that has point masses, "
            "such as a hurdle or a censored family. Use a discrete hurdle family instead."
        )

    scores, entry_rows = np.zeros((len(predictions), split.entries[1].size)), split.entries[1]
    for (index, (mixture, rows, entries)), components in zip(parts, distributions):
        if has_atoms:
            components = AtomicDistribution(components, scales[rows], is_atom[rows])
        elif has_discrete and not components.is_discrete.all():
            components = RoundedDistribution(components)
        row_scores = compute_density_power_scores(
            mixture._replace(components=components), max_count
        )
        scores[index, entries] = row_scores[np.searchsorted(rows, entry_rows[entries])]
    return scores if has_atoms else scores * scales[entry_rows] ** POWER


def _compute_response_scales(observed: xr.Dataset, row_count: int) -> Array:
    """Return the robust sd of each row's observed variable, which makes the score unitless."""
    arrays = [observed.variables[name].values.ravel() for name in observed.data_vars]
    if sum(array.size for array in arrays) != row_count:
        # Some responses were not fitted, so the rows cannot be assigned to their variables.
        return np.full(row_count, _compute_scale(np.concatenate(arrays)))
    return np.repeat(list(map(_compute_scale, arrays)), [array.size for array in arrays])


def _compute_scale(values: Array) -> float:
    values = subsample_rows(values[np.isfinite(values)])
    return float(compute_location_scale(values[None], 0.5)[1][0]) or 1.0


def flatten_responses(observed: xr.Dataset) -> Array:
    """Return all observed values in one vector."""
    if not observed.data_vars:
        raise ValueError("This kind of model has no refits, so it cannot be cross-validated.")
    return np.concatenate([observed.variables[name].values.ravel() for name in observed.data_vars])
