"""Loss functions of a standardized residual, evaluated by the IRLS kernel."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

import numpy as np
import xarray as xr

from hellingerpm.numerics.compilation import Array, as_kernel_input, jit
from hellingerpm.numerics.validation import check_positive
from hellingerpm.robust.irls import ABSOLUTE, BISQUARE, HUBER, compute_loss_and_weight


class Loss(ABC):
    """A loss, its derivative and its weight, each of a number, an array or a DataArray."""

    @property
    @abstractmethod
    def definition(self) -> tuple[int, float]:
        """The IRLS loss code and the tuning constant."""

    def loss(self, z: Any) -> Any:
        """Return the loss ρ of standardized residuals `z`."""
        return self._evaluate_component(z, 0)

    def psi(self, z: Any) -> Any:
        """Return the derivative ψ = ρ′, to which a residual's influence is proportional."""
        return self._evaluate_component(z, 1)

    def weight(self, z: Any) -> Any:
        """Return ψ(z) / z, the weight in iteratively reweighted least squares."""
        return self._evaluate_component(z, 2)

    def _evaluate_component(self, z: Any, component_index: int) -> Any:
        def evaluate_array(values: Any) -> Any:
            table = _tabulate_loss(*self.definition, as_kernel_input(values).ravel())
            return table[component_index].reshape(np.shape(values))[()]

        return (
            xr.apply_ufunc(evaluate_array, z) if isinstance(z, xr.DataArray) else evaluate_array(z)
        )


@dataclass(frozen=True)
class Squared(Loss):
    """The loss z² / 2 of least squares."""

    @property
    def definition(self) -> tuple[int, float]:
        """Huber's loss with an infinite tuning constant."""
        return HUBER, np.inf


@dataclass(frozen=True)
class Absolute(Loss):
    """The loss |z| of the median and of L1 regression. Its weight is infinite at zero."""

    @property
    def definition(self) -> tuple[int, float]:
        """The loss has no constant."""
        return ABSOLUTE, 1.0


@dataclass(frozen=True)
class Huber(Loss):
    """Huber's loss: z² / 2 up to `k`, and linear beyond, where ψ is k · sign(z).

    Parameters
    ----------
    k : float, default 1.345
        The default is 95% efficient for normal errors.
    """

    k: float = 1.345

    def __post_init__(self) -> None:
        check_positive("k", self.k)

    @property
    def definition(self) -> tuple[int, float]:
        """The code and `k`."""
        return HUBER, float(self.k)


@dataclass(frozen=True)
class Tukey(Loss):
    """Tukey's biweight: ψ is z · (1 − z² / c²)² up to `c`, and zero beyond.

    Parameters
    ----------
    c : float, default 4.685
        The default is 95% efficient for normal errors.
    """

    c: float = 4.685

    def __post_init__(self) -> None:
        check_positive("c", self.c)

    @property
    def definition(self) -> tuple[int, float]:
        """The code and `c`."""
        return BISQUARE, float(self.c)


@jit
def _tabulate_loss(loss: int, tuning: float, values: Array) -> Array:
    table = np.empty((3, values.size))
    for row in range(values.size):
        z = values[row]
        value, weight = compute_loss_and_weight(loss, tuning, z)
        # Clip z, since z * weight is NaN at infinity although ψ has a limit.
        clipped = min(max(z, -1e300), 1e300)
        psi = clipped * compute_loss_and_weight(loss, tuning, clipped)[1] if z != 0 else 0.0
        table[0, row], table[1, row], table[2, row] = (z, z, z) if z != z else (value, psi, weight)
    return table
