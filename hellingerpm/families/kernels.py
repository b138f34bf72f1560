"""The compiled and interpreted functions of a family's graphs, each built on first use."""

from collections.abc import Sequence
from functools import cached_property
from threading import Lock
from typing import Any

import pymc as pm
import pytensor.tensor as pt
from pymc.distributions.moments.means import mean as distribution_mean
from pymc.exceptions import UndefinedMomentException
from pytensor.graph import clone_replace, vectorize_graph
from pytensor.graph.traversal import applys_between
from pytensor.tensor import TensorVariable
from pytensor.tensor.basic import ARange

from hellingerpm.families.tabulated_cdf import sum_log_cdf
from hellingerpm.numerics.compilation import (
    Array,
    Kernel,
    build_function,
    compile_elementwise,
    remove_parameter_checks,
)
from hellingerpm.numerics.row_kernels import allow_row_parameter


class FamilyKernels:
    """Array functions of a `Family`. Each takes a response or a probability, then a point."""

    def __init__(self, family: Any) -> None:
        self.family = family
        symbol_count = 2 + len(family.nuisance) + (family.known_parameter is not None)
        self.symbols = [pt.dscalar() for _ in range(symbol_count)]

    def make_batched_inputs(self) -> dict[TensorVariable, TensorVariable]:
        """Map each scalar symbol to the array variable that replaces it in a kernel."""
        arrays = [pt.dmatrix(), pt.dmatrix(), *(pt.dcol() for _ in self.family.nuisance), pt.drow()]
        return dict(zip(self.symbols, arrays))

    def _allow_row_dispersion(self, kernel: Kernel) -> Kernel:
        """Let the first nuisance coordinate have shape (batch, rows), as with unequal variances."""
        if not self.family.nuisance or self.family.known_parameter is not None:
            return kernel
        return allow_row_parameter(kernel, -len(self.family.nuisance))

    def _compile(self, outputs: Sequence[TensorVariable]) -> Kernel:
        return self._allow_row_dispersion(compile_elementwise(self.make_batched_inputs(), outputs))

    def _interpret(self, inputs: Any, outputs: Sequence[TensorVariable]) -> Kernel:
        return self._allow_row_dispersion(_build_interpreted_function(list(inputs), outputs))

    @cached_property
    def density(self) -> Kernel:
        """The log density and its derivative with respect to each coordinate."""
        logp = remove_parameter_checks(self.family.logp(*self.symbols))
        scores = pt.grad(logp, self.symbols[1 : 2 + len(self.family.nuisance)])
        return self._compile([logp, *scores])

    @cached_property
    def quantile_residual(self) -> Kernel:
        """The family's `exact_quantile_residual`."""
        residual = self.family.exact_quantile_residual(*self.symbols)
        return self._compile([residual])

    @cached_property
    def log_cdf(self) -> Kernel | None:
        """The log CDF, or None if the distribution defines none."""
        family = self.family
        try:
            log_cdf = family.build_log_cdf(*self.symbols)
        except NotImplementedError:
            return None
        if family.known_parameter == "n" and any(
            isinstance(node.op, ARange) for node in applys_between([], [log_cdf])
        ):
            return lambda y, *point: [sum_log_cdf(family.compute_logp_and_scores, y, point)]
        return self._compile([remove_parameter_checks(log_cdf)])

    @cached_property
    def quantile(self) -> Kernel | None:
        """The inverse CDF, or None if the distribution defines none."""
        if self.family.log_cdf is not None:
            return None
        try:
            quantile = pm.icdf(self.family.dist(*self.symbols[1:]), self.symbols[0])
        except NotImplementedError:
            return None
        batched = self.make_batched_inputs()
        return self._interpret(
            batched.values(), vectorize_graph([remove_parameter_checks(quantile)], batched)
        )

    @cached_property
    def mean(self) -> Kernel | None:
        """The expected response at a point, or None if PyMC defines none."""
        point = list(self.make_batched_inputs().values())[1:]
        try:
            mean = distribution_mean(self.family.dist(*_broadcast_point(point)))
        except NotImplementedError, UndefinedMomentException:
            return None
        return self._interpret(point, [remove_parameter_checks(mean)])

    @cached_property
    def named_parameters(self) -> Kernel:
        """The free parameters at a point, in the order of the family's `parameter_names`."""
        parameters = self.family.parameters(*self.symbols[1:])
        outputs = [parameters[name] for name in self.family.parameter_names]
        batched = dict(list(self.make_batched_inputs().items())[1:])
        return self._interpret(batched.values(), vectorize_graph(outputs, batched))

    @cached_property
    def draw(self) -> Kernel:
        """Random responses, from a generator and a point."""
        point = list(self.make_batched_inputs().values())[1:]
        variable = self.family.dist(*_broadcast_point(point))
        generators = pm.pytensorf.find_rng_nodes([variable])
        inputs = {generator: generator.type() for generator in generators}
        function = self._interpret([*inputs.values(), *point], [clone_replace(variable, inputs)])
        return lambda rng, *point: function(*rng.spawn(len(inputs)), *point)


def _broadcast_point(point: Sequence[TensorVariable]) -> list[TensorVariable]:
    # The interpreter evaluates `pt.broadcast_arrays` with one Python call for each element.
    return [pt.broadcast_to(part, point[0].shape) for part in point]


def _build_interpreted_function(
    inputs: Sequence[TensorVariable], outputs: Sequence[TensorVariable]
) -> Kernel:
    """Return a thread-safe function that evaluates `outputs` without compiling them."""
    function = build_function(inputs, outputs, "FAST_COMPILE")
    # A PyTensor function stores its arguments in shared storage, so calls are serialized.
    lock = Lock()

    def call_with_lock(*arguments: Any) -> Sequence[Array]:
        with lock:
            return function(*arguments)

    return call_with_lock
