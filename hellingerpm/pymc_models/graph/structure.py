"""Copying, validation and dependency analysis of a PyMC model."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np
import pymc as pm
import pytensor.scalar as ps
from pymc.distributions.distribution import PartialObservedRV, support_point
from pymc.distributions.truncated import TruncatedRV
from pymc.initial_point import make_initial_point_expression
from pymc.logprob import conditional_logp
from pymc.logprob.transforms import IntervalTransform
from pymc.model.fgraph import ModelFreeRV, ModelObservedRV, model_from_fgraph
from pymc.variational.minibatch_rv import MinibatchRandomVariable
from pytensor.compile import SharedVariable
from pytensor.graph import Constant, ancestors, graph_inputs, graph_replace
from pytensor.graph.traversal import applys_between, toposort
from pytensor.tensor import TensorVariable
from pytensor.tensor.blockwise import Blockwise
from pytensor.tensor.einsum import Einsum
from pytensor.tensor.elemwise import Elemwise
from pytensor.tensor.math import Dot
from pytensor.tensor.random.op import RandomVariable, RNGConsumerOp
from pytensor.tensor.shape import Shape, Shape_i
from pytensor.tensor.subtensor import AdvancedSubtensor

from hellingerpm.inference.pymc_terms import get_original_transform
from hellingerpm.internals.pymc_api import build_model_graph, get_default_transform
from hellingerpm.numerics.compilation import Array

# Maps a variable's name, its distribution, and the copy's random variables by name.
type DistributionMapper = Callable[[str, TensorVariable, dict[str, TensorVariable]], TensorVariable]


def copy_model(
    model: pm.Model,
    map_distribution: DistributionMapper | None = None,
    excluded_potentials: Iterable[TensorVariable] = (),
) -> pm.Model:
    """Return a copy of `model` with its own data and no initial values.

    `map_distribution` returns the distribution of each observed or imputed variable in the copy.
    """
    graph = build_model_graph(model, set(excluded_potentials))
    nodes = [
        node for node in graph.toposort() if isinstance(node.op, ModelFreeRV | ModelObservedRV)
    ]
    named = {node.op.name: node.outputs[0] for node in nodes}
    for node in nodes:
        is_imputed = isinstance(node.op, ModelFreeRV) and node.op.name.endswith("_unobserved")
        if map_distribution is not None and (is_imputed or isinstance(node.op, ModelObservedRV)):
            distribution = map_distribution(node.op.name, node.inputs[0], named)
            graph.change_node_input(node, 0, distribution, import_missing=True)
    copy = model_from_fgraph(graph, mutate_fgraph=True)
    # The copy lists its variables in traversal order, which is not reproducible.
    order = {v.name: k for k, v in enumerate([*model.basic_RVs, *model.deterministics])}
    for variables in (copy.free_RVs, copy.observed_RVs, copy.deterministics):
        variables.sort(key=lambda variable: order[variable.name])
    return copy


def find_predictive_variables(model: pm.Model) -> list[TensorVariable]:
    """Return the free variables, such as imputed responses, on which no likelihood term depends.

    Omitting them from a fit marginalizes them exactly. Continuous root variables are not included.
    """
    likelihood_ancestors = set(ancestors([*model.observed_RVs, *model.potentials]))
    return [
        variable
        for variable in model.free_RVs
        if variable not in likelihood_ancestors
        and (find_free_parents(model, variable.owner.inputs) or "float" not in variable.dtype)
    ]


def check_model_supported(model: pm.Model, observed: Iterable[TensorVariable]) -> None:
    """Raise a ValueError that names the first variable which prevents a Hellinger fit."""
    for variable in model.basic_RVs:
        if not isinstance(variable, TensorVariable):
            raise ValueError(f"{variable.name!r} comes from pymc.dims, which is not supported.")
    predictive = find_predictive_variables(model)
    fitted = [variable for variable in model.free_RVs if variable not in predictive]
    for variable in predictive:
        transform = get_original_transform(model, variable)
        if isinstance(transform, IntervalTransform) and get_default_transform(variable) is None:
            raise ValueError(
                f"{variable.name!r} imputes censored values through an interval transform. Give "
                "them as observations of pm.Censored, which has the same posterior."
            )
    for variable in fitted:
        if not variable.dtype.startswith("float"):
            raise ValueError(
                f"{variable.name!r} is a discrete latent variable, so it has no gradient. "
                "Marginalize it, as pm.Mixture does."
            )
    for variable in observed:
        op = variable.owner.op
        if isinstance(op, MinibatchRandomVariable):
            raise ValueError(f"{variable.name!r} is a minibatch. Pass all of its data.")
        if isinstance(op, PartialObservedRV):
            raise ValueError(
                f"{variable.name!r} has missing values that PyMC cannot separate from the observed "
                "ones under this distribution. Drop those rows."
            )
        if getattr(op, "ndim_supp", 0):
            raise ValueError(
                f"The observations of {variable.name!r} depend on each other. The Hellinger "
                "likelihood needs a univariate distribution for each, given the parameters."
            )
    if not fitted:
        raise ValueError("The model has no free variables, so there is nothing to fit.")


def build_entry_logp(model: pm.Model, variable: TensorVariable, y: Any) -> TensorVariable:
    """Return the flattened log densities of `y`, conditional on the model's other variables."""
    placeholders = {other: other.type() for other in model.basic_RVs if other is not variable}
    conditional = graph_replace(variable, placeholders, strict=False)
    value = conditional.type()
    (logp,) = conditional_logp({conditional: value}, warn_rvs=False).values()
    replacements = {placeholder: other for other, placeholder in placeholders.items()}
    replacements[value] = value.type.filter_variable(y)
    return graph_replace(logp, replacements, strict=False).ravel()


