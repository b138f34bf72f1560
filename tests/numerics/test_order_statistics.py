"""The linear-time order statistics against sorting."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import hellingerpm as hpm
from hellingerpm.numerics.order_statistics import compute_absolute_order_statistics

SHAPES = {
    "random": lambda rng, n: rng.normal(size=n),
    "sorted": lambda rng, n: np.sort(rng.normal(size=n)),
    "tied": lambda rng, n: rng.integers(-3, 4, n) * 1.0,
    "periodic": lambda rng, n: np.arange(n) % 10 + rng.random(n) / 100,
}


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("size", [7, 400, 1001, 20_000])
def test_ranks_equal_those_of_the_sorted_and_repeated_values(shape, size):
    rng = np.random.default_rng(size)
    values = SHAPES[shape](rng, size)
    dominant_counts = np.r_[np.ones(size - 1), size]
    for counts in (np.ones(size), rng.poisson(1.0, size) * 1.0, dominant_counts):
        ordered = np.sort(np.abs(values).repeat(counts.astype(int)))
        for rank in {1, ordered.size, *rng.integers(1, ordered.size, 30)}:
            exact, interpolated = (
                compute_absolute_order_statistics(
                    values[None], counts[None], float(rank), midpoint
                )[0]
                for midpoint in (False, True)
            )
            assert exact == ordered[rank - 1]
            assert interpolated == ordered[rank - 1 : rank + 1].mean()


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("size", [10, 11, 5000, 5001])
def test_median_and_trimmed_mean_of_a_weighted_sample(shape, size):
    rng = np.random.default_rng(size)
    values, counts = np.r_[SHAPES[shape](rng, size - 1), 1e300], rng.integers(1, 4, size)
    counts[-1] = 1
    model, repeated = hpm.Model.from_sample(values, freq_weights=counts), values.repeat(counts)
    assert_allclose(model.fit("median").params.mu, np.median(repeated), atol=1e-12)
    for trim in (0.1, 0.25, 0.499):
        result = model.fit("trimmed", trim=trim).params.mu
        assert_allclose(result, stats.trim_mean(repeated, trim), atol=1e-9)
