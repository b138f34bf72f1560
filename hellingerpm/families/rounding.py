"""Detection of responses that were rounded or binned, and of values at which many of them tie."""

from typing import NamedTuple

import numpy as np

from hellingerpm.numerics.compilation import Array
from hellingerpm.numerics.order_statistics import NORMAL_MAD

# A step below this many standard deviations adds under 0.3% to one (Sheppard), and is ignored.
MIN_RELATIVE_STEP = 0.25
# A lattice holds this fraction of the values besides the median, so it resists that many outliers.
_MIN_LATTICE_FRACTION = 0.75
# Within this fraction of a step, a value is on the lattice. It allows for single precision.
_LATTICE_TOLERANCE = 1e-3
# Where most rows lie exactly on the fit, rounded noise leaves this many rows, and this fraction of
# all rows, one step away. Fewer are the outliers of an exact fit.
_MIN_ADJACENT_COUNT, _MIN_ADJACENT_FRACTION = 5, 0.03
# In a sample too small for that count, they are this fraction.
_MIN_SMALL_SAMPLE_FRACTION = 0.2
# An atom holds more than this fraction of the rows. A smaller one shrinks an S-scale by under half.
_MIN_ATOM_FRACTION = 1 / 3
# In a smaller sample, a start without the atom would rest on under 15 rows.
_MIN_ATOM_SAMPLE_SIZE = 30


class Atom(NamedTuple):
    """A value, the mask of the rows that equal it, and their fraction of the observations."""

    value: float
    mask: Array
    fraction: float


def find_atom(y: Array, counts: Array) -> Atom | None:
    """Return the most frequent value, if over a third of the observations equal it."""
    order = y.argsort()
    cumulative = np.cumsum(counts[order])
    tertiles = y[order[np.searchsorted(cumulative, (cumulative[-1] / 3, cumulative[-1] / 1.5))]]
    atoms = [Atom(value, mask := y == value, counts @ mask / cumulative[-1]) for value in tertiles]
    atom = max(atoms, key=lambda atom: atom.fraction)
    return atom if atom.fraction > _MIN_ATOM_FRACTION and counts @ atom.mask > 1 else None


def find_minority_atom(y: Array, counts: Array) -> Array | None:
    """Return the mask of a large minority of equal responses, which would implode an S-scale."""
    observation_count = counts.sum()
    atom = find_atom(y, counts) if observation_count >= _MIN_ATOM_SAMPLE_SIZE else None
    return atom.mask if atom and atom.fraction <= 0.5 + 1 / observation_count else None


def find_lattice_step(y: Array, min_step: float) -> float:
    """Return the spacing of a lattice, at any offset, that holds most of `y`; or zero.

    A spacing below `min_step` is ignored.
    """
    ordered = np.sort(y.clip(-1e150, 1e150))
    deviations = ordered - ordered[ordered.size // 2]
    magnitudes = np.abs(deviations[deviations != 0])
    if not magnitudes.size:
        return 0.0
    # Values that differ by floating-point error are equal.
    resolution = 1e-9 * np.partition(magnitudes, magnitudes.size // 2)[magnitudes.size // 2]
    gaps = np.diff(ordered)
    gaps = np.sort(gaps[gaps > resolution])
    if gaps[gaps.size // 10] < min_step:
        return 0.0
    # The step is a small gap, or the difference between two gaps. Both resist an outlier.
    differences = np.diff(gaps)
    smallest_difference = np.sort(differences[differences > _LATTICE_TOLERANCE * gaps[0]])[:1]
    for step in (*gaps[[gaps.size // 2, gaps.size // 10, 0]], *smallest_difference):
        multiples = deviations[np.abs(deviations) > _LATTICE_TOLERANCE * step] / step
        if step >= min_step and _is_whole(multiples).mean() > _MIN_LATTICE_FRACTION:
            return float(step)
    return 0.0


def detect_rounding_step(
    y: Array,
    counts: Array,
    residuals: Array | None = None,
    scale: float | None = None,
    origin: float = 0.0,
) -> float:
    """Return the step to which `y` was rounded or binned, if it is coarse beside the noise; or 0.

    Parameters
    ----------
    residuals, scale
        The residuals and the scale of a high-breakdown fit, in the units of `y`, with exact zeros
        for rows on an exact fit. By default, those of the median and the MAD.
    origin
        The value of `y` that is zero in the data's units.
    """
    if residuals is None or scale is None:
        residuals = y - _compute_median(y, counts)
        scale = _compute_median(np.abs(residuals), counts) / NORMAL_MAD
    step, observation_count = find_lattice_step(y, MIN_RELATIVE_STEP * scale), counts.sum()
    if not step or counts @ (residuals == 0) < observation_count / 2:
        return step
    is_near = np.abs(residuals) < 1.5 * step
    adjacent_count = counts @ (is_near & (residuals != 0))
    if adjacent_count >= max(_MIN_ADJACENT_COUNT, _MIN_ADJACENT_FRACTION * observation_count):
        return step
    is_frequent = adjacent_count >= _MIN_SMALL_SAMPLE_FRACTION * observation_count
    return step if is_frequent and _is_resolution((np.unique(y[is_near]) - origin) / step) else 0.0


def _is_resolution(multiples: Array) -> bool:
    """Return whether a unit step between these values is more than the gap to an outlier.

    It must separate three consecutive values, or divide two that are not 0, as 1 divides 9 and 10.
    """
    if multiples.size == 2:
        return bool(_is_whole(multiples).all() and multiples.round().all())
    offsets = multiples - multiples[0]
    return bool(_is_whole(offsets).all() and (np.diff(offsets.round()) == 1).sum() > 1)


def _is_whole(values: Array) -> Array:
    return np.abs(values - np.round(values)) < _LATTICE_TOLERANCE


def _compute_median(values: Array, counts: Array) -> float:
    return float(np.quantile(values, 0.5, weights=counts, method="inverted_cdf"))
