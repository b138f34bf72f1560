"""The PyMC model of a mixed model."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import xarray as xr
from pytensor.tensor import TensorVariable

from hellingerpm.families.links import LINKS, apply_links
from hellingerpm.inference.pymc_terms import (
    add_initialized_variable,
    build_floored_logp,
    replace_likelihood,
)
from hellingerpm.inference.stacked_priors import add_stacked_variable
from hellingerpm.mixed.groupings import Grouping
from hellingerpm.mixed.parameters import get_effect_basis, list_correlated_pairs
from hellingerpm.mixed.posterior.joint_density import ParameterCoordinates
from hellingerpm.mixed.posterior.pymc_effects import add_effects_variable
from hellingerpm.mixed.posterior.target import MixedTarget
from hellingerpm.numerics.compilation import Array
from hellingerpm.regression.posterior.default_priors import get_default_prior
from hellingerpm.results.layout import ParameterLayout
from hellingerpm.results.trees import as_storable_labels

type Priors = Mapping[str, TensorVariable]


def select_fixed_priors(target: MixedTarget, layout: ParameterLayout, priors: Priors) -> list[Any]:
    """Return the scalar prior of each coefficient, or the user's vector, then of each nuisance."""
    family, terms = target.problem.regression.family, layout.coords["term"]
    selected = []
    for index, (center, scale) in enumerate(zip(*target.fixed_prior)):
        if index < len(terms):
            name, link = "coef", "identity"
            own = priors.get(terms[index]) if terms[index] not in layout.slices else None
        else:
            name, link, own = family.nuisance[index - len(terms)], layout.links[index], None
        distribution, keywords = get_default_prior(family, name, link, center, scale)
        selected.append(priors.get(name, distribution.dist(**keywords)) if own is None else own)
    return selected


def select_sd_priors(
    target: MixedTarget, index: int, grouping: Grouping, priors: Priors
) -> tuple[list[Any], Array]:
    """Return the priors of one factor's standard deviations, and the basis that they refer to.

    The basis maps working effects to those that have the priors. The defaults refer to centered
    predictors, so that they do not depend on the predictors' origin; a user's do not.
    """
    given = [priors.get(f"{t}|{grouping.name}", priors.get("group_sd")) for t in grouping.terms]
    basis = get_effect_basis(target.problem, index)
    if all(prior is None for prior in given):
        basis = np.diag(np.abs(basis.diagonal()))
    scales = np.linalg.norm(basis * target.sd_prior_scales[index], axis=1)
    defaults = (pm.HalfNormal.dist(scale) for scale in scales)
    return [default if own is None else own for own, default in zip(given, defaults)], basis


def build_mixed_model(
    target: MixedTarget,
    layout: ParameterLayout,
    groupings: Sequence[Grouping],
    priors: Priors,
    observed: xr.Dataset,
) -> pm.Model:
    """Return a model with the reported parameters, each grouping's effects and the response."""
    problem, regression = target.problem, target.problem.regression
    first, fitted = regression.column_count, target.likelihood.theta
    coords = {**layout.coords, "obs": observed["obs"].values}
    for grouping in groupings:
        level_dim, term_dim = grouping.coords
        coords |= {level_dim: as_storable_labels(grouping.labels), term_dim: grouping.terms}
    with pm.Model(coords=coords) as model:
        coefficients, nuisance = _add_fixed_parameters(target, layout, priors)
        matrix, origin = regression.working_map
        beta = pt.dot(matrix[:first, :first], coefficients - origin[:first])
        nuisance = [
            LINKS[link].symbolic(own) for link, own in zip(regression.links[first:], nuisance)
        ]
        changes = [own - origin[k] - fitted[k] for k, own in enumerate(nuisance, first)]
        ratio = pt.exp(sum(map(pt.mul, changes, target.precision_slopes), pt.zeros((), "float64")))
        eta = pt.dot(beta, regression.columns)
        sds, correlations = [], []
        for index, (grouping, factor) in enumerate(zip(groupings, problem.factors)):
            root, basis = (
                _add_covariance(target, index, grouping, priors),
                get_effect_basis(problem, index),
            )
            effects = add_effects_variable(
                grouping.effect_name, target.approximations[index], basis, root, ratio,
                beta - fitted[:first], tuple(grouping.coords),
            ) @ np.linalg.inv(basis).T  # fmt: skip
            for k, column in enumerate(factor.columns):
                eta += effects[:, k][factor.codes.astype(np.int64)] * column
            reported = pt.dot(basis, root)
            sds.append(own := pt.sqrt((reported**2).sum(axis=1)))
            correlations += [
                reported[a] @ reported[b] / own[a] / own[b]
                for a, b in list_correlated_pairs(factor)
            ]
        pm.Deterministic("group_sd", pt.concatenate(sds), dims="group_term")
        if correlations:
            pm.Deterministic("group_corr", pt.stack(correlations), dims="group_pair")
        eta = regression.response_shift + regression.response_scale * eta
        point = [
            eta + (0.0 if regression.offset is None else regression.offset),
            *nuisance,
        ]
        if regression.known_values is not None:
            point.append(pt.as_tensor(regression.known_values * regression.response_scale))
        _add_response(target, str(next(iter(observed.data_vars))), point)
    return model


