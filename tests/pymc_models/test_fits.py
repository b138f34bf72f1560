"""Fits of ordinary PyMC models, against the truth and against other software."""

import numpy as np
import pandas as pd
import pymc as pm
import pytensor.tensor as pt
import pytest
import statsmodels.api as sm
from scipy import stats
from scipy.optimize import curve_fit
from scipy.special import expit
from statsmodels.miscmodels.ordinal_model import OrderedModel

import hellingerpm as hpm


def assert_recovers(model, truth, is_outlier):
    fit = hpm.Model.from_pymc(model).fit()
    assert fit.converged
    for name, value in truth.items():
        assert (np.abs(fit.params[name] - value) < 3.5 * fit.se[name]).all(), name
        assert (fit.se[name] < 0.4 * np.abs(value)).all(), name
    flagged = fit.outliers.values
    assert flagged[is_outlier].all() and flagged[~is_outlier].mean() <= 0.02
    return fit


def simulate_contaminated(rng, mean, sigma):
    is_outlier = rng.random(mean.shape) < 0.15
    return mean + sigma * (
        rng.normal(size=mean.shape) + is_outlier * rng.uniform(8, 15, mean.shape)
    ), is_outlier


def test_curve_matches_least_squares_on_the_clean_rows(curve):
    is_clean = ~curve.is_outlier
    best, cov = curve_fit(lambda x, a, b: a * x / (b + x), curve.x[is_clean], curve.y[is_clean])
    errors, fit = np.sqrt(cov.diagonal()), curve.fit
    assert (np.abs([fit.params.top, fit.params.half] - best) < 0.3 * errors).all()
    np.testing.assert_allclose([fit.se.top, fit.se.half], errors, rtol=0.25)
    np.testing.assert_array_equal(fit.outliers, curve.is_outlier)
    mle = hpm.Model.from_pymc(curve.build(curve.x[is_clean], curve.y[is_clean])).fit("mle")
    np.testing.assert_allclose([mle.params.top, mle.params.half], best, rtol=1e-5)


CURVES = {
    "growth": (
        np.linspace(1900, 2020, 61),
        lambda t, top, rate, middle: top / (1 + np.exp(-rate * (t - middle))),
        {"top": 3e8, "rate": 0.07, "middle": 1965.0},
        lambda: (pm.LogNormal("top", 18, 3), pm.HalfNormal("rate"), pm.Normal("middle", 1950, 200)),
        6e6,
    ),
    "decay": (
        np.linspace(0, 3000, 100),
        lambda t, size, rate, floor: size * np.exp(-rate * t) + floor,
        {"size": 40.0, "rate": 0.002, "floor": 3.0},
        lambda: (pm.Normal("size", 0, 100), pm.Exponential("rate", 1), pm.Normal("floor", 0, 100)),
        1.0,
    ),
    "sinusoid": (
        np.linspace(0, 30, 120),
        lambda t, size, rate, phase: size * np.sin(rate * t + phase),
        {"size": 2.0, "rate": 2.2, "phase": 1.0},
        lambda: (pm.HalfNormal("size", 5), pm.Uniform("rate", 0.1, 5), pm.Uniform("phase", -3, 3)),
        0.4,
    ),
    "dose response with a zero dose": (
        np.repeat(np.r_[0, np.geomspace(1e-9, 1e-4, 9)], 6),
        lambda d, top, half, power: top * (d / half) ** power / (1 + (d / half) ** power),
        {"top": 90.0, "half": 4e-7, "power": 0.8},
        lambda: (pm.Normal("top", 0, 200), pm.LogNormal("half", -10, 5), pm.LogNormal("power")),
        3.0,
    ),
}


@pytest.mark.parametrize("name", CURVES)
def test_curves_need_no_starting_values(name):
    x, shape, truth, priors, sigma = CURVES[name]
    y, is_outlier = simulate_contaminated(np.random.default_rng(0), shape(x, **truth), sigma)
    with pm.Model() as model:
        pm.Normal("y", shape(x, *priors()), pm.HalfCauchy("sigma", 20 * sigma), observed=y)
    assert_recovers(model, truth | {"sigma": sigma}, is_outlier)


