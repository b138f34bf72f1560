"""Coverage and width of the slope's 95% posterior interval, with and without calibration."""

import warnings

import numpy as np
from report import print_header, print_row, run_parts

import hellingerpm as hpm


def simulate_clean(rng, row_count):
    return {"x": rng.normal(size=row_count), "y": rng.normal(size=row_count)}, None


def simulate_unequal_variances(rng, row_count):
    x = rng.normal(size=row_count)
    return {"x": x, "y": (0.3 + np.abs(x)) * rng.normal(size=row_count)}, None


def simulate_clusters(rng, row_count):
    """Return 12 clusters that shift both x and y, with 5% outliers."""
    cluster = np.arange(row_count) % 12
    x, y = rng.normal(size=(2, 12))[:, cluster] + rng.normal(size=(2, row_count))
    return {"x": x, "y": y + 12 * (rng.random(row_count) < 0.05)}, cluster


CASES = [
    ("Clean normal", simulate_clean, 20),
    ("Clean normal", simulate_clean, 200),
    ("Noise 0.3 + abs(x)", simulate_unequal_variances, 200),
    ("12 clusters, 5% outliers", simulate_clusters, 180),
]


def measure_calibration(rng, effort):
    """Compare `calibrate=True` with `calibrate=False`. The true slope is zero."""
    print_header("Data", "Rows", "Coverage", "Uncalibrated", "Ratio of mean widths")
    for name, simulate, row_count in CASES:
        bounds = []
        for _ in range(round(200 * effort)):
            data, cluster = simulate(rng, row_count)
            model = hpm.Model("y ~ x", data, cluster=cluster)
            trees = (
                model.sample(500, 1, random_seed=rng, calibrate=calibrate, progressbar=False)
                for calibrate in (True, False)
            )
            bounds.append([np.quantile(t.posterior.coef[..., 1], [0.025, 0.975]) for t in trees])
        lower, upper = np.moveaxis(bounds, -1, 0)
        widths = (upper - lower).mean(axis=0)
        print_row(name, row_count, *((lower < 0) & (upper > 0)).mean(axis=0), widths[0] / widths[1])


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    run_parts(__doc__, {"calibration": measure_calibration})
