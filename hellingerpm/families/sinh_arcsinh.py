"""The sinh-arcsinh family of Jones and Pewsey (2009), for skewed or heavy-tailed noise.

With Z standard normal, skewness s and tail weight t, a response is
``mu + sigma * (sinh(t asinh(Z) + s) - m) / (t cosh(s))``, where m is the mean of the sinh. So `mu`
is the mean, the quantiles near the median are spaced as those of N(mu, sigma²), and s = 0, t = 1 is
that normal distribution.
"""

from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pytensor.tensor import TensorVariable

from hellingerpm.families.family import Family
from hellingerpm.numerics.compilation import Array

# The precision of the ridge on s and log t. Without it, a small
# sample has no finite estimate. `benchmarks/responses.py skewed_noise` measures its effect.
_SHAPE_PRECISION = 6.0
# Expectations over Z use the trapezoid rule in asinh(Z), whose error falls exponentially with the
# number of nodes. At this spacing it is below 1e-6.
_NODE_SPACING = 0.3
_NODES = _NODE_SPACING * np.arange(-9, 10)
_WEIGHTS = np.cosh(_NODES) * np.exp(-(np.sinh(_NODES) ** 2) / 2)
_WEIGHTS /= _WEIGHTS.sum()


def _compute_mean_cosh(module: Any, tail_weight: Any) -> Any:
    """Return the mean of ``cosh(t asinh(Z))``; `module` is NumPy or PyTensor."""
    middle = _NODES.size // 2
    pairs = zip(_NODES[middle + 1 :], _WEIGHTS[middle + 1 :])
    return _WEIGHTS[middle] + sum(2 * w * module.cosh(tail_weight * node) for node, w in pairs)


def _transform(module: Any, z: Any, mu: Any, sigma: Any, skewness: Any, tail_weight: Any) -> Any:
    """Return the quantile at the normal score `z`."""
    mean = module.sinh(skewness) * _compute_mean_cosh(module, tail_weight)
    deviation = module.sinh(tail_weight * module.arcsinh(z) + skewness) - mean
    return mu + sigma * deviation / (tail_weight * module.cosh(skewness))


def _invert(y: Any, mu: Any, sigma: Any, skewness: Any, tail_weight: Any) -> tuple[Any, Any]:
    """Return asinh(Z) of a response, and the value of the sinh that gives it."""
    mean = pt.sinh(skewness) * _compute_mean_cosh(pt, tail_weight)
    value = (y - mu) * (tail_weight * pt.cosh(skewness) / sigma) + mean
    return (pt.arcsinh(value) - skewness) / tail_weight, value


def _build_logp(y: Any, mu: Any, sigma: Any, skewness: Any, tail_weight: Any) -> Any:
    arcsinh_score, value = _invert(y, mu, sigma, skewness, tail_weight)
    squared_score = pt.sinh(arcsinh_score) ** 2
    log_jacobian = (pt.log1p(squared_score) - pt.log1p(value**2)) / 2
    return (
        pt.log(pt.cosh(skewness) / sigma) + log_jacobian - (squared_score + np.log(2 * np.pi)) / 2
    )


def _build_variable(*arguments: Any) -> TensorVariable:
    *parameters, size = arguments
    zeros = pt.zeros_like(pt.broadcast_arrays(*parameters)[0])
    return _transform(pt, pm.Normal.dist(zeros, 1.0, size=size), *parameters)


class _SinhArcsinhAdapter:
    """An adapter with the interface of a PyMC class."""

    _functions = {"dist": _build_variable, "logp": _build_logp}

    def dist(self, **values: Any) -> TensorVariable:
        return pm.CustomDist.dist(*values.values(), **self._functions)

    def __call__(self, name: str, observed: Array, dims: str, **values: Any) -> TensorVariable:
        arguments = values.values()
        return pm.CustomDist(name, *arguments, **self._functions, observed=observed, dims=dims)


def _to_parameters(module: Any, mu: Any, log_sigma: Any, skewness: Any, log_tail: Any) -> tuple:
    return mu, module.exp(log_sigma), skewness, module.exp(log_tail)


def _compute_quantiles(residuals: Array, *point: Array) -> Array:
    return _transform(np, residuals, *_to_parameters(np, *point))


def _compute_fisher(mu: Array, log_sigma: Array, skewness: Array, log_tail: Array) -> list[Array]:
    """Return the expected products of the scores, which depend on `sigma` only by their units."""
    point = [np.zeros((len(skewness), _NODES.size)), 0 * skewness, skewness, log_tail]
    y = _compute_quantiles(np.sinh(_NODES), *point)
    scores = np.stack(SINH_ARCSINH.compute_logp_and_scores(y, point)[1:], axis=1)
    matrix, units = (scores * _WEIGHTS) @ scores.mT, [np.exp(-log_sigma), 1.0, 1.0, 1.0]
    return [matrix[:, j, k, None] * units[j] * units[k] for j, k in zip(*np.triu_indices(4))]


SINH_ARCSINH = Family(
    "sinh_arcsinh",
    _SinhArcsinhAdapter(),
    lambda *point: dict(
        zip(("mu", "sigma", "skewness", "tail_weight"), _to_parameters(pt, *point))
    ),
    nuisance=("sigma", "skewness", "tail_weight"),
    nuisance_links=("log", "identity", "log"),
    links=("identity", "log", "identity", "log"),
    fisher=_compute_fisher,
    initial_nuisance=lambda location, scale: (np.log(scale), 0.0, 0.0),
    exact_quantile_residual=lambda y, *point: pt.sinh(_invert(y, *_to_parameters(pt, *point))[0]),
    exact_quantile=_compute_quantiles,
    mean=lambda mu, *nuisance: mu,
    surrogate_logp=lambda y, *point: _build_logp(y, *_to_parameters(pt, *point)),
    location_scale=True,
    nuisance_precisions=(0.0, _SHAPE_PRECISION, _SHAPE_PRECISION),
)
