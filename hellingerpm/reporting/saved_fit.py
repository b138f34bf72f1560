"""A `Fit` whose numbers come from a file."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any, NoReturn

import numpy as np
import pandas as pd
import xarray as xr

from hellingerpm.inference.solution import Solution
from hellingerpm.model import Model, plot_fit
from hellingerpm.numerics.compilation import Array
from hellingerpm.numerics.validation import warn_user
from hellingerpm.regression.problem import RegressionProblem
from hellingerpm.regression.solutions.base import RegressionSolution
from hellingerpm.results.fit import Fit
from hellingerpm.results.layout import ParameterLayout
from hellingerpm.results.report import Report
from hellingerpm.results.specification import Specification
from hellingerpm.results.trees import assign_storable_labels

# A refit reproduces a saved fit if no estimate differs by more than this many standard errors.
_REFIT_TOLERANCE = 0.01


class SavedSolution(Solution):
    """The estimates and the row results in a saved `tree`.

    Attributes
    ----------
    metadata
        The other results, as `Fit.to_datatree` saves them.
    limitation
        What the file lacks, as a sentence; or nothing.
    """

    allows_missing_values = True

    def __init__(
        self,
        tree: xr.DataTree,
        layout: ParameterLayout,
        metadata: Mapping[str, Any],
        limitation: str,
    ) -> None:
        self.tree, self.layout, self.metadata, self.limitation = tree, layout, metadata, limitation
        self.values = layout.flatten(tree["params"].to_dataset())
        self.counts = np.ones(tree["rows"].sizes["obs"])
        self.converged = bool(tree.attrs["converged"])
        self.n_iter, self.exact_fit = metadata.get("n_iter", 0), metadata.get("exact_fit", False)

    @property
    def prob(self) -> float:
        """The coverage probability of the saved intervals."""
        return float(self.tree["interval"].attrs["prob"])

    def _get_array(self, group: str, name: str) -> Array:
        return self.tree[group].to_dataset()[name].values

    def compute_weights(self) -> Array:
        """Return the saved weights."""
        return self._get_array("rows", "weight")

    def compute_fitted(self) -> Array:
        """Return the saved fitted values."""
        return self._get_array("rows", "fitted")

    def compute_residuals(self) -> Array:
        """Return the saved residuals."""
        return self._get_array("rows", "residual")

    def compute_variances(self) -> Array:
        """Return the squares of the saved standard errors."""
        return self.layout.flatten(self.tree["se"].to_dataset()) ** 2

    def compute_covariance(self) -> Array:
        """Return the saved covariance."""
        if "cov" not in self.tree.children:
            raise ValueError(
                "The file has no covariance, because the model has too many parameters."
            )
        return self._get_array("cov", "cov")

    def compute_degrees_of_freedom(self) -> Array:
        """Return the saved degrees of freedom."""
        if "tests" not in self.tree.children:
            raise ValueError(self.limitation)
        return self._get_array("tests", "df")

    def compute_wishart_degrees_of_freedom(self) -> Array:
        """Return the saved degrees of freedom of joint tests."""
        return self._get_array("tests", "wishart_df")

    def compute_exact_bounds(self, tail: float) -> Array | None:
        """Return the saved intervals if they have this `tail`, or None if Wald bounds apply."""
        if np.isclose(tail, (1 - self.prob) / 2, rtol=1e-12, atol=0):
            return self.layout.flatten(self.tree["interval"].to_dataset(), ("ci_bound",))
        if self.metadata.get("has_wald_intervals"):
            return None
        raise ValueError(
            f"The file has intervals only for prob={self.prob}. {self.limitation}".strip()
        )

    def compute_affinity(self) -> float:
        """Return the saved affinity."""
        return float(self.tree.attrs["affinity"])

    def compute_robust_r_squared(self) -> float:
        """Return the saved coefficient of determination."""
        return self.metadata.get("robust_r_squared", np.nan)

    def describe_degeneracy(self) -> str | None:
        """Return the saved reason for unbounded intervals, if any."""
        return self.metadata.get("degeneracy")

    def list_family_advice(self) -> list[str]:
        """Return nothing: the saved notes include the advice."""
        return []

    def list_notes(self) -> list[str]:
        """Return the notes of the saved summary."""
        return list(self.metadata["summary"][3]) if self.metadata else []

    def _refuse_refit(self, *arguments: Any, **keywords: Any) -> NoReturn:
        raise ValueError(
            self.limitation or "A loaded fit has no optimizer state. Use fit.refit() for this."
        )

    check_bootstrap = refit_weighted = refit_simulated = refit = get_path = _refuse_refit


class SavedRegressionSolution(SavedSolution, RegressionSolution):
    """A saved estimate in the working coordinates of its rebuilt `problem`."""

    def __init__(self, saved: SavedSolution, problem: RegressionProblem) -> None:
        vars(self).update(vars(saved))
        with np.errstate(all="ignore"):
            RegressionSolution.__init__(
                self, problem, problem.from_reported(np.nan_to_num(saved.values))
            )
        self.values = saved.values
        self.overdispersion = saved.metadata["overdispersion"]
        self.rounding_interval = saved.metadata["rounding_interval"]

    def compute_working_covariance(self) -> Array:
        """Return the saved covariance in working coordinates."""
        if self.exact_fit:
            return np.zeros((self.theta.size,) * 2)
        inverse = np.linalg.inv(self.problem.compute_reported_jacobian(self.theta))
        return inverse @ self.compute_covariance() @ inverse.T


class SavedSpecification(Specification):
    """The labels in a saved tree, and the `rebuilt` model if it has one that is no regression."""

    def __init__(self, solution: SavedSolution, rebuilt: Specification | None) -> None:
        self.layout, self.solution, self.rebuilt = solution.layout, solution, rebuilt
        self.obs = solution.tree["rows"].to_dataset().get_index("obs")

    def _require_model(self) -> Specification:
        if self.rebuilt is None:
            raise ValueError(self.solution.limitation)
        return self.rebuilt

    def describe(self) -> dict[str, str]:
        """Return the header fields of the saved summary."""
        header = self.solution.tree.attrs["summary"].partition("\n\n")[0].splitlines()[1:]
        return {name: value.strip() for name, _, value in (line.partition(":") for line in header)}

    def get_terms(self) -> dict[str, list[int]]:
        """Return the saved terms."""
        return self.solution.metadata.get("terms", {})

    def get_response_coords(self) -> dict[str, Any]:
        """Return the labels of the saved residuals' second axis, if they have one."""
        rows = self.solution.tree["rows"].to_dataset()
        return {str(dim): rows.get_index(dim) for dim in rows["residual"].dims[1:]}

    def get_row_weights(self) -> Array:
        """Return those of the rebuilt model."""
        return self._require_model().get_row_weights()

    def build_predictor_table(self) -> pd.DataFrame:
        """Return that of the rebuilt model."""
        return self._require_model().build_predictor_table()

    def predict_means(self, draws: xr.Dataset, table: pd.DataFrame, scale: str) -> Array:
        """Predict with the rebuilt model."""
        return self._require_model().predict_means(draws, table, scale)

    def _refuse(self, *arguments: Any, **keywords: Any) -> NoReturn:
        self.solution.refit()

    solve = prepare_posterior = predict_fit = predict_draws = build_draws_distribution = _refuse


