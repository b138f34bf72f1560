"""Transforms, distributions and potentials for PyMC models with a Hellinger likelihood."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pymc.distributions.distribution import SymbolicRandomVariable, support_point
from pymc.distributions.shape_utils import change_dist_size
from pymc.logprob.transforms import Transform
from pytensor.tensor import TensorVariable

from hellingerpm.internals import pymc_api
from hellingerpm.numerics.compilation import Array

# The lower bound of a gross outlier's log density. A sum of such terms keeps about 10 decimals,
# so the potential of `replace_likelihood` can cancel it.
LOGP_FLOOR = -1e6
# The suffix of the name of the potential that `replace_likelihood` adds.
CORRECTION_SUFFIX = "_hellinger"


@dataclass(eq=False)
class WhiteningTransform(Transform):
    """The transform ``value = inner.backward(center + factor @ whitened)``.

    The posterior of ``whitened`` is approximately standard normal, so a sampler's unit jitter is
    one standard error.
    """

    inner: Transform | None
    inner_inputs: list[TensorVariable]
    center: Array
    factor: Array
    name = "whitened"

    @property
    def ndim_supp(self) -> int:
        """0 for a scalar variable, 1 for a vector."""
        return self.factor.ndim // 2

    def forward(self, value: TensorVariable, *inputs: Any) -> TensorVariable:
        """Return the whitened coordinates of `value`."""
        if self.inner is not None:
            value = self.inner.forward(value, *self.inner_inputs)
        inverse = np.linalg.inv(self.factor) if self.factor.ndim else 1 / self.factor
        return pt.dot(value - self.center, inverse.T)

    def backward(self, value: TensorVariable, *inputs: Any) -> TensorVariable:
        """Return the variable at the whitened coordinates `value`."""
        value = self.center + pt.dot(value, self.factor.T)
        return value if self.inner is None else self.inner.backward(value, *self.inner_inputs)

    def log_jac_det(self, value: TensorVariable, *inputs: Any) -> TensorVariable:
        """Return the log determinant of the Jacobian of `backward`."""
        log_determinant = pt.as_tensor(np.linalg.slogdet(np.atleast_2d(self.factor))[1])
        if self.inner is None:
            return log_determinant
        unconstrained = self.center + pt.dot(value, self.factor.T)
        return log_determinant + self.inner.log_jac_det(unconstrained, *self.inner_inputs).sum()


def build_whitening_transform(
    prior: TensorVariable, start: Array, covariance_factor: Array
) -> WhiteningTransform:
    """Map `start` and `covariance_factor` to the prior's unconstrained space (delta method)."""
    inner, inputs = pymc_api.get_default_transform(prior), prior.owner.inputs
    if inner is None:
        return WhiteningTransform(None, inputs, np.array(start), np.array(covariance_factor))
    center = inner.forward(pt.as_tensor(start), *inputs).eval(mode="FAST_COMPILE")
    derivative = np.exp(-inner.log_jac_det(pt.as_tensor(center), *inputs).eval(mode="FAST_COMPILE"))
    # The derivative diverges at a bound, so unconstrained standard errors are limited to 1.
    errors = np.linalg.norm(np.atleast_2d(covariance_factor), axis=1).reshape(np.shape(start))
    derivative = derivative / np.maximum(errors * derivative, 1.0)
    return WhiteningTransform(inner, inputs, center, (covariance_factor.T * derivative).T)


def add_initialized_variable(
    name: str,
    prior: TensorVariable,
    start: Array,
    covariance_factor: Array,
    dims: tuple[str, ...] = (),
) -> TensorVariable:
    """Add a scalar or vector with the distribution `prior` to the model in context.

    Its chains start at `start`, or at the prior's support point for entries outside the support.
    ``covariance_factor @ covariance_factor.T`` approximates its posterior covariance. Unlike
    ``initval``, this leaves the model copyable.
    """
    if prior.ndim < start.ndim:
        prior = change_dist_size(prior, start.shape)
    in_support = np.isfinite(pm.logp(prior, start).eval(mode="FAST_COMPILE"))
    if not in_support.all():
        start = np.where(in_support, start, support_point(prior).eval(mode="FAST_COMPILE"))
    return pm.CustomDist(
        name,
        dist=lambda size: change_dist_size(prior, (), expand=True),
        support_point=lambda variable, size: pt.as_tensor(start),
        default_transform=build_whitening_transform(prior, start, covariance_factor),
        dims=dims or None,
    )


