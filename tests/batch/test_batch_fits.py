"""Each fit of a batch equals the single fit."""

import numpy as np
import pandas as pd
import pytest

import hellingerpm as hpm
from hellingerpm.batch import driver


def simulate_groups(sizes, seed=0):
    """Return groups with 10% outliers, of which half have high leverage."""
    rng = np.random.default_rng(seed)
    row_count = sum(sizes)
    data = pd.DataFrame(rng.normal(size=(row_count, 4)), columns=["x", "z", "w", "y"])
    data["store"] = rng.permutation(np.repeat(np.arange(len(sizes)), sizes))
    data["kind"] = rng.choice(["a", "b"], row_count)
    data["y"] += data.store + 3 * data.x - data.z
    draws = rng.random(row_count)
    return data.assign(y=data.y + 12 * (draws < 0.1), x=data.x - 6 * (draws < 0.05))


def assert_equals_single_fit(fits, selection, single):
    for name, se in single.se.items():
        difference = fits.params[name].sel(selection) - single.params[name]
        assert (np.abs(difference) <= 0.01 * se + 1e-12).all()
        np.testing.assert_allclose(fits.se[name].sel(selection), se, rtol=0.01)


@pytest.fixture
def single_indices(monkeypatch):
    """The indices of the data sets that were fitted one at a time."""
    indices, fit_single = [], driver._Collector.fit_single
    monkeypatch.setattr(
        driver._Collector, "fit_single", lambda self, k: indices.append(k) or fit_single(self, k)
    )
    return indices


@pytest.mark.parametrize(
    "formula", ["y ~ x + z", "y ~ 0 + x + z", "y ~ x*z + w", "y ~ x + z + kind"]
)
def test_stacked_fits_equal_single_fits(formula, single_indices):
    data = simulate_groups([60] * 12 + [14] * 6 + [25] * 6 + [450] * 2)
    fits = hpm.fit_groups(formula, data, by="store")
    assert fits.converged.all() and len(single_indices) < 8
    intervals = fits.interval(0.9)
    for store, group in data.groupby("store"):
        single = hpm.Model(formula, group).fit()
        assert_equals_single_fit(fits, {"store": store}, single)
        np.testing.assert_allclose(fits.weights.sel(obs=group.index), single.weights, atol=0.01)
        difference = intervals.coef.sel(store=store) - single.interval(0.9).coef
        assert (np.abs(difference) < 0.03 * single.se.coef).all()


def test_groups_that_need_more_than_the_stack_equal_single_fits(single_indices):
    data = simulate_groups([100] * 8)
    noise = np.random.default_rng(1).normal(size=len(data))
    responses = {
        0: (data.x + noise).round(),
        1: 1 + 2 * data.x,
        2: data.x + noise * np.exp(1.2 * data.z),
        3: data.y.mask(noise < -0.2, 0.0),
        4: data.y.mask(noise > 1.5, 1e200),
    }
    for store, y in responses.items():
        data["y"] = data.y.mask(data.store == store, y)
    fits = hpm.fit_groups("y ~ x + z", data, by="store")
    assert set(responses) <= set(single_indices) < set(range(8))
    for store, group in data.groupby("store"):
        assert_equals_single_fit(fits, {"store": store}, hpm.Model("y ~ x + z", group).fit())


@pytest.mark.parametrize(
    ("formula", "options"),
    [
        ("y ~ center(x) + z", {}),
        ("y ~ 1", {}),
        ("y ~ x", {"offset": "z", "cluster": ["kind", "w"]}),
        ("y ~ x", {"dispersion_formula": "~ z"}),
    ],
)
def test_other_models_equal_single_fits(formula, options):
    data = simulate_groups([40] * 3)
    fits = hpm.fit_groups(formula, data, "store", **options)
    for store, group in data.groupby("store"):
        assert_equals_single_fit(fits, {"store": store}, hpm.Model(formula, group, **options).fit())


def test_vector_keyword_and_dot_formula():
    data = simulate_groups([40] * 3)
    fits = hpm.fit_groups("y ~ .", data[["store", "x", "y"]], "store", offset=-data.z.to_numpy())
    expected = hpm.fit_groups("I(y + z) ~ x", data, "store")
    np.testing.assert_allclose(fits.params.coef, expected.params.coef, atol=1e-3)


def test_failed_groups_are_marked_with_their_causes():
    data = simulate_groups([40, 2, 40, 40, 40, 40, 60])
    data["kind"] = np.resize(["a", "b", "c"], len(data))
    data.loc[data.store == 2, "x"] = 1.0
    data.loc[data.index[data.store == 3][0], "y"] = np.inf
    data.loc[data.store == 4, "y"] = np.nan
    data.loc[(data.store == 5) & (data.kind == "a"), "kind"] = "b"
    data.loc[(data.store == 6) & (data.kind == "c"), "kind"] = "b"
    with pytest.warns(UserWarning, match="Dropped 40"), pytest.warns(hpm.ConvergenceWarning):
        fits = hpm.fit_groups("y ~ x + kind", data, by="store")
    causes = ["^$", "rows|level", "collinear", "infinite", "no rows", "reference level", "^$"]
    for cause, failure in zip(causes, fits.failure):
        assert failure.str.contains(cause)
    assert f"row {data.index[data.y == np.inf][0]}." in fits.failure[3].item()
    assert (fits.params.sigma.notnull() == fits.converged).all()
    assert fits.params.coef.sel(store=6).isnull().values.tolist() == [False, False, False, True]
    assert "7 Hellinger fits by store, of which 5 failed" in repr(fits)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"by": "shop"}, "no column 'shop'"),
        ({"by": "sigma"}, "also a name in the results"),
        ({"by": "store", "family": "noormal"}, "family must be one of"),
    ],
)
def test_bad_arguments_are_refused(arguments, message):
    data = simulate_groups([30] * 2)
    with pytest.raises(ValueError, match=message):
        hpm.fit_groups("y ~ x", data.assign(sigma=data.store), **arguments)


def test_responses_equal_single_fits(single_indices):
    rng = np.random.default_rng(0)
    X = pd.DataFrame({"one": 1.0, "dose": rng.normal(size=40), "treated": np.arange(40) % 2})
    Y = pd.DataFrame(rng.standard_t(3, (40, 12)) + X[["dose"]].to_numpy()).add_prefix("gene")
    Y.iloc[3, 2] = np.nan
    with pytest.warns(UserWarning, match="1 missing"):
        fits = hpm.fit_responses(X, Y[::-1])
    assert len(single_indices) < 4 and fits.weights.sel(response="gene2", obs=3).isnull()
    for name, y in Y.items():
        single = hpm.Model.from_arrays(X[y.notna()], y.dropna()).fit()
        assert_equals_single_fit(fits, {"response": name}, single)
