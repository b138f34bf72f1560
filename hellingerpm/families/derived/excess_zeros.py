"""Zero-inflated and hurdle families, with PyMC's parameter `psi`.

A zero-inflated response comes from the base family with probability psi, and is otherwise zero. A
hurdle response is positive with probability psi, and then comes from the base family without its
zeros.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from itertools import combinations_with_replacement
from typing import Any, ClassVar

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from scipy.special import expit, ndtr, ndtri

from hellingerpm.families.family import Family, get_fields
from hellingerpm.numerics.compilation import Array

# By the family's name: PyMC's class.
EXCESS_ZERO_CLASSES = {
    "zero_inflated_poisson": pm.ZeroInflatedPoisson,
    "zero_inflated_negative_binomial": pm.ZeroInflatedNegativeBinomial,
    "zero_inflated_binomial": pm.ZeroInflatedBinomial,
    "hurdle_poisson": pm.HurdlePoisson,
    "hurdle_negative_binomial": pm.HurdleNegativeBinomial,
    "hurdle_gamma": pm.HurdleGamma,
    "hurdle_lognormal": pm.HurdleLogNormal,
}
# A soft bound on the log odds of psi, which are infinite if there are no excess zeros.
_MAX_LOG_ODDS = np.log(1e5)


@dataclass(frozen=True, eq=False, kw_only=True)
class ExcessZeroFamily(Family):
    """A family whose last nuisance coordinate is the log odds of psi."""

    base: Family
    is_hurdle: bool

    def split_point(self, point: Sequence[Array]) -> tuple[list[Array], Array]:
        """Return the point of the base family, and psi."""
        base_point, log_odds = _split_point(self.base, point)
        return base_point, expit(log_odds)

    def draw_responses(self, point: Sequence[Array], rng: np.random.Generator) -> Array:
        """Return one random response for each entry of the predictor."""
        base_point, psi = self.split_point(point)
        y = self.base.draw_responses(base_point, rng)
        if self.is_hurdle and self.discrete and (is_zero := y == 0).any():
            # Each zero is drawn again, from the positive counts by inversion.
            redrawn = [np.broadcast_to(part, y.shape)[is_zero, None] for part in base_point]
            survival = -np.expm1(_evaluate_at_zero(self.base, redrawn)[0])
            residuals = -ndtri(np.maximum(survival * rng.random(survival.shape), 1e-15))
            y[is_zero] = np.maximum(self.base.compute_quantiles(residuals, redrawn)[:, 0], 1.0)
        return np.where(rng.random(y.shape) < psi, y, 0.0)


@dataclass(frozen=True, eq=False, kw_only=True)
class ContinuousHurdleFamily(ExcessZeroFamily):
    """A positive continuous family with an atom at zero.

    The quantile residuals are those of the positive part, so that a value far below the others is
    an outlier although it is next to the atom. A zero's residual covers the whole line.
    """

    has_atoms: ClassVar[bool] = True

    def compute_quantile_residuals(
        self, y: Array, point: Sequence[Array], logp: Array
    ) -> tuple[Array, Array]:
        """Return the base family's residual of each positive response."""
        residuals = self.base.compute_quantile_residuals(y, self.split_point(point)[0], logp)[0]
        return np.where(y == 0, -np.inf, residuals), np.where(y == 0, np.inf, residuals)

    def compute_quantiles(self, residuals: Array, point: Sequence[Array]) -> Array:
        """Return the quantiles of the whole distribution, atom included."""
        base_point, psi = self.split_point(point)
        survival = ndtr(-residuals) / psi
        base_residuals = -ndtri(np.where(survival < 1, survival, 0.5))
        return np.where(survival < 1, self.base.compute_quantiles(base_residuals, base_point), 0.0)

    def resample_responses(
        self, lower: Array, upper: Array, point: Sequence[Array], rng: np.random.Generator
    ) -> Array:
        """Map each residual to a response at `point`; that of a zero gives a zero."""
        y = self.base.resample_responses(lower, upper, self.split_point(point)[0], rng)
        return np.where(lower < upper, 0.0, y)


def _split_point(base: Family, point: Sequence[Any]) -> tuple[list[Any], Any]:
    index = 1 + len(base.nuisance)
    return [*point[:index], *point[index + 1 :]], point[index]


def _evaluate_at_zero(base: Family, point: Sequence[Array]) -> Sequence[Array]:
    """Return the base family's log probability of a zero, then its scores."""
    if not base.discrete:
        return [np.array(-np.inf), *np.zeros(1 + len(base.nuisance))]
    return base.compute_logp_and_scores(np.zeros(point[0].shape), point)


