"""A log-linear model of the dispersion."""

import numpy as np
import pandas as pd
import pymc as pm
import pytest
from matplotlib.figure import Figure
from numpy.testing import assert_allclose
from scipy import optimize, special, stats

import hellingerpm as hpm

# Each family's distribution, from the linear predictor and the dispersion parameter.
DISTRIBUTIONS = {
    "normal": stats.norm,
    "student_t": lambda eta, sigma, nu=5: stats.t(nu, eta, sigma),
    "laplace": stats.laplace,
    "lognormal": lambda eta, sigma: stats.lognorm(sigma, scale=np.exp(eta)),
    "gamma": lambda eta, alpha: stats.gamma(alpha, scale=np.exp(eta) / alpha),
    "weibull": lambda eta, alpha: stats.weibull_min(alpha, scale=np.exp(eta)),
    "beta": lambda eta, nu: stats.beta(nu * special.expit(eta), nu * special.expit(-eta)),
    "negative_binomial": lambda eta, alpha: stats.nbinom(alpha, alpha / (alpha + np.exp(eta))),
}
COEFFICIENTS = {"beta": [0, 0.5, 3, 0.6], "gamma": [2, 0.5, 2, 0.6], "weibull": [2, 0.5, 1.5, 0.6]}
COEFFICIENTS["negative_binomial"] = [3, 0.5, 2, 0.6]
DEFAULT_COEFFICIENTS = [2, 0.5, -1, 0.6]


def build_distribution(family, data, values):
    eta, dispersion = values[0] + values[1] * data.x, np.exp(values[2] + values[3] * data.z)
    return DISTRIBUTIONS[family](eta, dispersion, *values[4:])


def simulate_table(family="normal", row_count=400, seed=0):
    rng = np.random.default_rng(seed)
    data = pd.DataFrame({"x": rng.normal(size=row_count), "z": rng.normal(size=row_count)})
    truth = COEFFICIENTS.get(family, DEFAULT_COEFFICIENTS)
    return data.assign(y=build_distribution(family, data, truth).rvs(random_state=rng)), truth


@pytest.mark.parametrize("family", DISTRIBUTIONS)
def test_each_family_matches_a_direct_maximization_and_resists_outliers(family):
    data, truth = simulate_table(family)
    mle = hpm.Model("y ~ x", data, family, dispersion_formula="~ z").fit("mle")

    def compute_loss(values):
        distribution = build_distribution(family, data, values)
        return -getattr(distribution, "logpmf" if "binomial" in family else "logpdf")(data.y).sum()

    expected = optimize.minimize(compute_loss, mle.solution.values * 1.01).x
    estimates, standard_errors = mle.table()[:2, :4]
    # The Laplace fit with a dispersion formula uses the smoothed density.
    tolerance = 0.5 if family == "laplace" else 0.02
    assert (np.abs(estimates - expected[:4]) < tolerance * standard_errors).all()

    data.loc[:29, "y"] = 1 - 1e-12 if family == "beta" else 5000
    fit = hpm.Model("y ~ x", data, family, dispersion_formula="~ z").fit()
    assert fit.outliers[:30].mean() > 0.9
    assert (np.abs(fit.solution.values[:4] - truth) < 3 * standard_errors).all()
    # A sandwich from 400 rows has an error of about 15%, so compare the ratios on average.
    assert 0.9 < stats.gmean(fit.table()[1, :4] / standard_errors) < 1.35
    predicted = fit.predict(data[30:])
    lower, upper = predicted.response_interval.T
    assert_allclose(((lower <= data.y[30:]) & (data.y[30:] <= upper)).mean(), 0.95, atol=0.03)
    means = build_distribution(family, data[30:], fit.solution.values).mean()
    assert_allclose(predicted["mean"], means, rtol=1e-6)


def test_the_coefficients_are_in_the_units_of_the_data():
    data = simulate_table()[0]
    fit = hpm.Model("y ~ x", data, dispersion_formula="~ z").fit()
    rescaled = data.assign(y=1e6 * data.y, z=10 * data.z + 50)
    other = hpm.Model("y ~ x", rescaled, dispersion_formula="~ z").fit()
    intercept, slope = fit.params.dispersion_coef.values
    expected = [intercept + np.log(1e6) - 5 * slope, slope / 10]
    assert_allclose(other.params.dispersion_coef, expected, rtol=1e-5)
    assert list(other.params.dispersion_term) == ["Intercept", "z"]
    frame = data[["x", "z"]].assign(one=1.0)
    from_arrays = hpm.Model.from_arrays(frame, data.y, dispersion_formula="~ z").fit()
    from_formula = hpm.Model("y ~ x + z", data, dispersion_formula="~ z").fit()
    assert_allclose(
        from_arrays.predict(frame).to_dataarray(), from_formula.predict().to_dataarray(), 1e-4
    )


