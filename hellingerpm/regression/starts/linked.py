"""The start of a family with a link: several first estimates, ranked by one criterion."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from hellingerpm.estimation.contamination import (
    CONSTANT_GATE,
    NO_CLUSTER,
    PREDICTOR_GATE,
    ContaminationData,
)
from hellingerpm.estimation.mode_selection import (
    FirstEstimate,
    MixtureFit,
    compute_selected_criterion,
    list_contenders,
    refine_mixtures,
    search_mixtures,
    select_start,
)
from hellingerpm.numerics.compilation import Array
from hellingerpm.numerics.least_squares import solve_least_squares
from hellingerpm.regression.objectives.mixture import (
    RegressionLikelihood,
    describe_rows,
    get_leverage_predictors,
    has_binary_responses,
)
from hellingerpm.regression.problem import RegressionProblem
from hellingerpm.regression.starts.likelihood import build_initial_theta
from hellingerpm.regression.starts.overdispersion import (
    OVERDISPERSION_EVIDENCE_RANGE,
    estimate_overdispersion,
    suggests_overdispersion,
)
from hellingerpm.robust.leverage_features import find_central_rows

# A family that loses by this many nats on the search sample is not refined on all rows.
DECISIVE_MARGIN = 20.0
# Below this inlier probability a row's Hellinger weight is negligible too.
NEGLIGIBLE_PROBABILITY = 1e-8


class LinkedStart(NamedTuple):
    """The selected estimate, the rows' inlier weights or None, and the overdispersion.

    `overdispersion` is ``1 / alpha`` of a negative binomial, ``1 / nu`` of a beta-binomial, or 0.
    """

    theta: Array
    inlier_weights: Array | None = None
    overdispersion: float = 0.0


class _Candidate(NamedTuple):
    """The EM result under the model's family, or under its overdispersed counterpart."""

    likelihood: RegressionLikelihood
    fit: MixtureFit


def find_linked_start(problem: RegressionProblem, trimmed: FirstEstimate | None) -> LinkedStart:
    """Search the problem's pilot sample, then refine on all rows whatever the fit holds fixed.

    `trimmed` is the high-breakdown estimate, with a weight for each row of the pilot sample.
    """
    pilot = _drop_unsupported_rows(problem.pilot)
    if trimmed is not None:
        trimmed = trimmed._replace(weights=trimmed.weights[problem.pilot.in_support])
    data = describe_rows(pilot, True)
    candidates = _search(pilot, data, [trimmed, *_fit_linearized(pilot)])
    margin = _compute_margin(data, candidates)
    if problem.identically_distributed:
        return _select(problem, data, candidates)._replace(inlier_weights=None)
    # More rows could raise a positive margin into the range of evidence.
    is_subsample = problem.search_sample.counts.sum() < problem.observation_count
    keeps_family = margin < (0.0 if is_subsample else OVERDISPERSION_EVIDENCE_RANGE[0])
    if keeps_family or margin > DECISIVE_MARGIN:
        candidates = [candidates[not keeps_family]]
    contenders = [list_contenders(data, fit) for _, fit in candidates]
    if keeps_family and not _needs_inlier_weights(data, candidates[0].fit, contenders[0]):
        return LinkedStart(candidates[0].fit.theta[contenders[0][0]])

    supported = _drop_unsupported_rows(problem)
    gate_kinds = [fit.state.gate_kinds[own] for (_, fit), own in zip(candidates, contenders)]
    data = describe_rows(
        supported, PREDICTOR_GATE in np.concatenate(gate_kinds) or bool(data.remote_prior.any())
    )
    refined = []
    for (likelihood, fit), indices in zip(candidates, contenders):
        likelihood = replace(
            likelihood, problem=replace(supported, family=likelihood.problem.family)
        )
        refined.append(_Candidate(likelihood, refine_mixtures(likelihood, data, fit, indices)))
    start = _select(problem, data, refined)
    if start.inlier_weights is None or supported is problem:
        return start
    weights = np.ones(problem.y.size)
    weights[problem.in_support] = start.inlier_weights
    return start._replace(inlier_weights=weights)


