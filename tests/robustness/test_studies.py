"""The robustness studies, against closed forms."""

import matplotlib.pyplot as plt
import numpy as np
import pymc as pm
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

import hellingerpm as hpm
from hellingerpm import robustness as rb

LINEAR_POPULATION = rb.Population(coef=[1, 2])
NO_PROGRESSBAR = {"progressbar": False}
SEEDED = {"random_seed": 1, **NO_PROGRESSBAR}


def fit_least_squares(X, y):
    return np.linalg.lstsq(X, y)[0]


def test_median_matches_closed_forms():
    efficiency = rb.asymptotic_variance("median", size=20_000).efficiency.sel(parameter="mu")
    assert_allclose(efficiency, 2 / np.pi, rtol=0.005)
    sensitivity = rb.gross_error_sensitivity([np.median, np.mean], **NO_PROGRESSBAR).sensitivity
    assert_allclose(sensitivity.values.ravel(), [(np.pi / 2) ** 0.5, np.inf], rtol=0.005)
    fractions = np.array([0, 0.1, 0.25, 0.4, 0.45])
    bias = rb.maximum_bias("median", contamination=fractions, **NO_PROGRESSBAR).bias.sel(
        parameter="mu"
    )
    assert_allclose(bias[0], stats.norm.ppf(1 / (2 * (1 - fractions))), atol=0.003)


def test_influence_functions_are_the_scaled_psi_functions():
    z = np.array([-5, -1, 0.5, 3])
    methods = {"mean": "mle", "median": np.median, "huber": ("huber", {"k": 1.5})}
    curves = rb.influence_function(methods, values=z).influence
    huber = z.clip(-1.5, 1.5) / (2 * stats.norm.cdf(1.5) - 1)
    expected = [z, np.sign(z) * (np.pi / 2) ** 0.5, huber]
    assert_allclose(curves.sel(parameter="mu"), expected, rtol=0.01)
    assert_allclose(
        curves.sel(estimator="mean", parameter="sigma"), (z**2 - 1) / 2, rtol=0.02, atol=0.01
    )
    line = rb.influence_function(fit_least_squares, LINEAR_POPULATION, 5 + z, x=[1, 2]).influence
    assert_allclose(line[0], [z, 2 * z], rtol=0.01)


def test_hellinger_is_efficient_and_redescending():
    assert_allclose(rb.asymptotic_variance("hellinger", size=20_000).efficiency, 1, atol=0.02)
    curve = rb.influence_function("hellinger", values=[1, 10]).influence.sel(parameter="mu")
    assert_allclose(curve[0], [1, 0], atol=0.01)


def test_asymptotic_variance_of_regressions():
    result = rb.asymptotic_variance(["mle", "mm"], rb.Population(coef=[1, 2], sigma=3), size=10_000)
    assert_allclose(result.cramer_rao, [9, 9, 4.5], rtol=1e-3)
    assert_allclose(result.efficiency.sel(parameter="coef[x1]"), [1, 0.95], atol=0.01)


def test_asymptotic_variance_of_counts():
    result = rb.asymptotic_variance(np.mean, rb.Population("poisson", mu=3), size=20_000)
    assert_allclose([result.variance.item(), result.cramer_rao.item()], 3, rtol=0.01)


def test_sensitivity_curve_of_a_users_data():
    y = np.array([1.0, 2, 4, 9])
    curves = rb.sensitivity_curve([np.mean, "median"], y, [0, 100]).influence.sel(parameter="mu")
    assert_allclose(curves, [[-4, 96], [-5, 5]])
    X = np.c_[np.ones(4), np.arange(4)]
    curve = rb.sensitivity_curve("mle", (X, y), [20], x=[1, 5]).influence
    change = fit_least_squares(np.vstack([X, [1, 5]]), np.r_[y, 20]) - fit_least_squares(X, y)
    assert_allclose(curve.values.ravel()[:2], 5 * change)


def test_maximum_bias_locates_discontinuity():
    def compute_skipped_mean(y):
        return y[np.abs(y) < 4.6].mean()

    result = rb.maximum_bias(compute_skipped_mean, contamination=0.2, **NO_PROGRESSBAR)
    assert_allclose([result.bias.item(), abs(result.response.item())], [0.92, 4.6], rtol=0.01)


