"""Calibration, the groups of a posterior tree, and its use by ArviZ and PyMC."""

import tracemalloc

import arviz as az
import numpy as np
import pymc as pm
import pytest
import xarray as xr
from numpy.testing import assert_allclose
from scipy import stats

import hellingerpm as hpm
from hellingerpm.inference.calibration import adjust_parameters

QUIET = {"random_seed": 1, "progressbar": False}
SAMPLE_DIMS = ("chain", "draw")


def simulate_line(row_count, outlier_count=0):
    rng = np.random.default_rng(0)
    x = rng.normal(size=row_count)
    return {
        "x": x,
        "y": 1 + 2 * x + rng.normal(size=row_count) + 30 * (np.arange(row_count) < outlier_count),
    }


def simulate_clusters():
    rng, cluster = np.random.default_rng(0), np.repeat(np.arange(12), 20)
    x = rng.normal(size=12)[cluster] + 0.3 * rng.normal(size=240)
    return {"x": x, "g": cluster, "y": x + rng.normal(size=12)[cluster] + rng.normal(size=240)}


def compute_slope_width(tree, prob=0.95):
    return np.ptp(np.quantile(tree.posterior.coef[..., 1], [(1 - prob) / 2, (1 + prob) / 2]))


@pytest.fixture(scope="module")
def model():
    return hpm.Model("y ~ x", simulate_line(60, outlier_count=5))


@pytest.fixture(scope="module")
def tree(model):
    return model.sample(300, 2, **QUIET)


def test_calibrated_posterior_has_the_sandwich_error():
    data = simulate_line(2000)
    data["y"] = (data["y"] - 1 - 2 * data["x"]) * (0.3 + abs(data["x"]))
    model = hpm.Model("y ~ x", data, dispersion_formula="~ 1")
    se, trees = (
        model.fit().se.coef,
        [model.sample(calibrate=flag, **QUIET) for flag in (True, False)],
    )
    calibrated, uncalibrated = (tree.posterior.coef.std(SAMPLE_DIMS) / se for tree in trees)
    assert_allclose(calibrated, 1, rtol=0.06)
    assert uncalibrated[1] < 0.7
    assert [tree.attrs["calibrated"] for tree in trees] == [1, 0]


@pytest.mark.parametrize("likelihood", ["hellinger", "standard"])
def test_posterior_of_few_clusters_has_the_t_interval(likelihood):
    model = hpm.Model("y ~ x", simulate_clusters(), cluster="g")
    fit = model.fit("mle" if likelihood == "standard" else "hellinger")
    tree = model.sample(2500, 2, likelihood, **QUIET)
    assert_allclose(compute_slope_width(tree), np.ptp(fit.interval().coef[1].values), rtol=0.12)
    # A normal posterior has a ratio of 2.91, and a t with 11 degrees of freedom 3.16.
    assert compute_slope_width(tree) / compute_slope_width(tree, 0.5) > 3.0


def test_calibration_leaves_an_informative_prior_unscaled():
    data = simulate_clusters()
    se = float(hpm.Model("y ~ x", data, cluster="g").fit().se.coef[1])
    priors = {"x": pm.Normal.dist(1, se / 10)}
    slope = (
        hpm.Model("y ~ x", data, cluster="g", priors=priors).sample(**QUIET).posterior.coef[..., 1]
    )
    assert_allclose(slope.std(), se / 10, rtol=0.06)
    assert abs(slope.mean() - 1) < se / 20


def test_posterior_and_bootstrap_carry_the_rejected_rows(model, tree, tmp_path):
    fit = model.fit()
    for result in (tree, fit.bootstrap(20, **QUIET)):
        assert_allclose(result["robustness"]["weight"], fit.weights)
        assert np.flatnonzero(result["robustness"]["outlier"]).tolist() == [0, 1, 2, 3, 4]
    tree.to_netcdf(tmp_path / "draws.nc")
    xr.testing.assert_equal(xr.load_datatree(tmp_path / "draws.nc"), tree)


@pytest.mark.parametrize("progressbar", [True, False])
def test_sample_reports_the_rejected_count_with_its_progress(model, capsys, progressbar):
    model.sample(10, 1, progressbar=progressbar)
    assert ("rejected 5 of 60 rows" in capsys.readouterr().err) == progressbar


def test_log_likelihood_fraction_decreases_with_the_row_count():
    fractions = [
        hpm.Model("y ~ x", simulate_line(row_count))
        .sample(5, 1, **QUIET)
        .attrs["log_likelihood_fraction"]
        for row_count in (6, 20, 200)
    ]
    assert fractions[0] > 0.5 > fractions[1] > 0.01 > fractions[2] > 0


def test_level_with_one_row_has_the_width_of_the_ordinary_posterior():
    data = simulate_line(40) | {"x": 1.0 * (np.arange(40) == 0)}
    model = hpm.Model("y ~ x", data)
    robust, ordinary = (
        model.sample(likelihood=name, **QUIET) for name in ("hellinger", "standard")
    )
    assert_allclose(
        compute_slope_width(robust, 0.99), compute_slope_width(ordinary, 0.99), rtol=0.2
    )


@pytest.mark.parametrize("likelihood", ["standard", "student_t"])
def test_log_likelihood_has_one_entry_for_each_observation(likelihood):
    data, counts = simulate_line(30), np.arange(30) % 3 + 1
    tree = hpm.Model("y ~ x", data, freq_weights=counts).sample(200, 2, likelihood, **QUIET)
    draws, (x, y) = tree.posterior, (np.repeat(data[name], counts) for name in "xy")
    mean, sigma = draws.coef.values @ [np.ones(60), x], draws.sigma.values[..., None]
    nu = draws.nu.values[..., None] if likelihood == "student_t" else np.inf
    assert_allclose(tree["log_likelihood"]["y"], stats.t.logpdf(y, nu, mean, sigma))
    assert az.loo(tree).n_data_points == 60


