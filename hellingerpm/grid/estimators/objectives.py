"""The pointwise affinity and the least-squares objective, for `maximize_objective`."""

from abc import ABC, abstractmethod
from typing import Self

import numpy as np
from scipy import sparse

from hellingerpm.estimation.affinity import compute_pointwise_coefficient, evaluate_affinity
from hellingerpm.estimation.optimizer import GradientState
from hellingerpm.families.builtin import KNOWN_NORMAL
from hellingerpm.grid.linalg.gain import GainMatrix
from hellingerpm.grid.measurements.equations import MeasurementEquations
from hellingerpm.numerics.compilation import Array

# The weight of a rejected row in the gain matrix only, which keeps that matrix nonsingular.
REJECTED_WEIGHT = 1e-8
# Step limits for a branch's angle difference (radians) and a magnitude (per unit).
_MAX_ANGLE_STEP, _MAX_MAGNITUDE_STEP = 1.0, 0.3
# The gain matrix is refactorized after the state changes by this fraction of those limits.
_REFACTORIZATION_FRACTION = 0.05
# After this many iterations, use Newton steps and refactorize at each.
_GAUSS_NEWTON_STEPS = 8
_MAX_CONJUGATE_STEPS = 40
# A step must achieve this fraction of the increase that the gradient predicts.
_ARMIJO_FRACTION = 0.25
_MAX_CORRECTIONS, _MAX_HALVINGS = 3, 10


def compute_pointwise_affinity(residuals: Array, scale: Array) -> tuple[Array, Array]:
    """Return ``exp(-r**2 / (4 * scale**2))`` for each row, and its derivative by h(x)."""
    scale = scale[None]
    logp, score = KNOWN_NORMAL.compute_logp_and_scores(
        residuals[None], (np.zeros_like(scale), scale)
    )
    terms, derivatives = evaluate_affinity(compute_pointwise_coefficient(scale), logp)
    return terms[0], (derivatives * score)[0]


def compute_affinity_weights(residuals: Array) -> Array:
    """Return ``exp(-r**2 / 8)``: the affinity terms at a bandwidth of one sigma."""
    return compute_pointwise_affinity(residuals, np.full(len(residuals), np.sqrt(2)))[0]


class GridObjective(ABC):
    """An objective with batch size 1, whose natural gradient is a sparse solve.

    `state` and `residuals` are those of the last call to `compute_gradient`.
    """

    trust_radius = 0.0

    def __init__(self, equations: MeasurementEquations, gain: GainMatrix) -> None:
        self.equations, self.gain = equations, gain
        self.state = self.residuals = self._trial_state = np.empty(0)
        self._trial_increase = 0.0

    @abstractmethod
    def compute_residual_increase(self, new_residuals: Array) -> float:
        """Return the objective's increase from `residuals` to `new_residuals`."""

    def compute_increase(self, theta: Array) -> Array:
        if np.array_equal(theta[0], self._trial_state):
            return np.array([self._trial_increase])
        if self.exceeds_step_limit(theta[0] - self.state):
            return np.array([-np.inf])
        return np.array(
            [self.compute_residual_increase(self.equations.compute_residuals(theta[0]))]
        )

    def select_batch(self, keep: Array) -> Self:
        return self

    def exceeds_step_limit(self, step: Array, fraction: float = 1.0) -> bool:
        """Return whether `step` exceeds this fraction of the angle or magnitude step limit."""
        if self.equations.states_per_node == 1:
            return False
        first, second = self.equations.adjacent_nodes
        angle_step = np.abs(step[2 * first] - step[2 * second]).max(initial=0.0)
        return (
            max(angle_step / _MAX_ANGLE_STEP, np.abs(step[1::2]).max() / _MAX_MAGNITUDE_STEP)
            > fraction
        )

    def correct_step(
        self, gradient: Array, step: Array, jacobian: sparse.csr_array, weights: Array
    ) -> tuple[Array, Array]:
        """Return the gradient and a step that satisfies the Armijo condition.

        Precise rows, such as zero injections, act as nonlinear constraints and make full steps
        fail (the Maratos effect). Second-order corrections restore the linearized residuals;
        if they do not suffice, the step is halved.
        """
        squared_norm, self._trial_state = gradient @ step, np.empty(0)
        for _ in range(_MAX_HALVINGS if squared_norm > self.trust_radius**2 else 0):
            trial = step
            for _ in range(_MAX_CORRECTIONS):
                if self.exceeds_step_limit(trial):
                    break
                new_residuals = self.equations.compute_residuals(self.state + trial)
                increase = self.compute_residual_increase(new_residuals)
                if increase > _ARMIJO_FRACTION * (gradient @ step):
                    self._trial_state, self._trial_increase = self.state + trial, increase
                    # The optimizer takes gradient @ step as the squared norm of the full step.
                    return (gradient * squared_norm / (gradient @ trial))[None], trial[None]
                linearization_error = new_residuals - (self.residuals - jacobian @ step)
                trial = trial + self.gain.solve(jacobian.T @ (weights * linearization_error))
            step = step / 2
        return (gradient * squared_norm / (gradient @ step or 1.0))[None], step[None]


