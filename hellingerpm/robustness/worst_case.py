"""Maximum bias and gross-error sensitivity under point-mass contamination."""

from collections.abc import Callable
from concurrent.futures import Executor
from functools import cache, partial
from itertools import product
from typing import Any

import numpy as np
import xarray as xr

from hellingerpm.numerics.compilation import Array
from hellingerpm.numerics.parallel import run_tasks
from hellingerpm.numerics.validation import check_probability
from hellingerpm.robustness.data import StudyData, check_fractions, check_size
from hellingerpm.robustness.estimators import (
    EstimatorSet,
    fit_estimator_set,
    warn_if_failure_rate_high,
)
from hellingerpm.robustness.influence import compute_copy_count
from hellingerpm.robustness.population import Population, as_population
from hellingerpm.robustness.scheduling import open_executor

# An estimate whose shift grows across these outlier distances is classified as unbounded.
OUTLIER_DISTANCES = (1e3, 1e6, 1e9)
# The search runs over the inverse hyperbolic sines of the residual and of the leverage.
_RESIDUAL_STEP, _LEVERAGE_STEP, _REFINEMENT_COUNT = 0.25, 0.6, 5
_MAX_LEVERAGE = 1e4


def maximum_bias(
    methods: Any,
    population: Population | None = None,
    contamination: Any = (0.0, 0.05, 0.1, 0.15, 0.2, 0.25, 0.3, 0.35, 0.4, 0.45),
    *,
    size: int = 1000,
    executor: Executor | None = None,
    progressbar: bool = True,
) -> xr.Dataset:
    """Return the largest change that a fraction of outliers can cause in each estimate.

    The outliers all lie at one point. It is sought over responses, and in a regression also along
    each predictor. Contamination of another shape could be worse, so this is a lower bound.

    Parameters
    ----------
    methods
        See `hellingerpm.robustness`.
    population : Population, optional
        By default a standard normal sample.
    contamination : float or vector
        The fractions of outliers. Each is rounded to a whole number of rows.
    size : int, default 1000
        The number of rows in the quantile sample that represents the population.
    executor : concurrent.futures.Executor, optional
        As for `simulate`.
    progressbar : bool, default True

    Returns
    -------
    xarray.Dataset
        Over `estimator`, `parameter` and `contamination`: `bias`, which is infinite if it is
        unbounded or if the method fails on extreme outliers; and the worst point's
        `response` and, in a regression, its `leverage`.
    """
    population, fractions = as_population(population), check_fractions(contamination)
    study_data = population.make_quantile_sample(check_size(size, 2 * len(population.labels)))
    copy_counts = [compute_copy_count(fraction, size) for fraction in fractions]
    estimator_set = fit_estimator_set(methods, study_data)
    search_task, tasks = (
        partial(_find_worst_points, estimator_set, population, study_data),
        product(range(len(estimator_set.names)), copy_counts),
    )
    with open_executor(executor, estimator_set, size) as executor:
        points, failures = zip(*run_tasks(search_task, tasks, executor, progressbar))
    for name, counts in zip(estimator_set.names, np.reshape(failures, (-1, fractions.size, 2))):
        warn_if_failure_rate_high(name, *counts.sum(axis=0))
    worst_values = np.reshape(points, (len(estimator_set.names), fractions.size, -1, 3)).transpose(
        3, 0, 2, 1
    )
    names = ["bias", "response", "leverage"][: 2 + bool(population.terms)]
    variables = {
        name: (("estimator", "parameter", "contamination"), values)
        for name, values in zip(names, worst_values)
    }
    return estimator_set.build_dataset(
        "maximum_bias", variables, contamination=fractions
    ).assign_attrs(size=size)


def gross_error_sensitivity(
    methods: Any,
    population: Population | None = None,
    *,
    contamination: float = 0.002,
    size: int = 24_950,
    executor: Executor | None = None,
    progressbar: bool = True,
) -> xr.Dataset:
    """Return the largest absolute value of the influence function.

    Parameters
    ----------
    methods, population, contamination, size
        As for `influence_function`, whose note on the Hellinger estimator applies.
    executor : concurrent.futures.Executor, optional
        As for `simulate`.
    progressbar : bool, default True

    Returns
    -------
    xarray.Dataset
        Over `estimator` and `parameter`: `sensitivity`, which is infinite if the influence is
        unbounded; and the worst point, as in `maximum_bias`.
    """
    check_probability("contamination", contamination)
    worst = maximum_bias(
        methods, population, contamination, size=size, executor=executor, progressbar=progressbar
    )
    worst = worst.isel(contamination=0, drop=True).rename(bias="sensitivity")
    copy_count = compute_copy_count(contamination, size)
    worst["sensitivity"] = worst["sensitivity"] * (size + copy_count) / copy_count
    return worst.assign_attrs(study="gross_error_sensitivity", contamination=contamination)


