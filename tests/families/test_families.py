"""Each family recovers its parameters under contamination, and matches SciPy on clean data."""

import numpy as np
import pymc as pm
import pytest
from numpy.testing import assert_allclose
from scipy import stats
from scipy.special import expit

import hellingerpm as hpm

# The family, SciPy's distribution, PyMC's parameters, and the outliers' value.
SAMPLES = [
    ("normal", stats.norm(3, 2), {"mu": 3, "sigma": 2}, 50),
    ("student_t", stats.t(5, 3, 2), {"mu": 3, "sigma": 2, "nu": 5}, 1e7),
    ("laplace", stats.laplace(3, 2), {"mu": 3, "b": 2}, 200),
    ("lognormal", stats.lognorm(0.5, scale=np.e), {"mu": 1, "sigma": 0.5}, 900),
    ("gamma", stats.gamma(3, scale=1e-6), {"alpha": 3, "beta": 1e6}, 1),
    ("weibull", stats.weibull_min(1.5, scale=2e5), {"alpha": 1.5, "beta": 2e5}, 1e8),
    ("exponential", stats.expon(scale=4), {"lam": 0.25}, 900),
    ("beta", stats.beta(2, 8), {"alpha": 2, "beta": 8}, 0.999),
    ("poisson", stats.poisson(2.5), {"mu": 2.5}, 60),
    ("negative_binomial", stats.nbinom(3, 0.2), {"mu": 12, "alpha": 3}, 900),
    ("binomial", stats.binom(30, 0.2), {"p": 0.2}, 30),
    (pm.Gumbel, stats.gumbel_r(1e3, 20), {"mu": 1e3, "beta": 20}, 1e4),
    (pm.SkewNormal, stats.skewnorm(3, 1, 2), {"alpha": 3, "mu": 1, "sigma": 2}, 60),
    (pm.BetaBinomial, stats.betabinom(30, 3, 20), {"alpha": 3, "beta": 20}, 30),
]


def assert_recovers_parameters(fit, truth):
    assert fit.converged and set(fit.params) == set(truth)
    for name, value in truth.items():
        assert (abs(fit.params[name] - value) < 3.5 * fit.se[name]).all(), name
        assert (fit.se[name] < 0.25 * np.max(np.abs(value))).all(), name


@pytest.mark.parametrize(
    ("family", "distribution", "truth", "outlier_value"), SAMPLES, ids=lambda v: str(v)[:12]
)
def test_sample_with_gross_outliers(family, distribution, truth, outlier_value):
    y = np.r_[np.full(300, outlier_value), distribution.rvs(1700, random_state=1)]
    trials = 30 if family in ("binomial", pm.BetaBinomial) else None
    fit = hpm.Model.from_sample(y, family, trials=trials).fit()
    assert_recovers_parameters(fit, truth)
    assert fit.outliers[:300].all() and fit.outliers[300:].mean() < 0.01
    draws = fit.bootstrap(200, random_seed=1).posterior
    for name in truth:
        # The standard deviation of 200 draws has a 5% error, and a shape's draws are skewed.
        assert_allclose(draws[name].std(), fit.se[name], rtol=0.3)


@pytest.mark.parametrize(
    ("family", "distribution", "fixed", "convert"),
    [
        ("gamma", stats.gamma(3), {"floc": 0}, lambda a, _, s: [a, 1 / s]),
        ("weibull", stats.weibull_min(1.5), {"floc": 0}, lambda a, _, s: [a, s]),
        ("beta", stats.beta(2, 8), {"floc": 0, "fscale": 1}, lambda a, b, *_: [a, b]),
        ("laplace", stats.laplace(), {}, lambda mu, b: [mu, b]),
        ("student_t", stats.t(4, 1), {}, lambda nu, mu, s: [mu, s, nu]),
    ],
)
def test_maximum_likelihood_agrees_with_scipy(family, distribution, fixed, convert):
    y = distribution.rvs(1001, random_state=2)
    params = hpm.Model.from_sample(y, family).fit("mle").params
    assert_allclose(params.to_dataarray(), convert(*distribution.dist.fit(y, **fixed)), rtol=1e-3)


@pytest.mark.parametrize("family", ["poisson", "gamma", "negative_binomial"])
def test_regression_with_an_offset_and_bad_leverage(family):
    rng = np.random.default_rng(3)
    x, exposure = rng.normal(size=600), rng.uniform(1, 9, 600)
    mean = exposure * np.exp(1 + x / 2) * (1 if family == "poisson" else rng.gamma(5, 0.2, 600))
    y = mean if family == "gamma" else rng.poisson(mean)
    x[:90] = rng.normal(6, 0.5, 90)
    model = hpm.Model("y ~ x", {"x": x, "y": y}, family, offset=np.log(exposure))
    fit = model.fit()
    assert (abs(fit.params.coef - [1, 0.5]) < 3.5 * fit.se.coef).all()
    assert (fit.se.coef < 0.04).all() and model.fit("mle").params.coef[1] < 0.2


