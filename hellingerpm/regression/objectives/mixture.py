"""A regression's side of the contamination likelihood."""

from dataclasses import dataclass

import numpy as np

from hellingerpm.estimation.contamination import (
    ContaminationData,
    ResponseCells,
    build_contamination_data,
)
from hellingerpm.estimation.mode_selection import ScoringStep
from hellingerpm.numerics.compilation import Array
from hellingerpm.numerics.linalg import apply_weights
from hellingerpm.regression.objectives.barrier import apply_barrier
from hellingerpm.regression.objectives.row_objective import (
    compute_fisher_matrix,
    compute_natural_step,
)
from hellingerpm.regression.problem import RegressionProblem
from hellingerpm.robust.leverage_features import compute_leverage_features

# The precision of a normal prior with sd 5 on the working coefficients of a binary response.
# Without it, rejecting the few misclassified rows would win by complete separation.
BINARY_RIDGE = 0.04


@dataclass(eq=False)
class RegressionLikelihood:
    """The weighted likelihood of a regression, for a batch of starts."""

    problem: RegressionProblem
    is_binary: bool

    def compute_logp(self, theta: Array) -> Array:
        """Return each row's log density, and remember `theta` and the scores."""
        problem = self.problem
        self.theta, self.point = theta, problem.compute_point(theta)
        y = np.tile(problem.y, (len(theta), 1))
        logp, *self.scores = problem.family.compute_logp_and_scores(y, self.point)
        return logp

    def compute_step(self, weights: Array) -> ScoringStep:
        """Return the Fisher scoring step from the last `theta`."""
        problem, theta, column_count = self.problem, self.theta, self.problem.column_count
        ridge = BINARY_RIDGE * self.is_binary
        weights = np.where(weights > 1e-12, weights, 0.0)
        first, *rest = (apply_weights(weights, score) for score in self.scores)
        gradient = np.column_stack(
            [first @ problem.columns.T, *(part.sum(axis=1) for part in rest)]
        )
        fisher = compute_fisher_matrix(problem, self.point, self.scores, weights)
        # A direction that no accepted row informs is left to a prior of this precision.
        units = np.where(np.arange(theta.shape[1]) < column_count, problem.predictor_unit, 1.0)
        fisher += np.diag(BINARY_RIDGE / units**2)
        gradient, factor = apply_barrier(problem, theta, gradient - ridge * theta, fisher)
        step = compute_natural_step(problem.family, factor, gradient, 1.0)
        log_prior = -np.log(factor.diagonal(axis1=1, axis2=2)[:, :column_count]).sum(axis=1)
        log_prior -= ridge / 2 * np.vecdot(theta, theta)
        return ScoringStep(step, np.vecdot(step, gradient), log_prior)


def has_binary_responses(problem: RegressionProblem) -> bool:
    """Tell whether responses have so few possible values that none is gross in itself."""
    trials = problem.known_values
    return problem.family.level_count > 0 or bool(trials is not None and np.median(trials) < 4)


def describe_rows(problem: RegressionProblem, with_predictors: bool) -> ContaminationData:
    """Return the linearized responses and the leverage features. Rows must be in the support."""
    family, y, known = problem.family, problem.y, problem.known_values
    assert family.linearize is not None
    offset = 0.0 if problem.offset is None else problem.offset
    with np.errstate(all="ignore"):
        values = lower = upper = family.linearize(y, known)
        if family.discrete:
            lower, upper = (family.linearize(y + side, known) for side in (-0.5, 0.5))
            # This serves only counts so large that the two bounds round to one number.
            slopes = 1 / (y + 1)
        elif family.support is None:
            # Responses of either sign have no transform to the scale of a log or sqrt link.
            values, lower, upper, offset, slopes = y, y, y, 0.0, np.ones(y.size)
        else:
            slopes = (values - family.linearize(y * (1 - 1e-7), known)) / (1e-7 * y)
        cells = ResponseCells(values - offset, lower - offset, upper - offset, np.log(slopes))
    predictors = get_leverage_predictors(problem) if with_predictors else problem.columns[:0]
    features = compute_leverage_features(predictors, problem.counts)
    return build_contamination_data(cells, problem.counts, *features)


def get_leverage_predictors(problem: RegressionProblem) -> Array:
    """Return the continuous columns, or none if there are under five rows for each."""
    continuous = problem.design.continuous
    return problem.columns[continuous & (problem.observation_count >= 5 * continuous.sum())]
