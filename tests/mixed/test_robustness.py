"""The Hellinger fit under bad rows, bad groups and awkward data."""

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit
from support.mixed import compute_distance, simulate_groups

import hellingerpm as hpm

FORMULA = "y ~ x + (1 | g)"


def simulate_contamination(family):
    """Return data with three shifted groups and 24 bad rows, the keywords, and the two masks."""
    data, rng = simulate_groups(1, sd=1.0 if family == "normal" else 0.4), np.random.default_rng(2)
    is_shifted, is_bad = (data.g < 3).to_numpy(), data.index % 10 == 7
    if family == "normal":
        data["y"] += 9 * is_shifted + 8 * is_bad
    elif family == "poisson":
        counts = rng.poisson(np.exp(data.eta + 1 + 3 * is_shifted))
        data["y"] = np.where(is_bad, 6 * counts + 20, counts)
    else:
        successes = rng.binomial(40, expit(data.eta - 3 * is_shifted))
        data["y"] = np.where(is_bad, 40 * is_shifted, successes)
    keywords = {"family": family} | ({"trials": 40} if family == "binomial" else {})
    return data, keywords, is_shifted, is_bad


@pytest.mark.parametrize("family", ["normal", "poisson", "binomial"])
def test_bad_rows_and_groups_are_rejected_separately(family):
    data, keywords, is_shifted, is_bad = simulate_contamination(family)
    fit = hpm.Model(FORMULA, data, **keywords).fit()
    assert np.flatnonzero(fit.group_weights["g"] < 0.1).tolist() == [0, 1, 2]
    assert fit.outliers[is_bad].all() and fit.outliers[~is_bad].sum() <= 1
    assert "Rejected groups of g: 3" in fit.summary()
    # The rows of a rejected group still inform the slope.
    within = hpm.Model("y ~ x + C(g)", data[~is_bad], **keywords).fit("mle")
    assert abs(fit.params["coef"][1] - within.params["coef"][1]) < 0.5 * within.se["coef"][1]
    clean = hpm.Model(FORMULA, data[~is_bad & ~is_shifted], **keywords).fit("mle")
    differences = (fit.table()[0] - clean.table()[0]) / clean.table()[1]
    assert np.abs(differences[[0, -1]]).max() < 0.5


def test_group_with_an_outlying_slope_is_rejected_and_not_shrunk():
    data = simulate_groups(2, slope_sd=0.4)
    data["y"] += 8 * data.x * (data.g == 5)
    fit = hpm.Model("y ~ x + (x | g)", data).fit()
    assert np.flatnonzero(fit.group_weights["g"] < 0.1).tolist() == [5]
    own = np.polyfit(data.x[data.g == 5], data.y[data.g == 5], 1)[::-1]
    np.testing.assert_allclose(fit.params["coef"].values + fit.group_effects["g"][5], own, 1e-3)


@pytest.mark.parametrize("family", ["normal", "poisson"])
def test_cluster_of_bad_leverage_points_is_rejected(family):
    data = simulate_groups(3, sd=0.5)
    if family == "poisson":
        data["y"] = np.random.default_rng(4).poisson(np.exp(data.eta))
    is_bad = data.index % 10 == 3
    data.loc[is_bad, "x"] = 12 + data.x[is_bad] / 10
    fit = hpm.Model(FORMULA, data, family).fit()
    assert fit.outliers[is_bad].all()
    assert compute_distance(fit, hpm.Model(FORMULA, data[~is_bad], family).fit("mle")) < 0.7


def test_bad_row_of_a_pair_is_rejected_alone():
    data = simulate_groups(4, group_count=60, size=2)
    data.loc[[0, 11, 20], "y"] += 15
    assert np.flatnonzero(hpm.Model(FORMULA, data).fit().outliers).tolist() == [0, 11, 20]


@pytest.mark.parametrize("value", [1e4, 9.97e36, 1e300])
@pytest.mark.parametrize("rows", [[5], list(range(8))], ids=["row", "group"])
def test_fill_values_give_the_fit_without_them(value, rows):
    data = simulate_groups(5)
    expected = hpm.Model(FORMULA, data.drop(rows)).fit()
    data.loc[rows, "y"] = value
    fit = hpm.Model(FORMULA, data).fit()
    assert fit.outliers[rows].all() and compute_distance(fit, expected) < 0.05
    assert (fit.group_weights["g"][0] < 0.1) == (len(rows) == 8)


def test_fill_value_in_the_predictor_of_a_random_slope_is_rejected():
    data, formula = simulate_groups(14, slope_sd=0.5), "y ~ x + (x | g)"
    expected = hpm.Model(formula, data.drop(3)).fit()
    data.loc[3, "x"] = 9.97e36
    fit = hpm.Model(formula, data).fit()
    assert fit.outliers[3] and compute_distance(fit, expected) < 0.05


