"""Each classical baseline beside its fastest peer. Our times include building the model."""

import sys
import warnings
from subprocess import CalledProcessError

import numpy as np
import statsmodels.api as sm
from cases import make_design
from scipy import stats
from sklearn.decomposition import PCA
from sklearn.linear_model import HuberRegressor
from statsmodels.robust import norms

import hellingerpm as hpm
from timings.clock import print_speed_header, print_speed_row, time_call, time_r_code

SHAPES = [(1000, 2), (1000, 5), (10_000, 5), (5000, 50), (10_000, 200)]
LARGE_SHAPE = (1_000_000, 10)


def simulate_contaminated(rng, row_count, column_count):
    """Return a design and responses, 15% of which are about ten deviations too high."""
    X = make_design(rng, row_count, column_count)
    outliers = rng.random(row_count) < 0.15
    return X, X.sum(axis=1) + rng.normal(size=row_count) + outliers * rng.normal(10, 2, row_count)


def compare_with_peers(method, X, y, peers, is_correct):
    """Time the method and each peer, which is R code or a function, and print the fastest."""

    def fit():
        sample = X.shape[1] == 1
        return (hpm.Model.from_sample(y) if sample else hpm.Model.from_arrays(X, y)).fit(method)

    seconds, result = time_call(fit)
    results = {}
    for name, peer in peers.items():
        try:
            with warnings.catch_warnings(action="ignore"):
                results[name] = (
                    time_r_code(peer, X, y) if isinstance(peer, str) else time_call(peer, False)
                )
        except CalledProcessError:
            print(f"{name} crashed at {X.shape} and is left out.", file=sys.stderr)
    name = min(results, key=lambda name: results[name][0])
    coef = np.atleast_1d(result.params.get("coef", result.params.get("mu")))
    label = f"{method}, {len(X):,} × {X.shape[1]}"
    print_speed_row(
        label, seconds, name, results[name][0], is_correct(X, y, coef, results[name][1])
    )


def matches_peer(X, y, coef, peer_coef):
    """Whether the coefficients are within a twentieth of a standard error of the peer's."""
    return np.abs(coef - peer_coef).max() < 0.05 / len(y) ** 0.5


def make_objective_check(objective):
    """Return the check that our residuals' objective is at most the peer's."""

    def is_correct(X, y, coef, peer_coef):
        value, peer_value = (
            objective(np.abs(y - X @ beta), *X.shape) for beta in (coef, peer_coef)
        )
        return value <= peer_value * (1 + 1e-9)

    return is_correct


def time_m_estimators(rng, effort):
    print_speed_header("Huber and Tukey")
    for shape in [*SHAPES, LARGE_SHAPE]:
        X, y = simulate_contaminated(rng, *shape)
        for method, psi, norm in [
            ("huber", "psi.huber", norms.HuberT()),
            ("tukey", "psi.bisquare", norms.TukeyBiweight()),
        ]:
            peers = {"R `rlm`": f"coef(rlm(X, y, psi = {psi}, maxit = 200))"}
            if X.size <= 5000:
                peers["statsmodels `RLM`"] = lambda X=X, y=y, M=norm: sm.RLM(y, X, M).fit().params
            if method == "huber":
                regressor = HuberRegressor(alpha=0, fit_intercept=False)
                peers["scikit-learn"] = lambda X=X, y=y, regressor=regressor: (
                    regressor.fit(X, y).coef_
                )
            compare_with_peers(method, X, y, peers, make_fixed_point_check(norm))


def make_fixed_point_check(norm):
    """Return the check that one more reweighted step, at the MAD's scale, changes nothing."""

    def is_correct(X, y, coef, peer_coef):
        residuals = y - X @ coef
        weighted = X.T * norm.weights(residuals / np.median(np.abs(residuals)) * 0.67449)
        return matches_peer(X, y, 0.0, np.linalg.solve(weighted @ X, weighted @ residuals))

    return is_correct


