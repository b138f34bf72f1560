"""The forms that `cluster` and `hac_lags` take, and their error messages."""

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from numpy.testing import assert_allclose

import hellingerpm as hpm

RNG = np.random.default_rng(0)
TABLE = pd.DataFrame(
    {
        "firm": np.repeat(list("abcdefgh"), 5),
        "year": np.tile(np.arange(5), 8),
        "x": RNG.normal(size=40),
        "y": RNG.normal(size=40),
    }
)


def compute_errors(data=TABLE, **keywords):
    return hpm.Model("y ~ x", data, **keywords).fit("mle").se.coef.values


@pytest.mark.parametrize(
    "cluster",
    [
        ["firm"],
        TABLE.firm.tolist(),
        TABLE.firm.to_numpy(),
        TABLE.firm[::-1],
        TABLE.firm.astype(pd.CategoricalDtype(list("zhgfedcba"))),
        TABLE[["firm"]],
        2**60 + np.arange(40) // 5,
        pd.to_datetime(np.arange(40) // 5, unit="D"),
    ],
)
def test_forms_of_one_variable(cluster):
    assert_allclose(compute_errors(cluster=cluster), compute_errors(cluster="firm"))


def test_forms_of_two_variables():
    expected, pair = compute_errors(cluster=["firm", "year"]), TABLE[["firm", "year"]]
    for cluster in (("year", "firm"), pair, pair.to_numpy(), ["firm", TABLE.year.to_numpy()]):
        assert_allclose(compute_errors(cluster=cluster), expected)
    indexed = TABLE.set_index(["firm", "year"])
    for data in (indexed, xr.Dataset.from_dataframe(indexed)):
        assert_allclose(compute_errors(data, cluster=["firm", "year"]), expected)


def test_rows_with_a_missing_label_are_dropped():
    data = TABLE.assign(firm=TABLE.firm.mask(TABLE.index < 6))
    with pytest.warns(UserWarning, match="Dropped 6 of 40 rows with missing values in 'cluster'"):
        model = hpm.Model("y ~ x", data, cluster="firm")
    assert model.specification.dependence.cluster_counts == [7]
    assert_allclose(model.fit("mle").se.coef, compute_errors(TABLE[6:], cluster="firm"))
    assert model.fit().predict({"x": [1.0]})["mean"].size == 1


@pytest.mark.parametrize(
    ("keywords", "error", "message"),
    [
        ({"cluster": "store"}, ValueError, "names the column 'store'"),
        ({"cluster": np.arange(39)}, ValueError, "each of 40 rows"),
        ({"cluster": ["firm", "year", "x"]}, ValueError, "one or two column names"),
        ({"cluster": TABLE}, ValueError, "one or two variables; got 4"),
        ({"cluster": True}, ValueError, "one or two column names"),
        ({"cluster": np.zeros(40)}, ValueError, "at least 2 clusters"),
        ({"cluster": "firm", "hac_lags": 2}, ValueError, "not both"),
        ({"hac_lags": 1.5}, TypeError, "must be an integer"),
        ({"hac_lags": -1}, ValueError, "between 0 and half"),
        ({"hac_lags": 21}, ValueError, "between 0 and half"),
        ({"hac_lags": 2, "freq_weights": np.full(40, 2)}, ValueError, "takes no freq_weights"),
    ],
)
def test_invalid_input(keywords, error, message):
    with pytest.raises(error, match=message):
        hpm.Model("y ~ x", TABLE, **keywords)


def test_unsupported_combinations():
    with pytest.raises(TypeError, match="only with a formula"):
        hpm.Model.from_sample(TABLE.y, cluster="firm")
    with pytest.raises(ValueError, match="neither cluster nor hac_lags"):
        hpm.Model("y ~ x + (1 | firm)", TABLE, cluster="year")
