"""Nonlinear mean functions."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from scipy.special import expit


def compute_peak(x, height, center, width):
    return height * np.exp(-(((x - center) / width) ** 2) / 2)


def build_narrow_peak(data):
    x = data.rng.uniform(400, 500, data.size)
    y = data.add_noise(5 + compute_peak(x, 30, 471.3, 0.3), 1)
    height, center = pm.HalfNormal("height", 100), pm.Uniform("center", 400, 500)
    mean = pm.Normal("baseline", 0, 50) + compute_peak(x, height, center, pm.HalfNormal("width", 5))
    pm.Normal("y", mean, pm.HalfNormal("sigma", 5), observed=y)
    return {"center": 471.3, "width": 0.3, "height": 30.0, "baseline": 5.0}


def build_two_peaks(data):
    x = data.rng.uniform(0, 100, data.size)
    y = data.add_noise(compute_peak(x, 20, 30, 2) + compute_peak(x, 8, 62, 1), 1)
    centers = pm.Normal("center", [35, 65], 10, transform=pm.distributions.transforms.ordered)
    heights, widths = pm.HalfNormal("height", 30, shape=2), pm.HalfNormal("width", 5, shape=2)
    mean = compute_peak(x[:, None], heights, centers, widths).sum(axis=1)
    pm.Normal("y", mean, pm.HalfNormal("sigma", 5), observed=y)
    return {"center": np.array([30.0, 62]), "width": np.array([2.0, 1]), "height": np.r_[20.0, 8]}


def build_hill_curve(data):
    dose = data.rng.choice([0, 0.1, 0.3, 1, 3, 10, 30, 100], data.size)
    y = data.add_noise(10 + 90 / (1 + (dose / 4) ** 1.3), 4)
    bottom, top = pm.Normal("bottom", 0, 50), pm.Normal("top", 100, 50)
    response = 1 / (1 + (dose / pm.LogNormal("ec50", 1, 2)) ** pm.LogNormal("hill", 0, 0.5))
    pm.Normal("y", bottom + (top - bottom) * response, pm.HalfNormal("sigma", 10), observed=y)
    return {"hill": 1.3, "ec50": 4.0}


def build_quantal_dose_response(data):
    log_dose = data.rng.choice(np.linspace(-2, 2, 8), data.size)
    probability = 0.05 + 0.95 * expit(2 * (log_dose - 0.3))
    deaths = data.corrupt(data.rng.binomial(40, probability), 40 * (log_dose < 0.3))
    background = pm.Beta("background", 1, 9)
    curve = pt.sigmoid(pm.HalfNormal("slope", 5) * (log_dose - pm.Normal("ld50", 0, 2)))
    pm.Binomial("y", 40, background + (1 - background) * curve, observed=deaths)


def build_growth_from_exact_zeros(data):
    day = data.rng.uniform(0, 40, data.size)
    mean = 5 * expit(0.8 * (day - 28))
    y = data.add_noise(mean, 0.3)
    y = np.where((mean < 0.02) & ~data.is_outlier, 0, y)
    curve = pt.sigmoid(pm.HalfNormal("rate", 2) * (day - pm.Normal("middle", 20, 10)))
    pm.Normal("y", pm.HalfNormal("top", 10) * curve, pm.HalfNormal("sigma", 1), observed=y)


def build_broken_stick(data):
    x = data.rng.uniform(0, 10, data.size)
    y = data.add_noise(1 + 0.2 * x + 1.5 * np.maximum(x - 6.5, 0), 1)
    hinge = pm.Normal("change", 0, 5) * pt.maximum(x - pm.Uniform("knot", 0, 10), 0)
    mean = pm.Normal("intercept", 0, 10) + pm.Normal("slope", 0, 5) * x + hinge
    pm.Normal("y", mean, pm.HalfNormal("sigma", 3), observed=y)
    return {"knot": 6.5, "change": 1.5}


def simulate_change_point(data):
    year = data.rng.uniform(1850, 1960, data.size)
    return year, data.corrupt(data.rng.poisson(1 + 2 * expit((1890 - year) / 2)), 30)


def build_smooth_change_point(data):
    year, y = simulate_change_point(data)
    fraction = pt.sigmoid((year - pm.Uniform("switch", 1850, 1960)) / 2)
    rate = pm.Exponential("early", 1) * (1 - fraction) + pm.Exponential("late", 1) * fraction
    pm.Poisson("y", rate, observed=y)


def build_step_change_point(data):
    year, y = simulate_change_point(data)
    is_early = year < pm.Uniform("switch", 1850, 1960)
    rate = pt.switch(is_early, pm.Exponential("early", 1), pm.Exponential("late", 1))
    pm.Poisson("y", rate, observed=y)
    return {"switch": 1890.0}


def build_discrete_change_point(data):
    year, y = simulate_change_point(data)
    is_early = year < pm.DiscreteUniform("switch", 1850, 1960)
    rate = pt.switch(is_early, pm.Exponential("early", 1), pm.Exponential("late", 1))
    pm.Poisson("y", rate, observed=y)


def build_oral_absorption(data):
    time = data.rng.uniform(0.2, 24, data.size)
    y = np.exp(data.add_noise(np.log(10 * (np.exp(-0.15 * time) - np.exp(-1.2 * time))), 0.2))
    elimination, absorption = pm.LogNormal("elimination", -2, 1), pm.LogNormal("absorption", 0, 1)
    shape = pt.exp(-elimination * time) - pt.exp(-absorption * time)
    mean = pm.Normal("log_size", 0, 5) + pt.log(shape)
    pm.LogNormal("y", mean, pm.HalfNormal("sigma", 1), observed=y)


def build_seasonal_cycle(data):
    time = data.rng.uniform(0, 60, data.size)
    y = data.add_noise(2 * np.sin(2 * np.pi * time / 11 + 1), 1)
    phase = 2 * np.pi * time / pm.Uniform("period", 5, 20) + pm.Uniform("phase", -np.pi, np.pi)
    mean = pm.HalfNormal("amplitude", 5) * pt.sin(phase)
    pm.Normal("y", mean, pm.HalfNormal("sigma", 3), observed=y)
    return {"period": 11.0, "phase": 1.0, "amplitude": 2.0}
