"""Coverage of the classical estimators, studies against closed forms, and optimizer iterations."""

import numpy as np
from cases import make_design
from report import print_header, print_row, run_parts
from scipy import stats

import hellingerpm as hpm
from hellingerpm import robustness

SIZES = (20, 100)
METHODS = ["mle", "median", "trimmed", "l1", "huber", "tukey", "mm", "lms", "lts"]
METHODS += ["tls", "hellinger_tls"]


def simulate_line(rng, size, noisy_x):
    """Return (X, y) with slope 1; x has sd 3, plus unit measurement error if `noisy_x`."""
    X = make_design(rng, size, 2) * [1, 3]
    y = X[:, 1] + rng.normal(size=size)
    X[:, 1] += noisy_x * rng.normal(size=size)
    return X, y


def measure_coverage(rng, effort):
    print_header("Method", "Data sets", *(f"Slope, sigma at n = {size}" for size in SIZES))
    for method in METHODS:
        replicates = round(effort * {"lms": 60, "lts": 60, "hellinger_tls": 200}.get(method, 400))
        cells = []
        for size in SIZES:
            covered = []
            for _ in range(replicates):
                if method in ("median", "trimmed"):
                    model = hpm.Model.from_sample(rng.normal(1, 1, size))
                else:
                    model = hpm.Model.from_arrays(*simulate_line(rng, size, "tls" in method))
                lower, upper = model.fit(method).table()[2:, -2:]
                covered.append((lower <= 1) & (upper >= 1))
            cells.append("{:.2f}, {:.2f}".format(*np.mean(covered, axis=0)))
        print_row(method, replicates, *cells)


def check_closed_forms(rng, effort):
    print_header("Quantity", "Closed form", "Result")
    efficiencies = (
        robustness.asymptotic_variance(["median", "huber", "tukey"]).efficiency[:, 0].values
    )
    for name, expected, result in zip(
        ("median", "Huber", "Tukey"), (2 / np.pi, 0.95, 0.95), efficiencies
    ):
        print_row(f"Efficiency, {name}", f"{expected:.3f}", f"{result:.3f}")
    result = robustness.gross_error_sensitivity("median").sensitivity[0, 0].item()
    print_row("Gross-error sensitivity, median", f"{np.sqrt(np.pi / 2):.3f}", f"{result:.3f}")
    for fraction in (0.1, 0.4):
        result = robustness.maximum_bias("median", contamination=fraction).bias[0, 0].item()
        expected = stats.norm.ppf(0.5 / (1 - fraction))
        print_row(f"Maximum bias at {fraction:.0%}, median", f"{expected:.3f}", f"{result:.3f}")
    regression = robustness.Population(coef=[0, 1])
    result = robustness.breakdown_point(["hellinger", "lts"], regression, size=20)
    for name, point in zip(("Hellinger", "LTS"), result.breakdown_point[:, 1].values):
        print_row(
            f"Breakdown of a slope, 20 rows, {name}", result.upper_bound.item(), f"{point:.2f}"
        )


def compare_optimizers(rng, effort):
    names = ("steepest", "natural", "newton")
    print_header("Correlation", *names, "Largest gap, in standard errors")
    for correlation in (0.0, 0.5, 0.9, 0.99):
        iteration_counts, max_difference = [], 0.0
        for _ in range(round(10 * effort)):
            X = make_design(rng, 200, 4)
            X[:, 1:] *= np.sqrt(1 - correlation)
            X[:, 1:] += np.sqrt(correlation) * rng.normal(size=(200, 1))
            y = X.sum(axis=1) + rng.normal(size=200) + 15 * (np.arange(200) < 20)
            fits = [hpm.Model.from_arrays(X, y).fit(optimizer=name) for name in names]
            iteration_counts.append([fit.n_iter for fit in fits])
            differences = np.ptp([fit.params.coef for fit in fits], axis=0) / fits[1].se.coef
            max_difference = max(max_difference, differences.max().item())
        print_row(
            correlation,
            *(f"{median:.0f}" for median in np.median(iteration_counts, axis=0)),
            f"{max_difference:.0e}",
        )


PARTS = {
    "coverage": measure_coverage,
    "closed_forms": check_closed_forms,
    "optimisers": compare_optimizers,
}

if __name__ == "__main__":
    run_parts(__doc__, PARTS)
