"""Posteriors, bootstraps, predictions and saved results of a user's PyMC model."""

import pickle

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
import xarray as xr
from scipy import special, stats

import hellingerpm as hpm
from hellingerpm.pymc_models.graph import compiled_density

DRAWS = ("chain", "draw")
QUICK = {"chains": 2, "random_seed": 1, "progressbar": False}


def assert_close(tree, expected, names, shift=0.8, widths=(0.8, 1.3)):
    for name in names:
        actual, other = tree["posterior"][name], expected["posterior"][name]
        assert (np.abs(actual.mean(DRAWS) - other.mean(DRAWS)) < shift * other.std(DRAWS)).all(), (
            name
        )
        ratio = actual.std(DRAWS) / other.std(DRAWS)
        assert ((widths[0] < ratio) & (ratio < widths[1])).all(), name


def compute_initial_gradient(model):
    return model.compile_dlogp(mode="FAST_COMPILE")(model.initial_point())


@pytest.fixture(scope="module")
def posterior(curve):
    return curve.model.sample(**QUICK)


@pytest.fixture(scope="module")
def clean(curve):
    return hpm.Model.from_pymc(curve.build(curve.x[~curve.is_outlier], curve.y[~curve.is_outlier]))


def test_ordinary_posterior_matches_quadrature(curve, clean):
    x, y = curve.x[~curve.is_outlier], curve.y[~curve.is_outlier]
    grid = np.meshgrid(*np.linspace([4.4, 0.9, 0.1], [5.6, 2.2, 0.32], 50).T)
    top, half, sigma = (axis.reshape(-1, 1) for axis in grid)
    logp = stats.norm.logpdf(y, top * x / (half + x), sigma).sum(axis=1)
    mass = np.exp(logp - ((top / 20) ** 2 + (half / 10) ** 2 + (sigma / 2) ** 2)[:, 0] / 2)
    draws = clean.sample(2000, likelihood="standard", **QUICK)["posterior"]
    for name, axis in zip(("top", "half", "sigma"), grid):
        sd = np.cov(axis.ravel(), aweights=mass, bias=True) ** 0.5
        assert abs(draws[name].mean() - np.average(axis.ravel(), weights=mass)) < 0.08 * sd
        np.testing.assert_allclose(draws[name].std(), sd, rtol=0.06)


def test_curve_posterior_is_that_of_the_clean_rows(posterior, clean):
    expected, names = clean.sample(likelihood="standard", **QUICK), ("top", "half", "sigma")
    assert_close(posterior, expected, names)
    assert_close(clean.sample(calibrate=False, **QUICK), expected, names, 0.4, (0.9, 1.12))


def test_new_data_of_another_length_compile_nothing(curve, posterior, monkeypatch):
    monkeypatch.delattr(compiled_density, "compile_kernel")
    model = hpm.Model.from_pymc(curve.build(curve.x[5:70], 2 * curve.y[5:70]))
    assert abs(model.sample(300, **QUICK)["posterior"]["top"].mean() - 10) < 0.6


def test_random_intercept_posterior_is_that_of_the_clean_rows(groups):
    expected = groups.build(groups.y, ~groups.is_outlier).sample(likelihood="standard", **QUICK)
    for centered in (True, False):
        tree = groups.build(groups.y, centered=centered).sample(**QUICK)
        assert_close(tree, expected, ("mu", "tau", "slope", "sigma", "effect"))
        assert not tree["sample_stats"]["diverging"].any()
        assert list(tree["posterior"]["site"].values) == list("abcdefghijkl")


def test_many_groups_do_not_shrink_the_noise():
    rng = np.random.default_rng(0)
    y = rng.normal(rng.normal(size=200), 0.5, (12, 200))
    with pm.Model() as model:
        effect = pm.Normal("effect", 0, pm.HalfNormal("tau", 3), shape=200)
        pm.Normal("y", effect, pm.HalfNormal("sigma", 2), observed=y)
    sigma = hpm.Model.from_pymc(model).sample(300, **QUICK)["posterior"]["sigma"]
    assert abs(sigma.mean() - y.var(axis=0, ddof=1).mean() ** 0.5) < 0.35 * sigma.std()


def test_funnel_coordinates_have_the_right_volume_and_gradient(groups):
    whitening = groups.build(groups.y, centered=False).fit().solution.whitening
    size = whitening.center.size
    points, steps = np.random.default_rng(0).normal(size=(2, size)), 1e-5 * np.eye(size)

    def evaluate(point):
        return whitening.evaluate_density(lambda theta: (-theta @ theta / 2, -theta), point)

    def compute_expected(point):
        jacobian = whitening.compute_points(point + steps) - whitening.compute_points(point - steps)
        return (
            np.linalg.slogdet(jacobian)[1] - (whitening.compute_points(point[None]) ** 2).sum() / 2
        )

    increase = evaluate(points[1])[0] - evaluate(points[0])[0]
    np.testing.assert_allclose(
        increase, compute_expected(points[1]) - compute_expected(points[0]), rtol=1e-5
    )
    derivatives = [(evaluate(points[0] + h)[0] - evaluate(points[0] - h)[0]) / 2e-5 for h in steps]
    np.testing.assert_allclose(evaluate(points[0])[1], derivatives, atol=1e-5)


