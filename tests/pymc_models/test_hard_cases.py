"""Awkward data in a user's PyMC model, and the models that are refused."""

import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pymc as pm
import pytensor.tensor as pt
import pytest
from scipy import stats

import hellingerpm as hpm


def make_quantiles(n):
    return stats.norm.ppf((np.arange(n) + 0.5) / n)


def make_noise(n):
    return np.random.default_rng(0).permutation(make_quantiles(n))


X = np.arange(40.0)
Y = 1 + 2 * X + make_noise(40) + 60 * (X < 4)
SKEWED = stats.gamma.ppf((np.arange(99) + 0.5) / 99, 3, scale=2)


def build_line(x, y):
    with pm.Model() as model:
        pm.Normal("y", pm.Flat("a") + pm.Flat("b") * x, pm.HalfFlat("sigma"), observed=y)
    return hpm.Model.from_pymc(model)


def build_sample(y, family=pm.Normal):
    with pm.Model() as model:
        if family is pm.Gamma:
            family("y", pm.HalfNormal("k", 10), 1 / pm.HalfNormal("scale", 10), observed=y)
        else:
            family("y", pm.Normal("mu", 0, 100), pm.HalfNormal("sigma", 10), observed=y)
    return hpm.Model.from_pymc(model)


def get_values(fit):
    return fit.params.to_dataarray().values


def get_rejected_rows(fit):
    return np.flatnonzero(fit.outliers).tolist()


@pytest.fixture(scope="module")
def line_fit():
    return build_line(X, Y).fit()


def test_exact_fit():
    x = np.arange(21.0)
    model = build_line(x, np.where(np.isin(x, [4, 17]), 90, 3 - 0.5 * x))
    np.testing.assert_allclose(get_values(model.fit()), [3, -0.5, 0])
    assert get_rejected_rows(model.fit()) == [4, 17] and "exact fit" in model.fit().summary()
    with pytest.raises(ValueError, match="exact fit"):
        model.sample()


def test_constant_response():
    fit = build_line(np.arange(12.0), np.full(12, 7.25)).fit()
    np.testing.assert_allclose(get_values(fit), [7.25, 0, 0])
    assert not fit.se.to_dataarray().any()


def test_mad_of_zero():
    y = np.r_[np.full(16, 5.0), 4, 4, 6, 9]
    fit, expected = build_sample(y).fit(), hpm.Model.from_sample(y).fit()
    assert abs(fit.params.mu - 5) < 0.1 and get_rejected_rows(fit) == get_rejected_rows(expected)


def test_coarse_rounding():
    fit = build_line(
        make_quantiles(400), np.round(0.2 * make_quantiles(400) + 0.5 * make_noise(400))
    ).fit()
    assert abs(fit.params.b - 0.2) < 0.03 and fit.outliers.sum() <= 4


def test_timestamps():
    k = np.arange(50.0)
    y = 10 + 0.5 * k + 0.1 * make_noise(50)
    fit, counted = build_line(1.8e12 + 6e4 * k, y).fit(), build_line(k, y).fit()
    np.testing.assert_allclose(fit.params.b, 8.33e-6, rtol=0.01)
    np.testing.assert_allclose(6e4 * fit.se.b, counted.se.b, rtol=0.05)


@pytest.mark.parametrize("unit", [1e-12, 1e12])
def test_units(line_fit, unit):
    np.testing.assert_allclose(
        get_values(build_line(X, unit * Y).fit()), unit * get_values(line_fit), rtol=1e-4
    )


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("fill", [9.97e36, 1e300])
def test_fill_values(fill):
    fit, without = (
        build_line(X, np.where(X == 9, fill, Y)).fit(),
        build_line(X[X != 9], Y[X != 9]).fit(),
    )
    assert get_rejected_rows(fit) == [0, 1, 2, 3, 9]
    assert (np.abs(fit.params - without.params) < 0.1 * fit.se).to_dataarray().all()


def test_missing_predictors_drop_their_rows():
    is_missing = np.isin(X, [7, 20])
    with pytest.warns(UserWarning, match=r"Dropped 2 of 40 rows .* \(rows 7, 20\)") as caught:
        fit = build_line(np.where(is_missing, np.nan, X), Y).fit()
    np.testing.assert_allclose(
        get_values(fit), get_values(build_line(X[~is_missing], Y[~is_missing]).fit()), rtol=1e-5
    )
    assert len(caught) == 1
    for result in (fit.weights, fit.predict()):
        np.testing.assert_array_equal(result.obs, np.flatnonzero(~is_missing))


def test_readings_written_as_separate_variables():
    with pm.Model() as model:
        mu = pm.Normal("mu", 0, 10)
        for k, reading in enumerate([1.1, 0.9, 1.3, 0.8, 1.0, 25]):
            pm.Normal(f"y{k}", mu, 0.2, observed=reading)
    fit = hpm.Model.from_pymc(model).fit()
    assert abs(fit.params.mu - 1.02) < 0.02 and get_rejected_rows(fit) == [5]


