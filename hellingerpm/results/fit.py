"""The result of a fit, with labels."""

from collections.abc import Callable
from concurrent.futures import Executor
from copy import deepcopy
from functools import cached_property, partial
from typing import Any

import numpy as np
import xarray as xr

from hellingerpm.families.links import apply_links
from hellingerpm.inference.bootstrap import run_bootstrap
from hellingerpm.inference.solution import OUTLIER_WEIGHT, Solution
from hellingerpm.numerics.compilation import Array
from hellingerpm.numerics.interrupts import record_interrupts
from hellingerpm.numerics.parallel import Seed
from hellingerpm.numerics.seeds import make_generator
from hellingerpm.numerics.validation import check_probability, warn_user
from hellingerpm.results.analysis.fit_methods import FitAnalysis
from hellingerpm.results.centering import estimate_dispersion_correction
from hellingerpm.results.hypotheses import WaldTest, read_hypothesis, run_wald_test
from hellingerpm.results.intervals import compute_wald_bounds
from hellingerpm.results.layout import CI_BOUND
from hellingerpm.results.report import Report
from hellingerpm.results.resampling import Statistic, build_bca_groups, make_statistic_evaluator
from hellingerpm.results.saving.groups import build_saved_groups
from hellingerpm.results.specification import Specification
from hellingerpm.results.summary import build_summary
from hellingerpm.results.trees import assign_storable_labels, make_draws_dataset, make_tree

_MAX_SAVED_COV_SIZE = 2500


class ConvergenceWarning(RuntimeWarning):
    """A fit stopped before it reached a solution."""


