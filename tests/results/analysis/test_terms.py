"""Tests of parameters and of terms, against statsmodels."""

import numpy as np
import pytest
import statsmodels.formula.api as smf
from numpy.testing import assert_allclose
from statsmodels.stats.anova import anova_lm

import hellingerpm as hpm
from hellingerpm.results.report import format_significant


@pytest.mark.parametrize(
    ("formula", "family", "peer"),
    [("y ~ x*g", "normal", smf.ols), ("count ~ x*g", "poisson", smf.poisson)],
)
def test_dataframe_agrees_with_statsmodels(data, formula, family, peer):
    table = hpm.Model(formula, data, family).fit("mle").to_dataframe(0.9)
    expected = peer(formula, data).fit(disp=False)
    rows = table.loc[[f"coef[{name}]" for name in expected.params.index]]
    assert_allclose(rows["statistic"], expected.tvalues, rtol=1e-5)
    assert_allclose(rows["p_value"], expected.pvalues, rtol=1e-4)
    assert_allclose(rows[["lower", "upper"]], expected.conf_int(0.1), rtol=1e-4)


def test_p_value_agrees_with_the_interval_and_the_wald_test(data):
    fit = hpm.Model("y ~ x + g", data).fit()
    table = fit.to_dataframe()
    p_value = table.loc["coef[g[T.b]]", "p_value"]
    assert p_value == pytest.approx(fit.wald_test("g[T.b]").p_value)
    assert np.abs(fit.interval(1 - p_value)["coef"].sel(term="g[T.b]")).min() < 1e-9
    assert f"{p_value:.4f}" in fit.summary() and "<0.0001" in fit.summary()
    assert table.loc["sigma", ["statistic", "p_value"]].isna().all()


@pytest.mark.parametrize("anova_type", [2, 3])
def test_term_tests_agree_with_the_analysis_of_variance(data, anova_type):
    formula = "y ~ x*g + bs(z, df=4)"
    table = hpm.Model(formula, data).fit("mle").test_terms(anova_type)
    expected = anova_lm(smf.ols(formula, data).fit(), typ=anova_type).loc[table.index]
    assert set(table.index) == {"x", "g", "x:g", "bs(z, df=4)"}
    assert_allclose(table[["statistic", "df", "p_value"]], expected[["F", "df", "PR(>F)"]], 1e-6)


def test_levels_with_brackets_and_colons_stay_in_their_term(data):
    renamed = data.assign(g=data.g.map({"a": "[0, 1]", "b": "(1, 2]:x", "c": "(2, 3]"}))
    tables = [hpm.Model("y ~ x*g", own).fit("mle").test_terms(2) for own in (data, renamed)]
    assert_allclose(*tables, rtol=1e-8)


def test_draws_give_nearly_the_tests_of_the_fit(data):
    model = hpm.Model("y ~ x + g", data)
    fit = model.fit("mle")
    table = model.test_terms(fit.bootstrap(4000, "parametric", random_seed=1))
    # The variance of 4,000 draws has a relative error of 2.2%.
    assert_allclose(table["statistic"], fit.test_terms()["statistic"], rtol=0.1)


def test_dispersion_terms_are_tested_without_their_intercept(data):
    fit = hpm.Model("y ~ x", data, dispersion_formula="~ g").fit("mle")
    expected = fit.wald_test("dispersion_coef[g[T.b]], dispersion_coef[g[T.c]]").p_value
    assert fit.test_terms()["p_value"].drop("x").to_dict() == {
        "dispersion[g]": pytest.approx(expected)
    }


def test_invalid_requests_are_refused(data):
    with pytest.raises(ValueError, match="no terms"):
        hpm.Model("y ~ 1", data).fit("mle").test_terms()
    with pytest.raises(ValueError, match="anova_type"):
        hpm.Model("y ~ x", data).fit("mle").test_terms(1)


@pytest.mark.parametrize(
    ("value", "standard_error", "text"),
    [
        (22061.7, 500, "22,060"),
        (-1234567.0, 1e5, "-1,235,000"),
        (22061.74, 1.5, "22,061.74"),
        (0.012345, 0.01, "0.01235"),
        (3e20, 1e19, "3e+20"),
        (np.nan, np.nan, "nan"),
    ],
)
def test_numbers_are_readable(value, standard_error, text):
    assert format_significant(value, standard_error) == text
