"""Studies of how estimators behave under contamination and under model misspecification.

Every study takes `methods`: a method's name; a pair of a name and its options, such as
``("hellinger", {"bandwidth": 1.0})``; a function; or a list or dict of these. The options may
include `family` and `sigma`. A function is called as ``f(y)`` for a sample and as ``f(X, y)`` for
a regression. It returns a `Fit`; a number or a vector, in the order of the model's parameters; or
a dict of numbers, or of ``(estimate, lower, upper)``, by parameter.

Each result is an ``xarray.Dataset`` over `estimator`, which `plot` draws.
"""

from hellingerpm.robustness.breakdown import breakdown_bound, breakdown_point
from hellingerpm.robustness.contamination import contaminated_sample
from hellingerpm.robustness.influence import (
    asymptotic_variance,
    influence_function,
    sensitivity_curve,
)
from hellingerpm.robustness.plotting import plot
from hellingerpm.robustness.population import Population
from hellingerpm.robustness.simulation import coverage, simulate, wrong_family
from hellingerpm.robustness.worst_case import gross_error_sensitivity, maximum_bias

__all__ = [
    "Population",
    "asymptotic_variance",
    "breakdown_bound",
    "breakdown_point",
    "contaminated_sample",
    "coverage",
    "gross_error_sensitivity",
    "influence_function",
    "maximum_bias",
    "plot",
    "sensitivity_curve",
    "simulate",
    "wrong_family",
]
