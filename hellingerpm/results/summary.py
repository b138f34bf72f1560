"""The summary of a fit."""

from math import isnan

import numpy as np

from hellingerpm.inference.solution import Solution
from hellingerpm.numerics.compilation import Array
from hellingerpm.results.hypotheses import compute_t_tests
from hellingerpm.results.report import Report, format_p_value, format_significant
from hellingerpm.results.specification import Specification


def build_summary(
    specification: Specification,
    solution: Solution,
    method: str,
    standard_errors: Array,
    bounds: Array,
    prob: float,
) -> Report:
    """Report the estimates, goodness of fit, rejected rows and any secondary mode."""
    title = f"{method} fit"
    if not solution.converged:
        title += f" that DID NOT CONVERGE in {solution.n_iter} steps: these values are not a result"
    fields = specification.describe()
    for name, value in (
        ("Affinity", solution.compute_affinity()),
        ("Robust R²", solution.compute_robust_r_squared()),
    ):
        if np.isfinite(value):
            fields[name] = f"{value:.3f}"
    fields["Rejected"] = specification.describe_outliers(solution)

    labels, percent = specification.layout.labels, f"{100 * prob:.6g}%"
    header = ["", "estimate", "se", f"{percent} lower", f"{percent} upper"]
    columns, notes = [solution.values, standard_errors, *bounds], list(solution.list_notes())
    notes += solution.list_family_advice()
    secondary_mode = solution.find_secondary_mode() if solution.converged else None
    if secondary_mode is not None:
        header, columns = [*header, "rival"], [*columns, secondary_mode.values]
        notes.append(
            f"A rival fit, with affinity {secondary_mode.affinity:.3f}, explains the rejected rows "
            "nearly as well. The data may hold two populations; the intervals "
            "describe this one only."
        )
    rows = [
        [label, *(format_significant(value, values[1]) for value in values)]
        for label, values in zip(labels, np.transpose(columns).tolist())
    ]
    statistics, degrees_of_freedom, p_values = run_parameter_tests(
        specification, solution, standard_errors
    )
    if (is_tested := np.isfinite(p_values)).any():
        header[5:5] = ["z" if np.isinf(degrees_of_freedom[is_tested]).all() else "t", "p-value"]
        for row, statistic, p_value in zip(rows, statistics.tolist(), p_values.tolist()):
            cells = [_format_statistic(statistic), format_p_value(p_value)]
            row[5:5] = ["", ""] if isnan(p_value) else cells
    return Report(title, fields, [header, *rows], notes)


def run_parameter_tests(
    specification: Specification, solution: Solution, standard_errors: Array
) -> tuple[Array, Array, Array]:
    """Return each parameter's t statistic, degrees of freedom and p-value.

    A parameter that is in no term, such as a scale, is not tested, and has NaN for its statistic.
    """
    tested = [index for indices in specification.get_terms().values() for index in indices]
    errors, degrees_of_freedom = np.full((2, standard_errors.size), np.nan)
    errors[tested] = standard_errors[tested]
    if tested and solution.converged:
        degrees_of_freedom[:] = solution.compute_degrees_of_freedom()
    statistics, p_values = compute_t_tests(solution.values, errors, degrees_of_freedom)
    return statistics, degrees_of_freedom, p_values


def _format_statistic(statistic: float) -> str:
    return f"{statistic:.2f}" if abs(statistic) < 100 else format_significant(statistic)
