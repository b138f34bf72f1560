"""The optimizer: natural gradient ascent, steepest ascent, or natural gradient then Newton.

It solves a batch of problems at once. A single fit is a batch of size one.
"""

from dataclasses import dataclass
from typing import NamedTuple, Protocol, Self

import numpy as np

from hellingerpm.numerics.compilation import Array, jit

OPTIMIZERS = ("natural", "steepest", "newton")
_MAX_HALVINGS = 40
# Iterations alternate in blocks of this length between accelerated and damped steps.
_DAMPING_INTERVAL = 100
_DAMPED_STEP_SIZE = 0.25
# The initial bound on the magnitude of a negative (extrapolating) Anderson coefficient.
_INITIAL_MAX_ANDERSON_COEFFICIENT = 8.0
# A Newton step is rejected if it exceeds this multiple of the natural step, along the gradient.
_MAX_NEWTON_STEP_RATIO = 20


class GradientState(NamedTuple):
    """The gradients of an objective at a batch of points.

    Attributes
    ----------
    gradient
        Shape (batch, parameters), on the scale of a log-likelihood.
    natural_gradient
        The inverse Fisher information of all rows times `gradient`. The inner product of the two is
        the squared length of a full step, in standard errors.
    affinity
        Shape (batch,). It is reported, and does not affect the steps.
    cholesky_factor
        The output of `factorize_cholesky_batch` for the Fisher information, if available.
    """

    gradient: Array
    natural_gradient: Array
    affinity: Array
    cholesky_factor: Array | None = None


class Objective(Protocol):
    """The interface that `maximize_objective` requires of a batch of problems.

    Attributes
    ----------
    trust_radius
        A natural step shorter than this, in standard errors, needs neither a line search nor an
        update of the Fisher information.
    """

    trust_radius: float

    def compute_gradient(self, theta: Array, refresh_metric: bool) -> GradientState:
        """Update the data density at `theta`, and return the gradients there."""

    def compute_increase(self, theta: Array) -> Array:
        """Return the increase from the last gradient's point to `theta`, at fixed data density."""

    def select_batch(self, keep: Array) -> Self:
        """Return the objective of the elements in the mask `keep`; unused for batch size one."""


@dataclass(frozen=True)
class OptimizerOptions:
    """The options of `maximize_objective`. `tol` is a step length in standard errors.

    `step_size` fixes each steepest-ascent step at this multiple of the gradient divided by
    `observation_count`, or by the diagonal of the Fisher information if the objective provides it.
    """

    optimizer: str = "natural"
    tol: float = 1e-6
    max_iter: int = 300
    step_size: float | None = None
    observation_count: float = 1.0


@dataclass(frozen=True)
class OptimizerResult:
    """Each batch element's final state. `path` has the first's (theta, affinity, step length)."""

    theta: Array
    affinity: Array
    converged: Array
    n_iter: Array
    path: tuple[tuple[Array, float, float], ...]


