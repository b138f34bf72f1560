"""Published data whose outliers are known, and R's results for them."""

import json
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose

import hellingerpm as hpm

REFERENCE = json.loads((Path(__file__).parents[1] / "fixtures" / "r_reference.json").read_text())


@pytest.mark.parametrize(
    ("name", "expected_outliers", "borderline"),
    [
        ("stars", {10, 19, 29, 33}, set()),
        ("hbk", set(range(10)), set()),
        ("wood", {3, 5, 7, 18}, set()),
        ("telef", set(range(14, 21)), {13}),
        ("stackloss", {20}, {0, 2, 3}),
        ("hills", {6, 17}, {32}),
    ],
)
def test_known_outliers_are_found(name, expected_outliers, borderline):
    reference = REFERENCE["regression"][name]
    fit = hpm.Model(reference["formula"], hpm.load_data(name)).fit()
    assert set(np.flatnonzero(fit.outliers)) - borderline == expected_outliers
    assert (abs(fit.params.coef - reference["lmrob"]["coef"]) < 1.5 * fit.se.coef).all()
    assert_allclose(fit.se.to_stacked_array("all", ()), np.sqrt(np.diag(fit.cov)))


def test_stars_slope_changes_sign():
    model = hpm.Model("log_light ~ log_Te", hpm.load_data("stars"))
    assert 1.9 < model.fit().params.coef[1] < 2.4
    assert_allclose(model.fit("mle").params.coef[1], -0.4133, atol=1e-4)


def test_newcomb_outliers_are_the_two_negative_values():
    y = hpm.load_data("newcomb").iloc[:, 0]
    fit = hpm.Model.from_sample(y).fit()
    assert sorted(y[fit.outliers.values]) == [-44, -2]
    assert_allclose([fit.params.mu, fit.params.sigma], [y[y > 0].mean(), y[y > 0].std()], rtol=0.04)


def test_simpson_poisson_estimate():
    # The affinity has its maximum where the rate is 0.364; the mean is 104 / 34.
    model = hpm.Model.from_sample([0, 1, 2, 91], family="poisson", freq_weights=[23, 7, 3, 1])
    assert_allclose(model.fit().params.mu, 0.364, atol=5e-4)
    assert_allclose(model.fit("mle").params.mu, 104 / 34)
    assert model.fit().outliers.values.tolist() == [False, False, False, True]


@pytest.mark.parametrize(("name", "family"), [("epilepsy", "poisson"), ("foodstamp", "bernoulli")])
def test_generalized_linear_models_match_r(name, family):
    reference = REFERENCE["glm"][name]
    model = hpm.Model(reference["formula"], hpm.load_data(name), family=family)
    mle, fit = (model.fit(method) for method in ("mle", "hellinger"))
    terms = reference["terms"]
    assert_allclose(mle.params.coef.sel(term=terms), reference["glm"]["coef"], rtol=1e-5)
    assert_allclose(mle.se.coef.sel(term=terms), reference["glm"]["se"], rtol=1e-3)
    difference = abs(fit.params.coef.sel(term=terms) - reference["glmrob"]["coef"])
    assert (difference < 2 * fit.se.coef.sel(term=terms)).all() and fit.outliers.mean() < 0.05
