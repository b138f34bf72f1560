"""A PyMC model's free variables as one unconstrained vector, and their prior."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from math import prod
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pytensor.graph import graph_replace
from pytensor.tensor import TensorVariable

from hellingerpm.internals.pymc_api import is_lkj_cholesky_cov
from hellingerpm.numerics.compilation import Array
from hellingerpm.pymc_models.graph.derivatives import build_pushforward
from hellingerpm.pymc_models.graph.interpreter import (
    REWRITE_LOCK,
    BatchedInputs,
    Interpreter,
    build_batched_function,
    build_sampler,
    stabilize_graphs,
)
from hellingerpm.pymc_models.graph.structure import (
    build_initial_point_graphs,
    find_free_parents,
    find_predictive_variables,
    find_scaled_variables,
)

# The names of transforms that are linear maps.
_LINEAR_TRANSFORMS = ("zerosum",)
# In a hierarchical model, a larger variable is marginalized even if it is no random effect,
# because the outer optimization takes finite differences along each remaining coordinate.
_MAX_SHARED_VARIABLE_SIZE = 30
# A larger variable in a product with another is a random effect, whatever its prior.
_MAX_FIXED_FACTOR_SIZE = 12
_PRIOR_DRAW_COUNT = 100


class ParameterSpace(ABC):
    """Free variables, concatenated. Methods take `theta` of shape (batch, size).

    Parameters
    ----------
    sizes
        The number of coordinates of each variable.
    links
        The name of each coordinate's transform.
    """

    def __init__(self, variables: list[TensorVariable], sizes: Array, links: Array) -> None:
        self.variables, self.sizes, self.links = variables, sizes, links
        self.offsets, self.size = np.cumsum(sizes) - sizes, int(sizes.sum())

    def get_coordinate_mask(self, variables: Sequence[TensorVariable]) -> Array:
        """Return a mask of the coordinates of `variables`."""
        return np.repeat([variable in variables for variable in self.variables], self.sizes)

    def embed_points(self, theta: Array) -> Array:
        """Return the full model's coordinates."""
        return theta

    def embed_directions(self, theta: Array, directions: Array) -> Array:
        """Return the full model's directions, of shape (batch or 1, directions, full size)."""
        return directions[None]

    @abstractmethod
    def compute_log_prior_terms(self, theta: Array) -> Array:
        """Return each coordinate's term of the log prior with its Jacobian, then the potentials."""

    @abstractmethod
    def compute_prior_gradient(self, theta: Array, prior_weights: Array) -> Array:
        """Return the gradient of the log prior, with a weight on each variable's term."""


