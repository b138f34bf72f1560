"""The ranking, the cost and the calibration of model comparison and of outlier probabilities."""

import time
import warnings

import arviz as az
import numpy as np
import pandas as pd
from cases import FAMILIES, TRIALS
from report import print_header, print_row, run_parts
from scipy import stats

import hellingerpm as hpm

ROW_COUNT, BAD_FRACTION = 150, 0.1
# Each maps a generator and the clean responses of the bad rows to their recorded values.
CONTAMINATIONS = {
    "shifted by 10": lambda rng, y: y + 10,
    "shifted by 5": lambda rng, y: y + 5,
    "noise of sd 15": lambda rng, y: y + rng.normal(0, 15, y.size),
    "recorded as -20": lambda rng, y: np.full(y.size, -20.0),
}
PROBABILITY_EDGES = np.array([0, 0.02, 0.1, 0.3, 0.5, 0.7, 0.9, 0.98, 1])


def simulate_table(rng, contaminate=None):
    """Return y = 1 + x + 0.6 z + noise, with an unrelated w."""
    x, z, w, errors = rng.normal(size=(4, ROW_COUNT))
    y, bad_count = 1 + x + 0.6 * z + errors, round(BAD_FRACTION * ROW_COUNT)
    if contaminate is not None:
        y[:bad_count] = contaminate(rng, y[:bad_count])
    return pd.DataFrame({"x": x, "z": z, "w": w, "y": y})


def compute_log_score(fit, table):
    """Return the log score in the fitted rows, which favors the larger of two nested models."""
    return stats.norm.logpdf(table.y, fit.fitted, fit.params.sigma).sum()


def measure_ranking(rng, effort):
    """How often the true robust model ranks above the reduced one and above the MLE."""
    print_header("Bad rows", "Above the reduced", "Above the MLE", "Both", "Both, by the log score")
    for name, contaminate in CONTAMINATIONS.items():
        wins = []
        for _ in range(round(200 * effort)):
            table = simulate_table(rng, contaminate)
            model = hpm.Model("y ~ x + z", table)
            fits = {
                "true": model.fit(),
                "reduced": hpm.Model("y ~ x", table).fit(),
                "mle": model.fit("mle"),
            }
            ranks = hpm.compare_models(fits, random_seed=rng)["rank"]
            log_scores = [compute_log_score(fit, table) for fit in fits.values()]
            is_above = [ranks["true"] < ranks[other] for other in ("reduced", "mle")]
            wins.append([*is_above, all(is_above), np.argmax(log_scores) == 0])
        print_row(name, *map(float, np.mean(wins, axis=0)))


def measure_agreement(rng, effort):
    """How often a pair of models is in the order of `az.compare`, on clean data."""
    formulas = ("y ~ x", "y ~ z", "y ~ x + z", "y ~ x + z + w")
    first, second = np.triu_indices(len(formulas), 1)
    rows = []
    for _ in range(round(20 * effort)):
        table = simulate_table(rng)
        models = {formula: hpm.Model(formula, table) for formula in formulas}
        trees = {
            name: model.sample(500, 2, "standard", rng, progressbar=False)
            for name, model in models.items()
        }
        tables = [
            az.compare(trees, round_to="none").rename(columns={"elpd": "score"}),
            hpm.compare_models({name: (models[name], trees[name]) for name in formulas}),
            hpm.compare_models({name: model.fit() for name, model in models.items()}),
        ]
        scores = np.array([own.loc[list(formulas), "score"] for own in tables], dtype=float)
        rows.append(scores[:, first] - scores[:, second])
    reference, *others = np.hstack(rows)
    is_clear = np.abs(reference) >= 4
    print_header("Results", "Pairs in the same order", "Of those at least 4 elpd apart")
    for name, differences in zip(("posteriors", "Hellinger fits"), others):
        agrees = np.sign(differences) == np.sign(reference)
        print_row(
            name,
            f"{agrees.sum()} of {agrees.size}",
            f"{agrees[is_clear].sum()} of {is_clear.sum()}",
        )


def measure_cost(rng, effort):
    """The CPU time of ten folds, in fits of the same model with their standard errors."""
    print_header("Family", "Rows", "Fit (ms)", "Ten folds, in fits")
    for family in (
        "normal",
        "student_t",
        "gamma",
        "poisson",
        "negative_binomial",
        "binomial",
        "bernoulli",
    ):
        intercept, draw_responses, _ = FAMILIES[family]
        for row_count in (ROW_COUNT, 5000):
            seconds = []
            for _ in range(1 + round(5 * effort)):
                x, z = rng.normal(size=(2, row_count))
                y = draw_responses(rng, intercept + 0.5 * x - 0.3 * z)
                keywords = {"trials": TRIALS} if family == "binomial" else {}
                model = hpm.Model("y ~ x + z", {"x": x, "z": z, "y": y}, family, **keywords)
                start = time.process_time()
                fit = model.fit()
                fit.require_converged()
                middle = time.process_time()
                hpm.compare_models({"fit": fit})
                seconds.append([middle - start, time.process_time() - middle])
            fit_seconds, fold_seconds = np.median(seconds[1:], axis=0)
            print_row(family, f"{row_count:,}", 1e3 * fit_seconds, fold_seconds / fit_seconds)


def simulate_outliers(rng, family):
    """Return a table and its bad rows. A third of the tables are clean."""
    row_count = rng.choice([50, 150, 500])
    x = rng.normal(size=row_count)
    is_bad = rng.random(row_count) < rng.choice([0, 0, 0.02, 0.05, 0.1, 0.2])
    if family == "poisson":
        factors = np.where(is_bad, rng.uniform(2, 5), 1)
        return {"x": x, "y": rng.poisson(np.exp(2 + 0.5 * x) * factors)}, is_bad
    errors = rng.normal(size=row_count)
    kinds = [
        errors + rng.choice([-1, 1]) * rng.uniform(3, 8),
        errors * rng.uniform(3, 10),
        rng.uniform(-12, 12, row_count),
    ]
    return {"x": x, "y": x + np.where(is_bad, kinds[rng.integers(3)], errors)}, is_bad


def measure_outlier_calibration(rng, effort):
    """The fraction of bad rows among those with each stated probability."""
    columns = []
    for family in ("normal", "poisson"):
        pairs = []
        for _ in range(round(600 * effort)):
            table, is_bad = simulate_outliers(rng, family)
            if (fit := hpm.Model("y ~ x", table, family).fit()).converged:
                pairs.append([fit.outlier_probabilities.values, is_bad])
        probabilities, is_bad = np.hstack(pairs)
        bins = np.digitize(probabilities, PROBABILITY_EDGES[1:-1])
        sizes = np.bincount(bins)
        columns += [np.bincount(bins, probabilities) / sizes, np.bincount(bins, is_bad) / sizes]
    print_header("Probability", "Normal: stated", "observed", "Poisson: stated", "observed")
    for low, high, *cells in zip(PROBABILITY_EDGES, PROBABILITY_EDGES[1:], *columns):
        print_row(f"{low:g} to {high:g}", *(f"{cell:.3f}" for cell in cells))


if __name__ == "__main__":
    warnings.simplefilter("ignore", hpm.ConvergenceWarning)
    run_parts(
        __doc__,
        {
            "ranking": measure_ranking,
            "agreement": measure_agreement,
            "cost": measure_cost,
            "outliers": measure_outlier_calibration,
        },
    )
