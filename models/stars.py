"""Four giant stars turn the ordinary slope negative. The Hellinger fit rejects them."""

import matplotlib.pyplot as plt

import hellingerpm as hpm

model = hpm.Model("log_light ~ log_Te", hpm.load_data("stars"))
fit = model.fit()
print(fit.summary(), end="\n\n")

results = {
    "Hellinger posterior": model.sample(2000, random_seed=1),
    "ordinary posterior": model.sample(2000, likelihood="standard", random_seed=1),
    "Hellinger bootstrap": fit.bootstrap(draws=4000, random_seed=1),
    "Hellinger fit": fit,
}
print(hpm.compare(results).to_dataframe().round(2))

figure, (left, right) = plt.subplots(1, 2, figsize=(10, 3.9), layout="constrained")
fits = {"Hellinger fit": fit, "least squares": model.fit(method="mle")}
hpm.plots.plot_fit(fits, left, bands=False, labels=False)
left.annotate("four giants", (3.53, 6.0), color="#D55E00", va="center")
left.set(xlabel="log surface temperature", ylabel="log light intensity")
left.spines[["top", "right"]].set_visible(False)
hpm.plot_compare(results, var_names="coef[log_Te]", ax=right)
right.set_xlabel("slope, with medians and 95% intervals")
figure.get_layout_engine().set(wspace=0.06)
figure.savefig("stars.png", dpi=150)
print("\nThe plot is saved to stars.png.")
