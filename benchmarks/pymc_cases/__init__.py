"""PyMC models in the forms that users write, on simulated data.

Each `build_*` function adds one model to the `pm.Model` in context. It may return initial values,
which only `pm.sample` receives.
"""

import numpy as np
import pymc as pm

from . import censoring, curves, distributions, latent

CASES = {
    name.removeprefix("build_"): function
    for module in (censoring, distributions, curves, latent)
    for name, function in vars(module).items()
    if name.startswith("build_")
}


class Simulation:
    """`clean_count` clean rows, followed by `outlier_count` corrupted ones."""

    def __init__(self, seed, clean_count, outlier_count):
        self._seeds = np.random.SeedSequence(seed)
        self.size = clean_count + outlier_count
        self.is_outlier = np.arange(self.size) >= clean_count
        self.x = self.rng.normal(size=self.size)

    @property
    def rng(self):
        """A new generator, so that the clean rows do not depend on `outlier_count`."""
        return np.random.default_rng(self._seeds.spawn(1)[0])

    def corrupt(self, clean, corrupted):
        """Return `clean`, with `corrupted` in the outliers' rows."""
        return np.where(self.is_outlier, corrupted, clean)

    def add_noise(self, mean, sigma):
        """Return normal responses, with the outliers shifted up by 8 to 15 `sigma`."""
        shifts = self.is_outlier * self.rng.uniform(8, 15, self.size)
        return mean + sigma * (self.rng.normal(size=self.size) + shifts)

    def add_linear_predictor(self):
        """Add an intercept and a slope to the model in context, and return their predictor."""
        return pm.Normal("intercept", 0, 5) + pm.Normal("slope", 0, 5) * self.x


def build_case(name, seed, clean_count, outlier_count):
    """Return the model `name`, and its initial values for `pm.sample`."""
    with pm.Model() as model:
        initial_values = CASES[name](Simulation(seed, clean_count, outlier_count))
    return model, initial_values