class SavedFit(Fit):
    """A fit that `load_fit` read. Its estimates, errors and tests are those that were saved.

    Attributes
    ----------
    model : Model or None
        The model, rebuilt on the fitted rows with default priors, if the file describes one.
    """

    solution: SavedSolution

    def __init__(self, saved: SavedSolution, model: Model | None) -> None:
        rebuilt = None if model is None else model.specification
        specification: Specification = SavedSpecification(saved, rebuilt)
        method, options = saved.tree.attrs["method"], saved.metadata.get("options")
        super().__init__(specification, saved, method, plot_fit, options)
        self.model = model
        for name in saved.tree.children.keys() & {
            "group_effects",
            "group_effects_se",
            "group_weights",
        }:
            setattr(self, name, saved.tree[name].to_dataset().copy(deep=True))

    def refit(self) -> Fit:
        """Fit the saved rows again, with the saved method and options.

        Returns
        -------
        Fit
            It can also be bootstrapped and cross-validated. A warning says if its estimates differ
            from the saved ones, as they may in another release.
        """
        if self.model is None:
            raise ValueError(self.solution.limitation)
        if self._options is None:
            raise ValueError("The options of this fit could not be saved. Use fit.model.fit(...).")
        fit = self.model.fit(self.method, **self._options)
        changes = np.abs(fit.solution.values - self.solution.values)
        if (
            changes > _REFIT_TOLERANCE * self._standard_errors + 1e-9 * np.abs(self.solution.values)
        ).any():
            warn_user("This release's fit of the saved rows differs from the saved estimates.")
        return fit

    @cached_property
    def _refitted(self) -> Fit:
        return self.refit()

    def _compute_bounds(self, prob: float) -> Array:
        saved = self.solution
        if self.model is None or prob == saved.prob or saved.metadata["has_wald_intervals"]:
            return super()._compute_bounds(prob)
        return self._refitted.table(prob)[2:]

    def predict(self, data: Any = None, prob: float = 0.95, **row_values: Any) -> xr.Dataset:
        """Predict as `Fit.predict` does. A mixed model is first refitted, as by `refit`."""
        if isinstance(self.specification, SavedSpecification):
            return self._refitted.predict(data, prob, **row_values)
        return super().predict(data, prob, **row_values)

    def summary(self, prob: float | None = None) -> Report:
        """Return the summary, by default the saved one, and what the file lacks."""
        saved = self.solution
        prob = saved.prob if prob is None else prob
        is_saved = prob == saved.metadata.get("summary_prob")
        title, fields, table, notes = (
            saved.metadata["summary"] if is_saved else super().summary(prob).parts
        )
        return Report(title, fields, table, [*notes, *filter(None, [saved.limitation])])

    def to_datatree(self, prob: float | None = None) -> xr.DataTree:
        """Return a copy of the saved tree, with intervals for `prob` if it is given."""
        tree = self.solution.tree.copy(deep=True)
        if prob is not None and prob != self.solution.prob:
            tree["interval"] = assign_storable_labels(self.interval(prob))
        return tree
