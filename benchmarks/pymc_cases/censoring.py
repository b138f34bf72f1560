"""Censored, truncated and binned responses."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt


def simulate_survival(data):
    """Return times, event indicators and follow-up times; the outliers are in days, not years."""
    lifetime = np.exp(1 + 0.5 * data.x) * data.rng.weibull(1.5, data.size)
    follow_up, unit = data.rng.uniform(0.5, 5, data.size), data.corrupt(1, 365)
    return unit * np.minimum(lifetime, follow_up), lifetime <= follow_up, unit * follow_up


def add_weibull_parameters(data):
    return pm.Gamma("shape", 2, 1), pt.exp(data.add_linear_predictor())


def build_tobit(data):
    dist = pm.Normal.dist(data.add_linear_predictor(), pm.HalfNormal("sigma", 3))
    pm.Censored("y", dist, 0, None, observed=np.maximum(data.add_noise(0.3 + data.x, 1), 0))


def build_tobit_mostly_censored(data):
    dist = pm.Normal.dist(data.add_linear_predictor(), pm.HalfNormal("sigma", 3))
    pm.Censored("y", dist, 0, None, observed=np.maximum(data.add_noise(data.x - 1.2, 1), 0))


def build_tobit_potential(data):
    y, mean = data.add_noise(0.3 + data.x, 1), data.add_linear_predictor()
    sigma = pm.HalfNormal("sigma", 3)
    pm.Normal("y", mean[y > 0], sigma, observed=y[y > 0])
    pm.Potential("censored", pm.logcdf(pm.Normal.dist(mean[y <= 0], sigma), 0).sum())


def build_detection_limit_count(data):
    y = data.add_noise(13, 5)
    mu, sigma = pm.Normal("mu", 0, 50), pm.HalfNormal("sigma", 20)
    pm.Normal("y", mu, sigma, observed=y[y > 12])
    pm.Potential("censored", (y <= 12).sum() * pm.logcdf(pm.Normal.dist(mu, sigma), 12))


def build_imputed_censoring(data):
    y = data.add_noise(13, 5)
    mu, sigma, count = pm.Normal("mu", 0, 50), pm.HalfNormal("sigma", 20), int((y <= 9).sum())
    transform = pm.distributions.transforms.Interval(None, 9)
    pm.Normal("censored", mu, sigma, transform=transform, shape=count, initval=np.full(count, 8.0))
    pm.Normal("y", mu, sigma, observed=y[y > 9])


def build_survival_event_bounds(data):
    time, event, _ = simulate_survival(data)
    dist = pm.Weibull.dist(*add_weibull_parameters(data))
    pm.Censored("time", dist, None, np.where(event, np.inf, time), observed=time)


def build_survival_follow_up_bounds(data):
    time, _, follow_up = simulate_survival(data)
    dist = pm.Weibull.dist(*add_weibull_parameters(data))
    pm.Censored("time", dist, None, follow_up, observed=time)


def build_survival_potential(data):
    time, event, _ = simulate_survival(data)
    shape, scale = add_weibull_parameters(data)
    pm.Weibull("time", shape, scale[event], observed=time[event])
    pm.Potential("censored", -((time[~event] / scale[~event]) ** shape))


def build_survival_two_variables(data):
    time, event, _ = simulate_survival(data)
    shape, scale = add_weibull_parameters(data)
    pm.Weibull("time", shape, scale[event], observed=time[event])
    dist = pm.Weibull.dist(shape, scale[~event])
    pm.Censored("censored", dist, None, time[~event], observed=time[~event])


def build_survival_custom_logp(data):
    def compute_logp(time, event, shape, scale):
        return event * pt.log(shape / time * (time / scale) ** shape) - (time / scale) ** shape

    time, event, _ = simulate_survival(data)
    pm.CustomDist("time", event, *add_weibull_parameters(data), logp=compute_logp, observed=time)


def build_survival_poisson_trick(data):
    lifetime = data.rng.exponential(np.exp(1 - 0.5 * data.x))
    exposure = np.minimum(lifetime, 3) * data.corrupt(1, 365)
    hazard = pt.exp(data.add_linear_predictor())
    pm.Poisson("event", exposure * hazard, observed=lifetime < 3)


def build_interval_censoring(data):
    y = data.add_noise(1 + 0.5 * data.x, 0.7)
    dist = pm.Logistic.dist(data.add_linear_predictor(), pm.HalfNormal("scale", 2))
    upper, lower = pm.logcdf(dist, np.ceil(y)), pm.logcdf(dist, np.floor(y))
    pm.Potential("interval", pm.math.logdiffexp(upper, lower))


def build_rounded_response(data):
    y = np.round(data.add_noise(3 + 0.5 * data.x, 0.7))
    pm.Normal("y", data.add_linear_predictor(), pm.HalfNormal("sigma", 2), observed=y)


def build_binned_multinomial(data):
    edges = np.linspace(-2, 2, 9)
    counts = np.bincount(np.digitize(data.add_noise(0.3, 1), edges))
    cdf = pt.exp(pm.logcdf(pm.Normal.dist(pm.Normal("mu"), pm.HalfNormal("sigma")), edges))
    pm.Multinomial("y", data.size, pt.diff(pt.concatenate([[0], cdf, [1]])), observed=counts)


def build_binned_poisson(data):
    edges = np.linspace(0, 10, 51)
    counts = np.histogram(data.corrupt(data.rng.exponential(2, data.size), 7.1), edges)[0]
    survival = pt.exp(-edges / pm.HalfNormal("lifetime", 5))
    pm.Poisson("y", -pm.LogNormal("total", 7, 2) * pt.diff(survival), observed=counts)


def build_truncated_normal(data):
    y = data.add_noise(1 + 0.5 * data.x, 1)
    mean, sigma = data.add_linear_predictor(), pm.HalfNormal("sigma", 3)
    pm.TruncatedNormal("y", mean[y > 0], sigma, lower=0, observed=y[y > 0])


def build_truncated_poisson(data):
    y = data.corrupt(data.rng.poisson(np.exp(0.5 + 0.4 * data.x)), 40)
    dist = pm.Poisson.dist(pt.exp(data.add_linear_predictor())[y > 0])
    pm.Truncated("y", dist, lower=1, observed=y[y > 0])
