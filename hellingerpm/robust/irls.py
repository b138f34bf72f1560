"""Iteratively reweighted least squares (IRLS) for M-, S- and trimmed estimators."""

from typing import NamedTuple

import numpy as np

from hellingerpm.numerics.compilation import Array, jit
from hellingerpm.numerics.conjugate_gradient import MIN_WIDE_COLUMN_COUNT, WideDesign
from hellingerpm.numerics.linalg import (
    dot,
    factorize_cholesky,
    fill_gram,
    fill_residuals,
    solve_cholesky,
)
from hellingerpm.numerics.order_statistics import (
    NORMAL_MAD,
    compute_absolute_order_statistic,
    fill_smallest_counts,
)
from hellingerpm.robust.m_scale import MIN_SCALE, S_TUNING, compute_m_scale

# Loss functions of a standardized residual.
BISQUARE, HUBER, ABSOLUTE = 0, 1, 2
# Scale update before each step. The trimmed methods keep only the smallest residuals; their
# criterion is the total loss of those, or their maximum.
FIXED_SCALE, M_SCALE, MAD_SCALE, TRIMMED_SUM, TRIMMED_MAXIMUM = range(5)


class IRLSConfig(NamedTuple):
    """A loss function, its tuning constant and the scale update.

    An order-statistic scale is the `fraction` quantile of the absolute residuals. Huber's loss with
    infinite `tuning` is the squared loss. With `maximal_breakdown`, the M-scale tolerates one more
    outlier when n - p is even.
    """

    loss: int
    tuning: float
    scale_method: int
    fraction: float | None = None
    maximal_breakdown: bool = False


S_ESTIMATOR_CONFIG = IRLSConfig(BISQUARE, S_TUNING, M_SCALE)


class IRLSResult(NamedTuple):
    """Results for a batch. `criterion` is the total loss (fixed scale, LTS) or the scale."""

    beta: Array
    scale: Array
    criterion: Array
    n_iter: Array
    converged: Array


@jit
def compute_loss_and_weight(loss: int, tuning: float, standardized: float) -> tuple[float, float]:
    """Return ρ(z) and the weight ψ(z) / z of a standardized residual z."""
    magnitude = abs(standardized)
    if loss == ABSOLUTE:
        return magnitude, 1.0 / magnitude
    if loss == HUBER:
        return (
            (magnitude * magnitude / 2, 1.0)
            if magnitude <= tuning
            else (tuning * (magnitude - tuning / 2), tuning / magnitude)
        )
    complement = 1.0 - (magnitude / tuning) ** 2 if magnitude < tuning else 0.0
    return tuning * tuning / 6 * (
        1.0 - complement * complement * complement
    ), complement * complement


def run_irls(
    columns: Array,
    y: Array,
    counts: Array,
    beta: Array,
    scale: Array | float,
    config: IRLSConfig,
    max_iter: int,
    tol: float = 1e-3,
    design: WideDesign | None = None,
) -> IRLSResult:
    """Refine a batch of fits by iteratively reweighted least squares.

    Parameters
    ----------
    columns
        The design, of shape (columns, rows). Or a stack of narrow designs, whose first axis is
        also that of `y`, `beta`, `scale` and the results.
    y, counts
        Shape (batch, rows), or (rows,) if the batch shares them.
    beta
        Initial coefficients, of shape (batch, columns).
    scale
        The fixed or initial scale of each fit.
    tol
        Convergence threshold on the root mean square change in fitted values, divided by the scale.
    design
        The `WideDesign` of `columns`, to share its preconditioner between calls.
    """
    (column_count, row_count), batch_shape = columns.shape[-2:], beta.shape[:-1]
    scales, config = np.empty(batch_shape), config._replace(tuning=float(config.tuning))
    scales[:] = scale
    y, counts = y.reshape(-1, row_count), counts.reshape(-1, row_count)
    if column_count < MIN_WIDE_COLUMN_COUNT:
        betas, *fields = _iterate_batch(
            columns.reshape(-1, column_count, row_count), y, counts,
            beta.reshape(-1, column_count).copy(), scales.ravel(), *config, max_iter, tol,
        )  # fmt: skip
        return IRLSResult(betas.reshape(beta.shape), *(f.reshape(batch_shape) for f in fields))
    design = design or WideDesign(columns, counts.mean(axis=0))
    with np.errstate(all="ignore"):
        return _iterate_wide_batch(design, y, counts, beta.copy(), scales, config, max_iter, tol)


@jit
def update_weights(
    residuals: Array,
    counts: Array,
    observation_count: float,
    weights: Array,
    workspace: Array,
    scale: float,
    column_count: int,
    loss: int,
    tuning: float,
    scale_method: int,
    fraction: float | None,
    maximal_breakdown: bool,
    tol: float,
    is_final: bool,
) -> tuple[float, float]:
    """Return the new scale and the criterion. Write `weights`, and multiply `residuals` by them."""
    if scale_method == M_SCALE:
        degrees_of_freedom = observation_count - column_count
        target = degrees_of_freedom // 2 + 0.5 if maximal_breakdown else degrees_of_freedom / 2
        # Only the final scale is reported, so earlier ones use a loose tolerance.
        scale = compute_m_scale(residuals, counts, target, scale, np.sqrt(tol) if is_final else 0.3)
    active_counts = counts
    # Numba prunes this branch at compile time if `fraction` is None.
    if fraction is not None:
        rank = fraction * observation_count
        scale = compute_absolute_order_statistic(
            residuals, counts, rank, scale_method == MAD_SCALE, workspace
        )
        if scale_method == MAD_SCALE:
            scale /= NORMAL_MAD
        else:
            active_counts = workspace[0]
            fill_smallest_counts(residuals, counts, rank, scale, active_counts)
        scale = max(scale, MIN_SCALE)
    uses_total_loss = (scale_method == FIXED_SCALE) | (scale_method == TRIMMED_SUM)
    total_loss = 0.0
    if not is_final or uses_total_loss:
        for row in range(residuals.size):
            value, weight = compute_loss_and_weight(loss, tuning, residuals[row] / scale)
            total_loss += active_counts[row] * value
            weights[row] = active_counts[row] * weight
            residuals[row] = weights[row] * residuals[row] if weights[row] > 0 else 0.0
    total_loss *= scale * scale if scale_method == TRIMMED_SUM else 1.0
    return scale, total_loss if uses_total_loss else scale


