"""The plotted coordinates and labels match the fits."""

import matplotlib.dates as mdates
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import hellingerpm as hpm
from hellingerpm.plots import plot_fit

GIANT_STAR_ROWS = [10, 19, 29, 33]


@pytest.fixture(scope="module")
def stars():
    return hpm.Model("log_light ~ log_Te", hpm.load_data("stars"))


@pytest.fixture
def table():
    rng = np.random.default_rng(2)
    x, g = rng.uniform(1, 5, 90), np.tile(["$a$", "b", "c"], 30)
    y = np.log(x) + 2 * (g == "b") + rng.normal(0, 0.1, 90)
    return pd.DataFrame({"x": x, "g": g, "y": y, "day": pd.date_range("2021-03-01", periods=90)})


def get_marker_points(ax, marker):
    return np.concatenate([line.get_xydata() for line in ax.lines if line.get_marker() == marker])


def get_curves(ax):
    return [line.get_xydata().T for line in ax.lines if line.get_marker() == "None"]


def get_legend_labels(ax):
    return [text.get_text() for text in ax.get_legend().get_texts()]


def test_lines_and_outliers_are_drawn_on_the_given_axes(stars):
    fits, ax = {"robust": stars.fit(), "ordinary": stars.fit("mle")}, plt.subplots()[1]
    assert plot_fit(fits, ax) is ax and len(plt.get_fignums()) == 1
    for (x, y), fit in zip(get_curves(ax), fits.values(), strict=True):
        assert_allclose(np.polyfit(x, y, 1)[::-1], fit.params["coef"])
    assert_allclose(
        get_marker_points(ax, "x"),
        hpm.load_data("stars").loc[GIANT_STAR_ROWS, ["log_Te", "log_light"]],
    )
    assert {"robust", "ordinary", "95% confidence", "95% prediction"} <= set(get_legend_labels(ax))


def test_each_group_has_a_curve_over_the_untransformed_column(table):
    ax = hpm.Model("y ~ g + np.log(x)", table).fit().plot()
    for (x, y), shift in zip(get_curves(ax), (0, 2, 0), strict=True):
        assert_allclose(y, np.log(x) + shift, atol=0.08)
    assert ax.get_xlabel() == "x" and r"g = \$a\$" in get_legend_labels(ax)


def test_factors_and_dates_label_their_axis(table):
    ax = hpm.Model("y ~ g", table).fit().plot()
    assert [tick.get_text() for tick in ax.get_xticklabels()] == [r"\$a\$", "b", "c"]
    ax = hpm.Model("x ~ bs(day, df=4)", table).fit().plot()
    assert_allclose(get_curves(ax)[0][0][[0, -1]], mdates.date2num(table.day.iloc[[0, -1]]))


@pytest.mark.parametrize("formula", ["y ~ x + day + g", "y ~ I(x - x.mean())"])
def test_other_models_are_drawn_against_their_fitted_values(table, formula):
    fit = hpm.Model(formula, table).fit("mle")
    assert_allclose(get_marker_points(fit.plot(), "o"), np.c_[fit.fitted, table.y])


@pytest.mark.parametrize("kind", ["fit", "density", "leverage"])
def test_extreme_outlier_does_not_set_axis_limits(table, kind):
    table.loc[5, "y"] = 1e300
    ax = hpm.Model("y ~ x + g", table).fit().plot(kind)
    ax.figure.canvas.draw()
    assert np.abs([ax.get_xlim(), ax.get_ylim()]).max() < 100
    assert any("off the scale" in entry for entry in get_legend_labels(ax))


def test_extreme_outlier_is_plotted_at_zero_weight(table):
    table.loc[5, "y"] = 1e300
    ax = hpm.Model("y ~ x + g", table).fit().plot("weights")
    assert_allclose(get_marker_points(ax, "x"), [[5, 0]], atol=1e-12)
    assert len(get_marker_points(ax, "o")) == 89
    assert_allclose(ax.get_ylim(), [0, 1], atol=0.1)
    assert "off the scale" not in get_legend_labels(ax)


