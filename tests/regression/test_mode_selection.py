"""Families with a link: masked clusters, wrong means, and invariance of the selected maximum."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats
from scipy.special import expit

import hellingerpm as hpm

DRAW_RESPONSES = {
    "normal": lambda rng, eta: eta + rng.standard_t(4, eta.size),
    "poisson": lambda rng, eta: 1.0 * rng.poisson(np.exp(eta)),
    "bernoulli": lambda rng, eta: 1.0 * (rng.random(eta.size) < expit(eta)),
    "gamma": lambda rng, eta: rng.gamma(5, np.exp(eta) / 5),
}


def fit_arrays(X, y, family, method="hellinger"):
    return hpm.Model.from_arrays(X, y, family).fit(method)


def compute_mse_ratio(cases, family, beta, bad_count):
    errors = [
        [
            np.sum((fit.params.coef.values - beta) ** 2)
            for fit in (
                fit_arrays(X, y, family),
                fit_arrays(X[bad_count:], y[bad_count:], family, "mle"),
            )
        ]
        for X, y in cases
    ]
    robust, clean = np.sum(errors, axis=0)
    return robust / clean


def simulate_wrong_mean(family, row_count, seed):
    """Return skewed, bimodal and heaped predictors, and responses whose predictor is curved."""
    rng = np.random.default_rng(seed)
    skewed, heaped = rng.lognormal(0, 0.8, (2, row_count))
    bimodal = 4 * (rng.random(row_count) < 0.3) + rng.normal(0, 0.4, row_count)
    X = np.c_[np.ones(row_count), skewed, bimodal, np.round(heaped)]
    return X, DRAW_RESPONSES[family](rng, 0.4 * np.log(skewed) + 0.1 * bimodal + 0.2 * heaped**0.5)


@pytest.mark.parametrize("location", [2, 3, 4])
@pytest.mark.parametrize(
    ("family", "beta", "bad_count"),
    [("poisson", [0.5, 0.5, -0.3], 40), ("bernoulli", [0, 2, -1], 20)],
)
def test_cluster_of_zeros_at_moderate_leverage_is_not_masked(family, beta, bad_count, location):
    rng, cases = np.random.default_rng(location), []
    for _ in range(25):
        X = np.c_[np.ones(400), rng.normal(size=(400, 2))]
        y = DRAW_RESPONSES[family](rng, X @ beta)
        X[:bad_count, 1], y[:bad_count] = rng.normal(location, 0.3, bad_count), 0
        cases.append((X, y))
    assert compute_mse_ratio(cases, family, beta, bad_count) < 2


@pytest.mark.parametrize("layout", ["both sides", "scattered", "shifted"])
def test_wrong_labels_at_high_leverage_need_not_form_one_tight_cluster(layout):
    rng, beta, cases = np.random.default_rng(0), [0, 2, -1], []
    for _ in range(15):
        X = np.c_[np.ones(400), rng.normal(size=(400, 2))]
        y = DRAW_RESPONSES["bernoulli"](rng, X @ beta)
        X[:20, 1] = {
            "both sides": rng.normal(5, 0.3, 20) * np.tile([-1, 1], 10),
            "scattered": rng.uniform(3, 9, 20),
            "shifted": rng.normal(4, 1, 20),
        }[layout]
        y[:20] = X[:20, 1] < 0
        cases.append((X, y))
    assert compute_mse_ratio(cases, "bernoulli", beta, 20) < 1.5


def test_long_tail_where_the_mean_is_wrong_is_not_a_cluster_of_outliers():
    for seed in range(5):
        rng = np.random.default_rng(seed)
        x = rng.lognormal(0, 0.8, 2000)
        y = DRAW_RESPONSES["poisson"](rng, 1 + 0.4 * np.log(x))
        assert fit_arrays(np.c_[np.ones(2000), x], y, "poisson").outliers.mean() < 0.005


@pytest.mark.parametrize("family", ["poisson", "gamma"])
@pytest.mark.parametrize("factor", [20, -1])
def test_response_outliers_do_not_cost_the_smaller_group_of_a_bimodal_predictor(family, factor):
    rng, cases = np.random.default_rng(0), []
    for _ in range(12):
        X = np.c_[np.ones(1000), 4 * (rng.random(1000) < 0.25) + rng.normal(0, 0.4, 1000)]
        y = DRAW_RESPONSES[family](rng, X @ [1, 0.3])
        y[:300] = np.round(factor * np.exp(X[:300] @ [1, 0.3]))
        cases.append((X, y))
    assert compute_mse_ratio(cases, family, [1, 0.3], 300) < 1.3


@pytest.mark.parametrize("row_count", [1000, 10_000])
def test_excess_zeros_are_outliers_and_not_overdispersion(row_count):
    rng = np.random.default_rng(1)
    X = np.c_[np.ones(row_count), rng.normal(size=row_count)]
    y = DRAW_RESPONSES["poisson"](rng, X @ [1.9, 0.4]) * (rng.random(row_count) > 0.35)
    fit = fit_arrays(X, y, "poisson")
    assert (abs(fit.params.coef - [1.9, 0.4]) < 3 * fit.se.coef).all()
    assert not fit.outliers[y > 0].mean() > 0.001


def test_ordinary_draw_in_a_small_level_of_a_skewed_family_is_kept():
    y = np.r_[stats.gamma.ppf((np.arange(80) + 0.5) / 80, 0.6), 0.02, 0.03, 0.04, 1.5]
    model = hpm.Model("y ~ level", {"level": ["a"] * 80 + ["b"] * 4, "y": y}, "gamma")
    fit = model.fit()
    assert not fit.outliers.any()
    assert_allclose(fit.params.coef, model.fit("mle").params.coef, atol=0.1)


@pytest.mark.parametrize("seed", range(3))
def test_overdispersed_two_way_table_loses_few_rows(seed):
    rng, (row, column) = np.random.default_rng(seed), np.divmod(np.arange(81), 9)
    effects = rng.normal(0, 0.8, 9)
    y = rng.poisson(np.exp(7 + effects[row] + effects[column]) * rng.gamma(4, 1 / 4, 81))
    fit = hpm.Model("y ~ C(a) + C(b)", {"a": row, "b": column, "y": y}, "poisson").fit()
    assert fit.outliers.sum() <= 3


def test_lone_remote_row_with_a_surprising_label_is_rejected():
    formula = "participation ~ tenancy + suppl_income + np.log(1 + income)"
    data = hpm.load_data("foodstamp")
    fit = hpm.Model(formula, data, "bernoulli").fit()
    assert data.income[fit.outliers.values].tolist() == [0]


@pytest.mark.parametrize("row_count", [40, 400, 6000])
@pytest.mark.parametrize("family", DRAW_RESPONSES)
class TestInvariance:
    """Each change moves the fitted predictor by under 0.01 standard errors."""

    def assert_same_fit(self, X, y, family, changed_design, to_original):
        fit, changed = (fit_arrays(design, y, family) for design in (X, changed_design))
        difference = to_original @ changed.params.coef.values - fit.params.coef.values
        assert (np.abs(difference) < 0.01 * fit.se.coef.values).all()

    def test_term_order(self, family, row_count):
        X, y = simulate_wrong_mean(family, row_count, 1)
        permutation = np.eye(4)[:, [2, 0, 3, 1]]
        self.assert_same_fit(X, y, family, X @ permutation, permutation)

    def test_reparameterization(self, family, row_count):
        X, y = simulate_wrong_mean(family, row_count, 2)
        matrix = np.array([[1, 5, -2, 0], [0, 2, 1, 0], [0, -1, 3, 0], [0, 0, 0, 10]])
        self.assert_same_fit(X, y, family, X @ matrix, matrix)

    def test_continuity_in_one_predictor(self, family, row_count):
        X, y = simulate_wrong_mean(family, row_count, 3)
        for row in range(3):
            moved = X.copy()
            moved[row, 1] += 1e-3 * X[:, 1].std()
            self.assert_same_fit(X, y, family, moved, np.eye(4))


def test_slight_overdispersion_is_continuous_in_the_data():
    rng = np.random.default_rng(0)
    x = rng.lognormal(0, 0.8, 20_000)
    y = rng.poisson(np.exp(1) * x**0.4)
    designs = (np.c_[np.ones(x.size), x + 1e-3 * (np.arange(x.size) == row)] for row in range(3))
    fits = [fit_arrays(X, y, "poisson") for X in designs]
    assert np.ptp([fit.params.coef.values[1] for fit in fits]) < 0.01 * fits[0].se.coef.values[1]
