"""Faults per machine, as a Poisson regression with exposure. Ten counters were never reset."""

import numpy as np
import pandas as pd

import hellingerpm as hpm

rng = np.random.default_rng(1)
machines = pd.DataFrame(
    {
        "age": rng.uniform(0, 10, 200),
        "site": rng.choice(["north", "south", "west"], 200),
        "months": rng.integers(6, 25, 200),
    }
)
machines["faults"] = rng.poisson(machines.months * np.exp(-1.5 + 0.15 * machines.age))
machines.loc[:9, "faults"] += 80

machines["log_months"] = np.log(machines.months)
model = hpm.Model("faults ~ age + site", machines, family="poisson", offset="log_months")
fit = model.fit()
print(fit.summary(), end="\n\n")

print("The true model has an intercept of -1.5, a slope of 0.15 and no effect of the site.")
table = hpm.compare({"hellinger": fit, "mle": model.fit(method="mle")})
print(table["estimate"].to_pandas().T.round(3), end="\n\n")
print(fit.wald_test("site = 0"), end="\n\n")

print("Faults in a year, at the ages of 1 and 8:")
year = fit.predict({"age": [1, 8], "site": "north", "log_months": np.log(12)})
print(year["response_interval"].to_pandas().assign(mean=year["mean"]).round(1))
