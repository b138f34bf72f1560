"""Simulated data from each family, drawn with NumPy alone."""

import numpy as np
from scipy.special import expit

TRIALS = 12
# Each entry has the intercept, a function that draws responses, and the true dispersion.
FAMILIES = {
    "normal": (1.0, lambda rng, eta: rng.normal(eta, 2.0), {"sigma": 2.0}),
    "student_t": (1.0, lambda rng, eta: eta + 2 * rng.standard_t(4, eta.size), {"sigma": 2.0}),
    "laplace": (1.0, lambda rng, eta: rng.laplace(eta, 2.0), {"b": 2.0}),
    "lognormal": (1.0, lambda rng, eta: rng.lognormal(eta, 0.6), {"sigma": 0.6}),
    "gamma": (1.0, lambda rng, eta: rng.gamma(3.0, np.exp(eta) / 3), {"alpha": 3.0}),
    "weibull": (1.0, lambda rng, eta: np.exp(eta) * rng.weibull(1.5, eta.size), {"alpha": 1.5}),
    "exponential": (1.0, lambda rng, eta: rng.exponential(np.exp(eta)), {}),
    "beta": (-0.5, lambda rng, eta: rng.beta(10 * expit(eta), 10 * expit(-eta)), {"nu": 10.0}),
    "poisson": (1.0, lambda rng, eta: rng.poisson(np.exp(eta)), {}),
    "negative_binomial": (
        1.5,
        lambda rng, eta: rng.poisson(rng.gamma(3, np.exp(eta) / 3)),
        {"alpha": 3.0},
    ),
    "binomial": (-0.5, lambda rng, eta: rng.binomial(TRIALS, expit(eta)), {}),
    "bernoulli": (-0.5, lambda rng, eta: rng.binomial(1, expit(eta)), {}),
}


def make_design(rng, row_count, column_count):
    """Return an intercept and standard normal predictors."""
    return np.column_stack([np.ones(row_count), rng.normal(size=(row_count, column_count - 1))])


def simulate_clean(family, rng, row_count, column_count):
    """Return a design, responses, the true coefficients, and the model's keywords."""
    intercept, draw_responses, _ = FAMILIES[family]
    X = make_design(rng, row_count, column_count)
    beta = np.r_[
        intercept, np.resize([0.5, -0.3], column_count - 1) / max(1, np.sqrt(column_count / 4))
    ]
    model_keywords = {"family": family} | ({"trials": TRIALS} if family == "binomial" else {})
    return X, draw_responses(rng, X @ beta).astype(float), beta, model_keywords


def simulate_contaminated(family, rng, row_count, column_count):
    """Return `simulate_clean` with 15% response outliers, or 10% mislabeled leverage points."""
    X, y, beta, model_keywords = simulate_clean(family, rng, row_count, column_count)
    outliers = rng.permutation(row_count)[
        : row_count * (10 if family == "bernoulli" else 15) // 100
    ]
    if family in ("bernoulli", "binomial"):
        X[outliers, 1:2] += 10
        y[outliers] = 0 if column_count > 1 else y.max()
    elif family == "beta":
        y[outliers] = rng.uniform(0.999, 0.9999, outliers.size)
    elif family in ("normal", "student_t", "laplace"):
        y[outliers] += rng.normal(60, 5, outliers.size)
        X[outliers[::2], 1:2] += 5
    else:
        y[outliers] = np.round(20 * y[outliers] + 200)
    return X, y, beta, model_keywords
