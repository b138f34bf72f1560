"""Seeded work in chunks, on this machine's cores or on any executor."""

from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from contextlib import ExitStack

import numpy as np
from tqdm import tqdm

from hellingerpm.numerics.blocks import acquire_cores
from hellingerpm.numerics.broadcast import broadcast_function
from hellingerpm.numerics.interrupts import record_interrupts

type Seed = (
    int
    | Sequence[int]
    | np.ndarray
    | np.random.SeedSequence
    | np.random.Generator
    | np.random.BitGenerator
    | np.random.RandomState
    | None
)


def split_into_chunks(total: int, max_size: int) -> list[int]:
    """Return chunk sizes of at most `max_size` that add up to `total`."""
    full_count, remainder = divmod(total, max_size)
    return [max_size] * full_count + [remainder] * (remainder > 0)


def run_chunks[T](
    function: Callable[[np.random.Generator, int], T],
    sizes: Sequence[int],
    *,
    random_seed: Seed,
    executor: Executor | None,
    progressbar: bool,
    label: str,
) -> list[T]:
    """Return ``function(rng, size)`` for each size, in order.

    Each chunk has its own generator, so the results do not depend on the executor.
    """
    tasks = list(zip(np.random.default_rng(random_seed).spawn(len(sizes)), sizes))
    with ExitStack() as stack:
        if executor is None:
            executor = ThreadPoolExecutor(stack.enter_context(acquire_cores()))
            stack.callback(executor.shutdown, wait=False)
        return run_tasks(function, tasks, executor, progressbar, label, sizes)


def run_tasks[T](
    function: Callable[..., T],
    tasks: Iterable[tuple],
    executor: Executor,
    progressbar: bool,
    label: str = "study",
    sizes: Sequence[int] | None = None,
) -> list[T]:
    """Return ``function(*task)`` for each task, in order. Their `sizes` are by default 1.

    Bind large data to `function`, which each worker receives once. A progress bar appears after a
    second. An error or an interrupt cancels the tasks that have not started.
    """
    futures: list[Future[T]] = []
    results = []
    try:
        with (
            record_interrupts() as raise_if_interrupted,
            broadcast_function(function, executor) as submit_arguments,
        ):
            for task in tasks:
                raise_if_interrupted()
                futures.append(executor.submit(*submit_arguments, *task))
            sizes = sizes or [1] * len(futures)
            with tqdm(
                desc=label, total=sum(sizes), leave=False, delay=1.0, disable=not progressbar
            ) as progress_bar:
                for future, size in zip(futures, sizes):
                    results.append(future.result())
                    progress_bar.update(size)
                    raise_if_interrupted()
    finally:
        for future in futures:
            future.cancel()
    return results
