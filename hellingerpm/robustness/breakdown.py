"""The finite-sample replacement breakdown point."""

from bisect import bisect_left
from collections.abc import Iterator
from concurrent.futures import Executor
from dataclasses import replace
from functools import cache, partial
from itertools import product
from typing import Any

import numpy as np
import xarray as xr

from hellingerpm.data.design import compute_location_scale
from hellingerpm.families.links import apply_links
from hellingerpm.numerics.compilation import Array
from hellingerpm.numerics.parallel import run_tasks
from hellingerpm.robustness.data import StudyData, check_size, read_user_data
from hellingerpm.robustness.estimators import EstimatorSet, fit_estimator_set
from hellingerpm.robustness.population import Population, as_population
from hellingerpm.robustness.scheduling import open_executor
from hellingerpm.robustness.worst_case import OUTLIER_DISTANCES, is_unbounded

_GRID_POINTS = 60
# A positive parameter has imploded if its logarithm changes by more than this.
_IMPLOSION_LOG_RATIO = 14.0


def breakdown_bound(size: int, coefficients: int = 1) -> float:
    """Return the upper bound on the breakdown point of an equivariant estimator.

    Parameters
    ----------
    size : int
        The number of rows.
    coefficients : int, default 1
        The number of coefficients, intercept included; 1 for a location.

    Returns
    -------
    float
        ``floor((size - coefficients) / 2) / size``. Repeated or coplanar rows allow less.
    """
    size = check_size(size, check_size(coefficients, name="coefficients"))
    return (size - coefficients) // 2 / size


def breakdown_point(
    methods: Any,
    data: Any = None,
    *,
    size: int = 50,
    executor: Executor | None = None,
    progressbar: bool = True,
) -> xr.Dataset:
    """Return the largest fraction of replaced rows under which each estimate stays bounded.

    The outliers are placed at one extreme response on either side, at scattered extreme responses,
    at a leverage point, and on a steep hyperplane through some clean rows. An estimate has broken
    down if it diverges with them, if a scale implodes to zero, or if the method fails. Other
    configurations might need fewer rows.

    Parameters
    ----------
    methods
        See `hellingerpm.robustness`.
    data : vector, tuple (X, y) or Population, optional
        A sample; a design matrix, used as given, and a response; or a population, which gives
        `size` seeded rows. By default the standard normal.
    size : int, default 50
    executor : concurrent.futures.Executor, optional
        As for `simulate`.
    progressbar : bool, default True

    Returns
    -------
    xarray.Dataset
        Over `estimator` and `parameter`: `breakdown_point`, which is 0 for the mean; and
        `breaks_at`, the fewest rows that break the estimate. Also `upper_bound`, from
        `breakdown_bound`, and `shift`, the largest change at each fraction `replaced`, on the log
        scale for a scale.
    """
    population = as_population(data) if data is None or isinstance(data, Population) else None
    if population is None:
        study_data = read_user_data(data)
    else:
        size = check_size(size, 2 * len(population.labels))
        study_data = population.draw_data(size, np.random.default_rng(0))
    size, column_count = study_data.X.shape
    if population is not None and population.family.name == "bernoulli":
        raise ValueError(
            "Mislabeled rows shrink logistic coefficients to zero, so family='bernoulli' has no "
            "explosion breakdown point. Use maximum_bias."
        )
    estimator_set, scheme = (
        fit_estimator_set(methods, study_data),
        _ReplacementScheme(study_data, population),
    )
    counts = np.unique(np.r_[0, np.linspace(1, size - column_count, _GRID_POINTS).round()]).astype(
        int
    )
    tasks = [
        (estimator_set, estimator_index, scheme, counts)
        for estimator_index in range(len(estimator_set.names))
    ]
    with open_executor(executor, estimator_set, size) as executor:
        breakdown_counts, shifts = map(
            np.array, zip(*run_tasks(_find_breakdown_counts, tasks, executor, progressbar))
        )
    variables = {
        "breakdown_point": (("estimator", "parameter"), (breakdown_counts - 1) / size),
        "breaks_at": (("estimator", "parameter"), breakdown_counts),
        "upper_bound": breakdown_bound(size, column_count),
        "shift": (("estimator", "replaced", "parameter"), shifts),
    }
    return estimator_set.build_dataset("breakdown_point", variables, replaced=counts / size)


