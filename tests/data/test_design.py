"""Standardization of the design matrix."""

import pickle

import numpy as np
import pytest

from hellingerpm.data.design import CollinearityError, standardize_design


@pytest.mark.parametrize(
    ("loadings", "expected", "message"),
    [((1, 2), ["a", "b"], "is collinear with 'a', 'b'"), ((0, 0), [], "is zero in every row")],
)
def test_collinearity_error_names_the_columns_and_survives_pickling(loadings, expected, message):
    X = np.random.default_rng(0).normal(size=(30, 2))
    with pytest.raises(CollinearityError, match=message) as caught:
        standardize_design(np.c_[X, X @ loadings], ["a", "b", "c"])
    restored = pickle.loads(pickle.dumps(caught.value))
    assert (restored.column, restored.collinear_with) == ("c", expected)
    assert str(restored) == str(caught.value)
