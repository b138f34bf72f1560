import logging
from types import SimpleNamespace

import numpy as np
import pymc as pm
import pytest

import hellingerpm as hpm

logging.getLogger("pymc").setLevel(logging.ERROR)


def build_saturation_model(x, y):
    with pm.Model(coords={"run": [f"run {k}" for k in range(len(x))]}) as model:
        dose = pm.Data("dose", x, dims="run")
        top, half = pm.HalfNormal("top", 20), pm.HalfNormal("half", 10)
        sigma = pm.HalfNormal("sigma", 2)
        pm.Deterministic("gain", top / half)
        mean = pm.Deterministic("mean", top * dose / (half + dose), dims="run")
        pm.Normal("y", mean, sigma, observed=y, dims="run")
    return model


@pytest.fixture(scope="session")
def curve():
    """A saturation curve whose first 20 of 100 responses are gross."""
    rng = np.random.default_rng(1)
    x, is_outlier = rng.uniform(0, 10, 100), np.arange(100) < 20
    y = 5 * x / (1.5 + x) + 0.2 * rng.normal(size=100) + is_outlier * rng.uniform(1.5, 3, 100)
    original = build_saturation_model(x, y)
    model = hpm.Model.from_pymc(original)
    return SimpleNamespace(
        x=x,
        y=y,
        is_outlier=is_outlier,
        build=build_saturation_model,
        original=original,
        model=model,
        fit=model.fit(),
    )


@pytest.fixture(scope="session")
def groups():
    """Twelve groups of 15 rows with random intercepts, and a tenth of the responses gross."""
    rng = np.random.default_rng(2)
    group, x, effects = np.arange(180) % 12, rng.normal(size=180), rng.normal(2, 1, 12)
    clean, is_outlier = (
        effects[group] + 0.7 * x + 0.5 * rng.normal(size=180),
        rng.permutation(180) < 18,
    )

    def build(y, rows=slice(None), centered=True):
        with pm.Model(coords={"site": list("abcdefghijkl")}) as model:
            mu, tau = pm.Normal("mu", 0, 10), pm.HalfNormal("tau", 3)
            if centered:
                effect = pm.Normal("effect", mu, tau, dims="site")
            else:
                z = pm.Normal("z", dims="site")
                effect = pm.Deterministic("effect", mu + tau * z, dims="site")
            mean = effect[group[rows]] + pm.Normal("slope", 0, 5) * x[rows]
            pm.Normal("y", mean, pm.HalfNormal("sigma", 3), observed=y[rows])
        return hpm.Model.from_pymc(model)

    y = clean + is_outlier * rng.uniform(4, 8, 180)
    return SimpleNamespace(
        group=group, x=x, y=y, is_outlier=is_outlier, build=build, fit=build(y).fit()
    )
