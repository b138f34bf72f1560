"""The distribution of each entry of an observed variable, as functions of the parameters."""

from collections.abc import Callable, Sequence
from functools import cached_property

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pymc.distributions.distribution import support_point
from pymc.distributions.moments.means import mean as distribution_mean
from pytensor.tensor import TensorVariable
from pytensor.tensor.elemwise import Elemwise
from pytensor.tensor.random.op import RandomVariable
from scipy.special import log_ndtr, ndtr

from hellingerpm.numerics.compilation import Array
from hellingerpm.numerics.root_finding import find_count_quantiles, find_real_quantiles
from hellingerpm.pymc_models.graph.derivatives import build_pushforward
from hellingerpm.pymc_models.graph.interpreter import (
    BatchedInputs,
    Interpreter,
    build_batched_function,
    build_sampler,
    stabilize_graphs,
)
from hellingerpm.pymc_models.graph.missing_data import find_complete_entries, impute_predictors
from hellingerpm.pymc_models.graph.parameters import ModelParameters, build_smoothed_laplace_logp
from hellingerpm.pymc_models.graph.structure import is_elementwise

# A function of (theta, y, rows).
type RowFunction = Callable[[Array, Array, Array], Array]

# The largest count for which a CDF is computed by summing probabilities.
_MAX_SUMMED_COUNT = 4095


