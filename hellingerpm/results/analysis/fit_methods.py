"""The public analysis methods that `Fit` inherits."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from hellingerpm.inference.solution import OUTLIER_WEIGHT, Solution
from hellingerpm.numerics.compilation import Array
from hellingerpm.results.analysis.counterfactuals import (
    Counterfactuals,
    Names,
    build_counterfactuals,
)
from hellingerpm.results.analysis.effects import define_contrasts, define_marginal_effects
from hellingerpm.results.analysis.estimates import (
    Estimands,
    NormalApproximation,
    tabulate_fit,
)
from hellingerpm.results.analysis.influence import (
    compute_fit_influence,
)
from hellingerpm.results.analysis.outlier_probability import compute_outlier_probabilities
from hellingerpm.results.analysis.terms import run_term_tests
from hellingerpm.results.specification import Specification
from hellingerpm.results.summary import run_parameter_tests


class FitAnalysis(ABC):
    """The tables and the row diagnostics of a `Fit`."""

    specification: Specification
    solution: Solution
    method: str

    @property
    @abstractmethod
    def _covariance(self) -> Array:
        """The covariance of the parameters."""

    @abstractmethod
    def table(self, prob: float = 0.95) -> Array:
        """Return rows of estimates, standard errors, and lower and upper bounds, unlabeled."""

    @abstractmethod
    def require_converged(self) -> None:
        """Raise a ValueError unless the fit converged."""

    def require_uncertainty(self) -> None:
        """Raise a ValueError unless the fit converged and the data bound its estimates."""
        self.require_converged()
        if degeneracy := self.solution.describe_degeneracy():
            raise ValueError(degeneracy)

    def to_dataframe(self, prob: float = 0.95) -> pd.DataFrame:
        """Return the numbers of the summary, with a row for each parameter.

        Parameters
        ----------
        prob : float, default 0.95
            The coverage probability of the intervals.

        Returns
        -------
        pandas.DataFrame
            With `estimate`, `se`, `lower`, `upper`, and the t `statistic`, `df` and `p_value` of a
            two-sided test against zero. A parameter that cannot be negative is not tested.
        """
        table = self.table(prob)
        tests = run_parameter_tests(self.specification, self.solution, table[1])
        frame = pd.DataFrame(
            np.vstack([table, tests]).T,
            pd.Index(self.specification.layout.labels, name="parameter"),
            ["estimate", "se", "lower", "upper", "statistic", "df", "p_value"],
        )
        frame.attrs["prob"] = prob
        return frame

    def test_terms(self, anova_type: int = 3) -> pd.DataFrame:
        """Test each term but the intercept, such as a whole factor or spline, by a Wald test.

        Parameters
        ----------
        anova_type : {3, 2}
            Type 3 tests whether the term's coefficients are zero, as `wald_test` does; beside an
            interaction, that is its effect at the reference level. Type 2 tests the term as if the
            interactions that contain it were zero, which does not depend on the reference level.

        Returns
        -------
        pandas.DataFrame
            With the F `statistic`, `df`, `df_denominator` and `p_value` of each term.
        """
        return run_term_tests(self.specification, self._build_approximation(), anova_type)

    def estimate_marginal_effects(
        self,
        variables: Names = None,
        *,
        by: Names = None,
        at: Mapping[str, Any] | None = None,
        scale: str = "response",
        prob: float = 0.95,
        adjust: str = "holm",
    ) -> pd.DataFrame:
        """Estimate the slope of the expected response in a predictor, averaged over the rows.

        The slope passes through every term that contains the predictor. A factor gives each
        level's difference from the first.

        Parameters
        ----------
        variables : str or list of str, optional
            Columns of the data, not terms of the formula. By default all predictors.
        by : str or list of str, optional
            Predictors whose values define groups of rows, each with its own average.
        at : dict, optional
            Values to give to predictors in every row. Lists give a result for each combination.
        scale : {"response", "link"}
            The expected response, which is per trial for a binomial; or the linear predictor.
        prob : float, default 0.95
            The coverage probability of the intervals.
        adjust : {"holm", "bonferroni", "max_t", "fdr", "none"}
            How `p_adjusted` allows for the number of rows in the result. Under "bonferroni" and
            "max_t" (Tukey's and Dunnett's method) the intervals are simultaneous too.

        Returns
        -------
        pandas.DataFrame
            With `estimate`, its delta-method `se`, `lower`, `upper`, `statistic`, `df`, `p_value`
            and `p_adjusted`.
        """
        estimands = define_marginal_effects(self._build_counterfactuals(by, at, scale), variables)
        return self._tabulate(estimands, prob, adjust)

    def estimate_contrasts(
        self,
        variable: str,
        values: Sequence[Any] | None = None,
        *,
        comparison: str = "pairwise",
        by: Names = None,
        at: Mapping[str, Any] | None = None,
        scale: str = "response",
        prob: float = 0.95,
        adjust: str = "holm",
    ) -> pd.DataFrame:
        """Compare the average predictions that result from giving every row each value in turn.

        Parameters
        ----------
        variable : str
            A column of the data.
        values : list, optional
            By default the levels of a factor, or the two values of a binary column.
        comparison : {"pairwise", "reference", "sequential", "none"}
            All pairs; each value against the first; against the one before; or the averages.
        by, at, scale, prob, adjust
            As for `estimate_marginal_effects`.

        Returns
        -------
        pandas.DataFrame
            As for `estimate_marginal_effects`, with rows such as "b - a".
        """
        counterfactuals = self._build_counterfactuals(by, at, scale)
        estimands = define_contrasts(counterfactuals, variable, values, comparison)
        return self._tabulate(estimands, prob, adjust)

    def compute_influence(self, rows: Any = None, *, progressbar: bool = True) -> xr.Dataset:
        """Measure each row's effect on each parameter, under this fit and under the MLE.

        Up to 1,000 rows, every value comes from a refit. With more, those of the most influential
        rows do, and the others are first-order approximations.

        Parameters
        ----------
        rows : list of labels or boolean mask, optional
            The rows to refit for. By default all.
        progressbar : bool, default True

        Returns
        -------
        xarray.Dataset
            Over `obs` and `parameter`, in the parameters' units: `influence` is this fit's estimate
            minus that without the row, and `mle_influence` is the same for maximum likelihood.
            `restoration` is the change that giving the row full weight would cause, with the other
            rows at this fit's weights; other outliers cannot mask it. They are NaN for a row
            without which a parameter is undefined. It also has each row's `weight`, and each
            parameter's `estimate`, `se` and `mle_estimate`.
        """
        self.require_converged()
        return compute_fit_influence(
            self.specification, self.solution, self.table()[1], self.method, rows, progressbar
        )

    @cached_property
    def outlier_probabilities(self) -> xr.DataArray:
        """Each row's posterior probability of not following the model, given its residual."""
        self.require_converged()
        solution, obs = self.solution, self.specification.obs
        if solution.exact_fit:
            probabilities = 1 - solution.compute_weights()
        else:
            frequencies = self.specification.get_frequencies()
            probabilities = compute_outlier_probabilities(
                *self.specification.compute_quantile_residuals(solution),
                np.ones(len(obs)) if frequencies is None else frequencies,
            )
        return xr.DataArray(probabilities, {"obs": obs}, "obs", name="outlier_probability")

    def _build_approximation(self) -> NormalApproximation:
        self.require_uncertainty()
        values = self.solution.values
        degrees_of_freedom = self.solution.compute_degrees_of_freedom() + np.zeros(values.size)
        wishart_df = self.solution.compute_wishart_degrees_of_freedom()
        return NormalApproximation(values, self._covariance, degrees_of_freedom, wishart_df)

    def _build_counterfactuals(self, by: Names, at: Any, scale: str) -> Counterfactuals:
        self.require_converged()
        is_rejected = self.solution.compute_weights() < OUTLIER_WEIGHT
        return build_counterfactuals(self.specification, is_rejected, by, at, scale)

    def _tabulate(self, estimands: Estimands, prob: float, adjust: str) -> pd.DataFrame:
        approximation = self._build_approximation()
        return tabulate_fit(estimands, approximation, self.specification.layout, prob, adjust)
