"""The cross-validated score, against direct computation with SciPy."""

import arviz as az
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import stats
from scipy.integrate import quad

import hellingerpm as hpm
from hellingerpm.inference.dependence import INDEPENDENT, RowDependence
from hellingerpm.inference.response_distribution import PredictiveMixture
from hellingerpm.reporting.common_measure import RoundedDistribution
from hellingerpm.reporting.density_power import compute_density_power_scores
from hellingerpm.reporting.folds import make_folds


def make_table(seed, bad_count=0, row_count=150):
    rng = np.random.default_rng(seed)
    x, z, errors = rng.normal(size=(3, row_count))
    y = 1 + x + 0.6 * z + errors + 10 * (np.arange(row_count) < bad_count)
    return pd.DataFrame({"x": x, "z": z, "y": y, "count": rng.poisson(np.exp(1 + 0.5 * x))})


def build_distribution(y, family, values):
    fit = hpm.Model("y ~ 1", {"y": y}, family).fit("mle")
    return fit.specification.build_solution_distribution(fit.solution, np.array(values))


@pytest.mark.parametrize(
    ("family", "values", "reference"),
    [
        ("normal", [3.0, 2.0], stats.norm(3, 2)),
        ("laplace", [3.0, 2.0], stats.laplace(3, 2)),
        ("student_t", [3.0, 2.0, 1.5], stats.t(1.5, 3, 2)),
        ("gamma", [np.log(4), 2.0], stats.gamma(2, scale=2)),
        ("poisson", [np.log(4)], stats.poisson(4)),
        ("poisson", [np.log(900)], stats.poisson(900)),
        ("poisson", [np.log(5e4)], stats.poisson(5e4)),
        ("negative_binomial", [np.log(200), 0.4], stats.nbinom(0.4, 0.4 / 200.4)),
    ],
)
def test_score_agrees_with_its_definition(family, values, reference):
    y = reference.ppf((np.arange(200) + 0.5) / 200)
    mixture = PredictiveMixture(build_distribution(y, family, [values]))
    if hasattr(reference, "pmf"):
        density, integral = reference.pmf(y), (reference.pmf(np.arange(60_000)) ** 1.5).sum()
    else:
        density = reference.pdf(y)
        ends = reference.ppf([0, 0.5, 1])
        integral = sum(quad(lambda v: reference.pdf(v) ** 1.5, *ends[k : k + 2])[0] for k in (0, 1))
    scores = compute_density_power_scores(mixture, 2 * y.max())
    assert np.mean(2 * np.sqrt(density) - scores) == pytest.approx(integral / 1.5, rel=3e-3)


@pytest.mark.parametrize("component_count", [20, 400])
def test_score_of_a_normal_mixture_of_normals_is_that_of_a_wider_normal(component_count):
    y = np.linspace(-3, 3, 7)
    means = np.linspace(-5, 5, component_count)
    weights = stats.norm.pdf(means)[:, None] / stats.norm.pdf(means).sum()
    components = build_distribution(y, "normal", np.c_[means, np.ones(component_count)])
    expected = PredictiveMixture(build_distribution(y, "normal", [[0.0, np.sqrt(2)]]))
    assert_allclose(
        compute_density_power_scores(PredictiveMixture(components, weights), 1),
        compute_density_power_scores(expected, 1),
        atol=1e-4,
    )


def test_rounded_distribution_has_the_probabilities_of_unit_intervals():
    rounded = RoundedDistribution(build_distribution(np.arange(1.0, 5), "gamma", [[0.0, 2.0]]))
    y, reference = np.array([[-1.0, 0, 1, 4]]), stats.gamma(2, scale=0.5)
    expected = reference.cdf(y + 0.5) - reference.cdf(y - 0.5)
    assert_allclose(np.exp(rounded.compute_logp(y))[0], expected, atol=1e-9)


