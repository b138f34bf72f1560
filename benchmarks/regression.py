"""Efficiency, coverage and robustness of normal regression, beside R's lmrob. True coef = 0."""

import warnings

import numpy as np
from cases import make_design
from peers import fit_lmrob
from report import print_header, print_row, run_parts

import hellingerpm as hpm


def fit_coefficients(cases, method="hellinger"):
    return np.array(
        [hpm.Model.from_arrays(*case).fit(method).solution.values[:-1] for case in cases]
    )


def compute_mse(estimates):
    return float(np.mean(np.sum(estimates**2, axis=1)))


def simulate_clean_cases(rng, count, n, p):
    return [(make_design(rng, n, p), rng.normal(size=n)) for _ in range(int(count))]


def measure_efficiency(rng, effort):
    print_header("Efficiency against least squares", "Hellinger", "lmrob")
    for n, p, count in ((20, 2, 5000), (50, 3, 2000), (200, 5, 500)):
        cases = simulate_clean_cases(rng, count * effort, n, p)
        ols_mse = compute_mse(fit_coefficients(cases, "mle"))
        print_row(
            f"n = {n}, p = {p}",
            ols_mse / compute_mse(fit_coefficients(cases)),
            ols_mse / compute_mse(fit_lmrob(cases)),
        )


def measure_coverage(rng, effort):
    print_header(
        "Coverage of 95% slope intervals",
        "interval",
        "pairs",
        "residual",
        "parametric",
        "bayesian",
        "posterior",
    )

    def compute_draw_coverage(draws):
        lower, upper = np.quantile(
            draws.posterior["coef"].values[..., 1:], [0.025, 0.975], axis=(0, 1)
        )
        return np.mean((lower < 0) & (upper > 0))

    for n, p in ((20, 2), (20, 3), (50, 3), (200, 5)):
        results = []
        for X, y in simulate_clean_cases(rng, 1200 / (p - 1) * effort, n, p):
            model = hpm.Model.from_arrays(X, y)
            fit = model.fit()
            trees = [
                fit.bootstrap(400, kind, rng)
                for kind in ("pairs", "residual", "parametric", "bayesian")
            ]
            trees.append(model.sample(600, 1, random_seed=rng))
            results.append([compute_interval_coverage(fit), *map(compute_draw_coverage, trees)])
        print_row(f"n = {n}, p = {p}", *np.mean(results, axis=0))


def compute_interval_coverage(fit):
    lower, upper = fit.interval()["coef"].values[1:].T
    return np.mean((lower < 0) & (upper > 0))


def measure_heteroscedastic_coverage(rng, effort):
    print_header("Noise 0.3 + abs(x), n = 200", "Coverage of interval")
    cases = [
        (X, y * (0.3 + np.abs(X[:, 1])))
        for X, y in simulate_clean_cases(rng, 2000 * effort, 200, 2)
    ]
    print_row(
        "slope",
        np.mean([compute_interval_coverage(hpm.Model.from_arrays(*case).fit()) for case in cases]),
    )


def measure_point_mass_mse(rng, effort):
    print_header("Worst-case MSE over point masses, n = 200, p = 5", "Relative to lmrob")
    for fraction, x, outlier_responses in (
        (0.1, 5, np.arange(2, 12.1)),
        (0.2, 1, np.arange(2, 7.1, 0.5)),
    ):
        max_mse, outlier_count = np.zeros(2), int(200 * fraction)
        for outlier_response in outlier_responses:
            cases = simulate_clean_cases(rng, 80 * effort, 200, 5)
            for X, y in cases:
                X[:outlier_count, 1:], y[:outlier_count] = [x, 0, 0, 0], outlier_response
            max_mse = np.maximum(
                max_mse, [compute_mse(fit_coefficients(cases)), compute_mse(fit_lmrob(cases))]
            )
        print_row(f"{fraction:.0%} at x = {x}", max_mse[0] / max_mse[1])


def measure_heavy_tail_mse(rng, effort):
    print_header("MSE of the slopes, n = 200, p = 5", "Relative to lmrob")
    errors = {
        "t with 3 degrees of freedom": lambda: rng.standard_t(3, 200),
        "exponential": lambda: rng.exponential(size=200),
    }
    for name, draw in errors.items():
        cases = [(make_design(rng, 200, 5), draw()) for _ in range(int(600 * effort))]
        print_row(
            name,
            compute_mse(fit_coefficients(cases)[:, 1:]) / compute_mse(fit_lmrob(cases)[:, 1:]),
        )


def simulate_leverage_cases(rng, count, n, p, fraction, outlier_response):
    cases, outlier_count = simulate_clean_cases(rng, count, n, p), int(n * fraction)
    for X, y in cases:
        X[:outlier_count, 1] += 10
        y[:outlier_count] += outlier_response
    return cases


def measure_recovery(rng, effort):
    print_header(
        "Recovery under bad leverage points at x = 10, n = 200",
        "y = 30: Hellinger",
        "lmrob",
        "y = 100: Hellinger",
        "lmrob",
    )
    for p in (2, 5, 10):
        for fraction in (0.3, 0.4, 0.45):
            recovery_rates = []
            for outlier_response in (30, 100):
                cases = simulate_leverage_cases(
                    rng, 60 * effort, 200, p, fraction, outlier_response
                )
                recovery_rates += [
                    np.mean(np.abs(estimates).max(axis=1) < 1)
                    for estimates in (fit_coefficients(cases), fit_lmrob(cases))
                ]
            print_row(f"p = {p}, {fraction:.0%}", *recovery_rates)


def compare_posteriors(rng, effort):
    import arviz as az

    print_header(
        "Posterior under 25% bad leverage points",
        "Mean shift in sd",
        "Largest",
        "Width",
        "Largest R-hat",
        "Divergences",
    )
    for n, p in ((100, 2), (200, 3)):
        shifts, widths, rhats, divergences = [], [], [], 0
        for X, y in simulate_leverage_cases(rng, 25 * effort, n, p, 0.25, 40):
            tree = hpm.Model.from_arrays(X, y).sample(random_seed=rng)
            clean = hpm.Model.from_arrays(X[n // 4 :], y[n // 4 :]).sample(
                likelihood="standard", random_seed=rng
            )
            table = hpm.compare({"ours": tree, "clean": clean}).isel(parameter=slice(p))
            shifts.append(np.abs(np.diff(table["estimate"], axis=0)[0]) / table["sd"].values[1])
            widths.append(table["sd"].values[0] / table["sd"].values[1])
            rhats.append(float(az.rhat(tree).to_dataset().to_dataarray().max()))
            divergences += int(tree.sample_stats["diverging"].sum())
        print_row(
            f"n = {n}, p = {p}",
            np.mean(shifts),
            np.max(shifts),
            f"{np.min(widths):.2f} to {np.max(widths):.2f}",
            f"{max(rhats):.3f}",
            divergences,
        )


PARTS = {
    "efficiency": measure_efficiency,
    "coverage": measure_coverage,
    "unequal_noise": measure_heteroscedastic_coverage,
    "point_mass": measure_point_mass_mse,
    "heavy_tails": measure_heavy_tail_mse,
    "recovery": measure_recovery,
    "posterior": compare_posteriors,
}

if __name__ == "__main__":
    warnings.filterwarnings("ignore", "The posterior of|Sampling had")
    run_parts(__doc__, PARTS)
