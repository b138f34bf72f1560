"""Skewed noise, rounded responses, excess zeros, ordinal responses and links."""

import numpy as np
from cases import make_design
from peers import fit_lmrob
from report import print_header, print_row, run_parts
from scipy.special import ndtr

import hellingerpm as hpm

NOISES = {
    "exponential": lambda rng, n: rng.exponential(size=n),
    "lognormal": lambda rng, n: rng.lognormal(size=n),
    "normal": lambda rng, n: rng.normal(size=n),
    "t₃": lambda rng, n: rng.standard_t(3, n),
    "normal, 10% at 8": lambda rng, n: rng.normal(size=n) + 8 * (np.arange(n) < n // 10),
}


def draw_overdispersed_counts(rng, eta):
    return rng.poisson(np.exp(eta) * rng.gamma(3, 1 / 3, eta.size))


def add_zeros(rng, y):
    return y * (rng.random(y.size) < 0.6)


# By family and link: the responses at a linear predictor, and the value of a gross outlier.
MODELS = {
    ("zero_inflated_poisson", None): (
        lambda rng, eta: add_zeros(rng, rng.poisson(np.exp(eta))),
        60,
    ),
    ("zero_inflated_negative_binomial", None): (
        lambda rng, eta: add_zeros(rng, draw_overdispersed_counts(rng, eta)),
        200,
    ),
    ("hurdle_gamma", None): (lambda rng, eta: add_zeros(rng, rng.gamma(3, np.exp(eta) / 3)), 200),
    ("poisson", "sqrt"): (lambda rng, eta: rng.poisson(eta**2), 60),
    ("bernoulli", "probit"): (lambda rng, eta: 1.0 * (rng.random(eta.size) < ndtr(eta)), None),
    ("cumulative", "logit"): (lambda rng, eta: np.digitize(rng.logistic(eta), [0, 1, 2.5]), None),
}
# By family: the responses before rounding to whole numbers, and the true parameters.
ROUNDED_MODELS = {
    "normal": (lambda rng, eta: rng.normal(eta, 0.5), [0.3, 0.5, 0.5]),
    "lognormal": (lambda rng, eta: rng.lognormal(eta, 0.5), [1.0, 0.5, 0.5]),
    "gamma": (lambda rng, eta: rng.gamma(2, np.exp(eta) / 2), [1.0, 0.5, 2.0]),
    "weibull": (lambda rng, eta: np.exp(eta) * rng.weibull(1.6, eta.size), [1.0, 0.5, 1.6]),
}


def is_covered(tables, truth):
    """Return whether the intervals in a stack of `Fit.table` results hold `truth`."""
    return (tables[:, 2] <= truth) & (truth <= tables[:, 3])


def measure_skewed_noise(rng, effort):
    print_header(
        "Noise, n = 200", "Slope MSE over lmrob's", "The same, normal family", "Coverage of slopes"
    )
    for name, draw_noise in NOISES.items():
        cases = [(make_design(rng, 200, 4), draw_noise(rng, 200)) for _ in range(int(400 * effort))]
        tables = np.array(
            [hpm.Model.from_arrays(*case, "sinh_arcsinh").fit().table() for case in cases]
        )
        normal = np.array([hpm.Model.from_arrays(*case).fit().solution.values for case in cases])
        reference = np.mean(fit_lmrob(cases)[:, 1:] ** 2)
        print_row(
            name,
            np.mean(tables[:, 0, 1:4] ** 2) / reference,
            np.mean(normal[:, 1:4] ** 2) / reference,
            is_covered(tables, 0)[:, 1:4].mean(),
        )


def measure_rounding(rng, effort):
    print_header(
        "Rounded to whole numbers, n = 500",
        "Bias of slope",
        "Bias of dispersion",
        "Coverage: slope",
        "Coverage: dispersion",
    )
    for family, (draw_responses, truth) in ROUNDED_MODELS.items():
        designs = [make_design(rng, 500, 2) for _ in range(int(200 * effort))]
        models = [
            hpm.Model.from_arrays(X, draw_responses(rng, X @ truth[:2]).round(), family)
            for X in designs
        ]
        tables = np.array([model.fit().table() for model in models])
        biases = tables[:, 0].mean(axis=0) / truth - 1
        coverage = is_covered(tables, truth).mean(axis=0)
        print_row(family, *(f"{bias:.1%}" for bias in biases[1:]), *coverage[1:])


def measure_derived_families(rng, effort):
    print_header(
        "Family, n = 300", "Efficiency", "Coverage", "10% outliers: MSE over the clean rows' MLE"
    )
    beta = np.array([1.5, 0.3, -0.2])
    for (family, link), (draw_responses, outlier) in MODELS.items():
        tables, estimates = [], []
        for _ in range(int(200 * effort)):
            X = make_design(rng, 300, 3)
            y = draw_responses(rng, X @ beta)
            model = hpm.Model.from_arrays(X, y, family, link=link)
            fits = [model.fit(), model.fit("mle")]
            if outlier is not None:
                contaminated = np.r_[np.full(30, outlier), y[30:]]
                fits += [
                    hpm.Model.from_arrays(X, contaminated, family, link=link).fit(),
                    hpm.Model.from_arrays(X[30:], y[30:], family, link=link).fit("mle"),
                ]
            tables.append(fits[0].table()[:, :3])
            estimates.append([fit.solution.values[:3] for fit in fits])
        errors = np.square(np.array(estimates) - beta).sum(axis=(0, 2))
        print_row(
            family if link is None else f"{family}, {link}",
            errors[1] / errors[0],
            is_covered(np.array(tables), beta).mean(),
            "" if outlier is None else errors[2] / errors[3],
        )


PARTS = {
    "skewed_noise": measure_skewed_noise,
    "rounding": measure_rounding,
    "derived_families": measure_derived_families,
}

if __name__ == "__main__":
    run_parts(__doc__, PARTS)
