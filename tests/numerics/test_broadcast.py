"""An executor's workers receive the bound data once."""

from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from operator import getitem

import pytest

from hellingerpm.numerics.parallel import run_tasks


class CountedPayload:
    """Deserializes as a list, and counts how often it is serialized."""

    serialization_count = 0

    def __reduce__(self):
        self.serialization_count += 1
        return list, (range(100, 140),)


@pytest.fixture(params=["processes", "dask"])
def executor(request):
    if request.param == "processes":
        with ProcessPoolExecutor(1, get_context("spawn")) as pool:
            yield pool
    else:
        yield request.getfixturevalue("dask_client").get_executor()


def test_function_is_serialized_once(executor):
    payload = CountedPayload()
    results = run_tasks(partial(getitem, payload), [(k,) for k in range(40)], executor, False)
    assert results == list(range(100, 140))
    assert payload.serialization_count == 1
