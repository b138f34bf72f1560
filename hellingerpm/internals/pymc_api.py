"""PyMC's private names. `tests/internals/test_pymc_api.py` checks each assumption."""

from collections.abc import Callable, Collection
from types import SimpleNamespace
from typing import Any

import pymc as pm
from pymc.distributions.multivariate import _LKJCholeskyCovRV
from pymc.distributions.transforms import _default_transform
from pymc.logprob.abstract import _logprob
from pymc.logprob.transforms import Transform
from pymc.model.fgraph import fgraph_from_model
from pymc.util import treedict, treelist
from pytensor.graph import FunctionGraph
from pytensor.tensor import TensorVariable


def get_default_transform(variable: TensorVariable) -> Transform | None:
    """Return the transform that a model gives a free variable with this distribution."""
    return _default_transform(variable.owner.op, variable)


def get_distribution_name(variable: TensorVariable) -> str:
    """Return the name under which PyMC prints a random variable's distribution."""
    return variable.owner.op._print_name[0].strip("_")


def set_distribution_name(op_class: type, name: str) -> None:
    """Set the name under which PyMC prints the random variables of `op_class`."""
    op_class._print_name = (name, rf"\operatorname{{{name}}}")  # type: ignore[attr-defined]


def is_lkj_cholesky_cov(variable: Any) -> bool:
    """Return whether `variable` is the packed Cholesky factor of a `pm.LKJCholeskyCov`."""
    return variable.owner is not None and isinstance(variable.owner.op, _LKJCholeskyCovRV)


def register_logp(op_class: type, logp: Callable[..., TensorVariable]) -> None:
    """Register ``logp(value, *op_inputs)`` as the log density of the variables of `op_class`."""
    _logprob.register(op_class, lambda op, values, *inputs, **_: logp(*values, *inputs))


def build_model_graph(model: pm.Model, excluded: Collection[TensorVariable] = ()) -> FunctionGraph:
    """Return `fgraph_from_model` of `model` without its initial values and `excluded` potentials.

    PyMC refuses a model with initial values, so it gets a shallow view of the model's attributes.
    The view's `named_vars` has other keys, from which PyMC would infer that there is a Gaussian
    process and warn against reusing it in the copy.
    """
    variables = [variable for variable in model.named_vars.values() if variable not in excluded]
    overrides = {
        "parent": None,
        "dim_lengths": model.dim_lengths,
        "rvs_to_initial_values": {},
        "potentials": [potential for potential in model.potentials if potential not in excluded],
        "named_vars": {str(index): variable for index, variable in enumerate(variables)},
    }
    return fgraph_from_model(SimpleNamespace(vars(model) | overrides))[0]


class _PotentialList(treelist):
    """Potentials whose truth value, on which PyMC's predictive samplers warn, ignores some."""

    def __bool__(self) -> bool:
        return any(not getattr(term.tag, "is_ignored_in_prediction", False) for term in self)


class _InitialValueDict(treedict):
    """Initial values that `fgraph_from_model`, which reads `values` only, does not see."""

    def values(self) -> Any:
        return ()


def exempt_from_predictive_warning(model: pm.Model, potential: TensorVariable) -> None:
    """Stop predictive sampling from warning that it ignores `potential`."""
    potential.tag.is_ignored_in_prediction = True
    _replace_container(model.root, "potentials", _PotentialList)


def set_copyable_initval(model: pm.Model, variable: TensorVariable, value: Any) -> None:
    """Set an initial value that copies omit; ``pm.compute_log_likelihood`` copies the model."""
    _replace_container(model.root, "rvs_to_initial_values", _InitialValueDict)
    model.set_initval(variable, value)


def _replace_container(model: pm.Model, attribute: str, container_class: type) -> None:
    container = getattr(model, attribute)
    if not isinstance(container, container_class):
        # Nested models still write to the old container, which forwards to its parent.
        container.parent = container_class(container)
        setattr(model, attribute, container.parent)
