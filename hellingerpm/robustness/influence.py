"""Sensitivity curves, influence functions and asymptotic variances."""

from collections.abc import Iterable
from concurrent.futures import Executor
from itertools import batched, product
from typing import Any

import numpy as np
import xarray as xr
from scipy.special import ndtri

from hellingerpm.data.design import compute_location_scale
from hellingerpm.numerics.compilation import Array
from hellingerpm.numerics.parallel import run_tasks
from hellingerpm.numerics.validation import check_probability
from hellingerpm.robustness.data import StudyData, check_size, read_finite_vector, read_user_data
from hellingerpm.robustness.estimators import EstimatorSet, fit_estimator_set
from hellingerpm.robustness.population import Population, as_population
from hellingerpm.robustness.scheduling import open_executor

_DEFAULT_SCORES = np.linspace(-8, 8, 129)
# The mass added at a quadrature node, as a fraction of the node's weight.
_PERTURBATION_FRACTION = 0.02


def sensitivity_curve(
    methods: Any,
    data: Any = None,
    values: Any = None,
    *,
    x: Any = None,
    size: int = 49,
    executor: Executor | None = None,
) -> xr.Dataset:
    """Add one row to a data set, and return the change in each estimate times the new size.

    Parameters
    ----------
    methods
        See `hellingerpm.robustness`.
    data : vector, tuple (X, y) or Population, optional
        A sample; a design matrix, used as given, and a response; or a population, which gives
        `size` rows at equally spaced quantiles. By default the standard normal.
    values : vector, optional
        The added row's responses. By default they span eight standard deviations on each side.
    x : vector, optional
        The added row of the design, intercept included. By default a population's first predictor
        is 1; for a design matrix, it is the row at the upper quartile of leverage.
    size : int, default 49
    executor : concurrent.futures.Executor, optional
        As for `simulate`.

    Returns
    -------
    xarray.Dataset
        `influence`, over `estimator`, `parameter` and `value`.
    """
    if data is None or isinstance(data, Population):
        population = as_population(data)
        study_data = population.make_quantile_sample(check_size(size, 2 * len(population.labels)))
        x, values = _get_population_points(population, x, values)
    else:
        study_data = read_user_data(data)
        x, values = _get_data_points(study_data, x, values)
    return _compute_curve("sensitivity_curve", methods, study_data, x, values, 1, executor)


def influence_function(
    methods: Any,
    population: Population | None = None,
    values: Any = None,
    *,
    x: Any = None,
    contamination: float = 0.002,
    size: int = 24_950,
    executor: Executor | None = None,
) -> xr.Dataset:
    """Return the change in each estimate for each unit of probability moved to one point.

    Most estimators hardly depend on a small `contamination`. The Hellinger estimator does: in the
    limit it has the unbounded influence of maximum likelihood, yet at any positive fraction the
    curve redescends to zero.

    Parameters
    ----------
    methods, values, x
        As for `sensitivity_curve`.
    population : Population, optional
        By default a standard normal sample.
    contamination : float, default 0.002
        The probability that is moved.
    size : int, default 24950
        The number of rows in the quantile sample that represents the population.
    executor : concurrent.futures.Executor, optional
        As for `simulate`.

    Returns
    -------
    xarray.Dataset
        `influence`, over `estimator`, `parameter` and `value`.
    """
    population = as_population(population)
    check_probability("contamination", contamination)
    study_data = population.make_quantile_sample(check_size(size, 2 * len(population.labels)))
    x, values = _get_population_points(population, x, values)
    return _compute_curve(
        "influence_function",
        methods,
        study_data,
        x,
        values,
        compute_copy_count(contamination, size),
        executor,
    )


def asymptotic_variance(
    methods: Any,
    population: Population | None = None,
    *,
    size: int = 80_000,
    executor: Executor | None = None,
) -> xr.Dataset:
    """Return the variance of the influence function, and the efficiency that it implies.

    The estimate must respond smoothly to its data. Least median and least trimmed squares move in
    jumps, so use `simulate` for them.

    Parameters
    ----------
    methods, population
        As for `influence_function`.
    size : int, default 80000
        The number of rows in the quantile sample that represents the population.
    executor : concurrent.futures.Executor, optional
        As for `simulate`.

    Returns
    -------
    xarray.Dataset
        Over `estimator` and `parameter`: `variance`, the limit of the size times an estimate's
        variance; `cramer_rao`, its lower bound; and `efficiency`, their ratio.
    """
    population = as_population(population)
    study_data = population.make_quantile_sample(check_size(size, 100 * len(population.labels)))
    estimator_set = fit_estimator_set(methods, study_data)
    X, y, weights = _build_population_quadrature(population)
    mass = weights / weights.sum()
    copy_count = np.maximum(np.round(_PERTURBATION_FRACTION * size * weights), 1).astype(int)
    influence = _compute_influence(estimator_set, study_data, zip(X, y, copy_count), executor)
    variance = np.tensordot(mass, (influence - np.tensordot(mass, influence, 1)) ** 2, 1)
    bound = align_parameters(
        population, estimator_set, size * population.compute_cramer_rao_bound(study_data.X)
    )
    with np.errstate(divide="ignore", invalid="ignore"):
        efficiency = bound / variance
    variables = {
        "variance": (("estimator", "parameter"), variance),
        "cramer_rao": ("parameter", bound),
        "efficiency": (("estimator", "parameter"), efficiency),
    }
    return estimator_set.build_dataset("asymptotic_variance", variables)