def maximize_objective(
    objective: Objective, start: Array, options: OptimizerOptions
) -> OptimizerResult:
    """Iterate from `start`, of shape (batch, parameters), until natural steps are below `tol`."""
    theta = np.array(start, dtype=np.float64, order="C")
    batch_size = len(theta)
    final_theta, affinity = theta.copy(), np.full(batch_size, np.nan)
    converged, n_iter = np.zeros(batch_size, dtype=bool), np.zeros(batch_size, dtype=int)
    active = np.arange(batch_size)
    # The previous step, gradient and natural gradient of each batch element.
    history = np.zeros((batch_size, 3, theta.shape[1]))
    # Each element's step size for steepest ascent, or else its maximum Anderson coefficient.
    step_control = np.full(
        batch_size, np.nan if options.optimizer == "steepest" else _INITIAL_MAX_ANDERSON_COEFFICIENT
    )
    path = []
    refresh_metric = True

    with np.errstate(all="ignore"):
        for iteration in range(options.max_iter + 1):
            state = objective.compute_gradient(theta, refresh_metric)
            step_length = np.sqrt(np.abs(np.vecdot(state.gradient, state.natural_gradient)))
            if active[0] == 0:
                path.append((theta[0], float(state.affinity[0]), float(step_length[0])))
            is_running = (
                (step_length >= options.tol)
                & (step_length < np.inf)
                & (iteration < options.max_iter)
            )
            any_finished = not is_running.all()
            if any_finished:
                finished_indices, is_finished = active[~is_running], ~is_running
                final_theta[finished_indices], affinity[finished_indices] = (
                    theta[is_finished],
                    state.affinity[is_finished],
                )
                converged[finished_indices], n_iter[finished_indices] = (
                    step_length[is_finished] < options.tol,
                    iteration,
                )
                if not is_running.any():
                    break

            exceeds_radius = step_length > objective.trust_radius
            refresh_metric = bool(exceeds_radius.any())
            if options.optimizer == "steepest":
                step, step_control = _compute_steepest_step(
                    objective, theta, state, step_control, options
                )
                refresh_metric = True
            else:
                radius = float(objective.trust_radius)
                step = _accelerate_step(
                    state.gradient, state.natural_gradient, history, step_control, radius
                )
                if iteration // _DAMPING_INTERVAL % 2:
                    # Disable Anderson acceleration and damp the step, to end oscillation.
                    step = _DAMPED_STEP_SIZE * state.natural_gradient
                if refresh_metric:
                    step = _backtrack_step(objective, theta, step, exceeds_radius & is_running)
                elif options.optimizer == "newton":
                    step = _compute_newton_step(objective, theta, state, step)
                history[:, 0] = step
            theta = theta + step

            if any_finished:
                objective = objective.select_batch(is_running)
                theta, history, step_control, active = (
                    array[is_running] for array in (theta, history, step_control, active)
                )
    return OptimizerResult(final_theta, affinity, converged, n_iter, tuple(path))


@jit
def _accelerate_step(
    gradient: Array,
    natural_gradient: Array,
    history: Array,
    max_anderson_coefficient: Array,
    trust_radius: float,
) -> Array:
    """Return the natural steps with Anderson acceleration of depth one, and update `history`.

    The data density depends on the estimate, so unaccelerated steps converge only linearly and can
    oscillate. Acceleration applies within `trust_radius`. `max_anderson_coefficient` bounds the
    extrapolation, and is halved in place whenever a step overshoots and the gradient norm grows.
    """
    step = natural_gradient.copy()
    for batch_index in range(len(step)):
        previous_step, previous_gradient = history[batch_index, 0], history[batch_index, 1]
        previous_natural = history[batch_index, 2]
        numerator = denominator = previous_step_slope = correction_slope = squared_norm = (
            previous_squared_norm
        ) = 0.0
        for k in range(step.shape[1]):
            difference = natural_gradient[batch_index, k] - previous_natural[k]
            numerator += gradient[batch_index, k] * difference
            denominator += (gradient[batch_index, k] - previous_gradient[k]) * difference
            previous_step_slope += gradient[batch_index, k] * previous_step[k]
            correction_slope += gradient[batch_index, k] * (previous_step[k] + difference)
            squared_norm += gradient[batch_index, k] * natural_gradient[batch_index, k]
            previous_squared_norm += previous_gradient[k] * previous_natural[k]
        coefficient, damping = 0.0, 1.0
        if max(squared_norm, previous_squared_norm) > trust_radius**2:
            damping = (
                0.5 if previous_step_slope < 0 and squared_norm > previous_squared_norm / 4 else 1.0
            )
        elif previous_squared_norm > 0 and denominator > 0:
            if squared_norm > previous_squared_norm and previous_step_slope < 0:
                max_anderson_coefficient[batch_index] /= 2
            limit = min(
                max_anderson_coefficient[batch_index], 0.2 * trust_radius / np.sqrt(squared_norm)
            )
            coefficient = min(max(numerator / denominator, -limit), 0.9)
            # If the accelerated step is not an ascent direction, it leads to a saddle point.
            if coefficient * correction_slope >= squared_norm:
                coefficient = 0.0
        for k in range(step.shape[1]):
            correction = coefficient * (
                previous_step[k] + natural_gradient[batch_index, k] - previous_natural[k]
            )
            step[batch_index, k] = damping * natural_gradient[batch_index, k] - correction
            previous_gradient[k], previous_natural[k] = (
                gradient[batch_index, k],
                natural_gradient[batch_index, k],
            )
    return step


