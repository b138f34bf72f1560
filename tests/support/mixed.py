"""Simulated data for the tests of mixed models."""

import numpy as np
import pandas as pd


def simulate_groups(seed, group_count=30, size=8, sd=1.0, slope_sd=0.0):
    """Return a table with the predictor ``eta = 1 + x / 2 + effects``, and ``y = eta + noise``."""
    rng = np.random.default_rng(seed)
    g = np.repeat(np.arange(group_count), size)
    x = rng.normal(size=g.size)
    effects = rng.normal(size=(2, group_count)) * [[sd], [slope_sd]]
    eta = 1 + x / 2 + effects[0, g] + effects[1, g] * x
    return pd.DataFrame({"g": g, "x": x, "eta": eta, "y": eta + rng.normal(size=g.size)})


def compute_distance(fit, reference):
    """Return the largest difference between two fits, in standard errors of `reference`."""
    (values, *_), (expected, errors, *_) = fit.table(), reference.table()
    return np.abs((values - expected) / errors).max()
