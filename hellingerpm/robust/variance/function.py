"""The variance function of a linear model, faded in by the evidence for it.

The ranges of the fades come from the simulations of benchmarks/dispersion.py.
"""

from dataclasses import dataclass, replace

import numpy as np

from hellingerpm.data.design import Design
from hellingerpm.numerics.compilation import Array
from hellingerpm.numerics.ramps import compute_smoothstep
from hellingerpm.robust.subset_search import SearchSample
from hellingerpm.robust.variance.evidence import (
    assess_readmitted_rows,
    build_smoother,
    compute_continuity_weights,
    confirm_trend,
)
from hellingerpm.robust.variance.features import (
    Levels,
    NormalScores,
    find_levels,
    fit_normal_scores,
)
from hellingerpm.robust.variance.regression import (
    MAX_LOG_RATIO,
    MAX_PRIOR_VARIANCE,
    ScaleRegression,
    fit_initial_log_scale,
    fit_scale_regression,
)
from hellingerpm.robust.variance.screening import screen_levels, screen_trends

# The standard deviation of the log scale over the rows. Below this range, the sandwich suffices.
_AMPLITUDE_RANGE = 0.4, 0.6
# The log ratio of the largest to the smallest scale of the factor levels: ratios of 1.8 and 2.7.
_LEVEL_RATIO_RANGE = 0.6, 1.0
# The Wald statistic must exceed 3², plus what shrinkage leaves of chi-squared per feature.
_MIN_WALD_STATISTIC, _WALD_STATISTIC_PER_FEATURE, _SIGNIFICANCE_WIDTH = 9.0, 0.9, 1.5


@dataclass(frozen=True, eq=False)
class VarianceFunction:
    """Maps a working design to each row's standard deviation, relative to the median row's.

    Attributes
    ----------
    gamma
        The log scale's coefficients: a constant, the levels', then those of the normal scores.
    log_scale_variance
        The mean sampling variance of the rows' log scales, about their common level.
    """

    levels: Levels
    normal_scores: NormalScores
    gamma: Array
    log_scale_variance: float = 0.0

    def build_features(self, columns: Array) -> Array:
        """Return the features that `gamma` multiplies."""
        parts = (part.compute_features(columns) for part in (self.levels, self.normal_scores))
        return np.vstack([np.ones(columns.shape[1]), *parts])

    def decompose(self, columns: Array) -> tuple[Array, Array, Array]:
        """Return the variables' normal scores, their effects on the log scale, and the levels'."""
        terms = self.gamma[:, None] * self.build_features(columns)
        scores, level_stop = (
            self.normal_scores.compute_scores(columns),
            1 + len(self.levels.origins),
        )
        effects = terms[level_stop:].reshape(-1, *scores.shape).sum(axis=0)
        return scores, effects, terms[1:level_stop].sum(axis=0)

    def __call__(self, columns: Array) -> Array:
        """Return the relative standard deviation of each row."""
        with np.errstate(invalid="ignore"):
            log_scale = self.gamma @ self.build_features(columns)
        return np.exp(log_scale.clip(-MAX_LOG_RATIO, MAX_LOG_RATIO))


