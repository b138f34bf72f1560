"""The sinh-arcsinh family, and the summary's advice to use it."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import integrate, stats

import hellingerpm as hpm
from hellingerpm.families.sinh_arcsinh import SINH_ARCSINH


@pytest.mark.parametrize(("skewness", "log_tail_weight"), [(0.0, 0.0), (1.2, 0.3), (-0.4, -0.5)])
def test_density_has_the_stated_mean_and_quantiles(skewness, log_tail_weight):
    residuals = np.linspace(-8, 8, 4001)[None]
    point = SINH_ARCSINH.broadcast_point([3.0, 0.5, skewness, log_tail_weight], residuals.shape)
    y = SINH_ARCSINH.compute_quantiles(residuals, point)
    logp = SINH_ARCSINH.compute_logp_and_scores(y, point)[0]
    cdf = integrate.cumulative_simpson(np.exp(logp), x=y, initial=0)
    assert_allclose(cdf, stats.norm.cdf(residuals), atol=1e-7)
    assert_allclose(integrate.simpson(y * np.exp(logp), x=y), 3, rtol=1e-5)
    assert_allclose(
        SINH_ARCSINH.compute_quantile_residuals(y, point, logp)[0], residuals, atol=1e-8
    )
    if not skewness:
        assert_allclose(logp, stats.norm.logpdf(y, 3, np.exp(0.5)))


def test_slopes_are_far_more_precise_than_mm_under_skewed_noise():
    rng, squared_errors = np.random.default_rng(0), np.zeros(2)
    for _ in range(20):
        X, y = np.c_[np.ones(200), rng.normal(size=(200, 3))], rng.exponential(size=200)
        y[:10] += 40
        fits = (
            hpm.Model.from_arrays(X, y, "sinh_arcsinh").fit(),
            hpm.Model.from_arrays(X, y).fit("mm"),
        )
        assert fits[0].outliers[:10].all()
        squared_errors += [np.square(fit.params.coef.values[1:]).sum() for fit in fits]
    assert squared_errors[0] < 0.35 * squared_errors[1]


def test_standard_errors_agree_with_the_bootstrap_at_a_sharp_edge():
    rng = np.random.default_rng(1)
    data = {"x": rng.normal(size=600), "y": rng.exponential(size=600)}
    fit = hpm.Model("y ~ x", data, "sinh_arcsinh").fit()
    draws = fit.bootstrap(100, random_seed=1, progressbar=False).posterior
    assert_allclose(draws.coef.std(("chain", "draw")), fit.se.coef, rtol=0.3)


@pytest.mark.parametrize(
    ("noise", "is_suggested"),
    [
        (lambda rng: rng.exponential(size=400), True),
        (lambda rng: -rng.lognormal(size=400), True),
        (lambda rng: rng.standard_t(3, 400), False),
        (lambda rng: rng.normal(size=400) + 20 * (np.arange(400) < 120), False),
    ],
)
def test_summary_suggests_the_family_for_skewed_residuals(noise, is_suggested):
    rng = np.random.default_rng(2)
    fit = hpm.Model("y ~ x", {"x": rng.normal(size=400), "y": noise(rng)}).fit()
    assert ("sinh_arcsinh" in fit.summary()) == is_suggested
