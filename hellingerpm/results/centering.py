"""The correction of bootstrap draws of dispersions, which resampling biases toward zero.

A refit fits duplicated rows more closely than the fit does distinct ones, so its dispersion is
smaller by up to a standard error. A small sample also underestimates the fourth moment, so the
draws vary too little.
"""

from dataclasses import dataclass

import numpy as np
from scipy.special import ndtri

from hellingerpm.numerics.compilation import Array
from hellingerpm.results.layout import ParameterLayout

# The largest factor on a parameter, or on the spread of its draws. Larger ones arise only at a
# boundary, such as a variance of zero, where the log scale is not appropriate.
_MAX_FACTOR = 2.0


@dataclass(frozen=True, eq=False)
class DispersionCorrection:
    """The map ``x -> x + shift + (multiplier - 1) * (x - median)`` on the log scale.

    `indices` are the parameters that it changes. Those outside `is_positive` are logs already.
    """

    layout: ParameterLayout
    indices: Array
    is_positive: Array
    medians: Array
    shifts: Array
    multipliers: Array

    def __call__(self, draws: Array) -> Array:
        """Return corrected draws, of shape (draws, parameters)."""
        selected, corrected = draws[:, self.indices], draws.copy()
        with np.errstate(all="ignore"):
            errors = _to_log_scale(selected, self.is_positive) - self.medians
            changes = self.shifts + np.where(
                np.isfinite(errors), (self.multipliers - 1) * errors, 0
            )
            corrected[:, self.indices] = np.where(
                self.is_positive, selected * np.exp(changes), selected + changes
            )
            return self.layout.preserve_correlations(draws, corrected)


def estimate_dispersion_correction(
    layout: ParameterLayout, estimate: Array, draws: Array, bounds: Array | None
) -> DispersionCorrection:
    """Return the map that moves the median draw of each positive parameter to its estimate.

    With `bounds`, the fit's 95% intervals, it also raises the draws' standard deviation to the one
    that those imply.
    """
    variable_indices = np.zeros(estimate.size, dtype=int)
    for index, entries in enumerate(layout.slices.values()):
        variable_indices[entries] = index
    is_dispersion = layout.links == "log"
    is_dispersion[layout.slices.get("dispersion_coef", slice(0))] = True
    indices = np.flatnonzero(is_dispersion)
    is_positive, variable_indices = layout.links[indices] == "log", variable_indices[indices]
    with np.errstate(all="ignore"):
        logs = np.ma.masked_invalid(_to_log_scale(draws[:, indices], is_positive))
        medians = np.ma.median(logs, axis=0).filled(np.nan)
        shifts = _to_log_scale(estimate[indices], is_positive) - medians
        shifts = np.where(is_positive, shifts.clip(*np.log([1 / _MAX_FACTOR, _MAX_FACTOR])), shifts)
        log_ratios = np.zeros(indices.size)
        if bounds is not None:
            lower, upper = _to_log_scale(bounds[:, indices], is_positive)
            sd = logs.std(axis=0, ddof=1).filled(np.nan)
            log_ratios = np.nan_to_num(np.log((upper - lower) / (2 * ndtri(0.975) * sd)), posinf=0)
            log_ratios = log_ratios.clip(0, np.log(_MAX_FACTOR))
        # One multiplier for each variable preserves the linear combinations of its entries.
        mean_log_ratios = np.bincount(variable_indices, log_ratios) / np.bincount(variable_indices)
    # A few draws say little about the bias, and one draw must not be replaced by the estimate.
    reliability = 1 - 1 / len(draws)
    multipliers = np.exp(reliability * mean_log_ratios[variable_indices])
    return DispersionCorrection(
        layout, indices, is_positive, medians, reliability * np.nan_to_num(shifts), multipliers
    )


def _to_log_scale(values: Array, is_positive: Array) -> Array:
    return np.where(is_positive, np.log(values), values)