class RowDistribution:
    """The log density, CDF, quantiles and scores of an observed variable's entries.

    Methods take `theta` of shape (batch, size), responses `y` of shape (batch, nodes, rows), and
    `rows`, which index the flattened array.

    Attributes
    ----------
    is_complete
        A mask of the entries with no missing predictor. Results for the others are meaningless.
    full_variable
        The random variable of all entries, as a graph of the value variables.
    row_variable
        That of the entries at `indices` if `is_indexed`; else `full_variable`.
    """

    def __init__(
        self, parameters: ModelParameters, name: str, variable: TensorVariable, data: Array
    ) -> None:
        self.parameters, self.name, self.shape = parameters, name, data.shape
        self.data = data.astype(np.float64).ravel()
        self.is_discrete = not variable.dtype.startswith("float")
        self.is_elementwise = is_elementwise(variable)
        self.op = variable.owner.op
        node = self.op.make_node(*parameters.replace_rvs(variable.owner.inputs))
        self.full_variable = node.outputs[variable.index]
        is_complete = find_complete_entries(parameters.model, variable)
        self.is_complete = np.broadcast_to(is_complete, self.shape)
        if not self.is_complete.all():
            self.full_variable = impute_predictors(self.full_variable)
        self.indices = [pt.lvector() for _ in self.shape]
        indexed = _index_distribution(self.full_variable, self.indices, {})
        self.is_indexed = indexed is not None
        self.row_variable = self.full_variable if indexed is None else indexed
        self.indices *= self.is_indexed
        value_ndim = 1 if self.is_indexed else data.ndim
        self.value = pt.tensor(dtype=variable.dtype, shape=(None,) * value_ndim)

    @cached_property
    def logp(self) -> RowFunction:
        """The log density."""
        return self._build_row_function(self._logp_graph, self.value)

    @cached_property
    def exact_logp(self) -> RowFunction:
        """The log density, without the smoothing of a Laplace distribution."""
        (logp,) = stabilize_graphs([pm.logp(self.row_variable, self.value)])
        return self._build_row_function(logp, self.value)

    @cached_property
    def log_cdf(self) -> RowFunction:
        """The log CDF. Raises NotImplementedError if the distribution has none."""
        if isinstance(self.op, (pm.BetaBinomial, pm.HyperGeometric)):
            # PyMC implements their CDF for scalar values only.
            if self.data.max() > _MAX_SUMMED_COUNT:
                raise ValueError(
                    f"The counts of {self.name!r} are limited to {_MAX_SUMMED_COUNT:,}."
                )
            return self._sum_log_cdf
        (log_cdf,) = stabilize_graphs([pm.logcdf(self.row_variable, self.value)])
        return self._build_row_function(log_cdf, self.value)

    @cached_property
    def inverse_cdf(self) -> RowFunction | None:
        """The quantile function, or None if PyMC has no usable one."""
        probability = pt.tensor(shape=self.value.type.shape)
        try:
            (quantile,) = stabilize_graphs([pm.icdf(self.row_variable, probability)])
            inverse_cdf = self._build_row_function(quantile, probability)
        except NotImplementedError:
            return None
        # That of a truncated normal with one bound returns NaN where its CDF is finite.
        theta, first_row = self.parameters.center[None], np.arange(1)
        quantiles = inverse_cdf(theta, np.array([[0.01], [0.99]]), first_row)
        has_cdf = ~np.isnan(self.log_cdf(theta, self.data[None, :1], first_row))
        return None if (np.isnan(quantiles) & has_cdf).any() else inverse_cdf

    @cached_property
    def support_point(self) -> RowFunction:
        """A value of high density. It ignores `y`."""
        return self._build_row_function(support_point(self.row_variable), self.value)

    @cached_property
    def analytic_mean(self) -> RowFunction | None:
        """The mean, which ignores `y`; or None if PyMC has no formula for it."""
        try:
            return self._build_row_function(distribution_mean(self.row_variable), self.value)
        except NotImplementedError, pm.exceptions.UndefinedMomentException:
            return None

    def compute_quantiles(self, theta: Array, residuals: Array, rows: Array) -> Array:
        """Return the responses with the given quantile residuals: F⁻¹(Φ(residuals))."""
        if self.inverse_cdf is not None:
            return self.inverse_cdf(theta, ndtr(residuals), rows)
        find_quantiles = find_count_quantiles if self.is_discrete else find_real_quantiles
        target = np.broadcast_to(log_ndtr(residuals), (len(theta), residuals.shape[-2], rows.size))
        return find_quantiles(lambda y: self.log_cdf(theta, y, rows), target)

    def compute_scores(self, theta: Array, y: Array, rows: Array, directions: Array) -> Array:
        """Return directional derivatives of the log density: (batch, nodes, directions, rows).

        `directions` has shape (batch or 1, directions, size).
        """
        if self.parameters.marginalized:
            directions = _broadcast(directions, (len(theta), *directions.shape[1:]))
        points = self.parameters.split_vector(theta[:, None, None])
        tangents = self.parameters.split_vector(directions[:, None])
        (scores,) = self._score_function(*points, *tangents, *self._pack(y[:, :, None], rows))
        shape = (*y.shape[:2], directions.shape[1], rows.size)
        return _broadcast(self._unpack(scores, rows), shape)

    def draw_responses(self, theta: Array, rng: np.random.Generator) -> Array:
        """Return a random response for every entry, of shape (batch, entries)."""
        draws = [self._sampler(rng, *self.parameters.split_vector(point))[0] for point in theta]
        return np.reshape(draws, (len(theta), -1)).astype(np.float64)

    @cached_property
    def _logp_graph(self) -> TensorVariable:
        build_logp = build_smoothed_laplace_logp if isinstance(self.op, pm.Laplace) else pm.logp
        return stabilize_graphs([build_logp(self.row_variable, self.value)])[0]

    @cached_property
    def _score_function(self) -> Interpreter:
        values = self.parameters.values
        tangents = [value.type() for value in values]
        inputs: BatchedInputs = [(value, (None, 1, 1)) for value in values]
        # Directions differ between the points of a batch only under complete pooling.
        batch_length = None if self.parameters.marginalized else 1
        inputs += [(tangent, (batch_length, 1, None)) for tangent in tangents]
        inputs += [(self.value, (None, None, 1)), *((index, ()) for index in self.indices)]
        scores = build_pushforward(self._logp_graph, values, tangents)
        return build_batched_function(inputs, [scores], is_derivative=True)

    @cached_property
    def _sampler(self) -> Callable[..., list[Array]]:
        return build_sampler([self.full_variable], self.parameters.values)

    def _sum_log_cdf(self, theta: Array, y: Array, rows: Array) -> Array:
        cdf = np.zeros((len(theta), y.shape[-2], rows.size))
        max_count = int(np.nan_to_num(y).max().clip(0, _MAX_SUMMED_COUNT))
        for counts in np.split(np.arange(max_count + 1.0), range(32, max_count + 1, 32)):
            mass = np.exp(self.logp(theta, counts[:, None], rows))
            cdf += (mass[:, None] * (counts[:, None] <= y[..., None, :])).sum(axis=2)
        with np.errstate(divide="ignore"):
            return np.where(y >= _MAX_SUMMED_COUNT, 0.0, np.log(cdf))

    def _build_row_function(self, output: TensorVariable, value: TensorVariable) -> RowFunction:
        inputs: BatchedInputs = [(variable, (None, 1)) for variable in self.parameters.values]
        inputs += [(value, (None, None)), *((index, ()) for index in self.indices)]
        function = build_batched_function(inputs, [pt.second(value, output).astype("float64")])

        def evaluate_rows(theta: Array, y: Array, rows: Array) -> Array:
            y = _broadcast(y, (len(theta), y.shape[-2], rows.size))
            points = self.parameters.split_vector(theta[:, None])
            (result,) = function(*points, *self._pack(y, rows, value.dtype))
            return _broadcast(self._unpack(result, rows), y.shape)

        return evaluate_rows

    def _pack(self, y: Array, rows: Array, dtype: str | None = None) -> list[Array]:
        """Return the arguments for the graph inputs `value` and `indices`."""
        if y.dtype != (dtype := dtype or self.value.dtype):
            with np.errstate(invalid="ignore"):
                y = y.astype(dtype)
        if self.is_indexed and len(self.shape) == 1:
            return [y, rows]
        if self.is_indexed:
            return [y, *(np.unravel_index(rows, self.shape) if self.shape else ())]
        # Other distributions are evaluated at all entries.
        padded = np.repeat(y[..., :1], self.data.size, axis=-1)
        padded[..., rows] = y
        return [padded.reshape(*y.shape[:-1], *self.shape)]

    def _unpack(self, result: Array, rows: Array) -> Array:
        if self.is_indexed:
            return result
        return result.reshape(*result.shape[: result.ndim - len(self.shape)], -1)[..., rows]


