"""Evaluation of PyTensor graphs with NumPy, without compilation.

A user's model is fitted a few times at most, so compiling it would take longer than the fits.
Evaluating batches of points amortizes the interpreter's overhead.
"""

from collections.abc import Callable, Hashable, Sequence
from functools import partial, reduce
from operator import itemgetter
from threading import Lock, RLock
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pymc.pytensorf import find_rng_nodes
from pytensor.compile import SharedVariable
from pytensor.compile.builders import OpFromGraph
from pytensor.graph import Apply, Constant, FunctionGraph, Variable, clone_replace, vectorize_graph
from pytensor.graph.rewriting.basic import dfs_rewriter, node_rewriter
from pytensor.graph.traversal import applys_between, toposort
from pytensor.tensor import TensorVariable
from pytensor.tensor.elemwise import DimShuffle, Elemwise
from pytensor.tensor.math import Sum
from pytensor.tensor.random.op import RNGConsumerOp

from hellingerpm.numerics.compilation import Array, remove_parameter_checks
from hellingerpm.pymc_models.graph.operations import (
    broadcast_like,
    build_dimshuffle_function,
    build_node_function,
    get_array_function,
)

# Each input with the lengths of its batch axes: 1, or None for any length.
type BatchedInputs = list[tuple[TensorVariable, tuple[int | None, ...]]]

# The content of a slot whose value depends on the inputs.
_RUNTIME_VALUE: Any = object()
# PyTensor's rewrites enter `warnings.catch_warnings`. Two threads that overlap there leave an
# ignore filter in the process, so they take turns.
REWRITE_LOCK = RLock()


class Interpreter:
    """A graph as a list of NumPy calls on numbered slots.

    It folds constants, merges common subexpressions and frees each slot after its last use.

    Parameters
    ----------
    is_derivative
        If true, ``0 * inf`` and ``0 / 0`` are 0. The chain rule produces these terms at a dose of
        zero or an infinite bound, where the derivative exists.
    """

    def __init__(
        self, inputs: Sequence[Any], outputs: Sequence[TensorVariable], is_derivative: bool = False
    ) -> None:
        self.is_derivative, self.input_count = is_derivative, len(inputs)
        self.values: list[Any] = [_RUNTIME_VALUE] * len(inputs)
        self._slots: dict[Hashable, int] = {variable: k for k, variable in enumerate(inputs)}
        self._calls: dict[int, tuple[Callable[..., Any], tuple[int, ...]]] = {}
        self.output_slots = self._add_graph(outputs)
        # Backward liveness analysis removes dead calls and finds the last use of each slot.
        live_slots, self.instructions = set(self.output_slots), []
        for slot, (function, arguments) in reversed(self._calls.items()):
            if slot in live_slots:
                self.instructions.append((slot, function, arguments, set(arguments) - live_slots))
                live_slots.update(arguments)
        self.instructions.reverse()
        self.values = [value if k in live_slots else None for k, value in enumerate(self.values)]
        del self._slots, self._calls
        # Some operations keep their arguments in shared storage.
        self.lock = Lock()

    def __call__(self, *inputs: Any) -> list[Array]:
        """Return the outputs, which may be views of the inputs or of constants."""
        values = [*inputs, *self.values[self.input_count :]]
        get_value = values.__getitem__
        invalid: Any = "raise" if self.is_derivative else "ignore"
        with self.lock, np.errstate(all="ignore", invalid=invalid):
            for slot, function, arguments, dead_slots in self.instructions:
                try:
                    values[slot] = function(*map(get_value, arguments))
                except FloatingPointError:
                    values[slot] = self._call_guarded(function, *map(get_value, arguments))
                for dead_slot in dead_slots:
                    values[dead_slot] = None
        return [np.asarray(values[slot]) for slot in self.output_slots]

    def _call_guarded(self, function: Callable[..., Any], *arrays: Any) -> Any:
        with np.errstate(all="ignore"):
            result = function(*arrays)
        if not self.is_derivative or function not in (np.multiply, np.divide):
            return result
        left, right = arrays
        is_new_nan = np.isnan(result) & ~np.isnan(left) & ~np.isnan(right)
        return np.where(is_new_nan & ((left == 0) | (right == 0)), 0.0, result)

    def _add_graph(self, outputs: Sequence[Variable]) -> list[int]:
        """Add the calls that compute `outputs`, and return their slots."""
        computed = [key for key in self._slots if isinstance(key, Variable)]
        for node in toposort(outputs, blockers=computed):
            if isinstance(node.op, OpFromGraph):
                slots = self._add_graph(node.op.fgraph.bind(node.inputs))
            else:
                slots = self._add_node(node, [self._get_slot(v) for v in node.inputs])
            for variable, slot in zip(node.outputs, slots):
                self._slots.setdefault(variable, slot)
        return [self._get_slot(variable) for variable in outputs]

    def _get_slot(self, variable: Variable) -> int:
        if variable not in self._slots:
            if not isinstance(variable, Constant | SharedVariable):
                raise ValueError(f"The model's graph needs a value for {variable}.")
            value = variable.data if isinstance(variable, Constant) else variable.get_value()
            self._slots[variable] = self._add_constant(value)
        return self._slots[variable]

    def _add_constant(self, value: Any) -> int:
        is_scalar = isinstance(value, np.ndarray | np.generic) and value.size == 1
        key = (value.dtype, value.shape, value.tobytes()) if is_scalar else object()
        if key not in self._slots:
            self._slots[key] = len(self.values)
            self.values.append(value)
        return self._slots[key]

    def _add_call(
        self, key: Hashable, function: Callable[..., Any], *arguments: int, is_random: bool = False
    ) -> int:
        """Return the slot of a result. Calls with equal `key` and `arguments` share it."""
        if (key, arguments) not in self._slots:
            values = [self.values[slot] for slot in arguments]
            if is_random or any(value is _RUNTIME_VALUE for value in values):
                slot = len(self.values)
                self._calls[slot] = function, arguments
                self.values.append(_RUNTIME_VALUE)
            else:
                slot = self._add_constant(self._call_guarded(function, *values))
            self._slots[key, arguments] = slot
        return self._slots[key, arguments]

    def _add_node(self, node: Apply, arguments: list[int]) -> list[int]:
        op = node.op
        if isinstance(op, Elemwise) and (function := get_array_function(node)):
            return [self._add_elementwise(node, function, arguments)]
        if isinstance(op, DimShuffle):
            return [self._add_call(op, build_dimshuffle_function(op), *arguments)]
        if isinstance(op, Sum):
            summation = partial(np.add.reduce, axis=op.axis, dtype=node.outputs[0].dtype)
            return [self._add_call(op, summation, *arguments)]
        is_random = isinstance(op, RNGConsumerOp)
        slot = self._add_call(op, build_node_function(node), *arguments, is_random=is_random)
        return [self._add_call(k, itemgetter(k), slot) for k in range(len(node.outputs))]

    def _add_elementwise(
        self, node: Apply, function: Callable[..., Any], arguments: list[int]
    ) -> int:
        output = node.outputs[0]
        add_cast = partial(self._add_call, output.dtype, partial(np.asarray, dtype=output.dtype))
        add_call = partial(self._add_call, function, function)
        if not output.dtype.startswith("float"):
            if function in (np.add, np.multiply):
                return reduce(add_call, map(add_cast, arguments))
            return add_cast(add_call(*arguments))
        # Without a cast, NumPy computes the logarithm of an int8 in half precision.
        uncast_count = int(function in (np.where, broadcast_like))
        arguments[uncast_count:] = [
            slot if variable.dtype == output.dtype else add_cast(slot)
            for variable, slot in zip(node.inputs[uncast_count:], arguments[uncast_count:])
        ]
        if function is broadcast_like and node.inputs[1].broadcastable == output.broadcastable:
            return arguments[1]
        if function in (np.add, np.multiply):
            # The smallest operands come first and, among them, the constants, which then fold.
            ranks = {slot: -sum(v.broadcastable) for slot, v in zip(arguments, node.inputs)}
            arguments.sort(key=lambda slot: (ranks[slot], self.values[slot] is _RUNTIME_VALUE))
            return reduce(add_call, arguments)
        exponent = self.values[arguments[-1]] if function is np.power else _RUNTIME_VALUE
        if exponent is not _RUNTIME_VALUE and exponent.size == 1 and exponent.item() in (1, 2):
            base = arguments[0]
            return base if exponent.item() == 1 else self._add_call(np.square, np.square, base)
        return add_call(*arguments)


