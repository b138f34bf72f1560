"""A common interface to the estimators of a study: named methods and user functions."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import xarray as xr

from hellingerpm.data.tables import as_numbers
from hellingerpm.model import Model, plot_fit
from hellingerpm.numerics.compilation import Array
from hellingerpm.numerics.validation import warn_user
from hellingerpm.results.fit import Fit
from hellingerpm.robustness.data import StudyData, make_coefficient_labels

_MODEL_KEYWORDS = ("family", "sigma", "trials")


class EstimatorResult(NamedTuple):
    """Each parameter's estimate, lower and upper bound, and link; and the fit, if there is one."""

    values: dict[str, Array]
    links: dict[str, str]
    fit: Fit | None = None

    def to_array(self, labels: list[str]) -> Array:
        """Return the values of `labels`, of shape (parameters, 3), with NaN for missing ones."""
        return np.array([self.values.get(label, np.full(3, np.nan)) for label in labels])


@dataclass(frozen=True)
class StudyEstimator:
    """A method's name or a user's function, with its options."""

    method: str | Callable[..., Any]
    options: Mapping[str, Any]

    @property
    def name(self) -> str:
        """The default label: the method's name, followed by its options."""
        name = getattr(self.method, "__name__", type(self.method).__name__).strip("<>")
        name = self.method if isinstance(self.method, str) else name
        options = ", ".join(f"{key}={value}" for key, value in self.options.items())
        return f"{name}({options})" if options else name

    def fit_data(self, data: StudyData, prob: float | None = None) -> EstimatorResult:
        """Estimate the parameters, with intervals if `prob` is given. They are NaN on a failure."""
        arrays = (data.X, data.y) if data.terms else (data.y,)
        if not isinstance(self.method, str):
            result = self.method(*(array.copy() for array in arrays), **self.options)
            if isinstance(result, Fit):
                return _read_fit(result, data, prob)
            values = self._read_numbers(result, data)
            return EstimatorResult(values, {"sigma": "log"})
        options = dict(self.options)
        model_keywords = {} if "family" in options else dict(data.model_keywords)
        model_keywords |= {key: options.pop(key) for key in _MODEL_KEYWORDS if key in options}
        build_model: Callable[..., Model] = Model.from_arrays if data.terms else Model.from_sample
        specification = build_model(*arrays, **model_keywords).specification
        solution = specification.solve(self.method, **options)
        if not solution.converged:
            # Return NaN without a warning: the study counts failures and warns once.
            labels = _rename_coefficients(specification.layout.labels, data)
            return EstimatorResult(dict.fromkeys(labels, np.full(3, np.nan)), {})
        fit = (specification.fit_class or Fit)(specification, solution, self.method, plot_fit)
        return _read_fit(fit, data, prob)

    def _read_numbers(self, result: Any, data: StudyData) -> dict[str, Array]:
        description = f"The result of {self.name}"
        if not isinstance(result, Mapping):
            numbers = np.atleast_1d(as_numbers(result, description))
            if result is None or numbers.ndim > 1 or not 0 < numbers.size <= len(data.labels):
                raise TypeError(
                    f"{description} must hold, in order, up to: {', '.join(data.labels)}."
                )
            result = dict(zip(data.labels, numbers))
        values: dict[str, Array] = {}
        for label, value in result.items():
            numbers = as_numbers(value, description).ravel()
            if label == "coef" and numbers.size == len(data.terms):
                values |= self._read_numbers(numbers, data)
            elif numbers.size in (1, 3):
                values[str(label)] = np.r_[numbers, np.nan, np.nan][:3]
            else:
                raise TypeError(
                    f"{description} must give {label!r} a number or (estimate, lower, upper)."
                )
        return values


