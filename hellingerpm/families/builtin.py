"""The basic families. `catalog` adds those that are built from them."""

from operator import itemgetter
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from scipy.special import expit, logit, polygamma

from hellingerpm.families.family import Family
from hellingerpm.numerics.compilation import Array

NORMAL = Family(
    "normal",
    pm.Normal,
    lambda mu, log_sigma: {"mu": mu, "sigma": pt.exp(log_sigma)},
    nuisance=("sigma",),
    fisher=lambda mu, log_sigma: (np.exp(-2 * log_sigma), 0.0, 2.0),
    initial_nuisance=lambda location, scale: (np.log(scale),),
    exact_quantile_residual=lambda y, mu, log_sigma: (y - mu) * pt.exp(-log_sigma),
    location_scale=True,
)

KNOWN_NORMAL = Family(
    "normal",
    pm.Normal,
    lambda mu, sigma: {"mu": mu, "sigma": sigma},
    fisher=lambda mu, sigma: (sigma**-2.0,),
    known_parameter="sigma",
    exact_quantile_residual=lambda y, mu, sigma: (y - mu) / sigma,
    location_scale=True,
)


def _compute_student_t_fisher(sigma: Array, nu: Array) -> tuple[Any, ...]:
    trigamma_difference = (polygamma(1, nu / 2) - polygamma(1, (nu + 1) / 2)) / 4
    return (
        (nu + 1) / (nu + 3) / sigma**2, 0.0, 0.0,
        2 * nu / (nu + 3), -2 * nu / ((nu + 1) * (nu + 3)),
        nu**2 * (trigamma_difference - (nu + 5) / (2 * nu * (nu + 1) * (nu + 3))),
    )  # fmt: skip


STUDENT_T = Family(
    "student_t",
    pm.StudentT,
    lambda mu, log_sigma, log_nu: {"mu": mu, "sigma": pt.exp(log_sigma), "nu": pt.exp(log_nu)},
    nuisance=("sigma", "nu"),
    links=("identity", "log", "log"),
    fisher=lambda mu, log_sigma, log_nu: _compute_student_t_fisher(
        np.exp(log_sigma), np.exp(log_nu)
    ),
    initial_nuisance=lambda location, scale: (np.log(0.9 * scale), np.log(6.0)),
    majorizer_curvature=lambda y, mu, log_sigma, log_nu: (
        (np.exp(log_nu) + 1) / (np.exp(log_nu + 2 * log_sigma) + (y - mu) ** 2)
    ),
    location_scale=True,
    nuisance_bounds=((-np.inf, np.inf), (np.log(0.5), np.log(300.0))),
)

KNOWN_STUDENT_T = Family(
    "student_t",
    pm.StudentT,
    lambda mu, log_nu, sigma: {"mu": mu, "sigma": sigma, "nu": pt.exp(log_nu)},
    nuisance=("nu",),
    fisher=lambda mu, log_nu, sigma: itemgetter(0, 2, 5)(
        _compute_student_t_fisher(sigma, np.exp(log_nu))
    ),
    known_parameter="sigma",
    initial_nuisance=lambda location, scale: (np.log(6.0),),
    location_scale=True,
    nuisance_bounds=STUDENT_T.nuisance_bounds[1:],
)

# |x| is smoothed over this many scale units, so that the gradient has a root.
_ABS_SMOOTHING_WIDTH = 0.1
# Keeps the expected score of a Laplace scale zero under that smoothing.
_ABS_CONSISTENCY_FACTOR = 1.0103


def smooth_abs(standardized: Any) -> Any:
    """Return a differentiable approximation of ``abs(standardized)``."""
    return _ABS_CONSISTENCY_FACTOR * pt.sqrt(standardized**2 + _ABS_SMOOTHING_WIDTH**2)


