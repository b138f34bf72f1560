"""The posterior density and its PyMC model."""

import numpy as np
import pymc as pm
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import hellingerpm as hpm
from hellingerpm.grid import estimate
from hellingerpm.grid.specification import build_specification


@pytest.mark.parametrize("likelihood", ["hellinger", "standard"])
def test_pymc_model_matches_sampled_density(small_case, likelihood):
    specification = build_specification(
        small_case.network, small_case.simulate_meters(0, 0.05), "ac", "auto"
    )
    posterior = specification.prepare_posterior(likelihood).density
    model = specification.to_pymc(likelihood)
    evaluate = model.compile_fn(
        [model.logp(), *model.replace_rvs_by_values([model["state"]])],
        inputs=model.value_vars,
        mode="FAST_COMPILE",
    )
    rng, start, differences, points = np.random.default_rng(0), model.initial_point(), [], []
    for _ in range(2):
        logp, state = evaluate({name: rng.normal(size=own.shape) for name, own in start.items()})
        offset = state - posterior.center[posterior.free]
        points.append(np.linalg.solve(posterior.covariance_factor, offset))
        differences.append(logp - posterior.compute_logp_and_gradient(points[-1])[0])
    assert differences[0] == pytest.approx(differences[1])
    first, second = points
    forward, backward = (
        posterior.compute_logp_and_gradient(first + h * second)[0] for h in (1e-4, -1e-4)
    )
    slope = posterior.compute_logp_and_gradient(first)[1] @ second
    assert slope == pytest.approx((forward - backward) / 2e-4, rel=1e-5)


def test_posterior_is_robust_to_bad_meters(small_case):
    meters = small_case.simulate_meters(bad_fraction=0.05)
    meters.loc[20, "value"] = 1e300
    fit = estimate(small_case.network, meters)
    tree = fit.sample(500, chains=2, random_seed=0, progressbar=False)
    table = hpm.compare({"fit": fit, "posterior": tree}).sel(parameter=fit.cov["parameter"][1:])
    center, sd = table["estimate"].values, table["sd"].values
    assert (abs(center[1] - center[0]) < 0.8 * sd[0]).all()
    assert ((sd[1] > 0.85 * sd[0]) & (sd[1] < 1.4 * sd[0])).all()
    assert tree["robustness"]["outlier"].values.tolist() == fit.outliers.values.tolist()
    replicated = pm.sample_posterior_predictive(
        tree, fit.to_pymc(), random_seed=0, progressbar=False
    )["posterior_predictive"]["reading"]
    expected = fit.predict_draws(tree).sel(obs=replicated["obs"]).mean(("chain", "draw"))
    errors = replicated.mean(("chain", "draw")) - expected
    assert (abs(errors.values) < 0.2 * meters["std_dev"][replicated["obs"].values]).all()


def test_standard_posterior_has_the_normal_log_likelihood(small_case):
    meters = small_case.simulate_meters()
    fit = estimate(small_case.network, meters)
    tree = fit.sample(5, 1, "standard", random_seed=0, tune=20, progressbar=False)
    expected = stats.norm.logpdf(meters["value"], fit.predict_draws(tree), meters["std_dev"])
    assert_allclose(tree["log_likelihood"]["reading"], expected, atol=1e-6)
