"""Efficiency, coverage and robustness of every family, with default settings."""

import json
from pathlib import Path

import numpy as np
from cases import FAMILIES, make_design, simulate_clean
from report import print_header, print_row, run_parts
from scipy.special import expit

import hellingerpm as hpm


def is_covered(interval, name, truth):
    lower, upper = np.moveaxis(interval[name].values, -1, 0)
    return (lower <= truth) & (truth <= upper)


def measure_clean_data(rng, effort, names=FAMILIES):
    print_header(
        "Clean, n = 500",
        "Efficiency",
        "Coverage",
        "Dispersion: efficiency",
        "Dispersion: coverage",
    )
    for family in names:
        dispersion = FAMILIES[family][2]
        for columns in (1, 3):
            errors, covered = [], []
            for _ in range(int(500 * effort)):
                X, y, beta, model_keywords = simulate_clean(family, rng, 500, columns)
                model = hpm.Model.from_arrays(X, y, **model_keywords)
                fits = model.fit(), model.fit("mle")
                truth = {"coef": beta, **dispersion}
                errors.append(
                    [np.hstack([f.params[k] - v for k, v in truth.items()]) for f in fits]
                )
                interval = fits[0].interval()
                covered.append(np.hstack([is_covered(interval, k, v) for k, v in truth.items()]))
            hellinger, mle = np.mean(np.square(errors), axis=0)
            coverage = np.mean(covered, axis=0)
            dispersion_cells = (mle[-1] / hellinger[-1], coverage[-1]) if dispersion else ("", "")
            name = f"{family}, {'sample' if columns == 1 else 'regression'}"
            print_row(
                name,
                mle[:columns].sum() / hellinger[:columns].sum(),
                coverage[:columns].mean(),
                *dispersion_cells,
            )


def measure_skewed_samples(rng, effort):
    print_header("15% gross values, n = 3,000, units 1e-9 to 1e9", "Worst error", "Mean error")
    cases = {
        "gamma": (
            lambda n: rng.gamma(3, 2, n),
            lambda p, unit: (p["alpha"] / 3, p["beta"] * 2 * unit),
        ),
        "weibull": (
            lambda n: 2 * rng.weibull(1.5, n),
            lambda p, unit: (p["alpha"] / 1.5, p["beta"] / 2 / unit),
        ),
        "lognormal": (
            lambda n: rng.lognormal(1, 0.6, n),
            lambda p, unit: (p["mu"] - np.log(unit), p["sigma"] / 0.6),
        ),
    }
    for family, (draw, ratios) in cases.items():
        errors = []
        for _ in range(int(40 * effort)):
            y, unit = draw(3000), 10.0 ** rng.integers(-9, 10)
            y[:450] = y.mean() * rng.uniform(15, 100, 450)
            params = hpm.Model.from_sample(y * unit, family=family).fit().params
            errors.append(np.abs(np.array(ratios(params, unit)) - 1).max())
        print_row(family, f"{max(errors):.1%}", f"{np.mean(errors):.1%}")


def measure_contaminated_data(rng, effort):
    print_header("Regression, n = 500", "MSE over that of the clean rows' MLE", "Whole-data MLE")
    cases = [(f, kind) for f in ("poisson", "gamma") for kind in ("gross", "leverage", "zeros")]
    for family, kind in [
        *cases[:5],
        ("bernoulli", "mislabelled"),
        ("bernoulli", "near"),
    ]:
        errors, outlier_count = [], 25 if family == "bernoulli" else 75
        for _ in range(int(150 * effort)):
            X, y, beta, model_keywords = simulate_clean(family, rng, 500, 3)
            if family == "bernoulli":
                beta = np.array([0.0, 1.5, -1.0])
                y = rng.binomial(1, expit(X @ beta)).astype(float)
            if kind == "gross":
                y[:outlier_count] = np.round(
                    np.exp(X[:outlier_count] @ beta) * rng.uniform(10, 30, outlier_count) + 20
                )
            else:
                X[:outlier_count, 1] = rng.normal(3 if kind == "near" else 6, 0.5, outlier_count)
                y[:outlier_count] = y[:outlier_count] if kind == "leverage" else 0
            model = hpm.Model.from_arrays(X, y, **model_keywords)
            oracle = hpm.Model.from_arrays(X[outlier_count:], y[outlier_count:], **model_keywords)
            fits = model.fit(), oracle.fit("mle"), model.fit("mle")
            errors.append([np.sum((fit.params["coef"].values - beta) ** 2) for fit in fits])
        hellinger, oracle_mse, mle = np.mean(errors, axis=0)
        description = {
            "gross": "15% gross responses",
            "leverage": "15% moved to x = 6",
            "zeros": "15% zeros at x = 6",
            "mislabelled": "5% mislabelled at x = 6",
            "near": "5% mislabelled at x = 3",
        }[kind]
        print_row(
            f"{family}, {description}",
            hellinger / oracle_mse,
            mle / oracle_mse,
        )


def measure_overdispersion(rng, effort):
    print_header(
        "Negative binomial counts fitted as Poisson, n = 500",
        "Rejected",
        "Coverage: intercept",
        "Coverage: slopes",
    )
    for intercept, alpha in ((1.0, 3.0), (2.0, 2.0), (3.0, 1.0)):
        beta, rejected, covered = np.array([intercept, 0.5, -0.3]), [], []
        for _ in range(int(200 * effort)):
            X = make_design(rng, 500, 3)
            y = rng.poisson(rng.gamma(alpha, np.exp(X @ beta) / alpha))
            fit = hpm.Model.from_arrays(X, y, family="poisson").fit()
            rejected.append(fit.outliers.mean())
            covered.append(is_covered(fit.interval(), "coef", beta))
        coverage = np.mean(covered, axis=0)
        print_row(
            f"mean {np.exp(intercept):.0f}, alpha {alpha:g}",
            f"{np.mean(rejected):.2%}",
            coverage[0],
            coverage[1:].mean(),
        )


def compare_with_glmrob(rng, effort):
    reference = json.loads(
        (Path(__file__).parents[1] / "tests/fixtures/r_reference.json").read_text()
    )
    for name, family in (("epilepsy", "poisson"), ("foodstamp", "bernoulli")):
        r_result = reference["glm"][name]
        fit = hpm.Model(r_result["formula"], hpm.load_data(name), family=family).fit()
        print_header(name, "Hellinger", "glmrob", "MLE")
        hellinger = {
            "coef": fit.params.coef.sel(term=r_result["terms"]),
            "se": fit.se.coef.sel(term=r_result["terms"]),
        }
        for k, term in enumerate(r_result["terms"]):
            results = hellinger, r_result["glmrob"], r_result["glm"]
            print_row(
                term, *(f"{float(r['coef'][k]):.3f} ± {float(r['se'][k]):.3f}" for r in results)
            )
        print_row(
            "Rejected rows",
            np.flatnonzero(fit.outliers).tolist(),
            r_result["glmrob"]["outliers"],
            "",
        )


PARTS = {
    "clean": measure_clean_data,
    "skewed": measure_skewed_samples,
    "contaminated": measure_contaminated_data,
    "overdispersed": measure_overdispersion,
    "beside_glmrob": compare_with_glmrob,
}

if __name__ == "__main__":
    run_parts(__doc__, PARTS)
