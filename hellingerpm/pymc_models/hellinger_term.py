"""The Hellinger likelihood as a term inside a PyMC model block."""

from typing import Any

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
from pymc.distributions.distribution import create_partial_observed_rv
from pymc.distributions.shape_utils import change_dist_size, convert_dims, shape_from_dims
from pymc.pytensorf import convert_observed_data
from pytensor.graph import graph_replace
from pytensor.tensor import TensorVariable
from pytensor.tensor.random.op import RNGConsumerOp

from hellingerpm.estimation.options import HellingerOptions
from hellingerpm.inference.pymc_terms import Floored
from hellingerpm.numerics.validation import warn_user
from hellingerpm.pymc_models.fit import fit_model
from hellingerpm.pymc_models.fitting.parsed_model import get_corrections, parse_model
from hellingerpm.pymc_models.graph.incomplete_rows import Incomplete
from hellingerpm.pymc_models.graph.interpreter import evaluate_constant
from hellingerpm.pymc_models.graph.missing_data import (
    find_extreme_entries,
    find_missing_data,
    impute_predictors,
)
from hellingerpm.pymc_models.graph.structure import check_model_supported
from hellingerpm.pymc_models.labels import label_complete_rows
from hellingerpm.pymc_models.posterior.calibration import calibrate_likelihood
from hellingerpm.pymc_models.posterior.posterior import check_posterior_exists
from hellingerpm.pymc_models.posterior.pseudo_likelihood import find_usable_entries
from hellingerpm.pymc_models.posterior.pymc_model import add_corrections, initialize_at_fit


def Hellinger(
    name: str, dist: TensorVariable, observed: Any, *, dims: Any = None, shape: Any = None
) -> TensorVariable:
    """Add an observed variable with a Hellinger likelihood to the model in context.

    The call fits the model as it stands, to find the rows' weights, so put it after the priors and
    potentials. Chains then start at that fit. To sample other data, build the model again.

    Parameters
    ----------
    name : str
    dist : unnamed distribution
        Such as ``pm.Normal.dist(mu, sigma)``. It must be univariate and have a CDF.
    observed : array or pm.Data
        Missing values are imputed, as PyMC does. Rows with missing predictors are left out.
    dims, shape : optional
        As for any PyMC distribution.

    Returns
    -------
    TensorVariable
        The observed variable. Its predictive draws and log-likelihood are those of `dist`.

    Examples
    --------
    >>> with pm.Model():
    ...     mu, sigma = pm.Normal("mu", 0, 10), pm.HalfNormal("sigma", 5)
    ...     Hellinger("y", pm.Normal.dist(mu, sigma), observed=y)
    ...     posterior = pm.sample()
    """
    context = pm.modelcontext(None)
    model = context.root
    is_random = isinstance(getattr(getattr(dist, "owner", None), "op", None), RNGConsumerOp)
    if not is_random or dist in model.basic_RVs:
        raise TypeError(
            f"The dist of {name!r} must be an unnamed distribution, such as pm.Normal.dist(mu, 1)."
        )
    if observed is None:
        raise TypeError(f"{name!r} needs observed data.")
    observed, dims = convert_observed_data(observed), convert_dims(dims)
    named_dist = dist.owner.clone().outputs[dist.index]
    named_dist.name = name
    check_model_supported(model, [named_dist])
    if shape is None:
        has_dims = dims is not None and all(dim in context.dim_lengths for dim in dims)
        shape = shape_from_dims(dims, context) if has_dims else tuple(observed.shape)
    dist = change_dist_size(dist, shape)
    if isinstance(observed, np.ma.MaskedArray):
        variable, result = _register_partially_observed(context, name, dist, observed, dims)
    else:
        wrapped = _wrap_distribution(dist, pt.as_tensor(observed))
        variable = result = context.register_rv(wrapped, name, observed=observed, dims=dims)

    # Earlier Hellinger terms are refitted together with this one.
    corrections = get_corrections(model)
    parsed = parse_model(model, [*corrections, variable.name])
    label_complete_rows(parsed, parsed.observed[-1:])
    solution = fit_model(parsed, HellingerOptions())
    check_posterior_exists(solution)
    for potential in corrections.values():
        model.potentials.remove(potential)
        del model.named_vars[potential.name]
    for variable_name, is_usable in find_usable_entries(solution).items():
        if isinstance(model[variable_name].owner.op, Incomplete):
            model[variable_name].owner.inputs[1].set_value(is_usable)
    add_corrections(model, solution, calibrate_likelihood(solution))
    initialize_at_fit(model, solution)
    return result


def _wrap_distribution(dist: TensorVariable, y: TensorVariable) -> TensorVariable:
    """Wrap `dist`, so that gross outliers and missing predictors leave its gradient finite."""
    shape = evaluate_constant(y).shape
    if not find_missing_data([dist]) and not find_extreme_entries(dist, shape).any():
        return Floored.rv_op(dist)
    # The mask is set after the fit.
    mask = pytensor.shared(np.ones(shape, dtype=bool), shape=shape)
    return Incomplete.rv_op(Floored.rv_op(dist), mask)


def _register_partially_observed(
    model: pm.Model, name: str, dist: TensorVariable, observed: np.ma.MaskedArray, dims: Any
) -> tuple[TensorVariable, TensorVariable]:
    """Impute missing values as PyMC does. Return the observed part, and the full array."""
    (present, _), (missing, _), joined = create_partial_observed_rv(dist, observed.mask)
    present.name = name
    check_model_supported(model, [present])
    warn_user(f"{observed.mask.sum():,} values of {name!r} are missing, and will be imputed.")
    variable = _wrap_distribution(present, pt.as_tensor(observed.compressed()))
    model.register_rv(variable, f"{name}_observed", observed=observed.compressed())
    imputed = model.register_rv(impute_predictors(missing), f"{name}_unobserved")
    joined = graph_replace(joined, {present: variable, missing: imputed})
    return variable, pm.Deterministic(name, joined, model, dims)
