"""Seeds and sampler options, for every constructor of `Model`."""

import numpy as np
import pymc as pm
import pytest

from hellingerpm import Model, load_data

# Five draws cannot estimate a posterior standard deviation.
pytestmark = pytest.mark.filterwarnings("ignore:The posterior of")
SEEDS = {
    "integer": lambda k: np.int64(k),
    "list": lambda k: [k, 5],
    "array": lambda k: np.array([k, 5]),
    "seed sequence": np.random.SeedSequence,
    "generator": lambda k: np.random.Generator(np.random.PCG64(1).jumped(k)),
    "bit generator": lambda k: np.random.PCG64(1).jumped(k),
    "random state": np.random.RandomState,
}


@pytest.fixture(scope="module", params=["regression", "multivariate", "pymc"])
def model(request):
    stars = load_data("stars")
    if request.param == "regression":
        return Model("log_light ~ log_Te", stars)
    if request.param == "multivariate":
        return Model.from_sample(stars[["log_Te", "log_light"]], "mvnormal")
    with pm.Model() as pymc_model:
        pm.Normal("y", pm.Normal("mu", 0, 10), pm.HalfNormal("sigma", 5), observed=stars.log_light)
    return Model.from_pymc(pymc_model)


def assert_seed_determines_result(draw, make_seed):
    first, repeated, other = (draw(make_seed(k)) for k in (1, 1, 2))
    assert first.equals(repeated) and not first.equals(other)


@pytest.mark.parametrize("make_seed", SEEDS.values(), ids=SEEDS)
def test_every_seed_type_determines_bootstraps_and_predictions(model, make_seed):
    fit = model.fit()
    tree = fit.bootstrap(4, random_seed=0)
    for draw in (
        lambda seed: fit.bootstrap(4, random_seed=seed)["posterior"],
        lambda seed: model.predict(tree, kind="response", random_seed=seed),
        lambda seed: model.sample_posterior_predictive(tree, random_seed=seed),
    ):
        assert_seed_determines_result(draw, make_seed)


@pytest.mark.parametrize("name", ["generator", "random state"])
def test_generator_state_determines_prior_and_posterior_draws(model, name):
    for draw in (
        lambda seed: model.sample_prior_predictive(3, seed)["prior"],
        lambda seed: model.sample(5, 1, random_seed=seed, tune=10, progressbar=False)["posterior"],
    ):
        assert_seed_determines_result(draw, SEEDS[name])


def test_a_generator_advances_and_a_seed_sequence_is_unchanged():
    fit = Model("log_light ~ log_Te", load_data("stars")).fit()
    for seed, expected in ((np.random.default_rng(1), False), (np.random.SeedSequence(1), True)):
        first, second = (fit.bootstrap(4, random_seed=seed)["posterior"] for _ in range(2))
        assert first.equals(second) == expected


def test_none_selects_the_default_tuning(model):
    options = {"draws": 5, "chains": 1, "random_seed": [1, 2], "progressbar": False}
    tree = model.sample(tune=None, target_accept=None, **options)
    assert tree["posterior"].equals(model.sample(**options)["posterior"])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"target_accept": 1.5}, "target_accept .* got 1.5"),
        ({"nuts": {"target_accept": 0}}, "target_accept .* got 0"),
        ({"tune": -1}, "tune .* got -1"),
        ({"tune": 2.5}, "tune .* got 2.5"),
    ],
)
def test_invalid_tuning_is_rejected(model, options, message):
    with pytest.raises(ValueError, match=message):
        model.sample(**options)
