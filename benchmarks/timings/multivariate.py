"""The multivariate normal fit against the minimum covariance determinant."""

import numpy as np
from sklearn.covariance import MinCovDet

import hellingerpm as hpm
from timings.clock import print_speed_header, print_speed_row, time_call, time_r_code


def time_multivariate(rng, effort):
    print_speed_header("Multivariate normal, 20% outliers")
    for n, p in ((50, 2), (100, 5), (1000, 5), (500, 10), (10_000, 10), (100_000, 10)):
        Y, outlier_count = rng.normal(size=(n, p)), n // 5
        Y[:outlier_count] += 10 / p**0.5
        seconds, fit = time_call(lambda Y=Y: hpm.Model.from_sample(Y, "mvnormal").fit())
        peers = {"covMcd": time_r_code("covMcd(X)$center", Y, Y[:, 0])[0]}
        # Beyond this, the other two are many times slower.
        if n <= 10_000:
            code = 'covMcd(X, nsamp = "deterministic")$center'
            peers["covMcd, deterministic"] = time_r_code(code, Y, Y[:, 0])[0]
            peers["MinCovDet"] = time_call(lambda Y=Y: MinCovDet(random_state=0).fit(Y))[0]
        peer = min(peers, key=peers.get)
        is_correct = np.abs(fit.params["mu"] - Y[outlier_count:].mean(axis=0)).max() < n**-0.5
        print_speed_row(f"{n:,} × {p}", seconds, peer, peers[peer], is_correct)


PARTS = {"multivariate": time_multivariate}
