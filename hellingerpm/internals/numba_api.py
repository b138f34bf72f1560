"""Numba's private cache classes. `tests/internals/test_numba_api.py` checks each assumption.

Numba's public cache is keyed on the file that defines a function, so a kernel keeps its old code
when a callee in another file changes. Its only public setting for the location is process-wide.
"""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from numba.core import caching


def enable_disk_cache(dispatcher: Any, directory: Path) -> None:
    """Cache a jitted function in `directory`, whose name must identify the function's source.

    The function stays uncached if the directory is not writable.
    """

    class Locator(caching._CacheLocator):
        def get_cache_path(self) -> str:
            return str(directory)

        def get_source_stamp(self) -> str:
            return directory.name

        def get_disambiguator(self) -> str:
            return str(dispatcher.py_func.__code__.co_firstlineno)

        @classmethod
        def from_function(cls, py_func: Callable[..., Any], py_file: str) -> Locator:
            return cls()

    class CacheImplementation(caching.CompileResultCacheImpl):
        _locator_classes = [Locator]

    class Cache(caching.FunctionCache):
        _impl_class = CacheImplementation

    try:
        Locator().ensure_cache_path()
    except OSError:
        return
    dispatcher._cache = Cache(dispatcher.py_func)
