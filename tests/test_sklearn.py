"""The scikit-learn estimator."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from sklearn.compose import make_column_transformer
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, PolynomialFeatures, StandardScaler
from sklearn.utils.estimator_checks import check_estimator
from support.tables import make_table

from hellingerpm import HellingerRegressor, Model


@pytest.fixture
def table():
    return make_table()


def test_it_passes_scikit_learns_checks():
    results = check_estimator(HellingerRegressor(), on_skip=None)
    assert sum(result["status"] == "passed" for result in results) > 50


def test_a_pipeline_with_redundant_dummies_gives_the_formulas_fit(table):
    columns = make_column_transformer((StandardScaler(), ["x"]), (OneHotEncoder(), ["g"]))
    pipeline = make_pipeline(columns, HellingerRegressor()).fit(table, table.y)
    fit = Model("y ~ x + g", table).fit()
    assert_allclose(pipeline.predict(table), fit.fitted, atol=1e-3)
    assert (pipeline[-1].outliers_ == fit.outliers).all() and pipeline[-1].support_.sum() == 3


@pytest.mark.parametrize("weights", [[1, 2], -np.ones(80), np.full(80, np.nan), np.ones((80, 2))])
def test_invalid_sample_weight_is_rejected(table, weights):
    with pytest.raises(ValueError, match="sample_weight"):
        HellingerRegressor().fit(table[["x"]], table.y, weights)


def test_a_grid_search_finds_the_degree_despite_outliers():
    rng = np.random.default_rng(0)
    x = rng.uniform(-2, 2, (150, 1))
    y = x[:, 0] ** 2 + rng.normal(0, 0.2, 150) + 20 * (rng.random(150) < 0.2)
    search = GridSearchCV(
        make_pipeline(PolynomialFeatures(), HellingerRegressor()),
        {"polynomialfeatures__degree": [1, 2], "hellingerregressor__bandwidth": [None, 0.1]},
        scoring="neg_median_absolute_error",
    ).fit(x, y)
    assert search.best_params_["polynomialfeatures__degree"] == 2
    assert search.predict([[1.5]]) == pytest.approx(2.25, abs=0.1)
