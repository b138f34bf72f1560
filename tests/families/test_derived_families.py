"""Families built from another: their distributions against SciPy, and their fits against R."""

import pickle

import numpy as np
import pymc as pm
import pytest
from numpy.testing import assert_allclose
from scipy import optimize, stats
from scipy.special import expit

import hellingerpm as hpm
from hellingerpm.families.catalog import resolve_family

COUNTS = np.arange(400.0)
ETA, LOG_ALPHA, LOG_ODDS = 0.7, 1.1, 0.9
PSI = expit(LOG_ODDS)


def inflate(mass):
    return PSI * mass + (1 - PSI) * (COUNTS == 0)


def add_hurdle(mass):
    return np.where(COUNTS == 0, 1 - PSI, PSI * mass / (1 - mass[0]))


POISSON_MASS = stats.poisson.pmf(COUNTS, np.exp(ETA))
NEGATIVE_BINOMIAL_MASS = stats.nbinom.pmf(COUNTS, np.exp(LOG_ALPHA), expit(LOG_ALPHA - ETA))
ORDINAL_CDF = stats.norm.cdf(np.cumsum([0, np.exp(-0.2), np.exp(0.3)]) - ETA)


@pytest.mark.parametrize(
    ("arguments", "coordinates", "mass"),
    [
        (
            ("zero_inflated_negative_binomial",),
            [LOG_ALPHA, LOG_ODDS],
            inflate(NEGATIVE_BINOMIAL_MASS),
        ),
        (("hurdle_poisson",), [LOG_ODDS], add_hurdle(POISSON_MASS)),
        (("poisson", "sqrt"), [], stats.poisson.pmf(COUNTS, ETA**2)),
        (("bernoulli", "probit"), [], stats.norm.cdf([-ETA, ETA])),
        (("cumulative", "probit", 4), [-0.2, 0.3], np.diff(ORDINAL_CDF, prepend=0, append=1)),
    ],
)
def test_discrete_distribution(arguments, coordinates, mass):
    family, y = resolve_family(*arguments), COUNTS[None, : np.count_nonzero(mass > 1e-25)].copy()
    mass, point = mass[: y.size], family.broadcast_point([ETA, *coordinates], y.shape)
    logp, *scores = family.compute_logp_and_scores(y, point)
    assert_allclose(np.exp(logp[0]), mass, rtol=1e-9)
    upper = family.compute_quantile_residuals(y, point, logp)[1][0]
    assert_allclose(stats.norm.cdf(upper), np.cumsum(mass), atol=1e-7)
    assert_allclose(family.compute_mean(point), y[0] @ mass)

    scores = np.concatenate(scores)
    assert_allclose(scores @ mass, 0, atol=1e-10)
    information = ((scores * mass) @ scores.T)[np.triu_indices(len(scores))]
    for entry, expected in zip(family.fisher(*point), information, strict=True):
        assert entry is None or np.allclose(entry, expected, atol=1e-10)

    draw_point = family.broadcast_point([ETA, *coordinates], (1, 20_000))
    draws = family.draw_responses(draw_point, np.random.default_rng(0))
    frequencies = np.bincount(draws[0].astype(int), minlength=y.size) / draws.size
    assert (np.abs(frequencies - mass) < 4 * np.sqrt(mass / draws.size) + 1e-4).all()
    assert pickle.loads(pickle.dumps(family)) is family


# From R's glm(formula, family(link)): the coefficients, and their standard errors.
@pytest.mark.parametrize(
    ("dataset", "formula", "family", "link", "coef", "se"),
    [
        ("foodstamp", "participation ~ tenancy + np.log(1 + income)", "bernoulli", "probit",
         [0.834292, -1.06948, -0.211182], [0.912679, 0.279251, 0.15472]),
        ("epilepsy", "Ysum ~ Base", "poisson", "sqrt",
         [2.45425, 0.0890949], [0.100266, 0.00244271]),
        ("epilepsy", "Ysum ~ Base", "poisson", "identity",
         [-1.59588, 1.10975], [0.847462, 0.0369736]),
        ("delivery", "delTime ~ n_prod", "normal", "log",
         [2.43908, 0.0634371], [0.0627565, 0.00285905]),
    ],
)  # fmt: skip
def test_links_agree_with_r(dataset, formula, family, link, coef, se):
    fit = hpm.Model(formula, hpm.load_data(dataset), family, link=link).fit("mle")
    assert_allclose(fit.params.coef, coef, rtol=1e-5)
    assert_allclose(fit.se.coef, se, rtol=1e-4)
    assert f"{link} link" in fit.summary()


@pytest.mark.parametrize("unit", [1.0, 1e6])
def test_identity_link_resists_outliers_in_any_units(unit):
    rng = np.random.default_rng(0)
    x = rng.uniform(size=300)
    y = rng.poisson(unit * (2 + 9 * x)) + 60 * unit * (np.arange(300) < 45)
    fit = hpm.Model("y ~ x", {"x": x, "y": y}, "poisson", link="identity").fit()
    assert (abs(fit.params.coef - [2 * unit, 9 * unit]) < 3 * fit.se.coef).all()
    assert np.flatnonzero(fit.outliers).tolist() == list(range(45))


