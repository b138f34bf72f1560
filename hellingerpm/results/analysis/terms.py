"""Wald tests of whole terms, such as a factor, a spline or an interaction."""

import numpy as np
import pandas as pd

from hellingerpm.numerics.compilation import Array
from hellingerpm.results.analysis.estimates import NormalApproximation
from hellingerpm.results.hypotheses import run_wald_test
from hellingerpm.results.specification import Specification

_COLUMNS = ["statistic", "df", "df_denominator", "p_value"]


def run_term_tests(
    specification: Specification, approximation: NormalApproximation, anova_type: int
) -> pd.DataFrame:
    """Test each term but the intercept, with hypotheses of type II or III."""
    if anova_type not in (2, 3):
        raise ValueError(f"anova_type must be 2 or 3; got {anova_type!r}.")
    terms = {name: own for name, own in specification.get_terms().items() if name != "Intercept"}
    if not terms:
        raise ValueError("The model has no terms to test besides an intercept. Use wald_test.")
    variables, rows = {name: _split_interaction(name) for name in terms}, []
    for name, indices in terms.items():
        containing = [
            index
            for other, other_indices in terms.items()
            if anova_type == 2 and variables[name] < variables[other]
            for index in other_indices
        ]
        matrix = _build_hypothesis(indices, containing, approximation.covariance)
        test = run_wald_test(matrix, np.zeros(len(matrix)), *approximation, specification.layout)
        rows.append([getattr(test, column) for column in _COLUMNS])
    return pd.DataFrame(rows, pd.Index(list(terms), name="term"), _COLUMNS)


def _build_hypothesis(indices: list[int], containing: list[int], covariance: Array) -> Array:
    """Return the constraints on a term's parameters, uncorrelated with those of `containing`."""
    matrix = np.zeros((len(indices), len(covariance)))
    matrix[np.arange(len(indices)), indices] = 1.0
    if containing and covariance.diagonal()[containing].all():
        matrix[:, containing] = -np.linalg.solve(
            covariance[np.ix_(containing, containing)], covariance[np.ix_(containing, indices)]
        ).T
    return matrix


def _split_interaction(name: str) -> set[str]:
    """Return the parts of a term's name between the colons that are outside all brackets."""
    parts, depth = [""], 0
    for character in name:
        depth += (character in "([{") - (character in ")]}")
        if character == ":" and not depth:
            parts.append("")
        else:
            parts[-1] += character
    return set(parts)
