"""Leave-one-out posteriors by Pareto-smoothed importance sampling (Vehtari et al., 2024)."""

from typing import NamedTuple

import numpy as np
import xarray as xr
from scipy.sparse import csr_array
from scipy.special import softmax

from hellingerpm.numerics.compilation import Array
from hellingerpm.results.specification import Specification
from hellingerpm.results.trees import get_posterior

# Fewer draws leave fewer than 20 in the tail to which the Pareto distribution is fitted.
_MIN_DRAW_COUNT = 100
# Log ratios with a smaller range are bounded by a factor of e, and need no smoothing.
_MIN_SMOOTHED_RANGE = 1.0


class ImportanceWeights(NamedTuple):
    """The `weights` of shape (draws, rows) that leave out each row, and their Pareto shapes."""

    weights: Array
    pareto_k: Array

    @property
    def is_unreliable(self) -> Array:
        """Whether each row's Pareto shape is above the limit for this number of draws."""
        return self.pareto_k > min(1 - 1 / np.log10(len(self.weights)), 0.7)


def compute_importance_weights(
    specification: Specification, tree: xr.DataTree, name: str, units: Array | None = None
) -> ImportanceWeights:
    """Leave out one observation of each row, or all rows that share its index in `units`.

    Errors call the tree `name`. A bounded ratio has a Pareto shape of minus infinity.
    """
    # Imported on first use, because ArviZ loads slowly.
    from arviz_stats.base import array_stats

    draws = get_posterior(tree, name)
    if "posterior" not in tree.children or tree.attrs.get("method") == "bootstrap":
        raise ValueError(
            f"{name} must be a posterior, since importance sampling needs its likelihood. "
            "For a bootstrap, use the fit itself."
        )
    if (draw_count := draws.sizes["chain"] * draws.sizes["draw"]) < _MIN_DRAW_COUNT:
        raise ValueError(f"{name} needs at least {_MIN_DRAW_COUNT} draws; got {draw_count}.")
    terms = specification.compute_log_pseudo_likelihood(tree).values.reshape(draw_count, -1)
    if units is not None:
        frequencies = specification.get_frequencies()
        frequencies = np.ones(units.size) if frequencies is None else frequencies
        terms = terms @ csr_array((frequencies, (np.arange(units.size), units)))
    log_weights, pareto_k = -terms, np.full(terms.shape[1], -np.inf)
    if (is_smoothed := np.ptp(terms, axis=0) > _MIN_SMOOTHED_RANGE).any():
        # psislw negates its argument, which it takes to be the log-likelihood.
        smoothed, pareto_k[is_smoothed] = array_stats.psislw(terms.T[is_smoothed])
        log_weights[:, is_smoothed] = smoothed.T
    rows = slice(None) if units is None else units
    return ImportanceWeights(softmax(log_weights, axis=0)[:, rows], pareto_k[rows])
