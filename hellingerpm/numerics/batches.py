"""Evaluation of a function of parameter draws in batches, which bounds its temporary arrays."""

from collections.abc import Callable

import numpy as np

from hellingerpm.numerics.compilation import Array

# The number of values in the result of one batch: 2 MB, which stays in the CPU cache.
_BATCH_VALUE_COUNT = 250_000


def evaluate_in_batches(function: Callable[[Array], Array], draws: Array, row_count: int) -> Array:
    """Return ``function(draws)``, of shape (draws, row_count), without floating-point warnings."""
    result = np.empty((len(draws), row_count))
    batch_size = max(_BATCH_VALUE_COUNT // max(row_count, 1), 1)
    with np.errstate(all="ignore"):
        for start in range(0, len(draws), batch_size):
            result[start : start + batch_size] = function(draws[start : start + batch_size])
    return result
