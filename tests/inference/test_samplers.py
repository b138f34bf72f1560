"""The direct samplers, on the log of gamma variables, whose moments are known."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.special import digamma, polygamma

from hellingerpm.inference.cubic_surrogate import fit_cubic_surrogate
from hellingerpm.inference.samplers import sample_whitened

MIXING = np.array([[0.8, 0.6], [-0.6, 0.8]])


def build_log_gamma_density(shape, evaluations):
    """Return the density of z, where ``shape * exp(MIXING @ z / sqrt(shape))`` is Gamma(shape)."""

    def compute_logp_and_gradient(point):
        evaluations.append(point)
        scaled = MIXING @ point / np.sqrt(shape)
        return shape * (scaled - np.expm1(scaled)).sum(), -np.sqrt(shape) * np.expm1(
            scaled
        ) @ MIXING

    return compute_logp_and_gradient


@pytest.mark.parametrize(("shape", "uses_surrogate"), [(20, False), (20_000, True)])
def test_metropolis_uses_the_surrogate_only_where_it_is_accurate(shape, uses_surrogate):
    evaluations = []
    draws, statistics = sample_whitened(
        build_log_gamma_density(shape, evaluations), 2, 10**6, {}, draws=2000, chains=4,
        random_seed=0, progressbar=False,
    )  # fmt: skip
    assert ("surrogate_error" in statistics.attrs) == uses_surrogate == (len(evaluations) < 20)
    logs = draws.reshape(-1, 2) @ MIXING.T
    assert_allclose(logs.mean(axis=0), np.sqrt(shape) * (digamma(shape) - np.log(shape)), atol=0.04)
    assert_allclose(logs.var(axis=0), shape * polygamma(1, shape), rtol=0.06)


def test_surrogate_error_bounds_the_remainder():
    density, rng = build_log_gamma_density(2000, []), np.random.default_rng(0)
    surrogate, points = fit_cubic_surrogate(density, 2, 10**6, 1000, rng), rng.normal(size=(500, 2))
    logp = np.array([density(point)[0] for point in points])
    remainder_sd = np.std(logp - surrogate.compute_logp_and_gradient(points)[0])
    assert remainder_sd < surrogate.error < np.std(logp + (points**2).sum(axis=1) / 2) / 5
