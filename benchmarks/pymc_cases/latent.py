"""Gaussian processes, measurement error and group effects."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt


def add_kernel():
    length = pm.InverseGamma("length", 5, 4)
    return pm.LogNormal("amplitude", 0, 0.5) ** 2 * pm.gp.cov.Matern52(1, ls=length)


def build_hilbert_space_process(data):
    x = data.rng.uniform(-3, 3, data.size)
    process = pm.gp.HSGP(m=[20], L=[4.5], cov_func=add_kernel(), parametrization="centered")
    basis, scales = process.prior_linearized(np.r_[-3, 3, x][:, None])
    mean = basis[2:] @ pm.Normal("coefficients", 0, scales)
    pm.Normal("y", mean, pm.HalfNormal("sigma", 1), observed=data.add_noise(np.sin(2 * x), 0.5))


def build_marginal_process(data):
    process, y = pm.gp.Marginal(cov_func=add_kernel()), data.add_noise(np.sin(2 * data.x), 0.5)
    process.marginal_likelihood("y", data.x[:, None], y, pm.HalfNormal("sigma", 1))


def build_measurement_error(data):
    true_x = pm.Normal("true_x", pm.Normal("mean_x", 0, 5), pm.HalfNormal("sd_x"), shape=data.size)
    pm.Normal("x", true_x, 0.4, observed=data.rng.normal(data.x, 0.4))
    mean = pm.Normal("intercept", 0, 5) + pm.Normal("slope", 0, 5) * true_x
    pm.Normal("y", mean, pm.HalfNormal("sigma", 2), observed=data.add_noise(1 + data.x, 0.8))


def build_meta_analysis(data):
    errors = data.rng.uniform(0.1, 0.5, data.size)
    y = data.add_noise(0.3, np.hypot(errors, 0.4))
    effects = pm.Normal("effect", pm.Normal("mu"), pm.HalfNormal("tau"), shape=data.size)
    pm.Normal("y", effects, errors, observed=y)


def build_poisson_random_intercepts(data):
    group = data.rng.integers(50, size=data.size)
    y = data.rng.poisson(np.exp(1 + 0.4 * data.x + data.rng.normal(0, 0.5, 50)[group]))
    effects = pm.HalfNormal("tau") * pm.Normal("z", shape=50)
    mean = pt.exp(data.add_linear_predictor() + effects[group])
    pm.Poisson("y", mean, observed=data.corrupt(y, 99))


def build_shared_frailty(data):
    group = data.rng.integers(50, size=data.size)
    log_scale = 1 + 0.5 * data.x + data.rng.normal(0, 0.5, 50)[group]
    lifetime = np.exp(log_scale) * data.rng.weibull(1.5, data.size)
    follow_up = data.rng.uniform(0.5, 5, data.size)
    time = np.minimum(lifetime, follow_up) * data.corrupt(1, 365)
    effects = pm.Normal("effect", 0, pm.HalfNormal("tau"), shape=50)
    scale = pt.exp(data.add_linear_predictor() + effects[group])
    dist = pm.Weibull.dist(pm.Gamma("shape", 2, 1), scale)
    pm.Censored("time", dist, None, np.where(lifetime < follow_up, np.inf, time), observed=time)
