"""Degenerate fits: unidentified parameters, separation and exact fits."""

from collections.abc import Callable

import numpy as np

from hellingerpm.estimation.optimizer import GradientState
from hellingerpm.numerics.compilation import Array
from hellingerpm.pymc_models.fitting.factorization import (
    to_dense,
)
from hellingerpm.pymc_models.fitting.objective import WeightedPosteriorObjective, weight_rows
from hellingerpm.pymc_models.fitting.parsed_model import ParsedModel
from hellingerpm.pymc_models.graph.parameters import ParameterSpace
from hellingerpm.pymc_models.graph.structure import find_free_parents


def check_identified(objective: WeightedPosteriorObjective) -> None:
    """Raise a ValueError if the information is singular in coordinates with a flat prior."""
    factors = weight_rows(objective.total_weights[0], objective.information_factors[0])
    jacobian = to_dense(objective.block.score_coloring.decompress(factors))
    norms = np.linalg.norm(jacobian, axis=0)
    mask = (objective.prior_precisions[0].diagonal() == 0) & (norms > 0)
    if not mask.any():
        return
    _, singular_values, vectors = np.linalg.svd(
        jacobian[:, mask] / norms[mask], full_matrices=False
    )
    if singular_values[-1] < 1e-12:
        mask[mask] = np.abs(vectors[-1]) > 1e-3
        names = ", ".join(map(repr, _select_names(objective.problem.parameters, mask, np.any)))
        raise ValueError(
            f"{names} are not identified by the data or the priors. Drop a redundant term, or fit "
            "under proper priors."
        )


def check_maximum_exists(objective: WeightedPosteriorObjective, state: GradientState) -> None:
    """Raise a ValueError unless the likelihood decreases 3 standard errors along the last step."""
    direction = state.natural_gradient * ~objective.block.is_transformed
    lengths = np.abs(direction[0]) * objective.metrics[0].diagonal ** 0.5
    if not lengths.any():
        return
    if objective.compute_increase(objective.theta + 3 * direction / lengths.max())[0] > -1e-6:
        mask = lengths > 0.1 * lengths.max()
        names = ", ".join(map(repr, _select_names(objective.problem.parameters, mask, np.any)))
        raise ValueError(
            f"The likelihood has no maximum in {names}, as under complete separation. "
            "Use fit(), which keeps the priors."
        )


def find_uninformed_variables(
    parsed: ParsedModel, objective: WeightedPosteriorObjective
) -> list[str]:
    """Return the names of the observed variables' parents whose Fisher information is zero."""
    inputs = [v for name in parsed.observed_names for v in parsed.model[name].owner.inputs]
    parents = {variable.name for variable in find_free_parents(parsed.model, inputs)}
    is_uninformed = objective.compute_information()[0].diagonal() == 0
    return [n for n in _select_names(parsed.parameters, is_uninformed, np.all) if n in parents]


def compute_exact_fit_limit(objective: WeightedPosteriorObjective) -> Array:
    """Return an exact fit's point, with an infinite log scale and rounding errors set to zero."""
    gradient = objective.block.score_coloring.sum_rows(objective.weighted_scores)
    errors = objective.metrics[0].diagonal ** -0.5
    diverges = objective.block.is_transformed & (errors > 1e-6) & (np.abs(gradient) * errors > 0.5)
    is_zero = (np.abs(objective.theta) < 10 * errors) & (errors < 1e-6)
    return np.where(
        diverges, np.copysign(np.inf, gradient), np.where(is_zero, 0.0, objective.theta)
    )


def _select_names(
    parameters: ParameterSpace, mask: Array, reduction: Callable[[Array], np.bool]
) -> list[str]:
    """Return the names of the variables for which `reduction` of their part of `mask` is true."""
    parts = np.split(mask, parameters.offsets[1:])
    return [variable.name for variable, part in zip(parameters.variables, parts) if reduction(part)]