def _add_fixed_parameters(
    target: MixedTarget, layout: ParameterLayout, priors: Priors
) -> tuple[TensorVariable, list[TensorVariable]]:
    """Add `coef` and the nuisance parameters, which start at the fit."""
    problem, regression = target.problem, target.problem.regression
    first, selected = regression.column_count, select_fixed_priors(target, layout, priors)
    start = regression.to_reported(target.likelihood.theta[None, : problem.fixed_count])[0]
    prior = target.coefficient_prior[0]
    precision = target.likelihood.projection.information + prior.T @ prior
    root = regression.coefficient_map[0] @ np.linalg.inv(np.linalg.cholesky(precision)).T
    if priors.keys() & (set(layout.coords["term"]) - layout.slices.keys()):
        coefficients = add_stacked_variable(
            "coef", selected[:first], start[:first], root, ("term",)
        )
    else:
        default = pm.Normal.dist(*(part[:first] for part in target.fixed_prior))
        coefficients = add_initialized_variable(
            "coef", priors.get("coef", default), start[:first], root, ("term",)
        )
    with np.errstate(all="ignore"):
        slopes = apply_links(regression.links, "slope", start)
    steps = ParameterCoordinates(target).initial_distribution[1]
    return coefficients, [
        add_initialized_variable(
            name, selected[k], np.asarray(start[k]), np.asarray(step / slopes[k])
        )
        for k, (name, step) in enumerate(zip(regression.family.nuisance, steps), first)
    ]


def _add_covariance(
    target: MixedTarget, index: int, grouping: Grouping, priors: Priors
) -> TensorVariable:
    """Add standard deviations and LKJ correlations, and return a root of the working covariance."""
    sd_priors, basis = select_sd_priors(target, index, grouping, priors)
    shapes, name = target.compute_lkj_shapes(index), grouping.variable_name
    start = np.linalg.qr((basis @ target.initial_roots[index]).T, mode="r").T
    start *= np.sign(start.diagonal())
    step, rows = target.problem.factors[index].group_count ** -0.5, []
    for i, prior in enumerate(sd_priors):
        sd = np.linalg.norm(start[i])
        remainder = add_initialized_variable(
            f"{name}_sd_{i}", prior, np.asarray(sd), np.asarray(sd * step)
        )
        row = [pt.zeros((), "float64")] * len(sd_priors)
        for j in np.flatnonzero(shapes[i]):
            fraction = (1 + start[i, j] / np.linalg.norm(start[i, j:])) / 2
            partial = 2 * add_initialized_variable(
                f"{name}_partial_corr_{i}_{j}", pm.Beta.dist(shapes[i, j], shapes[i, j]),
                np.asarray(fraction), np.asarray(2 * fraction * (1 - fraction) * step),
            ) - 1  # fmt: skip
            row[j], remainder = remainder * partial, remainder * pt.sqrt(1 - partial**2)
        row[i] = remainder
        rows.append(pt.stack(row))
    return pt.dot(np.linalg.inv(basis), pt.stack(rows))


def _add_response(target: MixedTarget, name: str, point: list[TensorVariable]) -> None:
    """Add the ordinary response, and a potential that gives the rows their weights."""
    regression, weights = target.problem.regression, target.likelihood.weighting.rows[0]
    family = regression.family
    y = regression.response if family.location_scale else regression.y
    y = y.clip(-(2.0**62), 2.0**62).astype(np.int64) if family.discrete else y
    if weights.min() > 0:
        family.distribution(name, **family.parameters(*point), observed=y, dims="obs")
        logp = pm.logp(family.dist(*point), y)
    else:
        # A rejected row may have no finite density.
        pm.CustomDist(
            name,
            *point,
            dist=lambda *arguments: family.dist(*arguments[:-1]),
            logp=lambda value, *arguments: build_floored_logp(family.dist(*arguments), value),
            observed=y,
            dims="obs",
        )
        logp = build_floored_logp(family.dist(*point), pt.as_tensor(y))
    if (weights != 1).any():
        replace_likelihood(name, (weights * logp).sum(), logp)
