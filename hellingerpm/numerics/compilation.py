"""Compilation of PyTensor graphs and Numba loops into kernels that release the GIL."""

import sys
from collections.abc import Callable, Sequence
from threading import RLock
from typing import Any

import numba
import numpy as np
import pytensor
from numba.core import event
from numba.extending import is_jitted
from pytensor.graph import rewrite_graph, vectorize_graph
from pytensor.tensor import TensorVariable

from hellingerpm.internals.numba_api import enable_disk_cache
from hellingerpm.internals.pytensor_api import get_numba_dispatcher
from hellingerpm.numerics.disk_cache import get_kernel_directory

type Array = np.ndarray[Any, np.dtype[Any]]
type Kernel = Callable[..., Sequence[Array]]

_BUILD_LOCK = RLock()


def jit(function: Callable[..., Any]) -> Callable[..., Any]:
    """Compile a function with Numba on first use, and cache it on disk."""
    # These fastmath flags let sums vectorize, and keep the handling of NaN and infinity. Inlining
    # makes a kernel round the same way whether it was just compiled or read from the cache.
    dispatcher = numba.njit(
        function,
        nogil=True,
        forceinline=True,
        error_model="numpy",
        fastmath={"reassoc", "contract", "arcp", "nsz"},
    )
    if is_jitted(dispatcher):
        enable_disk_cache(dispatcher, get_kernel_directory(function.__module__))
    return dispatcher


def as_kernel_input(values: Any) -> Array:
    """Return `values` in the one memory layout that the kernels are compiled for."""
    array = np.asarray(values, dtype=np.float64, order="C")
    return array if array.flags.writeable else array.copy()


def remove_parameter_checks(graph: TensorVariable) -> TensorVariable:
    """Drop PyMC's parameter checks, so that an invalid trial step gives NaN and no exception."""
    return rewrite_graph(
        graph, include=("canonicalize", "stabilize", "local_remove_check_parameter")
    )


def build_function(
    inputs: Sequence[TensorVariable], outputs: Sequence[TensorVariable], mode: str
) -> Any:
    """Return a PyTensor function. The lock protects the stateful graph rewriters."""
    with _BUILD_LOCK:
        return pytensor.function(inputs, list(outputs), mode=mode, on_unused_input="ignore")


def compile_kernel(inputs: Sequence[TensorVariable], outputs: Sequence[TensorVariable]) -> Kernel:
    """Compile a graph to a function of arrays, each converted by `as_kernel_input`."""
    kernel = get_numba_dispatcher(build_function(inputs, outputs, "NUMBA"))
    kernel.targetoptions["nogil"] = True
    return kernel


def compile_elementwise(
    batched: dict[TensorVariable, TensorVariable], outputs: Sequence[TensorVariable]
) -> Kernel:
    """Compile a graph of scalars to run over arrays; `batched` maps each scalar to its array."""
    return compile_kernel(list(batched.values()), vectorize_graph(list(outputs), batched))


class _FirstCompileNotice(event.Listener):
    """Prints one notice when a kernel of this package misses Numba's disk cache."""

    is_shown = False

    def on_start(self, compilation: event.Event) -> None:
        module = compilation.data["dispatcher"].py_func.__module__ or ""
        if module.startswith("hellingerpm") and not self.is_shown:
            self.is_shown = True
            print("hellingerpm: compiling kernels; later runs reuse them.", file=sys.stderr)

    def on_end(self, compilation: event.Event) -> None:
        pass


event.register("numba:compile", _FirstCompileNotice())
