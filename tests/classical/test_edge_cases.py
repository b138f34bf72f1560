"""Edge cases of the classical estimators."""

import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.special import ndtri
from scipy.stats import norm

import hellingerpm as hpm

HIGH_BREAKDOWN = ["lms", "lts", "mm", "hellinger_tls"]
ROBUST = ["l1", "huber", "tukey", *HIGH_BREAKDOWN]
ALL = [*ROBUST, "tls"]


def make_normal_quantiles(size):
    return norm.ppf((np.arange(size) + 0.5) / size)


def make_errors(size):
    return np.random.default_rng(0).permutation(make_normal_quantiles(size))


def make_line_model(x, y, **keywords):
    return hpm.Model("y ~ x", {"x": x, "y": y}, **keywords)


def make_contaminated_data(size, column_count, seed=0):
    rng = np.random.default_rng(seed)
    X = np.c_[np.ones(size), 3 * rng.normal(size=(size, column_count - 1))]
    return X, X.sum(axis=1) + rng.normal(size=size) + 15 * (np.arange(size) % 10 == 0)


@pytest.mark.parametrize("method", ROBUST)
def test_exact_fit(method):
    x = np.arange(21.0)
    fit = make_line_model(x, np.where(np.isin(x, [4, 17]), 90, 3 - 0.5 * x)).fit(method)
    assert_allclose(fit.params.coef, [3, -0.5])
    assert fit.params.sigma == 0
    assert np.flatnonzero(fit.outliers).tolist() == [4, 17]
    assert "exact fit" in fit.summary()


@pytest.mark.parametrize("method", ALL)
def test_constant_response(method):
    fit = make_line_model(np.arange(12.0), np.full(12, 7.25)).fit(method)
    assert_allclose(fit.params.coef, [7.25, 0], atol=1e-14)
    assert not (fit.params.sigma or fit.se.coef.any() or fit.residuals.any())


@pytest.mark.parametrize("method", ["median", "trimmed", *ROBUST])
def test_mad_of_zero(method):
    fit = hpm.Model.from_sample(np.r_[np.full(16, 5.0), 4, 4, 6, 9]).fit(method)
    assert_allclose(fit.params.mu, 5)


@pytest.mark.parametrize("method", ["l1", "huber", "tukey", "lms", "lts", "mm"])
def test_coarse_rounding(method):
    fit = make_line_model(
        make_normal_quantiles(400),
        np.round(0.2 * make_normal_quantiles(400) + 0.5 * make_errors(400)),
    ).fit(method)
    assert abs(fit.params.coef[1] - 0.2) < 0.03
    assert abs(fit.params.sigma - 0.579) < 0.02
    assert fit.outliers.sum() <= 4


def test_the_median_of_ratings_is_a_rating_and_rejects_none():
    fit = hpm.Model.from_sample(np.round(3 + 0.5 * make_errors(200))).fit("median")
    assert fit.params.mu == 3
    assert not fit.outliers.any()


@pytest.mark.parametrize("method", ALL)
def test_timestamps(method):
    k = np.arange(50.0)
    fit = make_line_model(1.8e12 + 6e4 * k, 10 + 0.5 * k + 0.1 * make_errors(50)).fit(method)
    assert_allclose(fit.params.coef[1], 0.5 / 6e4, rtol=0.01)


@pytest.mark.parametrize("method", ALL)
@pytest.mark.parametrize("unit", [1e-12, 1e12])
def test_units(method, unit):
    x = np.arange(40.0)
    y = 1 + 2 * x + make_errors(40) + 60 * (x < 4)
    baseline, scaled = (
        make_line_model(x, y).fit(method),
        make_line_model(unit * x, unit * y).fit(method),
    )
    assert_allclose(scaled.params.coef / [unit, 1], baseline.params.coef, rtol=1e-6)
    assert_allclose(scaled.params.sigma / unit, baseline.params.sigma, rtol=1e-6)
    assert np.flatnonzero(scaled.outliers).tolist() == ([] if method == "tls" else [0, 1, 2, 3])


@pytest.mark.parametrize("method", ROBUST)
@pytest.mark.parametrize("fill", [9.97e36, -1e300])
def test_a_fill_value_counts_as_any_other_outlier(method, fill):
    x = np.arange(40.0)
    filled, baseline = (
        make_line_model(x, np.where(x == 7, value, 1 + 2 * x + make_errors(40))).fit(method)
        for value in (fill, np.sign(fill) * 500)
    )
    assert_allclose(filled.params.coef, baseline.params.coef, rtol=1e-5)
    assert np.flatnonzero(filled.outliers).tolist() == [7]
    assert (filled.se.coef < [1.5, 0.06]).all()


@pytest.mark.parametrize("method", ALL)
def test_rare_levels(method):
    group = np.repeat(np.arange(7), [40, 40, 4, 4, 4, 4, 1])
    fit = hpm.Model("y ~ C(group)", {"group": group, "y": 10 * group + 0.1 * make_errors(97)}).fit(
        method
    )
    assert_allclose(fit.params.coef, 10 * np.arange(7), atol=0.35)
    assert not fit.outliers.any()
    assert 0.07 < fit.se.coef[-1] < 0.3


def test_the_trimmed_mean_se_is_winsorized_and_ignores_a_fill_value():
    y = np.r_[make_normal_quantiles(29), 1e300]
    fit = hpm.Model.from_sample(y).fit("trimmed")
    winsorized = y.clip(y[3], y[-4])
    assert_allclose(fit.se.mu, np.sqrt(winsorized.var() * 30 / (24 * 23)))


@pytest.mark.parametrize("method", ["l1", "lts", "tls", "hellinger_tls"])
def test_three_rows_leave_the_slope_uncertain(method):
    assert 0.05 < make_line_model(np.arange(3.0), [0, 1.2, 1.9]).fit(method).se.coef[1] < 3


