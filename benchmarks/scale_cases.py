"""Simulated data for the scale benchmarks."""

import numpy as np

LEVERAGE_KINDS = (
    "point mass",
    "far point mass",
    "shifted",
    "one column",
    "scattered",
    "two clusters",
    "correlated",
    "whitened shifted",
    "whitened point mass",
)


def simulate_regression(rng, row_count, column_count, outlier_fraction=0.05):
    """Return a normal design with an intercept, and responses whose coefficients are all 1."""
    X = np.c_[np.ones(row_count), rng.normal(size=(row_count, column_count - 1))]
    outliers = rng.random(row_count) < outlier_fraction
    return X, X.sum(axis=1) + rng.normal(size=row_count) + 10 * outliers


def simulate_bad_leverage(rng, kind, row_count, column_count):
    """Return a design, responses and the true coefficients. The first fifth of the rows is bad.

    The bad rows of a cluster are 10 standard deviations out in the predictors, and 30 off the fit.
    The coefficients are large, so that the responses alone do not reveal those rows.
    """
    bad_count, predictor_count = row_count // 5, column_count - 1
    Z, errors = rng.normal(size=(row_count, predictor_count)), rng.normal(size=row_count)
    directions = np.linalg.qr(rng.normal(size=(predictor_count, 2)))[0].T
    if kind == "scattered":
        Z[:bad_count] *= 5
        errors[:bad_count] += 5 * Z[:bad_count] @ directions[0]
    else:
        if kind == "one column":
            directions[0] = np.eye(predictor_count)[0]
        if kind.endswith("point mass"):
            Z[:bad_count] *= 0.1
        if kind == "far point mass":
            directions, errors[:bad_count] = 10 * directions, errors[:bad_count] + 270
        Z[:bad_count] += 10 * directions[np.arange(bad_count) % (1 + (kind == "two clusters"))]
        errors[:bad_count] += 30
    beta = 10 * rng.normal(size=column_count)
    if kind == "correlated":
        lags = np.abs(np.subtract.outer(*[np.arange(predictor_count)] * 2))
        Z = Z @ np.linalg.cholesky(0.7**lags).T
    if kind.startswith("whitened"):
        # The covariance of all rows is the identity, so principal components reveal nothing.
        Z = np.linalg.qr(Z - Z.mean(axis=0))[0] * row_count**0.5
        Z = Z @ np.linalg.qr(rng.normal(size=(predictor_count,) * 2))[0]
    X = np.c_[np.ones(row_count), Z]
    return X, X @ beta + errors, beta
