"""Kernels that take a parameter by batch entry, applied to a parameter that varies by row."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from hellingerpm.numerics.compilation import Array, Kernel, as_kernel_input


def allow_row_parameter(kernel: Kernel, argument_index: int) -> Kernel:
    """Let an elementwise kernel's argument of shape (batch, 1) also have shape (batch, rows).

    Each row then becomes one batch entry, so that no second kernel has to be compiled.
    """

    def call_kernel(*arguments: Any) -> Sequence[Array]:
        if arguments[argument_index].shape[1] == 1:
            return kernel(*arguments)
        shape = np.broadcast_shapes(*map(np.shape, arguments))
        flattened = (
            as_kernel_input(np.broadcast_to(argument, shape)).reshape(-1, 1)
            if isinstance(argument, np.ndarray)
            else argument
            for argument in arguments
        )
        return [output.reshape(shape) for output in kernel(*flattened)]

    return call_kernel