def test_tukey_flags_only_the_outlier_in_a_rare_level():
    group = np.repeat(np.arange(3), [40, 40, 4])
    y = 10 * group + 0.1 * make_errors(84) + 50 * (np.arange(84) == 83)
    fit = hpm.Model("y ~ C(group)", {"group": group, "y": y}).fit("tukey")
    assert np.flatnonzero(fit.outliers).tolist() == [83]


@pytest.mark.parametrize("method", HIGH_BREAKDOWN)
def test_leverage_cluster(method):
    x = np.r_[np.linspace(0, 5, 40), np.full(8, 30.0)]
    fit = make_line_model(x, np.r_[1 + 2 * x[:40] + 0.2 * make_errors(40), np.zeros(8)]).fit(method)
    assert_allclose(fit.params.coef, [1, 2], atol=0.15)
    assert np.flatnonzero(fit.outliers).tolist() == list(range(40, 48))


@pytest.mark.parametrize("method", ALL)
@pytest.mark.parametrize("size", [150, 4500])
def test_shuffled_rows_and_frequencies(method, size):
    X, y = make_contaminated_data(size, 4)
    rng = np.random.default_rng(1)
    counts = rng.integers(0, 4, size)
    rows = rng.permutation(np.repeat(np.arange(size), counts))
    counted = hpm.Model.from_arrays(X, y, freq_weights=counts).fit(method).params
    repeated = hpm.Model.from_arrays(X[rows], y[rows]).fit(method).params
    assert_allclose(counted.to_dataarray(), repeated.to_dataarray(), rtol=2e-5)


@pytest.mark.parametrize("method", ["l1", "huber", "tukey", "lms", "lts", "mm"])
def test_known_sigma_divides_each_row(method):
    X, y = make_contaminated_data(60, 2)
    sigma = np.linspace(1, 2, 60)
    fit = hpm.Model.from_arrays(X, y, sigma=sigma).fit(method)
    divided = hpm.Model.from_arrays(X / sigma[:, None], y / sigma, sigma=1).fit(method)
    assert_allclose(fit.params.coef, divided.params.coef, rtol=1e-5)
    assert "sigma" not in fit.params
    assert np.flatnonzero(fit.outliers).tolist() == list(range(0, 60, 10))


@pytest.mark.parametrize("method", ["trimmed", *ALL])
def test_every_bootstrap_agrees_with_the_standard_error(method):
    rng = np.random.default_rng(2)
    X = np.c_[np.ones(120), 3 * rng.normal(size=120)][:, : 1 if method == "trimmed" else 2]
    model = hpm.Model.from_arrays(X, X.sum(axis=1) + rng.normal(size=120))
    fit = pickle.loads(pickle.dumps(model.fit(method)))
    assert_allclose(fit.se.coef**2, np.diag(fit.cov)[:-1])
    results = {"fit": fit}
    for kind in ("pairs", "residual", "parametric", "bayesian"):
        results[kind] = fit.bootstrap(100, kind, random_seed=1)
    standard_deviations = hpm.compare(results).sd.values[:, :-1]
    assert (np.abs(np.log(standard_deviations / standard_deviations[0])) < np.log(1.7)).all()


def test_subsample_bootstrap_matches_asymptotic_standard_errors():
    rng = np.random.default_rng(0)
    X = np.c_[np.ones(30_000), rng.normal(size=30_000), np.arange(30_000) < 40]
    y = rng.normal(size=30_000)
    # Exact quantiles for the rare level: a chance gap at the median of 40 can halve its error.
    y[:40] = ndtri((np.arange(40) + 0.5) / 40)
    fit = hpm.Model.from_arrays(X, y).fit("l1")
    expected = np.sqrt(np.pi / 2 * np.diag(np.linalg.inv(X.T @ X)))
    assert_allclose(fit.se.coef, expected, rtol=0.25)


@pytest.mark.parametrize("method", ["huber", "tukey"])
def test_intervals_of_m_estimators_cover(method):
    rng, covered = np.random.default_rng(3), []
    for _ in range(300):
        X = np.c_[np.ones(80), rng.normal(size=80)]
        bounds = hpm.Model.from_arrays(X, rng.normal(size=80)).fit(method).interval(0.9)
        lower, upper = np.vstack([bounds.coef, bounds.sigma - 1]).T
        covered.append((lower < 0) & (upper > 0))
    assert_allclose(np.mean(covered, axis=0), 0.9, atol=3 * np.sqrt(0.09 / 300))


@pytest.mark.parametrize(
    ("method", "options", "error", "message"),
    [
        ("trimmed", {}, ValueError, "lts"),
        ("trimmed", {"trim": 0.5}, ValueError, "trim"),
        ("huber", {"k": -1}, ValueError, "k must"),
        ("tukey", {"c": "4"}, TypeError, "c must"),
        ("lms", {"quantile": 2}, ValueError, "quantile"),
        ("lts", {"quantile": np.nan}, ValueError, "quantile"),
        ("l1", {"quantile": 0.3}, TypeError, "no option"),
        ("tls", {"variance_ratio": 0}, ValueError, "variance_ratio"),
        ("tls", {"variance_ratio": [1, 2, 3]}, ValueError, "variance_ratio"),
        ("tls", {"weights": -np.ones(20)}, ValueError, "weights"),
        ("tls", {"weights": np.ones(5)}, ValueError, "weights"),
        ("tls", {"weights": np.zeros(20)}, ValueError, "rows with weight"),
    ],
)
def test_bad_options_are_named(method, options, error, message):
    with pytest.raises(error, match=message):
        hpm.Model.from_arrays(*make_contaminated_data(20, 2)).fit(method, **options)
