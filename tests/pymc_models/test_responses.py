"""Censored, hurdle and tied responses, and curves whose features lie in a few rows."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from scipy import optimize, special
from statsmodels.tools.numdiff import approx_hess

import hellingerpm as hpm


def simulate_survival(row_count=600):
    rng = np.random.default_rng(1)
    x, follow_up = rng.normal(size=row_count), rng.uniform(0, 4, row_count)
    lifetime = np.exp(1 + 0.5 * x) * rng.weibull(1.5, row_count)
    return x, np.minimum(lifetime, follow_up), lifetime <= follow_up


def fit_weibull_mle(x, time, event):
    def compute_loss(values):
        cumulative_hazard = (time / np.exp(values[1] + values[2] * x)) ** values[0]
        return cumulative_hazard.sum() - event @ np.log(values[0] * cumulative_hazard / time)

    values = optimize.minimize(compute_loss, [1.5, 1, 0.5]).x
    return values, np.sqrt(np.linalg.inv(approx_hess(values, compute_loss)).diagonal())


@pytest.mark.parametrize("form", ["censored", "potential"])
def test_survival_times_in_the_wrong_unit_are_rejected(form):
    x, time, event = simulate_survival()
    expected, errors = fit_weibull_mle(x[40:], time[40:], event[40:])
    time[:40] = 365 * np.maximum(time[:40], 0.5)
    with pm.Model() as model:
        shape = pm.Gamma("shape", 2, 1)
        scale = pt.exp(pm.Normal("intercept", 0, 5) + pm.Normal("slope", 0, 5) * x)
        if form == "censored":
            upper = np.where(event, np.inf, time)
            pm.Censored("time", pm.Weibull.dist(shape, scale), None, upper, observed=time)
        else:
            pm.Weibull("time", shape, scale[event], observed=time[event])
            pm.Potential("censored", -((time[~event] / scale[~event]) ** shape).sum())
    fit = hpm.Model.from_pymc(model).fit()
    assert fit.outliers.sum() == 40 and len(model.potentials) == (form == "potential")
    assert (np.abs(fit.params.to_dataarray() - expected) < 0.5 * errors).all()
    np.testing.assert_allclose(fit.se.to_dataarray(), errors, rtol=0.12)


def test_a_potential_on_one_parameter_stays_a_prior():
    y = np.random.default_rng(0).normal(size=(40, 3))
    with pm.Model() as model:
        mu = pm.Flat("mu", shape=3)
        pm.Potential("prior", -20 * (mu - np.array([1.0, 1, 1])) ** 2)
        pm.Normal("y", mu, 1, observed=y)
    fit = hpm.Model.from_pymc(model).fit("mle")
    assert fit.weights.size == y.size
    np.testing.assert_allclose(fit.params.mu, (y.mean(axis=0) + 1) / 2, rtol=1e-5)


def test_imputed_censored_values_are_refused():
    with pm.Model() as model:
        mu, transform = pm.Normal("mu"), pm.distributions.transforms.Interval(2, None)
        pm.Normal("high", mu, transform=transform, shape=3)
        pm.Normal("y", mu, observed=[0.0, 1, 1.5])
    with pytest.raises(ValueError, match="'high' imputes censored values"):
        hpm.Model.from_pymc(model)


def test_the_zeros_of_a_hurdle_keep_their_weight():
    rng = np.random.default_rng(0)
    y = (rng.random(600) < 0.6) * rng.lognormal(1, 0.5, 600)
    with pm.Model() as model:
        mu, sigma = pm.Normal("mu", 0, 5), pm.HalfNormal("sigma", 2)
        pm.HurdleLogNormal("y", pm.Beta("psi", 1, 1), mu, sigma, observed=y)
    fit = hpm.Model.from_pymc(model).fit()
    assert abs(fit.params.psi - (y > 0).mean()) < 0.3 * fit.se.psi
    np.testing.assert_allclose(fit.se.psi, np.sqrt(0.24 / 600), rtol=0.1)


def test_a_narrow_peak_is_fitted_and_not_rejected():
    x = np.linspace(0, 100, 1200)
    y = 3 + 25 * np.exp(-(((x - 71.2) / 0.3) ** 2) / 2) + np.random.default_rng(0).normal(size=1200)
    y[::100] -= 15
    with pm.Model() as model:
        z = (x - pm.Uniform("center", 0, 100)) / pm.HalfNormal("width", 5)
        mean = pm.Normal("baseline", 0, 50) + pm.HalfNormal("height", 50) * pt.exp(-(z**2) / 2)
        pm.Normal("y", mean, pm.HalfNormal("sigma", 5), observed=y)
    fit = hpm.Model.from_pymc(model).fit()
    assert abs(fit.params.center - 71.2) < 0.05 and fit.outliers[::100].all()


def test_a_majority_of_exact_zeros_is_no_exact_fit():
    x = np.arange(60.0)
    mean = 8 * special.expit(0.7 * (x - 44))
    y = np.where(mean < 0.1, 0, mean + np.random.default_rng(0).normal(0, 0.3, 60))
    with pm.Model() as model:
        curve = pt.sigmoid(pm.HalfNormal("rate", 2) * (x - pm.Normal("middle", 30, 20)))
        pm.Normal("y", pm.HalfNormal("top", 10) * curve, pm.HalfNormal("sigma"), observed=y)
    fit = hpm.Model.from_pymc(model).fit()
    np.testing.assert_allclose([fit.params.top, fit.params.middle], [8, 44], rtol=0.05)
    assert "38 values of 'y' equal 0" in fit.summary()


@pytest.mark.parametrize("on_log_scale", [False, True])
def test_a_dose_of_zero_leaves_the_gradient_finite(on_log_scale):
    dose = np.repeat([0, 0.3, 1, 3, 10, 30], 4)
    y = 100 / (1 + (dose / 4) ** 0.8) + np.random.default_rng(0).normal(0, 2, 24)
    with pm.Model() as model, np.errstate(divide="ignore"):
        hill, half = pm.LogNormal("hill", 0, 0.5), pm.LogNormal("half", 1, 2)
        odds = (
            pt.exp(hill * (np.log(dose) - pt.log(half))) if on_log_scale else (dose / half) ** hill
        )
        pm.Normal("y", 100 / (1 + odds), 2, observed=y)
    robust = hpm.Model.from_pymc(model).to_pymc()
    with np.errstate(all="ignore"):
        gradient = robust.compile_dlogp(mode="FAST_COMPILE")(robust.initial_point())
    assert (np.abs(gradient) < 1).all()


def test_outliers_do_not_inflate_the_scale_of_rounded_responses():
    y = np.round(np.random.default_rng(0).normal(3, 0.7, 1500))
    with pm.Model() as model:
        mu, sigma = pm.Normal("mu", 0, 10), pm.HalfNormal("sigma", 2)
        pm.Normal("y", mu, sigma, observed=np.r_[y, 9 + np.arange(150) % 5])
    fit = hpm.Model.from_pymc(model).fit()
    assert abs(fit.params.sigma - y.std()) < 0.5 * fit.se.sigma


@pytest.mark.parametrize("form", ["truncated", "hurdle"])
def test_truncated_counts_match_the_likelihood_of_the_clean_rows(form):
    rng = np.random.default_rng(3)
    x = rng.normal(size=300)
    y = rng.poisson(np.exp(0.5 + 0.5 * x))
    is_clean = (y > 0) & (np.arange(300) >= 15)

    def compute_loss(values):
        mean = np.exp(values[0] + values[1] * x[is_clean])
        return np.log(np.expm1(mean)).sum() - y[is_clean] @ np.log(mean)

    expected = optimize.minimize(compute_loss, [0.5, 0.5]).x
    errors = np.sqrt(np.linalg.inv(approx_hess(expected, compute_loss)).diagonal())
    y[:15] = 50
    with pm.Model() as model:
        mean = pt.exp(pm.Normal("intercept", 0, 5) + pm.Normal("slope", 0, 5) * x)
        if form == "hurdle":
            pm.HurdlePoisson("y", 0.8, mean, observed=y)
        else:
            pm.Truncated("y", pm.Poisson.dist(mean[y > 0]), lower=1, observed=y[y > 0])
    fit = hpm.Model.from_pymc(model).fit()
    assert fit.outliers.sum() == 15
    assert (np.abs(fit.params.to_dataarray() - expected) < 0.5 * errors).all()
    np.testing.assert_allclose(fit.se.to_dataarray(), errors, rtol=0.2)