def test_to_pymc_samples_the_same_posterior_and_predicts(curve, posterior):
    with curve.model.to_pymc():
        tree = pm.sample(tune=400, cores=1, **QUICK)
        new = pm.sample_posterior_predictive(tree, random_seed=1, progressbar=False)
        pm.compute_log_likelihood(tree, progressbar=False)
    assert_close(tree, posterior, ("top", "half", "sigma"), 0.25, (0.87, 1.15))
    predicted = new["posterior_predictive"]["y"].mean(DRAWS)
    np.testing.assert_allclose(predicted, curve.fit.fitted, atol=0.05)
    first = tree["posterior"].isel(chain=0, draw=0)
    ordinary = stats.norm.logpdf(curve.y, first["mean"], first["sigma"])
    np.testing.assert_allclose(tree["log_likelihood"]["y"][0, 0], ordinary)


def test_hellinger_in_a_model_block_with_a_missing_value_and_a_fill_value(curve, posterior):
    y = np.r_[np.nan, 1e300, curve.y[2:]]
    with pm.Model():
        top, half = pm.HalfNormal("top", 20), pm.HalfNormal("half", 10)
        dist = pm.Normal.dist(top * curve.x / (half + curve.x), pm.HalfNormal("sigma", 2))
        with pytest.warns(UserWarning, match="1 values of 'y' are missing"):
            hpm.Hellinger("y", dist, observed=y)
        tree = pm.sample(tune=400, cores=1, **QUICK)
    assert_close(tree, posterior, ("top", "half", "sigma"), 0.25, (0.87, 1.15))
    assert abs(tree["posterior"]["y_unobserved"].mean() - curve.fit.fitted[0]) < 0.05


@pytest.mark.filterwarnings("ignore:Dropped 3 of")
def test_missing_predictors_leave_the_posterior_of_the_other_rows(curve, posterior):
    x = np.r_[[np.nan] * 3, curve.x[3:]]
    original = curve.build(curve.x, curve.y)
    original.set_data("dose", x)
    model, rest = (hpm.Model.from_pymc(m) for m in (original, curve.build(x[3:], curve.y[3:])))
    assert_close(model.sample(**QUICK), posterior, ("top", "half", "sigma"), 0.25, (0.87, 1.15))
    np.testing.assert_array_equal(model.fit().predict({"dose": x[2:4]})["mean"].isnull(), [1, 0])
    with pm.Model() as block:
        top, half = pm.HalfNormal("top", 20), pm.HalfNormal("half", 10)
        hpm.Hellinger("y", pm.Normal.dist(top * x / (half + x), pm.HalfNormal("sigma", 2)), curve.y)
    for actual, likelihood in (
        (block, "hellinger"),
        (model.to_pymc(), "hellinger"),
        (model.to_pymc("standard"), "standard"),
    ):
        expected = compute_initial_gradient(rest.to_pymc(likelihood))
        np.testing.assert_allclose(compute_initial_gradient(actual), expected, atol=1e-3)


def test_a_predictor_that_overflows_leaves_the_posterior_of_the_other_rows():
    rng = np.random.default_rng(0)
    x = np.r_[9999, rng.normal(size=60)]
    y = np.r_[3, rng.poisson(np.exp(0.5 * x[1:]))]
    with pm.Model() as model:
        pm.Poisson("y", pt.exp(pm.Normal("b", 0, 10) * x), observed=y)
    with pm.Model() as block:
        hpm.Hellinger("y", pm.Poisson.dist(pt.exp(pm.Normal("b", 0, 10) * x)), observed=y)
    robust = hpm.Model.from_pymc(model)
    draws, fit = robust.sample(**QUICK)["posterior"]["b"], robust.fit()
    assert fit.outliers[0] and abs(fit.params.b - 0.5) < 3 * fit.se.b
    assert abs(draws.mean() - fit.params.b) < 0.5 * draws.std()
    assert all(abs(compute_initial_gradient(actual)) < 0.5 for actual in (block, robust.to_pymc()))