def test_density_plot_matches_fitted_density_and_histogram():
    y = np.r_[stats.norm.ppf((np.arange(90) + 0.5) / 90, 50, 4), np.full(10, 1e6)]
    fit = hpm.Model.from_sample(y).fit()
    ax = fit.plot()
    ((x, densities),), bars = get_curves(ax), ax.patches[0].get_data()
    assert_allclose(densities, stats.norm.pdf(x, fit.params["mu"], fit.params["sigma"]))
    assert bars.values @ np.diff(bars.edges) == pytest.approx(0.9)
    assert "10 off the scale" in get_legend_labels(ax)


def test_counts_are_drawn_as_probabilities():
    fit = hpm.Model.from_sample([0, 1, 2, 3], "poisson", freq_weights=[109, 65, 22, 4]).fit()
    ax = fit.plot()
    counts, densities = get_marker_points(ax, "o").T
    assert_allclose(densities, stats.poisson.pmf(counts, fit.params["mu"].item()))
    assert_allclose([200 * bar.get_height() for bar in ax.patches], [109, 65, 22, 4])


def test_giant_stars_are_marked_in_diagnostic_plots(stars):
    fit = stars.fit()
    assert_allclose(
        get_marker_points(fit.plot("weights"), "x"),
        np.c_[GIANT_STAR_ROWS, fit.weights[GIANT_STAR_ROWS]],
    )
    ax = fit.plot("leverage")
    assert (get_marker_points(ax, "x") > [2.24, 2.5]).all()
    assert {text.get_text() for text in ax.texts} == set(map(str, GIANT_STAR_ROWS))


def test_a_multivariate_sample_has_its_ellipse(table):
    fit = hpm.Model.from_sample(table[["x", "y"]].assign(z=table.x**2), "mvnormal").fit("mle")
    (points,) = get_curves(fit.plot(columns=["x", "z"], prob=0.9))
    deviations, cov = points.T - fit.params["mu"].values[::2], fit.params["cov"].values[::2, ::2]
    assert_allclose(
        np.sum(deviations @ np.linalg.inv(cov) * deviations, axis=1), stats.chi2.ppf(0.9, 2)
    )


def test_many_points_are_rasterized():
    x, noise = np.random.default_rng(0).normal(size=(2, 20_000))
    ax = hpm.Model("y ~ x", {"x": x, "y": x + noise}).fit().plot()
    assert max(ax.lines, key=lambda line: len(line.get_xdata())).get_rasterized()


def test_a_comparison_draws_the_intervals_of_compare(stars):
    fit = stars.fit()
    results = {"fit": fit, "bootstrap": fit.bootstrap(300, random_seed=1, progressbar=False)}
    assert len(hpm.plot_compare(results)) == 3
    (ax,) = hpm.plot_compare(results, 0.8, var_names="sigma", ax=plt.subplots()[1])
    expected = hpm.compare(results, 0.8).sel(parameter="sigma")
    bars = [x for x, y in get_curves(ax) if len(x) == 2 and y[0] < 0]
    assert_allclose(bars, np.c_[expected["lower"], expected["upper"]])


def test_invalid_input_raises(stars, table):
    with pytest.raises(ValueError, match="kind must be"):
        stars.fit().plot("pie")
    with pytest.raises(ValueError, match="continuous predictor"):
        hpm.Model("y ~ g", table).fit().plot("leverage")
    with pytest.raises(ValueError, match="other rows"):
        plot_fit({"a": stars.fit(), "b": hpm.Model("y ~ x", table).fit()})
    with pytest.raises(ValueError, match="var_names has 'slope'"):
        hpm.plot_compare({"fit": stars.fit()}, var_names="slope")


def test_title_does_not_overlap_legend():
    ax = hpm.Model("log_light ~ log_Te", hpm.load_data("stars")).fit().plot()
    title = ax.set_title("Stars")
    ax.figure.canvas.draw()
    assert title.get_window_extent().y0 >= ax.get_legend().get_window_extent().y1