def build_floored_logp(dist: TensorVariable, value: TensorVariable) -> TensorVariable:
    """Return ``max(logp(dist, value), LOGP_FLOOR)``, with a finite gradient at floored entries."""
    value, logp = pt.as_tensor(value), pm.logp(dist, value)
    is_floored = ~(logp > LOGP_FLOOR)
    likeliest_value = value.ravel()[pt.switch(is_floored, LOGP_FLOOR, logp).argmax()]
    safe_value = pt.switch(is_floored, likeliest_value, value)
    return pt.switch(is_floored, LOGP_FLOOR, pm.logp(dist, safe_value))


def replace_likelihood(name: str, pseudo: TensorVariable, ordinary: TensorVariable) -> None:
    """Add the potential ``pseudo - ordinary.sum()`` for the observed variable `name`.

    The variable is unchanged, so predictive draws and ``log_likelihood`` use its distribution.
    """
    potential = pm.Potential(name + CORRECTION_SUFFIX, pseudo - ordinary.sum())
    pymc_api.exempt_from_predictive_warning(pm.modelcontext(None), potential)


class Floored(SymbolicRandomVariable):
    """A distribution wrapper whose log density is that of `build_floored_logp`."""

    extended_signature = "()->()"

    @classmethod
    def rv_op(cls, dist: TensorVariable, size: Any = None) -> TensorVariable:
        """Wrap an unnamed copy of `dist`."""
        dist, inner = dist.owner.clone().outputs[dist.index], dist.type()
        dist.name = None
        return cls(inputs=[inner], outputs=[inner.copy()])(dist)


pymc_api.set_distribution_name(Floored, "Floored")
pymc_api.register_logp(Floored, lambda value, dist: build_floored_logp(dist, value))


class RescalingTransform(Transform):
    """The transform ``value = inner.backward(center + scale * rescaled)``.

    Unlike `WhiteningTransform`, it supports priors of any shape that depend on other variables.
    """

    name = "rescaled"

    def __init__(
        self, inner: Transform | None, center: Array, scale: Array, core_ndim: int
    ) -> None:
        self.inner, self.center, self.scale = inner, center, scale
        self.ndim_supp = core_ndim if inner is None else inner.ndim_supp

    def forward(self, value: TensorVariable, *inputs: Any) -> TensorVariable:
        """Return the rescaled coordinates of `value`."""
        unconstrained = value if self.inner is None else self.inner.forward(value, *inputs)
        return (unconstrained - self.center) / self.scale

    def backward(self, value: TensorVariable, *inputs: Any) -> TensorVariable:
        """Return the variable at the rescaled coordinates `value`."""
        unconstrained = self.center + self.scale * value
        return unconstrained if self.inner is None else self.inner.backward(unconstrained, *inputs)

    def log_jac_det(self, value: TensorVariable, *inputs: Any) -> TensorVariable:
        """Return the log determinant of the Jacobian of `backward`."""
        log_scale = np.log(self.scale)
        if self.inner is None:
            return (pt.zeros_like(value) + log_scale).sum(axis=tuple(range(-self.ndim_supp, 0)))
        inner = self.inner.log_jac_det(self.center + self.scale * value, *inputs)
        return inner + log_scale.sum(axis=tuple(range(inner.ndim, value.ndim)))


def set_transform(model: pm.Model, variable: TensorVariable, transform: Transform | None) -> None:
    """Replace the transform and the value variable of a free variable."""
    del model.values_to_rvs[model.rvs_to_values[variable]]
    model.create_value_var(variable, transform=transform, default_transform=None)


def get_original_transform(model: pm.Model, variable: TensorVariable) -> Transform | None:
    """Return the transform that `variable` had before `set_initial_point`."""
    transform = model.rvs_to_transforms[variable]
    return transform.inner if isinstance(transform, RescalingTransform) else transform


def set_initial_point(
    model: pm.Model, variable: TensorVariable, value: Array, center: Array, scale: Array
) -> None:
    """Start chains at `value`, with unconstrained coordinates `center` jittered by `scale`."""
    core_ndim = getattr(variable.owner.op, "ndim_supp", 0) or 0
    inner = get_original_transform(model, variable)
    set_transform(model, variable, RescalingTransform(inner, center, scale, core_ndim))
    pymc_api.set_copyable_initval(model, variable, value)
