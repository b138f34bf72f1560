"""The description of a fitted variance function, for the summary."""

import numpy as np

from hellingerpm.numerics.compilation import Array
from hellingerpm.regression.problem import RegressionProblem
from hellingerpm.robust.variance.function import VarianceFunction

# A variable is named if its effect on the log scale is at least this fraction of the largest.
_MIN_RELATIVE_EFFECT = 0.25
# An effect is called increasing or decreasing if it has this correlation with the variable's rank.
_MIN_MONOTONE_CORRELATION = 0.8


def describe_variance_function(
    problem: RegressionProblem, function: VarianceFunction, scale: float
) -> str:
    """Name the variables that the scale depends on, and give its range over the rows."""
    columns = problem.pilot.undo_noise_scaling(problem.pilot.columns)
    scores, effects, level_effect = function.decompose(columns)
    terms = np.array(problem.terms)[problem.design.continuous]
    names = [*map(repr, terms.tolist()), "the fitted mean"]
    if len(names) == 2 and not problem.design.sparse:
        # The fitted mean is then a function of the one predictor.
        effects = effects.sum(axis=0, keepdims=True)
    min_size = _MIN_RELATIVE_EFFECT * max(effects.std(axis=1).max(), level_effect.std())
    clauses = [
        f"{_describe_direction(score, effect)} with {name}"
        for name, score, effect in zip(names, scores, effects)
        if effect.std() > min_size
    ]
    clauses += ["differs between factor levels"] * bool(level_effect.std() > min_size)
    name, scales = problem.family.nuisance[0], scale * function(columns)
    return (
        f"The variances are unequal: {name} {' and '.join(clauses)}, from {scales.min():.3g} to "
        f"{scales.max():.3g}. The table gives that of the median row. Weights, intervals and "
        'predictions use this variance function; dispersion_formula="~ 1" disables it.'
    )


def _describe_direction(score: Array, effect: Array) -> str:
    correlation = np.corrcoef(score, effect)[0, 1]
    if abs(correlation) < _MIN_MONOTONE_CORRELATION:
        return "varies"
    return "increases" if correlation > 0 else "decreases"
