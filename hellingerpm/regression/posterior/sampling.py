"""The log posterior, compiled once for each model structure, and its calibration."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pytensor.tensor import TensorVariable

from hellingerpm.families.family import Family
from hellingerpm.families.links import LINKS, apply_links
from hellingerpm.inference.calibration import compute_curvature_adjustment, compute_model_factor
from hellingerpm.inference.pseudo_likelihood import LikelihoodBuilder
from hellingerpm.numerics.compilation import (
    Array,
    Kernel,
    as_kernel_input,
    compile_kernel,
    remove_parameter_checks,
)
from hellingerpm.regression.objectives.pseudo_likelihood import (
    build_likelihood_graph,
    build_working_theta,
)
from hellingerpm.regression.posterior.default_priors import (
    PosteriorTarget,
    UserPrior,
    get_default_prior,
)
from hellingerpm.regression.solutions.base import RegressionSolution
from hellingerpm.regression.solutions.sandwich import requires_sandwich


class PosteriorStructure(NamedTuple):
    """The cache key of a compiled log posterior: everything that its graph depends on."""

    family: Family
    builder: LikelihoodBuilder
    uses_distribution_parameters: bool
    data_ndims: tuple[tuple[str, int], ...]
    user_priors: tuple[tuple[Any, int], ...]


def build_log_posterior(
    structure: PosteriorStructure, whitened: TensorVariable, data: dict[str, Any]
) -> TensorVariable:
    """Return the log posterior at whitened coordinates, up to a constant."""
    family, nuisance_count = structure.family, len(structure.family.nuisance)
    linked = data["center"] + (data["covariance_factor"] * whitened).sum(axis=1)
    parts: list[tuple[str, str, Any]]
    if structure.uses_distribution_parameters:
        parts = list(zip(family.parameter_names, family.links, range(nuisance_count + 1)))
    else:
        # The coefficients of a dispersion formula follow those of the mean, with the same prior.
        scalars = family.nuisance["dispersion_columns" in data :]
        parts = [("coef", "identity", slice(-len(scalars) or None))]
        parts += [(scalars[k], family.nuisance_links[k], k) for k in range(-len(scalars), 0)]
    log_prior, values = 0.0, []
    for name, link, index in parts:
        value = LINKS[link].symbolic_inverse(linked[index])
        prior, keywords = get_default_prior(
            family, name, link, data["prior_center"][index], data["prior_scale"][index]
        )
        log_prior += (
            data["has_default_prior"][index] * pm.logp(prior.dist(**keywords), value)
        ).sum()
        if link != "identity":
            log_prior += pt.log(value * (1 - value) if link == "logit" else value)
        values.append(value)
    flat = pt.concatenate([pt.atleast_1d(value) for value in values])
    for k, (op, arity) in enumerate(structure.user_priors):
        arguments = [data[f"prior_{k}"][j] for j in range(arity)]
        variable = op.make_node(pt.random.rng("unused"), None, *arguments).outputs[-1]
        log_prior += pm.logp(variable, flat[data[f"indices_{k}"].astype("int64")]).sum()
    theta = build_working_theta(family, structure.uses_distribution_parameters, values, data)
    return data["prior_weight"] * log_prior + build_likelihood_graph(
        family, structure.builder, theta, data
    )


@cache
def _compile_structure(structure: PosteriorStructure) -> Kernel:
    whitened = pt.dvector("whitened")
    data = {name: pt.tensor(name, shape=(None,) * ndim) for name, ndim in structure.data_ndims}
    logp = remove_parameter_checks(build_log_posterior(structure, whitened, data))
    return compile_kernel([whitened, *data.values()], [logp, pt.grad(logp, whitened)])


def compile_log_posterior(
    target: PosteriorTarget, user_priors: Sequence[UserPrior] = (), prior_weight: float = 1.0
) -> Callable[[Array], Any]:
    """Return a compiled function of whitened coordinates: the log posterior and its gradient."""
    data = target.build_data() | {
        "center": target.center,
        "covariance_factor": target.covariance_factor,
        "prior_weight": np.array(prior_weight),
    }
    data["prior_center"], data["prior_scale"] = target.prior
    data["has_default_prior"] = np.ones(target.center.size)
    for k, prior in enumerate(user_priors):
        data[f"prior_{k}"], data[f"indices_{k}"] = prior.arguments, prior.indices
        data["has_default_prior"][prior.indices] = 0.0
    structure = PosteriorStructure(
        target.likelihood.problem.family,
        target.likelihood.builder,
        target.problem.uses_distribution_parameters,
        tuple((name, values.ndim) for name, values in data.items()),
        tuple((prior.op, len(prior.arguments)) for prior in user_priors),
    )
    kernel, arrays = _compile_structure(structure), [as_kernel_input(a) for a in data.values()]
    return lambda whitened: kernel(whitened, *arrays)


def unwhiten(target: PosteriorTarget, whitened: Array) -> Array:
    """Return the reported parameters at whitened coordinates, along the last axis."""
    return apply_links(
        target.problem.links, "inverse", target.center + whitened @ target.covariance_factor.T
    )


def calibrate_target(target: PosteriorTarget, solution: RegressionSolution) -> PosteriorTarget:
    """Return `target`, which is unadjusted, with the adjustment to the covariance of `solution`."""
    problem, log_likelihood = target.problem, compile_log_posterior(target, prior_weight=0.0)
    covariance = solution.sampling_covariance
    inlier_count = solution.compute_weights() @ solution.counts
    with np.errstate(all="ignore"):
        loadings = target.jacobian / target.prior_sd[:, None]
        adjustment = compute_curvature_adjustment(
            target.likelihood.center,
            compute_model_factor(lambda point: log_likelihood(point)[1], target.working_factor),
            covariance,
            solution.compute_degrees_of_freedom(),
            max(inlier_count - problem.column_count, 1.0) if problem.family.nuisance else np.inf,
            target.jacobian,
            # A parameter is identified if its standard error is below its default prior's sd.
            np.vecdot(loadings @ covariance, loadings) < 1,
            shrink=not requires_sandwich(problem),
        )
    return replace(target, adjustment=adjustment)