class AnnealedAffinityObjective(GridObjective):
    """The pointwise affinity under graduated non-convexity, with one bandwidth for each step.

    A row's squared scale is ``1 + bandwidth**2 + r**2``. Its influence therefore decays as 1/r,
    not exponentially, and rows with large residuals at the flat start can still be fitted.
    """

    def __init__(
        self, equations: MeasurementEquations, gain: GainMatrix, bandwidths: Array, used: Array
    ) -> None:
        super().__init__(equations, gain)
        self.bandwidths, self.used = iter(bandwidths), used

    def compute_gradient(self, theta: Array, refresh_metric: bool) -> GradientState:
        bandwidth = next(self.bandwidths, None)
        if bandwidth is None:
            return GradientState(np.zeros_like(theta), np.zeros_like(theta), np.full(1, np.nan))
        self.state = theta[0]
        self.residuals, jacobian = self.equations.linearize(self.state)
        self.scale = np.sqrt(1 + bandwidth**2 + self.residuals**2)
        self.terms, derivatives = compute_pointwise_affinity(self.residuals, self.scale)
        # Scales the objective to a log-likelihood for small residuals.
        self.multiplier = 2 * (1 + bandwidth**2) * self.used
        weights = self.multiplier * self.terms / (2 * self.scale**2)
        self.gain.factorize(jacobian, np.where(self.used, weights, REJECTED_WEIGHT))
        gradient = jacobian.T @ (self.multiplier * derivatives)
        step = self.correct_step(gradient, self.gain.solve(gradient), jacobian, weights)
        return GradientState(*step, self.terms.mean(keepdims=True))

    def compute_residual_increase(self, new_residuals: Array) -> float:
        return self.multiplier @ (
            compute_pointwise_affinity(new_residuals, self.scale)[0] - self.terms
        )


class LeastSquaresObjective(GridObjective):
    """The normal log-likelihood ``-sum(counts * r**2) / 2``.

    Gauss-Newton steps oscillate where a flow is identified only by line losses, so truncated
    Newton steps follow after `_GAUSS_NEWTON_STEPS` iterations.
    """

    def __init__(self, equations: MeasurementEquations, gain: GainMatrix, counts: Array) -> None:
        super().__init__(equations, gain)
        self.counts, self.step_count = counts, 0
        # Skip the line search when a step's increase is below round-off error.
        self.trust_radius = max(1e-3, 10 * np.sqrt(equations.roundoff_step_norm))
        self.factorized_state: Array | None = None

    def compute_gradient(self, theta: Array, refresh_metric: bool) -> GradientState:
        state = theta[0]
        self.residuals, jacobian = self.equations.linearize(state)
        gradient = jacobian.T @ (self.counts * self.residuals)
        self.step_count += 1
        is_stale = self.factorized_state is None or self.exceeds_step_limit(
            state - self.factorized_state, _REFACTORIZATION_FRACTION
        )
        if is_stale or self.step_count > _GAUSS_NEWTON_STEPS:
            curvature = self.equations.compute_current_curvature(state, self.counts)
            self.gain.factorize(
                jacobian, np.maximum(self.counts, REJECTED_WEIGHT), extra_term=curvature
            )
            self.factorized_state = state
        self.state, natural_gradient = state, self.gain.solve(gradient)
        if self.step_count > _GAUSS_NEWTON_STEPS and not is_stale and natural_gradient.any():
            natural_gradient = self._compute_newton_step(jacobian, gradient, natural_gradient)
        return GradientState(
            *self.correct_step(gradient, natural_gradient, jacobian, self.counts),
            np.full(1, np.nan),
        )

    def _compute_newton_step(
        self, jacobian: sparse.csr_array, gradient: Array, natural_gradient: Array
    ) -> Array:
        """Return the truncated Newton step, by conjugate gradients preconditioned with G."""
        weighted_residuals = self.counts * (self.residuals - jacobian @ natural_gradient)
        step, direction, cg_residual = np.zeros_like(natural_gradient), natural_gradient, gradient
        residual_norm = initial_norm = gradient @ natural_gradient
        for _ in range(_MAX_CONJUGATE_STEPS):
            spacing = 1e-7 / np.abs(direction).max()
            _, derivatives = self.equations.compute_residuals_and_derivatives(
                self.state + spacing * direction
            )
            second_order_term = (
                self.equations.multiply_transposed_jacobian(
                    derivatives - jacobian.data, weighted_residuals
                )
                / spacing
            )
            hessian_product = (
                jacobian.T @ (self.counts * (jacobian @ direction)) - second_order_term
            )
            if not direction @ hessian_product > 0:
                return step + direction
            step_size = residual_norm / (direction @ hessian_product)
            step = step + step_size * direction
            cg_residual = cg_residual - step_size * hessian_product
            natural_gradient, previous_norm = self.gain.solve(cg_residual), residual_norm
            if (residual_norm := cg_residual @ natural_gradient) < 1e-4 * initial_norm:
                break
            direction = natural_gradient + residual_norm / previous_norm * direction
        return step

    def compute_residual_increase(self, new_residuals: Array) -> float:
        decrease = (self.residuals - new_residuals) * (self.residuals + new_residuals)
        return float(self.counts @ decrease) / 2
