"""Confidence intervals from standard errors."""

import numpy as np
from scipy.special import stdtrit

from hellingerpm.families.links import apply_links
from hellingerpm.numerics.compilation import Array


def compute_wald_bounds(
    values: Array,
    standard_errors: Array,
    degrees_of_freedom: Array | float,
    links: Array,
    probabilities: Array,
) -> Array:
    """Return the t quantiles at `probabilities`, symmetric about `values` under their `links`."""
    with np.errstate(all="ignore"):
        margins = stdtrit(degrees_of_freedom, probabilities) * standard_errors
        margins *= apply_links(links, "slope", values)
        bounds = apply_links(links, "inverse", apply_links(links, "forward", values) + margins)
    return np.where(standard_errors == 0, values, bounds)