@dfs_rewriter
@node_rewriter([OpFromGraph])
def _inline_nested_graphs(graph: FunctionGraph, node: Apply) -> list[TensorVariable]:
    """Inline an `OpFromGraph`, which PyTensor would compile in order to vectorize it."""
    return node.op.fgraph.bind(node.inputs)


def evaluate_constant(output: TensorVariable) -> Array:
    """Return the value of a graph that has no inputs but constants and shared variables."""
    return Interpreter([], [output])()[0]


def stabilize_graphs(outputs: Sequence[TensorVariable]) -> list[TensorVariable]:
    """Return copies of `outputs` in numerically stable form, without parameter checks."""
    with REWRITE_LOCK:
        return list(remove_parameter_checks(clone_replace(list(outputs))))


def build_batched_function(
    inputs: BatchedInputs, outputs: Sequence[TensorVariable], is_derivative: bool = False
) -> Interpreter:
    """Return `outputs` as a function of `inputs`, vectorized over their leading batch axes."""
    batched = {v: pt.tensor(dtype=v.dtype, shape=(*axes, *v.type.shape)) for v, axes in inputs}
    if any(isinstance(node.op, OpFromGraph) for node in applys_between([], outputs)):
        graph = FunctionGraph(outputs=clone_replace(list(outputs)), clone=False)
        _inline_nested_graphs.rewrite(graph)
        outputs = graph.outputs
    # Every output gets all batch axes, even if it depends on only some inputs.
    batch_ndim = max(len(axes) for _, axes in inputs)
    padded = [
        pt.atleast_Nd(vectorized, n=output.ndim + batch_ndim)
        for output, vectorized in zip(outputs, vectorize_graph(list(outputs), batched))
    ]
    return Interpreter(list(batched.values()), padded, is_derivative)


def build_sampler(
    outputs: Sequence[TensorVariable], inputs: Sequence[TensorVariable] = ()
) -> Callable[..., list[Array]]:
    """Return a function of a NumPy generator and `inputs` that draws from a random graph."""
    generators = find_rng_nodes(list(outputs))
    interpreter = Interpreter([*generators, *inputs], outputs)
    return lambda rng, *arrays: interpreter(*rng.spawn(len(generators)), *arrays)
