"""Quasi-Newton steps on the marginal likelihood that keep each covariance positive semidefinite."""

from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

from hellingerpm.mixed.fitting.information import compute_average_information
from hellingerpm.mixed.fitting.likelihood import MarginalLikelihood
from hellingerpm.mixed.fitting.problem import MixedProblem
from hellingerpm.mixed.fitting.small_matrices import factorize_stack
from hellingerpm.numerics.compilation import Array, jit

# A step that is shorter than this, in standard errors, skips the test of the likelihood.
_UNTESTED_STEP_LENGTH = 0.05
_MAX_HALVINGS = 25
_MAX_NUISANCE_STEP = 1.0
# A step may always move the predictor this far on average.
_MIN_PREDICTOR_STEP = 3.0
# The responses have unit spread, and below this noise H has too few digits.
MIN_LOG_SCALE = np.log(1e-6)


@dataclass(eq=False)
class NewtonIteration:
    """The average information matrix, corrected by BFGS updates from the last short steps."""

    secant_pairs: deque[tuple[Array, Array]] = field(default_factory=lambda: deque(maxlen=4))

    def compute_step(self, likelihood: MarginalLikelihood) -> tuple[Array, float]:
        """Return the feasible step of the quadratic model, and its length in standard errors."""
        information = compute_average_information(likelihood)
        for step, change in self.secant_pairs:
            predicted = information @ step
            if 0.02 < (step @ change) / (step @ predicted) < 50:
                information += change[:, None] * (change / (step @ change))
                information -= predicted[:, None] * (predicted / (step @ predicted))
        covariance = invert_information(information)
        step = _constrain_step(likelihood, covariance @ likelihood.gradient, covariance)
        return step, float(np.sqrt(abs(step @ information @ step)))

    def take_step(
        self, likelihood: MarginalLikelihood, step: Array, length: float
    ) -> MarginalLikelihood | None:
        """Halve the step until the likelihood increases. Return None if it never does."""
        problem = likelihood.problem
        if (shortening := _compute_shortening(likelihood, step)) > 1:
            step, length = step / shortening, length / shortening
        for _ in range(_MAX_HALVINGS):
            theta = likelihood.theta + step
            if problem.is_quadratic:
                # Scoring is exact for a variance, and so nearly for sigma squared.
                scale = slice(problem.regression.column_count, problem.fixed_count)
                theta[scale] += np.log(np.maximum(1 + 2 * step[scale], 0.01)) / 2 - step[scale]
                theta[scale] = np.maximum(theta[scale], MIN_LOG_SCALE)
            trial = likelihood.evaluate_nearby(theta)
            if trial and (length < _UNTESTED_STEP_LENGTH or trial.value > likelihood.value):
                break
            step, length = step / 2, length / 2
        else:
            return None
        # The curvature changes along a step that moves a variance by much of its value.
        if length**2 < 0.1 * min(factor.group_count for factor in problem.factors):
            moved = trial.theta - likelihood.theta
            moved[: problem.regression.column_count] *= not problem.is_quadratic
            self.secant_pairs.append((moved, likelihood.gradient - trial.gradient))
        else:
            self.secant_pairs.clear()
        return trial


def _compute_shortening(likelihood: MarginalLikelihood, step: Array) -> float:
    """Return the factor by which a step must shrink for a typical predictor at most to double.

    Near separation the information vanishes, and a step of one standard error is unbounded.
    """
    regression = likelihood.problem.regression
    if likelihood.problem.is_quadratic or regression.family.location_scale:
        return 1.0
    changes = step[: regression.column_count] @ regression.columns
    return float(np.mean(np.abs(changes) / (np.abs(likelihood.rows.eta) + _MIN_PREDICTOR_STEP)))


def invert_information(information: Array) -> Array:
    """Return the inverse, in which a direction without information has a huge finite variance."""
    scales = np.sqrt(np.abs(information.diagonal())) + 1e-150
    whitener = factorize_stack((information / scales / scales[:, None])[None], 1e-12)[1][0] / scales
    return whitener.T @ whitener


