"""PyTensor's private names. `tests/internals/test_pytensor_api.py` checks each assumption."""

from typing import Any


def get_numba_dispatcher(function: Any) -> Any:
    """Return the Numba dispatcher of a function compiled in ``"NUMBA"`` mode.

    It takes the inputs as arrays, without validation, and returns a tuple of the outputs. Unlike
    the PyTensor function, it has no storage of its own, so threads can share it.
    """
    return function.vm.jit_fn
