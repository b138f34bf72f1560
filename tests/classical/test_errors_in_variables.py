"""Errors in the predictors."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import hellingerpm as hpm


def simulate_noisy_line(size, ratio=1.0, seed=0):
    rng = np.random.default_rng(seed)
    true_x = rng.normal(5, 2, size)
    x = true_x + rng.normal(size=size) / np.sqrt(ratio)
    return pd.DataFrame({"x": x, "y": 1 + 2 * true_x + rng.normal(size=size)})


@pytest.mark.parametrize("ratio", [1e-6, 0.25, 1, 9, 1e6])
def test_a_weighted_line_has_the_closed_form_of_deming(ratio):
    data, weights = simulate_noisy_line(50), np.linspace(0, 3, 50)
    (xx, xy), (_, yy) = np.cov(data.T, aweights=weights)
    slope = (yy - ratio * xx + np.hypot(yy - ratio * xx, 2 * np.sqrt(ratio) * xy)) / (2 * xy)
    x, y = np.average(data, axis=0, weights=weights)
    fit = hpm.Model("y ~ x", data).fit("tls", variance_ratio=ratio, weights=weights)
    assert_allclose(fit.params.coef, [y - slope * x, slope], rtol=1e-7)


@pytest.mark.parametrize("formula", ["y ~ a + b + c", "y ~ 0 + a + b + c"])
def test_a_plane_is_normal_to_the_least_singular_vector(formula):
    rng, ratios = np.random.default_rng(0), np.array([1, 4, 0.25])
    table = rng.normal(size=(60, 4)) @ rng.normal(size=(4, 4)) + 3
    centered = table if "0" in formula else table - table.mean(axis=0)
    scaling = np.sqrt(np.r_[ratios, 1])
    normal = np.linalg.svd(centered * scaling)[2][-1] * scaling
    model = hpm.Model(formula, pd.DataFrame(table, columns=list("abcy")))
    assert_allclose(
        model.fit("tls", variance_ratio=ratios).params.coef[-3:], -normal[:3] / normal[3]
    )


def test_dummies_and_infinite_ratios_have_no_error():
    data = simulate_noisy_line(60).assign(group=np.arange(60) % 3)
    model = hpm.Model("y ~ x + C(group)", data)
    within = data[["x", "y"]] - data.groupby("group").transform("mean")
    slope = hpm.Model("y ~ x", within).fit("tls").params.coef.sel(term="x")
    assert_allclose(model.fit("tls").params.coef.sel(term="x"), slope)
    exact, ordinary = model.fit("tls", variance_ratio=np.inf).params, model.fit("mle").params
    assert_allclose(exact.to_dataarray(), ordinary.to_dataarray())


def test_known_sigma_and_labeled_weights_agree_when_a_row_is_missing():
    data = simulate_noisy_line(40).assign(noise=np.linspace(1, 3, 40))
    data.loc[3, "x"] = np.nan
    with pytest.warns(UserWarning, match="Dropped 1"):
        known, free = hpm.Model("y ~ x", data, sigma="noise"), hpm.Model("y ~ x", data)
    weighted = free.fit("tls", weights=data.noise[::-1] ** -2)
    assert_allclose(known.fit("tls").params.coef, weighted.params.coef)
    with pytest.raises(ValueError, match="no sigma"):
        known.fit("hellinger_tls")


@pytest.mark.parametrize("method", ["tls", "hellinger_tls"])
def test_standard_errors_match_the_asymptotic_formula(method):
    fit = hpm.Model("y ~ x", simulate_noisy_line(6000)).fit(method)
    # Fuller (1987), theorem 1.3.1, with true variance 4, error variances 1 and slope 2.
    expected = np.sqrt((4 * 5 + 5 - 4) / 4**2 / 6000)
    assert_allclose(fit.se.coef[1], expected, rtol=0.1)
    assert abs(fit.params.coef[1] - 2) < 3 * expected
    assert_allclose(fit.params.sigma, 1, atol=0.04)
    for kind in ("parametric", "residual"):
        slopes = fit.bootstrap(100, kind, random_seed=0).posterior["coef"][0, :, 1]
        assert_allclose(slopes.std(), expected, rtol=0.25)
        assert abs(slopes.mean() - fit.params.coef[1]) < 0.4 * expected


@pytest.mark.parametrize("ratio", [0.5, 4.0])
def test_only_hellinger_tls_resists_both_outliers_and_attenuation(ratio):
    data = simulate_noisy_line(2000, ratio)
    clean = hpm.Model("y ~ x", data[400:]).fit("tls", variance_ratio=ratio)
    data.loc[:199, "y"] += 40
    data.loc[200:399, "x"] += 25
    model = hpm.Model("y ~ x", data)
    fit = model.fit("hellinger_tls", variance_ratio=ratio)
    assert (np.abs(fit.params.coef - clean.params.coef) < 0.5 * clean.se.coef).all()
    assert fit.outliers[:400].all()
    assert fit.outliers[400:].mean() < 0.005
    for other in (model.fit(), model.fit("tls", variance_ratio=ratio)):
        assert abs(other.params.coef[1] - 2) > 0.08
