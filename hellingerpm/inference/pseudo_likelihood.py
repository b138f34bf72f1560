"""Graphs of the log-likelihood and the log pseudo-likelihoods, with data as inputs."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pytensor.tensor import TensorVariable

from hellingerpm.estimation.affinity import (
    POOLED_SCALE,
    build_affinity_terms,
    build_marginal_affinity,
    build_pooled_terms,
    compute_marginal_log_likelihood,
)
from hellingerpm.numerics.compilation import Array

# Maps the log density at each node, and the data, to terms that sum to the log pseudo-likelihood.
type LikelihoodBuilder = Callable[[TensorVariable, Tensors], TensorVariable]
type Tensors = Mapping[str, Any]

# From this leverage on, a row enters a posterior entirely by its ordinary log-likelihood. At 0.5,
# the intervals of clean regressions of 6 rows were 1.6 times the ordinary ones, instead of 1.2.
_FULL_LOG_LIKELIHOOD_LEVERAGE = 0.25


def compute_log_likelihood_fractions(leverages: Array, logp_variances: Array) -> Array:
    """Return the fraction of each row's weight that enters by its ordinary log-likelihood.

    Bounded terms would leave a parameter that few rows determine to its prior.

    Parameters
    ----------
    leverages
        The expected leverage ``weight * trace(inverse(F) @ information)`` of one observation, where
        F is the Fisher matrix of all weighted rows.
    logp_variances
        The observed leverage ``weight * score @ inverse(F) @ score``, which is the weighted
        posterior variance of the row's log density.
    """
    mean_leverages = np.nan_to_num((leverages + logp_variances) / 2)
    return np.minimum(mean_leverages / _FULL_LOG_LIKELIHOOD_LEVERAGE, 1.0) ** 2


def build_ordinary_terms(logp: TensorVariable, data: Tensors) -> TensorVariable:
    """Return each row's term of the log-likelihood."""
    return data["log_likelihood_weights"] * logp


def build_pooled_row_terms(logp: TensorVariable, data: Tensors) -> TensorVariable:
    """Return each row's term of the pooled log pseudo-likelihood.

    `compute_log_likelihood_fractions` splits a row's weight into ``data["bounded_weights"]`` and
    ``data["log_likelihood_weights"]``. ``data["reference_logp"]`` is `logp` at the fit. Both are
    divided by the optional ``data["dispersion"]``, as in a quasi-likelihood.
    """
    logp, reference = (
        part / data.get("dispersion", 1.0) for part in (logp, data["reference_logp"])
    )
    bounded = POOLED_SCALE * build_pooled_terms(data["bounded_weights"], logp, reference)
    return bounded + build_ordinary_terms(logp, data)


def build_pointwise_terms(logp: TensorVariable, data: Tensors) -> TensorVariable:
    """Return each row's term of the pointwise log pseudo-likelihood.

    ``data["bounded_weights"]`` includes the factor from `compute_pointwise_multiplier`.
    """
    return build_affinity_terms(data["bounded_weights"], logp) + build_ordinary_terms(logp, data)


def build_marginal_terms(logp: TensorVariable, data: Tensors) -> TensorVariable:
    """Return ``2 n A**2`` for the marginal affinity A, then the rows' log-likelihood terms.

    The nodes are the grid, followed by the rows that have a log-likelihood weight.
    """
    grid_size = data["log_width"].shape[0]
    affinity = build_marginal_affinity(
        data["coefficient"], logp[:grid_size] + data["log_width"], data["smoother"]
    )
    bounded = compute_marginal_log_likelihood(affinity, data["bounded_count"])
    return pt.concatenate([bounded[None], build_ordinary_terms(logp[grid_size:], data)])