LAPLACE = Family(
    "laplace",
    pm.Laplace,
    lambda mu, log_b: {"mu": mu, "b": pt.exp(log_b)},
    nuisance=("b",),
    fisher=lambda mu, log_b: (np.exp(-2 * log_b), 0.0, 1.0),
    initial_nuisance=lambda location, scale: (np.log(0.95 * scale),),
    smoothed_logp=lambda y, mu, log_b: -smooth_abs((y - mu) * pt.exp(-log_b)) - log_b - np.log(2),
    majorizer_curvature=lambda y, mu, log_b: (
        np.exp(-log_b) / np.hypot(y - mu, _ABS_SMOOTHING_WIDTH * np.exp(log_b))
    ),
    location_scale=True,
)

POSITIVE_SUPPORT: dict[str, Any] = {
    "link": "log",
    "support": lambda y, known_values: y > 0,
    "support_text": "positive",
    "linearize": lambda y, known_values: np.log(y),
}
PROPORTION_SUPPORT: dict[str, Any] = {
    "link": "logit",
    "support": lambda y, known_values: (y > 0) & (y < 1),
    "support_text": "strictly between 0 and 1",
    "linearize": lambda y, known_values: logit(y),
}
COUNT_SUPPORT: dict[str, Any] = {
    "link": "log",
    "support": lambda y, known_values: (y >= 0) & (y == np.round(y)),
    "support_text": "a whole number of 0 or more",
    "linearize": lambda y, known_values: np.log(y + 0.5),
}

LOGNORMAL = Family(
    "lognormal",
    pm.LogNormal,
    NORMAL.parameters,
    nuisance=("sigma",),
    fisher=NORMAL.fisher,
    initial_nuisance=NORMAL.initial_nuisance,
    exact_quantile_residual=lambda y, mu, log_sigma: (pt.log(y) - mu) * pt.exp(-log_sigma),
    **POSITIVE_SUPPORT,
)

GAMMA = Family(
    "gamma",
    pm.Gamma,
    lambda eta, log_alpha: {"alpha": pt.exp(log_alpha), "beta": pt.exp(log_alpha - eta)},
    nuisance=("alpha",),
    links=("log", "log"),
    coordinates=lambda alpha, beta: (pt.log(alpha / beta), pt.log(alpha)),
    fisher=lambda eta, log_alpha: (
        np.exp(log_alpha),
        0.0,
        np.exp(2 * log_alpha) * polygamma(1, np.exp(log_alpha)) - np.exp(log_alpha),
    ),
    initial_nuisance=lambda location, scale: (np.log(1 / scale**2 + 0.5 / scale),),
    **POSITIVE_SUPPORT,
)

WEIBULL = Family(
    "weibull",
    pm.Weibull,
    lambda eta, log_alpha: {"alpha": pt.exp(log_alpha), "beta": pt.exp(eta)},
    nuisance=("alpha",),
    links=("log", "log"),
    coordinates=lambda alpha, beta: (pt.log(beta), pt.log(alpha)),
    fisher=lambda eta, log_alpha: (
        np.exp(2 * log_alpha),
        -np.exp(log_alpha) * (1 - np.euler_gamma),
        np.pi**2 / 6 + (1 - np.euler_gamma) ** 2,
    ),  # fmt: skip
    initial_nuisance=lambda location, scale: (np.log(1.15 / scale),),
    **POSITIVE_SUPPORT,
)

EXPONENTIAL = Family(
    "exponential",
    pm.Exponential,
    lambda eta: {"lam": pt.exp(-eta)},
    links=("log",),
    coordinates=lambda lam: (-pt.log(lam),),
    fisher=lambda eta: (1.0,),
    **POSITIVE_SUPPORT,
)


def _compute_beta_fisher(eta: Array, log_nu: Array) -> tuple[Array, ...]:
    nu, mean, complement = np.exp(log_nu), expit(eta), expit(-eta)
    trigamma_alpha, trigamma_beta = polygamma(1, nu * mean), polygamma(1, nu * complement)
    alpha_derivative = nu * mean * complement
    return (
        alpha_derivative**2 * (trigamma_alpha + trigamma_beta),
        alpha_derivative * nu * (mean * trigamma_alpha - complement * trigamma_beta),
        nu**2 * (mean**2 * trigamma_alpha + complement**2 * trigamma_beta - polygamma(1, nu)),
    )