@pytest.mark.parametrize("method", ["mle", "hellinger"])
def test_separated_responses_are_not_a_result(method):
    data = simulate_groups(16, group_count=10).assign(y=lambda table: 1 * (table.x > 0))
    with pytest.warns(hpm.ConvergenceWarning, match="separate the responses"):
        assert not hpm.Model(FORMULA, data, "bernoulli").fit(method).converged


def test_constant_response_gives_a_result():
    fit = hpm.Model(FORMULA, simulate_groups(15).assign(y=7.25)).fit()
    assert fit.converged and "exactly" in fit.summary()
    np.testing.assert_allclose(fit.table()[0], [7.25, 0, 0, 0], atol=1e-4)


def test_bad_level_of_a_crossed_factor_leaves_the_other_factor_alone():
    data = simulate_groups(6, size=20).assign(h=lambda table: table.index % 20)
    data["y"] += np.random.default_rng(7).normal(size=20)[data.h] + 12 * (data.h == 4)
    fit = hpm.Model("y ~ x + (1 | g) + (1 | h)", data).fit()
    assert np.flatnonzero(fit.group_weights["h"] < 0.1).tolist() == [4]
    assert fit.group_weights["g"].min() > 0.5 and fit.outliers.sum() <= 2


def test_fit_is_equivariant_and_ignores_the_order_of_rows():
    data = simulate_contamination("normal")[0]
    fit = hpm.Model("y ~ x + (x | g)", data).fit()
    moved = data.assign(y=1e-9 * data.y, x=1.8e12 + 6e4 * data.x).sample(frac=1, random_state=0)
    other = hpm.Model("y ~ x + (x | g)", moved).fit()
    assert other.params["coef"][1] * 6e13 == pytest.approx(fit.params["coef"][1].item(), rel=1e-3)
    np.testing.assert_allclose(other.fitted.sortby("obs") * 1e9, fit.fitted, atol=5e-3)


def test_frequency_weights_equal_repeated_rows():
    data = simulate_groups(7).assign(n=lambda table: 1 + table.index % 3)
    repeated = hpm.Model(FORMULA, data.loc[data.index.repeat(data.n)])
    for method in ("mle", "hellinger"):
        fit = hpm.Model(FORMULA, data, freq_weights="n").fit(method)
        np.testing.assert_allclose(fit.table(), repeated.fit(method).table(), rtol=5e-3)


def test_coarsely_rounded_responses_are_not_rejected():
    data = simulate_groups(8)
    fit = hpm.Model(FORMULA, data.assign(y=(data.y / 2.5).round())).fit()
    assert fit.outliers.mean() < 0.01 and abs(fit.params["coef"][1] - 0.2) < 0.06


def test_overdispersed_counts_are_kept_and_widen_the_errors():
    data, rng = simulate_groups(12, group_count=20, size=10, sd=0.6), np.random.default_rng(13)
    data["y"] = rng.poisson(np.exp(2 * data.eta + 2 + rng.normal(0, 0.5, 200)))
    model = hpm.Model(FORMULA, data, "poisson")
    fit = model.fit()
    assert fit.outliers.mean() < 0.03 and "times as much as the family" in fit.summary()
    assert fit.se["coef"][1] > 3 * model.fit("mle").se["coef"][1]


def test_zero_variance_is_a_result():
    data = simulate_groups(9, sd=0.0)
    data["y"] -= data.groupby("g").y.transform("mean")
    for method in ("mle", "hellinger"):
        fit = hpm.Model("y ~ (1 | g)", data).fit(method)
        assert fit.converged and fit.params["group_sd"].item() == 0
        assert np.isfinite(fit.table()).all() and "is zero" in fit.summary()


def test_rows_without_noise_give_a_result():
    data = pd.DataFrame({"g": np.repeat(np.arange(10), 4), "x": np.tile(np.arange(4.0), 10)})
    data["y"] = np.sin(data.g) + 2 * data.x
    fit = hpm.Model(FORMULA, data).fit()
    assert fit.converged and fit.params["coef"][1].item() == pytest.approx(2)
    assert fit.params["sigma"] < 1e-4 and "exactly" in fit.summary()


@pytest.mark.parametrize("family", ["lognormal", "gamma", "negative_binomial", "bernoulli"])
def test_other_families_recover_their_parameters(family):
    data, rng = simulate_groups(10, group_count=60, sd=0.7), np.random.default_rng(11)
    mean = np.exp(data.eta)
    data["y"] = {
        "lognormal": lambda: rng.lognormal(data.eta, 0.5),
        "gamma": lambda: rng.gamma(5, mean / 5),
        "negative_binomial": lambda: rng.poisson(rng.gamma(5, mean / 5)),
        "bernoulli": lambda: rng.binomial(1, expit(data.eta)),
    }[family]()
    nuisance = {"lognormal": [0.5], "bernoulli": []}.get(family, [5.0])
    for method in ("mle", "hellinger"):
        _, _, lower, upper = hpm.Model(FORMULA, data, family).fit(method).table(0.999)
        expected = np.array([1, 0.5, *nuisance, 0.7])
        assert ((lower < expected) & (expected < upper)).all()