def test_a_parameter_whose_dimension_has_one_label_serves_all_rows(line_fit):
    with pm.Model(coords={"meter": ["only"]}) as model:
        sigma = pm.HalfFlat("sigma", dims="meter")
        pm.Normal("y", pm.Flat("a") + pm.Flat("b") * X, sigma, observed=Y)
    fit = hpm.Model.from_pymc(model).fit()
    np.testing.assert_allclose(fit.params.sigma, line_fit.params.sigma, rtol=1e-4)


def test_separated_responses_have_no_maximum_likelihood():
    with pm.Model() as model:
        pm.Bernoulli(
            "y", logit_p=pm.Normal("b", 0, 5) * make_quantiles(40), observed=make_quantiles(40) > 0
        )
    with pytest.raises(ValueError, match="no maximum in 'b'"):
        hpm.Model.from_pymc(model).fit("mle")


BOUNDED = {
    "uniform": lambda bound: pm.Uniform("y", 0, bound, observed=SKEWED),
    "pareto": lambda bound: pm.Pareto("y", pm.HalfNormal("power", 5), bound, observed=1 + SKEWED),
}


@pytest.mark.parametrize("name", BOUNDED)
def test_a_free_bound_on_the_responses_is_refused(name):
    with pm.Model() as model:
        BOUNDED[name](pm.HalfNormal("bound", 30))
    with pytest.raises(ValueError, match="bounds the values of 'y'"):
        hpm.Model.from_pymc(model).fit()


def test_repeatability(line_fit):
    order = np.random.default_rng(0).permutation(40)
    np.testing.assert_array_equal(get_values(build_line(X, Y).fit()), get_values(line_fit))
    np.testing.assert_allclose(
        get_values(build_line(X[order], Y[order]).fit()), get_values(line_fit), rtol=1e-4
    )


def test_rare_levels():
    group = np.repeat(np.arange(7), [40, 40, 4, 4, 4, 4, 1])
    with pm.Model() as model:
        level = pm.Normal("level", 0, 100, shape=7)
        pm.Normal(
            "y", level[group], pm.HalfNormal("sigma"), observed=10 * group + 0.1 * make_noise(97)
        )
    fit = hpm.Model.from_pymc(model).fit()
    np.testing.assert_allclose(fit.params.level, 10 * np.arange(7), atol=0.3)
    assert not get_rejected_rows(fit)
    # A resample that misses a level must not send it to its prior.
    assert fit.bootstrap(100, random_seed=0)["posterior"]["level"].std("draw").max() < 0.2


def test_predictions_keep_a_tables_labels_and_refuse_unknown_groups():
    group = np.arange(40) % 2
    with pm.Model() as model:
        level = pm.Normal("level", 0, 100, shape=2)[pm.Data("group", group)]
        pm.Normal("y", level, 1, observed=10 * group + make_noise(40))
    fit = hpm.Model.from_pymc(model).fit()
    predicted = fit.predict(pd.DataFrame({"group": [1, 0]}, ["high", "low"]))["mean"]
    np.testing.assert_allclose(predicted.sel(obs=["low", "high"]), fit.params.level)
    for unknown in (-1, 2):
        with pytest.raises(ValueError, match="only fitted groups"):
            fit.predict({"group": [unknown]})


def test_collinearity_names_the_variables():
    with pytest.raises(ValueError, match="'a', 'b' are not identified"):
        build_line(np.full(40, 3.0), make_noise(40)).fit()


def test_leverage_cluster():
    x = np.r_[np.linspace(0, 5, 40), np.full(8, 30.0)]
    fit = build_line(x, np.r_[1 + 2 * x[:40] + 0.2 * make_noise(40), np.zeros(8)]).fit()
    np.testing.assert_allclose(get_values(fit)[:2], [1, 2], atol=0.1)


def test_skewed_sample_and_values_outside_the_support():
    model = build_sample(np.r_[SKEWED, 1e4, 0, -1], pm.Gamma)
    np.testing.assert_allclose(get_values(model.fit()), [3, 2], rtol=0.08)
    assert get_rejected_rows(model.fit()) == [99, 100, 101]
    with pytest.raises(ValueError, match="100, 101"):
        model.fit("mle")
    with pytest.raises(ValueError, match="support"):
        build_sample(np.r_[-SKEWED, 1, 2], pm.Gamma).fit()


def test_two_populations():
    fit = build_sample(np.r_[make_quantiles(60), 10 + make_quantiles(40)]).fit()
    np.testing.assert_allclose(get_values(fit), [0, 1], atol=0.06)
    np.testing.assert_allclose(fit.solution.find_secondary_mode().values, [10, 1], atol=0.06)
    even = (
        build_sample(np.r_[make_quantiles(51), 10 + make_quantiles(49)])
        .fit()
        .bootstrap(100, random_seed=0)
    )
    assert 0.2 < (even["posterior"]["mu"] > 5).mean() < 0.8