def test_likelihood_starts_inside_the_range_of_the_link():
    # Least squares gives a negative mean at x = 0.
    data = {"x": np.repeat([0.0, 1, 2, 3], 3), "y": [0, 1, 1, 0, 1, 0, 1, 2, 1, 14, 11, 12]}
    fit = hpm.Model("y ~ x", data, "poisson", link="identity").fit("mle")
    assert fit.converged and fit.fitted.min() > 0
    assert_allclose(np.sum(fit.residuals / fit.fitted), 0, atol=1e-5)


@pytest.mark.parametrize(
    ("family", "link"),
    [("poisson", "probit"), ("lognormal", "sqrt"), ("cumulative", "log"), ("normal", "inverse")],
)
def test_unsupported_link_raises(family, link):
    with pytest.raises(ValueError, match=f"Under family='{family}', link must be one of"):
        hpm.Model("y ~ x", {"x": np.arange(9.0), "y": [1, 2, 3] * 3}, family, link=link)


def test_classical_methods_need_the_identity_link():
    with pytest.raises(ValueError, match="identity link"):
        hpm.Model("delTime ~ n_prod", hpm.load_data("delivery"), link="log").fit("mm")


def simulate_excess_zeros(family, row_count):
    rng = np.random.default_rng(1)
    x = rng.normal(size=row_count)
    y = np.exp(1.5 + 0.5 * x) * rng.gamma(3, 1 / 3, row_count)
    y = y if family == "hurdle_gamma" else rng.poisson(y)
    return x, y * (rng.random(row_count) < 0.45)


@pytest.mark.parametrize(
    ("family", "outlier"),
    [("zero_inflated_negative_binomial", 500), ("hurdle_gamma", 500), ("hurdle_gamma", 1e-6)],
)
def test_excess_zero_regression_with_outliers(family, outlier):
    x, y = simulate_excess_zeros(family, 1000)
    y[:80] = outlier
    fit = hpm.Model("y ~ x", {"x": x, "y": y}, family).fit()
    values, errors = fit.table()[:2]
    assert (abs(values - [1.5, 0.5, 3, 0.45]) < 3 * errors).all()
    assert np.flatnonzero(fit.outliers).tolist() == list(range(80))
    assert "tied" not in fit.summary()

    prediction = fit.predict({"x": [0.0]})
    lower, upper = prediction.mean_interval[0]
    assert lower < 0.45 * np.exp(1.5) < upper < 1.3 * lower
    assert prediction.response_interval[0, 0] == 0
    for kind in ("pairs", "parametric"):
        draws = fit.bootstrap(100, kind, 1, progressbar=False).posterior
        assert_allclose([draws.coef[..., 1].std(), draws.psi.std()], errors[[1, 3]], rtol=0.25)


def test_hurdle_likelihood_separates_into_its_two_parts():
    x, y = simulate_excess_zeros("hurdle_gamma", 300)
    hurdle = hpm.Model("y ~ x", {"x": x, "y": y}, pm.HurdleGamma).fit("mle")
    positive = hpm.Model("y ~ x", {"x": x[y > 0], "y": y[y > 0]}, "gamma").fit("mle")
    assert_allclose(hurdle.table()[0], [*positive.table()[0], np.mean(y > 0)], rtol=1e-5)


@pytest.mark.parametrize(
    ("positive_count", "message"), [(0, "3 are needed; got 0"), (20, "collinear")]
)
def test_hurdle_needs_positive_responses_for_each_coefficient(positive_count, message):
    y = np.arange(1.0, 41) * (np.arange(40) >= 40 - positive_count)
    with pytest.raises(ValueError, match=f"only positive responses.*{message}"):
        hpm.Model("y ~ g", {"g": np.repeat(["a", "b"], 20), "y": y}, "hurdle_gamma")


def test_zero_inflated_likelihood_agrees_with_scipy():
    x, y = simulate_excess_zeros("zero_inflated_negative_binomial", 300)

    def compute_deviance(values):
        intercept, slope, alpha, psi = values
        mass = stats.nbinom.pmf(y, alpha, alpha / (alpha + np.exp(intercept + slope * x)))
        return -np.log(psi * mass + (1 - psi) * (y == 0)).sum()

    expected = optimize.minimize(compute_deviance, [1.5, 0.5, 3, 0.45], method="Nelder-Mead").x
    fit = hpm.Model("y ~ x", {"x": x, "y": y}, "zero_inflated_negativebinomial").fit("mle")
    assert_allclose(fit.table()[0], expected, rtol=1e-3)


def test_hurdle_posterior_matches_the_fit():
    x, y = simulate_excess_zeros("hurdle_gamma", 400)
    y[:30] = 500
    model = hpm.Model("y ~ x", {"x": x, "y": y}, "hurdle_gamma")
    fit, posterior = model.fit(), model.sample(500, 2, random_seed=1, progressbar=False).posterior
    for name in fit.params:
        draws = posterior[name]
        assert (abs(draws.mean(("chain", "draw")) - fit.params[name]) < 0.4 * fit.se[name]).all()
        assert_allclose(draws.std(("chain", "draw")), fit.se[name], rtol=0.2)
