"""Validation of a plot's fit, and access to its specification, solution and residuals."""

from typing import Any

import numpy as np

from hellingerpm.families.quantile_residuals import interpolate_residuals
from hellingerpm.numerics.compilation import Array
from hellingerpm.regression.solutions.base import RegressionSolution
from hellingerpm.regression.specification import RegressionSpecification
from hellingerpm.results.fit import Fit
from hellingerpm.robust.subsets import make_low_discrepancy_sequence


def check_fit(fit: Any, name: str = "fit") -> Fit:
    """Return `fit` after checking that it is a converged `Fit`; errors call it `name`."""
    if not isinstance(fit, Fit):
        raise TypeError(f"{name} must be a Fit; got {type(fit).__name__}.")
    fit.require_converged()
    return fit


def format_fit_label(fit: Fit) -> str:
    """Return the legend label of `fit`, such as "Hellinger fit"."""
    words = [
        word.upper() if len(word) <= 3 else word.capitalize() for word in fit.method.split("_")
    ]
    return " ".join([*words, "fit"])


def get_regression_components(
    fit: Fit, kind: str
) -> tuple[RegressionSpecification, RegressionSolution]:
    """Return the specification and solution of a regression or a univariate sample."""
    if not (
        isinstance(fit.specification, RegressionSpecification)
        and isinstance(fit.solution, RegressionSolution)
    ):
        raise ValueError(
            f"The {kind} plot needs a model from a formula, from arrays or from a sample of one "
            'variable. Use kind="fit" or kind="weights".'
        )
    return fit.specification, fit.solution


def compute_quantile_residuals(fit: Fit, rows: Array | slice = slice(None)) -> Array:
    """Return the quantile residuals of `rows`, each randomized within its interval if any."""
    lower, upper = fit.specification.compute_quantile_residuals(fit.solution)
    lower, upper = lower[rows], upper[rows]
    # A pseudorandom sequence could be correlated with data simulated from the same seed.
    uniforms = make_low_discrepancy_sequence(lower.size + 1)[1:]
    with np.errstate(all="ignore"):
        return np.where(lower < upper, interpolate_residuals(lower, upper, uniforms), upper)


def get_residual_label(fit: Fit) -> str:
    """Return the axis label of the quantile residuals of `fit`."""
    specification = fit.specification
    is_normal = (
        isinstance(specification, RegressionSpecification)
        and specification.problem.family.is_normal
    )
    return "standardised residual" if is_normal else "normal score of the residual"


def get_known_values(fit: Fit, parameter: str) -> Array | None:
    """Return each row's given "sigma" or its trials "n", in the data's units, if there are any."""
    # A mixed model keeps them in the regression of its fixed part.
    specification = getattr(fit.specification, "fixed", fit.specification)
    if (
        isinstance(specification, RegressionSpecification)
        and specification.problem.family.known_parameter == parameter
    ):
        return specification.get_fitted_rows().known_values
    return None
