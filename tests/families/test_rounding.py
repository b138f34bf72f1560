"""Rounded, binned, tied and circular responses."""

import numpy as np
import pymc as pm
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import hellingerpm as hpm
from hellingerpm.families.rounding import detect_rounding_step

pytestmark = pytest.mark.filterwarnings("error")


def make_probabilities(count):
    return np.random.default_rng(0).permutation((np.arange(count) + 0.5) / count)


@pytest.mark.parametrize(("origin", "step"), [(0, 1), (0.5, 1), (1e9 + 0.3, 2.5), (3e-13, 1e-12)])
def test_step_is_detected_at_any_offset_and_in_any_units(origin, step):
    y = origin + step * np.round(stats.norm.ppf(make_probabilities(200)))
    y[:20] = origin + step * np.geomspace(7.3, 1e30, 20)
    assert detect_rounding_step(y, np.ones(200)) == pytest.approx(step)


@pytest.mark.parametrize("decimals", [1, 15])
def test_fine_rounding_is_ignored(decimals):
    y = stats.norm.ppf(make_probabilities(500)).round(decimals)
    assert detect_rounding_step(y, np.ones(500)) == 0


@pytest.mark.parametrize("offset", [0.0, 0.5])
@pytest.mark.parametrize(
    ("family", "distribution", "expected"),
    [
        ("normal", stats.norm(5.2, 0.55), [5.2, 0.55]),
        ("laplace", stats.laplace(9.3, 0.6), [9.3, 0.6]),
        ("student_t", stats.t(4, 20.2, 0.8), [20.2, 0.8, 4]),
        ("gamma", stats.gamma(0.8, scale=4), [0.8, 0.25]),
        ("weibull", stats.weibull_min(1.6, scale=2), [1.6, 2]),
        ("lognormal", stats.lognorm(0.6, scale=np.e), [1, 0.6]),
        ("exponential", stats.expon(scale=1.25), [0.8]),
        (pm.Gumbel, stats.gumbel_r(4.2, 0.7), [4.2, 0.7]),
    ],
)
def test_frequency_table_has_no_bias_of_grouping(family, distribution, expected, offset):
    values = offset + np.arange(60.0)
    counts = np.round(1e5 * (distribution.cdf(values + 0.5) - distribution.cdf(values - 0.5)))
    values, counts = np.r_[values, 500 + offset], np.r_[counts, 1e4]
    fit = hpm.Model.from_sample(values, family, freq_weights=counts).fit()
    assert_allclose(fit.table()[0], expected, rtol=0.015)
    assert fit.outliers[-1] and "rounded to steps of 1." in " ".join(fit.summary().split())


@pytest.mark.parametrize("offset", [0.0, 0.5])
@pytest.mark.parametrize("family", ["normal", "gamma"])
def test_rounded_regression_has_no_bias_of_grouping(family, offset):
    x, probabilities = np.linspace(-1, 1, 1000), make_probabilities(1000)
    exact = stats.norm.ppf(probabilities, 0.3 + 0.6 * x, 0.5)
    if family == "gamma":
        exact = stats.gamma.ppf(probabilities, 2, scale=np.exp(0.3 + 0.6 * x) / 2)
    y = np.round(exact - offset) + offset
    fit = hpm.Model("y ~ x", {"x": x, "y": y}, family).fit()
    values, errors = fit.table()[:2]
    assert (abs(values - [0.3, 0.6, 0.5 if family == "normal" else 2]) < 2.5 * errors).all()
    assert not fit.outliers.any()
    for kind in ("pairs", "parametric"):
        draws = fit.bootstrap(60, kind, 1, progressbar=False).posterior.coef
        assert (abs(draws.mean(("chain", "draw")) - values[:2]) < 0.6 * errors[:2]).all()
        assert_allclose(draws.std(("chain", "draw")), errors[:2], rtol=0.3)


