"""New data sets for the bootstrap: resampled groups, and simulated responses."""

from dataclasses import replace

import numpy as np

from hellingerpm.inference.dependence import RowDependence
from hellingerpm.mixed.fitting.estimators import MixedEstimate
from hellingerpm.mixed.fitting.problem import GroupingFactor, MixedProblem
from hellingerpm.mixed.fitting.residuals import compute_group_residuals, compute_row_residuals
from hellingerpm.mixed.fitting.small_matrices import factorize_stack
from hellingerpm.numerics.compilation import Array


def find_outer_factors(problem: MixedProblem) -> list[GroupingFactor]:
    """Return the factors that are nested in no other. Several of them are crossed."""
    outer: list[GroupingFactor] = []
    for factor in sorted(problem.factors, key=lambda factor: factor.group_count):
        if not any(factor.is_nested_in(other) for other in outer):
            outer.append(factor)
    return outer


def build_group_dependence(problem: MixedProblem) -> RowDependence:
    """Return the groups of the coarsest factor as clusters, for jackknives and held-out folds."""
    coarsest = min(problem.factors, key=lambda factor: factor.group_count)
    return RowDependence((coarsest.codes.astype(np.int64),))


def take_rows(
    problem: MixedProblem, rows: Array, counts: Array, labels: list[Array] | None = None
) -> MixedProblem:
    """Return the problem of some rows, with new frequencies and optionally new group `labels`."""
    factors = []
    for index, factor in enumerate(problem.factors):
        own = factor.codes[rows] if labels is None else labels[index]
        levels, codes = np.unique(own, return_inverse=True)
        columns = factor.columns.take(rows, axis=1)
        factors.append(
            replace(factor, codes=codes.astype(np.uint32), group_count=levels.size, columns=columns)
        )
    return MixedProblem(problem.regression.take_rows(rows, counts), tuple(factors))


def resample_groups(problem: MixedProblem, rng: np.random.Generator) -> tuple[MixedProblem, Array]:
    """Draw the outer groups with replacement, and return the new problem and each row's frequency.

    Each copy of a group is a new group, as are the groups within it. Crossed factors are drawn
    independently, which is the pigeonhole bootstrap of Owen (2007).
    """
    counts = problem.regression.counts
    rows = np.arange(counts.size)
    labels = [factor.codes.astype(np.int64) for factor in problem.factors]
    for outer in find_outer_factors(problem):
        size = outer.group_count
        repeats = np.bincount(rng.integers(size, size=size), minlength=size)[outer.codes[rows]]
        copies = np.arange(repeats.sum()) - np.repeat(repeats.cumsum() - repeats, repeats)
        rows, base = rows.repeat(repeats), repeats.max(initial=0)
        labels = [
            own.repeat(repeats) * base + copies * factor.is_nested_in(outer)
            for own, factor in zip(labels, problem.factors)
        ]
    frequencies = counts * np.bincount(rows, minlength=counts.size)
    return take_rows(problem, rows, counts[rows], labels), frequencies


def simulate_responses(
    estimate: MixedEstimate, kind: str, rng: np.random.Generator
) -> MixedProblem:
    """Return the problem with new effects and responses, one row for each observation.

    The "parametric" kind draws both from the model. The "residual" kind resamples the predictive
    residuals of the groups and of the rows, outliers included.
    """
    likelihood = estimate.likelihood
    problem, theta, family = (
        likelihood.problem,
        likelihood.theta,
        likelihood.problem.regression.family,
    )
    counts = problem.regression.counts
    if counts.max() > 1:
        rows = np.arange(counts.size).repeat(counts.astype(int))
        problem = take_rows(problem, rows, np.ones(rows.size))
    regression = problem.regression
    eta = theta[None, : regression.column_count] @ regression.columns
    for index, (factor, covariance) in enumerate(
        zip(problem.factors, problem.build_covariances(theta))
    ):
        if kind == "parametric":
            standard = rng.normal(size=(factor.group_count, factor.size))
        else:
            standard = rng.choice(compute_group_residuals(likelihood, index), factor.group_count)
        effects = (
            standard
            @ factorize_stack(covariance[None], 1e-14 * covariance.trace() + 1e-300)[0][0].T
        )
        eta += np.einsum("ij,ji->i", effects[factor.codes], factor.columns)
    point = problem.build_point(eta, theta)
    if kind == "parametric":
        y = family.draw_responses(point, rng)
    else:
        lower, upper = compute_row_residuals(likelihood, estimate.row_weights[None])
        picks = rng.choice(counts.size, eta.shape, p=counts / counts.sum())
        y = family.resample_responses(lower[0, picks], upper[0, picks], point, rng)
    return replace(problem, regression=replace(regression, y=np.ascontiguousarray(y[0])))
