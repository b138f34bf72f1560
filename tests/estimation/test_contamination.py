"""The contamination likelihood against SciPy's densities and simulated mixtures."""

import numpy as np
from numpy.testing import assert_allclose
from scipy import stats

from hellingerpm.estimation.contamination import (
    CONSTANT_GATE,
    NO_CLUSTER,
    PREDICTOR_GATE,
    ResponseCells,
    build_contamination_data,
    initialize_mixtures,
    locate_cluster,
    seed_cluster,
    update_mixtures,
)
from hellingerpm.robust.leverage_features import compute_leverage_features


def describe_points(y, predictors):
    counts = np.ones(y.size)
    features = compute_leverage_features(predictors, counts)
    return build_contamination_data(ResponseCells(y, y, y, 0 * y), counts, *features)


def test_broad_density_is_a_student_t_on_the_middle_of_the_responses():
    y = np.linspace(-7.0, 13.0, 101)
    expected = stats.t(2, loc=3, scale=8).logpdf(y)
    assert_allclose(describe_points(y, np.zeros((0, 101))).log_broad_density, expected)


def test_broad_probabilities_of_a_partition_add_up_to_one():
    edges = np.r_[-np.inf, np.arange(9.0), np.inf]
    cells = ResponseCells(np.arange(10.0) - 0.5, edges[:-1], edges[1:], np.zeros(10))
    data = build_contamination_data(cells, np.ones(10), np.ones((1, 10)), np.zeros(10))
    assert_allclose(np.exp(data.log_broad_density).sum(), 1.0)


def test_constant_gate_recovers_the_fraction_of_a_cluster():
    rng = np.random.default_rng(0)
    y = np.r_[rng.normal(size=1600), 9 + 0.5 * rng.standard_t(2, 400)]
    data = describe_points(y, np.zeros((0, y.size)))
    state = initialize_mixtures(data, np.array([NO_CLUSTER, CONSTANT_GATE]))
    posterior = update_mixtures(data, state, np.tile(stats.norm.logpdf(y), (2, 1)), 50)
    assert abs(posterior.cluster[1].mean() - 0.2) < 0.01
    assert posterior.log_posterior[1] > posterior.log_posterior[0] + 100


def test_predictor_gate_finds_a_cluster_whose_responses_are_only_mildly_unusual():
    rng = np.random.default_rng(1)
    predictors, y = rng.normal(size=(2, 1000)), rng.normal(size=1000)
    predictors[0, :100], y[:100] = rng.normal(5, 0.3, 100), rng.normal(2.5, 0.5, 100)
    data, logp = describe_points(y, predictors), stats.norm.logpdf(y)[None]
    state = initialize_mixtures(data, np.array([PREDICTOR_GATE]))
    seed_cluster(data, 0.5 * (y > 2), state.parameters[0])
    cluster = update_mixtures(data, state, logp, 50).cluster[0]
    location = locate_cluster(data, cluster)
    assert abs(location.relative_width - 0.3 / 5) < 0.03
    for probabilities in (cluster, location.probabilities):
        assert np.median(probabilities[:100]) > 0.95 and np.mean(probabilities[100:]) < 0.01


def test_leverage_features_are_affine_invariant_up_to_rotation():
    rng = np.random.default_rng(2)
    predictors, counts = rng.standard_t(3, (3, 200)), np.ones(200)
    first, second = (
        compute_leverage_features(values, counts).features
        for values in (predictors, rng.normal(size=(3, 3)) @ predictors + 2)
    )
    assert_allclose(first.T @ first, second.T @ second, atol=1e-6)