def test_errors_of_sums_and_differences_count_every_term():
    y = np.random.default_rng(0).normal(size=(30, 4))
    with pm.Model() as model:
        a, b, u = pm.Normal("a", 0, 9), pm.Normal("b", 0, 9), pm.Normal("u", 0, 9, shape=2)
        pm.Deterministic("difference", a - b)
        pm.Deterministic("total", a + b)
        pm.Deterministic("shifted", a + u)
        pm.Normal("y", pt.stack([a, b, u[0], u[1]]), 1, observed=y)
    se = hpm.Model.from_pymc(model).fit("mle").se
    np.testing.assert_allclose([se.difference, se.total, *se.shifted], np.sqrt(2 / 30), rtol=1e-6)


def test_modeled_variance():
    rng = np.random.default_rng(0)
    x = rng.uniform(0, 4, 300)
    y, is_outlier = simulate_contaminated(rng, 1 + 2 * x, np.exp(-1 + 0.6 * x))
    with pm.Model() as model:
        b, g = pm.Normal("b", 0, 10, shape=2), pm.Normal("g", 0, 2, shape=2)
        pm.Normal("y", b[0] + b[1] * x, pt.exp(g[0] + g[1] * x), observed=y)
    assert_recovers(model, {"b": np.array([1, 2]), "g": np.array([-1, 0.6])}, is_outlier)


# A draw at the linear predictor, a gross value, and the PyMC distribution.
FAMILIES = {
    "poisson": (lambda r, t: r.poisson(np.exp(t)), 60, lambda t: (pm.Poisson, pt.exp(t))),
    "negative binomial": (
        lambda r, t: r.negative_binomial(4, 4 / (4 + np.exp(t))),
        150,
        lambda t: (pm.NegativeBinomial, pt.exp(t), pm.Exponential("k", 0.1)),
    ),
    "zero-inflated": (
        lambda r, t: r.poisson(np.exp(t)) * (r.random(t.size) < 0.7),
        60,
        lambda t: (pm.ZeroInflatedPoisson, pm.Beta("psi", 1, 1), pt.exp(t)),
    ),
    "binomial": (
        lambda r, t: r.binomial(40, expit(t)),
        0,
        lambda t: (pm.Binomial, 40, pt.sigmoid(t)),
    ),
    "beta-binomial": (
        lambda r, t: r.binomial(30, r.beta(60 * expit(t), 60 * expit(-t))),
        0,
        lambda t: (pm.BetaBinomial, 60 * pt.sigmoid(t), 60 * pt.sigmoid(-t), 30),
    ),
    "gamma": (
        lambda r, t: r.gamma(5, np.exp(t) / 5),
        200.0,
        lambda t: (pm.Gamma, k := pm.HalfNormal("k", 20), k / pt.exp(t)),
    ),
    "weibull": (
        lambda r, t: r.weibull(2, t.size) * np.exp(t),
        200.0,
        lambda t: (pm.Weibull, pm.HalfNormal("k", 5), pt.exp(t)),
    ),
    "laplace": (
        lambda r, t: r.laplace(t, 0.3),
        30.0,
        lambda t: (pm.Laplace, t, pm.HalfNormal("s")),
    ),
    "censored": (
        lambda r, t: np.maximum(r.normal(t, 0.5), 0.6),
        12.0,
        lambda t: (pm.Censored, pm.Normal.dist(t, pm.HalfNormal("s")), 0.6, None),
    ),
}


@pytest.mark.parametrize("name", FAMILIES)
def test_generalized_linear_models(name):
    (draw, gross, distribution), rng = FAMILIES[name], np.random.default_rng(0)
    x, is_outlier = rng.uniform(-1.7, 1.7, 200), np.arange(200) < 24
    y = np.where(is_outlier, gross, draw(rng, 1 + 0.5 * x))
    with pm.Model() as model:
        family, *arguments = distribution(pm.Normal("a", 0, 5) + pm.Normal("b", 0, 5) * x)
        family("y", *arguments, observed=y)
    assert_recovers(model, {"a": 1.0, "b": 0.5}, is_outlier)


