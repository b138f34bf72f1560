"""The rows' effects on the parameters, and their probabilities of being outliers."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from numpy.testing import assert_allclose
from scipy.stats import norm

import hellingerpm as hpm
from hellingerpm.results.analysis.outlier_probability import compute_outlier_probabilities


def test_mle_influence_is_dfbeta(data):
    influence = hpm.Model("y ~ x + z", data).fit().compute_influence()
    expected = smf.ols("y ~ x + z", data).fit().get_influence().dfbeta
    assert_allclose(influence["mle_influence"][:, :3], expected, atol=1e-10)


def test_restoration_finds_the_giants_that_mask_each_other():
    stars = hpm.load_data("stars")
    fit = hpm.Model("log_light ~ log_Te", stars).fit()
    slope, giants = fit.compute_influence().sel(parameter="coef[log_Te]"), [10, 19, 29, 33]
    assert sorted(np.argsort(slope["restoration"].values)[:4]) == giants
    assert np.abs(slope["influence"][giants]).max() < 0.05 * slope["se"]
    slopes = [
        smf.wls("log_light ~ log_Te", stars, weights=weights).fit().params["log_Te"]
        for weights in (fit.weights.values, fit.weights.where(fit.weights.obs != 33, 1).values)
    ]
    assert slope["restoration"][33] == pytest.approx(slopes[1] - slopes[0])


@pytest.mark.parametrize("family", ["normal", "poisson"])
def test_first_order_effects_of_many_rows_are_close_to_refits(family):
    rng = np.random.default_rng(1)
    x = rng.normal(size=3000)
    y = rng.poisson(np.exp(2 + 0.3 * x)) if family == "poisson" else x + rng.normal(size=3000)
    fit = hpm.Model("y ~ x", {"x": x, "y": y + 60 * (np.arange(3000) < 150)}, family).fit()
    rows = np.arange(0, 3000, 30)
    approximate, exact = fit.compute_influence().sel(obs=rows), fit.compute_influence(rows)
    for name, tolerance in (("influence", 0.2), ("mle_influence", 0.02), ("restoration", 0.1)):
        errors = np.linalg.norm((approximate - exact)[name][:, :2], axis=0)
        assert (errors < tolerance * np.linalg.norm(exact[name][:, :2], axis=0)).all(), name


def test_only_row_of_a_level_has_undefined_influence(data):
    table = data.assign(g=data.g.mask(data.index == 5, "d")).set_axis(data.index + 100)
    fit = hpm.Model("y ~ x + g", table).fit("mle")
    influence = fit.compute_influence([104, 105])["influence"]
    assert np.isfinite(influence.sel(obs=104)).all() and np.isnan(influence.sel(obs=105)).all()
    with pytest.raises(ValueError, match="not fitted: 4"):
        fit.compute_influence([4])


def test_without_a_likelihood_the_mle_has_no_influence(data):
    table = data.assign(count=data["count"].mask(data.index == 0, -99))
    fit = hpm.Model("count ~ x", table, "poisson").fit()
    with pytest.warns(UserWarning, match="no maximum likelihood fit"):
        influence = fit.compute_influence(fit.outliers)
    assert np.isnan(influence["mle_influence"]).all() and np.isfinite(influence["influence"]).all()


def test_posterior_influence_under_wide_priors_is_dfbeta(data):
    model = hpm.Model("y ~ x + z", data)
    tree = model.sample(likelihood="standard", random_seed=1, progressbar=False)
    influence = model.compute_influence(tree)["influence"][:, :3]
    expected = smf.ols("y ~ x + z", data).fit().get_influence().dfbeta
    assert np.linalg.norm(influence - expected) < 0.15 * np.linalg.norm(expected)
    with pytest.raises(ValueError, match="must be a posterior"):
        model.compute_influence(model.fit().bootstrap(200, random_seed=0))


@pytest.mark.parametrize(("center", "scale"), [(4.0, 1.0), (0.0, 4.0), (-3.5, 1.5)])
def test_outlier_probabilities_are_those_of_the_true_mixture(center, scale):
    rng = np.random.default_rng(2)
    residuals = np.r_[rng.normal(center, scale, 1000), rng.normal(size=9000)]
    outlier_density = 0.1 * norm.pdf(residuals, center, scale)
    expected = outlier_density / (outlier_density + 0.9 * norm.pdf(residuals))
    probabilities = compute_outlier_probabilities(residuals, residuals, np.ones(10_000))
    assert np.abs(probabilities - expected).mean() < 0.02


def test_clean_data_have_small_outlier_probabilities_and_gross_errors_large_ones(data):
    assert hpm.Model("count ~ x*g", data, "poisson").fit().outlier_probabilities.sum() < 2
    table = data.assign(y=data.y + pd.Series([12.0, -1e200]).reindex(data.index, fill_value=0))
    probabilities = hpm.Model("y ~ x*g + np.log(z)", table).fit().outlier_probabilities
    assert (probabilities[:2] > 0.999).all() and probabilities[2:].sum() < 3
