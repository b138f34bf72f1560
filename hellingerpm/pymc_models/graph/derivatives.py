"""Directional derivatives of PyTensor graphs."""

from collections.abc import Sequence

import pytensor.tensor as pt
from pytensor.gradient import NullTypeGradError, pullback
from pytensor.graph import ancestors, graph_replace
from pytensor.tensor import TensorVariable


def build_pushforward(
    output: TensorVariable, values: Sequence[TensorVariable], tangents: Sequence[TensorVariable]
) -> TensorVariable:
    """Return the Jacobian-vector product of `output` and `tangents`, by two pullbacks.

    If an operation lacks either pullback, it is a central difference.
    """
    inputs = set(ancestors([output]))
    pairs = [(v, tangent) for v, tangent in zip(values, tangents) if v in inputs]
    if not pairs:
        return pt.zeros_like(output)
    values, tangents = map(list, zip(*pairs))
    cotangent = output.zeros_like(dtype="float64")
    try:
        gradients = pullback(output, values, cotangent, disconnected_inputs="ignore")
        # PyTensor's pushforward omits these copies, and drops a gradient built on another one.
        copies = [gradient.copy() for gradient in gradients]
        return pullback(copies, cotangent, tangents, disconnected_inputs="ignore")
    except NullTypeGradError, NotImplementedError:
        return _build_central_difference(output, values, tangents)


def _build_central_difference(
    output: TensorVariable, values: Sequence[TensorVariable], tangents: Sequence[TensorVariable]
) -> TensorVariable:
    """Return a directional difference in which no coordinate changes by over 1e-5 of its size."""
    ratios = [pt.abs(pt.nan_to_num(t)) / (pt.abs(v) + 1e-2) for v, t in zip(values, tangents)]
    step = 1e-5 / (pt.stack([ratio.max() for ratio in ratios]).max() + 1e-30)
    before, after = (
        graph_replace(output, {v: v + sign * step * t for v, t in zip(values, tangents)})
        for sign in (-1, 1)
    )
    return (after - before) / (2 * step)
