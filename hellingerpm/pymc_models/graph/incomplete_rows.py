"""A distribution wrapper that excludes rows with missing predictors from the log density."""

from typing import Any

import pymc as pm
import pytensor.tensor as pt
from pymc.distributions.distribution import SymbolicRandomVariable
from pytensor.tensor import TensorVariable

from hellingerpm.inference.pymc_terms import Floored
from hellingerpm.internals import pymc_api
from hellingerpm.pymc_models.graph.interpreter import evaluate_constant
from hellingerpm.pymc_models.graph.missing_data import impute_predictors


class Incomplete(SymbolicRandomVariable):
    """A distribution wrapper whose log density is 0 where the mask `is_complete` is false."""

    extended_signature = "(),()->()"

    @classmethod
    def rv_op(cls, dist: TensorVariable, is_complete: Any, size: Any = None) -> TensorVariable:
        """Wrap an unnamed copy of `dist`."""
        dist, is_complete = dist.owner.clone().outputs[dist.index], pt.as_tensor(is_complete)
        dist.name, inner = None, dist.type()
        return cls(inputs=[inner, is_complete.type()], outputs=[inner.copy()])(dist, is_complete)


def _build_incomplete_logp(
    value: TensorVariable, dist: TensorVariable, is_complete: TensorVariable
) -> TensorVariable:
    imputed = impute_predictors(dist, ~evaluate_constant(is_complete))
    return pt.switch(is_complete, pm.logp(imputed, value), 0.0)


pymc_api.set_distribution_name(Incomplete, "Incomplete")
pymc_api.register_logp(Incomplete, _build_incomplete_logp)


def unwrap_distribution(variable: TensorVariable) -> TensorVariable:
    """Return the distribution inside any `Floored` and `Incomplete` wrappers."""
    while isinstance(variable.owner.op, Floored | Incomplete):
        variable = variable.owner.inputs[0]
    return variable