@pytest.mark.parametrize("family", ["poisson", "bernoulli"])
def test_counts_resist_a_cluster_of_bad_leverage_points(family):
    rng = np.random.default_rng(0)
    X, is_clean = rng.normal(size=(300, 2)), np.arange(300) >= 18
    eta, counts = 0.5 + X @ [1.5, -0.5], family == "poisson"
    y = is_clean * (rng.poisson(np.exp(eta)) if counts else rng.random(300) < expit(eta))
    X[~is_clean] = [5, -2] + 0.3 * X[~is_clean]
    with pm.Model() as model:
        eta = pm.Normal("a", 0, 10) + X @ pm.Normal("b", 0, 10, shape=2)
        if counts:
            pm.Poisson("y", pt.exp(eta), observed=y)
        else:
            pm.Bernoulli("y", logit_p=eta, observed=y)
    kind = sm.families.Poisson() if counts else sm.families.Binomial()
    expected = sm.GLM(1.0 * y[is_clean], sm.add_constant(X[is_clean]), kind).fit()
    fit = hpm.Model.from_pymc(model).fit()
    assert (np.abs(fit.params.b - expected.params[1:]) < 1.5 * expected.bse[1:]).all()


def test_good_leverage_points_count_in_full():
    rng = np.random.default_rng(0)
    x = rng.exponential(size=200)
    y = rng.poisson(np.exp(1 + 0.5 * x))
    with pm.Model() as model:
        pm.Poisson("y", pt.exp(pm.Flat("a") + pm.Flat("b") * x), observed=y)
    expected = sm.GLM(y, sm.add_constant(x), sm.families.Poisson()).fit()
    fit = hpm.Model.from_pymc(model).fit()
    assert abs(fit.params.b - expected.params[1]) < 0.3 * expected.bse[1]
    assert fit.se.b < 1.3 * expected.bse[1]


def test_a_truncated_distribution_predicts_at_new_data():
    rng = np.random.default_rng(0)
    x = rng.uniform(1, 2, 60)
    y = stats.logistic.ppf(rng.uniform(expit(-3 * x / 0.5), 1), 3 * x, 0.5)
    with pm.Model() as model:
        dist = pm.Logistic.dist(pm.Normal("b", 0, 9) * pm.Data("x", x), 0.5)
        pm.Truncated("y", dist, lower=0, observed=y)
    fit = assert_recovers(model, {"b": 3.0}, np.zeros(60, dtype=bool))
    np.testing.assert_allclose(fit.predict({"x": [4.0]})["mean"], 4 * fit.params.b, rtol=1e-3)


def test_giant_stars_are_rejected():
    stars = hpm.load_data("stars")
    with pm.Model() as model:
        mean = pm.Normal("a", 0, 100) + pm.Normal("b", 0, 100) * stars.log_Te.values
        pm.Normal("y", mean, pm.HalfNormal("sigma", 5), observed=stars.log_light)
    fit, expected = hpm.Model.from_pymc(model).fit(), hpm.Model("log_light ~ log_Te", stars).fit()
    np.testing.assert_array_equal(fit.outliers, stars.log_Te < 3.6)
    assert abs(fit.params.b - expected.params.coef[1]) < 0.1 * fit.se.b
    np.testing.assert_allclose(fit.se.b, expected.se.coef[1], rtol=0.05)


def test_mixture_with_ordered_means():
    rng = np.random.default_rng(0)
    y, is_outlier = rng.normal(np.where(rng.random(200) < 0.35, 3, 9)), np.arange(200) < 16
    with pm.Model() as model:
        means = pm.Normal("mu", 0, 10, shape=2, transform=pm.distributions.transforms.ordered)
        w, sigma = pm.Dirichlet("w", [1, 1]), pm.HalfNormal("sigma", 3)
        pm.NormalMixture("y", w, means, sigma, observed=y + is_outlier * rng.uniform(20, 60, 200))
    assert_recovers(model, {"mu": np.array([3, 9]), "w": np.array([0.35, 0.65])}, is_outlier)


