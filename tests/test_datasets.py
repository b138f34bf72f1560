"""The bundled data sets."""

import re

import pandas as pd
import pytest

import hellingerpm as hpm


@pytest.mark.parametrize("name", hpm.datasets.SOURCES)
def test_bundled_data_are_complete_and_credited(name):
    frame = hpm.load_data(name)
    assert isinstance(frame, pd.DataFrame) and len(frame) >= 20 and frame.notna().all(axis=None)
    assert re.search(r"\((19|20)\d\d\)", frame.attrs["source"])
