"""Absorbed factors, against dense indicator columns and simulation."""

import numpy as np
import pandas as pd
import pytest
import xarray as xr

import hellingerpm as hpm


def simulate_panel(seed, store_count, period_count, outlier_fraction=0.0):
    """Return a panel whose effects correlate with x. Its outliers have high leverage."""
    rng = np.random.default_rng(seed)
    store, period = np.divmod(np.arange(store_count * period_count), period_count)
    effects = rng.normal(0, 5, store_count)[store] + rng.normal(0, 3, period_count)[period]
    x, z = rng.normal(effects / 2), rng.integers(2, size=store.size)
    is_bad = rng.random(store.size) < outlier_fraction
    y = rng.normal(x + 2 * z + effects) + 10 * is_bad
    columns = {"x": x - 8 * is_bad, "z": z, "y": y, "is_bad": is_bad}
    return pd.DataFrame(columns | {"store": store, "period": period})


@pytest.mark.parametrize("absorb", [["store"], ["store", "period"]])
def test_least_squares_equals_the_dense_fit(absorb):
    data = simulate_panel(0, 30, 8).sample(frac=0.8, random_state=0)
    fit = hpm.Model("y ~ x + z", data, absorb=absorb).fit("mle")
    X = np.c_[data[["x", "z"]], pd.get_dummies(data[absorb].astype(str))].astype(float)
    coefficients, _, rank, _ = np.linalg.lstsq(X, data.y)
    np.testing.assert_allclose(fit.params.coef, coefficients[:2], rtol=1e-6)
    np.testing.assert_allclose(fit.fitted, X @ coefficients, atol=1e-4)
    sigma = np.linalg.norm(data.y - X @ coefficients) / np.sqrt(len(data) - rank)
    np.testing.assert_allclose(fit.params.sigma, sigma, rtol=1e-3)


def test_robust_fit_agrees_with_the_dense_fit():
    data = simulate_panel(0, 12, 40, 0.1)
    fit = hpm.Model("y ~ x + z", data, absorb=["store", "period"]).fit()
    dense = hpm.Model("y ~ x + z + C(store) + C(period)", data[~data.is_bad]).fit("mle")
    assert (np.abs(fit.params.coef - dense.params.coef) < 0.5 * fit.se.coef).all()
    np.testing.assert_allclose(fit.se.coef, dense.se.coef.sel(term=["x", "z"]), rtol=0.15)
    assert (fit.outliers == data.is_bad).mean() > 0.995
    assert "store (12 levels), period (40 levels)" in str(fit.summary())


@pytest.mark.parametrize(("period_count", "cluster"), [(2, None), (2, "store"), (3, None)])
def test_estimates_and_errors_are_calibrated_in_small_levels(period_count, cluster):
    fits = [
        hpm.Model(
            "y ~ x + z + C(period)",
            simulate_panel(seed, 200, period_count, 0.05),
            absorb="store",
            cluster=cluster,
        ).fit()
        for seed in range(100)
    ]
    tables = np.array([fit.table()[:2, [0, 1, -1]] for fit in fits])
    statistics = (tables[:, 0] - [1, 2, 1]) / tables[:, 1]
    assert np.abs(statistics.mean(axis=0)).max() < 0.5
    np.testing.assert_allclose(statistics.std(axis=0), 1, atol=0.21)


def test_fit_is_invariant_to_row_order_units_and_singletons():
    data = simulate_panel(1, 100, 5, 0.1)
    fit = hpm.Model("y ~ x + z", data, absorb="store").fit()
    singletons = data[:20].assign(store=np.arange(1000, 1020), y=1e6).set_axis(range(-20, 0))
    changed = pd.concat([data, singletons]).sample(frac=1, random_state=0)
    other = hpm.Model("y ~ I(x/1000 + 5) + z", changed, absorb="store").fit()
    difference = other.table()[0] / [1000, 1, 1] - fit.table()[0]
    assert np.abs(difference / fit.table()[1]).max() < 0.05
    assert not other.outliers.sel(obs=singletons.index).any()


def test_effects_predictions_and_saved_results_agree(tmp_path):
    data = simulate_panel(2, 50, 6, 0.05)
    fit = hpm.Model("y ~ x + z", data, absorb=["store", "period"]).fit()
    effects = fit.absorbed_effects
    expected = data[["x", "z"]].to_numpy() @ fit.params.coef.values
    expected += effects.store.values[data.store] + effects.period.values[data.period]
    np.testing.assert_allclose(fit.fitted, expected, atol=1e-8)
    xr.testing.assert_allclose(fit.predict(data), fit.predict())
    assert fit.predict(data[:2].assign(store=[0, None]))["mean"].isnull().values.tolist() == [0, 1]
    with pytest.raises(ValueError, match="levels that the model was not fitted to"):
        fit.predict(data.assign(store=99))
    fit.to_datatree().to_netcdf(tmp_path / "fit.nc")
    xr.testing.assert_allclose(hpm.load_fit(tmp_path / "fit.nc").params, fit.params)
    assert fit.test_terms().index.tolist() == ["x", "z"]


@pytest.mark.parametrize(
    ("formula", "options", "message"),
    [
        ("y ~ x + I(store % 3)", {}, "collinear with the absorbed"),
        ("y ~ x + I(store + period)", {"absorb": ["store", "period"]}, "collinear with the abs"),
        ("y ~ x + I(x + store)", {}, "collinear with 'x'"),
        ("y ~ 1", {}, "needs a predictor"),
        ("y ~ x", {"absorb": "shop"}, "no column 'shop'"),
        ("y ~ z", {"absorb": "x"}, "only 80 rows"),
        ("y ~ x", {"family": "poisson"}, "takes no family"),
        ("y ~ x", {"offset": "z"}, "takes no offset"),
        ("I(1*(x > 4)) ~ z", {}, "robust scale is zero"),
    ],
)
def test_bad_input_names_the_cause(formula, options, message):
    with pytest.raises(ValueError, match=message):
        hpm.Model(formula, simulate_panel(0, 20, 4), **{"absorb": "store"} | options).fit()


def test_draws_are_refused():
    model = hpm.Model("y ~ x", simulate_panel(0, 20, 4), absorb="store")
    for function in (model.sample, model.fit().bootstrap):
        with pytest.raises(ValueError, match="no posterior"):
            function()
