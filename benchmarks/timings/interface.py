"""Timings of formulas, summaries, predictions and tests.

Formulas and hypotheses are parsed once and cached, so these are the times of later calls.
"""

import numpy as np
import pandas as pd
import statsmodels.formula.api as smf

import hellingerpm as hpm
from timings.clock import print_speed_header, print_speed_row, time_call, time_r_code

SLOPES = np.array([1.0, -1.0, 0.5, 2.0])
NUMERIC_FORMULA = "y ~ a + b + c + d"
# R builds its table, and any fit that is not timed, before timing starts.
_TABLE = "data <- data.frame(y, a = X[, 1], b = X[, 2], c = X[, 3], d = X[, 4], g = factor(X[, 5]))"


def time_r_after_setup(code, X, y, setup):
    """Time R `code`, after running `setup` once outside the timed function."""
    return time_r_code(f"}}; {setup}; work <- function() {{ {code}", X, y)


def simulate_table(rng, row_count, level_count=1):
    """Return a table with 10% outliers, and its columns as R takes them."""
    X = np.column_stack([rng.normal(size=(row_count, 4)), rng.permutation(row_count) % level_count])
    y = (
        X[:, :4] @ SLOPES
        + X[:, 4] % 3
        + rng.normal(size=row_count)
        + 10 * (rng.random(row_count) < 0.1)
    )
    names = np.array([f"level {k}" for k in range(level_count)])
    return pd.DataFrame(X[:, :4], columns=[*"abcd"]).assign(g=names[X[:, 4].astype(int)], y=y), X, y


def is_near_truth(fit, row_count):
    """Tell whether the slopes are within five standard errors of the truth."""
    slopes = fit.params["coef"].sel(term=[*"abcd"]).values
    return fit.converged and np.abs(slopes - SLOPES).max() < 5.5 / np.sqrt(row_count)


def time_formulas(rng, effort):
    """A fit from a formula and a table, beside lmrob and beside our own fit from arrays."""
    print_speed_header("Fits from a formula")
    for formula, row_count, level_count in (
        (NUMERIC_FORMULA, 100, 1),
        (NUMERIC_FORMULA + " + I(a^2) + a:b", 100, 1),
        (NUMERIC_FORMULA, 1000, 1),
        (NUMERIC_FORMULA + " + g", 1000, 20),
        (NUMERIC_FORMULA + " + a:g", 1000, 5),
        (NUMERIC_FORMULA + " + g", 10_000, 50),
        (NUMERIC_FORMULA, 1_000_000, 1),
    ):
        table, X, y = simulate_table(rng, row_count, level_count)
        python_formula = formula.replace("^", "**")
        seconds, fit = time_call(lambda: hpm.Model(python_formula, table).fit())  # noqa: B023
        peer_seconds, _ = time_r_after_setup(f"coef(lmrob({formula}, data))", X, y, setup=_TABLE)
        label = f"`{python_formula}`, n = {row_count:,}" + f", {level_count} levels" * (
            level_count > 1
        )
        print_speed_row(label, seconds, "lmrob", peer_seconds, is_near_truth(fit, row_count))


def time_results(rng, effort):
    """Time the summaries, predictions and tests of a fit."""
    print_speed_header("Summaries and predictions")
    for row_count in (100, 10_000):
        table, X, y = simulate_table(rng, row_count, 3)
        time_table_results(table, X, y)


def time_table_results(table, X, y):
    """Time the results of one table."""
    formula, row_count = NUMERIC_FORMULA + " + g", len(table)
    fit = hpm.Model(formula, table).fit()
    is_correct, size = is_near_truth(fit, row_count), f"n = {row_count:,}"

    seconds, text = time_call(lambda: hpm.Model(formula, table).fit().summary())
    code = f"length(capture.output(print(summary(lmrob({formula}, data)))))"
    peer_seconds, _ = time_r_after_setup(code, X, y, setup=_TABLE)
    print_speed_row(
        f"Fit and summary, {size}",
        seconds,
        "lmrob",
        peer_seconds,
        is_correct and "coef[d]" in text,
    )
    peer_seconds, _ = time_call(lambda: str(smf.rlm(formula, table).fit().summary()))
    print_speed_row(
        f"Fit and summary, {size}", seconds, "statsmodels RLM", peer_seconds, is_correct
    )

    seconds, predicted = time_call(lambda: fit.predict(table))
    is_correct = is_correct and np.allclose(predicted["mean"], fit.fitted)
    setup = f"{_TABLE}; fit <- lmrob({formula}, data)"
    peer_seconds, _ = time_r_after_setup(
        'predict(fit, data, interval = "prediction")[1]', X, y, setup=setup
    )
    print_speed_row(
        f"Predictions with intervals, {size}", seconds, "lmrob", peer_seconds, is_correct
    )
    ols_fit = smf.ols(formula, table).fit()
    peer_seconds, _ = time_call(lambda: ols_fit.get_prediction(table).conf_int(obs=True))
    print_speed_row(
        f"Predictions with intervals, {size}",
        seconds,
        "statsmodels OLS",
        peer_seconds,
        is_correct,
    )

    seconds, test = time_call(lambda: fit.wald_test("a = -b, c = 0.5"))
    peer_seconds, _ = time_call(lambda: ols_fit.f_test("a = -b, c = 0.5").pvalue)
    print_speed_row(
        f"Wald test of a repeated hypothesis, {size}",
        seconds,
        "statsmodels OLS",
        peer_seconds,
        test.p_value > 1e-4,
    )


PARTS = {"formulas": time_formulas, "results": time_results}
