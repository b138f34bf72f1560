"""The PyMC model of a regression or a sample."""

from collections.abc import Mapping
from itertools import groupby
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import xarray as xr
from pytensor.tensor import TensorVariable

from hellingerpm.families.links import apply_links
from hellingerpm.inference.pseudo_likelihood import build_ordinary_terms
from hellingerpm.inference.pymc_terms import (
    LOGP_FLOOR,
    add_initialized_variable,
    build_floored_logp,
    replace_likelihood,
)
from hellingerpm.inference.stacked_priors import IDENTITY, SOFTMAX, add_stacked_variable
from hellingerpm.numerics.compilation import Array
from hellingerpm.regression.objectives.pseudo_likelihood import (
    build_likelihood_graph,
    build_raw_coordinates,
    build_working_theta,
)
from hellingerpm.regression.posterior.default_priors import PosteriorTarget, get_default_prior
from hellingerpm.regression.prediction import PredictionRows, compute_total_dispersion_offset
from hellingerpm.results.layout import ParameterLayout, Variable


def build_model(
    target: PosteriorTarget,
    layout: ParameterLayout,
    priors: Mapping[str, TensorVariable],
    observed: xr.Dataset,
    rows: PredictionRows,
    frequencies: Array | None,
    is_calibrated: bool,
) -> pm.Model:
    """Return a model whose variables are the reported parameters and the response.

    The response's log density is multiplied by the `frequencies`.
    """
    problem, likelihood = target.problem, target.likelihood
    family, (response,) = problem.family, map(str, observed.data_vars)
    with pm.Model(coords={**layout.coords, "obs": observed["obs"].values}) as model:
        values = _add_parameter_variables(target, layout, priors)
        coefficients, *nuisance = build_raw_coordinates(
            family, problem.uses_distribution_parameters, values
        )
        working = pt.dot(np.linalg.inv(problem.design.basis), coefficients)
        eta = working @ pt.as_tensor(rows.columns) + (0.0 if rows.offset is None else rows.offset)
        if problem.dispersion is not None and rows.dispersion_columns is not None:
            nuisance[0] @= np.linalg.solve(problem.dispersion.basis.T, rows.dispersion_columns)
        if (offset := compute_total_dispersion_offset(problem, rows)) is not None:
            nuisance[0] += offset
        point = [
            eta,
            *nuisance,
            *([] if rows.known_values is None else [pt.as_tensor(rows.known_values)]),
        ]

        y = problem.response if family.location_scale else problem.y
        y = y.clip(-(2.0**62), 2.0**62).astype(np.int64) if family.discrete else y
        logp_at_estimate = family.compute_logp_and_scores(
            problem.y[None], problem.compute_point(likelihood.center[None])
        )[0]
        is_ordinary = likelihood.builder is build_ordinary_terms
        needs_floor = not is_ordinary and not (logp_at_estimate > LOGP_FLOOR / 100).all()

        def build_logp(value: Any, *arguments: TensorVariable) -> TensorVariable:
            logp = (build_floored_logp if needs_floor else pm.logp)(family.dist(*arguments), value)
            return logp if frequencies is None else frequencies * logp

        if needs_floor or frequencies is not None:
            pm.CustomDist(
                response,
                *point,
                dist=lambda *arguments: family.dist(*arguments[:-1]),
                logp=build_logp,
                observed=y,
                dims="obs",
            )
        else:
            family.distribution(response, **family.parameters(*point), observed=y, dims="obs")
        if not is_ordinary or is_calibrated or problem.has_sampling_weights:
            data = {name: pt.as_tensor(array) for name, array in target.build_data().items()}
            theta = build_working_theta(family, problem.uses_distribution_parameters, values, data)
            pseudo = build_likelihood_graph(
                likelihood.problem.family, likelihood.builder, theta, data
            )
            replace_likelihood(response, pseudo, build_logp(pt.as_tensor(y), *point))
    return model


def _add_parameter_variables(
    target: PosteriorTarget, layout: ParameterLayout, priors: Mapping[str, TensorVariable]
) -> list[TensorVariable]:
    """Add a free variable for each reported one, and return the values of those in `layout`."""
    family, links = target.problem.family, target.problem.links
    start = apply_links(links, "inverse", target.center)
    # Each variable is scaled by its conditional covariance, so that jittered starts stay near the
    # mode.
    inverse_factor = np.linalg.inv(
        target.covariance_factor / apply_links(links, "slope", start)[:, None]
    )

    def select_prior(name: str, link: str, index: Any) -> TensorVariable:
        if name in priors:
            return priors[name]
        center, scale = (part[index] for part in target.prior)
        distribution, keywords = get_default_prior(family, name, link, center, scale)
        return distribution.dist(**keywords)

    def describe_block(index: Any) -> tuple[Array, Array]:
        return np.asarray(start[index]), _compute_conditional_factor(inverse_factor[:, index])

    values: list[TensorVariable] = []
    if family.component_count:
        pm.modelcontext(None).add_coord("component", range(family.component_count))
        for name, group in groupby(enumerate(layout.variables), _get_component_variable):
            entries = {j: select_prior(own.name, own.link, j) for j, own in group}
            name, bijection = ("w", SOFTMAX) if name == "log_odds" else (name, IDENTITY)
            variable = add_stacked_variable(
                name, [*entries.values()], *describe_block([*entries]), ("component",), bijection
            )
            values += [bijection.inverse(variable)[j] for j in range(len(entries))]
        return values
    term_priors = {name: prior for name, prior in priors.items() if name not in layout.slices}
    for own in layout.variables:
        index: Any = layout.slices[own.name] if own.dims else layout.slices[own.name].start
        terms = layout.coords["term"] if own.name == "coef" else []
        if term_priors.keys() & set(terms):
            stacked = [
                term_priors[term] if term in term_priors else select_prior(own.name, own.link, j)
                for j, term in enumerate(terms)
            ]
            values.append(add_stacked_variable(own.name, stacked, *describe_block(index), own.dims))
        else:
            prior = select_prior(own.name, own.link, index)
            values.append(
                add_initialized_variable(own.name, prior, *describe_block(index), own.dims)
            )
    return values


def _get_component_variable(entry: tuple[int, Variable]) -> str:
    """Return "mu" for the variable "mu_0" of a mixture."""
    return entry[1].name.rpartition("_")[0]


def _compute_conditional_factor(columns: Array) -> Array:
    if columns.ndim == 1:
        return np.asarray(1 / np.linalg.norm(columns))
    return np.linalg.inv(np.linalg.qr(columns, mode="r"))
