"""The specification and the fit of a multivariate normal sample."""

from collections.abc import Mapping
from dataclasses import fields
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from scipy.special import stdtrit

from hellingerpm.data.cluster_labels import CLUSTER_INPUTS
from hellingerpm.data.rows import read_multivariate_data
from hellingerpm.estimation.options import HellingerOptions
from hellingerpm.inference.bootstrap import MAX_VALUES
from hellingerpm.inference.dependence import build_dependence
from hellingerpm.inference.solution import Solution
from hellingerpm.internals.pymc_api import get_distribution_name
from hellingerpm.multivariate.hellinger import fit_multivariate
from hellingerpm.multivariate.log_posterior import (
    MEAN_PRIOR_SCALE,
)
from hellingerpm.multivariate.posterior import MAX_CALIBRATED_COLUMNS, MultivariatePosterior
from hellingerpm.multivariate.problem import make_multivariate_problem
from hellingerpm.multivariate.pymc_model import COV_DIMS, check_priors
from hellingerpm.multivariate.radial import compute_radial_residuals
from hellingerpm.multivariate.solution import MultivariateSolution, fit_moments
from hellingerpm.numerics.compilation import Array
from hellingerpm.numerics.validation import check_choice
from hellingerpm.results.fit import Fit
from hellingerpm.results.layout import CI_BOUND, ParameterLayout, Variable
from hellingerpm.results.posterior import require_posterior, requires_calibration
from hellingerpm.results.specification import Specification
from hellingerpm.results.trees import (
    as_storable_labels,
    make_obs_coordinate,
)

_METHOD_OPTIONS = {"hellinger": [field.name for field in fields(HellingerOptions)], "mle": []}


class MultivariateFit(Fit):
    """The fit of ``family="mvnormal"``. The fitted covariance is ``params["cov"]``."""

    solution: MultivariateSolution

    @cached_property
    def distances(self) -> xr.DataArray:
        """Each row's Mahalanobis distance from the fit; its square is chi-squared for inliers."""
        distances = self.solution.fitted_frame.compute_distances(self.solution.problem.data)
        return self._over_rows(distances, "distance")


class _MomentLayout(ParameterLayout):
    @cached_property
    def links(self) -> Array:
        """The link under which each entry's interval is symmetric: log for the variances."""
        column_count = len(self.coords["column"])
        return np.where(
            np.r_[np.zeros(column_count), np.eye(column_count).ravel()], "log", "identity"
        )

    def preserve_correlations(self, original: Array, rescaled: Array) -> Array:
        """Return draws with the variances of `rescaled` and the correlations of `original`."""
        is_variance, result = self.links == "log", original.copy()
        ratios = np.sqrt(np.nan_to_num(rescaled / original, nan=1.0)[:, is_variance])
        result[:, self.slices["cov"]] *= (ratios[:, None] * ratios[..., None]).reshape(
            len(ratios), -1
        )
        return result


