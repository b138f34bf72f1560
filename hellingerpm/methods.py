"""The table of fitting methods."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from hellingerpm.classical.errors_in_variables import fit_hellinger_tls, fit_tls
from hellingerpm.classical.m_estimators import fit_huber, fit_tukey
from hellingerpm.classical.mm import fit_mm
from hellingerpm.classical.order_estimators import fit_l1, fit_median, fit_trimmed
from hellingerpm.classical.trimming_estimators import fit_lms, fit_lts
from hellingerpm.estimation.options import HellingerOptions
from hellingerpm.numerics.validation import check_choice
from hellingerpm.regression.problem import RegressionProblem
from hellingerpm.regression.row_weights import trim_sampling_weights
from hellingerpm.regression.solutions.base import RegressionSolution
from hellingerpm.regression.solutions.hellinger import fit_hellinger
from hellingerpm.regression.solutions.maximum_likelihood import fit_mle


class Method(NamedTuple):
    """A fitting function, whether it supports non-normal families, and whether it is robust."""

    fit: Callable[..., RegressionSolution]
    supports_any_family: bool = False
    is_robust: bool = True


METHODS = {
    "hellinger": Method(fit_hellinger, supports_any_family=True),
    "mle": Method(fit_mle, supports_any_family=True, is_robust=False),
    "median": Method(fit_median),
    "trimmed": Method(fit_trimmed),
    "l1": Method(fit_l1),
    "huber": Method(fit_huber),
    "tukey": Method(fit_tukey),
    "lms": Method(fit_lms),
    "lts": Method(fit_lts),
    "mm": Method(fit_mm),
    "tls": Method(fit_tls, is_robust=False),
    "hellinger_tls": Method(fit_hellinger_tls),
}


def fit_problem(
    problem: RegressionProblem, method: str, options: Mapping[str, Any]
) -> RegressionSolution:
    """Fit by a named method, after checking that it supports the family and accepts the options."""
    check_choice("method", method, METHODS)
    fit, supports_any_family, is_robust = METHODS[method]
    if not supports_any_family and not problem.family.is_normal:
        raise ValueError(
            f"method={method!r} needs family='normal' with the identity link. "
            f"With family={problem.family.name!r}, use 'hellinger' or 'mle'."
        )
    if not supports_any_family and problem.dispersion is not None:
        raise ValueError(
            f"method={method!r} has one scale for all rows, so it takes no dispersion_formula. "
            "Use 'hellinger' or 'mle', or state the variances as precision_weights."
        )
    if options:
        accepted = inspect.signature(HellingerOptions if fit is fit_hellinger else fit).parameters
        names = [name for name in accepted if name != "problem"]
        for name in options.keys() - set(names):
            raise TypeError(
                f"method={method!r} has no option {name!r}. It takes: {', '.join(names) or 'none'}."
            )
    return fit(trim_sampling_weights(problem) if is_robust else problem, **options)
