"""The results of many fits of one model, along a dimension of their own."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd
import xarray as xr

from hellingerpm.inference.solution import OUTLIER_WEIGHT
from hellingerpm.numerics.compilation import Array
from hellingerpm.numerics.validation import check_probability
from hellingerpm.results.intervals import compute_wald_bounds
from hellingerpm.results.layout import CI_BOUND, ParameterLayout


@dataclass(frozen=True, eq=False, repr=False)
class BatchFit:
    """The fits that `fit_groups` or `fit_responses` returns. A failed fit's results are NaN.

    Attributes
    ----------
    failure : xarray.DataArray
        The cause of each fit's failure, or "" if it succeeded.
    weights : xarray.DataArray
        Each row's weight, from 0 to 1; NaN if the row was dropped or its fit failed.
    """

    layout: ParameterLayout
    failure: xr.DataArray
    weights: xr.DataArray
    _values: Array
    _standard_errors: Array
    _degrees_of_freedom: Array

    @cached_property
    def params(self) -> xr.Dataset:
        """The estimates, like `Fit.params` with a leading dimension."""
        return self._label(self._values)

    @cached_property
    def se(self) -> xr.Dataset:
        """The standard errors, like `params`."""
        return self._label(self._standard_errors)

    @property
    def converged(self) -> xr.DataArray:
        """Whether each fit succeeded."""
        return (self.failure == "").rename("converged")

    @property
    def outliers(self) -> xr.DataArray:
        """Whether each row's weight is below 0.1."""
        return (self.weights < OUTLIER_WEIGHT).rename("outlier")

    def interval(self, prob: float = 0.95) -> xr.Dataset:
        """Return confidence intervals.

        Parameters
        ----------
        prob : float, default 0.95
            The coverage probability of each interval.

        Returns
        -------
        xarray.Dataset
            Like `params`, with a last dimension `ci_bound` of "lower" and "upper".
        """
        ((dimension, labels),) = CI_BOUND.items()
        bounds = [self._label(bound) for bound in self._compute_bounds(prob)]
        intervals = xr.concat(bounds, pd.Index(labels, name=dimension))
        return intervals.transpose(..., dimension).assign_attrs(prob=prob)

    def to_dataframe(self, prob: float = 0.95) -> pd.DataFrame:
        """Return a row for each fit and parameter.

        Parameters
        ----------
        prob : float, default 0.95
            The coverage probability of each interval.

        Returns
        -------
        pandas.DataFrame
            With the columns `estimate`, `se`, `lower` and `upper`.
        """
        (fits,) = self.failure.indexes.values()
        index = pd.MultiIndex.from_product([fits, pd.Index(self.layout.labels, name="parameter")])
        columns = self._values, self._standard_errors, *self._compute_bounds(prob)
        names = "estimate", "se", "lower", "upper"
        return pd.DataFrame(dict(zip(names, map(np.ravel, columns))), index)

    def _compute_bounds(self, prob: float) -> Array:
        check_probability("prob", prob)
        tails = np.array([1 - prob, 1 + prob])[:, None, None] / 2
        return compute_wald_bounds(
            self._values, self._standard_errors, self._degrees_of_freedom, self.layout.links, tails
        )

    def _label(self, values: Array) -> xr.Dataset:
        return self.layout.to_dataset(values, {str(k): v for k, v in self.failure.indexes.items()})

    def __repr__(self) -> str:
        title = f"{self.failure.size:,} Hellinger fits by {self.failure.dims[0]}"
        return f"{title}, of which {int((~self.converged).sum()):,} failed\n\n{self.to_dataframe()}"