@pytest.mark.parametrize("outlier_location", [3, 4, 8])
def test_logistic_regression_with_mislabeled_rows(outlier_location):
    rng = np.random.default_rng(4)
    x = rng.normal(size=1000)
    y = rng.random(1000) < expit(1.5 * x)
    x[:50], y[:50] = rng.normal(outlier_location, 0.3, 50), False
    model = hpm.Model("y ~ x", {"x": x, "y": y}, "bernoulli")
    fit = model.fit()
    assert abs(fit.params.coef[1] - 1.5) < 3 * fit.se.coef[1] < 0.45
    assert model.fit("mle").params.coef[1] < 0.8


def test_overdispersion_inflates_standard_errors_without_outliers():
    rng = np.random.default_rng(5)
    x = rng.normal(size=800)
    y = rng.poisson(np.exp(2.5 + x / 2) * rng.gamma(2, 0.5, 800))
    fit = hpm.Model("y ~ x", {"x": x, "y": y}, "poisson").fit()
    negative_binomial_fit = hpm.Model("y ~ x", {"x": x, "y": y}, "negative_binomial").fit("mle")
    assert fit.outliers.mean() < 0.01 and "vary" in fit.summary()
    assert_allclose(fit.se.coef, negative_binomial_fit.se.coef, rtol=0.3)


def test_saturated_counts_are_not_classified_as_overdispersion():
    rng = np.random.default_rng(0)
    x = np.sort(rng.normal(size=30_000))
    y = np.r_[rng.binomial(40, expit(x[:24_000] / 2)), np.full(6000, 40)]
    fit = hpm.Model("y ~ x", {"x": x, "y": y}, "binomial", trials=40).fit()
    assert_allclose(fit.params.coef, [0, 0.5], atol=0.02)


@pytest.mark.parametrize("family", ["bernoulli", "poisson"])
@pytest.mark.parametrize("terms", ["bs(x, df=6)", "poly(x, 4)"])
def test_nonlinear_terms_are_not_classified_as_bad_leverage(family, terms):
    rng = np.random.default_rng(8)
    x = rng.uniform(0, 10, 3000)
    eta = 1.5 * np.sin(x / 1.5)
    y = rng.poisson(np.exp(1 + eta)) if family == "poisson" else rng.binomial(1, expit(eta))
    model = hpm.Model(f"y ~ {terms}", {"x": x, "y": y}, family)
    fit, mle = model.fit(), model.fit("mle")
    assert (
        fit.outliers.mean() < 0.01 and (abs(fit.params.coef - mle.params.coef) < mle.se.coef).all()
    )


@pytest.mark.parametrize("family", ["normal", "poisson"])
def test_small_component_is_found(family):
    rng = np.random.default_rng(9)
    means = np.repeat([3, 25], [940, 60])
    y = rng.poisson(means) if family == "poisson" else rng.normal(means)
    fit = hpm.Model.from_sample(y, hpm.mixture(family, 2)).fit()
    assert (abs(fit.params.mu - [3, 25]) < 3.5 * fit.se.mu).all() and fit.outliers.sum() < 3


def test_zero_inflated_counts():
    rng = np.random.default_rng(6)
    y = np.r_[rng.poisson(7, 900) * (rng.random(900) < 0.7), np.full(100, 80)]
    assert_recovers_parameters(
        hpm.Model.from_sample(y, pm.ZeroInflatedPoisson).fit(), {"psi": 0.7, "mu": 7}
    )


def test_mixtures():
    rng = np.random.default_rng(7)
    in_second_component = rng.random(1500) < 0.7
    y = np.r_[rng.normal(6 * in_second_component, 1 + in_second_component / 2), np.full(100, 99)]
    truth = {"w": [0.3, 0.7], "mu": [0, 6], "sigma": [1, 1.5]}
    assert_recovers_parameters(hpm.Model.from_sample(y, hpm.mixture("normal", 2)).fit(), truth)
    y = np.r_[rng.poisson(2 + 10 * in_second_component), np.full(100, 99)]
    truth = {"w": [0.3, 0.7], "mu": [2, 12]}
    assert_recovers_parameters(hpm.Model.from_sample(y, hpm.mixture("poisson", 2)).fit(), truth)


