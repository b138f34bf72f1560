"""The choice among the samplers that run directly on a compiled log density."""

import os
from collections.abc import Callable, Mapping
from typing import Any

import xarray as xr

from hellingerpm.inference.independence_metropolis import sample_independence_metropolis
from hellingerpm.inference.nuts import sample_nuts
from hellingerpm.numerics.compilation import Array

# With fewer nodes than this, threads spend longer waiting for the GIL than they save.
_MIN_NODES_FOR_THREADS = 1500
# From this many nodes on, independence Metropolis is tried first.
_MIN_NODES_FOR_METROPOLIS = 1000


def sample_whitened(
    logp_and_gradient: Callable[[Array], Any],
    dimension: int,
    node_count: int,
    tuning: Mapping[str, Any],
    *,
    allow_metropolis: bool = True,
    cores: int | None = None,
    **options: Any,
) -> tuple[Array, xr.Dataset]:
    """Return draws of shape (chains, draws, dimension), and the sampler's statistics.

    Parameters
    ----------
    logp_and_gradient
        The log posterior and its gradient, in coordinates where it is about standard normal.
    node_count
        The number of terms in one evaluation. Pass 0 if the function is not thread-safe.
    tuning
        The defaults for NUTS. `tune` or `target_accept` among `options` selects NUTS.
    allow_metropolis
        False if the posterior is known to be far from normal, as with group effects.
    """
    if (
        allow_metropolis
        and node_count >= _MIN_NODES_FOR_METROPOLIS
        and not options.keys() & {"tune", "target_accept"}
        and (
            result := sample_independence_metropolis(
                logp_and_gradient, dimension, node_count, **options
            )
        )
    ):
        return result
    cores = cores or (os.cpu_count() if node_count >= _MIN_NODES_FOR_THREADS else 1)
    return sample_nuts(logp_and_gradient, dimension, cores=cores, **{**tuning, **options})
