"""A continuous family whose responses are known only to within half a rounding step."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import combinations_with_replacement
from typing import Any, ClassVar

import numpy as np
from scipy.special import log_ndtr

from hellingerpm.families.family import Family, get_fields
from hellingerpm.families.kernels import FamilyKernels
from hellingerpm.families.latent_errors import compute_log1mexp
from hellingerpm.numerics.compilation import Array

# The step of the central differences that give the scores, in standard deviations of one row's
# estimate. Their truncation error is about 1e-7 of a score.
_RELATIVE_DIFFERENCE_STEP = 1e-3
# Over this range of the quantile residual, the density at the recorded value takes over from the
# interval's probability, whose differences are lost to rounding error in the CDF.
_TAIL_RANGE = (5.0, 6.0)
# Noise below the rounding error, step / sqrt(12), cannot be estimated. Each row is penalized by
# (rounding error / noise) to this power, which biases a noise of 0.4 steps by 0.2%.
_PENALTY_POWER = 20
# The number of simulated rows that measure the information lost to rounding, to about 5%.
_SIMULATION_ROW_COUNT = 2000


@dataclass(frozen=True, eq=False, kw_only=True)
class RoundedFamily(Family):
    """The likelihood of grouped data: a response y has the density P(|Y - y| < step / 2) / step.

    Attributes
    ----------
    step, origin
        The spacing of the lattice and one of its values: for all rows, or for each.
    extends_to_bounds
        Whether the first and the last interval inside the support reach its bounds. They do unless
        a bound has been recorded, as when short times are rounded to zero.
    difference_steps
        The step of the finite difference in each coordinate.
    dispersion_limit
        The dispersion's coordinate at which the noise equals the rounding error, and its derivative
        by the log of the noise; or None.
    """

    base: Family
    step: Any
    origin: Any
    extends_to_bounds: bool
    difference_steps: tuple[float, ...] = ()
    dispersion_limit: tuple[float, float] | None = None

    has_atoms: ClassVar[bool] = True

    @cached_property
    def kernels(self) -> FamilyKernels:
        """The base family's functions."""
        return self.base.kernels

    def scale_rows(self, noise: Array) -> RoundedFamily:
        """Return the family of responses that have each been divided by their `noise`."""
        assert self.constructor is not None
        base, attributes, efficiency = self.constructor[1]
        lattice = {"step": self.step / noise, "origin": self.origin / noise}
        return _build_family(base, attributes | lattice, efficiency)

    def compute_edges(self, y: Array) -> tuple[Array, Array]:
        """Return the bounds of each response's interval; infinite ones are those of the support."""
        lower, upper = y - self.step / 2, y + self.step / 2
        if (support := self.base.support) is None:
            return lower, upper
        margin = self.step * (0.501 if self.extends_to_bounds else 0.001)
        return (
            np.where(support(lower - margin, None), lower, -np.inf),
            np.where(support(upper + margin, None), upper, np.inf),
        )

    @np.errstate(all="ignore")
    def compute_quantile_residuals(
        self, y: Array, point: Sequence[Array], logp: Array
    ) -> tuple[Array, Array]:
        """Return the quantile residuals of the bounds of each response's interval."""
        lower, upper = (
            np.where(
                np.isinf(edge),
                edge,
                self.base.compute_quantile_residuals(np.where(np.isinf(edge), y, edge), point, y)[
                    0
                ],
            )
            for edge in self.compute_edges(y)
        )
        if self.support is None:
            return lower, upper
        is_outside = y == self.out_of_support
        return np.where(is_outside, np.inf, lower), np.where(is_outside, np.inf, upper)

    @np.errstate(all="ignore")
    def compute_logp_and_scores(self, y: Array, point: Sequence[Array]) -> Sequence[Array]:
        """Return the penalized log density of the intervals, then its scores."""
        logp, *scores = self.compute_grouped_terms(y, point)
        if self.dispersion_limit is not None:
            penalty, slope = _compute_penalty(self.dispersion_limit, point[1])
            logp, scores[1] = logp - penalty, scores[1] - penalty * slope
        return [logp, *scores]

    def compute_grouped_terms(self, y: Array, point: Sequence[Array]) -> list[Array]:
        """Return the log density of the intervals, then its scores."""
        log_probability, distance = self._compute_log_probability(y, point)
        terms = [log_probability - np.log(self.step)]
        for k, difference_step in enumerate(self.difference_steps):
            above, below = (
                self._compute_log_probability(y, [*point[:k], point[k] + shift, *point[k + 1 :]])[0]
                for shift in (difference_step, -difference_step)
            )
            terms.append((above - below) / (2 * difference_step))
        fraction = np.interp(np.nan_to_num(distance, nan=np.inf), _TAIL_RANGE, (0.0, 1.0))
        if not fraction.any():
            return terms
        tail_terms = self.base.compute_logp_and_scores(self.move_inside(y), point)
        return [
            np.where(fraction < 1, term, 0.0) * (1 - fraction)
            + np.where(fraction > 0, tail_term, 0.0) * fraction
            for term, tail_term in zip(terms, tail_terms)
        ]

    def _compute_log_probability(self, y: Array, point: Sequence[Array]) -> tuple[Array, Array]:
        """Return each interval's log probability, and its residuals' distance from zero."""
        lower, upper = self.compute_quantile_residuals(y, point, y)
        # Reflect the upper tail into the lower, where the normal CDF has full precision.
        near, far = np.minimum(upper, -lower), np.minimum(lower, -upper)
        log_near = log_ndtr(near)
        return log_near + compute_log1mexp(log_ndtr(far) - log_near), -near

    def move_inside(self, y: Array) -> Array:
        """Replace each response on a bound of the support by the middle of its interval."""
        if (support := self.base.support) is None:
            return y
        inside = np.where(support(y + self.step / 4, None), y + self.step / 4, y - self.step / 4)
        return np.where(support(y, None) | (y == self.out_of_support), y, inside)

    def round_responses(self, y: Array) -> Array:
        """Return the recorded values of responses of the base family."""
        origin, step = self.origin, self.step
        rounded = origin + step * np.round((y - origin) / step)
        if (support := self.base.support) is None:
            return rounded
        # The lattice may miss a bound of the support by a floating-point error.
        rounded = np.where(
            np.abs(rounded - np.round(rounded)) < 1e-6 * step, rounded.round(), rounded
        )
        is_valid = (support if self.extends_to_bounds else self.support or support)(rounded, None)
        return np.where(is_valid, rounded, rounded + step * np.sign(y - rounded))

    def compute_quantiles(self, residuals: Array, point: Sequence[Array]) -> Array:
        """Return the recorded values of the base family's quantiles."""
        return self.round_responses(self.base.compute_quantiles(residuals, point))

    def draw_responses(self, point: Sequence[Array], rng: np.random.Generator) -> Array:
        """Return the recorded value of a random response for each entry of the predictor."""
        return self.round_responses(self.base.draw_responses(point, rng))