def estimate_variance_function(
    design: Design, sample: SearchSample, beta: Array, scale: float, responses: Array | None
) -> tuple[VarianceFunction, Array] | None:
    """Return a robust fit's variance function and updated coefficients; None if it is constant.

    Parameters
    ----------
    design
        The sample's working design, without any division by known relative scales.
    sample, beta, scale
        The linear model, after that division, and its high-breakdown estimate.
    responses
        All rows' original responses, among which atoms are found; None if ties are due to rounding.
    """
    rows, columns, y, counts = sample
    residuals = (y - beta @ columns) / scale
    trend_gate = screen_trends(design.columns, beta, design.continuous, residuals, counts)
    if not (trend_gate or design.sparse):
        return None
    levels = find_levels(design, counts)
    level_gates = screen_levels(levels.compute_features(design.columns), residuals, counts)
    if not (trend_gate or level_gates.any()):
        return None
    normal_scores = fit_normal_scores(design, counts, beta)
    if responses is not None:
        counts = counts * compute_continuity_weights(responses[rows], counts)
    multiplicity_penalty = 2 * np.log(max(level_gates.size, 1))
    levels, level_gates = levels.select(level_gates > 0), level_gates[level_gates > 0]
    function = VarianceFunction(levels, normal_scores, np.zeros(0))
    features, level_stop = function.build_features(design.columns), 1 + level_gates.size
    gates = np.r_[1.0, level_gates, np.ones(len(features) - level_stop)]
    residual_fraction = max(1 - len(columns) / max(counts.sum(), 1.0), 0.0)
    linear_stop = level_stop + len(normal_scores.knots)

    def fit_features(stop: int) -> tuple[ScaleRegression, float, float]:
        """Regress on the features up to `stop`; add the fade by significance and the amplitude."""
        variances, linear = MAX_PRIOR_VARIANCE * gates[:stop] ** 2, slice(min(stop, linear_stop))
        log_scale = fit_initial_log_scale(
            residuals, counts, features[linear], variances[linear] / MAX_PRIOR_VARIANCE
        )
        fit = fit_scale_regression(
            columns, residuals, counts, features[:stop], log_scale, variances, selects_features=True
        )
        threshold = np.sqrt(
            _MIN_WALD_STATISTIC
            + multiplicity_penalty
            + _WALD_STATISTIC_PER_FEATURE * gates[1:stop].sum()
        )
        information, symmetry_fade = assess_readmitted_rows(fit, residuals)
        sum_of_squares = information @ fit.center_log_scale(information) ** 2
        excess = np.sqrt(sum_of_squares * residual_fraction) - threshold
        amplitude = np.sqrt(sum_of_squares / information.sum())
        return fit, symmetry_fade * compute_smoothstep(excess, 0.0, _SIGNIFICANCE_WIDTH), amplitude

    # The model with all features has precedence, and the levels alone take the remaining fraction.
    faded_fits, trend_fade = [], 0.0
    with np.errstate(all="ignore"):
        if trend_gate:
            fit, trend_fade, amplitude = fit_features(len(features))
            trend_fade *= trend_gate * compute_smoothstep(amplitude, *_AMPLITUDE_RANGE)
            if trend_fade:
                smoother = build_smoother(design.columns, normal_scores, counts.sum())
                trend_fade *= confirm_trend(fit, counts, smoother)
            faded_fits.append((fit, trend_fade))
        if level_gates.size and trend_fade < 1:
            fit, fade, _ = fit_features(level_stop)
            fade *= compute_smoothstep(np.ptp(fit.log_scale), *_LEVEL_RATIO_RANGE)
            faded_fits.append((fit, (1 - trend_fade) * fade))
    faded_fits = [(fit, fade) for fit, fade in faded_fits if fade > 0]
    if not faded_fits:
        return None
    step = sum(fade * fit.beta for fit, fade in faded_fits)
    return _combine_fits(function, features, faded_fits), beta + scale * step


def _combine_fits(
    function: VarianceFunction,
    features: Array,
    faded_fits: list[tuple[ScaleRegression, float]],
) -> VarianceFunction:
    """Return `function` with the sum of the fits' coefficients, each times its fade."""
    gamma, log_scale_sd = np.zeros(len(features)), 0.0
    for fit, fade in faded_fits:
        gamma[: fit.gamma.size] += fade * fit.gamma
        fractions, own = fit.information / fit.information.sum(), features[: fit.gamma.size]
        centered = own - (own @ fractions)[:, None]
        log_scale_sd += fade * np.sqrt(np.sum(centered * fractions @ centered.T * fit.covariance))
    gamma[0] -= np.median(gamma @ features)
    return replace(function, gamma=gamma, log_scale_variance=float(log_scale_sd**2))
