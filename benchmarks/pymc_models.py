"""Users' own PyMC models: the Hellinger posterior against the ordinary one of the clean rows.

Run ``python benchmarks/pymc_models.py [posterior] [fits]``.
"""

import warnings

import numpy as np
import pymc as pm
from report import print_header, print_row, run_parts

import hellingerpm as hpm

CURVE = {"top": 5.0, "half": 1.5, "sigma": 0.2}
GROUPS = {"mu": 2.0, "tau": 1.0, "slope": 0.7, "sigma": 0.5}
_GROUP_COUNT = 12


def add_outliers(rng, y, sigma, fraction):
    """Shift `fraction` of `y` up by 6 to 15 sigma. Return the responses and the clean-row mask."""
    is_clean = rng.permutation(y.size) >= round(fraction * y.size)
    return y + ~is_clean * sigma * rng.uniform(6, 15, y.size), is_clean


def simulate_curve_data(rng, fraction, n=100):
    x = rng.uniform(0, 10, n)
    y = CURVE["top"] * x / (CURVE["half"] + x) + CURVE["sigma"] * rng.normal(size=n)
    y, is_clean = add_outliers(rng, y, CURVE["sigma"], fraction)
    return {"x": x, "y": y}, is_clean


def build_curve_model(x, y, errors=pm.Normal):
    with pm.Model() as model:
        top, half = pm.HalfNormal("top", 20), pm.HalfNormal("half", 10)
        errors("y", mu=top * x / (half + x), sigma=pm.HalfNormal("sigma", 2), observed=y)
    return model


def simulate_group_data(rng, fraction, n=180):
    group, x = np.arange(n) % _GROUP_COUNT, rng.normal(size=n)
    effects = rng.normal(GROUPS["mu"], GROUPS["tau"], _GROUP_COUNT)
    y = effects[group] + GROUPS["slope"] * x + GROUPS["sigma"] * rng.normal(size=n)
    y, is_clean = add_outliers(rng, y, GROUPS["sigma"], fraction)
    return {"group": group, "x": x, "y": y}, is_clean


def build_group_model(group, x, y, errors=pm.Normal):
    with pm.Model() as model:
        mu, tau = pm.Normal("mu", 0, 10), pm.HalfNormal("tau", 3)
        mean = (
            pm.Normal("effect", mu, tau, shape=_GROUP_COUNT)[group] + pm.Normal("slope", 0, 5) * x
        )
        errors("y", mu=mean, sigma=pm.HalfNormal("sigma", 3), observed=y)
    return model


CASES = (
    ("saturation", simulate_curve_data, build_curve_model, CURVE, 0.2),
    ("random intercepts", simulate_group_data, build_group_model, GROUPS, 0.1),
)


def compute_posterior_moments(model, likelihood, rng):
    """Return the posterior's means and standard deviations, of all parameters in one vector."""
    tree = hpm.Model.from_pymc(model).sample(1000, 2, likelihood, rng, progressbar=False)
    draws = np.hstack([part.values.reshape(2000, -1) for part in tree["posterior"].values()])
    return draws.mean(axis=0), draws.std(axis=0)


def compare_posteriors(rng, effort):
    print(
        "\nThe Hellinger posterior of all rows, against the ordinary posterior of the clean ones."
    )
    print("A sample's figure is that of its worst parameter, group effects included.")
    print("Target: a shift within 0.8 sd, and a ratio of widths from 0.8 to 1.3.")
    print_header("model", "outliers", "median shift", "largest", "narrowest", "widest", "on target")
    for name, simulate, build, _, outlier_fraction in CASES:
        for fraction in (outlier_fraction, 0.0):
            results = []
            for _ in range(int(30 * effort)):
                data, is_clean = simulate(rng, fraction)
                mean, sd = compute_posterior_moments(build(**data), "hellinger", rng)
                clean_model = build(**{key: values[is_clean] for key, values in data.items()})
                oracle, oracle_sd = compute_posterior_moments(clean_model, "standard", rng)
                widths = sd / oracle_sd
                results.append(
                    [np.abs((mean - oracle) / oracle_sd).max(), widths.min(), widths.max()]
                )
            shift, min_width_ratio, max_width_ratio = np.transpose(results)
            meets_target = (shift <= 0.8) & (min_width_ratio >= 0.8) & (max_width_ratio <= 1.3)
            statistics = np.median(shift), shift.max(), min_width_ratio.min(), max_width_ratio.max()
            print_row(
                name, f"{fraction:.0%}", *statistics, f"{meets_target.sum()} of {meets_target.size}"
            )


def compare_fits(rng, effort):
    print("\nFits: the efficiency against the ordinary fit of the clean rows / 95% coverage.")
    print("Target: efficiency at least 0.92 on clean data, and coverage from 0.92 to 0.98.")
    for name, simulate, build, truth, outlier_fraction in CASES:
        print_header(name, *truth, "converged")
        for fraction in (outlier_fraction, 0.0):
            errors, covered, converged = [], [], []
            for _ in range(int(300 * effort)):
                data, is_clean = simulate(rng, fraction)
                fit = hpm.Model.from_pymc(build(**data)).fit()
                clean_model = build(**{key: values[is_clean] for key, values in data.items()})
                oracle, bounds = (
                    hpm.Model.from_pymc(clean_model).fit("mle", start=fit.params),
                    fit.interval(),
                )
                errors.append([[f.params[k] - v for k, v in truth.items()] for f in (oracle, fit)])
                covered.append([bounds[k][0] <= v <= bounds[k][1] for k, v in truth.items()])
                converged.append(fit.converged)
            efficiency = np.divide(*np.mean(np.square(errors), axis=0))
            cells = (f"{e:.2f} / {c:.2f}" for e, c in zip(efficiency, np.mean(covered, axis=0)))
            print_row(f"{fraction:.0%} outliers", *cells, f"{sum(converged)} of {len(converged)}")


PARTS = {"posterior": compare_posteriors, "fits": compare_fits}

if __name__ == "__main__":
    warnings.simplefilter("ignore", hpm.ConvergenceWarning)
    run_parts(__doc__, PARTS)
