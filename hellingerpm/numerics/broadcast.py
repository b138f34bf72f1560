"""Transfer of a function and its bound data to an executor's workers, once for each worker."""

import pickle
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import Executor, ProcessPoolExecutor
from contextlib import contextmanager
from functools import lru_cache
from operator import call
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import cloudpickle


@contextmanager
def broadcast_function(function: Callable[..., Any], executor: Executor) -> Iterator[tuple]:
    """Yield the leading arguments of ``executor.submit`` that call `function` on a worker.

    For Dask and for a process pool they hold only a reference to it. Threads share its memory.
    """
    distributed = sys.modules.get("distributed.cfexecutor")
    if distributed is not None and isinstance(executor, distributed.ClientExecutor):
        (future,) = executor._client.scatter([function], broadcast=True, hash=False)
        try:
            yield call, future
        finally:
            future.release()
    elif isinstance(executor, ProcessPoolExecutor):
        with TemporaryDirectory(prefix="hellingerpm-", ignore_cleanup_errors=True) as directory:
            path = Path(directory, "function.pickle")
            path.write_bytes(cloudpickle.dumps(function))
            yield _call_stored_function, path
    else:
        yield (function,)


def _call_stored_function(path: Path, *arguments: Any) -> Any:
    return _load_function(path)(*arguments)


@lru_cache(maxsize=1)
def _load_function(path: Path) -> Callable[..., Any]:
    return pickle.loads(path.read_bytes())