def _backtrack_step(objective: Objective, theta: Array, step: Array, needs_search: Array) -> Array:
    """Halve each step in the mask `needs_search` until it increases the objective."""
    for _ in range(_MAX_HALVINGS):
        needs_search = needs_search & ~(objective.compute_increase(theta + step) > 0)
        if not needs_search.any():
            break
        step[needs_search] /= 2
    return step


def _compute_steepest_step(
    objective: Objective,
    theta: Array,
    state: GradientState,
    step_size: Array,
    options: OptimizerOptions,
) -> tuple[Array, Array]:
    """Return a steepest-ascent step and its size, from a line search by quadratic interpolation.

    The gradient is preconditioned by the diagonal of the Fisher information (Jacobi). Otherwise,
    with precise data, a coefficient's curvature can be millions of times a log scale's. Unlike the
    natural gradient, this ignores the correlations between parameters.
    """
    if state.cholesky_factor is None:
        direction = state.gradient / options.observation_count
    else:
        direction = state.gradient / (np.tril(state.cholesky_factor) ** 2).sum(axis=2)
    if options.step_size is not None:
        return options.step_size * direction, step_size
    directional_derivative = np.vecdot(state.gradient, direction)
    step_size = np.where(
        np.isnan(step_size),
        np.vecdot(state.gradient, state.natural_gradient) / directional_derivative,
        step_size,
    )
    # The increase of a very short step is lost to rounding error, so the trial step has a minimum.
    trial_size = np.maximum(step_size, 1e-3 * np.sqrt(step_size / directional_derivative))
    quadratic_term = trial_size * directional_derivative - objective.compute_increase(
        theta + trial_size[:, None] * direction
    )
    optimal_size = np.where(
        quadratic_term > 0,
        trial_size**2 * directional_derivative / (2 * quadratic_term),
        2 * trial_size,
    )
    step_size = np.minimum(optimal_size, 4 * trial_size)
    is_measurable = step_size * directional_derivative > 1e-8
    return _backtrack_step(
        objective, theta, step_size[:, None] * direction, is_measurable
    ), step_size


def _compute_newton_step(
    objective: Objective, theta: Array, state: GradientState, fallback: Array
) -> Array:
    """Return a Newton step, from a finite-difference Jacobian that includes the density update."""
    spacing = 1e-6 * np.maximum(np.abs(theta), 1.0)
    jacobian = np.empty((*theta.shape, theta.shape[1]))
    for k in range(theta.shape[1]):
        perturbed = theta.copy()
        perturbed[:, k] += spacing[:, k]
        gradient_difference = objective.compute_gradient(perturbed, False).gradient - state.gradient
        jacobian[:, :, k] = gradient_difference / spacing[:, k, None]
    step = -np.matvec(np.linalg.pinv(np.nan_to_num(jacobian)), state.gradient)
    ratio = np.vecdot(step, state.gradient) / np.vecdot(state.natural_gradient, state.gradient)
    return np.where(((ratio > 0) & (ratio < _MAX_NEWTON_STEP_RATIO))[:, None], step, fallback)


def compute_trust_radius(observation_count: float) -> float:
    """Return the step length, in standard errors, over which the objective is nearly quadratic."""
    return max(0.5, 0.05 * observation_count**0.5)
