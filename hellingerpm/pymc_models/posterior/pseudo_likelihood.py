"""The rows' terms in the Hellinger posterior of a PyMC model."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pytensor.graph import graph_replace
from pytensor.tensor import TensorVariable

from hellingerpm.inference.calibration import adjust_parameters
from hellingerpm.inference.pseudo_likelihood import (
    build_ordinary_terms,
    build_pooled_row_terms,
    compute_log_likelihood_fractions,
)
from hellingerpm.inference.pymc_terms import LOGP_FLOOR
from hellingerpm.numerics.compilation import Array
from hellingerpm.pymc_models.fitting.solution import ModelSolution
from hellingerpm.pymc_models.fitting.weights import round_weights
from hellingerpm.pymc_models.graph.missing_data import find_extreme_entries, impute_predictors
from hellingerpm.pymc_models.graph.saturation import guard_saturated_entries
from hellingerpm.pymc_models.graph.structure import build_entry_logp

# For each weighted variable, the inputs of `build_entry_terms` by name.
type EntryData = list[dict[str, Any]]

# A row with a lower log density at the fit may reach `LOGP_FLOOR` or overflow during sampling.
GROSS_OUTLIER_LOGP = LOGP_FLOOR / 100


def find_usable_entries(solution: ModelSolution) -> dict[str, Array]:
    """Return masks, by name, without the entries whose predictor is missing or a sentinel value."""
    problem, masks = solution.parsed.build_problem(), {}
    logp = problem.compute_logp(solution.theta)[0]
    is_gross = (compute_posterior_weights(solution) == 0) & (logp < GROSS_OUTLIER_LOGP)
    for variable, rows, index in problem.segments:
        mask = np.bincount(rows, is_gross[index], variable.data.size).reshape(variable.shape) > 0
        if mask.any():
            mask &= find_extreme_entries(variable.full_variable, variable.shape)
        masks[variable.name] = variable.is_complete & ~mask
    return masks


def compute_posterior_weights(solution: ModelSolution) -> Array:
    """Return each row's weight in the posterior."""
    return round_weights(solution.row_weights) * solution.inlier_weights


def compute_ordinary_fractions(solution: ModelSolution) -> Array:
    """Return the fraction of each row's weight that enters by its ordinary log-likelihood."""
    if solution.weight_function is None:
        return np.ones(solution.row_weights.size)
    variances = solution.row_weights * solution.logp_variances
    return compute_log_likelihood_fractions(solution.leverages, variances)


def compute_entry_data(solution: ModelSolution) -> EntryData:
    """Return the weights and reference log densities, with zeros at incomplete entries."""
    problem, weights = solution.parsed.build_problem(), compute_posterior_weights(solution)
    fractions = compute_ordinary_fractions(solution)
    arrays = {"log_likelihood_weights": weights * fractions}
    if solution.weight_function is not None:
        # A bounded term's derivative is 1 - d² / 6 after a change d in its log density. Without
        # this factor the tails would count less, and many effects would bias the scale downward.
        compensation = 1 + np.fmin(solution.logp_variances, 3.0) / 6
        arrays["bounded_weights"] = weights * (1 - fractions) * compensation
        arrays["reference_logp"] = np.where(weights > 0, problem.compute_logp(solution.theta)[0], 0)
    data: EntryData = [
        {name: np.bincount(rows, array[index], v.data.size) for name, array in arrays.items()}
        for v, rows, index in problem.segments
    ]
    for entries, dispersion in zip(data, solution.overdispersions):
        if dispersion > 1:
            entries["dispersion"] = np.array(dispersion)
    return data


def build_entry_terms(logp: TensorVariable, data: Mapping[str, Any]) -> TensorVariable:
    """Return each entry's term of the log pseudo-likelihood of one variable."""
    is_bounded = "bounded_weights" in data
    return (build_pooled_row_terms if is_bounded else build_ordinary_terms)(logp, data)


def build_terms_at(
    solution: ModelSolution,
    theta: TensorVariable,
    data: EntryData,
    adjustment: Mapping[str, Any] | None,
) -> list[TensorVariable]:
    """Return `build_entry_terms` of each variable, at `theta` after any `adjustment`."""
    parsed, usable = solution.parsed, find_usable_entries(solution)
    segments, weights = parsed.build_problem().segments, compute_posterior_weights(solution)
    terms = []
    for (observed, rows, index), entries in zip(segments, data):
        # A rejected row may have no finite density, so its response is replaced by its median.
        y, rejected_rows = observed.data.copy(), rows[weights[index] == 0]
        if rejected_rows.size:
            with np.errstate(all="ignore"):
                medians = observed.compute_quantiles(
                    solution.theta, np.zeros((1, 1)), rejected_rows
                )
            y[rejected_rows] = medians[0, 0]
        is_excluded = ~usable[observed.name]
        y = np.where(is_excluded, y[rows[weights[index].argmax()]], y.reshape(observed.shape))
        variable = impute_predictors(observed.full_variable, is_excluded)
        variable = guard_saturated_entries(
            variable, parsed.parameters.get_values(solution.theta[0])
        )
        logp = build_entry_logp(parsed.model, variable, y.astype(variable.dtype))
        terms.append(build_entry_terms(logp, entries))
    point = theta if adjustment is None else adjust_parameters(theta, adjustment)
    return graph_replace(terms, parsed.parameters.split_tensor(point), strict=False)


def as_tensor_inputs(arrays: Mapping[str, Array], values: dict) -> dict[str, TensorVariable]:
    """Return a new input variable for each array, and record its value in `values`."""
    inputs = {name: pt.tensor(name, shape=(None,) * np.ndim(a)) for name, a in arrays.items()}
    values.update(zip(inputs.values(), arrays.values()))
    return inputs
