"""Huber's gross-error model: each row is an outlier with a given probability."""

from dataclasses import replace
from typing import Any

import numpy as np
import xarray as xr

from hellingerpm.measures.distributions import DistributionAdapter, is_distribution
from hellingerpm.measures.parametric import check_numbers
from hellingerpm.numerics.compilation import Array
from hellingerpm.numerics.parallel import Seed
from hellingerpm.numerics.seeds import make_generator
from hellingerpm.robustness.data import StudyData, check_fractions, check_size
from hellingerpm.robustness.population import Population, as_population

_DEFAULT_OUTLIER_SCORE = 10.0


class ContaminationModel:
    """The distribution of the outliers; the arguments are those of `contaminated_sample`."""

    def __init__(self, population: Population, outliers: Any, leverage: Any, exact: bool) -> None:
        if leverage is not None and not population.terms:
            raise ValueError("leverage needs a regression, such as Population(coef=[0, 1]).")
        self.population, self.exact = population, exact
        self.outliers, self.leverage = (
            _read_source(outliers, "outliers"),
            _read_source(leverage, "leverage"),
        )

    def draw_data(
        self, size: int, fraction: float, rng: np.random.Generator
    ) -> tuple[StudyData, Array, Array]:
        """Return the contaminated data, the outlier mask, and the uncontaminated design matrix."""
        data = self.population.draw_data(size, rng)
        is_outlier = (
            rng.permutation(size) < round(fraction * size)
            if self.exact
            else rng.random(size) < fraction
        )
        outlier_count = int(is_outlier.sum())
        if not outlier_count:
            return data, is_outlier, data.X
        X, y = data.X.copy(), data.y.copy()
        if self.leverage is not None:
            X[is_outlier, 1] = _draw_values(self.leverage, outlier_count, rng)
        if self.outliers is None:
            y[is_outlier] = self.population.compute_responses(
                X[is_outlier], np.full(outlier_count, _DEFAULT_OUTLIER_SCORE)
            )
        else:
            y[is_outlier] = _draw_values(self.outliers, outlier_count, rng)
        return replace(data, X=X, y=y), is_outlier, data.X


def contaminated_sample(
    size: int,
    contamination: float = 0.1,
    population: Population | None = None,
    *,
    outliers: Any = None,
    leverage: Any = None,
    exact: bool = False,
    random_seed: Seed = None,
) -> xr.Dataset:
    """Draw from the mixture ``(1 - contamination) * population + contamination * outliers``.

    Parameters
    ----------
    size : int
        The number of rows.
    contamination : float, default 0.1
        The probability that a row is an outlier.
    population : Population, optional
        By default a standard normal sample.
    outliers : float or distribution, optional
        The response of an outlier: a number, or a PyMC or SciPy distribution. By default it lies
        about ten standard deviations above the model.
    leverage : float or distribution, optional
        The first predictor of an outlier. By default it is not contaminated.
    exact : bool, default False
        Whether the number of outliers is fixed, at the nearest whole number.
    random_seed : int, sequence of int, Generator or RandomState, optional

    Returns
    -------
    xarray.Dataset
        Over `obs`: `y`, the predictors `x1`, `x2` and so on, and the mask `outlier`. It can be the
        data of a `Model`.
    """
    population, fractions = as_population(population), check_fractions(contamination)
    if fractions.size != 1:
        raise ValueError(f"contamination must be one number; got {contamination!r}.")
    contamination_model = ContaminationModel(population, outliers, leverage, exact)
    data, is_outlier, _ = contamination_model.draw_data(
        check_size(size), fractions[0], make_generator(random_seed)
    )
    columns = {"y": data.y} | dict(zip(data.terms[1:], data.X.T[1:])) | {"outlier": is_outlier}
    return xr.Dataset(
        {name: ("obs", values) for name, values in columns.items()},
        {"obs": np.arange(size)},
        {"study": "contaminated_sample"},
    )


def _read_source(value: Any, name: str) -> DistributionAdapter | float | None:
    if value is None:
        return None
    return (
        DistributionAdapter(value, name)
        if is_distribution(value)
        else check_numbers({name: value})[name]
    )


def _draw_values(
    source: DistributionAdapter | float, outlier_count: int, rng: np.random.Generator
) -> Array | float:
    return (
        source.draw_values(outlier_count, rng)
        if isinstance(source, DistributionAdapter)
        else source
    )
