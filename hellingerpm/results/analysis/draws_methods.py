"""The public analysis methods that `Model` inherits."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from hellingerpm.inference.solution import OUTLIER_WEIGHT
from hellingerpm.results.analysis.counterfactuals import (
    Counterfactuals,
    Names,
    build_counterfactuals,
)
from hellingerpm.results.analysis.effects import define_contrasts, define_marginal_effects
from hellingerpm.results.analysis.estimates import (
    NormalApproximation,
    tabulate_draws,
)
from hellingerpm.results.analysis.influence import compute_posterior_influence
from hellingerpm.results.analysis.terms import run_term_tests
from hellingerpm.results.specification import Specification
from hellingerpm.results.trees import get_posterior


class DrawsAnalysis:
    """The tables of a `Model`'s posterior or bootstrap draws."""

    specification: Specification

    def test_terms(self, tree: xr.DataTree, anova_type: int = 3) -> pd.DataFrame:
        """Test each term by the mean and the covariance of the draws.

        Parameters
        ----------
        tree : xarray.DataTree
            From `sample` or `Fit.bootstrap`. For a posterior, `p_value` is the mass outside the
            ellipsoid that passes through zero, in a normal approximation.
        anova_type : {3, 2}
            As for `Fit.test_terms`.

        Returns
        -------
        pandas.DataFrame
        """
        values = self.specification.layout.flatten(get_posterior(tree), ("chain", "draw"))
        values = values.reshape(-1, values.shape[-1])
        if len(values) <= max(map(len, self.specification.get_terms().values()), default=1):
            raise ValueError(f"{len(values)} draws are too few to estimate a term's covariance.")
        approximation = NormalApproximation(
            values.mean(axis=0), np.atleast_2d(np.cov(values.T)), np.full(values.shape[1], np.inf)
        )
        return run_term_tests(self.specification, approximation, anova_type)

    def estimate_marginal_effects(
        self,
        tree: xr.DataTree,
        variables: Names = None,
        *,
        by: Names = None,
        at: Mapping[str, Any] | None = None,
        scale: str = "response",
        prob: float = 0.95,
        adjust: str = "holm",
    ) -> pd.DataFrame:
        """Compute `Fit.estimate_marginal_effects` at each draw.

        Parameters
        ----------
        tree : xarray.DataTree
            From `sample` or `Fit.bootstrap`.
        variables, by, at, scale, prob, adjust
            As for `Fit.estimate_marginal_effects`.

        Returns
        -------
        pandas.DataFrame
            With the draws' median as `estimate`, their standard deviation as `se`, and an
            equal-tailed interval. A posterior adds `prob_positive`, and a bootstrap p-values.
        """
        counterfactuals = self._build_counterfactuals(tree, by, at, scale)
        estimands = define_marginal_effects(counterfactuals, variables)
        return tabulate_draws(estimands, tree, prob, adjust)

    def estimate_contrasts(
        self,
        tree: xr.DataTree,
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
        """Compute `Fit.estimate_contrasts` at each draw.

        Parameters
        ----------
        tree : xarray.DataTree
            From `sample` or `Fit.bootstrap`.
        variable, values, comparison, by, at, scale, prob, adjust
            As for `Fit.estimate_contrasts`.

        Returns
        -------
        pandas.DataFrame
            As for `estimate_marginal_effects`.
        """
        counterfactuals = self._build_counterfactuals(tree, by, at, scale)
        estimands = define_contrasts(counterfactuals, variable, values, comparison)
        return tabulate_draws(estimands, tree, prob, adjust)

    def compute_influence(self, tree: xr.DataTree) -> xr.Dataset:
        """Measure each row's effect on each posterior mean, by importance sampling.

        Parameters
        ----------
        tree : xarray.DataTree
            From `sample`.

        Returns
        -------
        xarray.Dataset
            `influence` is the posterior mean minus that without the row, over `obs` and
            `parameter`. It is too small where `pareto_k` is above 0.7. `estimate` and `se` are the
            posterior mean and standard deviation.
        """
        return compute_posterior_influence(self.specification, tree)

    def _build_counterfactuals(
        self, tree: xr.DataTree, by: Names, at: Any, scale: str
    ) -> Counterfactuals:
        get_posterior(tree)
        is_rejected = np.zeros(len(self.specification.obs), dtype=bool)
        if "robustness" in tree.children and tree["robustness"].sizes["obs"] == is_rejected.size:
            is_rejected = tree["robustness"].to_dataset()["weight"].values < OUTLIER_WEIGHT
        return build_counterfactuals(self.specification, is_rejected, by, at, scale)
