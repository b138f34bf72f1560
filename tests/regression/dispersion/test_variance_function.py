"""Unequal variances under the default settings."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import hellingerpm as hpm


def simulate_proportional_noise(row_count=300, seed=0):
    rng = np.random.default_rng(seed)
    x, z = np.exp(3 + 1.5 * rng.normal(size=row_count)), rng.normal(size=row_count)
    return pd.DataFrame({"x": x, "z": z, "y": 1.2 * x * (1 + 0.05 * rng.normal(size=row_count))})


def has_variance_function(fit):
    return "variances are unequal" in fit.summary()


def assert_constant_dispersion(X, y):
    default, constant = (
        hpm.Model.from_arrays(X, y, dispersion_formula=formula).fit() for formula in (None, "~ 1")
    )
    assert (np.abs(default.params.coef - constant.params.coef) <= 0.1 * constant.se.coef).all()
    assert (default.outliers == constant.outliers).all()


@pytest.mark.parametrize("outlier_count", [0, 30])
def test_proportional_noise_is_fitted_almost_as_with_the_true_weights(outlier_count):
    errors, covered_count, rejected_count = np.zeros(2), 0, 0
    for seed in range(20):
        data = simulate_proportional_noise(seed=seed)
        oracle = hpm.Model(
            "y ~ x", data[outlier_count:], precision_weights=data.x[outlier_count:] ** -2
        ).fit("mle")
        data.loc[: outlier_count - 1, "y"] *= 2
        fit = hpm.Model("y ~ x", data).fit()
        errors += [(one.solution.values[1] - 1.2) ** 2 for one in (fit, oracle)]
        lower, upper = fit.table()[2:, 1]
        covered_count += lower < 1.2 < upper
        rejected_count += int(fit.outliers[outlier_count:].sum())
        assert fit.outliers[:outlier_count].all()
    assert errors[0] < 1.3 * errors[1] and covered_count >= 17 and rejected_count < 20


def test_the_summary_predictions_and_draws_use_the_variance_function():
    data, new = simulate_proportional_noise(), pd.DataFrame({"x": [5.0, 20.0, 100.0]})
    model, expected_sd = hpm.Model("y ~ x", data), 0.06 * new.x
    fit = model.fit()
    assert "sigma increases with 'x'" in " ".join(fit.summary().split())
    assert_allclose(fit.params.sigma, 0.06 * data.x.median(), rtol=0.15)
    assert_allclose(
        np.diff(fit.predict(new).response_interval)[:, 0], 3.94 * expected_sd, rtol=0.25
    )
    for tree in fit.bootstrap(500, random_seed=0), model.sample(500, 2, random_seed=0):
        assert_allclose(tree.posterior["coef"].std(("chain", "draw")), fit.se.coef, rtol=0.25)
        draws = model.predict(tree, new, "response", 0)
        assert_allclose(draws.std(("chain", "draw")), expected_sd, rtol=0.25)
    ordinary = model.predict(model.fit("mle").bootstrap(500, random_seed=0), new[:2], "response", 0)
    assert_allclose(*ordinary.std(("chain", "draw")), rtol=0.15)


def test_a_constant_formula_disables_it():
    fit = hpm.Model("y ~ x", simulate_proportional_noise(), dispersion_formula="~ 1").fit()
    assert not has_variance_function(fit) and "sigma" in fit.params and fit.outliers.sum() > 20


def test_the_fit_is_continuous_and_does_not_depend_on_order_or_units():
    data = simulate_proportional_noise()
    fit = hpm.Model("y ~ x + z", data).fit()
    moved = data.assign(x=data.x + 1e-3 * (data.index == 7))
    for other in hpm.Model("y ~ z + x", data[::-1]).fit(), hpm.Model("y ~ x + z", moved).fit():
        assert (abs(other.params.coef - fit.params.coef) < 0.01 * fit.se.coef).all()
    rescaled = hpm.Model("y ~ x + z", data.assign(x=1e6 - 1e3 * data.x, y=1e-6 * data.y + 1)).fit()
    assert_allclose(-1e9 * rescaled.params.coef[1], fit.params.coef[1], rtol=1e-4)


def test_it_fades_in_without_a_jump():
    rng = np.random.default_rng(0)
    X, errors = np.c_[np.ones(200), rng.normal(size=200)], rng.normal(size=200)
    fits = [
        hpm.Model.from_arrays(X, errors * np.exp(slope * X[:, 1])).fit()
        for slope in np.linspace(0.2, 0.8, 61)
    ]
    assert not has_variance_function(fits[0]) and has_variance_function(fits[-1])
    slopes = [fit.solution.values[1] for fit in fits]
    assert np.abs(np.diff(slopes)).max() < 0.25 * fits[0].se.coef[1]


@pytest.mark.parametrize("ratio", [0.05, 5, 100])
@pytest.mark.parametrize("reference", ["a", "c"])
def test_a_level_gets_its_own_scale_whichever_is_the_reference(ratio, reference):
    rng, levels = np.random.default_rng(0), np.repeat(list("abc"), [30, 60, 60])
    data = pd.DataFrame({"g": levels, "x": rng.normal(size=150)})
    data["y"] = data.x + rng.normal(size=150) * np.where(levels == "a", ratio, 1)
    fit = hpm.Model(f"y ~ x + C(g, contr.treatment(base='{reference}'))", data).fit()
    widths = np.diff(fit.predict(data.iloc[[0, 50, 149]]).response_interval)[:, 0]
    assert_allclose(widths, 4 * np.array([ratio, 1, 1]), rtol=0.3)
    assert not fit.outliers.any()


def test_it_multiplies_inadequate_precision_weights():
    data = simulate_proportional_noise()
    fit = hpm.Model("y ~ x", data.assign(w=1 / data.x), precision_weights="w").fit()
    new = pd.DataFrame({"x": [2.0, 200.0], "w": [1 / 2, 1 / 200]})
    assert_allclose(np.diff(fit.predict(new).response_interval)[:, 0], 0.236 * new.x, rtol=0.25)


@pytest.mark.parametrize(("count", "x", "y"), [(20, 5, 4), (20, 5, 8), (40, 1, 2), (40, 1, 5)])
def test_a_point_mass_is_not_a_variance(count, x, y):
    for seed in range(5):
        rng = np.random.default_rng(seed)
        X, response = np.c_[np.ones(200), rng.normal(size=(200, 4))], rng.normal(size=200)
        X[:count, 1:], response[:count] = [x, 0, 0, 0], y
        assert_constant_dispersion(X, response)


def test_a_cluster_of_outliers_among_many_predictors_is_not_a_variance():
    rng = np.random.default_rng(0)
    X, y = np.c_[np.ones(400), rng.normal(size=(400, 29))], rng.normal(size=400)
    X[:80, 1:], y[:80] = 0.8 + 0.3 * X[:80, 1:], y[:80] + 30
    assert_constant_dispersion(X, y)


@pytest.mark.parametrize("compute_mean", [lambda x: x**2 + x, lambda x: np.exp(1.5 * x)])
def test_a_wrong_mean_is_not_a_variance(compute_mean):
    for seed in range(5):
        x, errors = np.random.default_rng(seed).normal(size=(2, 200))
        assert_constant_dispersion(np.c_[np.ones(200), x], compute_mean(x) + 0.3 * errors)


@pytest.mark.parametrize(
    ("name", "formula"),
    [
        ("stars", "log_light ~ log_Te"),
        ("wood", "y ~ ."),
        ("hbk", "Y ~ ."),
        ("telef", "Calls ~ Year"),
    ],
)
def test_classic_outliers_are_not_a_variance(name, formula):
    assert not has_variance_function(hpm.Model(formula, hpm.load_data(name)).fit())
