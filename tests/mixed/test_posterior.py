"""The posterior of a mixed model, against quadrature and against its PyMC model."""

import numpy as np
import pymc as pm
import pytest
from pymc.model.transform.conditioning import remove_value_transforms
from support.mixed import simulate_groups

import hellingerpm as hpm
from hellingerpm.mixed.posterior.joint_density import JointDensity, ParameterCoordinates

QUIET = {"random_seed": 0, "progressbar": False}


def build_density(model):
    target = model.specification.prepare_posterior("hellinger").target
    return JointDensity(target, ParameterCoordinates(target))


@pytest.fixture(scope="module")
def contaminated_model():
    data = simulate_groups(0, group_count=15, slope_sd=0.5)
    data["y"] += 15 * (data.g == 2) + 1e300 * (data.index == 40)
    return hpm.Model("y ~ x + (x | g)", data)


@pytest.mark.parametrize("options", [{}, {"tune": 200}], ids=["collapsed", "nuts"])
def test_draws_match_quadrature_with_few_groups(options):
    data = simulate_groups(1, group_count=6, size=5, sd=0.5)
    model = hpm.Model("y ~ (1 | g)", data)
    tree = model.sample(600, 2, "standard", **QUIET, **options)
    target = model.specification.prepare_posterior("standard").target
    (mean, log_sigma), (mean_scale, sigma_scale) = target.fixed_prior
    sd_scale = target.sd_prior_scales[0].item() * target.problem.regression.response_scale
    y = data.y.to_numpy().reshape(6, 5)
    sigma, sd = np.meshgrid(np.linspace(0.3, 3, 200), np.linspace(0.005, 8, 800))
    between = sd**2 + sigma**2 / 5
    total = between / 6 + mean_scale**2
    logp = -24 * np.log(sigma) - 5 * y.var(axis=1).sum() / (2 * sigma**2)
    logp -= 2.5 * np.log(between) + 3 * y.mean(axis=1).var() / between
    logp -= (np.log(total) + (y.mean() - mean) ** 2 / total + (sd / sd_scale) ** 2) / 2
    logp -= np.log(sigma) + ((np.log(sigma) - log_sigma) / sigma_scale) ** 2 / 2
    for name, values in (("sigma", sigma), ("group_sd", sd)):
        draws = tree["posterior"][name]
        expected = np.average(values, weights=np.exp(logp - logp.max()))
        assert abs(draws.mean() - expected) < 4 * draws.std() / np.sqrt(500)
    assert not tree["sample_stats"]["diverging"].any()


def test_chains_mix_when_a_standard_deviation_is_a_few_errors_from_zero():
    model = hpm.Model("y ~ x + (1 | g)", simulate_groups(4, group_count=80, size=5, sd=0.35))
    statistics = model.sample(500, 2, **QUIET)["sample_stats"]
    assert statistics["log_weight"].max() < 2 and statistics["acceptance_rate"].mean() > 0.6


def test_gradient_matches_finite_differences(contaminated_model):
    counts = simulate_groups(2, group_count=8).assign(h=lambda table: table.index % 5)
    counts["y"] = np.random.default_rng(2).poisson(np.exp(counts.eta))
    for model in (contaminated_model, hpm.Model("y ~ x + (x || g) + (1 | h)", counts, "poisson")):
        density = build_density(model)
        evaluate = density.compute_logp_and_gradient
        vector = np.random.default_rng(0).normal(size=density.dimension) / 2
        steps = 1e-5 * np.eye(vector.size)
        expected = [(evaluate(vector + s)[0] - evaluate(vector - s)[0]) / 2e-5 for s in steps]
        np.testing.assert_allclose(evaluate(vector)[1], expected, atol=2e-3)


def test_pymc_model_has_the_density_of_the_direct_sampler(contaminated_model):
    model, density = contaminated_model.to_pymc(), build_density(contaminated_model)
    problem = density.target.problem
    basis = problem.regression.response_scale * problem.factors[0].basis
    evaluate = remove_value_transforms(model).compile_logp(mode="FAST_COMPILE")

    def convert_vector(vector):
        draw = density.compute_draw(vector)
        covariance = problem.build_covariances(draw)[0]
        sds = np.sqrt(covariance.diagonal())
        return np.r_[
            problem.regression.to_reported(draw[None, :3])[0],
            sds * basis.diagonal(),
            (1 + covariance[0, 1] / sds.prod()) / 2,
            (draw[6:].reshape(-1, 2) @ basis.T).ravel(),
        ]

    differences, steps = [], 1e-7 * np.eye(density.dimension)
    for vector in np.random.default_rng(0).normal(size=(3, density.dimension)) / 2:
        values = convert_vector(vector)
        point = dict(zip(["sigma", "g_sd_0", "g_sd_1", "g_partial_corr_1_0"], values[2:6]))
        point |= {"coef": values[:2], "g_effect": values[6:].reshape(-1, 2)}
        jacobian = [(convert_vector(vector + step) - values) / 1e-7 for step in steps]
        logp = evaluate(point) + np.linalg.slogdet(jacobian)[1]
        differences.append(logp - density.compute_logp_and_gradient(vector)[0])
    assert np.ptp(differences) < 1e-3


def test_posterior_resists_outliers_and_predicts_known_and_new_groups(contaminated_model):
    fit, tree = contaminated_model.fit(), contaminated_model.sample(400, 2, **QUIET)
    draws = tree["posterior"].to_dataset().median(("chain", "draw"))
    for name in ("coef", "sigma", "group_sd"):
        assert (abs(draws[name] - fit.params[name]) < 0.8 * fit.se[name]).all()
    assert abs(draws["g_effect"][2, 0] - fit.group_effects["g"][2, 0]) < 0.2
    means = contaminated_model.predict(tree, {"x": [0.0] * 3, "g": [1, 98, 98]}, random_seed=0)
    np.testing.assert_array_equal(means[..., 1], means[..., 2])
    assert means[..., 1].std() > 2 * means[..., 0].std()


def test_user_priors_reach_the_pymc_model():
    priors = {"x": pm.Normal.dist(3, 0.01), "x|g": pm.Uniform.dist(2, 2.1), "group_corr": 1.0}
    model = hpm.Model("y ~ x + (x | g)", simulate_groups(3), priors=priors)
    assert "LKJ(1)" in repr(model)
    prior = model.sample_prior_predictive(300, random_seed=0)["prior"]
    assert abs(prior["coef"][..., 1] - 3).max() < 0.05
    assert abs(prior["group_sd"][..., 1] - 2.05).max() <= 0.05
    assert prior["group_corr"].std().item() == pytest.approx(3**-0.5, abs=0.05)
