"""Classical state estimators: WLS, largest normalized residual, LAV and LMS."""

from dataclasses import replace

import numpy as np
from scipy import sparse
from scipy.optimize import linprog

from hellingerpm.estimation.optimizer import GradientState, OptimizerOptions, maximize_objective
from hellingerpm.grid.design.redundancy_analysis import analyze_redundancy
from hellingerpm.grid.estimators import subset_search
from hellingerpm.grid.estimators.least_squares import (
    StateEstimate,
    analyze_residuals,
    fit_least_squares,
)
from hellingerpm.grid.estimators.objectives import GridObjective
from hellingerpm.grid.linalg.gain import GainMatrix
from hellingerpm.grid.measurements.equations import MeasurementEquations
from hellingerpm.model import Model
from hellingerpm.numerics.compilation import Array

# In a larger system, a random elemental subset almost always contains bad data.
MAX_LMS_STATES = 30
# A larger linear program blocks keyboard interrupts for too long.
MAX_L1_STATES = 6500
_MIN_L1_TOL = 0.03
_INITIAL_STEP_BOUND = 1e3


def fit_all_rows(
    equations: MeasurementEquations,
    gain: GainMatrix,
    start: StateEstimate,
    options: OptimizerOptions,
) -> StateEstimate:
    """Fit all rows by weighted least squares."""
    return fit_least_squares(equations, gain, start.state, np.ones(len(equations.form)), options)


def fit_largest_normalized_residual(
    equations: MeasurementEquations,
    gain: GainMatrix,
    start: StateEstimate,
    options: OptimizerOptions,
    threshold: float = 3.0,
) -> StateEstimate:
    """Reject the largest normalized residual and refit, until none exceeds `threshold`."""
    accepted, state = ~equations.out_of_range, start.state
    while True:
        fit = fit_least_squares(equations, gain, state, accepted, replace(options, tol=0.01))
        state = fit.state
        residuals, leverages, _ = analyze_residuals(equations, gain, state, accepted)
        normalized = (
            np.abs(subset_search.normalize_residuals(residuals, leverages, accepted)) * accepted
        )
        if not normalized.max() > threshold:
            return fit_least_squares(equations, gain, state, accepted, options)
        accepted[normalized.argmax()] = False


class _AbsoluteValueObjective(GridObjective):
    """The objective ``-sum(|r|)``, by sequential linear programming with a trust region."""

    def __init__(self, equations: MeasurementEquations, gain: GainMatrix) -> None:
        super().__init__(equations, gain)
        # The trust region prevents oscillation between two vertices.
        self.step_bound, self.predicted_increase = _INITIAL_STEP_BOUND, 0.0

    def compute_gradient(self, theta: Array, refresh_metric: bool) -> GradientState:
        if self.predicted_increase:
            step_norm, increase_ratio = (
                np.abs(theta[0] - self.state).max(),
                self.compute_increase(theta)[0] / self.predicted_increase,
            )
            self.step_bound = (
                step_norm / 2 if increase_ratio < 0.5 else max(self.step_bound, 2 * step_norm)
            )
        self.state, free = theta[0], self.equations.free
        self.residuals, jacobian = self.equations.linearize(self.state)
        # The solution depends only on the sign of a large residual.
        costs, step = np.clip(self.residuals, -1e7, 1e7), np.zeros(len(free))
        # The dual has one constraint for each state, with slack variables of cost `step_bound`.
        slack = sparse.eye_array(free.sum())
        dual = linprog(
            np.r_[-costs, np.full(2 * free.sum(), self.step_bound)],
            A_eq=sparse.hstack([jacobian.T[free], slack, -slack]),
            b_eq=step[free],
            bounds=np.repeat([[-1, 1], [0, np.inf]], [len(costs), 2 * free.sum()], axis=0),
        )
        step[free] = -dual.eqlin.marginals if dual.success else np.nan
        self.predicted_increase = max(np.sum(np.abs(costs) - np.abs(costs - jacobian @ step)), 0.0)
        # The optimizer takes gradient @ step as the squared norm of the step.
        gradient = step * self.predicted_increase / max(step @ step, 1e-300)
        return GradientState(gradient[None], step[None], np.full(1, np.nan))

    def compute_residual_increase(self, new_residuals: Array) -> float:
        return np.sum(np.abs(self.residuals) - np.abs(new_residuals))


def fit_least_absolute_value(
    equations: MeasurementEquations,
    gain: GainMatrix,
    start: StateEstimate,
    options: OptimizerOptions,
) -> StateEstimate:
    """Minimize the sum of the absolute weighted residuals."""
    _check_state_count(MAX_L1_STATES, "l1", equations)
    options = replace(options, tol=max(options.tol, _MIN_L1_TOL))
    result = maximize_objective(
        _AbsoluteValueObjective(equations, gain), start.state[None], options
    )
    return _classify_rows(equations, result.theta[0], bool(result.converged[0]), result.path)


def fit_least_median_of_squares(
    equations: MeasurementEquations,
    gain: GainMatrix,
    start: StateEstimate,
    options: OptimizerOptions,
    quantile: int | None = None,
) -> StateEstimate:
    """Minimize the `quantile`-th smallest squared residual of the model linearized at `start`.

    The default, ``(m + M + 1) // 2``, attains the maximum exact-fit point of a structured design.
    """
    free = equations.free
    _check_state_count(MAX_LMS_STATES, "lms", equations)
    residuals, jacobian = equations.linearize(start.state)
    design = jacobian[:, free]
    if quantile is None:
        quantile = (len(residuals) + analyze_redundancy(design).max_coplanar + 1) // 2
    fit = Model.from_arrays(design.toarray(), residuals).fit("lms", quantile=quantile)
    state = start.state.copy()
    state[free] += fit.params["coef"].values
    return _classify_rows(equations, state, fit.converged, ((state, np.nan, 0.0),))


def _check_state_count(limit: int, method: str, equations: MeasurementEquations) -> None:
    if (state_count := equations.free.sum()) > limit:
        raise ValueError(
            f"method={method!r} takes at most {limit:,} states; this network has {state_count:,}."
        )


def _classify_rows(
    equations: MeasurementEquations, state: Array, converged: bool, steps: tuple
) -> StateEstimate:
    return StateEstimate(
        state,
        equations.compute_residuals(state) ** 2 < subset_search.REJECTION_PENALTY,
        converged,
        steps,
    )