def test_two_observed_variables_in_nested_models_with_a_potential():
    rng = np.random.default_rng(0)
    x = rng.normal(size=60)
    (y, is_outlier), is_spike = simulate_contaminated(rng, x, 0.3), np.arange(40) < 5
    counts = rng.poisson(np.exp(1 + x[:40])) + 90 * is_spike
    with pm.Model("top") as model:
        b = pm.Normal("b", 0, 3, initval=0.3)
        with pm.Model("lab"):
            sigma = pm.HalfNormal("sigma", initval="prior")
            pm.Normal("y", b * x, sigma, observed=pm.Data("seen", y))
        pm.Poisson("count", pt.exp(pm.Normal("a", 0, 3) + b * x[:40]), observed=counts)
        pm.Potential("positive", pt.switch(b > 0, 0, -np.inf))
    truth = {"top::b": 1, "top::lab::sigma": 0.3, "top::a": 1}
    fit = assert_recovers(model, truth, np.r_[is_outlier, is_spike])
    assert list(fit.params) == list(truth) and fit.weights.obs[60] == "top::count[0]"


def test_random_intercepts_match_reml_on_the_clean_rows(groups):
    is_clean = ~groups.is_outlier
    expected = sm.MixedLM(
        groups.y[is_clean], sm.add_constant(groups.x[is_clean]), groups.group[is_clean]
    ).fit()
    effects = expected.fe_params[0] + np.ravel(list(expected.random_effects.values()))
    for fit in (groups.fit, groups.build(groups.y, centered=False).fit()):
        np.testing.assert_array_equal(fit.outliers, groups.is_outlier)
        estimates, errors = [fit.params.mu, fit.params.slope], [fit.se.mu, fit.se.slope]
        assert (np.abs(estimates - expected.fe_params) < 0.4 * expected.bse_fe).all()
        np.testing.assert_allclose(errors, expected.bse_fe, rtol=0.1)
        # The twelve groups inform the mean, and all the rows the slope.
        t_quantiles = [
            np.ptp(fit.interval()[name].values) / 2 / fit.se[name] for name in ("mu", "slope")
        ]
        np.testing.assert_allclose(t_quantiles, stats.t.ppf(0.975, [11, 150]), rtol=0.015)
        np.testing.assert_allclose(fit.params.tau, expected.cov_re[0, 0] ** 0.5, rtol=0.06)
        np.testing.assert_allclose(fit.params.sigma, expected.scale**0.5, rtol=0.05)
        np.testing.assert_allclose(fit.params.effect, effects, atol=0.07)


@pytest.mark.parametrize("seed", range(3))
def test_groups_that_do_not_differ(groups, seed):
    y, is_outlier = simulate_contaminated(np.random.default_rng(seed), 2 + 0.7 * groups.x, 0.5)
    fit = groups.build(y).fit()
    assert fit.converged and fit.params.tau < 0.25
    np.testing.assert_allclose(fit.se.sigma, 0.5 / np.sqrt(2 * (~is_outlier).sum()), rtol=0.25)


def test_effects_written_as_separate_scalars_keep_their_spread():
    rng = np.random.default_rng(0)
    y, is_outlier = simulate_contaminated(rng, np.full((3, 30), 4.0), 1.0)
    with pm.Model() as model:
        mu, tau, sigma = pm.Normal("mu", 0, 10), pm.HalfNormal("tau"), pm.HalfNormal("sigma", 3)
        for k, own in enumerate(y):
            pm.Normal(f"y{k}", pm.Normal(f"effect{k}", mu, tau), sigma, observed=own)
    assert assert_recovers(model, {"mu": 4, "sigma": 1}, is_outlier.ravel()).params.tau > 0.05


def test_abilities_are_integrated_out_though_their_factor_is_a_sum():
    rng = np.random.default_rng(0)
    y = rng.random((150, 8)) < expit(rng.normal(size=(150, 1)) - rng.normal(size=8))
    with pm.Model() as model:
        gap = pm.Normal("ability", shape=(150, 1)) - pm.Normal("difficulty", 0, 2, shape=8)
        pm.Bernoulli("y", logit_p=pm.LogNormal("sharpness", 0, 0.5) * gap, observed=y)
    assert_recovers(model, {"sharpness": 1.0}, np.zeros(y.size, dtype=bool))


