"""Validation, extraction and formatting of the user's priors."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pymc as pm
from pymc.distributions.transforms import log, logodds
from pytensor.tensor import TensorVariable
from pytensor.tensor.random.op import RandomVariable, RNGConsumerOp

from hellingerpm.internals.pymc_api import get_default_transform, get_distribution_name
from hellingerpm.numerics.compilation import Array
from hellingerpm.numerics.validation import check_choice
from hellingerpm.regression.posterior.default_priors import (
    PosteriorTarget,
    UserPrior,
    get_default_prior,
)
from hellingerpm.results.layout import ParameterLayout

_TRANSFORMS = {"identity": None, "log": log, "logit": logodds}


def check_priors(priors: Any, layout: ParameterLayout) -> dict[str, TensorVariable]:
    """Return the user's priors, after checking their names and that they are distributions."""
    if not isinstance(priors, Mapping):
        raise TypeError(
            f"priors must be a dict of names and distributions; got {type(priors).__name__}."
        )
    terms = list(layout.coords.get("term", ()))
    names = [
        *layout.slices,
        *terms,
        *(["nu"] * ("sigma" in layout.slices and "nu" not in layout.slices)),
    ]
    for name, prior in priors.items():
        check_choice("A name in priors", name, names)
        is_random = isinstance(prior, TensorVariable) and prior.owner is not None
        if not is_random or prior.name is not None or not isinstance(prior.owner.op, RNGConsumerOp):
            raise TypeError(
                f"priors[{name!r}] must be an unnamed distribution, such as pm.Normal.dist(0, 1)."
            )
        if not prior.dtype.startswith("float"):
            raise TypeError(f"priors[{name!r}] must be a continuous distribution.")
        if isinstance(prior.owner.op, (pm.Flat, pm.HalfFlat)):
            raise ValueError(f"priors[{name!r}] must be proper, since the affinity is bounded.")
        shape = tuple(prior.shape.eval(mode="FAST_COMPILE"))
        dim = {"coef": "term", "dispersion_coef": "dispersion_term"}.get(name)
        if shape not in ((), () if dim is None else (len(layout.coords[dim]),)):
            raise ValueError(
                f"priors[{name!r}] has shape {shape}, which does not match the parameter's."
            )
    if "coef" in priors and priors["coef"].ndim and priors.keys() & set(terms):
        raise ValueError(
            "priors has both a vector for 'coef' and single terms. Give one or the other."
        )
    return dict(priors)


def extract_prior_arguments(
    priors: Mapping[str, TensorVariable], layout: ParameterLayout
) -> list[UserPrior] | None:
    """Turn each prior's arguments into data, so that other values need no new compilation.

    Return None if a prior is composite, or has other bounds than its parameter.
    """
    extracted = []
    for name, indices in _find_prior_indices(priors, layout).items():
        prior = priors[name]
        op, link = prior.owner.op, layout.links[indices[0]]
        if not isinstance(op, RandomVariable) or op.ndim_supp or any(op.ndims_params):
            return None
        if get_default_transform(prior) is not _TRANSFORMS[link]:
            return None
        arguments = [np.broadcast_to(value, indices.shape) for value in _evaluate_arguments(prior)]
        extracted.append(UserPrior(op, np.array(arguments).reshape(-1, indices.size), indices))
    return extracted


def describe_priors(
    target: PosteriorTarget, layout: ParameterLayout, priors: Mapping[str, TensorVariable]
) -> dict[str, str]:
    """Return each parameter's prior as text."""
    descriptions = []
    for name, index in layout.slices.items():
        for link, *scales in zip(layout.links[index], *(part[index] for part in target.prior)):
            distribution, keywords = get_default_prior(target.problem.family, name, link, *scales)
            descriptions.append(
                _format_distribution(distribution.__name__, list(keywords.values()))
            )
    for name, indices in _find_prior_indices(priors, layout).items():
        distribution, arguments = (
            get_distribution_name(priors[name]),
            _evaluate_arguments(priors[name]),
        )
        for k, index in enumerate(indices):
            entry_arguments = [
                value[k] if value.shape == indices.shape else value for value in arguments
            ]
            descriptions[index] = _format_distribution(distribution, entry_arguments)
    return dict(zip(layout.labels, descriptions))


def format_prior(prior: TensorVariable) -> str:
    """Return a distribution with its arguments as text."""
    return _format_distribution(get_distribution_name(prior), _evaluate_arguments(prior))


def _find_prior_indices(
    priors: Mapping[str, TensorVariable], layout: ParameterLayout
) -> dict[str, Array]:
    """Return the entries of the flat vector of each prior. A term's prior overrides "coef"."""
    prior_names = np.full(len(layout.labels), "", dtype=object)
    for name in priors.keys() & layout.slices.keys():
        prior_names[layout.slices[name]] = name
    for index, term in enumerate(layout.coords.get("term", ())):
        if term in priors and term not in layout.slices:
            prior_names[index] = term
    return {name: np.flatnonzero(prior_names == name) for name in priors if name in prior_names}


def _evaluate_arguments(prior: TensorVariable) -> list[Array]:
    return [value.eval(mode="FAST_COMPILE") for value in prior.owner.op.dist_params(prior.owner)]


def _format_distribution(distribution: str, arguments: list[Any]) -> str:
    formatted = [
        f"{np.ravel(value)[0]:.3g}" if np.size(value) == 1 else np.array2string(value, precision=3)
        for value in arguments
    ]
    return f"{distribution}({', '.join(formatted)})"