def test_leverage_makes_hubers_bias_unbounded_but_not_that_of_mm():
    bias = rb.maximum_bias(["huber", "mm"], LINEAR_POPULATION, 0.1, size=90, **NO_PROGRESSBAR).bias
    assert np.isinf(bias.sel(estimator="huber", parameter="coef[x1]")).all()
    assert (bias.sel(estimator="mm") < 1.5).all()


def test_breakdown_of_locations():
    methods = ["mle", ("trimmed", {"trim": 0.2}), np.median]
    result = rb.breakdown_point(methods, size=20, **NO_PROGRESSBAR).sel(parameter="mu")
    assert_array_equal(result.breaks_at, [1, 5, 10])
    assert_allclose([*result.breakdown_point, result.upper_bound], [0, 0.2, 0.45, 0.45])
    large = rb.breakdown_point(np.median, np.arange(301.0), **NO_PROGRESSBAR)
    assert large.breaks_at.item() == 151


def test_tukey_with_least_squares_start_breaks_down():
    assert 0.25 < hpm.robustness.breakdown_point("tukey").breakdown_point[0, 0] < 0.4
    bias = hpm.robustness.maximum_bias("tukey", contamination=0.4, size=100).bias
    assert np.isinf(bias).all()


def test_scale_implosion_is_breakdown():
    def compute_spacing_quartile(y):
        return {"sigma": np.sort(np.diff(np.sort(y)))[4]}

    assert (
        rb.breakdown_point(compute_spacing_quartile, size=20, **NO_PROGRESSBAR).breaks_at.item()
        == 5
    )


def test_breakdown_of_regressions():
    result = rb.breakdown_point(
        ["mle", "l1", "hellinger"], LINEAR_POPULATION, size=16, **NO_PROGRESSBAR
    )
    assert result.upper_bound == rb.breakdown_bound(16, 2) == 7 / 16
    slope = result.breaks_at.sel(parameter="coef[x1]").values
    assert_array_equal(slope[:2], 1)
    assert 7 <= slope[2] <= 8


def test_contaminated_samples():
    sample = rb.contaminated_sample(20_000, 0.2, outliers=pm.Normal.dist(8, 2), random_seed=1)
    mixture = lambda y: 0.8 * stats.norm.cdf(y) + 0.2 * stats.norm.cdf(y, 8, 2)  # noqa: E731
    assert stats.kstest(sample.y, mixture).pvalue > 0.01
    rows = rb.contaminated_sample(
        200, 0.3, LINEAR_POPULATION, outliers=-90, leverage=9, exact=True, random_seed=1
    )
    assert rows.outlier.sum() == 60
    assert_array_equal(rows.outlier, (rows.x1 == 9) & (rows.y == -90))
    assert_allclose(hpm.Model("y ~ x1", rows).fit().params.coef, [1, 2], atol=0.3)


def test_simulated_bias_variance_and_efficiency():
    result = rb.simulate(
        [np.mean, np.median], None, 101, [0, 0.1], outliers=5, replications=1500, **SEEDED
    ).sel(parameter="mu")
    mean, clean = result.sel(estimator="mean"), result.sel(contamination=0)
    assert (abs(mean.bias - [0, 0.5]) < 3 * mean.bias_se).all()
    assert (abs(mean.variance - np.r_[1, 0.9 + 25 * 0.09] / 101) < 3 * mean.variance_se).all()
    assert (abs(clean.efficiency - [1, 2 / np.pi]) < 3 * clean.efficiency_se).all()
    assert_allclose(clean.efficiency_se / clean.efficiency, (2 / 1500) ** 0.5, rtol=0.15)


def test_least_squares_attains_cramer_rao_bound():
    result = rb.simulate(fit_least_squares, LINEAR_POPULATION, 10, replications=1500, **SEEDED)
    assert (abs(result.efficiency - 1) < 3 * result.efficiency_se).all()


def test_coverage():
    def compute_one_sigma_interval(y):
        return {"mu": y.mean() + np.r_[0, -1, 1] / y.size**0.5}

    methods = ["mle", compute_one_sigma_interval, np.median]
    result = rb.coverage(methods, size=8, prob=0.8, replications=400, **SEEDED).sel(parameter="mu")
    assert (abs(result.coverage[:2] - [0.8, 0.6827]) < 3 * result.coverage_se[:2]).all()
    assert_allclose(result.width[1], 2 / 8**0.5)
    assert np.isnan(result.coverage[2])


