"""The size and power of the goodness-of-fit test, by simulation."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import hellingerpm as hpm


def build_regression(rng, errors, rounded=False):
    X = np.c_[np.ones(errors.size), rng.normal(size=errors.size)]
    y = X.sum(axis=1) + errors
    return hpm.Model.from_arrays(X, y.round() if rounded else y)


def simulate_p_values(build, count):
    rng = np.random.default_rng(4)
    tests = (hpm.goodness_of_fit(build(rng), 39, rng, progressbar=False) for _ in range(count))
    return np.array([test.p_value.item() for test in tests])


@pytest.mark.parametrize(
    "build",
    [
        lambda rng: hpm.Model.from_sample(rng.normal(size=60)),
        lambda rng: build_regression(rng, rng.normal(size=60)),
        lambda rng: build_regression(rng, rng.normal(size=60), rounded=True),
    ],
    ids=["sample", "regression", "rounded"],
)
def test_p_values_are_uniform_under_the_model(build):
    p_values = simulate_p_values(build, 120)
    for level in (0.1, 0.5):
        assert abs((p_values <= level).mean() - level) < 3 * np.sqrt(level * (1 - level) / 120)


def test_skewness_and_outliers_are_rejected():
    skewed = simulate_p_values(lambda rng: hpm.Model.from_sample(rng.exponential(size=100)), 10)
    shifts = 10 * (np.arange(100) < 5)
    contaminated = simulate_p_values(
        lambda rng: build_regression(rng, rng.normal(size=100) + shifts), 10
    )
    assert_allclose([skewed, contaminated], 1 / 40)


def test_overdispersion_is_rejected():
    def build_count_model(rng):
        return hpm.Model.from_sample(rng.negative_binomial(2, 0.4, 200), "poisson")

    assert_allclose(simulate_p_values(build_count_model, 5), 1 / 40)


def test_frequency_weights_match_repeated_rows():
    values, counts = np.arange(6), np.array([30, 35, 20, 9, 4, 2])
    grouped = hpm.Model.from_sample(values, "poisson", freq_weights=counts)
    expanded = hpm.Model.from_sample(np.repeat(values, counts), "poisson")
    first, second = (hpm.goodness_of_fit(model, 99, 0) for model in (grouped, expanded))
    assert_allclose(first.null_distance, second.null_distance, atol=1e-5)
    assert first.p_value == second.p_value