class MultivariateSpecification(Specification):
    """A copy of a multivariate sample, and the priors of its mean and covariance."""

    fit_class = MultivariateFit

    def __init__(
        self,
        y: Any,
        row_arguments: Mapping[str, Any],
        priors: Mapping[str, Any] | None,
        hac_lags: int | None = None,
    ) -> None:
        for name in row_arguments.keys() - {"freq_weights", *CLUSTER_INPUTS}:
            raise ValueError(f"{name} does not apply to family='mvnormal'.")
        rows = read_multivariate_data(y, row_arguments)
        self.predictors, self.labels, self.names = (
            rows.predictors,
            rows.labels,
            rows.predictors.terms,
        )
        counts = rows.row_values.get("freq_weights")
        self.dependence = build_dependence(rows.cluster_codes, hac_lags, len(rows.X), counts)
        self.problem = make_multivariate_problem(rows.X, counts, self.names, self.dependence)
        self.priors = check_priors(priors, self.problem.column_count) if priors else {}
        variables = Variable("mu", ("column",)), Variable("cov", COV_DIMS)
        self.layout = _MomentLayout(variables, dict.fromkeys(COV_DIMS, self.names))

    @cached_property
    def obs(self) -> pd.Index:  # type: ignore[override]
        """The label of each row."""
        return make_obs_coordinate(self.labels)

    def describe(self) -> dict[str, str]:
        """Return the number of columns, the family and the number of rows."""
        rows = f"{len(self.labels):,}"
        if self.problem.observation_count != len(self.labels):
            rows += f" ({self.problem.observation_count:,.0f} with their frequencies)"
        title = f"sample of {len(self.names)} columns"
        return {"Model": title, "Family": "mvnormal", "Rows": rows} | self.dependence.describe()

    def describe_priors(self) -> dict[str, str]:
        """Return the priors of `mu` and `cov`."""
        return {
            "mu": f"MvNormal(fitted mu, {MEAN_PRIOR_SCALE**2:g} * fitted cov)",
            "cov": f"InverseWishart({len(self.names)}, fitted cov)",
        } | {name: f"your {get_distribution_name(prior)}" for name, prior in self.priors.items()}

    def compute_quantile_residuals(self, solution: Solution) -> tuple[Array, Array]:
        """Return the normal scores of the rows' squared Mahalanobis distances."""
        assert isinstance(solution, MultivariateSolution)
        distances = solution.fitted_frame.compute_distances(solution.problem.data)
        return (compute_radial_residuals(distances**2, solution.problem.column_count),) * 2

    def get_response_coords(self) -> dict[str, Any]:
        """Return the names of the columns."""
        return {"column": self.names}

    def get_observed_data(self) -> xr.Dataset:
        """Return the sample."""
        coords = {"obs": as_storable_labels(self.obs), "column": self.names}
        return xr.Dataset({"y": (tuple(coords), self.problem.data.copy())}, coords)

    def get_frequencies(self) -> Array | None:
        """Return the frequency weights, unless they are all one."""
        return None if self.problem.observation_count == len(self.labels) else self.problem.counts

    def take_rows(self, rows: Array) -> MultivariateSpecification:
        """Return the sample of these rows, each counted once."""
        return MultivariateSpecification(
            pd.DataFrame(self.problem.data[rows], columns=self.names), {}, None
        )

    def solve(self, method: str, **options: Any) -> MultivariateSolution:
        """Fit by "hellinger" or "mle"."""
        check_choice("With family='mvnormal', method", method, _METHOD_OPTIONS)
        for name in options.keys() - set(_METHOD_OPTIONS[method]):
            accepted = ", ".join(_METHOD_OPTIONS[method]) or "none"
            raise TypeError(f"method={method!r} has no option {name!r}. It takes: {accepted}.")
        if options.get("start") is not None:
            options["start"] = self.layout.read_start(options["start"])
        return (fit_moments if method == "mle" else fit_multivariate)(self.problem, **options)

    def prepare_posterior(self, likelihood: str, calibrate: bool = True) -> MultivariatePosterior:
        """Return the posterior under the "hellinger" or the "standard" likelihood."""
        check_choice("With family='mvnormal', likelihood", likelihood, ("hellinger", "standard"))
        solution = self.solve("hellinger" if likelihood == "hellinger" else "mle")
        require_posterior(solution, solution.converged, " ".join(solution.list_notes()[:1]))
        calibrate &= (
            requires_calibration(solution, likelihood) and len(self.names) <= MAX_CALIBRATED_COLUMNS
        )
        return MultivariatePosterior(
            solution, likelihood, calibrate, self.layout, self.priors, self.get_observed_data()
        )

    def _read_prediction_rows(self, data: Any) -> tuple[Array, pd.Index]:
        if data is None:
            return self.problem.data, self.obs
        values, labels, _ = self.predictors.build_design(data)
        return values, make_obs_coordinate(labels)

    def predict_fit(self, solution: Solution, data: Any, prob: float) -> xr.Dataset:
        """Return each column's mean and intervals, and each row's `distance` from the fit."""
        assert isinstance(solution, MultivariateSolution)
        (values, labels), column_count = self._read_prediction_rows(data), self.problem.column_count
        variances = solution.compute_variances() if solution.converged else None
        variances = np.full(column_count, np.nan) if variances is None else variances[:column_count]
        degrees_of_freedom = np.broadcast_to(
            solution.compute_degrees_of_freedom(), solution.values.shape
        )[:column_count]
        signs, upper_probability = np.array([-1.0, 1.0]), (1 + prob) / 2
        half_widths = {
            "mean_interval": stdtrit(degrees_of_freedom, upper_probability) * np.sqrt(variances),
            "response_interval": stdtrit(solution.total_weight - 1, upper_probability)
            * np.sqrt(variances + solution.cov.diagonal()),
        }
        predicted: dict[str, Any] = {
            "mean": (("obs", "column"), np.tile(solution.mean, (len(values), 1)))
        }
        for name, half_width in half_widths.items():
            bounds = np.tile(
                solution.mean[:, None] + half_width[:, None] * signs, (len(values), 1, 1)
            )
            predicted[name] = (("obs", "column", "ci_bound"), bounds)
        with np.errstate(invalid="ignore"):
            predicted["distance"] = (("obs",), solution.fitted_frame.compute_distances(values))
        return xr.Dataset(
            predicted, {"obs": labels, "column": self.names, **CI_BOUND}, {"prob": prob}
        )

    def predict_draws(
        self, draws: xr.Dataset, data: Any, kind: str, random_seed: Any
    ) -> xr.DataArray:
        """Return the mean or a random new row, for each draw and each row of `data`."""
        labels, column_count = self._read_prediction_rows(data)[1], self.problem.column_count
        values = self.layout.flatten(draws, ("chain", "draw"))
        shape = (*values.shape[:2], len(labels), column_count)
        if np.prod(shape) > 3 * MAX_VALUES:
            raise ValueError(
                f"{np.prod(shape):,} predictions exceed the limit of {3 * MAX_VALUES:,}. "
                "Thin the draws, or pass fewer rows."
            )
        predicted = np.broadcast_to(values[..., None, :column_count], shape).copy()
        if kind == "response":
            square_roots = _compute_matrix_square_roots(
                values[..., column_count:].reshape(*shape[:2], column_count, column_count)
            )
            predicted += np.random.default_rng(random_seed).standard_normal(shape) @ square_roots.mT
        coords = {"chain": draws["chain"], "draw": draws["draw"], "obs": labels}
        return xr.DataArray(
            predicted, coords | self.get_response_coords(), (*coords, "column"), "y"
        )


def _compute_matrix_square_roots(covariances: Array) -> Array:
    """Return a matrix square root of each covariance, which may be singular.

    The eigendecomposition is of the correlation matrix, so it does not depend on the units.
    """
    sd = np.sqrt(np.abs(covariances.diagonal(axis1=-2, axis2=-1)))[..., None]
    divisors = np.where(sd > 0, sd, 1.0)
    eigenvalues, eigenvectors = np.linalg.eigh(covariances / divisors / divisors.mT)
    return sd * eigenvectors * np.sqrt(eigenvalues.clip(0))[..., None, :]
