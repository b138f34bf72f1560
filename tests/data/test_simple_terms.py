"""The fast path for simple formulas, against formulaic."""

import formulaic
import numpy as np
import pytest
from numpy.testing import assert_allclose

from hellingerpm.data.rows import read_formula_data

pytestmark = pytest.mark.containers
NUMERIC = ["x", "z", "k", "flag", "np.log(z)", "I(x**2)", "I(k / 2 - x)", "exp(-k)", "I(x * flag)"]
FACTORS = ["g", "C(g)", "C(code)", "size"]


def draw_formula(rng):
    terms = []
    for _ in range(rng.integers(1, 5)):
        factors = [*rng.choice(NUMERIC, rng.integers(3), replace=False)]
        factors += [*rng.choice(FACTORS, rng.integers(2) if factors else 1)]
        terms.append(rng.choice([":", "*"]).join(rng.permutation(factors)))
    return f"y ~ {rng.choice(['', '0 + '])}{' + '.join(terms)}"


def test_random_formulas_match_formulaic(table):
    rng, fast_path_count = np.random.default_rng(0), 0
    size = table.k.map({0: "s", 1: "m", 2: "l"}).astype("category")
    table = table.assign(
        flag=table.z > 2, code=table.index % 4, size=size.cat.reorder_categories(["s", "m", "l"])
    )
    for _ in range(200):
        formula = draw_formula(rng)
        expected = formulaic.model_matrix(formula, table).rhs
        model_data = read_formula_data(formula, table, {}, {})
        assert model_data.predictors.terms == list(expected.columns), formula
        assert_allclose(model_data.X, expected.to_numpy(float), err_msg=formula)
        fast_path_count += model_data.predictors.simple_terms is not None
    assert fast_path_count > 100
