"""A rewrite that keeps gradients finite where a graph takes exact limits, as at a dose of zero."""

from collections.abc import Mapping

import numpy as np
import pytensor.scalar as ps
import pytensor.tensor as pt
from pytensor.graph import Apply
from pytensor.graph.traversal import toposort
from pytensor.tensor import TensorVariable
from pytensor.tensor.elemwise import Elemwise

from hellingerpm.numerics.compilation import Array
from hellingerpm.pymc_models.graph.interpreter import Interpreter
from hellingerpm.pymc_models.graph.structure import get_distribution_parameters

# Operations whose derivative is infinite where an input is 0, with the index of that input.
_SINGULAR_INPUTS = {ps.Pow: 0, ps.Sqrt: 0, ps.Log: 0, ps.Log2: 0, ps.Log10: 0, ps.TrueDiv: 1}


def guard_saturated_entries(
    variable: TensorVariable, point: Mapping[TensorVariable, Array]
) -> TensorVariable:
    """Return the random `variable` with a zero gradient through its saturated entries.

    An entry of an elementwise operation is saturated if its value is 0 or infinite because an
    input is infinite or at a singularity. The chain rule gives ``0 * inf`` there. Values are
    unchanged, and only the operations that have such an entry at `point` are rewritten.
    """
    parameters = [parameter for parameter, _ in get_distribution_parameters(variable)]
    dependent, masks = set(point), {}
    for node in toposort(parameters, blockers=list(point)):
        if dependent.intersection(node.inputs):
            dependent.update(node.outputs)
            is_arithmetic = isinstance(node.op, Elemwise) and node.op != pt.switch
            if is_arithmetic and [output.dtype for output in node.outputs] == ["float64"]:
                masks[node] = _build_saturation_mask(node)
    values = Interpreter(list(point), list(masks.values()))(*point.values())
    saturated = {node for node, mask in zip(masks, values) if mask.any()}
    if not saturated:
        return variable
    replacements: dict[TensorVariable, TensorVariable] = {}
    for node in toposort([variable], blockers=list(point)):
        if node in saturated or replacements.keys() & node.inputs:
            copy = node.clone_with_new_inputs([replacements.get(old, old) for old in node.inputs])
            outputs = [_build_guarded_output(copy)] if node in saturated else copy.outputs
            replacements.update(zip(node.outputs, outputs))
    return replacements[variable]


def _build_saturation_mask(node: Apply) -> TensorVariable:
    index, (output,) = _SINGULAR_INPUTS.get(type(node.op.scalar_op)), node.outputs
    is_singular = pt.as_tensor(np.False_) if index is None else pt.eq(node.inputs[index], 0)
    for operand in node.inputs:
        is_singular |= pt.isinf(operand)
    return is_singular & (pt.eq(output, 0) | pt.isinf(output))


def _build_guarded_output(node: Apply) -> TensorVariable:
    """Return the node's output, which depends on a saturated entry's inputs by comparisons only."""
    mask, (output,) = _build_saturation_mask(node), node.outputs
    limit = pt.switch(output > 0, np.inf, pt.switch(output < 0, -np.inf, 0.0))
    return pt.switch(
        mask, limit, node.op(*(pt.switch(mask, 1, operand) for operand in node.inputs))
    )
