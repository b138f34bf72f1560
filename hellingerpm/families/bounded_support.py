"""Continuous PyMC distributions whose support depends on their parameters.

A discontinuous density has no gradient with respect to the position of the discontinuity. Each
boundary is therefore smoothed over a width far below the bandwidth, and the data and the model are
smoothed on a uniform grid that extends beyond the support.
"""

from collections.abc import Callable, Iterator
from functools import cache
from itertools import product
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt

from hellingerpm.families.builtin import POSITIVE_SUPPORT
from hellingerpm.families.family import Family
from hellingerpm.numerics.compilation import Array

# The smoothing scale of a boundary, and a node spacing that resolves it, in standard deviations.
_EDGE_SCALE, NODE_SPACING = 0.02, 0.03
# The standard deviation of the logistic noise that is equivalent to this smoothing.
EDGE_SMOOTHING_SD = _EDGE_SCALE * np.pi / 3**0.5
# The grid extends this many standard deviations beyond each boundary.
_GRID_MARGIN = 3.0
# Standard deviations on a support of unit width; the triangular one varies from 0.20 to 0.24.
_UNIFORM_SD, _TRIANGULAR_SD = 12**-0.5, 0.22


def _build_log_step(standardized: Any) -> Any:
    return -pt.softplus(-standardized / _EDGE_SCALE)


def _build_log_ramp(standardized: Any) -> Any:
    # For large negative x, softplus(x) underflows, and its logarithm equals x.
    clipped = pt.maximum(standardized / _EDGE_SCALE, -30.0)
    return pt.log(_EDGE_SCALE * pt.softplus(clipped)) + standardized / _EDGE_SCALE - clipped


def _build_bounds(lower: Any, log_width: Any) -> dict[str, Any]:
    return {"lower": lower, "upper": lower + pt.exp(log_width)}


def _build_log_indicator(position: Any) -> Any:
    """Return the log of the smoothed indicator function of ``0 <= position <= 1``."""
    return _build_log_step(position / _UNIFORM_SD) + _build_log_step((1 - position) / _UNIFORM_SD)


def _make_uniform_nodes(lower: float, width: float, sd: float) -> Array:
    """Return uniform nodes that cover a support; the standard deviation is ``sd * width``."""
    return lower + width * sd * np.arange(-_GRID_MARGIN, 1 / sd + _GRID_MARGIN, NODE_SPACING)


def _propose_starts(y: Array, *shapes: tuple[float, ...]) -> Iterator[tuple[float, ...]]:
    """Yield (lower bound, log width, *shapes) for several trimming fractions of each tail."""
    for trim_fractions in product((0.0, 0.05, 0.15, 0.3, 0.45), repeat=2):
        low, high = np.quantile(y, [trim_fractions[0], 1 - trim_fractions[1]], method="nearest")
        if sum(trim_fractions) < 0.5 and high > low:
            yield from product([low - 0.02 * (high - low)], [np.log(1.04 * (high - low))], *shapes)


def _make_uniform_fields() -> dict[str, Any]:
    return {
        "parameters": _build_bounds,
        "links": ("identity", "identity"),
        "coordinates": lambda lower, upper: (lower, pt.log(upper - lower)),
        "smoothed_logp": lambda y, lower, log_width: (
            _build_log_indicator((y - lower) * pt.exp(-log_width)) - log_width
        ),
        "make_uniform_nodes": lambda lower, log_width: _make_uniform_nodes(
            lower, np.exp(log_width), _UNIFORM_SD
        ),
        "propose_starts": lambda y, counts: _propose_starts(y),
    }


def _make_triangular_fields() -> dict[str, Any]:
    def build_logp(y: Any, lower: Any, log_width: Any, logit_mode: Any) -> Any:
        position = pt.clip((y - lower) * pt.exp(-log_width), -1e6, 1e6)
        log_left_side = _build_log_ramp(position / _TRIANGULAR_SD) + pt.softplus(-logit_mode)
        log_right_side = _build_log_ramp((1 - position) / _TRIANGULAR_SD) + pt.softplus(logit_mode)
        # A soft minimum of the two sides makes the density differentiable at the mode.
        return (
            np.log(2 * _TRIANGULAR_SD)
            - log_width
            - pt.logaddexp(-30 * log_left_side, -30 * log_right_side) / 30
        )

    return {
        "parameters": lambda lower, log_width, logit_mode: (
            _build_bounds(lower, log_width)
            | {"c": lower + pt.exp(log_width) * pt.sigmoid(logit_mode)}
        ),
        "links": ("identity",) * 3,
        "coordinates": lambda lower, upper, c: (
            lower,
            pt.log(upper - lower),
            pt.log((c - lower) / (upper - c)),
        ),
        "smoothed_logp": build_logp,
        "make_uniform_nodes": lambda lower, log_width, logit_mode: _make_uniform_nodes(
            lower, np.exp(log_width), _TRIANGULAR_SD
        ),
        "propose_starts": lambda y, counts: _propose_starts(y, (-1.5, 0.0, 1.5)),
        # Beyond these bounds one side would be narrower than its smoothing scale.
        "nuisance_bounds": ((-2.5, 2.5),),
    }


def _make_pareto_fields() -> dict[str, Any]:
    def build_logp(y: Any, log_alpha: Any, log_m: Any) -> Any:
        excess = pt.exp(log_alpha) * (pt.log(y) - log_m)
        return log_alpha - pt.log(y) - excess + _build_log_step(excess)

    def make_nodes(log_alpha: float, log_m: float) -> Array:
        log_nodes = _make_uniform_nodes(log_m, 13 * np.exp(-log_alpha), 1 / 13)
        return np.exp(log_nodes[np.abs(log_nodes) < 700])

    def propose_starts(y: Array, counts: Array) -> Iterator[tuple[float, float]]:
        for log_m, log_width, rate in _propose_starts(np.log(y), (1.0, 2.0, 4.0, 8.0)):
            yield np.log(rate) - log_width, log_m

    return POSITIVE_SUPPORT | {
        "parameters": lambda log_alpha, log_m: {"alpha": pt.exp(log_alpha), "m": pt.exp(log_m)},
        "links": ("log", "log"),
        "smoothed_logp": build_logp,
        "make_uniform_nodes": make_nodes,
        "propose_starts": propose_starts,
    }


BOUNDED_SUPPORT_CLASSES: dict[Any, Callable[[], dict[str, Any]]] = {
    pm.Uniform: _make_uniform_fields,
    pm.Triangular: _make_triangular_fields,
    pm.Pareto: _make_pareto_fields,
}


@cache
def build_bounded_family(distribution: Any) -> Family:
    """Return the family of a class in `BOUNDED_SUPPORT_CLASSES`."""
    fields: dict[str, Any] = {"linearize": lambda y, known_values: y}
    fields |= BOUNDED_SUPPORT_CLASSES[distribution]()
    names = tuple(fields["parameters"](*np.zeros(len(fields["links"]))))
    return Family(
        distribution.__name__,
        distribution,
        nuisance=names[1:],
        constructor=(build_bounded_family, (distribution,)),
        **fields,
    )
