"""Wrappers that make the densities of different families comparable."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy.special import ndtr

from hellingerpm.inference.response_distribution import ResponseDistribution
from hellingerpm.numerics.compilation import Array

# At an atom, the jump of the CDF and the exponential of `logp` agree to this relative tolerance.
_ATOM_TOLERANCE = 1e-5


@dataclass(eq=False)
class RoundedDistribution(ResponseDistribution):
    """A continuous distribution rounded to integers, to compare it with a discrete one."""

    base: ResponseDistribution

    def __post_init__(self) -> None:
        self.y, self.is_discrete = self.base.y, np.ones(self.base.y.size, dtype=bool)

    def take(self, batch: Array | slice, rows: Array | slice) -> Self:
        """Return the distributions of some parameter values and of some rows."""
        return type(self)(self.base.take(batch, rows))

    def compute_logp(self, y: Array) -> Array:
        """Return the log probability of the unit interval around `y`."""
        lower, upper = self.compute_quantile_residuals(y)
        with np.errstate(divide="ignore"):
            return np.log(np.maximum(ndtr(upper) - ndtr(lower), 0.0))

    def compute_quantile_residuals(self, y: Array) -> tuple[Array, Array]:
        """Return the residuals of that interval's ends."""
        ends = np.vstack([y - 0.5, y + 0.5])
        residuals = self.base.compute_quantile_residuals(ends)[1]
        # An end outside the support has a residual of either infinity, or NaN.
        medians = self.base.compute_quantiles(np.zeros((1, self.y.size)))
        outside = np.where(ends < medians, -np.inf, np.inf)
        lower, upper = np.split(np.where(np.isfinite(residuals), residuals, outside), 2, axis=1)
        return lower, upper

    def compute_quantiles(self, residuals: Array) -> Array:
        """Return the rounded quantiles."""
        return np.round(self.base.compute_quantiles(residuals))


@dataclass(eq=False)
class AtomicDistribution(ResponseDistribution):
    """A distribution on the real line plus some atoms, such as a hurdle's zero.

    Attributes
    ----------
    scales
        Each row's unit of length. A density has units, and the probability of an atom has none.
    is_atom
        Whether any of the compared models has an atom at each observed response. A model without
        it gives that response no probability.
    """

    base: ResponseDistribution
    scales: Array
    is_atom: Array

    def __post_init__(self) -> None:
        self.y, self.is_discrete = self.base.y, self.base.is_discrete

    def take(self, batch: Array | slice, rows: Array | slice) -> Self:
        """Return the distributions of some parameter values and of some rows."""
        return type(self)(self.base.take(batch, rows), self.scales[rows], self.is_atom[rows])

    def compute_logp(self, y: Array) -> Array:
        """Return the log probability of an atom, or else the log density per unit of `scales`."""
        log_units = np.where(self.is_atom & (y == self.y), -np.inf, np.log(self.scales))
        is_mass = self.is_discrete | find_atoms(self.base, y)
        return self.base.compute_logp(y) + np.where(is_mass, 0.0, log_units)

    def compute_quantile_residuals(self, y: Array) -> tuple[Array, Array]:
        """Return those of `base`."""
        return self.base.compute_quantile_residuals(y)

    def compute_quantiles(self, residuals: Array) -> Array:
        """Return those of `base`."""
        return self.base.compute_quantiles(residuals)


def find_atoms(distribution: ResponseDistribution, y: Array) -> Array:
    """Return whether each of `y`, of shape (nodes, rows), is an atom on a continuous scale."""
    if not distribution.may_have_atoms:
        return np.zeros(y.shape, dtype=bool)
    first = distribution.take(slice(0, 1), slice(None))
    (lower,), (upper,) = first.compute_quantile_residuals(y)
    jumps, masses = ndtr(upper) - ndtr(lower), np.exp(first.compute_logp(y)[0])
    # The residual of a hurdle's zero covers the whole line. That of a rounded value is no atom's.
    is_jump = (jumps == 1) | np.isclose(jumps, masses, _ATOM_TOLERANCE, 1e-12)
    return ~first.is_discrete & (lower < upper) & is_jump
