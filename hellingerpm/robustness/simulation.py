"""Bias, efficiency and coverage over repeated samples."""

from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Executor
from contextlib import suppress
from functools import partial
from itertools import product
from typing import Any

import numpy as np
import xarray as xr
from scipy import stats

from hellingerpm.inference.bootstrap import MAX_VALUES
from hellingerpm.inference.solution import OUTLIER_WEIGHT
from hellingerpm.measures.distributions import DistributionAdapter
from hellingerpm.numerics.compilation import Array
from hellingerpm.numerics.parallel import Seed, run_chunks, split_into_chunks
from hellingerpm.numerics.seeds import make_generator
from hellingerpm.numerics.validation import check_probability
from hellingerpm.robustness.contamination import ContaminationModel
from hellingerpm.robustness.data import StudyData, check_fractions, check_size
from hellingerpm.robustness.estimators import EstimatorSet, fit_estimator_set
from hellingerpm.robustness.influence import align_parameters
from hellingerpm.robustness.population import Population, as_population
from hellingerpm.robustness.scheduling import open_executor

_CHUNK_SIZE = 25
_LIMIT_SAMPLE_SIZE = 20_000
_DEFAULT_DISTRIBUTIONS = {
    "normal": stats.norm(),
    "uniform": stats.uniform(-(3**0.5), 2 * 3**0.5),
    "Laplace": stats.laplace(0, 0.5**0.5),
    "t(3)": stats.t(3),
    "Cauchy": stats.cauchy(),
    "exponential": stats.expon(-1),
}

# Returns a data set, and the Cramér-Rao bounds on its design (empty if the model is misspecified).
type Scenario = Callable[[np.random.Generator], tuple[StudyData, Array]]


def simulate(
    methods: Any,
    population: Population | None = None,
    size: Any = 100,
    contamination: Any = 0.0,
    *,
    outliers: Any = None,
    leverage: Any = None,
    exact: bool = False,
    prob: float | None = None,
    replications: int = 1000,
    random_seed: Seed = None,
    executor: Executor | None = None,
    progressbar: bool = True,
) -> xr.Dataset:
    """Fit every method to the same simulated data sets, and compare the estimates with the truth.

    Parameters
    ----------
    methods
        See `hellingerpm.robustness`.
    population : Population, optional
        By default a standard normal sample.
    size, contamination : number or vector
        The rows of each data set, and the probability of an outlier. A vector adds a dimension.
    outliers, leverage, exact
        As for `contaminated_sample`.
    prob : float, optional
        If given, intervals of this probability are studied too.
    replications : int, default 1000
        The number of data sets at each size and contamination.
    random_seed : int, sequence of int, Generator or RandomState, optional
        A seed gives the same result however the work is split.
    executor : concurrent.futures.Executor, optional
        Runs the chunks of work. By default threads on all cores run large fits, and one thread
        small ones, which only processes speed up. A user's function must be safe to call from
        several threads, or to pickle if the executor has processes.
    progressbar : bool, default True

    Returns
    -------
    xarray.Dataset
        Over `estimator` and `parameter`: `bias`, `variance`, `mse` and `efficiency`, which is
        `cramer_rao` over the variance; with `prob`, `coverage` and the median `width`. Names that
        end in ``_se`` are Monte Carlo standard errors. Also `truth`; each `estimate`; the mean
        `affinity` and fraction of rows `rejected`; and the count of `failed` fits, all excluded.
    """
    population, fractions = as_population(population), check_fractions(contamination)
    sizes = [check_size(n, len(population.labels) + 1) for n in np.atleast_1d(size).tolist()]
    if not sizes:
        raise ValueError("size is empty.")
    contamination_model = ContaminationModel(population, outliers, leverage, exact)
    estimator_set = _build_checked_estimators(methods, population, max(sizes))
    scenarios = [
        partial(_draw_contaminated_data, contamination_model, *case)
        for case in product(sizes, fractions)
    ]
    with open_executor(executor, estimator_set, max(sizes)) as executor:
        runs, bounds = _run_scenarios(
            estimator_set,
            scenarios,
            {"size": sizes, "contamination": fractions},
            prob,
            replications,
            random_seed=make_generator(random_seed),
            executor=executor,
            progressbar=progressbar,
        )
    truth = xr.DataArray(
        align_parameters(population, estimator_set, population.truth), dims="parameter"
    )
    result = _summarize_runs(runs, truth).assign(truth=truth)
    bound = align_parameters(population, estimator_set, bounds.mean(axis=0))
    result["cramer_rao"] = ("size", "contamination", "parameter"), bound
    result["efficiency"] = result["cramer_rao"] / result["variance"]
    result["efficiency_se"] = result["efficiency"] * result["variance_se"] / result["variance"]
    grid_arguments = {"size": size, "contamination": contamination}
    result = result.squeeze([name for name, value in grid_arguments.items() if not np.ndim(value)])
    return result.transpose("estimator", "parameter", ...).assign_attrs(study="simulate")


