"""Intervals for new rows, and predictive draws."""

import arviz as az
import numpy as np
import pymc as pm
import pytest
from numpy.testing import assert_allclose
from scipy import stats
from scipy.special import expit

from hellingerpm import Model, mixture

FAMILIES = {
    "normal": lambda eta: stats.norm(eta, 2),
    "student_t": lambda eta: stats.t(4, eta, 2),
    "laplace": lambda eta: stats.laplace(eta, 2),
    "lognormal": lambda eta: stats.lognorm(1.2, scale=np.exp(eta)),
    "gamma": lambda eta: stats.gamma(3, scale=np.exp(eta) / 3),
    "weibull": lambda eta: stats.weibull_min(1.5, scale=np.exp(eta)),
    "exponential": lambda eta: stats.expon(scale=np.exp(eta)),
    "beta": lambda eta: stats.beta(10 * expit(eta), 10 * expit(-eta)),
    "poisson": lambda eta: stats.poisson(np.exp(eta)),
    "negative_binomial": lambda eta: stats.nbinom(3, 3 / (3 + np.exp(eta))),
    "binomial": lambda eta: stats.binom(12, expit(eta)),
    "bernoulli": lambda eta: stats.bernoulli(expit(eta)),
}


@pytest.mark.parametrize("family", FAMILIES)
def test_intervals_cover_the_mean_and_new_responses(family):
    rng, new_x = np.random.default_rng(3), np.array([-1.0, 0.0, 1.5])
    truth, keywords = (
        FAMILIES[family](1 + new_x / 2),
        {"trials": 12} if family == "binomial" else {},
    )
    discrete, means, responses = hasattr(truth.dist, "pmf"), [], []
    for _ in range(100):
        x = rng.normal(size=150)
        data = {"x": x, "y": FAMILIES[family](1 + x / 2).rvs(random_state=rng)}
        predicted = Model("y ~ x", data, family, **keywords).fit().predict(new_x, prob=0.9)
        lower, upper = predicted["mean_interval"].values.T
        means.append((lower <= truth.mean()) & (truth.mean() <= upper))
        lower, upper = predicted["response_interval"].values.T
        responses.append(truth.cdf(upper) - truth.cdf(lower - discrete))
    assert np.mean(means) == pytest.approx(0.9, abs=0.075)
    # A discrete interval exceeds 90% coverage; the true quantiles give the expected value.
    lower, upper = truth.interval(0.9)
    expected = np.mean(truth.cdf(upper) - truth.cdf(lower - discrete))
    assert np.mean(responses) == pytest.approx(expected, abs=0.015)


@pytest.mark.parametrize("family", ["poisson", "binomial"])
def test_prediction_intervals_allow_for_overdispersion(family):
    rng = np.random.default_rng(5)
    x = rng.normal(size=6000)
    if family == "poisson":
        y, keywords = rng.poisson(rng.gamma(np.exp(3 + x / 2) / 5, 5)), {}
    else:
        y, keywords = rng.binomial(60, rng.beta(12 * expit(x), 12 * expit(-x))), {"trials": 60}
    fit = Model("y ~ x", {"x": x[:1000], "y": y[:1000]}, family, **keywords).fit()
    lower, upper = fit.predict(x[1000:], prob=0.9)["response_interval"].values.T
    assert np.mean((lower <= y[1000:]) & (y[1000:] <= upper)) == pytest.approx(0.9, abs=0.03)


def test_least_squares_intervals_match_statsmodels(table):
    import statsmodels.formula.api as smf

    expected = smf.ols("y ~ x + g", table[4:]).fit().get_prediction(table[:9]).summary_frame(0.2)
    predicted = Model("y ~ x + g", table[4:]).fit("mle").predict(table[:9], prob=0.8)
    assert_allclose(predicted["mean_interval"], expected.filter(like="mean_ci"), rtol=1e-6)
    assert_allclose(predicted["response_interval"], expected.filter(like="obs_ci"), rtol=1e-6)