def _build_logp(base: Family, is_hurdle: bool, y: Any, point: Sequence[Any]) -> Any:
    base_point, log_odds = _split_point(base, point)
    log_psi, log_complement = -pt.softplus(-log_odds), -pt.softplus(log_odds)
    if not is_hurdle:
        logp = base.logp(y, *base_point)
        at_zero = log_complement + pt.softplus(log_odds + logp)
        return pt.switch(pt.eq(y, 0), at_zero, log_psi + logp)
    # A zero is replaced in the input, since its log density has no finite gradient.
    logp = base.logp(pt.switch(pt.eq(y, 0), 1.0, y), *base_point)
    if base.discrete:
        logp -= pt.log1mexp(base.logp(pt.zeros_like(y), *base_point))
    return pt.switch(pt.eq(y, 0), log_complement, log_psi + logp)


def _build_log_cdf(base: Family, is_hurdle: bool, y: Any, point: Sequence[Any]) -> Any:
    base_point, log_odds = _split_point(base, point)
    survival = -pt.expm1(base.build_log_cdf(y, *base_point))
    if is_hurdle and base.discrete:
        survival /= -pt.expm1(base.logp(pt.zeros_like(y), *base_point))
    return pt.switch(y < 0, -np.inf, pt.log1p(-pt.sigmoid(log_odds) * survival))


@np.errstate(all="ignore")
def _compute_fisher(base: Family, is_hurdle: bool, point: Sequence[Array]) -> list[Any]:
    """Return the information from the base family's, and from its scores at zero."""
    assert base.fisher is not None
    base_point, log_odds = _split_point(base, point)
    psi, complement = expit(log_odds), expit(-log_odds)
    log_zero, *scores = _evaluate_at_zero(base, base_point)
    zero, positive = np.exp(log_zero), -np.expm1(log_zero)
    if is_hurdle:
        factor, loss = psi / positive, psi * zero / positive**2
        cross_factor, psi_entry = 0.0 * psi, psi * complement
    else:
        excess_fraction = complement / (complement + psi * zero)
        factor, loss = psi, psi * zero * excess_fraction
        cross_factor, psi_entry = -loss, psi * complement * positive * excess_fraction
    pairs = combinations_with_replacement(range(len(scores)), 2)
    entries = []
    for (j, k), entry in zip(pairs, base.fisher(*base_point)):
        entries.append(None if entry is None else factor * entry - loss * scores[j] * scores[k])
        if k == len(scores) - 1:
            entries.append(cross_factor * scores[j])
    return [*entries, psi_entry]


def _compute_mean(base: Family, is_hurdle: bool, point: Sequence[Array]) -> Array:
    base_point, log_odds = _split_point(base, point)
    mean = expit(log_odds) * base.compute_mean(base_point)
    return mean / -np.expm1(_evaluate_at_zero(base, base_point)[0]) if is_hurdle else mean


@cache
def build_excess_zero_family(name: str, base: Family) -> ExcessZeroFamily:
    """Return the family `name`, a key of `EXCESS_ZERO_CLASSES`, over its base family."""
    is_hurdle = name.startswith("hurdle")

    def build_parameters(*point: Any) -> dict[str, Any]:
        base_point, log_odds = _split_point(base, point)
        return base.parameters(*base_point) | {"psi": pt.sigmoid(log_odds)}

    unbounded = ((-np.inf, np.inf),) * len(base.nuisance)
    fields: dict[str, Any] = {
        **get_fields(base),
        "name": name,
        "distribution": EXCESS_ZERO_CLASSES[name],
        "parameters": build_parameters,
        "nuisance": (*base.nuisance, "psi"),
        "nuisance_links": (*base.nuisance_links, "logit"),
        "links": (*base.links, "logit"),
        "coordinates": lambda *values: (
            *base.build_coordinates(values[:-1]),
            pt.special.logit(values[-1]),
        ),
        "fisher": lambda *point: _compute_fisher(base, is_hurdle, point),
        "initial_nuisance": lambda location, scale: (*base.initial_nuisance(location, scale), 0.0),
        "exact_quantile_residual": None,
        "exact_quantile": None,
        "mean": lambda *point: _compute_mean(base, is_hurdle, point),
        "surrogate_logp": lambda y, *point: _build_logp(base, is_hurdle, y, point),
        "log_cdf": lambda y, *point: _build_log_cdf(base, is_hurdle, y, point),
        "nuisance_bounds": (*(base.nuisance_bounds or unbounded), (-_MAX_LOG_ODDS, _MAX_LOG_ODDS)),
        "overdispersed": None,
        "constructor": (build_excess_zero_family, (name, base)),
    }
    if base.discrete:
        return ExcessZeroFamily(**fields, base=base, is_hurdle=is_hurdle)

    def linearize(y: Array, known_values: Array | None) -> Array:
        assert base.linearize is not None
        # A zero says nothing of the positive part, so it takes a typical value.
        return base.linearize(np.where(y == 0, np.median(y[y > 0]), y), known_values)

    fields |= {
        "support": lambda y, known_values: y >= 0,
        "support_text": "0 or more",
        "linearize": linearize,
    }
    return ContinuousHurdleFamily(**fields, base=base, is_hurdle=True)
