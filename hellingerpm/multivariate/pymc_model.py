"""The PyMC model of a multivariate normal sample."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import xarray as xr
from pymc.distributions.shape_utils import change_dist_size
from pymc.logprob.transforms import Transform
from pytensor.graph.traversal import ancestors
from pytensor.tensor import TensorVariable
from pytensor.tensor.random.op import RNGConsumerOp
from scipy.special import multigammaln

from hellingerpm.inference.pymc_terms import (
    LOGP_FLOOR,
    add_initialized_variable,
    replace_likelihood,
    set_initial_point,
    set_transform,
)
from hellingerpm.internals.pymc_api import is_lkj_cholesky_cov
from hellingerpm.multivariate.log_posterior import (
    MEAN_PRIOR_SCALE,
    PosteriorData,
    build_covariance_log_prior,
    build_free_coordinates,
    build_log_jacobian,
    build_row_logp,
    build_row_terms,
    build_whitener,
)
from hellingerpm.multivariate.problem import AffineFrame
from hellingerpm.multivariate.solution import MultivariateSolution
from hellingerpm.numerics.validation import check_choice

COV_DIMS = ("column", "other_column")
_PRIOR_EXAMPLES = {
    "mu": "pm.Normal.dist(0, 10) or pm.MvNormal.dist(...)",
    "cov": "pm.Wishart.dist(...) or pm.LKJCholeskyCov.dist(...)",
}


def check_priors(priors: Any, column_count: int) -> dict[str, TensorVariable]:
    """Validate and return the priors of `mu` and `cov`; an LKJ prior as its packed factor."""
    if not isinstance(priors, Mapping):
        raise TypeError(
            f"priors must be a dict of names and distributions; got {type(priors).__name__}."
        )
    validated = {}
    for name, prior in priors.items():
        check_choice("A name in priors", name, _PRIOR_EXAMPLES)
        if isinstance(prior, tuple) and all(isinstance(part, TensorVariable) for part in prior):
            prior = next(filter(is_lkj_cholesky_cov, ancestors(prior)), None)
        op: Any = getattr(getattr(prior, "owner", None), "op", None)
        is_distribution = (
            isinstance(op, RNGConsumerOp) and prior.name is None and "float" in prior.dtype
        )
        if not is_distribution or (name == "cov") != (
            is_lkj_cholesky_cov(prior) or op.ndim_supp == 2
        ):
            raise TypeError(
                f"priors[{name!r}] must be an unnamed distribution, "
                f"such as {_PRIOR_EXAMPLES[name]}."
            )
        shape = tuple(prior.shape.eval(mode="FAST_COMPILE").tolist())
        cov_shape = (
            (column_count * (column_count + 1) // 2,)
            if is_lkj_cholesky_cov(prior)
            else (column_count, column_count)
        )
        if shape not in ([(), (column_count,)] if name == "mu" else [cov_shape]):
            raise ValueError(
                f"priors[{name!r}] has shape {shape}, but y has {column_count} columns."
            )
        validated[name] = prior
    return validated


def _build_frame_whitener(frame: AffineFrame, cholesky_factor: TensorVariable) -> TensorVariable:
    """Return the whitener in `frame` of a covariance with this lower Cholesky factor."""
    return pt.linalg.solve_triangular(cholesky_factor, frame.cholesky_factor, lower=True)


@dataclass(eq=False)
class _CovarianceTransform(Transform):
    """Maps a covariance to approximately standard normal coordinates."""

    frame: AffineFrame
    data: PosteriorData
    name = "whitened"
    ndim_supp = 2

    def forward(self, value: TensorVariable, *inputs: Any) -> TensorVariable:
        """Return the unconstrained coordinates of `value`."""
        whitener = _build_frame_whitener(self.frame, pt.linalg.cholesky(value))
        return build_free_coordinates(whitener, self.data)

    def backward(self, value: TensorVariable, *inputs: Any) -> TensorVariable:
        """Return the covariance at the coordinates `value`."""
        cholesky_factor = pt.linalg.solve_triangular(
            build_whitener(value, self.data).T, self.frame.cholesky_factor.T, lower=False
        ).T
        return cholesky_factor @ cholesky_factor.T

    def log_jac_det(self, value: TensorVariable, *inputs: Any) -> TensorVariable:
        """Return the log Jacobian determinant of `backward`."""
        column_count = self.frame.origin.size
        constant = column_count * np.log(2) / 2 + (column_count + 1) * (
            column_count / 2 * np.log(self.data["standard_error"])
            + np.log(self.frame.cholesky_factor.diagonal()).sum()
        )
        return build_log_jacobian(build_whitener(value, self.data)) + constant


def _add_default_covariance(frame: AffineFrame) -> TensorVariable:
    """Add the inverse Wishart prior to the model."""
    column_count, log_volume = frame.origin.size, np.log(frame.cholesky_factor.diagonal()).sum()
    constant = (
        -(column_count + 1) * log_volume
        - column_count**2 * np.log(2) / 2
        - multigammaln(column_count / 2, column_count)
    )

    def dist(size: Any) -> TensorVariable:
        precision = pm.Wishart.dist(column_count, scale_chol=np.eye(column_count), size=size)
        return frame.cholesky_factor @ pt.linalg.inv(precision) @ frame.cholesky_factor.T

    def logp(value: TensorVariable) -> TensorVariable:
        return (
            build_covariance_log_prior(_build_frame_whitener(frame, pt.linalg.cholesky(value)))
            + constant
        )

    return pm.CustomDist("cov", dist=dist, logp=logp, signature="->(p,p)", dims=COV_DIMS)


def _add_lkj_covariance(prior: TensorVariable, column_count: int) -> TensorVariable:
    """Add the covariance whose packed Cholesky factor has the distribution `prior`."""

    def dist(size: Any) -> TensorVariable:
        packed = change_dist_size(prior, (), expand=True)
        cholesky_factor = pm.math.expand_packed_triangular(column_count, packed)
        return cholesky_factor @ cholesky_factor.T

    def logp(value: TensorVariable) -> TensorVariable:
        cholesky_factor = pt.linalg.cholesky(value)
        log_jacobian = np.arange(column_count, 0, -1) @ pt.log(pt.diagonal(cholesky_factor))
        packed = cholesky_factor[np.tril_indices(column_count)]
        return pm.logp(prior, packed) - log_jacobian - column_count * np.log(2)

    return pm.CustomDist("cov", dist=dist, logp=logp, signature="->(p,p)", dims=COV_DIMS)


def _add_covariance(
    frame: AffineFrame, data: PosteriorData, prior: TensorVariable | None
) -> TensorVariable:
    """Add the free variable `cov` to the model, initialized at the fit, and return it."""
    model, column_count = pm.modelcontext(None), frame.origin.size
    if prior is None:
        variable = _add_default_covariance(frame)
    elif is_lkj_cholesky_cov(prior):
        variable = _add_lkj_covariance(prior, column_count)
    else:
        variable = model.register_rv(change_dist_size(prior, (), expand=True), "cov", dims=COV_DIMS)
    set_transform(model, variable, _CovarianceTransform(frame, data))
    start = frame.cholesky_factor @ frame.cholesky_factor.T
    coordinate_count = column_count * (column_count + 1) // 2
    set_initial_point(model, variable, start, np.zeros(coordinate_count), np.ones(coordinate_count))
    return variable


def build_model(
    solution: MultivariateSolution,
    data: PosteriorData,
    priors: Mapping[str, TensorVariable],
    observed: xr.Dataset,
    ordinary: bool,
) -> pm.Model:
    """Return a model whose variables are `mu`, `cov` and the sample `y`.

    The log density of `y` is multiplied by the frequency weights.
    """
    frame, problem = solution.fitted_frame, solution.problem
    frame_whitener, bound = (
        frame.compute_whitener(),
        1e50 * np.abs(frame.cholesky_factor).max(axis=1),
    )
    constant = -np.log(np.sqrt(2 * np.pi) * frame.cholesky_factor.diagonal()).sum()

    def to_frame(mu: TensorVariable, cov: TensorVariable) -> tuple[TensorVariable, TensorVariable]:
        return frame_whitener @ (mu - frame.origin), _build_frame_whitener(
            frame, pt.linalg.cholesky(cov)
        )

    def logp(value: TensorVariable, mu: TensorVariable, cov: TensorVariable) -> TensorVariable:
        points = frame_whitener @ pt.clip(pt.atleast_2d(value - frame.origin), -bound, bound).T
        row_logp = build_row_logp(
            points, *to_frame(mu.reshape(frame.origin.shape), cov.reshape(frame_whitener.shape))
        )
        row_logp = constant + (row_logp if ordinary else pt.maximum(row_logp, LOGP_FLOOR))
        return row_logp if (problem.counts == 1).all() else problem.counts * row_logp

    columns = observed["column"].values
    with pm.Model(
        coords={"obs": observed["obs"].values, **dict.fromkeys(COV_DIMS, columns)}
    ) as model:
        default_mean_prior = pm.MvNormal.dist(
            frame.origin, chol=MEAN_PRIOR_SCALE * frame.cholesky_factor
        )
        mu = add_initialized_variable(
            "mu",
            priors.get("mu", default_mean_prior),
            frame.origin,
            frame.cholesky_factor * data["standard_error"],
            ("column",),
        )
        cov = _add_covariance(frame, data, priors.get("cov"))
        pm.CustomDist(
            "y", mu, cov, dist=lambda mu, cov, size: pm.MvNormal.dist(mu, cov, size=size),
            logp=logp, signature="(p),(p,p)->(p)", observed=problem.data, dims=("obs", "column"),
        )  # fmt: skip
        if not ordinary or "adjustment_center" in data:
            center, whitener = to_frame(mu, cov)
            free = [center / data["standard_error"], build_free_coordinates(whitener, data)]
            pseudo_likelihood = build_row_terms(pt.concatenate(free), data).sum()
            replace_likelihood("y", pseudo_likelihood, logp(pt.as_tensor(problem.data), mu, cov))
    return model
