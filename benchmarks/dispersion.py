"""Unequal variances, row weights, dispersion formulas and York's problem. The true slope is 1.2."""

from functools import partial

import numpy as np
from cases import make_design
from report import print_header, print_row, run_parts

import hellingerpm as hpm

SLOPE = 1.2
STANDARDS = np.array([1.0, 2, 5, 10, 20, 50, 100, 200])


def is_covered(fit, index=1, truth=SLOPE):
    lower, upper = fit.table()[2:, index]
    return lower < truth < upper


def simulate_line(rng, x, sd, outlier_fraction=0.0):
    """Return the design, responses of which the first are 10 to 40 sd too high, and `sd`."""
    errors, outlier_count = rng.normal(size=x.size), int(outlier_fraction * x.size)
    errors[:outlier_count] += rng.uniform(10, 40, outlier_count)
    return np.c_[np.ones(x.size), x], SLOPE * x + sd * errors, sd, outlier_count


def simulate_lognormal(rng, outlier_fraction=0.0):
    x = rng.lognormal(3, 1.5, 300)
    return simulate_line(rng, x, 0.05 * x, outlier_fraction)


def simulate_standards(rng, replicate_count):
    x = STANDARDS.repeat(replicate_count)
    return simulate_line(rng, x, 0.05 * x)


def measure_unequal_variances(name, count, simulate, rng, effort):
    results = []
    for _ in range(int(count * effort)):
        X, y, sd, outlier_count = simulate(rng)
        good = slice(outlier_count, None)
        fit = hpm.Model.from_arrays(X, y).fit()
        constant = hpm.Model.from_arrays(X, y, dispersion_formula="~ 1").fit()
        oracle = hpm.Model.from_arrays(X[good], y[good], sigma=sd[good]).fit("mle")
        results.append(
            [is_covered(fit), (fit.solution.compute_weights()[good] < 0.1).mean()]
            + [(one.solution.values[1] - SLOPE) ** 2 for one in (fit, oracle)]
            + [is_covered(constant)]
        )
    coverage, rejected, mse, oracle_mse, constant_coverage = np.mean(results, axis=0)
    print_header("Noise", "Coverage", "Good rows rejected", "MSE over true weights", 'With "~ 1"')
    print_row(name, coverage, f"{rejected:.2%}", mse / oracle_mse, constant_coverage)


def measure_equal_variances(rng, effort):
    def simulate_cluster(fraction, x, y, jitter):
        X, errors, count = make_design(rng, 200, 5), rng.normal(size=200), int(200 * fraction)
        X[:count, 1:], errors[:count] = (
            [x, 0, 0, 0] + jitter * X[:count, 1:],
            y + jitter * errors[:count],
        )
        return X, errors

    def simulate_scatter(fraction, x, sd):
        X, errors, count = make_design(rng, 200, 3), rng.normal(size=200), int(200 * fraction)
        X[:count, 1] += x
        errors[:count] *= sd
        return X, errors

    cases = {
        "clean, n = 20, p = 2": lambda: (make_design(rng, 20, 2), rng.normal(size=20)),
        "clean, n = 100, p = 15": lambda: (make_design(rng, 100, 15), rng.normal(size=100)),
        "t with 3 degrees of freedom, n = 50": lambda: (
            make_design(rng, 50, 3),
            rng.standard_t(3, 50),
        ),
        "10% in a cluster of sd 0.1 at x = 5, y = 3": lambda: simulate_cluster(0.1, 5, 3, 0.1),
        "10% at x = 5, y = 5": lambda: simulate_cluster(0.1, 5, 5, 0.1),
        "20% in a cluster of sd 0.1 at x = 1, y = 3": lambda: simulate_cluster(0.2, 1, 3, 0.1),
        "20% at x = 1, y = 5": lambda: simulate_cluster(0.2, 1, 5, 0.1),
        "10% scattered with sd 10 at x = 5": lambda: simulate_scatter(0.1, 5, 10),
        "30% scattered with sd 30 at x = 3": lambda: simulate_scatter(0.3, 3, 30),
    }
    print_header("Equal variances", "Variance function used", 'MSE over that with "~ 1"')
    for name, simulate in cases.items():
        results = []
        for _ in range(int(200 * effort)):
            X, y = simulate()
            default = hpm.Model.from_arrays(X, y).fit().solution
            is_used = default.problem.variance_function is not None
            constant = default
            if is_used:
                constant = hpm.Model.from_arrays(X, y, dispersion_formula="~ 1").fit().solution
            results.append(
                [is_used, *((one.values[:-1] ** 2).sum() for one in (default, constant))]
            )
        fraction, mse, constant_mse = np.mean(results, axis=0)
        print_row(name, f"{fraction:.0%}", mse / constant_mse)


def measure_stated_variances(rng, effort):
    def fit_precision_weights():
        x, weights = rng.normal(size=100), rng.lognormal(0, 1.5, 100)
        X, y = simulate_line(rng, x, weights**-0.5, 0.1)[:2]
        return [is_covered(hpm.Model.from_arrays(X, y, precision_weights=weights).fit())]

    def fit_sampling_weights():
        X, y = simulate_line(rng, rng.normal(size=200), 1.0, 0.1)[:2]
        model = hpm.Model.from_arrays(X, y, sampling_weights=rng.lognormal(0, 1, 200))
        return [is_covered(model.fit())]

    def fit_formula(row_count):
        x = rng.normal(size=row_count)
        X, y = simulate_line(rng, x, np.exp(0.7 * x), 0.1)[:2]
        fit = hpm.Model.from_arrays(X, y, dispersion_formula="~ x1").fit()
        return [is_covered(fit), is_covered(fit, 3, 0.7)]

    def fit_york(method, outlier_fraction):
        x_sd, y_sd = rng.uniform(0.2, 1.2, (2, 100))
        X, y = simulate_line(rng, rng.normal(0, 2, 100), y_sd, outlier_fraction)[:2]
        X[:, 1] += rng.normal(0, x_sd)
        return [is_covered(hpm.Model.from_arrays(X, y, sigma=y_sd).fit(method, predictor_sd=x_sd))]

    cases = {
        "precision weights, n = 100": fit_precision_weights,
        "sampling weights, n = 200": fit_sampling_weights,
        "dispersion formula, n = 50": lambda: fit_formula(50),
        "dispersion formula, n = 300": lambda: fit_formula(300),
        "York, hellinger_tls, n = 100": lambda: fit_york("hellinger_tls", 0.1),
        "York, tls, no outliers": lambda: fit_york("tls", 0.0),
    }
    print_header("With 10% outliers", "Coverage: slope", "Coverage: dispersion's slope")
    for name, fit in cases.items():
        print_row(name, *np.mean([fit() for _ in range(int(400 * effort))], axis=0))


# Each part's label, number of data sets and simulator.
UNEQUAL_CASES = {
    "proportional": ("5% of a lognormal x, n = 300", 250, simulate_lognormal),
    "outliers": ("the same, 10% outliers", 150, partial(simulate_lognormal, outlier_fraction=0.1)),
    "triplicate": (
        "8 standards in triplicate",
        800,
        partial(simulate_standards, replicate_count=3),
    ),
    "duplicate": ("8 standards in duplicate", 400, partial(simulate_standards, replicate_count=2)),
}
PARTS = {name: partial(measure_unequal_variances, *case) for name, case in UNEQUAL_CASES.items()}
PARTS |= {"equal": measure_equal_variances, "stated": measure_stated_variances}

if __name__ == "__main__":
    run_parts(__doc__, PARTS)
