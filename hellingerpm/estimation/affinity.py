"""The Hellinger affinity and its pseudo-likelihoods, as PyTensor graphs.

The affinity is ``A = sum_k a_k * exp(logp_k / 2)`` over fixed nodes ``k``. PyMC models use the
graphs directly, and the optimizer uses kernels compiled from them.
"""

from collections.abc import Sequence
from functools import cache

import numpy as np
import pytensor.tensor as pt
from pytensor.tensor import TensorVariable

from hellingerpm.numerics.compilation import Array, Kernel, compile_elementwise, compile_kernel

# The weight of the trial density in the pooled mixture. It bounds each term, and with this value
# POOLED_SCALE * sum(terms) matches the weighted log-likelihood to second order.
TRIAL_FRACTION = 1 / 3
POOLED_SCALE = 3.0
# Beyond this log density ratio a pooled term is negligible; the cap prevents overflow.
_MAX_LOG_RATIO = 300.0
# Added to the data's mass in each bin, so that the density ratio is finite in empty bins.
_MIN_DATA_MASS = 1e-12


def build_affinity_terms(coefficient: TensorVariable, logp: TensorVariable) -> TensorVariable:
    """Return ``coefficient * exp(logp / 2)``, the affinity's term at each node."""
    return coefficient * pt.exp(logp / 2)


def build_pooled_terms(
    weight: TensorVariable, logp: TensorVariable, reference_logp: TensorVariable
) -> TensorVariable:
    """Return ``weight * sqrt(f / m)``, where m mixes the trial density f with the reference."""
    density_ratio = pt.exp(pt.minimum(reference_logp - logp, _MAX_LOG_RATIO))
    return build_affinity_terms(
        weight, -pt.log(TRIAL_FRACTION + (1 - TRIAL_FRACTION) * density_ratio)
    )


def compute_marginal_log_likelihood(
    affinity: TensorVariable, observation_count: TensorVariable
) -> TensorVariable:
    """Return ``2 n A**2``, whose curvature is that of the uncontaminated rows' log-likelihood."""
    return 2 * observation_count * affinity**2


def compute_pointwise_coefficient(scale: Array) -> Array:
    """Return the coefficient that makes a term 1 at a zero residual, under ``N(0, scale**2)``."""
    return (2 * np.pi * scale**2) ** 0.25


def compute_pointwise_multiplier(relative_bandwidth: Array | float) -> Array | float:
    """Return the factor that makes the pointwise terms' curvature equal their score variance."""
    variance_factor = 2 * (1 + relative_bandwidth**2)
    return variance_factor * ((variance_factor + 2) / (variance_factor + 1)) ** 1.5


@cache
def _compile_affinity_kernel() -> Kernel:
    coefficient, logp = pt.dscalars("coefficient", "logp")
    term = build_affinity_terms(coefficient, logp)
    return compile_elementwise(
        {coefficient: pt.dmatrix(), logp: pt.dmatrix()}, [term, pt.grad(term, logp)]
    )


def evaluate_affinity(coefficient: Array, logp: Array) -> tuple[Array, Array]:
    """Return the terms and their derivatives with respect to `logp`, of shape (batch, nodes)."""
    terms, derivatives = _compile_affinity_kernel()(coefficient, logp)
    return terms, derivatives


@cache
def _compile_pooled_table_kernel() -> Kernel:
    data, model, central_counts = pt.dmatrices("data", "model", "central_counts")
    # Both derivatives are taken at a zero change in a log density, so that the exponentials fold
    # to constants and the kernel has none.
    floored, log_change = data + _MIN_DATA_MASS, pt.zeros_like(data)
    terms = build_affinity_terms(pt.sqrt(model / floored), log_change)
    root_ratio = 2 * pt.grad(terms.sum(), log_change)
    weights = root_ratio * (1 / (central_counts * root_ratio).sum(axis=1, keepdims=True))
    pooled_terms = POOLED_SCALE * build_pooled_terms(weights, log_change, pt.zeros(()))
    step_weights = pt.grad(pooled_terms.sum(), log_change, consider_constant=[weights])
    return compile_kernel([data, model, central_counts], [step_weights, (data * terms).sum(axis=1)])


def evaluate_pooled_table(data: Array, model: Array, central_counts: Array) -> Sequence[Array]:
    """Return the step weight of a row in each bin, and the affinity of `data` and `model`.

    The affinity has one term ``sqrt(model / data)`` per observation. A term's derivative in the
    model's log density, divided by its sum weighted by `central_counts`, weights the pooled terms.
    The step weight is a pooled term's derivative in the row's log density, at the reference, so the
    gradient is ``sum(step_weight * score)``. Inputs have shape (batch, bins); `data` and `model`
    are probability masses.
    """
    return _compile_pooled_table_kernel()(data, model, central_counts)


@cache
def _compile_pooled_kernel() -> Kernel:
    weight, logp, reference = pt.dscalars("weight", "logp", "reference")
    increase = POOLED_SCALE * (build_pooled_terms(weight, logp, reference) - weight)
    # A row with zero weight may have a non-finite log density.
    increase = pt.switch(weight > 0, increase, 0.0)
    return compile_elementwise({v: pt.dmatrix() for v in (weight, logp, reference)}, [increase])


def compute_pooled_increase(weight: Array, logp: Array, reference_logp: Array) -> Array:
    """Return the pooled log pseudo-likelihood minus its value at `reference_logp`.

    At the reference its gradient is ``sum(weight * score)``. Inputs have shape (batch, rows).
    """
    return _compile_pooled_kernel()(weight, logp, reference_logp)[0].sum(axis=1)


def build_marginal_affinity(
    coefficient: TensorVariable, log_mass: TensorVariable, smoother: TensorVariable
) -> TensorVariable:
    """Return the affinity of the smoothed model, ``exp(log_mass) @ smoother``, with the data."""
    smoothed = pt.exp(log_mass) @ smoother + 1e-200
    return build_affinity_terms(coefficient, pt.log(smoothed)).sum(axis=-1)


@cache
def _compile_marginal_kernel() -> Kernel:
    inputs = pt.dmatrices("coefficient", "log_mass", "smoother")
    affinity = build_marginal_affinity(*inputs)
    return compile_kernel(inputs, [affinity, pt.grad(affinity.sum(), inputs[1])])


def evaluate_marginal(coefficient: Array, log_mass: Array, smoother: Array) -> tuple[Array, Array]:
    """Return each batch element's marginal affinity, and its gradient in `log_mass`."""
    affinity, derivatives = _compile_marginal_kernel()(coefficient, log_mass, smoother)
    return affinity, derivatives
