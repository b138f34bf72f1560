"""Intervals, predictions, bootstraps, saving and plots of mixed models."""

import pickle

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from scipy import stats
from support.mixed import simulate_groups

import hellingerpm as hpm
from hellingerpm.mixed.resampling import resample_groups


@pytest.fixture(scope="module")
def sleep_fit():
    return hpm.Model("Reaction ~ Days + (Days | Subject)", hpm.load_data("sleepstudy")).fit()


def test_balanced_design_gives_the_exact_t_tests():
    data = simulate_groups(0, group_count=12, size=2, sd=2.0)
    data = data.assign(after=data.index % 2, treated=data.g % 2)
    pairs = data.y.to_numpy().reshape(12, 2)
    paired = hpm.Model("y ~ after + (1 | g)", data).fit("mle").wald_test("after")
    assert paired.df_denominator == pytest.approx(11, rel=1e-3)
    assert paired.p_value == pytest.approx(stats.ttest_rel(*pairs.T).pvalue, rel=1e-3)
    fit, means = hpm.Model("y ~ treated + (1 | g)", data).fit("mle"), pairs.mean(axis=1)
    expected = stats.ttest_ind(means[1::2], means[::2]).confidence_interval()
    np.testing.assert_allclose(fit.interval()["coef"][1], expected, rtol=1e-3)


def test_interval_of_a_standard_deviation_is_the_chi_square_one_without_noise():
    data = simulate_groups(1, group_count=8, sd=100.0)
    fit = hpm.Model("y ~ x + (1 | g)", data).fit("mle")
    expected = fit.params["group_sd"].item() * np.sqrt(7 / stats.chi2.isf([0.025, 0.975], 7))
    np.testing.assert_allclose(fit.interval()["group_sd"][0], expected, rtol=1e-3)


def test_known_sigma_gives_a_random_effects_meta_analysis():
    y = np.array([0.1, 0.9, -0.4, 1.6, 0.5, 2.2])
    fit = hpm.Model("y ~ (1 | study)", {"y": y, "study": np.arange(6)}, sigma=0.3).fit("mle")
    assert fit.params["group_sd"].item() == pytest.approx(np.sqrt(y.var(ddof=1) - 0.09), rel=1e-4)


def test_prediction_errors_of_crossed_groups_match_the_mixed_model_equations():
    rng = np.random.default_rng(2)
    data = simulate_groups(2, group_count=15, size=4).assign(h=rng.integers(8, size=60))
    data["y"] += rng.normal(size=8)[data.h]
    fit = hpm.Model("y ~ x + (1 | g) + (1 | h)", data).fit("mle")
    new = pd.DataFrame({"x": 0.5, "g": np.arange(15).repeat(8), "h": np.tile(np.arange(8), 15)})

    def build_design(table):
        return np.c_[np.ones(len(table)), table.x, np.eye(15)[table.g], np.eye(8)[table.h]]

    design, variance = build_design(data), fit.params["sigma"].item() ** 2
    prior = np.r_[0, 0, np.repeat(fit.params["group_sd"].values ** -2, [15, 8])]
    covariance = np.linalg.inv(design.T @ design / variance + np.diag(prior))
    predicted, rows = fit.predict(new, prob=1e-3), build_design(new)
    expected = rows @ covariance @ design.T @ data.y / variance
    np.testing.assert_allclose(predicted["mean"], expected, atol=1e-5)
    # So narrow an interval hardly depends on its degrees of freedom.
    errors = np.ptp(predicted["mean_interval"].values, axis=1) / (1e-3 * np.sqrt(2 * np.pi))
    np.testing.assert_allclose(errors, np.sqrt(np.diag(rows @ covariance @ rows.T)), rtol=0.03)
    effect_errors = fit.group_effects_se["h"][:, 0]
    np.testing.assert_allclose(effect_errors**2, covariance.diagonal()[-8:], 1e-5)


