"""Weighted least squares and its residual analysis."""

import numpy as np
from scipy.optimize import least_squares

from hellingerpm.grid import estimate, simulate
from hellingerpm.grid.estimators.least_squares import analyze_residuals


def test_residual_analysis_removes_convergence_error(small_case):
    solution = estimate(small_case.network, small_case.simulate_meters()).solution
    equations, fit = solution.equations, solution.estimate
    perturbed = fit.state + 1e-5 * equations.free * np.arange(len(fit.state))
    linearized = analyze_residuals(
        equations, equations.allocate_gain(), perturbed, fit.accepted
    ).residuals
    assert (
        abs(equations.compute_residuals(perturbed) - equations.compute_residuals(fit.state)).max()
        > 0.05
    )
    np.testing.assert_allclose(linearized, equations.compute_residuals(fit.state), atol=2e-3)


def test_least_squares_and_covariance_match_scipy(small_case):
    meters = small_case.simulate_meters()

    def residuals(x):
        true_values = simulate(small_case.network, np.r_[0, x[:9]], x[9:])["true_value"]
        return (meters["value"] - true_values) / meters["std_dev"]

    reference = least_squares(
        residuals, np.r_[small_case.va[1:], small_case.vm], x_scale="jac", ftol=1e-12
    )
    fit = estimate(small_case.network, meters, method="mle")
    values = np.r_[fit.params["va_degree"][1:], fit.params["vm_pu"]]
    np.testing.assert_allclose(values, reference.x, atol=1e-6)
    covariance = np.linalg.inv(reference.jac.T @ reference.jac)
    np.testing.assert_allclose(fit.cov[1:, 1:], covariance, rtol=1e-3, atol=1e-8)
    np.testing.assert_allclose(np.r_[fit.se["va_degree"], fit.se["vm_pu"]] ** 2, np.diag(fit.cov))