@dataclass(frozen=True, eq=False, kw_only=True)
class RoundedNormalFamily(RoundedFamily):
    """Sheppard's correction: rounding adds step² / 12 to the variance, and leaves the mean.

    Unlike the likelihood of grouped data, it estimates the mean of the recorded values even if they
    are far from normal, as ratings and indicators are.
    """

    def compute_grouped_terms(self, y: Array, point: Sequence[Array]) -> list[Array]:
        """Return the normal log density with the total variance, then its scores."""
        eta, log_sigma = point
        precision = 1 / (np.exp(2 * log_sigma) + self.step**2 / 12)
        score = (y - eta) * precision
        squared_residual = score * (y - eta)
        logp = (np.log(precision / (2 * np.pi)) - squared_residual) / 2
        return [logp, score, (squared_residual - 1) * np.exp(2 * log_sigma) * precision]


def _compute_penalty(limit: tuple[float, float], dispersion: Array) -> tuple[Array, float]:
    """Return each row's penalty, and the derivative of its logarithm."""
    slope = -_PENALTY_POWER / limit[1]
    return np.exp(np.minimum(slope * (dispersion - limit[0]), 200.0)) / _PENALTY_POWER, slope


def _build_family(base: Family, attributes: dict[str, Any], efficiency: Array) -> RoundedFamily:
    """Return the family; `efficiency` is the fraction of each coordinate's information kept."""
    step, limit = attributes["step"], attributes.get("dispersion_limit")

    def compute_fisher(*point: Array) -> list[Any]:
        assert base.fisher is not None
        if base.is_normal:
            variance = np.exp(2 * point[1])
            precision = 1 / (variance + step**2 / 12)
            entries = [precision, 0.0, 2 * (variance * precision) ** 2]
        else:
            pairs = combinations_with_replacement(np.sqrt(efficiency).tolist(), 2)
            entries = [entry * j * k for entry, (j, k) in zip(base.fisher(*point), pairs)]
        if limit is not None:
            penalty, slope = _compute_penalty(limit, point[1])
            entries[len(efficiency)] = entries[len(efficiency)] + penalty * slope**2
        return entries

    def is_in_closed_support(y: Array, known_values: Array | None) -> Array:
        assert base.support is not None
        return base.support(y - 1e-6 * step, None) | base.support(y + 1e-6 * step, None)

    fields: dict[str, Any] = {
        **get_fields(base),
        "fisher": base.fisher and compute_fisher,
        "support": base.support and is_in_closed_support,
        "smoothed_logp": None,
        "constructor": (_build_family, (base, attributes, efficiency)),
    }
    family_class = RoundedNormalFamily if base.is_normal else RoundedFamily
    return family_class(**fields, **attributes, base=base)


