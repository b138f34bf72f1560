"""PyTensor's operations as functions of NumPy arrays."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import numpy as np
import pytensor.scalar as ps
from pytensor.conditional.op import IfElse
from pytensor.graph import Apply
from pytensor.graph.utils import MethodNotDefined
from pytensor.scalar import math as special
from pytensor.tensor.basic import ARange
from pytensor.tensor.blockwise import Blockwise
from pytensor.tensor.elemwise import DimShuffle, Elemwise
from pytensor.tensor.linalg.solvers.triangular import SolveTriangular
from pytensor.tensor.random.basic import CategoricalRV
from pytensor.tensor.random.op import RandomVariable
from pytensor.tensor.type import DenseTensorType
from pytensor.tensor.utils import import_func_from_string
from scipy.special import polygamma

from hellingerpm.numerics.compilation import Array, build_function

type NodeFunction = Callable[..., list[Any]]

# Above this order, a loop over LAPACK's triangular solver is faster than batched substitution.
_MAX_SUBSTITUTION_ORDER = 12


def broadcast_like(template: Array, value: Array) -> Array:
    """Return a copy of `value`, broadcast against `template`."""
    result = np.empty(np.broadcast(template, value).shape, value.dtype)
    result[...] = value
    return result


def _compute_log1mexp(x: Array) -> Array:
    return np.where(x < -0.693, np.log1p(-np.exp(x)), np.log(-np.expm1(x)))


def _clip_values(x: Array, low: Array, high: Array) -> Array:
    """Clip as PyTensor does: where the bounds cross, `low` applies first."""
    return np.where(x < low, low, np.where(x > high, high, x))


# PyTensor's Python implementations of these loop over the elements.
_ARRAY_FUNCTIONS: dict[type, Callable[..., Array]] = {
    ps.Add: np.add,
    ps.Mul: np.multiply,
    ps.Second: broadcast_like,
    ps.Cast: np.asarray,
    ps.Identity: np.asarray,
    ps.Clip: _clip_values,
    special.Softplus: partial(np.logaddexp, 0.0),
    special.Log1mexp: _compute_log1mexp,
    special.TriGamma: partial(polygamma, 1),
}


def get_array_function(node: Apply) -> Callable[..., Array] | None:
    """Return the NumPy or SciPy function of an `Elemwise` node, or None if it has none."""
    scalar_op = node.op.scalar_op
    if type(scalar_op) in _ARRAY_FUNCTIONS:
        return _ARRAY_FUNCTIONS[type(scalar_op)]
    spec = getattr(scalar_op, "nfunc_spec", None)
    return import_func_from_string(spec[0]) if spec and spec[1:] == (len(node.inputs), 1) else None


def build_dimshuffle_function(op: DimShuffle) -> Callable[[Array], Array]:
    """Return a function that transposes, inserts and drops axes as `op` does."""
    order = [*op.shuffle, *op.drop]
    index = (*(None if axis == "x" else slice(None) for axis in op.new_order), *[0] * len(op.drop))
    return lambda array: np.asarray(array).transpose(order)[index]


def build_node_function(node: Apply) -> NodeFunction:
    """Return a function from the inputs of any node to the list of its outputs."""
    if isinstance(node.op, RandomVariable):
        return partial(_draw_variates, node.op)
    if isinstance(getattr(node.op, "core_op", node.op), IfElse):
        return _select_branches
    node = node.clone()
    if isinstance(node.op, Blockwise | Elemwise):
        node.op.prepare_node(node, None, None, "py")
    is_dense = [isinstance(variable.type, DenseTensorType) for variable in node.inputs]

    @cache
    def compile_node() -> NodeFunction:
        inputs = [variable.type() for variable in node.inputs]
        return build_function(inputs, node.clone_with_new_inputs(inputs).outputs, "NUMBA")

    def perform_node(*values: Any) -> list[Any]:
        storage: list[list[Any]] = [[None] for _ in node.outputs]
        arrays = [np.asarray(v) if dense else v for v, dense in zip(values, is_dense)]
        try:
            node.op.perform(node, arrays, storage)
        except NotImplementedError, MethodNotDefined:
            return compile_node()(*arrays)
        return [cell[0] for cell in storage]

    # Blockwise loops over the batch in Python, so its most frequent operations are vectorized.
    core_op = getattr(node.op, "core_op", None)
    if isinstance(core_op, SolveTriangular):
        return partial(_solve_triangular_batch, core_op, perform_node)
    if isinstance(core_op, ARange):
        return partial(_compute_range_batch, perform_node)
    return perform_node


def _select_branches(condition: Array, *branches: Array) -> list[Array]:
    """Evaluate an `IfElse`, whose condition has the batch axes only."""
    pairs = zip(branches, branches[len(branches) // 2 :])
    if np.size(condition) == 1:
        return [first if condition else second for first, second in pairs]
    return [np.where(np.transpose(condition), first.T, second.T).T for first, second in pairs]


def _draw_variates(
    op: RandomVariable, rng: np.random.Generator, size: Any, *parameters: Any
) -> list[Any]:
    """Draw from `rng` in place; `RandomVariable.perform` would copy it first."""
    size = None if size is None else tuple(size)
    if isinstance(op, CategoricalRV):
        (probabilities,) = parameters
        uniforms = np.asarray(rng.random(probabilities.shape[:-1] if size is None else size))
        draws = (probabilities.cumsum(axis=-1)[..., :-1] < uniforms[..., None]).sum(axis=-1)
    else:
        draws = op.rng_fn(rng, *map(np.asarray, parameters), size)
    return [rng, np.asarray(draws, op.dtype)]


def _solve_triangular_batch(
    op: SolveTriangular, perform_node: NodeFunction, a: Array, b: Array
) -> list[Array]:
    """Solve ``a @ x = b`` by forward or back substitution, vectorized over the batch."""
    order = a.shape[-1]
    if order > _MAX_SUBSTITUTION_ORDER or op.unit_diagonal:
        return perform_node(a, b)
    b = b[..., None] if op.b_ndim == 1 else b
    x = np.zeros(np.broadcast_shapes(a.shape[:-2], b.shape[:-2]) + b.shape[-2:])
    for k in range(order) if op.lower else reversed(range(order)):
        solved = slice(k) if op.lower else slice(k + 1, order)
        remainder = b[..., k, :] - np.vecmat(a[..., k, solved], x[..., solved, :])
        x[..., k, :] = remainder / a[..., k, k, None]
    return [x[..., 0] if op.b_ndim == 1 else x]


def _compute_range_batch(perform_node: NodeFunction, *limits: Array) -> list[Array]:
    """Return a batch of ranges; one range is broadcast if all `limits` are constant."""
    if any(np.ptp(limit) for limit in limits):
        return perform_node(*limits)
    (first,) = perform_node(*(limit[(slice(1),) * limit.ndim] for limit in limits))
    return [np.broadcast_to(first, (*np.broadcast(*limits).shape, first.shape[-1]))]