@dataclass(frozen=True, eq=False)
class EstimatorSet:
    """Named estimators, and the union of the parameters that they estimate.

    Attributes
    ----------
    labels, links
        The name and link function of each parameter.
    clean_estimates
        The estimates on uncontaminated data, of shape (methods, parameters).
    """

    names: list[str]
    estimators: list[StudyEstimator]
    labels: list[str]
    links: list[str]
    clean_estimates: Array

    @property
    def is_estimated(self) -> Array:
        """The mask of the parameters that each method estimates, of shape (methods, parameters)."""
        return np.isfinite(self.clean_estimates)

    def try_estimator(
        self, estimator_index: int, data: StudyData, prob: float | None = None
    ) -> EstimatorResult:
        """Run one estimator on `data`; the result is empty if it raises ValueError."""
        try:
            return self.estimators[estimator_index].fit_data(data, prob)
        except ValueError:
            return EstimatorResult({}, {})

    def compute_estimates(self, estimator_index: int, data: StudyData) -> Array:
        """Return one method's estimates."""
        return self.try_estimator(estimator_index, data).to_array(self.labels)[:, 0]

    def compute_all_estimates(self, data: StudyData) -> Array:
        """Return all estimates, of shape (methods, parameters)."""
        return np.array(
            [
                self.compute_estimates(estimator_index, data)
                for estimator_index in range(len(self.names))
            ]
        )

    def find_failures(self, estimates: Array) -> Array:
        """Return the mask of failed fits; `estimates` has last axes (methods, parameters)."""
        return (np.isnan(estimates) & self.is_estimated).any(axis=-1)

    def warn_about_failures(self, failed: Array) -> None:
        """Warn about each method with a high failure rate; the last axis of `failed` is methods."""
        failed = failed.reshape(-1, len(self.names))
        for name, column in zip(self.names, failed.T):
            warn_if_failure_rate_high(name, int(column.sum()), column.size)

    def build_dataset(self, study: str, variables: Mapping[str, Any], **coords: Any) -> xr.Dataset:
        """Return `variables` as a Dataset with estimator and parameter coordinates."""
        coords = {"estimator": self.names, "parameter": self.labels, **coords}
        result = xr.Dataset(variables, coords, {"study": study})
        return result.transpose("estimator", "parameter", ...)


def fit_estimator_set(methods: Any, clean_data: StudyData) -> EstimatorSet:
    """Fit each of `methods` to `clean_data`, and return them with their estimates.

    Exceptions propagate here, so an invalid option raises. In later fits, a ValueError or a
    failure to converge gives NaN.
    """
    estimators = _read_methods(methods)
    results = [estimator.fit_data(clean_data) for estimator in estimators.values()]
    returned_labels = dict.fromkeys(label for result in results for label in result.values)
    model_labels = [label for label in clean_data.labels if label in returned_labels]
    labels = list(dict.fromkeys([*model_labels, *returned_labels]))
    links_by_label = {label: link for result in results for label, link in result.links.items()}
    links = [links_by_label.get(label, "identity") for label in labels]
    clean_estimates = np.array([result.to_array(labels)[:, 0] for result in results])
    for name, estimates in zip(estimators, clean_estimates):
        if not np.isfinite(estimates).any():
            raise ValueError(f"{name} gives no estimate, even on clean data.")
    return EstimatorSet(list(estimators), list(estimators.values()), labels, links, clean_estimates)


def warn_if_failure_rate_high(name: str, failure_count: int, fit_count: int) -> None:
    """Warn if method `name` failed in more than 5% of its fits."""
    if failure_count > 0.05 * fit_count:
        warn_user(
            f"{name} gave no estimate on {failure_count:,} of {fit_count:,} data sets, "
            "which are excluded."
        )


def _read_methods(methods: Any) -> dict[str, StudyEstimator]:
    if isinstance(methods, Mapping):
        named_estimators = [(str(name), _read_method(method)) for name, method in methods.items()]
    else:
        is_sequence = isinstance(methods, list | tuple) and not _has_options(methods)
        estimators = map(_read_method, methods if is_sequence else [methods])
        named_estimators = [(estimator.name, estimator) for estimator in estimators]
    if not named_estimators:
        raise ValueError("methods is empty.")
    if len(dict(named_estimators)) < len(named_estimators):
        raise ValueError("Two methods have the same name. Pass a dict of methods by name.")
    return dict(named_estimators)


def _has_options(method: Any) -> bool:
    return isinstance(method, list | tuple) and len(method) == 2 and isinstance(method[1], Mapping)


def _read_method(method: Any) -> StudyEstimator:
    method, options = method if _has_options(method) else (method, {})
    if not (isinstance(method, str) or callable(method)):
        raise TypeError(
            f"A method must be a name, a function, or (either, options); got {method!r}."
        )
    return StudyEstimator(method, dict(options))


def _rename_coefficients(labels: list[str], data: StudyData) -> list[str]:
    """Return `labels` with the coefficients named after ``data.terms``."""
    other_labels = [label for label in labels if not label.startswith("coef[")]
    if len(labels) - len(other_labels) == len(data.terms):
        return [*make_coefficient_labels(data.terms), *other_labels]
    return labels


def _read_fit(fit: Fit, data: StudyData, prob: float | None) -> EstimatorResult:
    layout = fit.specification.layout
    labels = _rename_coefficients(layout.labels, data)
    values = np.full((len(labels), 3), np.nan)
    if fit.converged:
        values[:, 0] = fit.solution.values
        if prob is not None:
            values[:, 1:] = fit.table(prob)[2:].T
    return EstimatorResult(dict(zip(labels, values)), dict(zip(labels, layout.links)), fit)