def _iterate_wide_batch(
    design: WideDesign,
    responses: Array,
    counts: Array,
    betas: Array,
    scales: Array,
    config: IRLSConfig,
    max_iter: int,
    tol: float,
) -> IRLSResult:
    """Advance all fits together by matrix products, between which an interrupt can arrive."""
    columns, batch_size = design.columns, len(betas)
    responses = np.broadcast_to(responses, (batch_size, columns.shape[1]))
    observation_counts = np.broadcast_to(counts.sum(axis=1), batch_size)
    criteria, n_iter = np.empty(batch_size), np.empty(batch_size)
    converged, workspace = np.zeros(batch_size, dtype=bool), np.empty((2, columns.shape[1]))
    active = np.arange(batch_size)
    for iteration in range(max_iter + 1):
        residuals = responses[active] - betas[active] @ columns
        weights, is_final = np.empty(residuals.shape), converged[active] | (iteration == max_iter)
        for k, index in enumerate(active):
            scales[index], criteria[index] = update_weights(
                residuals[k], counts[index % len(counts)], observation_counts[index], weights[k],
                workspace, scales[index], len(columns), *config, tol, is_final[k],
            )  # fmt: skip
        n_iter[active], active = iteration, active[~is_final]
        if not active.size:
            break
        gradients = residuals[~is_final] @ columns.T
        steps = design.solve(weights[~is_final], gradients)
        betas[active] += steps
        thresholds = observation_counts[active] * np.maximum(tol * scales[active], MIN_SCALE) ** 2
        converged[active] = np.vecdot(steps, gradients) <= thresholds
    return IRLSResult(betas, scales, criteria, n_iter, converged)


@jit
def _iterate_batch(
    designs: Array,
    responses: Array,
    batch_counts: Array,
    betas: Array,
    scales: Array,
    loss: int,
    tuning: float,
    scale_method: int,
    fraction: float | None,
    maximal_breakdown: bool,
    max_iter: int,
    tol: float,
) -> tuple[Array, Array, Array, Array, Array]:
    (_, column_count, row_count), batch_size = designs.shape, len(betas)
    criteria, n_iter, converged = (
        np.empty(batch_size),
        np.empty(batch_size),
        np.empty(batch_size, np.bool_),
    )
    residuals, weights, scratch = np.empty(row_count), np.empty(row_count), np.empty(512)
    gram, gradient, step = (
        np.empty((column_count, column_count)),
        np.empty(column_count),
        np.empty(column_count),
    )
    previous_step = np.empty(column_count)
    workspace = np.empty((2, row_count))
    for batch_index in range(batch_size):
        columns = designs[batch_index * len(designs) // batch_size]
        y = responses[batch_index * len(responses) // batch_size]
        counts = batch_counts[batch_index * len(batch_counts) // batch_size]
        beta, scale = betas[batch_index], scales[batch_index]
        observation_count = 0.0
        for row in range(row_count):
            observation_count += counts[row]
        is_converged, reuse_gram, full_rank, squared_step_norm, ratio = (
            False,
            False,
            False,
            0.0,
            0.0,
        )
        for iteration in range(max_iter + 1):
            fill_residuals(columns, y, beta, residuals)
            is_final = is_converged or iteration == max_iter
            scale, criteria[batch_index] = update_weights(
                residuals, counts, observation_count, weights, workspace, scale, column_count, loss,
                tuning, scale_method, fraction, maximal_breakdown, tol, is_final,
            )  # fmt: skip
            if is_final:
                scales[batch_index], n_iter[batch_index] = scale, iteration
                converged[batch_index] = is_converged
                break
            for j in range(column_count):
                gradient[j] = dot(columns[j], residuals)
            # The gradient is exact, so the previous factorization is reused while the step norm
            # decreases.
            for refactorize in range(0 if reuse_gram else 1, 2):
                if refactorize:
                    fill_gram(columns, weights, gram, scratch)
                    full_rank = factorize_cholesky(gram) == column_count
                for j in range(column_count):
                    step[j] = gradient[j]
                solve_cholesky(gram, step)
                if refactorize or dot(step, gradient) < squared_step_norm:
                    break
            # Aitken extrapolation of linearly converging steps, which is safe for Huber's convex
            # loss.
            previous_ratio, ratio = (
                ratio,
                dot(previous_step, gradient) / squared_step_norm if squared_step_norm > 0 else 0.0,
            )
            extrapolate = (
                loss == HUBER
                and 0.2 < ratio < 1.0
                and abs(ratio - previous_ratio) < 0.1 * (1 - ratio)
            )
            for j in range(column_count):
                beta[j] += step[j] * (min(1 / (1 - ratio), 10.0) if extrapolate else 1.0)
                previous_step[j] = 0.0 if extrapolate else step[j]
            squared_step_norm = dot(step, gradient)
            reuse_gram = (
                full_rank
                and column_count >= 8
                and squared_step_norm < observation_count * (0.1 * scale) ** 2
            )
            is_converged = squared_step_norm <= observation_count * max(tol * scale, MIN_SCALE) ** 2
    return betas, scales, criteria, n_iter, converged