def compute_copy_count(fraction: float, size: int) -> int:
    """Return the number of rows that, added to `size` rows, form `fraction` of the total."""
    copy_count = round(size * fraction / (1 - fraction))
    if fraction and not copy_count:
        raise ValueError(f"A contamination of {fraction:g} is less than a row; increase size.")
    check_size(size + copy_count, name="size, with the contamination,")
    return copy_count


def align_parameters(population: Population, estimator_set: EstimatorSet, values: Array) -> Array:
    """Reorder the last axis of `values` from the population's labels to the estimators'.

    A parameter that the population does not have is NaN.
    """
    padded = np.concatenate([values, np.full((*values.shape[:-1], 1), np.nan)], axis=-1)
    label_indices = {label: index for index, label in enumerate(population.labels)}
    return padded[..., [label_indices.get(label, -1) for label in estimator_set.labels]]


def _compute_influence(
    estimator_set: EstimatorSet,
    study_data: StudyData,
    points: Iterable[tuple],
    executor: Executor | None,
) -> Array:
    """Return the influence of each (row of the design, response, number of copies)."""
    tasks = [(estimator_set, study_data, chunk) for chunk in batched(points, 8)]
    with open_executor(executor, estimator_set, study_data.y.size) as executor:
        influence = np.concatenate(
            run_tasks(_compute_scaled_changes, tasks, executor, progressbar=False)
        )
    estimator_set.warn_about_failures(estimator_set.find_failures(influence))
    return influence


def _compute_scaled_changes(
    estimator_set: EstimatorSet, study_data: StudyData, points: Iterable[tuple]
) -> list[Array]:
    return [
        (
            estimator_set.compute_all_estimates(study_data.append_point(x, y, copy_count))
            - estimator_set.clean_estimates
        )
        * (1 + study_data.y.size / copy_count)
        for x, y, copy_count in points
    ]


def _compute_curve(
    study: str,
    methods: Any,
    study_data: StudyData,
    x: Array,
    values: Array,
    copy_count: int,
    executor: Executor | None,
) -> xr.Dataset:
    estimator_set = fit_estimator_set(methods, study_data)
    influence = _compute_influence(
        estimator_set, study_data, [(x, y, copy_count) for y in values], executor
    )
    variables = {"influence": (("value", "estimator", "parameter"), influence)}
    result = estimator_set.build_dataset(study, variables, value=values)
    return result.assign_attrs(contamination=copy_count / (study_data.y.size + copy_count))


def _read_design_row(x: Any, default: Array) -> Array:
    row = default if x is None else read_finite_vector("x", x)
    if row.shape != default.shape:
        raise ValueError(f"x needs {default.size} values, one for each column of the design.")
    return row


def _get_population_points(population: Population, x: Any, values: Any) -> tuple[Array, Array]:
    x = _read_design_row(x, population.make_design_row(1.0))
    if values is None:
        return x, np.unique(
            population.compute_responses(np.tile(x, (_DEFAULT_SCORES.size, 1)), _DEFAULT_SCORES)
        )
    return x, read_finite_vector("values", values)


def _get_data_points(study_data: StudyData, x: Any, values: Any) -> tuple[Array, Array]:
    leverage = (np.linalg.qr(study_data.X)[0] ** 2).sum(axis=1)
    x = _read_design_row(x, study_data.X[np.argsort(leverage)[3 * len(leverage) // 4]])
    if values is not None:
        return x, read_finite_vector("values", values)
    (center,), (scale,), _ = compute_location_scale(study_data.y[None])
    return x, np.unique(center + (scale or 1.0) * _DEFAULT_SCORES)


def _build_design_quadrature(population: Population) -> tuple[Array, Array]:
    """Return design rows and their quadrature weights, relative to the largest weight."""
    slope_count = population.coef.size - 1
    if slope_count > 2:
        design = population.make_balanced_design(max(32, 4 * slope_count))
        return design, np.ones(len(design))
    nodes, weights = np.polynomial.hermite_e.hermegauss(5)
    node_indices = np.array([*product(range(5), repeat=slope_count)], dtype=int)
    return np.c_[np.ones(len(node_indices)), nodes[node_indices]], (weights / weights.max())[
        node_indices
    ].prod(axis=1)


def _build_population_quadrature(population: Population) -> tuple[Array, Array, Array]:
    """Return the design rows, responses and weights of a quadrature rule for `population`.

    The weights of the most probable row's responses add up to 1.
    """
    step = 0.5 if population.terms else 0.25
    scores, fine_scores = np.arange(step / 2 - 5, 5, step), ndtri((np.arange(4000) + 0.5) / 4000)
    parts = []
    for x, weight in zip(*_build_design_quadrature(population)):
        y = population.compute_quantiles(np.tile(x, (scores.size, 1)), scores)
        mass = np.exp(-(scores**2) / 2)
        if population.family.discrete and np.unique(y).size < scores.size:
            # With few distinct counts, each is a node weighted by its probability.
            counts = population.compute_quantiles(np.tile(x, (fine_scores.size, 1)), fine_scores)
            y, mass = np.unique(counts, return_counts=True)
        parts.append((np.tile(x, (y.size, 1)), y, weight * mass / mass.sum()))
    X, y, weights = map(np.concatenate, zip(*parts))
    return X, y, weights