def iterate_covariance_blocks(problem: MixedProblem) -> Iterator[tuple[int, slice, slice]]:
    """Yield each block's factor, its effects within a group, and its entries in `theta`."""
    start = problem.fixed_count
    for index, factor in enumerate(problem.factors):
        for block in factor.blocks:
            size = block.stop - block.start
            yield index, block, slice(start, start := start + size * (size + 1) // 2)


def get_nuisance_bounds(problem: MixedProblem) -> Array:
    """Return the lower and upper bound of each nuisance coordinate, of shape (2, nuisance)."""
    family = problem.regression.family
    bounds = np.array(family.nuisance_bounds or [(-np.inf, np.inf)] * len(family.nuisance))
    if family.has_free_scale or (problem.is_quadratic and family.nuisance):
        bounds[0, 0] = MIN_LOG_SCALE
    return bounds.reshape(-1, 2).T


def _constrain_step(likelihood: MarginalLikelihood, step: Array, covariance: Array) -> Array:
    """Project a step onto the feasible set, in the metric of the inverse of `covariance`."""
    problem, theta = likelihood.problem, likelihood.theta
    first = problem.regression.column_count
    nuisance = theta[first : problem.fixed_count]
    lower, upper = get_nuisance_bounds(problem)
    lower = np.maximum(lower, nuisance - _MAX_NUISANCE_STEP)
    upper = np.minimum(upper, nuisance + _MAX_NUISANCE_STEP)
    target = (theta + step)[first:]
    if all(
        _is_positive_definite(matrix) for matrix in problem.build_covariances(theta + step)
    ) and all((lower <= target[: lower.size]) & (target[: lower.size] <= upper)):
        return step
    # A congruence maps the cone onto itself. This one makes the metric of a block nearly spherical.
    transform, sizes = np.eye(target.size), []
    for index, block, entries in iterate_covariance_blocks(problem):
        factor, own = problem.factors[index], slice(entries.start - first, entries.stop - first)
        expected = likelihood.score_variance_sums[index][block, block].copy()
        root = factorize_stack(expected[None], 1e-12 * abs(expected.trace()) + 1e-150)[0][0]
        offset = entries.start - problem.covariance_slices[index].start
        units = factor.unit_matrices[offset : offset + own.stop - own.start, block, block]
        flat = units.reshape(len(units), -1)
        images = (root.T @ units @ root).reshape(flat.shape)
        transform[own, own] = (
            flat @ images.T / np.sqrt(2 * factor.group_count * flat.sum(1))[:, None]
        )
        sizes.append(len(root))
    scales = 1 / np.sqrt(covariance.diagonal()[first : problem.fixed_count])
    transform[: scales.size, : scales.size] = np.diag(scales)
    metric = invert_information(transform @ covariance[first:, first:] @ transform.T)
    unconstrained = transform @ target
    projected = _project_onto_cones(
        unconstrained, metric, np.linalg.inv(metric + np.eye(target.size)),
        lower * scales, upper * scales, np.array(sizes),
    )  # fmt: skip
    constrained = step + covariance[:, first:] @ (
        transform.T @ (metric @ (projected - unconstrained))
    )
    constrained[first:] = np.linalg.solve(transform, projected) - theta[first:]
    return constrained


def _is_positive_definite(matrix: Array) -> bool:
    return bool(factorize_stack(matrix[None], 0.0)[0][0].diagonal().min() > 0)


@jit
def _project_onto_cones(
    target: Array, metric: Array, damped_inverse: Array, lower: Array, upper: Array, sizes: Array
) -> Array:
    """Minimize the `metric` distance to `target` by ADMM.

    The first coordinates lie between `lower` and `upper`. The others are the lower triangles of
    positive semidefinite matrices of the given `sizes`, with off-diagonal entries times sqrt(2).
    """
    count = target.size
    feasible, dual, right_side = target.copy(), np.zeros(count), np.empty(count)
    for _ in range(2000):
        for i in range(count):
            right_side[i] = feasible[i] - dual[i] + (metric[i] * target).sum()
        previous = feasible.copy()
        for i in range(count):
            feasible[i] = dual[i] = dual[i] + (damped_inverse[i] * right_side).sum()
        for i in range(lower.size):
            feasible[i] = min(max(feasible[i], lower[i]), upper[i])
        start = lower.size
        for size in sizes:
            _clip_eigenvalues(feasible[start:], size)
            start += size * (size + 1) // 2
        change = 0.0
        for i in range(count):
            dual[i] -= feasible[i]
            last_dual = previous[i] + (metric[i] * target).sum() - right_side[i]
            change += (feasible[i] - previous[i]) ** 2 + (dual[i] - last_dual) ** 2
        if not change > 1e-16:
            break
    return feasible


@jit
def _clip_eigenvalues(packed: Array, size: int) -> None:
    """Overwrite a packed symmetric matrix with the nearest positive semidefinite one."""
    if size == 1:
        packed[0] = max(packed[0], 0.0)
        return
    matrix = np.empty((size, size))
    for i in range(size):
        for j in range(i + 1):
            entry = packed[i * (i + 1) // 2 + j] * (1.0 if i == j else np.sqrt(0.5))
            matrix[i, j] = matrix[j, i] = entry if np.isfinite(entry) else 0.0
    values, vectors = np.linalg.eigh(matrix)
    for i in range(size):
        for j in range(i + 1):
            total = 0.0
            for k in range(size):
                total += max(values[k], 0.0) * vectors[i, k] * vectors[j, k]
            packed[i * (i + 1) // 2 + j] = total * (1.0 if i == j else np.sqrt(2.0))