def coverage(
    methods: Any,
    population: Population | None = None,
    *args: Any,
    prob: float = 0.95,
    **options: Any,
) -> xr.Dataset:
    """Return the coverage probability of each method's intervals.

    Parameters
    ----------
    methods, population, *args, **options
        As for `simulate`.
    prob : float, default 0.95
        The intervals' probability.

    Returns
    -------
    xarray.Dataset
        As from `simulate`. The coverage of a method that gives no interval is NaN.
    """
    check_probability("prob", prob)
    return simulate(methods, population, *args, prob=prob, **options).assign_attrs(study="coverage")


def wrong_family(
    methods: Any,
    distributions: Mapping[str, Any] | None = None,
    population: Population | None = None,
    size: int = 100,
    *,
    prob: float | None = None,
    replications: int = 1000,
    random_seed: Seed = None,
    executor: Executor | None = None,
    progressbar: bool = True,
) -> xr.Dataset:
    """Fit the population's model to data that come from other distributions.

    A misspecified model has no true parameters, so each method is compared with its own limit.

    Parameters
    ----------
    methods
        See `hellingerpm.robustness`.
    distributions : dict, optional
        By name: a PyMC or SciPy distribution, of a sample or of a linear regression's errors; or
        another `Population` with as many coefficients. By default the normal, uniform, Laplace and
        centred exponential of unit variance, and the standard t(3) and Cauchy.
    population : Population, optional
        The assumed model. By default that of a normal sample.
    size, prob, replications, random_seed, executor, progressbar
        As for `simulate`.

    Returns
    -------
    xarray.Dataset
        As from `simulate`, over `distribution`, with `limit` in place of `truth` and no efficiency.
    """
    population = as_population(population)
    size = check_size(size, len(population.labels) + 1)
    sources = _read_sources(distributions, population)
    estimator_set = _build_checked_estimators(methods, population, size)
    scenarios = [
        partial(_draw_misspecified_data, population, *source, size) for source in sources.values()
    ]
    with open_executor(executor, estimator_set, size) as executor:
        runs, _ = _run_scenarios(
            estimator_set,
            scenarios,
            {"distribution": list(sources)},
            prob,
            replications,
            random_seed=make_generator(random_seed),
            executor=executor,
            progressbar=progressbar,
        )
    limits = [
        estimator_set.compute_all_estimates(
            population.relabel_data(
                true_population.make_quantile_sample(_LIMIT_SAMPLE_SIZE, errors)
            )
        )
        for true_population, errors in sources.values()
    ]
    limit = xr.DataArray(limits, dims=("distribution", "estimator", "parameter"))
    result = _summarize_runs(runs, limit).assign(limit=limit).assign_coords(size=size)
    return result.transpose("estimator", "parameter", ...).assign_attrs(study="wrong_family")


def _build_checked_estimators(methods: Any, population: Population, size: int) -> EstimatorSet:
    """Build the estimator set on a pilot sample, with up to ten attempts.

    A ValueError on one sample can be due to the data; an invalid option raises on all of them.
    """
    rng = np.random.default_rng(0)
    for _ in range(9):
        with suppress(ValueError):
            return fit_estimator_set(methods, population.draw_data(size, rng))
    return fit_estimator_set(methods, population.draw_data(size, rng))


def _read_sources(
    distributions: Mapping[str, Any] | None, population: Population
) -> dict[str, tuple[Population, DistributionAdapter | None]]:
    is_location_scale = population.family.location_scale
    distributions = (
        _DEFAULT_DISTRIBUTIONS if distributions is None and is_location_scale else distributions
    )
    if not isinstance(distributions, Mapping) or not distributions:
        raise TypeError("distributions must be a dict of distributions or populations, by name.")
    sources: dict[str, tuple[Population, DistributionAdapter | None]] = {}
    for name, source in distributions.items():
        description = f"distributions[{name!r}]"
        if isinstance(source, Population) and source.terms == population.terms:
            sources[str(name)] = source, None
        elif isinstance(source, Population) or (population.terms and not is_location_scale):
            raise ValueError(
                f"{description} must be a Population with the same number of coefficients."
            )
        else:
            sources[str(name)] = population, DistributionAdapter(source, description)
    return sources


def _draw_contaminated_data(
    contamination_model: ContaminationModel, size: int, fraction: float, rng: np.random.Generator
) -> tuple[StudyData, Array]:
    data, _, design = contamination_model.draw_data(size, fraction, rng)
    return data, contamination_model.population.compute_cramer_rao_bound(design)


