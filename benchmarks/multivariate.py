"""The multivariate normal fit against reweighted MCD, from scikit-learn and from R.

Run ``python benchmarks/multivariate.py [efficiency] [outliers] [coverage] [draws]``.
"""

import numpy as np
from peers import run_r
from report import print_header, print_row, run_parts
from scipy.stats import chi2
from sklearn.covariance import MinCovDet

import hellingerpm as hpm


def build_model(Y):
    return hpm.Model.from_sample(Y, family="mvnormal")


def fit_hellingerpm(samples, method="hellinger"):
    return np.array([build_model(Y).fit(method).solution.values for Y in samples])


def fit_cov_mcd(samples):
    code = "fit <- covMcd(X); c(fit$center, fit$cov)"
    return np.array(run_r(code, [(Y, Y[:, 0]) for Y in samples]))


def fit_min_cov_det(samples):
    fits = (MinCovDet(random_state=0).fit(Y) for Y in samples)
    return np.array([np.r_[fit.location_, fit.covariance_.ravel()] for fit in fits])


def compute_squared_errors(values, p):
    """Return the mean squared error of the location and of the covariance, around (0, I)."""
    errors = (values - np.r_[np.zeros(p), np.eye(p).ravel()]) ** 2
    return np.array([errors[:, :p].mean(), errors[:, p:].mean()])


def simulate_contaminated(rng, n, p, fraction, distance, outlier_sd=1.0):
    """Return standard normal rows, of which the first are moved in one random direction."""
    Y, direction = rng.normal(size=(n, p)), rng.normal(size=p)
    outlier_count = int(fraction * n)
    Y[:outlier_count] = outlier_sd * Y[:outlier_count] + distance * direction / np.linalg.norm(
        direction
    )
    return Y


def measure_efficiency(rng, effort):
    print("\nEfficiency on clean data, location / covariance.")
    print_header("n", "p", "Hellinger", "covMcd", "MinCovDet")
    for n, p in ((20, 2), (50, 5), (100, 10), (500, 2), (500, 5), (500, 10)):
        samples = rng.normal(size=(int(1000 * effort), n, p))
        cells = []
        # The peers are slow, so they and their MLE reference use a subset of the samples.
        for fit, fraction in ((fit_hellingerpm, 1.0), (fit_cov_mcd, 0.2), (fit_min_cov_det, 0.1)):
            subset = samples[: int(fraction * len(samples))]
            ratio = compute_squared_errors(
                fit_hellingerpm(subset, "mle"), p
            ) / compute_squared_errors(fit(subset), p)
            cells.append("{:.2f} / {:.2f}".format(*ratio))
        print_row(n, p, *cells)


def format_detection_rate(samples, values, outlier_count):
    """Format the fraction of samples with 90% of the outliers beyond the 97.5% quantile."""
    p, successes = samples[0].shape[1], []
    for Y, fit in zip(samples, values):
        deviations = Y[:outlier_count] - fit[:p]
        distances = np.vecdot(deviations @ np.linalg.inv(fit[p:].reshape(p, p)), deviations)
        successes.append((distances > chi2.ppf(0.975, p)).mean() >= 0.9)
    return f"{np.mean(successes):.2f}"


def measure_outlier_detection(rng, effort):
    print("\nShare of samples in which 30% shifted outliers are found.")
    print_header("n", "p", "shift", "outliers' sd", "Hellinger", "covMcd", "MinCovDet")
    cases = [(n, p, 2.0, 1.0) for n, p in ((50, 2), (100, 5), (50, 10), (100, 10), (500, 10))]
    cases += [(200, 2, 1.3, 1.0), (100, 10, 1.3, 1.0), (200, 5, 4.0, 0.2), (200, 10, 4.0, 0.2)]
    cases += [(50, 10, 4.0, 0.1), (100, 10, 1.0, 1.0), (30, 2, 1.3, 1.0)]
    for n, p, shift, outlier_sd in cases:
        distance = shift * chi2.ppf(0.999, p) ** 0.5
        samples = [
            simulate_contaminated(rng, n, p, 0.3, distance, outlier_sd)
            for _ in range(int(200 * effort))
        ]
        peer_samples = samples[: len(samples) // 4]
        fits = (
            (samples, fit_hellingerpm),
            (peer_samples, fit_cov_mcd),
            (peer_samples, fit_min_cov_det),
        )
        print_row(
            n,
            p,
            distance,
            outlier_sd,
            *(format_detection_rate(subset, fit(subset), int(0.3 * n)) for subset, fit in fits),
        )


def compute_coverage(results, p):
    """Return the coverage of means, variances and covariances, from lower and upper bounds."""
    truth = np.r_[np.zeros(p), np.eye(p).ravel()]
    successes = np.mean([(low <= truth) & (truth <= high) for low, high in results], axis=0)
    diagonal = np.eye(p, dtype=bool).ravel()
    return successes[:p].mean(), successes[p:][diagonal].mean(), successes[p:][~diagonal].mean()


def get_interval_bounds(result):
    if isinstance(result, hpm.Fit):
        return np.vstack([part.values.reshape(-1, 2) for part in result.interval().values()]).T
    table = hpm.compare({"": result})
    return table["lower"].values[0], table["upper"].values[0]


def measure_coverage(rng, effort):
    print("\nCoverage of 95% intervals from `interval`.")
    print_header("n", "p", "outliers", "means", "variances", "covariances")
    cases = [(30, 2, 0), (100, 5, 0), (500, 2, 0), (500, 10, 0), (100, 2, 0.3), (500, 5, 0.3)]
    for n, p, fraction in cases:
        samples = (
            simulate_contaminated(rng, n, p, fraction, 10.0) for _ in range(int(2000 * effort / p))
        )
        print_row(
            n,
            p,
            f"{fraction:.0%}",
            *compute_coverage([get_interval_bounds(build_model(Y).fit()) for Y in samples], p),
        )


def measure_draw_coverage(rng, effort):
    print("\nCoverage of 95% intervals from draws, n = 500, p = 4, 20% outliers.")
    print_header("draws", "means", "variances", "covariances")
    models = [
        build_model(simulate_contaminated(rng, 500, 4, 0.2, 10.0)) for _ in range(int(150 * effort))
    ]
    for kind in ("pairs", "parametric", "bayesian"):
        trees = (model.fit().bootstrap(400, kind, rng, progressbar=False) for model in models)
        print_row(
            f"{kind} bootstrap", *compute_coverage([get_interval_bounds(tree) for tree in trees], 4)
        )
    trees = (model.sample(500, 1, random_seed=rng, progressbar=False) for model in models)
    print_row("posterior", *compute_coverage([get_interval_bounds(tree) for tree in trees], 4))


PARTS = {
    "efficiency": measure_efficiency,
    "outliers": measure_outlier_detection,
    "coverage": measure_coverage,
    "draws": measure_draw_coverage,
}

if __name__ == "__main__":
    run_parts(__doc__, PARTS)
