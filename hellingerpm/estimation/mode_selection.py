"""Several starts, one criterion: EM on the contamination likelihood, for any model type.

A model type supplies its log densities, a scoring step and its first estimates. The best result
seeds the Hellinger fit. If it has a cluster of outliers, the rows' inlier probabilities enter
that fit as prior weights: Hellinger weights fall only as the root of a density ratio, and a
cluster at high leverage would pull the fit towards itself until it is masked.
"""

from typing import NamedTuple, Protocol

import numpy as np

from hellingerpm.estimation.contamination import (
    CONSTANT_GATE,
    NO_CLUSTER,
    PREDICTOR_GATE,
    ContaminationData,
    MixtureState,
    Responsibilities,
    compute_density_ratios,
    initialize_mixtures,
    locate_cluster,
    seed_cluster,
    update_mixtures,
)
from hellingerpm.numerics.compilation import Array
from hellingerpm.numerics.ramps import compute_smoothstep

# Nats charged for a cluster and for each slope of its gate, beyond their priors. With these, clean
# data seldom show one (the efficiencies of benchmarks/families.py).
CLUSTER_PENALTY, GATE_SLOPE_PENALTY = 5.0, 0.5
# Inlier weights fade in over this range of the cluster's penalized gain, in nats.
EVIDENCE_RANGE = (0.0, 3.0)
# They also fade in over this range of its effect size: gain per row × separation² × compactness.
# A wrong mean or tail gives significant clusters in large samples too, but stays below the range
# (benchmarks/glm_robustness.py).
EFFECT_RANGE = (0.02, 0.035)
# The compactness of a gated cluster at three relative widths. The tail of a predictor, where a
# wrong mean fails, had widths of 0.47 to 0.9 in most public tables tried.
RELATIVE_WIDTHS, GATED_COMPACTNESS = (0.1, 0.35, 0.48), (3.0, 1.0, 0.0)
# Nats returned for each unit of compactness above 1: the predictors alone single out such a
# cluster, so the search for it needs no penalty. That fades in over this range of its row count,
# since a few rows lie together by chance.
COMPACTNESS_BONUS, BONUS_SIZE_RANGE = 3.5, (5.0, 15.0)
# It fades out over this range of the fraction of rows in its region, since a large compact
# group is usually a second mode of the predictors (benchmarks/glm_robustness.py).
BONUS_FRACTION_RANGE = (0.08, 0.16)
# The compactness of a cluster without leverage, which Hellinger weights alone mostly remove.
UNGATED_COMPACTNESS = 0.2
# A row loses its weight as the cluster's fraction of the rows around it crosses this range.
CLUSTER_CORE_RANGE = (0.5, 0.9)
# The floor of an inlier weight, which keeps its fade continuous.
MIN_INLIER_WEIGHT = 1e-8
# A start whose model explains a smaller fraction of the rows has swapped roles with the outliers.
MIN_INLIER_FRACTION = 0.45
# The first step from all rows approaches the MLE: it leaves out only rows whose f / q₀ is below
# this, about 7.5 normal standard deviations out.
GROSS_RATIO = 1e-12


class Tolerance(NamedTuple):
    """The changes in one EM step below which it stops.

    Attributes
    ----------
    criterion
        In nats, of every start that could still win, unless only one could.
    step
        The best start's squared step, in standard errors.
    weights
        The squared sum of the changes in its outlier probabilities, divided by the row count:
        about their squared effect on the Hellinger fit, in standard errors.
    """

    criterion: float
    step: float
    weights: float
    max_iter: int


SEARCH_TOL, REFINEMENT_TOL = Tolerance(0.2, 0.2, np.inf, 25), Tolerance(0.01, 1e-6, 2e-4, 100)
# Rows times EM steps in a refinement, beyond four steps. A gate sharpens slowly and without end on
# many rows, long after the weights of the rows behind it have settled.
REFINEMENT_BUDGET = 200_000


class ScoringStep(NamedTuple):
    """One Fisher scoring step of a weighted likelihood, for each start of a batch.

    Attributes
    ----------
    step
        Shape (batch, parameters).
    squared_length
        The step's squared length in standard errors.
    log_prior
        The log prior plus the Laplace term ``-log|Fisher| / 2``, which charges a fit that is
        tight only because it has many parameters for its rows.
    """

    step: Array
    squared_length: Array
    log_prior: Array


class WeightedLikelihood(Protocol):
    """What the search needs of a model type."""

    def compute_logp(self, theta: Array) -> Array:
        """Return each row's log density, of shape (batch, rows), and remember `theta`."""

    def compute_step(self, weights: Array) -> ScoringStep:
        """Return the step from the last `theta` under row weights of shape (batch, rows)."""