def time_l1(rng, effort):
    print_speed_header("L1")
    for shape in [*SHAPES, LARGE_SHAPE]:
        X, y = simulate_contaminated(rng, *shape)
        algorithms = (
            ["br"] * (X.size <= 5000)
            + ["fn"] * (len(X) <= 10_000)
            + ["pfn", "pfnb"] * (len(X) > 1000)
        )
        peers = {
            f'R `rq`, "{algorithm}"': f'rq.fit(X, y, 0.5, "{algorithm}")$coefficients'
            for algorithm in algorithms
        }
        if X.size <= 5000:
            peers["statsmodels `QuantReg`"] = lambda X=X, y=y: sm.QuantReg(y, X).fit().params
        compare_with_peers(
            "l1",
            X,
            y,
            peers,
            make_objective_check(lambda absolute_residuals, *_: absolute_residuals.sum()),
        )


def time_high_breakdown(rng, effort):
    def compute_lms_objective(absolute_residuals, row_count, column_count):
        return np.sort(absolute_residuals)[(row_count - 1) // 2]

    def compute_lts_objective(absolute_residuals, row_count, column_count):
        return (np.sort(absolute_residuals)[: (row_count + column_count + 1) // 2] ** 2).sum()

    print_speed_header("LMS, LTS and MM")
    lms = {"R `lqs`": 'coef(lqs(X[, -1], y, method = "lms"))'}
    lts = {"R `ltsReg`": "ltsReg(X[, -1], y, mcd = FALSE)$raw.coefficients"}
    mm = {"R `lmrob`": 'lmrob.fit(X, y, lmrob.control(cov = "none"))$coefficients'}
    for shape in [*SHAPES[:-1], (100_000, 10)]:
        X, y = simulate_contaminated(rng, *shape)
        if len(X) <= 5000:
            compare_with_peers("lms", X, y, lms, make_objective_check(compute_lms_objective))
        compare_with_peers("lts", X, y, lts, make_objective_check(compute_lts_objective))
        compare_with_peers("mm", X, y, mm, matches_peer)


def time_least_squares(rng, effort):
    print_speed_header("Least squares and TLS")
    for shape in [*SHAPES, LARGE_SHAPE]:
        X, y = simulate_contaminated(rng, *shape)
        peers = {
            "statsmodels `OLS`": lambda X=X, y=y: sm.OLS(y, X).fit().params,
            "NumPy `lstsq`": lambda X=X, y=y: np.linalg.lstsq(X, y)[0],
        }
        compare_with_peers("mle", X, y, peers, matches_peer)
        peers = {
            "NumPy `svd`": lambda X=X, y=y: fit_orthogonal_plane(
                X, y, lambda A: np.linalg.svd(A, False)[2]
            ),
            "scikit-learn `PCA`": lambda X=X, y=y: fit_orthogonal_plane(
                X, y, lambda A: PCA().fit(A).components_
            ),
        }
        compare_with_peers("tls", X, y, peers, matches_peer)


def fit_orthogonal_plane(X, y, compute_axes):
    """Return the coefficients of the plane that is normal to the last principal axis."""
    points = np.c_[X[:, 1:], y]
    center = points.mean(axis=0)
    normal = compute_axes(points - center)[-1]
    return np.r_[center @ normal, -normal[:-1]] / normal[-1]


def time_locations(rng, effort):
    def append_mad(y, center):
        # Our fits return a scale too, so the peers must.
        return center, np.median(np.abs(y - center))

    print_speed_header("Location and scale")
    for row_count in (1000, 100_000, 1_000_000):
        X, y = simulate_contaminated(rng, row_count, 1)
        for method, name, peer in [
            ("mle", "NumPy `mean`, `std`", lambda y=y: (y.mean(), y.std())),
            ("median", "NumPy `median`, twice", lambda y=y: append_mad(y, np.median(y))),
            (
                "trimmed",
                "SciPy `trim_mean`, MAD",
                lambda y=y: append_mad(y, stats.trim_mean(y, 0.1)),
            ),
        ]:
            compare_with_peers(
                method, X, y, {name: peer}, lambda X, y, a, b: matches_peer(X, y, a, b[0])
            )


PARTS = {
    "m_estimators": time_m_estimators,
    "l1": time_l1,
    "high_breakdown": time_high_breakdown,
    "least_squares": time_least_squares,
    "locations": time_locations,
}
