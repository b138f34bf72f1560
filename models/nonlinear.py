"""An enzyme's saturation curve, written in PyMC. A fifth of the simulated assays failed."""

import numpy as np
import pymc as pm

import hellingerpm as hpm

rng = np.random.default_rng(1)
substrate = rng.uniform(0, 10, 100)
rate = 5 * substrate / (1.5 + substrate) + rng.normal(0, 0.2, 100)
rate[:20] *= rng.uniform(0, 0.3, 20)

with pm.Model() as enzyme:
    x = pm.Data("substrate", substrate)
    top, half = pm.HalfNormal("top", 20), pm.HalfNormal("half", 10)
    pm.Normal("rate", top * x / (half + x), pm.HalfNormal("sigma", 2), observed=rate)

model = hpm.Model.from_pymc(enzyme)
fit = model.fit()
print("The true values are top = 5, half = 1.5 and sigma = 0.2.\n")
print(fit.summary(), end="\n\n")

results = {
    "posterior": model.sample(random_seed=1),
    "ordinary posterior": model.sample(likelihood="standard", random_seed=1),
}
print(hpm.compare(results).to_dataframe().round(2), end="\n\n")
print("The rate at a substrate of 20:")
print(fit.predict({"substrate": [20.0]}).to_dataframe().round(2))
