"""Invalid arguments of the measures raise errors that name the cause."""

import numpy as np
import pymc as pm
import pytest
from scipy import stats

import hellingerpm as hpm

SAMPLE = hpm.Model.from_sample(np.random.default_rng(5).normal(size=30))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: hpm.affinity([1, 2], [3, 4]), TypeError, "first must be a distribution"),
        (lambda: hpm.affinity(stats.norm(), stats.norm), TypeError, "second must be"),
        (lambda: hpm.affinity(stats.norm(0, -1), [1]), ValueError, "valid parameters"),
        (lambda: hpm.affinity(stats.norm([0, 1]), [1]), ValueError, "univariate"),
        (lambda: hpm.affinity(pm.Normal.dist(pm.Normal.dist()), [1]), ValueError, "fixed"),
        (lambda: hpm.affinity(stats.norm(), [1, np.inf]), ValueError, "row 1"),
        (lambda: hpm.affinity(stats.norm(), [1], bandwidth=1e-9), ValueError, "bandwidth"),
        (lambda: hpm.affinity(stats.norm(), stats.t(3), bandwidth=1), ValueError, "only to a"),
        (lambda: hpm.affinity(pm.Censored.dist(pm.Normal.dist(), 0, 9), [1]), ValueError, "atoms"),
        (lambda: hpm.fisher_matrix("normal", mu=0), TypeError, "mu, sigma"),
        (lambda: hpm.fisher_matrix(stats.uniform()), ValueError, "support"),
        (lambda: hpm.fisher_matrix(pm.Pareto.dist(2, 1)), ValueError, "score of m"),
        (lambda: hpm.fisher_rao_distance((0, 0), (0, 1)), ValueError, "positive sigma"),
        (lambda: hpm.fisher_rao_distance((0, 1), stats.t(3)), TypeError, "second"),
        (lambda: hpm.goodness_of_fit(SAMPLE.fit("mle")), ValueError, "hellinger"),
        (lambda: hpm.goodness_of_fit(SAMPLE, 10**7), ValueError, "at most"),
    ],
)
def test_invalid_input_raises(call, error, message):
    with pytest.raises(error, match=message):
        call()