def build_rounded_family(
    base: Family, step: float, y: Array, point: Sequence[Array], extends_to_bounds: bool
) -> RoundedFamily:
    """Return the family of rounded responses, given a sample `y` and its initial `point`."""
    origin = float(np.quantile(y, 0.5, method="lower"))
    attributes: dict[str, Any] = {
        "step": step,
        "origin": origin,
        "extends_to_bounds": extends_to_bounds,
    }
    efficiency = np.ones(1 + len(base.nuisance))
    if not base.is_normal:
        efficiency, attributes["difference_steps"] = _measure_information(base, attributes, point)
    if base.has_dispersion and base.has_linear_predictor:
        attributes["dispersion_limit"] = _find_dispersion_limit(base, origin, step, point[0])
    return _build_family(base, attributes, efficiency)


@np.errstate(all="ignore")
def _measure_information(
    base: Family, attributes: dict[str, Any], point: Sequence[Array]
) -> tuple[Array, tuple[float, ...]]:
    """Return the fraction of each coordinate's information that rounding keeps, and its step."""
    # The middle 80% of the predictor's values are typical of the inliers.
    eta = np.quantile(point[0], np.linspace(0.1, 0.9, _SIMULATION_ROW_COUNT), method="lower")
    point = [eta[None], *(part[:, :1].copy() for part in point[1:])]
    y = base.draw_responses(point, np.random.default_rng(0))
    information = np.nanmean(np.square(base.compute_logp_and_scores(y, point)[1:]), axis=(1, 2))
    steps = tuple(_RELATIVE_DIFFERENCE_STEP / np.sqrt(information))
    family = _build_family(base, attributes | {"difference_steps": steps}, information)
    scores = family.compute_logp_and_scores(family.round_responses(y), point)[1:]
    return np.fmin(np.nanmean(np.square(scores), axis=(1, 2)) / information, 1.0), steps


def _find_dispersion_limit(
    base: Family, median: float, step: float, eta: Array
) -> tuple[float, float]:
    """Return `dispersion_limit` for the interval next to the median, towards the smaller width."""
    width = step
    if base.linearize is not None:
        with np.errstate(all="ignore"):
            edges = base.linearize(median + step * np.arange(-1.5, 2.0), None)
        width = float(np.nanmin(np.abs(np.diff(edges))))
    limit, doubled = (
        base.initial_nuisance(float(np.median(eta)), factor * width / 12**0.5)[0]
        for factor in (1, 2)
    )
    return limit, (doubled - limit) / np.log(2)
