"""A model's log density and gradient, compiled once for all data and priors of one structure."""

from collections import deque
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
import pytensor.tensor as pt
from pytensor.compile import SharedVariable
from pytensor.graph import clone_replace, graph_inputs, rewrite_graph
from pytensor.graph.basic import equal_computations
from pytensor.tensor import TensorConstant, TensorVariable

from hellingerpm.numerics.compilation import Array, Kernel, compile_kernel


class _CacheEntry(NamedTuple):
    inputs: list[TensorVariable]
    logp: TensorVariable
    kernel: Kernel


_KERNEL_CACHE: deque[_CacheEntry] = deque(maxlen=16)


def compile_density(
    logp: TensorVariable, theta: TensorVariable, input_values: Mapping[TensorVariable, Array]
) -> Callable[[Array], Any]:
    """Return a function of the vector `theta` that returns `logp` and its gradient.

    `input_values` are bound after the graph rewrites, which would fold special values such as 0.
    """
    shared = [v for v in graph_inputs([logp]) if isinstance(v, SharedVariable)]
    constants = {v: v.type.filter_variable(v.type.make_constant(v.get_value())) for v in shared}
    logp = rewrite_graph(
        clone_replace(logp, constants),
        include=("canonicalize", "stabilize", "local_check_parameter_to_ninf_switch"),
    )
    data = [leaf for leaf in graph_inputs([logp]) if _is_data(leaf)]
    data_inputs = [
        pt.tensor(dtype=leaf.dtype, shape=[1 if is_one else None for is_one in leaf.broadcastable])
        for leaf in data
    ]
    logp = clone_replace(logp, dict(zip(data, data_inputs)), rebuild_strict=False)
    kernel = _get_kernel([theta, *input_values, *data_inputs], logp)
    values = [*input_values.values(), *(leaf.data for leaf in data)]
    arrays = [np.array(value, order="C") for value in values]
    return lambda point: kernel(point, *arrays)


def _is_data(leaf: Any) -> bool:
    """Return whether `leaf` is a constant other than a scalar multiple of 0.5, like an exponent."""
    if not isinstance(leaf, TensorConstant):
        return False
    return leaf.data.size > 1 or bool((np.nan_to_num(leaf.data, posinf=0, neginf=0) % 0.5).any())


def _get_kernel(inputs: list[TensorVariable], logp: TensorVariable) -> Kernel:
    types = [variable.type for variable in inputs]
    for entry in list(_KERNEL_CACHE):
        if [variable.type for variable in entry.inputs] == types and equal_computations(
            [logp], [entry.logp], inputs, entry.inputs
        ):
            return entry.kernel
    kernel = compile_kernel(inputs, [logp, pt.grad(logp, inputs[0])])
    _KERNEL_CACHE.append(_CacheEntry(inputs, logp, kernel))
    return kernel