def test_coefficients_that_multiply_each_other_are_no_random_effects():
    rng = np.random.default_rng(0)
    x = rng.uniform(1, 5, 60)
    y, is_outlier = simulate_contaminated(rng, 2 * x / (1 + 0.5 * x) + 1, 0.02)
    with pm.Model() as model:
        b = pm.Normal("b", 0, 10, shape=3)
        mean = b[0] * x / (1 + pm.HalfNormal("k") * x) + b[1] + b[2] * np.sin(9 * x)
        pm.Normal("y", mean, pm.HalfNormal("sigma"), observed=y)
    assert "Random effects" not in repr(hpm.Model.from_pymc(model))
    assert_recovers(model, {"sigma": 0.02}, is_outlier)


def test_ordered_logistic_matches_statsmodels_and_lists_no_rows():
    rng = np.random.default_rng(0)
    x = rng.normal(size=150)
    y = np.digitize(rng.logistic(1.5 * x), [-1, 0.5, 2])
    with pm.Model() as model:
        cuts = pm.Normal("cuts", [-1, 0, 1], 9, transform=pm.distributions.transforms.ordered)
        pm.OrderedLogistic("y", pm.Normal("b", 0, 10) * x, cuts, observed=y)
    fit = hpm.Model.from_pymc(model).fit()
    expected = OrderedModel(y, x, distr="logit").fit(method="newton", disp=False)
    assert list(fit.params) == ["cuts", "b"]
    assert abs(fit.params.b - expected.params[0]) < 0.3 * expected.bse[0]
    np.testing.assert_allclose(fit.se.b, expected.bse[0], rtol=0.2)


def test_eight_schools_reports_their_effects():
    with pm.Model() as model:
        deviations = pm.HalfCauchy("tau", 5) * pm.Normal("z", shape=8)
        effect = pm.Deterministic("effect", pm.Normal("mu", 0, 5) + deviations)
        errors = [15, 10, 16, 11, 9, 11, 10, 18]
        pm.Normal("y", effect, errors, observed=[28, 8, 300, 7, -1, 1, 18, 12])
    fit = hpm.Model.from_pymc(model).fit()
    assert np.flatnonzero(fit.outliers).tolist() == [2]
    assert ((fit.params.effect > 2) & (fit.params.effect < 10)).all()


def test_noise_of_clean_groups_is_not_too_small(groups):
    ratios = []
    for seed in range(4):
        rng = np.random.default_rng(seed)
        y = rng.normal(2, 1, 12)[groups.group] + 0.7 * groups.x + 0.5 * rng.normal(size=180)
        within = sm.OLS(y, np.c_[np.eye(12)[groups.group], groups.x]).fit()
        ratios.append(groups.build(y).fit().params.sigma / within.scale**0.5)
    assert abs(np.mean(ratios) - 1) < 0.004


def test_errors_of_a_censored_hierarchical_model():
    rng = np.random.default_rng(0)
    y = rng.normal(0.8 + 0.7 * rng.normal(size=12), 0.5, (10, 12))
    with pm.Model() as model:
        mean = pm.Normal("mu", 0, 9) + pm.Normal("u", 0, pm.HalfNormal("tau", 3), shape=12)
        dist = pm.Normal.dist(mean, pm.HalfNormal("sigma", 2))
        pm.Censored("y", dist, 0, None, observed=np.maximum(y, 0))
    fit = hpm.Model.from_pymc(model).fit()
    np.testing.assert_allclose(fit.se.mu, stats.sem(y.mean(axis=0)), rtol=0.15)
    np.testing.assert_allclose(
        fit.se.sigma, fit.params.sigma / np.sqrt(2 * (y > 0).sum()), rtol=0.15
    )


