"""The likelihood fits agree with the stored results of lmer and glmer."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from support.mixed import compute_distance

import hellingerpm as hpm

DIRECTORY = Path(__file__).parents[1] / "fixtures" / "lme4"
REFERENCE = json.loads((DIRECTORY / "reference.json").read_text())
BINOMIAL = {"family": "binomial", "trials": "size"}
CASES = {
    "slopes": ("sleepstudy", "Reaction ~ Days + (Days | Subject)", {}),
    "slopes_ml": ("sleepstudy", "Reaction ~ Days + (Days | Subject)", {}),
    "independent": ("sleepstudy", "Reaction ~ Days + (Days || Subject)", {}),
    "no_intercept": ("sleepstudy", "Reaction ~ Days + (0 + Days | Subject)", {}),
    "crossed": ("penicillin", "diameter ~ 1 + (1 | plate) + (1 | sample)", {}),
    "nested": ("pastes", "strength ~ (1 | batch/cask)", {}),
    "binomial": ("cbpp", "incidence ~ C(period) + (1 | herd)", BINOMIAL),
    "cloglog": ("cbpp", "incidence ~ C(period) + (1 | herd)", BINOMIAL | {"link": "cloglog"}),
    "poisson": (
        "grouseticks",
        "TICKS ~ C(YEAR) + cHEIGHT + (1 | INDEX) + (1 | BROOD) + (1 | LOCATION)",
        {"family": "poisson"},
    ),
}


def build_model(case):
    name, formula, keywords = CASES[case]
    path = DIRECTORY / f"{name}.csv"
    data = pd.read_csv(path) if path.exists() else hpm.load_data(name)
    return hpm.Model(formula, data, **keywords)


@pytest.mark.parametrize("case", CASES)
def test_mle_matches_lme4(case):
    options = {"reml": False} if case == "slopes_ml" else {}
    fit, expected = build_model(case).fit("mle", **options), REFERENCE[case]
    for name in fit.params.data_vars:
        # lme4 lists the finer of two nested factors first.
        values = np.ravel(expected[name])[:: -1 if case == "nested" else 1]
        differences = np.ravel(fit.params[name]) - values
        assert np.abs(differences / np.ravel(fit.se[name])).max() < 0.02, name
    np.testing.assert_allclose(fit.se["coef"], expected["se"], rtol=0.005)
    trials = hpm.load_data("cbpp")["size"][:5].to_numpy() if CASES[case][0] == "cbpp" else 1
    np.testing.assert_allclose(fit.fitted[:5] / trials, expected["first_fitted"], 2e-3)
    assert fit.log_likelihood == pytest.approx(expected["log_likelihood"], abs=1e-3)


@pytest.mark.parametrize("case", ["crossed", "nested"])
def test_hellinger_fit_equals_the_mle_where_it_lists_nothing(case):
    model = build_model(case)
    fit = model.fit()
    assert fit.weights.min() > 0.99 and "weighted" not in fit.summary()
    assert compute_distance(fit, model.fit("mle")) < 0.02


def test_hellinger_fit_of_sleepstudy_is_the_mle_without_its_listed_rows():
    data, formula = hpm.load_data("sleepstudy"), CASES["slopes"][1]
    fit = hpm.Model(formula, data).fit()
    assert data.index[fit.outliers.values].tolist() == [7, 56, 59]
    assert compute_distance(fit, hpm.Model(formula, data[~fit.outliers.values]).fit("mle")) < 0.02
