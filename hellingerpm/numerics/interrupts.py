"""Reliable delivery of KeyboardInterrupt."""

import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from threading import current_thread, main_thread


@contextmanager
def record_interrupts() -> Iterator[Callable[[], None]]:
    """Yield a function that raises KeyboardInterrupt if SIGINT arrived in this context.

    The context also raises it on exit. Python drops an interrupt that arrives while the garbage
    collector runs a finalizer, and Numba turns one that arrives in a kernel into a SystemError.
    """
    interrupted = False

    def handle_interrupt(*_: object) -> None:
        nonlocal interrupted
        interrupted = True
        raise KeyboardInterrupt

    def raise_if_interrupted() -> None:
        if interrupted:
            raise KeyboardInterrupt

    # Only the main thread receives signals, and a custom handler is not replaced.
    has_default_handler = signal.getsignal(signal.SIGINT) is signal.default_int_handler
    if current_thread() is not main_thread() or not has_default_handler:
        yield raise_if_interrupted
        return
    try:
        signal.signal(signal.SIGINT, handle_interrupt)
        yield raise_if_interrupted
    finally:
        signal.signal(signal.SIGINT, signal.default_int_handler)
        if interrupted and not isinstance(sys.exception(), KeyboardInterrupt):
            raise KeyboardInterrupt from None
