"""The parameters that users see: standard deviations and correlations in the data's units."""

from collections.abc import Sequence
from itertools import combinations

import numpy as np

from hellingerpm.mixed.fitting.problem import GroupingFactor, MixedProblem
from hellingerpm.mixed.groupings import Grouping
from hellingerpm.numerics.compilation import Array
from hellingerpm.results.layout import ParameterLayout, Variable


def list_correlated_pairs(factor: GroupingFactor) -> list[tuple[int, int]]:
    """Return the pairs of effects that have a correlation parameter."""
    return [pair for b in factor.blocks for pair in combinations(range(b.start, b.stop), 2)]


def build_mixed_layout(
    fixed: ParameterLayout, groupings: Sequence[Grouping], factors: Sequence[GroupingFactor]
) -> ParameterLayout:
    """Append `group_sd` to a regression's layout, and `group_corr` if there are correlations."""
    variables = [*fixed.variables, Variable("group_sd", ("group_term",))]
    coords = {"group_term": [f"{term}|{own.name}" for own in groupings for term in own.terms]}
    pairs = [
        f"{grouping.terms[a]},{grouping.terms[b]}|{grouping.name}"
        for grouping, factor in zip(groupings, factors)
        for a, b in list_correlated_pairs(factor)
    ]
    if pairs:
        variables.append(Variable("group_corr", ("group_pair",)))
        coords["group_pair"] = pairs
    return ParameterLayout(tuple(variables), {**fixed.coords, **coords})


def get_effect_basis(problem: MixedProblem, index: int) -> Array:
    """Return the matrix that takes one factor's working effects to the data's units."""
    return problem.regression.response_scale * problem.factors[index].basis


def compute_moment_map(problem: MixedProblem) -> tuple[Array, Array]:
    """Return the linear map from the covariance entries of `theta` to moments in the data's units.

    The moments are all variances, then the covariances of the correlated pairs. The second result
    holds the indices of each pair's two variances, with shape (2, pairs).
    """
    count = problem.covariance_slices[-1].stop
    variances: list[Array] = []
    covariances, pairs = [], []
    for index, (factor, entries) in enumerate(zip(problem.factors, problem.covariance_slices)):
        basis, images = (
            get_effect_basis(problem, index),
            np.zeros((count, factor.size, factor.size)),
        )
        images[entries] = basis @ factor.unit_matrices @ basis.T
        for a, b in list_correlated_pairs(factor):
            covariances.append(images[:, a, b])
            pairs.append((len(variances) + a, len(variances) + b))
        variances += [images[:, k, k] for k in range(factor.size)]
    matrix = np.array(variances + covariances)[:, problem.fixed_count :]
    return matrix, np.array(pairs, dtype=int).reshape(-1, 2).T


def to_reported(problem: MixedProblem, theta: Array) -> Array:
    """Return the reported parameters for each row of `theta`. A constant has correlation 0."""
    matrix, pairs = compute_moment_map(problem)
    moments, sd_count = theta[:, problem.fixed_count :] @ matrix.T, len(matrix) - pairs.shape[1]
    sds = np.sqrt(np.maximum(moments[:, :sd_count], 0.0))
    products = sds[:, pairs[0]] * sds[:, pairs[1]]
    correlations = (moments[:, sd_count:] / np.where(products > 0, products, np.inf)).clip(-1, 1)
    fixed = problem.regression.to_reported(theta[:, : problem.fixed_count])
    return np.hstack([fixed, sds, correlations])


def build_reported_covariances(problem: MixedProblem, values: Array) -> list[Array]:
    """Return each factor's covariance in the data's units, for each row of reported `values`."""
    sd_count = sum(factor.size for factor in problem.factors)
    sd_index, pair_index, covariances = problem.fixed_count, problem.fixed_count + sd_count, []
    for factor in problem.factors:
        correlations = np.tile(np.eye(factor.size), (len(values), 1, 1))
        for a, b in list_correlated_pairs(factor):
            correlations[:, a, b] = correlations[:, b, a] = values[:, pair_index]
            pair_index += 1
        sds = values[:, sd_index : (sd_index := sd_index + factor.size)]
        covariances.append(correlations * sds[:, :, None] * sds[:, None])
    return covariances
