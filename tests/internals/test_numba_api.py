"""The assumptions that `enable_disk_cache` makes about Numba's private cache classes."""

import numba
from numba.core import caching

from hellingerpm.internals.numba_api import enable_disk_cache


def increment(value):
    return value + 1


def make_dispatcher(directory, function=increment):
    dispatcher = numba.njit(function)
    enable_disk_cache(dispatcher, directory)
    return dispatcher


def test_the_overridden_private_attributes_exist():
    assert caching._CacheLocator.__abstractmethods__ <= {
        "get_cache_path",
        "get_source_stamp",
        "get_disambiguator",
        "from_function",
    }
    assert caching.CompileResultCacheImpl._locator_classes
    assert caching.FunctionCache._impl_class is caching.CompileResultCacheImpl
    assert isinstance(numba.njit(increment)._cache, caching.NullCache)


def test_a_second_dispatcher_loads_from_the_directory(tmp_path):
    directory = tmp_path / "missing" / "kernels"
    first, second = make_dispatcher(directory), make_dispatcher(directory)
    assert first(1) == second(1) == 2
    assert {path.suffix for path in directory.iterdir()} == {".nbi", ".nbc"}
    assert (first.stats.cache_hits.total(), second.stats.cache_hits.total()) == (0, 1)


def test_the_directory_name_is_the_source_stamp(tmp_path):
    make_dispatcher(tmp_path / "old")(1)
    dispatcher = make_dispatcher((tmp_path / "old").rename(tmp_path / "new"))
    assert dispatcher(1) == 2
    assert not dispatcher.stats.cache_hits


def test_functions_with_the_same_name_have_separate_entries(tmp_path):
    functions = (
        lambda value: value + 1,
        lambda value: value + 2,
    )
    assert [make_dispatcher(tmp_path, function)(1) for function in functions] == [2, 3]
    assert len(list(tmp_path.glob("*.nbi"))) == 2


def test_an_unwritable_directory_disables_the_cache(tmp_path):
    (tmp_path / "file").touch()
    dispatcher = make_dispatcher(tmp_path / "file" / "kernels")
    assert dispatcher(1) == 2
    assert dispatcher.stats.cache_path is None


def test_other_functions_keep_the_default_cache_location(tmp_path):
    make_dispatcher(tmp_path)
    assert numba.njit(increment, cache=True).stats.cache_path != str(tmp_path)
