"""Precision weights and sampling weights."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import optimize, stats

import hellingerpm as hpm

METHODS = ["hellinger", "mle", "l1", "huber", "tukey", "lms", "lts", "mm", "tls", "hellinger_tls"]


def simulate_table(row_count=120, seed=0):
    rng = np.random.default_rng(seed)
    x, w = rng.normal(size=row_count), rng.uniform(0.1, 1, row_count) ** 2
    return pd.DataFrame(
        {"x": x, "w": w, "y": 1 + 2 * x + 0.2 * rng.normal(size=row_count) / w**0.5}
    )


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("keyword", ["precision_weights", "sampling_weights"])
def test_the_size_of_the_weights_does_not_matter(keyword, method):
    data = simulate_table()
    first, second = (
        hpm.Model("y ~ x", data, **{keyword: factor * data.w}).fit(method) for factor in (1, 2**40)
    )
    assert_allclose(first.solution.values, second.solution.values, rtol=1e-5)
    assert_allclose(first.params.coef, [1, 2], atol=0.2)
    assert_allclose(first.fitted + first.residuals, data.y)


@pytest.mark.parametrize("method", ["mle", "l1", "huber", "mm"])
def test_precision_weights_divide_each_row_by_its_standard_deviation(method):
    data = simulate_table()
    roots = np.sqrt(data.w / stats.gmean(data.w)).to_numpy()
    scaled = hpm.Model.from_arrays(np.c_[roots, roots * data.x], roots * data.y).fit(method)
    weighted = hpm.Model("y ~ x", data, precision_weights="w").fit(method)
    assert_allclose(weighted.solution.values, scaled.solution.values, rtol=1e-4)


def test_predictions_use_the_precision_of_each_new_row():
    data, new = simulate_table(), pd.DataFrame({"x": [0.0, 0.0], "w": [0.01, 1.0]})
    model = hpm.Model("y ~ x", data, precision_weights="w")
    fit = model.fit()
    widths = np.diff(fit.predict(new).response_interval)[:, 0]
    assert_allclose(widths, 2 * 1.96 * 0.2 / np.sqrt(new.w), rtol=0.2)
    draws = model.predict(fit.bootstrap(400, random_seed=0), new, "response", 0)
    assert_allclose(draws.std(("chain", "draw")), 0.2 / np.sqrt(new.w), rtol=0.25)
    from_vector = hpm.Model("y ~ x", data, precision_weights=data.w).fit()
    assert np.isnan(from_vector.predict(new).response_interval).all()
    overridden = from_vector.predict(new, precision_weights=new.w)
    assert_allclose(overridden.response_interval, fit.predict(new).response_interval)


def test_precision_weights_multiply_the_shape_of_a_gamma():
    data, rng = simulate_table(300), np.random.default_rng(1)
    shapes = 8 * data.w / stats.gmean(data.w)
    data["y"] = rng.gamma(shapes, np.exp(1 + 0.5 * data.x) / shapes)

    def compute_loss(parameters):
        shape = np.exp(parameters[2]) * shapes / 8
        mean = np.exp(parameters[0] + parameters[1] * data.x)
        return -stats.gamma.logpdf(data.y, shape, scale=mean / shape).sum()

    expected = optimize.minimize(compute_loss, [1, 0.5, 2]).x
    expected[2] = np.exp(expected[2])
    model = hpm.Model("y ~ x", data, family="gamma", precision_weights="w")
    assert_allclose(model.fit("mle").solution.values, expected, rtol=1e-4)
    assert_allclose(model.fit().solution.values, expected, rtol=0.06)


@pytest.mark.parametrize("method", ["hellinger", "mle", "huber", "mm"])
def test_sampling_weights_undo_selection_on_the_response(method):
    rng = np.random.default_rng(0)
    x, error = rng.normal(size=(2, 6000))
    probability = np.where(error > 0.5, 0.8, 0.15)
    data = pd.DataFrame({"x": x, "y": x + error, "w": 1 / probability})
    data = data[rng.random(x.size) < probability]
    fit = hpm.Model("y ~ x", data, sampling_weights="w").fit(method)
    assert (np.abs(fit.params.coef - [0, 1]) < 2.5 * fit.se.coef).all()
    assert_allclose(fit.params.sigma, 1, rtol=0.06)
    assert hpm.Model("y ~ x", data).fit(method).params.coef[0] > 0.4
    draws = fit.bootstrap(300, random_seed=0).posterior["coef"]
    assert_allclose(draws.std(("chain", "draw")), fit.se.coef, rtol=0.2)


def test_a_weighted_sample_has_the_weighted_mean_and_median():
    data = simulate_table(61)
    model = hpm.Model.from_sample(data.y, sampling_weights=data.w)
    assert_allclose(model.fit("mle").params.mu, np.average(data.y, weights=data.w))
    median = np.quantile(data.y, 0.5, weights=data.w, method="inverted_cdf")
    assert_allclose(model.fit("median").params.mu, median, atol=0.05)
    assert_allclose(model.fit().params.mu, np.average(data.y, weights=data.w), atol=0.1)


def test_a_few_heavy_rows_do_not_collapse_a_clean_fit():
    errors = np.zeros(2)
    for seed in range(30):
        rng = np.random.default_rng(seed)
        X, weights = np.c_[np.ones(100), rng.normal(size=(100, 2))], rng.lognormal(0, 2, 100)
        model = hpm.Model.from_arrays(X, rng.normal(size=100), sampling_weights=weights)
        fit = model.fit()
        assert fit.params.sigma > 0.5 and fit.outliers.sum() <= 8
        errors += [(one.params.coef.values**2).sum() for one in (fit, model.fit("mle"))]
    assert errors[0] < errors[1]


def test_the_posterior_has_the_standard_errors_of_sampling_weights():
    model = hpm.Model("y ~ x", simulate_table(), sampling_weights="w")
    for likelihood, method in (("hellinger", "hellinger"), ("standard", "mle")):
        fit, tree = model.fit(method), model.sample(500, 2, likelihood, random_seed=0)
        assert_allclose(tree.posterior["coef"].std(("chain", "draw")), fit.se.coef, rtol=0.2)


def test_scikit_learn_keeps_mild_fractional_weights():
    data = simulate_table()
    weights = np.where(data.y > 1 + 2 * data.x, 1.4, 1.0)
    regressor = hpm.HellingerRegressor().fit(data[["x"]], data.y, weights)
    expected = hpm.Model("y ~ x", data, sampling_weights=weights).fit().params.coef
    assert_allclose([regressor.intercept_, *regressor.coef_], expected, rtol=1e-5)
    assert (
        regressor.intercept_ > hpm.HellingerRegressor().fit(data[["x"]], data.y).intercept_ + 0.03
    )


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"precision_weights": 0.0}, "precision_weights must be positive"),
        ({"sampling_weights": -1.0}, "sampling_weights must be positive"),
        ({"sampling_weights": np.inf}, "infinite"),
        ({"sampling_weights": "w", "freq_weights": 2}, "cannot be combined with freq_weights"),
        ({"precision_weights": "w", "sigma": 1.0}, "cannot be combined with sigma"),
        ({"precision_weights": "w", "family": "poisson"}, "do not apply to family='poisson'"),
        ({"precision_weights": "w", "family": "negative_binomial"}, "do not apply"),
    ],
)
def test_invalid_weights_are_rejected(keywords, message):
    with pytest.raises(ValueError, match=message):
        hpm.Model("y ~ x", simulate_table().assign(y=np.arange(120)), **keywords)
