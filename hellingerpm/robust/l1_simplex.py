"""Kernels of the long-step simplex method for weighted least absolute deviations."""

import numpy as np

from hellingerpm.numerics.compilation import Array, jit
from hellingerpm.numerics.linalg import (
    dot,
    fill_residuals,
)
from hellingerpm.numerics.order_statistics import select_weighted

# Relative perturbation of the responses, which prevents cycling at degenerate vertices.
_JITTER = 1e-12
# Smaller slopes, in units of the mean weight, are treated as zero.
_SLOPE_TOLERANCE = 1e-10


@jit
def solve_simplex_batch(
    columns: Array,
    responses: Array,
    batch_weights: Array,
    betas: Array,
    tie_breaking_gradient: Array,
) -> tuple[Array, Array]:
    """Overwrite `betas` with the minimizers. Return the step counts and convergence flags."""
    column_count, row_count = columns.shape
    n_iter, converged = np.zeros(len(betas), np.int64), np.zeros(len(betas), np.bool_)
    jittered, residuals, signed_weights = (
        np.empty(row_count),
        np.empty(row_count),
        np.empty(row_count),
    )
    workspace, basis_inverse = np.empty((4, row_count)), np.empty((column_count, column_count))
    basis, negative_gradient, midpoint = (
        np.empty(column_count, np.int64),
        np.empty(column_count),
        np.empty(column_count),
    )
    for batch_index in range(len(betas)):
        y, weights = (
            responses[batch_index % len(responses)],
            batch_weights[batch_index % len(batch_weights)],
        )
        beta, mean_weight = betas[batch_index], 0.0
        for row in range(row_count):
            jitter = (row * row * 7919 + row * 104729) % 1000003 / 1000003 - 0.5
            jittered[row] = y[row] + _JITTER * jitter * (1.0 + abs(y[row]))
            mean_weight += weights[row] / row_count
        fill_residuals(columns, jittered, beta, residuals)
        for row in range(row_count):
            signed_weights[row] = weights[row] if residuals[row] >= 0 else -weights[row]
        for j in range(column_count):
            basis[j], midpoint[j] = -1, 0.0
            for k in range(column_count):
                basis_inverse[j, k] = j == k
        converged[batch_index] = True
        for sign in (1.0, -1.0):
            # Incremental updates accumulate rounding error, so recompute and restart until no step
            # is taken.
            step_count = 1
            for _ in range(20):
                fill_residuals(columns, jittered, beta, residuals)
                for j in range(column_count):
                    negative_gradient[j] = (
                        dot(columns[j], signed_weights)
                        + sign * mean_weight * tie_breaking_gradient[j]
                    )
                step_count = _run_simplex(
                    columns,
                    weights,
                    mean_weight,
                    beta,
                    residuals,
                    signed_weights,
                    negative_gradient,
                    basis,
                    basis_inverse,
                    workspace,
                )
                n_iter[batch_index] += step_count
                if step_count == 0:
                    break
            converged[batch_index] &= step_count == 0
            for j in range(column_count):
                negative_gradient[j] = beta[j]
            _interpolate_basis_rows(columns, y, basis, basis_inverse, negative_gradient)
            for j in range(column_count):
                midpoint[j] += negative_gradient[j] / 2
        for j in range(column_count):
            beta[j] = midpoint[j]
    return n_iter, converged


@jit
def _interpolate_basis_rows(
    columns: Array, y: Array, basis: Array, basis_inverse: Array, beta: Array
) -> None:
    """Update `beta` to interpolate the basis rows, with one step of iterative refinement."""
    for _ in range(2):
        for j in range(beta.size):
            if basis[j] >= 0:
                residual = y[basis[j]]
                for k in range(beta.size):
                    residual -= columns[k, basis[j]] * beta[k]
                for k in range(beta.size):
                    beta[k] += residual * basis_inverse[j, k]


