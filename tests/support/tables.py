"""A small table with a column of each type."""

import numpy as np
import pandas as pd


def make_table():
    """Return y = 1 + 2x + 3(g = b) + noise, with outliers in rows 0 to 3."""
    rng, size = np.random.default_rng(6), 80
    frame = pd.DataFrame(
        {
            "x": rng.normal(size=size).round(3),
            "z": rng.uniform(1, 3, size).round(3),
            "k": rng.integers(3, size=size),
            "g": rng.choice(["b", "a", "c"], size),
            "date": pd.date_range("2020-01-01", periods=size, freq="7D"),
        }
    )
    noise = rng.normal(0, 0.5, size) + 30 * (frame.index < 4)
    return frame.assign(y=(1 + 2 * frame.x + 3 * (frame.g == "b") + noise).round(3))
