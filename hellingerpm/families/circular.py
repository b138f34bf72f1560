"""The von Mises family, for a sample of angles in radians."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any, ClassVar

import numpy as np
import pymc as pm
import pytensor.tensor as pt

from hellingerpm.families.family import Family
from hellingerpm.numerics.compilation import Array

# Angles have period 2π up to this magnitude. Beyond it, they are outside the support.
_MAX_ANGLE = 1e3


def wrap_angles(angles: Any, center: Any = 0.0) -> Any:
    """Return the equivalent angles within π of `center`."""
    return (angles - center + np.pi) % (2 * np.pi) - np.pi + center


@dataclass(frozen=True, eq=False)
class CircularFamily(Family):
    """A periodic family, whose CDF starts opposite its mean direction."""

    out_of_support: ClassVar[float] = -2 * _MAX_ANGLE
    periodic: ClassVar[bool] = True

    def mask_responses(self, y: Array, known_values: Array | None) -> Array:
        """Return the angles in [-π, π), with `out_of_support` in place of invalid ones."""
        masked = super().mask_responses(y, known_values)
        return np.where(masked == self.out_of_support, masked, wrap_angles(masked))

    def compute_quantile_residuals(
        self, y: Array, point: Sequence[Array], logp: Array
    ) -> tuple[Array, Array]:
        """Return the residuals of the equivalent angles within π of the mean direction."""
        wrapped = np.where(np.abs(y) < _MAX_ANGLE, wrap_angles(y, point[0]), y)
        return super().compute_quantile_residuals(wrapped, point, logp)

    def make_cdf_knots(self, point: Sequence[Array]) -> Array:
        """Return knots over 12 standard deviations or half a period on each side of the mean."""
        center, standard_deviation = point[0].item(), np.exp(-point[1].item() / 2)
        return center + min(np.pi, 12 * standard_deviation) * np.linspace(-1, 1, 241)


def _build_logp(y: Any, mu: Any, log_kappa: Any) -> Any:
    logp = pm.logp(pm.VonMises.dist(mu - y, pt.exp(log_kappa)), 0.0)
    return pt.switch(pt.abs(y) < _MAX_ANGLE, logp, -np.inf)


def _propose_starts(y: Array, counts: Array) -> Iterator[tuple[float, float]]:
    """Yield directions at the sample's quantiles, with concentrations from 1 to 10**8."""
    directions = np.quantile(y, np.linspace(0.02, 0.98, 17), method="nearest")
    return product(directions, np.arange(0.0, 19.0))


VON_MISES = CircularFamily(
    "vonmises",
    pm.VonMises,
    lambda mu, log_kappa: {"mu": mu, "kappa": pt.exp(log_kappa)},
    nuisance=("kappa",),
    support=lambda y, known_values: np.abs(y) <= 2 * np.pi + 0.01,
    support_text="an angle in radians, from -2π to 2π",
    linearize=lambda y, known_values: y,
    mean=lambda mu, log_kappa: mu,
    surrogate_logp=_build_logp,
    propose_starts=_propose_starts,
)
