"""Degenerate and extreme data with known expected results."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import optimize, stats

import hellingerpm as hpm

pytestmark = pytest.mark.filterwarnings("error")


def make_normal_scores(n):
    return stats.norm.ppf((np.arange(n) + 0.5) / n)


def make_noise(n):
    return np.random.default_rng(0).permutation(make_normal_scores(n))


def get_outlier_indices(fit):
    return np.flatnonzero(fit.outliers).tolist()


@pytest.fixture(params=["formula", "arrays"])
def build_line_model(request):
    if request.param == "formula":
        return lambda x, y, **keywords: hpm.Model("y ~ x", {"x": x, "y": y}, **keywords)
    return lambda x, y, **keywords: hpm.Model.from_arrays(np.c_[np.ones(len(x)), x], y, **keywords)


@pytest.fixture(
    params=[{}, {"density": "pointwise"}, {"method": "mm"}], ids=["pooled", "pointwise", "mm"]
)
def fit_options(request):
    return request.param


def test_exact_fit(build_line_model, fit_options):
    x = np.arange(21.0)
    y = 3 - 0.5 * x
    y[[4, 17]] = 90
    model = build_line_model(x, y)
    fit = model.fit(**fit_options)
    assert_allclose(fit.params.coef, [3, -0.5], rtol=1e-12)
    assert fit.params.sigma == 0 and get_outlier_indices(fit) == [4, 17]
    assert "exact fit" in fit.summary()
    with pytest.raises(ValueError, match="exact fit"):
        model.sample()


@pytest.mark.parametrize("method", ["hellinger", "mm", "mle"])
def test_constant_response(build_line_model, method):
    fit = build_line_model(np.arange(12.0), np.full(12, 7.25)).fit(method)
    assert fit.params.coef.values.tolist() == [7.25, 0] and fit.params.sigma == 0
    assert not fit.se.coef.any() and not fit.residuals.any() and "R²" not in fit.summary()


@pytest.mark.parametrize("family", ["normal", "laplace", "student_t"])
def test_zero_mad(family):
    fit = hpm.Model.from_sample(np.r_[np.full(16, 5.0), 4, 4, 6, 9], family=family).fit()
    assert fit.converged and abs(fit.params.mu - 5) < 1e-12


@pytest.mark.parametrize("tied", [600, 818, 960])
def test_large_minority_of_ties(tied):
    fit = hpm.Model.from_sample(np.r_[make_normal_scores(1000), np.zeros(tied)]).fit()
    assert abs(fit.params.mu) < 0.01 and fit.params.sigma > 0.01 and np.isfinite(fit.se.mu)


def test_coarse_rounding(build_line_model, fit_options):
    x = make_normal_scores(400)
    fit = build_line_model(x, np.round(0.2 * x + 0.5 * make_noise(400))).fit(**fit_options)
    assert abs(fit.params.coef[1] - 0.2) < 0.06 and len(get_outlier_indices(fit)) <= 4


@pytest.mark.parametrize("family", ["laplace", "student_t"])
def test_coarse_rounding_with_peaked_density(family):
    x = make_normal_scores(2000)
    y = np.round(0.3 * x + stats.laplace.ppf(stats.norm.cdf(make_noise(2000)), scale=0.6))
    fit = hpm.Model("y ~ x", {"x": x, "y": y}, family=family).fit()
    assert abs(fit.params.coef[1] - 0.3) < 3 * fit.se.coef[1] < 0.08
    assert_allclose(fit.fitted + fit.residuals, y, atol=1e-12)


@pytest.mark.parametrize("family", ["gamma", "lognormal", "weibull"])
@pytest.mark.parametrize("formula", ["y ~ 1", "y ~ x"])
def test_positive_responses_in_whole_days(family, formula):
    x = make_normal_scores(400)
    y = np.ceil(stats.gamma.ppf(stats.norm.cdf(make_noise(400)), 4, scale=np.exp(0.2 * x) / 4))
    fit = hpm.Model(formula, {"x": x, "y": y}, family=family).fit()
    make_distribution = {
        "gamma": lambda shape, location: stats.gamma(shape, scale=location / shape),
        "lognormal": lambda shape, location: stats.lognorm(shape, scale=location),
        "weibull": lambda shape, location: stats.weibull_min(shape, scale=location),
    }[family]

    def compute_grouped_deviance(theta):
        cdf = make_distribution(np.exp(theta[0]), np.exp(np.polyval(theta[:0:-1], x))).cdf
        return -np.log(cdf(y + 0.5) - cdf(y - 0.5) * (y > 1)).sum()

    initial = np.zeros(1 + fit.params.coef.size)
    expected = optimize.minimize(compute_grouped_deviance, initial, method="Nelder-Mead").x[1:]
    assert len(get_outlier_indices(fit)) <= 4
    assert (abs(fit.params.coef - expected) < 0.5 * fit.se.coef).all()


# At a factor of 30, a Weibull of shape 0.44 fits all rows with an affinity of 0.92: no outliers.
@pytest.mark.parametrize(
    ("family", "factor"),
    [("exponential", 30), ("gamma", 30), ("exponential", 1e4), ("gamma", 1e4), ("weibull", 1e4)],
)
def test_one_third_contamination_of_positive_values(family, factor):
    y = stats.expon.ppf(stats.norm.cdf(make_noise(600)))
    y[:200] = (y[:200] + 1) * factor
    model = hpm.Model("y ~ x", {"x": make_normal_scores(600)[::-1] % 0.1, "y": y}, family=family)
    fit = model.fit()
    assert abs(fit.fitted.mean() - 1) < 0.15 and get_outlier_indices(fit) == list(range(200))
    assert model.fit("mle").converged


@pytest.mark.parametrize("method", ["hellinger", "mm", "mle"])
def test_timestamps(build_line_model, method):
    k = np.arange(50.0)
    fit = build_line_model(1.8e12 + 6e4 * k, 10 + 0.5 * k + 0.1 * make_noise(50)).fit(method)
    assert_allclose(fit.params.coef[1], 0.5 / 6e4, rtol=5e-3)
    assert_allclose(fit.se.coef[1], 0.1 / (6e4 * k.std() * 50**0.5), rtol=0.3)


@pytest.mark.parametrize("unit", [1e-12, 1e-3, 1e12])
def test_units(build_line_model, fit_options, unit):
    x = np.arange(40.0)
    y = 1 + 2 * x + make_noise(40) + 60 * (x < 4)
    unscaled, scaled = (build_line_model(x * u, y * u).fit(**fit_options) for u in (1, unit))
    assert_allclose(scaled.params.coef, unscaled.params.coef * [unit, 1], rtol=1e-5)
    assert_allclose(scaled.se.coef, unscaled.se.coef * [unit, 1], rtol=1e-4)
    assert get_outlier_indices(scaled) == [0, 1, 2, 3]


@pytest.mark.parametrize("fill", [9.97e36, 1e300, -1e300])
def test_fill_value(build_line_model, fit_options, fill):
    x = np.arange(40.0)
    y = 1 + 2 * x + make_noise(40)
    reference_fit = build_line_model(np.delete(x, 7), np.delete(y, 7)).fit(**fit_options)
    y[7] = fill
    fit = build_line_model(x, y).fit(**fit_options)
    assert get_outlier_indices(fit) == [7]
    assert (abs(fit.params.coef - reference_fit.params.coef) < 0.1 * reference_fit.se.coef).all()
    assert_allclose(fit.se.coef, reference_fit.se.coef, rtol=0.1)
    assert np.isfinite(fit.bootstrap(50, random_seed=1).posterior.coef).all()


@pytest.mark.parametrize("family", ["gamma", "poisson", "student_t", "negative_binomial"])
@pytest.mark.parametrize("column", ["x", "y"])
def test_fill_value_in_other_families(family, column):
    x = make_normal_scores(200)
    data = pd.DataFrame(
        {"x": x, "y": stats.poisson.ppf(stats.norm.cdf(make_noise(200)), np.exp(3 + x / 2))}
    )
    reference_fit = hpm.Model("y ~ x", data.drop(7), family=family).fit()
    data.loc[7, column] = 1e300
    fit = hpm.Model("y ~ x", data, family=family).fit()
    assert 7 in get_outlier_indices(fit) and np.isfinite(fit.se.coef).all()
    assert (abs(fit.params.coef - reference_fit.params.coef) < 0.2 * reference_fit.se.coef).all()


@pytest.mark.parametrize("sizes", [[40, 40, 4, 4, 4, 4], [40, 43, 4, 4, 4, 1]])
def test_rare_levels(fit_options, sizes):
    group = np.repeat(np.arange(6), sizes)
    y = 10 * group + 0.1 * make_noise(96)
    fit = hpm.Model("y ~ g", {"g": pd.Categorical(group), "y": y}).fit(**fit_options)
    means = np.bincount(group, y) / sizes
    assert_allclose(fit.params.coef, np.r_[means[0], means[1:] - means[0]], atol=0.05)
    assert all(not fit.outliers[group == level].all() for level in range(6))
    assert ((fit.se.coef > 0.005) & (fit.se.coef < 0.2)).all()


@pytest.mark.parametrize("family", ["poisson", "gamma"])
def test_rare_levels_in_other_families(family):
    group = np.repeat(np.arange(6), [40, 43, 4, 4, 4, 1])
    y = stats.poisson.ppf(stats.norm.cdf(make_noise(96)), np.exp(3 + group))
    fit = hpm.Model("y ~ C(g)", {"g": group, "y": y}, family=family).fit()
    assert_allclose(fit.params.coef, [3, 1, 2, 3, 4, 5], atol=0.15)


def test_zero_weights(build_line_model, fit_options):
    x = np.arange(50.0)
    weights = x % 5 < 2
    y = np.where(weights, x, 100 - x) + 0.1 * make_noise(50)
    fit, subset_fit = (
        build_line_model(x, y, freq_weights=weights).fit(**fit_options),
        build_line_model(x[weights], y[weights]).fit(**fit_options),
    )
    assert_allclose(fit.params.coef, subset_fit.params.coef, rtol=1e-9)
    assert abs(fit.params.coef[1] - 1) < 0.005


@pytest.mark.parametrize(
    ("column", "values"), [("duplicate", make_normal_scores(30)), ("constant", np.full(30, 2.0))]
)
def test_collinear_column_is_named(column, values):
    with pytest.raises(ValueError, match=column):
        hpm.Model(
            f"y ~ x + {column}", {"x": make_normal_scores(30), column: values, "y": make_noise(30)}
        )


def test_leverage_cluster(build_line_model, fit_options):
    x = np.r_[np.linspace(0, 5, 40), np.full(8, 30.0)]
    fit = build_line_model(x, np.r_[1 + 2 * x[:40] + 0.2 * make_noise(40), np.zeros(8)]).fit(
        **fit_options
    )
    assert_allclose(fit.params.coef, [1, 2], atol=0.15)
    assert get_outlier_indices(fit) == list(range(40, 48))


def test_skewed_sample():
    y = np.r_[stats.gamma.ppf((np.arange(99) + 0.5) / 99, 3, scale=2), 1e4]
    fit = hpm.Model.from_sample(y, family="gamma").fit()
    assert_allclose([fit.params.alpha, 1 / fit.params.beta], [3, 2], rtol=0.08)
    assert get_outlier_indices(fit) == [99]


@pytest.mark.parametrize("formula", ["y ~ 1", "y ~ x"])
@pytest.mark.parametrize(
    ("family", "value"),
    [("gamma", 0), ("gamma", -1), ("lognormal", 0), ("weibull", -1), ("poisson", 2.5)],
)
def test_outside_the_support(formula, family, value):
    y = stats.poisson.ppf((np.arange(60) + 0.5) / 60, 9)
    y[11] = value
    model = hpm.Model(formula, {"x": make_noise(60), "y": y}, family=family)
    assert (
        get_outlier_indices(model.fit()) == [11] and np.isfinite(model.fit().interval().coef).all()
    )
    with pytest.raises(ValueError, match="row 11"):
        model.fit("mle")
    y[:40] = value
    with pytest.raises(ValueError, match="Most of the data are outside the support"):
        hpm.Model(formula, {"x": make_noise(60), "y": y}, family=family)


def test_two_populations():
    fit = hpm.Model.from_sample(np.r_[make_normal_scores(60), 10 + make_normal_scores(40)]).fit()
    assert_allclose([fit.params.mu, fit.params.sigma], [0, 1], atol=0.05)
    assert (
        "rival" in fit.summary() and abs(fit.solution.find_secondary_mode().values[0] - 10) < 0.05
    )


@pytest.mark.parametrize("kind", ["pairs", "bayesian"])
def test_bootstrap_covers_both_modes(kind):
    x = make_noise(100)
    y = np.r_[x[:52] + 0.1 * make_normal_scores(52), 10 - x[52:] + 0.1 * make_normal_scores(48)]
    draws = hpm.Model("y ~ x", {"x": x, "y": y}).fit().bootstrap(300, kind, 1).posterior
    # A resample has more rows of the smaller line with probability about 0.35.
    assert 0.2 < (draws.coef[..., 1] < 0).mean() < 0.5


@pytest.mark.parametrize("method", ["hellinger", "mle"])
def test_complete_separation_does_not_converge(method):
    model = hpm.Model(
        "y ~ x", {"x": make_normal_scores(40), "y": make_normal_scores(40) > 0}, family="bernoulli"
    )
    with pytest.warns(hpm.ConvergenceWarning, match="infinite"):
        fit = model.fit(method)
    assert not fit.converged and np.isnan(fit.se.coef).all()


def test_separated_classes_have_a_posterior():
    model = hpm.Model(
        "y ~ x", {"x": make_normal_scores(40), "y": make_normal_scores(40) > 0}, family="bernoulli"
    )
    slope = model.sample(300, 2, random_seed=1).posterior.coef[..., 1]
    assert (slope > 1).mean() > 0.99 and slope.median() < 50


@pytest.mark.parametrize("method", ["hellinger", "mle"])
def test_quasi_separation_leaves_other_coefficients_valid(method):
    group = np.repeat(list("abc"), 20)
    y = np.where(group == "c", 0, stats.poisson.ppf(stats.norm.cdf(make_noise(60)), 4))
    model = hpm.Model("y ~ 0 + g", {"g": group, "y": y}, family="poisson")
    fit = model.fit(method)
    assert_allclose(np.exp(fit.params.coef), y.reshape(3, 20).mean(axis=1), atol=0.05)
    assert fit.se.coef[2] > 100 and "infinite" in fit.summary()


def test_unconverged_fit_has_no_intervals():
    model = hpm.Model("log_light ~ log_Te", hpm.load_data("stars"))
    with pytest.warns(hpm.ConvergenceWarning):
        fit = model.fit(max_iter=1)
    assert "DID NOT CONVERGE" in fit.summary() and np.isnan(fit.interval().coef).all()
    with pytest.raises(ValueError, match="did not converge"):
        fit.bootstrap()


@pytest.mark.parametrize(
    ("family", "method"), [("normal", "hellinger"), ("normal", "mm"), ("gamma", "hellinger")]
)
@pytest.mark.parametrize("replicates", [2, 3])
def test_outlier_among_replicates_is_identified(family, method, replicates):
    rng, group = np.random.default_rng(0), np.repeat(np.arange(8), replicates)
    for row in range(group.size):
        y = rng.normal(10 + group)
        y[row] *= 100
        fit = hpm.Model("y ~ C(g)", {"g": group, "y": y}, family).fit(method)
        assert fit.outliers[row] and fit.fitted.max() < 25


@pytest.mark.parametrize("y", [[10, 10, 10, 10, 10, 9, 11, 11], [9.9, 9.9, 9.9, 10, 10]])
def test_small_rounded_sample_is_not_an_exact_fit(y):
    fit = hpm.Model.from_sample(y).fit()
    assert not fit.outliers.any() and abs(fit.params.mu - np.mean(y)) < 0.2 * fit.se.mu


@pytest.mark.parametrize("y", [[5, 5, 5, 100, 100], [0, 0, 0, 100]])
def test_gap_to_outlier_is_not_a_rounding_step(y):
    assert hpm.Model.from_sample(y).fit().params.mu == pytest.approx(y[0])


def test_huge_frequencies_do_not_shrink_the_scale():
    x = make_normal_scores(40)
    fit = hpm.Model(
        "y ~ x", {"x": x, "y": x + make_noise(40)}, freq_weights=np.full(40, 10**5)
    ).fit()
    assert not fit.outliers.any() and fit.params.sigma == pytest.approx(1, abs=0.1)


@pytest.mark.parametrize("method", ["hellinger", "mm", "lts", "lms"])
@pytest.mark.parametrize("fill", [1e18, -1e300])
def test_fill_value_in_the_reference_level(method, fill):
    group = np.repeat(range(3), 20)
    y = np.r_[fill, (10 * group + make_noise(60))[1:]]
    fit = hpm.Model("y ~ C(g)", {"g": group, "y": y}).fit(method)
    assert fit.outliers[0] and abs(fit.fitted - 10 * group).max() < 3
