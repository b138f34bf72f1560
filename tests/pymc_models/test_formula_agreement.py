"""A PyMC model with flat priors, against the same model by formula."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from scipy.special import expit

import hellingerpm as hpm

# A draw at the linear predictor, an outlier, and the distribution with its arguments.
FAMILIES = {
    "normal": (lambda r, t: r.normal(t), 12.0, lambda t: (pm.Normal, t, pm.HalfFlat("sigma"))),
    "lognormal": (
        lambda r, t: r.lognormal(t, 0.4),
        900.0,
        lambda t: (pm.LogNormal, t, pm.HalfFlat("sigma")),
    ),
    "gamma": (
        lambda r, t: r.gamma(4, np.exp(t) / 4),
        200.0,
        lambda t: (pm.Gamma, alpha := pm.HalfFlat("alpha"), alpha / pt.exp(t)),
    ),
    "exponential": (
        lambda r, t: r.exponential(np.exp(t)),
        900.0,
        lambda t: (pm.Exponential, pt.exp(-t)),
    ),
    "poisson": (lambda r, t: r.poisson(np.exp(t)), 70, lambda t: (pm.Poisson, pt.exp(t))),
    "negative_binomial": (
        lambda r, t: r.negative_binomial(3, 3 / (3 + np.exp(t))),
        300,
        lambda t: (pm.NegativeBinomial, pt.exp(t), pm.HalfFlat("alpha")),
    ),
    "binomial": (
        lambda r, t: r.binomial(30, expit(t)),
        0,
        lambda t: (pm.Binomial, 30, pt.sigmoid(t)),
    ),
    "bernoulli": (lambda r, t: r.binomial(1, expit(t)), 0, lambda t: (pm.Bernoulli, pt.sigmoid(t))),
    "beta": (
        lambda r, t: r.beta(40 * expit(t), 40 * expit(-t)),
        0.001,
        lambda t: (pm.Beta, (nu := pm.HalfFlat("nu")) * pt.sigmoid(t), nu * pt.sigmoid(-t)),
    ),
    "weibull": (
        lambda r, t: r.weibull(2, t.size) * np.exp(t),
        200.0,
        lambda t: (pm.Weibull, pm.HalfFlat("alpha"), pt.exp(t)),
    ),
    "laplace": (lambda r, t: r.laplace(t), 40.0, lambda t: (pm.Laplace, t, pm.HalfFlat("b"))),
    "student_t": (
        lambda r, t: t + r.standard_t(4, t.size),
        9999.0,
        lambda t: (
            lambda name, **kwargs: pm.StudentT(
                name, mu=t, sigma=pm.HalfFlat("sigma"), nu=pm.HalfFlat("nu"), **kwargs
            ),
        ),
    ),
}


def fit_both(family, x, y, **options):
    with pm.Model() as model:
        coefficients = pm.Flat("coef", shape=2)
        distribution, *arguments = FAMILIES[family][2](coefficients[0] + coefficients[1] * x)
        distribution("y", *arguments, observed=y)
    trials = {"trials": 30} if family == "binomial" else {}
    by_formula = hpm.Model("y ~ x", {"x": x, "y": y}, family=family, **trials, **options)
    return hpm.Model.from_pymc(model, **options).fit(), by_formula.fit()


def assert_agree(actual, expected):
    for name in actual.params:
        shifts = (actual.params[name].values - expected.params[name].values) / expected.se[
            name
        ].values
        np.testing.assert_allclose(shifts, 0, atol=0.1, err_msg=name)
        np.testing.assert_allclose(actual.se[name], expected.se[name], rtol=0.05, err_msg=name)


@pytest.mark.parametrize("family", FAMILIES)
def test_every_family(family):
    rng = np.random.default_rng(0)
    x, (draw, outlier, _) = rng.normal(size=400), FAMILIES[family]
    y = np.where(np.arange(400) < 20, outlier, draw(rng, 1 + 0.5 * x))
    actual, expected = fit_both(family, x, y)
    if family in ("laplace", "student_t"):
        # Formulas use their own bread for the first, and their own bias correction for the second.
        shifts = (actual.params.coef.values - expected.params.coef.values) / expected.se.coef.values
        np.testing.assert_allclose(shifts, 0, atol=0.1)
    else:
        assert_agree(actual, expected)


@pytest.mark.parametrize("keyword", ["cluster", "hac_lags"])
def test_dependent_rows(keyword):
    rng, group = np.random.default_rng(0), np.repeat(np.arange(40), 8)
    x = rng.normal(size=40)[group] + 0.5 * rng.normal(size=320)
    y = x + rng.normal(size=40)[group] + rng.normal(size=320)
    actual, expected = fit_both("normal", x, y, **{keyword: group if keyword == "cluster" else 8})
    assert_agree(actual, expected)
