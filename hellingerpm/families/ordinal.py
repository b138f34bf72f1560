"""The cumulative link family of ordered categories, coded 0, 1, ...

``P(Y <= k) = F(c_k - eta)``. The first threshold is zero, since the predictor has an intercept. The
nuisance parameters are the gaps between consecutive thresholds, which keeps them in order.
"""

from collections.abc import Sequence
from functools import cache
from itertools import accumulate, combinations_with_replacement
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pytensor.tensor import TensorVariable
from scipy.special import ndtr

from hellingerpm.families.family import Family
from hellingerpm.families.latent_errors import LATENT_ERRORS, LatentError
from hellingerpm.numerics.compilation import Array

# The graph, and the time to compile it, grow with the number of levels.
MAX_LEVEL_COUNT = 15


class _CumulativeAdapter:
    """An adapter with the interface of a PyMC class, which takes `eta` and each gap."""

    def __init__(self, error: LatentError) -> None:
        self.error = error

    def _build_probabilities(self, eta: Any, **gaps: Any) -> TensorVariable:
        thresholds = accumulate(gaps.values(), initial=0.0)
        cdf = [pt.exp(self.error.build_log_cdf(threshold - eta)) for threshold in thresholds]
        differences = [upper - lower for lower, upper in zip([0.0, *cdf], [*cdf, 1.0])]
        return pt.stack(pt.broadcast_arrays(*differences), axis=-1)

    def dist(self, **values: Any) -> TensorVariable:
        return pm.Categorical.dist(self._build_probabilities(**values))

    def __call__(self, name: str, observed: Array, dims: str, **values: Any) -> TensorVariable:
        probabilities = self._build_probabilities(**values)
        return pm.Categorical(name, probabilities, observed=observed, dims=dims)


def _build_log_cdf(error: LatentError, y: Any, eta: Any, log_gaps: Sequence[Any]) -> Any:
    """Return the log CDF at a level `y` of 0 or more."""
    threshold = sum((y > index) * pt.exp(log_gap) for index, log_gap in enumerate(log_gaps))
    return pt.switch(y > len(log_gaps), 0.0, error.build_log_cdf(threshold - eta))


def _build_logp(error: LatentError, y: Any, eta: Any, log_gaps: Sequence[Any]) -> Any:
    upper, lower = (_build_log_cdf(error, level, eta, log_gaps) for level in (y, y - 1))
    return upper + pt.switch(y > 0, pt.log1mexp(pt.switch(y > 0, lower - upper, -1.0)), 0.0)


def compute_thresholds(log_gaps: Sequence[Array]) -> list[Any]:
    """Return the thresholds between the levels, of which the first is zero."""
    return list(accumulate(map(np.exp, log_gaps), initial=0.0))


def compute_level_probabilities(link: str, point: Sequence[Array]) -> Array:
    """Return the probability of each level, of shape (levels, batch, rows)."""
    eta, *log_gaps = point
    log_cdf = [LATENT_ERRORS[link].log_cdf(value - eta) for value in compute_thresholds(log_gaps)]
    upper = np.array([*log_cdf, 0 * log_cdf[0]])
    # Differences of the log CDF have full relative precision in both tails.
    return -np.exp(upper) * np.expm1(-np.diff(upper, axis=0, prepend=-np.inf))


@np.errstate(all="ignore")
def _compute_fisher(link: str, point: Sequence[Array]) -> list[Array]:
    """Sum ``dp dp' / p`` over the levels, where dp is the gradient of a level's probability."""
    eta, *log_gaps = point
    log_density = LATENT_ERRORS[link].log_density
    densities = np.exp([log_density(value - eta) for value in compute_thresholds(log_gaps)])
    indices = np.arange(len(densities))[:, None, None]
    # The derivative of each threshold minus eta, by each coordinate.
    slopes = [-1.0, *((indices > k) * np.exp(log_gap) for k, log_gap in enumerate(log_gaps))]
    roots = np.sqrt(compute_level_probabilities(link, point) + 1e-200)
    scaled = [np.diff(densities * slope, axis=0, prepend=0, append=0) / roots for slope in slopes]
    return [np.einsum("lbr,lbr->br", *pair) for pair in combinations_with_replacement(scaled, 2)]


@cache
def build_cumulative_family(level_count: int, link: str) -> Family:
    """Return the family of `level_count` ordered levels; `link` is a key of `LATENT_ERRORS`."""
    error = LATENT_ERRORS[link]
    names = tuple(f"gap_{index}" for index in range(1, level_count - 1))
    # The thresholds of equally frequent levels start the fit.
    thresholds = error.quantile(np.arange(1, level_count) / level_count)

    def compute_quantiles(residuals: Array, eta: Array, *log_gaps: Array) -> Array:
        latent = eta + error.quantile(ndtr(residuals))
        return np.sum([latent > value for value in compute_thresholds(log_gaps)], axis=0) + 0.0

    return Family(
        "cumulative",
        _CumulativeAdapter(error),
        lambda eta, *log_gaps: {"eta": eta} | dict(zip(names, map(pt.exp, log_gaps))),
        nuisance=names,
        link=link,
        has_chosen_link=link != "logit",
        links=("identity",) + ("log",) * len(names),
        fisher=lambda *point: _compute_fisher(link, point),
        linearize=lambda y, known_values: error.quantile((y + 0.5) / level_count) - thresholds[0],
        initial_nuisance=lambda location, scale: np.log(np.diff(thresholds)).tolist(),
        exact_quantile=compute_quantiles,
        mean=lambda *point: np.tensordot(
            np.arange(level_count), compute_level_probabilities(link, point), 1
        ),
        surrogate_logp=lambda y, eta, *log_gaps: _build_logp(error, y, eta, log_gaps),
        log_cdf=lambda y, eta, *log_gaps: _build_log_cdf(error, y, eta, log_gaps),
        level_count=level_count,
        constructor=(build_cumulative_family, (level_count, link)),
    )
