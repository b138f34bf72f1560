"""The factorization and the likelihood, against dense algebra and finite differences."""

import numpy as np
import pandas as pd
import pytest
from scipy.stats import multivariate_normal

import hellingerpm as hpm
from hellingerpm.mixed.fitting.factorization import compute_quadratic_forms
from hellingerpm.mixed.fitting.residuals import compute_group_residuals, compute_row_residuals
from hellingerpm.mixed.fitting.weights import build_weighting

FORMULA = "y ~ x + (x | a/b) + (x || c)"


@pytest.fixture(scope="module")
def data():
    rng = np.random.default_rng(0)
    table = pd.DataFrame({name: rng.integers(n, size=150) for name, n in zip("abc", (6, 3, 5))})
    table["x"] = rng.normal(size=150)
    eta = sum(rng.normal(size=18)[g] for g in (table.a, 3 * table.a + table.b, table.c))
    eta = (eta + (1 + rng.normal(size=6)[table.a]) * table.x) / 3
    return table.assign(
        y=eta + rng.normal(size=150) / 2,
        count=rng.poisson(np.exp(eta)),
        size=rng.gamma(4, np.exp(eta) / 4),
    )


def evaluate_interior(model):
    """Return the likelihood near the fit, with every covariance positive definite."""
    likelihood = model.fit("mle").solution.estimate.likelihood
    problem, theta = likelihood.problem, likelihood.theta.copy()
    for factor, entries in zip(problem.factors, problem.covariance_slices):
        theta[entries] += 0.05 * np.einsum("kii->k", factor.unit_matrices)
    return likelihood.evaluate_nearby(theta)


def build_dense_design(likelihood):
    return likelihood.design.multiply(np.eye(likelihood.problem.effect_count)).T


def test_factorization_of_nested_and_crossed_factors_matches_dense_algebra(data):
    likelihood = evaluate_interior(hpm.Model(FORMULA, data))
    pattern, Z = likelihood.problem.pattern, build_dense_design(likelihood)
    assert (pattern.head_size, pattern.tail_size) == (48, 10)
    H = np.eye(58) + Z.T * likelihood.rows.weighted_information @ Z
    factorization = likelihood.factorization
    assert factorization.compute_log_determinant() == pytest.approx(np.linalg.slogdet(H)[1])
    np.testing.assert_allclose(factorization.solve(H), np.eye(58), atol=1e-10)
    forms = compute_quadratic_forms(
        pattern.positions, likelihood.design.columns, factorization.compute_selected_inverse()
    )
    np.testing.assert_allclose(forms, np.diag(Z @ np.linalg.solve(H, Z.T)))


def test_normal_likelihood_and_residuals_match_the_marginal_distribution(data):
    likelihood = evaluate_interior(hpm.Model(FORMULA, data))
    regression, Z = likelihood.problem.regression, build_dense_design(likelihood)
    X, y = regression.columns.T, regression.y
    V = Z @ Z.T + np.exp(2 * likelihood.theta[2]) * np.eye(150)
    loadings = np.linalg.solve(V, X)
    expected = multivariate_normal(X @ likelihood.theta[:2], V).logpdf(y)
    expected -= np.linalg.slogdet(X.T @ loadings / (2 * np.pi))[1] / 2
    assert likelihood.value == pytest.approx(expected)
    P = np.linalg.inv(V) - loadings @ np.linalg.solve(X.T @ loadings, loadings.T)
    residuals = compute_row_residuals(likelihood, np.ones((1, 150)))[0][0]
    np.testing.assert_allclose(residuals, P @ y / np.sqrt(P.diagonal()), atol=1e-8)


def test_residuals_do_not_depend_on_their_own_weight(data):
    likelihood = evaluate_interior(hpm.Model(FORMULA, data))
    ones = [np.ones(factor.group_count) for factor in likelihood.problem.factors]
    rows, groups = np.ones((1, 150)), [own.copy() for own in ones]
    rows[0, 4], groups[1][2] = 0.3, 0.0
    by_row = likelihood.evaluate_nearby(likelihood.theta, build_weighting(likelihood, rows, ones))
    assert compute_row_residuals(by_row, rows)[0][0, 4] == pytest.approx(
        compute_row_residuals(likelihood, np.ones((1, 150)))[0][0, 4]
    )
    weighting = build_weighting(likelihood, np.ones((1, 150)), groups)
    by_group = likelihood.evaluate_nearby(likelihood.theta, weighting)
    first, second = (compute_group_residuals(own, 1)[2] for own in (by_group, likelihood))
    assert first @ first == pytest.approx(second @ second, rel=0.01)


@pytest.mark.parametrize(
    ("response", "family"), [("y", "normal"), ("count", "poisson"), ("size", "gamma")]
)
def test_gradient_matches_finite_differences(data, response, family):
    likelihood = evaluate_interior(hpm.Model(FORMULA.replace("y", response), data, family))
    differences = [
        np.diff([likelihood.evaluate_nearby(likelihood.theta + s * step).value for s in (-1, 1)])[0]
        for step in 1e-4 * np.eye(likelihood.theta.size)
    ]
    np.testing.assert_allclose(likelihood.gradient, np.array(differences) / 2e-4, 2e-3, 2e-3)