@pytest.mark.parametrize(
    ("family", "method", "message"),
    [
        ("poisson", "mm", "needs family='normal'"),
        ("gauss", "mle", "family must be one of"),
        (pm.DiscreteUniform, "hellinger", "support that depends on its parameters"),
        (pm.Uniform, "mle", "no Fisher information"),
        (pm.Dirichlet, "hellinger", "not a univariate"),
    ],
)
def test_unsupported_family_and_method_raise(family, method, message):
    with pytest.raises(ValueError, match=message):
        hpm.Model.from_sample(np.arange(1, 20), family).fit(method)


@pytest.mark.parametrize("method", ["hellinger", "mle"])
def test_a_sample_with_no_events_gets_the_exact_interval(method):
    def compute_interval(y, family, name, **keywords):
        return hpm.Model.from_sample(y, family, **keywords).fit(method).interval(0.9)[name]

    exposure = np.arange(1.0, 21)
    rate = stats.gamma.ppf(0.95, 1) / exposure.sum()
    assert_allclose(
        compute_interval(np.zeros(20), "poisson", "mu", offset=np.log(exposure)), [0, rate]
    )
    assert_allclose(
        compute_interval(np.ones(20), "bernoulli", "p"), stats.binomtest(20, 20).proportion_ci(0.9)
    )
    assert_allclose(
        compute_interval(np.zeros(5), "binomial", "p", trials=3),
        stats.binomtest(0, 15).proportion_ci(0.9),
    )


@pytest.mark.parametrize("family", ["student_t", "laplace"])
def test_scale_of_a_heavy_tailed_sample_is_that_of_the_mle_on_average(family):
    rng, standardized_differences = np.random.default_rng(11), []
    for _ in range(40):
        y = rng.standard_t(4, 500) if family == "student_t" else rng.laplace(size=500)
        model = hpm.Model.from_sample(y, family)
        hellinger, mle = model.fit().table(), model.fit("mle").table()
        standardized_differences.append((hellinger[0, 1] - mle[0, 1]) / mle[1, 1])
    # A bias of 0.25 standard errors reduces coverage by less than one percentage point.
    assert abs(np.mean(standardized_differences)) < 0.25


def test_small_student_t_regressions_have_nondegenerate_scale():
    rng = np.random.default_rng(12)
    for _ in range(20):
        X = np.c_[np.ones(13), rng.normal(size=(13, 2))]
        y = X.sum(axis=1) + rng.standard_t(4, 13) + 30 * (np.arange(13) < 2)
        fit = hpm.Model.from_arrays(X, y, "student_t").fit()
        assert fit.converged and fit.params.sigma > 0.05


@pytest.mark.parametrize(
    ("family", "distribution", "truth"),
    [
        (pm.Uniform, stats.uniform(1e6, 3), {"lower": 1e6, "upper": 1e6 + 3}),
        (pm.Triangular, stats.triang(0.4, -1, 5), {"lower": -1, "upper": 4, "c": 1}),
        (pm.Pareto, stats.pareto(3, scale=2e-4), {"alpha": 3, "m": 2e-4}),
    ],
)
def test_support_bounds_are_estimated_despite_outliers(family, distribution, truth):
    inliers = distribution.ppf((np.arange(600) + 0.5) / 600)
    outliers = inliers.min() - np.linspace(3, 4, 200) * stats.iqr(inliers)
    fit = hpm.Model.from_sample(np.r_[inliers, outliers, 1e300], family).fit()
    assert fit.outliers[600:].all() and not fit.outliers[:600].any()
    for name, value in truth.items():
        scale = value if name == "alpha" else distribution.std()
        assert abs(fit.params[name] - value) < fit.se[name] < 0.2 * scale


@pytest.mark.parametrize(
    ("family", "predictor_count", "outlier_location", "outlier_count"),
    [("exponential", 2, 6, 75), ("poisson", 6, 5, 75), ("poisson", 3, 5, 150)],
)
def test_leverage_points_with_typical_responses_do_not_bias_the_slope(
    family, predictor_count, outlier_location, outlier_count
):
    rng = np.random.default_rng(13)
    for _ in range(8):
        X = np.c_[np.ones(500), rng.normal(size=(500, predictor_count))]
        mean = np.exp(1 + 0.4 * X[:, 1])
        y = rng.poisson(mean) if family == "poisson" else rng.exponential(mean)
        X[:outlier_count, 1] = rng.normal(outlier_location, 0.3, outlier_count)
        fit = hpm.Model.from_arrays(X, y, family).fit()
        assert abs(fit.params.coef[1] - 0.4) < 3.5 * fit.se.coef[1]