def build_initial_point_graphs(
    model: pm.Model, strategies: Mapping[TensorVariable, Any], transformed: bool
) -> list[TensorVariable]:
    """Return a graph of each free variable's initial value.

    `strategies` are those of ``initval``. The default is the support point, or a draw from the
    prior where the distribution has none.
    """
    defaults = {v: "prior" for v in model.free_RVs if not _has_support_point(v)}
    return make_initial_point_expression(
        free_rvs=model.free_RVs,
        rvs_to_transforms=model.rvs_to_transforms if transformed else {},
        initval_strategies=defaults | dict(strategies),
        return_transformed=transformed,
    )


def _has_support_point(variable: TensorVariable) -> bool:
    try:
        support_point(variable)
    except NotImplementedError:
        return False
    return True


def is_elementwise(variable: TensorVariable) -> bool:
    """Return whether `variable` is a primitive distribution with scalar parameters."""
    op = variable.owner.op
    is_primitive = isinstance(op, RandomVariable | pm.Weibull.rv_type)
    return is_primitive and not any(op.ndims_params)


def get_distribution_parameters(variable: TensorVariable) -> list[tuple[TensorVariable, int]]:
    """Return the parameters of a distribution and its components, each with its core ndim."""
    node = variable.owner
    # TruncatedRV declares no signature. Its first two inputs are the generator and the size.
    parameters = node.inputs[2:] if isinstance(node.op, TruncatedRV) else node.op.dist_params(node)
    core_ndims = getattr(node.op, "ndims_params", None) or [0] * len(parameters)
    result = []
    for parameter, core_ndim in zip(parameters, core_ndims):
        # A named random variable is a free variable of the model, and no component.
        op = getattr(parameter.owner, "op", None)
        if isinstance(op, RNGConsumerOp) and parameter.name is None:
            result += [(p, ndim + core_ndim) for p, ndim in get_distribution_parameters(parameter)]
        elif isinstance(parameter, TensorVariable):
            result.append((parameter, core_ndim))
    return result


def find_random_parents(model: pm.Model, outputs: Iterable[TensorVariable]) -> set[TensorVariable]:
    """Return the free and observed variables on which `outputs` depend directly."""
    return set(ancestors(outputs, blockers=model.basic_RVs)) & set(model.basic_RVs)


def find_free_parents(model: pm.Model, outputs: Iterable[TensorVariable]) -> set[TensorVariable]:
    """Return the free variables on which `outputs` depend directly."""
    return find_random_parents(model, outputs) & set(model.free_RVs)


def find_data_arrays(
    outputs: Iterable[TensorVariable], blockers: Iterable[TensorVariable] = ()
) -> dict[TensorVariable, Array]:
    """Return the non-scalar constants and shared variables of a graph, with their values."""
    values = {
        leaf: leaf.get_value() if isinstance(leaf, SharedVariable) else leaf.data
        for leaf in graph_inputs(outputs, list(blockers))
        if isinstance(leaf, Constant | SharedVariable)
    }
    return {
        leaf: np.asarray(value)
        for leaf, value in values.items()
        if isinstance(value, np.ndarray) and value.ndim
    }


def find_index_variables(model: pm.Model) -> set[TensorVariable]:
    """Return the variables that serve as integer indices, such as each row's group."""
    nodes = applys_between([], model.observed_RVs)
    return {v for node in nodes if isinstance(node.op, AdvancedSubtensor) for v in node.inputs[1:]}


def find_scaled_variables(model: pm.Model) -> tuple[set[TensorVariable], set[TensorVariable]]:
    """Return the free variables that occur in a product with other free variables.

    The first set has those that are the only free variable of their factor; the second has all.
    """
    parents = {variable: {variable} for variable in model.free_RVs}
    parents |= {variable: set() for variable in model.observed_RVs}
    factors: list[set[TensorVariable]] = []
    for node in toposort(model.basic_RVs):
        if node.outputs[-1] in parents or isinstance(node.op, Shape | Shape_i):
            continue
        input_parents = [parents.get(variable, set()) for variable in node.inputs]
        node_parents = set().union(*input_parents)
        parents.update(dict.fromkeys(node.outputs, node_parents))
        op = node.op.core_op if isinstance(node.op, Blockwise) else node.op
        is_product = isinstance(op, Elemwise) and isinstance(op.scalar_op, ps.Mul | ps.TrueDiv)
        if is_product or isinstance(op, Dot | Einsum):
            factors += [factor for factor in input_parents if factor < node_parents]
    return set().union(*(factor for factor in factors if len(factor) == 1)), set().union(*factors)