def test_posterior_of_rounded_responses_matches_the_fit():
    x = np.linspace(-1, 1, 300)
    model = hpm.Model(
        "y ~ x", {"x": x, "y": stats.norm.ppf(make_probabilities(300), x, 0.5).round()}
    )
    fit, posterior = model.fit(), model.sample(500, 2, random_seed=1, progressbar=False).posterior
    for name in fit.params:
        draws = posterior[name]
        assert (abs(draws.mean(("chain", "draw")) - fit.params[name]) < 0.4 * fit.se[name]).all()
        assert_allclose(draws.std(("chain", "draw")), fit.se[name], rtol=0.2)


def test_rounded_mixture_has_no_bias_of_grouping():
    y = np.round(stats.norm.ppf(make_probabilities(3000), 5 * (np.arange(3000) < 1800), 0.7))
    values, errors = hpm.Model.from_sample(y, hpm.mixture("normal", 2)).fit().table()[:2]
    assert (abs(values - [0.4, 0.6, 0, 5, 0.7, 0.7]) < 2.5 * errors).all() and errors.max() < 0.03


def test_indicator_under_the_normal_family_gives_least_squares():
    x = np.linspace(0, 1, 1000)
    model = hpm.Model("y ~ x", {"x": x, "y": make_probabilities(1000) < 0.2 + 0.4 * x})
    fit = model.fit()
    assert (abs(fit.params.coef - model.fit("mle").params.coef) < 0.5 * fit.se.coef).all()


@pytest.mark.parametrize("mu", [0.2, 3.0, -3.1])
@pytest.mark.parametrize("lowest_angle", [-np.pi, 0.0])
def test_angles_are_fitted_across_the_cut(mu, lowest_angle):
    angles = mu + np.r_[stats.vonmises.ppf(make_probabilities(150), 12), np.linspace(2.5, 3, 30)]
    angles = np.r_[(angles - lowest_angle) % (2 * np.pi) + lowest_angle, 999]
    fit = hpm.Model.from_sample(angles, pm.VonMises).fit()
    assert_allclose(np.angle(np.exp(1j * (fit.params.mu.item() - mu))), 0, atol=0.01)
    assert_allclose(fit.params.kappa, 12, rtol=0.05)
    assert_allclose(fit.se.mu, (150 * 12) ** -0.5, rtol=0.15)
    assert np.flatnonzero(fit.outliers).tolist() == list(range(150, 181))


@pytest.mark.parametrize("method", ["hellinger", "mm", "l1", "lts", "tukey"])
@pytest.mark.parametrize(
    ("floor", "sign", "decimals"), [(0, 1, 9), (2.5, 1, 9), (100, -1, 9), (0, 1, 0)]
)
def test_majority_at_a_floor_gives_no_certainty(method, floor, sign, decimals):
    x = np.linspace(-1, 1, 400)
    amounts = np.maximum(0.3 * x + stats.norm.ppf(make_probabilities(400)) - 0.6, 0)
    model = hpm.Model("y ~ x", {"x": x, "y": floor + sign * np.round(12 * amounts, decimals)})
    fit = model.fit(method)
    assert fit.interval().coef.values.tolist() == [[-np.inf, np.inf]] * 2
    assert np.isnan(fit.predict({"x": [0.0]}).mean_interval).all()
    summary = " ".join(fit.summary().split())
    assert f"tied at {floor}" in summary and "hurdle" in summary
    for compute in (lambda: fit.wald_test("x"), fit.bootstrap, model.sample):
        with pytest.raises(ValueError, match="tied at"):
            compute()
    mle = model.fit("mle")
    assert np.isfinite(mle.se.coef).all() and "hurdle" in mle.summary()


def test_fit_with_an_infinite_parameter_has_not_converged():
    with pytest.warns(hpm.ConvergenceWarning):
        fit = hpm.Model.from_sample([0.5, 0.5, 0.5, 0.5], pm.VonMises).fit("mle")
    assert not fit.converged
