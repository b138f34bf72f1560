"""The fits of PyMC models in their usual forms, against plain `pm.sample` on the clean rows.

Run ``python benchmarks/pymc_catalog.py [MODEL ...]``. Each model has 1,500 clean rows, to which
150 corrupted ones are then added. A cell describes the model's worst parameter.
"""

import logging
import warnings

import numpy as np
import pymc as pm
from pymc_cases import CASES, build_case
from report import parse_arguments, print_header, print_row

import hellingerpm as hpm

CLEAN_COUNT, OUTLIER_COUNT = 1500, 150
# Larger variables are group effects or basis coefficients.
MAX_COMPARED_SIZE = 12


def sample_reference(name, seed):
    """Return the median and sd of each small free variable, and the largest R-hat among them."""
    model, initial_values = build_case(name, seed, CLEAN_COUNT, 0)
    options = {"initvals": initial_values, "compile_kwargs": {"jitter_rvs": set()}}
    draws = pm.sample(
        700, tune=400, chains=2, cores=1, model=model, random_seed=seed, progressbar=False,
        compute_convergence_checks=False, **(options if initial_values else {}),
    )["posterior"]  # fmt: skip
    names = [v.name for v in model.free_RVs if draws[v.name][0, 0].size <= MAX_COMPARED_SIZE]
    draws, dims = draws.to_dataset()[names], ("chain", "draw")
    r_hat = max(float(values.max()) for values in pm.stats.rhat(draws).values())
    return draws.median(dims), draws.std(dims), r_hat


def fit_case(name, seed, outlier_count):
    """Return the default fit, or the ValueError with which the model is refused."""
    try:
        return hpm.Model.from_pymc(build_case(name, seed, CLEAN_COUNT, outlier_count)[0]).fit()
    except ValueError as error:
        return error


def compare_fit(fit, median, sd):
    """Return the largest shift in posterior sd, and the range of the ratio of se to sd."""
    if isinstance(fit, ValueError):
        return f"refused: {fit}", ""
    shifts = np.hstack([np.abs(fit.params[k].values - median[k].values) / sd[k].values for k in sd])
    ratios = np.hstack([fit.se[k].values / sd[k].values for k in sd])
    return f"{shifts.max():.2f}", f"{ratios.min():.2f} to {ratios.max():.2f}"


if __name__ == "__main__":
    warnings.simplefilter("ignore", hpm.ConvergenceWarning)
    logging.getLogger("pymc").setLevel(logging.ERROR)
    options = parse_arguments(__doc__, CASES)
    print_header("model", "clean: shift", "se / sd", "corrupted: shift", "se / sd", "R-hat")
    for name in options.parts:
        clean = fit_case(name, options.seed, 0)
        if isinstance(clean, ValueError):
            print_row(name, f"refused: {clean}", "", "", "", "")
            continue
        corrupted = fit_case(name, options.seed, OUTLIER_COUNT)
        median, sd, r_hat = sample_reference(name, options.seed)
        print_row(name, *compare_fit(clean, median, sd), *compare_fit(corrupted, median, sd), r_hat)
