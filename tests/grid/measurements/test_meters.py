"""Validation of measurement tables."""

import numpy as np
import polars as pl
import pytest
from support.grid import to_column_dict

from hellingerpm.grid import estimate, from_branches

pytestmark = pytest.mark.containers


@pytest.mark.parametrize(
    ("row", "column", "value", "message"),
    [
        (5, "std_dev", 0.0, "Meters 5 need a positive"),
        (5, "std_dev", -1.0, "Meters 5 need a positive"),
        (5, "std_dev", np.nan, "Meters 5 need a positive"),
        (5, "element", 77, "Meters 5 are on a bus .* 77"),
        (40, "element", 77, "Meters 40 are on a branch .* 77"),
        (40, "side", "hv", "Meters 40 need a side"),
        (40, "element_type", "cable", "Meters 40 need an element_type"),
        (40, "measurement_type", "v", "Meters 40 measure voltage"),
        (5, "measurement_type", "s", "Meters 5 need a measurement_type"),
    ],
)
def test_error_names_invalid_meter(small_case, row, column, value, message):
    meters = small_case.simulate_meters().astype(object)
    meters.loc[row, column] = value
    with pytest.raises(ValueError, match=message):
        estimate(small_case.network, meters)


def test_error_names_non_numeric_cell(small_case):
    meters = small_case.simulate_meters().astype(object)
    meters.loc[5, "value"] = "1,5"
    with pytest.raises(TypeError, match="'value'.* row 5"):
        estimate(small_case.network, meters)


@pytest.mark.parametrize(
    "convert",
    [
        to_column_dict,
        lambda table: pl.DataFrame(to_column_dict(table)),
        lambda table: table.to_dict("records"),
        lambda table: table.to_xarray(),
        lambda table: table.convert_dtypes(),
        lambda table: table.astype("category"),
        lambda table: table.set_axis(table.index // 3),
        lambda table: table.set_index(["element_type", table.index], drop=False),
        lambda table: table.rename(columns=lambda name: f" {name.title()}"),
        lambda table: table.astype({"element": str}),
    ],
)
def test_accepts_each_table_type(small_case, convert):
    meters = small_case.simulate_meters(bad_fraction=0.05)
    fit = estimate(small_case.network, convert(meters))
    assert fit.params.equals(estimate(small_case.network, meters).params)
    assert (fit.meters["verdict"] == "bad").tolist() == fit.meters["bad"].tolist()
    np.testing.assert_allclose(fit.predict(convert(meters))["mean"], fit.fitted)


def test_missing_values_are_dropped_with_one_warning(small_case):
    meters = small_case.simulate_meters()
    meters.loc[[3, 50], "value"] = np.nan
    with pytest.warns(UserWarning, match="Dropped 2 of") as caught:
        fit = estimate(small_case.network, meters)
    assert len(caught) == 1
    assert fit.weights["obs"].values.tolist() == meters.index.drop([3, 50]).tolist()


def test_error_names_the_bad_cell_of_a_text_column(small_case):
    meters = small_case.simulate_meters().astype({"value": str})
    meters.loc[5, "value"] = "1,5"
    with pytest.raises(TypeError, match="'1,5' in row 5"):
        estimate(small_case.network, meters)
    branches = small_case.branches.astype({"x": str})
    branches.loc[7, "x"] = "n/a"
    with pytest.raises(TypeError, match="'x'.*'n/a' in row 7"):
        from_branches(branches)
