"""Parallel evaluation over blocks of rows.

The block size bounds memory use and keeps temporary arrays in the CPU cache.
"""

import os
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache
from threading import Lock

import numpy as np
from threadpoolctl import ThreadpoolController

BLOCK_ROW_COUNT = 32_768
# An inexpensive function is slower on threads than serially below this block count.
_MIN_LIGHT_BLOCK_COUNT = 16
_CORES_LOCK = Lock()


def requires_blocks(row_count: int) -> bool:
    """Return whether `row_count` is large enough to split into blocks."""
    return row_count > 2 * BLOCK_ROW_COUNT


@cache
def _get_threadpool_controller() -> ThreadpoolController:
    return ThreadpoolController()


@cache
def _get_thread_pool(process_id: int, thread_count: int) -> ThreadPoolExecutor:
    """Return a persistent thread pool for each `process_id`: threads do not survive a fork."""
    return ThreadPoolExecutor(thread_count)


@contextmanager
def acquire_cores() -> Iterator[int]:
    """Lock the cores and yield their count, or yield 1 if the lock is already held."""
    if not _CORES_LOCK.acquire(blocking=False):
        yield 1
        return
    try:
        # BLAS threads would oversubscribe the cores.
        with _get_threadpool_controller().limit(limits=1, user_api="blas"):
            yield os.cpu_count() or 1
    finally:
        _CORES_LOCK.release()


def map_blocks[T](function: Callable[[slice], T], row_count: int, light: bool = False) -> list[T]:
    """Return `function(block)` for each slice of rows, with floating-point warnings disabled.

    Set `light` for an inexpensive function, which runs serially unless there are many blocks.
    """

    def evaluate_block(block: slice) -> T:
        with np.errstate(all="ignore"):
            return function(block)

    if not requires_blocks(row_count):
        return [evaluate_block(slice(0, row_count))]
    blocks = [
        slice(start, min(start + BLOCK_ROW_COUNT, row_count))
        for start in range(0, row_count, BLOCK_ROW_COUNT)
    ]
    if light and len(blocks) < _MIN_LIGHT_BLOCK_COUNT:
        return list(map(evaluate_block, blocks))
    with acquire_cores() as thread_count:
        map_function = map if thread_count == 1 else _get_thread_pool(os.getpid(), thread_count).map
        return list(map_function(evaluate_block, blocks))


def sum_block_results(block_results: list[tuple]) -> tuple:
    """Return the elementwise sum of the blocks' result tuples."""
    return tuple(sum(field[1:], field[0]) for field in zip(*block_results))