class FirstEstimate(NamedTuple):
    """Rough parameters, and the weight from 0 to 1 that each row had in them."""

    theta: Array
    weights: Array


class MixtureFit(NamedTuple):
    """The EM result of each start. A higher `criterion` is better."""

    theta: Array
    state: MixtureState
    responsibilities: Responsibilities
    criterion: Array
    compactness: Array

    @property
    def best_index(self) -> int:
        """The start with the highest criterion."""
        return int(self.criterion.argmax())

    @property
    def best_unclustered_index(self) -> int:
        """The best of the starts that have no cluster; the best of all if there is none."""
        return int(np.lexsort([self.criterion, self.state.gate_kinds == NO_CLUSTER])[-1])


def search_mixtures(
    likelihood: WeightedLikelihood,
    data: ContaminationData,
    high_breakdown: FirstEstimate | None,
    all_rows: FirstEstimate,
    central_rows: FirstEstimate | None,
) -> MixtureFit:
    """Run EM roughly from each first estimate.

    The high-breakdown estimate runs without a cluster, and with one anywhere in the predictors.
    The estimate from the central rows has a cluster that a gate confines to outer rows.
    """
    candidates = [(all_rows, NO_CLUSTER), (high_breakdown or central_rows, NO_CLUSTER)]
    candidates += [(high_breakdown, CONSTANT_GATE), (central_rows, PREDICTOR_GATE)]
    theta, weights, gate_kinds = map(
        np.array, zip(*((*start, kind) for start, kind in candidates if start is not None))
    )
    state = initialize_mixtures(data, gate_kinds)
    with np.errstate(all="ignore"):
        ratios = compute_density_ratios(data, likelihood.compute_logp(theta))
        fractions = state.parameters[:, :1].copy()
        fractions[0] = GROSS_RATIO
        weights = weights * data.counts * ratios / (ratios + fractions)
        theta = theta + np.nan_to_num(likelihood.compute_step(weights).step)
        logp = likelihood.compute_logp(theta)
        if central_rows is not None:
            # The gate first opens on the outer rows that the central ones do not predict.
            odds = 0.001 + 0.2 * (1 - central_rows.weights)
            targets = odds / (odds + compute_density_ratios(data, logp[-1]))
            seed_cluster(data, targets, state.parameters[-1])
        return _run_em(likelihood, data, theta, logp, state, SEARCH_TOL)


def refine_mixtures(
    likelihood: WeightedLikelihood,
    data: ContaminationData,
    fit: MixtureFit,
    indices: list[int],
) -> MixtureFit:
    """Converge some of a search's starts, on the rows of `data`."""
    max_iter = int(np.clip(REFINEMENT_BUDGET / data.counts.size, 4, REFINEMENT_TOL.max_iter))
    # Beside a gate the parameters creep on, with no effect on the weights.
    step = np.inf if fit.state.gate_kinds[indices[0]] == PREDICTOR_GATE else REFINEMENT_TOL.step
    tol = REFINEMENT_TOL._replace(step=step, max_iter=max_iter)
    theta, state = fit.theta[indices], MixtureState(*(field[indices] for field in fit.state))
    with np.errstate(all="ignore"):
        logp = likelihood.compute_logp(theta)
        return _run_em(likelihood, data, theta, logp, state, tol)


