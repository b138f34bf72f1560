"""Known errors in each row's predictors and response."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy.optimize import least_squares

import hellingerpm as hpm

# The points of Pearson (1901), with the weights of York (1966).
PEARSON = pd.DataFrame(
    {
        "x": [0.0, 0.9, 1.8, 2.6, 3.3, 4.4, 5.2, 6.1, 6.5, 7.4],
        "y": [5.9, 5.4, 4.4, 4.6, 3.5, 3.7, 2.8, 2.8, 2.4, 1.5],
        "x_sd": np.array([1000, 1000, 500, 800, 200, 80, 60, 20, 1.8, 1]) ** -0.5,
        "y_sd": np.array([1, 1.8, 4, 8, 20, 20, 70, 70, 100, 500]) ** -0.5,
    }
)


def simulate_line(row_count, seed):
    rng = np.random.default_rng(seed)
    true_x, (x_sd, y_sd) = rng.normal(5, 2, row_count), rng.uniform(0.2, 1.2, (2, row_count))
    x, y = rng.normal(true_x, x_sd), rng.normal(1 + 2 * true_x, y_sd)
    return pd.DataFrame({"x": x, "y": y, "x_sd": x_sd, "y_sd": y_sd})


def fit_line(data, method, **keywords):
    return hpm.Model("y ~ x", data, sigma="y_sd", **keywords).fit(method, predictor_sd=data.x_sd)


def test_pearsons_data_give_the_published_line():
    fit = fit_line(PEARSON, "tls")
    assert_allclose(fit.params.coef, [5.47991, -0.480533], rtol=2e-6)
    # York et al. (2004) give the leading term, which is 1% smaller.
    assert_allclose(fit.se.coef, [0.29497, 0.057985], rtol=0.015)
    assert "(MSWD) is 1.48." in fit.summary()
    robust = fit_line(PEARSON, "hellinger_tls")
    assert (np.abs(robust.params.coef - fit.params.coef) < 0.5 * fit.se.coef).all()


def test_correlated_errors_in_two_predictors_match_a_fit_of_the_true_values():
    rng, row_count = np.random.default_rng(0), 25
    true = rng.normal(3, 2, (row_count, 2))
    sd, correlation = rng.uniform(0.1, 0.6, (row_count, 3)), rng.uniform(-0.6, 0.6, row_count)
    matrices = np.tile(np.eye(3), (row_count, 1, 1))
    matrices[:, 0, 2] = matrices[:, 2, 0] = correlation
    factors = np.linalg.cholesky(matrices * sd[:, None] * sd[:, :, None])
    observed = np.c_[true, 1 + true @ [2, -1]] + np.matvec(factors, rng.normal(size=sd.shape))

    def compute_errors(parameters):
        beta, latent = parameters[:3], parameters[3:].reshape(-1, 2)
        errors = observed - np.c_[latent, beta[0] + latent @ beta[1:]]
        return np.matvec(np.linalg.inv(factors), errors).ravel()

    expected = least_squares(compute_errors, np.r_[1, 2, -1, true.ravel()], xtol=1e-13, ftol=1e-13)
    model = hpm.Model("y ~ a + b", pd.DataFrame(observed, columns=list("aby")), sigma=sd[:, 2])
    fit = model.fit(
        "tls", predictor_sd={"a": sd[:, 0], "b": sd[:, 1]}, error_correlation={"a": correlation}
    )
    assert_allclose(fit.params.coef, expected.x[:3], rtol=1e-6)


def test_the_robust_fit_rejects_outliers_in_both_coordinates():
    data = simulate_line(500, 1)
    clean = fit_line(data[100:], "tls")
    data.loc[:49, "y"] += 40
    data.loc[50:99, "x"] += 25
    fit = fit_line(data, "hellinger_tls")
    assert (np.abs(fit.params.coef - clean.params.coef) < 0.6 * clean.se.coef).all()
    assert fit.outliers[:100].all() and not fit.outliers[100:].any()
    assert_allclose(fit.se.coef, clean.se.coef, rtol=0.1)


@pytest.mark.parametrize("method", ["tls", "hellinger_tls"])
@pytest.mark.parametrize("understatement", [1, 3])
def test_standard_errors_match_the_sampling_distribution(method, understatement):
    slopes = []
    for seed in range(100):
        data = simulate_line(100, seed)
        data[["x_sd", "y_sd"]] /= understatement
        slopes.append(fit_line(data, method).table()[:2, 1])
    estimates, standard_errors = np.transpose(slopes)
    assert abs(estimates.mean() - 2) < 0.3 * estimates.std()
    assert_allclose(standard_errors.mean(), estimates.std(), rtol=0.15)


@pytest.mark.parametrize("kind", ["pairs", "residual", "parametric"])
def test_each_bootstrap_matches_the_standard_errors(kind):
    # The variance of a pairs bootstrap varies by 15% between samples, so average over several.
    sd_ratios = []
    for seed in range(6):
        fit = fit_line(simulate_line(300, seed), "hellinger_tls")
        draws = fit.bootstrap(100, kind, random_seed=0).posterior["coef"][0]
        assert (np.abs(draws.mean("draw") - fit.params.coef) < 0.5 * fit.se.coef).all()
        sd_ratios.append(draws.std("draw") / fit.se.coef)
    assert_allclose(np.mean(sd_ratios, axis=0), 1, rtol=0.2)


def test_copies_of_a_row_in_one_cluster_add_no_precision():
    data = simulate_line(200, 3).assign(specimen=np.arange(200))
    repeated = pd.concat([data] * 4, ignore_index=True)
    clustered = fit_line(repeated, "tls", cluster="specimen")
    assert_allclose(clustered.se.coef, fit_line(data, "tls").se.coef, rtol=0.2)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"predictor_sd": -1.0}, "not negative"),
        ({"predictor_sd": {"z": 1.0}}, "A term in predictor_sd"),
        ({"predictor_sd": 1.0, "variance_ratio": 2}, "variance_ratio cannot be combined"),
        ({"predictor_sd": 1.0, "error_correlation": 1.0}, "between -1 and 1"),
        ({"error_correlation": 0.5}, "needs predictor_sd"),
    ],
)
def test_invalid_errors_are_rejected(options, message):
    with pytest.raises(ValueError, match=message):
        hpm.Model("y ~ x", PEARSON, sigma="y_sd").fit("tls", **options)


def test_the_errors_of_the_response_are_required():
    with pytest.raises(ValueError, match="sigma="):
        hpm.Model("y ~ x", PEARSON).fit("tls", predictor_sd=PEARSON.x_sd)