def _search(
    pilot: RegressionProblem, data: ContaminationData, starts: list[FirstEstimate | None]
) -> list[_Candidate]:
    """Run EM under the model's family, and under a wider one if the residuals suggest it."""
    is_binary = has_binary_responses(pilot)
    likelihood = RegressionLikelihood(pilot, is_binary)
    candidates = [_Candidate(likelihood, search_mixtures(likelihood, data, *starts))]  # type: ignore[arg-type]
    wider_family = None if is_binary else pilot.family.overdispersed
    if wider_family is not None and suggests_overdispersion(*candidates[0]):
        wider = RegressionLikelihood(replace(pilot, family=wider_family), False)
        starts = [start and _append_dispersion(wider.problem, start) for start in starts]
        candidates.append(_Candidate(wider, search_mixtures(wider, data, *starts)))  # type: ignore[arg-type]
    return candidates


def _compute_margin(data: ContaminationData, candidates: list[_Candidate]) -> float:
    """Return the criterion of the overdispersed family minus that of the model's own."""
    if len(candidates) == 1:
        return -np.inf
    own, wider = (compute_selected_criterion(data, fit) for _, fit in candidates)
    return wider - own


def _needs_inlier_weights(data: ContaminationData, fit: MixtureFit, contenders: list[int]) -> bool:
    """Tell whether inlier weights could change the Hellinger fit. Gross outliers need none."""
    index, posterior = contenders[0], fit.responsibilities
    if data.remote_prior.any():
        return True
    if fit.state.gate_kinds[index] == CONSTANT_GATE:
        is_plausible = posterior.inlier[index] > NEGLIGIBLE_PROBABILITY
        return bool((is_plausible & (posterior.cluster[index] > 0.5)).any())
    return bool(fit.state.gate_kinds[index] != NO_CLUSTER)


def _select(
    problem: RegressionProblem, data: ContaminationData, candidates: list[_Candidate]
) -> LinkedStart:
    """Return the start of the wider family if it shows overdispersion, or else of the first."""
    (likelihood, fit), overdispersion = candidates[-1], 0.0
    index, weights = select_start(data, fit)
    if likelihood.problem.family is not problem.family:
        margin = _compute_margin(data, candidates) if len(candidates) > 1 else np.inf
        overdispersion = estimate_overdispersion(likelihood.problem, fit, index, margin)
        if not overdispersion:
            fit = candidates[0].fit
            index, weights = select_start(data, fit)
    parameter_count = problem.column_count + len(problem.family.nuisance)
    return LinkedStart(fit.theta[index, :parameter_count], weights, overdispersion)


def _fit_linearized(problem: RegressionProblem) -> tuple[FirstEstimate, FirstEstimate | None]:
    """Return least squares on the linearized responses, of all rows and of the central ones."""
    (columns, y), predictors = problem.linearized, get_leverage_predictors(problem)
    if has_binary_responses(problem):
        # A linearized binary response is about ±1.1; the logit's derivative at 1/2 gives ±2.
        family, offset = problem.family, 0.0 if problem.offset is None else problem.offset
        assert family.linearize is not None
        middle = family.linearize(np.array(max(family.level_count - 1, 1) / 2), np.array(1.0))
        y = middle + 1.8 * (y + offset - middle) - offset
    weights = np.ones((1 + bool(len(predictors)), y.size))
    if len(predictors):
        weights[1] = find_central_rows(predictors, problem.counts) + 1e-12
    counts = weights * problem.counts
    thetas = np.nan_to_num(solve_least_squares(columns, y[None], counts))
    if problem.family.nuisance:
        squares = np.vecdot(counts, (y - thetas @ columns).clip(-1e50, 1e50) ** 2)
        scales = np.sqrt(squares / counts.sum(axis=1))
        thetas = np.array([build_initial_theta(problem, *pair) for pair in zip(thetas, scales)])
    all_rows, *central_rows = map(FirstEstimate, thetas, weights)
    return all_rows, next(iter(central_rows), None)


def _append_dispersion(problem: RegressionProblem, start: FirstEstimate) -> FirstEstimate:
    columns, y = problem.linearized
    scale = 1.5 * float(np.median(np.abs(y - start.theta @ columns)))
    return start._replace(theta=build_initial_theta(problem, start.theta, scale))


def _drop_unsupported_rows(problem: RegressionProblem) -> RegressionProblem:
    if problem.in_support.all():
        return problem
    rows = np.flatnonzero(problem.in_support)
    return problem.take_rows(rows, problem.counts[rows])