def _run_em(
    likelihood: WeightedLikelihood,
    data: ContaminationData,
    theta: Array,
    logp: Array,
    state: MixtureState,
    tol: Tolerance,
) -> MixtureFit:
    penalty, size = _compute_penalties(state), data.counts.sum()
    previous, step_size = np.full(len(theta), -np.inf), np.ones((len(theta), 1))
    max_bonus = COMPACTNESS_BONUS * (GATED_COMPACTNESS[0] - 1)
    previous_probabilities = np.ones(logp.shape)
    # Each parameter has q₀ as the prior of the responses that it fits. Of two replicates that
    # disagree, the more extreme one is then the outlier.
    log_priors = -1.5 * np.log1p(data.cells[0] ** 2 / 2) * theta.shape[1] / size
    for iteration in range(1, tol.max_iter + 1):
        posterior = update_mixtures(data, state, logp, 2)
        weights = posterior.inlier * data.counts
        scoring = likelihood.compute_step(weights)
        objective = posterior.log_posterior + scoring.log_prior + weights @ log_priors - penalty
        objective = np.fmax(objective, -1e12)
        criterion = objective - 1e12 * (weights.sum(axis=1) < MIN_INLIER_FRACTION * size)
        best, change = criterion.argmax(), np.abs(objective - previous)
        # EM converges linearly, so a start seldom gains ten times its last change.
        contending = objective + 10 * change + EVIDENCE_RANGE[1] > objective[best]
        is_ranked = contending.sum() == 1 or change[contending].max() < tol.criterion
        probabilities = posterior.cluster + posterior.remote
        shift = np.abs(probabilities[best] - previous_probabilities[best]) @ data.counts
        is_moving = scoring.squared_length[best] > tol.step or shift**2 > tol.weights * size
        if (is_ranked and not is_moving) or iteration == tol.max_iter:
            break
        previous_probabilities = probabilities
        step_size[objective < previous - 1] /= 2
        theta, previous = theta + step_size * np.nan_to_num(scoring.step), objective
        logp = likelihood.compute_logp(theta)
    compactness = np.full(len(theta), UNGATED_COMPACTNESS)
    could_win = criterion + max_bonus > criterion[best]
    for index in np.flatnonzero((state.gate_kinds == PREDICTOR_GATE) & could_win):
        region, width = locate_cluster(data, posterior.discrepant[index])
        compactness[index] = np.interp(width, RELATIVE_WIDTHS, GATED_COMPACTNESS)
        fade = compute_smoothstep(posterior.discrepant[index] @ data.counts, *BONUS_SIZE_RANGE)
        fade *= 1 - compute_smoothstep(region @ data.counts / size, *BONUS_FRACTION_RANGE)
        criterion[index] += fade * COMPACTNESS_BONUS * max(compactness[index] - 1, 0.0)
    return MixtureFit(theta, state, posterior, criterion, compactness)


def _compute_penalties(state: MixtureState) -> Array:
    slope_counts = (state.parameters.shape[1] - 4) * (state.gate_kinds == PREDICTOR_GATE)
    return CLUSTER_PENALTY * (state.gate_kinds != NO_CLUSTER) + GATE_SLOPE_PENALTY * slope_counts


def compute_cluster_strength(
    data: ContaminationData, fit: MixtureFit, factor: float = 1.0
) -> float:
    """Return a value from 0 to 1 for the best start's cluster, continuous in the data.

    `factor` multiplies the effect size, to ask whether other rows could give another answer.
    """
    best, unclustered = fit.best_index, fit.best_unclustered_index
    if best == unclustered:
        return float(fit.state.gate_kinds[best] != NO_CLUSTER)
    evidence = fit.criterion[best] - fit.criterion[unclustered]
    gain = (evidence + _compute_penalties(fit.state)[best]) / data.counts.sum()
    separation = max(fit.responsibilities.separation[best], 0.0)
    effect = factor * gain * fit.compactness[best] * separation**2
    return float(
        compute_smoothstep(evidence, *EVIDENCE_RANGE) * compute_smoothstep(effect, *EFFECT_RANGE)
    )


def compute_selected_criterion(data: ContaminationData, fit: MixtureFit) -> float:
    """Return the criterion of the best start, with its cluster's gain faded by its strength."""
    best, unclustered = fit.criterion[[fit.best_index, fit.best_unclustered_index]]
    return float(unclustered + compute_cluster_strength(data, fit) * (best - unclustered))


def select_start(data: ContaminationData, fit: MixtureFit) -> tuple[int, Array | None]:
    """Return the index of the start for the Hellinger fit, and its inlier weights unless all 1."""
    strength, posterior = compute_cluster_strength(data, fit), fit.responsibilities
    index = fit.best_index if strength else fit.best_unclustered_index
    if not (strength or data.remote_prior.any()):
        return index, None
    weights = 1 - posterior.cluster[index]
    if fit.state.gate_kinds[index] == PREDICTOR_GATE:
        # Amid the cluster, even rows that suit the model have too much leverage to keep.
        weights *= 1 - compute_smoothstep(
            locate_cluster(data, posterior.discrepant[index]).probabilities, *CLUSTER_CORE_RANGE
        )
    weights = np.maximum(weights, MIN_INLIER_WEIGHT) ** strength
    return index, weights * (1 - posterior.remote[index])


def list_contenders(data: ContaminationData, fit: MixtureFit) -> list[int]:
    """Return the starts that `select_start` could choose after `refine_mixtures` on more rows."""
    if not compute_cluster_strength(data, fit, 1.5):
        return [fit.best_unclustered_index]
    if compute_cluster_strength(data, fit, 0.5) == 1:
        return [fit.best_index]
    return [fit.best_index, fit.best_unclustered_index]
