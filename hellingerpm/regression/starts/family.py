"""A high-breakdown start for any family."""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy.special import logit, ndtr

from hellingerpm.data.design import compute_location_scale
from hellingerpm.families.derived.excess_zeros import ContinuousHurdleFamily
from hellingerpm.families.derived.rounded import RoundedFamily
from hellingerpm.families.rounding import detect_rounding_step, find_atom
from hellingerpm.numerics.compilation import Array
from hellingerpm.regression.objectives.mixture import has_binary_responses
from hellingerpm.regression.objectives.pooled import ResidualAdjustments
from hellingerpm.regression.problem import RegressionProblem
from hellingerpm.regression.rounding import dither_responses, find_rounded_family
from hellingerpm.regression.starts.likelihood import build_initial_theta, rank_proposed_starts
from hellingerpm.regression.starts.linear import (
    find_linear_start,
)
from hellingerpm.regression.starts.linked import LinkedStart, find_linked_start
from hellingerpm.regression.starts.overdispersion import (
    allow_overdispersion,
)
from hellingerpm.regression.starts.trimmed_likelihood import (
    find_linked_rounding_step,
    find_trimmed_estimate,
    maximize_trimmed_likelihood,
)
from hellingerpm.robust.forward_search import run_forward_search
from hellingerpm.robust.s_estimator import compute_s_estimate


class FamilyStart(NamedTuple):
    """The initial estimate, and the properties of the data that its search detected.

    Attributes
    ----------
    floating_point_error
        The relative floating-point error of a standardized residual.
    tied
        Whether so many responses are equal that their M-scale underestimates their scale.
    exact_fit_mask
        If the fit is exact, the mask of the rows on it.
    rounded_family
        If the responses are coarsely rounded, the family that treats them as intervals.
    """

    theta: Array
    floating_point_error: float = 0.0
    adjustments: ResidualAdjustments = ResidualAdjustments()
    tied: bool = False
    exact_fit_mask: Array | None = None
    rounded_family: RoundedFamily | None = None


def find_family_start(problem: RegressionProblem) -> FamilyStart:
    """Return an initial estimate with a high breakdown point."""
    family = problem.family
    if family.component_count or family.make_uniform_nodes or family.periodic:
        return _find_proposed_start(problem)
    if isinstance(family, ContinuousHurdleFamily):
        return _find_hurdle_start(problem, family)
    if not family.location_scale:
        step = find_linked_rounding_step(problem)
        return _find_rounded_glm_start(problem, step) if step else _find_glm_start(problem)
    if problem.known_values is not None:
        return FamilyStart(compute_s_estimate(problem.search_sample, problem.design.sparse)[0])
    start = find_linear_start(problem)
    if start.exact_fit_mask is not None:
        return FamilyStart(start.beta, exact_fit_mask=start.exact_fit_mask)
    beta, scale = start.beta, start.scale
    if problem.design.sparse and not start.tied:
        beta, scale = run_forward_search(problem.search_sample, beta, scale)
    theta = np.concatenate([beta, family.initial_nuisance(0.0, scale)])
    step = start.rounding_step
    return FamilyStart(
        theta,
        np.finfo(float).eps / scale,
        tied=start.dithered or start.tied,
        rounded_family=find_rounded_family(problem, theta, step) if step else None,
    )


def find_start_from_rows(
    problem: RegressionProblem,
    rows: Array,
    find_start: Callable[[RegressionProblem], FamilyStart] = find_family_start,
) -> Array | None:
    """Return a start estimated on `rows`, or None if they are too few or constant."""
    rows = rows[problem.in_support[rows]]
    if rows.size <= problem.column_count + 1 or np.ptp(problem.y[rows]) == 0:
        return None
    start = find_start(problem.take_rows(rows, problem.counts[rows]))
    is_valid = start.exact_fit_mask is None and np.isfinite(start.theta).all()
    return start.theta if is_valid else None