def test_a_mixtures_mean_interval_counts_all_its_parameters():
    rng = np.random.default_rng(4)
    y = rng.normal(size=1000) + 8 * (rng.random(1000) < 0.4)
    bounds = Model.from_sample(y, mixture("normal", 2)).fit().predict([0])["mean_interval"]
    assert np.ptp(bounds.values) == pytest.approx(2 * 1.96 * y.std() / 1000**0.5, rel=0.1)


def test_prediction_uses_the_offset_of_the_new_rows(table):
    data = {name: table[name].to_numpy() for name in "xyz"}
    by_name = Model("y ~ x", data, offset="z").fit()
    assert_allclose(by_name.predict(data)["mean"], by_name.fitted)
    by_value = Model("y ~ x", data, offset=data["z"]).fit()
    assert_allclose(by_value.predict(data, offset=data["z"] + 1)["mean"], by_value.fitted + 1)
    with pytest.raises(ValueError, match="Pass offset="):
        by_value.predict(data)


@pytest.mark.parametrize("source", ["bootstrap", "posterior"])
def test_predictive_draws_follow_the_fit_and_arviz_plots_them(table, source):
    model = Model("y ~ x + g", table)
    fit, options = model.fit(), {"random_seed": 1, "progressbar": False}
    tree = (
        fit.bootstrap(1000, **options) if source == "bootstrap" else model.sample(500, 2, **options)
    )
    extended = model.sample_posterior_predictive(tree, random_seed=2)
    assert "posterior_predictive" not in tree.children
    assert extended.identical(model.sample_posterior_predictive(tree, random_seed=2))
    draws, bounds = (
        extended["posterior_predictive"]["y"],
        fit.predict(prob=0.8)["response_interval"],
    )
    inside = (draws > bounds[:, 0]) & (draws < bounds[:, 1])
    assert inside.mean() == pytest.approx(0.8, abs=0.03)
    assert "predictive_dist" in az.plot_ppc_dist(extended, num_samples=5).viz
    new = model.sample_posterior_predictive(tree, table[10:13], random_seed=2)["predictions"]["y"]
    assert_allclose(new.mean(("chain", "draw")), fit.fitted[10:13], atol=0.1)


def test_prior_predictive_draws_follow_the_users_priors(table):
    priors = {
        "Intercept": pm.Normal.dist(10, 3),
        "x": pm.Normal.dist(-1, 0.01),
        "sigma": pm.LogNormal.dist(np.log(4), 0.01),
    }
    tree = Model("y ~ x", table, priors=priors).sample_prior_predictive(1000, random_seed=1)
    noise = tree["prior_predictive"]["y"].values - (10 - table.x.values)
    assert noise.mean() == pytest.approx(0, abs=0.3) and noise.std() == pytest.approx(5, abs=0.2)
    assert "predictive_dist" in az.plot_ppc_dist(tree, group="prior_predictive", num_samples=5).viz


def test_a_frequency_table_is_replicated_observation_by_observation():
    model = Model.from_sample([0, 1, 2, 3], "poisson", freq_weights=[109, 65, 22, 4])
    tree = model.sample_posterior_predictive(model.fit().bootstrap(200, random_seed=1), None, 1)
    draws = tree["posterior_predictive"]["y"]
    assert np.bincount(tree["observed_data"]["y"]).tolist() == [109, 65, 22, 4]
    assert draws.dtype.kind == "i" and draws.sizes["obs"] == 200
    assert draws[..., :109].var("obs").mean() == pytest.approx(0.605, abs=0.05)
    assert "predictive_markers" in az.plot_ppc_rootogram(tree).viz


def test_a_wide_prior_on_counts_does_not_overflow(table):
    model = Model("k ~ x", table, "poisson", priors={"coef": pm.Normal.dist(0, 100)})
    draws = model.sample_prior_predictive(50, random_seed=1)["prior_predictive"]["k"]
    assert draws.min() == 0 and draws.max() > 1e12
