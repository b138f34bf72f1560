"""A family under another link than its default."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import pytensor.tensor as pt
from scipy.special import expit, log_expit, logit

from hellingerpm.families.family import Family
from hellingerpm.families.latent_errors import LATENT_ERRORS, LatentError, compute_log1mexp
from hellingerpm.numerics.compilation import Array

# The normal score of a probability of 1e-196. Beyond it the log odds have no finite gradient.
_MAX_PROBIT = 30.0
# A real response under a link that needs a positive mean is linearized as at least this fraction
# of the upper quartile of the magnitudes. It affects only the initial estimate.
_MIN_RELATIVE_RESPONSE = 0.05


class PredictorMap(NamedTuple):
    """The map from a link's predictor to that of the family's default link.

    `symbolic` takes tensors. The map itself, its derivative and its inverse take arrays.
    """

    symbolic: Callable[[Any], Any]
    forward: Callable[[Array], Array]
    slope: Callable[[Array], Array]
    inverse: Callable[[Array], Array]


def _build_checked_log(eta: Any) -> Any:
    # Without the switch, PyTensor would simplify exp(log(eta)) and accept a negative mean.
    return pt.log(pt.switch(eta > 0, eta, np.nan))


def _make_log_odds_map(error: LatentError) -> PredictorMap:
    def build_log_odds(eta: Any) -> Any:
        log_cdf = error.build_log_cdf(pt.clip(eta, -_MAX_PROBIT, _MAX_PROBIT))
        return log_cdf - pt.log1mexp(log_cdf)

    def compute_log_odds(eta: Array) -> Array:
        log_cdf = error.log_cdf(np.clip(eta, -_MAX_PROBIT, _MAX_PROBIT))
        return log_cdf - compute_log1mexp(log_cdf)

    def compute_slope(eta: Array) -> Array:
        log_odds = compute_log_odds(eta)
        return np.exp(error.log_density(eta) - log_expit(log_odds) - log_expit(-log_odds))

    return PredictorMap(
        build_log_odds, compute_log_odds, compute_slope, lambda value: error.quantile(expit(value))
    )


# By the default link, then by the link that replaces it.
PREDICTOR_MAPS = {
    "identity": {
        "log": PredictorMap(pt.exp, np.exp, np.exp, np.log),
        "sqrt": PredictorMap(pt.sqr, np.square, lambda eta: 2 * eta, np.sqrt),
    },
    "log": {
        "identity": PredictorMap(_build_checked_log, np.log, np.reciprocal, np.exp),
        "sqrt": PredictorMap(
            lambda eta: 2 * _build_checked_log(eta),
            lambda eta: 2 * np.log(eta),
            lambda eta: 2 / eta,
            lambda value: np.exp(value / 2),
        ),
    },
    "logit": {
        "probit": _make_log_odds_map(LATENT_ERRORS["probit"]),
        "cloglog": _make_log_odds_map(LATENT_ERRORS["cloglog"]),
        "log": PredictorMap(
            lambda eta: eta - pt.log1mexp(eta),
            lambda eta: eta - compute_log1mexp(eta),
            lambda eta: -1 / np.expm1(eta),
            log_expit,
        ),
        "identity": PredictorMap(pt.special.logit, logit, lambda p: 1 / (p * (1 - p)), expit),
    },
}


@cache
def build_linked_family(base: Family, link: str) -> Family:
    """Return `base` with `link` between the location of its responses and the predictor."""
    if link == base.link:
        return base
    symbolic, forward, slope, inverse = PREDICTOR_MAPS[base.link][link]

    def compose(function: Any, transform: Callable[[Any], Any]) -> Any:
        """Transform the predictor of a function that takes a response, then a point."""
        return function and (lambda y, eta, *rest: function(y, transform(eta), *rest))

    @np.errstate(all="ignore")
    def compute_fisher(eta: Array, *rest: Array) -> Sequence[Any]:
        assert base.fisher is not None
        (first, *entries), slopes = base.fisher(forward(eta), *rest), slope(eta)
        cross_entries = [entry * slopes for entry in entries[: len(base.nuisance)]]
        return first * slopes**2, *cross_entries, *entries[len(base.nuisance) :]

    def linearize(y: Array, known_values: Array | None) -> Array:
        if base.linearize is not None:
            return inverse(base.linearize(y, known_values))
        return inverse(np.maximum(y, _MIN_RELATIVE_RESPONSE * np.quantile(np.abs(y), 0.75)))

    def compute_initial_nuisance(location: Any, scale: float) -> Sequence[float]:
        return base.initial_nuisance(float(forward(location)), scale * abs(float(slope(location))))

    curvature = compose(base.majorizer_curvature, forward)
    return replace(
        base,
        link=link,
        has_chosen_link=True,
        parameters=lambda eta, *rest: base.parameters(symbolic(eta), *rest),
        fisher=compute_fisher,
        linearize=linearize,
        initial_nuisance=compute_initial_nuisance,
        exact_quantile_residual=compose(base.exact_quantile_residual, symbolic),
        exact_quantile=compose(base.exact_quantile, forward),
        mean=lambda eta, *rest: base.compute_mean([forward(eta), *rest]),
        surrogate_logp=compose(base.surrogate_logp, symbolic),
        smoothed_logp=compose(base.smoothed_logp, symbolic),
        majorizer_curvature=curvature
        and (lambda y, eta, *rest: curvature(y, eta, *rest) * slope(eta) ** 2),
        location_scale=False,
        overdispersed=base.overdispersed and build_linked_family(base.overdispersed, link),
        constructor=(build_linked_family, (base, link)),
    )
