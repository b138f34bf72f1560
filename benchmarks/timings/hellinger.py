"""The Hellinger fit and its bootstrap, from arrays."""

import tracemalloc

import numpy as np
import statsmodels.api as sm
from cases import FAMILIES, simulate_contaminated
from report import print_header, print_row

import hellingerpm as hpm
from timings.clock import (
    format_duration,
    print_speed_header,
    print_speed_row,
    time_call,
    time_r_code,
)

LMROB = 'lmrob.fit(X, y, lmrob.control(cov = "none"))$coefficients'


def is_near_truth(fit, beta):
    return bool(fit.converged and (abs(fit.params.coef - beta) < 4.5 * fit.se.coef).all())


def make_fit_function(X, y, model_keywords):
    return lambda: hpm.Model.from_arrays(X, y, **model_keywords).fit()


def time_regression(rng, effort):
    print_speed_header("Hellinger regression")
    sizes = [(100, 3), (100, 5), (1000, 2), (1000, 5), (5000, 10), (20_000, 5)]
    sizes += [(100_000, 10), (1_000_000, 5), (2000, 50), (4000, 200)]
    for n, p in sizes:
        X, y, beta, model_keywords = simulate_contaminated("normal", rng, n, p)
        seconds, fit = time_call(make_fit_function(X, y, model_keywords))
        print_speed_row(
            f"{n:,} × {p}",
            seconds,
            "lmrob.fit",
            time_r_code(LMROB, X, y)[0],
            is_near_truth(fit, beta),
        )


def time_scaling(rng, effort):
    print_header(
        "Growth with the rows",
        "Ours",
        "A row",
        "Over lstsq",
        "Extra memory over the data",
        "Correct",
    )
    for n, p in ((10**5, 10), (10**6, 10), (10**7, 10), (10**6, 3), (10**7, 3)):
        X, y, beta, model_keywords = simulate_contaminated("normal", rng, n, p)
        seconds, fit = time_call(make_fit_function(X, y, model_keywords))
        lstsq_seconds = time_call(lambda X=X, y=y: np.linalg.lstsq(X, y))[0]
        tracemalloc.start()
        make_fit_function(X, y, model_keywords)()
        peak = tracemalloc.get_traced_memory()[1] / (X.nbytes + y.nbytes)
        tracemalloc.stop()
        is_correct = "yes" if is_near_truth(fit, beta) else "**NO**"
        print_row(
            f"{n:,} × {p}",
            format_duration(seconds),
            f"{1e9 * seconds / n:.0f} ns",
            seconds / lstsq_seconds,
            peak,
            is_correct,
        )


def time_bootstrap(rng, effort):
    print_speed_header("2,000 bootstrap refits")
    refit = LMROB.replace("X, y", "X[i, ], y[i]")
    refits = f"for (k in 1:20) {{ i <- sample(nrow(X), replace = TRUE); {refit} }}; 0"
    for n, p in ((100, 3), (500, 5), (2000, 5)):
        X, y, _, model_keywords = simulate_contaminated("normal", rng, n, p)
        fit = make_fit_function(X, y, model_keywords)()
        seconds, tree = time_call(
            lambda fit=fit: fit.bootstrap(2000, random_seed=1, progressbar=False)
        )
        ratio = tree.posterior.coef.std(("chain", "draw")) / fit.se.coef
        is_correct = bool((abs(np.log(ratio)) < 0.2).all())
        print_speed_row(
            f"{n:,} × {p}",
            seconds,
            "100 × 20 of lmrob.fit",
            100 * time_r_code(refits, X, y)[0],
            is_correct,
        )


def time_glm(rng, effort):
    print_speed_header("Poisson and logistic regression")
    for family, name in (("poisson", "poisson"), ("bernoulli", "binomial")):
        for n, p in ((200, 3), (2000, 5), (50_000, 5)):
            X, y, beta, model_keywords = simulate_contaminated(family, rng, n, p)
            seconds, fit = time_call(make_fit_function(X, y, model_keywords))
            # Only with weights on x does glmrob resist bad leverage points.
            peers = {"glmrob": "", "glmrob, weights on x": ', weights.on.x = "covMcd"'}
            for peer, option in list(peers.items())[: 1 + (family == "bernoulli")]:
                code = f"glmrob(y ~ X[, -1], family = {name}{option})$coefficients"
                print_speed_row(
                    f"{family}, {n:,} × {p}",
                    seconds,
                    peer,
                    time_r_code(code, X, y)[0],
                    is_near_truth(fit, beta),
                )


def time_families(rng, effort):
    print_header(
        "Every family",
        "1,000 × 5",
        "100,000 × 5",
        "Sample of 100,000",
        "Plain GLM of statsmodels, 100,000 × 5",
        "Correct",
    )
    links = sm.families.links
    statsmodels_families = {
        "normal": sm.families.Gaussian(),
        "gamma": sm.families.Gamma(links.Log()),
        "poisson": sm.families.Poisson(),
        "negative_binomial": sm.families.NegativeBinomial(alpha=1 / 3),
        "bernoulli": sm.families.Binomial(),
    }
    for family in FAMILIES:
        cells, is_correct, peer = [], True, ""
        for n, p in ((1000, 5), (100_000, 5), (100_000, 1)):
            X, y, beta, model_keywords = simulate_contaminated(family, rng, n, p)
            seconds, fit = time_call(make_fit_function(X, y, model_keywords))
            cells.append(format_duration(seconds))
            # Heavy-tailed families keep some outliers, and a Bernoulli sample has none to reject.
            is_correct &= fit.converged and abs(fit.params.coef - beta).max() < (
                0.5 if n < 10**4 or p == 1 else 0.1
            )
            if family in statsmodels_families and (n, p) == (100_000, 5):
                peer = format_duration(time_call(sm.GLM(y, X, statsmodels_families[family]).fit)[0])
        print_row(family, *cells, peer, "yes" if is_correct else "**NO**")


PARTS = {
    "regression": time_regression,
    "growth": time_scaling,
    "bootstrap": time_bootstrap,
    "glm": time_glm,
    "families": time_families,
}
