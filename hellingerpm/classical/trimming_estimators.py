"""Least median of squares and least trimmed squares (Rousseeuw, 1984)."""

from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any

import numpy as np
from scipy.special import ndtri

from hellingerpm.classical.baseline import (
    BaselineEstimate,
    BaselineEstimator,
    LinearBatch,
    compute_iterated_truncated_scale,
    fit_baseline,
)
from hellingerpm.classical.trimmed_search import (
    TrimmedSearchResult,
    make_trimming_config,
    minimize_trimmed_criterion,
    search_resamples,
)
from hellingerpm.numerics.compilation import Array
from hellingerpm.numerics.order_statistics import compute_residual_order_statistics
from hellingerpm.regression.problem import RegressionProblem
from hellingerpm.regression.solutions.base import RegressionSolution
from hellingerpm.robust.irls import TRIMMED_MAXIMUM, TRIMMED_SUM
from hellingerpm.robust.subsets import make_dither_offsets


@dataclass(frozen=True)
class TrimmingEstimator(BaselineEstimator):
    """Minimizes the sum or the maximum of the smallest `fraction` of the squared residuals."""

    criterion: int
    fraction: float
    convergence_rate: float = 0.5
    tolerates_ties = True

    def get_dither_offsets(self, columns: Array) -> Array:
        """Return normal quantiles, which have a mode, shifted per design row to break ties."""
        design_indices = np.unique(columns, axis=1, return_inverse=True)[1].ravel()
        phase = 0.5 + 0.99 * make_dither_offsets(int(design_indices.max()) + 1)[design_indices]
        return 0.9 * ndtri((np.arange(16) + phase[:, None]) / 16)

    def fit(self, data: LinearBatch) -> BaselineEstimate:
        """Search globally."""
        config = make_trimming_config(self.criterion, self.fraction)
        search_result = minimize_trimmed_criterion(data.columns, data.y[0], data.counts[0], config)
        return self._build_estimate(data, search_result.beta[None], search_result)

    def refit(self, data: LinearBatch, previous: BaselineEstimate) -> BaselineEstimate:
        """Search around the previous minima."""
        assert isinstance(previous.search_result, TrimmedSearchResult)
        config = make_trimming_config(self.criterion, self.fraction)
        beta = search_resamples(*data, config, previous.search_result, float(previous.scale[0]))
        return self._build_estimate(data, beta, None)

    def list_notes(self, estimate: BaselineEstimate) -> list[str]:
        """Return a note on whether the minimum is provably global."""
        assert isinstance(estimate.search_result, TrimmedSearchResult)
        if estimate.search_result.is_global_minimum:
            return ["All subsets were enumerated, so this is the global minimum."]
        return ["This is the best local minimum of a multistart search."]

    def _build_estimate(
        self, data: LinearBatch, beta: Array, search_result: TrimmedSearchResult | None
    ) -> BaselineEstimate:
        """Add the scale: the truncated standard deviation, started from the residual quantile."""
        column_count, observation_count = len(data.columns), data.counts[0].sum()
        rank = self.fraction * observation_count
        # The minimization absorbs about one residual per coefficient.
        fraction = max(rank - column_count, 0.5) / (observation_count - column_count + 1)
        half_width = compute_residual_order_statistics(
            data.columns, data.y, beta, data.counts, rank, False
        )
        scale = half_width / ndtri((1 + fraction) / 2)
        scale = compute_iterated_truncated_scale(
            data, beta, scale * (1 + 5 / max(observation_count - column_count, 1))
        )
        return BaselineEstimate(
            beta, scale, np.zeros(len(beta)), np.isfinite(beta).all(axis=1), search_result
        )


def fit_lms(problem: RegressionProblem, quantile: float | None = None) -> RegressionSolution:
    """Minimize the squared residual of one rank, by default (n + 1) // 2."""
    fraction = _resolve_fraction(problem, quantile, (problem.observation_count + 1) // 2)
    return fit_baseline(
        problem, TrimmingEstimator(TRIMMED_MAXIMUM, fraction, convergence_rate=1 / 3)
    )


def fit_lts(problem: RegressionProblem, quantile: float | None = None) -> RegressionSolution:
    """Minimize the sum of the smallest squared residuals, by default (n + p + 1) // 2 of them."""
    fraction = _resolve_fraction(
        problem, quantile, (problem.observation_count + problem.column_count + 1) // 2
    )
    return fit_baseline(problem, TrimmingEstimator(TRIMMED_SUM, fraction))


def _resolve_fraction(problem: RegressionProblem, quantile: Any, default_rank: float) -> float:
    """Return the fraction of rows to keep, given a rank or a fraction that is rounded up."""
    observation_count, min_rank = (
        problem.observation_count,
        min(problem.column_count + 1, problem.observation_count),
    )
    if quantile is None:
        return max(default_rank, min_rank) / observation_count
    if isinstance(quantile, bool) or not isinstance(quantile, Real):
        raise TypeError(f"quantile must be a fraction of the rows or a rank; got {quantile!r}.")
    is_rank = isinstance(quantile, Integral)
    rank = float(quantile) if is_rank else np.ceil(float(quantile) * observation_count - 1e-9)
    if not min_rank <= rank <= observation_count:
        raise ValueError(
            f"quantile must keep from {min_rank:.0f} to {observation_count:.0f} rows, as an "
            f"integer rank or as a fraction of at most 1.0; got {quantile!r}."
        )
    return rank / observation_count