def is_unbounded(shifts: Array, reference_scale: Array | float) -> Array:
    """Return whether `shifts`, with a first axis over `OUTLIER_DISTANCES`, diverge or are NaN."""
    # Logarithmic growth exceeds these ratios. Rounding error may too, but it remains far below
    # `reference_scale`.
    is_growing = (shifts[1] > 1.3 * shifts[0]) & (shifts[2] > 1.2 * shifts[1])
    # A shift may grow in proportion to the distance until the method discards the most extreme
    # outliers as fill values.
    is_proportional = (shifts[1] > 100 * shifts[0]) & (
        shifts[1] > OUTLIER_DISTANCES[0] * reference_scale
    )
    return (
        (is_growing & (shifts[2] > 1e-5 * reference_scale))
        | is_proportional
        | ~np.isfinite(shifts).all(axis=0)
    )


def _find_worst_points(
    estimator_set: EstimatorSet,
    population: Population,
    study_data: StudyData,
    estimator_index: int,
    copy_count: int,
) -> tuple[Array, tuple[int, int]]:
    """Return each parameter's largest shift, and the response and leverage that cause it.

    Also count the fits that failed, and all fits.
    """
    worst = np.full((len(estimator_set.labels), 3), np.nan)
    if not copy_count:
        worst[estimator_set.is_estimated[estimator_index], 0] = 0.0
        return worst, (0, 0)
    failed = []

    @cache
    def evaluate_point(column: int, leverage: float, residual: float) -> tuple[Array, float]:
        x = population.make_design_row(np.sinh(leverage), column)
        # At high leverage, scale the residual with the leverage so that it sets a slope.
        score = 2 * np.sinh(residual) * max(1.0, abs(np.sinh(leverage)) / 3)
        y = population.compute_responses(x[None], np.array([score]))[0]
        estimate = estimator_set.compute_estimates(
            estimator_index, study_data.append_point(x, y, copy_count)
        )
        failed.append(bool(np.isnan(estimate).all()))
        return np.abs(estimate - estimator_set.clean_estimates[estimator_index]), y

    design_points = _list_design_points(population)
    extreme_residuals = np.arcsinh(np.divide(OUTLIER_DISTANCES, 2))
    residuals = [*(_RESIDUAL_STEP * np.arange(-14, 15)), *extreme_residuals, *-extreme_residuals]
    grid = [(*design_point, residual) for design_point in design_points for residual in residuals]
    shifts = np.array([evaluate_point(*point)[0] for point in grid])
    shifts_by_residual = shifts.reshape(len(design_points), len(residuals), -1).swapaxes(0, 1)
    reference_scale = study_data.y.std() if population.family.location_scale else 1.0
    diverges = (
        is_unbounded(shifts_by_residual[-6:-3], reference_scale)
        | is_unbounded(shifts_by_residual[-3:], reference_scale)
    ).any(axis=0)
    for index in np.flatnonzero(np.isfinite(shifts).any(axis=0)):
        point = grid[np.nanargmax(shifts[:, index])]
        if not diverges[index]:
            point = _refine_maximum(
                lambda *coordinates, index=index: evaluate_point(*coordinates)[0][index],
                point,
                bool(population.terms),
            )
        shift, y = evaluate_point(*point)
        worst[index] = np.inf if diverges[index] else shift[index], y, np.sinh(point[1])
    return worst, (sum(failed), len(failed))


def _list_design_points(population: Population) -> list[tuple[int, float]]:
    """Return the (predictor column, arcsinh of leverage) pairs of the search grid."""
    if not population.terms:
        return [(1, 0.0)]
    leverages = np.r_[_LEVERAGE_STEP * np.arange(1, 7), np.arcsinh(_MAX_LEVERAGE)]
    if not population.family.location_scale:
        leverages = np.r_[leverages, -leverages]
    return [(1, 0.0), *product(range(1, len(population.terms)), leverages)]


def _refine_maximum(
    compute_shift: Callable[..., float], point: tuple, is_regression: bool
) -> tuple:
    """Maximize `compute_shift` by pattern search from the grid's best `point`.

    The bias of a redescending estimator is largest next to a discontinuity.
    """
    directions = [(0, 0), (0, -1), (0, 1), *([(-1, 0), (1, 0)] * is_regression)]
    for halving in range(1, _REFINEMENT_COUNT + 1):
        column, leverage, residual = point
        steps = np.array([_LEVERAGE_STEP, _RESIDUAL_STEP]) / 2**halving
        candidates = [
            (column, leverage + leverage_step, residual + residual_step)
            for leverage_step, residual_step in directions * steps
        ]
        point = candidates[np.nanargmax([compute_shift(*trial) for trial in candidates])]
    return point
