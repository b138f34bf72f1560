"""The distribution of each fitted row's response, which every model type supplies."""

from abc import ABC, abstractmethod
from typing import NamedTuple, Self

import numpy as np

from hellingerpm.numerics.compilation import Array


class ResponseDistribution(ABC):
    """Univariate distributions for a batch of parameter values and for some rows.

    The methods take an array of shape (nodes, rows), and return the shape (batch, nodes, rows).
    Responses and densities are in the data's units.

    Attributes
    ----------
    y
        Each row's observed response.
    is_discrete
        Whether each row's distribution is on the integers.
    may_have_atoms
        False if it is known that no continuous row has a point mass, as a censored one does.
    """

    y: Array
    is_discrete: Array
    may_have_atoms: bool = True

    @abstractmethod
    def take(self, batch: Array | slice, rows: Array | slice) -> Self:
        """Return the distributions of some parameter values and of some rows, in sorted order."""

    @abstractmethod
    def compute_logp(self, y: Array) -> Array:
        """Return the normalized log density, which is minus infinity outside the support."""

    @abstractmethod
    def compute_quantile_residuals(self, y: Array) -> tuple[Array, Array]:
        """Return Phi^-1(F(y-)) and Phi^-1(F(y)). Outside the support they are infinite."""

    @abstractmethod
    def compute_quantiles(self, residuals: Array) -> Array:
        """Return F^-1(Phi(residuals))."""


class PredictiveMixture(NamedTuple):
    """Each row's predictive distribution: a mixture over the batch of `components`.

    Attributes
    ----------
    weights
        Of shape (batch, rows) or (batch, 1). Each column adds up to 1.
    """

    components: ResponseDistribution
    weights: Array = np.ones((1, 1))