def find_shortest_half_start(problem: RegressionProblem, maximum: Array) -> Array | None:
    """Return a start from the sample's shortest half, if the scale at `maximum` is much larger."""
    family, sample = problem.family, problem.search_sample
    if not family.has_dispersion and family.has_linear_predictor:
        return None
    if (
        not family.nuisance
        or family.periodic
        or family.component_count
        or family.make_uniform_nodes
    ):
        return None
    order = sample.y.argsort()
    y, cumulative = sample.y[order], np.cumsum(sample.counts[order])
    # The half is a strict majority; otherwise any close pair among four values would qualify.
    target_counts = cumulative - sample.counts[order] + cumulative[-1] / 2
    end_indices = np.searchsorted(cumulative, target_counts, side="right")
    start_indices = np.flatnonzero(end_indices < y.size)
    start_index = start_indices[(y[end_indices[start_indices]] - y[start_indices]).argmin()]
    half_rows = order[start_index : end_indices[start_index] + 1]
    if np.ptp(sample.y[half_rows]) == 0:
        return None
    subproblem = problem.take_rows(sample.rows[half_rows], sample.counts[half_rows])
    lower, upper = subproblem.compute_quantile_residuals(maximum)
    # Under a model that fits, half of the rows hold about half of its probability.
    if ndtr(upper.max()) - ndtr(lower.min()) > 0.5 - 0.5 / np.sqrt(problem.observation_count):
        return None
    center = np.average(sample.y[half_rows], weights=sample.counts[half_rows])
    scale = np.sqrt(
        np.average((sample.y[half_rows] - center) ** 2, weights=sample.counts[half_rows])
    )
    return build_initial_theta(subproblem, np.array([center / sample.columns[0, 0]]), 1.5 * scale)


def _estimate_uncentered_rounding_error(problem: RegressionProblem) -> float:
    """Return the relative rounding error of responses that have not been centered."""
    (center,), (scale,), _ = compute_location_scale(problem.pilot.y[None])
    return float(np.finfo(float).eps * abs(center) / scale) if scale else 0.0


def _find_proposed_start(problem: RegressionProblem) -> FamilyStart:
    """Return the best of the family's own proposals."""
    family, pilot = problem.family, problem.pilot
    # A mixture's smallest component may look like outliers, so less of it is trimmed.
    theta = rank_proposed_starts(problem, 0.6 if family.periodic else 0.85)[0, 0]
    start = FamilyStart(theta, _estimate_uncentered_rounding_error(problem))
    if not family.component_count or family.discrete:
        return start
    # The scale of the narrowest component decides whether rounding is coarse.
    scale = np.exp(theta[family.component_count : 2 * family.component_count].min())
    residuals = pilot.y - np.median(pilot.y)
    step = detect_rounding_step(pilot.y, pilot.counts, residuals, scale)
    return start._replace(
        rounded_family=find_rounded_family(problem, theta, step) if step else None
    )


def _find_hurdle_start(problem: RegressionProblem, family: ContinuousHurdleFamily) -> FamilyStart:
    """Return the base family's start on the positive rows, and their fraction."""
    rows = np.flatnonzero(problem.y > 0)
    start = _find_glm_start(
        replace(problem.take_rows(rows, problem.counts[rows]), family=family.base)
    )
    positive_count, zero_count = problem.counts[rows].sum(), problem.counts @ (problem.y == 0)
    theta = np.r_[start.theta, logit((positive_count + 0.5) / (positive_count + zero_count + 1))]
    if (positive_weights := start.adjustments.inlier_weights) is None:
        return start._replace(theta=theta)
    weights = np.ones(problem.y.size)
    weights[rows] = positive_weights
    return start._replace(theta=theta, adjustments=ResidualAdjustments(weights))


def _find_rounded_glm_start(problem: RegressionProblem, step: float) -> FamilyStart:
    """Return the start from dithered responses, in which no tie can pass for a cluster."""
    # Only the pilot sample has a row, and so an offset, for each observation of a frequency table.
    source = problem.pilot if problem.frequencies.max() > 1 else problem
    start = _find_glm_start(dither_responses(source, step))
    return start._replace(
        adjustments=start.adjustments if source is problem else ResidualAdjustments(),
        tied=find_atom(problem.pilot.y, problem.pilot.counts) is not None,
        rounded_family=find_rounded_family(problem, start.theta, step),
    )


def _find_glm_start(problem: RegressionProblem) -> FamilyStart:
    """Return the start of a family with a link, with its inlier weights and overdispersion."""
    family, pilot = problem.family, problem.pilot
    trimmed = None if has_binary_responses(pilot) else find_trimmed_estimate(problem)
    if family.has_linear_predictor and (family.discrete or not problem.identically_distributed):
        start = find_linked_start(problem, trimmed)
    elif trimmed is None:
        start = LinkedStart(build_initial_theta(pilot, np.zeros(1), 1.0))
    else:
        # The marginal fit of such a sample compares its own starts.
        start = LinkedStart(maximize_trimmed_likelihood(pilot, trimmed))
    adjustments = allow_overdispersion(
        problem, ResidualAdjustments(start.inlier_weights), start.overdispersion
    )
    tied = not family.discrete and find_atom(pilot.y, pilot.counts) is not None
    return FamilyStart(start.theta, adjustments=adjustments, tied=tied)