def test_a_lone_row_in_the_tail_counts_but_a_cluster_does_not():
    def find_mode(tail):
        y = np.r_[stats.norm.ppf((np.arange(100) + 0.5) / 100), tail]
        with pm.Model() as model:
            pm.Normal("y", pm.Normal("mu", 0, 10), 1, observed=y)
        robust = hpm.Model.from_pymc(model).to_pymc()
        point, slope = robust.initial_point(), robust.compile_dlogp(mode="FAST_COMPILE")
        ((name, start),) = point.items()
        down, up = (slope({name: start + step}).item() for step in (-0.1, 0.1))
        transform = robust.rvs_to_transforms[robust["mu"]]
        return transform.backward(start + 0.1 * (down + up) / (down - up))

    # The ordinary posterior means are 0.042 and 0.24.
    assert find_mode([4.2]) > 0.02 and find_mode([4.2] * 6) < 0.05


def test_two_terms_in_a_block_give_the_model_of_from_pymc():
    rng = np.random.default_rng(0)
    data = {name: np.r_[rng.normal(3, 1, 40), 50, 60] for name in "uv"}
    with pm.Model() as block:
        mu = pm.Normal("mu", 0, 10)
        for name, y in data.items():
            hpm.Hellinger(name, pm.Normal.dist(mu, pm.HalfNormal(f"{name}_sd", 5)), observed=y)
    again = hpm.Model.from_pymc(block)
    assert abs(again.fit().params.mu - 3) < 0.3 and again.fit().outliers.sum() == 4
    np.testing.assert_allclose(
        compute_initial_gradient(block), compute_initial_gradient(again.to_pymc()), atol=1e-3
    )


DISTRIBUTIONS = {
    "one bound": lambda mu, y: pm.TruncatedNormal("y", mu, pm.HalfNormal("s"), lower=0, observed=y),
    "symbolic": lambda mu, y: pm.CustomDist(
        "y", mu, dist=lambda mu, size: mu + 0.5 * pm.Normal.dist(size=size), observed=y
    ),
    "multivariate prior": lambda mu, y: pm.Normal(
        "y", mu + pm.MvNormal("b", np.zeros(2), np.eye(2))[np.arange(31) % 2], 0.5, observed=y
    ),
}


@pytest.mark.parametrize("name", DISTRIBUTIONS)
def test_chains_of_to_pymc_start_at_the_mode(name):
    with pm.Model() as model:
        y = np.r_[np.random.default_rng(0).normal(2, 0.5, 30), 1e5]
        DISTRIBUTIONS[name](pm.Normal("mu", 0, 10), y)
    assert np.abs(compute_initial_gradient(hpm.Model.from_pymc(model).to_pymc())).max() < 1


def test_the_users_model_is_not_changed_nor_followed(curve):
    model = curve.build(curve.x, curve.y)
    model.set_initval(model["top"], 3.0)

    def get_state():
        maps = model.rvs_to_transforms, model.rvs_to_initial_values, model.named_vars, model.coords
        return [dict(actual) for actual in maps], model.str_repr(), list(model.potentials)

    before, robust = get_state(), hpm.Model.from_pymc(model)
    robust.to_pymc()
    robust.fit().predict({"dose": [1.0]})
    assert get_state() == before and np.array_equal(model["dose"].get_value(), curve.x)
    model.set_data("dose", 2 * curve.x)
    xr.testing.assert_allclose(robust.fit(tol=1e-6).params, curve.fit.params, rtol=1e-4)


def test_names_errors_and_predictions(curve, posterior):
    fit, doses = curve.fit, np.array([0.5, 20.0])
    assert list(fit.params) == ["top", "half", "sigma", "gain"] and "run 19" in fit.summary()
    np.testing.assert_allclose(fit.se.to_dataarray() ** 2, np.diag(fit.cov))
    top, half = fit.params.top.item(), fit.params.half.item()
    derivatives = np.array([1 / half, -top / half**2])
    np.testing.assert_allclose(fit.se.gain**2, derivatives @ fit.cov.values[:2, :2] @ derivatives)

    new = fit.predict({"dose": doses})
    np.testing.assert_allclose(new["mean"], top * doses / (half + doses))
    table = {"dose": ("run", doses), "note": ("run", ["low", "high"])}
    for data in (xr.Dataset(table), xr.Dataset(table).to_dataframe()):
        np.testing.assert_allclose(fit.predict(data)["mean"], new["mean"])
    for kind in ("mean", "response"):
        draws = curve.model.predict(posterior, {"dose": doses}, kind, random_seed=0)
        widths = np.diff(draws.quantile([0.025, 0.975], DRAWS), axis=0)[0]
        np.testing.assert_allclose(np.diff(new[f"{kind}_interval"])[:, 0], widths, rtol=0.25)
    np.testing.assert_allclose(curve.model.predict(posterior), posterior["posterior"]["mean"])