def test_predictions_for_known_new_missing_and_absent_groups(sleep_fit):
    predicted = sleep_fit.predict({"Days": [5] * 4, "Subject": [309, "309", 1, None]})
    population, coef = sleep_fit.predict({"Days": [5]}), sleep_fit.params["coef"].values
    own = coef + sleep_fit.group_effects["Subject"].sel(Subject_level=309).values
    np.testing.assert_allclose(predicted["mean"], [own @ [1, 5]] * 2 + [coef @ [1, 5], np.nan])
    new, population = predicted.isel(obs=2), population.isel(obs=0)
    np.testing.assert_allclose(population["response_interval"], new["response_interval"])
    assert np.ptp(new["mean_interval"].values) > 3 * np.ptp(population["mean_interval"].values)


@pytest.mark.parametrize("family", ["normal", "poisson"])
def test_response_intervals_cover_the_rows_of_new_groups(family):
    data = simulate_groups(3, group_count=900, size=4, sd=0.7)
    if family == "poisson":
        data["y"] = np.random.default_rng(3).poisson(np.exp(data.eta + 2))
    new = data[data.g >= 300]
    fit = hpm.Model("y ~ x + (1 | g)", data[data.g < 300], family).fit()
    lower, upper = fit.predict(new, prob=0.8)["response_interval"].values.T
    assert np.mean((lower <= new.y) & (new.y <= upper)) == pytest.approx(0.81, abs=0.05)


@pytest.mark.parametrize("kind", ["pairs", "parametric", "residual"])
def test_bootstrap_matches_the_standard_errors(kind):
    fit = hpm.Model("y ~ x + (1 | g)", simulate_groups(4, group_count=40)).fit()
    draws = fit.bootstrap(100, kind, random_seed=0)["posterior"]
    # Resampling rows would give under half of the intercept's error.
    np.testing.assert_allclose(draws["coef"].std(("chain", "draw")), fit.se["coef"], rtol=0.25)
    assert abs(draws["group_sd"].mean() - fit.params["group_sd"]) < 0.5 * fit.se["group_sd"]


def test_copies_of_a_resampled_group_are_new_groups():
    data = simulate_groups(5).assign(inner=lambda table: table.index % 2)
    problem = hpm.Model("y ~ x + (1 | g/inner)", data).specification.problem
    resampled, frequencies = resample_groups(problem, np.random.default_rng(0))
    assert [factor.group_count for factor in resampled.factors] == [30, 60]
    assert frequencies.max() > 1 and not np.ptp(frequencies.reshape(30, 8), axis=1).any()


def test_bayesian_bootstrap_is_refused(sleep_fit):
    with pytest.raises(ValueError, match="resamples whole groups"):
        sleep_fit.bootstrap(10, "bayesian")


def test_fit_survives_netcdf_and_pickle(sleep_fit, tmp_path):
    sleep_fit.to_datatree().to_netcdf(tmp_path / "fit.nc")
    with xr.open_datatree(tmp_path / "fit.nc") as saved:
        effects = saved["group_effects"]["Subject"]
        np.testing.assert_array_equal(effects, sleep_fit.group_effects["Subject"])
    new, restored = {"Days": [2], "Subject": [308]}, pickle.loads(pickle.dumps(sleep_fit))
    xr.testing.assert_equal(restored.predict(new), sleep_fit.predict(new))


def test_plot_orders_the_groups_and_marks_rejected_ones():
    data = simulate_groups(6, group_count=20).assign(g=lambda table: "$" + table.g.astype(str))
    data["y"] += 12 * (data.g == "$7")
    ax = hpm.Model("y ~ x + (1 | g)", data).fit().plot()
    ax.figure.canvas.draw()
    assert ax.get_yticklabels()[-1].get_text() == r"\$7"
    assert "rejected group" in [text.get_text() for text in ax.get_legend().get_texts()]


@pytest.mark.parametrize("family", ["normal", "poisson"])
def test_analysis_tools_reach_mixed_models(family):
    data = simulate_groups(7, sd=0.5)
    if family == "poisson":
        data["y"] = np.random.default_rng(7).poisson(np.exp(data.eta))
    fits = {rhs: hpm.Model(f"y ~ {rhs} + (1 | g)", data, family).fit() for rhs in ("1", "x")}
    assert hpm.compare_models(fits).index[0] == "x"
    assert fits["x"].test_terms()["p_value"]["x"] == pytest.approx(fits["x"].wald_test("x").p_value)
    slope = fits["x"].estimate_marginal_effects("x", scale="link")["estimate"].item()
    assert slope == pytest.approx(fits["x"].params["coef"][1].item(), rel=1e-4)
