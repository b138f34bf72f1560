"""Regressions and samples with other distributions than the normal."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from scipy.special import expit

ORDERED = pm.distributions.transforms.ordered


def draw_negative_binomial(data, mean, alpha):
    return data.rng.poisson(mean * data.rng.gamma(alpha, 1 / alpha, data.size))


def draw_nonzero_mask(data, probability):
    return (data.rng.random(data.size) < probability) | data.is_outlier


def corrupt_labels(data, y):
    """Give the outliers the label 0 at a predictor that makes it improbable."""
    data.x = data.corrupt(data.x, 5 + 0.3 * data.x)
    return data.corrupt(y, 0)


def build_hurdle_gamma(data):
    positive = data.rng.gamma(2, np.exp(1 + 0.5 * data.x) / 2) * data.corrupt(1, 1000)
    y = draw_nonzero_mask(data, 0.7) * positive
    alpha, mean = pm.HalfNormal("alpha", 5), pt.exp(data.add_linear_predictor())
    pm.HurdleGamma("y", pm.Beta("psi", 1, 1), alpha, alpha / mean, observed=y)


def build_hurdle_lognormal(data):
    y = draw_nonzero_mask(data, 0.35) * np.exp(data.add_noise(1 + 0.5 * data.x, 0.6))
    mean, sigma = data.add_linear_predictor(), pm.HalfNormal("sigma", 2)
    pm.HurdleLogNormal("y", pm.Beta("psi", 1, 1), mean, sigma, observed=y)


def build_hurdle_poisson(data):
    positive = data.corrupt(data.rng.poisson(np.exp(2 + 0.3 * data.x)), 90)
    y = draw_nonzero_mask(data, 0.6) * positive
    pm.HurdlePoisson("y", pm.Beta("psi", 1, 1), pt.exp(data.add_linear_predictor()), observed=y)


def build_zero_inflated_poisson(data):
    counts = data.corrupt(data.rng.poisson(np.exp(1 + 0.4 * data.x)), 60)
    y, mean = draw_nonzero_mask(data, 0.6) * counts, pt.exp(data.add_linear_predictor())
    pm.ZeroInflatedPoisson("y", pm.Beta("psi", 1, 1), mean, observed=y)


def build_zero_inflated_negative_binomial(data):
    counts = data.corrupt(draw_negative_binomial(data, np.exp(2 + 0.4 * data.x), 2), 999)
    y, mean = draw_nonzero_mask(data, 0.7) * counts, pt.exp(data.add_linear_predictor())
    alpha = pm.Gamma("alpha", 2, 0.5)
    pm.ZeroInflatedNegativeBinomial("y", pm.Beta("psi", 1, 1), mean, alpha, observed=y)


def build_negative_binomial(data):
    y = data.corrupt(draw_negative_binomial(data, np.exp(4 + 0.3 * data.x), 0.8), 99_999)
    mean, alpha = pt.exp(data.add_linear_predictor()), pm.Exponential("alpha", 0.5)
    pm.NegativeBinomial("y", mean, alpha, observed=y)


def build_logistic(data):
    y = corrupt_labels(data, data.rng.random(data.size) < expit(0.3 + 1.5 * data.x))
    pm.Bernoulli("y", logit_p=data.add_linear_predictor(), observed=y)


def build_ordered_logistic(data):
    y = corrupt_labels(data, np.digitize(data.rng.logistic(1.5 * data.x), [-1, 0.5, 2]))
    cutpoints = pm.Normal("cutpoints", [-1, 0, 1], 5, transform=ORDERED)
    pm.OrderedLogistic("y", pm.Normal("slope", 0, 5) * data.x, cutpoints, False, observed=y)


def build_ordered_probit(data):
    y = corrupt_labels(data, np.digitize(data.rng.normal(0.8 * data.x), [-1, 0, 0.7, 1.5]))
    cutpoints = pm.Normal("cutpoints", [-1, 0, 1, 2], 5, transform=ORDERED)
    eta = pm.Normal("slope", 0, 1) * data.x
    pm.OrderedProbit("y", eta, cutpoints, compute_p=False, observed=y)


def build_softmax(data):
    utilities = np.outer(data.x, [0, 1, 2]) + data.rng.gumbel(size=(data.size, 3))
    y = corrupt_labels(data, utilities.argmax(axis=1))
    eta = pm.Normal("intercept", 0, 5, shape=2) + data.x[:, None] * pm.Normal(
        "slope", 0, 5, shape=2
    )
    pm.Categorical("y", logit_p=pt.concatenate([np.zeros((data.size, 1)), eta], 1), observed=y)


def build_beta_regression(data):
    mean = expit(0.5 * data.x - 1)
    y = data.corrupt(data.rng.beta(30 * mean, 30 * (1 - mean)), 0.99)
    mu = pt.sigmoid(data.add_linear_predictor())
    pm.Beta("y", mu=mu, nu=pm.Gamma("precision", 2, 0.05), observed=y)


def build_student_t(data):
    y = 1 + data.x + data.corrupt(data.rng.standard_t(5, data.size), 999)
    mean, sigma = data.add_linear_predictor(), pm.HalfNormal("sigma", 3)
    pm.StudentT("y", pm.Gamma("nu", 2, 0.1), mu=mean, sigma=sigma, observed=y)


def build_skew_normal(data):
    noise = 0.95 * np.abs(data.rng.normal(size=data.size)) + data.add_noise(0, 0.31)
    mean, sigma = data.add_linear_predictor(), pm.HalfNormal("sigma", 3)
    y = data.x + noise + data.corrupt(0, 8)
    pm.SkewNormal("y", pm.Normal("alpha", 0, 5), mean, sigma, observed=y)
    return {"alpha": 2.0}


def build_circular_regression(data):
    angles = data.rng.vonmises(2.5 + 0.4 * data.x + data.corrupt(0, np.pi), 8)
    pm.VonMises("y", data.add_linear_predictor(), pm.Gamma("kappa", 2, 0.2), observed=angles)
    return {"intercept": 2.5, "slope": 0.4}


def build_normal_mixture(data):
    y = data.add_noise(np.where(data.rng.random(data.size) < 0.3, 0, 4), 1) + data.corrupt(0, 9)
    means = pm.Normal("mu", [0, 1], 10, transform=ORDERED)
    pm.NormalMixture("y", pm.Dirichlet("w", [1, 1]), means, pm.HalfNormal("sigma", 3), observed=y)
    return {"mu": np.array([0.0, 4.0])}


def build_heteroscedastic(data):
    y = data.add_noise(1 + data.x, np.exp(0.5 * data.x))
    log_sigma = pm.Normal("log_sigma", 0, 2) + pm.Normal("log_sigma_slope", 0, 1) * data.x
    pm.Normal("y", data.add_linear_predictor(), pt.exp(log_sigma), observed=y)
