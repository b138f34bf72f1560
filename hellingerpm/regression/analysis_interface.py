"""What the analysis tools need from a regression or a sample."""

from abc import abstractmethod
from dataclasses import replace

import numpy as np
import pandas as pd
import xarray as xr

from hellingerpm.data.predictors import ArrayPredictors, Predictors
from hellingerpm.families.builtin import get_student_t_family
from hellingerpm.inference.solution import Solution
from hellingerpm.numerics.compilation import Array
from hellingerpm.regression.distribution import (
    RegressionDistribution,
    build_regression_distribution,
)
from hellingerpm.regression.layout import build_problem_layout
from hellingerpm.regression.prediction import PredictionRows, compute_data_point, predict_draws
from hellingerpm.regression.problem import RegressionProblem
from hellingerpm.regression.row_weights import DispersionSources
from hellingerpm.regression.solutions.base import RegressionSolution
from hellingerpm.results.analysis_interface import AnalysisInterface

# A design matrix is recovered from the working design to this many digits of each column's range.
_RECOVERED_DIGITS = 12


class RegressionAnalysisInterface(AnalysisInterface):
    """The part of `RegressionSpecification` that implements `AnalysisInterface`."""

    problem: RegressionProblem
    predictors: Predictors
    dispersion_sources: DispersionSources

    @abstractmethod
    def get_fitted_rows(self) -> PredictionRows:
        """Return the fitted rows in the data's units."""

    @abstractmethod
    def add_variance_function(
        self, problem: RegressionProblem, draws: xr.Dataset
    ) -> RegressionProblem:
        """Return `problem` with the variance function of the estimator that gave `draws`."""

    def get_terms(self) -> dict[str, list[int]]:
        """Return the terms of the formulas, or a sample's parameters that may be negative."""
        variables = self.layout.get_unconstrained_variables()
        if "coef" not in variables:
            return variables
        terms, dispersion = self.predictors.get_term_columns(), self.dispersion_sources.predictors
        if dispersion is not None and "dispersion_coef" in variables:
            # A log dispersion of zero depends on the units, so its intercept is not tested.
            for name, columns in dispersion.get_term_columns().items():
                if name != "Intercept":
                    terms[f"dispersion[{name}]"] = [
                        variables["dispersion_coef"][j] for j in columns
                    ]
        return terms

    def get_design(self) -> Array:
        """Return the working design."""
        return self.get_fitted_rows().columns

    def get_row_weights(self) -> Array:
        """Return each row's frequency weight or sampling weight."""
        return self.problem.counts

    def build_predictor_table(self) -> pd.DataFrame:
        """Return the formula's inputs, or the columns of the design matrix."""
        if isinstance(self.predictors, ArrayPredictors):
            columns = np.linalg.inv(self.problem.design.basis).T @ self.get_design()
            magnitudes = np.log10(np.abs(columns).max(axis=1)).astype(int)
            rounded = map(np.round, columns, _RECOVERED_DIGITS - magnitudes)
            return pd.DataFrame(dict(zip(self.predictors.terms, rounded)))
        table = self.predictors.build_table()
        if (dispersion := self.dispersion_sources.predictors) is not None:
            table = table.assign(**dict(dispersion.build_table().items()))
        return table if table.columns.size else super().build_predictor_table()

    def predict_means(self, draws: xr.Dataset, table: pd.DataFrame, scale: str) -> Array:
        """Predict at the fitted rows' offsets. A binomial mean is that of one trial."""
        problem, values = self.read_draws(draws)
        rows = self.get_fitted_rows()._replace(
            columns=problem.design.basis.T @ self.predictors.build_design(table)[0].T,
            dispersion_columns=self.dispersion_sources.build_columns(problem, table),
        )
        if problem.family.known_parameter == "n":
            rows = rows._replace(known_values=np.ones(len(table)))
        if scale == "response":
            return predict_draws(problem, values, rows, "mean", np.random.default_rng(0))
        theta = problem.from_reported(np.concatenate(values))
        return compute_data_point(problem, theta, rows)[0].reshape(*values.shape[:2], -1)

    def build_draws_distribution(self, draws: xr.Dataset) -> RegressionDistribution:
        """Return the family's distributions, or Student's t if the draws have its `nu`."""
        problem, values = self.read_draws(draws)
        theta = problem.from_reported(np.concatenate(values))
        problem = self.add_variance_function(problem, draws)
        return build_regression_distribution(problem, theta, self.get_fitted_rows())

    def build_solution_distribution(
        self, solution: Solution, values: Array
    ) -> RegressionDistribution:
        """Return the family's distributions, with the variance function of `solution`."""
        assert isinstance(solution, RegressionSolution)
        problem = replace(self.problem, variance_function=solution.problem.variance_function)
        theta = self.problem.from_reported(values)
        return build_regression_distribution(problem, theta, self.get_fitted_rows())

    def compute_quantile_residuals(self, solution: Solution) -> tuple[Array, Array]:
        """Return the residuals of the problem that was solved, which allow for any rounding."""
        assert isinstance(solution, RegressionSolution)
        (lower,), (upper,) = solution.apply_rounding(solution.problem).compute_quantile_residuals(
            solution.theta
        )
        return lower, upper

    def read_draws(self, draws: xr.Dataset) -> tuple[RegressionProblem, Array]:
        """Return the problem that `draws` belong to, and values of shape (chains, draws, size)."""
        problem = self.problem
        if "nu" in draws and problem.family.is_normal:
            problem = replace(problem, family=get_student_t_family(problem.family))
        layout = build_problem_layout(problem, self.predictors.terms)
        return problem, layout.flatten(draws, ("chain", "draw"))