def test_leave_one_out_agrees_with_separate_fits():
    table, scores = make_table(0, row_count=12), {}
    for formula in ("y ~ x + z", "y ~ x"):
        scores[formula] = []
        for row in range(12):
            fit = hpm.Model(formula, table.drop(row)).fit("mle")
            # A refit's counts add up to 12, which changes its degrees of freedom.
            size = fit.params.coef.size
            sigma = fit.params.sigma.item() * np.sqrt(12 / 11 * (11 - size) / (12 - size))
            density = stats.norm.pdf(table.y[row], fit.predict(table[row : row + 1])["mean"], sigma)
            scores[formula].append(
                2 * density[0] ** 0.5 - (2 * np.pi * sigma**2) ** -0.25 / 1.5**1.5
            )
    result = hpm.compare_models({name: hpm.Model(name, table).fit("mle") for name in scores}, 12)
    best, worse = (np.array(scores[name]) for name in result.index)
    expected = [worse.sum(), (worse - best).sum(), np.sqrt(12) * (worse - best).std(ddof=1)]
    actual = result[["score", "score_diff", "dse"]].iloc[1] / result["score"].iloc[0]
    assert_allclose(actual, np.array(expected) / best.sum(), rtol=1e-8)


def test_true_robust_model_ranks_first_despite_bad_rows():
    winners = []
    for seed in range(20):
        table = make_table(seed, bad_count=15)
        full, reduced = hpm.Model("y ~ x + z", table), hpm.Model("y ~ x", table)
        fits = {"mle": full.fit("mle"), "reduced": reduced.fit(), "true": full.fit()}
        winners.append(hpm.compare_models(fits).index[0])
    assert winners.count("true") >= 19


def test_score_does_not_depend_on_the_units():
    table = make_table(1, bad_count=5)
    results = [
        hpm.compare_models({f: hpm.Model(f, own).fit() for f in ("y ~ x", "y ~ z")})
        for own in (table, table.assign(y=1e6 * table.y - 3))
    ]
    pd.testing.assert_frame_equal(*results, rtol=1e-4)


def test_score_of_a_hurdle_model_adds_its_atom_and_its_density_without_units():
    table, rng = make_table(9, row_count=2000), np.random.default_rng(9)
    y = rng.gamma(3, np.exp(table.x) / 3) * (rng.random(2000) < 0.7)
    results = []
    for factor in (1, 1e6):
        data = table.assign(y=factor * y)
        fits = {
            family: hpm.Model("y ~ x", data, family).fit("mle")
            for family in ("hurdle_gamma", "normal")
        }
        results.append(hpm.compare_models(fits))
    pd.testing.assert_frame_equal(*results, rtol=1e-3)
    # The expected score of the true distribution f is (1 / β - 1 / (1 + β)) times its ∫ f^(1 + β).
    integral = quad(lambda value: (0.7 * stats.gamma.pdf(value, 3, scale=1 / 3)) ** 1.5, 0, 20)[0]
    scale = stats.median_abs_deviation(y, scale="normal")
    expected = 4 / 3 * (0.3**1.5 + integral * np.sqrt(scale / np.exp(table.x))).sum()
    best = results[0].iloc[0]
    assert best.name == "hurdle_gamma" and abs(best["score"] - expected) < 3 * best["se"]


def test_mixed_models_predict_rows_of_their_groups_or_new_groups():
    sleep = hpm.load_data("sleepstudy")
    formulas = {"pooled": "Reaction ~ Days", "mixed": "Reaction ~ Days + (1 | Subject)"}
    fits = {name: hpm.Model(formula, sleep).fit("mle") for name, formula in formulas.items()}
    by_rows, by_groups = (
        hpm.compare_models(fits, hold_out_groups=own).loc["pooled"] for own in (False, True)
    )
    # For a new subject both models predict nearly the same normal distribution.
    assert by_rows["score_diff"] < -4 * by_rows["dse"] and abs(by_groups["score_diff"]) < 3


def test_posteriors_agree_with_arviz_on_clean_data_and_with_fits():
    table, options = make_table(2), {"random_seed": 1, "progressbar": False, "draws": 500}
    models = {formula: hpm.Model(formula, table) for formula in ("y ~ z", "y ~ x + z", "y ~ x")}
    trees = {name: own.sample(likelihood="standard", **options) for name, own in models.items()}
    result = hpm.compare_models({name: (models[name], trees[name]) for name in models})
    assert result.index.tolist() == az.compare(trees).index.tolist()
    assert not result["warning"].any()
    refitted = hpm.compare_models({name: own.fit("mle") for name, own in models.items()}, 150)
    assert_allclose(result["score"], refitted["score"], atol=1.0)


