"""A PyMC model whose posterior is the Hellinger posterior of a fit."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pytensor.tensor import TensorVariable

from hellingerpm.inference.calibration import CurvatureAdjustment
from hellingerpm.inference.pymc_terms import (
    Floored,
    get_original_transform,
    replace_likelihood,
    set_initial_point,
)
from hellingerpm.pymc_models.fitting.solution import ModelSolution
from hellingerpm.pymc_models.graph.incomplete_rows import Incomplete
from hellingerpm.pymc_models.graph.missing_data import impute_predictors
from hellingerpm.pymc_models.graph.saturation import guard_saturated_entries
from hellingerpm.pymc_models.graph.structure import build_entry_logp, copy_model
from hellingerpm.pymc_models.posterior.pseudo_likelihood import (
    GROSS_OUTLIER_LOGP,
    build_entry_terms,
    build_terms_at,
    compute_entry_data,
    find_usable_entries,
)


def build_posterior_model(
    solution: ModelSolution, adjustment: CurvatureAdjustment | None
) -> pm.Model:
    """Return a copy of the fitted model, with the fit's likelihood and initial point."""
    problem, is_robust = solution.parsed.build_problem(), solution.weight_function is not None
    logp = problem.compute_logp(solution.theta)[0]
    floored_names = [v.name for v, _, i in problem.segments if logp[i].min() < GROSS_OUTLIER_LOGP]
    usable = find_usable_entries(solution)
    values = solution.parsed.compute_free_values(solution.theta[0])

    def wrap_distribution(name: str, variable: TensorVariable, named: dict) -> TensorVariable:
        point = {named[key]: value for key, value in values.items()}
        point |= {named[key]: value for key, value in solution.parsed.data.items()}
        if name not in usable:
            return impute_predictors(variable)
        variable = guard_saturated_entries(variable, point)
        if name in floored_names and is_robust:
            variable = Floored.rv_op(variable)
        return variable if usable[name].all() else Incomplete.rv_op(variable, usable[name])

    model = copy_model(solution.parsed.model, wrap_distribution)
    if is_robust or adjustment is not None:
        add_corrections(model, solution, adjustment)
    if solution.converged:
        initialize_at_fit(model, solution)
    return model


def add_corrections(
    model: pm.Model, solution: ModelSolution, adjustment: CurvatureAdjustment | None
) -> None:
    """Replace each weighted variable's log-likelihood in `model` by its pseudo-likelihood."""
    names, data = solution.parsed.observed_names, compute_entry_data(solution)
    logps = [build_entry_logp(model, model[n], model.rvs_to_values[model[n]]) for n in names]
    if adjustment is None:
        terms = list(map(build_entry_terms, logps, data))
    else:
        variables = [model[variable.name] for variable in solution.parsed.parameters.variables]
        theta = pt.concatenate([_unconstrain(model, variable).ravel() for variable in variables])
        terms = build_terms_at(solution, theta, data, adjustment)
    with model:
        for name, entry_terms, logp in zip(names, terms, logps):
            replace_likelihood(name, entry_terms.sum(), logp)


def _unconstrain(model: pm.Model, variable: TensorVariable) -> TensorVariable:
    transform = get_original_transform(model, variable)
    return variable if transform is None else transform.forward(variable, *variable.owner.inputs)


def initialize_at_fit(model: pm.Model, solution: ModelSolution) -> None:
    """Start the chains of `model` within about one conditional standard error of the fit."""
    parameters, point = solution.parsed.parameters, solution.theta[0]
    errors = np.nan_to_num(solution.conditional_errors, nan=1.0)
    errors = np.minimum(errors, np.where(parameters.links == "identity", 1e100, 1.0))
    values = solution.parsed.compute_free_values(point)
    centers, scales = parameters.split_vector(point), parameters.split_vector(errors)
    for (name, value), center, scale in zip(values.items(), centers, scales):
        set_initial_point(model, model[name], value.astype(model[name].dtype), center, scale)