def compute_batch_shapes(
    parameters: ModelParameters, arguments: Sequence[TensorVariable], core_ndims: Sequence[int]
) -> list[tuple[int, ...]]:
    """Return the shapes of a distribution's `arguments`, without their core dimensions."""
    arrays = Interpreter(parameters.values, arguments)(*parameters.split_vector(parameters.center))
    return [array.shape[: array.ndim - ndim] for array, ndim in zip(arrays, core_ndims)]


def _broadcast(array: Array, shape: tuple[int, ...]) -> Array:
    return array if array.shape == shape else np.broadcast_to(array, shape)


def _index_distribution(
    variable: TensorVariable, indices: list[TensorVariable], cache: dict
) -> TensorVariable | None:
    """Return the distribution of the entries at `indices`, or None if it cannot be rebuilt."""
    op, inputs = variable.owner.op, variable.owner.inputs
    if is_elementwise(variable):
        arguments = [_index_graph(a, indices, cache) for a in op.dist_params(variable.owner)]
        if not isinstance(op, RandomVariable):
            return op.rv_op(*arguments)
        return op.make_node(inputs[0], None, *arguments).outputs[1]
    if isinstance(op, pm.Censored):
        inner = _index_distribution(inputs[0], indices, cache)
        bounds = [_index_graph(bound, indices, cache) for bound in inputs[1:]]
        return None if inner is None else type(op).rv_op(inner, *bounds)
    return None


def _index_graph(
    array: TensorVariable, indices: list[TensorVariable], cache: dict
) -> TensorVariable:
    """Return ``array[indices]`` with broadcasting, indexing before elementwise operations."""
    if array not in cache:
        node = array.owner
        if all(array.type.broadcastable):
            cache[array] = array.dimshuffle()
        elif node is not None and isinstance(node.op, Elemwise) and len(node.outputs) == 1:
            cache[array] = node.op(*(_index_graph(part, indices, cache) for part in node.inputs))
        else:
            axes = [k for k, is_one in enumerate(array.type.broadcastable) if not is_one]
            # An axis without a static length may have length 1 at run time.
            axis_indices = [
                indices[k - array.ndim]
                if array.type.shape[k]
                else indices[k - array.ndim] % array.shape[k]
                for k in axes
            ]
            cache[array] = array.dimshuffle(axes)[tuple(axis_indices)]
    return cache[array]