def _draw_misspecified_data(
    assumed_population: Population,
    true_population: Population,
    errors: DistributionAdapter | None,
    size: int,
    rng: np.random.Generator,
) -> tuple[StudyData, Array]:
    return assumed_population.relabel_data(true_population.draw_data(size, rng, errors)), np.empty(
        0
    )


def _run_replications(
    estimator_set: EstimatorSet,
    scenarios: Sequence[Scenario],
    prob: float | None,
    rng: np.random.Generator,
    count: int,
) -> tuple[Array, Array, Array]:
    """Return estimates with their intervals, diagnostics and bounds, by data set and scenario."""
    shape = (count * len(scenarios), len(estimator_set.names))
    values = np.empty((*shape, len(estimator_set.labels), 3))
    diagnostics, bounds = np.full((*shape, 2), np.nan), []
    for data_index, scenario in enumerate(list(scenarios) * count):
        data, bound = scenario(rng)
        bounds.append(bound)
        for estimator_index in range(len(estimator_set.names)):
            estimator_result = estimator_set.try_estimator(estimator_index, data, prob)
            values[data_index, estimator_index] = estimator_result.to_array(estimator_set.labels)
            if estimator_result.fit is not None and estimator_result.fit.converged:
                rejected = estimator_result.fit.solution.compute_weights() < OUTLIER_WEIGHT
                diagnostics[data_index, estimator_index] = (
                    estimator_result.fit.affinity,
                    rejected.mean(),
                )
    return values, diagnostics, np.array(bounds)


def _run_scenarios(
    estimator_set: EstimatorSet,
    scenarios: Sequence[Scenario],
    coords: Mapping[str, Any],
    prob: float | None,
    replications: int,
    **execution_options: Any,
) -> tuple[xr.Dataset, Array]:
    """Return the labeled results of all fits, and the scenarios' Cramér-Rao bounds."""
    replications = check_size(replications, 2, "replications")
    if prob is not None:
        check_probability("prob", prob)
    if 3 * replications * len(scenarios) * estimator_set.clean_estimates.size > MAX_VALUES:
        raise ValueError(f"The study would store over {MAX_VALUES:,} values; reduce replications.")
    run_chunk = partial(_run_replications, estimator_set, scenarios, prob)
    sizes = split_into_chunks(replications, max(_CHUNK_SIZE // len(scenarios), 5))
    shape = (replications, *map(len, coords.values()))
    values, diagnostics, bounds = (
        np.concatenate(parts).reshape(shape + parts[0].shape[1:])
        for parts in zip(*run_chunks(run_chunk, sizes, label="simulation", **execution_options))
    )
    failed = estimator_set.find_failures(values[..., 0])
    estimator_set.warn_about_failures(failed)
    dims = ("replication", *coords, "estimator", "parameter")
    names = ("estimate", "lower", "upper")[: 1 if prob is None else 3]
    variables = {name: (dims, values[..., index]) for index, name in enumerate(names)} | {
        "affinity": (dims[:-1], diagnostics[..., 0]),
        "rejected": (dims[:-1], diagnostics[..., 1]),
        "failed": (dims[:-1], failed),
    }
    runs = estimator_set.build_dataset("", variables, replication=np.arange(replications), **coords)
    return runs if prob is None else runs.assign_attrs(prob=prob), bounds


def _summarize_runs(runs: xr.Dataset, truth: xr.DataArray) -> xr.Dataset:
    def compute_mean_and_error(values: xr.DataArray) -> tuple[xr.DataArray, xr.DataArray]:
        values = values.transpose("replication", ...)
        count, template = values.notnull().values.sum(axis=0), values.isel(replication=0, drop=True)
        with np.errstate(all="ignore"):
            mean = np.nansum(values.values, axis=0) / count
            error = np.sqrt(np.nansum((values.values - mean) ** 2, axis=0) / (count * (count - 1)))
        return template.copy(data=mean), template.copy(data=error)

    estimate, result = runs["estimate"], runs[["estimate"]]
    count = estimate.count("replication")
    deviations = (
        (estimate - compute_mean_and_error(estimate)[0]) ** 2 * count / (count - 1).where(count > 1)
    )
    summands = {"bias": estimate - truth, "variance": deviations, "mse": (estimate - truth) ** 2}
    if "lower" in runs:
        width = runs["upper"] - runs["lower"]
        covered = (runs["lower"] <= truth) & (truth <= runs["upper"])
        summands["coverage"] = covered.where(width.notnull() & truth.notnull())
        has_interval = width.notnull().any("replication")
        result["width"] = width.where(has_interval, 0.0).median("replication").where(has_interval)
    for name, values in summands.items():
        result[name], result[f"{name}_se"] = compute_mean_and_error(values)
    for name in ("affinity", "rejected"):
        result[name] = compute_mean_and_error(runs[name])[0]
    return result.assign(failed=runs["failed"].sum("replication"))
