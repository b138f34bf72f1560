"""The error distributions behind the logit, probit and complementary log-log links."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import pytensor.tensor as pt
from scipy.special import log_expit, log_ndtr, logit, ndtri

from hellingerpm.numerics.compilation import Array

# Beyond this argument the complementary log-log density is below 1e-170; soon after, it underflows.
_MAX_CLOGLOG_ARGUMENT = 6.0


class LatentError(NamedTuple):
    """A standard distribution F, whose inverse is a link. Only `build_log_cdf` takes tensors."""

    build_log_cdf: Callable[[Any], Any]
    log_cdf: Callable[[Array], Array]
    log_density: Callable[[Array], Array]
    quantile: Callable[[Array], Array]


def _build_normal_log_cdf(value: Any) -> Any:
    # Each branch gets an argument of its own sign, so that the other's gradient is finite.
    negative, positive = pt.switch(value < 0, value, 0.0), pt.switch(value < 0, 0.0, value)
    return pt.switch(
        value < 0,
        pt.log(pt.erfcx(-negative / np.sqrt(2)) / 2) - negative**2 / 2,
        pt.log1p(-pt.erfc(positive / np.sqrt(2)) / 2),
    )


def _build_cloglog_hazard(value: Any) -> Any:
    """Return ``exp(value)``, continued linearly beyond `_MAX_CLOGLOG_ARGUMENT`."""
    bounded = pt.minimum(value, _MAX_CLOGLOG_ARGUMENT)
    return pt.exp(bounded) + value - bounded


def compute_log1mexp(value: Array) -> Array:
    """Return ``log(1 - exp(value))`` for negative values, with full precision at both ends."""
    with np.errstate(all="ignore"):
        return np.where(value > -np.log(2), np.log(-np.expm1(value)), np.log1p(-np.exp(value)))


def _compute_cloglog_hazard(value: Array) -> Array:
    return np.exp(np.minimum(value, _MAX_CLOGLOG_ARGUMENT))


LATENT_ERRORS = {
    "logit": LatentError(
        lambda value: -pt.softplus(-value),
        log_expit,
        lambda value: log_expit(value) + log_expit(-value),
        logit,
    ),
    "probit": LatentError(
        _build_normal_log_cdf, log_ndtr, lambda value: -(value**2 + np.log(2 * np.pi)) / 2, ndtri
    ),
    "cloglog": LatentError(
        lambda value: pt.log1mexp(-_build_cloglog_hazard(value)),
        lambda value: compute_log1mexp(-_compute_cloglog_hazard(value)),
        lambda value: np.minimum(value, _MAX_CLOGLOG_ARGUMENT) - _compute_cloglog_hazard(value),
        lambda probability: np.log(-np.log1p(-probability)),
    ),
}