def test_overdispersed_counts_are_kept_and_mentioned():
    y = np.random.default_rng(0).negative_binomial(2, 2 / 22, 200)
    with pm.Model() as model:
        pm.Poisson("y", pm.Exponential("rate", 0.1), observed=y)
    fit = hpm.Model.from_pymc(model).fit()
    assert fit.outliers.sum() <= 4 and "times as widely" in fit.summary()
    np.testing.assert_allclose(fit.se.rate, stats.sem(y), rtol=0.2)


def test_a_fit_that_stops_early_is_no_result(curve):
    with pytest.warns(hpm.ConvergenceWarning):
        fit = curve.model.fit(max_iter=1, start={"top": 4, "half": 1, "sigma": 1})
    assert not fit.converged and fit.se.to_dataarray().isnull().all()
    with pytest.raises(ValueError, match="did not converge"):
        fit.bootstrap(10)


REFUSED = {
    "no CDF for the distribution of 'y'": lambda mu: pm.SkewNormal("y", 1, mu, 1, observed=Y),
    "'y' depend on each other": lambda mu: pm.MvNormal("y", mu + X, np.eye(40), observed=Y),
    "'k' is a discrete latent": lambda mu: pm.Normal("y", mu * pm.Poisson("k", 3), observed=Y),
    "Every row of 'y' has a missing": lambda mu: pm.Normal("y", mu * (X + np.nan), observed=Y),
    "'y' have the shape": lambda mu: pm.Normal("y", mu * X, observed=Y[:, None]),
    "'y' has no observations": lambda mu: pm.Normal("y", mu, observed=np.zeros(0)),
    "no observed variables": lambda mu: None,
}


@pytest.mark.parametrize("message", REFUSED)
def test_unsupported_models_are_refused(message):
    with pm.Model() as model:
        REFUSED[message](pm.Normal("mu"))
    with pytest.raises(ValueError, match=message):
        hpm.Model.from_pymc(model)


def test_bad_arguments(curve):
    with pytest.raises(TypeError, match="pymc.Model"):
        hpm.Model.from_pymc("y ~ x")
    with pytest.raises(ValueError, match="'hellinger', 'mle'"):
        curve.model.fit("mm")
    with pytest.raises(ValueError, match="lacks a value for 'half'"):
        curve.model.fit(start={"top": 1})
    with pytest.raises(ValueError, match="pm.Data are: dose"):
        curve.fit.predict({"x": [1.0]})
    with pm.Model(), pytest.raises(TypeError, match="unnamed distribution"):
        hpm.Hellinger("y", pm.Normal("mu"), observed=Y)


def test_operations_that_the_interpreter_lacks():
    x = np.linspace(0, 1, 50)
    with pm.Model() as model:
        slope, factors = pm.Normal("slope", 0, 10), pm.Normal("factors", 2, 0.1, shape=2)
        pm.Deterministic("product", factors.prod())
        mean = slope * x - pt.median(slope * x)
        pm.Normal("y", mean, 0.05, observed=2 * (x - 0.5) + 0.05 * make_noise(50))
    fit = hpm.Model.from_pymc(model).fit("mle")
    np.testing.assert_allclose(fit.se.slope, 0.05 / (x.std() * 50**0.5), rtol=1e-4)
    assert abs(fit.params.slope - 2) < 3 * fit.se.slope


def test_large_models_list_scalars_first():
    y = np.random.default_rng(0).normal(np.linspace(-2, 2, 50), 0.5, (4, 50))
    with pm.Model() as model:
        effects = pm.Normal("z", shape=50) * pm.HalfNormal("tau", 2)
        pm.Normal("y", effects, pm.HalfNormal("sigma"), observed=y)
    assert [v.name for v in hpm.Model.from_pymc(model).specification.layout.variables] == [
        "tau",
        "sigma",
        "z",
    ]


def test_cluster_is_refused_with_random_effects_or_a_wrong_length(groups, curve):
    with pytest.raises(ValueError, match="without random effects"):
        hpm.Model.from_pymc(groups.fit.solution.parsed.model, cluster=groups.group)
    with pytest.raises(ValueError, match="each of 100 rows"):
        hpm.Model.from_pymc(curve.original, cluster=np.arange(7))


def test_threads_leave_the_warning_filters_unchanged(curve):
    hpm.Model.from_pymc(curve.original)
    filters = list(warnings.filters)
    with ThreadPoolExecutor(4) as executor:
        list(executor.map(hpm.Model.from_pymc, [curve.original] * 8))
    assert warnings.filters == filters


def test_an_infinite_dispersion_parameter_has_not_converged():
    with pm.Model() as model:
        y = np.random.default_rng(0).binomial(10, 0.5, 100)
        pm.NegativeBinomial("y", pm.HalfNormal("mu", 10), pm.HalfFlat("alpha"), observed=y)
    with pytest.warns(hpm.ConvergenceWarning):
        assert not hpm.Model.from_pymc(model).fit().converged