def test_pymc_log_likelihood_is_multiplied_by_the_frequencies():
    model = hpm.Model("y ~ x", simulate_line(30), freq_weights=np.arange(30) % 3 + 1)
    tree = model.sample(5, 1, "standard", **QUIET)
    pointwise = pm.compute_log_likelihood(
        tree, model=model.to_pymc("standard"), extend_inferencedata=False, progressbar=False
    )
    assert_allclose(pointwise["y"].sum("obs"), tree["log_likelihood"]["y"].sum("obs"))


def test_log_likelihood_is_optional_and_limited(model):
    assert "log_likelihood" in model.sample(5, 1, idata_kwargs={"log_likelihood": True}, **QUIET)
    large = hpm.Model("y ~ x", simulate_line(30), freq_weights=np.full(30, 10**6))
    assert "log_likelihood" not in large.sample(20, 1, "standard", **QUIET)
    with pytest.raises(ValueError, match="over the limit"):
        large.sample(20, 1, "standard", idata_kwargs={"log_likelihood": True})


def test_row_terms_sum_to_the_sampled_density(model, tree):
    target = model.specification.prepare_posterior("hellinger").target
    terms = model.specification.compute_log_pseudo_likelihood(tree)
    values = np.dstack([tree.posterior.coef, tree.posterior.sigma]).reshape(-1, 3)
    linked = np.column_stack([values[:, :2], np.log(values[:, 2])])
    theta = adjust_parameters(target.problem.from_reported(values), target.adjustment)
    remainders = (
        tree.sample_stats["lp"].values.ravel()
        - stats.norm.logpdf(linked, *target.prior).sum(axis=1)
        - theta @ target.likelihood.data["linear_correction"]
        - terms.sum("obs").values.ravel()
    )
    assert np.ptp(remainders) < 1e-6
    assert (terms[..., :5] == 0).all()


def test_arviz_plots_accept_the_trees(model, tree):
    new_rows = {"x": np.linspace(-1, 1, 20)}
    predicted = model.sample_posterior_predictive(tree, new_rows, random_seed=1)
    assert_allclose(predicted["predictions_constant_data"]["x"], new_rows["x"])
    assert_allclose(tree["constant_data"]["x"], simulate_line(60)["x"])
    assert "ci_band" in az.plot_lm(model.sample_posterior_predictive(tree)).viz
    assert "ci_band" in az.plot_lm(predicted, group="predictions").viz
    assert "ecdf_lines" in az.plot_rank(tree).viz


def test_pymc_predicts_from_draws_under_a_term_prior():
    data = simulate_line(60)
    model = hpm.Model("y ~ x", data, priors={"x": pm.Normal.dist(0, 5)})
    tree = model.sample(300, 2, **QUIET)
    replicated = pm.sample_posterior_predictive(tree, model.to_pymc(), **QUIET).posterior_predictive
    assert_allclose(
        replicated["y"].mean(SAMPLE_DIMS), model.predict(tree).mean(SAMPLE_DIMS), atol=0.2
    )


def test_pymc_predicts_from_draws_of_a_mixture():
    rng = np.random.default_rng(0)
    y = np.r_[rng.normal(size=70), rng.normal(8, 1, 30)]
    model = hpm.Model.from_sample(y, hpm.mixture())
    tree, pymc_model = model.sample(200, 2, **QUIET), model.to_pymc()
    assert [variable.name for variable in pymc_model.free_RVs] == ["mu", "sigma", "w"]
    replicated = pm.sample_posterior_predictive(
        tree, pymc_model, compile_kwargs={"mode": "FAST_COMPILE"}, **QUIET
    ).posterior_predictive["y"]
    assert_allclose((replicated > 4).mean(), 0.3, atol=0.03)


@pytest.mark.parametrize("family", ["normal", "poisson"])
def test_predictive_draws_need_little_memory_beyond_the_result(family):
    rng = np.random.default_rng(0)
    data = {"x": rng.normal(size=10_000), "y": rng.poisson(20, 10_000)}
    model = hpm.Model("y ~ x", data, family=family)
    draws = model.fit().params.expand_dims(chain=[0], draw=range(1000))
    tree = xr.DataTree.from_dict({"posterior": draws})
    model.sample_posterior_predictive(tree.isel(draw=[0, 1]))
    tracemalloc.start()
    replicated = model.sample_posterior_predictive(tree, random_seed=1).posterior_predictive["y"]
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < 1.3 * replicated.nbytes
    # Each batch of draws has its own noise.
    assert np.unique(replicated[0, :, :50], axis=0).shape[0] == 1000


@pytest.mark.parametrize(
    ("family", "distribution"),
    [
        ("laplace", lambda eta, draw: stats.laplace(eta, float(draw["b"]))),
        ("poisson", lambda eta, draw: stats.poisson(np.exp(eta))),
        ("gamma", lambda eta, draw: stats.gamma(a := float(draw["alpha"]), scale=np.exp(eta) / a)),
    ],
)
def test_log_likelihood_is_the_exact_density(family, distribution):
    x, y = simulate_line(40)["x"], np.random.default_rng(1).poisson(30, 40)
    model = hpm.Model("y ~ x", {"x": x, "y": y}, family=family)
    draw = model.fit("mle").params
    posterior = model.specification.prepare_posterior("standard")
    actual = posterior.compute_log_likelihood(draw.expand_dims(chain=[0], draw=[0]))["y"][0, 0]
    frozen = distribution(draw.coef.values @ [np.ones(40), x], draw)
    assert_allclose(actual, frozen.logpmf(y) if family == "poisson" else frozen.logpdf(y))
