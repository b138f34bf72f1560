"""The choice of executor for a study's fits."""

from collections.abc import Iterator
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import contextmanager, nullcontext

from hellingerpm.numerics.blocks import acquire_cores
from hellingerpm.robustness.estimators import EstimatorSet

# Smaller fits hold the GIL for most of their run time, so threads slow them down.
_MIN_THREADED_ROW_COUNT = 5000


@contextmanager
def open_executor(
    executor: Executor | None, estimator_set: EstimatorSet, row_count: int
) -> Iterator[Executor]:
    """Yield `executor`, or if it is None a thread pool sized for fits of `row_count` rows."""
    if executor is not None:
        yield executor
        return
    uses_subset_search = any(
        estimator.method in ("lms", "lts") for estimator in estimator_set.estimators
    )
    with (
        acquire_cores()
        if uses_subset_search or row_count >= _MIN_THREADED_ROW_COUNT
        else nullcontext(1) as thread_count
    ):
        thread_pool = ThreadPoolExecutor(thread_count)
        try:
            yield thread_pool
        finally:
            thread_pool.shutdown(wait=False, cancel_futures=True)
