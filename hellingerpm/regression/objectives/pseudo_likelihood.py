"""Log-likelihoods and pseudo-likelihoods of a problem, as graphs whose data are inputs."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import pytensor.tensor as pt
from pytensor.tensor import TensorVariable

from hellingerpm.families.family import Family
from hellingerpm.families.links import LINKS
from hellingerpm.inference.calibration import adjust_parameters
from hellingerpm.inference.pseudo_likelihood import (
    LikelihoodBuilder,
    Tensors,
    build_ordinary_terms,
    build_pooled_row_terms,
    compute_log_likelihood_fractions,
)
from hellingerpm.numerics.compilation import Array
from hellingerpm.numerics.linalg import invert_symmetric
from hellingerpm.regression.objectives.row_objective import (
    compute_fisher_matrix,
)
from hellingerpm.regression.problem import RegressionProblem

# Rows with a smaller weight are omitted from the pseudo-likelihood.
_MIN_WEIGHT = 1e-6


@dataclass(frozen=True, eq=False)
class PseudoLikelihood:
    """The replacement for the log-likelihood in a posterior, up to a constant.

    Attributes
    ----------
    problem
        Its family and rows give the log densities.
    builder
        Builds the terms from the log density at each node, and `data`.
    data
        The nodes from `get_row_data`, the other inputs of `builder`, and optionally the gradient
        "linear_correction" of a term that moves the mode to the estimate.
    rows
        The row of each node, or None if the nodes are a grid.
    log_likelihood_fraction
        The fraction of the total weight that enters by the ordinary log-likelihood.
    center, precision
        The mode in working coordinates, and the approximate negative Hessian there.
    nearly_normal
        False if some coefficient has no finite estimate without the prior.
    """

    problem: RegressionProblem
    builder: LikelihoodBuilder
    data: Mapping[str, Array]
    rows: Array | None
    log_likelihood_fraction: float
    center: Array
    precision: Array
    nearly_normal: bool = True


def build_likelihood_graph(
    family: Family, builder: LikelihoodBuilder, theta: TensorVariable, data: Tensors
) -> TensorVariable:
    """Return a pseudo-likelihood's value at working coordinates, after the curvature adjustment."""
    theta = adjust_parameters(theta, data)
    scalar_count = len(family.nuisance) - ("dispersion_columns" in data)
    linear = theta[: -scalar_count or None]
    if "dispersion_columns" in data:
        split = data["columns"].shape[0]
        point = [linear[:split] @ data["columns"], linear[split:] @ data["dispersion_columns"]]
    else:
        point = [linear @ data["columns"]]
    point += [theta[k] for k in range(-scalar_count, 0)]
    for index, name in enumerate(("offset", "dispersion_offset")):
        if name in data:
            point[index] += data[name]
    point += [data["known"]] if "known" in data else []
    logp = family.logp(data["y"], *point, exact=builder is build_ordinary_terms)
    return builder(logp, data).sum() + (data.get("linear_correction", 0.0) * theta).sum()


def build_raw_coordinates(
    family: Family, uses_distribution_parameters: bool, values: Sequence[TensorVariable]
) -> list[TensorVariable]:
    """Return the coefficients, then each nuisance coordinate, from the reported variables."""
    if uses_distribution_parameters:
        first, *rest = family.build_coordinates(values)
    else:
        # A vector holds the coefficients of a dispersion formula, which are on the log scale.
        first, rest = (
            values[0],
            [
                value if value.ndim else LINKS[link].symbolic(value)
                for value, link in zip(values[1:], family.nuisance_links)
            ],
        )
    return [pt.atleast_1d(first), *rest]


def build_working_theta(
    family: Family,
    uses_distribution_parameters: bool,
    values: Sequence[TensorVariable],
    data: Tensors,
) -> TensorVariable:
    """Return working coordinates from the reported variables."""
    unconstrained = pt.concatenate(
        [
            pt.atleast_1d(part)
            for part in build_raw_coordinates(family, uses_distribution_parameters, values)
        ]
    )
    return (data["to_working"] * (unconstrained - data["origin"])).sum(axis=1)


def get_row_data(problem: RegressionProblem, rows: Array) -> dict[str, Array]:
    """Return some rows of a problem as nodes."""
    data = {"columns": problem.columns.take(rows, axis=1), "y": problem.y[rows]}
    if problem.known_values is not None:
        data["known"] = problem.known_values[rows]
    if problem.offset is not None and not problem.family.location_scale:
        data["offset"] = problem.offset[rows]
    if problem.dispersion_columns is not None:
        data["dispersion_columns"] = problem.dispersion_columns.take(rows, axis=1)
    if problem.dispersion_offset is not None:
        data["dispersion_offset"] = problem.dispersion_offset[rows]
    return data


def build_weighted_pseudo_likelihood(
    problem: RegressionProblem, theta: Array, weights: Array, dispersion: float = 1.0
) -> PseudoLikelihood:
    """Return the pooled pseudo-likelihood around `theta`."""
    weights = np.where(weights > _MIN_WEIGHT, weights, 0.0)
    total_weights, rows = weights * problem.counts, np.flatnonzero(weights)
    point = problem.compute_point(theta[None])
    logp, *scores = problem.family.compute_logp_and_scores(problem.y[None], point)
    fisher = compute_fisher_matrix(problem, point, scores, total_weights[None])[0]
    fractions = compute_row_fractions(problem, theta, weights, fisher, dispersion)
    mean_fraction = float(np.average(fractions, weights=total_weights))
    # This cancels the gradient that a bias correction, a ridge or imputed responses leave.
    with np.errstate(all="ignore"):
        row_scores = problem.expand_scores(scores)[:, rows]
    linear_correction = -row_scores @ total_weights[rows] / dispersion
    if problem.family.has_free_scale:
        # Marginalizing the coefficients already corrects the scale for their degrees of freedom;
        # bounded terms give two thirds of that correction.
        linear_correction[problem.column_count] -= problem.column_count * (2 + mean_fraction) / 3
    data = get_row_data(problem, rows) | {
        "bounded_weights": (total_weights * (1 - fractions))[rows],
        "log_likelihood_weights": (total_weights * fractions)[rows],
        "reference_logp": logp[0, rows],
        "dispersion": np.array(dispersion),
        "linear_correction": linear_correction,
    }
    return PseudoLikelihood(
        problem, build_pooled_row_terms, data, rows, mean_fraction, theta, fisher / dispersion
    )


def compute_row_fractions(
    problem: RegressionProblem, theta: Array, weights: Array, fisher: Array, dispersion: float = 1.0
) -> Array:
    """Return `compute_log_likelihood_fractions` of each row, given the weighted Fisher matrix."""
    family, column_count = problem.family, problem.column_count
    point, inverse_fisher = problem.compute_point(theta[None]), invert_symmetric(fisher)
    with np.errstate(all="ignore"):
        scores = problem.expand_scores(family.compute_logp_and_scores(problem.y[None], point)[1:])
        logp_variances = weights * np.einsum("jr,jr->r", inverse_fisher @ scores, scores)
        eta_variances = np.einsum(
            "jr,jr->r",
            invert_symmetric(fisher[:column_count, :column_count]) @ problem.columns,
            problem.columns,
        )
        # All observations share the nuisance parameters equally.
        leverages = weights * (
            family.compute_information(point)[0] * eta_variances
            + (theta.size - column_count) / (weights @ problem.counts)
        )
    return compute_log_likelihood_fractions(leverages, logp_variances / dispersion)
