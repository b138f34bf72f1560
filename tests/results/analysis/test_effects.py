"""Marginal effects and contrasts, against statsmodels, SciPy and closed forms."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from numpy.testing import assert_allclose
from scipy.stats import dunnett, tukey_hsd
from statsmodels.stats.multitest import multipletests

import hellingerpm as hpm


@pytest.mark.parametrize(
    ("response", "family", "peer"),
    [("count", "poisson", smf.poisson), ("event", "bernoulli", smf.logit)],
)
def test_average_marginal_effects_agree_with_statsmodels(data, response, family, peer):
    formula, table = f"{response} ~ x + z + treated", data.assign(treated=data.g == "c")
    effects = hpm.Model(formula, table, family).fit("mle").estimate_marginal_effects()
    expected = peer(formula, table.astype({"treated": float})).fit(disp=False)
    expected = expected.get_margeff(dummy=True)
    assert effects.index.tolist() == ["x", "z", "treated[True - False]"]
    assert_allclose(effects["estimate"], expected.margeff, rtol=1e-5)
    assert_allclose(effects["se"], expected.margeff_se, rtol=1e-4)
    assert_allclose(effects["p_value"], expected.pvalues, rtol=2e-3)


def test_slopes_pass_through_powers_logarithms_and_interactions(data):
    fit = hpm.Model("y ~ x*g + I(x**2) + np.log(z)", data).fit()
    slopes = fit.estimate_marginal_effects("x", by="g")
    for level, rows in data.groupby("g"):
        test = fit.wald_test(
            f"x {2 * rows.x.mean():+.15f}*I(x ** 2)" + f" + x:g[T.{level}]" * (level != "a")
        )
        expected = test.constraints.estimate.item(), test.constraints.se.item(), test.df_denominator
        assert_allclose(slopes.loc[("x", level), ["estimate", "se", "df"]], expected, rtol=1e-4)
    at_values = fit.estimate_marginal_effects("z", at={"z": [0.5, 2.0]})["estimate"]
    assert_allclose(at_values, fit.params.coef.sel(term="np.log(z)").item() / np.r_[0.5, 2.0], 1e-6)


def test_slope_through_a_spline_is_that_of_the_cubic_that_it_spans(data):
    spline, cubic = (
        hpm.Model(formula, data).fit("mle").estimate_marginal_effects()
        for formula in ("y ~ bs(x, df=3)", "y ~ x + I(x**2) + I(x**3)")
    )
    assert_allclose(spline, cubic, rtol=1e-6)


def test_link_scale_gives_the_coefficient_and_a_binomial_is_per_trial(data):
    binary = hpm.Model("event ~ x", data, "bernoulli").fit("mle")
    link = binary.estimate_marginal_effects(scale="link")
    assert_allclose(link[["estimate", "se"]], binary.table()[:2, 1:].T, rtol=1e-7)
    tripled = hpm.Model("I(3*event) ~ x", data, "binomial", trials=3).fit("mle")
    estimates = [fit.estimate_marginal_effects()["estimate"] for fit in (binary, tripled)]
    assert_allclose(*estimates, rtol=1e-5)


def test_offsets_and_frequency_weights_enter_the_average(data):
    weights = np.resize([1, 3], len(data))
    fit = hpm.Model("count ~ x", data, "poisson", freq_weights=weights, offset=data.z).fit("mle")
    expected = fit.params.coef[1] * np.average(fit.fitted, weights=weights)
    # At the two extreme rows the difference is one-sided, with a relative error of 1e-4.
    assert_allclose(fit.estimate_marginal_effects()["estimate"], expected, rtol=1e-5)


def test_dates_and_arrays_have_slopes(data):
    days = pd.Timestamp("2024-01-01", tz="Europe/Oslo") + pd.to_timedelta(100 * data.x, "D")
    dated = hpm.Model("y ~ day", data.assign(day=days)).fit("mle")
    arrays = hpm.Model.from_arrays(np.c_[np.ones(len(data)), data.x], data.y).fit("mle")
    for fit in (dated, arrays):
        effects = fit.estimate_marginal_effects()
        assert_allclose(effects[["estimate", "se"]], fit.table()[:2, 1:2].T, rtol=1e-6)


def test_a_rejected_leverage_point_does_not_dominate_the_average(data):
    corrupted = data.assign(x=data.x.mask(data.index == 0, 40.0))
    clean, robust = (
        hpm.Model("count ~ x", own, "poisson").fit().estimate_marginal_effects().loc["x"]
        for own in (data, corrupted)
    )
    assert abs(robust["estimate"] - clean["estimate"]) < clean["se"] / 2


@pytest.mark.parametrize(("adjust", "name"), [("holm", "holm"), ("fdr", "fdr_bh")])
def test_pairwise_contrasts_agree_with_statsmodels(data, adjust, name):
    table = hpm.Model("y ~ x + g", data).fit("mle").estimate_contrasts("g", adjust=adjust)
    expected = smf.ols("y ~ x + g", data).fit().t_test_pairwise("g").result_frame
    assert table.index.tolist() == ["b - a", "c - a", "c - b"]
    assert_allclose(
        table[["estimate", "se", "statistic", "p_value", "lower", "upper"]],
        expected.iloc[:, :6].astype(float),
        rtol=1e-7,
    )
    assert_allclose(table["p_adjusted"], multipletests(table["p_value"], method=name)[1])


def test_max_t_is_the_method_of_tukey_and_of_dunnett(data):
    fit, groups = hpm.Model("y ~ g", data).fit("mle"), [y for _, y in data.groupby("g").y]
    table, expected, pairs = (
        fit.estimate_contrasts("g", adjust="max_t"),
        tukey_hsd(*groups),
        ([1, 2, 2], [0, 0, 1]),
    )
    assert_allclose(table["p_adjusted"], expected.pvalue[pairs], atol=2e-3)
    assert_allclose(table["upper"], expected.confidence_interval().high[pairs], atol=3e-3)
    table = fit.estimate_contrasts("g", comparison="reference", adjust="max_t")
    expected = dunnett(*groups[1:], control=groups[0], rng=0)
    assert_allclose(table["p_adjusted"], expected.pvalue, atol=2e-3)


def test_bonferroni_widens_the_intervals_and_none_gives_the_means(data):
    fit = hpm.Model("y ~ g", data).fit("mle")
    wide = fit.estimate_contrasts("g", adjust="bonferroni", prob=0.97)
    assert_allclose(wide["lower"], fit.estimate_contrasts("g", prob=0.99)["lower"])
    means = fit.estimate_contrasts("g", comparison="none", adjust="none")
    assert_allclose(means["estimate"], data.groupby("g").y.mean())
    assert "p_adjusted" not in means


def test_draws_give_the_quantiles_of_the_effect_at_each_draw(data):
    model = hpm.Model("count ~ x + g", data, "poisson")
    tree = model.fit().bootstrap(400, random_seed=1)
    means = [model.predict(tree, data.assign(x=value)).mean("obs").values[0] for value in (0, 1)]
    contrast = model.estimate_contrasts(tree, "x", [0, 1], prob=0.8).loc["1 - 0"]
    expected = np.quantile(means[1] - means[0], [0.1, 0.5, 0.9])
    assert_allclose(contrast[["lower", "estimate", "upper"]], expected)
    assert contrast["p_value"] == pytest.approx(2 / 401)

    tree.attrs["method"] = "posterior"
    effect = model.estimate_marginal_effects(tree, "x").loc["x"]
    slopes = tree["posterior"]["coef"].sel(term="x") * model.predict(tree).mean("obs")
    assert effect["estimate"] == pytest.approx(np.median(slopes), rel=1e-6)
    assert effect["prob_positive"] == 1 and "p_value" not in effect


def test_simultaneous_intervals_of_draws_hold_their_probability(data):
    model = hpm.Model("y ~ g", data)
    tree = model.fit("mle").bootstrap(2000, random_seed=1)
    table = model.estimate_contrasts(tree, "g", comparison="reference", adjust="max_t", prob=0.9)
    draws = tree["posterior"]["coef"].values[0, :, 1:]
    is_inside = (draws >= table["lower"].values) & (draws <= table["upper"].values)
    assert is_inside.all(axis=1).mean() == pytest.approx(0.9, abs=0.003)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"variables": "np.log(z)"}, "must name predictors"),
        ({"variables": "k"}, "no finite slope"),
        ({"variables": "g", "at": {"g": "a"}}, "at cannot fix"),
        ({"variables": "x", "at": {"g": "d"}}, "not fitted to"),
        ({"variables": "x", "at": {"z": -1.0}}, "undefined"),
        ({"variables": "x", "by": "g", "at": {"g": "a"}}, "both by and at"),
        ({"variables": "x", "at": {"z": np.arange(1, 3000)}}, "limit is 2,000"),
        ({"variables": "x", "scale": "log"}, "scale must be"),
        ({"variables": "x", "adjust": "sidak"}, "adjust must be"),
    ],
)
def test_invalid_effects_are_refused(data, arguments, message):
    fit = hpm.Model("y ~ x + np.log(z) + g + I(k > 1)", data.assign(k=data["count"])).fit("mle")
    with pytest.raises(ValueError, match=message):
        fit.estimate_marginal_effects(**arguments)


def test_contrasts_need_values_and_a_sample_has_no_effects(data):
    with pytest.raises(ValueError, match="Give the values"):
        hpm.Model("y ~ x", data).fit("mle").estimate_contrasts("x")
    with pytest.raises(ValueError, match="needs a model with predictors"):
        hpm.Model.from_sample(data.y).fit("mle").estimate_marginal_effects()
