"""Densities against SciPy, and gradients and Fisher matrices against finite differences."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats
from scipy.special import expit

import hellingerpm as hpm
from hellingerpm.estimation.kde import average_over_intervals, bin_intervals
from hellingerpm.families.builtin import FAMILIES
from hellingerpm.regression.objectives.row_objective import LikelihoodObjective
from hellingerpm.regression.posterior.sampling import compile_log_posterior

exp = np.exp
# SciPy's distribution at the predictor and the nuisance coordinates.
SCIPY = {
    "normal": lambda eta, s: stats.norm(eta, exp(s)),
    "student_t": lambda eta, s, nu: stats.t(exp(nu), eta, exp(s)),
    "lognormal": lambda eta, s: stats.lognorm(exp(s), scale=exp(eta)),
    "gamma": lambda eta, a: stats.gamma(exp(a), scale=exp(eta - a)),
    "weibull": lambda eta, a: stats.weibull_min(exp(a), scale=exp(eta)),
    "exponential": lambda eta: stats.expon(scale=exp(eta)),
    "beta": lambda eta, nu: stats.beta(expit(eta) * exp(nu), expit(-eta) * exp(nu)),
    "poisson": lambda eta: stats.poisson(exp(eta)),
    "negative_binomial": lambda eta, a: stats.nbinom(exp(a), expit(a - eta)),
    "binomial": lambda eta: stats.binom(9, expit(eta)),
    "bernoulli": lambda eta: stats.bernoulli(expit(eta)),
}


def compute_log_density(distribution, y):
    return distribution.logpdf(y) if hasattr(distribution.dist, "pdf") else distribution.logpmf(y)


def compute_central_differences(function, parameters, step=1e-5):
    return np.array(
        [
            function(parameters + h) - function(parameters - h)
            for h in step * np.eye(parameters.size)
        ]
    ) / (2 * step)


def simulate_model(name, row_count, seed=0):
    rng = np.random.default_rng(seed)
    X = np.c_[np.ones(row_count), rng.uniform(-1, 1, row_count)]
    nuisance = [0.9, 1.5][: len(FAMILIES[name].nuisance)]
    y = SCIPY[name](X @ [0.4, 0.6], *nuisance).rvs(random_state=rng)
    return hpm.Model.from_arrays(X, y, name, trials=9 if name == "binomial" else None)


@pytest.mark.parametrize("name", SCIPY)
def test_gradient_and_normal_scores_against_scipy(name):
    problem = simulate_model(name, 50).specification.problem
    family, theta = (
        problem.family,
        np.array([0.3, 0.2, 0.7, 1.2])[: 2 + len(problem.family.nuisance)],
    )

    def build_distribution(parameters):
        return SCIPY[name](parameters[:2] @ problem.columns, *parameters[2:])

    objective = LikelihoodObjective(problem)
    objective.evaluate_rows(theta[None])
    assert_allclose(
        objective.logp[0], compute_log_density(build_distribution(theta), problem.y), atol=1e-10
    )
    expected = compute_central_differences(
        lambda parameters: compute_log_density(build_distribution(parameters), problem.y).sum(),
        theta,
    )
    assert_allclose(objective.gradient[0], expected, rtol=1e-6, atol=1e-6)
    upper = family.compute_quantile_residuals(objective.y, objective.point, objective.logp)[1]
    assert_allclose(stats.norm.cdf(upper[0]), build_distribution(theta).cdf(problem.y), atol=1e-6)


@pytest.mark.parametrize("name", SCIPY)
def test_fisher_matrix_is_the_curvature_of_the_likelihood(name):
    solution = simulate_model(name, 40_000).fit("mle").solution
    objective = LikelihoodObjective(solution.problem)

    def gradient(parameters):
        objective.evaluate_rows(parameters[None])
        return objective.gradient[0]

    curvature = -compute_central_differences(gradient, solution.theta)
    fisher = solution.compute_precision()
    units = np.sqrt(np.outer(fisher.diagonal(), fisher.diagonal()))
    # The observed curvature differs by noise of a few times 1 / sqrt(n) = 0.005.
    assert_allclose(curvature / units, fisher / units, atol=0.04)


def build_contaminated_model(column_count, **keywords):
    rng = np.random.default_rng(1)
    X = np.c_[np.ones(150), rng.normal(size=(150, column_count - 1))]
    y = X.sum(axis=1) + rng.normal(size=150) + 20 * (np.arange(150) < 20)
    return hpm.Model.from_arrays(X, y, **keywords)


DENSITIES = {"marginal": (1, {}), "pooled": (3, {}), "pointwise": (3, {"sigma": 1.0})}


@pytest.mark.parametrize("density", DENSITIES)
def test_gradient_of_the_affinity(density):
    solution = (
        build_contaminated_model(DENSITIES[density][0], **DENSITIES[density][1]).fit().solution
    )
    objective, theta = solution.objective, solution.maximum + 0.05
    gradient = objective.compute_gradient(theta[None], True).gradient[0]
    assert_allclose(
        gradient,
        compute_central_differences(
            lambda parameters: objective.compute_increase(parameters[None])[0], theta
        ),
        rtol=1e-5,
    )


@pytest.mark.parametrize("density", DENSITIES)
def test_optimizer_and_posterior_evaluate_the_same_affinity(density, monkeypatch):
    # The optimizer's objective has no log-likelihood fraction.
    monkeypatch.setattr(
        "hellingerpm.inference.pseudo_likelihood._FULL_LOG_LIKELIHOOD_LEVERAGE", np.inf
    )
    model = build_contaminated_model(DENSITIES[density][0], **DENSITIES[density][1])
    posterior = model.specification.prepare_posterior("hellinger", calibrate=False)
    pymc_model = posterior.to_pymc()
    solution, target = posterior.solution, posterior.target
    problem = solution.problem
    compiled = compile_log_posterior(target)
    likelihood = pymc_model.compile_fn(
        pymc_model.datalogp, inputs=pymc_model.value_vars, mode="FAST_COMPILE"
    )
    start = pymc_model.initial_point()
    whitened = np.random.default_rng(0).normal(size=(4, solution.theta.size))
    objective_values = []
    for point in whitened:
        linked = target.center + target.covariance_factor @ point
        values = np.where(np.array(problem.links) == "log", np.exp(linked), linked)
        theta = problem.from_reported(values)
        prior = stats.norm(*target.prior).logpdf(linked).sum()
        objective_values.append(
            [evaluate_objective(density, solution, theta), compiled(point)[0] - prior]
        )
    assert_allclose(*np.diff(objective_values, axis=0).T, atol=1e-3)

    # The PyMC model's own coordinates differ, so it reports its parameters at each point.
    compute_reported = pymc_model.compile_fn(
        pymc_model.replace_rvs_by_values([pymc_model[name] for name in posterior.layout.slices]),
        inputs=pymc_model.value_vars, mode="FAST_COMPILE", on_unused_input="ignore",
    )  # fmt: skip
    objective_values = []
    for shift in (0.0, 0.5, -1.0):
        point = {name: value + shift for name, value in start.items()}
        theta = problem.from_reported(np.hstack(compute_reported(point)))
        objective_values.append([evaluate_objective(density, solution, theta), likelihood(point)])
    assert_allclose(*np.diff(objective_values, axis=0).T, atol=1e-3)


def evaluate_objective(density, solution, theta):
    """Return the optimizer's objective on the scale of the log pseudo-likelihood."""
    objective, pseudo_likelihood = solution.objective, solution.build_pseudo_likelihood()
    if density == "pointwise":
        return 4 * 1.2**1.5 / 2 * objective.compute_increase(theta[None])[0]
    linear_correction = pseudo_likelihood.data["linear_correction"] @ theta
    if density == "marginal":
        return objective.compute_increase(theta[None])[0] + linear_correction
    family, problem = solution.problem.family, solution.problem
    objective.logp = family.compute_logp_and_scores(
        objective.y, problem.compute_point(solution.theta[None])
    )[0]
    return (
        objective.compute_logp_increase(
            family.compute_logp_and_scores(objective.y, problem.compute_point(theta[None]))[0]
        )[0]
        + linear_correction
    )


