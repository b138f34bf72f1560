"""Summaries, comparisons and saved results."""

import arviz as az
import numpy as np
import pytest
import xarray as xr
from numpy.testing import assert_allclose

import hellingerpm as hpm


@pytest.fixture(scope="module")
def model():
    stars = hpm.load_data("stars").rename(columns={"log_light": "light/☉", "log_Te": "température"})
    return hpm.Model("`light/☉` ~ température", stars.rename(index="star {}".format))


@pytest.fixture(scope="module")
def results(model):
    fit, options = model.fit(), {"random_seed": 1, "progressbar": False}
    return {
        "fit": fit,
        "bootstrap": fit.bootstrap(300, **options),
        "posterior": model.sample(300, 2, **options),
    }


def test_summary_reports_estimates_intervals_and_rejected_rows(results):
    fit = results["fit"]
    text, slope = fit.summary(0.9), fit.interval(0.9)["coef"][1].values
    for part in (
        "90% lower",
        "Robust R²",
        f"{fit.affinity:.3f}",
        "star 10, star 19, star 29, star 33",
    ):
        assert part in text
    (line,) = (line for line in text.splitlines() if line.startswith("coef[température]"))
    expected = [fit.params["coef"][1], fit.se["coef"][1], *slope]
    assert_allclose(np.array(line.split()[1:5], dtype=float), expected, rtol=1e-3)
    assert repr(fit) == fit.summary()


def test_reprs_show_priors_and_keep_users_text_as_text(table):
    with_markup = table.assign(g=table.g.map({"a": "$1 to $2", "b": "<b>", "c": "R&D"}))
    model = hpm.Model("y ~ x + C(g) - 1", with_markup)
    assert "LogNormal(" in repr(model) and "coef[C(g)[<b>]]" in repr(model)
    for html in (model._repr_html_(), model.fit()._repr_html_()):
        assert "[&lt;b&gt;]" in html and "R&amp;D" in html and "$1 to $2" not in html


def test_a_long_summary_is_truncated():
    rng, levels = np.random.default_rng(0), np.repeat(np.arange(60), 10)
    text = hpm.Model("y ~ C(g)", {"g": levels, "y": rng.normal(levels)}).fit().summary()
    assert "... 21 more" in text and "sigma" in text and len(text.splitlines()) < 55


def test_compare_tabulates_fits_and_draws(results):
    other = hpm.Model.from_sample([1.0, 2, 4, 5, 7]).fit("mle")
    table, fit = hpm.compare(results | {"other": other}, prob=0.8), results["fit"]
    slope = table.sel(parameter="coef[température]")
    draws = results["bootstrap"]["posterior"]["coef"][..., 1]
    assert_allclose([slope["lower"][0], slope["upper"][0]], fit.interval(0.8)["coef"][1])
    assert_allclose(
        [slope[k][1] for k in ("lower", "estimate", "upper")], draws.quantile([0.1, 0.5, 0.9])
    )
    assert_allclose(slope["sd"][:2], [fit.se["coef"][1], draws.std(ddof=1)])
    assert np.isnan(slope["estimate"][3])
    assert table["estimate"].sel({"method": "other", "parameter": "mu"}) == pytest.approx(3.8)


def test_compare_takes_a_saved_fit(results):
    fit = results["fit"]
    xr.testing.assert_identical(hpm.compare({"a": fit.to_datatree()}), hpm.compare({"a": fit}))
    with pytest.raises(ValueError, match="saved with prob=0.95"):
        hpm.compare({"a": fit.to_datatree()}, prob=0.5)


@pytest.mark.parametrize("invalid", [[], {}, {"a": 1}, {"a": xr.DataTree()}])
def test_compare_rejects_invalid_results(invalid):
    with pytest.raises((TypeError, ValueError), match="results"):
        hpm.compare(invalid)


def test_every_result_round_trips_through_netcdf_with_a_version(model, results, tmp_path):
    fit = results["fit"]
    trees = [
        fit.to_datatree(),
        model.sample_posterior_predictive(results["bootstrap"]),
        model.sample_posterior_predictive(results["posterior"], {"température": [4.4]}),
        model.sample_prior_predictive(5),
        xr.DataTree(hpm.compare(results)),
        xr.DataTree(fit.predict()),
    ]
    for k, tree in enumerate(trees):
        tree.to_netcdf(tmp_path / f"{k}.nc")
        with xr.open_datatree(tmp_path / f"{k}.nc") as saved:
            assert saved.identical(tree) and saved.attrs["format_version"] == 2
    assert trees[0]["params"].to_dataset().equals(fit.params)
    assert trees[0]["rows"]["outlier"].sel(obs="star 33")
    with xr.open_datatree(tmp_path / "1.nc") as saved:
        assert model.predict(saved).identical(model.predict(results["bootstrap"]))
        saved.attrs["format_version"] = 3
        with pytest.raises(ValueError, match="later release"):
            model.predict(saved)


def test_draws_of_another_model_are_refused(results, table):
    with pytest.raises(ValueError, match="other 'term' labels"):
        hpm.Model("y ~ x", table).predict(results["posterior"])


def test_arviz_reads_the_trees(results):
    trees = {name: results[name] for name in ("bootstrap", "posterior")}
    for tree in trees.values():
        means = az.summary(tree, kind="stats", round_to="none")["mean"]
        assert means["sigma"] == pytest.approx(tree["posterior"]["sigma"].mean().item())
        assert az.hdi(tree)["coef"].dims == results["fit"].interval()["coef"].dims
    assert "trunk" in az.plot_forest(trees, combined=True).viz
    assert "trace" in az.plot_trace(results["posterior"]).viz