@jit
def _run_simplex(
    columns: Array,
    weights: Array,
    mean_weight: float,
    beta: Array,
    residuals: Array,
    signed_weights: Array,
    negative_gradient: Array,
    basis: Array,
    basis_inverse: Array,
    workspace: Array,
) -> int:
    """Pivot until no edge is a descent direction, and return the step count.

    The fit interpolates the rows in `basis`, where -1 marks an unassigned entry and -2 a
    rank-deficient one. Along ``basis_inverse[j]`` the fitted value of row ``basis[j]`` has slope 1
    and those of the other basis rows are constant. `signed_weights` and `negative_gradient` refer
    to the nonbasic rows.
    """
    column_count, row_count = columns.shape
    residual_slopes, breakpoints, finite_breakpoints, slope_increments = (
        workspace[0],
        workspace[1],
        workspace[2],
        workspace[3],
    )
    direction = np.empty(column_count)
    for step in range(200 * column_count + 1000):
        leaving, max_descent_rate, descent_slope = -1, 0.0, 0.0
        for j in range(column_count):
            length = np.sqrt(dot(basis_inverse[j], basis_inverse[j]))
            excess = abs(dot(negative_gradient, basis_inverse[j])) - (
                weights[basis[j]] if basis[j] >= 0 else 0.0
            )
            if (
                basis[j] != -2
                and excess > max(_SLOPE_TOLERANCE * mean_weight, max_descent_rate) * length
            ):
                leaving, max_descent_rate, descent_slope = j, excess / length, excess
        if leaving < 0:
            return step
        edge = basis_inverse[leaving]
        sign = 1.0 if dot(negative_gradient, edge) > 0 else -1.0
        for k in range(column_count):
            direction[k] = -sign * edge[k]
        for row in range(row_count):
            breakpoints[row] = 0.0
        fill_residuals(columns, breakpoints, direction, residual_slopes)

        # Exact line search: each sign change increases the slope, and the step ends where it
        # reaches zero.
        min_slope = 1e-11 * np.sqrt(dot(edge, edge))
        for row in range(row_count):
            approaches_zero = (signed_weights[row] * residual_slopes[row] > 0) & (
                abs(residual_slopes[row]) > min_slope
            )
            breakpoints[row] = (
                max(residuals[row] / residual_slopes[row], 0.0) if approaches_zero else np.inf
            )
        breakpoint_count = np.uint64(0)
        for row in range(row_count):
            finite_breakpoints[breakpoint_count], slope_increments[breakpoint_count] = (
                breakpoints[row],
                2 * signed_weights[row] * residual_slopes[row],
            )
            breakpoint_count += np.uint64(breakpoints[row] < np.inf)
        if breakpoint_count == 0:
            if basis[leaving] >= 0:
                return step
            basis[leaving] = -2
            continue
        step_length = select_weighted(
            finite_breakpoints, slope_increments, np.int64(breakpoint_count), descent_slope, 0.0
        )

        entering = 0
        for row in range(row_count):
            residuals[row] -= step_length * residual_slopes[row]
        for row in range(row_count):
            if breakpoints[row] < step_length:
                signed_weights[row] = -signed_weights[row]
                for k in range(column_count):
                    negative_gradient[k] += 2 * signed_weights[row] * columns[k, row]
            elif breakpoints[row] == step_length:
                entering = row
        leaving_row = basis[leaving]
        if leaving_row >= 0:
            signed_weights[leaving_row] = -sign * weights[leaving_row]
        for k in range(column_count):
            beta[k] += step_length * sign * edge[k]
            negative_gradient[k] -= signed_weights[entering] * columns[k, entering]
            negative_gradient[k] += (
                signed_weights[leaving_row] * columns[k, leaving_row] if leaving_row >= 0 else 0.0
            )
            edge[k] /= sign * residual_slopes[entering]
            direction[k] = columns[k, entering]
        signed_weights[entering], basis[leaving] = 0.0, entering
        for j in range(column_count):
            projection = dot(direction, basis_inverse[j]) if j != leaving else 0.0
            for k in range(column_count):
                basis_inverse[j, k] -= projection * edge[k]
    return step