def test_pointwise_affinity_has_its_closed_form():
    fit = build_contaminated_model(3, sigma=1.0).fit()
    assert_allclose(fit.affinity, np.exp(-(fit.residuals**2) / 8).mean())


def test_marginal_affinity_against_quadrature():
    y = stats.norm.ppf((np.arange(80) + 0.5) / 80) ** 3
    fit = hpm.Model.from_sample(y).fit(bandwidth=0.4)
    grid = np.linspace(-25, 25, 20_001)
    data = stats.norm.pdf(grid[:, None], y, 0.4).mean(axis=1)
    model = stats.norm.pdf(grid, fit.params.mu, np.hypot(fit.params.sigma.item(), 0.4))
    assert_allclose(fit.affinity, np.trapezoid(np.sqrt(data * model), grid), atol=2e-3)


def test_interval_binning_follows_the_normal_density():
    rng, grid = np.random.default_rng(0), np.linspace(-8.5, 8.5, 171)
    normal, table = np.exp(-(grid**2) / 2), rng.random((1, 171))
    lower = rng.uniform(-8, 7, (1, 300))
    upper = lower + rng.uniform(0.1, 1.4, (1, 300)) * np.where(lower < 0, 5, 1)
    overlap = np.minimum(upper.T, grid + 0.05) - np.maximum(lower.T, grid - 0.05)
    fractions = overlap.clip(0) * normal / (overlap.clip(0) @ normal)[:, None]
    histogram = bin_intervals(lower, upper, np.ones((1, 300)), -8.5, 0.1, normal)
    assert_allclose(histogram[0], fractions.sum(axis=0), atol=1e-9)
    assert_allclose(
        average_over_intervals(table, lower, upper, -8.5, 0.1, normal)[0], fractions @ table[0]
    )