class _ReplacementScheme:
    """Replaces the first rows of a seeded permutation of the data with outliers."""

    def __init__(self, study_data: StudyData, population: Population | None) -> None:
        order = np.random.default_rng(0).permutation(study_data.y.size)
        self.data = replace(study_data, X=study_data.X[order], y=study_data.y[order])
        self.population = population
        (self.center,), (scale,), _ = compute_location_scale(study_data.y[None])
        self.scale = scale or abs(self.center) or 1.0
        self.is_integer_valued = bool((study_data.y == np.round(study_data.y)).all())
        self.x_center, self.x_scale, _ = compute_location_scale(study_data.X.T)

    def generate_contaminations(self, count: int) -> Iterator[list[StudyData]]:
        """Yield, for each configuration of `count` outliers, the data at `OUTLIER_DISTANCES`."""
        X, y = self.data.X, self.data.y
        ones, original_design = np.ones(count), X[:count]
        configurations = [
            (original_design, ones),
            (original_design, -ones),
            (original_design, np.linspace(1, 3, count)),
        ]
        # A link function compresses extreme responses, so their influence is largest just outside
        # the range of the predictors.
        for column, distance in product(np.flatnonzero(self.x_scale), (1.0, 100.0 * y.size)):
            point = self.x_center.copy()
            point[column] = X[:, column].max() + distance * self.x_scale[column]
            configurations.append((np.tile(point, (count, 1)), distance * ones))
        for x, scores in configurations:
            yield [
                self._replace_rows(x, self._compute_responses(x, multiplier * scores))
                for multiplier in OUTLIER_DISTANCES
            ]
        if self.population is None or self.population.family.location_scale:
            # The hyperplane through the last rows, then its rotation about all but one of them.
            anchor_rows = slice(y.size - X.shape[1], None)
            plane_values = original_design @ np.linalg.lstsq(X[anchor_rows], y[anchor_rows])[0]
            rotation = original_design @ np.linalg.pinv(X[anchor_rows])[:, 0] * self.scale
            yield [self._replace_rows(original_design, plane_values)]
            if self.data.terms:
                yield [
                    self._replace_rows(original_design, plane_values + multiplier * rotation)
                    for multiplier in OUTLIER_DISTANCES
                ]

    def _compute_responses(self, X: Array, scores: Array) -> Array:
        if self.population is not None:
            return self.population.compute_responses(X, scores)
        y = self.center + self.scale * scores
        return np.round(y) if self.is_integer_valued else y

    def _replace_rows(self, X: Array, y: Array) -> StudyData:
        study_data = self.data
        return replace(
            study_data, X=np.vstack([X, study_data.X[y.size :]]), y=np.r_[y, study_data.y[y.size :]]
        )


def _find_breakdown_counts(
    estimator_set: EstimatorSet, estimator_index: int, scheme: _ReplacementScheme, counts: Array
) -> tuple[Array, Array]:
    """Return each parameter's smallest breakdown count, and its shift at each of `counts`."""
    is_estimated, has_link = (
        estimator_set.is_estimated[estimator_index],
        np.array(estimator_set.links) != "identity",
    )

    reference_scale = np.where(has_link, 1.0, scheme.scale + 1e-8 * abs(scheme.center))

    @cache
    def compute_max_shift(count: int) -> Array:
        max_shift = np.zeros(is_estimated.size)
        for data_sets in scheme.generate_contaminations(count) if count else ():
            values = [
                estimator_set.clean_estimates[estimator_index],
                *(estimator_set.compute_estimates(estimator_index, data) for data in data_sets),
            ]
            with np.errstate(all="ignore"):
                clean, *contaminated = apply_links(estimator_set.links, "forward", values)
                shifts = np.abs(np.where(np.equal(contaminated, clean), 0.0, contaminated - clean))
            if len(data_sets) == len(OUTLIER_DISTANCES):
                broken = is_unbounded(shifts, reference_scale)
            else:
                broken = has_link & (shifts[0] > _IMPLOSION_LOG_RATIO)
            max_shift = np.fmax(max_shift, np.where(broken, np.inf, shifts[-1]))
        return max_shift

    def is_broken(parameter: int, count: int) -> bool:
        return bool(np.isinf(compute_max_shift(count)[parameter]))

    breakdown_counts = np.full(is_estimated.size, np.nan)
    shifts = np.where(is_estimated, np.inf, np.full((counts.size, 1), np.nan))
    for grid_index, count in enumerate(counts):
        still_bounded = is_estimated & np.isnan(breakdown_counts)
        if not still_bounded.any():
            break
        shifts[grid_index, still_bounded] = compute_max_shift(count)[still_bounded]
        for index in np.flatnonzero(still_bounded & np.isinf(compute_max_shift(count))):
            candidate_counts = range(counts[grid_index - 1] + 1, count + 1)
            breakdown_counts[index] = candidate_counts[
                bisect_left(candidate_counts, True, key=partial(is_broken, int(index)))
            ]
    return breakdown_counts, shifts
