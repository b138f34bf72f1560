"""Waiting times from a gamma distribution, of which one in twenty was logged in the wrong unit."""

import numpy as np

import hellingerpm as hpm

minutes = np.random.default_rng(1).gamma(shape=3, scale=2, size=400)
minutes[::20] *= 60

model = hpm.Model.from_sample(minutes, family="gamma")
fit = model.fit()
print(fit.summary(), end="\n\n")

print("The true values are alpha = 3, beta = 0.5.")
results = {"hellinger": fit, "mle": model.fit(method="mle")}
print(hpm.compare(results).to_dataframe().round(3))

fit.plot().set_xlabel("minutes").figure.savefig("skewed_sample.png", dpi=130)
print("\nThe plot is saved to skewed_sample.png.")