class ModelParameters(ParameterSpace):
    """The unconstrained coordinates of a full model.

    Parameters
    ----------
    unweighted
        Observed variables whose ordinary likelihood is treated as a potential.

    Attributes
    ----------
    values
        The value variable of each free variable.
    center
        The coordinates of the priors' support point.
    """

    def __init__(self, model: pm.Model, unweighted: Sequence[TensorVariable] = ()) -> None:
        self.model, self.unweighted = model, list(unweighted)
        predictive = find_predictive_variables(model)
        self.variables = [variable for variable in model.free_RVs if variable not in predictive]
        self.values = [model.rvs_to_values[variable] for variable in self.variables]
        centers = self._build_initializer({})(np.random.default_rng(0))
        self.shapes = [center.shape for center in centers]
        sizes = np.array([prod(shape) for shape in self.shapes])
        transforms = [model.rvs_to_transforms[variable] for variable in self.variables]
        links = [
            t.name if t and t.name not in _LINEAR_TRANSFORMS else "identity" for t in transforms
        ]
        super().__init__(self.variables, sizes, np.repeat(links, sizes))
        self._slices = list(map(slice, self.offsets.tolist(), np.cumsum(sizes).tolist()))
        # The support point of an ordered variable has ties, whose coordinates are infinite.
        self.center = np.nan_to_num(self.join_arrays(centers, ()), posinf=0.0, neginf=0.0)

    def split_vector(self, theta: Array) -> list[Array]:
        """Return each variable's slice of the last axis, in the shape of its value variable."""
        return [
            theta[..., index].reshape(theta.shape[:-1] + shape)
            for index, shape in zip(self._slices, self.shapes)
        ]

    def get_values(self, point: Array) -> dict[TensorVariable, Array]:
        """Return the value of each value variable at one point."""
        return dict(zip(self.values, self.split_vector(point)))

    def split_tensor(self, theta: TensorVariable) -> dict[TensorVariable, TensorVariable]:
        """Return each value variable as a graph of the vector `theta`."""
        parts = {}
        for value, index, shape in zip(self.values, self._slices, self.shapes):
            part = theta[index].reshape(shape) if shape else theta[index.start]
            parts[value] = value.type.filter_variable(part.astype(value.dtype))
        return parts

    @staticmethod
    def join_arrays(arrays: Sequence[Array], batch_shape: tuple[int, ...]) -> Array:
        """Flatten and concatenate `arrays` after their batch axes, broadcast to `batch_shape`."""
        ndim = len(batch_shape)
        flat = [array.reshape(*array.shape[:ndim], prod(array.shape[ndim:])) for array in arrays]
        joined, stop = np.empty((*batch_shape, sum(array.shape[-1] for array in flat))), 0
        for array in flat:
            joined[..., stop : (stop := stop + array.shape[-1])] = array
        return joined

    def replace_rvs(self, outputs: Sequence[TensorVariable]) -> list[TensorVariable]:
        """Return graphs of the model's random variables as graphs of its value variables."""
        return list(self.model.replace_rvs_by_values(list(outputs)))

    def build_function(self, outputs: Sequence[TensorVariable]) -> Callable[[Array], Array]:
        """Return a function from `theta` to the flattened and concatenated `outputs`."""
        evaluate = build_batched_function([(value, (None,)) for value in self.values], outputs)
        return lambda theta: self.join_arrays(evaluate(*self.split_vector(theta)), theta.shape[:1])

    def build_derivative(
        self, outputs: Sequence[TensorVariable]
    ) -> Callable[[Array, Array], Array]:
        """Return the directional derivative of `build_function`: (batch, directions, outputs)."""
        tangents = [value.type() for value in self.values]
        derivatives = [build_pushforward(output, self.values, tangents) for output in outputs]
        inputs: BatchedInputs = [(value, (None, 1)) for value in self.values]
        inputs += [(tangent, (1, None)) for tangent in tangents]
        evaluate = build_batched_function(inputs, derivatives, is_derivative=True)

        def differentiate(theta: Array, directions: Array) -> Array:
            points, vectors = self.split_vector(theta[:, None]), self.split_vector(directions[None])
            return self.join_arrays(evaluate(*points, *vectors), (len(theta), len(directions)))

        return differentiate

    def compute_log_prior_terms(self, theta: Array) -> Array:
        """Return each coordinate's term of the log prior with its Jacobian, then the potentials."""
        return self._log_prior_function(theta)

    def compute_prior_gradient(self, theta: Array, prior_weights: Array) -> Array:
        """Return the gradient of the log prior, with a weight on each variable's term."""
        gradients = self._prior_gradient_function(prior_weights, *self.split_vector(theta))
        return self.join_arrays(gradients, theta.shape[:1])

    @cached_property
    def prior_draws(self) -> Array:
        """`center`, then draws from the prior. Variables with no sampler stay at `center`."""
        rng = np.random.default_rng(0)

        def build_prior_sampler(variables: list[TensorVariable]) -> Callable | None:
            with suppress(NotImplementedError, ValueError):
                (draw := self._build_initializer(dict.fromkeys(variables, "prior")))(rng)
                return draw
            return None

        draw = build_prior_sampler(self.variables) or self._build_initializer(
            {variable: "prior" for variable in self.variables if build_prior_sampler([variable])}
        )
        draws = [self.center]
        for _ in range(_PRIOR_DRAW_COUNT):
            # A vague prior may draw a scale of zero or infinity.
            with suppress(ValueError):
                draws.append(self.join_arrays(draw(rng), ()))
        return np.where(np.isfinite(draws), draws, self.center)

    def build_point_sampler(
        self, values: Mapping[str, Any]
    ) -> Callable[[np.random.Generator], Array]:
        """Return a function that gives the coordinates of `values`, a mapping by variable name.

        A variable whose value is "prior" is drawn. An omitted one takes its support point.
        """
        strategies = {v: values[v.name] for v in self.variables if v.name in values}
        initialize = self._build_initializer(strategies)
        return lambda rng: self.join_arrays(initialize(rng), ())

    def unconstrain_values(self, values: Sequence[Array]) -> Array:
        """Return `theta` for a batch of values of each variable."""
        inputs = {variable: variable.type() for variable in self.variables}
        outputs = [self.apply_transform(variable, value) for variable, value in inputs.items()]
        outputs = graph_replace(outputs, inputs, strict=False)
        evaluate = build_batched_function([(value, (None,)) for value in inputs.values()], outputs)
        return self.join_arrays(evaluate(*values), values[0].shape[:1])

    def apply_transform(self, variable: TensorVariable, value: TensorVariable) -> TensorVariable:
        """Return the graph of the unconstrained coordinates of `variable` at `value`."""
        transform = self.model.rvs_to_transforms[variable]
        return value if transform is None else transform.forward(value, *variable.owner.inputs)

    @cached_property
    def random_effects(self) -> list[TensorVariable]:
        """The variables whose scale is a parameter, in centered or non-centered form."""
        sole_factors, factors = find_scaled_variables(self.model)
        all_parents = [find_free_parents(self.model, v.owner.inputs) for v in self.variables]
        effects = []
        for variable, parents, k, size in zip(
            self.variables, all_parents, self.offsets, self.sizes
        ):
            # The effects may also be separate scalars that share a hyperparameter.
            is_centered = self.sizes @ [bool(parents & other) for other in all_parents] > 1
            # The joint mode would shrink such a factor toward 0 and inflate the other factor.
            is_non_centered = self.links[k] == "identity" and (
                (variable in sole_factors and size > 2 and self._is_standardized(variable))
                or (variable in factors and size > _MAX_FIXED_FACTOR_SIZE)
            )
            if is_centered or is_non_centered:
                effects.append(variable)
        return effects

    @cached_property
    def marginalized(self) -> list[TensorVariable]:
        """The variables that a fit integrates out: random effects, and large ones beside them."""
        effects = self.random_effects
        large = [
            v for v, size in zip(self.variables, self.sizes) if size > _MAX_SHARED_VARIABLE_SIZE
        ]
        selected = [v for v in self.variables if effects and (v in effects or v in large)]
        return selected if len(selected) < len(self.variables) else effects[: len(selected) - 1]

    def _is_standardized(self, variable: TensorVariable) -> bool:
        """Return whether the prior of `variable` has center 0 and a scale near 1."""
        mask = self.get_coordinate_mask([variable])
        median_deviation = np.median(np.abs(self.prior_draws[1:, mask]))
        return not self.center[mask].any() and 0.3 < median_deviation < 1.2

    def _build_initializer(
        self, strategies: Mapping
    ) -> Callable[[np.random.Generator], list[Array]]:
        graphs = build_initial_point_graphs(self.model, strategies, transformed=True)
        return build_sampler(
            [g for v, g in zip(self.model.free_RVs, graphs) if v in self.variables]
        )

    @cached_property
    def _log_prior_graphs(self) -> list[TensorVariable]:
        """Each variable's log prior, then the sum of the potentials and unweighted likelihoods."""
        others = [*self.model.potentials, *self.unweighted]
        with REWRITE_LOCK:
            terms = self.model.logp([*self.variables, *others], sum=False)
        for k, variable in enumerate(self.variables):
            is_laplace = isinstance(variable.owner.op, pm.Laplace)
            if is_laplace and not self.model.rvs_to_transforms[variable]:
                (terms[k],) = self.replace_rvs([build_smoothed_laplace_logp(variable, variable)])
            if is_lkj_cholesky_cov(variable):
                terms[k] += self.replace_rvs([_build_cholesky_jacobian(variable, self.sizes[k])])[0]
        count = len(self.variables)
        potential = sum((term.sum() for term in terms[count:]), pt.zeros(()))
        return stabilize_graphs(self.replace_rvs([*terms[:count], potential]))

    @cached_property
    def _log_prior_function(self) -> Callable[[Array], Array]:
        *terms, potential = self._log_prior_graphs
        coordinate_terms = []
        # A multivariate prior's term is divided equally among its coordinates.
        for term, shape in zip(terms, self.shapes):
            term = term if term.ndim <= len(shape) else term.sum()
            term = pt.shape_padright(term, len(shape) - term.ndim) / prod(shape[term.ndim :])
            coordinate_terms.append(term + np.zeros(shape))
        return self.build_function([*coordinate_terms, potential])

    @cached_property
    def _prior_gradient_function(self) -> Interpreter:
        weights = pt.dvector()
        *terms, potential = self._log_prior_graphs
        log_prior = potential + sum(weights[k] * term.sum() for k, term in enumerate(terms))
        gradients = pt.grad(log_prior, self.values, disconnected_inputs="ignore")
        inputs: BatchedInputs = [(weights, ()), *((value, (None,)) for value in self.values)]
        return build_batched_function(inputs, gradients, is_derivative=True)


def build_smoothed_laplace_logp(variable: TensorVariable, value: TensorVariable) -> TensorVariable:
    """Return a Laplace log density with sqrt(z² + 0.01) for abs(z), so that it has a gradient."""
    location, scale = variable.owner.op.dist_params(variable.owner)
    return -pt.log(2 * scale) - pt.sqrt(((value - location) / scale) ** 2 + 0.01)


def _build_cholesky_jacobian(packed: TensorVariable, size: int) -> TensorVariable:
    """Return the log Jacobian from standard deviations and correlations to a Cholesky factor.

    It is the sum of ``k * log(sd[k])``. Without it, the mode may have a standard deviation of 0.
    """
    rows = np.tril_indices(int((2 * size) ** 0.5))[0]
    ranks = np.arange(rows[-1] + 1)
    return (ranks * pt.log(((rows == ranks[:, None]) * packed**2).sum(axis=1))).sum() / 2