def test_misspecified_error_distribution():
    sources = {"laplace": stats.laplace(), "skewed": pm.Exponential.dist(1)}
    result = rb.wrong_family([np.mean, np.median], sources, size=400, replications=400, **SEEDED)
    result = result.sel(parameter="mu")
    assert_allclose(result.limit, [[0, 1], [0, np.log(2)]], atol=1e-3)
    assert (abs(result.variance - np.array([[2, 1], [1, 1]]) / 400) < 3 * result.variance_se).all()


def test_misspecified_population():
    true_populations = {"overdispersed": rb.Population("negative_binomial", mu=4, alpha=1)}
    assumed = rb.Population("poisson", mu=4)
    result = rb.wrong_family(
        "mle", true_populations, assumed, prob=0.95, replications=100, **SEEDED
    )
    assert_allclose(result.limit, 4, rtol=1e-3)
    expected = 2 * stats.norm.cdf(1.96 / 5**0.5) - 1
    assert abs(result.coverage.item() - expected) < 3 * result.coverage_se.item()


def test_failures_are_counted_and_data_is_copied():
    def fail_or_mutate(y):
        if y[0] > 0.5:
            raise ValueError("no")
        y[:] = 7.0
        return 7.0

    with pytest.warns(UserWarning, match="fail_or_mutate gave no estimate"):
        result = rb.simulate([fail_or_mutate, np.mean], size=5, replications=50, **SEEDED)
    assert_array_equal(result.failed, result.estimate.isnull().sum("replication")[:, 0])
    assert 0 < result.failed[0] < 50
    assert abs(result.bias[1]) < 0.3


@pytest.mark.parametrize(
    "study",
    [
        lambda m: rb.sensitivity_curve(m, values=[0, 1]),
        lambda m: rb.influence_function(m, values=[0, 1]),
        lambda m: rb.asymptotic_variance(m, size=500),
        lambda m: rb.gross_error_sensitivity(m, size=500),
        lambda m: rb.maximum_bias(m, contamination=[0, 0.1], size=50),
        lambda m: rb.breakdown_point(m, size=8),
        lambda m: rb.simulate(m, size=[5, 9], replications=5),
        lambda m: rb.coverage(m, replications=5),
        lambda m: rb.wrong_family(m, replications=5),
    ],
)
def test_study_plot_escapes_estimator_names(study):
    ax = plt.subplots()[1]
    assert rb.plot(study({"$^$": np.mean, "median": np.median}), ax=ax) is ax
    labels = [*ax.get_legend_handles_labels()[1], *(t.get_text() for t in ax.get_yticklabels())]
    assert {r"\$^\$", "median"} <= set(labels)


def test_plotted_values_match_result():
    curve = rb.sensitivity_curve("mle", LINEAR_POPULATION, [0, 9])
    line = rb.plot(curve).lines[0]
    assert_allclose(line.get_ydata(), curve.influence.sel(estimator="mle", parameter="coef[x1]"))
    sample = rb.contaminated_sample(30, 0.2, exact=True, random_seed=0)
    assert [len(line.get_xdata()) for line in rb.plot(sample).lines] == [24, 6]


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: rb.simulate("mean"), ValueError, "method must be one of"),
        (lambda: rb.simulate(("huber", {"c": 1})), TypeError, "no option 'c'"),
        (lambda: rb.simulate([]), ValueError, "empty"),
        (lambda: rb.simulate(["mle", "mle"]), ValueError, "same name"),
        (lambda: rb.simulate(lambda y: y), TypeError, "up to: mu, sigma"),
        (lambda: rb.simulate("mle", stats.norm()), TypeError, "population"),
        (lambda: rb.simulate("mle", contamination=1.5), ValueError, "contamination"),
        (lambda: rb.simulate("mle", size=10**9), ValueError, "size"),
        (lambda: rb.simulate("mle", leverage=3), ValueError, "leverage needs a regression"),
        (lambda: rb.simulate("mle", size=[9] * 9, replications=10**7), ValueError, "replications"),
        (lambda: rb.maximum_bias("mle", contamination=1e-6), ValueError, "less than a row"),
        (lambda: rb.sensitivity_curve("mle", LINEAR_POPULATION, x=[1]), ValueError, "x needs 2"),
        (lambda: rb.Population(sigma=-1), ValueError, "undefined"),
        (lambda: rb.Population("gamma", alpha=1), TypeError, "alpha, beta"),
        (lambda: rb.plot(3), TypeError, "result"),
    ],
)
def test_invalid_input_raises(call, error, message):
    with pytest.raises(error, match=message):
        call()
