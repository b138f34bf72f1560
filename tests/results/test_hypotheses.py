"""Wald tests, against closed forms, the intervals and simulation."""

import numpy as np
import pytest
from scipy import stats

from hellingerpm import Model


@pytest.fixture
def fit(table):
    return Model("y ~ x*g + np.log(z)", table).fit()


def test_known_noise_gives_the_difference_of_sums_of_squares(table):
    fits = [
        Model(formula, table[4:], sigma=0.5).fit("mle")
        for formula in ("y ~ x + g + z + k", "y ~ x + g")
    ]
    squares = np.diff([float((fit.residuals**2).sum()) / 0.25 for fit in fits]).item()
    test = fits[0].wald_test("z = k = 0")
    assert test.df == 2 and 2 * test.statistic == pytest.approx(squares)
    assert test.p_value == pytest.approx(stats.chi2.sf(squares, 2))


@pytest.mark.parametrize("method", ["hellinger", "mle", "mm"])
def test_p_value_at_an_interval_endpoint_equals_the_level(table, method):
    fit = Model("y ~ x + g", table).fit(method)
    bounds = fit.interval(0.9)
    for name, endpoints in (("x", bounds["coef"].sel(term="x")), ("sigma", bounds["sigma"])):
        for endpoint in endpoints.values:
            assert fit.wald_test({name: endpoint}).p_value == pytest.approx(0.1)


def test_text_and_matrices_agree(fit):
    assert fit.params["term"].values.tolist()[4:] == ["np.log(z)", "x:g[T.b]", "x:g[T.c]"]
    matrix = np.array([[0, 0, 0, 0, 1, 0, 1], [0, 0.5, -2, 0, 0, 0, 0]])
    estimate, cov = matrix @ fit.params["coef"].values - [0, -5e-1], fit.cov.values[:7, :7]
    expected = estimate @ np.linalg.solve(matrix @ cov @ matrix.T, estimate) / 2
    for arguments in (
        ["np.log(z) = -x:g[T.c], x/2 - 2*g[T.b] == -5e-1"],
        [["`np.log(z)` + coef[x:g[T.c]]", "x + 1 = 4*g[T.b]"]],
        [matrix, [0, -0.5]],
        [(np.c_[matrix, [0, 0]], [0, -0.5])],
    ):
        assert fit.wald_test(*arguments).statistic == pytest.approx(expected)


def test_a_factor_expands_to_its_levels_and_redundant_constraints_count_once(fit):
    expected = fit.wald_test("x:g[T.b], x:g[T.c]")
    for text in ("x:g", "x:g[T.b] = x:g[T.c], x:g = 0"):
        test = fit.wald_test(text)
        assert test.df == 2 and test.statistic == pytest.approx(expected.statistic)
    assert fit.wald_test("g").p_value < 1e-10
    assert "F(2, " in repr(expected) and "<table>" in expected._repr_html_()


def test_samples_and_bootstrapped_covariances(table):
    fit = Model.from_sample(table.x).fit("median")
    score = ((fit.params["mu"] - 0.3) / fit.se["mu"]).item()
    assert fit.wald_test("mu = 0.3").statistic == pytest.approx(score**2)


def test_type_one_error_rate_is_nominal_with_outliers():
    rng, p_values = np.random.default_rng(8), []
    for _ in range(600):
        X = np.c_[np.ones(100), rng.normal(size=(100, 3))]
        y = X @ [1, 2, 2, 0] + rng.normal(size=100) + 20 * (np.arange(100) < 10)
        p_values.append(Model.from_arrays(X, y).fit().wald_test("x1 = x2, x3 = 0").p_value)
    # Three standard errors of the simulation.
    assert np.mean(np.less(p_values, 0.05)) == pytest.approx(0.05, abs=0.027)


@pytest.mark.parametrize(
    ("hypothesis", "message"),
    [
        ("height = 0", "names 'height'"),
        ("x * sigma = 1", "linear equations"),
        ("x = 1, x = 2", "contradict"),
        ("x = x", "involve a parameter"),
        ("sigma = 0", "not inside its range"),
        ([1, 0], "7 or 8 columns"),
    ],
)
def test_a_bad_hypothesis_names_the_cause(fit, hypothesis, message):
    with pytest.raises(ValueError, match=message):
        fit.wald_test(hypothesis)


def test_an_exact_fit_cannot_be_tested(table):
    with pytest.raises(ValueError, match="no sampling error"):
        Model("y ~ x", table.assign(y=2 * table.x)).fit().wald_test("x = 2")


def test_a_multivariate_mean_is_tested_by_hotellings_statistic(table):
    rows = table[["x", "z"]]
    test, difference = (
        Model.from_sample(rows, "mvnormal").fit("mle").wald_test("mu[x] = 0, mu[z] = 2"),
        rows.mean() - [0, 2],
    )
    # The two conventions for a covariance's divisor differ by 1 in 80.
    assert 2 * test.statistic == pytest.approx(
        80 * difference @ np.linalg.solve(rows.cov(), difference), rel=0.015
    )


@pytest.mark.parametrize(("family", "method"), [("normal", "mm"), ("gamma", "mle")])
def test_type_one_error_rate_is_bounded_for_many_small_levels(family, method):
    rng, g = np.random.default_rng(3), np.repeat(np.arange(12), 8)
    models = [Model("y ~ C(g)", {"g": g, "y": rng.gamma(50, size=96)}, family) for _ in range(100)]
    # Three Monte Carlo errors above twice the nominal rate.
    assert np.mean([m.fit(method).wald_test("C(g)").p_value < 0.05 for m in models]) < 0.19
