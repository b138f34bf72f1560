"""Checks of whether a family suits the responses: identification, atoms and skewed residuals."""

from collections.abc import Sequence

import numpy as np

from hellingerpm.data.design import CollinearityError, standardize_design, subsample_rows
from hellingerpm.families.derived.excess_zeros import ExcessZeroFamily
from hellingerpm.families.rounding import Atom, find_atom, find_lattice_step
from hellingerpm.inference.solution import OUTLIER_WEIGHT
from hellingerpm.numerics.compilation import Array
from hellingerpm.regression.problem import RegressionProblem

# An atom is a floor or a ceiling if at most this fraction of the other rows lie beyond it.
_MAX_BEYOND_FRACTION = 0.1
# The octile skewness is 0.43 for exponential noise. From about half of that, the sinh-arcsinh
# family gives clearly more precise slopes. It must also be three standard errors, which are
# 1.15 / sqrt(n) for normal noise (Hinkley, 1975).
_MIN_OCTILE_SKEWNESS, _OCTILE_SKEWNESS_SD = 0.2, 1.15


def check_identified(problem: RegressionProblem, X: Array, terms: Sequence[str]) -> None:
    """Raise a ValueError if an ordinal or hurdle family cannot estimate every parameter."""
    family = problem.family
    if family.is_ordinal and problem.design.constant is None:
        raise ValueError("family='cumulative' needs an intercept, which is its first threshold.")
    if not (isinstance(family, ExcessZeroFamily) and family.is_hurdle):
        return
    is_positive = problem.y > 0
    prefix = f"Under family={family.name!r} only positive responses inform the coefficients"
    required_count = problem.column_count + len(family.base.nuisance)
    if (positive_count := problem.frequencies @ is_positive) < required_count:
        raise ValueError(f"{prefix}: {required_count} are needed; got {positive_count:.0f}.")
    try:
        standardize_design(X[is_positive], terms)
    except CollinearityError as error:
        raise ValueError(f"{prefix}. In those rows: {error}") from None


def find_boundary_atom(problem: RegressionProblem) -> Atom | None:
    """Return the value at which most responses tie, if it is zero, a floor or a ceiling.

    A constant response has none, and neither has a family that expects such ties.
    """
    family, y, counts = problem.family, problem.response, problem.counts
    if family.level_count or isinstance(family, ExcessZeroFamily) or family.known_parameter == "n":
        return None
    # A subsample rules out most data without a sort of all rows.
    if problem.has_unit_counts and find_atom(subsample_rows(y), subsample_rows(counts)) is None:
        return None
    atom = find_atom(y, counts)
    if atom is None or atom.fraction <= 0.5 or atom.mask.all():
        return None
    below = np.average(y[~atom.mask] < atom.value, weights=counts[~atom.mask])
    return atom if atom.value == 0 or min(below, 1 - below) <= _MAX_BEYOND_FRACTION else None


def fits_only_atom(atom: Atom, problem: RegressionProblem, weights: Array) -> bool:
    """Return whether a fit with these row weights rejects most of the rows outside `atom`."""
    is_rejected = weights[~atom.mask] < OUTLIER_WEIGHT
    return bool(np.average(is_rejected, weights=problem.counts[~atom.mask]) > 0.5)


def describe_atom(atom: Atom, problem: RegressionProblem) -> str:
    """Return a note on the tied responses, with the families that suit them."""
    others = problem.response[~atom.mask]
    if np.ptp(others) == 0 and others.size > 1:
        advice = "For a response with two values, use family='bernoulli'."
    elif atom.value != 0 or others.min() < 0:
        advice = (
            "If that is a limit of measurement, use pm.Censored through Model.from_pymc. "
            "Otherwise fit family='hurdle_gamma' to the distance from it."
        )
    elif (others % 1 == 0).all():
        advice = (
            "For counts, use family='zero_inflated_poisson' or 'hurdle_negative_binomial'; "
            "for amounts, 'hurdle_gamma'."
        )
    else:
        advice = (
            "Use family='hurdle_gamma' or 'hurdle_lognormal', or, if zero is a limit of "
            "measurement, pm.Censored through Model.from_pymc."
        )
    return f"{atom.fraction:.0%} of the responses are tied at {atom.value:.6g}. {advice}"


def describe_skewness(problem: RegressionProblem, theta: Array, weights: Array) -> str | None:
    """Return a note if the residuals of the accepted rows of a normal model are clearly skewed."""
    counts = problem.counts * (weights >= OUTLIER_WEIGHT)
    residuals = problem.y - theta[: problem.column_count] @ problem.columns
    order = residuals.argsort()
    totals = counts[order].cumsum()
    low, median, high = residuals[order[totals.searchsorted(totals[-1] * np.array([1, 4, 7]) / 8)]]
    # Rounding moves each octile by up to half a step.
    step = find_lattice_step(subsample_rows(problem.y), (high - low) / 50)
    threshold = max(_MIN_OCTILE_SKEWNESS, 3 * _OCTILE_SKEWNESS_SD / np.sqrt(counts.sum()))
    if not abs(low + high - 2 * median) > threshold * (high - low) + 2 * step:
        return None
    return (
        f"The residuals are skewed to the {'right' if low + high > 2 * median else 'left'}. "
        "family='sinh_arcsinh' models that, and may give more precise estimates."
    )
