"""Tables of functions of the parameters: by the delta method for a fit, or from draws."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pandas as pd
import xarray as xr
from scipy.special import stdtrit

from hellingerpm.numerics.compilation import Array
from hellingerpm.numerics.validation import check_choice, check_probability
from hellingerpm.results.analysis.multiplicity import (
    ADJUSTMENTS,
    adjust_p_values,
    compute_max_t_p_values,
    simulate_max_statistics,
)
from hellingerpm.results.hypotheses import compute_inverse_df, compute_t_tests
from hellingerpm.results.layout import ParameterLayout
from hellingerpm.results.trees import get_posterior, make_draws_dataset

# The half width of central differences, in standard errors. Their relative error is its square.
DIFFERENCE_STEP = 1e-3
# Eigenvalues of the parameters' correlation matrix below this fraction of the largest are zero.
_RANK_TOLERANCE = 1e-14


class NormalApproximation(NamedTuple):
    """An estimate, its covariance, and the degrees of freedom of each parameter.

    `wishart_degrees_of_freedom` is from `Solution.compute_wishart_degrees_of_freedom`.
    """

    values: Array
    covariance: Array
    degrees_of_freedom: Array
    wishart_degrees_of_freedom: Array | float = np.inf

    def factorize(self) -> tuple[Array, Array, Array]:
        """Return the standard errors, and the correlations' nonzero eigenvalues and eigenvectors.

        A parameter without a finite standard error is treated as fixed.
        """
        errors = np.sqrt(np.nan_to_num(self.covariance.diagonal(), posinf=0.0).clip(0))
        scales = np.where(errors > 0, errors, np.inf)
        correlations = np.nan_to_num(self.covariance) / scales / scales[:, None]
        eigenvalues, eigenvectors = np.linalg.eigh(correlations)
        is_nonzero = eigenvalues > _RANK_TOLERANCE * eigenvalues[-1]
        return errors, eigenvalues[is_nonzero], eigenvectors[:, is_nonzero]

    def build_difference_points(self) -> Array:
        """Return the estimate, then a step up along each principal axis, then a step down."""
        errors, eigenvalues, eigenvectors = self.factorize()
        steps = DIFFERENCE_STEP * (errors[:, None] * eigenvectors * np.sqrt(eigenvalues)).T
        return np.vstack([self.values, self.values + steps, self.values - steps])


def compute_differences(values: Array) -> Array:
    """Return the derivatives along each axis, from values at `build_difference_points`."""
    above, below = np.split(values[1:], 2)
    return (above - below) / (2 * DIFFERENCE_STEP)


class Estimands(NamedTuple):
    """The `labels` of some quantities, and a function from draws to (draws, quantities)."""

    labels: pd.Index
    evaluate: Callable[[xr.Dataset], Array]


def check_table_options(prob: float, adjust: str) -> None:
    """Raise a ValueError unless `prob` is a probability and `adjust` names an adjustment."""
    check_probability("prob", prob)
    check_choice("adjust", adjust, ADJUSTMENTS)


def tabulate_fit(
    estimands: Estimands,
    approximation: NormalApproximation,
    layout: ParameterLayout,
    prob: float,
    adjust: str,
) -> pd.DataFrame:
    """Return the estimates with delta-method errors, t intervals and tests against zero."""
    check_table_options(prob, adjust)
    points = approximation.build_difference_points()
    values = estimands.evaluate(make_draws_dataset(layout, points[None]))
    estimates, loadings = values[0], compute_differences(values).T
    errors = np.linalg.norm(loadings, axis=1)
    _, eigenvalues, eigenvectors = approximation.factorize()
    variance_terms = np.square(loadings / np.sqrt(eigenvalues) @ eigenvectors.T)
    with np.errstate(all="ignore"):
        df = 1 / np.nan_to_num(compute_inverse_df(variance_terms, approximation.degrees_of_freedom))
    statistics, p_values = compute_t_tests(estimates, errors, df)
    if adjust == "max_t" and errors.any():
        maxima = simulate_max_statistics(loadings, df.min())
        critical = np.quantile(maxima, prob)
        adjusted = compute_max_t_p_values(maxima, statistics, p_values)
    else:
        critical = -stdtrit(df, _compute_tail(prob, adjust, estimates.size))
        adjusted = adjust_p_values(p_values, adjust)
    columns = {
        "estimate": estimates,
        "se": errors,
        "lower": estimates - critical * errors,
        "upper": estimates + critical * errors,
        "statistic": statistics,
        "df": df,
        "p_value": p_values,
    }
    return _make_table(columns, adjusted, estimands.labels, prob, adjust)


def tabulate_draws(
    estimands: Estimands, tree: xr.DataTree, prob: float, adjust: str
) -> pd.DataFrame:
    """Return medians and equal-tailed intervals, with p-values only for a bootstrap."""
    check_table_options(prob, adjust)
    values = estimands.evaluate(get_posterior(tree))
    draw_count, tail = len(values), _compute_tail(prob, adjust, values.shape[1])
    if adjust == "max_t":
        # The tail probability of each draw's most extreme quantity.
        ranks = (values.argsort(axis=0).argsort(axis=0) + 1) / (draw_count + 1)
        extreme_tails = np.sort(np.minimum(ranks, 1 - ranks).min(axis=1))
        tail = float(np.quantile(extreme_tails, 1 - prob))
    lower, median, upper = np.quantile(values, [tail, 0.5, 1 - tail], axis=0)
    errors = values.std(axis=0, ddof=min(1, draw_count - 1))
    columns = {"estimate": median, "se": errors, "lower": lower, "upper": upper}
    if tree.attrs.get("method") != "bootstrap":
        columns["prob_positive"] = (values > 0).mean(axis=0)
        return _make_table(columns, None, estimands.labels, prob, adjust)
    tail_counts = np.minimum((values <= 0).sum(axis=0), (values >= 0).sum(axis=0))
    tails = (tail_counts + 1) / (draw_count + 1)
    columns["p_value"] = np.minimum(2 * tails, 1.0)
    if adjust == "max_t":
        adjusted = np.searchsorted(extreme_tails, tails, "right") / draw_count
        adjusted = np.maximum(adjusted, columns["p_value"])
    else:
        adjusted = adjust_p_values(columns["p_value"], adjust)
    return _make_table(columns, adjusted, estimands.labels, prob, adjust)


def _compute_tail(prob: float, adjust: str, quantity_count: int) -> float:
    return (1 - prob) / 2 / (quantity_count if adjust == "bonferroni" else 1)


def _make_table(
    columns: dict[str, Array], adjusted: Array | None, labels: pd.Index, prob: float, adjust: str
) -> pd.DataFrame:
    if adjusted is not None and adjust != "none":
        columns["p_adjusted"] = adjusted
    table = pd.DataFrame(columns, labels)
    table.attrs = {"prob": prob, "adjust": adjust}
    return table