BETA = Family(
    "beta",
    pm.Beta,
    lambda eta, log_nu: {
        "alpha": pt.sigmoid(eta) * pt.exp(log_nu),
        "beta": pt.sigmoid(-eta) * pt.exp(log_nu),
    },
    nuisance=("nu",),
    links=("log", "log"),
    coordinates=lambda alpha, beta: (pt.log(alpha / beta), pt.log(alpha + beta)),
    fisher=_compute_beta_fisher,
    initial_nuisance=lambda location, scale: (
        np.log(1 + 1 / (expit(location) * expit(-location) * scale**2)),
    ),
    **PROPORTION_SUPPORT,
)

NEGATIVE_BINOMIAL = Family(
    "negative_binomial",
    pm.NegativeBinomial,
    lambda eta, log_alpha: {"mu": pt.exp(eta), "alpha": pt.exp(log_alpha)},
    nuisance=("alpha",),
    links=("log", "log"),
    fisher=lambda eta, log_alpha: (np.exp(log_alpha) * expit(eta - log_alpha), 0.0, None),
    initial_nuisance=lambda location, scale: (-np.log(max(scale**2 - np.exp(-location), 0.05)),),
    nuisance_bounds=((np.log(1e-6), np.log(1e5)),),
    **COUNT_SUPPORT,
)

POISSON = Family(
    "poisson",
    pm.Poisson,
    lambda eta: {"mu": pt.exp(eta)},
    links=("log",),
    fisher=lambda eta: (np.exp(eta),),
    overdispersed=NEGATIVE_BINOMIAL,
    **COUNT_SUPPORT,
)


def _is_binomial_count(y: Array, n: Any) -> Array:
    return (y >= 0) & (y <= n) & (y == np.round(y))


def _linearize_binomial(y: Array, n: Any) -> Array:
    return np.log((y + 0.5) / (n - y + 0.5))


BETA_BINOMIAL = Family(
    "beta_binomial",
    pm.BetaBinomial,
    lambda eta, log_nu, n: BETA.parameters(eta, log_nu) | {"n": n.astype("int64")},
    nuisance=("nu",),
    link="logit",
    # The quasi-likelihood information, which serves as a metric only.
    fisher=lambda eta, log_nu, n: (
        n * expit(eta) * expit(-eta) / (1 + (n - 1) * expit(-log_nu)),
        0.0,
        None,
    ),
    known_parameter="n",
    support=_is_binomial_count,
    linearize=_linearize_binomial,
    initial_nuisance=BETA.initial_nuisance,
    nuisance_bounds=((np.log(0.1), np.log(1e9)),),
)

BINOMIAL = Family(
    "binomial",
    pm.Binomial,
    lambda eta, n: {"p": pt.sigmoid(eta), "n": n.astype("int64")},
    link="logit",
    links=("logit",),
    fisher=lambda eta, n: (n * expit(eta) * expit(-eta),),
    known_parameter="n",
    support=_is_binomial_count,
    support_text="a whole number from 0 to trials",
    linearize=_linearize_binomial,
    overdispersed=BETA_BINOMIAL,
)

BERNOULLI = Family(
    "bernoulli",
    pm.Bernoulli,
    lambda eta: {"p": pt.sigmoid(eta)},
    link="logit",
    links=("logit",),
    fisher=lambda eta: (expit(eta) * expit(-eta),),
    support=lambda y, known_values: (y == 0) | (y == 1),
    support_text="0 or 1",
    linearize=lambda y, known_values: np.log((y + 0.5) / (1.5 - y)),
    level_count=2,
)


FAMILIES = {
    family.name: family
    for family in (
        NORMAL, STUDENT_T, LAPLACE, LOGNORMAL, GAMMA, WEIBULL, EXPONENTIAL, BETA,
        POISSON, NEGATIVE_BINOMIAL, BINOMIAL, BERNOULLI,
    )
}  # fmt: skip


def get_student_t_family(normal: Family) -> Family:
    """Return the Student-t family, with a known scale if `normal` has one."""
    return STUDENT_T if normal.known_parameter is None else KNOWN_STUDENT_T
