"""Numerical CDFs of distributions that define only a density, by quadrature or summation."""

from collections.abc import Callable, Sequence

import numpy as np

from hellingerpm.numerics.compilation import Array

_LEGENDRE_NODES, _LEGENDRE_WEIGHTS = np.polynomial.legendre.leggauss(4)
_NEWTON_ITERATION_COUNT = 6


def sum_log_cdf(
    compute_logp_and_scores: Callable[..., Sequence[Array]], y: Array, point: Sequence[Array]
) -> Array:
    """Return the log CDF of counts bounded by ``point[-1]``, by summing the probability mass."""
    cdf = np.zeros(y.shape)
    for count in np.arange(min(y.max(), point[-1].max()) + 1):
        cdf += np.exp(compute_logp_and_scores(np.full(y.shape, count), point)[0]) * (count <= y)
    with np.errstate(divide="ignore"):
        return np.where(y >= point[-1], 0.0, np.log(cdf))


def make_knots(draws: Array) -> Array:
    """Return quantiles of `draws`, extended by geometrically spaced knots in each tail."""
    interior_knots = np.quantile(draws, np.linspace(0, 1, 61))
    tail_offsets = np.ptp(interior_knots[15:46]) * np.geomspace(1e-3, 1e6, 120)
    interior_knots = np.interp(np.arange(241) / 4, np.arange(61), interior_knots)
    return np.r_[
        interior_knots[0] - tail_offsets[::-1],
        interior_knots,
        interior_knots[-1] + tail_offsets,
    ]


class TabulatedDistribution:
    """A continuous distribution whose CDF is tabulated by Gauss-Legendre quadrature of `logp`."""

    def __init__(self, logp: Callable[[Array], Array], knots: Array) -> None:
        self.logp, self.knots = logp, knots
        cumulative = np.r_[0.0, np.cumsum(self._integrate_density(self.knots[:-1], self.knots[1:]))]
        self.total_mass, self.cumulative = cumulative[-1], cumulative

    def _integrate_density(self, lower: Array, upper: Array) -> Array:
        half_width = (upper - lower)[:, None] / 2
        points = lower[:, None] + half_width * (1 + _LEGENDRE_NODES)
        return (
            np.nan_to_num(np.exp(self.logp(points.ravel())).reshape(points.shape) * half_width)
            @ _LEGENDRE_WEIGHTS
        )

    def compute_cdf(self, y: Array) -> Array:
        """Return the CDF at each value of `y`."""
        y = y.clip(self.knots[0], self.knots[-1])
        left = (np.searchsorted(self.knots, y) - 1).clip(0)
        return (
            (self.cumulative[left] + self._integrate_density(self.knots[left], y)) / self.total_mass
        ).clip(0, 1)

    def compute_quantiles(self, probabilities: Array) -> Array:
        """Return the inverse CDF at `probabilities`, by Newton's method between adjacent knots."""
        right = np.searchsorted(self.cumulative, probabilities * self.total_mass).clip(
            1, self.knots.size - 1
        )
        lower, upper = self.knots[right - 1], self.knots[right]
        y = (lower + upper) / 2
        for _ in range(_NEWTON_ITERATION_COUNT):
            y = (y + (probabilities - self.compute_cdf(y)) / (np.exp(self.logp(y)) + 1e-300)).clip(
                lower, upper
            )
        return y
