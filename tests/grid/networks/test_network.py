"""Networks from branch tables."""

import numpy as np
import pandas as pd
import polars as pl
import pytest
from support.grid import to_column_dict

from hellingerpm.grid import estimate, from_branches, simulate

pytestmark = pytest.mark.containers


def test_accepts_tables_without_an_index(small_case):
    buses = pl.DataFrame(to_column_dict(small_case.buses.reset_index(names="bus")[::-1]))
    network = from_branches(to_column_dict(small_case.branches), buses, reference=0, base_mva=100)
    fit, baseline = (
        estimate(network, small_case.simulate_meters()),
        estimate(small_case.network, small_case.simulate_meters()),
    )
    np.testing.assert_allclose(
        fit.params["va_degree"][::-1], baseline.params["va_degree"], atol=1e-7
    )


def test_accepts_blank_cells_and_rows(small_case):
    blanks = small_case.branches.replace({"ratio": 1.0, "shift_degree": 0.0}, np.nan).reindex(
        range(15)
    )
    network = from_branches(blanks, small_case.buses, reference=0, base_mva=100)
    meters = small_case.simulate_meters()
    assert estimate(network, meters).params.equals(estimate(small_case.network, meters).params)


@pytest.mark.parametrize(("column", "other"), [("r", "R (pu)"), ("ratio", "TAP"), ("b", "b_pu")])
def test_column_alias_is_rejected(small_case, column, other):
    with pytest.raises(ValueError, match=f"Give it as '{column}'"):
        from_branches(small_case.branches.rename(columns={column: other}))


@pytest.mark.parametrize(
    ("label", "variant"),
    [("Oslo", "Oslo "), ("Oslo", "\u00a0Oslo"), ("Oslo", "\ufeffOslo"), ("Mo i Rana", "Mo  i Rana"),
     ("Åre", "A\u030are"), (7, "7 ")],
)  # fmt: skip
def test_spellings_of_a_label_name_one_bus(label, variant):
    branches = {"from_bus": [label, "B", "C"], "to_bus": ["B", "C", variant], "x": 0.1}
    network = from_branches(branches, reference=variant)
    assert set(network.buses) == {label, "B", "C"}
    angles = pd.Series([0.0, 1.0, 2.0], [label, "B", "C"])
    meters = simulate(network, angles)
    elements = [
        variant if element == label and kind == "bus" else element
        for kind, element in zip(meters["element_type"], meters["element"])
    ]
    fit = estimate(network, meters.assign(value=meters["true_value"], element=elements), model="dc")
    np.testing.assert_allclose(fit.params["va_degree"], angles[network.buses], atol=1e-8)
    assert len(from_branches(branches, {"bus": [label, "B", "C"]}).buses) == 3
    with pytest.raises(ValueError, match="buses repeats the labels"):
        from_branches(branches, {"bus": [label, variant, "B", "C"]})


def test_labels_that_differ_in_case_need_a_bus_table():
    branches = {"from_bus": ["Oslo", "B"], "to_bus": ["B", "oslo"], "x": 0.1}
    with pytest.raises(ValueError, match="Oslo, oslo differ only in case"):
        from_branches(branches)
    assert len(from_branches(branches, {"bus": ["Oslo", "oslo", "B"]}).buses) == 3


def test_blank_label_is_missing():
    with pytest.raises(ValueError, match="Branches 1 end at a missing"):
        from_branches({"from_bus": ["A", "B"], "to_bus": ["B", " "], "x": 0.1})
