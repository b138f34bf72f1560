"""Binary responses given as categories, and ordinal responses."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import hellingerpm as hpm

LEVELS = ["none", "mild", "moderate", "severe"]


@pytest.fixture
def epilepsy():
    data = hpm.load_data("epilepsy")
    return data.assign(grade=pd.cut(data["Ysum"], [-1, 10, 20, 40, 1000], labels=LEVELS))


def test_ordinal_fit_agrees_with_r(epilepsy):
    # MASS::polr(grade ~ log(Base), method = "probit"), and its prediction at Base = 30.
    fit = hpm.Model("grade ~ np.log(Base)", epilepsy, "cumulative", link="probit").fit("mle")
    intercept, slope, *gaps = fit.table()[0]
    assert_allclose(slope, 1.69419, rtol=1e-4)
    assert_allclose(np.cumsum([-intercept, *gaps]), [4.033212, 5.477866, 6.559147], rtol=1e-4)
    assert "4.033, 5.478, 6.559" in " ".join(fit.summary().split())
    probabilities = fit.predict({"Base": [30]}).probability.sel(level=LEVELS)
    assert_allclose(probabilities[0], [0.0418979, 0.3461462, 0.3991898, 0.2127662], atol=1e-4)


def test_ordinal_fit_resists_miscoded_rows():
    rng = np.random.default_rng(0)
    x = rng.normal(size=600)
    y = np.digitize(1 + 1.5 * x + rng.normal(size=600), [0, 1, 2.5]) + 1
    x[:40], y[:40] = rng.normal(3, 0.3, 40), 1
    model = hpm.Model("y ~ x", {"x": x, "y": y}, "cumulative", link="probit")
    fit = model.fit()
    values, errors = fit.table()[:2]
    assert (abs(values - [1, 1.5, 1, 1.5]) < 3 * errors).all() and fit.outliers[:40].all()
    assert model.fit("mle").params.coef[1] < 0.7
    draws = fit.bootstrap(100, "parametric", 1, progressbar=False).posterior
    assert_allclose(draws.coef[..., 1].std(), errors[1], rtol=0.25)


@pytest.mark.parametrize("method", ["hellinger", "mle"])
def test_separated_levels_do_not_converge(method):
    x = np.linspace(-2, 3, 60)
    model = hpm.Model(
        "y ~ x", {"x": x, "y": np.digitize(x, [-1, 0, 1])}, "cumulative", link="probit"
    )
    with pytest.warns(hpm.ConvergenceWarning):
        assert not model.fit(method).converged


@pytest.mark.parametrize(
    ("formula", "message"),
    [
        ("Trt ~ Base", "need an order"),
        ("Ysum ~ Base", "2 to 15 levels"),
        ("grade ~ 0 + Base", "needs an intercept"),
    ],
)
def test_invalid_ordinal_model_raises(epilepsy, formula, message):
    with pytest.raises(ValueError, match=message):
        hpm.Model(formula, epilepsy, "cumulative")


@pytest.mark.parametrize("constructor", ["formula", "arrays"])
@pytest.mark.parametrize(("categories", "sign"), [(None, 1), (["yes", "no"], -1)])
def test_second_level_of_a_binary_response_is_the_event(constructor, categories, sign):
    data = hpm.load_data("foodstamp")
    expected = hpm.Model("participation ~ tenancy", data[1:], "bernoulli").fit("mle").params.coef
    answers = data["participation"].map({0: "no", 1: "yes"}).where(data.index > 0)
    answers = answers if categories is None else answers.astype(pd.CategoricalDtype(categories))
    with pytest.warns(UserWarning, match="missing"):
        if constructor == "formula":
            model = hpm.Model("answer ~ tenancy", data.assign(answer=answers), "bernoulli")
        else:
            X = np.c_[np.ones(len(data)), data["tenancy"]]
            model = hpm.Model.from_arrays(X, answers, "bernoulli")
    fit = model.fit("mle")
    assert_allclose(fit.params.coef, sign * expected.values, rtol=1e-6)
    assert f"1 = {'yes' if sign > 0 else 'no'!r}" in fit.summary()


def test_binary_response_with_three_levels_raises():
    with pytest.raises(ValueError, match="must have two levels, but has 3: 'a', 'b', 'c'"):
        hpm.Model.from_sample(list("abcabc"), "bernoulli")
