"""Coverage and test size for dependent rows, small samples and bootstrapped dispersions."""

import warnings

import numpy as np
from cases import FAMILIES, make_design, simulate_clean
from report import print_header, print_row, run_parts
from scipy.signal import lfilter

import hellingerpm as hpm

KINDS = ("pairs", "residual", "parametric", "bayesian")


def add_outliers(rng, errors):
    return errors + 15 * (rng.random(errors.size) < 0.05)


def simulate_clusters(rng, sizes):
    """Half of the error variance is between clusters. One predictor varies only between them."""
    cluster = np.repeat(np.arange(len(sizes)), sizes)
    effects, noise = (
        rng.normal(size=(3, len(sizes)))[:, cluster],
        rng.normal(size=(2, cluster.size)),
    )
    X = np.c_[np.ones(cluster.size), effects[0] + noise[0], effects[1]]
    return X, add_outliers(rng, effects[2] + noise[1]), {"cluster": cluster}


def simulate_two_way(rng):
    firm, year = np.divmod(np.arange(300), 15)
    x, errors = rng.normal(size=(2, 300)) + 0.7 * (
        rng.normal(size=(2, 20))[:, firm] + rng.normal(size=(2, 15))[:, year]
    )
    return np.c_[np.ones(300), x], add_outliers(rng, errors), {"cluster": [firm, year]}


def simulate_autoregression(rng):
    x, errors = lfilter([1], [1, -0.6], rng.normal(size=(2, 250)))[:, 50:]
    return np.c_[np.ones(200), x], add_outliers(rng, errors), {"hac_lags": 4}


DEPENDENT_CASES = {
    "12 clusters of 20": lambda rng: simulate_clusters(rng, [20] * 12),
    "12 clusters of 5 to 50": lambda rng: simulate_clusters(
        rng, np.geomspace(5, 50, 12, dtype=int)
    ),
    "60 clusters of 5": lambda rng: simulate_clusters(rng, [5] * 60),
    "20 by 15 clusters": simulate_two_way,
    "AR(1) at 0.6, n = 200, 4 lags": simulate_autoregression,
}


def contains_zero(bounds):
    return (bounds[0] < 0) & (bounds[1] > 0)


def compute_percentile_bounds(draws):
    return np.quantile(draws.values[0], [0.025, 0.975], axis=0)


def measure_dependence(rng, effort):
    """The true coefficients are zero. The bootstrap and the posterior use a quarter of the data."""
    print_header("Coverage of the coefficients", "interval", "worst", "pairs", "posterior")
    for name, simulate in DEPENDENT_CASES.items():
        intervals, resampled = [], []
        for replicate in range(round(1000 * effort)):
            X, y, keywords = simulate(rng)
            model = hpm.Model.from_arrays(X, y, **keywords)
            fit = model.fit()
            intervals.append(contains_zero(fit.table()[2:, :-1]))
            if replicate % 4 == 0:
                trees = (
                    fit.bootstrap(400, random_seed=rng, progressbar=False),
                    model.sample(1000, 1, random_seed=rng, progressbar=False),
                )
                resampled.append(
                    [
                        contains_zero(compute_percentile_bounds(tree.posterior.coef))
                        for tree in trees
                    ]
                )
        coverages = np.mean(intervals, axis=0)
        print_row(name, coverages.mean(), coverages.min(), *np.mean(resampled, axis=(0, 2)))


def measure_test_sizes(rng, effort):
    methods = ("hellinger", "huber", "tukey")
    print_header("Size of 5% Wald tests: one slope / all slopes", *methods)
    for row_count, column_count, is_factor in (
        (12, 4, False), (20, 5, False), (30, 10, False), (40, 8, False), (18, 6, True),
    ):  # fmt: skip
        rejections, slopes = {method: [] for method in methods}, np.eye(column_count)[1:]
        for _ in range(round(1000 * effort)):
            X = make_design(rng, row_count, column_count)
            if is_factor:
                X[:, 1:] = slopes.T[np.arange(row_count) % column_count]
            model = hpm.Model.from_arrays(X, rng.normal(size=row_count))
            for method in methods:
                fit = model.fit(method)
                if fit.converged and not fit.solution.exact_fit:
                    single = 1 - contains_zero(fit.table()[2:, 1:-1]).mean()
                    rejections[method].append([single, fit.wald_test(slopes).p_value < 0.05])
        rates = (np.mean(rejections[method], axis=0) for method in methods)
        name = f"n = {row_count}, p = {column_count}" + ", one factor" * is_factor
        print_row(name, *(f"{single:.3f} / {joint:.3f}" for single, joint in rates))


def measure_dispersions(rng, effort):
    print_header("Percentile interval of the dispersion, n = 50, p = 3", *KINDS)
    for family, (_, _, dispersions) in FAMILIES.items():
        for name, truth in dispersions.items():
            is_covered = []
            for _ in range(round(400 * effort)):
                X, y, _, keywords = simulate_clean(family, rng, 50, 3)
                fit = hpm.Model.from_arrays(X, y, **keywords).fit()
                if fit.converged:
                    trees = (fit.bootstrap(400, kind, rng, progressbar=False) for kind in KINDS)
                    bounds = (compute_percentile_bounds(tree.posterior[name]) for tree in trees)
                    is_covered.append([contains_zero(pair - truth) for pair in bounds])
            print_row(family, *np.mean(is_covered, axis=0))


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    run_parts(
        __doc__,
        {
            "dependence": measure_dependence,
            "tests": measure_test_sizes,
            "dispersions": measure_dispersions,
        },
    )
