import numpy as np
import pandas as pd
import pytest


@pytest.fixture(scope="module")
def data():
    """A table with a normal, a count and a binary response of the same predictors."""
    rng, row_count = np.random.default_rng(14), 180
    table = pd.DataFrame(
        {
            "x": rng.normal(size=row_count),
            "z": rng.lognormal(0, 0.5, row_count),
            "g": np.resize(list("abc"), row_count),
        }
    )
    predictor = 0.3 + (0.5 + 0.3 * (table.g == "b")) * table.x + 0.4 * (table.g == "c")
    return table.assign(
        y=predictor + np.log(table.z) + rng.normal(size=row_count),
        count=rng.poisson(np.exp(predictor)),
        event=rng.binomial(1, 1 / (1 + np.exp(-predictor))),
    )
