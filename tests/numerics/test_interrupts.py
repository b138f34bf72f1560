"""Interrupts cancel pending chunks. Futures run lazily, so no test depends on thread timing."""

import signal
from concurrent.futures import Executor, Future, ThreadPoolExecutor

import numpy as np
import pytest

import hellingerpm as hpm
from hellingerpm.inference.bootstrap import compute_chunk_size
from hellingerpm.numerics.interrupts import record_interrupts
from hellingerpm.robust.irls import S_ESTIMATOR_CONFIG, run_irls


class LazyFuture(Future):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def result(self):
        self.set_running_or_notify_cancel()
        return self.function()


class LazyExecutor(Executor):
    def __init__(self):
        self.futures = []

    def submit(self, function, *arguments):
        self.futures.append(LazyFuture(lambda: function(*arguments)))
        return self.futures[-1]


class InterruptingFinalizer:
    def __del__(self):
        signal.raise_signal(signal.SIGINT)


@pytest.fixture(scope="module")
def fit():
    return hpm.Model.from_sample(np.random.default_rng(0).normal(size=50)).fit("mle")


@pytest.fixture(autouse=True)
def default_sigint_handler():
    # A shell that runs the tests in the background has them ignore interrupts.
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, previous)


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize(
    "interrupt", [lambda: signal.raise_signal(signal.SIGINT), InterruptingFinalizer]
)
def test_interrupt_stops_a_bootstrap_within_a_chunk(fit, interrupt):
    calls, executor = [], LazyExecutor()

    def compute_statistic(resample):
        calls.append(1)
        if len(calls) == 20:
            interrupt()
        return 0.0

    with pytest.raises(KeyboardInterrupt):
        fit.bootstrap(10_000, statistic=compute_statistic, bca=False, executor=executor)
    assert len(calls) <= 1 + compute_chunk_size(fit.solution.counts)
    assert all(future.running() or future.cancelled() for future in executor.futures)
    assert executor.futures[-1].cancelled()
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


def test_a_custom_handler_is_not_replaced(fit):
    received_signals = []
    signal.signal(signal.SIGINT, lambda *_: received_signals.append(1))
    fit.bootstrap(
        5, statistic=lambda _: signal.raise_signal(signal.SIGINT) or 0.0, executor=LazyExecutor()
    )
    assert len(received_signals) >= 5


def test_a_bootstrap_runs_outside_the_main_thread(fit):
    with ThreadPoolExecutor(1) as pool:
        tree = pool.submit(fit.bootstrap, 50, random_seed=1).result()
    assert tree.posterior.equals(fit.bootstrap(50, random_seed=1).posterior)


def test_interrupt_inside_a_kernel_raises_keyboard_interrupt():
    columns, y = np.ones((1, 100_000)), np.random.default_rng(0).normal(size=100_000)
    arguments = columns, y, np.ones(y.size), np.zeros((1, 1)), 1.0, S_ESTIMATOR_CONFIG
    run_irls(*arguments, 1)
    previous = signal.signal(signal.SIGVTALRM, lambda *_: signal.raise_signal(signal.SIGINT))
    try:
        with pytest.raises(KeyboardInterrupt), record_interrupts():
            signal.setitimer(signal.ITIMER_VIRTUAL, 0.02)
            while True:
                run_irls(*arguments, 100, 0.0)
    finally:
        signal.signal(signal.SIGVTALRM, previous)