def test_a_full_set_of_levels_gives_each_its_standard_deviation():
    rng, levels = np.random.default_rng(0), np.repeat(list("abc"), 40)
    data = pd.DataFrame({"g": levels, "y": rng.normal(size=120) * np.repeat([1, 30, 0.01], 40)})
    model, expected = hpm.Model("y ~ g", data, dispersion_formula="~ 0 + g"), data.groupby("g").y
    assert_allclose(np.exp(model.fit("mle").params.dispersion_coef), expected.std(ddof=0), 1e-5)
    assert_allclose(np.exp(model.fit().params.dispersion_coef), expected.std(), 0.1)


def test_bootstrap_and_posterior_agree_with_the_standard_errors():
    data = simulate_table()[0]
    model = hpm.Model("y ~ x", data, dispersion_formula="~ z")
    fit, new = model.fit(), pd.DataFrame({"x": 0.0, "z": [-2.0, 2.0]})
    trees = [fit.bootstrap(400, kind, 0) for kind in ("pairs", "residual", "parametric")]
    for tree in [*trees, model.sample(500, 2, random_seed=0)]:
        for name in ("coef", "dispersion_coef"):
            draws = tree.posterior[name]
            assert_allclose(draws.std(("chain", "draw")), fit.se[name], rtol=0.25)
            assert (
                abs(draws.mean(("chain", "draw")) - fit.params[name]) < 0.6 * fit.se[name]
            ).all()
        responses = model.predict(tree, new, "response", 0)
        assert_allclose(responses.std(("chain", "draw")), np.exp(-1 + 0.6 * new.z), rtol=0.25)


def test_the_pymc_model_has_the_likelihood_of_each_row():
    data, truth = simulate_table(row_count=50)
    model = hpm.Model("y ~ x", data, dispersion_formula="~ z").to_pymc("standard")
    values = {model["coef"]: np.array(truth[:2], float), model["dispersion_coef"]: truth[2:]}
    logp = pm.logp(model["y"], data.y.to_numpy()).eval(values, mode="FAST_COMPILE")
    assert_allclose(logp, build_distribution("normal", data, truth).logpdf(data.y))


def test_a_gross_error_in_a_term_of_the_formula_does_not_flatten_its_slope():
    data = simulate_table()[0]
    clean = hpm.Model("y ~ x", data, dispersion_formula="~ z").fit()
    data.loc[:19, "z"] += 40
    fit = hpm.Model("y ~ x", data, dispersion_formula="~ z").fit()
    shifts = fit.params.dispersion_coef - clean.params.dispersion_coef
    assert (abs(shifts) < clean.se.dispersion_coef).all()


def test_the_plot_draws_the_mean_if_the_dispersion_has_other_variables():
    fit = hpm.Model("y ~ x", simulate_table()[0], dispersion_formula="~ z").fit()
    x, y = fit.plot("fit", Figure().subplots()).lines[0].get_data()
    intercept, slope = fit.params.coef.values
    assert_allclose(y, intercept + slope * x)


def test_a_missing_value_in_the_dispersion_drops_its_row():
    data = simulate_table()[0]
    data.loc[5, "z"] = np.nan
    with pytest.warns(UserWarning, match="Dropped 1"):
        fit = hpm.Model("y ~ x", data, dispersion_formula="~ z").fit()
    expected = hpm.Model("y ~ x", data.dropna(), dispersion_formula="~ z").fit()
    assert_allclose(fit.solution.values, expected.solution.values)


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"dispersion_formula": "y ~ z"}, 'needs the form "~ terms"'),
        ({"dispersion_formula": "~ 0 + z"}, "needs an intercept"),
        ({"dispersion_formula": "~ y"}, "also a predictor"),
        ({"dispersion_formula": "~ np.log(z)"}, "infinite or undefined"),
        ({"dispersion_formula": "~ z", "sigma": 1.0}, "known sigma"),
        ({"dispersion_formula": "~ z", "family": "poisson"}, "no dispersion"),
    ],
)
def test_invalid_formulas_are_rejected(keywords, message):
    with pytest.raises(ValueError, match=message):
        hpm.Model("y ~ x", simulate_table("negative_binomial")[0], **keywords)


def test_a_method_with_one_scale_rejects_a_formula():
    with pytest.raises(ValueError, match="takes no dispersion_formula"):
        hpm.Model("y ~ x", simulate_table()[0], dispersion_formula="~ z").fit("mm")
