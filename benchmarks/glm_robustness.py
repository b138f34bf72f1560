"""Generalized linear models under leverage clusters, wrong means and awkward predictors."""

import numpy as np
from cases import make_design
from peers import run_r
from report import print_header, print_row, run_parts
from scipy.special import expit

import hellingerpm as hpm

DRAW_RESPONSES = {
    "poisson": lambda rng, eta: rng.poisson(np.exp(eta)),
    "bernoulli": lambda rng, eta: rng.random(eta.size) < expit(eta),
    "gamma": lambda rng, eta: rng.gamma(5, np.exp(eta) / 5),
}
DRAW_PREDICTORS = {
    "skewed": lambda rng, n: rng.lognormal(0, 0.8, n),
    "bimodal": lambda rng, n: 4 * (rng.random(n) < 0.25) + rng.normal(0, 0.4, n),
    "heaped": lambda rng, n: np.round(2 * rng.lognormal(0, 0.8, n)) / 2 * (rng.random(n) < 0.6),
}
GLMROB_OPTIONS = {"MT": 'method = "MT"', "robCov": 'weights.on.x = "robCov"'}


def fit_coefficients(X, y, family, method="hellinger"):
    return hpm.Model.from_arrays(X, y, family).fit(method).params["coef"].values


def compute_mse(estimates, beta):
    return float(np.mean(np.sum((np.array(estimates) - beta) ** 2, axis=1)))


def compute_glmrob_mse(cases, family, name, beta):
    """Return the MSE over the data sets on which glmrob succeeds. MT is for Poisson only."""
    if name == "MT" and family != "poisson":
        return np.nan
    call = f"glmrob(y ~ X[, -1], {'poisson' if family == 'poisson' else 'binomial'}, "
    call += f"{GLMROB_OPTIONS[name]})"
    estimates = run_r(f"tryCatch(coef({call}), error = function(e) numeric(0))", cases)
    return compute_mse([row for row in estimates if row.size], beta)


def measure_leverage_clusters(rng, effort):
    print_header("MSE over that of the clean rows' MLE, n = 400", "Hellinger", *GLMROB_OPTIONS)
    settings = [
        ("poisson", [0.5, 0.5, -0.3], 40, "10% zeros"),
        ("poisson", [0.5, 0.5, -0.3], 40, "10% moved"),
        ("bernoulli", [0, 2, -1], 20, "5% mislabeled"),
        ("bernoulli", [0, 1, -0.5, 0.5, 0.5], 20, "5% mislabeled, four predictors,"),
    ]
    for family, beta, bad_count, label in settings:
        for location in (2, 3, 4):
            cases = []
            for _ in range(int(40 * effort)):
                X = make_design(rng, 400, len(beta))
                y = DRAW_RESPONSES[family](rng, X @ beta).astype(float)
                X[:bad_count, 1] = rng.normal(location, 0.3, bad_count)
                y[:bad_count] *= "moved" in label
                cases.append((X, y))
            clean = [
                fit_coefficients(X[bad_count:], y[bad_count:], family, "mle") for X, y in cases
            ]
            errors = [compute_mse([fit_coefficients(*case, family) for case in cases], beta)]
            errors += [compute_glmrob_mse(cases, family, name, beta) for name in GLMROB_OPTIONS]
            ratios = np.array(errors) / compute_mse(clean, beta)
            print_row(f"{family}, {label} at {location} sd", *(r if r > 0 else "" for r in ratios))


def measure_wrong_means(rng, effort):
    """The true predictor is concave in x, and the fitted one is linear."""
    sizes = (500, 5_000, 100_000)
    print_header("Slope: true sd over reported se", *(f"n = {size:,}" for size in sizes))
    for family, intercept in (("poisson", 0.5), ("bernoulli", -1.0), ("gamma", 0.5)):
        for name, draw_predictor in DRAW_PREDICTORS.items():
            ratios = []
            for size in sizes:
                results = []
                for _ in range(int(effort * np.clip(1e6 // size, 30, 200))):
                    x = draw_predictor(rng, size)
                    y = DRAW_RESPONSES[family](rng, intercept + 2 * np.log1p(x / 4))
                    fit = hpm.Model("y ~ x", {"x": x, "y": y.astype(float)}, family).fit()
                    results.append([fit.params["coef"].values[1], fit.se["coef"].values[1]])
                slopes, errors = np.transpose(results)
                ratios.append(slopes.std(ddof=1) / np.sqrt(np.mean(errors**2)))
            print_row(f"{family}, {name}", *ratios)


def measure_response_outliers(rng, effort):
    kinds = {"15% gross": 150, "30% gross": 300, "30% outside the support": 300}
    print_header("MSE over that of the clean rows' MLE, n = 1,000", *kinds)
    beta = np.array([1.0, 0.3])
    for family in ("poisson", "gamma"):
        for name, draw_predictor in DRAW_PREDICTORS.items():
            ratios = []
            for kind, bad_count in kinds.items():
                robust, clean = [], []
                for _ in range(int(60 * effort)):
                    X = np.c_[np.ones(1000), draw_predictor(rng, 1000)]
                    y = DRAW_RESPONSES[family](rng, X @ beta).astype(float)
                    gross = np.round(20 * np.exp(X[:bad_count] @ beta))
                    y[:bad_count] = gross if "gross" in kind else -1.0
                    robust.append(fit_coefficients(X, y, family))
                    clean.append(fit_coefficients(X[bad_count:], y[bad_count:], family, "mle"))
                ratios.append(compute_mse(robust, beta) / compute_mse(clean, beta))
            print_row(f"{family}, {name}", *ratios)


PARTS = {
    "leverage": measure_leverage_clusters,
    "wrong_means": measure_wrong_means,
    "response_outliers": measure_response_outliers,
}

if __name__ == "__main__":
    run_parts(__doc__, PARTS)
