"""Two noisy instruments measure the same specimens, and a tenth of the readings are mixed up.

Measurement error in x attenuates the least-squares slope, and outliers bias total least squares.
The Hellinger fit to orthogonal residuals handles both. The true slope is 1.2.
"""

import numpy as np

import hellingerpm as hpm

rng = np.random.default_rng(2)
level = rng.normal(10, 2, 300)
data = {"old": level + rng.normal(0, 1.0, 300), "new": 1.2 * level + rng.normal(0, 0.5, 300)}
data["new"][:30] = rng.normal(28, 2, 30)

model = hpm.Model("new ~ old", data)
# The variance of the error in `new` over that in `old`, as repeated readings would give it.
variance_ratio = 0.5**2 / 1.0**2
fits = {
    "least squares": model.fit("mle"),
    "hellinger": model.fit(),
    "tls": model.fit("tls", variance_ratio=variance_ratio),
    "hellinger_tls": model.fit("hellinger_tls", variance_ratio=variance_ratio),
}
print(hpm.compare(fits).sel(parameter="coef[old]", drop=True).to_dataframe().round(2), end="\n\n")

hellinger_tls_fit = fits["hellinger_tls"]
print(f"{hellinger_tls_fit.outliers.sum().item()} rows rejected")
draws = hellinger_tls_fit.bootstrap(
    500, statistic=lambda r: r.params.coef.values @ [1, 15], random_seed=1
)
lower, upper = hpm.bootstrap_interval(draws, kind="bca").statistic.values
print(f"Where the old instrument should read 15, the new one reads {lower:.1f} to {upper:.1f}.")
