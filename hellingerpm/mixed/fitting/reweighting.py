"""The weights of the rows and of the groups during a Hellinger fit."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from hellingerpm.estimation.options import HellingerOptions
from hellingerpm.mixed.fitting.likelihood import MarginalLikelihood
from hellingerpm.mixed.fitting.mode import make_unit_weighting
from hellingerpm.mixed.fitting.problem import MixedProblem
from hellingerpm.mixed.fitting.residuals import compute_group_residuals, compute_row_residuals
from hellingerpm.mixed.fitting.start import (
    build_initial_theta,
    compute_initial_residuals,
    compute_robust_group_distances,
    evaluate_start,
    polish_responses,
)
from hellingerpm.mixed.fitting.weights import (
    DampedWeights,
    ResidualDensity,
    build_weighting,
    compute_group_scores,
    estimate_group_density,
    estimate_row_density,
    studentize_residuals,
)
from hellingerpm.numerics.compilation import Array

# A row whose random slope's predictor is this many robust standard deviations out, as a fill value
# is, would leave its group's block no digits. It is rejected.
_MAX_EFFECT_COLUMN = 1e5


class WeightedResiduals(NamedTuple):
    """Residuals as intervals, the density ratio that weights them, and their frequencies."""

    lower: Array
    upper: Array
    density: ResidualDensity
    counts: Array


@dataclass(eq=False)
class Reweighting:
    """The present weights, and the residuals that they came from.

    Attributes
    ----------
    group_residuals
        None for a factor without groups of several observations.
    inlier_weights
        A fixed factor of each row's weight, against rows of extreme leverage.
    """

    problem: MixedProblem
    options: HellingerOptions
    rounding_step: float
    rows: DampedWeights
    groups: list[DampedWeights]
    row_residuals: WeightedResiduals
    group_residuals: list[WeightedResiduals | None]
    inlier_weights: Array | float = 1.0

    def copy(self) -> Reweighting:
        """Return a state that can change independently."""
        rows, *groups = (weights.copy() for weights in (self.rows, *self.groups))
        return replace(self, rows=rows, groups=groups, group_residuals=list(self.group_residuals))

    def update_rows(self, likelihood: MarginalLikelihood) -> float:
        """Move the rows' weights, and return the root mean square of the change."""
        regression, count = self.problem.regression, likelihood.residual_degrees_of_freedom
        lower, upper = compute_row_residuals(likelihood, self.rows.values[None], self.rounding_step)
        information = None if regression.family.has_dispersion else likelihood.rows.information
        if information is None:
            is_point, lower = lower is upper, studentize_residuals(lower, count)
            upper = lower if is_point else studentize_residuals(upper, count)
        density = estimate_row_density(
            lower, upper, regression.counts, count, information,
            self.row_residuals.density.scale, self.options,
        )  # fmt: skip
        self.row_residuals = WeightedResiduals(lower, upper, density, regression.counts)
        return self.rows.move_towards(
            density.compute_weights(lower, upper)[0] * self.inlier_weights
        )

    def update_groups(self, likelihood: MarginalLikelihood, high_breakdown: bool = False) -> float:
        """Move the groups' weights, and return the largest root mean square of the change."""
        largest = 0.0
        for index, (factor, weights) in enumerate(zip(self.problem.factors, self.groups)):
            # The weight of its row already judges a group of one observation.
            is_judged = self.problem.group_sizes[index] > 1
            if not is_judged.any():
                continue
            residuals = compute_group_residuals(likelihood, index)
            if high_breakdown:
                distances = compute_robust_group_distances(likelihood, index, residuals, is_judged)
            else:
                distances = np.einsum("gi,gi->g", residuals, residuals)
                if not likelihood.restricted:
                    # Maximum likelihood underestimates the variances by this factor.
                    distances *= likelihood.unabsorbed_fractions[index].mean()
            count = max(weights.values.sum() - factor.size, 1.0)
            scores = np.copysign(compute_group_scores(factor, distances, count), residuals.T[:1])
            density = estimate_group_density(scores, 1.0 * is_judged, self.options)
            self.group_residuals[index] = WeightedResiduals(
                scores, scores, density, 1.0 * is_judged
            )
            targets = np.where(is_judged, density.compute_weights(scores, scores)[0], 1.0)
            if high_breakdown:
                weights.values = targets
            else:
                largest = max(largest, weights.move_towards(targets))
        return largest

    def apply_to(self, likelihood: MarginalLikelihood) -> MarginalLikelihood | None:
        """Return the likelihood at the same parameters under the present weights."""
        weighting = build_weighting(
            likelihood, self.rows.values[None], [weights.values for weights in self.groups]
        )
        extras = (*weighting.extra_covariances, *likelihood.weighting.extra_covariances)
        if all(extra is None for extra in extras) and np.array_equal(
            weighting.rows, likelihood.weighting.rows
        ):
            return likelihood
        return likelihood.evaluate_nearby(likelihood.theta, weighting)


def start_reweighting(
    problem: MixedProblem, options: HellingerOptions
) -> tuple[MarginalLikelihood, Reweighting]:
    """Reject the rows that are far from the median polish or have high leverage."""
    regression, polish = problem.regression, polish_responses(problem, robust=True)
    counts = regression.counts
    theta = build_initial_theta(problem, polish, polish.noise)
    lower, upper = compute_initial_residuals(problem, polish, theta)
    informative = counts * (polish.is_informative | (polish.is_informative.mean() < 0.2))
    # The scale of a family that has one is already robust.
    density = estimate_row_density(
        lower, upper, informative, informative.sum(), np.ones((1, 1)), 1.0, options
    )
    largest = np.max([np.abs(factor.columns).max(axis=0) for factor in problem.factors], axis=0)
    is_representable = largest < _MAX_EFFECT_COLUMN
    weights = density.compute_weights(lower, upper) * polish.leverage_weights * is_representable
    weighting = make_unit_weighting(problem)._replace(rows=weights * counts)
    likelihood = evaluate_start(problem, polish, theta, weighting, problem.is_quadratic)
    return likelihood, Reweighting(
        problem,
        options,
        polish.rounding_step,
        DampedWeights.start_at(weights[0]),
        [DampedWeights.start_at(np.ones(factor.group_count)) for factor in problem.factors],
        WeightedResiduals(lower, upper, density, informative),
        [None] * len(problem.factors),
        1.0 * is_representable,
    )