def test_correlated_intercepts_and_slopes():
    rng = np.random.default_rng(0)
    group, day = np.divmod(np.arange(180), 10)
    effects = rng.normal([250, 10], [25, 6], (18, 2))
    y, is_outlier = simulate_contaminated(rng, effects[group, 0] + effects[group, 1] * day, 20.0)
    with pm.Model() as model:
        spreads = pm.Exponential.dist(0.02, shape=2)
        root, *_ = pm.LKJCholeskyCov("cov", n=2, eta=2, sd_dist=spreads)
        u = pm.Normal("b", 0, 500, shape=2) + (root @ pm.Normal("z", shape=(2, 18))).T
        pm.Normal("y", u[group, 0] + u[group, 1] * day, pm.HalfNormal("sigma", 100), observed=y)
    truth = {"b": np.array([250, 10]), "sigma": 20, "cov_stds": np.array([25, 6])}
    assert_recovers(model, truth, is_outlier)


def test_table_with_crossed_zero_sum_effects():
    rng = np.random.default_rng(0)
    table = 5 + rng.normal(size=(12, 1)) + 2 * rng.normal(size=9)
    y, is_outlier = simulate_contaminated(rng, table, 0.4)
    with pm.Model(coords={"site": list("abcdefghijkl"), "year": range(2000, 2009)}) as model:
        site, year = (
            pm.ZeroSumNormal(f"of_{dim}", pm.HalfNormal(f"{dim}_sd", 3), dims=dim)
            for dim in ("site", "year")
        )
        mean = pm.Normal("mu", 0, 10) + site[:, None] + year
        pm.Normal("y", mean, pm.HalfNormal("sigma", 2), observed=y, dims=("site", "year"))
    fit = assert_recovers(model, {"mu": table.mean(), "sigma": 0.4}, is_outlier.ravel())
    assert fit.weights.obs[10] == "y[b, 2001]" and abs(fit.params.of_year.sum()) < 1e-9
    with pytest.raises(ValueError, match="kind='parametric'"):
        fit.bootstrap(5)


@pytest.mark.filterwarnings(
    "ignore:Data in y contains missing", "ignore:invalid value encountered in cast"
)
@pytest.mark.parametrize("family", [pm.Poisson, pm.Exponential])
def test_missing_responses_are_left_out_and_labels_kept(family):
    y = np.r_[stats.poisson.ppf((np.arange(40) + 0.5) / 40, 6), np.nan, np.nan, 500]
    days, fits = pd.date_range("2020-01-01", periods=43), []
    for rows in (slice(None), ~np.isnan(y)):
        with pm.Model(coords={"day": days[rows]}) as model:
            family("y", pm.HalfNormal("rate", 10), observed=y[rows], dims="day")
        fits.append(hpm.Model.from_pymc(model).fit())
    assert list(fits[0].params) == ["rate"] and fits[0].outliers.sel(obs=days[-1])
    np.testing.assert_allclose(fits[0].weights, fits[1].weights, atol=1e-6)
    np.testing.assert_allclose(fits[0].params.rate, fits[1].params.rate, rtol=1e-6)


def test_bad_leverage_under_a_skewed_distribution():
    rng = np.random.default_rng(0)
    x = rng.normal(size=300)
    y = rng.exponential(np.exp(x / 2))
    x[:45] = rng.normal(6, 0.3, 45)
    with pm.Model() as model:
        b = pm.Normal("b", 0, 5, shape=2)
        pm.Exponential("y", pm.math.exp(-b[0] - b[1] * x), observed=y)
    fit = hpm.Model.from_pymc(model).fit()
    assert abs(fit.params["b"][1] - 0.5) < 3 * fit.se["b"][1] < 0.3


def test_the_high_doses_that_fix_a_plateau_keep_full_weight():
    rng = np.random.default_rng(7)
    x = rng.choice([0.1, 0.3, 1, 3, 10, 30], 150)
    with pm.Model() as model:
        mean = pm.HalfNormal("top", 20) * x / (pm.HalfNormal("half", 10) + x)
        pm.Poisson("y", mean, observed=rng.poisson(8 * x / (2 + x)))
    robust = hpm.Model.from_pymc(model)
    mle = robust.fit("mle")
    assert abs(robust.fit().params["top"] - mle.params["top"]) < mle.se["top"]