class Fit(FitAnalysis):
    """A fitted model, as `Model.fit` returns it. Its labeled results are computed on first use.

    Attributes
    ----------
    method : str
        The method's name.
    n_iter : int
        The number of iterations.
    """

    def __init__(
        self,
        specification: Specification,
        solution: Solution,
        method: str,
        plot_function: Callable[..., Any],
        options: dict[str, Any] | None = None,
    ) -> None:
        self._plot_function, self._options = plot_function, options
        self.specification, self.solution, self.method = specification, solution, method
        # The parameters that an exact fit does not identify are NaN.
        self._allows_nan = solution.exact_fit or solution.allows_missing_values
        solution.converged &= self._allows_nan or bool(np.isfinite(solution.values).all())
        self.n_iter = solution.n_iter
        if not solution.converged:
            message = (
                f"The {method} fit did not converge in {self.n_iter} steps; it is not a result."
            )
            notes = [*solution.list_notes(), *solution.list_family_advice()]
            warn_user(" ".join([message, *notes]), ConvergenceWarning)

    @cached_property
    def converged(self) -> bool:
        """Whether the fit reached finite estimates that have standard errors."""
        if not self.solution.converged or self._allows_nan:
            return self.solution.converged
        return self._variances is None or not np.isnan(self._variances).any()

    @cached_property
    def params(self) -> xr.Dataset:
        """The estimates: `coef` over `term` and the family's other parameters, or PyMC's names."""
        return self.specification.layout.to_dataset(self.solution.values)

    @cached_property
    def se(self) -> xr.Dataset:
        """The standard errors, like `params`."""
        return self.specification.layout.to_dataset(self._standard_errors)

    @cached_property
    def cov(self) -> xr.DataArray:
        """The covariance of all parameters, over `parameter` and `other_parameter`."""
        labels = self.specification.layout.labels
        coords = {"parameter": labels, "other_parameter": labels}
        return xr.DataArray(self._covariance.copy(), coords, name="cov")

    @cached_property
    def weights(self) -> xr.DataArray:
        """Each row's weight, from 0 for a rejected row to 1."""
        return self._over_rows(self.solution.compute_weights(), "weight")

    @cached_property
    def outliers(self) -> xr.DataArray:
        """Whether each row's weight is below 0.1."""
        return self._over_rows(self.solution.compute_weights() < OUTLIER_WEIGHT, "outlier")

    @cached_property
    def residuals(self) -> xr.DataArray:
        """Each row's response minus its fitted value."""
        return self._over_rows(self.solution.compute_residuals(), "residual")

    @cached_property
    def fitted(self) -> xr.DataArray:
        """Each row's expected response."""
        return self._over_rows(self.solution.compute_fitted(), "fitted")

    @property
    def affinity(self) -> float:
        """The Hellinger affinity of model and data, at most 1; NaN for the other methods."""
        return self.solution.compute_affinity()

    @cached_property
    def history(self) -> xr.Dataset:
        """The parameters, `affinity` and `step_length` in standard errors, over `step`."""
        path, layout = self.solution.get_path(), self.specification.layout
        # A PyMC model may use these names itself.
        step, affinity, length = (
            name + "_" * (name in layout.slices or name in layout.coords)
            for name in ("step", "affinity", "step_length")
        )
        history = layout.to_dataset(path.values, {step: np.arange(len(path.values))})
        return history.assign({affinity: (step, path.affinity), length: (step, path.step_length)})

    def interval(self, prob: float = 0.95) -> xr.Dataset:
        """Return confidence intervals.

        They use t quantiles, on the log scale for positive parameters. For a method without a
        covariance formula they are percentiles of a seeded bootstrap.

        Parameters
        ----------
        prob : float, default 0.95
            The coverage probability of the intervals.

        Returns
        -------
        xarray.Dataset
            Like `params`, with a last dimension `ci_bound` of "lower" and "upper".
        """
        bounds = self.specification.layout.to_dataset(self._compute_bounds(prob), trailing=CI_BOUND)
        bounds.attrs["prob"] = prob
        return bounds

    def table(self, prob: float = 0.95) -> Array:
        """Return rows of estimates, standard errors, and lower and upper bounds, unlabeled."""
        return np.vstack([self.solution.values, self._standard_errors, self._compute_bounds(prob)])

    def wald_test(self, hypothesis: Any, value: Any = None) -> WaldTest:
        """Test linear constraints on the parameters, with the covariance `cov`.

        Parameters
        ----------
        hypothesis : str, list of str, dict or matrix
            Equations such as ``"x1 = x2, x3 = 0"``, in the names of terms or in the labels of the
            summary. An expression without "=" is compared with zero. The name of a factor, a spline
            or a vector expands to all its entries. A matrix has a row for each constraint, and a
            column for each coefficient or for each parameter.
        value : float or vector, default 0
            The right-hand side of ``matrix @ parameters = value``.

        Returns
        -------
        WaldTest
            With the F `statistic` and its `p_value`.
        """
        approximation, layout = self._build_approximation(), self.specification.layout
        matrix, values = read_hypothesis(hypothesis, value, layout)
        return run_wald_test(matrix, values, *approximation, layout)

    def to_datatree(self, prob: float = 0.95) -> xr.DataTree:
        """Return the results in a tree that ``to_netcdf`` saves and `load_fit` reads.

        Parameters
        ----------
        prob : float, default 0.95
            The coverage probability of the intervals.

        Returns
        -------
        xarray.DataTree
            With the groups `params`, `se`, `interval`, `rows` (weight, outlier, residual and
            fitted) and `cov`, which is omitted beyond 2,500 parameters; `tests`; and `model`, which
            holds the fitted rows' data and the formula's knots and levels. Its attributes hold the
            method, the affinity, the summary and a `format_version`.
        """
        rows = (self.weights, self.outliers, self.residuals, self.fitted)
        groups = {
            "params": self.params,
            "se": self.se,
            "interval": self.interval(prob),
            "rows": xr.Dataset({array.name: array for array in rows}),
        }
        if self.solution.values.size <= _MAX_SAVED_COV_SIZE:
            groups["cov"] = self.cov.to_dataset()
        groups = {name: assign_storable_labels(own.copy(deep=True)) for name, own in groups.items()}
        summary = self.summary(prob)
        has_wald_intervals = self._variances is not None and (
            self.solution.compute_exact_bounds((1 - prob) / 2) is None
        )
        metadata = {
            "summary": summary.parts,
            "summary_prob": prob,
            "options": self._options,
            "has_wald_intervals": has_wald_intervals,
        }
        return make_tree(
            groups | build_saved_groups(self.specification, self.solution, metadata),
            method=self.method,
            converged=int(self.converged),
            affinity=self.affinity,
            summary=str(summary),
        )

    def bootstrap(
        self,
        draws: int = 2000,
        kind: str = "pairs",
        random_seed: Seed = None,
        *,
        statistic: Statistic | None = None,
        bca: bool | None = None,
        executor: Executor | None = None,
        progressbar: bool = True,
    ) -> xr.DataTree:
        """Refit the model to resampled data.

        Parameters
        ----------
        draws : int, default 2000
            The number of refits: at most a million, and 100 million values in total.
        kind : {"pairs", "residual", "parametric", "bayesian"}
            Resample rows; resample residuals; simulate from the fit; or draw Dirichlet row weights.
            With `cluster` or `hac_lags`, "pairs" and "bayesian" take whole clusters or blocks.
        random_seed : int, sequence of int, Generator or RandomState, optional
            A seed gives the same draws however the work is split.
        statistic : callable, optional
            Takes a `Resample`, with its `params`, `data`, `weights` and `predict`. Returns a number
            or an array, stored as `statistic`, or a dict of them. Several threads may call it.
        bca : bool, optional
            Whether to add the jackknife, of at most 200 refits, that `bootstrap_interval` needs for
            BCa intervals. By default only with a `statistic`.
        executor : concurrent.futures.Executor, optional
            Runs the chunks of work. By default threads on all cores do.
        progressbar : bool, default True

        Returns
        -------
        xarray.DataTree
            The draws are in the `posterior` group, for ArviZ. Refits that failed are excluded, and
            counted by the attribute `failed_refits`. `robustness` has a robust fit's weights.
        """
        self.require_uncertainty()
        self.solution.check_bootstrap(kind)
        layout, evaluator = self.specification.layout, None
        if statistic is not None:
            evaluator = make_statistic_evaluator(self.specification, self.solution, statistic)
            layout = evaluator.layout
        estimate, rng = self.solution.values, make_generator(random_seed)
        run = partial(
            run_bootstrap, self.solution, draws, kind, executor=executor, progressbar=progressbar
        )
        # A statistic needs corrected parameters, so it takes a second pass with the same seed.
        first_rng = rng if evaluator is None else deepcopy(rng)
        values = run(random_seed=first_rng, measured=len(layout.labels))
        has_formula = kind != "parametric" and self._variances is not None
        correct = estimate_dispersion_correction(
            self.specification.layout,
            estimate,
            values,
            self._compute_bounds(0.95) if has_formula else None,
        )
        values = (
            correct(values)
            if evaluator is None
            else run(random_seed=rng, correct=correct, measure=evaluator)
        )
        failed = (np.isnan(values[:, : estimate.size]) & ~np.isnan(estimate)).any(axis=1)
        if failed.all():
            raise ValueError(
                f"All {draws} refits of the {kind} bootstrap failed. Try another kind."
            )
        if failed.mean() > 0.05:
            warn_user(
                f"{failed.sum()} of {draws} refits failed and are left out, "
                "so the sampling variance may be underestimated."
            )
        groups = {
            "posterior": make_draws_dataset(layout, values[None, ~failed]),
            **self.specification.build_data_groups(self.solution, self.method != "mle"),
        }
        if bca or (bca is None and evaluator is not None):
            groups |= build_bca_groups(self.solution, layout, evaluator)
        return make_tree(
            groups,
            method="bootstrap",
            bootstrap_kind=kind,
            estimator=self.method,
            failed_refits=int(failed.sum()),
        )

    def predict(self, data: Any = None, prob: float = 0.95, **row_values: Any) -> xr.Dataset:
        """Predict new rows.

        Parameters
        ----------
        data : optional
            New rows, in the form that the model was given. By default the fitted rows.
        prob : float, default 0.95
            The coverage probability of the intervals.
        **row_values
            `offset`, `sigma` or `trials` of the new rows, if the model's was a vector.

        Returns
        -------
        xarray.Dataset
            Over `obs`: the `mean`; its confidence interval `mean_interval`; and
            `response_interval`, the prediction interval for a new response that is not an outlier.
        """
        check_probability("prob", prob)
        return self.specification.predict_fit(self.solution, data, prob, **row_values)

    def summary(self, prob: float = 0.95) -> Report:
        """Return the estimates, intervals and tests, the rejected rows and any secondary mode.

        Parameters
        ----------
        prob : float, default 0.95
            The coverage probability of the intervals.

        Returns
        -------
        str
            Shown as a table in a notebook.
        """
        return build_summary(
            self.specification,
            self.solution,
            self.method,
            self._standard_errors,
            self._compute_bounds(prob),
            prob,
        )

    def plot(self, kind: str | None = None, ax: Any = None, **options: Any) -> Any:
        """Plot the fit or one of its diagnostics.

        Parameters
        ----------
        kind : {"fit", "density", "weights", "leverage", "influence", "qq", "calibration"}, optional
            The data with the fitted line and its bands; the data's density against the model's;
            the rows' weights; residuals against robust leverage; the rows' effects on the
            parameters; a Q-Q plot of quantile residuals; or the calibration of probabilities. By
            default the first of these that applies to the model.
        ax : matplotlib.axes.Axes, optional
        **options
            Those of the function in `hellingerpm.plots` that draws this kind.

        Returns
        -------
        matplotlib.axes.Axes
        """
        return self._plot_function(self, kind, ax, **options)

    def require_converged(self) -> None:
        """Raise a ValueError unless the fit converged."""
        if not self.converged:
            raise ValueError(f"The {self.method} fit did not converge, so it is not a result.")

    @cached_property
    @record_interrupts()
    def _covariance(self) -> Array:
        if not self.converged:
            return np.full((self.solution.values.size,) * 2, np.nan)
        if self.solution.describe_degeneracy():
            return np.diag(np.full(self.solution.values.size, np.inf))
        matrix = self.solution.compute_covariance()
        return np.atleast_2d(np.cov(self.solution.default_draws.T)) if matrix is None else matrix

    @cached_property
    @record_interrupts()
    def _variances(self) -> Array | None:
        solution = self.solution
        if not solution.converged or solution.describe_degeneracy():
            return np.full(solution.values.size, np.inf if solution.converged else np.nan)
        return solution.compute_variances()

    @cached_property
    def _standard_errors(self) -> Array:
        if self._variances is None:
            return self.solution.default_draws.std(axis=0, ddof=1)
        return np.sqrt(np.maximum(self._variances, 0.0))

    def _compute_bounds(self, prob: float) -> Array:
        check_probability("prob", prob)
        tails = np.array([1 - prob, 1 + prob]) / 2
        if self._variances is None:
            return np.quantile(self.solution.default_draws, tails, axis=0)
        if (exact_bounds := self.solution.compute_exact_bounds(tails[0])) is not None:
            return exact_bounds
        values, links = self.solution.values, self.specification.layout.links
        if self.solution.converged and self.solution.describe_degeneracy():
            return apply_links(links, "inverse", np.outer([-1, 1], self._standard_errors))
        degrees_of_freedom = self.solution.compute_degrees_of_freedom()
        return compute_wald_bounds(
            values, self._standard_errors, degrees_of_freedom, links, tails[:, None]
        )

    def _over_rows(self, values: Array, name: str) -> xr.DataArray:
        coords = {"obs": self.specification.obs}
        if values.ndim > 1:
            coords |= self.specification.get_response_coords()
        return xr.DataArray(values.copy(), coords, tuple(coords), name=name)

    def __repr__(self) -> str:
        return str(self.summary())

    def _repr_html_(self) -> str:
        return self.summary()._repr_html_()
