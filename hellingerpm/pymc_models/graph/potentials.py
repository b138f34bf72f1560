"""Likelihood terms that a model writes as potentials, and the rows that they leave observed."""

from collections.abc import Sequence

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pytensor.tensor import TensorVariable
from pytensor.tensor.math import Sum

from hellingerpm.pymc_models.graph.interpreter import stabilize_graphs
from hellingerpm.pymc_models.graph.observed import ObservedVariable
from hellingerpm.pymc_models.graph.parameters import ModelParameters
from hellingerpm.pymc_models.graph.structure import find_free_parents


def find_likelihood_potentials(model: pm.Model) -> list[TensorVariable]:
    """Return the potentials with exactly the parameters of an observed variable.

    In a model without observed variables, these are the potentials with the most parameters.
    """
    parents = [find_free_parents(model, [potential]) for potential in model.potentials]
    targets = [find_free_parents(model, variable.owner.inputs) for variable in model.observed_RVs]
    targets = targets or [max(parents, key=len, default=set())]
    return [term for term, own in zip(model.potentials, parents) if own and own in targets]


def convert_censoring_potentials(model: pm.Model) -> None:
    """Replace each potential of log probabilities, in place, by an observed Bernoulli of ones.

    The likelihood is the same, and each entry becomes a row with a weight. Such a potential has
    more entries than parameters, and none is positive at any draw from the prior.
    """
    potentials = find_likelihood_potentials(model)
    parameters = ModelParameters(model) if potentials else None
    for potential in potentials:
        assert parameters is not None
        terms = _remove_sums(potential)
        mask = parameters.get_coordinate_mask(list(find_free_parents(model, [terms])))
        evaluate = parameters.build_function(stabilize_graphs(parameters.replace_rvs([terms])))
        values = evaluate(parameters.prior_draws[:20])
        if values.shape[1] <= mask.sum() or (values > 1e-12).any() or not (values < 0).any():
            continue
        name = potential.name
        model.potentials.remove(potential)
        del model.named_vars[name]
        model.named_vars_to_dims.pop(name, None)
        log_probability = pt.minimum(terms if terms.ndim == 1 else terms.ravel(), -1e-15)
        logit = log_probability - pt.log1mexp(log_probability)
        with model:
            pm.Bernoulli(name, logit_p=logit, observed=np.ones(values.shape[1], dtype=int))


def _remove_sums(total: TensorVariable) -> TensorVariable:
    """Return the terms of a sum, or of a negated sum."""
    op = getattr(total.owner, "op", None)
    if isinstance(op, Sum):
        return _remove_sums(total.owner.inputs[0])
    return -_remove_sums(total.owner.inputs[0]) if op == pt.neg else total


def mark_selected_variables(model: pm.Model, observed: Sequence[ObservedVariable]) -> None:
    """Set `is_selected` on the variables whose rows were chosen by their responses.

    These are the event indicators, and the variables whose censored rows are held by such an
    indicator or by a potential. Their residuals are no sample from the normal distribution.
    """
    parents = {v: find_free_parents(model, model[v.name].owner.inputs) for v in observed}
    selected = [find_free_parents(model, [term]) for term in find_likelihood_potentials(model)]
    selected += [parents[variable] for variable in observed if variable.is_event_indicator]
    for variable in observed:
        variable.is_selected = parents[variable] in selected
