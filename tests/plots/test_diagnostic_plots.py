"""The Q-Q, calibration, influence, leverage and ranking plots, and error bars."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import hellingerpm as hpm


@pytest.fixture(scope="module")
def table():
    rng, row_count = np.random.default_rng(3), 400
    x = rng.normal(size=row_count)
    return pd.DataFrame(
        {
            "x": x,
            "y": x + rng.normal(size=row_count),
            "count": rng.poisson(np.exp(0.5 * x)),
            "event": rng.binomial(1, 1 / (1 + np.exp(-2 * x))),
        }
    )


def get_points(ax, label="data"):
    (line,) = (line for line in ax.lines if line.get_label() == label)
    return np.asarray(line.get_xydata())


@pytest.mark.parametrize(
    "build_model",
    [
        lambda table: hpm.Model("y ~ x", table),
        lambda table: hpm.Model("count ~ x", table, "poisson"),
        lambda table: hpm.Model("event ~ x", table, "bernoulli"),
        lambda table: hpm.Model.from_sample(
            [0, 1, 2, 3, 4], "poisson", freq_weights=[368, 368, 184, 61, 15]
        ),
        lambda table: hpm.Model.from_sample(table[["x", "y"]], "mvnormal"),
    ],
)
def test_qq_plot_of_a_correct_model_is_the_diagonal(table, build_model):
    x, y = get_points(build_model(table).fit().plot("qq")).T
    # Among 400 values, the quantile at 1.5 has a standard error of 0.1.
    assert np.abs(y - x)[np.abs(x) < 1.5].max() < 0.3


def test_qq_curve_allows_for_the_ranks_of_rejected_rows(table):
    ax = hpm.Model("y ~ x", table.assign(y=table.y + 12 * (table.index < 80))).fit().plot("qq")
    x, y = get_points(ax)[20:-20].T
    assert np.abs(y - np.interp(x, *get_points(ax, "model").T)).max() < 0.25 < np.abs(y - x).max()


def test_calibration_bins_are_those_of_the_sorted_probabilities(table):
    fit = hpm.Model("event ~ x", table, "bernoulli").fit()
    order = np.argsort(fit.fitted.values)
    expected = [
        values[order].reshape(8, 50).mean(axis=1)
        for values in (fit.fitted.values, table.event.values)
    ]
    points = fit.plot("calibration", bins=8).containers[0].lines[0].get_xydata()
    assert_allclose(points.T, expected)
    with pytest.raises(ValueError, match="binary or binomial"):
        hpm.Model("count ~ x", table, "poisson").fit().plot("calibration")


def test_leverage_does_not_depend_on_squares_splines_or_the_scale_of_a_logarithm(table):
    table, distances = table.assign(z=np.exp(table.x)), []
    for terms in ("x", "x + I(x**2)", "bs(x, df=5)", "np.log(z)"):
        ax = hpm.Model(f"y ~ {terms}", table).fit("mle").plot("leverage")
        distances.append(get_points(ax)[:, 0])
    assert_allclose(distances[1:], distances[:1] * 3, atol=1e-6)


def test_known_sigma_is_drawn_as_error_bars(table):
    sigma = np.linspace(0.8, 1.2, 400)
    (bars,) = hpm.Model("y ~ x", table, sigma=sigma).fit().plot().containers[0].lines[2]
    assert_allclose(np.array(bars.get_segments())[:, :, 1].T, [table.y - sigma, table.y + sigma])
    assert not hpm.Model("y ~ x", table).fit().plot().containers


def test_influence_plot_labels_the_giants_and_marks_the_mle():
    model = hpm.Model("log_light ~ log_Te", hpm.load_data("stars"))
    fit = model.fit()
    ax = fit.plot("influence", var_names="coef[log_Te]")
    assert {text.get_text() for text in ax.texts} == {"10", "19", "29", "33"}
    shift = (model.fit("mle").params - fit.params) / fit.se
    assert get_points(ax, "MLE")[0, 0] == pytest.approx(shift["coef"][1])


def test_ranking_plot_shows_each_difference_under_its_name(table):
    fits = {"$a_1$": hpm.Model("y ~ 1", table).fit(), "slope": hpm.Model("y ~ x", table).fit()}
    ranking = hpm.compare_models(fits)
    ax = hpm.plots.plot_compare_models(ranking)
    assert [label.get_text() for label in ax.get_yticklabels()] == ["slope", r"\$a_1\$"]
    assert_allclose(ax.lines[-1].get_xdata(), ranking["score_diff"])