@pytest.mark.parametrize("kind", ["pairs", "residual", "parametric", "bayesian"])
def test_bootstrap_agrees_with_the_standard_errors(curve, clean, kind):
    tree = curve.fit.bootstrap(400, kind, 0, progressbar=False)
    spread = tree["posterior"].to_dataset().std(DRAWS)
    # Simulated responses follow the model, so they have its errors rather than the sandwich's.
    errors = (clean.fit("mle") if kind == "parametric" else curve.fit).se
    np.testing.assert_allclose(spread.to_dataarray(), errors.to_dataarray(), rtol=0.3)
    assert tree.attrs["failed_refits"] <= 4


@pytest.mark.parametrize("kind", ["pairs", "parametric"])
def test_hierarchical_bootstrap_varies_the_groups(groups, kind):
    draws = groups.fit.bootstrap(30, kind, 0, progressbar=False)["posterior"]
    for name in ("mu", "slope"):
        np.testing.assert_allclose(draws[name].std(), groups.fit.se[name], rtol=0.45)


def test_results_survive_pickle_and_netcdf(curve, groups, posterior, tmp_path):
    for fit in (curve.fit, groups.fit):
        copy = pickle.loads(pickle.dumps(fit))
        xr.testing.assert_allclose(copy.predict(), fit.predict())
    xr.testing.assert_allclose(pickle.loads(pickle.dumps(curve.model)).fit().se, curve.fit.se)
    posterior.to_netcdf(tmp_path / "draws.nc")
    xr.testing.assert_equal(xr.load_datatree(tmp_path / "draws.nc"), posterior)


def test_a_step_is_mentioned():
    x = np.arange(60.0)
    with pm.Model() as model:
        mean = pt.switch(x < pm.Uniform("when", 0, 60), 0, pm.Normal("rise", 0, 10))
        pm.Normal("y", mean, 1, observed=np.random.default_rng(0).normal(5 * (x > 20)))
    fit = hpm.Model.from_pymc(model).fit()
    assert "zero gradient in 'when'" in fit.summary() and 20 < fit.params.when < 21
    np.testing.assert_allclose(fit.se.rise, 39**-0.5, rtol=0.3)


def test_calibration_allows_for_clusters_and_keeps_an_informative_prior():
    rng, group = np.random.default_rng(0), np.repeat(np.arange(40), 10)
    y = rng.normal(size=40)[group] + 0.1 * rng.normal(size=400)
    error = stats.sem(y.reshape(40, 10).mean(axis=1))
    with pm.Model() as model:
        pm.Normal("y", pm.Normal("mu", y.mean() + 2 * error, error), y.std(), observed=y)
    posterior = hpm.Model.from_pymc(model, cluster=group).to_pymc()
    ((name, start),) = posterior.initial_point().items()
    grid, logp = start + np.linspace(-20, 20, 81), posterior.compile_logp(mode="FAST_COMPILE")
    mass = special.softmax([logp({name: point}) for point in grid])
    mu = posterior.rvs_to_transforms[posterior["mu"]].backward(grid)
    # The prior and the clustered likelihood have equal precision.
    assert abs(mass @ mu - (y.mean() + error)) < 0.2 * error
    np.testing.assert_allclose(np.cov(mu, aweights=mass, bias=True), error**2 / 2, rtol=0.2)


def test_student_t_noise_has_its_own_density_and_predictions(curve):
    model = curve.model.to_pymc("student_t")
    values = {"top": 5.0, "half": 1.5, "sigma": 0.2, "nu": 2.0}
    logp = pm.logp(model["y"], curve.y).eval(
        {model[name]: value for name, value in values.items()}, mode="FAST_COMPILE"
    )
    expected = stats.t.logpdf(curve.y, 2, 5 * curve.x / (1.5 + curve.x), 0.2)
    np.testing.assert_allclose(logp, expected)
    draws = xr.Dataset({name: (DRAWS, [[value]]) for name, value in values.items()})
    distribution = curve.model.specification.build_draws_distribution(draws)
    np.testing.assert_allclose(distribution.compute_logp(curve.y[None])[0, 0], expected)


def test_tree_has_the_ordinary_fraction_and_pointwise_terms(curve, posterior):
    assert posterior.attrs["calibrated"] and 0 < posterior.attrs["log_likelihood_fraction"] < 0.05
    terms = curve.model.specification.compute_log_pseudo_likelihood(posterior)
    assert not terms[..., :20].any() and (terms[..., 20:].std(DRAWS) > 0).all()
    draws = posterior["posterior"].to_dataset()
    pointwise = curve.model.specification.prepare_posterior("hellinger").compute_log_likelihood(
        draws
    )
    expected = stats.norm.logpdf(curve.y, draws["mean"], draws["sigma"].values[..., None])
    np.testing.assert_allclose(pointwise["y"], expected)