def test_robust_posterior_ranks_above_the_ordinary_one_despite_bad_rows():
    model = hpm.Model("y ~ x + z", make_table(3, bad_count=15))
    options = {"random_seed": 1, "progressbar": False, "draws": 250}
    results = {
        name: (model, model.sample(likelihood=name, **options))
        for name in ("standard", "student_t", "hellinger")
    }
    result = hpm.compare_models(results | {"fit": model.fit()}, 150)
    assert result.index[-1] == "standard" and result.loc["standard", "p_worse"] > 0.999
    assert abs(result.loc["hellinger", "score"] - result.loc["fit", "score"]) < 1.5


def test_true_family_of_counts_ranks_above_a_continuous_one():
    table = make_table(4, row_count=600)
    fits = {name: hpm.Model("count ~ x", table, name).fit() for name in ("normal", "poisson")}
    assert hpm.compare_models(fits).loc["normal", "p_worse"] > 0.9


def test_whole_clusters_are_held_out():
    # A spline of a cluster-level predictor interpolates the clusters' effects.
    rng, clusters = np.random.default_rng(5), np.repeat(np.arange(20), 10)
    table = {"w": rng.normal(size=20)[clusters], "y": rng.normal(0, 2, 20)[clusters]}
    table["y"] += rng.normal(size=200)

    def find_best(**keywords):
        fits = {
            "spline": hpm.Model("y ~ bs(w, df=12)", table).fit("mle"),
            "constant": hpm.Model("y ~ 1", table, **keywords).fit("mle"),
        }
        return hpm.compare_models(fits).index[0]

    assert (find_best(), find_best(cluster=clusters)) == ("spline", "constant")


def test_folds_partition_frequencies_and_keep_series_contiguous():
    frequencies, rng = np.array([500.0, 300, 1, 40]), np.random.default_rng(0)
    held_out = make_folds(frequencies, INDEPENDENT, 10, rng).held_out
    assert_allclose(held_out.sum(axis=0), frequencies)
    assert (held_out[:, :2] > 0).all()
    periods = make_folds(np.ones(100), RowDependence(hac_lags=3), 5, rng).held_out.argmax(axis=0)
    assert periods.tolist() == np.repeat(np.arange(5), 20).tolist()


def test_frequency_table_scores_like_its_expanded_rows():
    y = make_table(6, row_count=2000)["count"]
    values, counts = np.unique(y, return_counts=True)
    models = [
        hpm.Model.from_sample(y, "poisson"),
        hpm.Model.from_sample(values, "poisson", freq_weights=counts),
    ]
    results = [hpm.compare_models({"fit": model.fit("mle")}).iloc[0] for model in models]
    ratios = [result["se"] / result["score"] for result in results]
    assert ratios[0] == pytest.approx(ratios[1], rel=0.01)


def test_levels_with_one_row_do_not_predict_themselves():
    table = make_table(7).assign(g=np.minimum(np.arange(150), 40))
    fits = {formula: hpm.Model(formula, table).fit("mle") for formula in ("y ~ x + C(g)", "y ~ x")}
    with pytest.warns(UserWarning, match="40 rows cannot be predicted"):
        assert hpm.compare_models(fits).index[0] == "y ~ x"


def test_models_of_other_data_are_refused():
    table = make_table(8)
    model = hpm.Model("y ~ x", table)
    fit = model.fit("mle")
    for other, error, message in [
        (hpm.Model("y ~ x", table[1:]).fit("mle"), ValueError, "different rows"),
        (hpm.Model("I(2*y) ~ x", table).fit("mle"), ValueError, "different responses"),
        (hpm.Model("y ~ x", table[::-1]).fit("mle"), ValueError, "another order"),
        (hpm.Model("y ~ x", table, freq_weights=2).fit("mle"), ValueError, "different frequency"),
        ((model, fit.bootstrap(200, random_seed=0)), ValueError, "use the fit itself"),
        (model, TypeError, "must be a Fit"),
    ]:
        with pytest.raises(error, match=message):
            hpm.compare_models({"first": fit, "other": other})
    with pytest.raises(ValueError, match="folds must be"):
        hpm.compare_models({"first": fit}, folds=1)
