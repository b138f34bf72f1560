"""Observability analysis."""

import numpy as np
import pandas as pd
import pytest

from hellingerpm.grid import estimate, from_branches, simulate


@pytest.mark.containers
@pytest.mark.parametrize("model", ["ac", "dc"])
def test_error_names_unobservable_buses(model):
    chain = pd.DataFrame(
        {"from_bus": list("abcd"), "to_bus": list("bcde"), "x": [1e-4, 0.1, 1, 0.1]}
    )
    network = from_branches(chain, reference="a")
    meters = simulate(network, np.zeros(5), np.ones(5), random_seed=0)
    across = meters["element"].isin([2, "c", "d"]) & (meters["measurement_type"] == "p")
    with pytest.raises(ValueError, match=r"not observable.* buses d, e\."):
        estimate(network, meters[~across], model=model)
