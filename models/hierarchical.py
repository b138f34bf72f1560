"""Random intercepts for twelve laboratories. A tenth of the simulated readings are gross errors."""

import numpy as np
import pymc as pm

import hellingerpm as hpm

rng = np.random.default_rng(2)
lab, dose = np.arange(180) % 12, rng.normal(size=180)
reading = rng.normal(2, 1, 12)[lab] + 0.7 * dose + rng.normal(0, 0.5, 180)
reading[:18] += rng.uniform(4, 8, 18)

with pm.Model(coords={"lab": list("ABCDEFGHIJKL")}) as trial:
    mu, tau = pm.Normal("mu", 0, 10), pm.HalfNormal("tau", 3)
    mean = pm.Normal("level", mu, tau, dims="lab")[lab] + pm.Normal("slope", 0, 5) * dose
    pm.Normal("reading", mean, pm.HalfNormal("sigma", 3), observed=reading)

model = hpm.Model.from_pymc(trial)
print("The true values are mu = 2, tau = 1, slope = 0.7 and sigma = 0.5.\n")
print(model.fit().summary(), end="\n\n")

results = {
    "posterior": model.sample(random_seed=1),
    "ordinary posterior": model.sample(likelihood="standard", random_seed=1),
}
table = hpm.compare(results).sel(parameter=["mu", "tau", "slope", "sigma"])
print(table.to_dataframe().round(2))
